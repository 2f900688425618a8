"""Two-dimensional views of a policy. An `ax` remembers its view, so that later layers share it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import mpltern
import numpy as np
from matplotlib.axes import Axes

from jaxmal.games.base import Game
from jaxmal.games.names import index_of
from jaxmal.games.policies import as_policy, uniform_policy, with_state_axis
from jaxmal.plot.style import axes, text
from jaxmal.run.trajectory import Labels

State = int | str
# The attribute under which an `ax` keeps its view.
_PLANE = "_jaxmal_plane"
# mpltern's triangle: the top, left and right corners.
_CORNERS = np.array([[0, 1], [-(3**-0.5), 0], [3**-0.5, 0]])


class Coordinate(NamedTuple):
    """The probability of one action."""

    player: int
    action: int
    state: int

    @classmethod
    def named(cls, labels: Labels, player: int | str, action: int | str = 0, state: State = 0) -> "Coordinate":
        if labels.many:
            return cls(0, index_of("action", action, labels.actions[0]), index_of("player", player, range(labels.many)))
        player = index_of("player", player, labels.players)
        return cls(
            player,
            index_of("action", action, labels.actions[player]),
            index_of("state", state, labels.rows(player) or ("0",)),
        )

    def of(self, labels: Labels, policy: Sequence[Any]) -> np.ndarray:
        return self.row(labels, policy)[..., self.action]

    def row(self, labels: Labels, arrays: Sequence[Any]) -> np.ndarray:
        """All actions' entries."""
        array = np.asarray(arrays[self.player])
        return array[..., self.state, :] if labels.rows(self.player) else array

    def owner(self, labels: Labels) -> str:
        return f"player {self.state}" if labels.many else labels.players[self.player]

    def title(self, labels: Labels) -> str:
        return text(f"{self.owner(labels)}: P({labels.actions[self.player][self.action]}){self.place(labels)}")

    def place(self, labels: Labels) -> str:
        return f" in {rows[self.state]}" if (rows := labels.rows(self.player)) and not labels.many else ""


