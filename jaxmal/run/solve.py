"""A model's differential equation."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from jaxmal.backend import Mode, run_batch
from jaxmal.core.axes import overlay, replace
from jaxmal.core.checks import (
    Numbers,
    as_count,
    as_numbers,
    enforce,
    finite,
    is_traced,
    on_host,
    positive,
    real_dtype,
    within,
)
from jaxmal.core.closures import Closure
from jaxmal.core.dataflow import Dependence, dependence
from jaxmal.core.derivatives import variation, without_derivative
from jaxmal.dynamics.piecewise import PiecewiseReplicator
from jaxmal.games.base import Game, Policy
from jaxmal.games.policies import as_users_see
from jaxmal.run.failures import Run, Status, first_failure
from jaxmal.run.ode.flow import Flow, Limits
from jaxmal.run.ode.paths import follow
from jaxmal.run.ode.rosenbrock import Rosenbrock
from jaxmal.run.ode.sliding import Sliding, moves_off_a_tie
from jaxmal.run.ode.smooth import Smooth
from jaxmal.run.ode.switching import Switching
from jaxmal.run.saving import Problem, as_dtype, as_save, check_fits, trajectory
from jaxmal.run.starts import Start, StartLike, as_start, begin, end
from jaxmal.run.system import Memories, Models, System, like
from jaxmal.run.trajectory import Snapshot, Switches, Trajectory

_DEFAULT_SOLVER = diffrax.Tsit5()
# These differentiate a solver's own steps, as ours does.
_ADJOINTS = diffrax.RecursiveCheckpointAdjoint, diffrax.DirectAdjoint, diffrax.ForwardMode


def solve(
    dynamics: Models,
    game: Game,
    start: StartLike,
    ts: Numbers,
    *,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    solver: diffrax.AbstractSolver[Any] | None = None,
    adjoint: diffrax.AbstractAdjoint | None = None,
    max_steps: int | None = None,
    save: Callable[[Snapshot], Any] | None = None,
    throw: bool = True,
    dtype: DTypeLike = np.float64,
) -> Trajectory:
    """Integrate a model from `start`, which holds at `ts[0]`, and save it at each of `ts`.

    Args:
        dynamics: a model from `jaxmal.dynamics`, or a tuple with one per player.
        start: a policy or `QValues` per player, or an earlier run's `.final`.
        rtol, atol: the error allowed in a step; by default 1e-10, or the resolution of `dtype` if that is coarser.
        solver: an adaptive diffrax solver, by default `Tsit5`. The ε-greedy mean field takes fixed steps instead.
        adjoint: never needed. Derivatives in both modes are those of the solver's steps, so the diffrax adjoints that
            mean the same are accepted, and the others are refused.
        max_steps: for each run; by default a million adaptive steps, or a billion fixed ones.
        save: a function of one run's `Snapshot`, whose results are kept, in `.saved`, instead of the policies.
        throw: if false, a failed run has NaN values and `ok` false instead of raising.
        dtype: the precision in which to compute. float32 is faster, and loses small changes.

    Returns:
        A `Trajectory`, in JAX's current precision.

    Examples:
        >>> path = jm.solve(jm.dynamics.Replicator(), jm.games.stag_hunt(), ([0.9, 0.1], [0.9, 0.1]), [0, 50])
        >>> print(path.policy[0][-1].round(3))
        [1. 0.]
    """
    dtype = as_dtype(dtype)
    system = System.of_models(dynamics, game, dtype).for_solve()
    job = _Solve(*_method(system, solver or _DEFAULT_SOLVER, adjoint), dtype=dtype)
    ts = as_times(ts, backwards=job.stepper is Smooth)
    limits = _limits(
        rtol, atol, (10**9 if job.stepper is Sliding else 10**6) if max_steps is None else max_steps, dtype
    )
    problem = Problem(system, as_start(system, start), ts, as_save(system, save, dtype, False), limits)
    switches = job.options[1] if job.stepper is Switching else 0
    check_fits(problem, len(ts), more_per_run=switches * (2 + math.prod(game.num_actions) // 2))
    result = trajectory(job, problem, ts, throw)
    return result if result.switches is None else replace(result, switches=_trimmed(result.switches))


def _method(system: System, solver: Any, adjoint: Any) -> tuple[type, tuple[Any, ...]]:
    piecewise = [rule for rule in system.rules if isinstance(rule, PiecewiseReplicator)]
    greedy = any(rule.slides for rule in system.rules)
    if adjoint is not None and not isinstance(adjoint, _ADJOINTS):
        raise ValueError(
            f"adjoint is {adjoint!r:.60}, but solve differentiates the solver's own steps, in a fixed amount of memory "
            "and in both modes. Leave adjoint out."
        )
    if greedy and piecewise:
        raise ValueError(
            "dynamics mixes PiecewiseReplicator with a model whose paths slide, and no solver handles both."
        )
    if greedy:
        return Sliding, ()
    if not isinstance(solver, diffrax.AbstractAdaptiveSolver):
        raise TypeError(
            f"solver is {solver!r:.60}, but needs to be a diffrax solver that estimates its error, like Tsit5()."
        )
    return (Switching, (solver, min(rule.max_switches for rule in piecewise))) if piecewise else (Smooth, (solver,))


@dataclasses.dataclass(frozen=True)
class _Solve(Run):
    stepper: type
    options: tuple[Any, ...]

    has_throw: ClassVar[bool] = True

    def check_derivative(self, first: bool) -> None:
        if not first and self.stepper is not Smooth:
            raise TypeError("A path with switches has only first derivatives.")

    def __call__(self, problem: Problem, mode: Mode) -> tuple[dict[str, Any], Array]:
        problem = problem.prepared()
        system, ts = problem.system, problem.clock
        memories, status = begin(system, problem.start, ts[0])
        direction = jnp.where(ts[-1] < ts[0], -1.0, 1.0) if self.stepper is Smooth else 1.0
        ordered = jnp.isfinite(ts).all() & (direction * jnp.diff(ts) >= 0).all()
        status = first_failure(status, (ordered, Status.BAD_TIMES))
        if mode != Mode.PLAIN:
            system.at(ts[0]).refuse_unmarked_jumps(memories)
            system = without_moving_jumps(system)
            status = first_failure(status, (~moves_off_a_tie(system, memories), Status.NO_DERIVATIVE))
        flow, y = Flow.of(system, memories, ts[0], direction, problem.options)
        if mode != Mode.PLAIN and _jumps_in_time(system):
            # A later start must not take the jumps along. It is the same as a start further back along the path.
            flow = dataclasses.replace(flow, origin=jax.lax.stop_gradient(ts[0]))
            y -= direction * variation(ts[0]) * jax.lax.stop_gradient(flow.field(jnp.zeros(()), y))
        elapsed = direction * (ts - flow.origin)

        def observe(t: Array, y: Array) -> Any:
            return problem.observe(flow.memories(y), flow.time(t))

        stepper = self.stepper(flow, jax.lax.stop_gradient(elapsed[-1]), mode, *self.options)
        saved, last, switches, status = follow(stepper, y, status, elapsed, observe)
        return {**saved, "final": problem.final(end(system, flow.memories(last), ts[-1])), "switches": switches}, status


def integrate(system: System, memories: Memories, length: Array, limits: Limits, solver: Any) -> tuple[Memories, Array]:
    """One prepared run's memories after a time, and its status. `solver` is `Rosenbrock`, one of diffrax's, or None."""
    stepper, options = (Rosenbrock, ()) if solver is Rosenbrock else _method(system, solver or _DEFAULT_SOLVER, None)
    (flow, y), zero = Flow.of(system, memories, jnp.zeros(()), 1.0, limits), jnp.int32(0)
    _, last, _, status = follow(
        stepper(flow, length, Mode.PLAIN, *options), y, zero, length[None], lambda *_: (0, zero)
    )
    return flow.memories(last), status


def _jumps_in_time(system: System) -> bool:
    return system.reads_time or dependence(system.scheduled, jnp.zeros(())) == Dependence.JUMPS


def without_moving_jumps(system: System) -> System:
    """Refuses a derivative in a number that sets when a schedule jumps, since it would drop that time's motion."""
    reason = (
        "A schedule compares or rounds a value that is being differentiated, so the time of a jump may move, and the "
        "derivative would leave that out. Use a schedule that is smooth in that value."
    )

    def guarded(node: Any) -> Any:
        if not isinstance(node, Closure):
            return node

        def jumps(index: int) -> bool:
            def of(value: Array) -> Array:
                return node.traced([*node.captured[:index], value, *node.captured[index + 1 :]], 0.0)

            return dependence(of, node.captured[index]) == Dependence.JUMPS

        return replace(
            node, captured=[without_derivative(x, reason) if jumps(i) else x for i, x in enumerate(node.captured)]
        )

    return system.with_rules(jax.tree.map(guarded, system.rules, is_leaf=lambda node: isinstance(node, Closure)))


