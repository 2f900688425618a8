"""What play gathers on its way to one state, with derivatives that cost O(states²) for each direction."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmal.games.chains import accumulate, restart_rate

_product = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)

Chain = Float[Array, "states states"]
Amounts = Float[Array, "states kinds"]


@jax.custom_jvp
def until_arrival(chain: Chain, gathered: Amounts, target: Array) -> Amounts:
    """From each state, until arrival or a restart. `gathered[:, 0]` is the duration of a step."""
    return _until(chain, gathered, jnp.arange(len(chain)) == target)


@until_arrival.defjvp
def _derivative(primals: Any, tangents: Any) -> Any:
    return jax.jvp(functools.partial(_by_linear_solves, target=primals[2]), primals[:2], tangents[:2])


def _until(chain: Chain, gathered: Amounts, stops: Bool[Array, " states"]) -> Amounts:
    return accumulate(chain * ~stops[:, None], gathered * ~stops[:, None], restart_rate(chain))


def _by_linear_solves(chain: Chain, gathered: Amounts, target: Array) -> Amounts:
    """The same, from one inverse that all derivatives share.

    A closed class that never arrives would make the system singular. So play also stops at the first state of each,
    and is paid there what that class gathers until a restart.
    """
    fixed, states, identity = jax.lax.stop_gradient(chain), jnp.arange(len(chain)), jnp.eye(len(chain))
    reaches = jax.lax.fori_loop(
        0,
        (len(chain) - 1).bit_length(),
        lambda _, reaches: jnp.sign(_product(reaches, reaches)),
        jnp.sign(identity + fixed * (states != target)[:, None]),
    )
    stops = (reaches <= reaches.T).all(1) & (reaches.argmax(1) == states)
    # Visits to each state before a stop, and then the chance of each stop.
    inverse = _until(fixed, jnp.where(stops, fixed, identity), stops) + identity * stops
    moves = chain * ~stops[:, None]
    system = jnp.diag(moves.sum(1) + stops) - moves

    def solve(amounts: Amounts) -> Amounts:
        return jax.lax.custom_linear_solve(
            lambda values: _product(system, values),
            amounts,
            lambda _, amounts: _product(inverse, amounts),
            lambda _, amounts: _product(inverse.T, amounts),
        )

    before = solve(gathered * ~stops[:, None])
    cycle = gathered + _product(chain, before)
    return before + solve((stops & (states != target))[:, None] * cycle / cycle[:, :1]) / restart_rate(chain)
