"""Where a state's cell changes."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import contourpy
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmal.analysis.cells.listing import explore
from jaxmal.analysis.cells.space import CellSpace
from jaxmal.analysis.precision import in_float64
from jaxmal.analysis.programs import for_rows
from jaxmal.analysis.rows import Rows, bisect, crossing_pairs, distinct, distinct_masks, mixed
from jaxmal.analysis.tables import cell_name, counted, table
from jaxmal.core.checks import as_count
from jaxmal.games.base import Game
from jaxmal.run.trajectory import Labels

# How far to step off a curve to see the cells on its two sides, and how near the cube's faces to go.
_OFFSET = 1e-11
_EDGE = 1e-13


@dataclasses.dataclass(frozen=True, repr=False)
class CellBoundaries:
    """Attributes:
    policy: an array per player, whose first axis counts points at which the cell changes.
    between: `(points, 2, a1..aN)`, the masks of the cells on either side.
    curves: if the other states' policies have two dimensions, policies in order along each stretch of boundary.
    junctions: then also the policies at which three or more cells meet.
    """

    policy: Rows
    between: np.ndarray
    curves: list[Rows] | None
    junctions: Rows | None
    labels: Labels

    def __repr__(self) -> str:
        title = counted(len(self.between), "boundary point")
        if self.curves is not None and self.junctions is not None:
            title += f" on {counted(len(self.curves), 'curve')} with {counted(len(self.junctions[0]), 'junction')}"
        pairs = [" | ".join(sorted(cell_name(self.labels, mask) for mask in pair)) for pair in self.between]
        names, counts = np.unique(pairs, return_counts=True)
        return table(title, {"between": names, "points": counts})


@in_float64
def cell_boundaries(game: Game, state: int | str, *, points: int = 512) -> CellBoundaries:
    """Points at which a state's pure equilibria really change, to about 1e-11.

    In two dimensions they lie on curves, traced on a grid of `points` a side that is finer near the edges. Otherwise
    there are up to `points` of them, spread over the pairs of neighbouring cells.

    Args:
        state: by index or name.
        points: the resolution.

    Returns:
        The points' `.policy`, the cells that each lies `.between`, and in a plane the `.curves` and `.junctions`.

    Examples:
        >>> print(len(jm.cell_boundaries(jm.games.common_interest(), 0, points=32).junctions[0]))
        0
    """
    space = CellSpace.of(game, state, "cell_boundaries")
    most = math.isqrt(space.most_points) if space.dimensions == 2 else space.most_points // 4
    points = as_count("points", points, 2, max(most, 512))
    curves = junctions = None
    if space.dimensions == 2:
        lines, sides, meetings = _trace(space, points)
        found, between = np.concatenate([np.zeros((0, 2)), *lines]), np.repeat(sides, list(map(len, lines)), 0)
        curves, junctions = [space.each("policy", line) for line in lines], space.each("policy", meetings)
    else:
        found, between = _between_cells(space, points)
    return CellBoundaries(
        space.each("policy", found), between.reshape(-1, 2, *game.num_actions), curves, junctions, Labels.of(game)
    )


def _between_cells(space: CellSpace, count: int) -> tuple[np.ndarray, np.ndarray]:
    points = np.concatenate([explore(space, None)[2], space.sample(4 * count)])
    masks = space.each("slack", points) > 0
    inside, outside = crossing_pairs(points, distinct_masks(masks)[1], count)
    between = functools.partial(mixed, points[inside], points[outside])
    past = bisect(lambda share: ((space.each("slack", between(share)) > 0) == masks[inside]).all(-1), len(inside), 46)[
        1
    ]
    return between(past), np.stack([masks[inside], space.each("slack", between(past + 1e-9 * (1 - past))) > 0], 1)


def _project(space: CellSpace, gain: Array, point: Array) -> tuple[Array, Array]:
    """The point moved onto a gain's zero curve, and the cells on that curve's two sides."""
    inside = (point > 2 * _EDGE) & (point < 1 - 2 * _EDGE)

    def newton(_: Any, carry: Any) -> Any:
        value, slope = jax.value_and_grad(lambda point: space.flat_gains(point)[gain])(carry[0])
        shift = jnp.nan_to_num(value * inside * slope / (inside * slope**2).sum())
        return jnp.clip(carry[0] - shift, _EDGE, 1 - _EDGE), slope

    point, slope = jax.lax.fori_loop(0, 6, newton, (point, point))
    offset = _OFFSET * slope / jnp.linalg.norm(slope)
    return point, jax.vmap(space.slack)(jnp.clip(jnp.stack([point - offset, point + offset]), _EDGE, 1 - _EDGE)) > 0


def _trace(space: CellSpace, size: int) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """The stretches of each gain's zero curve along which the cell changes, their two sides, and their junctions."""
    ticks = np.clip(np.sin(np.linspace(0, np.pi / 2, size)) ** 2, _EDGE, 1 - _EDGE)
    grid = space.each("flat_gains", np.stack(np.meshgrid(ticks, ticks), -1).reshape(-1, 2)).T
    signs = np.sign(grid * (abs(grid) > 1e-14)).astype(np.int8)
    # Gains that vanish on the same curve are traced once.
    leading = signs[np.arange(len(signs)), abs(signs).argmax(1), None]
    gains = {
        (row * lead).tobytes(): gain
        for gain, (row, lead) in enumerate(zip(signs, leading, strict=True))
        if np.ptp(row) == 2
    }

    def project(gain: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return for_rows(_project, (space,), np.full(len(points), gain), points)

    def around_cuts(gain: int, first: np.ndarray, second: np.ndarray, pairs: np.ndarray) -> list[np.ndarray]:
        def is_before(share: np.ndarray) -> np.ndarray:
            return (project(gain, mixed(first, second, share))[1] == pairs).all((1, 2))

        return [project(gain, mixed(first, second, share))[0] for share in bisect(is_before, len(first), 34)]

    lines, sides, meetings = [], [], [np.zeros((0, 2))]
    for gain in gains.values():
        for rough in contourpy.contour_generator(ticks, ticks, grid[gain].reshape(size, size)).lines(0):
            line, pairs = project(gain, np.asarray(rough))
            # On the square's edge one side is outside, so the ends take the sides of their neighbours.
            pairs[[0, -1]] = pairs[[min(1, len(line) - 1), max(len(line) - 2, 0)]]
            cuts = np.flatnonzero((pairs[1:] != pairs[:-1]).any((1, 2)))
            low, high = around_cuts(gain, line[cuts], line[cuts + 1], pairs[cuts])
            for piece, (first, last) in enumerate(itertools.pairwise([0, *(cuts + 1), len(line)])):
                if (pairs[first, 0] != pairs[first, 1]).any():
                    ends = high[max(piece - 1, 0) : piece], low[piece : piece + 1]
                    lines.append(np.concatenate([ends[0], line[first:last], ends[1]]))
                    sides.append(pairs[first])
                    meetings += ends
    junctions = np.concatenate(meetings)
    return (
        lines,
        np.array(sides, bool).reshape(-1, 2, np.prod(space.game.num_actions)),
        junctions[distinct(junctions, 1e-7)[0]],
    )