def _trimmed(switches: Switches) -> Switches:
    """Without the padding that no run needs."""
    if is_traced(switches):
        return switches
    kept = (slice(None),) * switches.count.ndim + (slice(np.max(np.asarray(switches.count))),)
    return Switches(switches.count, *jax.device_put([np.asarray(array)[kept] for array in switches[1:]]))


def as_times(ts: Any, backwards: bool) -> Any:
    ts = as_numbers("ts", ts)
    if ts.ndim != 1 or len(ts) == 0:
        raise ValueError(
            f"ts has shape {ts.shape}, but needs to list the times to save, as in [0, 10]; the start holds at ts[0]."
        )
    enforce([finite("ts", ts)])
    if not is_traced(ts):
        gaps = np.diff(on_host(ts))
        if (gaps < 0).any() and not (backwards and (gaps <= 0).all()):
            index = int(np.argmax(gaps < 0))
            raise ValueError(
                f"ts falls from {ts[index]:g} to {ts[index + 1]:g} at index {index + 1}, but needs to increase."
            )
    return ts


def _limits(rtol: Any, atol: Any, max_steps: int, dtype: np.dtype) -> Limits:
    def tolerance(name: str, value: Any, most: float) -> Any:
        if value is None:
            return np.asarray(max(1e-10, np.finfo(dtype).eps), real_dtype())
        value = as_numbers(name, value)
        if value.ndim:
            raise ValueError(f"{name} has shape {value.shape}, but needs to be one number.")
        enforce([within(name, value, 0, most)])
        return value

    rtol, atol = tolerance("rtol", rtol, 1), tolerance("atol", atol, np.inf)
    enforce([positive("rtol + atol", rtol + atol)])
    return Limits(rtol, atol, np.int32(min(as_count("max_steps", max_steps), 2**31 - 2)))


