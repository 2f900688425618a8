"""One step of real play: what the learners see and learn, whether the actions are drawn or replayed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.arrays import compensated_add
from jaxmal.core.tables import row, where
from jaxmal.games.base import Policy
from jaxmal.games.sampling import payoffs_against
from jaxmal.learners.base import DelayedLearner, Transition, Visit
from jaxmal.learners.exploration import Greedy
from jaxmal.learners.rule import Memory
from jaxmal.run.play.players import Index, Players, PlayerTables, Seen, tabled
from jaxmal.run.play.random import choose
from jaxmal.run.stepping import apply_change
from jaxmal.run.stopping import greedy_action, greedy_changed
from jaxmal.run.system import Memories, System

_FEW_STATES = 8


def sampling(system: System) -> System:
    return system.with_rules(rule.sampled(system.game) for rule in system.rules)


class Round:
    """One step of one run. Making it lets delayed learners learn and fixes the policies; `finish` takes the outcome."""

    def __init__(self, system: System, players: Players, step: Index) -> None:
        self.system, self.players, self.state, self.step = system.given(players.scheduled), players, players.state, step
        self.upcoming = system.scheduled(step + 1)
        self.seen = players.seen or (self.state,) * len(system.rules)
        self.legal = [self._legal(*pair) for pair in enumerate(self.seen)]
        self.rows = list(players.memories.read(self.seen))
        self.before = tuple(self.rows)
        for player, rule in enumerate(self.system.rules):
            if isinstance(rule, DelayedLearner):
                visit = Visit(step, players.earned[player], self.legal[player])  # type: ignore[arg-type]
                self._learn(player, rule.arrive(self.rows[player], visit))
        entries = zip(self.system.rules, self.rows, self.legal, strict=True)
        self.policy: Policy = tuple(rule.policy(memory, legal) for rule, memory, legal in entries)

    def draw(self, player: int, uniform: Float[Array, ""]) -> Index:
        rule, legal = self.system.rules[player], self.legal[player]
        # The shortcut knows only of games in which all actions are legal.
        shortcut = (
            None
            if getattr(self.system.game, "legal", None)
            else rule.draw(self.players.here[player], len(legal), uniform)
        )
        if shortcut is None:
            return choose(self.policy[player], uniform)
        action, holds = shortcut

        def in_full() -> Index:
            return choose(rule.policy(self.players.memories.read(self.seen)[player], legal), uniform)

        return jax.lax.cond(holds, lambda: action, in_full)

    def _legal(self, player: int, state: Index) -> Array:
        return row(self.system.game.legal_actions(player), state)

    def _learn(self, player: int, change: Memory) -> None:
        old, learns = self.rows[player], self.system.learns(player)
        new = apply_change(old, change)
        self.rows[player] = new if learns.all() else where(row(jnp.asarray(learns), self.seen[player]), new, old)

    def finish(
        self,
        actions: tuple[Index, ...],
        rewards: tuple[Array, ...],
        following: Index,
        seen: Seen,
        randoms: list[Array] | None = None,
        watch: bool = False,
    ) -> tuple[Players, Array | None]:
        """`seen` is what the players see of the `following` state. With `watch` it tells if a greedy action changed."""
        game, rules, players = self.system.game, self.system.rules, self.players
        ahead, summed_up = players.memories.read(seen), players.summaries.read(seen)
        transitions = [
            Transition(
                state=self.seen[player],
                action=actions[player],
                reward=rewards[player],
                policy=self.policy[player],
                legal=self.legal[player],
                payoffs=payoffs_against(game, player, self.state, actions),
                actions=actions,
                next_state=seen[player],
                next_memory=ahead[player],
                next_legal=self._legal(player, seen[player]),
                step=self.step,
                next_summary=summed_up[player],
                random=randoms and randoms[player],
            )
            for player in range(len(rules))
        ]
        memories, rows = self._updated(transitions)
        new = tuple(rule.summary(*pair) for rule, *pair in zip(rules, rows, self.legal, strict=True))
        quadruples = zip(self.seen, seen, new, summed_up, strict=True)
        here = tuple(where(now == then, *pair) for now, then, *pair in quadruples) if game.has_states else new
        pairs = zip(players.earned, rewards, strict=True)
        earned = tuple(
            None if total is None else jnp.stack(compensated_add(total[0], total[1], reward)) for total, reward in pairs
        )
        summaries = players.summaries.write(self.seen, new)
        after = Players(following, players.seen and seen, memories, summaries, here, earned, self.upcoming)
        changed = jnp.array([self._changed(k, rows[k], new[k]) for k in range(len(rules))]).any() if watch else None
        for player, (rule, transition) in enumerate(zip(rules, transitions, strict=True)):
            if rule.update_all:
                update = functools.partial(self._with_all_updated, player, transition, seen)
                due = rule.updates_all_now(transition)
                after, changed = jax.lax.cond(due, update, lambda *same: same, after, changed)
        return after, changed

    def _changed(self, player: int, memory: Memory, summary: Any) -> Array:
        if isinstance(summary, Greedy):
            return summary.action != self.players.here[player].action
        old, new = (
            greedy_action(self.system.rules[player], each, self.legal[player]) for each in (self.before[player], memory)
        )
        return old != new

    def _updated(self, transitions: list[Transition]) -> tuple[PlayerTables, Memories]:
        """All memories, and those of this state. In a large table, one entry is written faster than its row."""
        table, *others = self.players.memories.parts
        pairs = list(enumerate(zip(self.system.rules, transitions, strict=True)))
        single = all(rule.change_of_taken and self.system.learns(player).all() for player, (rule, _) in pairs)
        if single and not others and self.system.game.num_states > _FEW_STATES and len(table.types) == len(pairs):
            for player, (rule, seen) in pairs:
                change = functools.partial(rule.change_of_taken, transition=seen)
                table = table.changed(self.seen[0], player, seen.action, change)
            return PlayerTables((table,)), table.read(self.seen[0])
        for player, (rule, seen) in pairs:
            self._learn(player, rule.update(self.rows[player], seen))
        return self.players.memories.write(self.seen, tuple(self.rows)), tuple(self.rows)

    def _with_all_updated(
        self, player: int, transition: Transition, seen: Seen, players: Players, changed: Array | None
    ) -> tuple[Players, Array | None]:
        old = players.memories.whole()
        own = apply_change(old[player], self.system.rules[player].update_all(old[player], transition))
        own = self.system.where_learning(player, own, old[player])
        memories, summaries = tabled(self.system, new := (*old[:player], own, *old[player + 1 :]))
        changed = None if changed is None else changed | greedy_changed(self.system, old, new)
        return players._replace(memories=memories, summaries=summaries, here=summaries.read(seen)), changed
