"""A two-player game as one payoff matrix per player, each with the first player's actions down its rows."""

from typing import NamedTuple

import numpy as np

from jaxmal.files.numerals import check_decimal_marks, is_number, number
from jaxmal.files.sheets import Sheet, unmarked
from jaxmal.games.normal_form import NormalFormGame


class _Matrix(NamedTuple):
    payoffs: np.ndarray
    labels: tuple[list[str] | None, list[str] | None]  # Of the rows, and of the columns.


def parse_matrices(sheets: list[Sheet], decimal: str | None) -> NormalFormGame:
    if len(sheets) != 2:
        raise ValueError(
            f"it has no header with a_<player> and u_<player> columns, and {len(sheets)} payoff matrices where two are "
            "needed; give a workbook with a sheet per player, or a list of two files"
        )
    first, second = (_matrix(sheet, decimal) for sheet in sheets)
    if first.payoffs.shape != second.payoffs.shape:
        raise ValueError(
            f"its matrices have shapes {first.payoffs.shape} and {second.payoffs.shape}, but both need the first "
            "player's actions down the rows and the second's across"
        )
    titles = [sheet.title for sheet in sheets]
    return NormalFormGame(
        (first.payoffs, second.payoffs),
        player_names=titles if all(titles) and len(set(titles)) == 2 else None,
        action_names=[_action_names(first, second, axis) for axis in (0, 1)],
    )


def _matrix(sheet: Sheet, decimal: str | None) -> _Matrix:
    cells = sheet.cells
    if cells.empty:
        raise ValueError("it is empty")
    if cells.shape[1] > 2 - is_number(cells.iat[-1, 0]):
        cells = cells.iloc[next((k for k, row in enumerate(cells.to_numpy()) if not _is_title(row)), 0) :]
    grid = cells.to_numpy()
    grid = grid[:, (grid != "").any(0)]
    # An empty or a text corner means labels on both sides, which may then be numbers.
    top, left = (not any(map(is_number, side)) and len(side) > 0 for side in (grid[0, 1:], grid[1:, 0]))
    if not is_number(grid[0, 0]) and (top == left or not grid[0, 0]):
        top = left = True
    body, rows = grid[int(top) :, int(left) :], cells.index[int(top) :]
    if not body.size or ((top or left) and is_number(grid[0, 0])):
        raise ValueError("it has neither a_ and u_ columns nor a matrix of numbers, with labels or without")
    check_decimal_marks(body.flat, decimal, sheet.usual_decimal)
    payoffs = [
        [number(text, f"row {row} of {sheet.title or 'a matrix'}") for text in line]
        for row, line in zip(rows, body, strict=True)
    ]
    row_labels = list(map(unmarked, grid[int(top) :, 0])) if left else None
    column_labels = list(map(unmarked, grid[0, int(left) :])) if top else None
    return _Matrix(np.array(payoffs), (row_labels, column_labels))


def _is_title(row: np.ndarray) -> bool:
    return sum(map(bool, row)) == 1 and not any(map(is_number, row))


def _action_names(first: _Matrix, second: _Matrix, axis: int) -> list[str]:
    own, other = first.labels[axis], second.labels[axis]
    if own and other and list(map(str.casefold, own)) != list(map(str.casefold, other)):
        raise ValueError(
            f"one matrix has the labels {own!s:.80} where the other has {other!s:.80}; both need the same, in one order"
        )
    if not (own or other):
        _refuse_numeric_labels(first.payoffs, second.payoffs, axis)
    return own or other or list(map(str, range(first.payoffs.shape[axis])))


def _refuse_numeric_labels(first: np.ndarray, second: np.ndarray, axis: int) -> None:
    """Without an empty corner, labels such as prices or pandas' 0, 1, 2 would be read as one more action's payoffs."""
    line, count = first.take(0, 1 - axis), first.shape[axis]
    if count < 2 or first.shape[1 - axis] < 2 or (line != second.take(0, 1 - axis)).any():
        return
    rest_is_square = first.shape[1 - axis] == count + 1
    if (rest_is_square and (line[1:] > line[:-1]).all()) or (count > 2 and (line == np.arange(count)).all()):
        raise ValueError(
            f"both matrices have the same rising first {('column', 'row')[axis]}, which may hold labels or payoffs. "
            "Label both the rows and the columns, and leave the corner empty"
        )
