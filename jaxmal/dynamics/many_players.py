"""Where the rows of a policy are players, each of them sees a game of its own, and so any model works unchanged."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmal.core.axes import replace
from jaxmal.games.play import Play
from jaxmal.learners.rule import Memory, Rule, over_rows


class _Alone(Play):
    """One of the players, while the others keep their policies."""

    def __init__(self, whole: Play, index: Int[Array, ""], x: Array, payoffs: Array) -> None:
        super().__init__(replace(whole.game, players=None), (x[None],))
        self.whole, self.index, self.payoffs = whole, index, payoffs

    def expected_rewards(self, player: int) -> Float[Array, "1 actions"]:
        return self.payoffs[None]

    def payoff_distribution(self, player: int) -> tuple[Array, Array]:
        chance, payoffs = self.whole.payoff_distribution(player)
        return chance[:, self.index], payoffs[:, self.index]


def in_play(method: Callable[..., Any], rule: Rule, memory: Memory, play: Play, player: int, time: Any) -> Any:
    """`method(rule, memory, play, player, time)`, which gives arrays with the memory's rows."""
    if play.game.players is None:
        return method(rule, memory, play, player, time)

    def one(rule: Rule, memory: Memory, *own: Array) -> Any:
        results = method(rule, jax.tree.map(lambda part: part[None], memory), _Alone(play, *own), player, time)
        return jax.tree.map(lambda part: part[0], results)

    rows = jnp.arange(play.game.players), play.policy[player], play.expected_rewards(player)
    return over_rows(one, rule, memory, *rows)
