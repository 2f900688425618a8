"""A sweep's finished chunks, in a Zarr store that xarray opens."""

import contextlib
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray
import zarr

from jaxmal.core.axes import Shape

VERSION = 1
_CHUNKS, _LEAST_POINTS, _MOST_BYTES = 128, 64, 2**27


def _chunk_shape(shape: Shape, point_bytes: int) -> Shape:
    """Whole last axes and a part of one more, so that a chunk's points are consecutive."""
    left, sizes = min(max(math.prod(shape) // _CHUNKS, _LEAST_POINTS), max(_MOST_BYTES // point_bytes, 1)), []
    for size in reversed(shape):
        sizes.append(max(min(left, size), 1))
        left //= size
    return tuple(sizes[::-1])


class Checkpoint:
    """`blank` is the dataset before any point is done, and `identity` has a digest of all that must stay the same."""

    def __init__(self, path: str | os.PathLike[str], blank: xarray.Dataset, identity: dict[str, str]) -> None:
        path, self.shape = Path(path), blank.ok.shape
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            _create(path, blank, identity)
        found: Any = {}
        with contextlib.suppress(OSError, ValueError):
            found = zarr.open_group(path, mode="r").attrs
        if found.get("jaxmal_sweep") != VERSION:
            raise ValueError(
                f"checkpoint is {path}, which is no store of a sweep, in version {VERSION}. Choose another."
            )
        for part, digest in identity.items():
            if found.get(part) != digest:
                raise ValueError(f"The store {path} is from a sweep with {_OTHER[part]}. Choose another, or delete it.")
        group = zarr.open_group(path, mode="r+")
        # `done` is last, so that it never speaks for a chunk that was cut short.
        self.arrays: dict[str, Any] = {str(name): group[str(name)] for name in [*blank.data_vars, "done"]}

    def chunks(self) -> Iterator[np.ndarray]:
        """The indices of each one's points."""
        sizes = self.arrays["done"].chunks
        for corner in np.ndindex(*(-(-whole // size) for whole, size in zip(self.shape, sizes, strict=True))):
            first = np.multiply(corner, sizes)
            count = np.minimum(sizes, self.shape - first).prod()
            yield (np.ravel_multi_index(tuple(first), self.shape) + np.arange(count)).astype(np.int32)

    def _region(self, indices: np.ndarray) -> tuple[slice, ...]:
        return tuple(slice(int(first), int(last) + 1) for first, last in np.unravel_index(indices[[0, -1]], self.shape))

    def read(self, indices: np.ndarray) -> dict[str, np.ndarray] | None:
        if not self.arrays["done"][region := self._region(indices)].all():
            return None
        parts = {name: array[region] for name, array in self.arrays.items() if name != "done"}
        return {name: part.reshape(len(indices), *part.shape[len(region) :]) for name, part in parts.items()}

    def write(self, indices: np.ndarray, results: dict[str, np.ndarray]) -> None:
        region, results = self._region(indices), results | {"done": np.ones(len(indices), bool)}
        shape = tuple(part.stop - part.start for part in region)
        for name, array in self.arrays.items():
            array[region] = results[name].reshape(shape + results[name].shape[1:])


_OTHER = {
    "axes": "other axes",
    "key": "another key",
    "function": "another function, other values in it, another precision or another version of the libraries",
}


def _create(path: Path, blank: xarray.Dataset, identity: dict[str, str]) -> None:
    """It is built aside and then renamed, so it is there whole or not at all."""
    if "done" in blank.variables or any("/" in str(name) for name in blank.variables):
        raise ValueError("With a checkpoint, no axis or result may be named done, or have a slash in its name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, rank = Path(tempfile.mkdtemp(prefix=f".{path.name}.", dir=path.parent)), blank.ok.ndim
    try:
        blank.coords.to_dataset().assign_attrs(jaxmal_sweep=VERSION, **identity).to_zarr(
            draft / "store", zarr_format=3, consolidated=False
        )
        group, sizes = zarr.open_group(draft / "store"), _chunk_shape(blank.ok.shape, blank.nbytes // blank.ok.size)
        for name, each in [*blank.data_vars.items(), ("done", blank.ok)]:
            chunks = sizes + tuple(max(size, 1) for size in each.shape[rank:])
            options: Any = {"dimension_names": each.dims, "fill_value": np.nan if each.dtype.kind in "fc" else 0}
            group.create_array(str(name), shape=each.shape, dtype=each.dtype, chunks=chunks, **options)
        with contextlib.suppress(OSError):  # Another process was first.
            (draft / "store").rename(path)
    finally:
        shutil.rmtree(draft)
