"""The devices, cores and memory at hand."""

import ctypes
import functools
import math
import os
from typing import Any

import jax
import numpy as np
import psutil

from jaxmal.core.axes import Shape

HOST_MEMORY = psutil.virtual_memory().total


class ResultTooLargeError(ValueError, MemoryError):
    """A result would not fit in memory."""


def refuse_oversized(size: int, way_out: str, on_device: bool = False) -> None:
    """Results that are too many for a GPU gather on the host, unless they are part of a computation `on_device`."""
    limit = memory_of(devices()[0]) if on_device else HOST_MEMORY
    if size > limit:
        raise ResultTooLargeError(
            f"The result would take {size / 1e9:,.1f} GB, but there are {limit / 1e9:,.1f} GB. {way_out}"
        )


@functools.cache
def memory_of(device: Any) -> int:
    return (device.memory_stats() or {}).get("bytes_limit") or HOST_MEMORY


def devices() -> list[Any]:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def on_cpu() -> bool:
    return devices()[0].platform == "cpu"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def aligned_empty(shape: Shape, dtype: Any) -> np.ndarray:
    """An array that starts on a cache line, which JAX adopts without a copy."""
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, buffer, -address_of(buffer) % 64)


def address_of(array: np.ndarray) -> int:
    """The first way is three times as fast, but only for arrays that may be written."""
    return (
        ctypes.addressof(ctypes.c_char.from_buffer(array.data))
        if array.flags.writeable and array.size
        else array.ctypes.data
    )
