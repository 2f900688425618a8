"""Learners that see what each of their actions would have paid. In a Markov game they play each state's stage game."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.arrays import Logits, greedy, normalise
from jaxmal.core.checks import Requirement, within
from jaxmal.learners.base import Learner, Transition
from jaxmal.learners.rule import Assign, Legal, Memory, Parameter


class Hedge(Learner):
    """`x′ ∝ x exp(α u)`, where `u` is each action's payoff. Its mean field is the replicator equation.

    Args:
        learning_rate: α.

    Examples:
        >>> learner, start = jm.learners.Hedge(1.0), ([0.5, 0.5], [1, 0])
        >>> run = jm.simulate(learner, jm.games.stag_hunt(), start, 1, key=jax.random.key(0))
        >>> print(f"{run.final.policy[0][0]:.3f}")
        0.731
    """

    learning_rate: Parameter

    def requirements(self) -> Iterator[Requirement]:
        yield within("learning_rate", self.learning_rate, 0, float("inf"))

    def init(self, start: Float[Array, " actions"]) -> Memory:
        return Logits.of(start)

    def policy(self, memory: Memory, legal: Legal) -> Float[Array, " actions"]:
        return memory.policy

    def update(self, memory: Memory, transition: Transition) -> Memory:
        # Subtracting the mean payoff changes no policy, and keeps the leading logit near 0.
        return Logits(self.learning_rate * (transition.payoffs - (transition.policy * transition.payoffs).sum()))


class _Recalled(NamedTuple):
    logits: Logits
    last: Any


class OptimisticHedge(Learner):
    """`x′ ∝ x exp(α (2 u − u_last))`: Hedge that counts the latest payoffs twice. The first `u_last` is 0.

    Under `iterate`, its mean field converges in zero-sum games, where Hedge's spirals out.

    Args:
        learning_rate: α.

    Examples:
        >>> model, start = jm.dynamics.MeanField(jm.learners.OptimisticHedge(0.2)), ([0.9, 0.1], [0.5, 0.5])
        >>> print(jm.iterate(model, jm.games.matching_pennies(), start, 5000).final.policy[0].round(3))
        [0.5 0.5]
    """

    learning_rate: Parameter

    def requirements(self) -> Iterator[Requirement]:
        yield within("learning_rate", self.learning_rate, 0, float("inf"))

    def init(self, start: Float[Array, " actions"]) -> Memory:
        return _Recalled(Logits.of(start), jnp.zeros_like(start))

    def policy(self, memory: Memory, legal: Legal) -> Float[Array, " actions"]:
        return memory.logits.policy

    def update(self, memory: Memory, transition: Transition) -> Memory:
        hoped = 2 * transition.payoffs - memory.last
        change = self.learning_rate * (hoped - (transition.policy * hoped).sum())
        return _Recalled(Logits(change), Assign(transition.payoffs))


class _Tally(NamedTuple):
    start: Any
    regrets: Any  # Σ (u − r), by action.


class _Tallying(Learner):
    no_mean_field: ClassVar[str] = "it has no learning rate, and its steps shrink as its history grows"

    def init(self, start: Float[Array, " actions"]) -> Memory:
        return _Tally(start, jnp.zeros_like(start))

    def update(self, memory: Memory, transition: Transition) -> Memory:
        return _Tally(None, jnp.where(transition.legal, transition.payoffs - transition.reward, 0))


class FictitiousPlay(_Tallying):
    """`x = argmax Σ u`: a best reply to the others' past joint actions, with ties shared.

    The start is played while all actions have paid the same.

    Args:
        frozen: the states in which it does not learn.

    Examples:
        >>> learner, start = jm.learners.FictitiousPlay(), ([0.5, 0.5], [1, 0])
        >>> run = jm.simulate(learner, jm.games.stag_hunt(), start, 1, key=jax.random.key(0))
        >>> print(f"{run.final.policy[0][0]:.3f}")
        1.000
    """

    def policy(self, memory: Memory, legal: Legal) -> Float[Array, " actions"]:
        return jnp.where((memory.regrets != 0).any(), greedy(memory.regrets, legal), memory.start)


class RegretMatching(_Tallying):
    """`x ∝ max(Σ (u − r), 0)`: each action in proportion to the regret of not having played it.

    The start is played while no regret is positive.

    Args:
        frozen: the states in which it does not learn.

    Examples:
        >>> learner, start = jm.learners.RegretMatching(), ([0, 1], [1, 0])
        >>> run = jm.simulate(learner, jm.games.stag_hunt(), start, 1, key=jax.random.key(0))
        >>> print(f"{run.final.policy[0][0]:.3f}")
        1.000
    """

    def policy(self, memory: Memory, legal: Legal) -> Float[Array, " actions"]:
        regrets = legal * jnp.maximum(memory.regrets, 0)
        return normalise(jnp.where(regrets.sum() > 0, regrets, memory.start))
