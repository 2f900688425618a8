"""The loop that `iterate` and `simulate` share: whole steps, with a save after every so many."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmal.backend import Mode, before, needs_static_loops
from jaxmal.core.axes import flatten, pytree
from jaxmal.core.checks import as_count, is_traced, on_host
from jaxmal.core.loops import Loop
from jaxmal.learners.rule import Assign, Memory, is_change
from jaxmal.run.failures import earliest
from jaxmal.run.saving import Problem
from jaxmal.run.starts import Start, first_step

MAX_STEP = 2**31 - 1


def apply_change(memory: Memory, change: Memory) -> Memory:
    def one(change: Any, old: Any) -> Any:
        if change is None:
            return old
        if isinstance(change, Assign):
            return jnp.broadcast_to(change.value, old.shape).astype(old.dtype)
        if np.broadcast_shapes(jnp.shape(change), old.shape) != old.shape:
            raise ValueError(f"A rule returned a change of shape {change.shape} for a memory of shape {old.shape}.")
        return (old + change).astype(old.dtype)

    changes, structure = flatten(change, is_leaf=is_change)
    return structure.unflatten(map(one, changes, structure.flatten_up_to(memory)))


class Clock(NamedTuple):
    """A stepping run's clock. Its numbers are inputs, so a longer run needs no new code."""

    first: Any  # Of the run that starts latest.
    count: Any
    save_every: Any

    @classmethod
    def of(cls, start: Start, steps: Any, save_every: Any) -> "Clock":
        steps, save_every, first = (
            as_count("steps", steps, 0),
            as_count("save_every", save_every),
            on_host(first_step(start)).max(initial=0),
        )
        if steps + (0 if is_traced(first) else int(first)) > MAX_STEP:
            raise ValueError(f"steps is {steps:,}, but a run can count only {MAX_STEP:,} steps in all.")
        return cls(first, np.int32(steps), np.int32(min(save_every, max(steps, 1))))

    @property
    def saves(self) -> int:
        return 1 + math.ceil(self.count / self.save_every)

    @property
    def ts(self) -> Int[Any, " saves"]:
        return self.first + np.minimum(np.arange(self.saves, dtype=np.int64) * self.save_every, self.count).astype(
            np.int32
        )


class Intervals(NamedTuple):
    """What is compiled in of a run's clock."""

    saves: int
    lengths: tuple[int, ...] | None  # The numbers of steps that lie between saves, if the back end gains by them.

    @classmethod
    def of(cls, problem: Problem) -> "Intervals":
        clock: Clock = problem.clock
        lengths = tuple({0, int(clock.save_every), int(clock.count % clock.save_every)})
        return cls(clock.saves, lengths if problem.stop is None and needs_static_loops(problem) else None)


class _Progress(NamedTuple):
    position: Int[Array, ""]  # The steps taken in this run.
    state: Any
    left: Any  # If the run can stop: at most this many more steps follow, unless a greedy action changes.


@pytree
@dataclasses.dataclass(frozen=True)
class _UntilSave(Loop):
    problem: Problem
    until: Int[Array, ""]
    advance: Callable[..., Any] = dataclasses.field(metadata={"static": True})

    def going(self, now: _Progress) -> Bool[Array, ""]:
        underway = before(now.position, self.problem.clock.count) & (now.position < self.until)
        return underway if now.left is None else underway & (now.left > 0)

    def step(self, now: _Progress, after: Any = None) -> tuple[_Progress, None]:
        state, changed = self.advance(self.problem, now.state, first_step(self.problem.start) + now.position)
        left = now.left if changed is None else jnp.where(changed, self.problem.stop.patience, now.left - 1)
        return _Progress(now.position + 1, state, left), None


def watches_greedy(problem: Problem) -> bool:
    return problem.stop is not None and problem.stop.patience is not None


class Taken(NamedTuple):
    state: Any
    kept: Any
    status: Int[Array, ""]
    step: Int[Array, ""]  # The last.
    unchanged: Any  # As in a `State`.
    stopping: dict[str, Array]  # For the `Trajectory`.


def take_steps(
    problem: Problem,
    intervals: Intervals,
    state: Any,
    advance: Callable[..., Any],
    observe: Callable[..., Any],
    mode: Mode,
    unchanged: Any = None,
) -> Taken:
    """`advance(problem, state, step)` gives the next state and, if that is watched, whether a greedy action changed.

    `observe(problem, state, step)` gives the state to go on with, a dict of what to keep, and a status.
    `unchanged` is the count of steps without a change to begin with; by default it is the start's.
    """
    clock: Clock = problem.clock
    first, zero = first_step(problem.start), jnp.int32(0)

    def position(index: Array) -> Array:
        return jnp.minimum(index * clock.save_every.astype(np.uint32), clock.count.astype(np.uint32)).astype(np.int32)

    def until_save(carry: tuple[_Progress, Array], index: Array) -> tuple[Any, Any]:
        # All runs that are under way are at the last save, which lets them share their clock.
        now, until = carry[0]._replace(position=position(jnp.maximum(index, 1) - 1)), position(index)
        loop = _UntilSave(problem, until, advance)
        # The gradient of a scan would keep every step.
        if intervals.lengths is None or mode == Mode.REVERSE:
            now, _ = loop.run(now, reversible=mode == Mode.REVERSE)
        else:
            scans = [functools.partial(jax.lax.scan, loop.step, length=each) for each in intervals.lengths]
            now, _ = jax.lax.switch((jnp.array(intervals.lengths) == until - now.position).argmax(), scans, now)
        state, kept, status = observe(problem, now.state, first + (until if now.left is None else now.position))
        left = jnp.where(kept.pop("stopped"), 0, now.left) if "stopped" in kept else now.left
        return (_Progress(now.position, state, left), earliest(carry[1], status)), kept

    def unless_stopped(last: Any, index: Array) -> tuple[Any, Any]:
        last = jax.lax.cond((index == 0) | (last[0][0].left > 0), lambda: until_save(last[0], index), lambda: last)
        return last, last[1]

    indices = jnp.arange(intervals.saves, dtype=np.uint32)
    if problem.stop is None:
        (last, status), kept = jax.lax.scan(until_save, (_Progress(zero, state, None), zero), indices)
        return Taken(last.state, kept, status, first + clock.count, None, {})
    earlier = getattr(problem.start, "unchanged", None) if unchanged is None else unchanged
    left = problem.stop.patience - (0 if earlier is None else earlier) if watches_greedy(problem) else jnp.int32(1)
    carry = _Progress(zero, state, left), zero
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(until_save, carry, indices[0])[1])
    ((last, status), _), kept = jax.lax.scan(unless_stopped, (carry, nothing), indices)
    unchanged = problem.stop.patience - last.left if watches_greedy(problem) else None
    step = first + last.position
    return Taken(last.state, kept, status, step, unchanged, {"stopped": last.left <= 0, "stopped_at": step})
