"""Learners from experimental economics, which are fitted to people's choices."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.arrays import normalise, softmax
from jaxmal.core.checks import Requirement, discount_factor, positive, within
from jaxmal.games.base import Game
from jaxmal.learners.base import Learner, Transition
from jaxmal.learners.rule import Legal, Memory, Parameter


class _Experience(NamedTuple):
    attractions: Any
    weight: Any


class ExperienceWeightedAttraction(Learner):
    """`A′ = (φ N A + (δ + (1 − δ) e) u) / N′`, with `N′ = ρ N + 1` and `x ∝ exp(λ A)` (Camerer and Ho, 1999).

    `u` is what each action would have paid, and `e` the action taken. The attractions start as `QValues`.

    Args:
        decay: φ, the share of past attractions that is kept.
        imagination: δ, the weight of forgone payoffs. 0 gives reinforcement, and 1 with ρ = φ weighted fictitious play.
        experience_decay: ρ, the share of past experience that is kept.
        sensitivity: λ, one over the temperature.
        experience: the first N.

    Examples:
        >>> learner, start = jm.learners.ExperienceWeightedAttraction(0.9, 0.5, 0.8, 2.0), [jm.QValues([0, 0])] * 2
        >>> print(jm.log_likelihood(learner, jm.games.stag_hunt(), start, ([0], [1])).round(3))
        -1.386
    """

    decay: Parameter
    imagination: Parameter
    experience_decay: Parameter
    sensitivity: Parameter = 1.0
    experience: Parameter = 1.0

    keeps_q: ClassVar[bool] = True

    def requirements(self) -> Iterator[Requirement]:
        yield from (within(name, getattr(self, name), 0, 1) for name in ("imagination", "experience_decay"))
        yield from (
            within(name, getattr(self, name), 0, float("inf")) for name in ("decay", "sensitivity", "experience")
        )

    def init(self, start: Float[Array, " actions"]) -> Memory:
        return _Experience(start, jnp.asarray(self.experience))

    def q_values(self, memory: Memory) -> Float[Array, " actions"]:
        return memory.attractions

    def policy(self, memory: Memory, legal: Legal) -> Float[Array, " actions"]:
        return softmax(self.sensitivity * memory.attractions, legal, jnp.ones(()))

    def update(self, memory: Memory, transition: Transition) -> Memory:
        (attractions, weight), shares = memory, self.imagination + (1 - self.imagination) * transition.chosen
        following = self.experience_decay * weight + 1
        gained = (self.decay * weight - following) * attractions + shares * transition.payoffs
        return _Experience(gained / following, following - weight)


class RothErev(Learner):
    """`q′ = (1 − φ) q + r ((1 − ε) e + ε ē)` and `x ∝ q` (Roth and Erev, 1995), for rewards of at least 0.

    `e` is the action taken, and `ē` is uniform on the others.

    Args:
        forgetting: φ.
        experimentation: ε.
        strength: the first propensities `q` are the starting policy times this.

    Examples:
        >>> learner, start = jm.learners.RothErev(strength=4), ([1, 0], [1, 0])
        >>> print(jm.simulate(learner, jm.games.stag_hunt(), start, 9, key=jax.random.key(0)).final.policy[0])
        [1. 0.]
    """

    forgetting: Parameter = 0.0
    experimentation: Parameter = 0.0
    strength: Parameter = 1.0

    def requirements(self) -> Iterator[Requirement]:
        yield discount_factor("forgetting", self.forgetting)
        yield within("experimentation", self.experimentation, 0, 1)
        yield positive("strength", self.strength)

    def game_requirements(self, game: Game, player: int) -> Iterator[Requirement]:
        need = "RothErev needs rewards of at least 0; subtract the lowest"
        yield game.rewards_within(player, 0, float("inf"), need)

    def init(self, start: Float[Array, " actions"]) -> Memory:
        return {"propensities": self.strength * start}

    def policy(self, memory: Memory, legal: Legal) -> Float[Array, " actions"]:
        return normalise(memory["propensities"])

    def update(self, memory: Memory, transition: Transition) -> Memory:
        shares = transition.chosen + self.experimentation * (transition.others - transition.chosen)
        return {"propensities": transition.reward * shares - self.forgetting * memory["propensities"]}
