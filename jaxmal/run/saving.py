"""What a run keeps at each saved time, and how that becomes a `Trajectory`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxmal.core.axes import batch_shape, own_axes, record
from jaxmal.core.checks import real_dtype, satisfied
from jaxmal.core.closures import Closure
from jaxmal.games.policies import as_users_see
from jaxmal.run.batch import run_kernel
from jaxmal.run.block import Kernel
from jaxmal.run.chunks import refuse_oversized
from jaxmal.run.failures import Status, deliver, first_failure
from jaxmal.run.starts import Start
from jaxmal.run.team import Memories, Team
from jaxmal.run.trajectory import Labels, Snapshot, Trajectory

# A solver may leave a probability this far below 0 before the run counts as having left the simplex.
_SLACK = 1e-5


@record
@dataclasses.dataclass(frozen=True)
class Problem:
    """The inputs of a run. `clock` is the times of `solve`, or the first step of the other verbs."""

    team: Team
    start: Start
    clock: Any = dataclasses.field(metadata=own_axes(lambda _, leaf: leaf.ndim))
    save: Closure | None
    options: Any = None

    def observe(self, memories: Memories, time: Array) -> tuple[dict[str, Any], Int[Array, ""]]:
        """What is kept of one run at one time, and whether the run is still sound."""
        team, game = self.team.at(time), self.team.game
        policy, q = team.policy(memories), team.q(memories)
        # Probabilities are too small for their sum to overflow.
        numbers = [sum(x.sum() for x in policy), *jax.tree.leaves(q)]
        lowest = [jnp.where(game.legal_actions(k), x, -abs(x)) for k, x in enumerate(policy)]
        status = first_failure(
            (satisfied(team.requirements()) if self.team.scheduled else True, Status.BAD_RULE),
            (jnp.array([jnp.isfinite(each).all() for each in numbers]).all(), Status.NOT_FINITE),
            (jnp.array([(each >= -_SLACK).all() for each in lowest]).all(), Status.OFF_SIMPLEX),
        )
        # Rounding errors, within the slack, would otherwise make the policy an invalid start.
        policy, q = as_users_see(game, (tuple(jnp.where(x < 0, 0, x) for x in policy), q))
        if self.save is None:
            return {"policy": policy, "q": q}, status
        return {"saved": jax.tree.map(jnp.asarray, self.save(Snapshot(time.astype(float), policy, q)))}, status


def earliest(statuses: Int[Array, "runs time"]) -> Int[Array, " runs"]:
    """The most basic failure at any saved time."""
    return jnp.where(statuses > 0, statuses, len(Status)).min(-1) % len(Status)


def as_save(team: Team, save: Callable[[Snapshot], Any] | None) -> Closure | None:
    if save is not None and not callable(save):
        raise TypeError(f"save is {save!r:.60}, but needs to be a function of a snapshot with .t, .policy and .q.")
    return None if save is None else Closure.of(save, _example(team))


def _example(team: Team) -> Snapshot:
    def shaped(shape: tuple[int, ...]) -> Any:
        return jax.ShapeDtypeStruct(shape, real_dtype())

    policy = tuple(shaped(team.game.policy_shape(k)) for k in range(team.game.num_players))
    q = tuple(x if rule.keeps_q else None for x, rule in zip(policy, team.rules, strict=True))
    return Snapshot(shaped(()), policy, q if any(q) else None)


def check_fits(problem: Problem, saves: int, more_per_save: int = 0) -> None:
    game, rules = problem.team.game, problem.team.rules
    kept = state = game.num_states * sum(
        count * (1 + rule.keeps_q) for count, rule in zip(game.num_actions, rules, strict=True)
    )
    if problem.save is not None:
        kept = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(problem.save, _example(problem.team))))
    per_run = saves * (kept + more_per_save) + 2 * state
    way_out = "Save fewer times (ts, save_every), keep less of each with save=, or reduce each run inside sweep."
    refuse_oversized((math.prod(batch_shape(problem)) * per_run + saves) * real_dtype().itemsize, way_out)


def trajectory(kernel: Kernel, problem: Problem, ts: Any, throw: bool) -> Trajectory:
    results = deliver(run_kernel(kernel, problem), throw)
    return Trajectory(ts=ts, labels=Labels.of(problem.team.game), **results)
