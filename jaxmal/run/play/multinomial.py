"""Multinomial draws from a run's own generator, in a time that does not grow with their number."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import gammaln

from jaxmal.core.tables import row
from jaxmal.run.play.random import Generator, uniform

Number = Float[Array, ""]
# The rejection method holds from this mean on.
_LEAST_MEAN = 10
# Stirling's series is too rough for small numbers, so its remainder is listed for those.
_SMALL = np.arange(1.0, 17)
_REMAINDERS = gammaln(_SMALL) - (_SMALL - 0.5) * np.log(_SMALL) + _SMALL - np.log(2 * np.pi) / 2


def multinomial(
    generator: Generator, draws: int, chances: Float[Array, " choices"]
) -> tuple[Generator, Float[Array, " choices"]]:
    """Each count is binomial in the draws that the earlier choices have left. A chance of NaN makes them NaN."""

    def one(carry: tuple[Generator, Number], pair: tuple[Number, Number]) -> tuple[Any, Number]:
        (generator, left), (own, later) = carry, pair
        # Counting the rarer side keeps the digits of a small chance.
        rarer = jnp.minimum(own, later) / jnp.maximum(own + later, jnp.finfo(own.dtype).tiny)
        generator, count = _by_inversion(generator, left, rarer)
        generator, count = _by_rejection(generator, left, rarer, count)
        count = jnp.where(own <= later, count, left - count) + 0 * rarer
        return (generator, left - count), count

    first, later = (generator, jnp.asarray(draws, chances.dtype)), jax.lax.cumsum(chances[1:], reverse=True)
    (generator, last), counts = jax.lax.scan(one, first, (chances[:-1], later))
    return generator, jnp.append(counts, last)


def _log1p(x: Number) -> Number:
    """Unlike `jnp.log1p`, it compiles to vectors. The factor undoes the rounding of 1 + x."""
    rounded = jax.lax.optimization_barrier(1 + x)
    return jnp.where(rounded == 1, x, jnp.log(rounded) * x / (rounded - 1))


def _by_inversion(generator: Generator, n: Number, p: Number) -> tuple[Generator, Number]:
    """For a small mean."""

    def going(carry: tuple[Number, Number, Number]) -> Array:
        k, chance, left = carry
        return (n * p < _LEAST_MEAN) & (left >= chance) & (k < n) & (chance > jnp.finfo(p.dtype).eps / 64)

    def step(carry: tuple[Number, Number, Number]) -> tuple[Number, Number, Number]:
        k, chance, left = carry
        return k + 1, chance * (p / (1 - p)) * (n - k) / (k + 1), left - chance

    generator, drawn = uniform(generator)
    return generator, jax.lax.while_loop(going, step, (jnp.zeros_like(n), jnp.exp(n * _log1p(-p)), drawn))[0]


def _remainder(x: Number) -> Number:
    """Of Stirling's formula for ln Γ(x), at a whole number."""
    y = 1 / x**2
    listed = row(jnp.asarray(_REMAINDERS, x.dtype), x.astype(np.int32) - 1)
    return jnp.where(x <= len(_SMALL), listed, (1 / 12 - y * (1 / 360 - y * (1 / 1260 - y / 1680))) / x)


def _by_rejection(generator: Generator, n: Number, p: Number, otherwise: Number) -> tuple[Generator, Number]:
    """For a large mean, by transformed rejection, with the constants of Hörmann's BTRS (1993)."""
    deviation, mode = jnp.sqrt(n * p * (1 - p)), jnp.floor((n + 1) * p)
    b = 1.15 + 2.53 * deviation
    a, height = -0.0873 + 0.0248 * b + 0.01 * p, (2.83 + 5.1 / b) * deviation

    def growth(x: Number, more: Number) -> Number:
        """ln Γ(x + more) − ln Γ(x) − more (ln x − 1), which has no large terms that cancel."""
        return (x + more - 0.5) * _log1p(more / x) + _remainder(x + more) - _remainder(x)

    def attempt(carry: tuple[Generator, Number, Array]) -> tuple[Generator, Number, Array]:
        generator, u = uniform(carry[0])
        (generator, v), edge = uniform(generator), 0.5 - abs(u - 0.5)
        # The mode is added last, so that float32 does not round the offset.
        offset = jnp.floor((2 * a / edge + b) * (u - 0.5) + (n * p - mode) + 0.5)
        x, y, k = mode + 1, n - mode + 1, mode + offset
        against_mode = offset * jnp.log(p * y / ((1 - p) * x)) - growth(x, offset) - growth(y, -offset)
        accepted = (k >= 0) & (k <= n) & (jnp.log(v * height / (a / edge**2 + b)) <= against_mode)
        return generator, k, ~accepted

    return jax.lax.while_loop(lambda carry: carry[2], attempt, (generator, otherwise, n * p >= _LEAST_MEAN))[:2]
