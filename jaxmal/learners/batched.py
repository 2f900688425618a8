"""Learning in batches."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.axes import replace
from jaxmal.core.checks import Requirement, whole_number
from jaxmal.games.base import Game
from jaxmal.games.cases import Feedback
from jaxmal.games.play import Play
from jaxmal.learners.base import DelayedLearner, Learner, Transition
from jaxmal.learners.rule import Assign, Legal, Memory, Parameter, is_change, same_as


class _Wrapper(Learner):
    """It is to the library what its `learner` is."""

    learner: Learner

    keeps_q = same_as("learner.keeps_q")
    random_numbers = same_as("learner.random_numbers")

    def game_requirements(self, game: Game, player: int) -> Iterable[Requirement]:
        return self.learner.game_requirements(game, player)

    def bind(self, game: Game, player: int) -> Learner:
        return replace(self, learner=self.learner.bind(game, player))


class Batched(_Wrapper):
    """`Δm = Σ update(m, transition) / size`, once every `size` steps, during which `m` and so the policy stay fixed.

    Args:
        learner: any that learns at once, in the state that it is in. Its mean field runs `size` times as slowly.
        size: the steps in a batch, whichever states they are played in.

    Examples:
        >>> learner, start = jm.learners.Batched(jm.learners.Hedge(1.0), 3), ([0.5, 0.5], [1, 0])
        >>> print(jm.simulate(learner, jm.games.stag_hunt(), start, 3, key=jax.random.key(0)).policy[0][:, 0] > 0.5)
        [False False False  True]
    """

    size: Parameter

    def requirements(self) -> Iterator[Requirement]:
        if not isinstance(self.learner, Learner):
            raise TypeError(f"Batched needs a learner, but got a {type(self.learner).__name__}.")
        yield whole_number("size", self.size)

    def game_requirements(self, game: Game, player: int) -> Iterable[Requirement]:
        if isinstance(own := self.learner.sampled(game), DelayedLearner) or own.update_all:
            name = type(self.learner).__name__
            raise ValueError(
                f"{name} also learns from later steps in this game, so its updates have no mean in a batch."
            )
        return super().game_requirements(game, player)

    no_mean_field = same_as("learner.no_mean_field")
    continuous = same_as("learner.continuous")
    multiplicative = same_as("learner.multiplicative")
    tracks_small_values = same_as("learner.tracks_small_values")

    @property
    def declared_rate(self) -> Parameter | None:
        return None if self.learner.declared_rate is None else self.learner.declared_rate / self.size

    def init(self, start: Float[Array, " actions"]) -> Memory:
        return self.learner.init(start)

    def policy(self, memory: Memory, legal: Legal) -> Float[Array, " actions"]:
        return self.learner.policy(memory, legal)

    def q_values(self, memory: Memory) -> Float[Array, " actions"]:
        return self.learner.q_values(memory)

    def update(self, memory: Memory, transition: Transition) -> Memory:
        """One step's share of its batch's change."""

        def share(change: Any, old: Array) -> Array | None:
            if change is None:
                return None
            if not jnp.issubdtype(jnp.result_type(change.value if is_change(change) else change), jnp.floating):
                raise TypeError(
                    f"{type(self.learner).__name__} counts in whole numbers, which have no mean in a batch."
                )
            return (change.value - old if is_change(change) else change) / self.size

        return jax.tree.map(share, self.learner.update(memory, transition), memory, is_leaf=is_change)

    def mean_feedback(self, play: Play, player: int) -> Feedback:
        return self.learner.mean_feedback(play, player)

    def sampled(self, game: Game) -> Learner:
        return _Gathering(self)


class _Gathered(NamedTuple):
    memory: Any
    pending: Any


class _Gathering(_Wrapper):
    learner: Batched

    def init(self, start: Float[Array, " actions"]) -> Memory:
        memory = self.learner.init(start)
        return _Gathered(memory, jax.tree.map(jnp.zeros_like, memory))

    def policy(self, memory: Memory, legal: Legal) -> Float[Array, " actions"]:
        return self.learner.policy(memory.memory, legal)

    def q_values(self, memory: Memory) -> Float[Array, " actions"]:
        return self.learner.q_values(memory.memory)

    def update(self, memory: Memory, transition: Transition) -> Memory:
        seen = transition._replace(next_memory=transition.next_memory.memory)
        return _Gathered(None, self.learner.update(memory.memory, seen))

    def updates_all_now(self, transition: Transition) -> Array:
        size = self.learner.size.astype(jnp.int32)
        return transition.step % size == size - 1

    def update_all(self, memories: Memory, transition: Transition) -> Memory:  # type: ignore[override]
        return _Gathered(memories.pending, jax.tree.map(lambda part: Assign(0 * part), memories.pending))
