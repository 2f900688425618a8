"""Tables as grids of text, whatever holds them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

MAX_CELLS = 2 * 10**7
# How many rows, blank ones aside, are searched for a header.
OPENING_ROWS = 50


class Sheet(NamedTuple):
    """Stripped cells without blank rows or columns. The index holds the rows' numbers in the file."""

    cells: pd.DataFrame
    title: str
    usual_decimal: str
    typed: bool = False  # Whether it tells numbers from text, as a workbook does.
    fault: str = ""  # It matters only if the sheet is read.

    def checked(self) -> "Sheet":
        if self.fault:
            raise ValueError(self.fault)
        return self

    @property
    def header(self) -> int | None:
        """The position of a long table's header."""
        rows = enumerate(self.cells.head(OPENING_ROWS).to_numpy())
        return next((position for position, row in rows if is_header(row)), None)


def is_header(row: Iterable[str]) -> bool:
    return {"a_", "u_"} <= {cell.strip()[:2].lower() for cell in row}


def check_cells(count: int) -> None:
    if count > MAX_CELLS:
        raise ValueError(f"the table has more than {MAX_CELLS:,} cells, which is the limit")


def unmarked(text: str) -> str:
    """A cell as a name. A leading apostrophe only marks it as text."""
    return text.removeprefix("'")


def sheet_of(cells: pd.DataFrame, title: str, usual_decimal: str = ".", typed: bool = False) -> Sheet:
    """`cells` holds text, or nothing."""
    grid = np.frompyfunc(str.strip, 1, 1)(cells.to_numpy(object, na_value=""))
    rows, columns = (filled := grid != "").any(1), filled.any(0)
    return Sheet(pd.DataFrame(grid[rows][:, columns], cells.index[rows], dtype=object), title, usual_decimal, typed)


def sheet_of_frame(frame: Any) -> Sheet:
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"source is a {type(frame).__name__}, but needs to be a path or a DataFrame.")
    check_cells(frame.size)
    titles = [str(title) for title in (*(name or "" for name in frame.index.names), *frame.columns)]
    if not is_header(titles):
        titles[0] = ""  # An empty corner says that a matrix has labels on both sides, even if they are numbers.
    body = pd.DataFrame(
        np.column_stack([frame.index.to_frame().to_numpy(object), frame.to_numpy(object)]), dtype=object
    )
    # A blank cell makes pandas turn a column of whole numbers, which may be names, into floats.
    body = body.map(lambda cell: str(cell).removesuffix(".0" * isinstance(cell, float)), "ignore")
    return sheet_of(pd.DataFrame(np.vstack([np.array(titles, object), body]), range(1, len(body) + 2)), "", typed=True)
