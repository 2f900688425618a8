"""What a player could gain by deviating."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmal.analysis.programs import compiled, for_rows
from jaxmal.analysis.rows import Rows
from jaxmal.core.arrays import best_value, expectation
from jaxmal.games.base import Game, Policy, PolicyLike
from jaxmal.games.evaluation import evaluate
from jaxmal.games.play import Play, by_player
from jaxmal.games.policies import as_users_see, check_game
from jaxmal.games.returns import gains_and_biases

_MOST_IMPROVEMENTS = 1000


def regret(game: Game, policy: PolicyLike, *, by_state: bool = False) -> Float[Array, "... players"]:
    """Each player's gain from its best deviation, per step.

    Under average reward that is the gain from the game's `initial` distribution. Under discounting it is the largest
    gain over start states, times 1 − γ.

    Args:
        by_state: give the gain from each start state.

    Returns:
        An array `(..., players)`, or `(..., states, players)`.

    Examples:
        >>> print(jm.regret(jm.games.stag_hunt(), ([1, 0], [0, 1])))
        [2. 1.]
    """
    check_game(game).require_states("Best responses and regret")
    return evaluate(_regrets_by_state if by_state else regrets, game, policy, pure=True)


def best_response(game: Game, policy: PolicyLike) -> Policy:
    """For each player, a pure policy that is best from every state while the others keep theirs.

    Args:
        policy: an array per player.

    Returns:
        An array per player. Of equally good actions it has one.

    Examples:
        >>> print(*jm.best_response(jm.games.stag_hunt(), ([1, 0], [0, 1])))
        [0. 1.] [1. 0.]
    """
    check_game(game).require_states("Best responses and regret")
    return evaluate(_best_responses, game, policy, pure=True)


def _best_responses(play: Play) -> Policy:
    play, game = _centred(play, jax.lax.stop_gradient), play.game
    actions = (
        _best_replies(play)
        if game.has_states
        else [play.expected_rewards(k).argmax(-1) for k in range(game.num_players)]
    )
    return as_users_see(play.game, tuple(map(jax.nn.one_hot, actions, play.game.num_actions)))


def _centred(play: Play, change: Callable[[Any], Any] = lambda inputs: inputs) -> Play:
    return type(play)(*change((play.game.centred(), play.policy)))


def _regrets_by_state(play: Play) -> Float[Array, "states players"]:
    return jnp.maximum(_gains(play), 0)


def regrets(play: Play) -> Float[Array, " players"]:
    game, gains = play.game, _gains(play)
    return jnp.maximum(game.initial_states() @ gains if game.discount_of(0) is None else gains.max(0), 0)


def _gains(given: Play) -> Float[Array, "states players"]:
    play, game, players = _centred(given), given.game, range(given.game.num_players)
    if game.num_states == 1:
        payoffs = list(map(play.expected_rewards, players))
        shortfalls = [best_value(payoffs[k], game.legal_actions(k))[:, None] - payoffs[k] for k in players]
        return by_player(map(expectation, play.policy, shortfalls))
    # At a best reply, its own motion does not change the value; so it can be found without derivatives.
    replies = _best_replies(_centred(given, jax.lax.stop_gradient))
    both = jax.tree.map(lambda *pair: jnp.stack(pair), _deviations(play, replies), _processes([play] * len(players)))
    best, now = jax.lax.map(lambda each: _per_step(game, *each), both)
    return (best - now).T


def _judged(game: Game, policy: Policy) -> tuple[Array, Array]:
    if not game.has_table:
        play = Play(game.centred(), policy)
        stakes = (abs(play.expected_rewards(k)) for k in range(game.num_players))
        return regrets(play), by_player(map(expectation, policy, stakes))[0]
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


def _bounds(game: Game) -> list[Any]:
    return [game.reward_bounds(player) for player in range(game.num_players)]


def payoff_bounds(game: Game) -> Float[np.ndarray, "players 2"]:
    # A table's need no compiling.
    return np.array(_bounds(jax.tree.map(np.asarray, game)) if game.has_table else compiled(_bounds)(game))


def payoff_ranges(game: Game) -> Float[np.ndarray, " players"]:
    return np.array([high - low or 1 for low, high in payoff_bounds(game)])


def rounding(game: Game) -> Float[np.ndarray, " players"]:
    """The error that a player's values may have whatever the policy."""
    return 4e-15 * payoff_ranges(game)


