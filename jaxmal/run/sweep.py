"""A function of one parameter point, over a whole grid of them."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify, multihost_utils
from jaxtyping import Array, PRNGKeyArray

from jaxmal.core.checks import SWEEP_AXIS
from jaxmal.core.dataflow import equations_within
from jaxmal.core.fingerprints import Traced
from jaxmal.run.batch import runs_and_lanes
from jaxmal.run.chunks import chunk_size, compile_for, in_chunks, on_cpu, refuse_oversized, workers
from jaxmal.run.failures import spoil
from jaxmal.run.random import as_key
from jaxmal.run.shielding import shielded

if TYPE_CHECKING:
    import xarray

_MOST_POINTS = 2**31 - 1


def sweep(
    function: Callable[..., Any], axes: Mapping[str, Any], *, key: PRNGKeyArray | None = None
) -> "xarray.Dataset":
    """Evaluate `function(**point)` over the product of the named `axes`, on all cores, devices and processes.

    The function may call `solve`, `iterate`, `simulate` and any pure analysis. It returns a number, an array or a dict
    of them, which become the dataset's variables; a lone result is named `value`. The variable `ok` is false at the
    points where a run failed or a result is NaN; `attrs["failed"]` counts them.

    Args:
        axes: each keyword's values, along the first axis of a list or an array.
        key: if given, the function also gets a `key`, which depends only on this one and on the point's index.
    """
    import xarray  # Slow to import.

    from jaxmal.run.datasets import named_leaves, with_extra_axes

    values = _as_axes(axes, key)
    shape = tuple(map(len, values.values()))
    total = math.prod(shape)
    point = {
        name: jax.ShapeDtypeStruct(axis.shape[1:], jax.dtypes.canonicalize_dtype(axis.dtype))
        for name, axis in values.items()
    }
    seed = None if key is None else as_key(key)

    def one(point: dict[str, Array], index: Array, seed: Any) -> dict[str, Array]:
        keyed = {} if seed is None else {"key": jax.random.fold_in(seed, index)}
        return named_leaves(jax.tree.map(jnp.asarray, function(**point, **keyed)), "value")

    trace = jax.make_jaxpr(one, axis_env=[(SWEEP_AXIS, 1)], return_shape=True)
    traced, results = trace(point, jax.ShapeDtypeStruct((), np.int32), seed)
    if {"ok", *values} & set(results) or not results:
        raise ValueError(
            f"function returns {sorted(results)}, but needs to return something, named neither ok nor like an axis."
        )
    size = sum(result.size * result.dtype.itemsize for result in results.values()) + 1
    refuse_oversized(total * size, "Return less from the function, or sweep the axes in parts.")
    if total > _MOST_POINTS:
        raise ValueError(f"axes has {total:,} points, but the limit is {_MOST_POINTS:,}; sweep it in parts.")

    # Each process takes an equal share, padded with repeats of the last point.
    share = math.ceil(total / jax.process_count())
    first, chunk = share * jax.process_index(), chunk_size(share, _points_per_chunk(traced.jaxpr))
    # Keys travel as their data, which NumPy can hold.
    constants = [*traced.consts, *jax.tree.leaves(seed)]
    kinds = tuple(
        jax.random.key_impl(each) if jnp.issubdtype(each.dtype, jax.dtypes.prng_key) else None for each in constants
    )
    constants = [
        np.asarray(each if kind is None else jax.random.key_data(each))
        for each, kind in zip(constants, kinds, strict=True)
    ]

    def arguments(indices: np.ndarray) -> list[np.ndarray]:
        indices = np.minimum(first + indices, total - 1)
        positions = dict(zip(values, np.unravel_index(indices, shape), strict=True))
        return [
            *(values[name][positions[name]].astype(point[name].dtype) for name in sorted(values)),
            indices.astype(np.int32),
        ]

    shared = {device: jax.device_put(constants, device) for device in workers()}
    types = tuple(
        tuple((a.shape, a.dtype) for a in arrays) for arrays in (shared[workers()[0]], arguments(np.zeros(chunk, int)))
    )
    programs = {device: _compiled(Traced.of(traced.jaxpr), kinds, types, device) for device in shared}
    failures, leaves = in_chunks(
        lambda indices, device: programs[device](shared[device], arguments(indices)),
        programs[workers()[0]].out_info,
        share,
        chunk,
        "point",
    )
    found = {**dict(zip(sorted(results), leaves, strict=True)), "ok": ~failures}
    if jax.process_count() > 1:
        found = multihost_utils.process_allgather(found, tiled=True)

    variables = {
        name: with_extra_axes(name, tuple(values), array[:total].reshape(shape + array.shape[1:]))
        for name, array in found.items()
    }
    coordinates = {name: axis if axis.ndim == 1 else np.arange(len(axis)) for name, axis in values.items()}
    failed = total - np.count_nonzero(found["ok"][:total])
    if failed:
        warnings.warn(
            f"{failed:,} of {total:,} points failed; they have ok=False and NaN values.", RuntimeWarning, stacklevel=2
        )
    return xarray.Dataset(variables, coordinates, {"failed": int(failed)})


@functools.lru_cache(32)
def _compiled(traced: Traced, kinds: tuple[Any, ...], types: Any, device: Any) -> Any:
    """A chunk's program. It takes the jaxpr's constants and any key, then the points' values and indices."""
    count = len(traced.jaxpr.constvars)

    def one(shared: list[Array], own: list[Array]) -> tuple[Array, list[Array]]:
        shared = [
            each if kind is None else jax.random.wrap_key_data(each, impl=kind)
            for each, kind in zip(shared, kinds, strict=True)
        ]
        error, leaves = checkify.checkify(functools.partial(shielded, traced.jaxpr, shared[:count]))(
            *own, *shared[count:]
        )
        failed = jnp.array([leaf for leaf in jax.tree.leaves(error) if jnp.result_type(leaf).kind == "b"], bool).any()
        # A result with NaN already shows which of its runs failed. One without may be hiding the failure.
        marked = jnp.array([jnp.isnan(leaf).any() for leaf in leaves])
        return failed | marked.any(), [spoil(leaf, failed & ~own) for leaf, own in zip(leaves, marked, strict=True)]

    return compile_for(jax.vmap(one, (None, 0), axis_name=SWEEP_AXIS), device, *types)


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


def _points_per_chunk(jaxpr: Any) -> int:
    """Enough points to fill a few blocks of runs, within a budget for the arrays that each point makes."""
    varying, own = set(map(id, jaxpr.invars)), []
    for equation in jaxpr.eqns:
        if not varying.isdisjoint(map(id, equation.invars)):
            varying.update(map(id, equation.outvars))
            own.append(equation)
    every = list(equations_within(jaxpr.replace(eqns=own)))
    size = 8 * sum(getattr(variable.aval, "size", 1) for equation in every for variable in equation.outvars)
    by_memory = (2**27 if on_cpu() else 2**32) // max(size, 1)
    by_blocks = [2 * lanes // runs for runs, lanes in filter(None, map(runs_and_lanes, every))]
    return max(1, min(by_memory, *by_blocks, 2**14 if on_cpu() else 2**22))
