"""NumPy code for one problem, over a batch and under `jit`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmal.backend import as_arrays
from jaxmal.core.axes import Shape, batch_shape, batch_shapes, flatten, over_batch
from jaxmal.core.checks import is_traced, real_dtype
from jaxmal.core.derivatives import without_derivative


def on_host_for_each(function: Callable[..., np.ndarray], shape: Shape, inputs: Any, no_derivative: str) -> Any:
    """`function(*inputs)`, which computes in float64 and returns an array of `shape`."""
    dtype = real_dtype()

    def one(*inputs: Any) -> np.ndarray:
        with jax.enable_x64(True):
            return function(
                *jax.tree.map(lambda x: np.asarray(x, float if x.dtype.kind == "f" else None), inputs)
            ).astype(dtype)

    if is_traced(inputs):
        result = jax.ShapeDtypeStruct(shape, dtype)
        return over_batch(
            lambda *own: jax.pure_callback(one, result, *own, vmap_method="sequential"),
            *without_derivative(inputs, no_derivative),
        )
    (leaves, structure), batch = flatten(inputs), batch_shape(inputs)
    leaves = [
        np.broadcast_to(x, batch + x.shape[len(own) :]) for x, own in zip(leaves, batch_shapes(inputs), strict=True)
    ]
    results = [one(*structure.unflatten(x[index] for x in leaves)) for index in np.ndindex(batch)]
    return as_arrays(np.reshape(results, batch + shape))
