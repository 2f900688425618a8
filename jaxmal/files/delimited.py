"""Tables as text, with commas, semicolons, tabs or spaces between the cells."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxmal.files.numerals import is_payoff
from jaxmal.files.sheets import OPENING_ROWS, Sheet, check_cells, is_header, sheet_of_rows

# The comma is last because it may be a decimal mark.
_SEPARATORS = "\t;, "


def parse_delimited(text: str, title: str) -> Sheet:
    separator = _separator(text)
    check_cells(text.count(separator) + text.count("\n"))
    try:
        return sheet_of_rows(_rows(text, separator), title, "," if separator == ";" else ".")
    except csv.Error as error:
        raise ValueError(f"it is not a table, or a quotation mark is never closed ({error})") from error


def _rows(text: str, separator: str) -> Iterator[list[str]]:
    if separator == " ":  # Without NumPy's comments, and without the spaces within a pair.
        text = re.sub(r"(?m)^[#%] .*|(?<=,) (?=[^ ()]{1,40}\))", "", text).replace("\t", " ")
    # An unclosed quotation would silently swallow all later rows. It shows by swallowing an added blank one too.
    rows = csv.reader(io.StringIO(text + "\n\n"), delimiter=separator, skipinitialspace=True)
    for row_number, (row, following) in enumerate(itertools.pairwise(itertools.chain(rows, [None])), 1):
        if row and following is None:
            raise csv.Error(f"it opens in row {row_number}")
        yield row or []


def _separator(text: str) -> str:
    """The one that shows a header, or else the first that splits most of the opening rows."""
    openings: dict[str, list[list[str]]] = {separator: [] for separator in _SEPARATORS}
    for separator, opening in openings.items():
        filled = ([cell for cell in row if cell.strip()] for row in _rows(text[: 2**22], separator))
        with contextlib.suppress(csv.Error):  # The wrong separator can make any text malformed.
            opening.extend(itertools.islice(filter(None, filled), OPENING_ROWS))
    with_header = [separator for separator, rows in openings.items() if any(map(is_header, rows))]
    splitting = [separator for separator, rows in openings.items() if 2 * sum(len(r) > 1 for r in rows) > len(rows)]
    if splitting == [",", " "]:  # Either may stand within cells.
        splitting.sort(key=lambda own: -np.mean([is_payoff(cell.strip()) for row in openings[own] for cell in row]))
    return [*with_header, *splitting, ","][0]


def format_delimited(rows: list[list[Any]], separator: str) -> str:
    def cell(value: Any) -> str:
        # A spreadsheet would run such a name as a formula.
        return "'" + value if isinstance(value, str) and value.startswith(tuple("=+-@'")) else str(value)

    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue()
