"""Mean fields whose policy jumps when Q-values cross.

Their paths can slide along a tie, where an adaptive solver stalls or lands on the wrong attractor. The solution is
defined as the small-step limit of the difference equation, so it is computed with small fixed steps.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from jaxmal.core.arrays import best_value, compensated_add
from jaxmal.core.derivatives import variation
from jaxmal.dynamics.mean_field import MeanField
from jaxmal.run.block import Block, runs_first
from jaxmal.run.failures import Status, then
from jaxmal.run.flow import Flow, Solving, velocity
from jaxmal.run.lanes.packing import pack
from jaxmal.run.saving import Problem, earliest
from jaxmal.run.team import Memories, Team, overlay

# Crossing two different ties within this many steps counts as meeting both at once.
_APART = 100


class _Crossings(NamedTuple):
    """What a derivative needs to know of the ties crossed so far."""

    tie: Int[Array, ""]
    step: Int[Array, ""]
    distinct: Array


class _Run(NamedTuple):
    y: Float[Array, " coordinates"]
    residual: Float[Array, " coordinates"]
    # Until the next save, as a compensated sum.
    remaining: Array
    remainder: Array
    steps: Int[Array, ""]
    crossings: _Crossings | None


@dataclasses.dataclass(frozen=True)
class Sliding(Solving):
    forward_only: ClassVar[bool] = True

    def solve(self, block: Block) -> tuple[Any, Array]:
        flow = Flow(block)
        zeros, counts = jnp.zeros(block.size), jnp.zeros(block.size, jnp.int32)
        y0, crossings = flow.y0, None
        if block.differentiated:
            y0 = y0 + flow.each(_undefined_at_ties, y0)
            crossings = _Crossings(counts - 1, counts - _APART, counts == 0)

        def active(run: _Run) -> Array:
            return ((run.remaining > 0) & (run.steps < self.max_steps)).any()

        def until_save(run: _Run, span: Array) -> tuple[_Run, Any]:
            def advance(problem: Problem, memories: Memories, run: _Run) -> _Run:
                return pack(self._advance(flow, problem.team, memories, run, span[1]))

            gap = jnp.where(flow.status == Status.OK, span[1] - span[0], 0)
            run = run._replace(remaining=gap, remainder=zeros)
            run = jax.lax.while_loop(active, lambda run: flow.each(advance, run.y, run, hot=True), run)
            return run, (flow.observe(run.y, span[1]), run.remaining > 0)

        spans = jnp.stack([jnp.concatenate([flow.ts[:1], flow.ts[:-1]]), flow.ts], -1)
        run = block.each(lambda _, run: pack(run), _Run(y0, jnp.zeros_like(flow.y0), zeros, zeros, counts, crossings))
        run, (series, unfinished) = jax.lax.scan(until_save, run, spans)
        saved, statuses = runs_first(series)
        status = then(
            flow.status,
            (~unfinished.any(0), Status.TOO_MANY_STEPS),
            (run.crossings is None or run.crossings.distinct, Status.NO_DERIVATIVE),
            (False, earliest(statuses)),
        )
        return {**saved, "final": flow.final(run.y)}, status

    def _advance(self, flow: Flow, team: Team, memories: Memories, run: _Run, until: Array) -> _Run:
        time = until - run.remaining
        now = team.at(time)
        motion = now.motion(memories, time)
        slope, longest = ravel_pytree(motion)[0], _longest_step(team, now, motion)
        moves = (run.remaining > 0) & (run.steps < self.max_steps)
        last = longest >= run.remaining
        step = jnp.where(moves, jnp.where(last, run.remaining + run.remainder, longest), 0)
        y, residual = compensated_add(run.y, run.residual, step * slope)
        remaining, remainder = compensated_add(run.remaining, run.remainder, -step)
        crossings = run.crossings
        if crossings is not None:
            jump, crossings = _cross(flow, now, memories, y, slope, time, run)
            y += jump
        return _Run(y, residual, jnp.where(last & moves, 0, remaining), remainder, run.steps + moves, crossings)


def _longest_step(team: Team, now: Team, motion: Memories) -> Array:
    """A step in which no player goes further than the resolution, in its own natural time."""
    fields = [rule for rule in now.rules if isinstance(rule, MeanField) and rule.switches]
    paces = [
        rule.learner.learning_rate
        if rule.keeps_q and hasattr(getattr(rule, "learner", None), "learning_rate")
        else abs(ravel_pytree(rates)[0]).max()
        for rule, rates in zip(now.rules, motion, strict=True)
    ]
    step = jnp.array([field.resolution for field in fields] or [1e-4]).min() / jnp.stack(paces).max()
    # A schedule can change from one learning step to the next.
    return jax.lax.stop_gradient(jnp.minimum(step, 1) if team.scheduled else step)


def _greedy_tables(team: Team, memories: Memories) -> list[tuple[Array, Array]]:
    """The Q-values and legal actions of the players whose policy jumps."""
    tables = team.q(memories) or ()
    return [(q, team.game.legal_actions(k)) for k, q in enumerate(tables) if q is not None and team.rules[k].switches]


def _undefined_at_ties(problem: Problem, memories: Memories) -> Array:
    """Zero, whose derivative is NaN in directions that part Q-values which start tied."""
    total = jnp.zeros(())
    for q, legal in _greedy_tables(problem.team, memories):
        tied = legal & (q == best_value(q, legal)[:, None])
        total += jnp.where(tied, _parting(q - jnp.take_along_axis(q, tied.argmax(-1)[:, None], -1)), 0).sum()
    return total


@jax.custom_jvp
def _parting(gap: Array) -> Array:
    """Zero, with a derivative of NaN wherever the gap moves."""
    return jnp.zeros_like(gap)


_parting.defjvp(lambda gaps, tangents: (jnp.zeros_like(gaps[0]), jnp.where(tangents[0] == 0, 0, jnp.nan)))


def _cross(
    flow: Flow, team: Team, memories: Memories, y: Array, before: Array, time: Array, run: _Run
) -> tuple[Array, _Crossings]:
    """Zero, with the derivative that comes from the motion of a crossing's time, if this step crossed a tie."""
    assert run.crossings is not None

    def tables(y: Array) -> list[tuple[Array, Array]]:
        return _greedy_tables(team, overlay(flow.unravel(y), memories))

    def leaders(y: Array) -> list[Array]:
        return [jnp.where(legal, q, -jnp.inf).argmax(-1) for q, legal in tables(y)]

    old, new = leaders(run.y), leaders(y)

    def leads(y: Array) -> Array:
        """By how much each new leader is ahead of the old one."""
        rows = jnp.arange(team.game.num_states)
        return jnp.concatenate([q[rows, b] - q[rows, a] for (q, _), a, b in zip(tables(y), old, new, strict=True)])

    crossed = (leads(run.y) < 0) | ((leads(run.y) == 0) & (leads(y) > 0) & (run.steps > 0))
    which = crossed.argmax()
    after = velocity(team, overlay(flow.unravel(y), memories), time)
    rate_before, rate_after = (jax.jvp(leads, (y,), (slope,))[1][which] for slope in (before, after))
    # A path that is pushed back slides, and its perturbation is then projected onto the tie.
    rate = jnp.where(crossed.any(), rate_before - jnp.minimum(rate_after, 0), jnp.inf)
    jump = jax.lax.stop_gradient((after - before) / rate) * variation(leads(y)[which])

    a, b, width = jnp.concatenate(old)[which], jnp.concatenate(new)[which], max(team.game.num_actions)
    tie = ((which * width + jnp.minimum(a, b)) * width + jnp.maximum(a, b)).astype(jnp.int32)
    clash = (crossed.sum() > 1) | ((tie != run.crossings.tie) & (run.steps - run.crossings.step < _APART))
    seen = _Crossings(tie, run.steps, run.crossings.distinct & ~clash)
    return jump, jax.tree.map(lambda seen, old: jnp.where(crossed.any(), seen, old), seen, run.crossings)
