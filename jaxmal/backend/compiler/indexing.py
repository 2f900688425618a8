"""The primitives that read and write at indices known only at run time. As in XLA, indices are clamped or dropped."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jaxmal.backend.compiler import arithmetic as do
from jaxmal.backend.compiler.arrays import Array, computed, looked_up, positions, repeat, view, write
from jaxmal.backend.compiler.indices import Index, Position, clamped, offset
from jaxmal.backend.compiler.instructions import BOOL, UnsupportedError, Value
from jaxmal.backend.compiler.operations import Variable
from jaxmal.backend.compiler.shapes import reshape, window
from jaxmal.backend.compiler.storage import Buffer, Memory, Storage
from jaxmal.core.axes import Shape

# A scatter with more indices than this is a loop, and so needs its table in memory.
MOST_UNROLLED = 16


def _starts(table: Shape, part: Shape, starts: Sequence[Array]) -> Position:
    """Axes beyond the given starts begin at 0."""
    given = [clamped(start.at(()), room - size + 1) for start, room, size in zip(starts, table, part, strict=False)]
    return (*given, *[0] * (len(table) - len(given)))


def _dynamic_slice(memory: Memory, out: Variable, table: Array, *starts: Array, **_: Any) -> Array:
    shape = (1,) * (len(table.shape) - len(out.shape)) + out.shape
    part = window(table, shape, _starts(table.shape, shape, starts))
    if shape != table.shape and not part.fill:
        part.varying |= any(start.varying for start in starts)
        # A lookup that differs between lanes is too costly to repeat.
        part.depth += any(start.varying for start in starts)
    return reshape(memory, part, out.shape)


def _dynamic_update(
    combine: Any, memory: Memory, out: Variable, table: Storage, new: Array, *starts: Array, **_: Any
) -> None:
    new = reshape(memory, new, (1,) * (len(out.shape) - len(new.shape)) + new.shape)
    first = offset(_starts(out.shape, new.shape, starts), out.shape)
    write(table, new, lambda position: first + offset(position, out.shape), combine)


class _Windows:
    """Where in a table the windows of a gather or a scatter begin."""

    def __init__(self, memory: Memory, table: Shape, sizes: Sequence[int], indices: Array, axes: Any, batching: Any):
        self.code, self.table, self.sizes, self.axes = memory.code, table, sizes, axes
        self.indices, self.batching = looked_up(memory, indices), dict(zip(*batching, strict=True))

    def start(self, which: Position) -> tuple[list[Index], Value]:
        """Also whether the window lies within the table without being clamped."""
        starts: list[Index] = [
            which[self.batching[axis]] if axis in self.batching else 0 for axis in range(len(self.table))
        ]
        valid = self.code.constant(True, BOOL)
        for component, axis in enumerate(self.axes):
            index, count = self.indices.at((*which, component)), self.table[axis] - self.sizes[axis] + 1
            starts[axis] = clamped(index, count)
            last = min(count - 1, np.iinfo(index.dtype).max)
            valid = do.both(valid, do.both(do.compare("ge", index, 0), do.compare("le", index, last)))
        return starts, valid


def _gather(memory: Memory, out: Variable, table: Array, indices: Array, **params: Any) -> Array:
    numbers, fills = params["dimension_numbers"], params["mode"] == GatherScatterMode.FILL_OR_DROP
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    windows = _Windows(memory, table.shape, params["slice_sizes"], indices, numbers.start_index_map, batching)
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    kept = dict(
        zip((axis for axis in range(len(table.shape)) if axis not in dropped), numbers.offset_dims, strict=True)
    )
    table = looked_up(memory, table)

    def at(position: Position) -> Value:
        starts, valid = windows.start(tuple(i for axis, i in enumerate(position) if axis not in numbers.offset_dims))
        value = table.at(
            tuple(start + position[kept[axis]] if axis in kept else start for axis, start in enumerate(starts))
        )
        return do.select(valid, value, params["fill_value"]) if fills else value

    return computed(out.shape, out.dtype, at, table, windows.indices, depth=1)


def _scatter(
    combine: Any, memory: Memory, out: Variable, table: Storage, indices: Array, new: Array, **params: Any
) -> None:
    """One window after another, so that repeated indices accumulate."""
    if combine is None and params["update_jaxpr"] is not None:
        raise UnsupportedError("it applies a function of its own in a scatter")
    numbers, clips = params["dimension_numbers"], params["mode"] == GatherScatterMode.CLIP
    dropped, inner = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}, numbers.update_window_dims
    kept = dict(zip((axis for axis in range(len(out.shape)) if axis not in dropped), inner, strict=True))
    shape = tuple(new.shape[kept[axis]] if axis in kept else 1 for axis in range(len(out.shape)))
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    windows = _Windows(memory, out.shape, shape, indices, numbers.scatter_dims_to_operand_dims, batching)

    def one(which: Position) -> None:
        def source(position: Position) -> Position:
            outer, within = iter(which), {theirs: position[own] for own, theirs in kept.items()}
            return tuple(within[axis] if axis in within else next(outer) for axis in range(len(new.shape)))

        def merged(old: Value, value: Value) -> Value:
            value = combine(old, value) if combine else value
            return value if clips else do.select(valid, value, old)

        starts, valid = windows.start(which)
        first = offset(tuple(starts), out.shape)
        write(table, view(new, shape, source), lambda position: first + offset(position, out.shape), merged)

    def nest(which: Position) -> list[Value]:
        if len(which) == len(indices.shape) - 1:
            one(which)
        else:
            repeat(memory.code, indices.shape[len(which)], [], lambda index, _: nest((*which, index)))
        return []

    if isinstance(table, Buffer) and np.prod(indices.shape[:-1]) > MOST_UNROLLED:
        nest(())
        table.touch()
    else:
        for which in positions(indices.shape[:-1]):
            one(which)


READS: dict[str, Callable[..., Array]] = {"dynamic_slice": _dynamic_slice, "gather": _gather, "row": _dynamic_slice}
# These get their first operand as a storage that they may change.
UPDATES: dict[str, Callable[..., None]] = {
    **dict.fromkeys(["dynamic_update_slice", "with_row"], functools.partial(_dynamic_update, None)),
    "dynamic_add": functools.partial(_dynamic_update, do.add),
    "scatter": functools.partial(_scatter, None),
    "scatter-add": functools.partial(_scatter, do.add),
    "scatter-sub": functools.partial(_scatter, do.subtract),
    "scatter-mul": functools.partial(_scatter, do.multiply),
    "scatter-max": functools.partial(_scatter, do.maximum),
    "scatter-min": functools.partial(_scatter, do.minimum),
}
