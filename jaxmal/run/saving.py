"""What a run keeps at each saved time, and how that becomes a `Trajectory`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxmal.backend import as_arrays, run_batch
from jaxmal.backend.machine import refuse_oversized
from jaxmal.core.arrays import normalise
from jaxmal.core.axes import batch_shape, own_axes, pytree, replace
from jaxmal.core.checks import is_traced, real_dtype, satisfied
from jaxmal.core.closures import Closure
from jaxmal.core.tables import where
from jaxmal.games.base import with_exact_discounts
from jaxmal.games.policies import as_users_see
from jaxmal.run.failures import Run, Status, first_failure
from jaxmal.run.system import Memories, System
from jaxmal.run.trajectory import SERIES, Labels, Snapshot, State, Trajectory

# A solver may leave a probability this far below 0 before the run counts as having left the simplex.
_SLACK = 1e-5


@pytree
@dataclasses.dataclass(frozen=True)
class Problem:
    """The inputs of a run. `clock` is the times of `solve`, or the `Clock` of the other verbs."""

    system: System
    start: Any
    clock: Any = dataclasses.field(metadata=own_axes(lambda _, leaf: leaf.ndim))
    save: Closure | None
    options: Any = None
    stop: Any = None
    # JAX's precision, in which the results will be.
    precision: np.dtype = dataclasses.field(default_factory=real_dtype, metadata={"static": True})

    def prepared(self) -> "Problem":
        return dataclasses.replace(self, system=self.as_meant().system.prepared())

    def as_meant(self) -> "Problem":
        return dataclasses.replace(self, system=with_exact_discounts(self.system)) if self.is_widened else self

    @property
    def is_widened(self) -> bool:
        return self.precision.itemsize < real_dtype().itemsize

    def final(self, state: State) -> State:
        return state.with_bits() if self.is_widened else state

    def observe(
        self, memories: Memories, time: Array, state: Array | None = None
    ) -> tuple[dict[str, Any], Int[Array, ""]]:
        """What is kept of one run at one time, and whether the run is still sound. `stopped` says if it is to stop."""
        system, game = self.system.at(time), self.system.game
        policy, q = system.policy(memories), system.q(memories)
        # Probabilities are too small for their sum to overflow.
        numbers = [sum(x.sum() for x in policy), *jax.tree.leaves(q)]
        lowest = [jnp.where(game.legal_actions(k), x, -abs(x)) for k, x in enumerate(policy)]
        status = first_failure(
            (satisfied(system.requirements()) if self.system.schedules else True, Status.BAD_RULE),
            (jnp.array([jnp.isfinite(each).all() for each in numbers]).all(), Status.NOT_FINITE),
            (jnp.array([(each >= -_SLACK).all() for each in lowest]).all(), Status.OFF_SIMPLEX),
        )
        # Rounding errors, within the slack, would otherwise make the policy an invalid start.
        policy = tuple(jnp.where(x < 0, 0, x) for x in policy)
        kept = {} if self.save else {"policy": as_users_see(game, policy), "q": as_users_see(game, q)}
        functions = {
            name: each for name, each in [("saved", self.save), ("stopped", self.stop and self.stop.test)] if each
        }
        if not functions:
            return kept, status
        # A function that checks its policy must not raise for a run that has failed already.
        policy = where(
            status == Status.OK, policy, tuple(normalise(1.0 * game.legal_actions(k)) for k in range(len(policy)))
        )
        snapshot = Snapshot(time, *as_users_see(game, (policy, q)), state)  # type: ignore[call-arg]
        return kept | {name: function(snapshot) for name, function in functions.items()}, status


def as_dtype(dtype: Any) -> np.dtype:
    if dtype not in (float, np.float32, np.float64, np.dtype(np.float32), np.dtype(np.float64), "float32", "float64"):
        raise TypeError(f"dtype is {dtype!r:.60}, but needs to be float32 or float64.")
    return np.dtype(dtype)


def as_save(system: System, save: Callable[[Snapshot], Any] | None, dtype: np.dtype, sampled: bool) -> Closure | None:
    if save is None:
        return None
    if not callable(save):
        raise TypeError(f"save is {save!r:.60}, but needs to be a function of a snapshot with .t, .policy and .q.")
    policy = tuple(jax.ShapeDtypeStruct(system.game.policy_shape(k), dtype) for k in range(system.game.num_players))
    q = tuple(x if rule.keeps_q else None for x, rule in zip(policy, system.rules, strict=True))
    state = jax.ShapeDtypeStruct((), np.int32) if sampled else None
    return Closure.of(save, Snapshot(0.0, policy, q if any(q) else None, state), dtype)  # type: ignore[arg-type]


def check_fits(problem: Problem, saves: int, more_per_save: int = 0, more_per_run: int = 0) -> None:
    game, rules = problem.system.game, problem.system.rules
    kept = state = sum(math.prod(game.table_shape(k)) * (1 + rule.keeps_q) for k, rule in enumerate(rules))
    if problem.save is not None:
        kept = sum(leaf.size for leaf in jax.tree.leaves(problem.save.traced.results))
    per_run = saves * (kept + more_per_save) + 3 * state + more_per_run
    way_out = (
        "Save less often (ts, save_every, max_switches, trace), keep less with save=, or reduce each run inside sweep."
    )
    refuse_oversized(
        (math.prod(batch_shape(problem)) * per_run + saves) * real_dtype().itemsize, way_out, is_traced(problem)
    )


def trajectory(job: Run, problem: Problem, ts: Any, throw: bool) -> Trajectory:
    results, ok = run_batch(job, problem, throw=throw, on_host=True)
    final, blank = results.pop("final"), dict.fromkeys([*SERIES, "stopped", "stopped_at"])
    greedy = tuple(k for k, rule in enumerate(problem.system.rules) if rule.keeps_q and rule.switches)
    # This skips the constructor, which is slow.
    return replace(
        object.__new__(Trajectory),
        ts=ts,
        _final=final,
        labels=Labels.of(problem.system.game)._replace(greedy=greedy),
        **blank | as_arrays({**results, "ok": ok}),
    )
