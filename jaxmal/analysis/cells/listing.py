"""The cells of a state: the sets of other states' policies on which its game keeps its pure equilibria."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxmal.analysis.cells.space import CellSpace
from jaxmal.analysis.precision import in_float64
from jaxmal.analysis.programs import for_rows
from jaxmal.analysis.rows import distinct_masks
from jaxmal.analysis.tables import cell_name, counted, policy_columns, table
from jaxmal.core.checks import as_count
from jaxmal.games.base import Game
from jaxmal.run.trajectory import Labels

_DESCENT_STEPS = 120
_STARTS_PER_TARGET = 4


@dataclasses.dataclass(frozen=True, repr=False)
class Cells:
    """Attributes, whose first axis counts the cells from the largest down:
    equilibria: a mask of the state game's pure equilibria, as in `cell_of`.
    volume: the share of a quasi-random sample of policies. It is 0 for a cell that only the descent found.
    witness: a policy deep inside the cell, an array per player.
    """

    equilibria: np.ndarray
    volume: np.ndarray
    witness: tuple[np.ndarray, ...]
    labels: Labels

    def __len__(self) -> int:
        return len(self.volume)

    def __repr__(self) -> str:
        witnesses = {f"witness: {name}": column for name, column in policy_columns(self.labels, self.witness).items()}
        names = [cell_name(self.labels, mask) for mask in self.equilibria]
        return table(counted(len(self), "cell"), {"equilibria": names, "volume": self.volume, **witnesses})


def _descend(space: CellSpace, signs: Array, point: Array) -> Array:
    """Push the point as deep as it will go into the cell whose equilibria have positive `signs`."""
    optimiser = optax.adam(optax.exponential_decay(0.05, _DESCENT_STEPS, 0.002), b2=0.9, eps=1e-30)

    def step(carry: Any, _: Any) -> tuple[Any, None]:
        point, state, best, least = carry
        loss, gradient = jax.value_and_grad(lambda point: -(signs * space.slack(point)).min())(point)
        best, least = jnp.where(loss < least, point, best), jnp.fmin(loss, least)
        updates, state = optimiser.update(gradient, state)
        return (jnp.clip(point + updates, 1e-9, 1 - 1e-9), state, best, least), None

    return jax.lax.scan(step, (point, optimiser.init(point), point, jnp.inf), length=_DESCENT_STEPS)[0][2]


def _targets(slack: Float[np.ndarray, "points entries"], tried: set[bytes]) -> np.ndarray:
    """The known cells, for a deeper witness, and those that differ from one by an equilibrium or two."""
    known, entries = (slack > 0)[distinct_masks(slack > 0)[0]], slack.shape[1]
    flips = np.eye(entries + 1, entries, dtype=bool)
    if entries <= 16:
        flips = np.array([a ^ b for a, b in itertools.combinations_with_replacement(flips, 2)])
    targets = (known[: min(256, 2**24 // flips.size + 1), None] ^ flips).reshape(-1, entries)
    targets = targets[[row for row in distinct_masks(targets)[0] if targets[row].tobytes() not in tried]]
    # Of too many, keep those whose hardest entry has come nearest to its sign.
    promise = np.where(targets, slack.max(0), -slack.min(0)).min(-1)
    return targets[np.sort(np.argsort(-promise, kind="stable")[: 2**27 // slack.size + 16])]


def explore(space: CellSpace, samples: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each cell's mask, volume and witness point."""
    count = (
        as_count("samples", samples, most=space.most_points)
        if samples is not None
        else int(np.clip(2 ** (2**26 // space.cost).bit_length() // 2, 2**10, 2**18))
    )
    points = space.sample(count)
    slack = space.each("slack", points)
    first, cell = distinct_masks(slack > 0)
    volumes = {mask.tobytes(): volume for mask, volume in zip(slack[first] > 0, np.bincount(cell) / count, strict=True)}
    rows = np.union1d(first, np.arange(min(count, 2**11)))
    points, slack = points[rows], slack[rows]

    batch, tried = int(np.clip(2**17 // space.cost, 4, 64)), set[bytes]()
    for _ in range(4 if space.dimensions else 0):
        targets = _targets(slack, tried)
        if not len(targets):
            break
        signs = np.where(targets, 1.0, -1.0)
        depths = np.array([(sign * slack).min(-1) for sign in signs])
        # The near misses first, then the cells that already have a witness.
        chosen = np.argsort(np.where(depths.max(-1) > 0, -0.01, depths.max(-1)))[::-1][
            : 2 * batch // _STARTS_PER_TARGET
        ]
        tried.update(mask.tobytes() for mask in targets[chosen])
        starts = np.argsort(-depths[chosen], -1)[:, 4 ** np.arange(_STARTS_PER_TARGET) % len(points) - 1]
        found = for_rows(_descend, (space,), np.repeat(signs[chosen], _STARTS_PER_TARGET, 0), points[starts.ravel()])
        points, slack = np.concatenate([points, found]), np.concatenate([slack, space.each("slack", found)])

    # The descent ends on the cube's faces, so points pulled inwards compete too, and depth counts both margins.
    pulled = np.concatenate([0.5 + shrink * (points[len(rows) :] - 0.5) for shrink in (0.8, 0.96, 0.994, 0.9999)])
    points, slack = np.concatenate([points, pulled]), np.concatenate([slack, space.each("slack", pulled)])
    order = np.argsort(-abs(slack).min(-1) * (0.5 - abs(points - 0.5).max(-1, initial=0)), kind="stable")
    deepest = order[distinct_masks(slack[order] > 0)[0]]
    volume = np.array([volumes.get(mask.tobytes(), 0.0) for mask in slack[deepest] > 0])
    deepest, volume = deepest[np.argsort(-volume, kind="stable")], -np.sort(-volume)
    return slack[deepest] > 0, volume, points[deepest]


@in_float64
def cells(game: Game, state: int | str, *, samples: int | None = None) -> Cells:
    """The cells of one state, from a quasi-random sample and a descent towards each cell that it may have missed.

    `samples` sets the volumes' resolution. It is 262,144 for a small game, and falls as games get larger.

    Args:
        state: by index or name.

    Returns:
        Each cell's `.equilibria`, `.volume` and `.witness`.

    Examples:
        >>> print(len(jm.cells(jm.games.common_interest(), 0, samples=1024)))
        2
    """
    space = CellSpace.of(game, state, "cells")
    masks, volume, witnesses = explore(space, samples)
    return Cells(masks.reshape(-1, *game.num_actions), volume, space.each("policy", witnesses), Labels.of(game))
