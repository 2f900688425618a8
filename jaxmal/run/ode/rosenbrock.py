"""Stiff flows, by the linearly implicit method of Shampine and Reichelt (1997).

diffrax's implicit solvers need primitives that only XLA has, and would take seconds to compile.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxmal.core.axes import pytree
from jaxmal.core.tables import where
from jaxmal.run.ode.flow import Point
from jaxmal.run.ode.paths import SolverState, Stepper

_GAMMA, _WEIGHT = 1 / (2 + math.sqrt(2)), 6 + math.sqrt(2)


@pytree
@dataclasses.dataclass(frozen=True)
class Rosenbrock(Stepper):
    """For a flow that does not change with time. It has no derivative, and interpolates linearly."""

    def begin(self, y: Point, status: Int[Array, ""]) -> tuple[SolverState, Any]:
        return SolverState(jnp.zeros(()), y, jnp.int32(0), status, 1e-3 * self.span), None

    def attempt(self, current: SolverState, until: Array, after: SolverState | None) -> tuple[SolverState, Any, Any]:
        def field(y: Point) -> tuple[Point, Point]:
            return (self.flow.field(current.position, y),) * 2

        end, y = jnp.minimum(current.position + current.own, until), current.y
        size, (jacobian, slope) = end - current.position, jax.jacfwd(field, has_aux=True)(y)
        factors = jax.scipy.linalg.lu_factor(jnp.eye(len(y)) - size * _GAMMA * jacobian)
        first = jax.scipy.linalg.lu_solve(factors, slope)
        middle = field(y + size / 2 * first)[0]
        second = first + jax.scipy.linalg.lu_solve(factors, middle - first)
        last = field(following := y + size * second)[0]
        third = jax.scipy.linalg.lu_solve(factors, last - _WEIGHT * (second - middle) - 2 * (first - slope))
        error = self.flow.error(y, following, size / 6 * (first - 2 * second + third))
        position, following = where(error <= 1, (end, self.flow.settle(following)), (current.position, y))
        size *= jnp.clip(0.8 * error ** (-1 / 3), 0.2, 5.0)
        return current._replace(position=position, y=following, own=size), (y, following - y), None

    def interpolate(self, dense: Any, fraction: Array) -> Point:
        return dense[0] + fraction * dense[1]