def vector_field(dynamics: Models, game: Game, point: StartLike, *, t: ArrayLike = 0.0) -> Policy:
    """The time derivative of each player's policy, or of its Q-values if it keeps them.

    Args:
        point: in the form of a start, with any leading axes.
        t: the time, which matters only to schedules.

    Returns:
        An array per player, in the shape of its start.

    Examples:
        >>> print(jm.vector_field(jm.dynamics.Replicator(), jm.games.stag_hunt(), ([1, 0], [1, 0]))[0] == 0)
        [ True  True]
    """
    system = replace(System.of_models(dynamics, game).for_solve(), for_jacobians=True)
    return run_batch(_VectorField(), (system, as_start(system, point, "point"), as_numbers("t", t)), throw=True)[0]


@dataclasses.dataclass(frozen=True)
class _VectorField(Run):
    def __call__(self, inputs: tuple[System, Start, Array], mode: Mode) -> tuple[Policy, Array]:
        system, point, time = inputs[0].prepared(), *inputs[1:]
        memories, status = begin(system, point, time)
        now = system.at(time)
        motion = now.motion(memories, time)
        rates = jax.jvp(lambda moving: now.observed(overlay(moving, memories)), (like(motion, memories),), (motion,))[1]
        return as_users_see(system.game, rates), status
