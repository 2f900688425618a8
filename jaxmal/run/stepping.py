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
from jaxmal.core.axes import flatten, record
from jaxmal.core.checks import as_count, is_traced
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


class Steps(NamedTuple):
    """A stepping run's clock. Its numbers are inputs, so a longer run needs no new code."""

    first: Any
    count: Any
    save_every: Any

    @classmethod
    def of(cls, start: Start, steps: Any, save_every: Any) -> "Steps":
        steps, save_every, first = as_count("steps", steps, 0), as_count("save_every", save_every), first_step(start)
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


class Stretches(NamedTuple):
    """What is compiled in of a run's clock."""

    saves: int
    lengths: tuple[int, ...] | None  # The numbers of steps that lie between saves, if the back end gains by them.

    @classmethod
    def of(cls, problem: Problem) -> "Stretches":
        clock: Steps = problem.clock
        lengths = tuple({0, int(clock.save_every), int(clock.count % clock.save_every)})
        return cls(clock.saves, lengths if needs_static_loops(problem) else None)


class _Progress(NamedTuple):
    position: Int[Array, ""]  # The steps taken in this run.
    state: Any


@record
@dataclasses.dataclass(frozen=True)
class _UntilSave(Loop):
    problem: Problem
    until: Int[Array, ""]
    advance: Callable[..., Any] = dataclasses.field(metadata={"static": True})

    def going(self, now: _Progress) -> Bool[Array, ""]:
        return before(now.position, self.problem.clock.count) & (now.position < self.until)

    def step(self, now: _Progress, after: Any = None) -> tuple[_Progress, None]:
        state = self.advance(self.problem, now.state, self.problem.clock.first + now.position)
        return _Progress(now.position + 1, state), None


def take_steps(
    problem: Problem,
    stretches: Stretches,
    state: Any,
    advance: Callable[..., Any],
    observe: Callable[..., Any],
    mode: Mode,
) -> tuple[Any, Any, Int[Array, ""]]:
    """The last state, the observations and their status.

    `advance(problem, state, step)` gives the next state, and `observe(problem, state, step)` the state to go on with,
    what to keep, and a status.
    """
    clock: Steps = problem.clock

    def until_save(carry: tuple[_Progress, Array], index: Array) -> tuple[Any, Any]:
        until = jnp.minimum(index * clock.save_every.astype(np.uint32), clock.count.astype(np.uint32)).astype(np.int32)
        loop = _UntilSave(problem, until, advance)
        # The gradient of a scan would keep every step.
        if stretches.lengths is None or mode == Mode.REVERSE:
            now, _ = loop.run(carry[0], reversible=mode == Mode.REVERSE)
        else:
            scans = [functools.partial(jax.lax.scan, loop.step, length=each) for each in stretches.lengths]
            now, _ = jax.lax.switch(
                (jnp.array(stretches.lengths) == until - carry[0].position).argmax(), scans, carry[0]
            )
        state, kept, status = observe(problem, now.state, clock.first + until)
        return (now._replace(state=state), earliest(carry[1], status)), kept

    zero = jnp.int32(0)
    (last, status), kept = jax.lax.scan(
        until_save, (_Progress(zero, state), zero), jnp.arange(stretches.saves, dtype=np.uint32)
    )
    return last.state, kept, status
