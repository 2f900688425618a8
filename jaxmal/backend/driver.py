"""All that is asked of NVIDIA's driver, through cuda-core. Only the `cuda` extra installs that."""

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmal.backend.compiler.gpu_kernel import BLOCK
from jaxmal.backend.compiler.instructions import UnsupportedError
from jaxmal.backend.ptx import as_ptx


@functools.cache
def _cuda() -> Any:
    import cuda.core

    return cuda.core


def require_gpu(device: Any) -> None:
    if "cuda" not in device.client.platform_version:
        raise UnsupportedError("the device is neither a CPU nor one of NVIDIA's")
    if os.environ.get("JAXMAL_GPU_KERNELS") != "1":
        raise UnsupportedError("JAXMAL_GPU_KERNELS is not 1")
    try:
        _cuda()
    except ImportError:
        raise UnsupportedError("cuda-core, of jaxmal's cuda extra, is not installed") from None


def device_address(array: Any) -> int:
    """Of a JAX array, or of a buffer that a callback gets."""
    return array.__cuda_array_interface__["data"][0]


@functools.lru_cache(128)
def _loaded(text: str) -> Any:
    return _cuda().ObjectCode.from_ptx(as_ptx(text).encode()).get_kernel("run")


@functools.cache
def _own_stream(ordinal: int) -> Any:
    return _cuda().Device(ordinal).create_stream()


@functools.cache
def pinned(count: int, owner: int) -> np.ndarray:
    """Doubles that a running kernel and Python can both reach. They are kept, since freeing them stalls the GPU."""
    buffer = _cuda().LegacyPinnedMemoryResource().allocate(8 * count)
    numbers: Any = (ctypes.c_double * count).from_address(int(buffer.handle))
    numbers.buffer = buffer
    return np.frombuffer(numbers)


class Stream:
    """One of JAX's, or without a `handle` our own. It makes its GPU the current one of this thread."""

    def __init__(self, ordinal: int, handle: int | None = None) -> None:
        self._device = _cuda().Device(ordinal)
        self._device.set_current()
        self._stream = _own_stream(ordinal) if handle is None else _cuda().Stream.from_handle(handle)

    @classmethod
    def of(cls, context: Any, buffer: Any) -> "Stream":
        """That of a `buffer_callback`."""
        return cls(buffer.__dlpack_device__()[1], context.stream)

    def copy(self, target: int, source: int, size: int) -> None:
        """Between any two addresses, on the host or on the GPU."""
        if size:
            buffer = _cuda().Buffer.from_handle
            buffer(target, size).copy_from(buffer(source, size), stream=self._stream)

    def capacity(self, text: str) -> int:
        """How many of a kernel's threads the GPU holds at once."""
        blocks = _loaded(text).occupancy.max_active_blocks_per_multiprocessor(BLOCK, 0)
        return BLOCK * blocks * self._device.properties.multiprocessor_count

    def launch(self, text: str, threads: int, arguments: Sequence[int]) -> None:
        """Each argument is 64 bits, of which a narrower parameter takes the first."""
        _cuda().launch(
            self._stream, _cuda().LaunchConfig(grid=threads // BLOCK, block=BLOCK), _loaded(text), *arguments
        )

    def wait(self) -> None:
        self._stream.sync()
