"""When a run ends before its last step."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxmal.core.checks import as_count
from jaxmal.core.closures import Closure
from jaxmal.learners.exploration import Greedy
from jaxmal.learners.rule import Legal, Memory, Rule, over_rows
from jaxmal.populations.processes import Process
from jaxmal.run.saving import as_save
from jaxmal.run.system import Memories, System
from jaxmal.run.trajectory import Snapshot


@dataclasses.dataclass(frozen=True)
class StableGreedy:
    """For `until=`: stop once no player's greedy action, in any state, has changed for so many steps.

    Args:
        steps: they are counted after every step, and the count carries over to a run that goes on from `.final`. For a
            player without Q-values, the greedy action is the most likely one.

    Examples:
        >>> learner, start = jm.learners.Hedge(0.1), ([0.9, 0.1], [0.9, 0.1])
        >>> until, key = jm.StableGreedy(50), jax.random.key(0)
        >>> print(jm.simulate(learner, jm.games.stag_hunt(), start, 1000, key=key, until=until).stopped_at)
        50
    """

    steps: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", as_count("steps", self.steps, most=2**31 - 1))


@dataclasses.dataclass(frozen=True)
class Fixation:
    """For `until=`: stop at the step at which all members of a finite population have the same action.

    Examples:
        >>> process, game = jm.populations.Moran(10, 0.1), jm.PopulationGame([[4, 0], [3, 2]])
        >>> run = jm.simulate(process, game, ([0.5, 0.5],), 10_000, key=jax.random.key(0), until=jm.Fixation())
        >>> print(run.stopped, run.final.policy[0].max())
        True 1.0
    """


Until = StableGreedy | Fixation | Callable[[Snapshot], Any] | None


class Stop(NamedTuple):
    """One of the two is None."""

    patience: Any
    test: Closure | None


def as_stop(system: System, until: Until, dtype: np.dtype, sampled: bool) -> Stop | None:
    if isinstance(until, StableGreedy | Fixation):
        if isinstance(until, Fixation) != isinstance(system.rules[0], Process):
            raise TypeError("until=Fixation() is for sampled finite populations, and StableGreedy for all other runs.")
        return Stop(np.int32(getattr(until, "steps", 1)), None)
    if until is not None and not callable(until):
        raise TypeError(f"until is {until!r:.60}, but needs to be StableGreedy(steps) or a function of a snapshot.")
    if (test := as_save(system, until, dtype, sampled)) is None:
        return None
    result = test.traced.results
    if (getattr(result, "shape", None), getattr(result, "dtype", None)) != ((), bool):
        raise TypeError(f"until returned {result}, but needs to return one true or false for one run's snapshot.")
    return Stop(None, test)


def greedy_action(rule: Rule, memory: Memory, legal: Legal) -> Array:
    return Greedy.of(rule.q_values(memory) if rule.keeps_q else rule.policy(memory, legal), legal).action


def greedy_changed(system: System, old: Memories, new: Memories) -> Bool[Array, ""]:
    def actions(player: int, memory: Memory) -> Array:
        return over_rows(greedy_action, system.rules[player], memory, system.game.legal_actions(player))

    return jnp.array([(actions(k, old[k]) != actions(k, new[k])).any() for k in range(len(old))]).any()
