"""Users' ways to give a network."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from scipy import sparse

from jaxmal.core.checks import as_count, is_traced
from jaxmal.core.tables import row

Edges = Int[np.ndarray, "edges 2"]
MAX_NODES = 10**8


def as_edges(given: Any, players: int | None) -> tuple[Edges, int]:
    """Also the number of players."""
    if is_traced(given):
        raise TypeError(
            "edges sets the shape of the game, so it cannot be traced; build the network from NumPy arrays."
        )
    read = _of_matrix if sparse.issparse(given) else _of_graph if hasattr(given, "is_directed") else _of_pairs
    edges, known = read(given)
    players = as_count("players", known if players is None else players, most=MAX_NODES)
    if read is not _of_pairs and players < known:
        raise ValueError(f"players is {players}, but the network has {known}.")
    _refuse(edges, ((edges < 0) | (edges >= players)).any(1), f"the players are numbered from 0 to {players - 1}")
    _refuse(edges, edges[:, 0] == edges[:, 1], "a player cannot be its own neighbour")
    edges = edges.astype(np.int64)
    repeated = np.ones(len(edges), bool)
    repeated[np.unique(edges.min(1) * players + edges.max(1), return_index=True)[1]] = False
    _refuse(edges, repeated, "an earlier edge joins the same players; list each edge once, in either direction")
    return edges.astype(np.int32), players


def _refuse(edges: Edges, wrong: Any, reason: str) -> None:
    if wrong.any():
        raise ValueError(f"edges[{wrong.argmax()}] is {edges[wrong.argmax()].tolist()}, but {reason}.")


def _of_pairs(given: Any) -> tuple[Edges, int]:
    edges = np.asarray(given)
    edges = np.zeros((0, 2), int) if edges.size == 0 else edges
    if edges.ndim != 2 or edges.shape[1] != 2:
        raise ValueError(
            f"edges has shape {edges.shape}, but needs a row of two players for each edge. "
            "Pass an adjacency matrix as scipy.sparse.csr_array(matrix)."
        )
    if edges.dtype.kind not in "iuf" or not (np.isfinite(edges).all() and (edges % 1 == 0).all()):
        raise TypeError(f"edges needs to hold the players' numbers, as integers, but is {given!r:.60}.")
    return edges, int(edges.max(initial=-1)) + 1


def _of_matrix(given: Any) -> tuple[Edges, int]:
    """In row-major order of the upper triangle."""
    if given.ndim != 2 or given.shape[0] != given.shape[1]:
        raise ValueError(f"edges is a sparse matrix of shape {given.shape}, but an adjacency matrix is square.")
    matrix = sparse.csr_array(given, dtype=float, copy=True)
    matrix.sum_duplicates()
    if not np.isin(matrix.data, (0, 1)).all():
        raise ValueError(
            "edges has entries other than 0 and 1, from weights or repeated edges. Pass `matrix != 0` to drop the "
            "weights, or multiply each edge's edge_payoffs by its own."
        )
    if (matrix != matrix.T).nnz:
        raise ValueError(
            "edges is not symmetric, but a network's edges have no direction; pass `matrix + matrix.T != 0`."
        )
    edges = np.column_stack(matrix.nonzero())
    return edges[edges[:, 0] <= edges[:, 1]], matrix.shape[0]


def _of_graph(graph: Any) -> tuple[Edges, int]:
    """In the order of `graph.edges`."""
    if graph.is_directed():
        raise ValueError("edges is a directed graph, but a network's edges have none; pass graph.to_undirected().")
    nodes = range(len(graph)) if set(graph) == set(range(len(graph))) else graph
    number = {node: index for index, node in enumerate(nodes)}
    return np.array([(number[a], number[b]) for a, b in graph.edges()], int).reshape(-1, 2), len(graph)


class Ends(NamedTuple):
    """Of all edges, sorted by player."""

    index: Any  # type: ignore[assignment]  # In `edges.ravel()`.
    player: Any
    neighbour: Any
    first: Any  # Where each player's begin, and then their number.

    @classmethod
    def of(cls, edges: Edges, players: int) -> "Ends":
        order = np.argsort(edges.ravel(), kind="stable").astype(np.int32)
        first = np.searchsorted(own := edges.ravel()[order], np.arange(players + 1)).astype(np.int32)
        return cls(order, own, edges.ravel()[order ^ 1], first)

    def of_player(self, player: Any) -> tuple[Any, Any]:
        return row(self.first, player), row(self.first, player + 1)
