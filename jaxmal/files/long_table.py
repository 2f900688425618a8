"""Reading a game from a table with one row per state and joint action, in sgamesolver's layout."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmal.files.columns import ARROW, Columns
from jaxmal.files.next_states import next_states
from jaxmal.files.numerals import check_decimal_marks
from jaxmal.files.sheets import Sheet, unmarked
from jaxmal.games.base import Game, check_players, check_size
from jaxmal.games.markov import MarkovGame
from jaxmal.games.names import folded
from jaxmal.games.normal_form import NormalFormGame, PopulationGame


class _Layout(NamedTuple):
    """Where the rows belong in a game's arrays."""

    indices: np.ndarray  # (rows, the state and each action)
    states: list[str]
    actions: list[list[str]]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.states), *map(len, self.actions)

    def array(self, values: np.ndarray) -> np.ndarray:
        """The rows' values in their places, and 0 elsewhere."""
        check_size("The game's table", math.prod(self.shape + values.shape[1:]))
        array = np.zeros(self.shape + values.shape[1:], values.dtype)
        array[tuple(self.indices.T)] = values
        return array


def parse_long_table(sheet: Sheet, decimal: str | None) -> Game:
    columns = Columns(sheet.checked())
    players = columns.names("a_")
    check_players(len(players))
    kind, arguments = (_markov_game if columns.has("state") else _one_state_game)(columns, players)
    check_decimal_marks(columns.numerals, decimal, sheet.usual_decimal)
    return kind(player_names=players, **arguments)


def _one_state_game(columns: Columns, players: list[str]) -> tuple[Callable[..., Game], dict[str, Any]]:
    columns.check_names("u_", players, "no a_ column for that player")
    if columns.has("to_state") or columns.names("phi_") or columns.names("legal_"):
        raise ValueError("it has a to_state, phi_ or legal_ column, but none named state")
    opponent = [columns.texts("opponent")] if len(players) == 1 and columns.has("opponent") else []
    layout = _layout(columns, pd.Series("0", columns.body.index), players, opponent)
    payoffs = [layout.array(columns.numbers("u_", player))[0] for player in players]
    if not opponent:
        return NormalFormGame, {"payoffs": payoffs, "action_names": layout.actions}
    own, others = layout.actions
    if own != others:
        raise ValueError(f"the opponent's actions are {others!s:.80}, but need to be {own!s:.80}, in that order")
    return PopulationGame, {"payoffs": payoffs[0], "action_names": [own]}


def _markov_game(columns: Columns, players: list[str]) -> tuple[Callable[..., Game], dict[str, Any]]:
    by_next_state = [name for name in columns.names("u_") if ARROW in name and name not in players]
    columns.check_names("u_", players + by_next_state, "no a_ column for that player")
    columns.check_names("legal_", players, "no a_ column for that player")
    discount = _pop_discount(columns, players)
    layout = _layout(columns, columns.texts("state"), players, [])
    states = layout.states

    moves = next_states(columns, states)
    if moves.ndim > 1 and moves[:, -1].any():
        end = next(name for name in ("end" + "'" * count for count in itertools.count()) if name not in states)
        layout = layout._replace(states=[*states, end])
    if moves.ndim > 1:
        transitions = layout.array(moves[:, : len(layout.states)])
        # The ended game stays ended, and illegal actions need some distribution.
        transitions[..., -1] += ~transitions.any(-1)

    def rewards_of(player: str) -> np.ndarray:
        if not by_next_state:
            return layout.array(columns.numbers("u_", player))
        rewards = _rewards_by_next_state(columns, player, states, moves)
        return layout.array(np.pad(rewards, ((0, 0), (0, len(layout.states) - len(states)))))

    legal = []
    for axis, player in enumerate(players, 1):
        marks = columns.numbers("legal_", player) if columns.has("legal_", player) else np.ones(len(moves))
        columns.refuse((marks != 0) & (marks != 1), f"needs 0 or 1 in column legal_{player}")
        legal.append(_repeated(columns, layout, [0, axis], marks, f"legal_{player}") == 1)
        legal[-1][len(states) :] = True
    initial = columns.numbers("initial") if columns.has("initial") else np.full(len(moves), 1 / len(states))
    return MarkovGame, {
        "rewards": list(map(rewards_of, players)),
        "transitions": transitions if moves.ndim > 1 else None,
        "successors": None if moves.ndim > 1 else layout.array(moves),
        "discount": discount,
        "initial": _repeated(columns, layout, [0], initial, "initial"),
        "next_state_rewards": bool(by_next_state),
        "legal": None if all(mask.all() for mask in legal) else legal,
        "action_names": layout.actions,
        "state_names": layout.states,
    }


