"""Machine code for a batch, from LLVM, and its launch on all cores."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from jaxmal.backend.compiler.analysis import operations_within
from jaxmal.backend.compiler.kernel import Source, source
from jaxmal.backend.compiler.operations import Translation
from jaxmal.backend.machine import HOST_MEMORY, address_of, aligned_empty, cores
from jaxmal.backend.threads import in_threads, share_done

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)
# 64-bit numbers in a cache line. Threads keep what they write that far apart.
_LINE = 8
# Fewer operations than this take less time than waking a thread.
_BRIEF = 4 * 10**6


@functools.cache
def _host() -> tuple[str, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def host_triple() -> str:
    return _host()[0]


def vector_width() -> int:
    """How many float64 a register holds."""
    features = _host()[2].split(",")
    return 8 if "+avx512f" in features else 4 if "+avx" in features else 2


def optimised(text: str, triple: str, cpu: str, features: str) -> tuple[Any, Any]:
    """The module, and the machine that will generate its code. The IR is lean already, and more passes cost seconds."""
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=1, jit=True)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_aggressive_dce_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
    return module, machine


@functools.lru_cache(128)
def _engine(text: str) -> Any:
    """Programs that differ only in name, or in their large constants, have the same text."""
    engine = llvm.create_mcjit_compiler(*optimised(text, *_host()))
    engine.finalize_object()
    return engine


class Function:
    """Machine code for this CPU, which takes five addresses and releases the GIL."""

    def __init__(self, text: str) -> None:
        # The code lives as long as its engine.
        self._engine = _engine(text)
        self._call = _SIGNATURE(self._engine.get_function_address("run"))

    def __call__(self, *addresses: int) -> None:
        self._call(*addresses)


class Kernel:
    """A program compiled for this CPU, with `lanes` runs advancing together."""

    def __init__(self, program: Translation, lanes: int) -> None:
        self.lanes, operations = lanes, [*operations_within(program.shared), *operations_within(program.run)]
        # About how many operations a run takes, if that is known.
        loops = any(op.body and op.params.get("count", math.inf) > 1 for op in operations)
        self._work = math.inf if loops else sum(each.size for op in operations for each in op.inputs + op.outputs)
        self.source: Source = source(program, lanes, lanes if lanes > 1 else vector_width(), host_triple())
        self._function = Function(self.source.text)

    def __str__(self) -> str:
        return f"native code in {self.lanes} lanes"

    def __call__(
        self,
        inputs: Sequence[np.ndarray],
        rows: Sequence[np.ndarray | None],
        outputs: Sequence[np.ndarray],
        total: int,
        unit: str | None,
    ) -> None:
        """Fill `outputs`. For each input that runs do not share, `rows` has the row that belongs to each run.

        `unit` is that of the progress bar. Without one, the caller need not stay free for the bar or for Ctrl-C.
        """
        given = [array for pair in zip(inputs, rows, strict=True) for array in pair if array is not None]
        arrays = [*given, *self.source.constants, *outputs]
        arguments = np.array([total, *map(address_of, arrays)], np.uint64)
        threads = min(cores(), math.ceil(total / self.lanes), HOST_MEMORY // (4 * self.source.scratch + 1) + 1)
        # A line each for the counter of runs, the flag that stops them, and every thread's progress.
        signals = np.zeros((2 + threads, 2 * _LINE))
        function, start, step = self._function, address_of(signals), signals.strides[0]

        def work(thread: int, _alive: Any = (self, arrays)) -> None:
            scratch = aligned_empty((self.source.scratch,), np.uint8)
            function(address_of(arguments), address_of(scratch), start, start + step, address_of(signals[2 + thread]))

        def done() -> float:
            now, whole, blocks = signals[2:, :3].T
            return self.lanes * (blocks + share_done(now, whole)).sum()

        def stop() -> bool:
            signals[1] = 1
            return True

        if total * self._work < _BRIEF or (unit is None and threads == 1):
            work(0)
        else:
            tasks = [functools.partial(work, thread) for thread in range(threads)]
            in_threads(tasks, stop, done, total, unit or "run")
