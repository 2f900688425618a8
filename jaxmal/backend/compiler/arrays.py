"""Arrays as functions from a position to a value, and the loops that compute them.

An array's entries are not computed until something needs them, so a chain of operations becomes one loop.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxmal.backend.compiler import arithmetic as do
from jaxmal.backend.compiler.indices import Index, Position, counted, offset
from jaxmal.backend.compiler.instructions import INT64, Code, Value
from jaxmal.backend.compiler.storage import Buffer, Memory, Registers, Storage
from jaxmal.core.axes import Shape

# Arrays up to this size are kept in values if they may be constant, since their zeros and ones save whole operations.
MOST_CONSTANTS = 256
# The entries that one trip of a loop computes.
_TILE = 8


@dataclasses.dataclass(slots=True, eq=False)
class Array:
    shape: Shape
    dtype: np.dtype
    varying: bool  # Whether it differs between lanes.
    at: Callable[[Position], Value]
    # The same by offset, if that needs no division.
    flat: Callable[[Index], Value] | None = None
    # The buffers that it reads, and whether each entry reads only the one at its own offset.
    reads: dict[Buffer, bool] = dataclasses.field(default_factory=dict)
    # The longest chain of operations behind an entry. It is 0 if entries are only looked up.
    depth: int = 0
    storage: Storage | None = None  # If it is the whole of one.
    fill: Value | None = None  # If all entries are the same.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def stored(storage: Storage, shape: Shape) -> Array:
    if isinstance(storage, Registers) and len(set(storage.values)) == 1:
        return filled(storage.values[0], shape)
    reads = {storage: True} if isinstance(storage, Buffer) else {}

    def at(position: Position) -> Value:
        return storage.load(offset(position, shape))

    return Array(shape, storage.dtype, storage.varying, at, storage.load, reads, storage=storage)


def filled(value: Value, shape: Shape = ()) -> Array:
    return Array(shape, value.dtype, value.vector, lambda _: value, lambda _: value, fill=value)


def undefined(code: Code, shape: Shape, dtype: np.dtype) -> Array:
    """Zeros that need not be written to memory."""
    return dataclasses.replace(filled(code.constant(0, dtype), shape), depth=-1)


def computed(shape: Shape, dtype: np.dtype, at: Callable[[Position], Value], *sources: Array, depth: int = 0) -> Array:
    """An array whose entries come from any of the entries of `sources`."""
    reads = dict.fromkeys(itertools.chain(*(source.reads for source in sources)), False)
    depth += max([0, *(source.depth for source in sources)])
    return Array(shape, dtype, any(source.varying for source in sources), at, None, reads, depth)


def view(array: Array, shape: Shape, source: Callable[[Position], Position]) -> Array:
    if array.fill:
        return dataclasses.replace(array, shape=shape)
    return computed(shape, array.dtype, lambda position: array.at(source(position)), array)


def mapped(function: Callable[..., Value], dtype: np.dtype, *arrays: Array) -> Array:
    """A function of the entries at the same position in arrays of one shape."""
    shape = arrays[0].shape
    if all(array.fill for array in arrays):
        return filled(function(*(array.fill for array in arrays)), shape)
    result = computed(shape, dtype, lambda p: function(*[array.at(p) for array in arrays]), *arrays, depth=1)
    result.reads = {buffer: all(array.reads.get(buffer, True) for array in arrays) for buffer in result.reads}
    if all(flats := [array.flat for array in arrays]):
        result.flat = lambda index: function(*[flat(index) for flat in flats])  # type: ignore[misc]
    return result


def entries(array: Array) -> list[Value]:
    if array.flat:
        return list(map(array.flat, range(array.size)))
    return list(map(array.at, positions(array.shape)))


def positions(shape: Sequence[int]) -> list[Position]:
    return list(itertools.product(*map(range, shape)))


def repeat(code: Code, count: int, carried: list[Value], body: Callable[[Index, list[Value]], list[Value]]) -> Any:
    """`body(index, carried)` for each index in `range(count)`, as a loop."""
    if count <= 1:
        return body(0, carried) if count else carried

    def trip(values: list[Value]) -> tuple[Value, list[Value]]:
        # This hides the counter from LLVM's strength reduction, which would take half of the time to compile.
        following = body(counted(do.exclusive(values[0], 0), count), values[1:])
        counter = do.add(values[0], 1)
        return do.compare("ne", counter, count), [counter, *following]

    return code.loop([code.constant(0, INT64), *carried], trip, hoists=True)[1:]


def in_tiles(
    code: Code, shape: Shape, body: Callable[[list[Position]], None], vectors: bool, most: int = _TILE
) -> None:
    """Call `body` on lists of positions that cover `shape`. With `vectors` a position may stand for a vector's worth.

    The last two vectors of a row may overlap. They are always in the same list.
    """
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    step = code.width if vectors and axes and shape[axes[-1]] >= code.width else 1
    trips = [math.ceil(size / step) if axes and axis == axes[-1] else size for axis, size in enumerate(shape)]
    most = most if step == 1 else max(most // 2, 2)

    def index(axis: int, first: Index, trip: int) -> Index:
        if step == 1 or axis != axes[-1]:
            return first + trip
        start = first * step + trip * step
        return (min(start, shape[axis] - step) if isinstance(start, int) else start) + counted(code.lane, step)

    def visit(axis: int, prefix: Position) -> None:
        def tile(first: Index, count: int) -> None:
            ranges = [[index(axis, first, trip) for trip in range(count)]]
            ranges += [[index(later, 0, trip) for trip in range(trips[later])] for later in range(axis + 1, len(shape))]
            body([prefix + position for position in itertools.product(*ranges)])

        inner = math.prod(trips[axis + 1 :])
        if inner > most:
            repeat(code, trips[axis], [], lambda i, _: visit(axis + 1, (*prefix, i)) or [])  # type: ignore[func-returns-value]
            return
        count = trips[axis] if trips[axis] * inner <= most else max(most // 2 // inner, 1)
        overlaps = step > 1 and axis == axes[-1] and shape[axis] % step > 0
        loops = max((trips[axis] - 2 * overlaps) // count, 0)
        repeat(code, loops, [], lambda i, _: tile(i * count, count) or [])  # type: ignore[func-returns-value]
        if rest := trips[axis] - loops * count:
            tile(loops * count, rest)

    if not shape:
        body([()])
    elif 0 not in shape:
        visit(0, ())


def write(
    storage: Storage, array: Array, place: Callable[[Position], Index] | None = None, combine: Any = None
) -> None:
    """Store each entry at the offset `place(position)`, by default its own. `combine(old, new)` gives what to store."""
    shape, at = array.shape, array.at
    if array.depth < 0 and combine is None:
        return
    if place is None and (flat := array.flat):
        shape, at = (array.size,), lambda position: flat(position[0])
    locate = place or functools.partial(offset, shape=shape)

    def store(tile: list[Position]) -> None:
        if isinstance(storage, Buffer):
            storage.touch()
        indices, values = list(map(locate, tile)), list(map(at, tile))
        storage.store(indices, list(map(combine, map(storage.load, indices), values)) if combine else values)

    if isinstance(storage, Buffer) and array.size > 2 * _TILE:
        in_tiles(storage.code, shape, store, not storage.varying)
        storage.touch()
    else:
        store(positions(shape))


def allocate(memory: Memory, shape: Shape, dtype: np.dtype, varying: bool, by_run: bool = False) -> Storage:
    if (size := math.prod(shape)) <= memory.small and not by_run:
        return Registers(memory, [memory.code.constant(0, dtype)] * size, dtype)
    return memory.allocate(size, dtype, varying, by_run)


def copied(memory: Memory, array: Array, by_run: bool = False) -> Array:
    if (
        array.size <= (memory.small if array.varying or array.reads else min(4 * memory.small, MOST_CONSTANTS))
        and not by_run
    ):
        return stored(Registers(memory, entries(array), array.dtype), array.shape)
    buffer = memory.allocate(array.size, array.dtype, array.varying, by_run)
    write(buffer, array)
    return stored(buffer, array.shape)


def looked_up(memory: Memory, array: Array) -> Array:
    """The array, with no computation left that would be repeated if its entries were read several times."""
    return copied(memory, array) if array.depth > 0 else array
