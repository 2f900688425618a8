"""Where the rows of a long table lead: its `to_state` column, or its `phi_<state>` columns."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from jaxmal.core.checks import SUM_TOLERANCE
from jaxmal.files.columns import Columns
from jaxmal.files.sheets import unmarked
from jaxmal.games.base import check_size
from jaxmal.games.names import folded


def next_states(columns: Columns, states: list[str]) -> np.ndarray:
    """Each row's next state, if all are certain. Otherwise its chance of each state, and last of the game's end."""
    if columns.has("to_state") == bool(columns.names("phi_")):
        raise ValueError("it has states, so it needs either a to_state column or phi_<state> columns, and not both")
    indices = {folded(state): k for k, state in enumerate(states)} | {state: k for k, state in enumerate(states)}

    def find(label: str) -> int | None:
        spellings = (each for name in (unmarked(label), label.strip("\"'")) for each in (name, folded(name)))
        return next((indices[each] for each in spellings if each in indices), None)

    if columns.has("to_state") and None not in (certain := list(map(find, columns.texts("to_state")))):
        return np.array(certain)
    check_size("The transition table", len(columns.body) * len(states))
    if columns.has("to_state"):
        chances = _listed_chances(columns, find, len(states))
    else:
        columns.check_names("phi_", states, "no rows for that state")
        chances = np.column_stack([columns.numbers("phi_", state) for state in states])
    return np.column_stack([chances, _chance_of_ending(columns, chances)])


def _listed_chances(columns: Columns, find: Callable[[str], int | None], states: int) -> np.ndarray:
    if not any(columns.texts("to_state")):
        raise ValueError("its to_state column is empty, so no state would ever lead to another")
    listed: dict[tuple[int, int], str] = {}
    for line, (row, text) in enumerate(columns.texts("to_state").items()):
        text = text if find(text) is not None else text.removeprefix("{").removesuffix("}").strip()
        # A blank ends the game.
        for label, chance in _pairs(text) if find(text) is None and ":" in text else [(text, "1")] * bool(text):
            if (state := find(label)) is None:
                raise ValueError(
                    f"row {row} leads to {label[:40]!r}, which is neither a state nor a list such as a: 0.4, b: 0.6"
                )
            if (line, state) in listed:
                raise ValueError(f"row {row} leads to {label[:40]!r} twice")
            listed[line, state] = chance
    chances, (lines, targets) = np.zeros((len(columns.body), states)), np.array(list(listed), int).reshape(-1, 2).T
    chances[lines, targets] = columns.parsed(pd.Series(listed.values(), columns.body.index[lines], object, "to_state"))
    return chances


def _pairs(text: str) -> list[tuple[str, str]]:
    """The labels and chances in `a: 0.4, b: 0.6`. Both may hold commas, so one that a space follows goes first."""
    first, *middle, last = (piece.strip() for piece in text.rstrip(",;").split(":"))
    words = [first]
    for piece in middle:
        parted = re.match(r"(.*?)[,;]\s(.*)", piece, re.DOTALL) or re.match(r"(.*)[,;](.*)", piece, re.DOTALL)
        if parted is None:
            return [(text, "")]
        words += map(str.strip, parted.groups())
    return list(zip(words[::2], [*words[1::2], last], strict=True))


def _chance_of_ending(columns: Columns, chances: np.ndarray) -> np.ndarray:
    fault = "needs probabilities that are non-negative and sum to at most 1"
    columns.refuse(((chances < 0) | (chances > 1 + SUM_TOLERANCE)).any(-1), fault)
    left = 1 - chances.sum(-1)
    columns.refuse(left < -SUM_TOLERANCE, fault)
    left[left <= SUM_TOLERANCE] = 0
    # Three times 0.33 means thirds. Read as written it would end the game, and so wipe out every average reward.
    last_digit = np.select(
        [(chances.round(digits) == chances).all(-1) for digits in range(2, 6)], [1e-2, 1e-3, 1e-4, 1e-5]
    )
    columns.refuse(
        (left > 0) & (left < (chances > 0).sum(-1) * last_digit / 2 - 1e-12),
        "has probabilities that fall short of 1 as if by rounding. Use fractions such as 1/3 or, if the game can end "
        "there, give the rest to a state for the end",
    )
    return left
