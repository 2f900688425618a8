"""Lists of points on the host: NumPy arrays whose first axis counts the points."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.spatial import KDTree

from jaxmal.backend.threads import progress

Rows = tuple[np.ndarray, ...]


def take(tree: Any, rows: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def joined(*trees: Any) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)


def distinct_masks(masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row with each mask, and each row's number among those."""
    packed = np.packbits(masks, -1)
    keys = packed[:, 0] if packed.shape[1] == 1 else np.ascontiguousarray(packed).view(f"V{packed.shape[1]}")[:, 0]
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


def distinct(points: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """The first point of each cluster, and each point's cluster."""
    leaders, cluster = list[int](), np.full(len(points), -1)
    while len(rest := np.flatnonzero(cluster < 0)):
        cluster[rest[~(abs(points[rest] - points[rest[0]]) > radius).any(-1)]] = len(leaders)
        leaders.append(rest[0])
    return np.array(leaders, int), cluster


def bisect(is_before: Callable[[np.ndarray], Any], shape: Any, halvings: int) -> tuple[np.ndarray, np.ndarray]:
    """The last share of each way that is before a change, and the first that is past it."""
    low = np.zeros(shape)
    with progress("halving", halvings) as bar:
        for width in 0.5 ** np.arange(1, halvings + 1) if low.size else ():
            low = low + width * is_before(low + width)
            bar.update()
    return low, low + 0.5**halvings


def mixed(first: np.ndarray, second: np.ndarray, share: np.ndarray) -> np.ndarray:
    """For each row, the point at its share of the way from the first to the second."""
    return first + ((second - first).T * share).T


def flattened(arrays: Any) -> np.ndarray:
    """One row for each index of the arrays' first axis."""
    return np.concatenate([np.reshape(x, (len(x), math.prod(x.shape[1:]))) for x in jax.tree.leaves(arrays)], -1)


def crossing_pairs(points: np.ndarray, labels: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices of near neighbours whose labels differ, spread over all pairs of labels."""
    pairs, distances = [np.zeros((0, 2), int)], [np.zeros(0)]
    for label in np.unique(labels) if len(np.unique(labels)) > 1 else ():
        own, others = np.flatnonzero(labels == label), np.flatnonzero(labels != label)
        distance, nearest = KDTree(points[others]).query(points[own])
        pairs.append(np.column_stack([own, others[nearest]]))
        distances.append(distance)
    found, first = np.unique(np.sort(np.concatenate(pairs), 1), axis=0, return_index=True)
    found = found[np.argsort(np.concatenate(distances)[first])]
    kinds = np.unique(np.sort(labels[found], 1), axis=0, return_inverse=True)[1].ravel()
    ranks = np.empty(len(found), int)
    ranks[np.argsort(kinds, kind="stable")] = np.arange(len(found)) - np.searchsorted(np.sort(kinds), np.sort(kinds))
    chosen = found[np.argsort(ranks, kind="stable")[:most]]
    return chosen[:, 0], chosen[:, 1]
