"""The primitives that rearrange entries in ways known at compile time.

Each rule takes the memory, the result's variable, the operands and the primitive's parameters.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxmal.backend.compiler import arithmetic as do
from jaxmal.backend.compiler.arrays import Array, allocate, computed, copied, stored, undefined, view, write
from jaxmal.backend.compiler.indices import Position, as_value, offset
from jaxmal.backend.compiler.operations import Variable
from jaxmal.backend.compiler.storage import Memory
from jaxmal.core.axes import Shape


def broadcast(memory: Memory, array: Array, shape: Shape, axes: Sequence[int] | None = None) -> Array:
    """`axes` are where the array's own go; by default the last ones."""
    axes = range(len(shape) - len(array.shape), len(shape)) if axes is None else axes
    if array.size == math.prod(shape) and list(axes) == sorted(axes):
        return reshape(memory, array, shape)
    # A copy of a row also leaves its table free to be updated in place.
    if array.size < math.prod(shape) and (
        array.depth > 0 or any(buffer.writable and buffer.size > array.size for buffer in array.reads)
    ):
        array = copied(memory, array)
    kept = [axis if size > 1 else None for axis, size in zip(axes, array.shape, strict=True)]
    return view(array, shape, lambda position: tuple([0 if axis is None else position[axis] for axis in kept]))


def reshape(memory: Memory, array: Array, shape: Shape) -> Array:
    if array.shape == shape:
        return array
    if array.fill:
        return dataclasses.replace(array, shape=shape)
    if array.size == 0:
        return undefined(memory.code, shape, array.dtype)
    if array.flat is None:
        # Splitting axes needs only sums of indices, but merging them would need division.
        ends = [[math.prod(each[:axis]) for axis in range(len(each) + 1)] for each in (array.shape, shape)]
        if set(ends[0]) <= set(ends[1]):
            spans = [slice(ends[1].index(low), ends[1].index(high)) for low, high in itertools.pairwise(ends[0])]
            split = view(array, shape, lambda position: tuple([offset(position[s], shape[s]) for s in spans]))
            return dataclasses.replace(split, reads=array.reads)
        return reshape(memory, copied(memory, array), shape)
    flat: Any = array.flat
    return dataclasses.replace(array, shape=shape, at=lambda position: flat(offset(position, shape)))


def transpose(array: Array, order: Sequence[int]) -> Array:
    places = [list(order).index(axis) for axis in range(len(order))]
    if places == sorted(places):
        return array
    return view(array, tuple(array.shape[axis] for axis in order), lambda p: tuple([p[place] for place in places]))


def window(array: Array, shape: Shape, starts: Position, strides: Sequence[int] | None = None) -> Array:
    """The entries at `start + stride · index` along each axis."""
    if shape == array.shape and not strides:
        return array
    part = view(array, shape, functools.partial(_moved, starts, strides or [1] * len(shape)))
    cut = max((axis for axis, size in enumerate(shape) if size != array.shape[axis]), default=0)
    if (flat := array.flat) and not strides and math.prod(shape[:cut]) == 1:
        first = offset(starts, array.shape)
        part.flat = lambda index: flat(first + index)
    return part


def _moved(starts: Position, strides: Sequence[int], position: Position) -> Position:
    return tuple([start + index * stride for start, stride, index in zip(starts, strides, position, strict=True)])


def _along(shape: Shape, axis: int, start: int) -> Position:
    return tuple(start * (each == axis) for each in range(len(shape)))


def _assemble(memory: Memory, out: Variable, pieces: Sequence[tuple[Array, Position, Sequence[int]]]) -> Array:
    """Each piece is written at its starts, with its strides."""
    storage = allocate(memory, out.shape, out.dtype, any(piece[0].varying for piece in pieces), out.by_run)
    for array, starts, strides in pieces:
        write(storage, array, lambda p, starts=starts, strides=strides: offset(_moved(starts, strides, p), out.shape))  # type: ignore[misc]
    return stored(storage, out.shape)


