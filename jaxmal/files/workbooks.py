"""Tables as Excel workbooks."""

import contextlib
import io
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import openpyxl
import pandas as pd
from openpyxl.utils.exceptions import IllegalCharacterError

from jaxmal.files.sheets import Sheet, check_cells, sheet_of

MAX_UNPACKED_BYTES = 2**30
# Excel's own limits.
_MAX_ROWS, _MAX_COLUMNS = 2**20, 2**14
_FIGURES = re.compile(r"=.*|[^\w]*\d[\d\We]*")


@contextlib.contextmanager
def _reporting_damage() -> Iterator[None]:
    """zipfile, zlib, the XML parser and openpyxl each have their own errors for a damaged file."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"it is not an Excel workbook, or is damaged ({error!s:.80})") from error


def parse_workbook(content: bytes) -> list[Sheet]:
    """The sheets that are neither blank nor notes."""
    with _reporting_damage():
        unpacked = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist())
    if unpacked > MAX_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**20:,} MiB")
    with _reporting_damage():
        books = [openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=each) for each in (False, True)]
    sheets = [sheet for sheet in map(_sheet, *(book.worksheets for book in books)) if sheet.cells.size or sheet.fault]
    # A sheet of notes has hardly any numbers, and another shape than the payoffs.
    tables = [each for each in sheets if sum(map(bool, map(_FIGURES.fullmatch, each.cells.to_numpy().flat))) > 3]
    shapes = {each.cells.shape for each in tables}
    return [each for each in sheets if not tables or each.header is not None or each.cells.shape in shapes]


def _sheet(formulas: Any, values: Any) -> Sheet:
    cells, fault = _cells(formulas), ""
    if computed := [place for place, cell in cells.items() if cell.data_type == "f"]:
        stored = _cells(values)
        if missing := [cells[place].coordinate for place in computed if place not in stored]:
            fault = (
                f"cell {missing[0]} of {values.title} is a formula without a stored value; open the workbook in a "
                "spreadsheet and save it"
            )
        cells |= stored
    texts = {place: str(cell.value) for place, cell in cells.items() if cell.value is not None}
    check_cells(len({row for row, _ in texts}) * len({column for _, column in texts}))
    grid = pd.Series(texts, dtype=object).unstack() if texts else pd.DataFrame()
    return sheet_of(grid, values.title, typed=True)._replace(fault=fault)


def _cells(page: Any) -> dict[tuple[int, int], Any]:
    """Those that hold anything, if only a formula's empty text, by row and column."""
    page.reset_dimensions()  # The declared size may be wrong, and would then cut the table or pad it.
    cells: dict[tuple[int, int], Any] = {}
    seen = 0
    for number, row in enumerate(_rows(page), 1):
        check_cells(seen := seen + len(row))
        cells |= {(number, k): cell for k, cell in enumerate(row) if cell.value is not None or cell.data_type != "n"}
    return cells


def _rows(page: Any) -> Iterator[Any]:
    with _reporting_damage():
        for number, row in enumerate(page.rows):
            if number == _MAX_ROWS:
                raise ValueError(f"a sheet has more than {_MAX_ROWS:,} rows, which is the limit")
            yield row


def format_workbook(rows: list[list[Any]]) -> bytes:
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    if len(rows) > _MAX_ROWS or len(rows[0]) > _MAX_COLUMNS:
        raise ValueError(f"the table has {len(rows):,} rows and {len(rows[0]):,} columns, too many for Excel; use .csv")
    for row, column in np.ndindex(len(rows), len(rows[0])):
        value = rows[row][column]
        if value != "":
            try:
                cell = book.worksheets[0].cell(row + 1, column + 1, "'" * str(value).startswith("'") + str(value))
            except IllegalCharacterError as error:
                raise ValueError(f"the name {value!r} has a character that Excel cannot hold") from error
            # Setting the type keeps a name from becoming a formula, and a number from being cut to 16 digits.
            cell.data_type = "s" if isinstance(value, str) else "n"
    book.save(buffer)
    return buffer.getvalue()
