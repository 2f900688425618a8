"""What rewards add up to on the chain that a policy induces. Rewards and results have an axis for their kinds."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmal.core.tables import rows_of
from jaxmal.games.chains import discounted, restart_rate, solver

Rewards = Float[Array, "states kinds"]


class Chain(NamedTuple):
    matrix: Float[Array, "states states"]

    def discounted(self, rewards: Rewards, discount: Array) -> Rewards:
        return jax.vmap(discounted, (None, 1, None), 1)(self.matrix, rewards, discount)

    def gains(self) -> Callable[[Rewards], Rewards]:
        """A linear function: the long-run average from each state."""
        solve = solver(self.matrix, rate := restart_rate(self.matrix))
        return lambda rewards: rate * solve(rewards)

    def totals(self, rewards: Rewards) -> Rewards:
        """The sums of rewards whose gains are 0, up to a constant in each closed class."""
        # A slower leak would magnify the rounding of those gains beyond 1.
        return solver(self.matrix, float(jnp.finfo(rewards.dtype).eps), signed=True)(rewards)


class Path(NamedTuple):
    """A chain without chance. Each pass over the states doubles the number of steps that are summed."""

    following: Int[Array, " states"]

    def discounted(self, rewards: Rewards, discount: Array) -> Rewards:
        def double(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            values, ahead, weight = carry
            return values + weight * rows_of(values, ahead), rows_of(ahead, ahead), weight**2

        least = jnp.finfo(rewards.dtype).eps ** 2
        return jax.lax.while_loop(lambda carry: carry[2] > least, double, (rewards, self.following, discount))[0]

    def _doubled(self, combine: Callable[[Array, Array], Array], values: Array, ahead: Array) -> tuple[Array, Array]:
        """Values combined over at least as many steps as there are states, and where those steps end."""

        def double(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            values, ahead = carry
            return combine(values, rows_of(values, ahead)), rows_of(ahead, ahead)

        return jax.lax.fori_loop(0, len(ahead).bit_length(), double, (values, ahead))

    def _roots(self) -> Int[Array, " states"]:
        """The first state of the cycle that each state leads to."""
        return rows_of(*self._doubled(jnp.minimum, jnp.arange(len(self.following), dtype=jnp.int32), self.following))

    def _until(self, roots: Array, rewards: Rewards) -> Rewards:
        stops = roots == jnp.arange(len(roots))
        return self._doubled(jnp.add, jnp.where(stops[:, None], 0, rewards), jnp.where(stops, roots, self.following))[0]

    def gains(self) -> Callable[[Rewards], Rewards]:
        roots = self._roots()

        def around(rewards: Rewards) -> Rewards:
            return rows_of(rewards + rows_of(self._until(roots, rewards), self.following), roots)

        lengths = around(jnp.ones((len(roots), 1)))
        return lambda rewards: around(rewards) / lengths

    def totals(self, rewards: Rewards) -> Rewards:
        return self._until(self._roots(), rewards)


def gains_and_biases(process: Chain | Path, rewards: Rewards) -> tuple[Rewards, Rewards]:
    """A bias is the sum of all rewards in excess of the gain. Its own long-run mean is 0."""
    gains_of = process.gains()
    totals = process.totals(rewards - (gains := gains_of(rewards)))
    return gains, totals - gains_of(totals)
