"""The columns of a long table, by name."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmal.files.numerals import numbers
from jaxmal.files.sheets import Sheet
from jaxmal.games.names import folded

# Between the player and the state in the title of a reward by next state.
ARROW = " -> "


class Columns:
    """A title is a keyword, in any letter case, and then a name, whose case matters only if it tells two apart."""

    def __init__(self, sheet: Sheet) -> None:
        assert sheet.header is not None
        self.titles, self.body = list(sheet.cells.iloc[sheet.header]), sheet.cells.iloc[sheet.header + 1 :]
        # Whether a mark is a decimal point can be judged only from all the numbers together.
        self.numerals: list[str] = []
        # An unquoted decimal comma pushes cells beyond the header.
        width = max(position for position, title in enumerate(self.titles, 1) if title)
        self.refuse(
            (self.body.to_numpy()[:, width:] != "").any(1),
            "has more cells than the header; a comma within a cell needs quotes",
        )

    def refuse(self, faulty: Any, fault: str) -> None:
        """Raise for the first faulty row."""
        if faulty.any():
            raise ValueError(f"row {self.body.index[faulty][0]} {fault}")

    def names(self, keyword: str) -> list[str]:
        return list(self._names_by_position(keyword).values())

    def _names_by_position(self, keyword: str) -> dict[int, str]:
        titles = enumerate(self.titles)
        return {k: title[len(keyword) :].strip() for k, title in titles if title[: len(keyword)].lower() == keyword}

    def _positions(self, keyword: str, name: str) -> list[int]:
        alike = {k: own for k, own in self._names_by_position(keyword).items() if folded(own) == folded(name)}
        return [k for k, own in alike.items() if own == name] or list(alike)

    def has(self, keyword: str, name: str = "") -> bool:
        return bool(self._positions(keyword, name))

    def check_names(self, keyword: str, expected: list[str], otherwise: str) -> None:
        """A column that is left unread is probably misspelt, and would silently change the game."""
        read = {position for name in expected for position in self._positions(keyword, name)}
        for position, name in self._names_by_position(keyword).items():
            if position not in read:
                raise ValueError(f"it has a column {keyword}{name:.40}, but {otherwise}")

    def texts(self, keyword: str, name: str = "") -> pd.Series:
        positions = self._positions(keyword, name)
        if len(positions) != 1:
            raise ValueError(f"it has {len(positions)} columns named {keyword}{name:.40}, but needs one")
        return self.body.iloc[:, positions[0]].rename(keyword + name)

    def numbers(self, keyword: str, name: str = "") -> np.ndarray:
        return self.parsed(self.texts(keyword, name))

    def parsed(self, cells: pd.Series) -> np.ndarray:
        self.numerals += (texts := cells.tolist())
        return numbers(texts, lambda position: f"row {cells.index[position]}, column {cells.name},")
