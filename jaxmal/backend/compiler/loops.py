"""Loops. One whose condition differs between lanes runs under a mask, until its last lane is done."""

import itertools
from typing import TYPE_CHECKING

from jaxmal.backend.compiler import arithmetic as do
from jaxmal.backend.compiler import shapes
from jaxmal.backend.compiler.arrays import Array, copied, entries, looked_up, stored, write
from jaxmal.backend.compiler.indexing import READS, UPDATES
from jaxmal.backend.compiler.instructions import INT32, Value
from jaxmal.backend.compiler.operations import Block, Operation, Variable
from jaxmal.backend.compiler.storage import SMALL, Buffer, Registers

if TYPE_CHECKING:
    from jaxmal.backend.compiler.emitter import Emitter

# A loop is written out if all its trips together have about this many instructions.
_UNROLLED = 1500
# From this many trips on, a loop checks whether it is to stop.
_LONG = 1000


def length(block: Block) -> int:
    """Roughly its instructions. An operation on a large array is a loop of bounded length."""

    def of(op: Operation) -> int:
        if op.body:
            return 0 if op.params.get("rare") else length(op.body) * (op.params["count"] if _is_unrolled(op) else 1)
        if op.name in shapes.RULES or op.name in ("row", "with_row"):
            return 0
        # Of a table, only the part that is read or written counts.
        touched = op.outputs if op.name in READS else op.inputs[1:] if op.name in UPDATES else op.inputs + op.outputs
        size = min(max(each.size for each in touched), 2 * SMALL)
        return size * (20 if op.name in ("exp", "log") else 1)

    return sum(map(of, block.operations))


def _is_unrolled(op: Operation) -> bool:
    assert op.body
    count = op.params.get("count")
    has_loops = any(inner.body and not _is_unrolled(inner) for inner in op.body.operations)
    return count == 1 or (count is not None and count <= 32 and not has_loops and count * length(op.body) <= _UNROLLED)


def loop(emitter: "Emitter", op: Operation, carried: list[Array]) -> list[Array]:
    assert op.body
    if not _is_unrolled(op):
        return _Loop(emitter, op, carried).emit()
    for trip in reversed(range(op.params["count"])):
        carried = emitter.trip(op.body, carried)
        carried = [looked_up(emitter.memory, each) for each in carried] if trip else carried
    return carried


class _Loop:
    """Small arrays are carried as values, and the others stay in buffers."""

    def __init__(self, emitter: "Emitter", op: Operation, initial: list[Array]) -> None:
        assert op.body
        self.emitter, self.code, self.op, self.body = emitter, emitter.code, op, op.body
        self.masked = self.body.parameters[0].varying
        self.first = self._values(initial)
        if self.masked and emitter.mask:
            self.first[0] = do.both(self.first[0], emitter.mask)
        # A counter stays a scalar within a masked loop, so each lane's last value is carried beside it.
        self.counters = [index for index, value in enumerate(self.first) if self.masked and not value.vector]
        self.first += [self.code.spread(self.first[index]) for index in self.counters]
        self.buffers: dict[Variable, Buffer] = {}
        pending = [
            (each, array) for each, array in zip(self.body.parameters, initial, strict=True) if self._in_memory(each)
        ]
        variables, arrays = [each for each, _ in pending], [array for _, array in pending]
        for variable in variables:
            array = arrays.pop(0)
            # Two tables may start from the same buffer, which only one of them can keep. Smaller arrays are copied.
            rivals = {buffer for other in arrays if other.size >= array.size for buffer in other.reads}
            if not (rivals | set(self.buffers.values())).isdisjoint(array.reads):
                array = Array(array.shape, array.dtype, array.varying, array.at, array.flat)
            self.buffers[variable] = emitter.own(array, arrays, variable.varying, variable.by_run)

    def _in_memory(self, variable: Variable) -> bool:
        return variable.by_run or variable.size > (8 if variable.indexed else self.emitter.memory.small)

    def _values(self, arrays: list[Array]) -> list[Value]:
        pairs = zip(self.body.parameters, arrays, strict=True)
        return [
            self.code.spread(value) if variable.varying else value
            for variable, array in pairs
            if not self._in_memory(variable)
            for value in entries(array)
        ]

    def _arrays(self, values: list[Value]) -> list[Array]:
        remaining, arrays = iter(values), []
        for buffer in self.buffers.values():
            buffer.touch()
        for variable in self.body.parameters:
            own = list(itertools.islice(remaining, 0 if variable in self.buffers else variable.size))
            storage = self.buffers.get(variable) or Registers(self.emitter.memory, own, variable.dtype)
            arrays.append(stored(storage, variable.shape))
        return arrays

    def emit(self) -> list[Array]:
        code, emitter, count = self.code, self.emitter, self.op.params.get("count")
        masks = emitter.mask, [buffer.mask for buffer in self.buffers.values()]

        def counted(values: list[Value]) -> tuple[Value, list[Value]]:
            trips = do.add(values[0], 1)
            return do.compare("ne", trips, count), [trips, *self._trip(values[1:])]  # type: ignore[arg-type]

        def conditional(values: list[Value]) -> tuple[Value, list[Value]]:
            values = self._trip(values)
            return code.any(values[0]), values

        if count is not None:
            last = code.loop([code.constant(0, INT32), *self.first], counted)[1:]
        elif self.op.params.get("once"):
            last = code.when(
                code.any(self.first[0]), self.first, lambda: self._trip(self.first), self.op.params["rare"]
            )
        else:
            last = code.when(code.any(self.first[0]), self.first, lambda: code.loop(self.first, conditional))
        emitter.mask = masks[0]
        for buffer, mask in zip(self.buffers.values(), masks[1], strict=True):
            buffer.mask = mask
        for index in reversed(self.counters):
            last[index] = last.pop()
        return self._arrays(last)

    def _trip(self, old: list[Value]) -> list[Value]:
        brief = "once" in self.op.params or self.op.params.get("count", _LONG) < _LONG
        if not brief or any(op.body for op in self.body.operations):
            self.emitter.leave_if_stopped(self.body)
        if self.masked:
            self.emitter.mask = old[0]
            for buffer in self.buffers.values():
                buffer.mask = old[0]
        results = self.emitter.trip(self.body, self._arrays(old))
        new = self._values(results)
        self._write_back(dict(zip(self.body.parameters, results, strict=True)))
        if not self.masked:
            return new
        new += [new[index] for index in self.counters]
        kept = [do.select(old[0], now, before) if before.vector else now for now, before in zip(new, old, strict=True)]
        return [do.both(old[0], new[0]), *kept[1:]]

    def _write_back(self, results: dict[Variable, Array]) -> None:
        """A result that reads any of the buffers, other than its own in order, is set aside before they change."""
        changed = {
            buffer: results[each] for each, buffer in self.buffers.items() if results[each].storage is not buffer
        }
        for buffer, array in changed.items():
            if any(other in changed and not (other is buffer and in_order) for other, in_order in array.reads.items()):
                changed[buffer] = copied(self.emitter.memory, array)
        for buffer, array in changed.items():
            write(buffer, array)
