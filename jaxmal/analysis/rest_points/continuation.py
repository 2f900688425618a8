"""Rest points as a parameter changes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmal.analysis.coordinates import Chart, autonomous, prepared
from jaxmal.analysis.precision import in_float64, widened
from jaxmal.analysis.programs import compiled
from jaxmal.analysis.rest_points.branches import BranchPoint, Tracker, advance_along
from jaxmal.analysis.rest_points.search import search
from jaxmal.analysis.rest_points.sliding import advance_on_tie, symmetric_sliding_points
from jaxmal.analysis.rest_points.stability import Spectrum, growth_across, stacked
from jaxmal.analysis.rows import take
from jaxmal.analysis.tables import counted, policy_columns, studied, table
from jaxmal.core.fingerprints import Traced
from jaxmal.games.policies import as_users_see
from jaxmal.run.starts import StartLike
from jaxmal.run.system import Memories, System
from jaxmal.run.trajectory import Labels


@dataclasses.dataclass(frozen=True)
class Branch:
    """One curve of rest points, in order. The first axis of each array runs along it.

    On a `sliding` one, ε-greedy learners rest on a tie, as in `rest_points`.
    """

    parameter: np.ndarray
    policy: tuple[np.ndarray, ...]
    q: tuple[np.ndarray | None, ...] | None
    eigenvalues: np.ndarray
    multipliers: np.ndarray | None
    stability: np.ndarray
    sliding: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Continuation:
    """The `branches`, and each special point's `kind`, `parameter` and `policy`.

    The kinds are "fold" and "branch"; for a flow "hopf"; and for a map "period doubling" and "neimark-sacker".
    """

    branches: list[Branch]
    kind: np.ndarray
    parameter: np.ndarray
    policy: tuple[np.ndarray, ...]
    discrete: bool
    labels: Labels

    def __repr__(self) -> str:
        title = f"{counted(len(self.branches), 'branch', 'branches')} of the {studied(self.discrete)}"
        title += f" with {counted(len(self.kind), 'special point')}"
        return table(
            title, {"kind": self.kind, "parameter": self.parameter, **policy_columns(self.labels, self.policy)}
        )


@compiled
def _compressed(system: System, anchor: Memories, y: Array) -> Array:
    chart = Chart(system, anchor)
    return jnp.where(chart.in_logs, jnp.arcsinh(y), y / chart.units)


@compiled
def _widened(system: System, anchor: Memories, entering: Array) -> Memories:
    return Chart(system, anchor).widened(entering)


@in_float64
def continuation(
    problem: Callable[[Any], tuple[Any, Any]],
    bounds: tuple[float, float],
    *,
    base: StartLike | None = None,
    interior: bool = False,
    discrete: bool | None = None,
) -> Continuation:
    """Follow the rest points of `dynamics, game = problem(parameter)` while the parameter runs between two bounds.

    Branches are seeded by `rest_points` at both ends and in the middle, and followed around folds and onto side
    branches. Faces that an entropy term repels from, whatever the parameter, are left out. `base`, `interior` and
    `discrete` are as in `rest_points`.

    Args:
        problem: a function of one number, written with `jax.numpy`.
        bounds: the first and last value of that number.

    Returns:
        The `.branches`, and the `.kind`, `.parameter` and `.policy` of each special point.

    Examples:
        >>> game = jm.PopulationGame([[1, 0], [0, 1]])
        >>> found = jm.continuation(lambda heat: (jm.dynamics.Logit(heat), game), (0.3, 0.8), interior=True)
        >>> print(found.kind[0], f"{found.parameter[0]:.3f}")
        branch 0.500
    """
    ends = np.asarray(bounds, float)
    if ends.shape != (2,) or not np.isfinite(ends).all() or ends[0] == ends[1]:
        raise ValueError(f"bounds is {bounds!r:.60}, but needs to be two different finite numbers.")

    def system_at(parameter: Any) -> Any:
        dynamics, game = widened(tuple(problem(parameter)))
        return autonomous(dynamics, game, "continuation", discrete, roots=True)

    family, constants = Traced.of(lambda parameter: system_at(parameter).prepared(), ends[0], lifts=lambda _: True)
    advance = functools.partial(advance_along, family, constants, ends)
    systems = {
        share: prepared(system_at(jax.device_put(ends[0] + share * (ends[1] - ends[0]))))
        for share in (0.0, 1.0, 0.4817)
    }
    tracker = Tracker(advance, functools.partial(_widened, systems[0.0]), as_map := systems[0.0].discrete)
    sliding, unit = (
        Tracker(functools.partial(advance_on_tie, family, constants, ends), lambda pair, _: pair, False),
        0.0,
    )
    for share, system in systems.items():
        found = search(system, base, interior, None, 0)
        for row in np.flatnonzero(~found.continuum):
            anchor, here = take((found.anchors, found.linearisation), row)
            if not np.isinf(growth_across(here)).any():
                point = np.append(_compressed(systems[0.0], anchor, here.y), share)
                tracker.seeds.append((anchor, float(here.rate_scale), point, np.eye(len(point))[-1], 0))
        if (points := symmetric_sliding_points(system)) is not None:
            unit = unit or float(abs(points.q).max(initial=0))
            for q, weight, pair in zip(*points[1:], strict=True):
                point = np.append(q / (unit or 1), [weight, share])
                sliding.seeds.append((pair, unit or 1.0, point, np.eye(len(point))[-1], 0))
    tracker.explore()
    sliding.explore()

    game = systems[0.0].game

    def gathered(points: list[BranchPoint]) -> tuple[np.ndarray, Any, Any]:
        parameter = ends[0] + np.array([point.curve.point[-1] for point in points]) * (ends[1] - ends[0])
        rows = [point.linearisation[:2] for point in points]
        empty = tuple(np.zeros((0, *game.table_shape(k))) for k in range(game.num_players)), None
        return parameter, *as_users_see(game, jax.tree.map(lambda *leaves: np.stack(leaves), *rows) if rows else empty)

    def branch(points: list[BranchPoint], slides: bool) -> Branch:
        if slides:
            unknown = Spectrum(*np.full((3, sum(game.num_actions)), np.nan))
            points = [point._replace(spectrum=unknown) for point in points]
        stability = np.array([point.spectrum.stability for point in points])
        multipliers = stacked([point.spectrum.multipliers for point in points], 1.0) if as_map else None
        return Branch(
            *gathered(points), stacked([point.spectrum.values for point in points]), multipliers, stability, slides
        )

    special = sorted(tracker.special + sliding.special, key=lambda entry: entry[1].curve.point[-1])
    kinds = np.array([kind for kind, _ in special], str)
    return Continuation(
        [branch(points, each is sliding) for each in (tracker, sliding) for points in each.branches],
        kinds,
        *gathered([point for _, point in special])[:2],
        as_map,
        Labels.of(game),
    )
