"""Everything that follows from one policy in one game."""

from collections.abc import Callable, Iterable
from functools import cached_property

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.arrays import einsum, expectation, mean_over_actions, quotient
from jaxmal.games.arrival import until_arrival
from jaxmal.games.base import Game, Policy, check_size
from jaxmal.games.chains import discounted, passages, restart_rate
from jaxmal.games.policies import as_users_see, with_state_axis
from jaxmal.games.returns import Chain, gains_and_biases


class Play:
    """An unbatched game under a policy. Arrays here always have a state axis, of length 1 in a normal form.

    The `policy` has a row for each of a player's observations, which by default are the states.
    """

    def __init__(self, game: Game, policy: tuple[Float[Array, "states actions"], ...]) -> None:
        self.game, self.policy = game, policy

    @cached_property
    def acting(self) -> tuple[Float[Array, "states actions"], ...]:
        """The policy in each state."""
        return tuple(self.game.by_state(player, x) for player, x in enumerate(self.policy))

    def average(self, table: Float[Array, "states *actions"], keep: int | None = None) -> Float[Array, "states ..."]:
        """The mean of `table[s, a1..aN, ...]` over everyone's actions but those of the player `keep`."""
        return mean_over_actions(table, [self.acting[player] for player in self.game.seats], keep)

    @cached_property
    def _as_given(self) -> Policy:
        return as_users_see(self.game, self.policy)

    @cached_property
    def _answered(self) -> Policy:
        return with_state_axis(self.game, self.game.expected_payoffs(self._as_given))

    def expected_rewards(self, player: int) -> Float[Array, "states actions"]:
        """Of each action, in one step."""
        return self.average(self.game.stage_rewards(player), player) if self.game.has_table else self._answered[player]

    def payoff_distribution(self, player: int) -> tuple[Float[Array, "1 outcomes"], Float[Array, "1 outcomes actions"]]:
        chance, payoffs = self.game.payoff_distribution(self._as_given)[player]
        return chance[None], payoffs[None]

    def by_action(self, table: Float[Array, "states *actions"]) -> Float[Array, "states actions ..."]:
        """Each player's `average` in turn, along one axis."""
        return jnp.concatenate([self.average(table, player) for player in range(self.game.num_players)], 1)

    def chance(self, skip: int | None = None) -> Float[Array, "states *actions"]:
        """The probability of each joint action, leaving out the factor of the player `skip`."""
        factors = [self.acting[player] for player in self.game.seats]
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

    def next_mean(
        self, values: Float[Array, "#states next kinds"], weights: Array | None = None
    ) -> Float[Array, "states *actions kinds"]:
        """`Σ_j T[s, a1..aN, j] values[s, j]`, with `weights` as in `flow`."""
        chance, following = self.game.outcomes()
        chance = chance if weights is None else chance * weights
        states = self.game.num_states
        if chance.shape[-1] == states > 1:
            formula, own = ("saj,jk->sak", values[0]) if len(values) == 1 else ("saj,sjk->sak", values)
            return einsum(formula, chance.reshape(states, -1, states), own).reshape(*chance.shape[:-1], -1)
        values = jnp.broadcast_to(values, (states, *values.shape[1:]))
        return chance * values[jnp.arange(states).reshape(-1, *(1,) * len(self.game.seats)), following[..., 0]]

    def with_jacobian(
        self, quantity: Callable[["Play"], Array], jacobian: Callable[["Play"], Array], any_chain: bool = False
    ) -> Array:
        """A quantity whose Jacobian in the policies, side by side, has a closed form. A `JacobianPlay` uses that.

        `any_chain` says that the closed form keeps its digits in nearly reducible chains too.
        """
        return quantity(self)

    @cached_property
    def chain(self) -> Float[Array, "states states"]:
        return self.flow(jnp.ones(()))

    @cached_property
    def process(self) -> Chain:
        return Chain(self.chain)

    def ahead(self, values: Float[Array, " states"], player: int) -> Float[Array, "states actions"]:
        """The next state's mean value after each of a player's actions."""
        return self.average(self.next_mean(values[None, :, None])[..., 0], player)

    @cached_property
    def long_run(self) -> Float[Array, " states"]:
        """`stationary`, in less time if nothing else needs the passages."""
        if self.game.num_states == 1:
            return jnp.ones(1)
        initial = self.game.initial_states()[:, None]
        return jax.vjp(self.process.gains(), initial)[1](initial)[0][:, 0]

    @cached_property
    def rewards(self) -> Float[Array, "states players"]:
        if not self.game.has_table:
            return by_player(map(expectation, self.policy, self._answered))
        return jnp.stack([self.average(self.game.stage_rewards(k)) for k in range(self.game.num_players)], -1)

    @cached_property
    def _gathered(self) -> Float[Array, "states kinds"]:
        """In one step: its duration, and each player's reward."""
        return jnp.concatenate([jnp.ones_like(self.rewards[:, :1]), self.rewards], 1)

    @cached_property
    def passages(self) -> Float[Array, "target origin kinds"]:
        return passages(self.chain, self._gathered)

    @cached_property
    def away(self) -> Float[Array, "states *actions kinds"]:
        """What is gathered after a joint action, until play is back in its state."""
        return self.next_mean(self.passages)

    @cached_property
    def absence(self) -> Float[Array, " states"]:
        """The mean number of steps between two visits."""
        return (self.chain * self.passages[..., 0]).sum(-1)

    @cached_property
    def elsewhere(self) -> Float[Array, "states kinds"]:
        """The chance that play never reaches a state, and the average reward that it earns in that event."""
        return self._elsewhere(self.passages)

    def _elsewhere(self, passages: Float[Array, "target origin kinds"]) -> Float[Array, "target kinds"]:
        return restart_rate(self.chain) * einsum("o,tok->tk", self.game.initial_states(), passages)

    @cached_property
    def stationary(self) -> Float[Array, " states"]:
        if self.game.num_states == 1:
            return jnp.ones(1)
        return jnp.maximum(1 - self.elsewhere[:, 0], 0) / (1 + self.absence)

    @cached_property
    def state_games(self) -> tuple[Float[Array, "states *actions"], ...]:
        """Each player's average reward when a joint action is played in one state and the policy elsewhere."""
        self.game.require_states("State games")
        self.game.require_table("A state game")
        stages = tuple(self.game.stage_rewards(k) for k in range(self.game.num_players))
        if self.game.num_states == 1:
            return stages
        return _excursion_means(stages, self.away, jnp.expand_dims(self.elsewhere, range(1, stages[0].ndim)))

    def state_game(self, state: Array) -> tuple[Float[Array, "*actions"], ...]:
        """One of the `state_games`, without solving for the others."""
        towards = until_arrival(self.chain, self._gathered, state)[None]
        stages = tuple(self.game.stage_rewards(k)[state] for k in range(self.game.num_players))
        return _excursion_means(stages, self.next_mean(towards)[state], self._elsewhere(towards)[0])

    def values(self, player: int, discount: Array | float) -> Float[Array, " states"]:
        """`V = (I − γP)⁻¹ r̄`."""
        return discounted(self.chain, self.rewards[:, player], jnp.asarray(discount, self.chain.dtype))

    def joint_q_values(self, player: int, discount: Array | float) -> Float[Array, "states *actions"]:
        """`Q = r + γ T V`, for each joint action."""
        future = self.next_mean(self.values(player, discount)[None, :, None])[..., 0]
        return self.game.stage_rewards(player) + discount * future

    def visits(self, player: int) -> Float[Array, " observations"]:
        """How often the player makes each observation."""
        if not self.game.hides_state:
            return self.long_run
        return einsum("so,s->o", self.game.observation_chances(player), self.long_run)

    def beliefs(self, player: int) -> Float[Array, "observations states"]:
        """The chance of each state, given the player's observation."""
        chances = self.game.observation_chances(player).T
        # The floor gives a belief even where play never goes.
        weights = chances * (self.long_run + restart_rate(chances))
        return quotient(weights, jnp.maximum(weights.sum(1, keepdims=True), restart_rate(chances) ** 2))

    def observed_q_values(self, player: int, discount: Array | float | None) -> Float[Array, "observations actions"]:
        """On the process of a player's observations, whose rewards and moves are averaged with its beliefs."""
        beliefs, x = self.beliefs(player), self.policy[player]
        stage = einsum("os,sa->oa", beliefs, self.expected_rewards(player))
        moves = self.average(self.next_mean(self.game.observation_chances(player)[None]), player)
        moves = einsum("os,sap->oap", beliefs, moves)
        chain, rewards = Chain(einsum("oa,oap->op", x, moves)), expectation(x, stage)
        if discount is None:
            gains, biases = gains_and_biases(chain, rewards)
            return stage - gains + einsum("oap,p->oa", moves, biases[:, 0])
        return stage + discount * einsum(
            "oap,p->oa", moves, chain.discounted(rewards, jnp.asarray(discount, x.dtype))[:, 0]
        )


def by_player(columns: Iterable[Float[Array, "rows 1"]]) -> Float[Array, "1 players"]:
    """In a game of one state, whether the players have an array each or share one."""
    return jnp.concatenate(list(columns)).T


def _excursion_means(stages: tuple[Array, ...], away: Array, elsewhere: Array) -> tuple[Array, ...]:
    """An excursion's reward over its duration. Play that never returns lasts 1 / restart_rate, which is huge."""
    reached = jnp.maximum(1 - elsewhere[..., 0], 0)
    means = (quotient(stage + away[..., k], 1 + away[..., 0]) for k, stage in enumerate(stages, 1))
    return tuple(elsewhere[..., k] + reached * mean for k, mean in enumerate(means, 1))


def outer(factors: list[Array]) -> Array:
    """The product `f1[s, a1] · f2[s, a2] ⋯`, as a table over states and joint actions."""
    table = factors[0]
    for factor in factors[1:]:
        table = table[..., None] * factor.reshape(len(factor), *(1,) * (table.ndim - 1), -1)
    return table
