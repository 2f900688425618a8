"""Tables as text, with commas, semicolons, tabs or spaces between the cells."""

import csv
import io
import itertools
import re
from typing import Any

import numpy as np
import pandas as pd

from jaxmal.files.numerals import is_payoff
from jaxmal.files.sheets import OPENING_ROWS, Sheet, check_cells, is_header, sheet_of

# The comma is last because it may be a decimal mark.
_SEPARATORS = "\t;, "
_AS_TEXT: dict[str, Any] = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}


def parse_delimited(text: str, title: str) -> Sheet:
    text = _prepared(text, separator := _separator(text))
    # pandas takes rows of several lengths only if it knows the longest. Separators within quotes do not count.
    quoted = f'(?<![^\n{separator}]){" *" * (separator != " ")}"(?:[^"]|"")*+"'
    rows = (re.sub(quoted, "", text) if '"' in text else text).rstrip().split("\n")
    check_cells(len(rows) * (width := 1 + max(row.count(separator) for row in rows)))
    try:  # With a blank row 0, the others have their numbers in the file.
        cells = pd.read_csv(io.StringIO("\n" + text.rstrip()), sep=separator, names=range(width), **_AS_TEXT)
    except pd.errors.ParserError as error:
        raise ValueError(f"it is not a table, or a quotation mark is never closed ({str(error).strip()})") from error
    return sheet_of(cells, title, "," if separator == ";" else ".")


def _prepared(text: str, separator: str) -> str:
    """Between spaces, without NumPy's comments and without the space within a pair."""
    if separator != " ":
        return text
    return re.sub(r" (?<=, )(?=[^ ()]{1,40}\))", "", re.sub(r"(?m)^[#%] .*", "", text)).replace("\t", " ")


def _separator(text: str) -> str:
    """The one that shows a header, or else the first that splits most of the opening rows."""

    def opening(separator: str) -> list[list[str]]:
        lines = io.StringIO(_prepared(text[: csv.field_size_limit()], separator))
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        return list(itertools.islice(filter(None, (list(filter(str.strip, row)) for row in rows)), OPENING_ROWS))

    openings = {separator: opening(separator) for separator in _SEPARATORS}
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
