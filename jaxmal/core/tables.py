"""Tables of which a step reads and writes only a few rows."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmal.core.axes import flatten, pytree
from jaxmal.core.checks import real_dtype


def row(table: Array, index: Any) -> Array:
    """`table[index]`, without the checks for an index that cannot be negative."""
    return jax.lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def rows_of(table: Array, indices: Array) -> Array:
    """As `row`, for several indices."""
    return jnp.asarray(table).at[indices].get(mode="clip", wrap_negative_indices=False)


def with_row(table: Array, index: Any, new: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(table, new, index, 0, allow_negative_indices=False)


def entry(table: Array, indices: tuple[Any, ...]) -> Array:
    """What some indices pick on the first axes of a table, whose axes of length 1 broadcast."""
    shape = table.shape[: len(indices)]
    terms = [index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(indices) if shape[axis] > 1]
    return row(table.reshape(math.prod(shape), *table.shape[len(shape) :]), sum(terms, np.int32(0)))


def _packed(array: Array, dtype: np.dtype) -> Array:
    """A whole number becomes the last bits of a float, which is faster than converting it."""
    if array.dtype.kind not in "iub" or dtype.kind != "f":
        return array.astype(dtype)
    bits = array.astype(f"u{array.dtype.itemsize}").astype(f"u{dtype.itemsize}")
    return jax.lax.bitcast_convert_type(bits | np.ones((), dtype).view(bits.dtype), dtype)


def _unpacked(array: Array, dtype: np.dtype) -> Array:
    if dtype.kind not in "iub" or array.dtype.kind != "f":
        return array.astype(dtype)
    return jax.lax.bitcast_convert_type(array, f"u{array.dtype.itemsize}").astype(f"u{dtype.itemsize}").astype(dtype)


def where(condition: Any, new: Any, old: Any) -> Any:
    """`jnp.where` for pytrees."""
    return jax.tree.map(lambda new, old: jnp.where(condition, new, old), new, old)


@pytree
@dataclasses.dataclass(frozen=True)
class Table:
    """Rows that are pytrees. A row's numbers lie side by side, so that it is fetched in one piece."""

    arrays: tuple[Array, ...]  # One of floats, and one for each dtype that floats cannot hold.
    structure: Any = dataclasses.field(metadata={"static": True})
    types: tuple[jax.ShapeDtypeStruct, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, columns: Any) -> Self:
        """From arrays whose first axis counts the rows."""
        leaves, structure = flatten(columns)
        table = cls((), structure, tuple(jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in leaves))
        return dataclasses.replace(table, arrays=table._joined(columns, leaves[0].shape[:1] if leaves else ()))

    @classmethod
    def empty(cls, rows: int, example: Any) -> Self:
        table = cls.of(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], example))
        return dataclasses.replace(
            table, arrays=tuple(jax.lax.empty((rows, a.shape[1]), a.dtype) for a in table.arrays)
        )

    def whole(self) -> Any:
        return self._parted(self.arrays)

    def read(self, index: Any) -> Any:
        return self._parted(tuple(row(array, index) for array in self.arrays))

    def write(self, index: Any, new: Any) -> Self:
        pairs = zip(self.arrays, self._joined(new, ()), strict=True)
        return dataclasses.replace(self, arrays=tuple(with_row(array, index, part) for array, part in pairs))

    def changed(self, index: Any, leaf: int, position: Any, change: Callable[[Array], Array]) -> Self:
        """With `change(old)` added to one entry of a row's leaf, which is a vector of floats."""
        groups, arrays = self._groups(), list(self.arrays)
        which, earlier = list(groups).index(real_dtype()), [n for n in groups[real_dtype()] if n < leaf]
        place = index, position + np.int32(sum(self.types[n].size for n in earlier))
        old = jax.lax.dynamic_slice(arrays[which], place, (1, 1), allow_negative_indices=False)
        arrays[which] = jax.lax.dynamic_update_slice(
            arrays[which], old + change(old[0, 0]), place, allow_negative_indices=False
        )
        return dataclasses.replace(self, arrays=tuple(arrays))

    def _groups(self) -> dict[np.dtype, list[int]]:
        groups: dict[np.dtype, list[int]] = {}
        for number, each in enumerate(self.types):
            fits = each.dtype == real_dtype() or each.dtype.itemsize < real_dtype().itemsize
            groups.setdefault(real_dtype() if fits else each.dtype, []).append(number)
        return groups

    def _joined(self, tree: Any, leading: tuple[int, ...]) -> tuple[Array, ...]:
        def join(dtype: np.dtype, numbers: list[int]) -> Array:
            parts = [
                _packed(jnp.asarray(leaves[n], self.types[n].dtype), dtype).reshape(*leading, self.types[n].size)
                for n in numbers
            ]
            # Rows of whole vectors are moved in fewer pieces.
            width = sum(part.shape[-1] for part in parts)
            whole = 8 if width > 4 else 4 if width == 3 else 1
            padding = jnp.zeros((*leading, -width % whole), dtype)
            return jnp.concatenate([*parts, padding], -1)

        leaves = self.structure.flatten_up_to(tree)
        return tuple(itertools.starmap(join, self._groups().items()))

    def _parted(self, arrays: tuple[Array, ...]) -> Any:
        leaves = {}
        for array, numbers in zip(arrays, self._groups().values(), strict=True):
            parts = jnp.split(array, np.cumsum([self.types[n].size for n in numbers]), -1)
            for number, part in zip(numbers, parts, strict=False):
                own = self.types[number]
                leaves[number] = _unpacked(part, own.dtype).reshape(array.shape[:-1] + own.shape)
        return self.structure.unflatten(leaves[number] for number in range(len(leaves)))
