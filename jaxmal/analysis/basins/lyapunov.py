"""Lyapunov exponents, measured in probabilities and not in their logarithms."""

import dataclasses
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxmal.analysis.basins.perturbations import Frame
from jaxmal.analysis.basins.time_scale import rate_scale_of
from jaxmal.analysis.coordinates import Chart, autonomous, jacobian_cost
from jaxmal.analysis.memories import generic
from jaxmal.analysis.programs import compiled
from jaxmal.backend import Mode, before, run_batch
from jaxmal.core.axes import pytree, replace
from jaxmal.core.checks import as_count, as_numbers, enforce, is_traced, positive, satisfied, within
from jaxmal.core.tables import row, with_row
from jaxmal.games.base import Game
from jaxmal.run.failures import Run, Status, first_failure
from jaxmal.run.ode.flow import Flow, Limits, Point
from jaxmal.run.ode.paths import follow
from jaxmal.run.ode.smooth import Smooth
from jaxmal.run.saving import Problem
from jaxmal.run.starts import StartLike, as_start, begin
from jaxmal.run.stepping import MAX_STEP
from jaxmal.run.system import Memories, Models, System

# For one step. With all exponents, a game of 2×2 actions reaches it at about 25 states.
MAX_COST = 2 * 10**6
_LEAST_MAP_STEPS = 20_000
# So many exponents cost no more than a few runs, so with a horizon they have no limit of size.
_FEW = 4
_LIMITS = Limits(1e-10, 1e-8, 10**7)


def lyapunov_exponents(
    dynamics: Models,
    game: Game,
    start: StartLike,
    horizon: ArrayLike | None = None,
    *,
    transient: ArrayLike = 0.2,
    count: int | None = None,
    discrete: bool | None = None,
    throw: bool = True,
) -> Float[Array | np.ndarray, "... exponents"]:
    """The mean rates at which nearby paths part, from the largest down.

    The game, the parameters and the start may have leading axes, and it works under `jit`, `vmap` and `sweep`.

    Args:
        horizon: by default 2,000 times the model's time scale. Expect an error of about 1 / horizon on a path that
            keeps moving.
        transient: the first share of the horizon, which is left out of the mean.
        count: how many to give, which also sets the cost. By default it is all of them.
        discrete: whether to study the map or the flow. By default a model is studied as it is defined.
        throw: if false, a failed run has NaN exponents instead of raising.

    Returns:
        Rates per unit of time, or per step of a map. Where traced or batched `legal` masks leave a game fewer
        dimensions, the last are NaN.

    Examples:
        >>> start = [0.9, 0.1], [0.9, 0.1]
        >>> print(jm.lyapunov_exponents(jm.dynamics.Replicator(), jm.games.stag_hunt(), start, count=1).round(2))
        [-1.]
    """
    few = horizon is not None and count is not None and as_count("count", count) <= _FEW
    system = autonomous(dynamics, game, "lyapunov_exponents", discrete, batched=True, jacobian=not few)
    example, legal = generic(system), getattr(game, "legal", None)
    if legal is not None and not is_traced(legal) and all(mask.ndim == 2 for mask in legal):
        example = replace(example, game=replace(example.game, legal=legal))
    most = round(float(_dimension(example)))
    if (count := most if count is None else as_count("count", count)) > most:
        raise ValueError(f"count is {count}, but this model has only {most} exponents in this game.")
    if horizon is None and (cost := jacobian_cost(game) * count / max(most, 1)) > MAX_COST:
        raise ValueError(
            f"Each of the many steps to the default horizon takes about {cost:.0e} operations in this game, but the "
            f"limit is {MAX_COST:.0e}. Pass a horizon, or a smaller count; at a rest point, use its eigenvalues."
        )
    times = None if horizon is None else as_numbers("horizon", horizon), as_numbers("transient", transient)
    enforce(_requirements(system, *times))
    problem = Problem(system, as_start(system, start), None, None, times)
    return run_batch(_Exponents(count), problem, throw=throw, on_host=True)[0]


def _requirements(system: System, horizon: Any, transient: Any) -> list[Any]:
    given = (
        []
        if horizon is None
        else [within("horizon", horizon, 1, MAX_STEP) if system.discrete else positive("horizon", horizon)]
    )
    return [*given, within("transient", transient, 0, 0.99)]


@compiled
def _dimension(system: System) -> Array:
    uniform = [jnp.ones(system.game.table_shape(k)) / count for k, count in enumerate(system.game.num_actions)]
    return _directions(Chart.around(system.prepared(), uniform))


def _directions(chart: Chart) -> Array:
    numbers = chart.simplex_numbers()
    # Each simplex that can move has one direction fewer than it has actions.
    return chart.alive.sum() - jnp.zeros_like(numbers).at[numbers].max(1 * (chart.alive & (numbers >= 0))).sum()


def _orthonormal(frame: Frame) -> tuple[Frame, Array]:
    """By Gram and Schmidt. Also the length that was left of each column."""
    units = frame.units[:, 0]

    def one(rows: Array, k: Array) -> tuple[Array, Array]:
        length = jnp.linalg.norm(units * row(rows, k))
        own = row(rows, k) * jnp.where(length > 0, 1 / length, 0)
        shares = jnp.where(jnp.arange(len(rows)) > k, rows @ (units * own * units), 0)
        return with_row(rows - shares[:, None] * own, k, own), jnp.maximum(length, jnp.finfo(rows.dtype).tiny)

    rows, lengths = jax.lax.scan(one, frame.columns.T, jnp.arange(frame.columns.shape[1]))
    return frame._replace(columns=rows.T), lengths


