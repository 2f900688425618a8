"""Conversion and validation of users' numbers.

A condition is written once, as a `Requirement`. On concrete values it raises; on traced values it fails the run.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from jaxmal.core.placement import placed, stays_on_gpu

# Wide enough for probabilities that were rounded to float32, narrow enough to catch 0.333.
SUM_TOLERANCE = 1e-5


type Numbers = ArrayLike | Sequence[Numbers] | range


class Requirement(NamedTuple):
    name: str
    values: Any
    holds: Any
    need: str


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def on_host(array: Any) -> Any:
    """A NumPy view, so that checking concrete values compiles nothing. Many numbers on a GPU are checked there."""
    return array if isinstance(array, jax.core.Tracer) or stays_on_gpu(array) else np.asarray(array)


def real_dtype() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.float64)


def as_real(name: str, value: Any) -> Float[Array, "..."]:
    """`value` as a JAX array in the current precision."""
    array = as_numbers(name, value)
    return array if isinstance(array, jax.Array) else placed(array)


def as_numbers(name: str, value: Any) -> Any:
    """Like `as_real`, but values on the host stay there, which is faster for ones that are used once."""
    if isinstance(value, jax.Array) and value.dtype == real_dtype() and not value.weak_type:
        return value
    if isinstance(value, jax.Array | list | tuple) and is_traced(value):
        return jnp.asarray(value, real_dtype())
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths; it needs to be a rectangular array.") from error
    if array.dtype.kind == "O" and all(hasattr(entry, "__float__") for entry in array.flat):
        array = array.astype(float)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} needs to hold real numbers, but is {value!r:.80}.")
    return array.astype(real_dtype())


class TooLargeError(ValueError):
    """A problem is past a size limit."""


def as_count(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """A whole number known before tracing. Floats such as 1e5 are accepted."""
    if is_traced(value):
        raise TypeError(f"{name} sets the shape of the result, so it cannot be traced; mark it static.")
    try:
        count = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r:.80}, but needs to be a whole number.") from None
    if count < least:
        raise ValueError(f"{name} is {count}, but needs to be at least {least}.")
    if most is not None and count > most:
        raise ValueError(f"{name} is {count:,}, but the limit here is {most:,}.")
    return count


def count_of(name: str, least: int = 1, most: int | None = None) -> Callable[[int], int]:
    """`as_count`, for a field's converter. Its annotation shows in the class's signature."""

    def convert(value: int) -> int:
        return as_count(name, value, least, most)

    return convert


def finite(name: str, values: Any) -> Requirement:
    values = on_host(values)
    return Requirement(name, values, abs(values) < np.inf, "needs to be a finite number")


def within(name: str, values: Any, low: float, high: float, need: str = "") -> Requirement:
    values = on_host(values)
    return Requirement(name, values, (values >= low) & (values <= high), need or f"needs to lie in [{low}, {high}]")


def positive(name: str, values: Any) -> Requirement:
    values = on_host(values)
    return Requirement(name, values, (values > 0) & (values < np.inf), "needs to be positive and finite")


def whole_number(name: str, values: Any) -> Requirement:
    values = on_host(values)
    return Requirement(name, values, (values >= 1) & (values % 1 == 0), "needs to be a whole number from 1")


def index_below(name: str, values: Any, count: int) -> Requirement:
    values = on_host(values)
    holds = (values >= 0) & (values < count) & (values % 1 == 0)
    return Requirement(name, values, holds, f"needs to be an index below {count}")


def discount_factor(name: str, values: Any) -> Requirement:
    values = on_host(values)
    return Requirement(name, values, (values >= 0) & (values < 1), "needs to lie in [0, 1)")


def distribution(name: str, values: Any) -> Iterator[Requirement]:
    """The last axis holds probabilities."""
    yield within(name, values, 0, 1 + SUM_TOLERANCE, "needs to be a probability, between 0 and 1")
    total = on_host(values).sum(-1)
    need = "needs to be 1; divide the probabilities by their sum over the last axis"
    yield Requirement(f"the sum of {name}", total, abs(total - 1) <= SUM_TOLERANCE, need)


def enforce(requirements: Iterable[Requirement]) -> None:
    """Raise for the first concrete value that breaks a requirement."""
    for name, values, holds, need in requirements:
        if not isinstance(holds, jax.core.Tracer) and not holds.all():
            index = tuple(np.argwhere(~np.asarray(holds))[0].tolist())
            found = np.broadcast_to(values, np.shape(holds))[index]
            raise ValueError(f"{name}{list(index) or ''} is {found:.7g}, but {need}.")


def satisfied(requirements: Iterable[Requirement]) -> Bool[Array, ""]:
    return jnp.array([jnp.all(requirement.holds) for requirement in requirements], bool).all()
