"""Markov chains, by state reduction.

The elimination only adds, multiplies and divides non-negative numbers (Grassmann, Taksar and Heyman), so nearly
reducible chains keep all their digits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.arrays import einsum, quotient
from jaxmal.core.tables import row, with_row

_BLOCK = 32


def restart_rate(like: Array) -> float:
    """The long run is that of a chain that restarts this rarely: 1e-18 in float32, 1e-153 in float64.

    That makes every chain irreducible, and changes nothing that a float can show.
    """
    return 10 * float(jnp.finfo(like.dtype).tiny) ** 0.5


def _eliminate(
    rows: Float[Array, "states columns ..."], count: int, leak: Array | float
) -> Float[Array, "states columns ..."]:
    """Substitute away the first `count` states. A row is [chance of each next state | duration | rewards]."""
    states, width, *trailing = rows.shape
    column = jnp.arange(width).reshape(-1, *(1,) * len(trailing))

    def substitute(k: Array | int, rows: Array) -> Array:
        # The columns of the states that are gone are left as they are, and are never used again.
        own = jnp.where(column <= k, 0, row(rows, k))
        own = quotient(own, own[:states].sum(0) + leak * own[states])
        rows += jax.lax.dynamic_slice_in_dim(rows, k, 1, 1, allow_negative_indices=False) * own
        return jnp.where(column[:states, None] == k, own, rows) if isinstance(k, int) else with_row(rows, k, own)

    if count > 3:  # Written out, XLA would repeat the earlier steps in every later kernel.
        return jax.lax.fori_loop(0, count, substitute, rows)
    return functools.reduce(lambda rows, k: substitute(k, rows), range(count), rows)


def accumulate(
    chain: Float[Array, "states states ..."], rewards: Float[Array, "states kinds ..."], leak: Array | float
) -> Float[Array, "states kinds ..."]:
    """Solve `(leak + L) v = rewards`, where `L` has rows that sum to 0 and off-diagonal entries `−chain`.

    For discounted values, `(I − γP)⁻¹ r = accumulate(γP, r, 1 − γ)`. Trailing axes hold separate problems.
    """
    states = len(chain)
    rows = jnp.concatenate([chain, jnp.ones_like(chain[:, :1]), rewards], 1)
    return _eliminate(rows, states, leak)[:, states + 1 :]


def solver(chain: Float[Array, "states states"], leak: Any, signed: bool = False) -> Callable[[Array], Array]:
    """`accumulate`, as a function of the rewards. States go in blocks, so that most of the work is matrix products.

    The `leak` may be a column, with one for each state. For `signed` rewards that cancel in the long run it uses no
    inverse, whose huge entries would each round apart.
    """
    leaks = jnp.full((len(chain), 1), leak, chain.dtype)
    return _in_blocks(chain, leaks, max(_BLOCK, math.ceil(len(chain) / 8)), signed)


def _in_blocks(chain: Array, leaks: Float[Array, "states 1"], size: int, signed: bool) -> Callable[[Array], Array]:
    times, size = functools.partial(einsum, "ij,jk->ik"), min(size, len(chain))
    exits = jnp.concatenate([chain[:, size:], leaks], 1)

    def eliminated(rewards: Array) -> Array:
        rows = jnp.concatenate([chain[:size, :size], exits[:size].sum(1, keepdims=True), rewards], 1)
        return _eliminate(rows, size, 1.0)[:, size + 1 :]

    inverse = eliminated(jnp.eye(size, dtype=chain.dtype))
    within_block = eliminated if signed else functools.partial(times, inverse)
    if size == len(chain):
        return within_block
    onward, back = times(inverse, exits[:size]), chain[size:, :size]
    reduced = exits[size:] + times(back, onward)
    solve_rest = _in_blocks(reduced[:, :-1], reduced[:, -1:], size, signed)

    def solve(rewards: Array) -> Array:
        own = within_block(rewards[:size])
        later = solve_rest(rewards[size:] + times(back, own))
        return jnp.concatenate([own + times(onward[:, :-1], later), later])

    return solve


@jax.custom_jvp
def discounted(chain: Float[Array, "states states"], rewards: Float[Array, " states"], discount: Array) -> Array:
    """`(I − γP)⁻¹ r`."""
    if len(chain) > 2 * _BLOCK:
        return solver(discount * chain, 1 - discount)(rewards[:, None])[:, 0]
    return accumulate(discount * chain, rewards[:, None], 1 - discount)[:, 0]


@discounted.defjvp
def _discounted_change(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """One elimination serves all directions, where differentiating it would repeat it for each."""
    (chain, rewards, discount), (on_chain, on_rewards, on_discount) = primals, tangents
    solve = solver(discount * chain, 1 - discount)
    values = solve(rewards[:, None])[:, 0]
    gaps = values - values[:, None]
    change = on_rewards + on_discount * values + ((discount * on_chain + on_discount * chain) * gaps).sum(1)
    return values, solve(change[:, None])[:, 0]


@jax.jit
def passages(
    chain: Float[Array, "states states"], gathered: Float[Array, "states kinds"]
) -> Float[Array, "target origin kinds"]:
    """What is gathered on the way from each state to each other, until arrival or a restart.

    `gathered[:, 0]` is the duration of a step. Each half of the targets is solved on the chain from which the other
    half has been eliminated, so all of them cost O(states³).
    """
    return _passages(chain[None], gathered[None])[0]


def _passages(
    chains: Float[Array, "problems states states"], gathered: Float[Array, "problems states kinds"]
) -> Float[Array, "problems target origin kinds"]:
    """The halves join the first axis, because XLA aborts on the many axes that nested `vmap`s would make."""
    problems, states, _ = chains.shape
    dropped = states // 2
    if states == 1:
        return jnp.zeros_like(gathered)[:, None]
    rows = jnp.concatenate(
        [jnp.concatenate(parts) for parts in ([chains, chains[:, ::-1, ::-1]], [gathered, gathered[:, ::-1]])], 2
    )
    rows = jax.vmap(lambda rows: _eliminate(rows, dropped, restart_rate(chains)))(rows)
    exits, own = rows[..., dropped:states], rows[..., states:]
    inner = _passages(exits[:, dropped:], own[:, dropped:])
    to_last = jnp.concatenate([own[:, None, :dropped] + einsum("poj,ptjk->ptok", exits[:, :dropped], inner), inner], 2)
    return jnp.concatenate([to_last[problems:, ::-1, ::-1][:, :dropped], to_last[:problems]], 1)