@dataclasses.dataclass(frozen=True)
class Plane:
    """One probability as a line, two as a square, or three that sum to 1 as a triangle."""

    labels: Labels
    coordinates: tuple[Coordinate, ...]

    @property
    def triangular(self) -> bool:
        return len(self.coordinates) == 3

    @property
    def is_line(self) -> bool:
        return len(self.coordinates) == 1

    def project(self, policy: Sequence[Any]) -> np.ndarray:
        """Positions `(..., 2)`. It is linear, so it also projects velocities."""
        shares = np.stack(np.broadcast_arrays(*(each.of(self.labels, policy) for each in self.coordinates)), -1)
        return shares @ (_CORNERS if self.triangular else np.eye(2)[: shares.shape[-1]])

    def ticks(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The centres of a grid over the plane's bounding box."""
        centres = (np.arange(count) + 0.5) / count
        return (2 * centres - 1) * _CORNERS[2, 0] if self.triangular else centres, centres

    def lift(self, game: Game, points: np.ndarray, base: Any) -> tuple[tuple[np.ndarray, ...], Any]:
        """Policies at `points`, and which points have one. Other actions keep their proportions in `base`."""
        base = with_state_axis(game, uniform_policy(game) if base is None else as_policy(game, base, "base").value)
        base = [x / x.sum(-1, keepdims=True) for x in (np.asarray(each, float) for each in base)]
        shares = points
        if self.triangular:
            shares = np.column_stack([points, np.ones(len(points))]) @ np.linalg.inv(
                np.column_stack([_CORNERS, np.ones(3)])
            )
        policy, inside = [np.tile(np.asarray(x, float), (len(points), 1, 1)) for x in base], (shares >= 0).all(-1)
        for player, state in {(each.player, each.state) for each in self.coordinates}:
            own = {
                each.action: shares[:, k]
                for k, each in enumerate(self.coordinates)
                if (each.player, each.state) == (player, state)
            }
            others = np.asarray(game.legal_actions(player))[state] & ~np.isin(
                range(game.num_actions[player]), list(own)
            )
            weights, left = others * (policy[player][0, state] + 1e-30), 1 - sum(own.values())
            policy[player][:, state] = np.outer(left, weights / (weights.sum() or 1))
            policy[player][:, state, list(own)] = np.column_stack(list(own.values()))
            inside &= (left > -1e-9) & (others.any() | (left < 1e-9))
        return tuple(np.maximum(x[inside] if game.has_rows else x[inside, 0], 0) for x in policy), inside


def _labels(source: Any) -> Labels:
    return Labels.of(source) if isinstance(source, Game) else source.labels


def square(
    game: Any, x: Sequence[int | str] = (0,), y: Sequence[int | str] = (1,), *, state: State = 0, ax: Axes | None = None
) -> Axes:
    """Axes for two probabilities. Each is `(player, action, state)`, by index or name; the last two may be left out.

    Args:
        game: or any result, for its names.
        state: for a probability that names none.

    Returns:
        The `ax`.

    Examples:
        >>> print(jm.plot.square(jm.games.stag_hunt(), (0, "hare")).get_xlabel())
        player 0: P(hare)
    """
    labels, ax = _labels(game), axes(ax)
    coordinates = tuple(Coordinate.named(labels, *[*each, *(0, 0, state)[len(each) :]]) for each in (x, y))
    ax.set(
        xlim=(0, 1),
        ylim=(0, 1),
        aspect="equal",
        xlabel=coordinates[0].title(labels),
        ylabel=coordinates[1].title(labels),
    )
    vars(ax)[_PLANE] = Plane(labels, coordinates)
    return ax


def simplex(game: Any, player: int | str = 0, *, state: State = 0, ax: Axes | None = None) -> Axes:
    """Axes for a player with three actions. They have ticks if `ax` is left out or has `projection="ternary"`.

    Args:
        game: or any result, for its names.
        player, state: by index or name.

    Returns:
        The `ax`.

    Examples:
        >>> print(jm.plot.simplex(jm.games.rock_paper_scissors()).get_tlabel())
        rock
    """
    labels = _labels(game)
    names = labels.actions[Coordinate.named(labels, player).player]
    if len(names) != 3:
        raise ValueError(
            f"A simplex shows three actions, but the player has {len(names)}; choose two with plot.square."
        )
    ax = axes(ax, projection="ternary")
    if isinstance(ax, mpltern.TernaryAxes):
        for setter, name in zip((ax.set_tlabel, ax.set_llabel, ax.set_rlabel), names, strict=True):
            setter(text(name))
    else:
        ax.fill(*_CORNERS.T, fill=False, linewidth=0.8)
        for corner, name in zip(_CORNERS, names, strict=True):
            ax.annotate(
                text(name), corner, (0, 14 if corner[1] else -14), textcoords="offset points", ha="center", va="center"
            )
        ax.set(aspect="equal")
        ax.set_axis_off()
    vars(ax)[_PLANE] = Plane(labels, tuple(Coordinate.named(labels, player, action, state) for action in range(3)))
    return ax


def line(source: Any, state: State, ax: Axes | None) -> Axes:
    """Axes for one player's first action."""
    labels, ax = _labels(source), axes(ax)
    coordinate = Coordinate.named(labels, 0, 0, state)
    ax.set(xlim=(0, 1), xlabel=coordinate.title(labels))
    vars(ax)[_PLANE] = Plane(labels, (coordinate,))
    return ax


def has_plane(ax: Axes | None) -> bool:
    return hasattr(ax, _PLANE)


def plane_of(source: Any, state: State | None, ax: Axes | None) -> tuple[Plane, Axes]:
    """The view that `ax` has, or else the natural one for a state."""
    labels, known = _labels(source), getattr(ax, _PLANE, None)
    if ax is not None and known is not None:
        if state is not None and Coordinate.named(labels, 0, 0, state).state != known.coordinates[0].state:
            raise ValueError(f"ax shows another state than {state!r}; draw this layer on an ax of its own.")
    elif (labels.many or len(labels.players)) > 1 and not isinstance(ax, mpltern.TernaryAxes):
        ax = square(source, state=state or 0, ax=ax)
    elif len(labels.actions[0]) == 3:
        ax = simplex(source, state=state or 0, ax=ax)
    elif len(labels.actions[0]) == 2:
        ax = line(source, state or 0, ax)
    else:
        ax = square(source, (0, 0), (0, 1), state=state or 0, ax=ax)
    return vars(ax)[_PLANE], ax
