"""Small numerical helpers that rules and games share."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmal.core.dataflow import NO_JUMP

# The name of a scope in which the compiler may take it that no NaN comes up, since one would fail the run anyway. A
# product with a constant 0 then drops out of its sum, and a maximum is a plain comparison.
WITHOUT_NAN = "without_nan"


def weighted_sum(weights: Float[Array, "*terms"], values: Float[Array, "..."]) -> Array:
    """Over the first axes of `values`."""
    with jax.named_scope(WITHOUT_NAN):
        return (jax.lax.expand_dims(weights, range(weights.ndim, values.ndim)) * values).sum(tuple(range(weights.ndim)))


def einsum(formula: str, left: Array, right: Array) -> Array:
    """A contraction in full precision; GPUs would otherwise round the products to TF32.

    A short one is written out, because XLA's batched products are slow on tiny matrices.
    """
    operands, result = formula.split("->")
    names = operands.split(",")
    sizes = dict(zip(names[0] + names[1], left.shape + right.shape, strict=True))
    summed, *more = [name for name in sizes if name not in result]
    if more or sizes[summed] > 4:
        return jnp.einsum(formula, left, right, precision=jax.lax.Precision.HIGHEST)

    def terms(array: Array, own: str) -> Sequence[Array]:
        order = summed + result
        array = array.transpose(sorted(range(array.ndim), key=lambda axis: order.index(own[axis])))
        return jnp.unstack(jax.lax.expand_dims(array, [axis for axis, name in enumerate(order) if name not in own]))

    return functools.reduce(jax.lax.add, map(jnp.multiply, terms(left, names[0]), terms(right, names[1])))


def mean_over_actions(
    table: Float[Array, "states *actions"], policies: Sequence[Float[Array, "states actions"]], keep: int | None
) -> Float[Array, "states ..."]:
    """The mean of `table[s, a1..aN, ...]` over each action axis but `keep`."""
    for axis, policy in reversed(list(enumerate(policies))):
        if axis != keep:
            # XLA aborts on products with many axes.
            states, *others = table.shape
            count = others.pop(axis)
            folded = states, math.prod(others[:axis]), count, math.prod(others[axis:])
            table = einsum("sbal,sa->sbl", table.reshape(folded), policy).reshape(states, *others)
    return table


def expectation(policy: Float[Array, "... actions"], values: Float[Array, "... actions"]) -> Float[Array, "... 1"]:
    return (policy * values).sum(-1, keepdims=True)


def normalise(weights: Float[Array, "... actions"]) -> Float[Array, "... actions"]:
    return weights * (1 / weights.sum(-1, keepdims=True))


@jax.custom_jvp
def quotient(top: Array, bottom: Array) -> Array:
    """`top / bottom`, with second derivatives that need no cube of `bottom`, which could overflow."""
    return top * (1 / bottom)


@quotient.defjvp
def _quotient_change(primals: Any, tangents: Any) -> tuple[Array, Array]:
    ratio = quotient(*primals)
    return ratio, (tangents[0] - ratio * tangents[1]) * (1 / primals[1])


def best_value(values: Float[Array, "... actions"], legal: Bool[Array, "... actions"]) -> Float[Array, "..."]:
    with jax.named_scope(WITHOUT_NAN):
        return jnp.where(legal, values, -jnp.inf).max(-1)


def greedy(
    values: Float[Array, "... actions"], legal: Bool[Array, "... actions"], epsilon: Array | float = 0.0
) -> Float[Array, "... actions"]:
    """Equal probability on each of the best legal actions, but for a share `epsilon` that all legal ones divide."""
    best = legal & (values >= best_value(values, legal)[..., None])
    spread, count = (jnp.sum(mask, -1, np.int32, keepdims=True) for mask in (legal, best))
    least = epsilon / spread.astype(values.dtype)
    most = least + (1 - epsilon) / count.astype(values.dtype)
    if values.shape[-1] == 2:  # Both cases can be worked out before a run's loop, which spares it a division.
        most = jnp.where(count == 1, least + (1 - epsilon), least + (1 - epsilon) / 2)
    return jnp.where(best, most, jnp.where(legal, least, 0))


def softmax(
    values: Float[Array, "... actions"], legal: Bool[Array, "... actions"], temperature: Array
) -> Float[Array, "... actions"]:
    top = jax.lax.stop_gradient(best_value(values, legal))[..., None]
    return normalise(jnp.exp(jnp.where(legal, (values - top) * (1 / temperature), -jnp.inf)))


def expected_maximum(
    values: Float[Array, "... outcomes"], chance: Float[Array, "... outcomes"], draws: Array
) -> Float[Array, "..."]:
    """The mean of the largest of `draws` independent outcomes."""
    order = jnp.argsort(values, -1)
    values, chance = (jnp.take_along_axis(array, order, -1) for array in jnp.broadcast_arrays(values, chance))
    return values[..., -1] - (jnp.diff(values) * jnp.cumsum(chance, -1)[..., :-1] ** draws).sum(-1)


def compensated_add(total: Array, residual: Array, term: Array) -> tuple[Array, Array]:
    """Kahan's sum: `residual` keeps what rounding has so far left out of `total`."""
    term = term + residual
    following = total + term
    return following, term - (following - total)


class Logits(NamedTuple):
    """A policy as `x ∝ weight · exp(log)`, which keeps probabilities far below the smallest float.

    `weight` is 1, or 0 for an action that started at exactly 0. Unlike a masked logarithm it has the right derivative
    there.
    """

    log: Float[Array, "... actions"]
    weight: Any = None

    @classmethod
    def of(cls, policy: Float[Array, "... actions"]) -> "Logits":
        played = policy > 0
        return cls(jnp.log(jnp.where(played, policy, 1)), jnp.where(played, 1, policy))

    @property
    @jax.jit  # So that all who ask share one trace.
    def policy(self) -> Float[Array, "... actions"]:
        # Only an action of weight 0 can lie above the top. The cap keeps 0 · exp from becoming NaN.
        played, cap = self.weight > 0, 0.6 * jnp.finfo(self.log.dtype).maxexp
        if self.log.shape[-1] != 2:
            top = jax.lax.stop_gradient(best_value(self.log, played))[..., None]
            return normalise(self.weight * jnp.exp(jnp.minimum(self.log - top, cap)))
        # Exponentials take most of a small game's time, and the top's is known.
        lead = self.log[..., :1] - self.log[..., 1:]
        with jax.named_scope(NO_JUMP):
            first = played[..., :1] & ((lead >= 0) | ~played[..., 1:])
        other = jnp.exp(jnp.minimum(jnp.where(first, -lead, lead), cap))
        return normalise(self.weight * jnp.where(jnp.concatenate([first, ~first], -1), 1, other))


def is_logits(node: Any) -> bool:
    return isinstance(node, Logits)
