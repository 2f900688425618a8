"""The replicator equation, on the payoffs of a normal form or of a Markov game's states."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.arrays import expectation
from jaxmal.core.checks import Requirement, within
from jaxmal.dynamics.base import Dynamics, Model, Selection, Vector, of_averages
from jaxmal.games.base import Game
from jaxmal.games.chains import restart_rate
from jaxmal.games.play import Play
from jaxmal.learners.rule import Legal, Memory, Parameter


class StateGameReplicator(Selection):
    """`ẋ[s] = x[s] (f − x[s]·f)`, with `f` from the state game `J[s]` as it changes with the other states' policies.

    Args:
        frozen: the states in which it does not learn.

    Examples:
        >>> model, point = jm.dynamics.StateGameReplicator(), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.2500
    """

    shift_invariant: ClassVar[bool] = True

    def fitness(self, x: Vector, f: Vector, log_x: Vector) -> Vector:
        return f

    def discount_in(self, game: Game, player: int) -> None:
        return None

    def factors(self, memory: Memory, play: Play, player: int, time: Array) -> tuple[Memory, Memory]:
        return of_averages(play.stationary, self.motion(memory, play, player, time), by_visit=False)


class Replicator(StateGameReplicator):
    """`ẋ = x (f − x·f) + μ (1 / n − x)`, where `f` is each of the n actions' expected payoff.

    Args:
        mutation: μ, the rate at which a member takes a random action. Payoffs may be negative.

    Examples:
        >>> print(jm.vector_field(jm.dynamics.Replicator(mutation=0.2), jm.games.stag_hunt(), ([1, 0], [1, 0]))[0])
        [-0.1  0.1]
    """

    mutation: Parameter = eqx.field(default=None, kw_only=True)

    def requirements(self) -> Iterator[Requirement]:
        if self.mutation is not None:
            yield within("mutation", self.mutation, 0, float("inf"))

    def in_continuous_time(self) -> Model:
        return self if self.mutation is None else _Mutating(self)

    def game_requirements(self, game: Game, player: int) -> Iterable[Requirement]:
        if game.num_states > 1:
            raise ValueError(
                f"Replicator needs a game of one state, but this one has {game.num_states}. Choose an extension: "
                "PiecewiseReplicator, StateGameReplicator, StateCoupledReplicator or MeanField(Automata(...))."
            )
        return ()


class _Mutating(Dynamics):
    """Mutation revives unused actions, which logarithms cannot."""

    selection: Replicator

    shift_invariant: ClassVar[bool] = True
    tracks_small_values: ClassVar[bool] = True

    def game_requirements(self, game: Game, player: int) -> Iterable[Requirement]:
        return self.selection.game_requirements(game, player)

    def velocity(self, x: Vector, f: Vector, legal: Legal) -> Vector:
        fitness = self.selection.fitness(x, f, jnp.log(jnp.maximum(x, jnp.finfo(x.dtype).tiny)))
        return x * (fitness - expectation(x, fitness)) + self.selection.mutation * (legal / legal.sum() - x)


class DiscreteReplicator(Selection):
    """`x′ = x f / x·f`: generations that do not overlap, for payoffs of at least 0.

    `solve` gives its differential equation, `ẋ = x (f / x·f − 1)`.

    Examples:
        >>> model, start = jm.dynamics.DiscreteReplicator(), ([0.3, 0.7], [1, 0])
        >>> print(f"{jm.iterate(model, jm.games.stag_hunt(), start, 1).final.policy[0][0]:.3f}")
        0.364
    """

    has_difference_equation: ClassVar[bool] = True
    discrete: ClassVar[bool] = True

    def game_requirements(self, game: Game, player: int) -> Iterator[Requirement]:
        need = "DiscreteReplicator takes payoffs as numbers of offspring; add a constant, so that none is negative"
        yield game.rewards_within(player, 0, float("inf"), need)

    def fitness(self, x: Vector, f: Vector, log_x: Vector) -> Vector:
        return jnp.log(jnp.maximum(f, jnp.finfo(f.dtype).tiny))

    def in_continuous_time(self) -> Model:
        return _Adjusted(frozen=self.frozen)


class _Adjusted(DiscreteReplicator):
    def fitness(self, x: Vector, f: Vector, log_x: Vector) -> Vector:
        return f / jnp.maximum(expectation(x, f), restart_rate(f))


class StateCoupledReplicator(StateGameReplicator):
    """`ẋ[s] = π[s] x[s] (f − x[s]·f)`, with `f` from the state game (Hennes, Tuyls and Rauterberg, 2009).

    Args:
        frozen: the states in which it does not learn.

    Examples:
        >>> model, point = jm.dynamics.StateCoupledReplicator(), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.2500
    """

    def payoffs(self, play: Play, player: int) -> Float[Array, "states actions"]:
        return play.stationary[:, None] * super().payoffs(play, player)

    def factors(self, memory: Memory, play: Play, player: int, time: Array) -> tuple[Memory, Memory]:
        return of_averages(play.stationary, self.motion(memory, play, player, time), by_visit=True)
