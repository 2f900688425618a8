"""Solving equations: from afar, with implicit derivatives, and along a curve."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax
from jaxtyping import Array, Float

from jaxmal.core.arrays import einsum

Vector = Float[Array, " unknowns"]
Equations = Callable[[Vector], Float[Array, " equations"]]
# The damping at which a search ends.
_GIVEN_UP = 1e3


def tolerance(like: Any) -> float:
    """The residual below which equations of size 1 count as solved: 2e-12 in float64, 6e-6 in float32."""
    return float(jnp.finfo(like.dtype).eps) ** 0.75


def value_and_jacobian(function: Callable[[Vector], Any], point: Vector) -> tuple[Any, Any]:
    return jax.jacfwd(lambda point: (function(point),) * 2, has_aux=True)(point)[::-1]


class Approach(NamedTuple):
    point: Vector
    residual: Vector
    jacobian: Float[Array, "unknowns unknowns"]
    carried: Any

    @property
    def error(self) -> Float[Array, ""]:
        return abs(self.residual).max()

    def is_root(self) -> Array:
        """Where cancellation leaves a larger residual, it is enough that Newton's next step would be tiny."""
        step = abs(jnp.linalg.solve(self.jacobian, self.residual)) / (1 + abs(self.point))
        error = self.error / tolerance(step)
        return (error < 1) | ((error < 1e4) & (step < 1e3 * tolerance(step)).all())

    def polished(self) -> Vector:
        """After a Newton step, if that is small. It restores the digits that the normal equations lose."""
        step = jnp.linalg.solve(self.jacobian, self.residual)
        return self.point - jnp.where(abs(step).max() < tolerance(step) ** 0.5, step, 0)


def approach_root(
    equations: Callable[[Vector], Any],
    guess: Vector,
    iterations: Array | int = 50,
    *,
    damping: Any = 0.1,
    carry: bool = False,
) -> Approach:
    """The best point that Levenberg–Marquardt reaches on a square system. Roots need not be isolated.

    Unlike optimistix's, this loop compiles natively, which makes it some 20 times as fast. It has no derivative.
    With `carry`, the equations return a second vector, whose value and Jacobian at that point come back too; compiling
    them apart would take as long again.
    """
    eps = jnp.finfo(guess.dtype).eps

    def improve(state: Any) -> Any:
        best, trial, damping, count = state
        both = value_and_jacobian(equations, trial)
        own, carried = zip(*both, strict=True) if carry else (both, None)
        following = Approach(trial, own[0], own[1], carried)
        gain = 1 - (following.residual**2).sum() / (best.residual**2).sum()
        best = jax.tree.map(lambda new, old: jnp.where(gain > 0, new, old), following, best)
        # A step that gains next to nothing has found a minimum that is no root.
        damping = jnp.where(gain > 1e-7, jnp.maximum(damping / 10, eps**1.25), damping * 10)
        # Close to the rounding errors, a step that gains little shows that they have been reached.
        damping = jnp.where((gain < 0.5) & (best.error < 100 * eps), _GIVEN_UP, damping)
        normal = einsum("ei,ej->ij", best.jacobian, best.jacobian) + damping * jnp.eye(len(guess))
        # Where rounding leaves it indefinite the step is NaN, which raises the damping.
        factor = jax.lax.linalg.cholesky(normal, symmetrize_input=False)
        step = jax.scipy.linalg.cho_solve((factor, True), einsum("ei,e->i", best.jacobian, best.residual))
        return best, best.point - step, damping, count + 1

    def unfinished(state: Any) -> Array:
        return (state[0].error > 4 * eps) & (state[2] < _GIVEN_UP) & (state[3] <= iterations)

    unknown = jnp.full_like(guess, jnp.inf), jnp.zeros((len(guess),) * 2, guess.dtype)
    nothing = Approach(guess, *unknown, unknown if carry else None)
    return jax.lax.while_loop(unfinished, improve, (nothing, guess, jnp.asarray(damping, guess.dtype), 0))[0]


def implicit(equations: Equations, root: Vector, *, unique: bool = True) -> Vector:
    """`root`, with its implicit derivative in what `equations` closes over. A singular root has none, and raises.

    If the root is not `unique` in some unknowns, the derivative is the least-squares one.
    """

    def solve(linear: Equations, change: Vector) -> Vector:
        operator = lineax.MatrixLinearOperator(jax.lax.map(linear, jnp.eye(len(root), dtype=root.dtype)).T)
        return lineax.linear_solve(operator, change, lineax.AutoLinearSolver(well_posed=unique)).value

    return jax.lax.custom_root(equations, jax.lax.stop_gradient(root), lambda _, root: root, solve)


class OnCurve(NamedTuple):
    """In JAX or NumPy arrays."""

    point: Any
    tangent: Any
    sound: Any
    strain: Any  # Near 1 for a step of the right length.
    jacobian: Any  # Where the step was aimed.


def step_along(
    equations: Equations, point: Vector, direction: Vector, length: Array | float, linearise: Any = None
) -> OnCurve:
    """A pseudo-arclength step on the curve of n equations in n + 1 unknowns: along `direction`, then back across it."""
    predicted = point + length * direction
    jacobian = (linearise or jax.jacfwd(equations))(predicted)
    factors = jax.scipy.linalg.lu_factor(jnp.concatenate([jacobian, direction[None]]))

    def correct(state: Any) -> Any:
        point, _, first, count = state
        shift = jax.scipy.linalg.lu_solve(factors, jnp.append(equations(point), 0))
        size = (abs(shift) / (1 + abs(point))).max()
        return point - shift, size, jnp.where(count == 0, jnp.linalg.norm(shift), first), count + 1

    corrected, size, first, count = jax.lax.while_loop(
        lambda state: (state[1] > 1e-11) & (state[3] < 16), correct, (predicted, jnp.inf, jnp.inf, 0)
    )
    tangent = jax.scipy.linalg.lu_solve(factors, jnp.zeros_like(point).at[-1].set(1))
    tangent /= jnp.linalg.norm(tangent)
    bend = jnp.maximum(jnp.linalg.norm(tangent - direction), 2 * first / jnp.maximum(length, 1e-6))
    strain = jnp.maximum(bend / 0.25, count / 12)
    return OnCurve(corrected, tangent, (size <= 1e-11) & (strain < 2), strain, jacobian)
