"""One step of a diffrax solver. An explicit method gets a leaner loop over its stages than diffrax's general one."""

from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxmal.core.arrays import weighted_sum
from jaxmal.core.axes import replace
from jaxmal.core.tables import with_row

# Of a time and a pytree.
Field = Callable[[Array, Any], Any]


def is_explicit(solver: Any) -> bool:
    """Whether it is an explicit Runge–Kutta method whose last stage starts the next step."""
    tableau: Any = getattr(solver, "tableau", None)
    return isinstance(solver, diffrax.AbstractERK) and tableau.fsal and tableau.ssal


def _term(field: Field) -> Any:
    return diffrax.ODETerm(lambda t, y, _: field(jnp.asarray(t, float), y))


def _in_diffrax(solver: Any) -> Any:
    # Its default loop over the stages has no forward-mode derivative.
    return replace(solver, scan_kind="bounded") if isinstance(solver, diffrax.AbstractRungeKutta) else solver


def with_tolerances(solver: Any, rtol: Array, atol: Array) -> Any:
    """An implicit solver's root finder has placeholders where it is to follow the tolerances of the steps."""
    if not isinstance(solver, diffrax.AbstractImplicitSolver):
        return solver
    finder, given = (
        solver.root_finder,
        {"rtol": rtol, "atol": atol, "norm": lambda tree: abs(ravel_pytree(tree)[0]).max()},
    )
    unset = [name for name in given if not (callable(value := getattr(finder, name)) or eqx.is_array_like(value))]
    return replace(solver, root_finder=replace(finder, **{name: given[name] for name in unset}))


def error_order(solver: Any) -> float:
    return solver.error_order(diffrax.ODETerm(lambda *_: None))


def begin(solver: Any, field: Field, t: Array, y: Any) -> Any:
    """The state of a solver that is not explicit. That of an explicit one is the slope, or None to compute it too."""
    return jax.tree.map(jnp.asarray, _in_diffrax(solver).init(_term(field), t, t + 1, y, None))


def step(solver: Any, field: Field, t0: Array, t1: Array, y0: Any, state: Any) -> tuple[Any, Any, dict[str, Any], Any]:
    """The new point, its estimated error, what `interpolate` needs, and the solver's new state."""
    if not is_explicit(solver):
        y1, error, dense, state, result = _in_diffrax(solver).step(_term(field), t0, t1, y0, None, state, False)
        return y1, jnp.where(result == diffrax.RESULTS.successful, error, jnp.inf), dense, state
    tableau, size = solver.tableau, t1 - t0
    count = tableau.num_stages
    weights = np.array([np.pad(row, (0, count - 1 - len(row))) for row in [np.zeros(0), *tableau.a_lower]])

    def stage(carry: Any, row: Any) -> tuple[Any, None]:
        index, weights, fraction = row
        y = jax.tree.map(lambda y, k: y + _combine(weights, k[:-1]), y0, carry[0])
        slope = field(t0 + size * fraction, y)
        return (jax.tree.map(lambda k, slope: with_row(k, index, size * slope), carry[0], slope), y, slope), None

    first, state = (0, jax.tree.map(jnp.zeros_like, y0)) if state is None else (1, state)
    k = jax.tree.map(lambda slope: jnp.broadcast_to(size * slope, (count, *slope.shape)), state)
    rows = np.arange(count, dtype=np.int32), weights.astype(size.dtype), np.array([0, *tableau.c], size.dtype)
    # The last stage is taken at the new point.
    k, y1, slope = jax.lax.scan(stage, (k, y0, state), [each[first:] for each in rows])[0]
    return y1, jax.tree.map(lambda k: _combine(tableau.b_error, k), k), {"y0": y0, "y1": y1, "k": k}, slope


def _combine(weights: Any, increments: Float[Array, "stages coordinates"]) -> Array:
    return weighted_sum(jnp.asarray(weights, float), increments)


def interpolate(solver: Any, dense: dict[str, Any], fraction: Array) -> Array:
    return solver.interpolation_cls(t0=0.0, t1=1.0, **dense).evaluate(fraction)
