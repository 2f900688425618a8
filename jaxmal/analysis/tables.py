"""Results as short text tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxmal.run.trajectory import Labels

_MOST_ROWS = 20
_MOST_STATES = 4


def table(title: str, columns: Mapping[str, Any]) -> str:
    count = len(next(iter(columns.values())))
    cells = [
        [name, *(_text(entry) for entry in column[:_MOST_ROWS])]
        for name, column in {"": range(count), **columns}.items()
    ]
    widths = [max(map(len, column)) for column in cells]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*cells, strict=True)]
    return "\n".join([title, *lines * bool(count), *[f"… and {count - _MOST_ROWS} more"] * (count > _MOST_ROWS)])


def _text(entry: Any) -> str:
    if isinstance(entry, bool | np.bool_):
        return "yes" if entry else "no"
    return f"{entry:.4g}" if isinstance(entry, float | np.floating) else str(entry)


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count} {singular if count == 1 else plural or singular + 's'}"


def studied(discrete: bool) -> str:
    return "map" if discrete else "flow"


def policy_columns(labels: Labels, policy: Sequence[Any]) -> dict[str, list[str]]:
    """A column per player, in which states are separated by bars."""

    def mixture(x: Any, names: Sequence[str]) -> str:
        used = [(share, name) for share, name in zip(x, names, strict=True) if share > 0]
        if len(used) == 1:
            return used[0][1]
        if any(name[:1].isdigit() for name in names):  # Two numbers in a row would read as one.
            return " + ".join(f"{share:.4g} [{name}]" for share, name in used)
        return " + ".join(f"{share:.4g} {name}" for share, name in used)

    def described(player: int, x: Any) -> str:
        if (rows := labels.rows(player)) is None:
            return mixture(x, labels.actions[player])
        parts = [
            f"{row}: {mixture(own, labels.actions[player])}" for row, own in zip(rows[:_MOST_STATES], x, strict=False)
        ]
        return " | ".join(parts + ["…"] * (len(rows) > _MOST_STATES))

    return {
        name: [described(player, x) if row < _MOST_ROWS else "" for row, x in enumerate(policy[player])]
        for player, name in enumerate(labels.players)
    }


def cell_name(labels: Labels, mask: Any) -> str:
    """A set of joint actions, as in "(C, D) (D, C)"."""
    profiles = (
        ", ".join(names[action] for names, action in zip(labels.actions, joint, strict=True))
        for joint in np.argwhere(mask)
    )
    return " ".join(f"({profile})" for profile in profiles) or "none"
