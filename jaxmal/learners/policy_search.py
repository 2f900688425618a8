"""Learners that move a policy along estimated values."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.arrays import Logits, best_value, greedy, normalise
from jaxmal.core.checks import Requirement, within
from jaxmal.learners.base import Learner, Transition
from jaxmal.learners.rule import Legal, Memory, Parameter


class _Actor(NamedTuple):
    logits: Logits
    value: Any


class SoftmaxPolicyGradient(Learner):
    """`Δθ = α δ (e − x)` and `ΔV = α_v δ`, with `x = softmax(θ)` and `δ = r + γ V′ − V`.

    `e` is the action taken. In a normal form this is REINFORCE with a baseline, and its mean field is `PolicyGradient`.
    `V` starts at 0, and `value_rate` α_v defaults to α.

    Args:
        learning_rate: α.
        value_rate: α_v.
        discount: γ, by default the game's.

    Examples:
        >>> learner, start = jm.learners.SoftmaxPolicyGradient(0.1), ([0.5, 0.5], [1, 0])
        >>> run = jm.simulate(learner, jm.games.stag_hunt(), start, 1, key=jax.random.key(0))
        >>> print(f"{run.final.policy[0][0]:.3f}")
        0.599
    """

    learning_rate: Parameter
    value_rate: Parameter = None
    discount: Parameter = eqx.field(default=None, kw_only=True)

    def requirements(self) -> Iterator[Requirement]:
        yield within("learning_rate", self.learning_rate, 0, 1 if self.value_rate is None else float("inf"))
        if self.value_rate is not None:
            yield within("value_rate", self.value_rate, 0, 1)

    def init(self, start: Float[Array, " actions"]) -> Memory:
        return _Actor(Logits.of(start), jnp.zeros(()))

    def policy(self, memory: Memory, legal: Legal) -> Float[Array, " actions"]:
        return memory.logits.policy

    def update(self, memory: Memory, transition: Transition) -> Memory:
        surprise = transition.reward + self.discount * transition.next_memory.value - memory.value
        value_rate = self.learning_rate if self.value_rate is None else self.value_rate
        return _Actor(
            Logits(self.learning_rate * surprise * (transition.chosen - transition.policy)), value_rate * surprise
        )


class _Climber(NamedTuple):
    x: Any
    q: Any
    mean_x: Any
    visits: Any


class WoLFPHC(Learner):
    """`x` steps by δ towards the greedy action of Q-learning, with δ = `win_rate` if `x·Q > x̄·Q` and else `lose_rate`.

    `x̄` is the mean of the policies so far (Bowling and Veloso, 2002). It starts from a policy, with Q-values of 0.
    To keep exploring, it lowers no probability below `epsilon` / n.

    Args:
        learning_rate: of the Q-values.
        discount: γ, by default the game's.

    Examples:
        >>> learner, start = jm.learners.WoLFPHC(0.1, 0.01, 0.04), ([0.5, 0.5], [1, 0])
        >>> run = jm.simulate(learner, jm.games.stag_hunt(), start, 1, key=jax.random.key(0))
        >>> print(f"{run.final.policy[0][0]:.3f}")
        0.540
    """

    learning_rate: Parameter
    win_rate: Parameter
    lose_rate: Parameter
    epsilon: Parameter = 0.05
    discount: Parameter = eqx.field(default=None, kw_only=True)

    no_mean_field: ClassVar[str] = "the steps of its average policy shrink with the number of visits"

    def requirements(self) -> Iterator[Requirement]:
        return (
            within(name, getattr(self, name), 0, 1) for name in ("learning_rate", "win_rate", "lose_rate", "epsilon")
        )

    def init(self, start: Float[Array, " actions"]) -> Memory:
        return _Climber(start, jnp.zeros_like(start), start, jnp.int32(0))

    def policy(self, memory: Memory, legal: Legal) -> Float[Array, " actions"]:
        return normalise(memory.x)

    def update(self, memory: Memory, transition: Transition) -> Memory:
        x, legal = transition.policy, transition.legal
        target = transition.reward + self.discount * best_value(transition.next_memory.q, transition.next_legal)
        learned = transition.chosen * self.learning_rate * (target - memory.q)
        averaged = (x - memory.mean_x) / (memory.visits + 1)

        q = memory.q + learned
        rate = jnp.where(((x - memory.mean_x - averaged) * q).sum() > 0, self.win_rate, self.lose_rate)
        best = greedy(q, legal)
        taken = jnp.where(
            best > 0, 0, jnp.clip(memory.x - self.epsilon / legal.sum(), 0, rate / jnp.maximum(legal.sum() - 1, 1))
        )
        return _Climber(taken.sum() * best - taken, learned, averaged, jnp.int32(1))
