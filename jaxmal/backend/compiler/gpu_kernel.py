"""A program for a GPU, with a run in each thread.

One thread of a GPU is slow, so a CPU first computes what all runs share. The scalars among its results become the
kernel's parameters, which take no registers, and its tables are copied over in one piece.
"""

import dataclasses
import math
import re
from collections.abc import Sequence

import numpy as np

from jaxmal.backend.compiler import arithmetic as do
from jaxmal.backend.compiler.analysis import analyse
from jaxmal.backend.compiler.arrays import MOST_CONSTANTS, entries, stored, write
from jaxmal.backend.compiler.emitter import Emitter
from jaxmal.backend.compiler.indices import Index, Term, choices
from jaxmal.backend.compiler.instructions import INT32, INT64, POINTER, TYPES, Code, Scope, UnsupportedError, Value
from jaxmal.backend.compiler.kernel import as_function, check_types
from jaxmal.backend.compiler.operations import Block, Translation, Variable
from jaxmal.backend.compiler.storage import BYTE, MOST_CHOICES, Buffer, Memory, Region, Registers, address

WARP, BLOCK = 32, 128
# They may take 32,764 bytes.
_MOST_PARAMETERS = 4000
# Bytes of a thread's stack, for one array and in all. The driver sets that much aside for every thread, outside JAX.
_LARGEST_ON_STACK, _MOST_ON_STACK = 1024, 4096
# Python's memory is far away, so a thread looks there once in 2 to this power cycles, or about 40 ms.
_PERIOD = 26
_NAME = re.compile(r"%v\d+")


@dataclasses.dataclass(frozen=True)
class GpuSource:
    """`host` is a function like a CPU's kernel. It fills `tables`, its scratch, and leaves numbers in its `arguments`.

    The kernel in `device` takes the counts of runs and threads; the addresses of its scratch, of the flag that stops
    it and of its progress; those of each input that runs do not share, with its rows, and of each output; and then
    those numbers.
    """

    host: str
    device: str
    tables: int  # In bytes.
    # Where in the tables each shared input belongs, by its number, and each large constant.
    inputs: dict[int, int]
    constants: list[tuple[int, np.ndarray]]
    # For each of the numbers, whether it is an address within the tables.
    addresses: np.ndarray
    scratch: int  # In bytes, for each thread.


def gpu_source(program: Translation, triple: str) -> GpuSource:
    """`triple` is that of the CPU."""
    analyse(program, 1, in_warps=True)
    check_types(program)
    code = Code(1)
    memory = _Memory(code)
    shared, inputs, constants = Emitter(memory), {}, []

    def table(variable: Variable) -> int:
        start, buffer = memory.table(variable.size, variable.dtype, reuse=False)
        shared.define(variable, stored(buffer, variable.shape))
        return start

    for number, variable in enumerate(program.inputs):
        if variable.uses and variable.block is program.shared:
            inputs[number] = table(variable)
    for variable in program.constants.values():
        assert variable.constant is not None
        if variable.uses and variable.size > MOST_CONSTANTS:
            constants.append((table(variable), variable.constant))
        elif variable.uses:
            shared.define(variable, stored(Registers.of(memory, variable.constant), variable.shape))
    shared.block(program.shared)
    for variable in program.run.free:
        if 0 < variable.size <= MOST_CONSTANTS and not (array := shared.arrays[variable]).fill:
            shared.arrays[variable] = stored(Registers(memory, entries(array), array.dtype), array.shape)

    thread = _Thread(program, memory, shared)
    body = "\n".join(thread.scope.lines)
    defined = set(re.findall(r"^(%v\d+) =", body, re.MULTILINE))
    passed = {name: code.dtypes[name] for name in _NAME.findall(body) if name not in defined}
    if len(passed) + len(thread.parameters) > _MOST_PARAMETERS:
        raise UnsupportedError(f"its runs share {len(passed):,} numbers outside tables")
    for slot, (name, dtype) in enumerate(passed.items()):
        code.effect(f"store {TYPES[dtype]} {name}, {address(code.argument('arguments'), INT64, slot)}")
    parameters = [f"{TYPES[dtype]}{' noalias readonly' * (dtype == POINTER)} {name}" for name, dtype in passed.items()]
    device = [
        *sorted(code.declarations),
        *(f"declare i32 @llvm.nvvm.read.ptx.sreg.{name}()" for name in ("tid.x", "ctaid.x", "clock")),
        f"define ptx_kernel void @run({', '.join(thread.parameters + parameters)}) nounwind {{",
        body,
        "br label %exit\nexit:\nret void\n}",
    ]
    addresses = np.array([dtype == POINTER for dtype in passed.values()], bool)
    host, tables = as_function(code, triple), memory.scratch.size
    return GpuSource(host, "\n".join(device), tables, inputs, constants, addresses, memory.own.size)


class _Strided(Buffer):
    """One thread's entries, `stride` apart."""

    varying = False

    def __init__(
        self, base: Value, size: int, dtype: np.dtype, release: object = None, stride: int = 1, by_run: bool = False
    ) -> None:
        super().__init__([base], size, dtype, release)
        self.stride, self.by_run = stride, by_run

    def _load(self, index: Index) -> Value:
        return self._read(self._address(self.bases[0], index * self.stride))

    def _store(self, indices: Sequence[Index], values: Sequence[Value]) -> None:
        for index, value in zip(indices, values, strict=True):
            self._write(self._address(self.bases[0], index * self.stride), value)


