"""The nearest policy at which a state's cell changes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxmal.analysis.cells.space import CellSpace
from jaxmal.analysis.programs import search_program
from jaxmal.analysis.roots import Vector, approach_root, implicit, tolerance, value_and_jacobian
from jaxmal.core.axes import Ranked, over_batch
from jaxmal.core.checks import satisfied
from jaxmal.games.base import Game, Policy
from jaxmal.games.policies import as_policy, policy_requirements
from jaxmal.games.replies import tie_tolerance
from jaxmal.run.failures import Status, checked, first_failure

# The search starts from the nearest point of another cell in each of several samples, and along the steepest gains.
_SAMPLES, _SAMPLE_SIZE, _STEEPEST = 6, 512, 6
_DESCENT_STEPS = 800
# How far across the boundary the descent aims, relative to the range of a gain.
_OVERSHOOT = 1e-4


class NearestBoundary(NamedTuple):
    """`distance` is Euclidean over all the probabilities. With only one cell it is infinite, and `policy` is NaN."""

    policy: Policy
    distance: Float[Array, "..."]


def nearest_boundary(game: Game, state: int | str, policy: Any) -> NearestBoundary:
    """The nearest policy at which the state's pure equilibria change. It works under `jit`, `vmap` and `grad`."""
    policy = as_policy(game, policy)
    space = CellSpace.of(game, state)
    return checked(*_delivered(space, policy, _searches(space, policy)))


class _Solution(NamedTuple):
    unknowns: Ranked
    weights: Ranked
    entry: Array
    found: Array
    plausible: Array  # Whether no point was seen in a nearer cell.


def _onto_simplex(values: Float[Array, "states actions"], legal: Array) -> Array:
    above = legal[:, None] & (values[:, None] >= values[:, :, None])
    levels = ((above * values[:, None]).sum(-1) - 1) / jnp.maximum(above.sum(-1), 1)
    excess = values - jnp.where(legal, levels, -jnp.inf).max(-1, keepdims=True)
    return jnp.where(legal & (excess > 0), excess, 0)


class _Move(NamedTuple):
    """The least move from `policy` that makes the `weights` times one entry's gains non-negative."""

    space: CellSpace
    policy: Policy
    entry: Array
    weights: Float[Array, " deviations"]

    def gaps(self, x: Vector) -> Float[Array, " deviations"]:
        moved = ravel_pytree(self.policy)[1](x)
        return self.weights * self.space.gains(self.space.with_own(moved, self.policy), self.entry)

    def projected(self, x: Vector) -> Vector:
        moved = enumerate(ravel_pytree(self.policy)[1](x))
        return ravel_pytree([_onto_simplex(y, self.space.game.legal_actions(k)) for k, y in moved])[0]

    def conditions(self, unknowns: Vector) -> Vector:
        """Optimality, in the probabilities and then the multipliers."""
        x, multipliers = jnp.split(unknowns, [len(unknowns) - len(self.weights)])
        gaps, pullback = jax.vjp(self.gaps, x)
        target = self.projected(ravel_pytree(self.policy)[0] + pullback(multipliers)[0])
        return jnp.concatenate([x - target, jnp.where((self.weights == 0) | (multipliers < gaps), multipliers, gaps)])

    def descended(self, x: Vector, steps: Array) -> tuple[Vector, Array]:
        """Unknowns from descent on an augmented Lagrangian, and whether they lie across the boundary."""

        def step(count: Array, state: Any) -> Any:
            x, multipliers, _ = state
            penalty = 100 * 100 ** (count / _DESCENT_STEPS)
            gaps, pullback = jax.vjp(self.gaps, x)
            forces = jnp.where(self.weights == 0, 0, jnp.maximum(multipliers + penalty * (_OVERSHOOT - gaps), 0))
            pull = pullback(forces)[0]
            aim = x - ravel_pytree(self.policy)[0] - pull
            # Only the part of the pull that the faces let through can overshoot.
            slope = jnp.linalg.norm(self.projected(x + 1e-3 * pull / (forces.sum() + 1e-9)) - x) / 1e-3
            stiffness = 2 + forces.sum() / 2 + 2 * penalty * jnp.maximum(slope, 0.05) ** 2
            return self.projected(x - aim / stiffness), 0.8 * multipliers + 0.2 * forces, (gaps >= 0).all()

        x, multipliers, crossed = jax.lax.fori_loop(0, steps, step, (x, 0 * self.weights, False))
        return jnp.concatenate([x, multipliers]), crossed

    def solve(self, guess: Vector) -> tuple[Vector, Any, Any]:
        """Unknowns, whether they meet the conditions, and whether they at least lie across the boundary.

        Newton's method can stall far from a curved boundary. It then tries again after a descent.
        """

        def attempt(state: Any) -> Any:
            point, _, crossed, count = state
            approach = approach_root(self.conditions, point, 40)
            solved = approach.error < 10 * tolerance(point)
            retry = ~solved & (count == 0)
            descended, across = self.descended(point[: -len(self.weights)], retry * _DESCENT_STEPS)
            return jnp.where(solved, approach.polished(), descended), solved, crossed | across, count + 1

        def unfinished(state: Any) -> Array:
            return (state[3] == 0) | ((state[3] == 1) & ~state[1] & state[2])

        return jax.lax.while_loop(unfinished, attempt, (guess, False, False, 0))[:3]


