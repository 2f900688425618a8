"""Analyses that enumerate work in float64, whatever JAX's setting, and answer in the caller's precision."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxmal.analysis.programs import counting_steps
from jaxmal.core.checks import is_traced, real_dtype
from jaxmal.core.placement import on_the_cpu
from jaxmal.games.base import Game
from jaxmal.learners.rule import Rule

_DENOMINATORS = np.array([*range(1, 101), 1e3, 1e4])
_MOST_RECOVERED = 20_000


def _as_meant(array: Any) -> Any:
    """A float32 that is the rounding of a simple fraction becomes that fraction, so that ties stay ties."""
    if not eqx.is_inexact_array(array) or array.dtype == np.float64:
        return array
    single = np.asarray(array)
    if single.size > _MOST_RECOVERED:
        return jax.device_put(single.astype(float))
    exact = single.astype(float)[..., None]
    candidates = np.concatenate([np.round(exact * _DENOMINATORS) / _DENOMINATORS, exact], -1)
    simplest = (candidates.astype(single.dtype) == single[..., None]).argmax(-1, keepdims=True)
    return jax.device_put(np.take_along_axis(candidates, simplest, -1)[..., 0])


def widened(tree: Any) -> Any:
    """The games and rules in a pytree, in float64."""

    def is_model(node: Any) -> bool:
        return isinstance(node, Game | Rule)

    return jax.tree.map(lambda node: jax.tree.map(_as_meant, node) if is_model(node) else node, tree, is_leaf=is_model)


def _narrowed(value: Any, dtype: np.dtype) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        kinds = {"f": dtype, "c": np.result_type(dtype, np.complex64)}
        return np.asarray(value, kinds.get(value.dtype.kind))
    if type(value) in (tuple, list):
        return type(value)(_narrowed(each, dtype) for each in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, eqx.Module | type):
        return dataclasses.replace(value, **{name: _narrowed(each, dtype) for name, each in vars(value).items()})
    return value


def in_float64[**Arguments, Result](analysis: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(analysis)
    def wrapped(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if is_traced((arguments, options)):
            raise TypeError(
                f"{analysis.__name__} returns a list of unknown length, so it cannot run under jit, vmap, grad or "
                "sweep. Call it in a Python loop; find_rest_point, nearest_boundary, lyapunov_exponents and regret can "
                "be transformed."
            )
        dtype = real_dtype()
        # Their many small steps would each wait for a GPU.
        with jax.enable_x64(True), on_the_cpu(), counting_steps():
            return _narrowed(analysis(*widened(arguments), **widened(options)), dtype)

    return wrapped
