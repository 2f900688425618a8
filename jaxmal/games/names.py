"""The names of players, actions and states."""

import operator
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmal.core.axes import Shape

Names = tuple[str, ...]


def listing(names: Sequence[Any]) -> str:
    shown = ", ".join(map(str, names if len(names) <= 6 else names[:3]))
    return shown if len(names) <= 6 else f"{shown}, … ({len(names)} in all)"


def folded(name: str) -> str:
    """The same for all letter cases, and for both of Unicode's ways to write an accent."""
    return unicodedata.normalize("NFC", name).casefold()


def index_of(kind: str, which: int | str, names: Sequence[Any]) -> int:
    if isinstance(which, str) and which in names:
        return names.index(which)
    if not isinstance(which, str) and 0 <= operator.index(which) < len(names):
        return operator.index(which)
    raise ValueError(f"There is no {kind} {which!r}; give an index below {len(names)} or one of: {listing(names)}.")


def as_names(argument: str, given: Sequence[Any] | None, count: int, prefix: str = "") -> Names:
    if given is None:
        return tuple(f"{prefix}{index}" for index in range(count))
    names = (given,) if isinstance(given, str) else tuple(map(str, given))
    if len(names) != count:
        raise ValueError(f"{argument} has {len(names)} names, but the game needs {count}.")
    name, repeats = Counter(names).most_common(1)[0]
    if repeats > 1:
        raise ValueError(f"{argument} has {name!r:.40} {repeats} times, but the names need to differ.")
    return names


def distinct_names(labels: Sequence[str]) -> list[str]:
    """Other programs allow empty and repeated labels; those get their position."""
    if len(set(labels)) == len(labels) and all(labels):
        return list(map(str, labels))
    return [f"{label} {position}".strip() for position, label in enumerate(labels, 1)]


def as_action_names(given: Sequence[Any] | None, counts: Shape) -> tuple[Names, ...]:
    """`given` is one list of names for all players, or a list per player."""
    shared = given is None or all(np.ndim(name) == 0 for name in given)
    lists = [given] * len(counts) if given is None or shared else list(given)
    if len(lists) != len(counts):
        raise ValueError(f"action_names has {len(lists)} lists, but the game has {len(counts)} players.")
    return tuple(as_names(f"action_names[{k}]", names, counts[k]) for k, names in enumerate(lists))
