"""Run a kernel over the broadcast leading axes of its inputs, and make `vmap` and `grad` reach it."""

import dataclasses
import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxmal.core.axes import Shape, batch_shapes, broadcast_batch
from jaxmal.core.checks import is_traced, real_dtype
from jaxmal.run.block import Block, Kernel
from jaxmal.run.chunks import chunk_size, compile_for, in_chunks, on_cpu, workers
from jaxmal.run.failures import Status, spoil

# A GPU wants all runs at once; this bounds the memory that their working state takes.
GPU_LANES_PER_CPU_LANE = 2**11
# A primitive returns a flat list. Tracing a job leaves the structure of its results here.
_RESULT_STRUCTURES: dict["_Job", Any] = {}


@dataclasses.dataclass(frozen=True)
class _Job:
    kernel: Kernel
    structure: Any
    lanes: int

    def block(self, batched: tuple[bool, ...], size: int, leaves: list[Any], differentiated: bool = False) -> Any:
        # A game or rule may have been built before the precision was changed.
        leaves = [leaf.astype(real_dtype()) if leaf.dtype.kind == "f" else leaf for leaf in map(jnp.asarray, leaves)]
        results, status = self.kernel(Block(self.structure, leaves, batched, size, differentiated=differentiated))
        results = {**results, "ok": status == Status.OK}
        _RESULT_STRUCTURES[self] = jax.tree.structure((results, status))
        return results, status


def run_kernel(kernel: Kernel, inputs: Any) -> tuple[Any, Any]:
    """The kernel's results and statuses, with the inputs' batch axes in front."""
    leaves, structure = jax.tree.flatten(inputs)
    lanes = kernel.lanes(inputs)
    job = _Job(kernel, structure, lanes if on_cpu() or lanes == 1 else lanes * GPU_LANES_PER_CPU_LANE)
    shapes = tuple(batch_shapes(inputs))
    if math.prod(batch := broadcast_batch(list(shapes))) == 0:
        raise ValueError(f"The batch has shape {batch}, so there is nothing to run.")
    if not is_traced(leaves):
        return _eagerly(job, shapes, leaves)
    results = _run.bind(*map(jnp.asarray, leaves), job=job, shapes=shapes)
    return _RESULT_STRUCTURES[job].unflatten(results)


def _eagerly(job: _Job, shapes: tuple[Shape, ...], leaves: list[Any]) -> Any:
    total = math.prod(broadcast_batch(list(shapes)))
    size = chunk_size(total, job.lanes)
    return _in_program(job, shapes, False, leaves) if size == total else _on_host(job, shapes, leaves, size)


def _flat_program(*leaves: Any, job: _Job, shapes: tuple[Shape, ...], differentiated: bool = False) -> list[Any]:
    return jax.tree.leaves(_in_program(job, shapes, differentiated, list(leaves)))


def _result_types(*avals: Any, **params: Any) -> list[Any]:
    results = jax.eval_shape(functools.partial(_flat_program, **params), *avals)
    return [jax.core.ShapedArray(result.shape, result.dtype) for result in results]


def _add_batch_axis(leaves: Any, axes: Any, *, job: _Job, shapes: tuple[Shape, ...]) -> Any:
    """A `vmap` is one more leading axis, so that it reaches the blocks."""
    rank = max(map(len, shapes))

    def widened(leaf: Any, axis: int | None, shape: Shape) -> tuple[Any, Shape]:
        if axis is None:
            return leaf, shape
        leading = (leaf.shape[axis],) + (1,) * (rank - len(shape))
        leaf = jnp.moveaxis(leaf, axis, 0)
        return leaf.reshape(leading + leaf.shape[1:]), leading + shape

    leaves, shapes = zip(*map(widened, leaves, axes, shapes), strict=True)
    results = _run.bind(*leaves, job=job, shapes=shapes)
    return results, [0] * len(results)


