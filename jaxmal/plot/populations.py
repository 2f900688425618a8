"""Finite populations and α-rank."""

import itertools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.patches import FancyArrowPatch

from jaxmal.analysis.chance import fixation
from jaxmal.analysis.chance.alpha_rank import AlphaRank
from jaxmal.analysis.chance.long_run import LongRun, with_rare_mutations
from jaxmal.core.axes import batch_shape
from jaxmal.games.base import Game
from jaxmal.plot.planes import plane_of
from jaxmal.plot.style import axes, colour, legend_entry, text, tint
from jaxmal.populations.processes import Process

_MOST_RANKED = 8


def invasions(process: Process, game: Game, *, ax: Axes | None = None) -> Axes:
    """The invasion diagram: each action with its share of time when mutations are rare.

    An arrow leads from a resident to each invader that selection favours, and gives its chance of fixation as a
    multiple of the neutral one. A dashed line joins actions that are neutral to each other.

    Args:
        process: from `jaxmal.populations`.
        game: of a population.

    Returns:
        The `ax`.

    Examples:
        >>> ax = jm.plot.invasions(jm.populations.Fermi(50, 1.0), jm.games.volunteers_dilemma(cost=2.0))
        >>> print(ax.texts[-1].get_text().split())
        ['ignore', '100%']
    """
    if batch_shape(system := fixation.as_system(process, game, "invasions")):
        raise ValueError(f"invasions draws one game and one process, but got a batch of shape {batch_shape(system)}.")
    advantages, shares = process.size * np.asarray(fixation.fixation(process, game)), with_rare_mutations(system)
    ax, names, neutral = axes(ax), game.action_names[0], abs(advantages - 1) < 1e-4
    angles = 2 * np.pi * np.arange(len(names)) / len(names) - np.pi / 2 * (len(names) == 2)
    places = np.column_stack([np.sin(angles), np.cos(angles)])
    for pair in itertools.permutations(range(len(names)), 2):
        start, end = places[list(pair)]
        if neutral[pair] and neutral[pair[::-1]]:
            ax.plot(*places[sorted(pair)].T, "--", color="0.6", zorder=1)
        elif advantages[pair] > 1:
            bend = 0.15 * (advantages[pair[::-1]] > 1)
            arrow: dict[str, Any] = {"shrinkA": 32, "shrinkB": 32, "mutation_scale": 14, "color": "0.25"}
            ax.add_patch(FancyArrowPatch(start, end, arrowstyle="-|>", connectionstyle=f"arc3,rad={bend}", **arrow))
            # Off the middle, where diagonals cross.
            x, y = start + 0.42 * (end - start) + bend / 2 * (end - start)[::-1] * [1, -1]
            ax.text(x, y, f"{advantages[pair]:.3g}×", ha="center", va="center", backgroundcolor="white", size="small")
    ax.scatter(places[:, 0], places[:, 1], s=3200, color=[tint(k) for k in range(len(names))], zorder=2, clip_on=False)
    for (x, y), name, share in zip(places, names, np.asarray(shares), strict=True):
        ax.text(x, y, f"{text(name)}\n{share:.0%}", ha="center", va="center", zorder=3)
    ax.set(xlim=(-1.35, 1.35), ylim=(places[:, 1].min() - 0.4, places[:, 1].max() + 0.4), aspect="equal")
    ax.set_axis_off()
    return ax


def long_run(result: LongRun, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The stationary distribution of a finite population: on a line for two actions, and on the simplex for three.

    Args:
        result: of `jaxmal.long_run`, without batch axes.
        style: as in matplotlib's `plot` or `tripcolor`.

    Returns:
        The `ax`.

    Examples:
        >>> result = jm.long_run(jm.populations.Fermi(50, 5.0, 0.01), jm.games.volunteers_dilemma())
        >>> print(jm.plot.long_run(result).get_ylabel())
        share of time
    """
    states, probability = np.asarray(result.states), np.asarray(result.probability, float)
    if probability.ndim > 1 or states.shape[1] > 3:
        raise ValueError("long_run draws one population with two or three actions; for more, use invasions.")
    (plane, ax), few = plane_of(result, None, ax), len(states) == states.shape[1]
    x, y = plane.project((states / states[0].sum(),)).T
    if plane.is_line:
        ax.plot(
            x,
            probability,
            **{"color": colour(0), "clip_on": False, **({"marker": "o", "ls": ""} if few else {}), **style},
        )
        ax.set(ylabel="share of time", ylim=(0, None))
        return ax
    top = probability.max()
    style = {"cmap": "Blues", "norm": LogNorm(top / 1e6, top), "rasterized": True, **style}
    shades = np.maximum(probability, top / 1e6)
    if few:
        drawn: Any = Axes.scatter(ax, x, y, s=300, c=shades, clip_on=False, **style)
    else:
        drawn = Axes.tripcolor(ax, x, y, shades, shading="gouraud", zorder=0, **style)
    ax.figure.colorbar(drawn, ax=ax, shrink=0.7, pad=0.12, extend="min", label="share of time")
    return ax


def alpha_rank(result: AlphaRank, *, ax: Axes | None = None) -> Axes:
    """The mass of each joint action over the selection. The eight that rise highest are named.

    Args:
        result: of `jaxmal.alpha_rank`, for one game and a list of selections.

    Returns:
        The `ax`.

    Examples:
        >>> print(jm.plot.alpha_rank(jm.alpha_rank(jm.games.stag_hunt(), [0.01, 0.1, 1], 50)).get_xscale())
        log
    """
    selection, names = np.asarray(result.selection), result.names
    if selection.ndim != 1 or result.mass.size != selection.size * len(names):
        raise ValueError(
            "alpha_rank draws one game at a list of selections, as in jaxmal.alpha_rank(game, [0.1, 1], 50)."
        )
    order, ax = np.argsort(selection), axes(ax)
    mass = np.asarray(result.mass).reshape(len(selection), -1)[order]
    leading, rest = np.split(np.argsort(-mass.max(0), kind="stable"), [_MOST_RANKED])
    ax.plot(selection[order], mass[:, rest[:200]], color="0.8", linewidth=0.6)
    for index in leading:
        own = colour(int((leading < index).sum()))
        ax.plot(selection[order], mass[:, index], color=own)
        legend_entry(ax, text(names[index]), color=own)
    ax.set(xscale="log", xlabel="selection α", ylabel="mass", ylim=(-0.03, 1.03))
    ax.margins(x=0)
    return ax
