"""Reading jaxprs: their equations, and how a function's result depends on its arguments."""

import enum
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params


class Dependence(enum.IntEnum):
    NONE = 0
    AFFINE = 1
    CONTINUOUS = 2
    JUMPS = 3


# The name of a scope whose comparisons only choose between two ways to compute the same value.
NO_JUMP = "no_jump"
# The primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    **dict.fromkeys(["jit", "remat2"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr"], "call_jaxpr"),
    "custom_vmap_call": "call",
}
_LINEAR = """add add_any broadcast_in_dim concatenate convert_element_type copy cumsum dynamic_slice
    dynamic_update_slice gather neg pad reduce_sum reshape rev scatter scatter-add select_n slice
    split squeeze stack sub transpose unstack"""
_JUMPING = "atan2 ceil eq floor ge gt le lt ne nextafter reduce_precision rem round sign"


def dependence(function: Callable[..., Any], varied: Any) -> Dependence:
    """The roughest way in which `function(varied)` can depend on its argument. It errs on the rough side."""
    jaxpr = jax.make_jaxpr(function)(varied).jaxpr
    levels = [Dependence.AFFINE if _is_inexact(v) else Dependence.CONTINUOUS for v in jaxpr.invars]
    return Dependence(max(_propagate(jaxpr, levels), default=0))


def _is_inexact(atom: Any) -> bool:
    return bool(jax.dtypes.issubdtype(atom.aval.dtype, np.inexact))


def equations_within(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_within(inner)


def needed(jaxpr: Any) -> list[Any]:
    """The equations on which its results depend, and those with side effects."""
    kept, used = [], set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not used.isdisjoint(map(id, equation.outvars)):
            kept.append(equation)
            used.update(map(id, equation.invars))
    return kept[::-1]


def scan_operands[Item](operands: list[Item], params: dict[str, Any]) -> tuple[list[Item], list[Item], list[Item]]:
    """A scan's constants, what it carries and what it scans. JAX before 0.12 gives their counts under other names."""
    counts = (
        list(map(len, params["ft_in"].unpack())) if "ft_in" in params else (params["num_consts"], params["num_carry"])
    )
    return operands[: counts[0]], operands[counts[0] :][: counts[1]], operands[sum(counts[:2]) :]


def _propagate(jaxpr: Any, inputs: list[Any]) -> list[int]:
    levels = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Any) -> list[int]:
        return [0 if isinstance(atom, Literal) else levels.get(atom, 0) for atom in atoms]

    for equation in jaxpr.eqns:
        operands, inner = read(equation.invars), list(jaxprs_in_params(equation.params))
        if equation.primitive.name in ("jit", "custom_jvp_call"):
            levels.update(zip(equation.outvars, _propagate(inner[0], operands), strict=True))
        elif any(operands):
            nested = [level for each in inner for level in _propagate(each, _at_worst(each, operands))]
            level = max(_combine(equation, operands), *operands, *nested)
            # Whole numbers can follow real ones only in jumps. Whether a number is finite does not change along a path.
            varied = any(_is_inexact(atom) and own for atom, own in zip(equation.invars, operands, strict=True))
            rounds = varied and not inner and equation.primitive.name != "is_finite" and not _is_exempt(equation)
            levels.update(
                {out: Dependence.JUMPS if rounds and not _is_inexact(out) else level for out in equation.outvars}
            )
    return read(jaxpr.outvars)


def _at_worst(jaxpr: Any, operands: list[int]) -> list[int]:
    """Levels for the inputs of a loop's or a branch's body. Only a counter that starts constant stays so."""
    if len(jaxpr.invars) != len(operands):
        return [Dependence.CONTINUOUS] * len(jaxpr.invars)
    return [
        Dependence.CONTINUOUS * (level > 0 or _is_inexact(v)) for v, level in zip(jaxpr.invars, operands, strict=True)
    ]


def _is_exempt(equation: Any) -> bool:
    return NO_JUMP in str(equation.source_info.name_stack)


def _combine(equation: Any, operands: list[int]) -> Dependence:
    name = equation.primitive.name
    if _is_exempt(equation):
        return Dependence.CONTINUOUS
    # A sort moves what it carries along in jumps.
    if name in _JUMPING.split() or (name == "sort" and len(operands) > 1):
        return Dependence.JUMPS
    scales = (name in ("mul", "dot_general") and not all(operands)) or (name == "div" and not operands[1])
    return Dependence.AFFINE if scales or name in _LINEAR.split() else Dependence.CONTINUOUS
