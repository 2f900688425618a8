"""A game as payoff matrices, with the first player's actions down the rows: one per player, or one for all."""

import re
from typing import NamedTuple

import numpy as np

from jaxmal.files.numerals import PAIR, check_decimal_marks, is_number, is_payoff, numbers
from jaxmal.files.sheets import Sheet, unmarked
from jaxmal.games.base import Game
from jaxmal.games.names import folded
from jaxmal.games.normal_form import NormalFormGame, PopulationGame

# Whether the rows have labels, and whether the columns have.
LABELS = {"none": (False, False), "rows": (True, False), "columns": (False, True), "both": (True, True)}


class _Matrix(NamedTuple):
    body: np.ndarray
    labels: tuple[list[str] | None, list[str] | None]
    rows: list[str]  # Where each is in the file.

    def numbers(self, texts: np.ndarray) -> np.ndarray:
        return numbers(texts.ravel().tolist(), lambda k: self.rows[k // texts.shape[1]]).reshape(texts.shape)


def parse_matrices(sheets: list[Sheet], decimal: str | None, labels: str | None) -> Game:
    if len(sheets) > 2:
        raise ValueError(f"it has {len(sheets)} sheets of numbers, but needs one, or one for each of two players")
    matrices, titles = [_matrix(sheet, labels) for sheet in sheets], [sheet.title for sheet in sheets]
    if len(shapes := {each.body.shape for each in matrices}) > 1:
        raise ValueError(
            f"its matrices have shapes {' and '.join(map(str, shapes))}, but both need the first player's actions down "
            "the rows and the second's across"
        )
    if _holds_pairs(matrices, sheets[0].typed, decimal):
        halves = np.array([[PAIR.fullmatch(text).groups() for text in line] for line in matrices[0].body])  # type: ignore[union-attr]
        texts, titles = [halves[..., 0], halves[..., 1]], []
    else:
        texts = [each.body for each in matrices] if len(matrices) > 1 else [_with_diagonal(matrices[0])]
    payoffs = [matrix.numbers(own) for matrix, own in zip(matrices * 2, texts, strict=False)]
    for own, sheet in zip(texts, sheets * 2, strict=False):
        check_decimal_marks(own.ravel().tolist(), decimal, sheet.usual_decimal)
    names = [_same_labels([each.labels[axis] for each in matrices]) for axis in (0, 1)]
    for axis in (0, 1) if labels is None else ():
        _refuse_unclear_labels(payoffs, axis, names[axis])
    if len(payoffs) == 2:
        counts, players = payoffs[0].shape, titles if all(titles) and len(set(titles)) == 2 else None
        actions = [own or list(map(str, range(count))) for own, count in zip(names, counts, strict=True)]
        return NormalFormGame(payoffs, player_names=players, action_names=actions)
    differ = all(names) and folded(str(names[0])) != folded(str(names[1]))
    if differ or len(set(payoffs[0].shape)) > 1:
        found = f"with rows {names[0]!s:.80} and columns {names[1]!s:.80}" if differ else f"of shape {payoffs[0].shape}"
        raise ValueError(
            f"it has no a_<player> and u_<player> columns, and one matrix {found}. A population's needs the same "
            "actions down and across, in one order; two players need a matrix each, or pairs of payoffs"
        )
    return PopulationGame(payoffs[0], action_names=names[0] or names[1])


def _matrix(sheet: Sheet, labels: str | None) -> _Matrix:
    cells = sheet.checked().cells
    if cells.shape[1] > 2 - is_payoff(cells.iat[-1, 0]):
        cells = cells.iloc[next((k for k, row in enumerate(cells.to_numpy()) if not _is_title(row)), 0) :]
    grid = cells.to_numpy()
    # Textbooks name the first player in a column of its own.
    grid = grid[:, (grid != "").any(0)][:, int(len(grid) > 2 and _is_title(grid[:, 0])) :]
    if len(grid) > 1 and grid[0, 0] and not grid[0, -1] and grid[1:-1, -1].all() and not is_payoff(grid[1, 0]):
        grid = np.vstack([np.roll(grid[0], 1), grid[1:]])  # R leaves out the corner.
    # An empty or a text corner means labels on both sides, which may then be numbers.
    left, top = (not any(map(is_payoff, side)) and len(side) > 0 for side in (grid[1:, 0], grid[0, 1:]))
    if not is_payoff(grid[0, 0]) and (top == left or not grid[0, 0]):
        top = left = True
    left, top = LABELS[labels] if labels else (left, top)
    if not grid[top:, left:].size or (not labels and (top or left) and is_payoff(grid[0, 0])):
        raise ValueError("it has neither a_ and u_ columns nor a matrix of numbers, with labels or without")
    sides = list(map(unmarked, grid[top:, 0])) if left else None, list(map(unmarked, grid[0, left:])) if top else None
    body = grid[top:, left:]
    if all(text.endswith("%") or not is_payoff(text) for text in body.flat):
        body = np.frompyfunc(lambda text: re.sub(r"(?<=\d) ?%$", "e-2", text), 1, 1)(body)
    return _Matrix(body, sides, [f"row {row} of {sheet.title or 'a matrix'}" for row in cells.index[top:]])


def _is_title(line: np.ndarray) -> bool:
    return sum(map(bool, line)) == 1 and not any(map(is_payoff, line))


def _holds_pairs(matrices: list[_Matrix], typed: bool, decimal: str | None) -> bool:
    """A cell such as 3,3 could be a pair or a decimal. A workbook would hold the decimal as a number."""
    texts = [text for each in matrices for text in each.body.flat]
    if not all(pairs := list(map(PAIR.fullmatch, texts))):
        found = [pair.string for pair in pairs if pair]
        if len(matrices) == 1 and 2 * len(found) > len(texts) and not all(map(is_number, found)):
            row = matrices[0].rows[(odd := pairs.index(None)) // matrices[0].body.shape[1]]
            raise ValueError(f"{row} has {texts[odd][:40]!r}, but needs a pair of payoffs such as (3, 1)")
        return False
    if not all(map(is_number, texts)) or decimal:
        return len(matrices) == 1 and (decimal == "." or not all(map(is_number, texts)))
    first, second = np.array([each.groups() for each in pairs if each]).T.reshape(2, -1, matrices[0].body.shape[1])
    if len(matrices) == 1 and (first != "0").any() and (typed or np.array_equal(first, second.T)):
        return True
    if len(matrices) == 2 and not typed and not np.array_equal(matrices[0].body, matrices[1].body):
        return False
    raise ValueError(
        f'{texts[0]} is ambiguous. Pass decimal="," if it is one number, or give one table with decimal="." if it is '
        "two players' payoffs"
    )


def _with_diagonal(matrix: _Matrix) -> np.ndarray:
    """A table of win rates may leave out the matches against oneself, which are even."""
    body = matrix.body.copy()
    if 1 < len(body) == body.shape[1] and not any(re.search(r"\d", text) for text in np.diagonal(body)):
        np.fill_diagonal(body, "0")
        sums = (rates := matrix.numbers(body))[upper := np.triu_indices(len(body), 1)] + rates.T[upper]
        halves = [text for total, text in [(0, "0"), (1, "1/2"), (100, "50")] if np.allclose(sums, total, 0.015)]
        np.fill_diagonal(body, halves[0] if halves else np.diagonal(matrix.body))
    return body


def _same_labels(lists: list[list[str] | None]) -> list[str] | None:
    if len({folded(str(each)) for each in lists if each}) > 1:
        raise ValueError(
            f"one matrix has the labels {lists[0]!s:.80} where the other has {lists[1]!s:.80}; both need the same, in "
            "one order"
        )
    return lists[0] or lists[-1]


def _refuse_unclear_labels(payoffs: list[np.ndarray], axis: int, labels: list[str] | None) -> None:
    """Labels such as prices or pandas' 0, 1, 2, and a line of totals, would be read as one more action's payoffs."""
    line, (count, across) = payoffs[0].take(0, 1 - axis), payoffs[0].shape[:: 1 - 2 * axis]
    if labels and count > 2 and folded(labels[-1]) in ("total", "sum", "mean", "average"):
        raise ValueError(f"it has a line named {labels[-1]}. Delete that, or pass labels= if it is an action")
    if labels or count < 2 or across < 3 or (line != payoffs[-1].take(0, 1 - axis)).any():
        return
    numbered = len(payoffs) == 2 and line[0] in (0, 1) and (np.diff(line) == 1).all()
    if numbered or (across == count + 1 and (np.diff(line) > 0).all()):
        raise ValueError(
            f"the first {('column', 'row')[axis]} rises, so it may hold labels or payoffs. Say which sides have "
            'labels: pass labels="none", "rows", "columns" or "both"'
        )
