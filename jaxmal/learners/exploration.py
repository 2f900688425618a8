"""Ways to turn Q-values into a policy."""

import abc
from collections.abc import Iterator
from typing import ClassVar

from jaxtyping import Array, Float

from jaxmal.core.arrays import greedy, softmax
from jaxmal.core.checks import Requirement, positive, within
from jaxmal.learners.rule import Legal, Parameter, Parametrised


class Exploration(Parametrised):
    switches: ClassVar[bool] = False

    @abc.abstractmethod
    def policy(self, q: Float[Array, " actions"], legal: Legal) -> Float[Array, " actions"]: ...


class EpsilonGreedy(Exploration):
    """`x = ε / n + (1 − ε) [Q is highest]`. Tied actions share the greedy part equally."""

    epsilon: Parameter

    switches: ClassVar[bool] = True

    def requirements(self) -> Iterator[Requirement]:
        yield within("epsilon", self.epsilon, 0, 1)

    def policy(self, q: Float[Array, " actions"], legal: Legal) -> Float[Array, " actions"]:
        return greedy(q, legal, self.epsilon)


class Boltzmann(Exploration):
    """`x ∝ exp(Q / τ)`."""

    temperature: Parameter

    def requirements(self) -> Iterator[Requirement]:
        yield positive("temperature", self.temperature)

    def policy(self, q: Float[Array, " actions"], legal: Legal) -> Float[Array, " actions"]:
        return softmax(q, legal, self.temperature)
