"""Emits a block's operations in order. It decides which arrays to store, and which tables to update in place."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxmal.backend.compiler import arithmetic as do
from jaxmal.backend.compiler import indexing, reductions, shapes
from jaxmal.backend.compiler.arrays import Array, copied, entries, mapped, stored, undefined, write
from jaxmal.backend.compiler.elementwise import FUNCTIONS, function_of
from jaxmal.backend.compiler.instructions import BOOL, INT64, UnsupportedError, Value, is_supported
from jaxmal.backend.compiler.loops import loop
from jaxmal.backend.compiler.operations import Block, Operation, Variable
from jaxmal.backend.compiler.storage import Buffer, Memory, Registers, Storage, address

RULES = shapes.RULES | reductions.RULES | indexing.READS
# Python's stack is only so deep.
_LONGEST_CHAIN = 24
_FLOAT64 = np.dtype(np.float64)


class Emitter:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.code = memory, memory.code
        # Only those that are still needed, so that a buffer which none of them reads can be overwritten.
        self.arrays: dict[Variable, Array] = {}
        # The lanes that are still in all the enclosing loops.
        self.mask: Value | None = None
        self.current: Block | None = None

    def block(self, block: Block) -> list[Array]:
        outer, self.current = self.current, block
        for op in block.operations:
            self.memory.in_loop = block.depth > 1
            self._operation(op)
        self.current = outer
        results = [self.arrays[each] for each in block.results]
        for variable in [*block.parameters, *block.results]:
            if variable.block is block:
                self.arrays.pop(variable, None)
        return results

    def define(self, variable: Variable, array: Array) -> None:
        if variable.uses:
            # Loops read a run's own inputs faster from vectors, unless they pick rows of them.
            slow = variable.in_loop and not variable.by_run and any(each.by_run for each in array.reads)
            repeated = array.depth > 0 and (variable.uses > 1 or variable.in_loop or array.depth > _LONGEST_CHAIN)
            self.arrays[variable] = copied(self.memory, array, variable.by_run) if slow or repeated else array

    def _operation(self, op: Operation) -> None:
        if not (op.body or op.name in RULES or op.name in FUNCTIONS or op.name in (*indexing.UPDATES, "progress")):
            raise UnsupportedError(f"it has the primitive {op.name}")
        for variable in op.inputs + op.outputs:
            if not is_supported(variable.dtype):
                raise UnsupportedError(f"it has an array of {variable.dtype}")
        inputs, inner = [self.arrays[each] for each in op.inputs], op.body.free if op.body else []
        for variable in op.last_uses:
            if variable not in inner:
                del self.arrays[variable]
        results = loop(self, op, inputs) if op.body else self._primitive(op, inputs)
        for variable in op.last_uses:
            self.arrays.pop(variable, None)
        for variable, result in zip(op.outputs, results, strict=True):
            self.define(variable, result)

    def _primitive(self, op: Operation, inputs: list[Array]) -> Sequence[Array]:
        memory, out = self.memory, op.outputs[0]
        if not any(each.size for each in op.outputs):
            return [undefined(self.code, each.shape, each.dtype) for each in op.outputs]
        if op.name in RULES:
            result = RULES[op.name](memory, out, *inputs, **op.params)
            return result if isinstance(result, list) else [result]
        if op.name in indexing.UPDATES:
            return [self._update(op, inputs)]
        inputs = [shapes.broadcast(memory, each, out.shape) for each in inputs]
        if op.name == "progress":
            self.report([self.code.extract(entries(each)[0], 0) for each in inputs])
            return [mapped(functools.partial(do.compare, "lt"), BOOL, *inputs)]
        if op.name == "select_n" and inputs[0].fill and inputs[0].fill.constant is not None:
            return [inputs[1:][np.clip(int(inputs[0].fill.constant), 0, len(inputs) - 2)]]
        return [mapped(function_of(op.name, op.params), out.dtype, *inputs)]

    def report(self, numbers: Sequence[Value]) -> None:
        """Tell Python how far the runs have come."""
        for slot, number in enumerate(numbers):
            place = address(self.code.argument("progress"), _FLOAT64, slot)
            self.code.effect(f"store volatile {do.convert(number, _FLOAT64)}, {place}")

    def leave_if_stopped(self, body: Block) -> None:
        """Before a trip through `body`. Python sets this flag on Ctrl-C."""
        flag = self.code.effect(f"load volatile i64, {self.code.argument('stop')}", INT64)
        self.code.leave_if(do.compare("ne", flag, 0))

    def _update(self, op: Operation, inputs: list[Array]) -> Array:
        out, table = op.outputs[0], inputs.pop(0)
        if op.name in ("dynamic_update_slice", "with_row") and inputs[0].size == out.size:
            return shapes.reshape(self.memory, inputs[0], out.shape)
        looped = op.name.startswith("scatter") and np.prod(inputs[0].shape[:-1]) > indexing.MOST_UNROLLED
        storage: Storage
        if (
            out.size > self.memory.small
            or looped
            or out.by_run
            or (isinstance(table.storage, Buffer) and table.storage.writable)
        ):
            varying = any(each.varying for each in (table, *inputs))
            storage = self.own(table, inputs, varying, out.by_run)
        else:
            storage = Registers(self.memory, entries(table), out.dtype)
        indexing.UPDATES[op.name](self.memory, out, storage, *inputs, **op.params)
        return stored(storage, out.shape)

    def own(self, array: Array, others: list[Array], varying: bool, by_run: bool) -> Buffer:
        """The array in a buffer that nothing else reads: one that it reads itself if possible, and else a new one."""
        for buffer, in_order in array.reads.items():
            fits = buffer.writable and (buffer.size, buffer.dtype) == (array.size, array.dtype)
            laid_out = buffer.varying == varying and buffer.by_run == (by_run and (varying or self.memory.lanes == 1))
            if fits and laid_out and in_order and self._detach(buffer, others):
                break
        else:
            buffer = self.memory.allocate(array.size, array.dtype, varying, by_run)
        if array.storage is not buffer:
            write(buffer, array)
        return buffer

    def _detach(self, buffer: Buffer, others: list[Array]) -> bool:
        """Copy what else reads the buffer, unless that would cost as much as copying the buffer."""
        readers = [variable for variable, array in self.arrays.items() if buffer in array.reads]
        # What was defined outside the current loop will be read again on its next trip.
        if any(each.size >= buffer.size or each.block is not self.current for each in readers):
            return False
        for variable in readers:
            self.arrays[variable] = copied(self.memory, self.arrays[variable])
        others[:] = [copied(self.memory, each) if buffer in each.reads else each for each in others]
        return True

    def trip(self, body: Block, carried: list[Array]) -> list[Array]:
        """It empties `carried`, so that those arrays too can be overwritten."""
        for variable in body.parameters:
            self.define(variable, carried.pop(0))
        return self.block(body)
