"""Following curves of rest points, and finding where they fold, split or change stability."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmal.analysis.coordinates import Chart
from jaxmal.analysis.programs import compiled
from jaxmal.analysis.rest_points.stability import (
    Linearisation,
    Spectrum,
    linearisation,
    nudge,
    spectrum,
    with_smoothness,
)
from jaxmal.analysis.roots import OnCurve, step_along, value_and_jacobian
from jaxmal.analysis.rows import bisect, take
from jaxmal.core.fingerprints import Traced
from jaxmal.run.system import Memories

_LONGEST_STEP = 0.04
_MOST_POINTS = 50_000
# A branch that leaves its face is followed until an action's probability is this small.
_VANISHING = 1e-9


@compiled
def advance_along(
    family: Traced,
    constants: Any,
    bounds: Array,
    anchor: Memories,
    rate_scale: Array,
    point: Array,
    direction: Array,
    length: Array,
) -> Any:
    """A point is the coordinates, with logarithms compressed by asinh, then the parameter's share of the way."""

    def chart_at(share: Array | float) -> Chart:
        return Chart(family(constants, bounds[0] + share * (bounds[1] - bounds[0])), anchor)

    def located(point: Array) -> tuple[Chart, Array]:
        chart = chart_at(point[-1])
        return chart, jnp.where(chart.in_logs, jnp.sinh(point[:-1]), point[:-1] * units)

    def equations(point: Array) -> Array:
        chart, y = located(point)
        return chart.imbalance(y, rate_scale) * chart.units / units

    units = chart_at(0.0).units
    step = step_along(equations, point, direction, length)
    chart, y = located(step.point)
    nearby = jax.vmap(lambda y: linearisation(chart, y, *value_and_jacobian(chart.change, y)))(
        y + jnp.array([[0], [1], [-1]]) * nudge(chart)
    )
    return step, chart.is_consistent(y), with_smoothness(*(take(nearby, row) for row in range(3)))


class BranchPoint(NamedTuple):
    curve: OnCurve
    valid: bool
    linearisation: Linearisation
    spectrum: Spectrum

    @property
    def place(self) -> np.ndarray:
        return np.concatenate([*(x.ravel() for x in self.linearisation.policy), self.curve.point])