def _search(space: CellSpace, policy: Policy) -> _Solution:
    origin, unravel = ravel_pytree(policy)
    tie = tie_tolerance(space.game)
    gains, slopes = value_and_jacobian(lambda x: space.gains(unravel(x)), origin)
    slopes = jnp.linalg.norm(slopes, axis=-1)
    inside, count = gains.min(-1) >= -tie, gains.shape[1]
    own = ravel_pytree(space.with_own(jax.tree.map(jnp.zeros_like, policy), [1.0] * len(policy)))[0] > 0

    def nearest_of(points: Array) -> Any:
        """The nearest of a sample that lies in another cell, and the range of the sample's gains."""
        policies = jax.vmap(space.policy)(points)
        sampled = jax.vmap(space.gains)(policies)
        samples = jnp.where(own, origin, jax.vmap(lambda each: ravel_pytree(each)[0])(policies))
        flipped = (sampled.min(-1) >= -tie) != inside
        distances = jnp.where(flipped.any(-1), ((samples - origin) ** 2).sum(-1), jnp.inf)
        # A sample that stays in one cell offers its nearest miss. An entry that is always tied is none.
        margins = jnp.where(abs(sampled.min(-1)) > tie, abs(sampled.min(-1)), jnp.inf)
        row = jnp.where(flipped.any(), distances.argmin(), margins.min(-1).argmin())
        entry = jnp.where(flipped.any(), flipped[row].argmax(), margins[row].argmin())
        return (samples[row], sampled[row, entry], entry), distances[row], sampled.min(0), sampled.max(0)

    points = space.sample(_SAMPLES * _SAMPLE_SIZE).reshape(_SAMPLES, _SAMPLE_SIZE, space.dimensions)
    sampled, distances, lowest, highest = jax.lax.map(nearest_of, points)
    spreads = highest.max(0) - lowest.min(0)

    # An equilibrium is lost when one gain falls below 0, and another entry becomes one when all of its reach 0.
    reach = jnp.where(slopes > 100 * tie, gains / slopes, jnp.where(gains < -tie, -jnp.inf, jnp.inf))
    reach = jnp.where(inside[:, None], reach, jnp.where(jnp.arange(count) == 0, -reach.min(-1, keepdims=True), jnp.inf))
    entries, deviations = jnp.divmod(jnp.argsort(reach.ravel())[:_STEEPEST], count)
    steepest = jnp.tile(origin, (len(entries), 1)), gains[entries], entries, deviations

    def one(start: tuple[Array, ...]) -> Any:
        x, gains, entry, deviation = start
        signs = jnp.where(inside[entry], -1.0 * (jnp.arange(count) == deviation), 1.0)
        # Gains are scaled to the range of the sample. One that is always tied constrains nothing.
        spread = spreads[entry]
        weights = jnp.where((spread > 4 * tie) | (gains < -tie), signs / jnp.maximum(spread, 4 * tie), 0)
        margins = jnp.where(weights == 0, jnp.inf, abs(weights * gains))
        guess = jnp.concatenate([x, jnp.linalg.norm(x - origin) * (margins == margins.min())])
        root, solved, crossed = _Move(space, policy, entry, weights).solve(guess)
        length = jnp.where((solved | crossed) & weights.any(), ((root[: len(x)] - origin) ** 2).sum(), jnp.inf)
        return jnp.where(solved, length, jnp.inf), length, root, entry, weights

    starts = zip((*sampled, sampled[1].argmin(-1)), steepest, strict=True)
    lengths, bounds, roots, entries, weights = jax.lax.map(one, tuple(map(jnp.concatenate, starts)))
    best = lengths.argmin()
    found = jnp.isfinite(lengths[best])
    plausible = lengths[best] <= jnp.minimum(distances.min(), bounds.min()) + tolerance(origin)
    root = jnp.where(found, roots[best], jnp.pad(origin, (0, count)))
    return _Solution(Ranked(root, 1), Ranked(found * weights[best], 1), entries[best], found, plausible)


@search_program
def _searches(space: CellSpace, policy: Ranked) -> _Solution:
    return over_batch(lambda space, policy: _search(space, policy.value), space, policy)


@jax.jit
def _delivered(space: CellSpace, policy: Ranked, solution: _Solution) -> tuple[NearestBoundary, Array]:
    def one(space: CellSpace, ranked: Ranked, solution: _Solution) -> tuple[NearestBoundary, Array]:
        policy, (root, weights, entry, found, plausible) = ranked.value, solution
        origin, unravel = ravel_pytree(policy)
        conditions = _Move(space, policy, entry, weights.value).conditions
        x = implicit(conditions, root.value, unique=False)[: len(origin)]
        checks = [
            check for k, array in enumerate(policy) for check in policy_requirements(space.game, "policy", k, array)
        ]
        status = first_failure(
            (satisfied(space.game.requirements()), Status.BAD_GAME),
            (satisfied(checks), Status.BAD_START),
            (plausible, Status.NO_BOUNDARY),
        )
        distance = jnp.where(found, jnp.linalg.norm(jnp.where(found, x - origin, 1)), jnp.inf)
        return NearestBoundary(unravel(jnp.where(found, jnp.where(x < 0, 0, x), jnp.nan)), distance), status

    return over_batch(one, space, policy, solution)
