"""Chooses the path for a batch, the CPU, a GPU or XLA, and for the CPU how many runs advance together."""

import logging
import math
import threading
from collections.abc import Sequence
from typing import Any

from jaxmal.backend import driver
from jaxmal.backend.chunks import is_batched
from jaxmal.backend.compiler.analysis import operations_within, simplify
from jaxmal.backend.compiler.indexing import UPDATES
from jaxmal.backend.compiler.instructions import UnsupportedError
from jaxmal.backend.compiler.loops import length
from jaxmal.backend.compiler.operations import Translation
from jaxmal.backend.gpu import ENOUGH_THREADS, GpuKernel
from jaxmal.backend.machine import cores, devices, memory_of, on_cpu
from jaxmal.backend.native import Kernel, vector_width
from jaxmal.backend.programs import Program, without_collections
from jaxmal.core.axes import Shape, batch_shape, broadcast_batch
from jaxmal.core.checks import is_traced

_LOG = logging.getLogger("jaxmal")
# Emitting code marks the translation, which users' threads may share.
_COMPILING = threading.RLock()
# A run with a larger array goes alone, since each lane would need a copy. It uses the vectors within its arrays.
_LARGEST_IN_LANES = 2**20
# So does one that computes a larger array on every step, since the copies would not stay in the cache.
_LARGEST_COMPUTED = 10**5
# Compact jobs go through whole matrices in each step, so all lanes' copies have to fit in the cache.
_LARGEST_IN_CACHE = 2**11
# Each lane fetches its own rows of a large table. With more lanes, that takes nearly twice as long.
_MOST_WITH_TABLES = 16
# In the units of `loops.length`.
_SHORT = 1000
# With fewer, a GPU has nothing to gain.
_RUNS_PER_CORE = 256


def is_small(program: Program, shapes: Sequence[Shape]) -> bool:
    """Whether the CPU would be done before a GPU, whose threads are many and slow."""
    return _are_few(math.prod(broadcast_batch(list(shapes))) * program.widest_batch)


def _are_few(runs: int) -> bool:
    return runs < _RUNS_PER_CORE * cores()


def needs_static_loops(inputs: Any) -> bool:
    """Whether a batch may go to XLA on a GPU, which asks the host before each trip of a loop of unknown length."""
    if on_cpu() or (not is_traced(inputs) and _are_few(math.prod(batch_shape(inputs)))):
        return False
    try:
        driver.require_gpu(devices()[0])
    except UnsupportedError:
        return True
    return False


def native_kernel(program: Program, shapes: Sequence[Shape], device: Any = None) -> Kernel | GpuKernel | None:
    """For a computation on `device`, or by default on the CPU. None if the batch is one for XLA."""
    batched, total = is_batched(shapes), math.prod(broadcast_batch(list(shapes)))
    on_gpu = device is not None and not is_small(program, shapes)
    if (key := ("path", batched, total, device, on_gpu, cores())) not in program.cache:
        try:
            if device is not None:
                driver.require_gpu(device)
            program.cache[key] = _kernel(program, batched, total, device if on_gpu else None)
        except UnsupportedError as reason:
            program.cache[key] = str(reason)
    if isinstance(kernel := program.cache[key], str):
        _LOG.debug("%s, batch of %d: vmap on XLA, because %s", program, total, kernel)
        return None
    _LOG.debug("%s, batch of %d: %s, because it takes every primitive", program, total, kernel)
    return kernel


def _kernel(program: Program, batched: tuple[bool, ...], total: int, gpu: Any) -> Kernel | GpuKernel:
    inner = program.widest_batch
    if inner > 1 and total < (ENOUGH_THREADS if gpu else min(2 * cores() * vector_width(), inner)):
        raise UnsupportedError("the batches within it fill more lanes than it would")
    with _COMPILING, without_collections():
        if (key := ("translation", batched)) not in program.cache:
            simplify(translation := Translation(program.jaxpr, batched, program.job.compact))
            program.cache[key] = translation
        translation = program.cache[key]
        lanes = None if gpu else _lanes(program, translation, total)
        if ("kernel", batched, lanes) not in program.cache:
            kernel = Kernel(translation, lanes) if lanes else GpuKernel(translation, memory_of(gpu))
            program.cache["kernel", batched, lanes] = kernel
    return program.cache["kernel", batched, lanes]


def _lanes(program: Program, translation: Translation, total: int) -> int:
    """A register's worth, or more if a step is so short that it would mostly wait for its own results."""
    width = vector_width() * 8 // program.job.dtype.itemsize
    share = width if program.job.one_kernel and total > 1 else math.ceil(total / cores())
    operations = list(operations_within(translation.run))
    largest = max((each.size for op in operations for each in op.outputs), default=0)
    if share <= max(width // 4, 1) or largest > (_LARGEST_IN_CACHE if program.job.compact else _LARGEST_IN_LANES):
        return 1
    steps = [op.body for op in operations if op.body and not op.params]
    computed = (op for body in steps for op in operations_within(body) if not op.body and op.name not in UPDATES)
    if any(each.size > _LARGEST_COMPUTED for op in computed for each in op.outputs):
        return 1
    longest = max(map(length, steps), default=math.inf)
    registers = 4 if longest < _SHORT / 6 else 2 if longest < _SHORT else 1
    most = _MOST_WITH_TABLES if largest > _LARGEST_IN_CACHE else share
    return min(width * registers, max(width, min(1 << share.bit_length() - 1, most)))
