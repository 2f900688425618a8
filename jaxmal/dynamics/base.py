"""The base classes of deterministic models."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.arrays import Logits, expectation, quotient
from jaxmal.games.base import Game
from jaxmal.games.chains import restart_rate
from jaxmal.games.play import Play
from jaxmal.learners.rule import Legal, Memory, Rule

Vector = Float[Array, " actions"]


class Model(Rule):
    """Anything that `solve` accepts: a memory per state, and its rate of change."""

    # Whether adding `motion` to the memory, once per step, is a model in its own right.
    has_difference_equation: ClassVar[bool] = False
    # Whether that map is the model's definition, so that analyses study it and not the flow.
    discrete: ClassVar[bool] = False
    # Whether the motion jumps. If it is also `continuous`, the derivatives of `solve` know how to follow it.
    jumps: ClassVar[bool] = False
    # Whether adding a constant to the payoffs changes nothing, which lets `solve` centre them.
    shift_invariant: ClassVar[bool] = False

    @property
    def slides(self) -> bool:
        """Whether paths can slide along a jump of the field, so that `solve` has to take fixed steps."""
        return self.switches

    @abc.abstractmethod
    def motion(self, memory: Memory, play: Play, player: int, time: Array) -> Memory:
        """The memory's rate of change, in all states."""

    def factors(self, memory: Memory, play: Play, player: int, time: Array) -> tuple[Memory, Memory]:
        """The motion as a product: how often each entry is updated, and its mean change when it is.

        The first can be tiny, so analyses look for rest in the second.
        """
        motion = self.motion(memory, play, player, time)
        return jax.tree.map(jnp.ones_like, motion), motion

    def in_continuous_time(self) -> "Model":
        """The model in the coordinates that `solve` should integrate."""
        return self

    def prepare(self, game: Game, earlier: Sequence["Model"]) -> "Model":
        """The model with whatever it computes once for a game, or takes over from the `earlier` players' models."""
        return self

    def sample_calls(self, game: Game, player: int, step: Array) -> list[Any]:
        results = super().sample_calls(game, player, step)
        return [*results, self.settle(results[0])]

    def settle(self, memory: Memory) -> Memory:
        """The memory after a solver's step, for a model that has to be put back on the simplex."""
        return memory

    def payoffs(self, play: Play, player: int) -> Float[Array, "states actions"]:
        """`f`: each action's expected payoff.

        With several states that is its Q-value if the game discounts, and otherwise its payoff in the state game.
        """
        if not play.game.has_table:
            return play.expected_rewards(player)
        if play.game.hides_state and (discount := self.discount_in(play.game, player)) is not None:
            return play.observed_q_values(player, discount)
        return play.average(self.payoff_tables(play, player), player)

    def discount_in(self, game: Game, player: int) -> Any:
        return game.discount_of(player)

    def payoff_tables(self, play: Play, player: int) -> Float[Array, "states *actions"]:
        play.game.require_states(f"The state games or joint payoffs that {type(self).__name__} needs here")
        discount = self.discount_in(play.game, player)
        if play.game.num_states == 1 or discount is None:
            return play.state_games[player]
        return play.joint_q_values(player, discount)


def of_averages(visits: Float[Array, " states"], motion: Logits, by_visit: bool) -> tuple[Logits, Logits]:
    """The `factors` of a motion that follows average rewards, on every step or only on visits to a state.

    A rare state's actions change those rewards little. Taking all of that factor out would magnify their rounding.
    """
    share = visits[:, None]
    # A state that only restarts lead to is never visited.
    factor = jnp.sqrt(share + 1e-6) * (jnp.where(share > restart_rate(share) ** 0.6, share, 1) if by_visit else 1)
    return Logits(jnp.broadcast_to(factor, motion.log.shape)), Logits(quotient(motion.log, factor))


class Dynamics(Model):
    """A flow on the simplex: define `velocity`.

    Args:
        frozen: the states in which it does not learn.

    Examples:
        >>> class Drift(jm.dynamics.Dynamics):
        ...     def velocity(self, x, f, legal):
        ...         return f / f.sum() - x
        >>> model, point = Drift(), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.0714
    """

    @abc.abstractmethod
    def velocity(self, x: Vector, f: Vector, legal: Legal) -> Vector:
        """`ẋ` in one state, from the policy `x` and each action's payoff `f`."""

    def sample_calls(self, game: Game, player: int, step: Array) -> list[Any]:
        results = super().sample_calls(game, player, step)
        return [*results, self.velocity(results[1], jnp.ones_like(results[1]), game.legal_actions(player)[0])]

    def motion(self, memory: Memory, play: Play, player: int, time: Array) -> Memory:
        return jax.vmap(self.velocity)(play.policy[player], self.payoffs(play, player), play.game.legal_actions(player))


class InLogs(Model):
    """A model whose memory is the policy's logarithm, so that it can come back from however close to a face."""

    def init(self, start: Vector) -> Memory:
        return Logits.of(start)

    def policy(self, memory: Memory, legal: Legal) -> Vector:
        return memory.policy


class Selection(InLogs):
    """A flow `ẋ = x (g − x·g)`: define the fitness `g`. It is solved in log coordinates, and zeros stay zero.

    Args:
        frozen: the states in which it does not learn.

    Examples:
        >>> class Cautious(jm.dynamics.Selection):
        ...     def fitness(self, x, f, log_x):
        ...         return f / 2
        >>> model, point = Cautious(), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.1250
    """

    @abc.abstractmethod
    def fitness(self, x: Vector, f: Vector, log_x: Vector) -> Vector:
        """`g` in one state. `log_x` is `ln x` up to a constant, and finite even where `x` is 0."""

    def sample_calls(self, game: Game, player: int, step: Array) -> list[Any]:
        results = super().sample_calls(game, player, step)
        return [*results, self.fitness(results[1], jnp.ones_like(results[1]), jnp.zeros_like(results[1]))]

    def motion(self, memory: Memory, play: Play, player: int, time: Array) -> Memory:
        x = play.policy[player]
        fitness = jax.vmap(self.fitness)(x, self.payoffs(play, player), memory.log)
        return Logits(jnp.asarray(fitness - expectation(x, fitness)))
