"""The covariance that one step of real play adds to the learners' memories, derived from their own updates."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxmal.core.arrays import einsum
from jaxmal.dynamics.mean_field import MeanField
from jaxmal.games.base import Game
from jaxmal.games.cases import Steps, all_steps
from jaxmal.games.play import Play
from jaxmal.games.returns import gains_and_biases
from jaxmal.learners.base import Learner, Transition
from jaxmal.learners.rule import Assign, Memory, is_change
from jaxmal.run.system import Memories, System

MAX_ENTRIES = 400


def mean_fields(learner: Any, game: Game, caller: str, dtype: DTypeLike = np.float64) -> System:
    """Of learners for whom the theory holds."""
    rules = System.of_learners(learner, game, dtype).rules
    if game.hides_state or not (game.has_table or game.is_population):
        raise ValueError(f"{caller} needs a normal form, a population, or a Markov game whose states are seen.")
    system = System.of_models(tuple(map(MeanField, rules)), game, dtype)
    if (entries := game.num_states * sum(game.num_actions)) > MAX_ENTRIES:
        raise ValueError(f"The policies have {entries:,} entries, but the limit of {caller} is {MAX_ENTRIES}.")
    for rule in rules:
        if rule.switches:
            _refuse(rule, "its greedy action can switch, and runs that switch at different times part")
        if rule.sampled(game) is not rule:
            _refuse(rule, "its feedback has a memory of earlier steps")
    return system


def _refuse(rule: Learner, reason: str) -> None:
    raise ValueError(f"The spread of {type(rule).__name__} cannot be predicted here, because {reason}. Use simulate.")


def _changes(system: System, player: int, memory: Memory, x: Array, steps: Steps, time: Array) -> Memory:
    """Of the memory of each step's state, with the axes (states, steps)."""
    rule, legal = system.rules[player].learner, system.game.legal_actions(player)

    def one(state: Array, step: Steps) -> Memory:
        own, ahead = (jax.tree.map(lambda table, s=s: table[s], memory) for s in (state, step.following))
        seen = Transition(
            state=state,
            action=step.own[player],
            reward=step.rewards[player],
            policy=x[state],
            legal=legal[state],
            payoffs=step.payoffs[player],
            actions=step.actions,
            next_state=step.following,
            next_memory=ahead,
            next_legal=legal[step.following],
            step=time,
        )
        change = rule.update(own, seen)
        if any(isinstance(part, Assign) for part in jax.tree.leaves(change, is_change)):
            _refuse(rule, "its feedback has a memory of earlier steps, which it replaces at once")
        return jax.tree.map(
            lambda new, old: None if new is None else new + jnp.zeros(old.shape), change, own, is_leaf=is_change
        )

    changes = jax.vmap(jax.vmap(one, (None, 0)))(jnp.arange(len(x), dtype=np.int32), steps)
    return system.where_learning(player, changes, jax.tree.map(jnp.zeros_like, changes))


def diffusion(system: System, memories: Memories, time: Array) -> tuple[Float[Array, "size size"], Bool[Array, ""]]:
    """`D = E[ζ ζᵀ]`, with `ζ = u − F + h[s′] − h[s]`, for the moving parts of the memories as one vector.

    Also whether the mean update is the same from every first state.
    """
    play, states = Play(system.game, policy := system.policy(memories)), system.game.num_states
    steps = all_steps(play)
    changes = [_changes(system, k, *pair, steps, time) for k, pair in enumerate(zip(memories, policy, strict=True))]
    parts = [part.reshape(*steps.chance.shape, -1) for part in jax.tree.leaves(changes)]
    # An update `u` touches only its own state's entries, so those are kept together here.
    u = jnp.concatenate(parts, -1)
    weighted, own = steps.chance[..., None] * u, jnp.eye(states)
    mean, squares = weighted.sum(1), einsum("sci,scj->sij", weighted, u)
    if states == 1:
        return squares[0] - jnp.outer(mean, mean), jnp.array(True)
    visits, size = play.long_run[:, None, None], mean.size
    gains, biases = gains_and_biases(play.process, (own[..., None] * mean).reshape(states, size))
    onward = einsum("sci,sct->sit", weighted, own[steps.following])
    later = einsum("it,tj->ij", (visits * onward).reshape(size, states), biases)
    now = ((visits * squares)[:, :, None] * own[:, None, :, None]).reshape(size, size)
    field = visits[..., 0] * mean
    total = now - jnp.outer(field, field) + later + later.T
    places = np.split(np.arange(size).reshape(mean.shape), np.cumsum([part.shape[-1] for part in parts]), 1)
    order = np.concatenate([each.ravel() for each in places])
    return total[order][:, order], (gains.ptp(0) <= 1e-6 * abs(mean).max()).all()


def projected(function: Any, point: Float[Array, " size"], covariance: Float[Array, "size size"]) -> tuple[Array, Any]:
    """The covariance of a function's results, to first order, and their standard deviations in its own shapes."""
    unravel = ravel_pytree(function(point))[1]
    slopes = jax.jacfwd(lambda point: ravel_pytree(function(point))[0])(point)
    seen = functools.reduce(functools.partial(einsum, "ij,jk->ik"), [slopes, covariance, slopes.T])
    variance = jnp.diagonal(seen)
    # The root has no derivative at 0, where runs start.
    return (seen + seen.T) / 2, unravel(jnp.where(variance <= 0, 0, jnp.sqrt(jnp.where(variance <= 0, 1, variance))))
