"""One run of piecewise dynamics: the games that it holds, how near it is to a boundary, and its log of switches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmal.core.axes import replace
from jaxmal.core.checks import is_traced
from jaxmal.core.derivatives import variation
from jaxmal.dynamics.piecewise import Held, PiecewiseReplicator
from jaxmal.games.play import Play
from jaxmal.games.replies import (
    Pattern,
    best_replies,
    by_seat,
    legal_profiles,
    reward_scales,
    tie_tolerance,
)
from jaxmal.run.flow import Flow, velocity
from jaxmal.run.lanes import Rows
from jaxmal.run.saving import Problem
from jaxmal.run.team import Memories, Team, overlay
from jaxmal.run.trajectory import Switches


class Regime(NamedTuple):
    pattern: Pattern
    held: tuple[Held | None, ...]


def read_regime(problem: Problem, memories: Memories, time: Array) -> Regime:
    team = problem.team.at(time)
    pattern = best_replies(team.game, Play(team.game, team.policy(memories)).state_games)
    means = [rule.means if isinstance(rule, PiecewiseReplicator) else None for rule in team.rules]
    return Regime(
        pattern, tuple(None if each is None else each.of(team.game, pattern, k) for k, each in enumerate(means))
    )


def holding(team: Team, regime: Regime) -> Team:
    pairs = zip(team.rules, regime.held, strict=True)
    return team.with_rules(rule if held is None else replace(rule, held=held) for rule, held in pairs)


def survey(problem: Problem, memories: Memories, pattern: Pattern, time: Array) -> tuple[Array, Array]:
    """How far each entry of the state games is from breaking the pattern, and the policy."""
    team, game = problem.team.at(time), problem.team.game
    policy, margins = team.policy(memories), []
    entries = zip(by_seat(game, Play(game, policy).state_games), pattern, reward_scales(game), strict=True)
    for axis, (table, best, scale) in enumerate(entries, 1):
        lead = (jnp.where(best, table, -jnp.inf).max(axis, keepdims=True) - table) * (1 / scale)
        margins.append(
            jnp.where(legal_profiles(game), jnp.where(best, -lead, lead) + 2 * tie_tolerance(game), 1).ravel()
        )
    return jnp.concatenate(margins), jnp.concatenate([x.ravel() for x in policy])


def delay(
    flow: Flow, problem: Problem, memories: Memories, y: Array, old: Regime, new: Regime, time: Array
) -> tuple[Array, Array]:
    """Zeros with the derivatives of a switch's time, and of the path beyond it."""

    def margins(y: Array) -> Array:
        return survey(problem, overlay(flow.unravel(y), memories), old.pattern, time)[0]

    before, after = (velocity(holding(problem.team, each), memories, time) for each in (old, new))
    values, rates = jax.jvp(margins, (y,), (before,))
    later = -variation(values[values.argmin()]) / jax.lax.stop_gradient(rates[values.argmin()])
    return later, jax.lax.stop_gradient(before - after) * later


def logged(log: Any, time: Array, before: Array, after: Array) -> Switches:
    """`log` is `Switches` with its lists in `Rows`."""
    changed = (before != after).reshape(len(before), -1).any(-1)
    places = jnp.where(changed, log.count + jnp.cumsum(changed) - 1, len(log.ts.table))
    entries = (time, jnp.arange(len(before)), before, after)
    written = (Rows(old.table.at[places].set(new, mode="drop")) for old, new in zip(log[1:], entries, strict=True))
    return Switches._make([log.count + changed.sum(dtype=jnp.int32), *written])


def trimmed(switches: Switches) -> Switches:
    """Without the padding that no run needs."""
    if is_traced(switches):
        return switches
    kept = (slice(None),) * switches.count.ndim + (slice(np.max(switches.count)),)
    return Switches(switches.count, *jax.device_put([np.asarray(array)[kept] for array in switches[1:]]))
