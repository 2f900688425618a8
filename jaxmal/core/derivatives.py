"""Control over differentiation: refusing it, adding a missing term, and reversing a forward-only computation."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jaxtyping import Array


def _is_perturbed(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def without_derivative(tree: Any, reason: str) -> Any:
    """`tree`, but differentiating through it raises."""

    def refuse(primals: Any, tangents: Any) -> Any:
        if any(map(_is_perturbed, jax.tree.leaves(tangents))):
            raise TypeError(reason)
        return *primals, *tangents

    identity = jax.custom_jvp(lambda tree: tree)
    identity.defjvp(refuse, symbolic_zeros=True)
    return identity(tree)


def variation(value: Array) -> Array:
    """Zero, with the derivative of `value`."""
    return value - jax.lax.stop_gradient(value)


def through_jacobian(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """A function with open-ended loops, differentiable in both modes, once.

    Its Jacobian is built in forward mode, so memory does not grow with the number of steps. The result comes
    with a flag for whether that Jacobian is free of NaN.
    """
    wrapped = jax.custom_jvp(lambda leaves: (function(leaves), jnp.array(True)))

    def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        leaves = without_derivative(primals[0], "A path with switches has only first derivatives.")
        chosen = [_is_perturbed(tangent) for tangent in tangents[0]]
        varied, fixed = eqx.partition(list(leaves), chosen)
        point, unravel = ravel_pytree(varied)
        direction = ravel_pytree(eqx.filter(list(tangents[0]), chosen))[0]

        def split(point: Array) -> tuple[Any, Any]:
            result = function(eqx.combine(unravel(point), fixed))
            return eqx.filter(result, eqx.is_inexact_array), result

        def push(value: Array, jacobian: Array | None) -> Any:
            return np.zeros(value.shape, jax.dtypes.float0) if jacobian is None else (jacobian * direction).sum(-1)

        jacobians, result = jax.jacfwd(split, has_aux=True)(jnp.asarray(point))
        defined = ~jnp.array([jnp.isnan(jacobian).any() for jacobian in jax.tree.leaves(jacobians)]).any()
        return (result, defined), (jax.tree.map(push, result, jacobians), push(defined, None))

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped
