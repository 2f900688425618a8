"""NumPy code for one problem, over a batch and under `jit`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxmal.backend import Mode, as_arrays, run_batch
from jaxmal.backend.machine import cores
from jaxmal.backend.threads import in_threads
from jaxmal.core.axes import Shape, batch_shape, batch_shapes, flatten
from jaxmal.core.checks import is_traced, real_dtype
from jaxmal.run.failures import Run, RunError, Status

_LARGEST_IN_THREADS = 10**5


def on_host_for_each(function: Callable[..., np.ndarray], shape: Shape, inputs: Any, no_derivative: str) -> Any:
    """`function(*inputs)`, which computes in float64 and returns an array of `shape`."""
    job = _OnHost(function, shape, no_derivative, dtype=real_dtype())
    if is_traced(inputs):
        return run_batch(job, inputs, throw=True)[0]
    (leaves, structure), batch = flatten(inputs), batch_shape(inputs)
    leaves = [
        np.broadcast_to(x, batch + x.shape[len(own) :]) for x, own in zip(leaves, batch_shapes(inputs), strict=True)
    ]
    results, indices, finished = np.empty(batch + shape, job.dtype), list(np.ndindex(batch)), list[Shape]()
    pending = iter(indices)

    def work() -> None:
        for index in pending:
            results[index] = job.one(structure.unflatten(x[index] for x in leaves))
            finished.append(index)

    def stop() -> bool:
        indices.clear()  # This ends `pending`.
        return True

    # SciPy's solvers release the GIL, but several large problems at once could exhaust the memory.
    if len(indices) > 1 and math.prod(shape) <= _LARGEST_IN_THREADS:
        in_threads([work] * min(cores(), len(indices)), stop, finished.__len__, len(indices), "chain")
    else:
        work()
    return as_arrays(results)


@dataclasses.dataclass(frozen=True)
class _OnHost(Run):
    function: Callable[..., np.ndarray]
    shape: Shape
    no_derivative: str

    def one(self, inputs: Any) -> np.ndarray:
        with jax.enable_x64(True):
            widened = jax.tree.map(lambda x: np.asarray(x, float if x.dtype.kind == "f" else None), inputs)
            return self.function(*widened).astype(self.dtype)

    def _with_status(self, inputs: Any) -> tuple[np.ndarray, np.int32]:
        try:
            return self.one(inputs), np.int32(Status.OK)
        except (ValueError, RunError):
            return np.zeros(self.shape, self.dtype), np.int32(Status.NO_LONG_RUN)

    def check_derivative(self, first: bool) -> None:
        raise TypeError(self.no_derivative)

    def __call__(self, inputs: Any, mode: Mode) -> tuple[Array, Array]:
        types = jax.ShapeDtypeStruct(self.shape, self.dtype), jax.ShapeDtypeStruct((), np.int32)
        return jax.pure_callback(self._with_status, types, inputs, vmap_method="sequential")
