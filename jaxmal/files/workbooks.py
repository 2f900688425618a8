"""Tables as Excel workbooks."""

import contextlib
import io
import re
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
    missing: list[str] = []

    def rows(page: Any) -> Iterator[list[Any]]:
        page.reset_dimensions()  # The declared size may be wrong, and would then cut the table or pad it.
        with _reporting_damage():
            for row_number, row in enumerate(page.rows, 1):
                if row_number > _MAX_ROWS:
                    raise ValueError(f"a sheet has more than {_MAX_ROWS:,} rows, which is the limit")
                if page is formulas:
                    computed.update(cell.coordinate for cell in row if cell.data_type == "f")
                else:
                    unset = (cell for cell in row if cell.value is None and cell.data_type == "n")
                    missing.extend(each for cell in unset if (each := getattr(cell, "coordinate", "")) in computed)
                yield [cell.value for cell in row]

    computed: set[str] = set()
    sheet = sheet_of_rows(rows(formulas), formulas.title)._replace(typed=True)
    stored = sheet_of_rows(rows(values), values.title)._replace(typed=True) if computed else sheet
    fault = f"of {sheet.title} is a formula without a stored value; open the workbook in a spreadsheet and save it"
    return sheet._replace(fault=f"cell {missing[0]} {fault}") if missing else stored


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
