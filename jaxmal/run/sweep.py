"""A function of one parameter point, over a whole grid of them."""

__lazy_modules__ = ["jaxmal.run.checkpoints", "jaxmal.run.datasets", "xarray"]

import dataclasses
import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import xarray
from jax._src import distributed
from jax.experimental import multihost_utils
from jaxtyping import Array, PRNGKeyArray

from jaxmal.backend import Job, Mode, run_batch, with_failure
from jaxmal.backend.machine import refuse_oversized
from jaxmal.backend.threads import progress
from jaxmal.core.axes import Whole
from jaxmal.core.checks import real_dtype
from jaxmal.core.fingerprints import Traced, digest, is_key
from jaxmal.core.tables import row
from jaxmal.run.checkpoints import Checkpoint
from jaxmal.run.datasets import named_leaves, with_extra_axes
from jaxmal.run.play.random import as_key

type Results = dict[str, np.ndarray]

_MOST_POINTS = 2**31 - 1
_SWEEPS, _PATIENCE_MS = itertools.count(), 1000 * 86_400 * 365


def sweep(
    function: Callable[..., Any],
    axes: Mapping[str, Any],
    *,
    key: PRNGKeyArray | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> "xarray.Dataset":
    """Evaluate `function(**point)` over the product of the named `axes`, on all cores, devices and processes.

    The function may call `solve`, `iterate`, `simulate` and any pure analysis. It returns a number, an array or a dict
    of them, which become the dataset's variables; a lone result is named `value`. The variable `ok` is false at the
    points where a run failed or a result is NaN; `attrs["failed"]` counts them.

    Args:
        axes: each keyword's values, along the first axis of a list or an array.
        key: if given, the function also gets a `key`, which depends only on this one and on the point's index.
        checkpoint: a folder that keeps finished chunks, as a Zarr store. The same call goes on from there.

    Returns:
        An xarray `Dataset`.

    Examples:
        >>> print(jm.sweep(lambda a, b: a * b, {"a": [1.0, 2.0], "b": [3.0, 4.0]}).value.values)
        [[3. 4.]
         [6. 8.]]
    """
    values = _as_axes(axes, key)
    shape = tuple(map(len, values.values()))
    total = math.prod(shape)
    seed = None if key is None else as_key(key)

    def one(index: Array, values: dict[str, Array]) -> dict[str, Array]:
        strides = dict(zip(axes, (math.prod(shape[axis + 1 :]) for axis in range(len(shape))), strict=True))
        point = {
            name: row(axis, jax.lax.rem(jax.lax.div(index, np.int32(strides[name])), np.int32(len(axis))))
            for name, axis in values.items()
        }
        keyed = {} if seed is None else {"key": jax.random.fold_in(seed, index)}
        return named_leaves(jax.tree.map(jnp.asarray, function(**point, **keyed)), "value")

    if total > _MOST_POINTS:
        raise ValueError(f"axes has {total:,} points, but the limit is {_MOST_POINTS:,}; sweep it in parts.")
    traced, constants = Traced.of(one, np.int32(0), values, lifts=lambda _: True)
    results = traced.results
    if {"ok", *values} & set(results) or not results:
        raise ValueError(
            f"function returns {sorted(results)}, but needs to return something, named neither ok nor like an axis."
        )
    size = sum(result.size * result.dtype.itemsize for result in results.values()) + 1
    refuse_oversized(total * size, "Return less from the function, or sweep the axes in parts.")

    identity = {
        "axes": digest(tuple(values.items())),
        "key": digest(None if seed is None else jax.random.key_data(seed)),
    }
    # Keys travel as their data, which NumPy can hold.
    kinds = tuple(jax.random.key_impl(each) if is_key(each) else None for each in constants)
    constants = [jax.random.key_data(each) if is_key(each) else each for each in constants]
    job, types = _Point(traced, kinds, dtype=real_dtype()), {**results, "ok": np.zeros((), bool)}

    def compute(indices: np.ndarray) -> dict[str, np.ndarray]:
        found = run_batch(job, (indices, Whole(values), Whole(constants)), on_host=True)[0]
        return {name: np.asarray(found[name]) for name in types}

    def dataset(arrays: dict[str, np.ndarray]) -> xarray.Dataset:
        shaped = {name: array.reshape(shape + array.shape[1:]) for name, array in arrays.items()}
        variables = {name: with_extra_axes(name, tuple(values), array) for name, array in shaped.items()}
        return xarray.Dataset(variables, {name: x if x.ndim == 1 else np.arange(len(x)) for name, x in values.items()})

    if checkpoint is None:
        chunks = np.array_split(np.arange(total, dtype=np.int32), min(jax.process_count(), total))
    else:
        blank = {name: np.broadcast_to(np.zeros((), x.dtype), (total, *x.shape)) for name, x in types.items()}
        store = Checkpoint(checkpoint, dataset(blank), identity | {"function": traced.digest(constants)})
        chunks, compute = list(store.chunks()), functools.partial(_unless_stored, store, compute)
    found = _over_processes(compute, chunks, types)
    failed = total - np.count_nonzero(found["ok"])
    if failed:
        warnings.warn(
            f"{failed:,} of {total:,} points failed; they have ok=False and NaN values.", RuntimeWarning, stacklevel=2
        )
    return dataset(found).assign_attrs(failed=int(failed))


def _unless_stored(store: "Checkpoint", compute: Callable[[np.ndarray], Results], indices: np.ndarray) -> Results:
    if (found := store.read(indices)) is None:
        store.write(indices, found := compute(indices))
    return found


def _over_processes(compute: Callable[[np.ndarray], Results], chunks: list[np.ndarray], types: Any) -> Results:
    """Each takes its share of the chunks, and all get all results."""
    if len(chunks) == (count := jax.process_count()) == 1:
        return compute(chunks[0])
    shares = [np.concatenate([chunks[0][:0], *chunks[rank::count]]) for rank in range(count)]
    longest, filled = max(map(len, shares)), 0
    own = {name: np.zeros((longest, *each.shape), each.dtype) for name, each in types.items()}
    with progress("point", len(shares[jax.process_index()])) as bar:
        for indices in chunks[jax.process_index() :: count]:
            for name, part in compute(indices).items():
                own[name][filled : filled + len(indices)] = part
            filled += len(indices)
            bar.update(len(indices))
    if count == 1:
        return own
    # A collective gives up on a process that is half a minute late. JAX has no public barrier without that limit.
    distributed.global_state.client.wait_at_barrier(f"jaxmal.sweep {next(_SWEEPS)}", _PATIENCE_MS)  # type: ignore[union-attr]
    places = np.empty(sum(map(len, shares)), int)
    for rank, share in enumerate(shares):
        places[share] = rank * longest + np.arange(len(share))
    return {name: each[places] for name, each in multihost_utils.process_allgather(own, tiled=True).items()}


@dataclasses.dataclass(frozen=True)
class _Point(Job):
    traced: Traced
    kinds: tuple[Any, ...]

    unit: ClassVar[str] = "point"

    def __call__(self, inputs: tuple[Array, Whole, Whole], mode: Mode) -> tuple[dict[str, Array], Array]:
        index, values, constants = inputs
        pairs = zip(constants.value, self.kinds, strict=True)
        closed = self.traced.closed(
            [each if kind is None else jax.random.wrap_key_data(each, impl=kind) for each, kind in pairs]
        )
        leaves, failed = with_failure(closed, index, *jax.tree.leaves(values))
        # A result with NaN already shows which of its runs failed. One without may be hiding the failure.
        marked = jnp.array([jnp.isnan(leaf).any() for leaf in leaves])
        leaves = [
            jnp.where(failed & ~own, np.nan, leaf) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf
            for leaf, own in zip(leaves, marked, strict=True)
        ]
        return {**self.traced.structure.unflatten(leaves), "ok": ~(failed | marked.any())}, jnp.int32(0)


def _as_axes(axes: Any, key: Any) -> dict[str, np.ndarray]:
    if not isinstance(axes, Mapping) or not axes or not all(isinstance(name, str) for name in axes):
        raise TypeError(
            f"axes is {axes!r:.60}, but needs to be a dict of names and values, as in {{'rate': [0.1, 0.2]}}."
        )
    if key is not None and "key" in axes:
        raise ValueError("axes has one named key, which clashes with the key that each point gets; rename it.")
    values = {name: np.asarray(axis) for name, axis in axes.items()}
    for name, axis in values.items():
        if axis.ndim == 0 or axis.size == 0 or axis.dtype.kind not in "biuf":
            raise ValueError(
                f"axes[{name!r}] is {axes[name]!r:.60}, but needs to be a non-empty list of numbers or arrays."
            )
        if axis.dtype.kind in "iu" and (axis != axis.astype(jax.dtypes.canonicalize_dtype(axis.dtype))).any():
            raise ValueError(f"axes[{name!r}] has integers too large for 32 bits; pass them as floats.")
    return values
