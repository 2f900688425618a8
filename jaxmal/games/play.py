"""Everything that follows from one policy in one game."""

import math
from functools import cached_property

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.arrays import einsum, quotient
from jaxmal.games.base import Game, check_size
from jaxmal.games.chains import discounted, passages, restart_rate


class Play:
    """An unbatched game under a policy. Arrays here always have a state axis, of length 1 in a normal form."""

    def __init__(self, game: Game, policy: tuple[Float[Array, "states actions"], ...]) -> None:
        self.game, self.policy = game, policy

    def average(self, table: Float[Array, "states *actions"], keep: int | None = None) -> Float[Array, "states ..."]:
        """The mean of `table[s, a1..aN, ...]` over everyone's actions but those of the player `keep`."""
        for seat, player in reversed(list(enumerate(self.game.seats))):
            if seat != keep:
                # XLA aborts on products with many axes.
                states, *others = table.shape
                count = others.pop(seat)
                folded = states, math.prod(others[:seat]), count, math.prod(others[seat:])
                table = einsum("sbal,sa->sbl", table.reshape(folded), self.policy[player])
                table = table.reshape(len(table), *others)
        return table

    def chance(self, skip: int | None = None) -> Float[Array, "states *actions"]:
        """The probability of each joint action, leaving out the factor of the player `skip`."""
        factors = [self.policy[player] for player in self.game.seats]
        return outer([jnp.ones_like(factor) if seat == skip else factor for seat, factor in enumerate(factors)])

    def flow(self, weights: Float[Array, "states *actions #outcomes"]) -> Float[Array, "states states"]:
        """`Σ weights · P(joint action, next state | state)`, by state and next state."""
        chance, following = self.game.outcomes()
        states = self.game.num_states
        check_size(f"The chain on {states:,} states, which models and averages need,", states**2)
        if chance.shape[-1] == states > 1:
            return self.average(chance * weights)
        moves = (self.chance()[..., None] * weights).reshape(states, -1)
        return jnp.zeros((states, states)).at[jnp.arange(states)[:, None], following.reshape(states, -1)].add(moves)

    def next_mean(self, values: Float[Array, "#states next kinds"]) -> Float[Array, "states *actions kinds"]:
        """`Σ_j T[s, a1..aN, j] values[s, j]`."""
        chance, following = self.game.outcomes()
        states = self.game.num_states
        values = jnp.broadcast_to(values, (states, *values.shape[1:]))
        if chance.shape[-1] == states > 1:
            means = einsum("saj,sjk->sak", chance.reshape(states, -1, states), values)
            return means.reshape(*chance.shape[:-1], -1)
        return values[jnp.arange(states).reshape(-1, *(1,) * len(self.game.seats)), following[..., 0]]

    @cached_property
    def chain(self) -> Float[Array, "states states"]:
        return self.flow(jnp.ones(()))

    @cached_property
    def rewards(self) -> Float[Array, "states players"]:
        return jnp.stack([self.average(self.game.stage_rewards(k)) for k in range(self.game.num_players)], -1)

    @cached_property
    def _passages(self) -> Float[Array, "target origin 1+players"]:
        return passages(self.chain, jnp.concatenate([jnp.ones_like(self.rewards[:, :1]), self.rewards], 1))

    @cached_property
    def _elsewhere(self) -> Float[Array, "states 1+players"]:
        """The chance that play never reaches a state, and the average reward that it earns in that event."""
        return restart_rate(self.chain) * einsum("o,tok->tk", self.game.initial_states(), self._passages)

    @cached_property
    def _reached(self) -> Float[Array, " states"]:
        return jnp.maximum(1 - self._elsewhere[:, 0], 0)

    @cached_property
    def stationary(self) -> Float[Array, " states"]:
        if self.game.num_states == 1:
            return jnp.ones(1)
        return self._reached / (1 + (self.chain * self._passages[..., 0]).sum(-1))

    @cached_property
    def average_reward(self) -> Float[Array, " players"]:
        return einsum("s,sk->k", self.stationary, self.rewards)

    @cached_property
    def state_games(self) -> tuple[Float[Array, "states *actions"], ...]:
        """Each player's average reward when a joint action is played in one state and the policy elsewhere.

        It is the reward of an excursion from that state over its duration.
        """
        stages = [self.game.stage_rewards(k) for k in range(self.game.num_players)]
        if self.game.num_states == 1:
            return tuple(stages)
        away = self.next_mean(self._passages)
        by_state = (slice(None), *(None,) * len(self.game.seats))
        # Play that never returns lasts 1 / restart_rate, which is huge.
        means = [quotient(stage + away[..., k], 1 + away[..., 0]) for k, stage in enumerate(stages, 1)]
        return tuple(
            self._elsewhere[:, k][by_state] + self._reached[by_state] * mean for k, mean in enumerate(means, 1)
        )

    def values(self, player: int, discount: Array | float) -> Float[Array, " states"]:
        """`V = (I − γP)⁻¹ r̄`."""
        return discounted(self.chain, self.rewards[:, player], jnp.asarray(discount, self.chain.dtype))

    def joint_q_values(self, player: int, discount: Array | float) -> Float[Array, "states *actions"]:
        """`Q = r + γ T V`, for each joint action."""
        future = self.next_mean(self.values(player, discount)[None, :, None])[..., 0]
        return self.game.stage_rewards(player) + discount * future


def outer(factors: list[Array]) -> Array:
    """The product `f1[s, a1] · f2[s, a2] ⋯`, as a table over states and joint actions."""
    table = factors[0]
    for factor in factors[1:]:
        table = table[..., None] * factor.reshape(len(factor), *(1,) * (table.ndim - 1), -1)
    return table
