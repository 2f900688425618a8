"""Decay schedules whose numbers are leaves, so that sweeping them does not recompile."""

from collections.abc import Iterator

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.checks import Requirement, positive, within
from jaxmal.learners.rule import Parameter, Parametrised


class ExponentialDecay(Parametrised):
    """`end + (start − end) exp(−rate · step)`."""

    start: Parameter
    rate: Parameter
    end: Parameter = 0.0

    def requirements(self) -> Iterator[Requirement]:
        yield within("rate", self.rate, 0, float("inf"))

    def __call__(self, step: Float[Array, ""]) -> Float[Array, ""]:
        return self.end + (self.start - self.end) * jnp.exp(-self.rate * step)


class PowerDecay(Parametrised):
    """`start / (1 + step / scale) ** power`."""

    start: Parameter
    scale: Parameter = 1.0
    power: Parameter = 1.0

    def requirements(self) -> Iterator[Requirement]:
        yield positive("scale", self.scale)

    def __call__(self, step: Float[Array, ""]) -> Float[Array, ""]:
        return self.start * (1 + step / self.scale) ** -self.power


class LinearDecay(Parametrised):
    """`start + (end − start) min(step / steps, 1)`."""

    start: Parameter
    end: Parameter
    steps: Parameter

    def requirements(self) -> Iterator[Requirement]:
        yield positive("steps", self.steps)

    def __call__(self, step: Float[Array, ""]) -> Float[Array, ""]:
        done = jnp.minimum(step / self.steps, 1)
        return (1 - done) * self.start + done * self.end
