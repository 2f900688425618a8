"""Paths and rest points."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from jaxmal.analysis.rest_points.points import RestPoints
from jaxmal.analysis.tables import cell_name
from jaxmal.plot.planes import State, plane_of
from jaxmal.plot.style import colour, legend_entry, text
from jaxmal.run.trajectory import Trajectory

_SWITCH_MARKERS = "x*+1234"
_STABILITY: dict[str, dict[str, Any]] = {
    "stable": {"marker": "o", "markerfacecolor": "black"},
    "unstable": {"marker": "o", "markerfacecolor": "white"},
    "saddle": {"marker": "o", "markerfacecolor": "black", "markerfacecoloralt": "white", "fillstyle": "left"},
    "neutral": {"marker": "D", "markerfacecolor": "0.75"},
    "undetermined": {"marker": "s", "markerfacecolor": "white"},
}


def saved_policy(trajectory: Trajectory) -> Any:
    if trajectory.policy is None:
        raise ValueError("trajectory has no policies, because it was run with save=.")
    return trajectory.policy


def draw_lines(ax: Axes, lines: np.ndarray, label: str | None, style: dict[str, Any]) -> None:
    """Lines `(runs, time, 2)` as one artist, fainter the more there are, with a dot at each start."""
    many = len(lines) > 200
    style = {
        "color": colour(0),
        "linewidth": 0.4 if many else 1.2,
        "alpha": max(0.03, min(1, 8 / len(lines) ** 0.5)),
        "zorder": 2,
    } | style
    ax.add_collection(LineCollection(list(lines), rasterized=many, **style))
    if not many:
        Axes.plot(ax, *lines[:, 0].T, ".", color=style["color"], markersize=5, alpha=style["alpha"])
    if label:
        legend_entry(ax, text(label), color=style["color"], linestyle=style.get("linestyle", "-"))


def paths(
    trajectory: Trajectory,
    *,
    state: State | None = None,
    label: str | None = None,
    switches: bool = True,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Each run's path. A piecewise path's switches are marked by the cell that they enter.

    Args:
        state: the one to show.
        label: for the legend.
        switches: whether to mark them.
        style: as in matplotlib's `LineCollection`.

    Returns:
        The `ax`.

    Examples:
        >>> path = jm.solve(jm.dynamics.Replicator(), jm.games.stag_hunt(), ([0.9, 0.1], [0.9, 0.1]), [0, 50])
        >>> print(jm.plot.paths(path).get_xlabel())
        player 0: P(stag)
    """
    plane, ax = plane_of(trajectory, state, ax)
    ts = np.asarray(trajectory.ts).reshape(-1, trajectory.ts.shape[-1])[0]
    lines = plane.project(saved_policy(trajectory)).reshape(-1, len(ts), 2)
    draw_lines(ax, lines, label, style)
    if switches and trajectory.switches is not None:
        labels, log = trajectory.labels, trajectory.switches
        times, states = (np.asarray(array).reshape(len(lines), -1) for array in (log.ts, log.state))
        runs, index = np.nonzero(np.isfinite(times))
        entered = np.asarray(log.after).reshape(*times.shape, *log.after.shape[log.ts.ndim :])[runs, index]
        names = [
            f"{(labels.states or [''])[s]} enters {cell_name(labels, mask)}"
            for s, mask in zip(states[runs, index], entered, strict=True)
        ]
        whole, part = np.divmod(np.interp(times[runs, index], ts, np.arange(len(ts))).clip(max=len(ts) - 1.000001), 1)
        marks = (lines[runs, whole.astype(int)].T * (1 - part) + lines[runs, whole.astype(int) + 1].T * part).T
        for number, name in enumerate(dict.fromkeys(names)):
            mark: dict[str, Any] = {
                "marker": _SWITCH_MARKERS[number % len(_SWITCH_MARKERS)],
                "color": "black",
                "linestyle": "",
                "zorder": 4,
            }
            Axes.plot(ax, *marks[np.array(names) == name].T, **mark)
            legend_entry(ax, text(name), **mark)
    return ax


def rest_points(points: RestPoints, *, state: State | None = None, ax: Axes | None = None) -> Axes:
    """The result of `jaxmal.rest_points`, marked by stability. Where points overlap, stable ones lie on top.

    Args:
        state: the one to show.

    Returns:
        The `ax`.

    Examples:
        >>> found = jm.rest_points(jm.dynamics.Replicator(), jm.PopulationGame([[4, 0], [3, 2]]))
        >>> print(jm.plot.rest_points(found).get_legend().texts[0].get_text())
        stable
    """
    plane, ax = plane_of(points, state, ax)
    for depth, (stability, marker) in enumerate(_STABILITY.items()):
        if (chosen := points.stability == stability).any():
            style = {"linestyle": "", "markersize": 8, "markeredgecolor": "black", **marker}
            Axes.plot(ax, *plane.project(points.policy)[chosen].T, clip_on=False, zorder=10 - depth, **style)
            legend_entry(ax, stability, **style)
    return ax
