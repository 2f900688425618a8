"""The stationary distribution of a small chain, in logarithms, so that no rate is too small."""

import jax
import jax.numpy as jnp
from jax.nn import logsumexp
from jaxtyping import Array, Float

from jaxmal.core.tables import row, with_row

# Stands for the logarithm of 0, whose derivatives would be NaN.
NEVER = -1e250


def log_stationary(log_rates: Float[Array, "states states"]) -> Float[Array, " states"]:
    """By state reduction, which never subtracts two rates. The diagonal is not used."""
    index = jnp.arange(len(log_rates))

    def remove(rates: Array, k: Array) -> tuple[Array, Array]:
        exits = jnp.where(index < k, row(rates, k), NEVER)
        arrivals = row(rates.T, k) - logsumexp(exits)
        return jnp.logaddexp(rates, arrivals[:, None] + exits), arrivals

    def restore(logs: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        return with_row(logs, entry[0], logsumexp(jnp.where(index < entry[0], logs + entry[1], NEVER))), None

    arrivals = jax.lax.scan(remove, jnp.maximum(log_rates, NEVER), index[1:], reverse=True)[1]
    return jax.nn.log_softmax(jax.lax.scan(restore, jnp.zeros(len(index)), (index[1:], arrivals))[0])
