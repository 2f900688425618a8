"""The base class of sampled learning rules."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmal.core.arrays import weighted_sum
from jaxmal.core.axes import overlay
from jaxmal.games.base import Game
from jaxmal.games.cases import Feedback, joint_action
from jaxmal.games.play import Play
from jaxmal.learners.rule import Legal, Memory, Rule, is_change


class Transition(NamedTuple):
    """One step, as one player sees it. In a game with observations, its states are the player's observations.

    Examples:
        >>> print(jm.learners.Transition._fields[:3])
        ('state', 'action', 'reward')
    """

    state: Int[Array, ""]
    action: Int[Array, ""]
    reward: Float[Array, ""]
    policy: Float[Array, " actions"]  # From which the action was drawn.
    legal: Legal
    payoffs: Float[Array, " actions"]  # What each own action would have paid against the others' actions.
    actions: tuple[Int[Array, ""], ...]  # The joint action, in a game that has a table of them.
    next_state: Int[Array, ""]
    next_memory: Memory  # The player's memory for the next state.
    next_legal: Legal
    step: Array  # Steps played before this one.
    next_summary: Any = None  # Of `next_memory`, where it is at hand.
    random: Any = None  # As many uniform numbers in [0, 1) as the learner's `random_numbers` asks for.

    @classmethod
    def example(
        cls, game: Game, player: int, memory: Memory, policy: Array, step: Array, action: Array
    ) -> "Transition":
        """One that stays in the first state, to see what a rule does with it."""
        index, legal = jnp.int32(0), game.legal_actions(player)[0]
        actions = joint_action(game, [action if seat == player else index for seat in range(len(game.seats))])
        return cls(index, action, policy[0], policy, legal, policy, actions, index, memory, legal, step)

    @property
    def chosen(self) -> Float[Array, " actions"]:
        """1 for the action taken and 0 for the others."""
        return jax.nn.one_hot(self.action, len(self.policy), dtype=self.policy.dtype)

    @property
    def others(self) -> Float[Array, " actions"]:
        """Uniform on the other legal actions, or `chosen` if there is none."""
        return uniform_on_others(self.chosen, self.legal)


def uniform_on_others(chosen: Float[Array, " actions"], legal: Legal) -> Float[Array, " actions"]:
    return jnp.where(legal.sum() > 1, legal * (1 - chosen), chosen) / jnp.maximum(legal.sum() - 1, 1)


class Learner(Rule):
    """A sampled rule: define `update`, and `policy` unless the memory is the policy itself.

    Args:
        frozen: the states in which it does not learn.

    Examples:
        >>> class Habit(jm.learners.Learner):
        ...     def update(self, memory, transition):
        ...         return transition.chosen - memory
        >>> run = jm.simulate(Habit(), jm.games.stag_hunt(), ([0.5, 0.5], [1, 0]), 1, key=jax.random.key(0))
        >>> print(run.final.policy[0].max())
        1.0
    """

    # Why the rule has no mean field, if it has none.
    no_mean_field: ClassVar[str] = ""
    # How many the rule gets on each step, in `transition.random`.
    random_numbers: ClassVar[int] = 0
    # A method `(memories, transition)` that gives a change to all states' memories. It is called after `update`.
    update_all: ClassVar[Callable[..., Memory] | None] = None

    @abc.abstractmethod
    def update(self, memory: Memory, transition: Transition) -> Memory:
        """The change to add to this state's memory."""

    def updates_all_now(self, transition: Transition) -> Array | bool:
        """Whether `update_all` is due after this step."""
        return True

    @property
    def multiplicative(self) -> bool:
        """Whether the memory is a policy whose mean change is proportional to each probability.

        The mean field is then solved in log coordinates.
        """
        return False

    def sample_calls(self, game: Game, player: int, step: Array) -> list[Any]:
        memory, policy, *_ = results = super().sample_calls(game, player, step)
        seen = Transition.example(game, player, memory, policy, step, jnp.int32(0))
        seen = seen._replace(random=jnp.zeros(self.random_numbers))
        if self.update_all:
            memories = jax.vmap(self.init)(jnp.ones(game.table_shape(player)))
            results += [self.update_all(memories, seen), self.updates_all_now(seen)]
        return [*results, self.update(memory, seen)]

    @property
    def change_of_taken(self) -> Callable[[Array, Transition], Array] | None:
        """If `update` changes only the entry of the action taken: that change, as a function of the entry."""
        return None

    def summary(self, memory: Memory, legal: Legal) -> Any:
        """A few numbers that follow from a state's memory alone. Sampled play keeps them, to spare reading it all."""
        return None

    def draw(self, summary: Any, count: int, uniform: Float[Array, ""]) -> tuple[Array, Array] | None:
        """A shortcut to the action whose cumulative probability first exceeds `uniform`, and whether it holds."""
        return None

    def sampled(self, game: Game) -> "Learner":
        """The learner that `simulate` runs, if sampled play needs more memory than the mean field."""
        return self

    def mean_feedback(self, play: Play, player: int) -> Feedback:
        """The mean of what `update` receives as its reward, if that is not the step's own reward."""
        return None

    def mean_update(self, memory: Memory, transitions: Transition, chance: Float[Array, "actions outcomes"]) -> Memory:
        """The mean change in one state. `chance` is that of each of the `transitions`, given its own action."""
        changes = jax.vmap(jax.vmap(self.update, (None, 0)), (None, 0))(memory, transitions)
        weights = transitions.policy[0, 0][:, None] * chance

        def mean(change: Memory, old: Array) -> Array | None:
            if change is None:
                return None
            return weighted_sum(weights, change.value - old if is_change(change) else change)

        return jax.tree.map(mean, changes, memory, is_leaf=is_change)

    def rate_and_discount(self, game: Game, player: int) -> tuple[Array, Array]:
        if not self.keeps_q or self.random_numbers:
            return super().rate_and_discount(game, player)
        ones, actions = jnp.ones(count := game.num_actions[player]), jnp.arange(count, dtype=jnp.int32)[:, None]

        def change(own: Array, ahead: Array) -> Array:
            example = functools.partial(Transition.example, game, player, self.init(ahead * ones), ones, jnp.int32(0))
            changes = self.mean_update(self.init(own * ones), jax.vmap(jax.vmap(example))(actions), ones[:, None])
            return self.q_values(overlay(changes, self.init(0 * ones))).mean()

        on_own, on_ahead = jax.jacfwd(change, (0, 1))(0.0, 0.0)
        return jnp.where(on_own < 0, -on_own, 0), jnp.where(on_own < 0, -on_ahead / on_own, 0)


