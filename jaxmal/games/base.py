"""What every game offers, whatever its kind."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmal.core.arrays import einsum, mean_over_actions, normalise
from jaxmal.core.axes import Module, Shape, batch_shape, batch_shapes, over_batch
from jaxmal.core.checks import Numbers, Requirement, as_count, as_real, enforce, within
from jaxmal.core.tables import row
from jaxmal.games.names import Names, as_names, index_of, listing

type PolicyLike = Sequence[Numbers]
Policy = tuple[Float[Array, "... actions"], ...]

# The largest payoff table that a function here will build from a few numbers.
MAX_ENTRIES = 10**8
# Each player adds an array axis. Beyond 22 players, two actions each already exceed MAX_ENTRIES.
MAX_PLAYERS = 24


class Game(Module):
    """A game of any kind. For a kind of your own, with one state, subclass it and define `expected_payoffs`.

    Args:
        actions: a count or a list of names. One of those per player, in a tuple, makes a game of separate players.
        players: makes a game of so many players with the same actions, who share one array `(players, actions)`.
            With neither, it is the game of one population.

    Examples:
        >>> class Minority(jm.Game):
        ...     def expected_payoffs(self, policy):
        ...         return (policy[0] - policy[0].sum(0),)
        >>> print(jm.regret(Minority(2, players=3), ([[1, 0], [1, 0], [1, 0]],)))
        [2. 2. 2.]
    """

    player_names: Names = eqx.field(static=True)
    action_names: tuple[Names, ...] = eqx.field(static=True)
    state_names: Names = eqx.field(static=True)
    players: int | None = eqx.field(static=True, default=None, kw_only=True)
    # What a user's subclass computed at the last call, so that compiled code is reused only while it is right.
    code: Any = eqx.field(static=True, default=None, kw_only=True, repr=False)

    has_states: ClassVar[bool] = False
    # Whether it lists the rewards of all joint actions. The methods from `outcome_rewards` on need that.
    has_table: ClassVar[bool] = False

    def __init__(self, actions: Any, *, players: int | None = None) -> None:
        separate = isinstance(actions, tuple) and not any(isinstance(each, str) for each in actions)
        if separate and players is not None:
            raise ValueError("actions has an entry per player, but players= needs all to have the same actions.")
        self.action_names = tuple(map(_as_actions, actions if separate else [actions]))
        self.players = None if players is None else as_count("players", players)
        alone = ("population" if players is None else "players",)
        self.player_names = as_names("player_names", None, len(actions), "player ") if separate else alone
        self.state_names, self.code = ("0",), None

    def __check_init__(self) -> None:
        batch_shape(self)
        enforce(self.requirements())

    def requirements(self) -> Iterable[Requirement]:
        """Conditions on the game's numbers."""
        return ()

    def expected_payoffs(self, policy: Policy) -> Policy:
        """Each action's expected payoff in one step, in the shape of the `policy`, which has no batch axes."""
        if not self.has_table:
            raise TypeError(f"{type(self).__name__} needs to define expected_payoffs(self, policy).")
        acting = [self.by_state(k, policy[k].reshape(self.table_shape(k))) for k in self.seats]
        means = [mean_over_actions(self.stage_rewards(k), acting, k) for k in range(self.num_players)]
        return tuple(each if self.has_states else each[0] for each in means)

    @property
    def random_numbers(self) -> int:
        """How many `sample_payoffs` gets."""
        return 0

    def sample_payoffs(self, policy: Policy, actions: tuple[Array, ...], random: Float[Array, " numbers"]) -> Policy:
        """What each action would have paid in one step, in which the players drew `actions` from the `policy`.

        By default a player meets the others' actions, and a population's member gets the expected payoffs.
        """
        return self.expected_payoffs(
            policy if self.is_population else tuple(map(jax.nn.one_hot, actions, self.num_actions))
        )

    def sample_by_row(self, policy: Policy, actions: tuple[Array, ...], random: Array) -> Callable[[int, Array], Array]:
        """`sample_payoffs` as a function of an array and a row in it, for a loop that takes the rows in turn."""
        payoffs = self.sample_payoffs(policy, actions, random)
        return lambda player, index: row(payoffs[player].reshape(self.table_shape(player)), index)

    def payoff_distribution(self, policy: Policy) -> tuple[tuple[Array, Array], ...]:
        """For each of the policy's arrays, the chances `(..., outcomes)` of the payoffs `(..., outcomes, actions)`.

        Only the mean fields of rules that are not linear in their rewards need it.
        """
        if not self.is_population or self.random_numbers:
            raise TypeError(
                f"This model needs more than the mean payoffs, so {type(self).__name__} has to define "
                "payoff_distribution(self, policy). simulate works without it."
            )
        return ((jnp.ones(1), self.expected_payoffs(policy)[0][None]),)

    def payoffs_among(self, counts: Float[Array, " kinds"], size: int, kinds: Any = None) -> Float[Array, " kinds"]:
        """Among so many members, who do not meet themselves. `kinds` lists the actions that are counted."""
        used = jnp.eye(self.num_actions[0]) if kinds is None else jax.nn.one_hot(kinds, *self.num_actions)
        others = normalise(einsum("ak,kb->ab", jnp.maximum(counts - jnp.eye(len(counts)), 0), used))
        payoffs = jax.vmap(lambda shares: self.expected_payoffs((shares,))[0])(others)
        return jnp.where(used > 0, payoffs, 0).sum(-1)

    def check_population(self, size: int) -> None:
        if not self.is_population:
            raise TypeError(f"A finite population plays a PopulationGame or a GroupGame, not a {type(self).__name__}.")

    def reward_bounds(self, player: int) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The lowest and the highest reward. Without a table, the default looks only at some policies."""
        if self.has_table:
            return self.reward_arrays[player].min(), self.reward_arrays[player].max()

        def when_all_play(action: Array) -> Array:
            """An action that a player lacks stands for its uniform policy."""
            rows = [jnp.where(action < n, jax.nn.one_hot(action, n), 1 / n) for n in self.num_actions]
            shapes = map(self.policy_shape, range(self.num_players))
            return self.expected_payoffs(tuple(map(jnp.broadcast_to, rows, shapes)))[player]

        payoffs = jax.vmap(when_all_play)(jnp.arange(max(self.num_actions) + 1))
        return payoffs.min(where=jnp.isfinite(payoffs), initial=np.inf), payoffs.max(
            where=jnp.isfinite(payoffs), initial=-np.inf
        )

    @property
    def is_population(self) -> bool:
        return self.num_players == 1 and not self.has_rows and (len(self.seats) == 2 or not self.has_table)

    @property
    def has_rows(self) -> bool:
        """Whether a policy has an axis before its actions, for states, observations or players."""
        return self.has_states or self.players is not None

    @property
    def num_players(self) -> int:
        """The arrays in a policy. A population has one, and so have all the `players` of a network."""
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
        return self.table_shape(player)[not self.has_rows :]

    def table_shape(self, player: int) -> Shape:
        """Of a policy with a state axis."""
        return len(self.observation_names(player)), self.num_actions[player]

    @property
    def hides_state(self) -> bool:
        return False

    def observation_names(self, player: int) -> Sequence[Any]:
        """Of a policy's rows."""
        return self.state_names if self.players is None else range(self.players)

    def require_table(self, what: str, advice: str = "") -> None:
        if not self.has_table:
            name = type(self).__name__
            raise TypeError(f"{what} needs a table of all joint actions, which a {name} lacks. {advice}".strip())

    def require_states(self, what: str) -> None:
        if self.hides_state:
            raise ValueError(f"{what} are not defined in a game with observations, whose players do not see the state.")

    def state_index(self, state: int | str) -> int:
        return index_of("state", state, self.state_names)

    @property
    def reward_arrays(self) -> tuple[Array, ...]:
        """For each player, an array to which a constant can be added without changing any choice; or none at all."""
        return ()

    def with_rewards(self, rewards: Sequence[Array]) -> Self:
        """The same game with other arrays in place of `reward_arrays`."""
        return self

    def rewards_within(self, player: int, low: float, high: float, need: str) -> Requirement:
        if self.has_table:
            name = f"{'rewards' if self.has_states else 'payoffs'}[{player}]"
            return within(name, self.reward_arrays[player], low, high, need)
        lowest, highest = _bounds(self, player)
        # A sum or a mean of payoffs may be rounded to just beyond a bound.
        worst = jnp.where(lowest < low - 1e-6, lowest, highest)
        return within("A player's payoff in one step", worst, low - 1e-6, high + 1e-6, need)

    def outcome_rewards(self, player: int) -> Float[Array, "states *actions #outcomes"]:
        self.require_table("This call")
        raise NotImplementedError

    def outcomes(self) -> tuple[Float[Array, "#states *actions outcomes"], Int[Array, "#states *actions outcomes"]]:
        """The chance and the next state of each outcome of a joint action."""
        shape = (1,) * (len(self.seats) + 2)
        return jnp.ones(shape), jnp.zeros(shape, jnp.int32)

    def stage_rewards(self, player: int) -> Float[Array, "states *actions"]:
        return self.mean_over_outcomes(self.outcome_rewards(player))

    def mean_over_outcomes(self, rewards: Float[Array, "states *actions #outcomes"]) -> Float[Array, "states *actions"]:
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
            f"{player}: {listing(names)}" for player, names in zip(self.player_names, self.action_names, strict=True)
        ]
        parts += [f"states: {listing(self.state_names)}"] * self.has_states
        parts += [f"{self.players} players"] * (self.players is not None)
        parts += [f"batch: {self.batch_shape}"] * bool(self.batch_shape)
        return f"{type(self).__name__}({'; '.join(parts)})"


@functools.partial(jax.jit, static_argnums=1)
def _bounds(game: Game, player: int) -> tuple[Array, Array]:
    return over_batch(lambda game: game.reward_bounds(player), game)


def _as_actions(actions: Any) -> Names:
    if np.ndim(actions) == 0:
        return as_names("actions", None, as_count("actions", actions, most=MAX_ENTRIES // 100))
    return as_names("actions", actions, as_count("The number of actions", len(actions)))


def with_exact_discounts(tree: Any) -> Any:
    """With each discount that was a float32 back at its decimal value, since 1 / (1 − γ) magnifies the rounding."""

    def one(path: Any, leaf: Array) -> Array:
        if not any(getattr(key, "name", "") == "discount" for key in path):
            return leaf
        decimal = jnp.round(leaf * 1e6) / 1e6
        return leaf + jax.lax.stop_gradient(jnp.where(decimal.astype(np.float32) == leaf, decimal - leaf, 0))

    return jax.tree.map_with_path(one, tree)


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
