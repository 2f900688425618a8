"""One step of real play: what the learners see and learn, whether the actions are drawn or replayed."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmal.core.arrays import compensated_add
from jaxmal.core.tables import Table, entry, row, where
from jaxmal.games.base import Game, Policy
from jaxmal.learners.base import DelayedLearner, Transition, Visit
from jaxmal.learners.rule import Memory
from jaxmal.run.starts import Start, resumed
from jaxmal.run.stepping import apply_change
from jaxmal.run.team import Memories, Team

Index = Int[Array, ""]


class Players(NamedTuple):
    state: Index
    here: Memories  # Their rows for that state, which were read a step ago.
    table: Table | None  # All rows, if there are several.
    earned: tuple[Float[Array, " 2"] | None, ...]

    @classmethod
    def of(cls, team: Team, start: Start, memories: Memories, state: Index) -> "Players":
        delayed = enumerate(isinstance(rule, DelayedLearner) for rule in team.rules)
        earned = tuple(resumed(team, start, k, "earned", jnp.zeros(2)) if own else None for k, own in delayed)
        if team.game.num_states == 1:
            return cls(jnp.int32(0), jax.tree.map(lambda rows: rows[0], memories), None, earned)
        table = Table.of(memories)
        return cls(state, table.read(state), table, earned)

    def memories(self) -> Memories:
        return jax.tree.map(lambda only: only[None], self.here) if self.table is None else self.table.whole()


def sampling(team: Team) -> Team:
    return team.with_rules(rule.sampled(team.game) for rule in team.rules)


class Round:
    """One step of one run. Making it lets delayed learners learn and fixes the policies; `finish` takes the outcome."""

    def __init__(self, team: Team, players: Players, step: Index) -> None:
        self.team, self.players, self.state, self.step = team.at(step), players, players.state, step
        self.legal = [self._legal(player, self.state) for player in range(len(team.rules))]
        self.rows = list(players.here)
        for player, rule in enumerate(self.team.rules):
            if isinstance(rule, DelayedLearner):
                visit = Visit(step, players.earned[player], self.legal[player])  # type: ignore[arg-type]
                self._learn(player, rule.arrive(self.rows[player], visit))
        entries = zip(self.team.rules, self.rows, self.legal, strict=True)
        self.policy: Policy = tuple(rule.policy(memory, legal) for rule, memory, legal in entries)

    def _legal(self, player: int, state: Index) -> Array:
        return row(self.team.game.legal_actions(player), state)

    def _learn(self, player: int, change: Memory) -> None:
        old, learns = self.rows[player], self.team.learns(player)
        new = apply_change(old, change)
        self.rows[player] = new if learns.all() else where(row(jnp.asarray(learns), self.state), new, old)

    def finish(self, actions: tuple[Index, ...], rewards: tuple[Array, ...], following: Index) -> Players:
        game, table = self.team.game, self.players.table
        ahead: Any = self.players.here if table is None else table.read(following)
        for player, rule in enumerate(self.team.rules):
            transition = Transition(
                state=self.state,
                action=actions[player],
                reward=rewards[player],
                policy=self.policy[player],
                legal=self.legal[player],
                payoffs=_payoffs(game, player, self.state, actions),
                actions=actions,
                next_state=following,
                next_memory=ahead[player],
                next_legal=self._legal(player, following),
                step=self.step,
            )
            self._learn(player, rule.update(self.rows[player], transition))

        rows, pairs = tuple(self.rows), zip(self.players.earned, rewards, strict=True)
        earned = tuple(None if total is None else jnp.stack(compensated_add(*total, reward)) for total, reward in pairs)
        if table is None:
            return Players(self.state, rows, None, earned)
        return Players(following, where(following == self.state, rows, ahead), table.write(self.state, rows), earned)


def _payoffs(game: Game, player: int, state: Index, actions: tuple[Index, ...]) -> Float[Array, " actions"]:
    return entry(
        jnp.moveaxis(game.stage_rewards(player), 1 + player, -1), (state, *actions[:player], *actions[player + 1 :])
    )
