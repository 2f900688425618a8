"""Where concrete arrays live. Small ones stay on the host, so that a GPU's presence does not slow small jobs down."""

import contextlib
import functools
from typing import Any

import jax
import numpy as np

# From this many numbers on, checking them on the host takes longer than a dozen calls of a GPU.
_MANY = 2**17


@functools.cache
def _cpu() -> Any:
    """None if it is the only kind of device, or if JAX_PLATFORMS leaves it out."""
    with contextlib.suppress(RuntimeError):
        return None if jax.default_backend() == "cpu" else jax.local_devices(backend="cpu")[0]
    return None


def on_the_cpu() -> contextlib.AbstractContextManager[Any]:
    """Arrays that are made within are not committed to it, so JAX moves them to wherever they are used."""
    return jax.default_device(_cpu()) if _cpu() else contextlib.nullcontext()


def in_host_memory(arrays: Any) -> Any:
    """NumPy arrays as JAX's, without a copy."""
    with on_the_cpu(), jax.ensure_compile_time_eval():
        return jax.device_put(arrays, may_alias=True)


def by_size(tree: Any) -> contextlib.AbstractContextManager[Any]:
    """On the CPU, unless the tree has a large array."""
    return contextlib.nullcontext() if any(np.size(x) >= _MANY for x in jax.tree.leaves(tree)) else on_the_cpu()


def placed(array: np.ndarray) -> jax.Array:
    with by_size(array), jax.ensure_compile_time_eval():
        return jax.device_put(array)


def stays_on_gpu(array: Any) -> bool:
    return isinstance(array, jax.Array) and array.size >= _MANY and next(iter(array.devices())).platform != "cpu"
