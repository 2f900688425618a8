"""Control over differentiation: refusing it, adding a missing term, and reversing a forward-only computation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool


def is_perturbed(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def without_derivative(tree: Any, reason: str) -> Any:
    """`tree`, but differentiating through it raises."""

    def refuse(primals: Any, tangents: Any) -> Any:
        if any(map(is_perturbed, jax.tree.leaves(tangents))):
            raise TypeError(reason)
        return *primals, *tangents

    identity = jax.custom_jvp(lambda tree: tree)
    identity.defjvp(refuse, symbolic_zeros=True)
    return identity(tree)


def variation(value: Array) -> Array:
    """Zero, with the derivative of `value`."""
    return value - jax.lax.stop_gradient(value)


@jax.custom_jvp
def is_differentiated(value: Array) -> Bool[Array, ""]:
    """Whether a derivative is being taken in something on which `value` depends."""
    return jnp.array(False)


@functools.partial(is_differentiated.defjvp, symbolic_zeros=True)
def _has_tangent(_: Any, tangents: Any) -> tuple[Array, Any]:
    return jnp.array(is_perturbed(tangents[0])), np.zeros((), jax.dtypes.float0)


def by_forward_mode(function: Callable[..., Any], *point: Array, has_aux: bool) -> tuple[Any, Any, Any]:
    """`jax.vjp` for a function that reverse mode cannot go through. It costs a forward pass for each input number."""
    assert has_aux
    flat, unravel = ravel_pytree(point)

    def back(cotangents: list[Array]) -> Any:
        def entry(index: Array) -> Array:
            direction = unravel(jax.nn.one_hot(index, len(flat), dtype=flat.dtype))
            changes = jax.jvp(function, point, direction, has_aux=True)[1]
            return sum(map(jnp.vdot, cotangents, changes), jnp.zeros((), flat.dtype))

        return unravel(jax.lax.map(entry, jnp.arange(len(flat))))

    results, beside = function(*point)
    return results, back, beside