class Tracker:
    """Follows branches, and queues those that it meets on the way."""

    def __init__(
        self, advance: Callable[..., Any], widen: Callable[[Memories, np.ndarray], Memories], discrete: bool
    ) -> None:
        self._advance, self._widen, self._discrete = advance, widen, discrete
        self.branches: list[list[BranchPoint]] = []
        self.special: list[tuple[str, BranchPoint]] = []
        self.seeds: list[tuple[Memories, float, np.ndarray, np.ndarray, float]] = []

    def step(
        self, setting: tuple[Memories, float], point: np.ndarray, direction: np.ndarray, length: float
    ) -> BranchPoint:
        curve, valid, here = self._advance(*setting, point, direction, float(length))
        finite = np.isfinite(here.jacobian).all() and np.isfinite(curve.tangent).all()
        curve = curve._replace(sound=curve.sound & finite)
        return BranchPoint(
            curve, valid, here, spectrum(here, self._discrete) if finite else Spectrum(*np.full((3, 1), np.nan))
        )

    def explore(self) -> None:
        while self.seeds:
            anchor, rate_scale, point, direction, length = self.seeds.pop(0)
            setting = anchor, rate_scale
            # A first, rough step finds the curve's tangent; a second confirms the point.
            first = self.step(setting, point, direction, length)
            first = self.step(setting, first.curve.point, first.curve.tangent, 0)
            if not (first.curve.sound and first.valid and -1e-9 <= first.curve.point[-1] <= 1 + 1e-9) or self._known(
                first
            ):
                continue
            forward, closed = self._follow(setting, first)
            backward = (
                []
                if closed
                else self._follow(setting, first._replace(curve=first.curve._replace(tangent=-first.curve.tangent)))[0]
            )
            self.branches.append([*backward[::-1], first, *forward])

    def _known(self, point: BranchPoint) -> bool:
        same_face = (
            points for points in self.branches if (points[0].linearisation.on_face == point.linearisation.on_face).all()
        )
        return any(
            _distance(point.curve.point, np.array([each.curve.point for each in points])) < 2e-3 for points in same_face
        )

    def _follow(self, setting: Any, first: BranchPoint) -> tuple[list[BranchPoint], bool]:
        """The points after `first`, and whether they come back to it."""
        points, last, length = list[BranchPoint](), first, _LONGEST_STEP / 8
        while length > 1e-9:
            if len(points) > _MOST_POINTS:
                raise RuntimeError(f"A branch did not end within {_MOST_POINTS:,} points; narrow the bounds.")
            (point, tangent, *_), across = last.curve, np.eye(len(last.curve.point))[-1]
            room = (float(tangent[-1] > 0) - point[-1]) / tangent[-1] if tangent[-1] else np.inf
            if room < 1e-10:
                break
            if room <= length:
                following = self.step(setting, point + room * tangent, np.sign(tangent[-1]) * across, 0)
                sound = (
                    following.curve.tangent @ tangent > 0.9
                    and np.linalg.norm(following.curve.point - point) < 1.5 * room + 1e-9
                )
                following = (
                    self.step(setting, following.curve.point, following.curve.tangent, 0) if sound else following
                )
                sound = sound and following.curve.sound
            else:
                following = self.step(setting, point, tangent, length)
                sound = following.curve.sound and -1e-9 <= following.curve.point[-1] <= 1 + 1e-9
            if not (sound and following.valid):
                length = min(length, room) / 2
                continue
            if _leaves_face(following):
                break
            if following.spectrum.rising != last.spectrum.rising:
                points.append(self._mark(setting, last, following))
            points.append(following)
            if len(points) > 8 and _distance(first.curve.point, np.array([point, following.curve.point])) < 2e-3:
                return [*points[:-1], first], True
            last, length = following, min(_LONGEST_STEP, length / np.clip(following.curve.strain, 0.5, 2))
        return points, False

    def _mark(self, setting: Any, before: BranchPoint, after: BranchPoint) -> BranchPoint:
        """Locate the change of stability between two points, and queue any side branch."""
        (point, tangent, *_), at = before.curve, after

        def is_before(share: np.ndarray) -> bool:
            nonlocal at
            trial = self.step(setting, point, tangent, share * (after.curve.point - point) @ tangent)
            at = trial if (finite := np.isfinite(trial.spectrum.relative.real).any()) else at
            return bool(finite) and trial.spectrum.rising == before.spectrum.rising

        bisect(is_before, (), 24)
        critical = np.argmin(abs(at.spectrum.relative.real))
        turned = before.curve.tangent[-1] * after.curve.tangent[-1] < 0
        kind = "hopf" if abs(at.spectrum.relative[critical].imag) > 1e-3 else "fold" if turned else "branch"
        if kind == "hopf" and at.spectrum.multipliers is not None:
            kind = "period doubling" if abs(at.spectrum.multipliers[critical] + 1) < 1e-3 else "neimark-sacker"
        shown = len(at.place) - len(point)
        if not any(
            abs(np.append(at.place[:shown], at.place[-1]) - np.append(other.place[:shown], other.place[-1])).max()
            < 1e-4
            for _, other in self.special
        ):
            self.special.append((kind, at))
            if kind == "branch":
                self._queue_side_branches(setting, at, tangent)
        return at

    def _queue_side_branches(self, setting: Any, at: BranchPoint, tangent: np.ndarray) -> None:
        (anchor, rate_scale), here = setting, at.linearisation
        invading = here.alive & ~here.on_face & (abs(here.change) < 1e-5 * here.rate_scale)
        if invading.any():
            # Actions that start to grow here lead into a larger face, alone or together.
            for entering in [*np.eye(len(invading), dtype=bool)[invading], invading]:
                point = np.where(np.append(entering, False), np.arcsinh(np.log(1e-4)), at.curve.point)
                self.seeds.append(
                    (
                        self._widen(anchor, entering),
                        rate_scale,
                        point,
                        np.append(entering, 0) / np.sqrt(entering.sum()),
                        0,
                    )
                )
            return
        _, sizes, rows = np.linalg.svd(
            np.vstack([self.step(setting, at.curve.point, tangent, 0).curve.jacobian, tangent])
        )
        for direction in rows[sizes < max(1e-4, 2 * sizes[-1])]:
            self.seeds += [(anchor, rate_scale, at.curve.point, sign * direction, 0.02) for sign in (1, -1)]


def _leaves_face(point: BranchPoint) -> bool:
    here = point.linearisation
    vanishing = here.on_face & (here.simplices >= 0) & (point.curve.point[:-1] < np.arcsinh(np.log(_VANISHING)))
    return bool(vanishing.any() and abs(point.curve.tangent[-1]) < 1e-5)


def _distance(point: np.ndarray, line: np.ndarray) -> float:
    """From a point to a polyline."""
    starts, spans = line, np.diff(line, axis=0, append=line[-1:])
    shares = np.clip(((point - starts) * spans).sum(-1) / np.maximum((spans**2).sum(-1), 1e-30), 0, 1)
    return np.linalg.norm(starts + shares[:, None] * spans - point, axis=-1).min()
