"""Networks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from scipy import sparse
from scipy.spatial.distance import cdist

from jaxmal.games.base import PolicyLike
from jaxmal.games.names import index_of
from jaxmal.games.network import NetworkGame
from jaxmal.games.policies import as_policy, check_game
from jaxmal.plot.style import axes, text

# Up to this many players, the distances between all pairs are fitted.
_FEW, _PIVOTS = 400, 50


def network(
    game: NetworkGame,
    policy: PolicyLike,
    *,
    action: int | str = 0,
    positions: Any = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """The players, coloured by their probability of one action.

    Args:
        policy: of one run, as in `path.final.policy`.
        positions: `(players, 2)`, or a dict by the players' numbers. By default, distances follow those in the network.
        style: of the players, as in matplotlib's `scatter`.

    Returns:
        The `ax`.

    Examples:
        >>> game = jm.NetworkGame([[0, 1], [1, 2]], [[4, 0], [3, 2]])
        >>> print(jm.plot.network(game, jm.uniform_policy(game)).collections[-1].get_array())
        [0.5 0.5 0.5]
    """
    if not isinstance(check_game(game), NetworkGame):
        raise TypeError(f"game is a {type(game).__name__}, but needs to be a NetworkGame.")
    (x,), edges, players = as_policy(game, policy).value, np.asarray(game.edges), len(game.degrees)
    if x.ndim > 2:
        raise ValueError(f"policy has the leading axes {x.shape[:-2]}; pick one run and one time.")
    positions = [positions[player] for player in range(players)] if isinstance(positions, Mapping) else positions
    positions = _layout(edges, players) if positions is None else np.asarray(positions, float)
    if positions.shape != (players, 2):
        raise ValueError(f"positions has shape {positions.shape}, but needs to be ({players}, 2).")
    ax, action, many = axes(ax), index_of("action", action, game.action_names[0]), players > 2000
    width = min(1, 12 / max(len(edges), 1) ** 0.5)
    ax.add_collection(LineCollection(positions[edges], color="0.7", linewidth=width, zorder=1, rasterized=many))
    style = {"s": min(160, 9000 / players), "cmap": "cividis", "vmin": 0, "vmax": 1, "rasterized": many, **style}
    dots = ax.scatter(
        positions[:, 0], positions[:, 1], c=np.asarray(x)[:, action], zorder=2, **{"linewidths": 0, **style}
    )
    ax.figure.colorbar(dots, ax=ax, shrink=0.8, label=text(f"P({game.action_names[0][action]})"))
    ax.set(aspect="equal")
    ax.set_axis_off()
    return ax


def _layout(edges: np.ndarray, players: int) -> Float[np.ndarray, "players 2"]:
    """Classical scaling of the distances to a few players. A small network is then refined by stress majorisation."""
    rng, matrix = np.random.default_rng(0), sparse.csr_matrix((np.ones(len(edges)), edges.T), (players,) * 2)
    pivots = np.arange(players) if players <= _FEW else rng.choice(players, _PIVOTS, replace=False)
    distances = sparse.csgraph.shortest_path(matrix, "D", directed=False, indices=pivots)
    distances[np.isinf(distances)] = distances[np.isfinite(distances)].max() + 1
    squares = distances**2 - (distances**2).mean(0)
    _, sizes, directions = np.linalg.svd(squares - squares.mean(1, keepdims=True), full_matrices=False)
    positions = np.resize(directions.T[:, :2] * np.sqrt(sizes[:2] / 2), (players, 2))
    if 1 < players <= _FEW:
        # The noise parts players who have the same distances to all others.
        positions, weights = (
            positions + rng.normal(0, 0.1, (players, 2)),
            1 / np.where(distances, distances, np.inf) ** 2,
        )
        inverse = np.linalg.pinv(np.diag(weights.sum(1)) - weights)
        for _ in range(200):
            pulls = weights * distances / np.maximum(cdist(positions, positions), 1e-9)
            positions = inverse @ (pulls.sum(1)[:, None] * positions - pulls @ positions)
    return positions
