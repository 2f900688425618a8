"""Markov chains, by state reduction.

The elimination only adds, multiplies and divides non-negative numbers (Grassmann, Taksar and Heyman), so nearly
reducible chains keep all their digits.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.arrays import einsum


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
        row = jnp.where(column == k, 0, rows[k])
        row = row * (1 / (row[:states].sum(0) + leak * row[states]))
        return jnp.where(column[:states, None] == k, row, jnp.where(column == k, 0, rows) + rows[:, k, None] * row)

    if count > 3:  # Written out, XLA would repeat the earlier steps in every later kernel.
        return jax.lax.fori_loop(0, count, substitute, rows)
    for k in range(count):
        rows = substitute(k, rows)
    return rows


def accumulate(
    chain: Float[Array, "states states ..."], rewards: Float[Array, "states kinds ..."], leak: Array | float
) -> Float[Array, "states kinds ..."]:
    """Solve `(leak + L) v = rewards`, where `L` has rows that sum to 0 and off-diagonal entries `−chain`.

    For discounted values, `(I − γP)⁻¹ r = accumulate(γP, r, 1 − γ)`. Trailing axes hold separate problems.
    """
    states = len(chain)
    rows = jnp.concatenate([chain, jnp.ones_like(chain[:, :1]), rewards], 1)
    return _eliminate(rows, states, leak)[:, states + 1 :]


def passages(
    chain: Float[Array, "states states"], gathered: Float[Array, "states kinds"]
) -> Float[Array, "target origin kinds"]:
    """What is gathered on the way from each state to each other, until arrival or a restart.

    `gathered[:, 0]` is the duration of a step. Each half of the targets is solved on the chain from which the other
    half has been eliminated, so all of them cost O(states³).
    """
    states = len(chain)
    dropped = states // 2
    if states == 1:
        return jnp.zeros_like(gathered)[None]

    def to_last_states(chain: Array, gathered: Array) -> Array:
        rows = _eliminate(jnp.concatenate([chain, gathered], 1), dropped, restart_rate(chain))[:, dropped:]
        exits, own = rows[:, : states - dropped], rows[:, states - dropped :]
        inner = passages(exits[dropped:], own[dropped:])
        return jnp.concatenate([own[:dropped] + einsum("oj,tjk->tok", exits[:dropped], inner), inner], 1)

    last, first = jax.vmap(to_last_states)(jnp.stack([chain, chain[::-1, ::-1]]), jnp.stack([gathered, gathered[::-1]]))
    return jnp.concatenate([first[::-1, ::-1][:dropped], last])
