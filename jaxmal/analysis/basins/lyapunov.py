"""Lyapunov exponents, measured in probabilities and not in their logarithms."""

import dataclasses
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxmal.analysis.basins.survey import survey
from jaxmal.analysis.coordinates import Chart, autonomous, jacobian_cost
from jaxmal.analysis.precision import in_float64
from jaxmal.backend import Mode, before, run_batch
from jaxmal.core.axes import Whole, record
from jaxmal.core.checks import as_count, enforce, positive, within
from jaxmal.core.tables import row, with_row
from jaxmal.dynamics import PiecewiseReplicator, Projection
from jaxmal.games.base import Game
from jaxmal.run.failures import Run, Status, then
from jaxmal.run.ode.flow import Flow, Limits, Point
from jaxmal.run.ode.paths import follow
from jaxmal.run.ode.smooth import Smooth
from jaxmal.run.starts import Start, as_start, begin
from jaxmal.run.stepping import MAX_STEP, apply_change
from jaxmal.run.team import Memories, Team, motion_at

# For one Jacobian. A game of 2×2 actions reaches it at about 25 states.
MAX_COST = 2 * 10**6
_LEAST_MAP_STEPS = 20_000
_LIMITS = Limits(1e-10, 1e-8, 10**7)


@in_float64
def lyapunov_exponents(
    dynamics: Any,
    game: Game,
    start: Any,
    horizon: float | None = None,
    *,
    transient: float = 0.2,
    count: int | None = None,
    discrete: bool | None = None,
) -> Float[np.ndarray, "... exponents"]:
    """The mean rates at which nearby paths part, from the largest down. The start may have leading axes.

    They are averaged over `horizon`, by default 2,000 times the model's time scale, after its first share `transient`.
    Expect an error of about 1 / horizon on a path that keeps moving.

    Args:
        count: how many to give, which also sets the cost. By default it is all of them.
        discrete: whether to study the map or the flow. By default a model is studied as it is defined.
    """
    team = autonomous(dynamics, game, "lyapunov_exponents", discrete)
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
    horizon = max(2000 / pace, _LEAST_MAP_STEPS * team.discrete) if horizon is None else horizon
    if (count := basis.shape[1] if count is None else as_count("count", count)) > basis.shape[1]:
        raise ValueError(f"count is {count}, but this model has only {basis.shape[1]} exponents in this game.")
    enforce([positive("horizon", horizon), within("transient", transient, 0, 0.99)])
    # A generic frame has a share of every mode.
    basis = basis @ np.linalg.qr(np.random.default_rng(0).normal(size=(basis.shape[1],) * 2))[0]
    times = horizon * np.array([transient, 1.0])
    if team.discrete:
        enforce([within("horizon", horizon, 1, MAX_STEP)])
        times = times.astype(np.int32)
    return np.asarray(run_batch(_Exponents(count), (team, start, Whole((basis, times))), throw=True)[0])


Frame = Float[Array, "directions count"]


def _orthonormal(frame: Frame) -> tuple[Frame, Array]:
    """By Gram and Schmidt. Also the length that was left of each column."""

    def one(rows: Array, k: Array) -> tuple[Array, Array]:
        length = jnp.maximum(jnp.linalg.norm(own := row(rows, k)), jnp.finfo(rows.dtype).tiny)
        shares = jnp.where(jnp.arange(len(rows)) > k, rows @ (own / length), 0)
        return with_row(rows - shares[:, None] * (own / length), k, own / length), length

    rows, lengths = jax.lax.scan(one, frame.T, jnp.arange(frame.shape[1]))
    return rows.T, lengths


@record
@dataclasses.dataclass(frozen=True)
class _FrameFlow(Flow):
    """A path, an orthonormal frame that turns with its perturbations, and their logarithmic growth."""

    basis: Float[Array, "coordinates directions"]

    def field(self, t: Array, point: Point) -> Point:
        (y, frame, _), chart = self.unravel(point), Chart(self.team, self.fixed)
        pushed = self.basis.T @ chart.policy_jacobian(y, self.basis @ frame)
        stretch = frame.T @ pushed
        turn = frame @ (jnp.tril(stretch, -1) - jnp.tril(stretch, -1).T)
        if frame.shape[1] < len(frame):
            # What leads out of its span. Projecting twice keeps errors in the frame's lengths from growing.
            outside = pushed - frame @ stretch
            turn += outside - frame @ (frame.T @ outside)
        return ravel_pytree((chart.velocity(y), turn, jnp.diagonal(stretch)))[0]

    def settle(self, y: Point) -> Point:
        return y

    def error(self, y0: Point, y1: Point, estimate: Point) -> Float[Array, ""]:
        allowed = self.limits.atol + self.limits.rtol * jnp.maximum(abs(y0), abs(y1))
        return jnp.nan_to_num(jnp.sqrt(((estimate / allowed) ** 2).mean()), nan=jnp.inf)


@dataclasses.dataclass(frozen=True)
class _Exponents(Run):
    count: int

    def __call__(self, inputs: tuple[Team, Start, Whole], mode: Mode) -> tuple[Array, Array]:
        team, start, (basis, times) = *inputs[:2], inputs[2].value
        memories, status = begin(team, start, 0.0)
        team.at(0.0).refuse_unmarked_jumps(memories)
        growth, status = (_along_map if team.discrete else _along_flow)(
            team, memories, status, basis, self.count, times
        )
        return jnp.sort(growth / (times[1] - times[0]))[::-1], status


def _along_flow(team: Team, memories: Memories, status: Array, basis: Array, count: int, times: Array) -> Any:
    """The frame's logarithmic growth between two times, and the status."""
    first, unravel = ravel_pytree((Chart(team, memories).origin, jnp.eye(basis.shape[1], count), jnp.zeros(count)))
    flow = _FrameFlow(team, memories, jnp.zeros(()), 1.0, _LIMITS, unravel, basis)
    stepper = Smooth(flow, times[1], Mode.PLAIN, diffrax.Tsit5())
    growth, *_, status = follow(stepper, first, status, times, lambda _, point: (unravel(point)[2], jnp.int32(0)))
    return growth[1] - growth[0], status


def _along_map(team: Team, memories: Memories, status: Array, basis: Array, count: int, times: Array) -> Any:
    def step(carry: Any) -> Any:
        time, memories, frame, growth = carry
        chart = Chart(team, memories)
        frame, lengths = _orthonormal(basis.T @ chart.policy_jacobian(chart.origin, basis @ frame))
        memories = tuple(map(apply_change, memories, motion_at(team, memories, time)))
        return time + 1, memories, frame, growth + jnp.where(time >= times[0], jnp.log(lengths), 0)

    first = jnp.zeros_like(times[0]), memories, jnp.eye(basis.shape[1], count), jnp.zeros(count)
    growth = jax.lax.while_loop(lambda carry: before(carry[0], times[1]), step, first)[-1]
    return growth, then(status, (jnp.isfinite(growth).all(), Status.NOT_FINITE))
