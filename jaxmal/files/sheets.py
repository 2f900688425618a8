"""Tables as grids of text, whatever holds them."""

from collections.abc import Iterable, Sequence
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


def sheet_of_rows(rows: Iterable[Sequence[Any]], title: str, usual_decimal: str = ".") -> Sheet:
    """Rows may differ in length, and None is a blank cell."""
    kept, seen, width = {}, 0, 0
    for row_number, row in enumerate(rows, 1):
        seen += len(row)
        texts = ["" if cell is None else str(cell).strip() for cell in row]
        while texts and not texts[-1]:
            texts.pop()
        if texts:
            kept[row_number], width = texts, max(width, len(texts))
        check_cells(max(seen, len(kept) * width))
    grid = np.full((len(kept), width), "", object)
    for line, texts in zip(grid, kept.values(), strict=True):
        line[: len(texts)] = texts
    return Sheet(pd.DataFrame(grid[:, (grid != "").any(0)], list(kept), dtype=object), title, usual_decimal)


def sheet_of_frame(frame: Any) -> Sheet:
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"source is a {type(frame).__name__}, but needs to be a path or a DataFrame.")
    check_cells(frame.size)
    index = frame.index.to_frame()
    titles = [*frame.index.names, *frame.columns]
    if not is_header(map(str, titles)):
        titles[0] = None  # An empty corner says that a matrix has labels on both sides, even if they are numbers.
    cells = np.column_stack([index.to_numpy(object), frame.to_numpy(object)])
    cells[pd.isna(cells)] = None

    def as_typed(cell: Any) -> Any:
        """A blank cell makes pandas turn a column of whole numbers, which may be names, into floats."""
        return str(cell).removesuffix(".0") if isinstance(cell, float) else cell

    return sheet_of_rows([titles, *(list(map(as_typed, row)) for row in cells)], "")._replace(typed=True)
