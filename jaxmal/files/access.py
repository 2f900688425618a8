"""Reading and writing games."""

# The readers need pandas, which is slow to import.
__lazy_modules__ = ["pandas"] + [
    "jaxmal.files." + name
    for name in ("delimited", "long_rows", "long_table", "matrices", "nfg", "sheets", "workbooks")
]

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import pandas

from jaxmal.files.delimited import format_delimited, parse_delimited
from jaxmal.files.long_rows import rows_of_game
from jaxmal.files.long_table import parse_long_table
from jaxmal.files.matrices import LABELS, parse_matrices
from jaxmal.files.nfg import format_nfg, parse_gam, parse_nfg
from jaxmal.files.sheets import sheet_of_frame
from jaxmal.files.workbooks import format_workbook, parse_workbook
from jaxmal.games.base import Game
from jaxmal.games.policies import check_game

type Source = str | os.PathLike[str] | pandas.DataFrame

MAX_FILE_BYTES = 2**28
_WHOLE_GAMES = ".nfg", ".gam"


def read_game(
    source: Source | Sequence[Source],
    *,
    labels: Literal["none", "rows", "columns", "both"] | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str = "utf-8-sig",
) -> Game:
    """Read a game from a file, by its extension: `.nfg`, `.gam`, `.csv`, `.tsv`, `.txt` or `.xlsx`.

    A table is long, with a row per state and joint action; or a matrix of pairs; or a population's square matrix.

    Args:
        source: a path or a DataFrame, or a list of two that each hold one player's matrix.
        labels: which sides of a matrix have them, if they could be taken for payoffs.
        decimal: the mark, for a table whose numbers leave it open.
        encoding: of a text file.

    Returns:
        A `NormalFormGame`, a `PopulationGame` or a `MarkovGame`.

    Examples:
        >>> _ = open("dilemma.csv", "w").write(',C,D\\nC,"(3, 3)","(0, 5)"\\nD,"(5, 0)","(1, 1)"')
        >>> print(jm.read_game("dilemma.csv"))
        NormalFormGame(player 0: C, D; player 1: C, D)
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal is {decimal!r}, but needs to be "." or ",".')
    if labels not in (None, *LABELS):
        raise ValueError(f"labels is {labels!r:.40}, but needs to be one of: {', '.join(LABELS)}.")
    sources: Any = source if isinstance(source, list | tuple) else [source]
    names = [os.fspath(each) if _is_path(each) else "the DataFrame" for each in sources]
    with _failing_to(f"read {' and '.join(names) or 'an empty list'}"):
        if len(sources) == 1 and _is_path(sources[0]) and (extension := _extension(sources[0])) in _WHOLE_GAMES:
            return (parse_nfg if extension == ".nfg" else parse_gam)(_text(sources[0], encoding))
        found = [_sheets(each, encoding) for each in sources]
        if not (found and all(found) and all(sheet.cells.size for own in found for sheet in own)):
            raise ValueError("it is empty" if len(found) < 2 else "one of them is empty")
        tables = list(itertools.chain(*found))
        long = [sheet for sheet in tables if sheet.header is not None]
        if len(long) > 1 or (long and len(sources) > 1):
            raise ValueError(f"it has {len(long)} long tables, but one holds a whole game, and needs to be read alone")
        return parse_long_table(long[0], decimal) if long else parse_matrices(tables, decimal, labels)


def _sheets(source: Any, encoding: str) -> list[Any]:
    if not _is_path(source):
        return [sheet_of_frame(source)]
    if _extension(source) in _WHOLE_GAMES:
        raise ValueError(f"a {_extension(source)} file holds a whole game, so it needs to be read alone")
    if _extension(source) == ".xlsx":
        return parse_workbook(_within_limit(source).read_bytes())
    return [parse_delimited(_text(source, encoding), Path(source).stem)]


def write_game(game: Game, path: str | os.PathLike[str]) -> None:
    """Write a game so that `read_game` gives it back exactly: as `.nfg`, or as a long table in any of its formats.

    Args:
        path: it ends in `.nfg`, `.csv`, `.tsv`, `.txt` or `.xlsx`. A name that the format cannot hold is refused.

    Examples:
        >>> jm.write_game(jm.games.stag_hunt(), "hunt.nfg")
        >>> print(jm.read_game("hunt.nfg").action_names[0])
        ('stag', 'hare')
    """
    check_game(game, single="write_game").require_table("write_game")
    with _failing_to(f"write {os.fspath(path)}"):
        if game.hides_state:
            raise ValueError(
                "no file format holds a game's observations. Write game.fully_observed(), and keep them apart"
            )
        for name in itertools.chain(game.player_names, game.state_names, *game.action_names):
            if not name or "\r" in name:
                raise ValueError(f"a file cannot hold the name {name!r}, which is empty or has a carriage return")
        match _extension(path):
            case ".nfg":
                content = format_nfg(game).encode()
            case ".gam":
                raise ValueError("a .gam file holds no names; use .nfg")
            case ".xlsx":
                content = format_workbook(rows_of_game(game))
            case extension:
                separator = "\t" if extension == ".tsv" else ","
                content = format_delimited(rows_of_game(game), separator).encode()
        _check_bytes(len(content))
    Path(path).write_bytes(content)


@contextlib.contextmanager
def _failing_to(action: str) -> Iterator[None]:
    """Errors within say only what is wrong; this adds the file."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot {action}: {str(error).rstrip('.')}.") from error


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _extension(path: str | os.PathLike[str]) -> str:
    extension = Path(path).suffix.lower()
    if extension not in (".nfg", ".gam", ".csv", ".tsv", ".txt", ".xlsx"):
        raise ValueError("its extension needs to be .nfg, .gam, .csv, .tsv, .txt or .xlsx")
    return extension


def _check_bytes(count: int) -> None:
    if count > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")


def _within_limit(path: str | os.PathLike[str]) -> Path:
    _check_bytes(os.path.getsize(path))
    return Path(path)


def _text(path: str | os.PathLike[str], encoding: str) -> str:
    try:
        text = _within_limit(path).read_text(encoding)
    except UnicodeError as error:
        raise ValueError(f"it is not {encoding} text. Save it as UTF-8, or pass encoding=") from error
    if not text.strip():
        raise ValueError("it is empty")
    return text
