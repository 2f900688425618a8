"""A batch as one kernel on an NVIDIA GPU. All memory is JAX's."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jaxmal.backend import chunks, driver
from jaxmal.backend.compiler.gpu_kernel import BLOCK, gpu_source
from jaxmal.backend.compiler.instructions import UnsupportedError
from jaxmal.backend.compiler.operations import Translation
from jaxmal.backend.machine import address_of, aligned_empty, devices, memory_of
from jaxmal.backend.native import Function, host_triple
from jaxmal.backend.programs import Program, Types
from jaxmal.backend.ptx import as_ptx
from jaxmal.backend.threads import share_done
from jaxmal.core.axes import Shape, broadcast_batch

# No GPU holds more threads at once than the first, and the second already keep it busy.
_MOST_THREADS, ENOUGH_THREADS = 2**19, 2**15
_LEAST_THREADS = 2**11
# The shares of a GPU's memory for the threads' scratch, and for the results of one launch.
_FOR_SCRATCH, _FOR_RESULTS = 1 / 8, 1 / 4
# Python and a kernel share these signals: the flag that stops it, its first thread's work done and in all, that
# thread's run, and the number of threads.
_STOP, _PROGRESS, _THREADS, _SIGNALS = 0, 1, 4, 8


class GpuKernel:
    def __init__(self, program: Translation, memory: int) -> None:
        self.source = gpu_source(program, host_triple())
        self._most_threads = min(int(_FOR_SCRATCH * memory) // max(self.source.scratch, 1), _MOST_THREADS)
        if self._most_threads < _LEAST_THREADS:
            raise UnsupportedError(f"each thread of a GPU would need {self.source.scratch / 1e6:,.1f} MB")
        self.ptx, self._prepare = as_ptx(self.source.device), Function(self.source.host)

    def __str__(self) -> str:
        return "a GPU kernel"

    def _threads(self, total: int) -> int:
        return BLOCK * min(math.ceil(total / BLOCK), self._most_threads // BLOCK)

    def workspace(self, total: int) -> Types:
        """The shared tables and the threads' scratch."""
        sizes = self.source.tables, self._threads(total) * self.source.scratch
        return tuple(jax.ShapeDtypeStruct((size + 1,), np.uint8) for size in sizes)

    def __call__(
        self,
        stream: driver.Stream,
        inputs: Sequence[Any],
        rows: Sequence[Any],
        outputs: Sequence[Any],
        total: int,
        signals: np.ndarray,
    ) -> None:
        """Fill `outputs`, which end with the workspace. Shared inputs have None for `rows`, and may be on the host."""
        source, tables = self.source, aligned_empty((self.source.tables,), np.uint8)
        for start, array in [*((start, inputs[number]) for number, start in source.inputs.items()), *source.constants]:
            _fetch(stream, array, tables[start:])
        stream.wait()
        numbers = np.zeros(len(source.addresses), np.int64)
        stop, progress = address_of(signals[_STOP:]), address_of(signals[_PROGRESS:])
        self._prepare(address_of(numbers), address_of(tables), 0, stop, progress)
        if signals[_STOP]:  # The numbers may be missing, addresses among them.
            return
        *results, shared, scratch = map(driver.device_address, outputs)
        numbers[source.addresses] += shared - address_of(tables)
        stream.copy(shared, address_of(tables), source.tables * bool(source.addresses.any()))
        own = [
            driver.device_address(each)
            for pair in zip(inputs, rows, strict=True)
            if pair[1] is not None
            for each in pair
        ]
        signals[_PROGRESS:] = 0
        signals[_THREADS] = threads = min(self._threads(total), stream.capacity(source.device))
        first = total, threads, source.scratch, scratch, stop, progress
        stream.launch(source.device, threads, [*first, *own, *results, *numbers.tolist()])
        stream.wait()


def _fetch(stream: driver.Stream, array: Any, target: np.ndarray) -> np.ndarray:
    """Copy an array's bytes to the start of `target`. They are there once the stream has been waited for."""
    size = math.prod(array.shape) * array.dtype.itemsize
    if isinstance(array, np.ndarray):
        target[:size] = array.ravel().view(np.uint8)
    else:
        stream.copy(address_of(target), driver.device_address(array), size)
    return target


def _on_host(stream: driver.Stream, buffers: Sequence[Any]) -> list[np.ndarray]:
    arrays = [_fetch(stream, each, aligned_empty(each.shape, each.dtype)) for each in buffers]
    stream.wait()
    return arrays


