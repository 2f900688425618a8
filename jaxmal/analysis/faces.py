"""The faces of a product of simplices, as masks of the actions in use."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from jaxmal.games.base import Game

Choice = Literal["any", "one", "all"]


def legal_masks(game: Game) -> list[np.ndarray]:
    """Each player's legal actions, on the host."""
    everything = [np.ones(game.table_shape(k), bool) for k in range(game.num_players)]
    return list(map(np.asarray, getattr(game, "legal", None) or everything))


def count_faces(legal: Sequence[np.ndarray], choices: Sequence[Sequence[Choice]]) -> int:
    """`legal` and `choices` run over players, then states. A choice is which subsets of the legal actions to take."""
    sizes = (
        (int(row.sum()), choice)
        for rows, own in zip(legal, choices, strict=True)
        for row, choice in zip(rows, own, strict=True)
    )
    return math.prod({"any": 2**size - 1, "one": size, "all": 1}[choice] for size, choice in sizes)


def faces(legal: Sequence[np.ndarray], choices: Sequence[Sequence[Choice]]) -> tuple[np.ndarray, ...]:
    """A mask `(faces, states, actions)` per player. The last face is the largest."""

    def subsets(row: np.ndarray, choice: Choice) -> np.ndarray:
        actions = np.flatnonzero(row)
        sizes = {"any": range(1, len(actions) + 1), "one": [1], "all": [len(actions)]}[choice]
        return np.array(
            [np.isin(range(len(row)), subset) for size in sizes for subset in itertools.combinations(actions, size)]
        )

    options = [list(map(subsets, rows, own)) for rows, own in zip(legal, choices, strict=True)]
    remaining, masks = np.arange(count_faces(legal, choices)), []
    for own in options:
        rows = []
        for each in own:
            remaining, pick = np.divmod(remaining, len(each))
            rows.append(each[pick])
        masks.append(np.stack(rows, 1))
    return tuple(masks)


def random_on(masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Policies drawn uniformly from each face."""
    weights = masks * rng.exponential(size=masks.shape)
    return weights / weights.sum(-1, keepdims=True)
