"""Decay schedules whose numbers are leaves, so that sweeping them does not recompile."""

from collections.abc import Iterator

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.checks import Requirement, positive, within
from jaxmal.learners.rule import Parameter, Parametrised


class ExponentialDecay(Parametrised):
    """`end + (start − end) exp(−rate · step)`.

    Args:
        start, end: the first value, and the limit.
        rate: per step.

    Examples:
        >>> print(f"{jm.learners.ExponentialDecay(1.0, 0.01)(100):.3f}")
        0.368
    """

    start: Parameter
    rate: Parameter
    end: Parameter = 0.0

    def requirements(self) -> Iterator[Requirement]:
        yield within("rate", self.rate, 0, float("inf"))

    def __call__(self, step: Float[Array, ""]) -> Float[Array, ""]:
        return self.end + (self.start - self.end) * jnp.exp(-self.rate * step)


class PowerDecay(Parametrised):
    """`start / (1 + step / scale) ** power`.

    Args:
        start: the first value.
        scale: in steps.

    Examples:
        >>> print(jm.learners.PowerDecay(1.0, 100)(300))
        0.25
    """

    start: Parameter
    scale: Parameter = 1.0
    power: Parameter = 1.0

    def requirements(self) -> Iterator[Requirement]:
        yield positive("scale", self.scale)

    def __call__(self, step: Float[Array, ""]) -> Float[Array, ""]:
        return self.start * (1 + step / self.scale) ** -self.power


class LinearDecay(Parametrised):
    """`start + (end − start) min(step / steps, 1)`.

    Args:
        start, end: the first and the last value.
        steps: between them.

    Examples:
        >>> print(jm.learners.LinearDecay(1.0, 0.0, 100)(25))
        0.75
    """

    start: Parameter
    end: Parameter
    steps: Parameter

    def requirements(self) -> Iterator[Requirement]:
        yield positive("steps", self.steps)

    def __call__(self, step: Float[Array, ""]) -> Float[Array, ""]:
        done = jnp.minimum(step / self.steps, 1)
        return (1 - done) * self.start + done * self.end
