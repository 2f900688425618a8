"""Compiling the analyses' inner loops quickly, and only once."""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmal.backend import Job, Mode, run_batch
from jaxmal.backend.threads import progress
from jaxmal.core.axes import Whole, own_axes, pytree
from jaxmal.core.placement import by_size
from jaxmal.games.base import Game

_BAR: contextvars.ContextVar[Any] = contextvars.ContextVar("bar", default=None)


@contextlib.contextmanager
def counting_steps() -> Iterator[None]:
    """A progress bar that counts the calls of compiled code."""
    with progress("step") as bar:
        token = _BAR.set(bar)
        try:
            yield
        finally:
            _BAR.reset(token)


def _count_step() -> None:
    if (bar := _BAR.get()) is not None:
        bar.update()


def on_xla(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for an outermost call whose time goes into large matrices, for which XLA has LAPACK."""
    jitted = jax.jit(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        _count_step()
        with by_size(arguments):
            return jitted(*arguments)

    return call


def evaluation_cost(game: Game) -> int:
    """Roughly the operations that it takes to evaluate one policy."""
    if not game.has_table:
        return sum(leaf.size for leaf in jax.tree.leaves(game)) // math.prod(game.batch_shape) + sum(game.num_actions)
    return game.num_states**2 * (game.num_states + math.prod(game.num_actions))


@dataclasses.dataclass(frozen=True)
class _ForRows(Job):
    function: Callable[..., Any]

    unit: ClassVar[str] = "point"
    one_kernel: ClassVar[bool] = True
    compact: ClassVar[bool] = True

    def __call__(self, inputs: tuple[Whole, "_Stacked"], mode: Mode) -> tuple[Any, Array]:
        return self.function(*inputs[0].value, *inputs[1].value), jnp.int32(0)


@pytree
@dataclasses.dataclass(frozen=True)
class _Stacked:
    value: Any = dataclasses.field(metadata=own_axes(lambda _, leaf: leaf.ndim - 1))


def for_rows(function: Callable[..., Any], shared: tuple[Any, ...], *arrays: Any) -> Any:
    """`function(*shared, *row)` for each row of the arrays, in NumPy. Each function is compiled once."""
    total = len(jax.tree.leaves(arrays)[0])
    if total < 2:  # A single row would get code of its own.
        arrays = jax.tree.map(lambda array: np.resize(array, (2, *array.shape[1:])), arrays)
    return jax.tree.map(lambda leaf: leaf[:total], _run(function, shared, arrays))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `jax.jit`, in native code and with results in NumPy."""
    return lambda *arguments: _run(function, arguments, ())


def _run(function: Callable[..., Any], shared: tuple[Any, ...], arrays: Any) -> Any:
    _count_step()
    results = run_batch(_ForRows(function), (Whole(shared), _Stacked(arrays)), on_host=True)[0]
    return jax.tree.map(lambda leaf: np.require(leaf, requirements="W"), results)
