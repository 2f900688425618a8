"""Users' functions as pytrees, so that they pass through `jit`, `vmap` and `grad`."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxmal.core.axes import Module, flatten, own_axes
from jaxmal.core.checks import is_traced


class Closure(Module):
    """A function, with any traced values that it closes over as leaves."""

    function: Callable[..., Any] = eqx.field(static=True)
    captured: list[Any] = eqx.field(metadata=own_axes(lambda _, leaf: leaf.ndim))

    def __call__(self, argument: Any) -> Any:
        return self.function(self.captured, argument) if self.captured else self.function(argument)

    @classmethod
    def of(cls, function: Callable[[Any], Any], example: Any) -> "Closure":
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(example)
        if not is_traced(closed.consts):
            return cls(function, [])
        jaxpr, structure = closed.jaxpr, flatten(shapes)[1]

        def converted(captured: list[Any], argument: Any) -> Any:
            return structure.unflatten(jaxpr_as_fun(ClosedJaxpr(jaxpr, captured))(*jax.tree.leaves(argument)))

        return cls(converted, list(closed.consts))
