"""Lyapunov exponents, measured in probabilities and not in their logarithms."""

import dataclasses
from typing import Any

import diffrax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxmal.analysis.basins.survey import survey
from jaxmal.analysis.coordinates import Chart, autonomous, jacobian_cost
from jaxmal.analysis.precision import in_float64
from jaxmal.backend import Mode, run_batch
from jaxmal.core.axes import Whole, record
from jaxmal.core.checks import enforce, positive, within
from jaxmal.dynamics import PiecewiseReplicator, Projection
from jaxmal.games.base import Game
from jaxmal.run.failures import Run
from jaxmal.run.ode.flow import Flow, Limits, Point
from jaxmal.run.ode.paths import follow
from jaxmal.run.ode.smooth import Smooth
from jaxmal.run.starts import Start, as_start, begin
from jaxmal.run.team import Team

# For one Jacobian. A game of 2×2 actions reaches it at about 25 states.
MAX_COST = 2 * 10**6
_LIMITS = Limits(1e-10, 1e-8, 10**7)


@in_float64
def lyapunov_exponents(
    dynamics: Any, game: Game, start: Any, horizon: float | None = None, *, transient: float = 0.2
) -> Float[np.ndarray, "... exponents"]:
    """The mean rates at which nearby paths part, from the largest down. The start may have leading axes.

    They are averaged over `horizon`, by default 2,000 times the model's time scale, after its first share `transient`.
    Expect an error of about 1 / horizon on a path that keeps moving.
    """
    team = autonomous(dynamics, game, "lyapunov_exponents")
    if any(rule.switches or isinstance(rule, PiecewiseReplicator | Projection) for rule in team.rules):
        raise ValueError(
            "lyapunov_exponents needs a continuous field, but this model's jumps; use its smooth counterpart."
        )
    if horizon is None and jacobian_cost(game) > MAX_COST:
        raise ValueError(
            f"Each of the many steps to the default horizon takes about {jacobian_cost(game):.0e} operations in "
            f"this game, but the limit is {MAX_COST:.0e}. Pass a horizon; at a rest point, use its eigenvalues."
        )
    start, team = as_start(team, start), team.prepared()
    pace, basis = survey(team)
    horizon = 2000 / pace if horizon is None else horizon
    enforce([positive("horizon", horizon), within("transient", transient, 0, 0.99)])
    # A generic frame has a share of every mode.
    basis = basis @ np.linalg.qr(np.random.default_rng(0).normal(size=(basis.shape[1],) * 2))[0]
    times = horizon * np.array([transient, 1.0])
    return np.asarray(run_batch(_Exponents(), (team, start, Whole((basis, times))), throw=True)[0])


@record
@dataclasses.dataclass(frozen=True)
class _FrameFlow(Flow):
    """A path, an orthonormal frame that turns with its perturbations, and their logarithmic growth."""

    basis: Float[Array, "coordinates directions"]

    def field(self, t: Array, point: Point) -> Point:
        (y, frame, _), chart = self.unravel(point), Chart(self.team, self.fixed)
        directions = self.basis @ frame
        stretch = directions.T @ chart.policy_jacobian(y, directions)
        turn = jnp.tril(stretch, -1)
        return ravel_pytree((chart.velocity(y), frame @ (turn - turn.T), jnp.diagonal(stretch)))[0]

    def settle(self, y: Point) -> Point:
        return y

    def error(self, y0: Point, y1: Point, estimate: Point) -> Float[Array, ""]:
        allowed = self.limits.atol + self.limits.rtol * jnp.maximum(abs(y0), abs(y1))
        return jnp.nan_to_num(jnp.sqrt(((estimate / allowed) ** 2).mean()), nan=jnp.inf)


@dataclasses.dataclass(frozen=True)
class _Exponents(Run):
    def __call__(self, inputs: tuple[Team, Start, Whole], mode: Mode) -> tuple[Array, Array]:
        team, start, (basis, times) = *inputs[:2], inputs[2].value
        memories, status = begin(team, start, 0.0)
        chart, size = Chart(team, memories), basis.shape[1]
        chart.team.refuse_unmarked_jumps(memories)
        first, unravel = ravel_pytree((chart.origin, jnp.eye(size), jnp.zeros(size)))
        flow = _FrameFlow(team, memories, jnp.zeros(()), 1.0, _LIMITS, unravel, basis)
        stepper = Smooth(flow, times[1], mode, diffrax.Tsit5())
        growth, *_, status = follow(stepper, first, status, times, lambda _, point: (unravel(point)[2], jnp.int32(0)))
        return jnp.sort((growth[1] - growth[0]) / (times[1] - times[0]))[::-1], status
