"""One step of real play in a game without a table. It has one state, and all rows of its policies act at once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmal.core.arrays import compensated_add
from jaxmal.core.tables import where
from jaxmal.games.cases import joint_action
from jaxmal.games.policies import as_users_see, with_state_axis
from jaxmal.learners.base import DelayedLearner, Learner, Transition, Visit
from jaxmal.learners.rule import Memory, over_rows
from jaxmal.run.play.players import Index
from jaxmal.run.play.random import Generator, choose, uniform_array
from jaxmal.run.starts import Start, resumed
from jaxmal.run.stepping import apply_change
from jaxmal.run.team import Memories, Team


class Rows(NamedTuple):
    """What the players carry from one step to the next."""

    memories: Memories
    earned: tuple[Array | None, ...]

    @classmethod
    def of(cls, team: Team, start: Start, memories: Memories) -> "Rows":
        fresh = [jnp.zeros((team.game.table_shape(k)[0], 2)) for k in range(len(memories))]
        delayed = enumerate(isinstance(rule, DelayedLearner) for rule in team.rules)
        return cls(memories, tuple(resumed(team, start, k, "earned", fresh[k]) if own else None for k, own in delayed))

    @property
    def state(self) -> Index:
        return jnp.int32(0)

    @property
    def seen(self) -> None:
        return None

    def whole(self) -> Memories:
        return self.memories


def play_together(team: Team, rows: Rows, generator: Generator, step: Index) -> tuple[Rows, Generator, Any, Any]:
    """Also each row's action and reward."""
    team, game = team.at(step), team.game

    def act(rule: Learner, memory: Memory, earned: Any, legal: Array, drawn: Array) -> tuple[Memory, Array, Index]:
        if isinstance(rule, DelayedLearner):
            memory = apply_change(memory, rule.arrive(memory, Visit(step, earned, legal)))
        return memory, (x := rule.policy(memory, legal)), choose(x, drawn)

    def learn(rule: Learner, memory: Memory, x: Array, action: Index, payoffs: Array, legal: Array, random: Any) -> Any:
        zero, reward, joint = (
            jnp.int32(0),
            jnp.where(jnp.arange(len(x)) == action, payoffs, 0).sum(),
            joint_action(game, ()),
        )
        seen = Transition(zero, action, reward, x, legal, payoffs, joint, zero, memory, legal, step, None, random)
        memory = apply_change(memory, rule.update(memory, seen))
        if rule.update_all:
            table = jax.tree.map(lambda part: part[None], memory)
            table = apply_change(table, rule.update_all(table, seen))
            memory = where(rule.updates_all_now(seen), jax.tree.map(lambda part: part[0], table), memory)
        return memory, reward

    acted = []
    for k, rule in enumerate(team.rules):
        generator, drawn = uniform_array(generator, game.table_shape(k)[0])
        acted.append(over_rows(act, rule, rows.memories[k], rows.earned[k], game.legal_actions(k), drawn))
    _, policy, actions = zip(*acted, strict=True)
    generator, drawn = uniform_array(generator, game.random_numbers)
    own = tuple(each if game.has_rows else each[0] for each in actions)
    payoffs = with_state_axis(game, game.sample_payoffs(as_users_see(game, policy), own, drawn))

    memories, rewards = [], []
    for k, rule in enumerate(team.rules):
        generator, drawn = uniform_array(generator, game.table_shape(k)[0], rule.random_numbers)
        memory, reward = over_rows(learn, rule, *acted[k], payoffs[k], game.legal_actions(k), drawn)
        memories.append(team.where_learning(k, memory, rows.memories[k]))
        rewards.append(reward)
    earned = tuple(
        None if total is None else jnp.stack(compensated_add(*total.T, reward), -1)
        for total, reward in zip(rows.earned, rewards, strict=True)
    )
    return Rows(tuple(memories), earned), generator, jnp.concatenate(actions), jnp.concatenate(rewards)
