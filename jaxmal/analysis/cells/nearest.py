"""The nearest policy at which a state's cell changes."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxmal.analysis.cells.space import CellSpace
from jaxmal.analysis.roots import Vector, approach_root, implicit
from jaxmal.backend import Mode, run_batch
from jaxmal.core.axes import Ranked
from jaxmal.core.checks import satisfied
from jaxmal.games.base import Game, Policy, PolicyLike
from jaxmal.games.policies import as_policy, policy_requirements
from jaxmal.games.replies import tie_tolerance
from jaxmal.run.failures import Run, Status, first_failure

# The search starts from the nearest point of another cell in each of several samples, and along the steepest gains.
_SAMPLES, _SAMPLE_SIZE, _STEEPEST = 6, 512, 6
_MOST_STEPS = 400
# A step this short ends a descent, and a gain this small, relative to its range, is on the boundary.
_SHORTEST, _ON_BOUNDARY = 1e-12, 1e-10


class NearestBoundary(NamedTuple):
    """`distance` is Euclidean over all the probabilities. With only one cell it is infinite, and `policy` is NaN."""

    policy: Policy
    distance: Float[Array, "..."]


def nearest_boundary(game: Game, state: int | str, policy: PolicyLike) -> NearestBoundary:
    """The nearest policy at which the state's pure equilibria change. It works under `jit`, `vmap` and `grad`.

    Args:
        state: by index or name.
        policy: with any leading axes.

    Returns:
        That `.policy`, and its `.distance`.

    Examples:
        >>> game = jm.games.common_interest()
        >>> print(f"{jm.nearest_boundary(game, 0, jm.uniform_policy(game)).distance:.3f}")
        0.704
    """
    return run_batch(_Nearest(), (CellSpace.of(game, state), as_policy(game, policy)), throw=True)[0]


@dataclasses.dataclass(frozen=True)
class _Nearest(Run):
    compact: ClassVar[bool] = True

    def __call__(self, inputs: tuple[CellSpace, Ranked], mode: Mode) -> tuple[NearestBoundary, Array]:
        space, policy = inputs[0], inputs[1].value
        origin, unravel = ravel_pytree(policy)
        root, entry, weights, found, plausible = _search(*jax.lax.stop_gradient((space, policy)))
        if mode != Mode.PLAIN:
            root = implicit(_Move(space, policy, entry, weights).conditions, root, unique=False)
        x = root[: len(origin)]
        checks = (each for k, x in enumerate(policy) for each in policy_requirements(space.game, "policy", k, x))
        status = first_failure(
            (satisfied(space.game.requirements()), Status.BAD_GAME),
            (satisfied(checks), Status.BAD_START),
            (plausible, Status.NO_BOUNDARY),
        )
        distance = jnp.where(found, jnp.linalg.norm(jnp.where(found, x - origin, 1)), jnp.inf)
        return NearestBoundary(unravel(jnp.where(found, x, jnp.nan)), distance), status


def _onto_simplex(values: Float[Array, "states actions"], legal: Array) -> Array:
    above = legal[:, None] & (values[:, None] >= values[:, :, None])
    levels = ((above * values[:, None]).sum(-1) - 1) / jnp.maximum(above.sum(-1), 1)
    excess = values - jnp.where(legal, levels, -jnp.inf).max(-1, keepdims=True)
    return jnp.where(legal & (excess > 0), excess, 0)


class _Descent(NamedTuple):
    x: Vector
    gaps: Float[Array, " deviations"]
    slopes: Float[Array, "deviations unknowns"]
    target: Vector  # The next x.
    multipliers: Float[Array, " deviations"]
    pull: Float[Array, ""]
    steps: Array | int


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

    def descend(self, x: Vector) -> tuple[Vector, Array, Array]:
        """Unknowns, whether they lie across the boundary or on it, and whether they are its nearest point nearby.

        Each step finds the least move under the linearised gains. A pull towards the last point stands in for their
        curvature, whose matrix would cost a derivative for each probability.
        """
        origin = ravel_pytree(self.policy)[0]

        def step(last: _Descent) -> _Descent:
            gaps, pullback = jax.vjp(self.gaps, last.target)
            x, slopes = last.target, jax.vmap(pullback)(jnp.eye(len(gaps)))[0]
            curvature = jnp.linalg.norm(last.multipliers @ (slopes - last.slopes)) / jnp.linalg.norm(x - last.x)
            pull = jnp.fmax(last.pull / 2, jnp.where(last.steps > 0, curvature, 0))
            scales = (slopes**2).sum(-1) / (1 + pull) + 1e-12

            def target(multipliers: Array) -> Vector:
                return self.projected((origin + pull * x + multipliers @ slopes) / (1 + pull))

            def complementarity(multipliers: Array) -> Array:
                # The last term gives a root even where the faces put the boundary out of reach.
                slack = (gaps + slopes @ (target(multipliers) - x)) / scales + 1e-2 * (multipliers - last.multipliers)
                return jnp.where((self.weights == 0) | (multipliers < slack), multipliers, slack)

            multipliers = approach_root(complementarity, last.multipliers, 20, damping=1e-6).point
            return _Descent(x, gaps, slopes, target(multipliers), multipliers, pull, last.steps + 1)

        def least(at: _Descent) -> Array:
            return jnp.where(self.weights == 0, jnp.inf, at.gaps).min()

        def unfinished(at: _Descent) -> Array:
            moving = (abs(at.target - at.x).max() > _SHORTEST) | ((least(at) > _ON_BOUNDARY) & self.weights.any())
            return (at.steps == 0) | (moving & (at.steps < _MOST_STEPS))

        none = jnp.zeros_like(self.weights)
        end = jax.lax.while_loop(unfinished, step, _Descent(x, none, jnp.outer(none, x), x, none, jnp.ones(()), 0))
        crossed = self.weights.any() & (least(end) > -_ON_BOUNDARY)
        solved = crossed & (least(end) < _ON_BOUNDARY) & (abs(end.target - end.x).max() < _SHORTEST**0.5)
        return jnp.concatenate([end.target, end.multipliers]), crossed, solved


def _search(space: CellSpace, policy: Policy) -> tuple[Array, ...]:
    """The best move's unknowns, entry and weights, whether there is one, and whether no nearer cell was seen."""
    origin, unravel = ravel_pytree(policy)
    tie = tie_tolerance(space.game)
    gains, pullback = jax.vjp(lambda x: space.gains(unravel(x)).ravel(), origin)
    slopes = jax.lax.map(
        lambda index: jnp.linalg.norm(pullback(jax.nn.one_hot(index, len(gains)))[0]), jnp.arange(len(gains))
    )
    gains, slopes = (each.reshape(math.prod(space.game.num_actions), -1) for each in (gains, slopes))
    inside, count = gains.min(-1) >= -tie, gains.shape[1]

    def nearest_of(samples: Array, sampled: Array) -> Any:
        """The nearest of a sample that lies in another cell."""
        flipped = (sampled.min(-1) >= -tie) != inside
        distances = jnp.where(flipped.any(-1), ((samples - origin) ** 2).sum(-1), jnp.inf)
        # A sample that stays in one cell offers its nearest miss. An entry that is always tied is none.
        margins = jnp.where(abs(sampled.min(-1)) > tie, abs(sampled.min(-1)), jnp.inf)
        row = jnp.where(flipped.any(), distances.argmin(), margins.min(-1).argmin())
        entry = jnp.where(flipped.any(), flipped[row].argmax(), margins[row].argmin())
        return (samples[row], sampled[row, entry], entry, sampled[row, entry].argmin()), distances[row]

    # Neither depends on the policy, so a batch of policies shares them.
    policies, sampled = jax.lax.map(
        lambda point: ((each := space.policy(point)), space.gains(each)), space.sample(_SAMPLES * _SAMPLE_SIZE)
    )
    samples = jax.vmap(lambda each: ravel_pytree(space.with_own(each, policy))[0])(policies)
    nearest, distances = jax.vmap(nearest_of)(*(x.reshape(_SAMPLES, -1, *x.shape[1:]) for x in (samples, sampled)))
    spreads = jnp.ptp(sampled, 0)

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
        root, crossed, solved = _Move(space, policy, entry, weights).descend(x)
        length = jnp.where(crossed, ((root[: len(x)] - origin) ** 2).sum(), jnp.inf)
        return jnp.where(solved, length, jnp.inf), length, root, entry, weights

    starts = tuple(map(jnp.concatenate, zip(nearest, steepest, strict=True)))
    lengths, bounds, roots, entries, weights = jax.lax.map(one, starts)
    best = lengths.argmin()
    found = jnp.isfinite(lengths[best])
    plausible = lengths[best] <= jnp.minimum(distances.min(), bounds.min()) + _ON_BOUNDARY
    return (
        jnp.where(found, roots[best], jnp.pad(origin, (0, count))),
        entries[best],
        found * weights[best],
        found,
        plausible,
    )
