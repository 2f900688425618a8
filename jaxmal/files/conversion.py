"""Other libraries' games. They are recognised by their attributes, so none of those libraries is imported."""

from typing import Any

import numpy as np

from jaxmal.games.base import Game
from jaxmal.games.markov import MarkovGame
from jaxmal.games.names import distinct_names
from jaxmal.games.normal_form import NormalFormGame


def convert_game(other: Any, *, discount: Any = None) -> Game:
    """A Nashpy, QuantEcon, pygambit or OpenSpiel game in normal form, or a pyCRLD environment, as a game of jaxmal's.

    `discount` is for a pyCRLD environment, which has none of its own.
    """
    if all(hasattr(other, name) for name in ("T", "R", "Aset", "Sset")):
        return _from_pycrld(other, discount)
    if discount is not None:
        raise ValueError("discount is only for a pyCRLD environment; a normal-form game has none.")
    if hasattr(other, "payoff_matrices"):
        return NormalFormGame(tuple(other.payoff_matrices))
    if hasattr(other, "payoff_profile_array"):
        # QuantEcon's own arrays start with each player's own action; this one has a common order.
        return NormalFormGame(np.moveaxis(other.payoff_profile_array, -1, 0))
    if hasattr(other, "to_arrays"):
        return _from_gambit(other)
    if hasattr(other, "player_utilities"):
        return _from_open_spiel(other)
    raise TypeError(
        f"other is a {type(other).__name__}, but needs to be a normal-form game from Nashpy, QuantEcon, pygambit or "
        "OpenSpiel (a MatrixGame or TensorGame), or a pyCRLD environment."
    )


def _from_gambit(other: Any) -> NormalFormGame:
    """Players and strategies are objects with labels up to pygambit 16, and plain labels after it."""

    def names(items: Any) -> list[str]:
        return distinct_names([getattr(item, "label", item) for item in items])

    strategies = [
        other.get_strategies(player) if isinstance(player, str) else player.strategies for player in other.players
    ]
    payoffs = [np.asarray(array, float) for array in other.to_arrays()]
    return NormalFormGame(payoffs, player_names=names(other.players), action_names=list(map(names, strategies)))


def _from_open_spiel(other: Any) -> NormalFormGame:
    payoffs = [np.asarray(other.player_utilities(player)) for player in range(other.num_players())]

    def action_name(player: int, action: int) -> str:
        if hasattr(other, "row_action_name"):
            return (other.row_action_name, other.col_action_name)[player](action)
        return other.action_name(player, action)

    names = [[action_name(player, action) for action in range(count)] for player, count in enumerate(payoffs[0].shape)]
    return NormalFormGame(payoffs, action_names=list(map(distinct_names, names)))


def _from_pycrld(other: Any, discount: Any) -> MarkovGame:
    if np.any(getattr(other, "F", 0)):
        raise ValueError(
            "The environment has final states, after which pyCRLD starts a new episode; make them absorbing instead."
        )
    names = [distinct_names(list(map(str, each))) for each in (other.Sset, *other.Aset)]
    return MarkovGame(
        tuple(other.R),
        other.T,
        discount,
        next_state_rewards=True,
        state_names=names[0],
        action_names=names[1:],
        observations=getattr(other, "O", None),
    )
