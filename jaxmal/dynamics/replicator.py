"""The replicator equation, on the payoffs of a normal form or of a Markov game's states."""

from collections.abc import Iterable
from typing import ClassVar

from jaxtyping import Array, Float

from jaxmal.core.checks import Requirement
from jaxmal.dynamics.base import Selection, Vector, of_averages
from jaxmal.games.base import Game
from jaxmal.games.play import Play
from jaxmal.learners.rule import Memory


class StateGameReplicator(Selection):
    """`ẋ[s] = x[s] (f − x[s]·f)`, with `f` from the state game `J[s]` as it changes with the other states' policies."""

    shift_invariant: ClassVar[bool] = True

    def fitness(self, x: Vector, f: Vector, log_x: Vector) -> Vector:
        return f

    def payoff_tables(self, play: Play, player: int) -> Float[Array, "states *actions"]:
        return play.state_games[player]

    def factors(self, memory: Memory, play: Play, player: int, time: Array) -> tuple[Memory, Memory]:
        return of_averages(play, self.motion(memory, play, player, time), by_visit=False)


class Replicator(StateGameReplicator):
    """`ẋ = x (f − x·f)`, where `f` is each action's expected payoff."""

    def game_requirements(self, game: Game, player: int) -> Iterable[Requirement]:
        if game.num_states > 1:
            raise ValueError(
                f"Replicator needs a game of one state, but this one has {game.num_states}. Choose an extension: "
                "PiecewiseReplicator, StateGameReplicator, StateCoupledReplicator or MeanField(Automata(...))."
            )
        return ()


class StateCoupledReplicator(StateGameReplicator):
    """`ẋ[s] = π[s] x[s] (f − x[s]·f)`, with `f` from the state game (Hennes, Tuyls and Rauterberg, 2009)."""

    def payoffs(self, play: Play, player: int) -> Float[Array, "states actions"]:
        return play.stationary[:, None] * super().payoffs(play, player)

    def factors(self, memory: Memory, play: Play, player: int, time: Array) -> tuple[Memory, Memory]:
        return of_averages(play, self.motion(memory, play, player, time), by_visit=True)
