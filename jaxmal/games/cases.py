"""All that can happen to a player in one step, by what it sees and by its own action."""

import dataclasses
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmal.core.arrays import einsum
from jaxmal.core.axes import pytree
from jaxmal.games.base import Game, check_size
from jaxmal.games.play import Play

Feedback = Float[Array, "states *actions #outcomes"] | None


@pytree
@dataclasses.dataclass(frozen=True)
class _Unlisted:
    def __getitem__(self, _: Any) -> NoReturn:
        raise TypeError(
            "A rule reads transition.actions, but this game has no table of joint actions. It has transition.action, "
            "and transition.payoffs for what each action would have paid."
        )


def joint_action(game: Game, actions: Any) -> Any:
    """For a `Transition`."""
    return tuple(actions) if game.has_table else _Unlisted()


class Cases(NamedTuple):
    """Arrays that broadcast to `(observations, own actions, outcomes)`."""

    chance: Array  # Given the observation and the action.
    reward: Array
    payoffs: Array  # The stage's reward, whatever the next state.
    actions: Any
    following: Any  # The next observation.


def mean_case(play: Play, player: int, feedback: Feedback) -> Cases:
    """One outcome, with the mean rewards. Any `feedback` takes the place of the step's own reward."""
    game, zero = play.game, np.int32(0)
    payoffs = play.expected_rewards(player)
    means = [payoffs if feedback is None else play.average(game.mean_over_outcomes(feedback), player), payoffs]
    means = [einsum("os,sa->oa", play.beliefs(player), each) for each in means] if game.hides_state else means
    actions = joint_action(game, [zero] * len(game.seats))
    return Cases(jnp.ones((*means[0].shape, 1)), means[0][..., None], means[1][..., None], actions, zero)


def all_cases(play: Play, player: int, feedback: Feedback) -> Cases:
    game = play.game
    if not game.has_table:
        chance, payoffs = play.payoff_distribution(player)
        chance, payoffs = jnp.broadcast_arrays(chance[:, None], payoffs.mT)
        return Cases(chance, payoffs, payoffs, _Unlisted(), np.int32(0))
    (chance, following), stage = game.outcomes(), game.stage_rewards(player)
    shape = (*stage.shape, chance.shape[-1])

    def by_own_action(table: Any) -> Array:
        return jax.lax.collapse(jnp.moveaxis(jnp.broadcast_to(table, shape), 1 + player, 1), 2)

    cases = Cases(
        play.chance(skip=player)[..., None] * chance,
        game.outcome_rewards(player) if feedback is None else feedback,
        stage[..., None],
        tuple(np.indices(shape, np.int32, sparse=True)[1:-1]),
        following,
    )
    cases = jax.tree.map(by_own_action, cases)
    return _by_observation(play, player, cases) if game.hides_state else cases


def _by_observation(play: Play, player: int, cases: Cases) -> Cases:
    """From cases by state. The outcomes then include the hidden state, and the next observation."""
    seen = play.game.observations[player]  # type: ignore[attr-defined]
    if seen.ndim == 1:
        chance, following = cases.chance[..., None], seen[cases.following][..., None]
    else:
        chance = cases.chance[..., None] * play.game.observation_chances(player)[cases.following]
        following = jnp.arange(seen.shape[-1], dtype=np.int32)
    chance = play.beliefs(player)[..., None, None, None] * chance
    check_size("The table of outcomes by observation, which this mean field needs,", chance.size)
    known = jax.tree.map(lambda table: table[..., None], cases)._replace(chance=chance, following=following)
    return jax.tree.map(lambda table: jax.lax.collapse(jnp.broadcast_to(table, chance.shape).swapaxes(1, 2), 2), known)


class Steps(NamedTuple):
    """All that can happen in one step, to all players at once. Arrays begin with the axes `(states, steps)`."""

    chance: Array  # Given the state.
    following: Array
    actions: Any
    own: tuple[Array, ...]
    rewards: tuple[Array, ...]
    payoffs: tuple[Array, ...]  # With an axis for the player's actions.


def all_steps(play: Play) -> Steps:
    """In a game with a table, or of one population."""
    game, players = play.game, range(play.game.num_players)
    if game.has_table:
        chance, following = game.outcomes()
        chance = play.chance()[..., None] * chance
        own = tuple(np.indices(chance.shape, np.int32, sparse=True)[1:-1])
        rewards = tuple(map(game.outcome_rewards, players))
        payoffs = [jnp.expand_dims(jnp.moveaxis(game.stage_rewards(k), 1 + k, -1), (1 + k, -2)) for k in players]
    else:
        (chance, table), following = play.payoff_distribution(0), jnp.int32(0)
        chance, own = (
            play.policy[0][..., None] * chance[:, None],
            (np.arange(table.shape[-1], dtype=np.int32)[:, None],),
        )
        rewards, payoffs = (table.mT,), [table[:, None]]

    def listed(table: Any, *trailing: int) -> Array:
        return jnp.broadcast_to(table, chance.shape + trailing).reshape(len(chance), -1, *trailing)

    arrays = jax.tree.map(listed, (chance, following, joint_action(game, own), own, rewards))
    return Steps(*arrays, tuple(map(listed, payoffs, game.num_actions)))  # type: ignore[call-arg]
