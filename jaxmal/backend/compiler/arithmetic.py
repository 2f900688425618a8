"""Arithmetic on values, with XLA's results in the cases that LLVM leaves undefined. Constants are folded."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxmal.backend.compiler.instructions import BOOL, TYPES, Value

Number = Value | float


def _binary(instruction: str, fold: Any, a: Value, b: Value, dtype: np.dtype | None = None) -> Value:
    code, dtype = a.code, dtype or a.dtype
    if fold and a.constant is not None and b.constant is not None:
        with np.errstate(all="ignore"):
            return code.constant(fold(a.constant, b.constant), dtype)
    a, b = code.alike(a, b)
    return code.emit(f"{instruction} {a}, {b.text}", dtype, a.vector, a, b)


def _is(value: Value, number: float) -> bool:
    return value.constant is not None and bool(value.constant == number)


def _is_real(value: Value) -> bool:
    return value.dtype.kind == "f"


def add(a: Value, other: Number) -> Value:
    b = a.like(other)
    if _is(a, 0) != _is(b, 0):  # XLA drops a constant zero too, and so keeps the sign of −0.
        return a if _is(b, 0) else b
    for term, total in (b, a), (a, b):
        if term.masks and term.vector and a.dtype != BOOL:  # One masked instruction.
            return select(term.masks[0], add(total, term.masks[1]), total)
    return _binary("fadd" if _is_real(a) else "or" if a.dtype == BOOL else "add", np.add, a, b)


def subtract(a: Value, other: Number) -> Value:
    b = a.like(other)
    return a if _is(b, 0) and a.constant is None else _binary("fsub" if _is_real(a) else "sub", np.subtract, a, b)


def multiply(a: Value, other: Number) -> Value:
    b = a.like(other)
    if _is(a, 1) or _is(b, 1):
        return a if _is(b, 1) else b
    return _binary("fmul" if _is_real(a) else "mul", np.multiply, a, b)


def multiply_add(a: Value, factor: Number, term: Number) -> Value:
    """With one rounding where the CPU can. LLVM fuses nothing by itself, so lanes and scalars round alike."""
    b, c = a.like(factor), a.like(term)
    if not _is_real(a) or _is(a, 1) or _is(b, 1) or _is(c, 0):
        return add(multiply(a, b), c)
    if (_is(a, 0) or _is(b, 0)) and a.constant is not None and b.constant is not None:
        return add(multiply(a, b), c)
    return a.code.call("llvm.fmuladd", a, b, c)


def finite_multiply_add(a: Value, b: Value, c: Value) -> Value:
    return c if _is(a, 0) or _is(b, 0) else multiply_add(a, b, c)


def negative(a: Value) -> Value:
    if not _is_real(a):
        return subtract(a.like(0), a)
    return a.like(-a.constant) if a.constant is not None else a.code.emit(f"fneg {a}", a.dtype, a.vector, a)


def _integer_division(name: str, by_zero: Value, a: Value, b: Value) -> Value:
    """Division by 0, and of the least integer by −1, would trap."""
    signed, zero = a.dtype.kind == "i", compare("eq", b, 0)
    overflow = both(compare("eq", a, np.iinfo(a.dtype).min), compare("eq", b, -1)) if signed else zero
    safe = select(either(zero, overflow), b.like(1), b)
    return select(zero, by_zero, _binary(("s" if signed else "u") + name, None, a, safe))


def divide(a: Value, b: Value) -> Value:
    if not _is_real(a):
        return _integer_division("div", a.like(-1), a, b)
    return a if _is(b, 1) else _binary("fdiv", np.divide, a, b)


def remainder(a: Value, b: Value) -> Value:
    return in_libm("fmod", a, b) if _is_real(a) else _integer_division("rem", a, a, b)


def in_libm(name: str, *operands: Value) -> Value:
    return operands[0].code.call(name + "f" * (operands[0].dtype.itemsize == 4), *operands)


def _bitwise(name: str, function: np.ufunc, a: Value, b: Value, decided_by_ones: bool) -> Value:
    """A constant of all zeros or all ones either decides the result, or leaves the other operand as it is."""
    for first, second in (a, b), (b, a):
        if first.constant is not None and (not first.constant or not ~first.constant):
            return first if bool(first.constant) == decided_by_ones else second
    return _binary(name, function, a, b)


def both(a: Value, other: Number) -> Value:
    return _bitwise("and", np.bitwise_and, a, a.like(other), decided_by_ones=False)


def either(a: Value, other: Number) -> Value:
    return _bitwise("or", np.bitwise_or, a, a.like(other), decided_by_ones=True)


def exclusive(a: Value, other: Number) -> Value:
    return _binary("xor", np.bitwise_xor, a, a.like(other))


def invert(a: Value) -> Value:
    return exclusive(a, -1)


def shift(instruction: str, a: Value, amount: Number) -> Value:
    """A shift by the whole width or more leaves only the sign, or nothing."""
    b, bits = a.like(amount), 8 * a.dtype.itemsize
    within = compare("lt", reinterpret(b, np.dtype(f"u{bits // 8}")), bits)
    shifted = _binary(instruction, None, a, select(within, b, b.like(bits - 1)))
    return shifted if instruction == "ashr" else select(within, shifted, a.like(0))


_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def compare(name: str, a: Value, other: Number) -> Value:
    if a.masks and name == "gt" and _is(a.masks[1], 1) and _is(a.like(other), 0):  # A mask that was made a number.
        return a.masks[0]
    if _is_real(a) and a.code.width == 1 and _is(a.like(other), 0):
        # A GPU cannot be set to take numbers below the smallest normal one for 0, and tests for 0 guard divisions.
        tiny, above = np.finfo(a.dtype).tiny, name in ("gt", "le")
        if name in ("eq", "ne"):
            return compare("lt", absolute(a), tiny) if name == "eq" else invert(compare("eq", a, 0))
        return compare({"gt": "ge", "le": "lt", "lt": "le", "ge": "gt"}[name], a, tiny if above else -tiny)
    if _is_real(a):
        instruction = "fcmp une" if name == "ne" else f"fcmp o{name}"
    else:
        instruction = "icmp " + ("" if name in ("eq", "ne") else "s" if a.dtype.kind == "i" else "u") + name
    return _binary(instruction, _COMPARISONS[name], a, a.like(other), BOOL)


def unordered(a: Value, b: Value) -> Value:
    """Whether either is NaN."""
    return _binary("fcmp uno", lambda a, b: np.isnan(a) | np.isnan(b), a, b, BOOL)


def select(condition: Value, yes: Value, other: Number) -> Value:
    code, no = yes.code, yes.like(other)
    if condition.constant is not None or yes is no:
        return yes if condition.constant else no
    masks = (condition, yes) if _is(no, 0) else None
    condition, yes, no = code.alike(condition, yes, no)
    result = code.emit(f"select {condition}, {yes}, {no}", yes.dtype, yes.vector, condition, yes, no)
    result.masks = masks
    return result


def tree(combine: Callable[[Any, Any], Any], values: Sequence[Any]) -> Any:
    """For operations whose order does not matter. A tree has a shorter chain of dependencies than a fold."""
    half = len(values) // 2
    return combine(tree(combine, values[:half]), tree(combine, values[half:])) if half else values[0]


def extreme(order: str, *values: Value, finite: bool = False) -> Value:
    """The greatest ("gt") or least ("lt"). Unless the values are known to be `finite`, NaN wins and +0 is above −0."""
    first, greatest = values[0], order == "gt"
    if first.dtype.kind in "iu" and any(each.constant is None for each in values):
        name = f"llvm.{'s' if first.dtype.kind == 'i' else 'u'}{'max' if greatest else 'min'}"
        return tree(functools.partial(first.code.call, name), values)
    plain = tree(lambda a, b: select(compare(order, a, b), a, b), values)
    if finite or not _is_real(first) or len(values) == 1:
        return plain
    if len(values) == 2 and any(each.constant is None for each in values):
        for bound, other in values, values[::-1]:
            if bound.constant is not None and not np.isnan(bound.constant):  # One comparison, which NaN fails.
                ties = "e" if np.signbit(bound.constant) != greatest else "t"
                return select(compare("lg"[not greatest] + ties, other, bound), bound, other)
        return first.code.call("llvm.maximum" if greatest else "llvm.minimum", *values)
    # Mending the signs and NaNs once is much cheaper than in each comparison.
    bits = [reinterpret(each, np.dtype(f"i{first.dtype.itemsize}")) for each in (plain, *values)]
    sign = np.iinfo(bits[0].dtype).min
    if greatest:
        signed = both(bits[0], either(tree(both, bits[1:]), ~sign))
    else:
        signed = either(bits[0], both(tree(either, bits[1:]), sign))
    invalid = tree(either, list(map(unordered, values[::2], [*values[1::2], values[-1]])))
    return select(invalid, first.like(np.nan), reinterpret(signed, first.dtype))


maximum, minimum = functools.partial(extreme, "gt"), functools.partial(extreme, "lt")


def absolute(a: Value) -> Value:
    if not _is_real(a):
        return select(compare("lt", a, 0), negative(a), a)
    return a.like(abs(a.constant)) if a.constant is not None else a.code.call("llvm.fabs", a)


def sign(a: Value) -> Value:
    return select(compare("gt", a, 0), a.like(1), select(compare("lt", a, 0), a.like(-1), a))


def _cast(instruction: str, a: Value, dtype: np.dtype) -> Value:
    return a.code.emit(f"{instruction} {a} to {a.code.type(dtype, a.vector)}", dtype, a.vector, a)


def reinterpret(a: Value, dtype: np.dtype) -> Value:
    if a.constant is not None:
        return a.code.constant(a.constant.view(dtype), dtype)
    if TYPES[a.dtype] == TYPES[dtype]:
        return a if a.dtype == dtype else Value(a.code, a.text, dtype, a.vector, a.scope)
    return _cast("bitcast", a, dtype)


def convert(a: Value, dtype: np.dtype) -> Value:
    code, wider = a.code, dtype.itemsize > a.dtype.itemsize
    if a.dtype == dtype:
        return a
    if dtype == BOOL:
        return compare("ne", a, 0)
    if a.dtype == BOOL:
        return select(a, code.constant(1, dtype), 0)
    if _is_real(a) and dtype.kind != "f":
        return _saturated(a, dtype)
    if a.constant is not None:
        return code.constant(a.constant, dtype)
    if dtype.kind == "f":
        return _cast({"f": "fpext" if wider else "fptrunc", "i": "sitofp", "u": "uitofp"}[a.dtype.kind], a, dtype)
    if dtype.itemsize == a.dtype.itemsize:
        return reinterpret(a, dtype)
    return _cast(("sext" if a.dtype.kind == "i" else "zext") if wider else "trunc", a, dtype)


def _saturated(a: Value, dtype: np.dtype) -> Value:
    """NaN becomes 0, and numbers out of range the nearest integer."""
    limits = np.iinfo(dtype)
    above, below = compare("ge", a, float(limits.max + 1)), compare("le", a, float(limits.min))
    # Out of range the cast is undefined, but there it is not selected.
    whole = _cast("fptosi" if dtype.kind == "i" else "fptoui", a, dtype)
    nearest = select(above, whole.like(limits.max), select(below, whole.like(limits.min), 0))
    return select(both(compare("lt", a, float(limits.max + 1)), compare("gt", a, float(limits.min))), whole, nearest)


def integer_power(a: Value, exponent: int) -> Value:
    if exponent < 0:
        return divide(a.like(1), integer_power(a, -exponent))
    result = a.like(1)
    while exponent:
        result, exponent = multiply(result, a) if exponent & 1 else result, exponent >> 1
        a = multiply(a, a) if exponent else a
    return result
