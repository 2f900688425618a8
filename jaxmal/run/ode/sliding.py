"""Mean fields whose policy jumps when Q-values cross.

Their paths can slide along a tie, where an adaptive solver stalls or lands on the wrong attractor. The solution is
defined as the small-step limit of the difference equation, so it is computed with small fixed steps.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Int

from jaxmal.backend import Mode
from jaxmal.core.arrays import best_value
from jaxmal.core.axes import pytree
from jaxmal.core.derivatives import is_differentiated, variation
from jaxmal.core.tables import where
from jaxmal.learners.rule import Memory
from jaxmal.run.failures import Status, first_failure
from jaxmal.run.ode.flow import Point
from jaxmal.run.ode.paths import SolverState, Stepper
from jaxmal.run.system import Memories, System

# Crossing two different ties within this many steps counts as meeting both at once.
_APART = 100


class _Crossing(NamedTuple):
    """The last tie that a differentiated run crossed."""

    tie: Int[Array, ""]
    step: Int[Array, ""]


@pytree
@dataclasses.dataclass(frozen=True)
class Sliding(Stepper):
    def begin(self, y: Point, status: Int[Array, ""]) -> tuple[SolverState, Any]:
        crossing = None if self.mode == Mode.PLAIN else _Crossing(jnp.int32(-1), jnp.int32(-_APART))
        return SolverState(jnp.zeros(()), y, jnp.int32(0), status, crossing), None

    def attempt(self, current: SolverState, until: Array, after: SolverState | None) -> tuple[SolverState, Any, Any]:
        t = jax.lax.stop_gradient(current.position)
        slope = self.flow.field(t, current.y)
        end = jax.lax.stop_gradient(jnp.minimum(self._end(t, slope), until) if after is None else after.position)
        change = (end - t) * slope
        moved = current._replace(
            position=end, y=current.y + change, status=first_failure(current.status, (end > t, Status.NOT_FINITE))
        )
        if self.mode != Mode.PLAIN:
            moved = self._across_ties(current, moved, slope, self.mode == Mode.FORWARD or after is not None)
        return moved, (current.y, change), None

    def interpolate(self, dense: Any, fraction: Array) -> Point:
        return dense[0] + fraction * dense[1]

    def _end(self, t: Array, slope: Point) -> Array:
        """Of a step in which no player goes further than the resolution, in its own natural time."""
        system, time = self.flow.system, self.flow.time(t)
        now = system.at(time)
        rules = [rule.of_all_players() for rule in now.rules]

        def speed(player: int, rates: Memory) -> Array:
            if ((rule := rules[player]).keeps_q or rule.jumps) and rule.declared_rate is not None:
                return jnp.max(jnp.asarray(rule.declared_rate))
            rate = now.rate_and_discount(player)[0].max()
            return jnp.where(rate > 0, rate, abs(ravel_pytree(rates)[0]).max(initial=0))

        resolutions = [rule.resolution.min() for rule in rules if rule.slides and hasattr(rule, "resolution")] or [1e-4]
        step = (
            jnp.array(resolutions).min()
            / jnp.stack([speed(*each) for each in enumerate(self.flow.unravel(slope))]).max()
        )
        if system.schedules or system.reads_time:
            # A schedule can change from one learning step to the next.
            step = jnp.minimum(step, jnp.floor(time + 1e-6 + 8 * jnp.finfo(t.dtype).eps * abs(time)) + 1 - time)
        return t + step

    def _tables(self, y: Point) -> list[tuple[Array, Array]]:
        return greedy_tables(self.flow.system, self.flow.memories(y))

    def _across_ties(self, old: SolverState, new: SolverState, slope: Point, differentiates: bool) -> SolverState:
        """With the derivative that comes from the motion of a crossing's time, if the step crossed a tie."""
        was, now = ([jnp.where(legal, q, -jnp.inf).argmax(-1) for q, legal in self._tables(w.y)] for w in (old, new))

        def leads(y: Point) -> Array:
            """By how much each new leader is ahead of the old one."""
            picks = (
                jax.nn.one_hot(b, q.shape[-1]) - jax.nn.one_hot(a, q.shape[-1])
                for (q, _), a, b in zip(self._tables(y), was, now, strict=True)
            )
            return jnp.concatenate([(pick * q).sum(-1) for pick, (q, _) in zip(picks, self._tables(y), strict=True)])

        before = leads(old.y)
        crossed = (before < 0) | ((before == 0) & (leads(new.y) > 0) & (old.attempts > 0))
        which = crossed.argmax()

        def jump(y: Point) -> Point:
            following = self.flow.field(old.position, y)
            rates = [jax.jvp(leads, (y,), (each,))[1][which] for each in (slope, following)]
            # A path that is pushed back slides, and its perturbation is then projected onto the tie.
            rate = rates[0] - jnp.minimum(rates[1], 0)
            return jnp.where(crossed.any(), (following - slope) / rate, 0)

        y = new.y
        if differentiates:
            frozen = jax.lax.stop_gradient
            y += frozen(jax.lax.cond(crossed.any(), jump, jnp.zeros_like, frozen(y))) * variation(leads(y)[which])
        a, b, width = jnp.concatenate(was)[which], jnp.concatenate(now)[which], max(self.flow.system.game.num_actions)
        tie = ((which * width + jnp.minimum(a, b)) * width + jnp.maximum(a, b)).astype(jnp.int32)
        clash = (crossed.sum() > 1) | (crossed.any() & (tie != old.own.tie) & (old.attempts - old.own.step < _APART))
        last = where(crossed.any(), _Crossing(tie, old.attempts), old.own)
        return new._replace(y=y, status=first_failure(new.status, (~clash, Status.NO_DERIVATIVE)), own=last)


def greedy_tables(system: System, memories: Memories) -> list[tuple[Array, Array]]:
    """The Q-values and legal actions of the players whose policy jumps."""
    tables = system.q(memories) or ()
    return [
        (q, system.game.legal_actions(k)) for k, q in enumerate(tables) if q is not None and system.rules[k].switches
    ]


def moves_off_a_tie(system: System, memories: Memories) -> Array:
    """Whether Q-values that start tied are being differentiated."""
    return jnp.array(
        [
            is_differentiated(q) & ((legal & (q == best_value(q, legal)[:, None])).sum(-1) > 1).any()
            for q, legal in greedy_tables(system, memories)
        ],
        bool,
    ).any()