class _Memory(Memory):
    """The CPU's `scratch`, and each thread's `stack` and `own` part of the GPU's memory."""

    def __init__(self, code: Code) -> None:
        super().__init__(code, 1)
        self.stack, self.own = Region(), Region()
        self.thread: _Thread | None = None

    def selects(self, terms: Sequence[Term], values: Sequence[Value]) -> bool:
        # The loops over an array count in 64 bits, and would select anew for each entry.
        shared = all(value.scope is self.code.root for value in values)
        return all(term.value.dtype == INT32 for term in terms) and choices(terms) <= (
            2 if shared else 4 * MOST_CHOICES
        )

    def table(self, size: int, dtype: np.dtype, reuse: bool) -> tuple[int, Buffer]:
        start, release = self.scratch.take(16 * math.ceil(size * dtype.itemsize / 16), reuse)
        with self.code.within(self.code.root):
            base = self.code.emit(f"getelementptr i8, ptr %scratch, i64 {start}", POINTER, False)
        return start, _Strided(base, size, dtype, release)

    def allocate(self, size: int, dtype: np.dtype, varying: bool, by_run: bool = False, reuse: bool = True) -> Buffer:
        code, thread, span = self.code, self.thread, 32 * math.ceil(size * dtype.itemsize / 32)
        if size >= 2**31:
            raise UnsupportedError(f"it has an array of {size:,} entries")
        if thread is None or code.scope is code.root:
            return self.table(size, dtype, reuse)[1]
        with code.within(thread.scope):
            if span <= _LARGEST_ON_STACK and (self.stack.free[span] or self.stack.size + span <= _MOST_ON_STACK):
                start, release = self.stack.take(span, reuse)
                base, stride = code.emit(f"alloca [{span} x i8], align 16", POINTER, False, version=start), 1
            else:
                # A warp's entries at one index are neighbours, unless each thread is going to pick rows of its own.
                (start, release), stride = self.own.take(span, reuse), 1 if by_run else WARP
                within = do.multiply(thread.lane, span if by_run else dtype.itemsize)
                base = address(thread.scratch, BYTE, do.add(within, WARP * start))
        return _Strided(base, size, dtype, release, stride, by_run)


class _Thread(Emitter):
    """The kernel's body. Of `threads` in all, thread i takes the runs i, i + threads, and so on."""

    def __init__(self, program: Translation, memory: _Memory, shared: Emitter) -> None:
        super().__init__(memory)
        self.program, self.arrays, code = program, shared.arrays, self.code
        self.scope, memory.thread = Scope(code.root), self
        self.parameters = ["i64 %total", "i64 %threads", "i64 %span", "ptr noalias align 32 %own", "ptr %stop"]
        self.parameters.append("ptr %progress")
        self.total, self.threads, span = (
            Value(code, f"%{n}", INT64, False, code.root) for n in ("total", "threads", "span")
        )
        own = [each for each in program.inputs if each.block is program.run]
        self.inputs = [(each, self._array("readonly"), self._array("readonly")) for each in own]
        self.outputs = [self._array("writeonly") for _ in program.run.results]
        with code.within(self.scope):
            self.index = do.convert(do.add(do.multiply(self._special("ctaid.x"), BLOCK), self._special("tid.x")), INT64)
            self.lane = do.both(self.index, WARP - 1)
            self.scratch = address(code.argument("own"), BYTE, do.multiply(do.subtract(self.index, self.lane), span))
            self.timers = [code.effect("alloca i32", POINTER) for _ in range(2)]
            for timer in self.timers:
                code.effect(f"store {self._special('clock')}, {timer}")
            code.when(do.compare("lt", self.index, self.total), [], lambda: code.loop([self.index], self._run)[:0])

    def _array(self, access: str) -> Value:
        self.parameters.append(f"ptr noalias {access} align 16 %{(name := f'array{len(self.parameters)}')}")
        return self.code.argument(name)

    def _special(self, register: str) -> Value:
        return self.code.effect(f"call i32 @llvm.nvvm.read.ptx.sreg.{register}()", INT32)

    def _row(self, variable: Variable, start: Value, row: Value) -> Buffer:
        base = address(start, variable.dtype, do.multiply(row, variable.size))
        return _Strided(base, variable.size, variable.dtype, by_run=True)

    def _run(self, carried: list[Value]) -> tuple[Value, list[Value]]:
        (self.run,), block = carried, self.program.run
        self.leave_if_stopped(block)
        for variable, start, rows in self.inputs:
            if variable.uses:
                row = do.convert(self.code.emit(f"load i32, {address(rows, INT32, self.run)}", INT32, False), INT64)
                self.define(variable, stored(self._row(variable, start, row), variable.shape))
        for variable, start, array in zip(block.results, self.outputs, self.block(block), strict=True):
            write(self._row(variable, start, self.run), array)
        following = do.add(self.run, self.threads)
        return do.compare("lt", following, self.total), [following]

    def _now_and_then(self, timer: Value, numbers: Sequence[Value]) -> None:
        code, now = self.code, self._special("clock")
        elapsed = do.shift("lshr", do.subtract(now, code.effect(f"load i32, {timer}", INT32)), _PERIOD)

        def tell() -> list[Value]:
            Emitter.report(self, numbers)
            return []

        def look() -> list[Value]:
            code.effect(f"store {now}, {timer}")
            if numbers:
                code.when(do.compare("eq", self.index, 0), [], tell)
            Emitter.leave_if_stopped(self, self.program.run)
            return []

        code.when(do.compare("ne", elapsed, 0), [], look, rare=True)

    def report(self, numbers: Sequence[Value]) -> None:
        """The first thread speaks for all, and adds which run it is at."""
        self._now_and_then(self.timers[0], [*numbers, self.run])

    def leave_if_stopped(self, body: Block) -> None:
        if not any(op.name == "progress" for op in body.operations):
            self._now_and_then(self.timers[1], [])
