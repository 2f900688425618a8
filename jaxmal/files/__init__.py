"""Reading and writing games."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxmal.files.nfg import format_nfg, parse_nfg
from jaxmal.games.base import Game
from jaxmal.games.policies import check_game

MAX_FILE_BYTES = 2**28


def read_game(source: Any, *, decimal: str | None = None, encoding: str = "utf-8-sig") -> Game:
    """Read a game from a file, by its extension: `.nfg`, `.csv`, `.tsv`, `.txt` or `.xlsx`.

    A table is either long, with a row per state and joint action, or a payoff matrix. `source` may also be a DataFrame,
    or a list of two sources that each hold one player's matrix.

    Args:
        decimal: "." or ",", for a table whose numbers leave it open.
        encoding: of a text file.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal is {decimal!r}, but needs to be "." or ",".')
    sources = source if isinstance(source, list | tuple) else [source]
    names = [os.fspath(each) if _is_path(each) else "the DataFrame" for each in sources]
    with _failing_to(f"read {' and '.join(names) or 'an empty list'}"):
        if len(sources) == 1 and _is_path(sources[0]) and _extension(sources[0]) == ".nfg":
            return parse_nfg(_text(sources[0], encoding))
        return _read_tables(sources, decimal, encoding)


def _read_tables(sources: Sequence[Any], decimal: str | None, encoding: str) -> Game:
    from jaxmal.files import delimited, long_table, matrices, sheets, workbooks  # pandas is slow to import.

    found = []
    for source in sources:
        if not _is_path(source):
            found.append(sheets.sheet_of_frame(source))
        elif _extension(source) == ".nfg":
            raise ValueError("an .nfg file holds a whole game, so it needs to be read alone")
        elif _extension(source) == ".xlsx":
            found += workbooks.parse_workbook(_within_limit(source).read_bytes())
        else:
            found.append(delimited.parse_delimited(_text(source, encoding), Path(source).stem))
    long = [sheet for sheet in found if sheet.header is not None]
    if len(long) > 1:
        raise ValueError(f"it has {len(long)} long tables, but needs one")
    if long and len(sources) > 1:
        raise ValueError("a long table holds a whole game, so it needs to be read alone")
    return long_table.parse_long_table(long[0], decimal) if long else matrices.parse_matrices(found, decimal)


def write_game(game: Game, path: str | os.PathLike[str]) -> None:
    """Write a game so that `read_game` gives it back exactly: as `.nfg`, or as a long table in any of its formats."""
    from jaxmal.files import delimited, long_rows, workbooks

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
            case ".xlsx":
                content = workbooks.format_workbook(long_rows.long_rows(game))
            case extension:
                separator = "\t" if extension == ".tsv" else ","
                content = delimited.format_delimited(long_rows.long_rows(game), separator).encode()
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
    if extension not in (".nfg", ".csv", ".tsv", ".txt", ".xlsx"):
        raise ValueError("its extension needs to be .nfg, .csv, .tsv, .txt or .xlsx")
    return extension


def _check_bytes(count: int) -> None:
    if count > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")


def _within_limit(path: str | os.PathLike[str]) -> Path:
    _check_bytes(os.path.getsize(path))
    return Path(path)


def _text(path: str | os.PathLike[str], encoding: str) -> str:
    try:
        return _within_limit(path).read_text(encoding)
    except UnicodeError as error:
        raise ValueError(f"it is not {encoding} text. Save it as UTF-8, or pass encoding=") from error
