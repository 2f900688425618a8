"""Other libraries' games. They are recognised by their attributes, so none of those libraries is imported."""

import itertools
import math
from typing import Any

import numpy as np

from jaxmal.core.checks import Numbers
from jaxmal.games.base import Game, check_size
from jaxmal.games.markov import MarkovGame
from jaxmal.games.names import distinct_names
from jaxmal.games.normal_form import NormalFormGame


def convert_game(other: Any, *, discount: Numbers | None = None) -> Game:
    """A Nashpy, QuantEcon, pygambit or OpenSpiel game in normal form, or a pyCRLD environment, as a game of jaxmal's.

    Args:
        other: from OpenSpiel, any game of one simultaneous move.
        discount: for a pyCRLD environment, which has none of its own.

    Returns:
        A `NormalFormGame`, or for pyCRLD a `MarkovGame`.

    Examples:
        >>> import nashpy
        >>> print(jm.convert_game(nashpy.Game([[1, -1], [-1, 1]])).payoffs[1][0])
        [-1.  1.]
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
    if hasattr(other, "new_initial_state"):
        return _from_open_spiel(other)
    raise TypeError(
        f"other is a {type(other).__name__}, but needs to be a normal-form game from Nashpy, QuantEcon, pygambit or "
        "OpenSpiel, or a pyCRLD environment."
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
    first, players = other.new_initial_state(), range(other.num_players())
    if other.max_game_length() != 1 or not first.is_simultaneous_node():
        raise ValueError(f"OpenSpiel's {other} is no game of one simultaneous move. Try its extensive_to_matrix_game.")
    actions = [first.legal_actions(player) for player in players]
    check_size("The payoff table", len(actions) * math.prod(counts := list(map(len, actions))))

    def returns(joint: tuple[int, ...]) -> list[float]:
        (state := first.clone()).apply_actions(list(joint))
        return state.returns()

    payoffs = np.array(list(map(returns, itertools.product(*actions)))).T.reshape(-1, *counts)
    names = [distinct_names([first.action_to_string(player, each) for each in actions[player]]) for player in players]
    return NormalFormGame(payoffs, action_names=names)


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
