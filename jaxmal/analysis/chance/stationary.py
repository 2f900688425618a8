"""The lasting spread of learners around a stable rest point."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import Array
from scipy.linalg import null_space, solve_continuous_lyapunov

from jaxmal.analysis.chance.noise import diffusion, mean_fields
from jaxmal.analysis.coordinates import Chart, autonomous, tangent_basis
from jaxmal.analysis.memories import with_memories_read
from jaxmal.analysis.precision import in_float64
from jaxmal.analysis.programs import compiled
from jaxmal.analysis.rest_points.points import root_near
from jaxmal.analysis.roots import value_and_jacobian
from jaxmal.analysis.rows import Rows
from jaxmal.backend import Mode
from jaxmal.dynamics.logits import WithLogits
from jaxmal.games.base import Game
from jaxmal.games.policies import as_users_see
from jaxmal.run.failures import RunError, Status, explanation, first_failure
from jaxmal.run.starts import Start, StartLike, as_start, begin
from jaxmal.run.system import Learners, System


@dataclasses.dataclass(frozen=True, repr=False)
class StationaryFluctuations:
    """Attributes:
    mean, std: for each player, of its Q-values if it keeps them and otherwise of its policy.
    covariance: of all those entries, flattened one player after another.
    spectrum: a function from angular frequencies ω, per step, to each entry's power, as an array per player with
        their axes first. The variance is its integral over all ω, divided by 2π.
    """

    mean: Rows
    std: Rows
    covariance: np.ndarray
    spectrum: Callable[[ArrayLike], Rows]

    def __repr__(self) -> str:
        return f"StationaryFluctuations(of {len(self.covariance)} entries)"


@compiled
def _linearised(system: System, searched: System, guess: Start) -> tuple[Any, ...]:
    memories, status = begin(searched, guess, 0.0)
    memories, found = root_near(searched, memories, Mode.PLAIN)
    pairs = zip(searched.at(0.0).rules, memories, strict=True)
    memories = tuple(rule.inner(memory) if isinstance(rule, WithLogits) else memory for rule, memory in pairs)
    chart = Chart(system, memories)
    noise, ergodic = diffusion(chart.system, memories, chart.origin[0] * 0)

    def seen(y: Array) -> tuple[Array, Array]:
        return chart.velocity(y), ravel_pytree(chart.system.observed(chart.memories(y)))[0]

    status = first_failure(status, (found, Status.NO_REST_POINT), (ergodic, Status.REDUCIBLE))
    slopes = value_and_jacobian(seen, chart.origin)[1]
    return chart.system.observed(memories), *slopes, noise, (chart.alive, chart.simplex_numbers()), status


@in_float64
def stationary_fluctuations(learner: Learners, game: Game, guess: StartLike) -> StationaryFluctuations:
    """`J C + C Jᵀ + D = 0`, and the spectrum `(iω − J)⁻¹ D (iω − J)⁻ᴴ`, at a stable rest point. See `fluctuations`.

    Args:
        learner: a rule from `jaxmal.learners`, or a tuple with one per player.
        guess: a start near the rest point.

    Returns:
        The `.mean`, `.std` and `.covariance`, and the function `.spectrum`.

    Examples:
        >>> learner, game = jm.learners.QLearning(0.01, jm.learners.Boltzmann(1.0)), jm.games.matching_pennies()
        >>> print(f"{jm.stationary_fluctuations(learner, game, [jm.QValues([0, 0])] * 2).std[0][0]:.3f}")
        0.071
    """
    system = mean_fields(learner, game, "stationary_fluctuations")
    autonomous(system.rules, game, "stationary_fluctuations", False)
    mean, jacobian, view, noise, simplices, status = _linearised(
        system, with_memories_read(system), as_start(system, guess, "guess")
    )
    if status:
        raise RunError(explanation(status))
    # A direction that changes neither the motion nor what is seen, such as a constant added to logits, is left out.
    basis, rate_scale = tangent_basis(*simplices), abs(jacobian).max() or 1
    idle = null_space(np.vstack([jacobian / rate_scale, view]) @ basis, 1e-13)
    basis = basis @ null_space(idle.T) if idle.size else basis
    jacobian, view, noise = basis.T @ jacobian @ basis, view @ basis, basis.T @ noise @ basis
    if (growth := np.linalg.eigvals(jacobian).real.max(initial=-np.inf)) > -1e-12 * rate_scale:
        raise ValueError(
            f"The rest point near guess is not stable: an eigenvalue has the real part {growth:.2g}. So the spread "
            "around it never settles. rest_points lists the stable ones."
        )
    covariance, mean = view @ solve_continuous_lyapunov(jacobian, -noise) @ view.T, as_users_see(game, mean)

    def by_player(entries: np.ndarray) -> Rows:
        parts = np.split(entries, np.cumsum([x.size for x in mean]), -1)
        return tuple(part.reshape(entries.shape[:-1] + x.shape) for part, x in zip(parts, mean, strict=False))

    def spectrum(frequencies: ArrayLike) -> Rows:
        response = view @ np.linalg.inv(1j * np.multiply.outer(frequencies, np.eye(len(jacobian))) - jacobian)
        return by_player((response @ noise * response.conj()).sum(-1).real)

    return StationaryFluctuations(mean, by_player(np.sqrt(np.diagonal(covariance).clip(0))), covariance, spectrum)
