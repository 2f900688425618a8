"""A model's Jacobians in probabilities, and the time scale that they show."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxmal.analysis.basins.perturbations import policy_jacobian
from jaxmal.analysis.coordinates import Chart, jacobian_cost, tangent_basis
from jaxmal.analysis.programs import for_rows
from jaxmal.games.base import Game
from jaxmal.games.policies import dimensions, policy_from_cube
from jaxmal.run.team import Memories, Team


def _linearised(team: Team, memories: Memories) -> tuple[Array, ...]:
    chart = Chart(team, memories)
    return policy_jacobian(chart), chart.factors(chart.origin)[0], chart.alive, chart.simplex_numbers()


def policy_jacobians(
    team: Team, memories: Memories
) -> tuple[Float[np.ndarray, "points size size"], Float[np.ndarray, "points size"]]:
    """Of the velocity, or of a map's change in one step. Also how often each coordinate is updated."""
    return for_rows(_linearised, (team,), memories)[:2]


def _sampled(team: Team, point: Array) -> Memories:
    return team.at(0.0).init(policy_from_cube(team.game, point))


def _points(game: Game) -> np.ndarray:
    return np.random.default_rng(0).random((16 if jacobian_cost(game) < 10**7 else 2, dimensions(game)))


def _pace(jacobians: Any, alive: Any) -> Any:
    pace = abs(alive[:, None] * jacobians).max((1, 2)).mean()
    return pace + (pace == 0)


def pace_of(team: Team) -> Float[Array, ""]:
    """As in `survey`, within a run."""
    jacobians, _, alive, _ = jax.lax.map(lambda point: _linearised(team, _sampled(team, point)), _points(team.game))
    return _pace(jacobians, alive)


def survey(team: Team) -> tuple[float, Float[np.ndarray, "coordinates directions"]]:
    """A model's typical rate of change, and a basis of the directions in which it can move."""
    jacobians, _, alive, simplices = for_rows(_linearised, (team,), for_rows(_sampled, (team,), _points(team.game)))
    return float(np.nan_to_num(_pace(jacobians, alive), nan=1)), tangent_basis(alive[0], simplices[0])
