"""Keeps open-ended loops from a sweep's `checkify`, which fails on them under `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Literal

from jaxmal.core.dataflow import equations_within


def hidden(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of arrays, as a `custom_vmap`, into which `checkify` does not look."""

    def mapped(_size: int, batched: Any, *leaves: Any) -> Any:
        result = hidden(jax.vmap(function, [0 if each else None for each in batched]))(*leaves)
        return result, jax.tree.map(lambda _: True, result)

    wrapped = jax.custom_batching.custom_vmap(function)
    wrapped.def_vmap(mapped)
    return wrapped


def _positional(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*operands)


def shielded(jaxpr: Any, constants: Any, *arguments: Any) -> list[Any]:
    """A jaxpr's results, with each equation that has such a loop and no check hidden."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        names = {inner.primitive.name for inner in equations_within(jaxpr.replace(eqns=[equation]))}
        apply: Callable[..., Any] = functools.partial(primitive.bind, **primitive.get_bind_params(params))
        if "while" in names and "check" not in names:
            apply = hidden(_positional(apply))
        elif "while" in names and primitive.name == "jit":
            apply = functools.partial(shielded, params["jaxpr"].jaxpr, params["jaxpr"].consts)
        results = apply(*map(read, equation.invars))
        values.update(zip(equation.outvars, results if primitive.multiple_results else [results], strict=True))
    return list(map(read, jaxpr.outvars))
