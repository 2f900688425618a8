"""Chooses the path for a batch, native or XLA, and for the native one how many runs advance together."""

import logging
import math
import threading
from collections.abc import Sequence

from jaxmal.backend.chunks import is_batched
from jaxmal.backend.compiler.analysis import operations_within, simplify
from jaxmal.backend.compiler.instructions import UnsupportedError
from jaxmal.backend.compiler.loops import length
from jaxmal.backend.compiler.operations import Translation
from jaxmal.backend.machine import cores
from jaxmal.backend.native import Kernel, vector_width
from jaxmal.backend.programs import Program
from jaxmal.core.axes import Shape, broadcast_batch
from jaxmal.core.dataflow import equations_within

_LOG = logging.getLogger("jaxmal")
# Emitting code marks the translation, which users' threads may share.
_COMPILING = threading.RLock()
# A run with a larger array goes alone, since each lane would need a copy. It uses the vectors within its arrays.
_LARGEST_IN_LANES = 2**20
# In the units of `loops.length`.
_SHORT = 1000


def native_kernel(program: Program, shapes: Sequence[Shape], on_cpu: bool) -> Kernel | None:
    """None if the batch is one for XLA."""
    batched, total = is_batched(shapes), math.prod(broadcast_batch(list(shapes)))
    if (key := ("path", batched, total, on_cpu, cores())) not in program.cache:
        try:
            program.cache[key] = _kernel(program, batched, total) if on_cpu else "the device is not a CPU"
        except UnsupportedError as reason:
            program.cache[key] = str(reason)
    if isinstance(kernel := program.cache[key], str):
        _LOG.debug("%s, batch of %d: vmap on XLA, because %s", program, total, kernel)
        return None
    _LOG.debug(
        "%s, batch of %d: native code in %d lanes, because it takes every primitive", program, total, kernel.lanes
    )
    return kernel


def _kernel(program: Program, batched: tuple[bool, ...], total: int) -> Kernel:
    inner = [e.params["shapes"] for e in equations_within(program.jaxpr.jaxpr) if e.primitive.name == "jaxmal_batch"]
    if total < 2 * cores() * vector_width() and any(math.prod(broadcast_batch(list(s))) > total for s in inner):
        raise UnsupportedError("the batches within it fill more lanes than it would")
    with _COMPILING:
        if (key := ("translation", batched)) not in program.cache:
            simplify(translation := Translation(program.jaxpr, batched))
            program.cache[key] = translation
        lanes = _lanes(program, program.cache[key], total)
        if ("kernel", batched, lanes) not in program.cache:
            program.cache["kernel", batched, lanes] = Kernel(program.cache[key], lanes)
    return program.cache["kernel", batched, lanes]


def _lanes(program: Program, translation: Translation, total: int) -> int:
    """A register's worth, or more if a step is so short that it would mostly wait for its own results."""
    width, share = vector_width() * 8 // program.job.dtype.itemsize, math.ceil(total / cores())
    operations = list(operations_within(translation.run))
    largest = max((each.size for op in operations for each in op.outputs), default=0)
    if share <= max(width // 4, 1) or largest > _LARGEST_IN_LANES:
        return 1
    longest = max((length(op.body) for op in operations if op.body and not op.params), default=math.inf)
    registers = 4 if longest < _SHORT / 6 else 2 if longest < _SHORT else 1
    return min(width * registers, max(width, 1 << share.bit_length() - 1))
