"""Gambit's `.nfg` files, and GAMUT's `.gam`."""

import math
import re
from typing import Any

import numpy as np

from jaxmal.files.numerals import numbers
from jaxmal.games.base import Game, check_players, check_size
from jaxmal.games.names import distinct_names
from jaxmal.games.normal_form import NormalFormGame

_TOKEN = re.compile(r'"(?:\\.|[^"\\])*+"|[{}"]|[^\s{}",]+', re.DOTALL)
_MAX_NESTING = 3
_NOT_IN_GAMBIT = re.compile(r"[^ -~]|^ | $|  |\\(?!\w)")


class _Text(str):
    """A quoted string, unlike a bare word or number."""


def _tokens(text: str) -> list[Any]:
    """Tokens, with braces as nested lists."""
    stack: list[list[Any]] = [[]]
    for token in (found[0] for found in _TOKEN.finditer(text)):
        if token == '"':
            raise ValueError("a quotation mark is never closed")
        if token == "{" and len(stack) < _MAX_NESTING:
            stack.append([])
        elif token == "}" and len(stack) > 1:
            stack[-2].append(stack.pop())
        elif token in "{}":
            raise ValueError(f"a {token} is out of place")
        else:
            stack[-1].append(_Text(re.sub(r'\\(["\\])', r"\1", token[1:-1])) if token[0] == '"' else token)
    if len(stack) > 1:
        raise ValueError("a { is never closed")
    return stack[0]


def _numbers(tokens: list[Any], what: str) -> np.ndarray:
    texts = [token if type(token) is str else repr(token) for token in tokens]
    return numbers(texts, lambda position: f"{what} {position + 1}")


def _whole(tokens: list[Any], what: str, least: int, most: int = 10**9) -> list[int]:
    values = _numbers(tokens, what)
    for k in np.flatnonzero(values != values.round().clip(least, most)):
        raise ValueError(f"{what} {k + 1} is {tokens[k]:.40}, but needs to be a whole number from {least} to {most:,}")
    return values.astype(int).tolist()


def _names(labels: list[Any]) -> list[str]:
    if not labels or not all(isinstance(label, _Text) for label in labels):
        raise ValueError(f"{labels!r:.60} stands where a list of quoted names is needed")
    return distinct_names(labels)


def parse_nfg(text: str) -> NormalFormGame:
    match _tokens(text):
        case ["NFG", "1", "R" | "D", _Text(), list(players), list(strategies), *body]:
            players = _names(players)
        case _:
            raise ValueError('it needs to open with NFG 1 R "title" { players } { strategies }')
    check_players(len(players))
    if len(strategies) != len(players):
        raise ValueError(f"it has {len(players)} players, but strategies for {len(strategies)}")
    labelled = all(isinstance(each, list) for each in strategies)
    actions = list(map(_names, strategies)) if labelled else None
    counts = list(map(len, actions)) if actions else _whole(strategies, "strategy count", 1)
    profiles = math.prod(counts)
    check_size("The payoff table", profiles * len(players))

    body = body[1:] if body and isinstance(body[0], _Text) else body
    if body and isinstance(body[0], list):
        listed = _numbers([token for each in body[0] for token in _outcome(each, len(players))], "payoff")
        outcomes = np.vstack([np.zeros(len(players)), listed.reshape(-1, len(players))])
        if len(body) - 1 != profiles:
            raise ValueError(f"it has {len(body) - 1} outcome numbers, but its strategies need {profiles}")
        payoffs = outcomes[_whole(body[1:], "outcome number", 0, len(outcomes) - 1)]
    elif len(body) != profiles * len(players):
        raise ValueError(f"it has {len(body)} payoffs, but its players and strategies need {profiles * len(players)}")
    else:
        payoffs = _numbers(body, "payoff").reshape(profiles, -1)
    # The first player's action varies fastest.
    return NormalFormGame(
        [column.reshape(counts, order="F") for column in payoffs.T], player_names=players, action_names=actions
    )


def _outcome(entry: Any, players: int) -> list[Any]:
    if not isinstance(entry, list) or not entry or not isinstance(entry[0], _Text):
        raise ValueError(f'{entry!r:.60} stands where an outcome, {{ "name" payoffs }}, is needed')
    if len(entry) - 1 != players:
        raise ValueError(f"outcome {entry[0]!r:.40} has {len(entry) - 1} payoffs, but there are {players} players")
    return entry[1:]


def parse_gam(text: str) -> NormalFormGame:
    """The numbers of players and of their actions, and then each player's payoffs, the first action varying fastest."""
    first, *words = re.sub("#.*", "", text).split() or [""]
    check_players(players := _whole([first], "number", 1, len(words))[0])
    counts = _whole(words[:players], "action count", 1)
    if len(words) - players != players * math.prod(counts):
        raise ValueError(f"it has {len(words) - players} payoffs, but its actions need {players * math.prod(counts)}")
    tables = _numbers(words[players:], "payoff").reshape(players, -1)
    return NormalFormGame([table.reshape(counts, order="F") for table in tables])


def format_nfg(game: Game) -> str:
    if not isinstance(game, NormalFormGame):
        raise ValueError(f"an .nfg file holds a NormalFormGame, not a {type(game).__name__}; use .csv or .xlsx")

    def braced(names: Any) -> str:
        for name in filter(_NOT_IN_GAMBIT.search, names):
            raise ValueError(
                f"Gambit would not read the name {name!r} back. It takes ASCII with single inner spaces, and a "
                "backslash only before a letter or a digit. Rename it, or use .csv or .xlsx"
            )
        return "{ " + " ".join('"' + name.replace('"', '\\"') + '"' for name in names) + " }"

    rows = np.stack([np.ravel(payoffs, order="F") for payoffs in game.payoffs], -1)
    lines = [" ".join(np.format_float_positional(payoff, trim="-") for payoff in row) for row in rows]
    header = [f'NFG 1 R "" {braced(game.player_names)}', "{ " + " ".join(map(braced, game.action_names)) + " }", ""]
    return "\n".join([*header, *lines, ""])
