"""The ways in which members can be divided among actions, and their chances."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import gammaln

from jaxmal.core.arrays import normalise
from jaxmal.core.tables import rows_of


def number_of_counts(members: int, actions: int) -> int:
    return math.comb(members + actions - 1, actions - 1)


@functools.lru_cache(8)
def all_counts(members: int, actions: int) -> Int[np.ndarray, "ways actions"]:
    """From all members on the first action to all on the last, in falling lexicographic order."""
    counts, left = np.zeros((1, 0), np.int32), np.array([members])
    for _ in range(actions - 1):
        parent = np.repeat(np.arange(len(left)), left + 1)
        rest = np.arange(len(parent)) - np.searchsorted(parent, parent)
        counts, left = np.column_stack([counts[parent], left[parent] - rest]), rest
    return np.column_stack([counts, left]).astype(np.int32)


def index_of_counts(counts: Int[Array, "... actions"], members: int) -> Int[Array, "..."]:
    """Among `all_counts`. Each action's term counts the ways that leave fewer members to the later ones."""
    actions, ways, index = counts.shape[-1], np.ones(members + 1, np.int64), jnp.zeros(counts.shape[:-1], np.int32)
    later = jnp.zeros_like(index)
    for action in reversed(range(1, actions)):
        later, ways = later + counts[..., action], np.cumsum(ways)
        index += rows_of(jnp.asarray(np.append(0, ways[:-1]), np.int32), later)
    return index


def _products(weights: Float[Array, "actions members+1"]) -> Float[Array, " ways"]:
    """Of each action's weight for its count."""
    counts = all_counts(weights.shape[1] - 1, len(weights))
    return functools.reduce(jnp.multiply, map(rows_of, weights, map(jnp.asarray, counts.T)))


def multinomial(shares: Float[Array, " actions"], members: int) -> Float[Array, " ways"]:
    """Through weights `μᵏ / k!`, whose first factors stay out of the logarithm for the derivatives at a share of 0."""
    mean, k = members * shares[:, None], np.arange(members + 1)
    logs = np.maximum(k - 2, 0).astype(mean.dtype) * jnp.log(abs(mean) + jnp.finfo(mean.dtype).tiny ** 0.25)
    first = jnp.where(k == 0, 1, jnp.where(k == 1, mean, mean * jnp.where(k % 2 == 0, mean, abs(mean))))
    logs -= gammaln(k + 1).astype(mean.dtype)
    chances = _products(first * jnp.exp(logs - jax.lax.stop_gradient(logs.max(-1, keepdims=True))))
    return chances * jax.lax.stop_gradient(1 / chances.sum())


def hypergeometric(counts: Float[Array, " actions"], total: int, members: int) -> Float[Array, " ways"]:
    """Of drawing `members` from the `total`, without replacement. It is a polynomial, so counts need not be whole."""
    k, share = np.arange(members), members / total
    # Neither the share's powers nor the first factor change the chances. They keep the weights in range.
    first = jax.lax.stop_gradient(jnp.exp(-share / 2 * counts[:, None]))
    factors = (counts[:, None] - k.astype(counts.dtype)) * (share / (k + 1)).astype(counts.dtype)
    return normalise(_products(jnp.cumprod(jnp.concatenate([first, factors], 1), 1)))
