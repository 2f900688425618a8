"""Figures. Each function draws one layer on an optional `ax`, and returns that `ax`."""

from jaxmal.plot.animation import animate
from jaxmal.plot.fields import direction_field, phase_line, streamlines
from jaxmal.plot.networks import network
from jaxmal.plot.parameters import bifurcation, heat_map
from jaxmal.plot.planes import simplex, square
from jaxmal.plot.points import paths, rest_points
from jaxmal.plot.populations import alpha_rank, invasions, long_run
from jaxmal.plot.regions import basin_map, cell_map
from jaxmal.plot.series import policies, q_plane, q_values
from jaxmal.plot.style import COLOURS

__all__ = [
    "COLOURS",
    "alpha_rank",
    "animate",
    "basin_map",
    "bifurcation",
    "cell_map",
    "direction_field",
    "heat_map",
    "invasions",
    "long_run",
    "network",
    "paths",
    "phase_line",
    "policies",
    "q_plane",
    "q_values",
    "rest_points",
    "simplex",
    "square",
    "streamlines",
]
