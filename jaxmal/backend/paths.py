"""Chooses the path for a batch, native or XLA, and for the native one how many runs advance together."""

import logging
import math
import os
from collections.abc import Sequence

from jaxmal.backend.chunks import is_batched
from jaxmal.backend.compiler.analysis import simplify
from jaxmal.backend.compiler.instructions import UnsupportedError
from jaxmal.backend.compiler.operations import Translation
from jaxmal.backend.machine import cores
from jaxmal.backend.native import Kernel, vector_width
from jaxmal.backend.programs import Program
from jaxmal.core.axes import Shape, broadcast_batch
from jaxmal.core.dataflow import equations_within

_LOG = logging.getLogger("jaxmal")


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
    if (key := ("translation", batched)) not in program.cache:
        simplify(translation := Translation(program.jaxpr, batched))
        program.cache[key] = translation
    lanes = _lanes(program, program.cache[key], total)
    if ("kernel", batched, lanes) not in program.cache:
        program.cache["kernel", batched, lanes] = Kernel(program.cache[key], lanes)
    return program.cache["kernel", batched, lanes]


def _lanes(program: Program, translation: Translation, total: int) -> int:
    if "LANES" in os.environ:
        return int(os.environ["LANES"])
    width = vector_width() * 8 // program.job.dtype.itemsize
    if total <= cores():
        return 1
    return width
