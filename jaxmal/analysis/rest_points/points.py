"""Rest points of any model."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmal.analysis.coordinates import Chart, autonomous, prepared
from jaxmal.analysis.equilibria.regret import regret_of_rows
from jaxmal.analysis.precision import in_float64
from jaxmal.analysis.rest_points.search import search
from jaxmal.analysis.rest_points.sliding import symmetric_sliding_points
from jaxmal.analysis.rest_points.stability import Spectrum, spectrum, stacked
from jaxmal.analysis.roots import implicit
from jaxmal.analysis.rows import joined, take
from jaxmal.analysis.tables import counted, policy_columns, studied, table
from jaxmal.backend import Mode, run_batch
from jaxmal.core.axes import overlay
from jaxmal.games.base import Game
from jaxmal.games.policies import as_users_see
from jaxmal.run.failures import Run, Status, first_failure
from jaxmal.run.saving import Problem
from jaxmal.run.starts import StartLike, as_start, begin
from jaxmal.run.system import Memories, Models, System
from jaxmal.run.trajectory import Labels, QValues


@dataclasses.dataclass(frozen=True, repr=False)
class RestPoints:
    """Attributes, whose first axis counts the points:
    policy, q: as in a `Trajectory`. At a sliding point the policy is the mean over time.
    eigenvalues: on the simplices' tangent space, or of the Q-values. NaN where the field has a kink or a jump.
    multipliers: those of a map, in the same order, which then decide the stability. None for a flow.
    stability: "stable", "unstable", "saddle", "neutral" (all purely imaginary) or "undetermined".
    nash: whether the policy is a Nash equilibrium. None in a game with observations.
    continuum: whether the point stands for a whole set of rest points in its face.
    sliding: whether it rests on a tie of Q-values, between two greedy profiles.

    `complete` says whether the list is proved to hold every rest point with strict greedy actions, which can be so only
    for ε-greedy learners. `missing` says whether the points' indices prove that it lacks one.
    """

    policy: tuple[np.ndarray, ...]
    q: tuple[np.ndarray | None, ...] | None
    eigenvalues: np.ndarray
    multipliers: np.ndarray | None
    stability: np.ndarray
    nash: np.ndarray | None
    continuum: np.ndarray
    sliding: np.ndarray
    complete: bool
    missing: bool
    labels: Labels

    def __len__(self) -> int:
        return len(self.stability)

    def __repr__(self) -> str:
        flags = {name: column for name in ("continuum", "sliding") if (column := getattr(self, name)).any()}
        columns = {
            **policy_columns(self.labels, self.policy),
            "stability": self.stability,
            **({} if self.nash is None else {"Nash": self.nash}),
            **flags,
        }
        note = "complete but for ties" if self.complete else "there are more" if self.missing else "there may be more"
        return table(
            f"{counted(len(self), 'rest point')} of the {studied(self.multipliers is not None)} ({note})", columns
        )


def find_rest_point(dynamics: Models, game: Game, guess: StartLike, *, throw: bool = True) -> tuple[Any, ...]:
    """A rest point near `guess`, both in the form of a start. It works under `jit`, `vmap` and `grad`.

    Replicator-type models stay on the guess's face, and ε-greedy ones keep its greedy actions. If there is no rest
    point to be found it raises; with `throw=False` it returns NaN.

    Args:
        guess: with any leading axes.
        throw: whether a search that fails raises.

    Returns:
        A policy or `QValues` per player.

    Examples:
        >>> model, game = jm.dynamics.Replicator(), jm.games.stag_hunt()
        >>> print(f"{jm.find_rest_point(model, game, ([0.6, 0.4], [0.6, 0.4]))[0][0]:.3f}")
        0.667
    """
    system = autonomous(dynamics, game, "find_rest_point", False, batched=True, roots=True)
    arrays = run_batch(_Root(), Problem(system, as_start(system, guess, "guess"), None, None), throw=throw)[0]
    return tuple(QValues(array) if rule.keeps_q else array for rule, array in zip(system.rules, arrays, strict=True))


def root_near(system: System, memories: Memories, mode: Mode) -> tuple[Memories, Array]:
    """Also whether one was found."""
    chart = Chart(*jax.lax.stop_gradient((system, memories)))

    def phase(state: Any, iterations: Array) -> Any:
        y, rate_scale = state
        root = chart.approach_rest(y, jnp.where(rate_scale > 0, rate_scale, 1), iterations)
        return (root.polished() * chart.units, jnp.maximum(rate_scale, chart.rate_scale(*root.carried))), root

    # One compiled loop measures the rate scale, searches, and checks the polished root.
    (_, rate_scale), roots = jax.lax.scan(phase, (chart.origin, jnp.zeros(())), jnp.array([0, 200, 0]))
    root = take(roots, -1)
    found = root.is_root() & chart.is_consistent(root.point * chart.units)
    point, chart = root.point, Chart(system, memories)
    if mode != Mode.PLAIN:
        point = implicit(lambda u: chart.imbalance(u * chart.units, rate_scale), point)
    return chart.memories(point * chart.units), found


@dataclasses.dataclass(frozen=True)
class _Root(Run):
    compact: ClassVar[bool] = True
    has_throw: ClassVar[bool] = True

    def __call__(self, problem: Problem, mode: Mode) -> tuple[Any, Array]:
        system = problem.prepared().system
        memories, status = begin(system, problem.start, 0.0)
        (memories, found), now = root_near(system, memories, mode), system.at(0.0)
        policy = tuple(jnp.where(x < 0, 0, x) for x in now.policy(memories))
        return as_users_see(system.game, overlay(now.q(memories), policy)), first_failure(
            status, (found, Status.NO_REST_POINT)
        )


@in_float64
def rest_points(
    dynamics: Models,
    game: Game,
    *,
    base: StartLike | None = None,
    interior: bool = False,
    starts: int | None = None,
    seed: int = 0,
    discrete: bool | None = None,
) -> RestPoints:
    """The rest points of a model, by a multi-start search of every face and corner.

    For ε-greedy learners these are the self-consistent fixed points of each greedy profile and, in a symmetric normal
    form, the symmetric ones that slide on a tie. Otherwise it also starts from equilibria and from the ends of runs,
    and goes on while the points' indices show that one is missing.

    Args:
        base: a start that gives the policies of fixed players and frozen states.
        interior: search only the policies that use every legal action.
        starts: the number of random starts in each face. Giving it lifts the limit on the search's cost.
        discrete: whether to study the map or the flow. By default a model is studied as it is defined.

    Returns:
        Their `.policy`, `.stability` and `.eigenvalues`, and how far the list can be trusted.

    Examples:
        >>> found = jm.rest_points(jm.dynamics.Replicator(), jm.PopulationGame([[4, 0], [3, 2]]))
        >>> print(sorted(found.stability.tolist()))
        ['stable', 'stable', 'unstable']
    """
    system = autonomous(dynamics, game, "rest_points", discrete, roots=True)
    found = search(prepared(system), base, interior, starts, seed)
    points = [take(found.linearisation, row) for row in range(len(found.continuum))]
    spectra = [spectrum(point, system.discrete) for point in points]
    policy, q, extra = found.linearisation.policy, found.linearisation.q, 0
    if (sliding := symmetric_sliding_points(system)) is not None:
        extra, players = len(sliding.share), game.num_players
        policy, q = joined((policy, q), ((sliding.policy,) * players, (sliding.q,) * players))
        spectra += [Spectrum(*np.full((3, sum(game.num_actions)), np.nan))] * extra
    nash = None if game.hides_state else regret_of_rows(game, policy, 1e-7)[1]
    return RestPoints(
        as_users_see(game, policy),
        as_users_see(game, q),
        stacked([each.values for each in spectra]),
        stacked([each.multipliers for each in spectra], 1.0) if system.discrete else None,
        np.array([each.stability for each in spectra], str),
        nash,
        np.pad(found.continuum, (0, extra)),
        np.arange(len(spectra)) >= len(points),
        found.complete,
        found.missing,
        Labels.of(game),
    )