def _derivative(leaves: Any, tangents: Any, *, job: _Job, shapes: tuple[Shape, ...]) -> Any:
    job.kernel.check_derivative()
    varied = [type(tangent) is not ad.Zero for tangent in tangents]
    given, fixed = eqx.partition(list(leaves), varied)
    results, changes = jax.jvp(
        lambda given: _flat_program(*eqx.combine(given, fixed), job=job, shapes=shapes, differentiated=True),
        (given,),
        ([tangent if own else None for tangent, own in zip(tangents, varied, strict=True)],),
    )
    return results, [ad.Zero(jax.typeof(each)) if each.dtype == jax.dtypes.float0 else each for each in changes]


# A primitive, because `custom_vmap` and `custom_jvp` cannot be stacked so that both `grad(vmap)` and `vmap(grad)` work.
_run = Primitive("jaxmal_run")
_run.multiple_results = True
_run.def_impl(lambda *leaves, job, shapes: list(map(jnp.asarray, jax.tree.leaves(_eagerly(job, shapes, list(leaves))))))
_run.def_abstract_eval(_result_types)
mlir.register_lowering(_run, mlir.lower_fun(_flat_program))
batching.primitive_batchers[_run] = _add_batch_axis
ad.primitive_jvps[_run] = _derivative


def runs_and_lanes(equation: Any) -> tuple[int, int] | None:
    """If a jaxpr's equation is a run: its batch size, and that of a full block."""
    if equation.primitive is not _run:
        return None
    return math.prod(broadcast_batch(list(equation.params["shapes"]))), equation.params["job"].lanes


def _select(leaf: Any, shape: Shape, batch: Shape, indices: Any) -> Any:
    """A leaf's entries for some runs of the flattened batch, without broadcasting it first."""
    if math.prod(shape) == 1:
        return leaf.reshape(leaf.shape[len(shape) :]) if shape else leaf
    positions = [indices // math.prod(batch[axis:][1:]) % size for axis, size in enumerate(shape, -len(shape))]
    return leaf[tuple(positions)]


def _batched(shapes: tuple[Shape, ...]) -> tuple[bool, ...]:
    return tuple(math.prod(shape) > 1 for shape in shapes)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _in_program(job: _Job, shapes: tuple[Shape, ...], differentiated: bool, leaves: list[Any]) -> Any:
    batch = broadcast_batch(list(shapes))
    total = math.prod(batch)
    blocks = math.ceil(total / job.lanes)
    size = math.ceil(total / blocks)
    size = size if size < 16 else 16 * math.ceil(size / 16)  # Whole SIMD vectors.

    def block(first: Any) -> Any:
        indices = jnp.minimum(first + jnp.arange(size), total - 1)
        parts = [_select(leaf, shape, batch, indices) for leaf, shape in zip(leaves, shapes, strict=True)]
        results, status = job.block(_batched(shapes), size, parts, differentiated)
        return spoil(results, status), status

    results = jax.lax.map(block, size * jnp.arange(blocks))
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:total].reshape(batch + leaf.shape[2:]), results)


@functools.lru_cache(256)
def _compiled(job: _Job, batched: tuple[bool, ...], size: int, avals: Any, device: Any, _dtype: Any) -> Any:
    """One block's program, which serves any batch size."""
    return compile_for(functools.partial(job.block, batched, size), device, avals)


def _on_host(job: _Job, shapes: tuple[Shape, ...], leaves: list[Any], size: int) -> Any:
    batch, batched = broadcast_batch(list(shapes)), _batched(shapes)
    arrays = [np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in map(np.asarray, leaves)]

    def parts(indices: np.ndarray) -> list[np.ndarray]:
        return [_select(array, shape, batch, indices) for array, shape in zip(arrays, shapes, strict=True)]

    avals = tuple((part.shape, part.dtype) for part in parts(np.zeros(size, int)))
    programs = {device: _compiled(job, batched, size, avals, device, real_dtype()) for device in workers()}

    def compute(indices: np.ndarray, device: Any) -> Any:
        return programs[device](parts(indices))

    flat = in_chunks(compute, programs[workers()[0]].out_info, math.prod(batch), size, "run")
    results, status = jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), flat)
    with jax.ensure_compile_time_eval():
        return jax.device_put(spoil(results, status) if status.any() else results, may_alias=True), status
