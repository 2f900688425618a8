"""The function that each thread calls. It takes blocks of runs from a shared counter until none are left."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmal.backend.compiler import arithmetic as do
from jaxmal.backend.compiler.analysis import analyse
from jaxmal.backend.compiler.arrays import MOST_CONSTANTS, stored, write
from jaxmal.backend.compiler.emitter import Emitter
from jaxmal.backend.compiler.instructions import INT64, POINTER, Code, UnsupportedError, Value, is_supported
from jaxmal.backend.compiler.loops import length
from jaxmal.backend.compiler.operations import Translation, Variable
from jaxmal.backend.compiler.storage import SMALL, Buffer, ByRun, Memory, Registers, Shared, address

# A program of this `length` runs out of registers anyway, and compiles twice as fast with fewer arrays written out.
_LONG = 14_000
# XLA treats numbers below the smallest normal one as 0. Each entry sets the CPU to do so, and then sets it back.
_FLUSH_TO_ZERO = {
    "x86_64": (
        "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)",
        "call void @llvm.x86.sse.stmxcsr(ptr %mode)\n%before = load i32, ptr %mode\n"
        "%flush = or i32 %before, 32832\nstore i32 %flush, ptr %mode\ncall void @llvm.x86.sse.ldmxcsr(ptr %mode)",
        "store i32 %before, ptr %mode\ncall void @llvm.x86.sse.ldmxcsr(ptr %mode)",
    ),
    "aarch64": (
        "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)",
        "%before = call i64 @llvm.aarch64.get.fpcr()\n%flush = or i64 %before, 16777216\n"
        "call void @llvm.aarch64.set.fpcr(i64 %flush)",
        "call void @llvm.aarch64.set.fpcr(i64 %before)",
    ),
}


@dataclasses.dataclass(frozen=True)
class Source:
    """LLVM IR for `void run(arguments, scratch, counter, stop, progress)`.

    `arguments` lists 64-bit numbers: how many runs there are, and then addresses. Those are of each input, followed, if
    runs have their own, by that of each run's row in it; of each of the `constants`; and of each output. `progress`
    gets three doubles: the current block's work done and in all, and the number of finished blocks.
    """

    text: str
    constants: list[np.ndarray]
    scratch: int  # In bytes.


def source(program: Translation, lanes: int, width: int, triple: str) -> Source:
    """`width` is that of the vectors, which equals `lanes` unless that is 1."""
    analyse(program, lanes)
    check_types(program)
    kernel = _Kernel(program, lanes, width)
    return Source(as_function(kernel.code, triple), kernel.constants, kernel.memory.scratch.size)


def check_types(program: Translation) -> None:
    for variable in [*program.inputs, *program.run.results, *program.constants.values()]:
        if variable.uses and not is_supported(variable.dtype):
            raise UnsupportedError(f"it has an array of {variable.dtype}")


def as_function(code: Code, triple: str) -> str:
    architecture = triple.split("-")[0].replace("arm64", "aarch64")
    if architecture not in _FLUSH_TO_ZERO:
        raise UnsupportedError(f"the CPU is of the kind {architecture}")
    declarations, flush, restore = _FLUSH_TO_ZERO[architecture]
    lines = [
        declarations,
        *sorted(code.declarations),
        "define void @run(ptr %arguments, ptr noalias %scratch, ptr %counter, ptr %stop, ptr noalias %progress)",
        'nounwind "tune-cpu"="generic" "min-legal-vector-width"="512" "prefer-vector-width"="512" {',
        # This aligns the whole stack frame. Otherwise each vector that is spilled would straddle two cache lines.
        "%mode = alloca i32, align 64",
        flush,
        *code.root.lines,
        f"br label %exit\nexit:\n{restore}\nret void\n}}",
    ]
    return "\n".join(lines)


class _Kernel:
    def __init__(self, program: Translation, lanes: int, width: int) -> None:
        self.program, self.lanes, self.code = program, lanes, Code(width)
        self.memory, self.constants, self.slots = Memory(self.code, lanes, program.compact), list[np.ndarray](), 0
        if length(program.run) > _LONG:
            self.memory.small = min(self.memory.small, SMALL // 4)
        self.emitter, code = Emitter(self.memory), self.code
        self.total, first = self._argument(INT64), self._next_block()
        code.leave_if(do.compare("ge", first, self.total))
        self.own: list[tuple[Variable, Value, Value]] = []
        for variable in program.inputs:
            if variable.block is program.run:
                self.own.append((variable, self._argument(), self._argument()))
            else:
                self._define(variable, Shared([self._argument()], variable.size, variable.dtype))
        for variable in program.constants.values():
            self._define_constant(variable, variable.constant)
        self.outputs = [self._argument() for _ in program.run.results]
        self.emitter.block(program.shared)
        code.loop([first, code.constant(0, np.dtype(float))], self._block)

    def _argument(self, dtype: np.dtype = POINTER) -> Value:
        place = address(self.code.argument("arguments"), INT64, self.slots)
        self.slots += 1
        return self.code.emit(f"load {self.code.type(dtype, False)}, {place}", dtype, False)

    def _next_block(self) -> Value:
        return self.code.effect(f"atomicrmw add {self.code.argument('counter')}, i64 {self.lanes} monotonic", INT64)

    def _define(self, variable: Variable, storage: Any) -> None:
        self.emitter.define(variable, stored(storage, variable.shape))

    def _define_constant(self, variable: Variable, array: Any) -> None:
        if variable.uses and variable.size > MOST_CONSTANTS:
            self.constants.append(array)
            self._define(variable, Shared([self._argument()], variable.size, variable.dtype))
        elif variable.uses:
            self._define(variable, Registers.of(self.memory, array))

    def _rows(self, variable: Variable, start: Value, rows: Sequence[Value]) -> Buffer:
        bases = [address(start, variable.dtype, do.multiply(row, variable.size)) for row in rows]
        return (ByRun if self.lanes > 1 else Shared)(bases, variable.size, variable.dtype)

    def _block(self, carried: list[Value]) -> tuple[Value, list[Value]]:
        """Lanes beyond the last run repeat it, and so write the same results to the same place."""
        (first, finished), code = carried, self.code
        self.emitter.leave_if_stopped(self.program.run)
        runs = [do.minimum(do.add(first, lane), do.subtract(self.total, 1)) for lane in range(self.lanes)]
        for variable, start, rows in self.own:
            if variable.uses:
                own = [code.emit(f"load i64, {address(rows, INT64, run)}", INT64, False) for run in runs]
                self._define(variable, self._rows(variable, start, own))
        results = self.emitter.block(self.program.run)
        for variable, start, array in zip(self.program.run.results, self.outputs, results, strict=True):
            write(self._rows(variable, start, runs), array)
        finished, progress = do.add(finished, 1), code.argument("progress")
        code.effect(
            f"store volatile double 0.0, {progress}\nstore volatile {finished}, {address(progress, finished.dtype, 2)}"
        )
        following = self._next_block()
        return do.compare("lt", following, self.total), [following, finished]
