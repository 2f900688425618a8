"""The loop that `iterate` and `simulate` share: whole steps, with a save after every so many."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxmal.core.arrays import compensated_add
from jaxmal.core.axes import flatten
from jaxmal.core.checks import as_count, is_traced, real_dtype
from jaxmal.learners.rule import Assign, Memory, is_change
from jaxmal.run.block import Block, Kernel, runs_first
from jaxmal.run.chunks import on_cpu
from jaxmal.run.lanes.packing import pack
from jaxmal.run.saving import Problem
from jaxmal.run.starts import Start, end, first_step, resumed
from jaxmal.run.team import Memories
from jaxmal.run.trajectory import State

MAX_STEP = 2**31 - 1
_LONGEST_STORED = 32


def apply_change(memory: Memory, residual: Memory, change: Memory) -> tuple[Memory, Memory]:
    """Add a change to a memory. A `residual` that is not None keeps what rounding leaves out."""
    changes, structure = flatten(change, is_leaf=is_change)
    olds = structure.flatten_up_to(memory)
    residuals = [None] * len(olds) if residual is None else structure.flatten_up_to(residual)

    def one(change: Any, old: Any, residual: Any) -> tuple[Any, Any]:
        if change is None:
            return old, residual
        if isinstance(change, Assign):
            return jnp.broadcast_to(change.value, old.shape).astype(old.dtype), residual
        if np.broadcast_shapes(jnp.shape(change), old.shape) != old.shape:
            raise ValueError(f"A rule returned a change of shape {change.shape} for a memory of shape {old.shape}.")
        if residual is None or old.dtype.kind != "f":
            return (old + change).astype(old.dtype), residual
        return compensated_add(old, residual, change)

    news, residuals = zip(*map(one, changes, olds, residuals), strict=True)
    return structure.unflatten(news), None if residual is None else structure.unflatten(residuals)


def _rounding_matters(steps: int) -> bool:
    return bool(steps * np.finfo(real_dtype()).eps > 1e-3)


def _no_residuals(memories: Memories) -> Memories:
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf) if leaf.dtype.kind == "f" else None, memories)


@dataclasses.dataclass(frozen=True)
class Stepping(Kernel):
    steps: int
    save_every: int
    compensated: bool

    @staticmethod
    def checked(steps: Any, save_every: Any, start: Start) -> tuple[int, int, bool]:
        steps, save_every, first = as_count("steps", steps, 0), as_count("save_every", save_every), first_step(start)
        if steps + (0 if is_traced(first) else int(first)) > MAX_STEP:
            raise ValueError(f"steps is {steps:,}, but a run can count only {MAX_STEP:,} steps in all.")
        # Compensated sums cost time, so they are used where rounding could add up to a part in a thousand. A continued
        # run may be one of any number of short ones.
        return steps, min(save_every, max(steps, 1)), _rounding_matters(MAX_STEP if isinstance(start, State) else steps)

    @property
    def saves(self) -> int:
        return 1 + math.ceil(self.steps / self.save_every)

    def offsets(self) -> Int[np.ndarray, " saves"]:
        return np.minimum(np.arange(self.saves, dtype=np.int64) * self.save_every, self.steps).astype(np.int32)

    def spans(self) -> Int[Array, "saves 2"]:
        """The steps before each save. The first span is empty, and saves the start."""
        ends = jnp.minimum(jnp.arange(self.saves, dtype=jnp.uint32) * self.save_every, self.steps).astype(jnp.int32)
        return jnp.stack([jnp.pad(ends[:-1], (1, 0)), ends], -1)

    def residuals(self, problem: Problem, memories: Memories) -> Memories:
        """What rounding has left out of the memories before the first step."""
        if not self.compensated:
            return (None,) * len(memories)
        zeros = enumerate(_no_residuals(memories))
        return tuple(resumed(problem.team, problem.start, player, "residual", fresh) for player, fresh in zeros)

    def final(self, problem: Problem, memories: Memories, residuals: Memories, *more: Any) -> State:
        """Its structure is the same whether or not the sums were compensated, so that a loop can carry it."""
        kept = residuals if self.compensated else _no_residuals(memories) if _rounding_matters(MAX_STEP) else None
        return end(problem.team, memories, problem.clock + self.steps, kept, *more)

    def march(
        self, block: Block, carry: Any, advance: Callable[..., Any], observe: Callable[..., Any]
    ) -> tuple[Any, Any]:
        """The last carry and the observations. `observe(problem, carry, step)` also returns the carry to go on with."""

        if block.differentiated:
            return self._march_reversibly(block, carry, advance, observe)

        @jax.jit
        def one_step(step: Array, carry: Any) -> Any:
            return block.each(
                lambda problem, carry: pack(advance(problem, carry, problem.clock + step)), carry, hot=True
            )

        def until_save(carry: Any, span: Array) -> tuple[Any, Any]:
            def save(problem: Problem, carry: Any) -> tuple[Any, Any]:
                carry, saved = observe(problem, carry, problem.clock + span[1])
                return pack(carry), saved

            return block.each(save, _repeat(one_step, span, {self.save_every, self.steps % self.save_every}, carry))

        carry, series = jax.lax.scan(until_save, block.each(lambda _, carry: pack(carry), carry), self.spans())
        return carry, runs_first(series)

    def _march_reversibly(
        self, block: Block, carry: Any, advance: Callable[..., Any], observe: Callable[..., Any]
    ) -> tuple[Any, Any]:
        """Scans of fixed length, nested so that reverse mode stores only √steps states between two saves."""
        stretches = math.isqrt(self.save_every) if self.save_every > _LONGEST_STORED else 1
        length = math.ceil(self.save_every / stretches)

        def until_save(carry: Any, span: Array) -> tuple[Any, Any]:
            def one(carry: Any, step: Array) -> tuple[Any, None]:
                def moved(problem: Problem, old: Any) -> Any:
                    new = advance(problem, old, problem.clock + jnp.minimum(step, span[1] - 1))
                    return jax.tree.map(functools.partial(jnp.where, step < span[1]), new, old)

                return block.each(moved, carry, hot=True), None

            stretch = jax.checkpoint(lambda carry, steps: jax.lax.scan(one, carry, steps))
            steps = span[0] + jnp.arange(stretches * length, dtype=jnp.int32).reshape(stretches, length)
            carry = jax.lax.scan(stretch, carry, steps)[0]
            return carry, carry

        last, later = jax.lax.scan(until_save, carry, self.spans()[1:])
        carries = jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), carry, later)

        def save(pair: Any) -> Any:
            return block.each(lambda problem, carry: observe(problem, carry, problem.clock + pair[1])[1], pair[0])

        return last, runs_first(jax.lax.map(save, (carries, self.spans()[:, 1])))


def _repeat(step: Callable[[Array, Any], Any], span: Array, lengths: set[int], carry: Any) -> Any:
    """Several steps a trip, over a span whose length is one of `lengths`.

    On a CPU two steps swap buffers where one would copy them. A GPU launches kernels and reads the loop's condition
    on every trip.
    """
    together = min(2 if on_cpu() else 16, max(lengths))
    begin, end = span
    trips = (end - begin) // together

    def several(trip: Array, carry: Any) -> Any:
        for offset in range(together):
            carry = step(begin + trip * together + offset, carry)
        return carry

    carry = jax.lax.fori_loop(jnp.int32(0), trips, several, carry)
    return (
        jax.lax.fori_loop(begin + trips * together, end, step, carry)
        if any(length % together for length in lengths)
        else carry
    )
