"""Users' functions as pytrees, so that they pass through `jit`, `vmap` and `grad`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxmal.core.axes import Module, own_axes
from jaxmal.core.checks import is_traced
from jaxmal.core.fingerprints import Traced


@dataclasses.dataclass(frozen=True)
class _Source:
    """All are equal, since it is the trace that tells functions apart."""

    function: Callable[[Any], Any] = dataclasses.field(compare=False)


class Closure(Module):
    """A function of real arrays as it was when traced, with any traced values that it closes over as leaves."""

    source: _Source = eqx.field(static=True)
    traced: Traced = eqx.field(static=True, repr=False)
    captured: list[Any] = eqx.field(metadata=own_axes(lambda _, leaf: leaf.ndim))

    def __call__(self, argument: Any) -> Any:
        return self.traced(self.captured, argument)

    @classmethod
    def of(cls, function: Callable[[Any], Any], example: Any, dtype: Any = np.float64) -> "Closure":
        """`example` has the types of the argument's leaves, where a number stands for a scalar of `dtype`."""
        with jax.enable_x64(dtype == np.float64):
            example = jax.tree.map(
                lambda leaf: leaf if hasattr(leaf, "dtype") else jax.ShapeDtypeStruct((), dtype), example
            )
            return cls(_Source(function), *Traced.of(function, example, lifts=is_traced))

    def renewed(self, example: Any, dtype: Any) -> "Closure":
        """With the present values of the variables that it reads. Traced ones have been passed on as leaves since."""
        return self if self.captured else self.of(self.source.function, example, dtype)
