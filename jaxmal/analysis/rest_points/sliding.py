"""Symmetric rest points of ε-greedy learners on a tie, where all players flip together between two actions."""

import functools
import itertools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmal.analysis.programs import in_batches, program
from jaxmal.analysis.roots import approach_root, tolerance
from jaxmal.analysis.rows import distinct
from jaxmal.games.replies import reward_scales
from jaxmal.run.team import Team

_GUESSES = np.array([0.003, 0.03, 0.2, 0.4, 0.6, 0.8, 0.97, 0.997])


def _is_symmetric(team: Team) -> bool:
    """Whether the players have one rule and face the same payoffs whenever the others play alike."""
    game = team.game
    if game.num_states > 1 or len(set(game.num_actions)) > 1 or not eqx.tree_equal(*team.rules):
        return False
    tables = [np.moveaxis(np.asarray(game.stage_rewards(k))[0], k, 0) for k in range(game.num_players)]
    return all(np.array_equal(table, tables[0]) for table in tables)


@program
def _solve(team: Team, pairs: Array, shares: Array) -> Any:
    team = team.at(0.0)
    rule, players, count = team.rules[0], team.game.num_players, team.game.num_actions[0]
    scale = reward_scales(team.game)[0]

    def memories(q: Array) -> Any:
        return (jax.vmap(rule.init)(q[None]),) * players

    def one(pair: Array, share: Array) -> Any:
        policies = jax.vmap(lambda action: team.policy(memories(jax.nn.one_hot(action, count)))[0])(pair)

        def rates(q: Array) -> Array:
            return (
                jax.vmap(lambda x: rule.q_values(team.motion(memories(q * scale), 0.0, (x,) * players)[0])[0])(policies)
                / scale
            )

        def equations(unknowns: Array) -> Array:
            q, weights = unknowns[:-1], jnp.array([unknowns[-1], 1 - unknowns[-1]])
            return jnp.append(weights @ rates(q) / pace, q[pair[0]] - q[pair[1]])

        pace = abs(rates(jnp.ones(count)) - rates(jnp.zeros(count))).max()
        q = approach_root(lambda q: equations(jnp.append(q, share))[:-1], jnp.zeros(count)).point
        root = approach_root(equations, jnp.append(q, share))
        q, share = root.point[:-1], root.point[-1]
        valid = (root.error < tolerance(q)) & (share > 1e-9) & (share < 1 - 1e-9) & (q[pair[0]] > q.max() - 1e-9)
        return valid, share * policies[0] + (1 - share) * policies[1], scale * q[None]

    return jax.vmap(one)(pairs, shares)


def symmetric_sliding_points(team: Team) -> Any:
    """Each player's mean policies and Q-values, with a state axis; or None if the model is not of that kind."""
    rule, players = team.rules[0], team.game.num_players
    pairs = np.array(list(itertools.combinations(range(team.game.num_actions[0]), 2)))
    if not (rule.switches and rule.keeps_q and len(pairs) and _is_symmetric(team)):
        return None
    valid, policy, q = in_batches(
        functools.partial(_solve, team),
        len(_GUESSES),
        np.repeat(pairs, len(_GUESSES), 0),
        np.tile(_GUESSES, len(pairs)),
    )
    rows = np.flatnonzero(valid)
    rows = rows[distinct(policy[rows, 0], 1e-6)[0]]
    return (policy[rows],) * players, (q[rows],) * players
