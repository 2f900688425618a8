"""Published deterministic models of reinforcement learners."""

from collections.abc import Iterator
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.arrays import expectation, expected_maximum
from jaxmal.core.checks import Requirement, positive, whole_number, within
from jaxmal.dynamics.base import Selection, Vector
from jaxmal.games.base import Game
from jaxmal.games.play import Play
from jaxmal.learners.rule import Parameter


class BoltzmannQ(Selection):
    """`ẋ = x (f − x·f) / τ − x (ln x − x·ln x)`: frequency-adjusted Q-learning. It rests at logit equilibria.

    Args:
        temperature: τ.

    Examples:
        >>> model, point = jm.dynamics.BoltzmannQ(0.5), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.5000
    """

    temperature: Parameter

    shift_invariant: ClassVar[bool] = True

    def requirements(self) -> Iterator[Requirement]:
        yield positive("temperature", self.temperature)

    def fitness(self, x: Vector, f: Vector, log_x: Vector) -> Vector:
        return f / self.temperature - log_x


class LenientBoltzmannQ(BoltzmannQ):
    """`BoltzmannQ` in which `f` is the expected best of κ = `leniency` payoffs of each action.

    Args:
        temperature: τ.
        leniency: κ.

    Examples:
        >>> model, point = jm.dynamics.LenientBoltzmannQ(0.5, 3), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.5000
    """

    leniency: Parameter = 5

    continuous: ClassVar[bool] = True

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        yield whole_number("leniency", self.leniency)

    def payoffs(self, play: Play, player: int) -> Float[Array, "states actions"]:
        if not play.game.has_table:
            chance, payoffs = play.payoff_distribution(player)
            return expected_maximum(payoffs.mT, chance[:, None], self.leniency)
        tables, chance = (
            jnp.moveaxis(table, 1 + player, 1).reshape(*play.policy[player].shape, -1)
            for table in (self.payoff_tables(play, player), play.chance(skip=player))
        )
        return expected_maximum(tables, chance, self.leniency)


class PolicyGradient(Selection):
    """`ẋ = x (x g − Σ x² g)`, with `g = f − x·f`: gradient ascent on the logits of a softmax policy.

    Args:
        frozen: the states in which it does not learn.

    Examples:
        >>> model, point = jm.dynamics.PolicyGradient(), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.1250
    """

    shift_invariant: ClassVar[bool] = True

    def fitness(self, x: Vector, f: Vector, log_x: Vector) -> Vector:
        return x * (f - expectation(x, f))


class _TemporalDifference(Selection):
    learning_rate: Parameter
    temperature: Parameter = 1.0
    discount: Parameter = eqx.field(default=None, kw_only=True)

    has_difference_equation: ClassVar[bool] = True
    discrete: ClassVar[bool] = True
    shift_invariant: ClassVar[bool] = True

    def requirements(self) -> Iterator[Requirement]:
        yield within("learning_rate", self.learning_rate, 0, float("inf"))
        yield positive("temperature", self.temperature)

    def discount_in(self, game: Game, player: int) -> Parameter:
        return self.discount


class ActorCritic(_TemporalDifference):
    """`x′ ∝ x exp(α (Q − V) / τ)`, with `V = (I − γP)⁻¹ r̄` and `Q = r + γ T V`. Time counts steps.

    Args:
        learning_rate: α.
        temperature: τ.
        discount: γ, by default the game's.

    Examples:
        >>> model, point = jm.dynamics.ActorCritic(0.1), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.0250
    """

    def fitness(self, x: Vector, f: Vector, log_x: Vector) -> Vector:
        return self.learning_rate / self.temperature * f


class Sarsa(_TemporalDifference):
    """`x′ ∝ x exp(α (Q / τ − ln x))`, with `Q` as in `ActorCritic`. Time counts steps.

    Args:
        learning_rate: α.
        temperature: τ.
        discount: γ, by default the game's.

    Examples:
        >>> model, point = jm.dynamics.Sarsa(0.1), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.0250
    """

    def fitness(self, x: Vector, f: Vector, log_x: Vector) -> Vector:
        return self.learning_rate * (f / self.temperature - log_x)
