"""Tables as Excel workbooks."""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import openpyxl
from openpyxl.utils.exceptions import IllegalCharacterError

from jaxmal.files.sheets import Sheet, sheet_of_rows

MAX_UNPACKED_BYTES = 2**30
# Excel's own limits.
_MAX_ROWS, _MAX_COLUMNS = 2**20, 2**14


@contextlib.contextmanager
def _reporting_damage() -> Iterator[None]:
    """zipfile, zlib, the XML parser and openpyxl each have their own errors for a damaged file."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"it is not an Excel workbook, or is damaged ({error!s:.80})") from error


def parse_workbook(content: bytes) -> list[Sheet]:
    """The sheets that are not blank."""
    with _reporting_damage():
        unpacked = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist())
    if unpacked > MAX_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**20:,} MiB")
    with _reporting_damage():
        pages = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets
    sheets = (sheet_of_rows(_rows(page), page.title) for page in pages)
    return [sheet for sheet in sheets if sheet.cells.size]


def _rows(page: Any) -> Iterator[tuple[Any, ...]]:
    page.reset_dimensions()  # The declared size may be wrong, and would then cut the table or pad it.
    with _reporting_damage():
        for row_number, row in enumerate(page.values, 1):
            if row_number > _MAX_ROWS:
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
