"""A model's differential equation."""

from collections.abc import Callable
from typing import Any

import diffrax
import jax
import numpy as np

from jaxmal.core.axes import over_batch, replace
from jaxmal.core.checks import (
    as_count,
    as_numbers,
    as_real,
    enforce,
    finite,
    is_traced,
    on_host,
    positive,
    real_dtype,
    within,
)
from jaxmal.dynamics.piecewise import PiecewiseReplicator
from jaxmal.games.base import Game, Policy
from jaxmal.games.policies import as_users_see
from jaxmal.run.failures import deliver, spoil
from jaxmal.run.flow import Solving, Tolerances
from jaxmal.run.regimes import trimmed
from jaxmal.run.saving import Problem, as_save, check_fits, trajectory
from jaxmal.run.sliding import Sliding
from jaxmal.run.smooth import Smooth
from jaxmal.run.starts import Start, as_start, begin
from jaxmal.run.switching import Switching
from jaxmal.run.team import Team, overlay
from jaxmal.run.trajectory import Snapshot, Trajectory

_DEFAULT_TOLERANCE = {np.dtype(np.float32): 1e-7, np.dtype(np.float64): 1e-10}
_DEFAULT_SOLVER = diffrax.Tsit5()


def solve(
    dynamics: Any,
    game: Game,
    start: Any,
    ts: Any,
    *,
    rtol: Any = None,
    atol: Any = None,
    solver: diffrax.AbstractSolver[Any] | None = None,
    adjoint: diffrax.AbstractAdjoint | None = None,
    max_steps: int | None = None,
    save: Callable[[Snapshot], Any] | None = None,
    throw: bool = True,
) -> Trajectory:
    """Integrate a model from `start`, which holds at `ts[0]`, and save it at each of `ts`.

    Args:
        dynamics: a model from `jaxmal.dynamics`, or a tuple with one per player.
        start: a policy or `QValues` per player, or an earlier run's `.final`.
        rtol, atol: the error allowed in a step; by default 1e-10 in float64 and 1e-7 in float32.
        solver: an adaptive diffrax solver, by default `Tsit5`. The ε-greedy mean field takes fixed steps instead.
        adjoint: a diffrax adjoint for a smooth model, in place of the default reverse mode.
            `jacfwd` needs `diffrax.ForwardMode()`.
        max_steps: for each run; by default a million adaptive steps, or a billion fixed ones.
        save: a function of one run's `Snapshot`, whose results are kept, in `.saved`, instead of the policies.
        throw: if false, a failed run has NaN values and `ok` false instead of raising.
    """
    team = Team.of_models(dynamics, game).for_solve()
    kernel = _kernel(team, solver or _DEFAULT_SOLVER, adjoint, max_steps)
    ts = _as_times(ts, backwards=isinstance(kernel, Smooth))
    problem = Problem(team, as_start(team, start), ts, as_save(team, save), _tolerances(rtol, atol))
    check_fits(problem, len(ts))
    result = trajectory(kernel, replace(problem, team=team.prepared()), ts, throw)
    return result if result.switches is None else replace(result, switches=trimmed(result.switches))


def _kernel(team: Team, solver: Any, adjoint: Any, max_steps: int | None) -> Solving:
    piecewise = [rule for rule in team.rules if isinstance(rule, PiecewiseReplicator)]
    greedy = any(rule.switches for rule in team.rules)
    max_steps = min(as_count("max_steps", (10**9 if greedy else 10**6) if max_steps is None else max_steps), 2**31 - 2)
    if greedy and piecewise:
        raise ValueError("dynamics mixes PiecewiseReplicator with an ε-greedy mean field, and no solver handles both.")
    if greedy:
        return Sliding(max_steps)
    if not isinstance(solver, diffrax.AbstractAdaptiveSolver):
        raise TypeError(
            f"solver is {solver!r:.60}, but needs to be a diffrax solver that estimates its error, like Tsit5()."
        )
    if piecewise:
        return Switching(max_steps, solver, min(rule.max_switches for rule in piecewise))
    return Smooth(max_steps, solver, adjoint)


def _as_times(ts: Any, backwards: bool) -> Any:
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


def _tolerances(rtol: Any, atol: Any) -> Tolerances:
    given = {"rtol": rtol, "atol": atol}
    for name, value in given.items():
        value = _DEFAULT_TOLERANCE[real_dtype()] if value is None else value
        given[name] = value if is_traced(value) else np.asarray(value, real_dtype())
        if np.ndim(given[name]):
            raise ValueError(f"{name} has shape {np.shape(value)}, but needs to be one number.")
    enforce([within("rtol", given["rtol"], 0, 1), within("atol", given["atol"], 0, np.inf)])
    enforce([positive("rtol + atol", given["rtol"] + given["atol"])])
    return Tolerances(**given)


def vector_field(dynamics: Any, game: Game, point: Any, *, t: Any = 0.0) -> Policy:
    """The time derivative of each player's policy, or of its Q-values if it keeps them.

    `point` has the form of a start, with any leading axes. The time `t` matters only to schedules.
    """
    team = Team.of_models(dynamics, game).for_solve()
    point = as_start(team, point, "point")
    return deliver(_vector_field(team.prepared(), point, as_real("t", t)))


@jax.jit
def _vector_field(team: Team, point: Start, time: Any) -> tuple[Policy, Any]:
    def one(team: Team, point: Start, time: Any) -> tuple[Policy, Any]:
        memories, status = begin(team, point, time)
        now = team.at(time)
        rates = jax.jvp(
            lambda moving: now.observed(overlay(moving, memories)),
            (now.moving(memories),),
            (now.motion(memories, time),),
        )[1]
        return spoil(as_users_see(team.game, rates), status), status

    return over_batch(one, team, point, time)