def _concatenate(memory: Memory, out: Variable, *arrays: Array, dimension: int, **_: Any) -> Array:
    starts = itertools.accumulate((array.shape[dimension] for array in arrays), initial=0)
    ones = [1] * len(out.shape)
    pieces = [(array, _along(out.shape, dimension, start), ones) for array, start in zip(arrays, starts, strict=False)]
    return _assemble(memory, out, pieces)


def _stack(memory: Memory, out: Variable, *arrays: Array, axis: int) -> Array:
    shape = (*out.shape[:axis], 1, *out.shape[axis + 1 :])
    return _concatenate(memory, out, *(reshape(memory, array, shape) for array in arrays), dimension=axis)


def _pad(memory: Memory, out: Variable, array: Array, padding: Array, *, padding_config: Any) -> Array:
    """Negative padding cuts entries off."""
    strides, firsts, starts, shape = [], [], [], []
    for size, room, (low, _, interior) in zip(array.shape, out.shape, padding_config, strict=True):
        strides.append(stride := interior + 1)
        kept = [index for index in range(size) if 0 <= low + index * stride < room]
        firsts.append(kept[0] if kept else 0)
        starts.append(low + firsts[-1] * stride)
        shape.append(len(kept))
    background = broadcast(memory, padding, out.shape), (0,) * len(shape), [1] * len(shape)
    return _assemble(memory, out, [background, (window(array, tuple(shape), tuple(firsts)), tuple(starts), strides)])


def _split(memory: Memory, out: Variable, array: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    starts = itertools.accumulate(map(int, sizes), initial=0)
    shapes = [(*array.shape[:axis], int(size), *array.shape[axis + 1 :]) for size in sizes]
    return [window(array, shape, _along(shape, axis, start)) for shape, start in zip(shapes, starts, strict=False)]


def _unstack(memory: Memory, out: Variable, array: Array, *, axis: int) -> list[Array]:
    parts = _split(memory, out, array, sizes=[1] * array.shape[axis], axis=axis)
    return [reshape(memory, part, out.shape) for part in parts]


def _reverse(memory: Memory, out: Variable, array: Array, *, dimensions: Sequence[int]) -> Array:
    starts = tuple((size - 1) * (axis in dimensions) for axis, size in enumerate(array.shape))
    return window(array, array.shape, starts, [-1 if axis in dimensions else 1 for axis in range(len(starts))])


def _slice(memory: Memory, out: Variable, array: Array, *, start_indices: Any, strides: Any, **_: Any) -> Array:
    return window(array, out.shape, tuple(map(int, start_indices)), strides if set(strides or ()) - {1} else None)


def _tile(memory: Memory, out: Variable, array: Array, *, reps: Sequence[int]) -> Array:
    shape = tuple(itertools.chain(*zip(reps, array.shape, strict=True)))
    return reshape(memory, broadcast(memory, array, shape, range(1, len(shape), 2)), out.shape)


def _iota(memory: Memory, out: Variable, *, dimension: int, **_: Any) -> Array:
    return computed(out.shape, out.dtype, lambda p: do.convert(as_value(memory.code, p[dimension]), out.dtype))


def _reshape(memory: Memory, out: Variable, array: Array, *, dimensions: Any, **_: Any) -> Array:
    return reshape(memory, array if dimensions is None else transpose(array, dimensions), out.shape)


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda memory, out, x, **p: broadcast(memory, x, out.shape, p["broadcast_dimensions"]),
    "concatenate": _concatenate,
    "empty": lambda memory, out, **_: undefined(memory.code, out.shape, out.dtype),
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": lambda memory, out, x, **_: reshape(memory, x, out.shape),
    "stack": _stack,
    "tile": _tile,
    "transpose": lambda memory, out, x, *, permutation: transpose(x, permutation),
    "unstack": _unstack,
}
