"""The primitives that work entry by entry."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmal.backend.compiler import arithmetic as do
from jaxmal.backend.compiler.elementary import exp, log
from jaxmal.backend.compiler.instructions import BOOL, UnsupportedError, Value


def _intrinsic(name: str, flag: str = "") -> Callable[..., Value]:
    return lambda x: x.code.call(f"llvm.{name}", x, flag=flag)


def _select(which: Value, *options: Value) -> Value:
    if which.dtype == BOOL:
        return do.select(which, options[-1], options[0])
    return functools.reduce(
        lambda rest, number: do.select(do.compare("ge", which, number), options[number], rest),
        range(1, len(options)),
        options[0],
    )


def _multiply_add(a: Value, b: Value, c: Value, *, negated: str | None = None, finite: bool = False) -> Value:
    add = do.finite_multiply_add if finite else do.multiply_add
    return add(do.negative(a) if negated == "product" else a, b, do.negative(c) if negated == "term" else c)


def _multiply(a: Value, b: Value, *, out_dtype: Any = None) -> Value:
    return do.multiply(*(do.convert(each, np.dtype(out_dtype or each.dtype)) for each in (a, b)))


def _bitcast(x: Value, *, new_dtype: np.dtype) -> Value:
    if new_dtype.itemsize != x.dtype.itemsize:
        raise UnsupportedError("it casts bits to a type of another size")
    return do.reinterpret(x, new_dtype)


def _round(x: Value, *, rounding_method: Any) -> Value:
    return x.code.call("llvm.roundeven" if rounding_method else "llvm.round", x)


def _in_total_order(name: str, *operands: Value) -> Value:
    """Floats in the order of their bits, with NaN at the ends and −0 below +0."""

    def key(x: Value) -> Value:
        bits = do.reinterpret(x, np.dtype(f"i{x.dtype.itemsize}"))
        return do.select(do.compare("lt", bits, 0), do.exclusive(bits, np.iinfo(bits.dtype).max), bits)

    return do.compare(name, *(key(x) if x.dtype.kind == "f" else x for x in operands))


def _polynomial(x: Value, *coefficients: Value) -> Value:
    return functools.reduce(lambda total, coefficient: do.multiply_add(total, x, coefficient), coefficients[::-1])


_LIBM = "acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp2 expm1 log1p log2 sin sinh tan tanh"

# Each takes values, and the primitive's parameters that it names as keywords.
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(do.in_libm, name) for name in _LIBM.split()},
    **{name: functools.partial(do.compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"{name}_to": functools.partial(_in_total_order, name) for name in ("eq", "lt", "le")},
    **{name: _intrinsic(name) for name in ("ceil", "floor", "sqrt")},
    **dict.fromkeys(["add", "add_any"], do.add),
    **dict.fromkeys(["multiply_add", "fmuladd"], _multiply_add),
    "abs": do.absolute,
    "and": do.both,
    "bitcast_convert_type": _bitcast,
    "clamp": lambda low, x, high: do.minimum(do.maximum(x, low), high),
    "clz": _intrinsic("ctlz", "false"),
    "convert_element_type": lambda x, *, new_dtype: do.convert(x, new_dtype),
    "div": do.divide,
    "exp": exp,
    "integer_pow": lambda x, *, y: do.integer_power(x, y),
    "is_finite": lambda x: do.compare("lt", do.absolute(x), np.inf),
    "log": log,
    "logistic": lambda x: do.divide(x.like(1), do.add(exp(do.negative(x)), 1)),
    "max": do.maximum,
    "min": do.minimum,
    "mul": _multiply,
    "neg": do.negative,
    "not": do.invert,
    "one_minus_square": lambda x: do.multiply(do.add(x, 1), do.subtract(x.like(1), x)),
    "or": do.either,
    "polynomial": _polynomial,
    "population_count": _intrinsic("ctpop"),
    "pow": lambda x, y: do.in_libm("pow", x, do.convert(y, x.dtype)),
    "rem": do.remainder,
    "round": _round,
    "rsqrt": lambda x: do.divide(x.like(1), x.code.call("llvm.sqrt", x)),
    "select_n": _select,
    "shift_left": functools.partial(do.shift, "shl"),
    "shift_right_arithmetic": functools.partial(do.shift, "ashr"),
    "shift_right_logical": functools.partial(do.shift, "lshr"),
    "sign": lambda x: do.sign(x) if x.dtype.kind != "u" else do.minimum(x, x.like(1)),
    "square": lambda x: do.multiply(x, x),
    "sub": do.subtract,
    "xor": do.exclusive,
}


def function_of(name: str, params: dict[str, Any]) -> Callable[..., Value]:
    function = FUNCTIONS[name]
    keywords = {key: params[key] for key in _keywords(function) if key in params}
    return functools.partial(function, **keywords) if keywords else function


@functools.cache
def _keywords(function: Callable[..., Value]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]