class Visit(NamedTuple):
    """What a player knows on arriving in a state."""

    step: Int[Array, ""]
    earned: Float[Array, " 2"]  # All rewards so far, as the sum of a rounded total and its residual.
    legal: Legal


class DelayedLearner(Learner):
    """A learner that also learns on returning to a state, from what it has earned meanwhile."""

    @abc.abstractmethod
    def arrive(self, memory: Memory, visit: Visit) -> Memory:
        """The change to this state's memory, made before the action is drawn."""

    def sample_calls(self, game: Game, player: int, step: Array) -> list[Any]:
        results = super().sample_calls(game, player, step)
        return [*results, self.arrive(results[0], Visit(step, jnp.zeros(2), game.legal_actions(player)[0]))]


class Fixed(Learner):
    """`x′ = x`: a player who keeps the policy that it starts with. It can also stand in a tuple of dynamics.

    Args:
        frozen: it makes no difference.

    Examples:
        >>> learner, start = jm.learners.Fixed(), ([0.5, 0.5], [1, 0])
        >>> run = jm.simulate(learner, jm.games.stag_hunt(), start, 1, key=jax.random.key(0))
        >>> print(f"{run.final.policy[0][0]:.3f}")
        0.500
    """

    learns: ClassVar[bool] = False

    def update(self, memory: Memory, transition: Transition) -> Memory:
        return 0 * memory
