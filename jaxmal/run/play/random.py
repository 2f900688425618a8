"""Random numbers for sampled play: a xoshiro+ generator per run (Blackman and Vigna), seeded from a JAX key.

Its words are as wide as the run's floats. `jax.random` inside the loop would cost several times more than the learners.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt, UInt32

from jaxmal.core.axes import Module, own_axes
from jaxmal.core.checks import real_dtype

Word = UInt[Array, ""]
Generator = tuple[Word, ...]

# By a word's bits: xoshiro's shift and rotation, and the shifts and factors of MurmurHash3's finaliser.
_XOSHIRO = {32: (9, 11), 64: (17, 45)}
_MURMUR = {32: ((16, 0x85EBCA6B), (13, 0xC2B2AE35)), 64: ((33, 0xFF51AFD7ED558CCD), (33, 0xC4CEB9FE1A85EC53))}


class Seed(Module):
    """A key's words and each run's index. A run's numbers depend on nothing else but the step at which it starts."""

    words: UInt32[Any, "... words"] = eqx.field(metadata=own_axes(1))
    index: UInt32[Any, "..."]

    def generator(self, step: Int[Array, ""]) -> Generator:
        """Each word in turn is mixed with the one before, which is one to one, until each bit depends on all."""
        dtype = np.dtype(f"u{real_dtype().itemsize}")
        words = jnp.concatenate([self.words.astype(dtype), jnp.stack([step.astype(dtype), self.index.astype(dtype)])])

        def mix(_: Any, words: Array) -> Array:
            return jnp.append(words[1:], _scramble(words[0] + words[-1] + dtype.type(0x9E3779B9)))

        return tuple(jax.lax.fori_loop(0, 3 * len(words), mix, words)[-4:])


def _scramble(word: Word) -> Word:
    bits = 8 * word.dtype.itemsize
    for shift, factor in _MURMUR[bits]:
        word = (word ^ (word >> shift)) * word.dtype.type(factor)
    return word ^ (word >> _MURMUR[bits][0][0])


def as_key(key: Any) -> Array:
    dtype = getattr(key, "dtype", None)
    if dtype == jnp.uint32 and key.ndim:
        return jax.random.wrap_key_data(key)
    if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"key is {key!r:.60}, but needs to be a JAX key, such as jax.random.key(0).")
    return key


def next_word(generator: Generator) -> tuple[Generator, Word]:
    a, b, c, d = generator
    bits = 8 * a.dtype.itemsize
    (shift, turn), c, mixed = _XOSHIRO[bits], c ^ a, d ^ b
    return (a ^ mixed, b ^ c, c ^ (b << shift), (mixed << turn) | (mixed >> (bits - turn))), a + d


def uniform(generator: Generator) -> tuple[Generator, Float[Array, ""]]:
    """A number in [0, 1), from a word's highest bits: 52 in float64, and 23 in float32."""
    generator, word = next_word(generator)
    return generator, _fraction(word)


def _fraction(word: Word) -> Float[Array, "..."]:
    one = np.ones((), real_dtype())
    bits = word >> (8 * one.itemsize - np.finfo(one.dtype).nmant)
    return jax.lax.bitcast_convert_type(bits | one.view(word.dtype), one.dtype) - 1


def uniforms_by_index(generator: Generator) -> tuple[Generator, Callable[[Array], Array]]:
    """As many as are wanted from one word, by SplitMix, so that none waits for the one before."""
    generator, word = next_word(generator)
    golden = word.dtype.type(0x9E3779B97F4A7C15 >> 64 - 8 * word.dtype.itemsize)
    return generator, lambda index: _fraction(_scramble(word + golden * index.astype(word.dtype)))


def uniforms(generator: Generator, count: int) -> tuple[Generator, Float[Array, " count"]]:
    if not count:
        return generator, jnp.zeros(0)
    return jax.lax.scan(lambda generator, _: uniform(generator), generator, length=count)


def choose(weights: Float[Array, " choices"], uniform: Float[Array, ""]) -> Int[Array, ""]:
    """An index drawn in proportion to `weights`. One of weight 0 is never drawn."""
    totals = jnp.cumsum(weights)
    return (totals[:-1] <= uniform * totals[-1]).sum(dtype=jnp.int32)
