"""The primitives that combine entries along axes. Floats are summed in order, whatever loops are used."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxmal.backend.compiler import arithmetic as do
from jaxmal.backend.compiler.arrays import Array, copied, filled, in_tiles, mapped, positions, repeat, stored
from jaxmal.backend.compiler.indices import Index, Position, as_value, offset, parts
from jaxmal.backend.compiler.instructions import Value
from jaxmal.backend.compiler.operations import Variable
from jaxmal.backend.compiler.shapes import broadcast, transpose
from jaxmal.backend.compiler.storage import Buffer, Memory, Registers
from jaxmal.core.axes import Shape

# The most terms that are written out, in a whole reduction and in one trip of its loop.
_UNROLLED, _PER_TRIP = 144, 24
# Outside loops the time to compile counts for more than the time to run.
_UNROLLED_ONCE = 24

# Takes what has been gathered, and more terms: each has an index, and an entry of every operand.
Step = Callable[[list[Value], list[tuple[Index, list[Value]]]], list[Value]]


def _tiles(memory: Memory, shape: Shape, terms: int, dtype: np.dtype, varying: bool, body: Any, size: int) -> Any:
    """A storage of `size`, filled by `body(storage, positions)`, in loops over `shape` if there are many terms."""
    if terms <= (_UNROLLED if memory.in_loop and not memory.compact else _UNROLLED_ONCE):
        storage: Any = Registers(memory, [memory.code.constant(0, dtype)] * size, dtype)
        body(storage, positions(shape))
        return storage
    storage = memory.allocate(size, dtype, varying)
    in_tiles(memory.code, shape, functools.partial(body, storage), not varying, most=5 if varying else 16)
    storage.touch()
    return storage


def _carried(memory: Memory, values: list[Value], varying: bool, tile: list[Position]) -> list[Value]:
    """A loop has to know from its start whether what it carries is a vector."""
    vectors = varying or any(term.value.vector for index in tile[0] for term in parts(index)[0])
    return list(map(memory.code.spread, values)) if vectors else values


def _reduce(memory: Memory, out: Variable, arrays: Sequence[Array], start: list[Value], step: Step) -> Array:
    """Over the axes that `arrays` have beyond those of `out`. The result is the first of the values gathered."""
    axes, varying = arrays[0].shape[len(out.shape) :], any(array.varying for array in arrays)
    if 0 in axes:
        return filled(start[0], out.shape)

    def body(storage: Any, tile: list[Position]) -> None:
        def add_terms(gathered: list[Value], which: list[Position]) -> list[Value]:
            return [
                value
                for row, position in enumerate(tile)
                for value in step(
                    gathered[row * len(start) :][: len(start)],
                    [(offset(each, axes), [array.at(position + each) for array in arrays]) for each in which],
                )
            ]

        def over(prefix: Position, gathered: list[Value]) -> list[Value]:
            rest = axes[len(prefix) :]
            if not rest or len(tile) * math.prod(rest) <= (_PER_TRIP if isinstance(storage, Buffer) else _UNROLLED):
                return add_terms(gathered, [prefix + each for each in positions(rest)])
            gathered = _carried(memory, gathered, varying, tile)
            return repeat(memory.code, rest[0], gathered, lambda index, values: over((*prefix, index), values))

        storage.store([offset(position, out.shape) for position in tile], over((), start * len(tile))[:: len(start)])

    return stored(_tiles(memory, out.shape, arrays[0].size, out.dtype, varying, body, out.size), out.shape)


def _last(array: Array, axes: Sequence[int]) -> Array:
    return transpose(array, [*(axis for axis in range(len(array.shape)) if axis not in axes), *sorted(axes)])


def _identity(name: str, dtype: np.dtype) -> Any:
    if name in ("max", "min") and dtype.kind != "b":
        low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return low if name == "max" else high
    return {"prod": 1, "min": 1, "and": -1}.get(name, 0)


_COMBINE: dict[str, Any] = {"sum": do.add, "prod": do.multiply, "and": do.both, "or": do.either, "xor": do.exclusive}
_COMBINE |= {"max": do.maximum, "min": do.minimum}


def _plain(name: str, memory: Memory, out: Variable, array: Array, *, axes: Sequence[int], **params: Any) -> Array:
    identity = memory.code.constant(_identity(name, out.dtype), out.dtype)

    def step(gathered: list[Value], terms: Any) -> list[Value]:
        values = [*gathered[gathered[0] is identity :], *(value for _, (value,) in terms)]
        if name in ("max", "min"):
            return [_COMBINE[name](*values, finite="finite" in params)]
        return [(functools.reduce if out.dtype.kind == "f" else do.tree)(_COMBINE[name], values)]

    return _reduce(memory, out, [_last(array, axes)], [identity], step)


def _products(memory: Memory, out: Variable, left: Array, right: Array, finite: bool = False) -> Array:
    add: Any = do.finite_multiply_add if finite else do.multiply_add

    def step(gathered: list[Value], terms: Any) -> list[Value]:
        return [functools.reduce(lambda total, term: add(*term[1], total), terms, gathered[0])]

    return _reduce(memory, out, [left, right], [memory.code.constant(0, out.dtype)], step)


def _sum_of_products(memory: Memory, out: Variable, *factors: Array, axes: Sequence[int], **params: Any) -> Array:
    shape = np.broadcast_shapes(*(factor.shape for factor in factors))
    left, right = (_last(broadcast(memory, factor, shape), axes) for factor in factors)
    return _products(memory, out, left, right, "finite" in params)


def _dot(memory: Memory, out: Variable, *factors: Array, dimension_numbers: Any, **_: Any) -> Array:
    summed, batch = dimension_numbers
    shape, free = out.shape + tuple(factors[0].shape[axis] for axis in summed[0]), len(batch[0])
    aligned: list[Array] = []
    for factor, own_summed, own_batch in zip(factors, summed, batch, strict=True):
        own = [axis for axis in range(len(factor.shape)) if axis not in (*own_summed, *own_batch)]
        places = [*range(len(own_batch)), *range(len(out.shape), len(shape)), *range(free, free := free + len(own))]
        if factor.dtype != out.dtype:
            factor = mapped(functools.partial(do.convert, dtype=out.dtype), out.dtype, factor)
        factor = transpose(factor, [*own_batch, *own_summed, *own])
        # A single run takes vectors along the result's last axis. It pays to lay out in that order what is often read.
        if aligned and not (factor.varying or factor.flat) and math.prod(shape) >= max(8 * factor.size, 8 * _UNROLLED):
            factor = copied(memory, factor)
        aligned.append(broadcast(memory, factor, shape, places))
    return _products(memory, out, aligned[0], aligned[1])


def _arg(name: str, memory: Memory, out: Variable, array: Array, *, axes: Sequence[int], **_: Any) -> Array:
    """The first of the best entries. NaN is better than any number."""
    code = memory.code

    def step(gathered: list[Value], terms: Any) -> list[Value]:
        place, best = gathered
        for index, (value,) in terms:
            better = do.compare("gt" if name == "max" else "lt", value, best)
            if value.dtype.kind == "f":
                better = do.either(better, do.both(do.unordered(value, value), do.compare("eq", best, best)))
            place = do.select(better, do.convert(as_value(code, index), out.dtype), place)
            best = do.select(better, value, best)
        return [place, best]

    start = [code.constant(0, out.dtype), code.constant(_identity(name, array.dtype), array.dtype)]
    return _reduce(memory, out, [_last(array, axes)], start, step)


def _cumulative(name: str, memory: Memory, out: Variable, array: Array, *, axis: int, reverse: bool) -> Array:
    count, identity = out.shape[axis], memory.code.constant(_identity(name, out.dtype), out.dtype)

    def body(storage: Any, tile: list[Position]) -> None:
        def one(index: Index, totals: list[Value]) -> list[Value]:
            here = [(*each[:axis], index * -1 + (count - 1) if reverse else index, *each[axis:]) for each in tile]
            totals = [
                new if old is identity else _COMBINE[name](old, new)
                for old, new in zip(totals, map(array.at, here), strict=True)
            ]
            storage.store([offset(position, out.shape) for position in here], totals)
            return totals

        if isinstance(storage, Buffer):
            repeat(memory.code, count, _carried(memory, [identity] * len(tile), array.varying, tile), one)
        else:
            functools.reduce(lambda totals, index: one(index, totals), range(count), [identity] * len(tile))

    others = out.shape[:axis] + out.shape[axis + 1 :]
    return stored(_tiles(memory, others, out.size, out.dtype, array.varying, body, out.size), out.shape)


RULES: dict[str, Callable[..., Array]] = {
    **{f"reduce_{name}": functools.partial(_plain, name) for name in _COMBINE},
    **{f"cum{name}": functools.partial(_cumulative, name) for name in ("sum", "prod", "max", "min")},
    **{f"arg{name}": functools.partial(_arg, name) for name in ("max", "min")},
    "dot_general": _dot,
    "sum_of_products": _sum_of_products,
}
