"""A job over the broadcast leading axes of its inputs, as a primitive that `jit`, `vmap` and `grad` can reach."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxmal.backend import chunks, gpu
from jaxmal.backend.compiler.definitions import DEFINITIONS
from jaxmal.backend.machine import aligned_empty, devices, on_cpu
from jaxmal.backend.native import Kernel
from jaxmal.backend.paths import is_small, native_kernel
from jaxmal.backend.programs import BATCH, MOST_PROGRAMS, Job, Program, chosen, merged, program_for
from jaxmal.core.axes import Shape, batch_shapes_of, broadcast_batch, flatten
from jaxmal.core.placement import in_host_memory, on_the_cpu

Shapes = tuple[Shape, ...]
# The most numbers that a gradient holds only to sum them.
_MOST_TERMS = 2**26


def run_batch(job: Job, inputs: Any, *, throw: bool = False, on_host: bool = False) -> tuple[Any, Any]:
    """`vmap` of `job(inputs)` over the inputs' batch axes: its results, and whether its status is 0.

    With `throw` the job reports any other status, unless `with_failure` collects it.
    With `on_host`, concrete inputs give NumPy arrays, unless the results are on a GPU.
    """
    leaves, structure = flatten(inputs)
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    leaves = [leaf if hasattr(leaf, "dtype") else np.asarray(leaf) for leaf in leaves]
    types, x64 = tuple([(leaf.shape, leaf.dtype) for leaf in leaves]), jax.config.jax_enable_x64  # type: ignore[attr-defined]
    program, shapes = _plan(job, structure, types, x64)
    # A game or a rule may have been built before the precision was changed.
    leaves = [
        leaf if leaf.dtype == each.dtype or isinstance(leaf, jax.core.Tracer) else np.asarray(leaf, each.dtype)
        for leaf, each in zip(leaves, program.inputs, strict=True)
    ]
    if not traced:
        *outputs, status = _now(leaves, program, shapes)
        if throw and not np.asarray(outputs[-1]).all():
            # Within a trace, the failure has to become part of it, where a sweep can find it.
            traced = _is_tracing()
            if not traced:
                _check(program, status)
        outputs = outputs if on_host else as_arrays(outputs)
    if traced:
        *outputs, _ = _batch.bind(*leaves, program=program, shapes=shapes, throw=throw)
    return program.structure.unflatten(outputs)


def _is_tracing() -> bool:
    return isinstance(jax.lax.neg(np.float32(0)), jax.core.Tracer)


def as_arrays(tree: Any) -> Any:
    """Results as JAX arrays. Those on the host stay there, without a copy."""
    leaves, structure = flatten(tree)
    hosted = [not isinstance(leaf, jax.Array) for leaf in leaves]
    return structure.unflatten(merged(hosted, in_host_memory(chosen(hosted, leaves)), leaves))


@functools.lru_cache(MOST_PROGRAMS)
def _plan(job: Job, structure: Any, types: tuple[Any, ...], x64: bool) -> tuple[Program, Shapes]:
    shapes = batch_shapes_of(structure, tuple(shape for shape, _ in types))
    if math.prod(batch := broadcast_batch(list(shapes))) == 0:
        raise ValueError(f"The batch has shape {batch}, so there is nothing to run.")
    own = tuple(
        (shape[len(leading) :], jax.dtypes.canonicalize_dtype(dtype))
        for (shape, dtype), leading in zip(types, shapes, strict=True)
    )
    return program_for(job, structure, own, x64), shapes


def _launch(kernel: Kernel, unit: str | None, shapes: Shapes, arrays: Sequence[Any], outputs: Sequence[Any]) -> None:
    batch = broadcast_batch(list(shapes))
    rows = {shape: np.arange(size, dtype=np.int64) for shape in set(shapes) if (size := math.prod(shape)) > 1}
    for shape in rows.keys() - {batch}:
        rows[shape] = np.broadcast_to(rows[shape].reshape(shape), batch).ravel()
    kernel(arrays, list(map(rows.get, shapes)), outputs, math.prod(batch), unit)


def _check(program: Program, status: np.ndarray) -> np.ndarray:
    if np.asarray(status).any():
        program.job.report(np.asarray(status))
    return status


def _now(leaves: Sequence[Any], program: Program, shapes: Shapes) -> list[Any]:
    accelerated = not on_cpu() and not is_small(program, shapes)
    kernel = native_kernel(program, shapes, devices()[0] if accelerated else None)
    if isinstance(kernel, gpu.GpuKernel):
        return gpu.eagerly(kernel, program, shapes, leaves)
    arrays = [np.asarray(leaf, each.dtype, "C") for leaf, each in zip(leaves, program.inputs, strict=True)]
    if kernel is None:
        with contextlib.nullcontext() if accelerated else on_the_cpu():
            return chunks.on_host(program, shapes, arrays)
    outputs = [aligned_empty(each.shape, each.dtype) for each in program.results(broadcast_batch(list(shapes)))]
    _launch(kernel, program.job.unit, shapes, arrays, outputs)
    return outputs


def _eagerly(*leaves: Any, program: Program, shapes: Shapes, throw: bool) -> list[Any]:
    outputs = _now(leaves, program, shapes)
    if throw:
        _check(program, outputs[-1])
    return as_arrays(outputs)


def _result_types(*_: Any, program: Program, shapes: Shapes, throw: bool) -> list[Any]:
    return [jax.core.ShapedArray(each.shape, each.dtype) for each in program.results(broadcast_batch(list(shapes)))]


def _in_xla(*leaves: Any, program: Program, shapes: Shapes, throw: bool) -> list[Any]:
    *results, status = chunks.in_program(program, shapes, leaves)
    if throw:
        check = functools.partial(jax.pure_callback, functools.partial(_check, program), jax.typeof(status))
        status = jax.lax.cond(status.any(), check, lambda status: status, status)
        # The results depend on the check, so that XLA keeps it.
        results = [jnp.where(status.any(), jnp.zeros_like(each), each) for each in results]
    return [*results, status]


def _lowered(context: Any, *operands: Any, program: Program, shapes: Shapes, throw: bool, cpu: bool = False) -> Any:
    kernel = native_kernel(program, shapes, None if cpu else jax.local_devices()[0])
    types, check = program.results(broadcast_batch(list(shapes))), functools.partial(_check, program) if throw else None

    def fill(outputs: Any, *leaves: Any) -> None:
        assert isinstance(kernel, Kernel)
        _launch(kernel, None, shapes, list(map(np.asarray, leaves)), outputs := list(map(np.asarray, outputs)))
        if check:
            check(outputs[-1])

    function: Callable[..., Any]
    if kernel is None:
        function = functools.partial(_in_xla, program=program, shapes=shapes, throw=throw)
    elif isinstance(kernel, gpu.GpuKernel):
        function = functools.partial(gpu.in_program, kernel, program, shapes, check)
    elif cpu:
        function = buffer_callback(lambda _, *buffers: fill(*buffers), list(types))
    else:
        function = functools.partial(gpu.through_host, fill, types)
    with jax.enable_x64(program.has_float64):
        return mlir.lower_fun(function)(context, *operands)


def _add_batch_axis(leaves: Any, axes: Any, *, shapes: Shapes, **params: Any) -> Any:
    """A `vmap` is one more leading axis."""
    rank = max(map(len, shapes))

    def widened(leaf: Any, axis: int | None, shape: Shape) -> tuple[Any, Shape]:
        if axis is None:
            return leaf, shape
        leading = (leaf.shape[axis],) + (1,) * (rank - len(shape))
        leaf = jnp.moveaxis(leaf, axis, 0)
        return leaf.reshape(leading + leaf.shape[1:]), leading + shape

    leaves, shapes = zip(*map(widened, leaves, axes, shapes), strict=True)
    results = _batch.bind(*leaves, shapes=shapes, **params)
    return results, [0] * len(results)


def _derivative(leaves: Any, tangents: Any, *, program: Program, shapes: Shapes, throw: bool) -> Any:
    program.job.check_derivative(first=program.known_outputs is None)
    results = _batch.bind(*leaves, program=program, shapes=shapes, throw=throw)
    varied = tuple(type(each) is not ad.Zero and each.dtype != jax.dtypes.float0 for each in tangents)
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if not any(varied):
        return results, zeros
    operands, shapes = [*leaves, *chosen(varied, tangents)], (*shapes, *chosen(varied, shapes))
    changes = _batch.bind(*operands, program=program.tangent(varied), shapes=shapes, throw=throw)
    return results, merged(program.real_outputs, changes, zeros)


def _transposed(cotangents: Any, *operands: Any, program: Program, shapes: Shapes, throw: bool) -> list[Any]:
    """The gradient's program runs forwards again by itself, so nothing but the inputs is kept for it."""
    assert program.origin
    (origin, moving), batch = program.origin, broadcast_batch(list(shapes))
    count, linear = len(moving), list(map(ad.is_undefined_primal, operands))
    given = [type(each) is not ad.Zero for each in cotangents[:-1]]
    if not any(given):
        return [None] * len(operands)
    varied, wanted = merged(moving, linear[count:], moving), merged(origin.real_outputs, given, origin.real_outputs)
    gradient, leaves = (
        origin.gradient(tuple(varied), tuple(wanted)),
        [*operands[:count], *chosen(given, cotangents[:-1])],
    )
    pulled = _summed(gradient, leaves, (*shapes[:count], *[batch] * sum(given)), chosen(linear, shapes), throw)
    return merged(linear, pulled, [None] * len(operands))


