"""Users' functions, known by what they compute.

A cache keyed on the function itself would miss a change in the variables that it reads, and would not recognise an
equal lambda.
"""

import dataclasses
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from jaxmal.core.axes import flatten
from jaxmal.core.dataflow import needed

_LIBRARIES = [f"{folder}{os.sep}" for folder in (Path(jax.__file__).parent, Path(__file__).parent.parent)]


def in_full_precision() -> Any:
    """A context for tracing. A GPU would otherwise round the factors of a float32 product to 11 bits."""
    return jax.default_matmul_precision("highest")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Traced:
    """A function as it was when traced. It equals any other with the same operations and constants."""

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    # With None for those that are passed in again on each call.
    constants: tuple[Any, ...] = dataclasses.field(compare=False, repr=False)
    structure: Any = dataclasses.field(repr=False)
    fingerprint: Any = dataclasses.field(repr=False)

    @classmethod
    def of(
        cls, function: Callable[..., Any], *examples: Any, lifts: Callable[[Any], bool]
    ) -> tuple["Traced", list[Any]]:
        """Also the arrays that it closes over and that `lifts` picks. Their values are not part of it."""
        # JAX remembers the trace of a function that it has seen, so it gets a new one.
        trace = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)
        with in_full_precision():
            closed, shapes = trace(*examples)
        kept = tuple(None if lifts(each) else each for each in closed.consts)
        fingerprint = _of_jaxpr(closed.jaxpr), tuple(None if each is None else _of_array(each) for each in kept)
        return cls(closed.jaxpr, kept, flatten(shapes)[1], _Hashed(fingerprint)), list(filter(lifts, closed.consts))

    def closed(self, lifted: Sequence[Any]) -> Any:
        remaining, pairs = iter(lifted), zip(self.constants, self.jaxpr.constvars, strict=True)
        return ClosedJaxpr(self.jaxpr, [_like(next(remaining), var) if kept is None else kept for kept, var in pairs])

    @property
    def results(self) -> Any:
        return self.structure.unflatten(atom.aval for atom in self.jaxpr.outvars)

    def digest(self, lifted: Sequence[Any]) -> str:
        """The same in every process that traces the same function, with the same values."""
        return digest((self.structure, self.fingerprint, tuple(map(_of_array, lifted))))

    def reads(self, index: int) -> bool:
        """Whether the results depend on one of the arguments' leaves."""
        atoms = [*self.jaxpr.outvars, *(atom for equation in needed(self.jaxpr) for atom in equation.invars)]
        return any(atom is self.jaxpr.invars[index] for atom in atoms)

    def __call__(self, lifted: Sequence[Any], *arguments: Any) -> Any:
        with jax.enable_x64(True):  # Its types are settled, and must not be narrowed.
            leaves = map(_like, jax.tree.leaves(arguments), self.jaxpr.invars)
            return self.structure.unflatten(jaxpr_as_fun(self.closed(lifted))(*leaves))


class _Hashed(tuple[Any, ...]):
    """Hashing a long fingerprint again on each look-up would take most of a small call's time."""

    def __hash__(self) -> int:
        return vars(self).get("hash") or vars(self).setdefault("hash", super().__hash__())


def digest(value: Any) -> str:
    """Of nested tuples, arrays, programs, and whatever else its `repr` identifies."""
    if hasattr(value, "jaxpr"):
        value = _of_parameter(value if hasattr(value, "eqns") else value.jaxpr)
    if isinstance(value, np.ndarray | jax.Array):
        value = _of_array(value)
    # Addresses and folders differ between processes.
    text = "".join(map(digest, value)) if isinstance(value, tuple) else repr(value)
    text = text if isinstance(value, tuple | bytes) else re.sub(r" at (0x\w+|\S*[/\\])", "", text)
    return hashlib.sha256(text.encode()).hexdigest()


def is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _like(array: Any, variable: Any) -> Any:
    return array if jnp.result_type(array) == variable.aval.dtype else jnp.asarray(array, variable.aval.dtype)


def _of_array(value: Any) -> Any:
    array = np.asarray(jax.random.key_data(value) if hasattr(value, "dtype") and is_key(value) else value)
    return array.shape, array.dtype, hashlib.sha1(array.tobytes()).digest() if array.ndim else array.tobytes()


def _of_parameter(value: Any) -> Any:
    if hasattr(value, "eqns"):
        return _of_jaxpr(getattr(value, "jaxpr", value)), tuple(map(_of_array, getattr(value, "consts", ())))
    return tuple(map(_of_parameter, value)) if isinstance(value, tuple) else value


def _of_jaxpr(jaxpr: Any) -> Any:
    numbers: dict[Any, int] = {}

    def of_atoms(atoms: Any) -> Any:
        return tuple(
            (a.aval, _of_array(a.val) if isinstance(a, Literal) else numbers.setdefault(a, len(numbers))) for a in atoms
        )

    def of_equation(equation: Any) -> Any:
        names = _TELLING.get(equation.primitive.name, sorted(equation.params))
        parameters = tuple(_of_parameter(equation.params[name]) for name in names)
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            parameters += (_of_derivative(equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info),)
        return equation.primitive, parameters, of_atoms(equation.invars), of_atoms(equation.outvars)

    inputs = of_atoms([*jaxpr.constvars, *jaxpr.invars])
    return inputs, tuple(map(of_equation, needed(jaxpr))), of_atoms(jaxpr.outvars)


# The other parameters of these primitives are new on each trace.
_TELLING = {
    "custom_jvp_call": ["call_jaxpr"],
    "custom_vjp_call": ["call_jaxpr"],
    "custom_vmap_call": ["call"],
}


def _of_derivative(source: str) -> Any:
    """A custom derivative is not traced yet. One of a library is known by its source, and a user's matches nothing."""
    return source if any(folder in source for folder in _LIBRARIES) else object()
