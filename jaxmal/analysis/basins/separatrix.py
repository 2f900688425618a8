"""Points on the boundaries between basins."""

import dataclasses
import math

import numpy as np

from jaxmal.analysis.basins.attractors import labelled_ends, labels_of
from jaxmal.analysis.basins.settling import Settler
from jaxmal.analysis.precision import in_float64
from jaxmal.analysis.rows import Rows, bisect, crossing_pairs, joined, mixed
from jaxmal.analysis.tables import counted, policy_columns, studied, table
from jaxmal.core.checks import as_count, enforce, positive
from jaxmal.games.base import Game
from jaxmal.games.policies import as_users_see, quasi_random_policies
from jaxmal.run.starts import StartLike
from jaxmal.run.system import Models
from jaxmal.run.trajectory import Labels


@dataclasses.dataclass(frozen=True, repr=False)
class BasinBoundary:
    """Attributes, whose first axis counts the points:
    policy: each point as a start; for a player who keeps Q-values, those.
    between: the labels, as in `basins` on the same starts, of the two starts between which it was found.
    """

    policy: Rows
    between: np.ndarray
    discrete: bool
    labels: Labels

    def __repr__(self) -> str:
        return table(
            counted(len(self.between), "point") + f" on basin boundaries of the {studied(self.discrete)}",
            {**policy_columns(self.labels, self.policy), "between": self.between},
        )


@in_float64
def basin_boundary(
    dynamics: Models,
    game: Game,
    starts: StartLike | None = None,
    *,
    points: int = 64,
    tolerance: float = 1e-8,
    horizon: float | None = None,
    discrete: bool | None = None,
) -> BasinBoundary:
    """Up to `points` points within `tolerance` of a separatrix, by bisection between neighbouring starts that part.

    They lie on segments between the `starts`, so starts in a slice give the separatrix in that slice. By default the
    starts are 256 quasi-random policies. Each point costs about 25 solves. `discrete` is as in `basins`.

    Args:
        starts: with any leading axes.
        points: the most to find.
        tolerance: the distance within which the separatrix lies.
        horizon: as in `basins`.

    Returns:
        The points' `.policy`, and the basins that each lies `.between`.

    Examples:
        >>> model, game = jm.dynamics.Replicator(), jm.games.stag_hunt()
        >>> found = jm.basin_boundary(model, game, ([[0.9, 0.1], [0.1, 0.9]],) * 2, points=1, tolerance=1e-4)
        >>> print(f"{found.policy[0][0, 0]:.3f}")
        0.667
    """
    points = as_count("points", points)
    enforce([positive("tolerance", tolerance)])
    settler = Settler(dynamics, game, horizon, "basin_boundary", discrete)
    rows, _ = settler.rows(as_users_see(game, quasi_random_policies(game, 256)) if starts is None else starts)
    ends, label, moves = labelled_ends(settler, rows)
    decided, positions = np.flatnonzero(label >= 0), settler.position(rows)
    inside, outside = (decided[side] for side in crossing_pairs(positions[decided], label[decided], points))

    def between(share: np.ndarray) -> Rows:
        return tuple(mixed(x[inside], x[outside], share) for x in rows)

    def is_inside(share: np.ndarray) -> np.ndarray:
        together = labels_of(settler, joined(ends, settler.settle(between(share))), moves)
        return together[len(label) :] == together[inside]

    length = abs(positions[outside] - positions[inside]).max(initial=tolerance)
    return BasinBoundary(
        between(np.mean(bisect(is_inside, len(inside), math.ceil(math.log2(length / tolerance))), 0)),
        np.column_stack([label[inside], label[outside]]),
        settler.system.discrete,
        Labels.of(game),
    )
