"""Compiling the analyses' inner loops quickly, and only once."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmal.analysis.rows import joined
from jaxmal.backend import Job, Mode, run_batch
from jaxmal.backend.machine import cores
from jaxmal.backend.native import vector_width
from jaxmal.core.axes import Whole, own_axes, record
from jaxmal.core.placement import by_size
from jaxmal.games.base import Game


@functools.cache
def _compiler_options() -> dict[str, Any]:
    """Compiling takes most of an analysis's time. XLA's older CPU emitters halve it, in the versions that have them."""
    options = {
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": min(os.cpu_count() or 1, 32),
    }
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def program(function: Callable[..., Any], static_argnums: Any = ()) -> Callable[..., Any]:
    """`jax.jit`, with options that only an outermost call may have."""
    jitted = functools.cache(
        lambda: jax.jit(function, static_argnums=static_argnums, compiler_options=_compiler_options())
    )

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        with by_size(arguments):
            return jitted()(*arguments)

    return call


def evaluation_cost(game: Game) -> int:
    """Roughly the operations that it takes to evaluate one policy."""
    return game.num_states**2 * (game.num_states + math.prod(game.num_actions))


@dataclasses.dataclass(frozen=True)
class _ForRows(Job):
    function: Callable[..., Any]

    unit: ClassVar[str] = "point"

    def __call__(self, inputs: tuple[Whole, "_Rows"], mode: Mode) -> tuple[Any, Array]:
        return self.function(*inputs[0].value, *inputs[1].value), jnp.int32(0)


@record
@dataclasses.dataclass(frozen=True)
class _Rows:
    value: Any = dataclasses.field(metadata=own_axes(lambda _, leaf: leaf.ndim - 1))


def for_rows(function: Callable[..., Any], shared: tuple[Any, ...], *arrays: Any) -> Any:
    """`function(*shared, *row)` for each row of the arrays, in NumPy. Each function is compiled once."""
    total = len(jax.tree.leaves(arrays)[0])
    if total < (least := cores() * vector_width()):
        # Fewer rows would take no less time, and would need code for other lanes.
        rows = np.minimum(np.arange(least), total - 1)
        arrays = jax.tree.map(lambda a: a[rows] if total else np.zeros((least, *a.shape[1:]), a.dtype), arrays)
    results = run_batch(_ForRows(function), (Whole(shared), _Rows(arrays)), on_host=True)[0]
    return jax.tree.map(lambda leaf: np.require(leaf[:total], requirements="W"), results)


def in_batches(function: Callable[..., Any], size: int, *arrays: Any) -> Any:
    """A program for arrays with one leading axis, called on `size` rows at a time so that it compiles once."""
    arrays = jax.tree.map(np.asarray, arrays)
    total = len(jax.tree.leaves(arrays)[0])

    def batch(first: int) -> Any:
        rows = np.minimum(np.arange(first, first + size), total - 1)
        return function(*jax.tree.map(lambda a: a[rows] if total else np.zeros((size, *a.shape[1:]), a.dtype), arrays))

    return jax.tree.map(lambda leaf: leaf[:total], joined(*map(batch, range(0, max(total, 1), size))))
