"""Writing a game as a long table."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmal.files.columns import ARROW
from jaxmal.files.sheets import check_cells
from jaxmal.games.base import Game
from jaxmal.games.markov import MarkovGame


def rows_of_game(game: Game) -> list[list[Any]]:
    """The header and rows. Names are strings, and numbers are not."""
    for name in itertools.chain(game.player_names, game.state_names, *game.action_names):
        if name != name.strip():
            raise ValueError(f"a table cannot hold the outer spaces of the name {name!r}")
    if any(name.lower() == "delta" for name in game.state_names):
        raise ValueError("a table cannot hold a state named delta, which is the row of the discounts")
    shape = (game.num_states, *(game.num_actions[player] for player in game.seats))
    check_cells(math.prod(shape) * len(shape))
    states, *actions = np.indices(shape).reshape(len(shape), -1)

    columns: dict[str, Any] = {"state": _named(game.state_names, states)} if game.has_states else {}
    for seat, player in enumerate(game.seats):
        title = f"a_{game.player_names[player]}" if seat == player else "opponent"
        columns[title] = _named(game.action_names[player], actions[seat])
    columns |= {f"u_{name}": np.ravel(game.stage_rewards(k)) for k, name in enumerate(game.player_names)}
    first_rows = []
    if isinstance(game, MarkovGame):
        columns |= _markov_columns(game, states, actions)
        if game.discount is not None:
            delta = {f"u_{name}": np.asarray(game.discount_of(k))[()] for k, name in enumerate(game.player_names)}
            first_rows = [["delta" if title == "state" else delta.get(title, "") for title in columns]]
    check_cells((len(states) + 2) * len(columns))
    return [list(columns), *first_rows, *map(list, zip(*columns.values(), strict=True))]


def _named(names: Sequence[str], indices: Any) -> np.ndarray:
    return np.array(names, object)[np.ravel(indices)]


def _markov_columns(game: MarkovGame, states: np.ndarray, actions: list[np.ndarray]) -> dict[str, Any]:
    def by_next_state(prefix: str, table: Any) -> dict[str, Any]:
        values = np.asarray(table).reshape(len(states), -1).T
        return {prefix + name: column for name, column in zip(game.state_names, values, strict=True)}

    if game.successors is None:
        columns = by_next_state("phi_", game.transitions)
    else:
        columns = {"to_state": _named(game.state_names, game.successors)}
    for k, player in enumerate(game.player_names):
        if game.next_state_rewards:
            columns |= by_next_state(f"u_{player}{ARROW}", game.rewards[k])
        if game.legal:
            columns[f"legal_{player}"] = np.asarray(game.legal[k], int)[states, actions[k]]
    if not np.array_equal(game.initial, np.full(game.num_states, 1 / game.num_states, game.initial.dtype)):
        columns["initial"] = np.asarray(game.initial)[states]
    return columns