def _summed(program: Program, leaves: list[Any], shapes: Shapes, wanted: list[Shape], throw: bool) -> list[Any]:
    """A gradient's results, each summed down to its `wanted` batch shape.

    Each run has its own gradient in a game that all share, so a large batch is taken in halves.
    """
    batch = broadcast_batch(list(shapes))
    shared = sum(each.size for each, shape in zip(program.outputs, wanted, strict=False) if shape != batch)
    if math.prod(batch) * shared <= _MOST_TERMS or math.prod(batch) == 1:
        results = _batch.bind(*leaves, program=program, shapes=shapes, throw=throw)
        padded = [(1,) * (len(batch) - len(shape)) + shape for shape in wanted]
        axes = [tuple(np.flatnonzero(np.not_equal(shape, batch)).tolist()) for shape in padded]
        sums = (each.sum(own) if own else each for each, own in zip(results, axes, strict=False))
        return [each.reshape(shape + a.shape) for each, shape, a in zip(sums, wanted, program.outputs, strict=False)]
    axis = int(np.argmax(batch)) - len(batch)

    def own_axis(shape: Shape) -> int | None:
        return len(shape) + axis if len(shape) >= -axis and shape[axis] > 1 else None

    def half(low: int, high: int) -> list[Any]:
        def cut(shape: Shape) -> Shape:
            return tuple(high - low if each == own_axis(shape) else size for each, size in enumerate(shape))

        parts = [
            x if (a := own_axis(s)) is None else jax.lax.slice_in_dim(x, low, high, axis=a)
            for x, s in zip(leaves, shapes, strict=True)
        ]
        return _summed(program, parts, tuple(map(cut, shapes)), list(map(cut, wanted)), throw)

    halves = zip(half(0, batch[axis] // 2), half(batch[axis] // 2, batch[axis]), map(own_axis, wanted), strict=True)
    return [first + second if a is None else jnp.concatenate([first, second], a) for first, second, a in halves]


# A primitive, because `custom_vmap` and `custom_jvp` cannot be stacked so that both `grad(vmap)` and `vmap(grad)` work.
_batch = Primitive(BATCH)
_batch.multiple_results = True
_batch.def_impl(_eagerly)
_batch.def_abstract_eval(_result_types)
mlir.register_lowering(_batch, _lowered)
mlir.register_lowering(_batch, functools.partial(_lowered, cpu=True), "cpu")
batching.primitive_batchers[_batch] = _add_batch_axis
ad.primitive_jvps[_batch] = _derivative
ad.primitive_transposes[_batch] = _transposed
# Within another run, a batch is a loop. It cannot raise there, so a failure shows in its results.
DEFINITIONS[_batch.name] = lambda *leaves, program, shapes, throw: chunks.in_program(program, shapes, leaves, 1)
