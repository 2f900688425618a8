"""Primitives that are compiled as simpler JAX. Beyond the sizes here, XLA's libraries are faster."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array

from jaxmal.backend.compiler.instructions import UnsupportedError
from jaxmal.core.tables import row, with_row

_LONGEST_SORT, _LARGEST_MATRIX = 512, 512


def _sort(*operands: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    """Each entry's rank is the number that come before it. That is quadratic, but has no branches."""
    count = operands[0].shape[dimension]
    if count > _LONGEST_SORT:
        raise UnsupportedError(f"it sorts {count:,} entries")
    operands, index = tuple(jnp.moveaxis(each, dimension, -1) for each in operands), jnp.arange(count, dtype=np.int32)
    before = index < index[:, None]
    for key in reversed(operands[:num_keys]):
        theirs, own = key[..., None, :], key[..., None]
        less = (theirs < own) | (jnp.isnan(own) & ~jnp.isnan(theirs))
        before = less | (before & ~jnp.swapaxes(less, -1, -2))
    ranks = before.sum(-1, dtype=np.int32)
    order = jnp.where(ranks[..., None, :] == index[:, None], index, 0).sum(-1, dtype=np.int32)
    return [jnp.moveaxis(jnp.take_along_axis(each, order, -1, mode="clip"), -1, dimension) for each in operands]


def _for_each_matrix(function: Callable[..., Any], *matrices: Array, **params: Any) -> Any:
    if not 0 < max(matrices[0].shape[-2:]) <= _LARGEST_MATRIX:
        raise UnsupportedError(f"it solves with a matrix of shape {matrices[0].shape[-2:]}")
    mapped: Any = functools.partial(function, **params)
    for _ in matrices[0].shape[:-2]:
        mapped = jax.vmap(mapped)
    return mapped(*matrices)


def _lu(matrix: Array) -> tuple[Array, Array, Array]:
    """With partial pivoting, as in LAPACK."""
    rows, columns = (jnp.arange(count, dtype=np.int32) for count in matrix.shape)

    def eliminate(carry: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        pivot = jax.lax.argmax(jnp.where(rows >= k, abs(row(carry[0].T, k)), -1), 0, np.int32)
        # Both rows are read first, so that the swap can be done in place.
        pairs = [(each, row(each, k), row(each, pivot)) for each in carry]
        matrix, order = (with_row(with_row(each, pivot, old), k, new) for each, old, new in pairs)
        top, column = row(matrix, k), row(matrix.T, k)
        factors = column / jnp.where(row(top, k) == 0, 1, row(top, k))
        matrix -= jnp.where(rows > k, factors, 0)[:, None] * jnp.where(columns > k, top, 0)
        return (jax.lax.dynamic_update_index_in_dim(matrix, jnp.where(rows > k, factors, column), k, 1), order), pivot

    (matrix, order), pivots = jax.lax.scan(eliminate, (matrix, rows), rows[: len(columns)])
    return matrix, pivots, order


def _cholesky(matrix: Array) -> Array:
    """From the lower triangle. It is NaN unless the matrix is positive definite."""
    index = jnp.arange(len(matrix), dtype=np.int32)

    def extend(upper: Array, k: Array) -> tuple[Array, Array]:
        rest = row(matrix.T, k) - row(upper.T, k) @ upper
        return with_row(upper, k, jnp.where(index >= k, rest * jax.lax.rsqrt(row(rest, k)), 0)), row(rest, k) > 0

    upper, positive = jax.lax.scan(extend, jnp.zeros_like(matrix), index)
    return jnp.where(positive.all(), upper.T, np.nan)


def _permutation(pivots: Array, *, permutation_size: int) -> Array:
    def swap(order: Array, k: Array) -> tuple[Array, None]:
        pivot = row(pivots, k)
        return with_row(with_row(order, pivot, row(order, k)), k, row(order, pivot)), None

    if pivots.ndim > 1:
        return jax.vmap(functools.partial(_permutation, permutation_size=permutation_size))(pivots)
    order = jnp.arange(permutation_size, dtype=np.int32)
    return jax.lax.scan(swap, order, order[: len(pivots)])[0]


def _triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: Any
) -> Array:
    if transpose_a == left_side:
        a, lower = a.T, not lower
    index = jnp.arange(len(a), dtype=np.int32)

    def substitute(x: Array, k: Array) -> tuple[Array, None]:
        known = (index < k if lower else index > k)[:, None]
        rest = row(x, k) - jnp.where(known, row(a, k)[:, None] * x, 0).sum(0)
        return with_row(x, k, rest if unit_diagonal else rest / row(row(a, k), k)), None

    x = jax.lax.scan(substitute, b if left_side else b.T, index, reverse=not lower)[0]
    return x if left_side else x.T


def _custom_linear_solve(*operands: Array, const_lengths: Any, jaxprs: Any) -> list[Array]:
    first = const_lengths.matvec + const_lengths.vecmat
    return jaxpr_as_fun(jaxprs.solve)(*operands[first:][: const_lengths.solve], *operands[sum(const_lengths) :])


# Each takes the operands, and the primitive's parameters as keywords.
DEFINITIONS: dict[str, Callable[..., Any]] = {
    "cholesky": functools.partial(_for_each_matrix, _cholesky),
    "custom_linear_solve": _custom_linear_solve,
    "lu": functools.partial(_for_each_matrix, _lu),
    "lu_pivots_to_permutation": _permutation,
    "sort": _sort,
    "triangular_solve": functools.partial(_for_each_matrix, _triangular_solve),
}
