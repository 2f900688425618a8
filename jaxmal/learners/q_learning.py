"""Learners that move Q-values towards a target."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.arrays import WITHOUT_NAN, expected_maximum
from jaxmal.core.checks import Requirement, on_host, whole_number, within
from jaxmal.learners.base import Learner, Transition
from jaxmal.learners.exploration import Exploration, Greedy
from jaxmal.learners.rule import Assign, Legal, Memory, Parameter


class QLearning(Learner):
    """`ΔQ[a] = α (r + γ max Q′ − Q[a])` for the action taken, where `Q′` belongs to the next state.

    Args:
        learning_rate: α.
        exploration: `EpsilonGreedy` or `Boltzmann`.
        discount: γ, by default the game's.

    Examples:
        >>> learner, start = jm.learners.QLearning(0.5, jm.learners.EpsilonGreedy(0)), [jm.QValues([1, 0])] * 2
        >>> run = jm.simulate(learner, jm.games.stag_hunt(), start, 1, key=jax.random.key(0))
        >>> print(f"{run.final.q[0][0]:.3f}")
        2.500
    """

    learning_rate: Parameter
    exploration: Exploration
    discount: Parameter = eqx.field(default=None, kw_only=True)

    keeps_q: ClassVar[bool] = True

    def requirements(self) -> Iterator[Requirement]:
        if not isinstance(self.exploration, Exploration):
            raise TypeError("exploration needs to be EpsilonGreedy(epsilon) or Boltzmann(temperature).")
        yield within("learning_rate", self.learning_rate, 0, 1)

    def policy(self, memory: Memory, legal: Legal) -> Float[Array, " actions"]:
        return self.exploration.policy(self.q_values(memory), legal)

    def summary(self, memory: Memory, legal: Legal) -> Greedy:
        return Greedy.of(self.q_values(memory), legal)

    def draw(self, summary: Greedy, count: int, uniform: Float[Array, ""]) -> tuple[Array, Array] | None:
        return self.exploration.draw(summary, count, uniform) if type(self).policy is QLearning.policy else None

    def target(self, transition: Transition) -> Float[Array, ""]:
        ahead = transition.next_summary or self.summary(transition.next_memory, transition.next_legal)
        with jax.named_scope(WITHOUT_NAN):  # In a normal form the discount is a constant 0.
            return transition.reward + self.discount * ahead.value

    def _change(self, value: Float[Array, ""], transition: Transition) -> Float[Array, ""]:
        return self.learning_rate * (self.target(transition) - value)

    @property
    def change_of_taken(self) -> Callable[[Array, Transition], Array] | None:
        return self._change if type(self).update is QLearning.update else None

    def update(self, memory: Memory, transition: Transition) -> Memory:
        return jnp.where(transition.chosen > 0, self._change(memory[transition.action], transition), 0)


class ExpectedSarsa(QLearning):
    """`ΔQ[a] = α (r + γ x′·Q′ − Q[a])` for the action taken, where `x′` and `Q′` belong to the next state.

    Args:
        learning_rate: α.
        exploration: `EpsilonGreedy` or `Boltzmann`.
        discount: γ, by default the game's.

    Examples:
        >>> learner, start = jm.learners.ExpectedSarsa(0.5, jm.learners.EpsilonGreedy(0)), [jm.QValues([1, 0])] * 2
        >>> run = jm.simulate(learner, jm.games.stag_hunt(), start, 1, key=jax.random.key(0))
        >>> print(f"{run.final.q[0][0]:.3f}")
        2.500
    """

    def target(self, transition: Transition) -> Float[Array, ""]:
        q = transition.next_memory
        return transition.reward + self.discount * (self.policy(q, transition.next_legal) * q).sum()


class FrequencyAdjustedQ(QLearning):
    """`ΔQ[a] = min(β / x[a], 1) α (r + γ max Q′ − Q[a])`, so that all actions above probability β learn equally fast.

    With `Boltzmann` exploration its mean field is then `BoltzmannQ`, at time α β · step.

    Args:
        learning_rate: α.
        exploration: `EpsilonGreedy` or `Boltzmann`.
        threshold: β.

    Examples:
        >>> learner = jm.learners.FrequencyAdjustedQ(0.5, jm.learners.EpsilonGreedy(0), 0.1)
        >>> start = [jm.QValues([1, 0])] * 2
        >>> run = jm.simulate(learner, jm.games.stag_hunt(), start, 1, key=jax.random.key(0))
        >>> print(f"{run.final.q[0][0]:.3f}")
        1.150
    """

    threshold: Parameter = 0.01

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        threshold = on_host(self.threshold)
        yield Requirement("threshold", threshold, (threshold > 0) & (threshold <= 1), "needs to lie in (0, 1]")

    def update(self, memory: Memory, transition: Transition) -> Memory:
        adjustment = self.threshold / jnp.maximum(transition.policy[transition.action], self.threshold)
        return adjustment * super().update(memory, transition)


class _Collected(NamedTuple):
    q: Any
    best: Any
    count: Any


class LenientQ(QLearning):
    """`ΔQ[a] = α (the best of κ targets − Q[a])`, once the action has been taken κ = `leniency` more times.

    Args:
        learning_rate: α.
        exploration: `EpsilonGreedy` or `Boltzmann`.
        leniency: κ.

    Examples:
        >>> learner, start = jm.learners.LenientQ(0.5, jm.learners.EpsilonGreedy(0), 2), [jm.QValues([1, 0])] * 2
        >>> run = jm.simulate(learner, jm.games.stag_hunt(), start, 1, key=jax.random.key(0))
        >>> print(f"{run.final.q[0][0]:.3f}")
        1.000
    """

    leniency: Parameter = 5

    continuous: ClassVar[bool] = True

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        yield whole_number("leniency", self.leniency)

    def init(self, start: Float[Array, " actions"]) -> Memory:
        return _Collected(start, jnp.zeros_like(start), jnp.zeros(start.shape, jnp.int32))

    def q_values(self, memory: Memory) -> Float[Array, " actions"]:
        return memory.q

    def update(self, memory: Memory, transition: Transition) -> Memory:
        taken, target = transition.chosen > 0, self.target(transition)
        best = jnp.where(taken & ((memory.count == 0) | (target > memory.best)), target, memory.best)
        count = memory.count + taken
        due = count >= self.leniency
        change = jnp.where(due, self.learning_rate * (best - memory.q), 0)
        return _Collected(change, Assign(best), Assign(jnp.where(due, 0, count)))

    def mean_update(self, memory: Memory, transitions: Transition, chance: Float[Array, "actions outcomes"]) -> Memory:
        best = expected_maximum(jax.vmap(jax.vmap(self.target))(transitions), chance, self.leniency)
        return _Collected(self.learning_rate * transitions.policy[0, 0] / self.leniency * (best - memory.q), None, None)
