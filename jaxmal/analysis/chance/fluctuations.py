"""How far real learners stray from their mean field."""

import dataclasses
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.analysis.chance.noise import diffusion, mean_fields, projected
from jaxmal.analysis.roots import value_and_jacobian
from jaxmal.backend import Mode
from jaxmal.core.arrays import einsum
from jaxmal.core.axes import Module, pytree, replace
from jaxmal.core.checks import Numbers
from jaxmal.games.base import Game, Policy
from jaxmal.games.policies import as_users_see
from jaxmal.run.failures import Run, Status, first_failure
from jaxmal.run.ode.flow import Flow, Limits, Point
from jaxmal.run.ode.paths import follow
from jaxmal.run.ode.smooth import Smooth
from jaxmal.run.saving import Problem, check_fits, trajectory
from jaxmal.run.solve import as_times, without_moving_jumps
from jaxmal.run.starts import StartLike, as_start, begin, end
from jaxmal.run.system import Learners, Memories
from jaxmal.run.trajectory import Trajectory

_LIMITS = Limits(1e-9, 1e-9, 10**6)


class Fluctuations(Module):
    """Attributes:
    mean: the path of the mean field.
    std: for each player, that of its Q-values if it keeps them and otherwise of its policy, in the shape of the mean's.
    covariance: `(..., time, entries, entries)`, of all those entries, flattened one player after another.
    policy_std: for each player, that of its policy.
    """

    mean: Trajectory
    std: Policy
    covariance: Float[Array, "... time entries entries"]
    policy_std: Policy

    def __repr__(self) -> str:
        return f"Fluctuations(of {self.covariance.shape[-1]} entries around {self.mean!r})"


def fluctuations(learner: Learners, game: Game, start: StartLike, ts: Numbers, *, throw: bool = True) -> Fluctuations:
    """`Ċ = J C + C Jᵀ + D`: the Gaussian spread of learners with small rates around their mean field.

    `J` is the field's Jacobian, and `D` the covariance of one step's updates, with the memory of the game's chain. It
    takes batches and has derivatives. It refuses greedy learners, and feedback that remembers earlier steps.

    Args:
        learner: a rule from `jaxmal.learners`, or a tuple with one per player.
        start: of all runs, at `ts[0]`.
        ts: the steps at which to give the spread.
        throw: if false, a failed run has NaN values and `mean.ok` false instead of raising.

    Returns:
        The `.mean`, `.std` and `.covariance`.

    Examples:
        >>> learner, game = jm.learners.QLearning(0.01, jm.learners.Boltzmann(1.0)), jm.games.matching_pennies()
        >>> print(f"{jm.fluctuations(learner, game, [jm.QValues([0, 0])] * 2, [0, 5000]).std[0][-1, 0]:.3f}")
        0.071
    """
    system = mean_fields(learner, game, "fluctuations")
    problem = Problem(system, as_start(system, start), ts := as_times(ts, backwards=False), None)
    check_fits(problem, len(ts), (game.num_states * sum(game.num_actions) + 1) ** 2)
    mean = trajectory(_Spread(), problem, ts, throw)
    return Fluctuations(replace(mean, saved=None), *mean.saved)


@pytree
@dataclasses.dataclass(frozen=True)
class _SpreadFlow(Flow):
    """Its points are the mean's coordinates, and then their covariance."""

    mean: Flow

    def split(self, point: Point) -> tuple[Point, Float[Array, "size size"]]:
        size = int(len(point) ** 0.5)
        return point[:size], point[size:].reshape(size, size)

    def memories(self, y: Point) -> Memories:
        return self.mean.memories(self.split(y)[0])

    def field(self, t: Array, point: Point) -> Point:
        (y, covariance), time = self.split(point), self.time(t)
        slope, jacobian = value_and_jacobian(lambda y: self.mean.field(t, y), y)
        carried = einsum("ij,jk->ik", jacobian, covariance)
        return jnp.append(slope, carried + carried.T + diffusion(self.system.at(time), self.mean.memories(y), time)[0])

    def settle(self, y: Point) -> Point:
        return y

    def error(self, y0: Point, y1: Point, estimate: Point) -> Float[Array, ""]:
        means, covariances = zip(*map(self.split, (y0, y1, estimate)), strict=True)
        variances = abs(jnp.diagonal(jnp.maximum(*covariances[:2])))
        sizes = jnp.sqrt(variances + 1e-6 * variances.max() + 1e-40)
        worst = (abs(covariances[2]) / jnp.outer(sizes, sizes)).max() / (100 * self.limits.rtol)
        return jax.lax.stop_gradient(jnp.nan_to_num(jnp.maximum(self.mean.error(*means), worst), nan=jnp.inf))


@dataclasses.dataclass(frozen=True)
class _Spread(Run):
    compact: ClassVar[bool] = True
    has_throw: ClassVar[bool] = True

    def __call__(self, problem: Problem, mode: Mode) -> tuple[dict[str, Any], Array]:
        problem = problem.prepared()
        system, ts = problem.system, problem.clock
        memories, status = begin(system, problem.start, ts[0])
        system.at(ts[0]).refuse_unmarked_jumps(memories)
        ordered = jnp.isfinite(ts).all() & (jnp.diff(ts) >= 0).all()
        status = first_failure(
            status, (ordered, Status.BAD_TIMES), (diffusion(system.at(ts[0]), memories, ts[0])[1], Status.REDUCIBLE)
        )
        system = replace(system, for_jacobians=True) if mode == Mode.PLAIN else without_moving_jumps(system)
        mean, y = Flow.of(system, memories, ts[0], 1.0, _LIMITS)
        flow = _SpreadFlow(**vars(mean), mean=mean)

        def observe(t: Array, point: Point) -> Any:
            now, (kept, status) = system.at(flow.time(t)), problem.observe(flow.memories(point), flow.time(t))
            (covariance, std), (_, policy_std) = (
                projected(lambda y, view=view: as_users_see(system.game, view(mean.memories(y))), *flow.split(point))
                for view in (now.observed, now.policy)
            )
            narrow = jnp.array([(each <= 0.5).all() for each in policy_std]).all()
            return kept | {"saved": (std, covariance, policy_std)}, first_failure(status, (narrow, Status.TOO_WIDE))

        stepper = Smooth(flow, jax.lax.stop_gradient(ts[-1] - ts[0]), mode, diffrax.Tsit5())
        saved, last, _, status = follow(stepper, jnp.pad(y, (0, len(y) ** 2)), status, ts - ts[0], observe)
        return {**saved, "final": problem.final(end(system, flow.memories(last), ts[-1]))}, status