def values_per_step(play: Play) -> Float[Array, "players states"]:
    """From each state: the average reward, or the discounted value times 1 − γ."""
    return _per_step(play.game, *_processes([play] * play.game.num_players))


def _processes(plays: list[Play]) -> tuple[Any, Float[Array, "players states 1"]]:
    """Each player's chain and rewards in its own play. They are stacked so that one compiled solve serves them all."""
    pairs = [(play.process, play.average(play.game.stage_rewards(k))[:, None]) for k, play in enumerate(plays)]
    return jax.tree.map(lambda *parts: jnp.stack(parts), *pairs)


def _deviations(play: Play, actions: Int[Array, "players states"]) -> tuple[Any, Array]:
    def deviation(player: int, count: int) -> Play:
        own = jax.nn.one_hot(actions[player], count)
        return type(play)(play.game, (*play.policy[:player], own, *play.policy[player + 1 :]))

    return _processes([deviation(*each) for each in enumerate(play.game.num_actions)])


def _discounts(game: Game) -> Float[Array, " players"] | None:
    return None if game.discount_of(0) is None else jnp.array([game.discount_of(k) for k in range(game.num_players)])


def _per_step(game: Game, processes: Any, rewards: Float[Array, "players states 1"]) -> Float[Array, "players states"]:
    def one(inputs: Any) -> Array:
        process, rewards, discount = inputs
        return process.gains()(rewards) if discount is None else (1 - discount) * process.discounted(rewards, discount)

    return jax.lax.map(one, (processes, rewards, _discounts(game)))[..., 0]


def _best_replies(play: Play) -> Int[Array, "players states"]:
    """Policy iteration. Without a discount it ranks actions by gain and then by bias, as reducible chains need."""
    game, players, discounts = play.game, range(play.game.num_players), _discounts(play.game)
    stage = list(map(play.expected_rewards, players))
    eps = 16 * jnp.finfo(stage[0].dtype).eps

    def near_best(scores: Array, among: Array) -> Array:
        return among & (scores >= best_value(scores, among)[:, None] - eps * abs(scores).max())

    def improve(state: Any) -> Any:
        actions, _, count = state
        deviations, among = _deviations(play, actions), [game.legal_actions(k) for k in players]
        if discounts is None:
            gains, future = (each[..., 0] for each in jax.lax.map(lambda each: gains_and_biases(*each), deviations))
            among = [near_best(play.ahead(gains[k], k), among[k]) for k in players]
        else:
            future = (discounts / (1 - discounts))[:, None] * _per_step(game, *deviations)
        best = [near_best(stage[k] + play.ahead(future[k], k), among[k]) for k in players]
        kept = jnp.stack(
            [jnp.take_along_axis(mask, own[:, None], 1)[:, 0] for mask, own in zip(best, actions, strict=True)]
        )
        return jnp.where(kept, actions, jnp.stack([mask.argmax(-1) for mask in best])), ~kept.all(), count + 1

    def look_ahead(_: Any, scores: list[Array]) -> list[Array]:
        futures = [play.ahead(scores[k].max(-1), k) * (1 if discounts is None else discounts[k]) for k in players]
        return [jnp.where(game.legal_actions(k), stage[k] + futures[k], -jnp.inf) for k in players]

    # In many states, a few steps of value iteration spare most of the solves.
    scores = [jnp.where(game.legal_actions(k), stage[k], -jnp.inf) for k in players]
    scores = jax.lax.fori_loop(0, 4, look_ahead, scores) if game.num_states > 32 else scores
    start = jnp.stack([each.argmax(-1) for each in scores])
    if game.num_states == 1:
        return start
    return jax.lax.while_loop(lambda state: state[1] & (state[2] < _MOST_IMPROVEMENTS), improve, (start, True, 0))[0]
