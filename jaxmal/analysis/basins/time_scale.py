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
from jaxmal.run.system import Memories, System


def _linearised(system: System, memories: Memories) -> tuple[Array, ...]:
    chart = Chart(system, memories)
    return policy_jacobian(chart), chart.factors(chart.origin)[0], chart.alive, chart.simplex_numbers()


def policy_jacobians(
    system: System, memories: Memories
) -> tuple[Float[np.ndarray, "points size size"], Float[np.ndarray, "points size"]]:
    """Of the velocity, or of a map's change in one step. Also how often each coordinate is updated."""
    return for_rows(_linearised, (system,), memories)[:2]


def _sampled(system: System, point: Array) -> Memories:
    return system.at(0.0).init(policy_from_cube(system.game, point))


def _points(game: Game) -> np.ndarray:
    return np.random.default_rng(0).random((16 if jacobian_cost(game) < 10**7 else 2, dimensions(game)))


def _rate_scale(jacobians: Any, alive: Any) -> Any:
    """One over the time scale."""
    rate_scale = abs(alive[:, None] * jacobians).max((1, 2)).mean()
    return rate_scale + (rate_scale == 0)


def rate_scale_of(system: System) -> Float[Array, ""]:
    """As in `rate_and_directions`, within a run."""
    jacobians, _, alive, _ = jax.lax.map(
        lambda point: _linearised(system, _sampled(system, point)), _points(system.game)
    )
    return _rate_scale(jacobians, alive)


def rate_and_directions(system: System) -> tuple[float, Float[np.ndarray, "coordinates directions"]]:
    """A model's typical rate of change, and a basis of the directions in which it can move."""
    jacobians, _, alive, simplices = for_rows(
        _linearised, (system,), for_rows(_sampled, (system,), _points(system.game))
    )
    return float(np.nan_to_num(_rate_scale(jacobians, alive), nan=1)), tangent_basis(alive[0], simplices[0])
