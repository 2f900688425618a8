"""The states' fields as they change along a path."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes

from jaxmal.games.base import Game
from jaxmal.plot.fields import arrows, direction_field, on_grid
from jaxmal.plot.planes import State, plane_of
from jaxmal.plot.points import saved_policy
from jaxmal.plot.style import colour
from jaxmal.run.system import Models
from jaxmal.run.trajectory import Trajectory

_POINTS = 15


def animate(
    dynamics: Models,
    game: Game,
    trajectory: Trajectory,
    *,
    states: Sequence[State] | None = None,
    axes: Sequence[Axes] | None = None,
) -> FuncAnimation:
    """A panel per state and a frame per saved time of one run: the field there, given the other states' policies.

    Args:
        trajectory: one run.
        states: those to show; by default all.
        axes: one for each of those.

    Returns:
        A matplotlib animation.

    Examples:
        >>> path = jm.solve(jm.dynamics.Replicator(), jm.games.stag_hunt(), ([0.9, 0.1], [0.9, 0.1]), [0, 50])
        >>> print(jm.plot.animate(jm.dynamics.Replicator(), jm.games.stag_hunt(), path).to_jshtml().count("image/png"))
        2
    """
    if trajectory.ok.ndim:
        raise ValueError(f"trajectory has a batch of shape {trajectory.ok.shape}, but an animation shows one run.")
    states = list(range(game.num_states) if states is None else states)
    policy = list(map(np.asarray, saved_policy(trajectory)))
    if axes is None:
        axes = plt.subplots(1, len(states), figsize=(3.8 * len(states), 3.9), layout="constrained", squeeze=False)[1][0]
    panels: list[Any] = []
    for state, ax in zip(states, axes, strict=True):
        direction_field(dynamics, game, state=state, base=[x[0] for x in policy], points=_POINTS, ax=ax)
        (line,) = Axes.plot(ax, [], [], "-o", color=colour(0), markevery=[-1], clip_on=False)
        panels.append((plane_of(game, state, ax)[0], ax.collections[-1], line))
    figure: Any = axes[0].figure

    def draw(frame: int) -> list[Any]:
        for plane, quiver, line in panels:
            quiver.set_UVC(*arrows(on_grid(dynamics, game, plane, [x[frame] for x in policy], _POINTS)[1]))
            line.set_data(*plane.project(policy)[: frame + 1].T)
        return [figure.suptitle(f"t = {float(trajectory.ts[frame]):.4g}")]

    return FuncAnimation(figure, draw, len(trajectory.ts), interval=80)
