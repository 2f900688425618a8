"""A block of runs as one differential equation on a flat array `(coordinates, runs)`."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxmal.core.arrays import Logits
from jaxmal.core.axes import record, replace
from jaxmal.core.checks import real_dtype
from jaxmal.core.derivatives import through_jacobian
from jaxmal.dynamics.base import Model
from jaxmal.games.replies import reward_scales
from jaxmal.run.block import Block, Kernel, lanes_for, runs_first
from jaxmal.run.failures import Status, then
from jaxmal.run.lanes.packing import pack
from jaxmal.run.runge_kutta import BlockSolver, Coordinates, is_explicit
from jaxmal.run.saving import Problem
from jaxmal.run.starts import begin, end
from jaxmal.run.team import Memories, Team, is_none, like, overlay


@record
@dataclasses.dataclass(frozen=True)
class Tolerances:
    rtol: Any
    atol: Any


@dataclasses.dataclass(frozen=True)
class Solving(Kernel):
    max_steps: int

    # Whether it has loops that reverse mode cannot go through.
    forward_only: ClassVar[bool] = False

    @abc.abstractmethod
    def solve(self, block: Block) -> tuple[Any, Array]:
        """The kernel, for runs that share their times."""

    def __call__(self, block: Block) -> tuple[Any, Array]:
        if self.forward_only and block.differentiated:
            (results, status), defined = block.apart(self.solve, through_jacobian)
            return results, then(status, (defined, Status.NO_DERIVATIVE))
        return self.solve(block) if block.inputs.clock.ndim == 1 else block.apart(self.solve)

    def lanes(self, inputs: Problem) -> int:
        game = inputs.team.game
        return lanes_for(game.num_states * (12 * sum(game.num_actions) + 2 * game.num_states))


def velocity(team: Team, memories: Memories, time: Array) -> Float[Array, " coordinates"]:
    return ravel_pytree(team.at(time).motion(memories, time))[0]


class Flow:
    """Only the parts of the memories that move are coordinates. Per-run values have the runs on their last axis."""

    def __init__(self, block: Block, backwards: bool = False) -> None:
        self.block, self.ts = block, block.inputs.clock
        gaps = jnp.diff(self.ts)
        self.ordered = jnp.isfinite(self.ts).all() & ((gaps >= 0).all() | (backwards & (gaps <= 0).all()))
        self.y0, self.fixed, self.status = block.each(self._begin)

    def _begin(self, problem: Problem) -> tuple[Array, Memories, Array]:
        memories, status = begin(problem.team, problem.start, self.ts[0])
        team = problem.team.at(self.ts[0])
        if self.block.differentiated:
            team.refuse_unmarked_jumps(memories)
        moving = team.moving(memories)
        y0, self.unravel = ravel_pytree(moving)
        fixed = jax.tree.map(lambda part, whole: whole if part is None else None, moving, memories, is_leaf=is_none)
        return y0, pack(fixed), then(status, (self.ordered, Status.BAD_TIMES))

    def each(self, function: Callable[..., Any], y: Coordinates, *arguments: Any, hot: bool = False) -> Any:
        """`function(problem, memories, *arguments)` for each run."""

        def one(problem: Problem, fixed: Memories, y: Array, *arguments: Any) -> Any:
            return function(problem, overlay(self.unravel(y), fixed), *arguments)

        return self.block.each(one, self.fixed, y, *arguments, hot=hot)

    def moving(self, memories: Memories) -> Float[Array, " coordinates"]:
        """One run's coordinates."""
        template = jax.eval_shape(self.unravel, self.y0[:, 0])
        return ravel_pytree(like(template, memories))[0]

    def equation(self, solver: Any, field: Callable[..., Array], *arguments: Any) -> tuple[Any, Any]:
        """A diffrax term and solver for the block, from one run's `field(problem, memories, t, *arguments)`."""

        @jax.jit  # diffrax asks for the field several times, and tracing it is slow.
        def of_block(t: Array, y: Coordinates) -> Coordinates:
            return self.each(lambda problem, memories, *own: field(problem, memories, t, *own), y, *arguments, hot=True)

        def settle(problem: Problem, memories: Memories) -> Array:
            return self.moving(tuple(jax.vmap(r.settle)(m) for r, m in zip(problem.team.rules, memories, strict=True)))

        term = diffrax.ODETerm(lambda t, y, _: of_block(jnp.asarray(t, y.dtype), y))
        settles = any(type(rule).settle is not Model.settle for rule in self.block.inputs.team.rules)
        if isinstance(solver, diffrax.AbstractRungeKutta):
            # Its default loop over the stages has no forward-mode derivative.
            solver = replace(solver, scan_kind="bounded")
        if settles or is_explicit(solver):
            solver = BlockSolver(solver, lambda y: self.each(settle, y) if settles else y)
        return term, solver

    def error_norm(self) -> Callable[[Coordinates, Coordinates, Coordinates], Float[Array, " runs"]]:
        """Each run's largest error of a step from `y0` to `y1`, in units of its tolerance."""

        def one(problem: Problem, memories: Memories) -> tuple[Array, Array]:
            rtol, atol, scales = problem.options.rtol, problem.options.atol, reward_scales(problem.team.game)

            def floor(player: int, part: Any) -> Any:
                if isinstance(part, Logits):
                    # An error in a logarithm is a relative error, however large the logarithm is.
                    return Logits(jnp.full_like(part.log, atol + rtol))
                rule = problem.team.rules[player]
                tiny = jnp.finfo(real_dtype()).tiny ** 0.9
                return jnp.full(
                    part.shape, tiny if rule.tracks_small_values else atol * (scales[player] if rule.keeps_q else 1)
                )

            def slope(part: Any) -> Any:
                return Logits(jnp.zeros_like(part.log)) if isinstance(part, Logits) else jnp.full(part.shape, rtol)

            def over(function: Callable[..., Any], memory: Any) -> Any:
                return jax.tree.map(function, memory, is_leaf=lambda node: isinstance(node, Logits))

            floors = tuple(over(lambda part, k=k: floor(k, part), memory) for k, memory in enumerate(memories))
            return self.moving(floors), self.moving(over(slope, memories))

        floors, slopes = jax.lax.stop_gradient(self.each(one, self.y0))

        def norm(y0: Coordinates, y1: Coordinates, error: Coordinates) -> Array:
            ratios = abs(error) / (floors + slopes * jnp.maximum(abs(y0), abs(y1)))
            return jax.lax.stop_gradient(jnp.where(jnp.isnan(ratios), jnp.inf, ratios).max(0))

        return norm

    def observe(self, y: Coordinates, time: Array) -> Any:
        return self.each(lambda problem, memories: problem.observe(memories, time), y)

    def final(self, y: Coordinates) -> Any:
        state = self.each(lambda problem, memories: end(problem.team, memories, self.ts[-1]), y)
        return runs_first(state)
