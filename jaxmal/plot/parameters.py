"""Results over parameters."""

import itertools
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxmal.analysis.rest_points.continuation import Continuation
from jaxmal.plot.planes import Coordinate, State
from jaxmal.plot.style import axes, colour, legend_entry, text

_LINES: dict[str, dict[str, Any]] = {
    "stable": {"color": colour(0), "linestyle": "-", "zorder": 3},
    "saddle": {"color": colour(1), "linestyle": "--"},
    "unstable": {"color": colour(5), "linestyle": ":"},
    "neutral": {"color": colour(2), "linestyle": "-."},
    "undetermined": {"color": "0.6", "linestyle": "-"},
}
_SPECIAL = {
    "fold": ("fold", "o"),
    "branch": ("branch point", "s"),
    "hopf": ("Hopf point", "D"),
    "period doubling": ("period doubling", "v"),
    "neimark-sacker": ("Neimark–Sacker point", "D"),
}


def bifurcation(
    result: Continuation,
    *,
    player: int | str = 0,
    action: int | str = 0,
    state: State = 0,
    parameter: str = "parameter",
    ax: Axes | None = None,
) -> Axes:
    """One probability along each branch of a `continuation`. `parameter` labels the horizontal axis.

    Args:
        player, action, state: which probability, by index or name.

    Returns:
        The `ax`.

    Examples:
        >>> game = jm.PopulationGame([[1, 0], [0, 1]])
        >>> found = jm.continuation(lambda heat: (jm.dynamics.Logit(heat), game), (0.3, 0.8), interior=True)
        >>> print(jm.plot.bifurcation(found, parameter="temperature").get_xlabel())
        temperature
    """
    where, ax = Coordinate.named(result.labels, player, action, state), axes(ax)
    for branch in result.branches:
        points = np.column_stack([branch.parameter, where.of(result.labels, branch.policy)])
        # A stretch that ends at a special point takes its stability from its other end.
        special = np.isin(branch.parameter, result.parameter)
        kinds = np.where(
            special[:-1] | (branch.stability[:-1] == "undetermined"), branch.stability[1:], branch.stability[:-1]
        )
        for kind, group in itertools.groupby(range(len(kinds)), kinds.__getitem__):
            rows = list(group)
            ax.plot(*points[rows[0] : rows[-1] + 2].T, **_LINES[kind])
            legend_entry(ax, kind, **_LINES[kind])
    for kind, (name, marker) in _SPECIAL.items():
        if (chosen := result.kind == kind).any():
            style: dict[str, Any] = {
                "marker": marker,
                "linestyle": "",
                "color": "black",
                "markerfacecolor": "white",
                "zorder": 4,
            }
            ax.plot(result.parameter[chosen], where.of(result.labels, result.policy)[chosen], **style)
            legend_entry(ax, name, **style)
    ax.set(xlabel=text(parameter), ylabel=where.title(result.labels), ylim=(-0.03, 1.03))
    ax.margins(x=0)
    return ax


def heat_map(values: Any, *, ax: Axes | None = None, **style: Any) -> Axes:
    """A `sweep`'s variable over two axes, with the first one horizontal. Failed points stay blank.

    Args:
        values: an xarray `DataArray`.
        style: as in matplotlib's `pcolormesh`.

    Returns:
        The `ax`.

    Examples:
        >>> print(jm.plot.heat_map(jm.sweep(lambda a, b: a * b, {"a": [1.0, 2.0], "b": [3.0, 4.0]}).value).get_xlabel())
        a
    """
    if not hasattr(values, "ndim") or values.ndim != 2:
        raise ValueError('values needs to be one variable with two axes, as in result["value"].mean("start").')
    ax, style = axes(ax), {"cmap": "cividis", "rasterized": True, **style}
    values = values.sortby(list(values.dims))  # Out of order, cells would cover each other.
    mesh = ax.pcolormesh(*(values[name].values for name in values.dims), values.values.T, **style)
    ax.figure.colorbar(mesh, ax=ax, label=text(values.name or ""))
    ax.set(xlabel=text(values.dims[0]), ylabel=text(values.dims[1]))
    return ax
