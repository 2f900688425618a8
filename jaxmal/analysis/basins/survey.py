"""A model's Jacobians in probabilities, and the time scale that they show."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxmal.analysis.coordinates import Chart, jacobian_cost, tangent_basis
from jaxmal.analysis.programs import for_rows, program
from jaxmal.analysis.rows import take
from jaxmal.games.policies import quasi_random_policies
from jaxmal.run.team import Memories, Team


@program
def _sample(team: Team) -> tuple[Memories, Array, Array]:
    def one(policy: Any) -> Any:
        chart = Chart.around(team, policy)
        return chart.anchor, chart.alive, chart.simplex_numbers()

    count = 16 if jacobian_cost(team.game) < 10**7 else 2
    return jax.vmap(one, out_axes=(0, None, None))(quasi_random_policies(team.game, count))


def _column(team: Team, memories: Memories, direction: Array) -> tuple[Array, Array]:
    chart = Chart(team, memories)
    column = chart.policy_jacobian(chart.origin, direction[:, None])[:, 0] - team.discrete * direction
    return column, chart.factors(chart.origin)[0] @ direction


def policy_jacobians(
    team: Team, memories: Memories, size: int
) -> tuple[Float[np.ndarray, "points size size"], Float[np.ndarray, "points size"]]:
    """Of the velocity, or of a map's change in one step. Also how often each coordinate is updated."""
    # The batch is of columns, so that even one point fills the lanes.
    points = len(jax.tree.leaves(memories)[0])
    repeated = take(memories, np.repeat(np.arange(points), size))
    columns, frequency = for_rows(_column, (team,), repeated, np.tile(np.eye(size), (points, 1)))
    return columns.reshape(-1, size, size).mT, frequency.reshape(-1, size)


def survey(team: Team) -> tuple[float, Float[np.ndarray, "coordinates directions"]]:
    """A model's typical rate of change, and a basis of the directions in which it can move."""
    memories, alive, simplices = jax.device_get(_sample(team))
    pace = abs(alive * policy_jacobians(team, memories, len(alive))[0]).max((1, 2)).mean()
    return float(pace if pace > 0 else 1), tangent_basis(alive, simplices)
