"""Ways to turn Q-values into a policy."""

import abc
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmal.core.arrays import best_value, greedy, softmax
from jaxmal.core.checks import Requirement, positive, within
from jaxmal.learners.rule import Legal, Parameter, Parametrised


class Greedy(NamedTuple):
    value: Float[Array, ""]
    action: Int[Array, ""]  # At least the number of actions, if several are tied.

    @classmethod
    def of(cls, q: Float[Array, " actions"], legal: Legal) -> "Greedy":
        value, marks = best_value(q, legal), len(q) + np.arange(len(q), dtype=np.int32)
        return cls(value, jnp.where(legal & (q >= value), marks, 0).sum(dtype=np.int32) - len(q))


class Exploration(Parametrised):
    """A way to turn Q-values into a policy: define `policy(q, legal)`.

    Examples:
        >>> class Proportional(jm.learners.Exploration):
        ...     def policy(self, q, legal):
        ...         return legal * q / (legal * q).sum()
        >>> print(Proportional().policy(jnp.array([1.0, 0.0]), jnp.array([True, True])))
        [1. 0.]
    """

    switches: ClassVar[bool] = False

    @abc.abstractmethod
    def policy(self, q: Float[Array, " actions"], legal: Legal) -> Float[Array, " actions"]: ...

    def draw(self, best: Greedy, count: int, uniform: Float[Array, ""]) -> tuple[Array, Array] | None:
        """As a learner's."""
        return None


class EpsilonGreedy(Exploration):
    """`x = ε / n + (1 − ε) [Q is highest]`. Tied actions share the greedy part equally.

    Args:
        epsilon: ε, the chance of a random action.

    Examples:
        >>> print(jm.learners.EpsilonGreedy(0.5).policy(jnp.array([1.0, 0.0]), jnp.array([True, True])))
        [0.75 0.25]
    """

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
        highest, lowest = (each.astype(np.int32) for each in (uniform * scale, count - (1 - uniform) * scale))
        return jnp.minimum(jnp.maximum(best.action, lowest), jnp.minimum(highest, count - 1)), best.action < count


class Boltzmann(Exploration):
    """`x ∝ exp(Q / τ)`.

    Args:
        temperature: τ.

    Examples:
        >>> print(f"{jm.learners.Boltzmann(1.0).policy(jnp.array([1.0, 0.0]), jnp.array([True, True]))[0]:.3f}")
        0.731
    """

    temperature: Parameter

    def requirements(self) -> Iterator[Requirement]:
        yield positive("temperature", self.temperature)

    def policy(self, q: Float[Array, " actions"], legal: Legal) -> Float[Array, " actions"]:
        return softmax(q, legal, self.temperature)
