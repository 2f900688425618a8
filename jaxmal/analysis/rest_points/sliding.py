"""Symmetric rest points of ε-greedy learners on a tie, where all players flip together between two actions."""

import itertools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmal.analysis.programs import compiled, for_rows
from jaxmal.analysis.rest_points.stability import Linearisation
from jaxmal.analysis.roots import Vector, approach_root, step_along
from jaxmal.analysis.rows import distinct, take
from jaxmal.core.fingerprints import Traced
from jaxmal.games.replies import is_symmetric, reward_scales
from jaxmal.run.system import System

_GUESSES = np.array([0.003, 0.03, 0.2, 0.4, 0.6, 0.8, 0.97, 0.997])


def _is_symmetric(system: System) -> bool:
    """Whether the players have one rule and face the same payoffs whenever the others play alike."""
    game = system.game
    if game.num_states > 1 or game.hides_state or len(set(game.num_actions)) > 1 or not eqx.tree_equal(*system.rules):
        return False
    return is_symmetric(game)


def _on_tie(system: System, pair: Array, unit: Array, unknowns: Vector) -> tuple[Vector, Array, Array]:
    """The unknowns are the Q-values in `unit`s, and the share of time for which the pair's first action is greedy.

    It gives the equations of rest, whether that pair leads with a share between 0 and 1, and the mean policy.
    """
    system, (q, share) = system.at(0.0), (unknowns[:-1], unknowns[-1])
    rule, players, weights = system.rules[0], system.game.num_players, jnp.array([share, 1 - share])

    def memories(q: Array) -> Any:
        return (jax.vmap(rule.init)(q[None]),) * players

    def rates(q: Array) -> Array:
        return jax.vmap(lambda x: rule.q_values(system.motion(memories(q * unit), 0.0, (x,) * players)[0])[0])(policies)

    policies = jax.vmap(lambda action: system.policy(memories(jax.nn.one_hot(action, len(q))))[0])(pair)
    rate_scale = abs(rates(jnp.ones_like(q)) - rates(jnp.zeros_like(q))).max()
    valid = (share > 1e-9) & (share < 1 - 1e-9) & (q[pair[0]] > q.max() - 1e-9)
    return (
        jnp.append(weights @ rates(q) / rate_scale, q[pair[0]] - q[pair[1]]),
        valid,
        jnp.tensordot(weights, policies, 1),
    )


def _solve(system: System, pair: Array, share: Array) -> Any:
    unit = reward_scales(system.game)[0]

    def equations(unknowns: Vector) -> Vector:
        return _on_tie(system, pair, unit, unknowns)[0]

    q = approach_root(lambda q: equations(jnp.append(q, share))[:-1], jnp.zeros(system.game.num_actions[0])).point
    root = approach_root(equations, jnp.append(q, share))
    _, valid, policy = _on_tie(system, pair, unit, root.point)
    return valid & root.is_root(), policy, unit * root.point[None, :-1], root.point[-1]


class SlidingPoints(NamedTuple):
    """The same for all players. The policy is the mean over time, and has a state axis, as the Q-values do."""

    policy: np.ndarray
    q: np.ndarray
    share: np.ndarray
    pair: np.ndarray


def symmetric_sliding_points(system: System) -> SlidingPoints | None:
    """None if the model is not of that kind."""
    rule, pairs = system.rules[0], np.array(list(itertools.combinations(range(system.game.num_actions[0]), 2)))
    if not (rule.switches and rule.keeps_q and len(pairs) and _is_symmetric(system)):
        return None
    pairs, shares = np.repeat(pairs, len(_GUESSES), 0), np.tile(_GUESSES, len(pairs))
    valid, policy, q, shares = for_rows(_solve, (system,), pairs, shares)
    found = take(SlidingPoints(policy, q, shares, pairs), valid)
    return take(found, distinct(found.policy[:, 0], 1e-6)[0])


@compiled
def advance_on_tie(
    family: Traced,
    constants: Any,
    bounds: Array,
    pair: Array,
    unit: Array,
    point: Array,
    direction: Array,
    length: Array,
) -> Any:
    """As `advance_along`, for the unknowns of `_on_tie`."""

    def at(point: Array) -> tuple[Vector, Array, Array]:
        return _on_tie(family(constants, bounds[0] + point[-1] * (bounds[1] - bounds[0])), pair, unit, point[:-1])

    step = step_along(lambda point: at(point)[0], point, direction, length)
    (_, valid, policy), y, players = at(step.point), step.point[:-1], family.results.game.num_players
    used, ones, identity = jnp.zeros(len(y), bool).at[pair].set(True), jnp.ones_like(y), jnp.eye(len(y))
    # A sliding point has no Jacobian. The sign of this determinant stands in for it, since that changes at a fold.
    jacobian = jnp.sign(jnp.linalg.det(jax.jacfwd(lambda point: at(point)[0])(step.point)[:, :-1])) * identity
    shown = (policy,) * players, (unit * y[None, :-1],) * players
    return step, valid, Linearisation(*shown, y, ones, 0 * y, jacobian, identity, used, used, -ones, ones, 1.0, True)
