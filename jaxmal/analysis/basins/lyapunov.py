"""Lyapunov exponents, measured in probabilities and not in their logarithms."""

from typing import Any

import diffrax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmal.analysis.basins.survey import survey
from jaxmal.analysis.coordinates import Chart, autonomous, jacobian_cost
from jaxmal.analysis.precision import in_float64
from jaxmal.analysis.programs import program
from jaxmal.core.axes import over_batch
from jaxmal.core.checks import enforce, positive, within
from jaxmal.dynamics import PiecewiseReplicator, Projection
from jaxmal.games.base import Game
from jaxmal.run.failures import Status, checked, then
from jaxmal.run.starts import Start, as_start, begin
from jaxmal.run.team import Team

# For one Jacobian. A game of 2×2 actions reaches it at about 25 states.
MAX_COST = 2 * 10**6


@in_float64
def lyapunov_exponents(
    dynamics: Any, game: Game, start: Any, horizon: float | None = None, *, transient: float = 0.2
) -> Float[np.ndarray, "... exponents"]:
    """The mean rates at which nearby paths part, from the largest down. The start may have leading axes.

    They are averaged over `horizon`, by default 2,000 times the model's time scale, after its first share `transient`.
    Expect an error of about 1 / horizon on a path that keeps moving.
    """
    team = autonomous(dynamics, game, "lyapunov_exponents")
    if any(rule.switches or isinstance(rule, PiecewiseReplicator | Projection) for rule in team.rules):
        raise ValueError(
            "lyapunov_exponents needs a continuous field, but this model's jumps; use its smooth counterpart."
        )
    if horizon is None and jacobian_cost(game) > MAX_COST:
        raise ValueError(
            f"Each of the many steps to the default horizon takes about {jacobian_cost(game):.0e} operations in "
            f"this game, but the limit is {MAX_COST:.0e}. Pass a horizon; at a rest point, use its eigenvalues."
        )
    start, team = as_start(team, start), team.prepared()
    pace, basis = survey(team)
    horizon = 2000 / pace if horizon is None else horizon
    enforce([positive("horizon", horizon), within("transient", transient, 0, 0.99)])
    # A generic frame has a share of every mode.
    basis = basis @ np.linalg.qr(np.random.default_rng(0).normal(size=(basis.shape[1],) * 2))[0]
    return np.asarray(checked(*_exponents(team, start, basis, horizon * np.array([transient, 1.0]))))


@program
def _exponents(team: Team, start: Start, basis: Array, times: Array) -> tuple[Array, Array]:
    def one(start: Start) -> tuple[Array, Array]:
        memories, status = begin(team, start, 0.0)
        chart = Chart(team, memories)
        chart.team.refuse_unmarked_jumps(memories)

        def field(_t: Any, state: Any, _args: Any) -> Any:
            """The path, an orthonormal frame that turns with its perturbations, and their logarithmic growth."""
            y, frame, _ = state
            directions = basis @ frame
            stretch = directions.T @ chart.policy_jacobian(y, directions)
            turn = jnp.tril(stretch, -1)
            return chart.velocity(y), frame @ (turn - turn.T), jnp.diagonal(stretch)

        size = basis.shape[1]
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Tsit5(),
            0.0,
            times[1],
            times[1] * 1e-7,
            (chart.origin, jnp.eye(size), jnp.zeros(size)),
            saveat=diffrax.SaveAt(ts=times, fn=lambda _t, state, _args: state[2]),
            stepsize_controller=diffrax.PIDController(1e-10, 1e-8),
            max_steps=10**7,
            throw=False,
        )
        growth = jnp.diff(solution.ys, axis=0)[0] / (times[1] - times[0])  # type: ignore[arg-type]
        return jnp.sort(growth)[::-1], then(status, (solution.result == diffrax.RESULTS.successful, Status.NOT_FINITE))

    return over_batch(one, start)
