"""One step of real play: what the learners see and learn, whether the actions are drawn or replayed."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmal.core.arrays import compensated_add
from jaxmal.core.tables import Table, entry, row, where
from jaxmal.games.base import Game, Policy
from jaxmal.learners.base import DelayedLearner, Transition, Visit
from jaxmal.learners.rule import Memory
from jaxmal.run.play.random import choose
from jaxmal.run.starts import Start, resumed
from jaxmal.run.stepping import apply_change
from jaxmal.run.team import Memories, Team

Index = Int[Array, ""]
_FEW_STATES = 8


class Players(NamedTuple):
    state: Index
    memories: Table
    summaries: Table
    here: tuple[Any, ...]  # The summaries of that state, which the next draws wait for.
    earned: tuple[Float[Array, " 2"] | None, ...]
    scheduled: list[Array]  # The schedules' values, which the draws wait for too.

    @classmethod
    def of(cls, team: Team, start: Start, memories: Memories, state: Index, step: Index) -> "Players":
        delayed = enumerate(isinstance(rule, DelayedLearner) for rule in team.rules)
        earned = tuple(resumed(team, start, k, "earned", jnp.zeros(2)) if own else None for k, own in delayed)
        pairs = enumerate(zip(team.at(step).rules, memories, strict=True))
        summaries = Table.of(
            tuple(jax.vmap(rule.summary)(rows, team.game.legal_actions(k)) for k, (rule, rows) in pairs)
        )
        return cls(state, Table.of(memories), summaries, summaries.read(state), earned, team.scheduled(step))


def sampling(team: Team) -> Team:
    return team.with_rules(rule.sampled(team.game) for rule in team.rules)


class Round:
    """One step of one run. Making it lets delayed learners learn and fixes the policies; `finish` takes the outcome."""

    def __init__(self, team: Team, players: Players, step: Index) -> None:
        self.team, self.players, self.state, self.step = team.given(players.scheduled), players, players.state, step
        self.upcoming = team.scheduled(step + 1)
        self.legal = [self._legal(player, self.state) for player in range(len(team.rules))]
        self.rows = list(players.memories.read(self.state))
        for player, rule in enumerate(self.team.rules):
            if isinstance(rule, DelayedLearner):
                visit = Visit(step, players.earned[player], self.legal[player])  # type: ignore[arg-type]
                self._learn(player, rule.arrive(self.rows[player], visit))
        entries = zip(self.team.rules, self.rows, self.legal, strict=True)
        self.policy: Policy = tuple(rule.policy(memory, legal) for rule, memory, legal in entries)

    def draw(self, player: int, uniform: Float[Array, ""]) -> Index:
        rule, legal = self.team.rules[player], self.legal[player]
        # The shortcut knows only of games in which all actions are legal.
        shortcut = (
            None
            if getattr(self.team.game, "legal", None)
            else rule.draw(self.players.here[player], len(legal), uniform)
        )
        if shortcut is None:
            return choose(self.policy[player], uniform)
        action, holds = shortcut

        def in_full() -> Index:
            return choose(rule.policy(self.players.memories.read(self.state)[player], legal), uniform)

        return jax.lax.cond(holds, lambda: action, in_full)

    def _legal(self, player: int, state: Index) -> Array:
        return row(self.team.game.legal_actions(player), state)

    def _learn(self, player: int, change: Memory) -> None:
        old, learns = self.rows[player], self.team.learns(player)
        new = apply_change(old, change)
        self.rows[player] = new if learns.all() else where(row(jnp.asarray(learns), self.state), new, old)

    def finish(self, actions: tuple[Index, ...], rewards: tuple[Array, ...], following: Index) -> Players:
        game, rules, (_, memories, summaries, _, earned, _) = self.team.game, self.team.rules, self.players
        ahead, summed_up = memories.read(following), summaries.read(following)
        transitions = [
            Transition(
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
                next_summary=summed_up[player],
            )
            for player in range(len(rules))
        ]
        memories, rows = self._updated(transitions)
        new = tuple(rule.summary(*pair) for rule, *pair in zip(rules, rows, self.legal, strict=True))
        here = where(following == self.state, new, summed_up) if game.num_states > 1 else new
        pairs = zip(earned, rewards, strict=True)
        earned = tuple(
            None if total is None else jnp.stack(compensated_add(total[0], total[1], reward)) for total, reward in pairs
        )
        return Players(following, memories, summaries.write(self.state, new), here, earned, self.upcoming)

    def _updated(self, transitions: list[Transition]) -> tuple[Table, Memories]:
        """All memories, and those of this state. In a large table, one entry is written faster than its row."""
        memories, pairs = self.players.memories, list(enumerate(zip(self.team.rules, transitions, strict=True)))
        single = all(rule.change_of_taken and self.team.learns(player).all() for player, (rule, _) in pairs)
        if single and self.team.game.num_states > _FEW_STATES and len(memories.types) == len(pairs):
            for player, (rule, seen) in pairs:
                memories = memories.changed(
                    self.state, player, seen.action, functools.partial(rule.change_of_taken, transition=seen)
                )
            return memories, memories.read(self.state)
        for player, (rule, seen) in pairs:
            self._learn(player, rule.update(self.rows[player], seen))
        return memories.write(self.state, tuple(self.rows)), tuple(self.rows)


def _payoffs(game: Game, player: int, state: Index, actions: tuple[Index, ...]) -> Float[Array, " actions"]:
    return entry(
        jnp.moveaxis(game.stage_rewards(player), 1 + player, -1), (state, *actions[:player], *actions[player + 1 :])
    )
