"""Eigenvalues at a rest point, and what they say."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.linalg import null_space

from jaxmal.analysis.coordinates import Chart, tangent_basis
from jaxmal.analysis.roots import Vector
from jaxmal.games.base import Policy
from jaxmal.run.trajectory import QTables

# Relative to the model's pace, a smaller eigenvalue counts as 0.
NEGLIGIBLE = 1e-8


class Linearisation(NamedTuple):
    """In JAX or NumPy arrays. All but the policy and the Q-values are in a chart's coordinates."""

    policy: Policy
    q: QTables | None
    y: Any
    velocity: Any
    jacobian: Any
    visible: Any  # Which directions change the policy or the Q-values, as a Gram matrix.
    alive: Any
    on_face: Any
    simplices: Any
    units: Any
    pace: Any
    smooth: Any = None


def linearisation(chart: Chart, y: Vector, velocity: Vector, jacobian: Array) -> Linearisation:
    memories, simplices = chart.memories(y), chart.simplex_numbers()
    seen = jax.jacfwd(lambda y: jnp.concatenate([x.ravel() for x in chart.team.observed(chart.memories(y))]))(y)
    return Linearisation(
        tuple(jnp.maximum(x, 0) for x in chart.policy(memories)),
        chart.team.q(memories),
        y,
        velocity,
        jacobian,
        seen.T @ seen + jnp.diag(simplices >= 0),
        chart.alive,
        chart.on_face,
        simplices,
        chart.units,
        chart.pace(velocity, jacobian),
    )


def nudge(at: Chart | Linearisation) -> Any:
    """A tiny move along the face, in no special direction."""
    return 1e-9 * at.units * at.on_face * np.cos(2.4 * np.arange(at.units.shape[-1]))


def with_smoothness(here: Linearisation, ahead: Linearisation, behind: Linearisation) -> Linearisation:
    """Given those a `nudge` away. At a kink the two one-sided slopes differ, and the Jacobian means nothing."""
    forth, back = ((side.jacobian * nudge(here)[..., None, :]).sum(-1) for side in (ahead, behind))
    bend = abs(forth - back) + abs(ahead.velocity - behind.velocity - forth - back)
    return here._replace(smooth=(here.on_face * bend <= 1e-12 * here.pace[..., None] * here.units).all(-1))


def eigenvalues_within(point: Linearisation) -> np.ndarray:
    """Those along the face. In logarithms they are the same as in probabilities, and better conditioned."""
    basis = tangent_basis(point.on_face, point.simplices)
    if (point.simplices < 0).any():
        # A direction that changes neither the motion nor the policy, such as a constant added to logits, is no mode.
        idle = null_space(np.vstack([point.jacobian @ basis / point.pace, point.visible @ basis]), 1e-13)
        basis = basis @ null_space(idle.T) if idle.size else basis
    return np.linalg.eigvals(basis.T @ point.jacobian @ basis).astype(complex)


def eigenvalues(point: Linearisation) -> np.ndarray:
    """On the simplices' tangent space, by falling real part; NaN at a kink.

    Each unused action adds its growth rate, which an entropy term makes infinite.
    """
    unused = point.alive & ~point.on_face
    pull = np.diagonal(point.jacobian)[unused]
    across = np.where(pull == 0, point.velocity[unused], np.copysign(np.inf, -pull))
    values = np.concatenate([eigenvalues_within(point), across])
    return np.sort(values)[::-1] if point.smooth else np.full_like(values, np.nan)


def classify(values: np.ndarray, pace: Any) -> str:
    rising, falling = values.real > NEGLIGIBLE * pace, values.real < -NEGLIGIBLE * pace
    if rising.any():
        return "saddle" if falling.any() else "unstable"
    if falling.all():
        return "stable"
    return "neutral" if not falling.any() and (abs(values.imag) > NEGLIGIBLE**0.5 * pace).all() else "undetermined"


def stacked(rows: list[np.ndarray]) -> np.ndarray:
    """Rows of eigenvalues as one array. A row is shorter only where a mode is idle, and that counts as 0."""
    width = max(map(len, rows), default=0)
    return np.array([np.pad(row, (0, width - len(row))) for row in rows], complex).reshape(len(rows), width)
