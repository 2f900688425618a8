"""A model's difference equation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxmal.core.checks import is_traced
from jaxmal.games.base import Game
from jaxmal.run.block import Block, lanes_for, runs_first
from jaxmal.run.failures import then
from jaxmal.run.saving import Problem, as_save, check_fits, earliest, trajectory
from jaxmal.run.starts import as_start, begin, first_step
from jaxmal.run.stepping import Stepping, apply_change
from jaxmal.run.team import Team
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
) -> Trajectory:
    """`m(t + 1) = m(t) + Δm`: a model's difference equation, with all players updated from the old values.

    Args:
        dynamics: `MeanField(learner)`, `ActorCritic` or `Sarsa`; or a tuple with one per player.
        start: a policy or `QValues` per player, or an earlier run's `.final`.
        save_every: the start and the last step are saved as well.
        save: a function of one run's `Snapshot`, whose results are kept, in `.saved`, instead of the policies.
        throw: if false, a failed run has NaN values and `ok` false instead of raising.
    """
    team = Team.of_models(dynamics, game)
    for rule in team.rules:
        if not rule.has_difference_equation:
            raise TypeError(
                f"{type(rule).__name__} has no difference equation; use solve for its differential equation."
            )
    start = as_start(team, start)
    first = first_step(start)
    kernel = _Iterate(*Stepping.checked(steps, save_every, start))
    clock = first if is_traced(first) else np.int32(first)
    problem = Problem(team.prepared(), start, clock, as_save(team, save))
    check_fits(problem, kernel.saves)
    return trajectory(kernel, problem, clock + kernel.offsets(), throw)


@dataclasses.dataclass(frozen=True)
class _Iterate(Stepping):
    def lanes(self, inputs: Problem) -> int:
        game = inputs.team.game
        return lanes_for(game.num_states * (4 * sum(game.num_actions) + 4 * game.num_states))

    def __call__(self, block: Block) -> tuple[Any, Array]:
        def advance(problem: Problem, carry: Any, step: Array) -> Any:
            changes = problem.team.at(step).motion(carry[0], step)
            return tuple(zip(*map(apply_change, *carry, changes), strict=True))

        def observe(problem: Problem, carry: Any, step: Array) -> Any:
            return carry, problem.observe(carry[0], step)

        def prepare(problem: Problem) -> Any:
            memories, status = begin(problem.team, problem.start, problem.clock)
            return (memories, self.residuals(problem, memories)), status

        carry, status = block.each(prepare)
        carry, (saved, statuses) = self.march(block, carry, advance, observe)
        final = block.each(self.final, *carry)
        return {**saved, "final": runs_first(final)}, then(status, (False, earliest(statuses)))
