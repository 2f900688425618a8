"""Rest points of any model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmal.analysis.coordinates import Chart, autonomous
from jaxmal.analysis.equilibria.regret import is_negligible, regret_of_rows
from jaxmal.analysis.precision import in_float64
from jaxmal.analysis.programs import search_program
from jaxmal.analysis.rest_points.search import search
from jaxmal.analysis.rest_points.sliding import symmetric_sliding_points
from jaxmal.analysis.rest_points.stability import classify, eigenvalues, stacked
from jaxmal.analysis.roots import implicit, tolerance
from jaxmal.analysis.rows import joined, take
from jaxmal.analysis.tables import counted, policy_columns, table
from jaxmal.core.axes import Ranked, over_batch
from jaxmal.games.base import Game
from jaxmal.games.policies import as_users_see
from jaxmal.run.failures import Status, checked, then
from jaxmal.run.starts import Start, as_start, begin
from jaxmal.run.team import Team
from jaxmal.run.trajectory import Labels, QValues


@dataclasses.dataclass(frozen=True, repr=False)
class RestPoints:
    """Attributes, whose first axis counts the points:
    policy, q: as in a `Trajectory`. At a sliding point the policy is the mean over time.
    eigenvalues: on the simplices' tangent space, or of the Q-values. NaN where the field has a kink or a jump.
    stability: "stable", "unstable", "saddle", "neutral" (all purely imaginary) or "undetermined".
    nash: whether the policy is a Nash equilibrium.
    continuum: whether the point stands for a whole set of rest points in its face.
    sliding: whether it rests on a tie of Q-values, between two greedy profiles.
    """

    policy: tuple[np.ndarray, ...]
    q: tuple[np.ndarray | None, ...] | None
    eigenvalues: np.ndarray
    stability: np.ndarray
    nash: np.ndarray
    continuum: np.ndarray
    sliding: np.ndarray
    labels: Labels

    def __len__(self) -> int:
        return len(self.stability)

    def __repr__(self) -> str:
        flags = {name: column for name in ("continuum", "sliding") if (column := getattr(self, name)).any()}
        columns = {**policy_columns(self.labels, self.policy), "stability": self.stability, "Nash": self.nash, **flags}
        return table(counted(len(self), "rest point"), columns)


def find_rest_point(dynamics: Any, game: Game, guess: Any, *, throw: bool = True) -> tuple[Any, ...]:
    """A rest point near `guess`, both in the form of a start. It works under `jit`, `vmap` and `grad`.

    Replicator-type models stay on the guess's face, and ε-greedy ones keep its greedy actions. If there is no rest
    point to be found it raises; with `throw=False` it returns NaN.
    """
    team = autonomous(dynamics, game, "find_rest_point", batched=True)
    team, start = team.prepared(), as_start(team, guess, "guess")
    arrays = checked(*_delivered(team, start, *_find(team, start)), throw=throw)
    return tuple(QValues(array) if rule.keeps_q else array for rule, array in zip(team.rules, arrays, strict=True))


@search_program
def _find(team: Team, guess: Start) -> tuple[Ranked, Array, Array]:
    """The root, the pace that scales its equations, and the status."""

    def one(team: Team, guess: Start) -> tuple[Ranked, Array, Array]:
        memories, status = begin(team, guess, 0.0)
        chart = Chart(team, memories)

        def phase(state: Any, iterations: Array) -> Any:
            y, pace = state
            root = chart.approach_rest(y, jnp.where(pace > 0, pace, 1), iterations)
            return (root.polished() * chart.units, jnp.where(pace > 0, pace, chart.pace(*root.carried))), root

        # One compiled loop measures the pace, searches, and checks the polished root.
        (_, pace), roots = jax.lax.scan(phase, (chart.origin, jnp.zeros(())), jnp.array([0, 200, 0]))
        root = take(roots, -1)
        found = (root.error < tolerance(pace)) & chart.is_consistent(root.point * chart.units)
        return Ranked(root.point, 1), pace, then(status, (found, Status.NO_REST_POINT))

    return over_batch(one, team, guess)


@jax.jit
def _delivered(team: Team, guess: Start, root: Ranked, pace: Array, status: Array) -> tuple[Any, Array]:
    def one(team: Team, guess: Start, root: Ranked, pace: Array) -> Any:
        chart = Chart(team, begin(team, guess, 0.0)[0])
        y = chart.units * implicit(lambda u: chart.imbalance(u * chart.units, pace), root.value)
        return as_users_see(team.game, chart.team.observed(chart.memories(y)))

    return over_batch(one, team, guess, root, pace), status


@in_float64
def rest_points(
    dynamics: Any, game: Game, *, base: Any = None, interior: bool = False, starts: int | None = None, seed: int = 0
) -> RestPoints:
    """The rest points of a model in continuous time, by a multi-start search of every face and corner.

    For ε-greedy learners these are the self-consistent fixed points of each greedy profile and, in a symmetric normal
    form, the symmetric ones that slide on a tie.

    Args:
        base: a start that gives the policies of fixed players and frozen states.
        interior: search only the policies that use every legal action.
        starts: the number of random starts in each face. Giving it lifts the limit on the search's cost.
    """
    team = autonomous(dynamics, game, "rest_points")
    found = search(team.prepared(), base, interior, starts, seed)
    points = [take(found.linearisation, row) for row in range(len(found.continuum))]
    spectra = list(map(eigenvalues, points))
    stability = [classify(values, point.pace) for values, point in zip(spectra, points, strict=True)]
    policy, q, extra = found.linearisation.policy, found.linearisation.q, 0
    if (sliding := symmetric_sliding_points(team)) is not None:
        extra = len(sliding[0][0])
        policy, q = joined((policy, q), sliding)
        spectra += [np.full(sum(game.num_actions), np.nan)] * extra
    nash = is_negligible(game, policy, regret_of_rows(game, policy), 1e-7)
    return RestPoints(
        as_users_see(game, policy),
        as_users_see(game, q),
        stacked(spectra),
        np.array(stability + ["undetermined"] * extra, str),
        nash,
        np.pad(found.continuum, (0, extra)),
        np.arange(len(nash)) >= len(points),
        Labels.of(game),
    )
