"""Maps of cells and of basins."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from scipy.spatial import KDTree

from jaxmal.analysis.basins.attractors import Basins
from jaxmal.analysis.basins.separatrix import BasinBoundary
from jaxmal.analysis.cells.boundaries import CellBoundaries
from jaxmal.analysis.precision import in_float64
from jaxmal.analysis.rows import distinct_masks
from jaxmal.analysis.tables import cell_name
from jaxmal.games.base import Game, PolicyLike
from jaxmal.games.evaluation import cell_of
from jaxmal.plot.planes import Plane, State, has_plane, plane_of
from jaxmal.plot.style import legend_entry, text, tint

_PIXELS = 400


def _pixels(plane: Plane) -> np.ndarray:
    return np.stack(np.meshgrid(*plane.ticks(_PIXELS)), -1).reshape(-1, 2)


def _paint(ax: Axes, plane: Plane, regions: np.ndarray, names: dict[int, str]) -> None:
    """Each pixel has the number of its region. Those without a name stay blank."""
    image = np.zeros((_PIXELS**2, 4))
    for number, name in names.items():
        shade = tint(number) if number >= 0 else (0.85,) * 3
        image[regions == number] = *shade, 1
        legend_entry(ax, text(name), marker="s", markersize=9, linestyle="", color=shade)
    xs, _ = plane.ticks(_PIXELS)
    half = (xs[1] - xs[0]) / 2
    artist = AxesImage(
        ax, origin="lower", interpolation="nearest", extent=(xs[0] - half, xs[-1] + half, 0, 1), zorder=0
    )
    artist.set_data(image.reshape(_PIXELS, _PIXELS, 4))
    if plane.is_line:
        artist.set_transform(ax.get_xaxis_transform())
    artist.set_clip_path(ax.patch)
    ax.add_image(artist)


def cell_map(
    game: Game,
    state: State,
    boundaries: CellBoundaries | None = None,
    *,
    base: PolicyLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The cells of `state` over another state's policies, with the exact curves from `cell_boundaries` if given.

    Args:
        base: the policy in all further states.

    Returns:
        The `ax`.

    Examples:
        >>> print(len(jm.plot.cell_map(jm.games.common_interest(), 0).get_legend().texts))
        2
    """
    state = game.state_index(state)
    plane, ax = plane_of(game, None if has_plane(ax) else (state + 1) % game.num_states, ax)
    policy, inside = plane.lift(game, _pixels(plane), base)
    # In float32, pixels next to a boundary would show as cells with ties.
    masks = np.asarray(in_float64(cell_of)(game, policy))[:, state]
    first, cells = distinct_masks(masks.reshape(len(masks), -1))
    regions = np.full(len(inside), -1)
    regions[inside] = cells
    _paint(
        ax,
        plane,
        regions,
        {n: f"{game.state_names[state]}: {cell_name(plane.labels, mask)}" for n, mask in enumerate(masks[first])},
    )
    for curve in (boundaries and boundaries.curves) or ():
        Axes.plot(ax, *plane.project(curve).T, color="black", linewidth=0.8, zorder=1)
    return ax


def basin_map(
    basins: Basins,
    starts: PolicyLike,
    boundary: BasinBoundary | None = None,
    *,
    state: State | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each pixel takes the basin of the nearest of the `starts`. The points of a `basin_boundary` are drawn on top.

    Args:
        basins: the result of `jaxmal.basins` on the `starts`.

    Returns:
        The `ax`.

    Examples:
        >>> model, game = jm.dynamics.Replicator(), jm.games.stag_hunt()
        >>> starts = ([[0.9, 0.1], [0.1, 0.9]],) * 2
        >>> print(jm.plot.basin_map(jm.basins(model, game, starts), starts).get_legend().texts[0].get_text())
        basin 0: 50%
    """
    plane, ax = plane_of(basins, state, ax)
    pixels, label = _pixels(plane), basins.label.ravel()
    regions = label[KDTree(plane.project(starts).reshape(-1, 2)).query(pixels)[1]]
    if plane.triangular:
        regions[pixels[:, 1] > 1 - 3**0.5 * abs(pixels[:, 0])] = -2
    names = {n: f"basin {n}: {share:.0%}" for n, share in enumerate(basins.share) if share} | (
        {-1: "undecided"} if label.min() < 0 else {}
    )
    _paint(ax, plane, regions, names)
    for n, position in enumerate(plane.project(basins.attractors)):
        Axes.plot(ax, *position, "*", markersize=14, color=tint(n), markeredgecolor="black", clip_on=False, zorder=5)
    legend_entry(ax, "attractor", marker="*", markersize=12, linestyle="", color="white", markeredgecolor="black")
    if boundary is not None:
        style: dict[str, Any] = {"marker": ".", "markersize": 3, "linestyle": "", "color": "black"}
        Axes.plot(ax, *plane.project(boundary.policy).T, **style)
        legend_entry(ax, "separatrix", **style)
    return ax
