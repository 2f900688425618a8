"""What every game offers, whatever its kind."""

import abc
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmal.core.axes import Module, Shape, batch_shape, batch_shapes
from jaxmal.core.checks import Requirement, as_real, within

Names = tuple[str, ...]
Policy = tuple[Float[Array, "... actions"], ...]

# The largest payoff table that a function here will build from a few numbers.
MAX_ENTRIES = 10**8
# Each player adds an array axis. Beyond 22 players, two actions each already exceed MAX_ENTRIES.
MAX_PLAYERS = 24


class Game(Module):
    """A game of any kind.

    The methods after `requirements` show an unbatched game as a Markov game, so that later code is written once. Their
    defaults describe a game of one state.
    """

    player_names: Names = eqx.field(static=True)
    action_names: tuple[Names, ...] = eqx.field(static=True)
    state_names: Names = eqx.field(static=True)

    has_states: ClassVar[bool] = False

    @property
    def num_players(self) -> int:
        return len(self.player_names)

    @property
    def num_actions(self) -> tuple[int, ...]:
        return tuple(map(len, self.action_names))

    @property
    def num_states(self) -> int:
        return len(self.state_names)

    @property
    def batch_shape(self) -> Shape:
        return batch_shape(self)

    @property
    def seats(self) -> tuple[int, ...]:
        """The player who acts on each action axis."""
        return tuple(range(self.num_players))

    def policy_shape(self, player: int) -> Shape:
        return self.table_shape(player)[not self.has_states :]

    def table_shape(self, player: int) -> Shape:
        """Of a policy with a state axis."""
        return len(self.observation_names(player)), self.num_actions[player]

    @property
    def hides_state(self) -> bool:
        return False

    def observation_names(self, player: int) -> Names:
        return self.state_names

    def require_states(self, what: str) -> None:
        if self.hides_state:
            raise ValueError(f"{what} are not defined in a game with observations, whose players do not see the state.")

    def state_index(self, state: int | str) -> int:
        return index_of("state", state, self.state_names)

    @abc.abstractmethod
    def requirements(self) -> Iterator[Requirement]: ...

    @abc.abstractmethod
    def outcome_rewards(self, player: int) -> Float[Array, "states *actions #outcomes"]: ...

    @abc.abstractmethod
    def with_rewards(self, rewards: Sequence[Array]) -> Self:
        """The same game with other arrays in place of `reward_arrays`."""

    @property
    @abc.abstractmethod
    def reward_arrays(self) -> tuple[Array, ...]:
        """Each player's payoffs or rewards, as they were given."""

    def rewards_within(self, player: int, low: float, high: float, need: str) -> Requirement:
        name = f"{'rewards' if self.has_states else 'payoffs'}[{player}]"
        return within(name, self.reward_arrays[player], low, high, need)

    def outcomes(self) -> tuple[Float[Array, "#states *actions outcomes"], Int[Array, "#states *actions outcomes"]]:
        """The chance and the next state of each outcome of a joint action."""
        shape = (1,) * (len(self.seats) + 2)
        return jnp.ones(shape), jnp.zeros(shape, jnp.int32)

    def stage_rewards(self, player: int) -> Float[Array, "states *actions"]:
        rewards = self.outcome_rewards(player)
        return rewards[..., 0] if rewards.shape[-1] == 1 else (rewards * self.outcomes()[0]).sum(-1)

    def initial_states(self) -> Float[Array, " states"]:
        return jnp.full(self.num_states, 1 / self.num_states)

    def legal_actions(self, player: int) -> Bool[Array, "states actions"]:
        """By observation."""
        return jnp.ones(self.table_shape(player), bool)

    def observation_chances(self, player: int) -> Float[Array, "states observations"]:
        return jnp.eye(self.num_states)

    def by_state(self, player: int, table: Float[Array, "observations actions"]) -> Float[Array, "states actions"]:
        """The mean of a table over what the player observes in each state."""
        return table

    def fully_observed(self) -> Self:
        return self

    def discount_of(self, player: int) -> Float[Array, ""] | float | None:
        return 0.0

    def centred(self) -> Self:
        """With each player's rewards shifted until their range touches 0, so that differences keep their digits."""

        def centre(array: Array, batch: Shape) -> Array:
            axes = tuple(range(len(batch), array.ndim))
            return array - jax.lax.stop_gradient(
                jnp.clip(0, array.min(axes, keepdims=True), array.max(axes, keepdims=True))
            )

        # The rewards are a game's first leaves.
        return self.with_rewards(list(map(centre, self.reward_arrays, batch_shapes(self))))

    def __repr__(self) -> str:
        parts = [
            f"{player}: {_listing(names)}" for player, names in zip(self.player_names, self.action_names, strict=True)
        ]
        parts += [f"states: {_listing(self.state_names)}"] * self.has_states
        parts += [f"batch: {self.batch_shape}"] * bool(self.batch_shape)
        return f"{type(self).__name__}({'; '.join(parts)})"


