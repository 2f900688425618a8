"""A model's Jacobians in probabilities, and the time scale that they show."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmal.analysis.coordinates import Chart, jacobian_cost, jacobians_at_once, tangent_basis
from jaxmal.analysis.programs import in_batches, program
from jaxmal.games.policies import quasi_random_policies
from jaxmal.run.team import Memories, Team


@program
def _sample(team: Team) -> tuple[Memories, Array, Array]:
    def one(policy: Any) -> Any:
        chart = Chart.around(team, policy)
        return chart.anchor, chart.alive, chart.simplex_numbers()

    count = 16 if jacobian_cost(team.game) < 10**7 else 2
    return jax.vmap(one, out_axes=(0, None, None))(quasi_random_policies(team.game, count))


@program
def _jacobians(team: Team, memories: Memories) -> Array:
    def one(memories: Memories) -> Array:
        chart = Chart(team, memories)
        return chart.policy_jacobian(chart.origin, jnp.eye(len(chart.origin)))

    return jax.vmap(one)(memories)


def policy_jacobians(team: Team, memories: Memories) -> Float[np.ndarray, "points coordinates coordinates"]:
    return in_batches(functools.partial(_jacobians, team), jacobians_at_once(team.game), memories)


def survey(team: Team) -> tuple[float, Float[np.ndarray, "coordinates directions"]]:
    """A model's typical rate of change, and a basis of the directions in which it can move."""
    memories, alive, simplices = jax.device_get(_sample(team))
    pace = abs(alive * policy_jacobians(team, memories)).max((1, 2)).mean()
    return float(pace if pace > 0 else 1), tangent_basis(alive, simplices)
