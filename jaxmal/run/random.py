"""Random numbers for sampled play: a xoshiro128++ generator per run (Blackman and Vigna), seeded from a JAX key.

`jax.random` inside the loop would cost several times more than the learners themselves.
"""

import itertools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from jaxmal.core.axes import Module, own_axes

Generator = tuple[UInt32[Array, ""], ...]


class Seed(Module):
    """Random words and each run's index. A run's numbers depend on nothing else."""

    words: UInt32[Array, "... 4"] = eqx.field(metadata=own_axes(1))
    index: UInt32[Array, "..."]

    def generator(self) -> Generator:
        return tuple(
            _scramble(word + _scramble(self.index ^ other))
            for word, other in zip(self.words, self.words[::-1], strict=True)
        )


@jax.jit
def seed_words(key: PRNGKeyArray, step: Int[Array, ""]) -> UInt32[Array, "... 4"]:
    """The step tells a continued run's numbers from those of its first part."""
    words = jax.vmap(lambda key: jax.random.bits(jax.random.fold_in(key, step), (4,), jnp.uint32))(key.ravel())
    return words.reshape(*key.shape, 4)


def _scramble(word: UInt32[Array, ""]) -> UInt32[Array, ""]:
    """MurmurHash3's finaliser: one to one, and each bit of the result depends on all of the word's."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = (word ^ (word >> shift)) * np.uint32(factor)
    return word ^ (word >> 16)


def as_key(key: Any) -> Array:
    dtype = getattr(key, "dtype", None)
    if dtype == jnp.uint32 and key.ndim:
        return jax.random.wrap_key_data(key)
    if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"key is {key!r:.60}, but needs to be a JAX key, such as jax.random.key(0).")
    return key


def _rotate(word: UInt32[Array, ""], bits: int) -> UInt32[Array, ""]:
    return (word << bits) | (word >> (32 - bits))


def next_word(generator: Generator) -> tuple[Generator, UInt32[Array, ""]]:
    a, b, c, d = generator
    mixed_c, mixed_d = c ^ a, d ^ b
    return (a ^ mixed_d, b ^ mixed_c, mixed_c ^ (b << 9), _rotate(mixed_d, 11)), _rotate(a + d, 7) + a


def uniform(generator: Generator) -> tuple[Generator, Float[Array, ""]]:
    """A number in [0, 1), from 24 bits in float32 and 31 in float64."""
    generator, word = next_word(generator)
    bits = min(31, jnp.finfo(jnp.result_type(float)).nmant + 1)
    return generator, (word >> (32 - bits)).astype(jnp.int32).astype(float) * 2.0**-bits


def choose(weights: Float[Array, " choices"], uniform: Float[Array, ""]) -> Int[Array, ""]:
    """An index drawn in proportion to `weights`. One of weight 0 is never drawn."""
    *totals, total = itertools.accumulate(weights)  # `cumsum` would cost the square of the length.
    return sum(((each <= uniform * total).astype(jnp.int32) for each in totals), jnp.int32(0))
