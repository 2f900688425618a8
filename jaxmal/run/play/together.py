"""One step of real play in a game without a table. It has one state, and all rows of its policies act at once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmal.backend.machine import on_cpu
from jaxmal.core.arrays import compensated_add
from jaxmal.core.axes import overlay
from jaxmal.core.tables import row, where, with_row
from jaxmal.games.base import Game
from jaxmal.games.cases import joint_action
from jaxmal.games.policies import as_users_see
from jaxmal.learners.base import DelayedLearner, Learner, Transition, Visit
from jaxmal.learners.rule import Legal, Memory
from jaxmal.run.play.players import Index
from jaxmal.run.play.random import Generator, choose, uniforms_by_index
from jaxmal.run.starts import Start, resumed
from jaxmal.run.stepping import apply_change
from jaxmal.run.stopping import greedy_action
from jaxmal.run.system import Memories, System


class AllPlayers(NamedTuple):
    """What the players carry from one step to the next."""

    memories: Memories
    earned: tuple[Array | None, ...]

    @classmethod
    def of(cls, system: System, start: Start, memories: Memories) -> "AllPlayers":
        fresh = [jnp.zeros((system.game.table_shape(k)[0], 2)) for k in range(len(memories))]
        delayed = enumerate(isinstance(rule, DelayedLearner) for rule in system.rules)
        return cls(
            memories, tuple(resumed(system, start, k, "earned", fresh[k]) if own else None for k, own in delayed)
        )

    @property
    def state(self) -> Index:
        return jnp.int32(0)

    @property
    def seen(self) -> None:
        return None

    def whole(self) -> Memories:
        return self.memories


class Step(NamedTuple):
    players: AllPlayers
    generator: Generator
    actions: Int[Array, " players"]
    rewards: Float[Array, " players"]
    changed: Bool[Array, ""]  # Whether a greedy action did.


def _for_rows(system: System, player: int, function: Callable[..., Any], memory: Memory) -> tuple[Memory, Any, Array]:
    """`function(rule, memory, legal, index)` gives a row's next memory, or None, and a result.

    A CPU takes the rows in turn, so that their intermediate results do not crowd its cache.
    """
    rule, legal, learns = system.rules[player], system.game.legal_actions(player)[0], system.learns(player)

    def one(index: Index, old: Memory) -> tuple[Memory, Any, Array]:
        new, result = function(own := rule.of_player(index), old, legal, index)
        if new is None:
            return None, result, jnp.array(False)
        new = new if learns.all() else where(row(jnp.asarray(learns), index), new, old)
        return new, result, greedy_action(own, new, legal) != greedy_action(own, old, legal)

    def in_turn(carry: tuple[Memory, Array], index: Index) -> Any:
        new, result, changed = one(index, jax.tree.map(lambda table: row(table, index), carry[0]))
        tables = carry[0] if new is None else jax.tree.map(lambda old, x: with_row(old, index, x), carry[0], new)
        return (tables, carry[1] | changed), result

    indices = jnp.arange(len(learns), dtype=np.int32)
    if on_cpu():
        (new, changed), results = jax.lax.scan(in_turn, (memory, jnp.array(False)), indices)
        return new, results, changed
    new, results, changed = jax.vmap(one)(indices, memory)
    return overlay(new, memory), results, changed.any()


def play_together(system: System, players: AllPlayers, generator: Generator, step: Index) -> Step:
    system, game, memories, changes, acted = system.at(step), system.game, list(players.memories), [], []

    def arrive(earned: Array, rule: DelayedLearner, memory: Memory, legal: Legal, index: Index) -> Any:
        return apply_change(memory, rule.arrive(memory, Visit(step, row(earned, index), legal))), None

    def act(drawn: Any, rule: Learner, memory: Memory, legal: Legal, index: Index) -> Any:
        return None, _draw(rule, memory, legal, drawn(index))

    for k, earned in enumerate(players.earned):
        if earned is not None:
            memories[k], _, changed = _for_rows(system, k, functools.partial(arrive, earned), memories[k])
            changes.append(changed)
        generator, drawn = uniforms_by_index(generator)
        acted.append(_for_rows(system, k, functools.partial(act, drawn), memories[k])[1])
    generator, drawn = uniforms_by_index(generator)
    payoffs_of = (type(game) if on_cpu() else Game).sample_by_row(
        game,
        as_users_see(game, system.policy(tuple(memories))),
        tuple(each if game.has_rows else each[0] for each in acted),
        drawn(jnp.arange(game.random_numbers)),
    )

    def learn(player: int, drawn: Any, rule: Learner, memory: Memory, legal: Legal, index: Index) -> Any:
        action, payoffs, zero = row(acted[player], index), payoffs_of(player, index), jnp.int32(0)
        seen = Transition(
            state=zero,
            action=action,
            reward=row(payoffs, action),
            policy=rule.policy(memory, legal),
            legal=legal,
            payoffs=payoffs,
            actions=joint_action(game, ()),
            next_state=zero,
            next_memory=memory,
            next_legal=legal,
            step=step,
            random=drawn(index * rule.random_numbers + jnp.arange(rule.random_numbers)),
        )
        return _updated(rule, memory, seen), seen.reward

    rewards = []
    for k in range(game.num_players):
        generator, drawn = uniforms_by_index(generator)
        memories[k], reward, changed = _for_rows(system, k, functools.partial(learn, k, drawn), memories[k])
        rewards.append(reward)
        changes.append(changed)
    totals = tuple(
        None if total is None else jnp.stack(compensated_add(total[:, 0], total[:, 1], reward), -1)
        for total, reward in zip(players.earned, rewards, strict=True)
    )
    return Step(
        AllPlayers(tuple(memories), totals),
        generator,
        jnp.concatenate(acted),
        jnp.concatenate(rewards),
        jnp.array(changes).any(),
    )


def _draw(rule: Learner, memory: Memory, legal: Legal, uniform: Float[Array, ""]) -> Index:
    def in_full() -> Index:
        return choose(rule.policy(memory, legal), uniform)

    shortcut = rule.draw(rule.summary(memory, legal), len(legal), uniform)
    return in_full() if shortcut is None else jax.lax.cond(shortcut[1], lambda: shortcut[0], in_full)


def _updated(rule: Learner, memory: Memory, seen: Transition) -> Memory:
    memory = apply_change(memory, rule.update(memory, seen))
    if not rule.update_all:
        return memory
    table = jax.tree.map(lambda part: part[None], memory)
    table = apply_change(table, rule.update_all(table, seen))
    return where(rule.updates_all_now(seen), jax.tree.map(lambda part: part[0], table), memory)
