"""One run's memories as a differential equation on a flat vector."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from jaxmal.core.arrays import Logits, is_logits
from jaxmal.core.axes import is_none, overlay, pytree
from jaxmal.dynamics.base import Model
from jaxmal.games.replies import reward_scales
from jaxmal.learners.rule import over_rows
from jaxmal.run.system import Memories, System, like, motion_at

Point = Float[Array, " coordinates"]


class Limits(NamedTuple):
    rtol: Any
    atol: Any
    max_steps: Int[Any, ""]


@pytree
@dataclasses.dataclass(frozen=True)
class Flow:
    """Only the parts of the memories that move are coordinates.

    Its own time runs upwards from 0, so that a late start costs it no digits.
    """

    system: System
    fixed: Memories
    origin: Array
    direction: Any
    limits: Limits
    unravel: Callable[[Point], Memories] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, system: System, memories: Memories, origin: Array, direction: Any, limits: Limits
    ) -> tuple[Self, Point]:
        """Also the start."""
        moving = like(jax.eval_shape(motion_at, system, memories, origin), memories)
        y, unravel = ravel_pytree(moving)
        fixed = jax.tree.map(lambda part, whole: whole if part is None else None, moving, memories, is_leaf=is_none)
        return cls(system, fixed, origin, direction, limits, unravel), y

    def time(self, t: Array) -> Array:
        """The user's."""
        return self.origin + self.direction * t

    def memories(self, y: Point) -> Memories:
        return overlay(self.unravel(y), self.fixed)

    def coordinates(self, memories: Memories) -> Point:
        moving = jax.tree.map(lambda kept, part: part if kept is None else None, self.fixed, memories, is_leaf=is_none)
        return ravel_pytree(moving)[0]

    def field(self, t: Array, y: Point) -> Point:
        return self.direction * ravel_pytree(motion_at(self.system, self.memories(y), self.time(t)))[0]

    def settle(self, y: Point) -> Point:
        if all(type(rule).settle is Model.settle for rule in self.system.rules):
            return y
        pairs = zip(self.system.rules, self.memories(y), strict=True)
        return self.coordinates(tuple(over_rows(type(rule).settle, rule, memory) for rule, memory in pairs))

    def error(self, y0: Point, y1: Point, estimate: Point) -> Float[Array, ""]:
        """The largest error of a step from `y0` to `y1`, in units of its tolerance."""
        (rtol, atol, _), scales = self.limits, reward_scales(self.system.game)

        def allowed(player: int, size: Any) -> Any:
            if isinstance(size, Logits):
                # An error in a logarithm is a relative error, however large the logarithm is, down to its rounding.
                return Logits(atol + rtol + jnp.finfo(size.log.dtype).eps * size.log)
            rule, tiny = self.system.rules[player], jnp.finfo(size.dtype).tiny ** 0.9
            return rtol * size + (tiny if rule.tracks_small_values else atol * (scales[player] if rule.keeps_q else 1))

        bounds = [
            jax.tree.map(lambda size, k=k: allowed(k, size), sizes, is_leaf=is_logits)
            for k, sizes in enumerate(self.unravel(jnp.maximum(abs(y0), abs(y1))))
        ]
        worst = (abs(estimate) * (1 / ravel_pytree(bounds)[0])).max()
        return jax.lax.stop_gradient(jnp.where(jnp.isnan(worst), jnp.inf, worst))
