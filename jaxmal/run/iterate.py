"""A model's difference equation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmal.backend import Mode
from jaxmal.games.base import Game
from jaxmal.run.failures import Run, then
from jaxmal.run.saving import Problem, as_dtype, as_save, check_fits, trajectory
from jaxmal.run.starts import as_start, begin, end
from jaxmal.run.stepping import Steps, Stretches, apply_change, take_steps
from jaxmal.run.team import Memories, Team, motion_at
from jaxmal.run.trajectory import Snapshot, Trajectory


def iterate(
    dynamics: Any,
    game: Game,
    start: Any,
    steps: int,
    *,
    save_every: int = 1,
    save: Callable[[Snapshot], Any] | None = None,
    throw: bool = True,
    dtype: DTypeLike = np.float64,
) -> Trajectory:
    """`m(t + 1) = m(t) + Δm`: a model's difference equation, with all players updated from the old values.

    Args:
        dynamics: `MeanField(learner)`, `ActorCritic` or `Sarsa`; or a tuple with one per player.
        start: a policy or `QValues` per player, or an earlier run's `.final`.
        save_every: the start and the last step are saved as well.
        save: a function of one run's `Snapshot`, whose results are kept, in `.saved`, instead of the policies.
        throw: if false, a failed run has NaN values and `ok` false instead of raising.
        dtype: the precision in which to compute. float32 is faster, and loses small changes.

    Returns:
        A `Trajectory`, in JAX's current precision.

    Example:
        >>> model, game = jm.dynamics.ActorCritic(0.1), jm.games.stag_hunt()
        >>> print(jm.iterate(model, game, ([0.9, 0.1], [0.9, 0.1]), 25, save_every=10).ts)
        [ 0 10 20 25]
    """
    dtype = as_dtype(dtype)
    team = Team.of_models(dynamics, game, dtype).for_iterate()
    start = as_start(team, start)
    clock = Steps.of(start, steps, save_every)
    problem = Problem(team, start, clock, as_save(team, save, dtype))
    check_fits(problem, clock.saves)
    return trajectory(_Iterate(Stretches.of(problem), dtype=dtype), problem, clock.ts, throw)


@dataclasses.dataclass(frozen=True)
class _Iterate(Run):
    stretches: Stretches

    def __call__(self, problem: Problem, mode: Mode) -> tuple[dict[str, Any], Array]:
        problem, clock = problem.prepared(), problem.clock
        memories, status = begin(problem.team, problem.start, clock.first)
        memories, saved, seen = take_steps(problem, self.stretches, memories, _advance, _observe, mode)
        final = problem.final(end(problem.team, memories, clock.first + clock.count))
        return {**saved, "final": final}, then(status, (False, seen))


def next_memories(team: Team, memories: Memories, step: Array) -> Memories:
    return tuple(map(apply_change, memories, motion_at(team, memories, step)))


def _advance(problem: Problem, memories: Memories, step: Array) -> Memories:
    return next_memories(problem.team, memories, step)


def _observe(problem: Problem, memories: Memories, step: Array) -> tuple[Memories, Any, Array]:
    return memories, *problem.observe(memories, step)
