"""From a user's start to the rules' memories, and back."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxmal.core.arrays import normalise
from jaxmal.core.axes import Ranked, batch_shape, flatten
from jaxmal.core.checks import Numbers, Requirement, enforce, finite, satisfied
from jaxmal.games.policies import as_users_see, one_per_player, player_array, policy_requirements, with_state_axis
from jaxmal.run.failures import Status, first_failure
from jaxmal.run.system import Memories, System
from jaxmal.run.trajectory import QValues, State

type StartLike = Sequence[Numbers | QValues] | State
Start = Ranked | State


def as_start(system: System, start: Any, name: str = "start") -> Start:
    """A user's start, converted and checked."""
    game = system.game
    if isinstance(start, State):
        for player, array in enumerate(one_per_player(game, name, plain(system, start))):
            player_array(game, name, player, array)
        # The final state of a failed run is NaN, and fails its next run in turn.
        return start
    arrays = []
    for player, (rule, entry) in enumerate(zip(system.rules, one_per_player(game, name, start), strict=True)):
        if rule.keeps_q != isinstance(entry, QValues):
            raise TypeError(_wrong_kind(system, name, player))
        arrays.append(player_array(game, name, player, entry.values if rule.keeps_q else entry))
    ranked = Ranked(tuple(arrays), 1 + game.has_rows)
    batch_shape((system, ranked))
    enforce(_requirements(system, ranked, name))
    return ranked


def _wrong_kind(system: System, name: str, player: int) -> str:
    if system.rules[player].keeps_q:
        return f"{name}[{player}] is a policy, but {system.kinds[player]} keeps Q-values; pass jaxmal.QValues(array)."
    return f"{name}[{player}] holds Q-values, but {system.kinds[player]} starts from a policy; pass a plain array."


def plain(system: System, start: Start) -> tuple[Any, ...]:
    """Each player's Q-values or policy."""
    if isinstance(start, Ranked):
        return start.value
    tables = start.q or (None,) * len(start.policy)
    for player, (rule, table) in enumerate(zip(system.rules, tables, strict=False)):
        if rule.keeps_q and table is None:
            raise TypeError(_wrong_kind(system, "start", player))
    keeps_q = dict(enumerate(rule.keeps_q for rule in system.rules))
    return tuple(tables[player] if keeps_q.get(player) else policy for player, policy in enumerate(start.policy))


def _requirements(system: System, start: Start, name: str) -> Iterator[Requirement]:
    for player, (rule, array) in enumerate(zip(system.rules, plain(system, start), strict=True)):
        yield from (
            [finite(f"{name}[{player}]", array)]
            if rule.keeps_q
            else policy_requirements(system.game, name, player, array)
        )
        yield from rule.start_requirements(system.game, f"{name}[{player}]", array)


def first_step(start: Start) -> Any:
    """Each run's step count at its start."""
    return start.step if isinstance(start, State) else np.int32(0)


def resumed(system: System, start: Start, player: int, field: str, fresh: Any) -> Any:
    """A player's part of an earlier run's final state, if the same kind of rule left one, and otherwise `fresh`."""
    if not isinstance(start, State) or start.kinds[player] != system.kinds[player] or getattr(start, field) is None:
        return fresh
    kept = getattr(start.unrounded(), field)[player]
    same = flatten(kept)[1] == flatten(fresh)[1]
    return jax.tree.map(lambda old, new: old.astype(new.dtype), kept, fresh) if same else fresh


def begin(system: System, start: Any, time: Any) -> tuple[Memories, Int[Array, ""]]:
    """One run's memories, and whether its inputs are valid."""
    now = system.at(time)
    pairs = zip(now.rules, with_state_axis(system.game, plain(system, start)), strict=True)
    fresh = now.init([array if rule.keeps_q else normalise(array) for rule, array in pairs])
    memories = [resumed(system, start, player, "memory", each) for player, each in enumerate(fresh)]
    status = first_failure(
        (satisfied(system.game.requirements()), Status.BAD_GAME),
        (satisfied(now.requirements()), Status.BAD_RULE),
        (satisfied(_requirements(system, start, "start")), Status.BAD_START),
    )
    return tuple(memories), status


def end(system: System, memories: Memories, time: Any, **played: Any) -> State:
    now = system.at(time)
    policy, q = as_users_see(system.game, (now.policy(memories), now.q(memories)))
    step = time if jnp.issubdtype(time.dtype, jnp.integer) else jnp.clip(jnp.round(time), 0, 2**31 - 256)
    played = dict.fromkeys(["state", "observations", "earned", "unchanged", "bits"]) | played
    return State(policy, q, step.astype(jnp.int32), memories, kinds=system.kinds, **played)
