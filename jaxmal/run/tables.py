"""Tables with a row per state, of which a step reads and writes only a few."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxmal.core.axes import flatten, record
from jaxmal.run.lanes import Rows

# Up to this size, selecting among all rows is faster than gathering one.
_MOST_STATES, _MOST_ENTRIES = 3, 60


def row(table: Array, index: Any) -> Array:
    """`table[index]`, without the checks for an index that cannot be out of range."""
    return jax.lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def with_row(table: Array, index: Any, new: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(table, new, index, 0, allow_negative_indices=False)


def entry(table: Array, indices: tuple[Any, ...]) -> Array:
    """One entry of a table whose axes of length 1 broadcast."""
    terms = [index * math.prod(table.shape[axis + 1 :]) for axis, index in enumerate(indices) if table.shape[axis] > 1]
    return row(table.ravel(), sum(terms, jnp.int32(0)))


@record
@dataclasses.dataclass(frozen=True)
class Tables:
    """A pytree of arrays whose first axis is the state."""

    arrays: Any

    @staticmethod
    def of(arrays: Any) -> "Tables":
        """In the form that is faster for their size."""
        leaves, structure = flatten(arrays)
        states, entries = len(leaves[0]), sum(leaf.size for leaf in leaves)
        if states == 1 or (states <= _MOST_STATES and entries <= _MOST_ENTRIES):
            return Tables(arrays)
        return _Joined(Rows(jax.vmap(_as_words)(arrays)), structure, tuple((a.shape[1:], a.dtype) for a in leaves))

    def whole(self) -> Any:
        return self.arrays

    def read(self, state: Int[Array, ""]) -> Any:
        return jax.tree.map(lambda table: row(table, state), self.arrays)

    def write(self, state: Int[Array, ""], rows: Any) -> "Tables":
        return Tables(jax.tree.map(lambda table, new: with_row(table, state, new), self.arrays, rows))


@record
@dataclasses.dataclass(frozen=True)
class _Joined(Tables):
    """All arrays' bits side by side in one table, so that a step costs one gather and one scatter."""

    structure: Any = dataclasses.field(metadata={"static": True})
    types: Any = dataclasses.field(metadata={"static": True})

    def whole(self) -> Any:
        return jax.vmap(self._from_words)(self.arrays.table)

    def read(self, state: Int[Array, ""]) -> Any:
        return self._from_words(row(self.arrays.table, state))

    def write(self, state: Int[Array, ""], rows: Any) -> Tables:
        return dataclasses.replace(self, arrays=Rows(with_row(self.arrays.table, state, _as_words(rows))))

    def _from_words(self, words: Array) -> Any:
        parts = jnp.split(words, np.cumsum([math.prod(shape) for shape, _ in self.types])[:-1])
        pairs = zip(parts, self.types, strict=True)
        return self.structure.unflatten(
            part.astype(f"u{dtype.itemsize}").view(dtype).reshape(shape) for part, (shape, dtype) in pairs
        )


def _as_words(rows: Any) -> Array:
    return jnp.concatenate([leaf.ravel().view(f"u{leaf.dtype.itemsize}") for leaf in jax.tree.leaves(rows)])
