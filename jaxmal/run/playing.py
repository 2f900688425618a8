"""One step of real play: what the learners see and learn, whether the actions are drawn or replayed."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmal.core.arrays import compensated_add
from jaxmal.games.base import Game, Policy
from jaxmal.learners.base import DelayedLearner, Transition, Visit
from jaxmal.learners.rule import Memory
from jaxmal.run.starts import Start, resumed
from jaxmal.run.stepping import apply_change
from jaxmal.run.tables import Tables, entry, row
from jaxmal.run.team import Team

Index = Int[Array, ""]


class Players(NamedTuple):
    tables: Tables  # The memories, and their residuals.
    earned: tuple[Float[Array, " 2"] | None, ...]


def sampling(team: Team) -> Team:
    return team.with_rules(rule.sampled(team.game) for rule in team.rules)


def earned_so_far(team: Team, start: Start) -> tuple[Any, ...]:
    delayed = [isinstance(rule, DelayedLearner) for rule in team.rules]
    return tuple(resumed(team, start, k, "earned", jnp.zeros(2)) if own else None for k, own in enumerate(delayed))


class Round:
    """One step of one run. Making it lets delayed learners learn and fixes the policies; `finish` takes the outcome."""

    def __init__(self, team: Team, players: Players, state: Index, step: Index) -> None:
        self.team, self.players, self.state, self.step = team.at(step), players, state, step
        self.legal = [self._legal(player, state) for player in range(len(team.rules))]
        self.rows = list(zip(*players.tables.read(state), strict=True))
        for player, rule in enumerate(self.team.rules):
            if isinstance(rule, DelayedLearner):
                visit = Visit(step, players.earned[player], self.legal[player])  # type: ignore[arg-type]
                self._learn(player, rule.arrive(self.rows[player][0], visit))
        entries = zip(self.team.rules, self.rows, self.legal, strict=True)
        self.policy: Policy = tuple(rule.policy(memory, legal) for rule, (memory, _), legal in entries)

    def _legal(self, player: int, state: Index) -> Array:
        legal = self.team.game.legal_actions(player)
        return row(legal, state) if getattr(self.team.game, "legal", None) else jnp.ones(legal.shape[1], bool)

    def _learn(self, player: int, change: Memory) -> None:
        old, learns = self.rows[player], self.team.learns(player)
        new = apply_change(old[0], old[1], change)
        if not learns.all():
            new = jax.tree.map(lambda new, old: jnp.where(row(jnp.asarray(learns), self.state), new, old), new, old)
        self.rows[player] = new

    def finish(self, actions: tuple[Index, ...], outcome: Index, following: Index) -> tuple[Players, list[Array]]:
        """The players after the step, and their rewards."""
        game, rewards, next_memories = self.team.game, [], self.players.tables.read(following)[0]
        for player, rule in enumerate(self.team.rules):
            rewards.append(entry(game.outcome_rewards(player), (self.state, *actions, outcome)))
            transition = Transition(
                state=self.state,
                action=actions[player],
                reward=rewards[player],
                policy=self.policy[player],
                legal=self.legal[player],
                payoffs=_payoffs(game, player, self.state, actions),
                actions=actions,
                next_state=following,
                next_memory=next_memories[player],
                next_legal=self._legal(player, following),
                step=self.step,
            )
            self._learn(player, rule.update(self.rows[player][0], transition))

        tables = self.players.tables.write(self.state, tuple(zip(*self.rows, strict=True)))
        earned = tuple(
            None if total is None else jnp.stack(compensated_add(total[0], total[1], reward))
            for total, reward in zip(self.players.earned, rewards, strict=True)
        )
        return Players(tables, earned), rewards


def _payoffs(game: Game, player: int, state: Index, actions: tuple[Index, ...]) -> Float[Array, " actions"]:
    def of(action: Index) -> Array:
        return entry(game.stage_rewards(player), (state, *actions[:player], action, *actions[player + 1 :]))

    return jax.vmap(of)(jnp.arange(game.num_actions[player], dtype=jnp.int32))