def _squares(frame: Frame, chart: Chart) -> Array:
    """The units keep these at 1: for each logarithm, the square of its probability and of its perturbations."""
    squares = (frame.columns**2).sum(1) + frame.probabilities(chart)[:, 0] ** 2
    return jnp.where(chart.in_logs & (squares > 0), squares, 1)


def _rescaled(frame: Frame, chart: Chart) -> Frame:
    squares = _squares(frame, chart)
    return Frame(frame.y, frame.columns * jax.lax.rsqrt(squares)[:, None], frame.log_units + jnp.log(squares) / 2)


def _weight(time: Array, times: Array) -> Array:
    """The mean under these weights is the least-squares slope of the growth, which its two ends hardly sway."""
    share = jnp.clip((time - times[0]) / (times[1] - times[0]), 0, 1)
    return 6 * share * (1 - share) / (times[1] - times[0])


@pytree
@dataclasses.dataclass(frozen=True)
class _FrameFlow(Flow):
    """A path, an orthonormal frame that turns with its perturbations, and their mean growth."""

    times: Float[Array, " 2"]

    def field(self, t: Array, point: Point) -> Point:
        chart = Chart(self.system, self.fixed)
        frame = self.unravel(point)[0].tangent(chart)
        (_, pushed, _), growths = frame.pushed(chart)
        columns, dual = frame.columns, (frame.units * frame.columns * frame.units).T
        turn, stretch = pushed, jnp.diagonal(dual @ pushed)
        # Each column loses what would stretch it, or turn it towards an earlier one. Doing that twice keeps errors in
        # the frame's lengths and angles from growing.
        for _ in range(2):
            shares = dual @ turn
            turn -= columns @ (jnp.triu(shares) + jnp.tril(shares, -1).T)
        moves = (columns * turn).sum(1) + frame.probabilities(chart)[:, 0] ** 2 * growths
        rescaling = jnp.where(chart.in_logs, moves / _squares(frame, chart), 0)
        rates = Frame(chart.velocity(frame.y), turn - rescaling[:, None] * columns, rescaling)
        return ravel_pytree((rates, _weight(t, self.times) * stretch))[0]

    def settle(self, y: Point) -> Point:
        return y

    def error(self, y0: Point, y1: Point, estimate: Point) -> Float[Array, ""]:
        allowed = self.limits.atol + self.limits.rtol * jnp.maximum(abs(y0), abs(y1))
        return jnp.nan_to_num(jnp.sqrt(((estimate / allowed) ** 2).mean()), nan=jnp.inf)


@dataclasses.dataclass(frozen=True)
class _Exponents(Run):
    count: int

    compact: ClassVar[bool] = True
    has_throw: ClassVar[bool] = True

    def check_derivative(self, first: bool) -> None:
        raise TypeError("lyapunov_exponents has no derivative; on a chaotic path that would grow with the horizon.")

    def __call__(self, problem: Problem, mode: Mode) -> tuple[Array, Array]:
        system, (horizon, transient) = problem.prepared().system, problem.options
        memories, status = begin(system, problem.start, 0.0)
        if system.at(0.0).jumps(memories):
            raise ValueError(
                "lyapunov_exponents needs a continuous field, but this model's jumps; use its smooth counterpart."
            )
        system.at(0.0).refuse_unmarked_jumps(memories)
        status = first_failure(status, (satisfied(_requirements(system, horizon, transient)), Status.BAD_TIMES))
        if horizon is None:
            horizon = jnp.clip(
                2000 / rate_scale_of(system), *(_LEAST_MAP_STEPS, MAX_STEP) if system.discrete else (0, None)
            )
        system = replace(system, for_jacobians=self.count > sum(system.game.num_actions))
        times, chart = (status == Status.OK) * horizon * jnp.array([transient, 1]), Chart(system, memories)
        exists = jnp.arange(self.count) < _directions(chart)
        # A generic frame has a share of every mode. Its first columns do not depend on the count.
        columns = exists * np.random.default_rng(0).normal(size=(self.count, len(chart.origin))).T
        frame = _rescaled(_orthonormal(Frame(chart.origin, columns, 0 * chart.origin).tangent(chart))[0], chart)
        if system.discrete:
            frame, rates = _along_map(chart, frame, times.astype(np.int32))
            status = first_failure(status, (jnp.isfinite(rates).all(), Status.NOT_FINITE))
        else:
            frame, rates, status = _along_flow(system, memories, frame, times, status)
        last = chart.memories(frame.y)
        status = first_failure(status, replace(problem, system=system).observe(last, horizon)[1])
        return -jnp.sort(jnp.where(exists, -rates, jnp.nan)), status


def _along_flow(system: System, memories: Memories, frame: Frame, times: Array, status: Array) -> tuple[Any, ...]:
    """The last frame, its rates of growth between two times, and the status."""
    first, unravel = ravel_pytree((frame, jnp.zeros(frame.columns.shape[1])))
    flow = _FrameFlow(system, memories, jnp.zeros(()), 1.0, _LIMITS, unravel, times)
    stepper = Smooth(flow, times[1], Mode.PLAIN, diffrax.Tsit5())
    _, last, _, status = follow(stepper, first, status, times[1:], lambda *_: (0, jnp.int32(0)))
    return *unravel(last), status


def _along_map(chart: Chart, frame: Frame, times: Array) -> tuple[Frame, Array]:
    def step(carry: Any) -> Any:
        time, frame, growth, total = carry
        (frame, lengths), weight = _orthonormal(frame.pushed(chart)[0]), _weight(time + 0.5, times)
        return time + 1, _rescaled(frame, chart), growth + weight * jnp.log(lengths), total + weight

    first = jnp.zeros_like(times[0]), frame, jnp.zeros(frame.columns.shape[1]), 0.0
    _, frame, growth, total = jax.lax.while_loop(lambda carry: before(carry[0], times[1]), step, first)
    return frame, growth / total
