"""What a player could gain by deviating."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmal.analysis.programs import for_rows
from jaxmal.analysis.rows import Rows
from jaxmal.core.arrays import best_value, einsum
from jaxmal.games.base import Game, Policy
from jaxmal.games.chains import accumulate, restart_rate
from jaxmal.games.evaluation import evaluate
from jaxmal.games.play import Play

_MOST_IMPROVEMENTS = 1000


def regret(game: Game, policy: Any) -> Float[Array, "... players"]:
    """Each player's gain from its best deviation, per step.

    Under average reward that is the gain from the game's `initial` distribution. Under discounting it is the largest
    gain over start states, times 1 − γ.
    """
    return evaluate(regrets, game, policy)


def regrets(play: Play) -> Float[Array, " players"]:
    game = play.game.centred()
    play, players = Play(game, play.policy), range(game.num_players)
    if game.num_states == 1:
        payoffs = [play.average(game.stage_rewards(k), k) for k in players]
        shortfalls = [best_value(payoffs[k], game.legal_actions(k))[:, None] - payoffs[k] for k in players]
        return jnp.stack([(x * shortfall).sum() for x, shortfall in zip(play.policy, shortfalls, strict=True)])
    # At a best reply, its own motion does not change the value; so it can be found without derivatives.
    replies = _best_replies(*jax.lax.stop_gradient((game, play.policy)))
    both = jax.tree.map(lambda *pair: jnp.stack(pair), _deviations(play, replies), _processes([play] * len(players)))
    best, now = jax.vmap(functools.partial(_per_step, game))(*both)[..., 0]
    gains = best - now
    return jnp.maximum((game.initial_states() * gains).sum(-1) if game.discount_of(0) is None else gains.max(-1), 0)


def _judged(game: Game, policy: Policy) -> tuple[Array, Array]:
    sizes = jnp.stack([abs(game.centred().stage_rewards(k)) for k in range(game.num_players)], -1)
    return regrets(Play(game, policy)), Play(game, policy).average(sizes).max(0)


def regret_of_rows(
    game: Game, policy: Rows | Policy, share: float = 0.0
) -> tuple[Float[np.ndarray, "rows players"], np.ndarray]:
    """Also whether each row's regrets are below a share of the size of its payoffs, in the state where that is largest.

    Measured against all payoffs, a huge penalty on an action that nobody takes would excuse any regret.
    """
    regret, stakes = for_rows(_judged, (game,), policy)
    return regret, (regret <= share * stakes + rounding(game)).all(-1)


def payoff_ranges(game: Game) -> Float[np.ndarray, " players"]:
    return np.array([np.ptp(np.asarray(array)) or 1 for array in game.reward_arrays])


def rounding(game: Game) -> Float[np.ndarray, " players"]:
    """The error that a player's values may have whatever the policy."""
    return 4e-15 * payoff_ranges(game)


def values_per_step(play: Play) -> Float[Array, "players states"]:
    """From each state: the average reward, or the discounted value times 1 − γ."""
    return _per_step(play.game, *_processes([play] * play.game.num_players))[..., 0]


def _processes(plays: list[Play]) -> tuple[Float[Array, "players states states"], Float[Array, "players states 1"]]:
    """Each player's chain and rewards in its own play. They are stacked so that one compiled solve serves them all."""
    rewards = [play.rewards[:, k, None] for k, play in enumerate(plays)]
    return jnp.stack([play.chain for play in plays]), jnp.stack(rewards)


def _deviations(play: Play, actions: Int[Array, "players states"]) -> tuple[Array, Array]:
    def deviation(player: int, count: int) -> Play:
        own = jax.nn.one_hot(actions[player], count)
        return Play(play.game, (*play.policy[:player], own, *play.policy[player + 1 :]))

    return _processes([deviation(*each) for each in enumerate(play.game.num_actions)])


def _per_step(game: Game, chains: Array, rewards: Float[Array, "players states kinds"]) -> Array:
    def one(chain: Array, rewards: Array, discount: Array | None) -> Array:
        chain, leak = (chain, restart_rate(chain)) if discount is None else (discount * chain, 1 - discount)
        return leak * accumulate(chain, rewards, leak)

    discounts = [game.discount_of(k) for k in range(game.num_players)]
    return jax.vmap(one)(chains, rewards, None if discounts[0] is None else jnp.array(discounts))


def _best_replies(game: Game, policy: Policy) -> Int[Array, "players states"]:
    """Policy iteration. Without a discount it ranks actions by gain and then by bias, as reducible chains need."""
    play, players, rows = Play(game, policy), range(game.num_players), jnp.arange(game.num_states)
    stage = [play.average(game.stage_rewards(k), k) for k in players]
    eps = 16 * jnp.finfo(stage[0].dtype).eps

    def ahead(values: Array, player: int) -> Array:
        return play.average(play.next_mean(values[player, None])[..., 0], player)

    def near_best(scores: Array, among: Array) -> Array:
        return among & (scores >= best_value(scores, among)[:, None] - eps * abs(scores).max())

    def improve(state: Any) -> Any:
        actions, _, count = state
        (chains, rewards), among = _deviations(play, actions), [game.legal_actions(k) for k in players]
        if game.discount_of(0) is None:
            identity = jnp.broadcast_to(jnp.eye(len(rows)), chains.shape)
            limits = _per_step(game, chains, identity)
            gains = einsum("psj,pjk->psk", limits, rewards)
            future = jnp.nan_to_num(jnp.linalg.solve(identity - chains + limits, rewards - gains))
            among = [near_best(ahead(gains, k), among[k]) for k in players]
        else:
            discounts = jnp.array([game.discount_of(k) for k in players])[:, None, None]
            future = discounts / (1 - discounts) * _per_step(game, chains, rewards)
        best = [near_best(stage[k] + ahead(future, k), among[k]) for k in players]
        kept = jnp.stack([mask[rows, own] for mask, own in zip(best, actions, strict=True)])
        return jnp.where(kept, actions, jnp.stack([mask.argmax(-1) for mask in best])), ~kept.all(), count + 1

    start = jnp.stack([jnp.where(game.legal_actions(k), stage[k], -jnp.inf).argmax(-1) for k in players])
    return jax.lax.while_loop(lambda state: state[1] & (state[2] < _MOST_IMPROVEMENTS), improve, (start, True, 0))[0]
