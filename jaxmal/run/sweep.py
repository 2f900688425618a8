"""A function of one parameter point, over a whole grid of them."""

__lazy_modules__ = ["jaxmal.run.datasets", "xarray"]

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import xarray
from jax.experimental import checkify, multihost_utils
from jaxtyping import Array, PRNGKeyArray

from jaxmal.backend import Job, Mode, run_batch
from jaxmal.backend.machine import refuse_oversized
from jaxmal.core.axes import Whole
from jaxmal.core.checks import WITHIN_SWEEP, real_dtype
from jaxmal.core.fingerprints import Traced, is_key
from jaxmal.core.tables import row
from jaxmal.run.datasets import named_leaves, with_extra_axes
from jaxmal.run.play.random import as_key
from jaxmal.run.shielding import shielded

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
    traced, constants = Traced.of(one, np.int32(0), values, lifts=lambda _: True, axis_env=WITHIN_SWEEP)
    results = traced.results
    if {"ok", *values} & set(results) or not results:
        raise ValueError(
            f"function returns {sorted(results)}, but needs to return something, named neither ok nor like an axis."
        )
    size = sum(result.size * result.dtype.itemsize for result in results.values()) + 1
    refuse_oversized(total * size, "Return less from the function, or sweep the axes in parts.")

    # Each process takes an equal share, padded with repeats of the last point.
    share = math.ceil(total / jax.process_count())
    indices = np.minimum(share * jax.process_index() + np.arange(share), total - 1).astype(np.int32)
    # Keys travel as their data, which NumPy can hold.
    kinds = tuple(jax.random.key_impl(each) if is_key(each) else None for each in constants)
    constants = [jax.random.key_data(each) if is_key(each) else each for each in constants]
    job = _Point(traced, kinds, dtype=real_dtype())
    found = run_batch(job, (indices, Whole(values), Whole(constants)), on_host=True)[0]
    found = {name: np.asarray(found[name]) for name in [*results, "ok"]}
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
        error, leaves = checkify.checkify(functools.partial(shielded, closed.jaxpr, closed.consts))(
            index, *jax.tree.leaves(values)
        )
        failed = jnp.array([leaf for leaf in jax.tree.leaves(error) if jnp.result_type(leaf).kind == "b"], bool).any()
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
