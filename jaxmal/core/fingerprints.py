"""Recognising a traced program that has been compiled before."""

import dataclasses
from typing import Any

import numpy as np
from jax.extend.core import Literal


@dataclasses.dataclass(frozen=True)
class Traced:
    """A jaxpr that equals any other with the same operations.

    A cache keyed on the user's function instead would miss a change in the variables that it reads.
    """

    jaxpr: Any = dataclasses.field(compare=False)
    fingerprint: Any

    @classmethod
    def of(cls, jaxpr: Any) -> "Traced":
        return cls(jaxpr, _of_jaxpr(jaxpr))


def _of_array(value: Any) -> Any:
    try:
        array = np.asarray(value)
    except TypeError:  # A random key; it matches nothing.
        return object()
    return array.shape, array.dtype, array.tobytes()


def _of_parameter(value: Any) -> Any:
    if hasattr(value, "consts"):
        return _of_jaxpr(value.jaxpr), tuple(map(_of_array, value.consts))
    if hasattr(value, "eqns"):
        return _of_jaxpr(value)
    return tuple(map(_of_parameter, value)) if isinstance(value, tuple) else value


def _of_jaxpr(jaxpr: Any) -> Any:
    numbers: dict[Any, int] = {}

    def of_atoms(atoms: Any) -> Any:
        return tuple(
            (a.aval, _of_array(a.val) if isinstance(a, Literal) else numbers.setdefault(a, len(numbers))) for a in atoms
        )

    def of_equation(equation: Any) -> Any:
        # A custom derivative is a new object on every trace, and the program is not differentiated any more.
        custom = {"custom_jvp_call": ["call_jaxpr"], "custom_vjp_call": ["call_jaxpr"], "check": []}
        names = custom.get(equation.primitive.name, sorted(equation.params))
        parameters = tuple(_of_parameter(equation.params[name]) for name in names)
        return equation.primitive, parameters, of_atoms(_operands(equation)), of_atoms(equation.outvars)

    inputs = of_atoms([*jaxpr.constvars, *jaxpr.invars])
    return inputs, tuple(map(of_equation, _needed(jaxpr))), of_atoms(jaxpr.outvars)


def _operands(equation: Any) -> list[Any]:
    """Apart from its condition, a check's operands only number it, differently on every trace."""
    return [atom for atom in equation.invars if equation.primitive.name != "check" or atom.aval.dtype == bool]


def _needed(jaxpr: Any) -> list[Any]:
    needed, used = [], set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not used.isdisjoint(map(id, equation.outvars)):
            needed.append(equation)
            used.update(map(id, _operands(equation)))
    return needed[::-1]
