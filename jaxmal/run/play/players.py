"""All that the players carry from one step of real play to the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmal.core.tables import Table
from jaxmal.games.base import Game
from jaxmal.learners.base import DelayedLearner
from jaxmal.run.starts import Start, resumed
from jaxmal.run.system import Memories, System

Index = Int[Array, ""]
# Each player's observation.
Seen = tuple[Index, ...]


class PlayerTables(NamedTuple):
    """A table per player. If all see the state they share one, so that their rows are fetched in one piece."""

    parts: tuple[Table, ...]

    @classmethod
    def of(cls, game: Game, columns: tuple[Any, ...]) -> "PlayerTables":
        return cls(tuple(Table.of(each) for each in (zip(columns) if game.hides_state else [columns])))

    def whole(self) -> tuple[Any, ...]:
        return sum((part.whole() for part in self.parts), ())

    def read(self, seen: Seen) -> tuple[Any, ...]:
        return sum((part.read(index) for part, index in zip(self.parts, seen, strict=False)), ())

    def write(self, seen: Seen, rows: tuple[Any, ...]) -> "PlayerTables":
        groups = zip(rows) if len(self.parts) > 1 else [rows]
        return PlayerTables(tuple(part.write(*pair) for part, *pair in zip(self.parts, seen, groups, strict=False)))


class Players(NamedTuple):
    state: Index
    seen: Seen | None  # Each player's observation, if the game has them.
    memories: PlayerTables
    summaries: PlayerTables
    here: tuple[Any, ...]  # The summaries of that state, which the next draws wait for.
    earned: tuple[Float[Array, " 2"] | None, ...]
    scheduled: list[Array]  # The schedules' values, which the draws wait for too.

    @classmethod
    def of(cls, system: System, start: Start, memories: Memories, state: Index, seen: Seen, step: Index) -> "Players":
        delayed = enumerate(isinstance(rule, DelayedLearner) for rule in system.rules)
        earned = tuple(resumed(system, start, k, "earned", jnp.zeros(2)) if own else None for k, own in delayed)
        tables, summaries = tabled(system.at(step), memories)
        own = seen if system.game.hides_state else None
        return cls(state, own, tables, summaries, summaries.read(seen), earned, system.scheduled(step))

    def whole(self) -> Memories:
        return self.memories.whole()


def tabled(system: System, memories: Memories) -> tuple[PlayerTables, PlayerTables]:
    """The memories, and their summaries."""
    pairs = enumerate(zip(system.rules, memories, strict=True))
    summaries = tuple(jax.vmap(rule.summary)(rows, system.game.legal_actions(k)) for k, (rule, rows) in pairs)
    return PlayerTables.of(system.game, memories), PlayerTables.of(system.game, summaries)
