"""Games with states."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmal.core.arrays import normalise
from jaxmal.core.axes import Shape, own_axes, replace
from jaxmal.core.checks import (
    Numbers,
    Requirement,
    as_numbers,
    as_real,
    discount_factor,
    distribution,
    enforce,
    finite,
    on_host,
    within,
)
from jaxmal.games.base import Game, per_player_arrays
from jaxmal.games.names import Names, as_action_names, as_names
from jaxmal.games.states import as_initial, as_observations, numbered_observations


class MarkovGame(Game):
    """`rewards[k][s, a1..aN]` and `transitions[s, a1..aN, s′]`. Leading axes make a batch of games.

    Args:
        discount: None for average reward, a number, or a tuple with one per player.
        initial: the first state's name, index or distribution, uniform by default. It decides the long run of a
            reducible chain. Several indices make a batch, unless they read as a distribution, as `[0, 1]` does.
        successors: in place of `transitions`, the integer table `s′[s, a1..aN]` of a deterministic game.
        next_state_rewards: whether the rewards have a last axis for the next state, `rewards[k][s, a1..aN, s′]`.
        legal: a mask `[s, a]` per player. Entries for illegal actions are unused but still need to be valid numbers.
        observations: for each player, the chances `O[s, o]` of what it sees, or a table `o[s]` of integers. Policies,
            Q-values and `legal` then have a row for each observation.

    Examples:
        >>> game = jm.MarkovGame([[[1, 0], [0, 0]]], successors=[[0, 1], [1, 0]], discount=0.5)
        >>> print(jm.values(game, ([[1, 0], [0, 1]],))[:, 0])
        [2. 1.]
    """

    rewards: tuple[Float[Array, "... states joint_action"], ...] = eqx.field(
        metadata=own_axes(lambda self, _: 1 + self.num_players + self.next_state_rewards)
    )
    transitions: Float[Array, "... states joint_action states"] | None = eqx.field(
        metadata=own_axes(lambda self, _: 2 + self.num_players)
    )
    successors: Int[Array, "... states joint_action"] | None = eqx.field(
        metadata=own_axes(lambda self, _: 1 + self.num_players)
    )
    discount: Float[Array, "..."] | tuple[Float[Array, "..."], ...] | None
    initial: Float[Array, "... states"] = eqx.field(metadata=own_axes(1))
    legal: tuple[Bool[Array, "... states actions"], ...] | None = eqx.field(metadata=own_axes(2))
    observations: tuple[Array, ...] | None = eqx.field(metadata=own_axes(lambda _, leaf: 1 + (leaf.dtype.kind == "f")))
    observation_counts: Shape = eqx.field(static=True)
    next_state_rewards: bool = eqx.field(static=True)

    has_states: ClassVar[bool] = True
    has_table: ClassVar[bool] = True

    def __init__(
        self,
        rewards: Numbers,
        transitions: Numbers | None = None,
        discount: Numbers | None = None,
        initial: str | Numbers | None = None,
        *,
        successors: Numbers | None = None,
        next_state_rewards: bool = False,
        legal: Sequence[Any] | None = None,
        observations: Sequence[Any] | None = None,
        player_names: Sequence[str] | None = None,
        action_names: Sequence[Any] | None = None,
        state_names: Sequence[str] | None = None,
    ) -> None:
        axes = "the state, each player's action" + ", the next state" * next_state_rewards
        self.rewards, shape = per_player_arrays("rewards", rewards, axes, 1 + next_state_rewards)
        players, states = len(self.rewards), shape[0]
        table = shape[: 1 + players]
        self.next_state_rewards = next_state_rewards
        self.player_names = as_names("player_names", player_names, players, "player ")
        self.action_names = as_action_names(action_names, table[1:])
        self.state_names = as_names("state_names", state_names, states, "state ")

        if (transitions is None) == (successors is None):
            raise TypeError("A MarkovGame needs either transitions or, if it is deterministic, successors.")
        if next_state_rewards:
            _ending_in("rewards[0]", self.rewards[0], (*table, states), axes)
        self.transitions = self.successors = None
        if successors is None:
            axes = "state, each player's action, next state"
            self.transitions = _ending_in("transitions", as_real("transitions", transitions), (*table, states), axes)
        else:
            self.successors = _ending_in("successors", _integers(successors), table, "state, each player's action")

        self.initial = as_real("initial", np.full(states, 1 / states) if initial is None else _first(self, initial))
        self.observations, self.observation_counts = as_observations(observations, players, states)
        if isinstance(discount, tuple):
            self.discount = tuple(as_real("discount", each) for each in _per_player("discount", discount, players))
        else:
            self.discount = None if discount is None else as_real("discount", discount)
        self.legal = None
        if legal is not None:
            self.legal = tuple(
                _ending_in(f"legal[{k}]", _mask(f"legal[{k}]", mask), self.policy_shape(k), "state, action")
                for k, mask in enumerate(_per_player("legal", legal, players))
            )

    def requirements(self) -> Iterator[Requirement]:
        yield from (finite(f"rewards[{k}]", array) for k, array in enumerate(self.rewards))
        if self.successors is None:
            yield from distribution("transitions", self.transitions)
        else:
            yield within("successors", self.successors, 0, self.num_states - 1)
        yield from distribution("initial", self.initial)
        for k, seen in enumerate(self.observations or ()):
            name = f"observations[{k}]"
            yield from distribution(name, seen) if seen.dtype.kind == "f" else [within(name, seen, 0, np.inf)]
        yield from (discount_factor("discount", each) for each in jax.tree.leaves(self.discount))
        for k, mask in enumerate(self.legal or ()):
            count = on_host(mask).sum(-1)
            yield Requirement(f"the number of actions in legal[{k}]", count, count > 0, "needs to be at least 1")

    @property
    def reward_arrays(self) -> tuple[Array, ...]:
        return self.rewards

    def with_rewards(self, rewards: Sequence[Array]) -> Self:
        return replace(self, rewards=tuple(rewards))

    def centred(self) -> Self:
        """Also without what would blur a fine comparison: a rounded sum of transitions, or a huge unused reward."""
        game = self if self.legal is None else self.with_rewards(list(map(self._within_legal_range, self.rewards)))
        if self.transitions is not None:
            game = replace(game, transitions=normalise(self.transitions))
        return Game.centred(game)

    def _within_legal_range(self, rewards: Array) -> Array:
        """The rewards, with the largest legal one in place of those for illegal actions."""
        own = range(-1 - self.num_players - self.next_state_rewards, 0)
        used = jnp.array(True)
        for player, mask in enumerate(self.fully_observed().legal or ()):
            used &= jnp.expand_dims(mask, [axis for axis in own[1:] if axis != own[1 + player]])
        largest = jnp.where(used, rewards, -jnp.inf).max(tuple(own), keepdims=True)
        return jnp.where(used, rewards, jax.lax.stop_gradient(largest))

    def dense_transitions(self) -> Float[Array, "... states joint_action states"]:
        """`transitions`, also for a game that stores `successors`."""
        return jax.nn.one_hot(self.successors, self.num_states) if self.transitions is None else self.transitions

    def outcomes(self) -> tuple[Array, Array]:
        ones = (1,) * (self.num_players + 1)
        if self.successors is not None:
            return jnp.ones((*ones, 1)), self.successors[..., None]
        return self.dense_transitions(), jnp.arange(self.num_states, dtype=jnp.int32).reshape(*ones, -1)

    def outcome_rewards(self, player: int) -> Float[Array, "states *actions #outcomes"]:
        rewards = self.rewards[player]
        if not self.next_state_rewards:
            return rewards[..., None]
        return rewards if self.successors is None else jnp.take_along_axis(rewards, self.successors[..., None], -1)

    def initial_states(self) -> Float[Array, " states"]:
        return self.initial

    def legal_actions(self, player: int) -> Bool[Array, "states actions"]:
        return super().legal_actions(player) if self.legal is None else self.legal[player]

    @property
    def hides_state(self) -> bool:
        return self.observations is not None

    def observation_names(self, player: int) -> Names:
        return numbered_observations(self.observation_counts[player]) if self.hides_state else self.state_names

    def observation_chances(self, player: int) -> Float[Array, "states observations"]:
        if self.observations is None:
            return super().observation_chances(player)
        seen = self.observations[player]
        return normalise(seen) if seen.dtype.kind == "f" else jax.nn.one_hot(seen, self.observation_counts[player])

    def by_state(self, player: int, table: Float[Array, "observations actions"]) -> Float[Array, "states actions"]:
        if self.observations is None:
            return table
        seen = self.observations[player]
        return (
            jnp.matmul(normalise(seen), table, precision="highest") if seen.dtype.kind == "f" else table[..., seen, :]
        )

    def fully_observed(self) -> Self:
        """An action is legal in a state if it is after any observation there."""
        legal = self.legal and tuple(self.by_state(k, 1.0 * mask) > 0 for k, mask in enumerate(self.legal))
        return replace(self, observations=None, observation_counts=(), legal=legal) if self.hides_state else self

    def discount_of(self, player: int) -> Float[Array, ""] | None:
        return self.discount[player] if isinstance(self.discount, tuple) else self.discount


def _first(game: Game, initial: Any) -> Any:
    """The distribution of the first state."""
    given = as_initial(game, initial, ones_are_chances=True)
    return given.value if given.rank else (np.arange(game.num_states) == on_host(given.value)[..., None])


def _ending_in(name: str, array: Array, shape: Shape, axes: str) -> Array:
    if array.shape[-len(shape) :] != shape:
        raise ValueError(f"{name} has shape {array.shape}, but needs to end in {shape}, with the axes: {axes}.")
    return array


def _per_player(name: str, given: Sequence[Any], players: int) -> Sequence[Any]:
    if len(given) != players:
        raise ValueError(f"{name} has {len(given)} entries, but needs one for each of the {players} players.")
    return given


def _mask(name: str, given: Any) -> Bool[Array, "..."]:
    """A list of the legal actions' indices would otherwise pass for a mask."""
    values = on_host(as_numbers(name, given))
    enforce([Requirement(name, values, (values == 0) | (values == 1), "needs to be true or false, as in a mask")])
    return jnp.asarray(values, bool)


def _integers(successors: Any) -> Int[Array, "..."]:
    table = jnp.asarray(successors)
    if table.dtype.kind not in "iu":
        raise TypeError(f"successors has dtype {table.dtype}, but needs to hold state indices, as integers.")
    return table.astype(jnp.int32)
