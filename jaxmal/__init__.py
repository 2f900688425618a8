"""The dynamics of multi-agent learning, in JAX."""

import importlib
from typing import Any

from jaxmal import dynamics, games, learners, populations
from jaxmal.analysis.basins.attractors import basins
from jaxmal.analysis.basins.lyapunov import lyapunov_exponents
from jaxmal.analysis.basins.separatrix import basin_boundary
from jaxmal.analysis.cells.boundaries import cell_boundaries
from jaxmal.analysis.cells.listing import cells
from jaxmal.analysis.cells.nearest import nearest_boundary
from jaxmal.analysis.chance.alpha_rank import alpha_rank
from jaxmal.analysis.chance.fixation import fixation
from jaxmal.analysis.chance.fluctuations import fluctuations
from jaxmal.analysis.chance.long_run import long_run
from jaxmal.analysis.chance.stationary import stationary_fluctuations
from jaxmal.analysis.equilibria.nash import nash_equilibria, pure_equilibria
from jaxmal.analysis.equilibria.regret import best_response, regret
from jaxmal.analysis.rest_points.continuation import continuation
from jaxmal.analysis.rest_points.points import find_rest_point, rest_points
from jaxmal.core.axes import own_axes
from jaxmal.files.access import read_game, write_game
from jaxmal.files.conversion import convert_game
from jaxmal.games.base import Game
from jaxmal.games.evaluation import average_reward, cell_of, state_games, stationary_distribution
from jaxmal.games.groups import GroupGame
from jaxmal.games.markov import MarkovGame
from jaxmal.games.memory import with_memory
from jaxmal.games.network import NetworkGame
from jaxmal.games.normal_form import NormalFormGame, PopulationGame
from jaxmal.games.policies import policy_grid, random_policy, uniform_policy
from jaxmal.games.values import action_values, greedy_policy, values
from jaxmal.learners.rule import PerPlayer
from jaxmal.run.failures import RunError
from jaxmal.run.iterate import iterate
from jaxmal.run.likelihood import log_likelihood
from jaxmal.run.rollout import rollout
from jaxmal.run.simulate import simulate
from jaxmal.run.solve import solve, vector_field
from jaxmal.run.stopping import Fixation, StableGreedy
from jaxmal.run.sweep import sweep
from jaxmal.run.trajectory import QValues, Trajectory

__all__ = [
    "Fixation",
    "Game",
    "GroupGame",
    "MarkovGame",
    "NetworkGame",
    "NormalFormGame",
    "PerPlayer",
    "PopulationGame",
    "QValues",
    "RunError",
    "StableGreedy",
    "Trajectory",
    "action_values",
    "alpha_rank",
    "average_reward",
    "basin_boundary",
    "basins",
    "best_response",
    "cell_boundaries",
    "cell_of",
    "cells",
    "continuation",
    "convert_game",
    "dynamics",
    "find_rest_point",
    "fixation",
    "fluctuations",
    "games",
    "greedy_policy",
    "iterate",
    "learners",
    "log_likelihood",
    "long_run",
    "lyapunov_exponents",
    "nash_equilibria",
    "nearest_boundary",
    "own_axes",
    "policy_grid",
    "populations",
    "pure_equilibria",
    "random_policy",
    "read_game",
    "regret",
    "rest_points",
    "rollout",
    "simulate",
    "solve",
    "state_games",
    "stationary_distribution",
    "stationary_fluctuations",
    "sweep",
    "uniform_policy",
    "values",
    "vector_field",
    "with_memory",
    "write_game",
]


def __getattr__(name: str) -> Any:
    """`jaxmal.plot` loads matplotlib, so it is imported on first use."""
    if name == "plot":
        return importlib.import_module("jaxmal.plot")
    raise AttributeError(f"module 'jaxmal' has no attribute {name!r}")
