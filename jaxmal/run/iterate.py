"""A model's difference equation."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmal.backend import Mode
from jaxmal.games.base import Game
from jaxmal.run.failures import Run, first_failure
from jaxmal.run.saving import Problem, as_dtype, as_save, check_fits, trajectory
from jaxmal.run.starts import StartLike, as_start, begin, end, first_step
from jaxmal.run.stepping import Clock, Intervals, apply_change, take_steps, watches_greedy
from jaxmal.run.stopping import Until, as_stop, greedy_changed
from jaxmal.run.system import Memories, Models, System, motion_at
from jaxmal.run.trajectory import Snapshot, Trajectory


def iterate(
    dynamics: Models,
    game: Game,
    start: StartLike,
    steps: int,
    *,
    save_every: int = 1,
    save: Callable[[Snapshot], Any] | None = None,
    until: Until = None,
    throw: bool = True,
    dtype: DTypeLike = np.float64,
) -> Trajectory:
    """`m(t + 1) = m(t) + Δm`: a model's difference equation, with all players updated from the old values.

    Args:
        dynamics: `MeanField(learner)`, `ActorCritic` or `Sarsa`; or a tuple with one per player.
        start: a policy or `QValues` per player, or an earlier run's `.final`.
        save_every: the start and the last step are saved as well.
        save: a function of one run's `Snapshot`, whose results are kept, in `.saved`, instead of the policies.
        until: `StableGreedy(steps)`, or a function of one run's `Snapshot` that says at each save whether to stop.
        throw: if false, a failed run has NaN values and `ok` false instead of raising.
        dtype: the precision in which to compute. float32 is faster, and loses small changes.

    Returns:
        A `Trajectory`, in JAX's current precision.

    Examples:
        >>> model, game = jm.dynamics.ActorCritic(0.1), jm.games.stag_hunt()
        >>> print(jm.iterate(model, game, ([0.9, 0.1], [0.9, 0.1]), 25, save_every=10).ts)
        [ 0 10 20 25]
    """
    dtype = as_dtype(dtype)
    system = System.of_models(dynamics, game, dtype).for_iterate()
    first = as_start(system, start)
    clock = Clock.of(first, steps, save_every)
    problem = Problem(
        system, first, clock, as_save(system, save, dtype, False), None, as_stop(system, until, dtype, False)
    )
    check_fits(problem, clock.saves)
    return trajectory(_Iterate(Intervals.of(problem), dtype=dtype), problem, clock.ts, throw)


@dataclasses.dataclass(frozen=True)
class _Iterate(Run):
    intervals: Intervals

    has_throw: ClassVar[bool] = True

    def __call__(self, problem: Problem, mode: Mode) -> tuple[dict[str, Any], Array]:
        problem = problem.prepared()
        memories, status = begin(problem.system, problem.start, first_step(problem.start))
        taken = take_steps(problem, self.intervals, memories, _advance, _observe, mode)
        final = problem.final(end(problem.system, taken.state, taken.step, unchanged=taken.unchanged))
        return {**taken.kept, **taken.stopping, "final": final}, first_failure(status, taken.status)


def next_memories(system: System, memories: Memories, step: Array) -> Memories:
    return tuple(map(apply_change, memories, motion_at(system, memories, step)))


def _advance(problem: Problem, memories: Memories, step: Array) -> tuple[Memories, Array | None]:
    following = next_memories(problem.system, memories, step)
    return following, greedy_changed(problem.system.at(step), memories, following) if watches_greedy(problem) else None


def _observe(problem: Problem, memories: Memories, step: Array) -> tuple[Memories, Any, Array]:
    return memories, *problem.observe(memories, step)
