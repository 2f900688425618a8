"""The path for what the compiler does not take: `jax.vmap` on XLA, in chunks that bound the memory."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxmal.backend.machine import aligned_empty, cores, devices, memory_of, on_cpu
from jaxmal.backend.programs import Program
from jaxmal.backend.threads import in_threads
from jaxmal.core.axes import Shape, broadcast_batch
from jaxmal.core.dataflow import equations_within


def is_batched(shapes: Sequence[Shape]) -> tuple[bool, ...]:
    return tuple(math.prod(shape) > 1 for shape in shapes)


def select(leaf: Any, shape: Shape, batch: Shape, indices: Any) -> Any:
    """A leaf's entries for some runs of the flattened batch, without broadcasting it first."""
    if math.prod(shape) == 1:
        return leaf.reshape(leaf.shape[len(shape) :])
    positions = [indices // math.prod(batch[axis:][1:]) % size for axis, size in enumerate(shape, -len(shape))]
    return leaf[tuple(positions)]


def _chunk_size(program: Program, batched: Sequence[bool], total: int, workers: int) -> int:
    """Within a budget for the arrays that each run makes."""
    jaxpr, own = program.jaxpr.jaxpr, []
    varying = {id(variable) for variable, each in zip(jaxpr.invars, batched, strict=True) if each}
    for equation in jaxpr.eqns:
        if not varying.isdisjoint(map(id, equation.invars)):
            varying.update(map(id, equation.outvars))
            own.append(equation)
    every = equations_within(jaxpr.replace(eqns=own))
    size = 8 * sum(getattr(variable.aval, "size", 1) for equation in every for variable in equation.outvars)
    budget, most = (2**27, 2**10) if on_cpu() else (memory_of(devices()[0]) // 4, 2**22)
    most = int(np.clip(budget // max(size, 1), 1, most))
    return equal_size(total, most, workers)


def equal_size(total: int, most: int, workers: int) -> int:
    """Of chunks of which each worker gets as many."""
    return math.ceil(total / (workers * math.ceil(total / (workers * most))))


def _mapped(program: Program, batched: Sequence[bool], size: int) -> Any:
    function = jaxpr_as_fun(program.jaxpr)
    if size == 1:  # Without `vmap`, branches stay branches and tables are updated in place.
        return lambda *parts: [
            jnp.asarray(r)[None] for r in function(*(p[0] if b else p for p, b in zip(parts, batched, strict=True)))
        ]
    return jax.vmap(function, [0 if own else None for own in batched], axis_size=size)


def in_program(program: Program, shapes: Sequence[Shape], leaves: Sequence[Any], size: int | None = None) -> list[Any]:
    """Within a traced computation."""
    batch, batched = broadcast_batch(list(shapes)), is_batched(shapes)
    total = math.prod(batch)
    size = size or _chunk_size(program, batched, total, 1)

    def chunk(first: Any) -> list[Any]:
        indices = jnp.minimum(first + jnp.arange(size, dtype=np.int32), total - 1)
        parts = (select(leaf, shape, batch, indices) for leaf, shape in zip(leaves, shapes, strict=True))
        return _mapped(program, batched, size)(*parts)

    results = jax.lax.map(chunk, jnp.arange(0, total, size, np.int32))
    return [jax.lax.collapse(each, 0, 2)[:total].reshape(batch + each.shape[2:]) for each in results]


def _compiled(program: Program, batched: tuple[bool, ...], size: int, device: Any, alone: bool) -> Any:
    if (key := ("XLA", batched, size, device, alone)) not in program.cache:
        sharding, pairs = jax.sharding.make_single_device_sharding(device), zip(program.inputs, batched, strict=True)
        with jax.enable_x64(program.has_float64):
            types = [jax.ShapeDtypeStruct((size,) * own + a.shape, a.dtype, sharding=sharding) for a, own in pairs]
            lowered = jax.jit(_mapped(program, batched, size)).lower(*types)
            # Where each core has a worker already, splitting a kernel among them only costs time.
            options: dict[str, Any] = {} if alone else {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
            program.cache[key] = lowered.compile(options)
    return program.cache[key]


def on_host(program: Program, shapes: Sequence[Shape], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """On all cores or devices. XLA gives a loop one core, so a CPU gets a worker for each."""
    batch, batched, available = broadcast_batch(list(shapes)), is_batched(shapes), devices()
    total = math.prod(batch)
    count = min(max(cores(), len(available)) if on_cpu() else len(available), total)
    names = {equation.primitive.name for equation in equations_within(program.jaxpr.jaxpr)}
    if on_cpu() and any(hasattr(jax.lax.linalg, f"{name}_p") for name in names):
        # LAPACK's calls wait for XLA's own threads, and would wait for ever if all of those were in such a call.
        count = 1
    size = _chunk_size(program, batched, total, count)

    def worker(device: Any) -> Callable[[int], Any]:
        compiled = _compiled(program, batched, size, device, count == 1)

        def chunk(first: int) -> Any:
            indices = np.minimum(np.arange(first, first + size), total - 1)
            parts = (select(array, shape, batch, indices) for array, shape in zip(arrays, shapes, strict=True))
            with jax.enable_x64(program.has_float64):
                return [np.asarray(part) for part in compiled(*parts)]

        return chunk

    return in_workers(program, batch, size, [worker(available[index % len(available)]) for index in range(count)])


def in_workers(
    program: Program,
    batch: Shape,
    size: int,
    workers: Sequence[Callable[[int], Any]],
    stop: Callable[[], bool] = lambda: False,
    underway: Callable[[], float] = lambda: 0,
) -> list[Any]:
    """Each worker, in a thread, gives the results of `size` runs from any first one on. They gather on the host.

    `stop` is as for `in_threads`, and `underway()` counts the runs that are done in unfinished chunks.
    """
    total = math.prod(batch)
    outputs = [aligned_empty(each.shape, each.dtype) for each in program.results((total,)) if size < total]
    starts, finished, stopped = iter(range(0, total, size)), list[int](), threading.Event()

    def keep(start: int, parts: Sequence[Any]) -> None:
        if size == total:  # A single chunk stays where it is.
            outputs.extend(parts)
            return
        for output, part in zip(outputs, parts, strict=True):
            output[start : start + size] = np.asarray(part)[: total - start]

    def work(chunk: Callable[[int], Any]) -> None:
        while not stopped.is_set() and (start := next(starts, None)) is not None:
            keep(start, chunk(start))
            finished.append(size)

    def stop_all() -> bool:
        stopped.set()
        return stop()

    tasks = [functools.partial(work, each) for each in workers]
    in_threads(tasks, stop_all, lambda: sum(finished) + underway(), total, program.job.unit)
    pairs = zip(outputs, program.results(batch), strict=True)
    return [output if output.shape == each.shape else output.reshape(each.shape) for output, each in pairs]