def with_exact_discounts(tree: Any) -> Any:
    """With each discount that was a float32 back at its decimal value, since 1 / (1 − γ) magnifies the rounding."""

    def one(path: Any, leaf: Array) -> Array:
        if not any(getattr(key, "name", "") == "discount" for key in path):
            return leaf
        decimal = jnp.round(leaf * 1e6) / 1e6
        return leaf + jax.lax.stop_gradient(jnp.where(decimal.astype(np.float32) == leaf, decimal - leaf, 0))

    return jax.tree.map_with_path(one, tree)


def _listing(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 6 else f"{', '.join(names[:3])}, … ({len(names)} in all)"


def index_of(kind: str, which: int | str, names: Names) -> int:
    if isinstance(which, str) and which in names:
        return names.index(which)
    if not isinstance(which, str) and 0 <= operator.index(which) < len(names):
        return operator.index(which)
    raise ValueError(f"There is no {kind} {which!r}; give an index below {len(names)} or one of: {_listing(names)}.")


def as_names(argument: str, given: Sequence[Any] | None, count: int, prefix: str = "") -> Names:
    if given is None:
        return tuple(f"{prefix}{index}" for index in range(count))
    names = (given,) if isinstance(given, str) else tuple(map(str, given))
    if len(names) != count:
        raise ValueError(f"{argument} has {len(names)} names, but the game needs {count}.")
    name, repeats = Counter(names).most_common(1)[0]
    if repeats > 1:
        raise ValueError(f"{argument} has {name!r:.40} {repeats} times, but the names need to differ.")
    return names


def distinct_names(labels: Sequence[str]) -> list[str]:
    """Other programs allow empty and repeated labels; those get their position."""
    if len(set(labels)) == len(labels) and all(labels):
        return list(map(str, labels))
    return [f"{label} {position}".strip() for position, label in enumerate(labels, 1)]


def as_action_names(given: Sequence[Any] | None, counts: Shape) -> tuple[Names, ...]:
    """`given` is one list of names for all players, or a list per player."""
    shared = given is None or all(np.ndim(name) == 0 for name in given)
    lists = [given] * len(counts) if given is None or shared else list(given)
    if len(lists) != len(counts):
        raise ValueError(f"action_names has {len(lists)} lists, but the game has {len(counts)} players.")
    return tuple(as_names(f"action_names[{k}]", names, counts[k]) for k, names in enumerate(lists))


def per_player_arrays(argument: str, given: Any, axes: str, extra_axes: int = 0) -> tuple[tuple[Array, ...], Shape]:
    """One array per player, and the shape that they share beyond any batch axes."""
    if not isinstance(given, Sequence | np.ndarray | Array) or isinstance(given, str) or len(given) == 0:
        raise TypeError(f"{argument} needs to be a tuple with one array per player, but is {given!r:.80}.")
    arrays = tuple(as_real(f"{argument}[{k}]", array) for k, array in enumerate(given))
    rank = len(arrays) + extra_axes
    shape = arrays[0].shape[-rank:]
    for k, array in enumerate(arrays):
        if array.ndim < rank or 0 in array.shape[-rank:]:
            raise ValueError(
                f"{argument}[{k}] has shape {array.shape}, but with {len(arrays)} players it needs {rank} non-empty "
                f"axes: {axes}. Pass a tuple with one such array per player."
            )
        if array.shape[-rank:] != shape:
            raise ValueError(
                f"{argument}[{k}] has shape {array.shape}, but {argument}[0] ends in {shape}. "
                f"All players' arrays need the same axes in the same order: {axes}."
            )
    return arrays, shape


def check_players(count: int) -> None:
    if count > MAX_PLAYERS:
        raise ValueError(f"The game would have {count:,} players, but the limit is {MAX_PLAYERS}.")


def check_size(what: str, entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise ValueError(f"{what} would have more than {MAX_ENTRIES:,} entries, which is the limit.")
