"""A model's Jacobians in probabilities, and the time scale that they show."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmal.analysis.coordinates import Chart, jacobian_cost, tangent_basis
from jaxmal.analysis.programs import for_rows
from jaxmal.games.policies import dimensions, policy_from_cube
from jaxmal.run.team import Memories, Team


def _linearised(team: Team, memories: Memories) -> tuple[Array, ...]:
    chart = Chart(team, memories)
    identity = jnp.eye(len(chart.origin))
    jacobian = chart.policy_jacobian(chart.origin, identity) - team.discrete * identity
    return jacobian, chart.factors(chart.origin)[0], chart.alive, chart.simplex_numbers()


def policy_jacobians(
    team: Team, memories: Memories
) -> tuple[Float[np.ndarray, "points size size"], Float[np.ndarray, "points size"]]:
    """Of the velocity, or of a map's change in one step. Also how often each coordinate is updated."""
    return for_rows(_linearised, (team,), memories)[:2]


def _sampled(team: Team, point: Array) -> Memories:
    return team.at(0.0).init(policy_from_cube(team.game, point))


def survey(team: Team) -> tuple[float, Float[np.ndarray, "coordinates directions"]]:
    """A model's typical rate of change, and a basis of the directions in which it can move."""
    points = np.random.default_rng(0).random((16 if jacobian_cost(team.game) < 10**7 else 2, dimensions(team.game)))
    jacobians, _, alive, simplices = for_rows(_linearised, (team,), for_rows(_sampled, (team,), points))
    pace = abs(alive[0] * jacobians).max((1, 2)).mean()
    return float(pace if pace > 0 else 1), tangent_basis(alive[0], simplices[0])
