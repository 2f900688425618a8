"""`exp` and `log` as polynomials, which unlike libm's work on all lanes at once. Both are within 2 ulp.

As in XLA, numbers below the smallest normal one count as 0.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from jaxmal.backend.compiler import arithmetic as do
from jaxmal.backend.compiler.instructions import INT32, Value

_LN2 = math.log(2)
# What float64 rounds away from ln 2.
_LN2_REST = 2.3190468138462996e-17


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    return functools.reduce(
        lambda total, c: do.multiply_add(total, x, c), coefficients[-2::-1], x.like(coefficients[-1])
    )


def _ln2(dtype: np.dtype) -> tuple[float, float]:
    """In two parts, of which the first is short enough for its product with any exponent to be exact."""
    scale = 2.0 ** (np.finfo(dtype).nmant - np.finfo(dtype).nexp - 1)
    high = round(_LN2 * scale) / scale
    return high, _LN2 - high + _LN2_REST


@functools.cache
def _exp_series(dtype: np.dtype) -> list[float]:
    """Taylor's series for |r| ≤ ln 2 / 2, with its tail shortened by Chebyshev's economisation."""
    tail = Polynomial([1 / math.factorial(power) for power in range(2, 20)])
    short = tail.convert([-_LN2 / 2, _LN2 / 2], Chebyshev).cutdeg(9 if dtype.itemsize == 8 else 4)
    return [1.0, 1.0, *short.convert(kind=Polynomial).coef]


@functools.cache
def _exp_range(dtype: np.dtype) -> tuple[float, float]:
    """The least and the greatest argument whose result is a normal number."""
    ends = np.array([np.finfo(dtype).tiny, np.finfo(dtype).max], float)
    bounds = np.log(ends).astype(dtype)
    with np.errstate(over="ignore"):
        results = np.exp(bounds.astype(float))
    low, high = np.where([results[0] < ends[0], results[1] > ends[1]], np.nextafter(bounds, 0), bounds)
    return low, high


def exp(x: Value) -> Value:
    """`2ᵏ exp(r)`, where `x = k ln 2 + r`."""
    digits, integer = np.finfo(x.dtype).nmant, np.dtype(f"i{x.dtype.itemsize}")
    if x.constant == 0:
        return x.like(1)
    # Adding this rounds to a whole number, and leaves that number in the last bits.
    shifter = 1.5 * 2.0**digits
    shifted = do.multiply_add(x, 1 / _LN2, shifter)
    k, r = do.subtract(shifted, shifter), x
    for part in _ln2(x.dtype):
        r = do.multiply_add(k, -part, r)
    fraction = do.reinterpret(_polynomial(r, _exp_series(x.dtype)), integer)
    result = do.reinterpret(do.add(fraction, do.shift("shl", do.reinterpret(shifted, integer), digits)), x.dtype)
    low, high = _exp_range(x.dtype)
    result = do.select(do.compare("le", x, high), result, do.add(x, np.inf))
    return do.select(do.compare("lt", x, low), x.like(0), result)


def log(x: Value) -> Value:
    """`k ln 2 + 2 artanh(s)`, where `x = 2ᵏ m` with m near 1, and `s = (m − 1) / (m + 1)`."""
    digits, integer = np.finfo(x.dtype).nmant, np.dtype(f"i{x.dtype.itemsize}")
    bits = do.reinterpret(x, integer)
    exponent = do.shift("ashr", do.subtract(bits, do.reinterpret(x.like(0.5**0.5), integer)), digits)
    f = do.subtract(do.reinterpret(do.subtract(bits, do.shift("shl", exponent, digits)), x.dtype), 1)
    s = do.divide(f, do.add(f, 2))
    square = do.multiply(s, s)
    series = _polynomial(square, [2 / power for power in range(3, 23 if x.dtype.itemsize == 8 else 11, 2)])
    k, (high, low) = do.convert(do.convert(exponent, INT32), x.dtype), _ln2(x.dtype)
    # 2s = f − s f, which leaves the largest term exact.
    rest = do.multiply_add(s, do.multiply_add(square, series, do.negative(f)), do.multiply(k, low))
    result = do.select(do.compare("lt", x, np.inf), do.multiply_add(k, high, do.add(f, rest)), x)
    special = do.select(do.compare("eq", x, 0), x.like(-np.inf), np.nan)
    return do.select(do.compare("gt", x, 0), result, special)
