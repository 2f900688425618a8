"""Vector fields."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxmal.analysis.faces import legal_masks, random_on
from jaxmal.analysis.precision import in_float64
from jaxmal.analysis.rows import flattened, joined
from jaxmal.games.base import Game, PolicyLike, check_size
from jaxmal.games.policies import check_game
from jaxmal.plot.planes import Plane, State, plane_of
from jaxmal.plot.style import colour, legend_entry, text
from jaxmal.run.solve import vector_field
from jaxmal.run.system import Models


def on_grid(dynamics: Any, game: Game, plane: Plane, base: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Positions and velocities `(2, count, count)`; the velocities are NaN off the plane."""
    check_size("The grid", count**2 * game.num_states * sum(game.num_actions))
    grid = np.stack(np.meshgrid(*plane.ticks(count)))
    policy, inside = plane.lift(game, grid.reshape(2, -1).T, base)
    velocities = np.full((count**2, 2), np.nan)
    if inside.any():
        # The field elsewhere sets the scale, since on the plane all of it may be rounding noise.
        rng = np.random.default_rng(0)
        points = joined(
            policy,
            tuple(
                random_on(np.stack([legal.reshape(x.shape[1:])] * 2), rng)
                for x, legal in zip(policy, legal_masks(game), strict=True)
            ),
        )
        field = flattened(found := in_float64(vector_field)(dynamics, game, points))
        seen = plane.project(found)[:-2]
        velocities[inside] = np.where(abs(seen) > 1e-9 * abs(field).max(), seen, 0)
    return grid, velocities.T.reshape(grid.shape)


def arrows(velocities: np.ndarray) -> np.ndarray:
    """Lengths go as the square root of the speed, so that slow regions still show their direction."""
    speed = np.hypot(*velocities)
    return 0.9 / len(speed) * velocities / np.sqrt(np.maximum(speed * np.nanmax(speed, initial=0), 1e-300))


def phase_line(
    dynamics: Models,
    game: Game,
    *,
    base: PolicyLike | None = None,
    label: str | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """The rate of change of the first action's share in a population with two actions, and arrows along the line.

    Args:
        base: as in `direction_field`.
        label: for the legend.
        style: of the curve, as in matplotlib's `plot`.

    Returns:
        The `ax`, on which `rest_points` can mark the zeros.

    Examples:
        >>> print(jm.plot.phase_line(jm.dynamics.Replicator(), jm.games.volunteers_dilemma()).get_xlabel())
        population: P(volunteer)
    """
    if check_game(game, single="phase_line").num_actions != (2,) or game.players:
        raise ValueError("phase_line needs one population with two actions; draw other games with streamlines.")
    (plane, ax), shares = plane_of(game, None, ax), np.linspace(0, 1, 801)
    speeds = plane.project(vector_field(dynamics, game, plane.lift(game, shares[:, None], base)[0]))[:, 0]
    (curve,) = ax.plot(shares, speeds, **{"color": colour(0), **style})
    ax.axhline(0, color="0.45", linewidth=0.8, zorder=1)
    # One arrow in each stretch that keeps its direction.
    signs = np.sign(speeds) * (abs(speeds) > 1e-9 * abs(speeds).max())
    for stretch in np.split(np.arange(len(shares)), 1 + np.flatnonzero(np.diff(signs))):
        if len(stretch) > 24 and (sign := signs[stretch[0]]):
            ax.plot(shares[stretch].mean(), 0, ">" if sign > 0 else "<", color=curve.get_color())
    ax.set(ylabel="rate of change")
    if label:
        legend_entry(ax, text(label), color=curve.get_color(), linestyle=curve.get_linestyle())
    return ax


def direction_field(
    dynamics: Models,
    game: Game,
    *,
    state: State | None = None,
    base: PolicyLike | None = None,
    points: int = 15,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Arrows of a model's field. Probabilities off the axes follow `base`, by default the uniform policy.

    Args:
        state: the one to show.
        points: the arrows along each side.
        style: as in matplotlib's `quiver`.

    Returns:
        The `ax`.

    Examples:
        >>> print(jm.plot.direction_field(jm.dynamics.Replicator(), jm.games.stag_hunt()).get_xlabel())
        player 0: P(stag)
    """
    plane, ax = plane_of(game, state, ax)
    if plane.is_line:
        return phase_line(dynamics, game, base=base, ax=ax, **style)
    grid, velocities = on_grid(dynamics, game, plane, base, points)
    style = {"color": "0.45", "width": 0.004, "pivot": "mid", "zorder": 1.5, **style}
    Axes.quiver(ax, *grid, *arrows(velocities), angles="xy", scale_units="xy", scale=1, **style)
    return ax


def streamlines(
    dynamics: Models,
    game: Game,
    *,
    state: State | None = None,
    base: PolicyLike | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Streamlines of a model's field, with `base` as in `direction_field`.

    Args:
        state: the one to show.
        style: as in matplotlib's `streamplot`.

    Returns:
        The `ax`.

    Examples:
        >>> print(jm.plot.streamlines(jm.dynamics.Replicator(), jm.games.stag_hunt(), density=0.3).get_ylabel())
        player 1: P(stag)
    """
    plane, ax = plane_of(game, state, ax)
    if plane.is_line:
        return phase_line(dynamics, game, base=base, ax=ax, **style)
    grid, velocities = on_grid(dynamics, game, plane, base, 120 if game.num_states <= 20 else 30)
    style = {"color": "0.45", "linewidth": 0.7, "arrowsize": 0.8, "zorder": 1.5, **style}
    Axes.streamplot(ax, *grid, *np.ma.masked_invalid(velocities), **style)
    return ax
