"""Ways to turn Q-values into a policy."""

import abc
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.arrays import best_value, greedy, softmax
from jaxmal.core.checks import Requirement, positive, within
from jaxmal.learners.rule import Legal, Parameter, Parametrised


class Greedy(NamedTuple):
    value: Float[Array, ""]
    action: Float[Array, ""]  # At least the number of actions, if several are tied. As a float it needs no conversion.

    @classmethod
    def of(cls, q: Float[Array, " actions"], legal: Legal) -> "Greedy":
        value = best_value(q, legal)
        return cls(value, jnp.where(legal & (q == value), jnp.arange(len(q)) + 1.0 * len(q), 0).sum() - len(q))


class Exploration(Parametrised):
    switches: ClassVar[bool] = False

    @abc.abstractmethod
    def policy(self, q: Float[Array, " actions"], legal: Legal) -> Float[Array, " actions"]: ...

    def draw(self, best: Greedy, count: int, uniform: Float[Array, ""]) -> tuple[Array, Array] | None:
        """As a learner's."""
        return None


class EpsilonGreedy(Exploration):
    """`x = ε / n + (1 − ε) [Q is highest]`. Tied actions share the greedy part equally."""

    epsilon: Parameter

    switches: ClassVar[bool] = True

    def requirements(self) -> Iterator[Requirement]:
        yield within("epsilon", self.epsilon, 0, 1)

    def policy(self, q: Float[Array, " actions"], legal: Legal) -> Float[Array, " actions"]:
        return greedy(q, legal, self.epsilon)

    def draw(self, best: Greedy, count: int, uniform: Float[Array, ""]) -> tuple[Array, Array] | None:
        if type(self).policy is not EpsilonGreedy.policy:
            return None
        # Each action has a stretch of ε / n, and the greedy one has 1 − ε more.
        scale = count / jnp.maximum(self.epsilon, jnp.finfo(uniform.dtype).tiny ** 0.5)
        below, above = uniform * scale, count - (1 - uniform) * scale
        action = jnp.where(below < best.action, below, jnp.where(above > best.action, above, best.action))
        return jnp.minimum(action.astype(jnp.int32), count - 1), best.action < count


class Boltzmann(Exploration):
    """`x ∝ exp(Q / τ)`."""

    temperature: Parameter

    def requirements(self) -> Iterator[Requirement]:
        yield positive("temperature", self.temperature)

    def policy(self, q: Float[Array, " actions"], legal: Legal) -> Float[Array, " actions"]:
        return softmax(q, legal, self.temperature)