def _pop_discount(columns: Columns, players: list[str]) -> float | tuple[float, ...] | None:
    """Read the `delta` row, and take it out of the table."""
    body, is_delta = columns.body, np.array([state.lower() == "delta" for state in columns.texts("state")], bool)
    if not is_delta.any():
        return None
    columns.refuse(is_delta & (is_delta.cumsum() > 1), "is a second delta row, but there can be only one")
    columns.body = body[is_delta]
    discounts = tuple(columns.numbers("u_", player)[0] for player in players)
    columns.body = body[~is_delta]
    return discounts if len(set(discounts)) > 1 else discounts[0]


def _layout(columns: Columns, states: pd.Series, players: list[str], opponent: list[pd.Series]) -> _Layout:
    """Every state needs each of its joint actions once."""
    if columns.body.empty:
        raise ValueError("it has a header, but no rows of payoffs")
    keys = [states, *(columns.texts("a_", player) for player in players), *opponent]
    for key in keys:
        columns.refuse((key == "").to_numpy(), f"has nothing in column {key.name}")
    # Letter case counts only if it tells rows apart.
    for spelling in (folded, str):
        codes, names = zip(*(_numbered(key, spelling) for key in keys), strict=True)
        rows = pd.DataFrame(np.column_stack(codes))
        if not (repeats := rows.duplicated().to_numpy()).any():
            break
    layout = _Layout(rows.to_numpy(), names[0], list(names[1:]))

    def described(cell: Sequence[int]) -> str:
        parts = zip(keys, names, cell, strict=True)
        return ", ".join(f"{key.name} = {own[index]:.40}" for key, own, index in parts if key.name)

    columns.refuse(repeats, f"repeats {described(layout.indices[repeats.argmax()])}")
    by_state = rows.groupby(0)
    if (gaps := by_state.size() < by_state.nunique().astype(float).prod(axis=1)).any():
        own_rows = rows[rows[0] == gaps.idxmax()]
        present = set(map(tuple, own_rows.to_numpy()))
        needed = itertools.product(*(own_rows[axis].unique() for axis in own_rows))
        raise ValueError(f"it has no row for {described(next(cell for cell in needed if cell not in present))}")
    check_size("The payoff table", len(players) * math.prod(layout.shape))
    return layout


def _numbered(column: pd.Series, spelling: Callable[[str], str]) -> tuple[np.ndarray, list[str]]:
    """Each row's index, and the names in order of first appearance."""
    found: dict[str, tuple[int, str]] = {}
    texts = column.tolist()
    names = {text: unmarked(text) for text in dict.fromkeys(texts)}
    codes = {text: found.setdefault(spelling(name), (len(found), name))[0] for text, name in names.items()}
    return np.array([codes[text] for text in texts]), [name for _, name in found.values()]


def _repeated(columns: Columns, layout: _Layout, axes: list[int], values: np.ndarray, title: str) -> np.ndarray:
    """A column that depends only on some axes, such as the state, as an array over those."""
    array, index = np.zeros([layout.shape[axis] for axis in axes]), tuple(layout.indices.T[axes])
    array[index] = values
    columns.refuse(array[index] != values, f"disagrees with another about {title}")
    return array


def _rewards_by_next_state(columns: Columns, player: str, states: list[str], moves: np.ndarray) -> np.ndarray:
    """The plain `u_` column then only repeats their mean, so an edit to it must not pass unnoticed."""
    rewards = np.column_stack([columns.numbers("u_", player + ARROW + state) for state in states])
    if columns.has("u_", player):
        with np.errstate(all="ignore"):  # The game refuses rewards that are not finite.
            mean = (rewards * moves[:, :-1]).sum(-1) if moves.ndim > 1 else rewards[np.arange(len(moves)), moves]
            gap = abs(columns.parsed((cells := columns.texts("u_", player)).replace("", "0")) - mean)
        columns.refuse(
            (gap > 1e-4 * abs(rewards).max(-1)) & (cells != ""),
            f"has a u_{player} that is not the mean of its u_{player}{ARROW}<state>; correct it, or leave it blank",
        )
    return rewards
