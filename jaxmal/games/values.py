"""From a policy to its values, and from Q-values back to a policy."""

import dataclasses
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmal.backend import Job, Mode, run_batch
from jaxmal.core.arrays import greedy
from jaxmal.core.axes import Ranked
from jaxmal.games.base import Game, Policy, PolicyLike
from jaxmal.games.evaluation import evaluate
from jaxmal.games.play import Play
from jaxmal.games.policies import (
    as_users_see,
    check_game,
    one_per_player,
    player_array,
    with_state_axis,
)
from jaxmal.games.returns import gains_and_biases


def _gains_and_values(play: Play) -> tuple[Float[Array, "states players"] | float, Float[Array, "states players"]]:
    discounts = [play.game.discount_of(k) for k in range(play.game.num_players)]
    if not play.game.has_states:
        return 0.0, play.rewards
    if discounts[0] is None:
        return gains_and_biases(play.process, play.rewards)
    if all(each is discounts[0] for each in discounts):
        return 0.0, play.process.discounted(play.rewards, jnp.asarray(discounts[0]))
    return 0.0, jax.vmap(play.process.discounted, (1, 0), 1)(play.rewards[..., None], jnp.array(discounts))[..., 0]


def _values(play: Play) -> Array:
    return _gains_and_values(play)[1]


def _action_values(play: Play) -> Policy:
    game, players = play.game, range(play.game.num_players)
    if game.hides_state:
        return tuple(play.observed_q_values(k, game.discount_of(k)) for k in players)
    if not game.has_states:
        return as_users_see(game, tuple(map(play.expected_rewards, players)))
    gains, values = _gains_and_values(play)

    def one(player: int) -> Array:
        stage, discount = play.expected_rewards(player), game.discount_of(player)
        future = play.ahead(values[:, player], player)
        return stage + (future - jnp.asarray(gains)[:, player, None] if discount is None else discount * future)

    return as_users_see(game, tuple(map(one, players)))


def values(game: Game, policy: PolicyLike) -> Float[Array, "... states players"]:
    """`V = r̄ + γ P V`. Without a discount it is the differential value `h = r̄ − g + P h`, whose long-run mean is 0.

    Args:
        policy: an array per player. A normal form has one state, whose value is the expected payoff.

    Returns:
        An array `(..., states, players)`.

    Examples:
        >>> game = jm.with_memory(jm.games.stag_hunt(), 0, discount=0.5)
        >>> print(jm.values(game, ([[1, 0]], [[1, 0]])))
        [[8. 8.]]
    """
    return evaluate(_values, game, policy, pure=True)


def action_values(game: Game, policy: PolicyLike) -> Policy:
    """`Q = r + γ T V`, averaged over the others' actions, or without a discount `Q = r − g + T h`.

    Args:
        game: if it has observations, the Q-values are those of the process on each player's own.

    Returns:
        An array per player, in the shape of its policy.

    Examples:
        >>> print(jm.action_values(jm.games.stag_hunt(), ([1, 0], [1, 0]))[0])
        [4. 3.]
    """
    return evaluate(_action_values, game, policy, pure=True)


def greedy_policy(game: Game, q: PolicyLike) -> Policy:
    """The legal actions with the highest Q-value. Tied ones share equally.

    Args:
        q: an array or `QValues` per player, with any leading axes.

    Returns:
        An array per player.

    Examples:
        >>> print(*jm.greedy_policy(jm.games.stag_hunt(), ([1, 2], [3, 3])))
        [0. 1.] [0.5 0.5]
    """
    entries = one_per_player(check_game(game), "q", q)
    if any(each is None for each in entries):
        raise ValueError("q has None for a player, who keeps no Q-values. Give that player's policy in their place.")
    tables = [vars(each)["values"] if isinstance(each, eqx.Module) else each for each in entries]
    tables = [player_array(game, "q", player, table) for player, table in enumerate(tables)]
    return run_batch(_Greedy(), (game, Ranked(tables, 1 + game.has_rows)))[0]


@dataclasses.dataclass(frozen=True)
class _Greedy(Job):
    unit: ClassVar[str] = "policy"
    compact: ClassVar[bool] = True

    def __call__(self, inputs: tuple[Game, Ranked], mode: Mode) -> tuple[Policy, Array]:
        game, tables = inputs[0], with_state_axis(inputs[0], inputs[1].value)
        failed = jnp.array([jnp.isnan(q).any() for q in tables]).any()
        policy = tuple(greedy(q, game.legal_actions(k)) for k, q in enumerate(tables))
        return as_users_see(game, policy), failed.astype(np.int32)
