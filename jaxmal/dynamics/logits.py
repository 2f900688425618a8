"""A model that keeps logits in a plain array, seen as one that keeps `Logits`."""

from collections.abc import Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmal.core.arrays import Logits, expectation, normalise
from jaxmal.core.axes import is_none, replace
from jaxmal.core.checks import Requirement
from jaxmal.dynamics.base import Model, Vector
from jaxmal.games.base import Game
from jaxmal.games.play import Play
from jaxmal.learners.rule import Legal, Memory, same_as

# So far below the others, a logit gives a probability of 0.
_ABSENT = 1e3


class WithLogits(Model):
    """`path` leads to the array in the model's memory. Its own memory is the `Logits`, and the rest of that."""

    model: Model
    path: tuple[Any, ...] = eqx.field(static=True)

    continuous = same_as("model.continuous")
    shift_invariant = same_as("model.shift_invariant")

    def game_requirements(self, game: Game, player: int) -> Iterable[Requirement]:
        return self.model.game_requirements(game, player)

    def bind(self, game: Game, player: int) -> "WithLogits":
        return replace(self, model=self.model.bind(game, player))

    def prepare(self, game: Game, earlier: Sequence[Model]) -> "WithLogits":
        return replace(self, model=self.model.prepare(game, earlier))

    def init(self, start: Vector) -> Memory:
        return Logits.of(start), self._split(self.model.init(normalise(jnp.where(start > 0, start, 1))))[1]

    def policy(self, memory: Memory, legal: Legal) -> Vector:
        return memory[0].policy

    def inner(self, memory: Memory) -> Memory:
        """The model's own memory."""
        logits, rest = memory
        return self._joined((logits.log - _ABSENT * (logits.weight == 0)) / self._scale(logits.log.shape[-1]), rest)

    def motion(self, memory: Memory, play: Play, player: int, time: Array) -> Memory:
        return self._in_logs(self.model.motion(self.inner(memory), play, player, time), play.policy[player])

    def factors(self, memory: Memory, play: Play, player: int, time: Array) -> tuple[Memory, Memory]:
        frequencies, changes = self.model.factors(self.inner(memory), play, player, time)
        own, rest = self._split(frequencies)
        return (Logits(own), rest), self._in_logs(changes, play.policy[player])

    def _in_logs(self, motion: Memory, policy: Array) -> Memory:
        rates, rest = self._split(motion)
        return Logits(self._scale(policy.shape[-1]) * (rates - expectation(policy, rates))), rest

    def _scale(self, count: int) -> Array:
        """The factor on the array within the softmax: one over a temperature."""
        zeros, rest = jnp.zeros(count), self._split(self.model.init(jnp.ones(count) / count))[1]
        slopes = jax.grad(lambda logits: self.model.policy(self._joined(logits, rest), zeros == 0)[0])(zeros)
        return slopes[0] * count**2 / (count - 1)

    def _split(self, memory: Memory) -> tuple[Array, Memory]:
        rest = jax.tree.map_with_path(lambda path, leaf: None if path == self.path else leaf, memory)
        return dict(jax.tree.leaves_with_path(memory))[self.path], rest

    def _joined(self, logits: Array, rest: Memory) -> Memory:
        return jax.tree.map_with_path(lambda path, leaf: logits if path == self.path else leaf, rest, is_leaf=is_none)