def _signals(count: int) -> np.ndarray:
    """Each of Python's threads has its own, so that Ctrl-C stops no other's kernel."""
    all_signals = driver.pinned(count * _SIGNALS, threading.get_ident()).reshape(count, _SIGNALS)
    all_signals[:] = 0
    return all_signals


def _rows(shapes: Sequence[Shape], first: Any, size: int) -> dict[Shape, Any]:
    """For each shape of inputs that runs do not share, the row of each of `size` runs."""
    batch, runs = broadcast_batch(list(shapes)), first + jnp.arange(size, dtype=np.int32)
    own = {each: jnp.arange(math.prod(each), dtype=np.int32).reshape(each) for each in shapes if math.prod(each) > 1}
    return {shape: chunks.select(rows, shape, batch, runs) for shape, rows in own.items()}


def in_program(kernel: GpuKernel, program: Program, shapes: Sequence[Shape], check: Any, *leaves: Any) -> list[Any]:
    """Within a traced computation, on JAX's stream. `check`, unless it is None, gets the statuses."""
    batch = broadcast_batch(list(shapes))

    def call(context: Any, outputs: Any, inputs: Any, rows: Any) -> None:
        stream = driver.Stream.of(context, outputs[-1])
        kernel(stream, inputs, list(map(rows.get, shapes)), outputs, math.prod(batch), _signals(1)[0])
        if check:
            check(*_on_host(stream, outputs[-3:-2]))

    types = [*program.results(batch), *kernel.workspace(math.prod(batch))]
    return buffer_callback(call, types)(leaves, _rows(shapes, 0, math.prod(batch)))[:-2]


def through_host(fill: Callable[..., None], types: Types, *leaves: Any) -> list[Any]:
    """Within a computation on a GPU, results that `fill(outputs, *inputs)` writes to NumPy arrays."""

    def call(context: Any, outputs: Any, *inputs: Any) -> None:
        stream = driver.Stream.of(context, outputs[-1])
        fill(results := [aligned_empty(each.shape, each.dtype) for each in types], *_on_host(stream, inputs))
        for output, result in zip(outputs, results, strict=True):
            stream.copy(driver.device_address(output), address_of(result), result.nbytes)
        stream.wait()

    return buffer_callback(call, list(types))(*leaves)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _allocated(first: Any, size: int, shapes: tuple[Shape, ...], types: Types) -> Any:
    return _rows(shapes, first, size), [jax.lax.empty(each.shape, each.dtype) for each in types]


def eagerly(kernel: GpuKernel, program: Program, shapes: tuple[Shape, ...], leaves: Sequence[Any]) -> list[Any]:
    """The results stay on a GPU that has room for them all. Those of several GPUs or launches gather on the host."""
    batch = broadcast_batch(list(shapes))
    total = math.prod(batch)
    chosen = devices()[: max(total // ENOUGH_THREADS, 1)]
    most = int(_FOR_RESULTS * memory_of(chosen[0])) // sum(each.size * each.dtype.itemsize for each in program.outputs)
    size = chunks.equal_size(total, max(most, 1), len(chosen))
    types = (*program.results(batch if size == total else (size,)), *kernel.workspace(size))
    driver.Stream(chosen[0].local_hardware_id)  # Pinned memory needs a current GPU.
    all_signals = _signals(len(chosen))

    def worker(device: Any, signals: np.ndarray) -> Callable[[int], list[Any]]:
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            inputs = [
                jax.device_put(leaf, device) if math.prod(shape) > 1 else np.asarray(leaf, order="C")
                for leaf, shape in zip(leaves, shapes, strict=True)
            ]

        def chunk(first: int) -> list[Any]:
            with jax.default_device(device):
                rows, outputs = _allocated(np.int32(first), size, shapes, types)
            jax.block_until_ready((inputs, rows, outputs))
            stream = driver.Stream(device.local_hardware_id)
            kernel(stream, inputs, list(map(rows.get, shapes)), outputs, min(size, total - first), signals)
            signals[_PROGRESS:] = 0
            return outputs[:-2]

        return chunk

    def underway() -> float:
        now, whole, run, threads = all_signals[:, _PROGRESS : _THREADS + 1].T
        return (run + share_done(now, whole) * np.minimum(threads, size - run)).sum()

    def stop() -> bool:
        all_signals[:, _STOP] = 1
        return True

    return chunks.in_workers(program, batch, size, list(map(worker, chosen, all_signals)), stop, underway)
