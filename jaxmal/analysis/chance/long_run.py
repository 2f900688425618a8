"""Where a finite population spends its time."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import gammaln, softmax, xlogy

from jaxmal.analysis.chance.fixation import as_system, log_fixation, validity
from jaxmal.analysis.chance.large_chains import Moves, stationary
from jaxmal.analysis.chance.on_host import on_host_for_each
from jaxmal.analysis.chance.small_chains import NEVER, log_stationary
from jaxmal.analysis.programs import for_rows
from jaxmal.analysis.tables import counted, table
from jaxmal.backend import Mode, run_batch
from jaxmal.core.axes import Module
from jaxmal.core.checks import TooLargeError, enforce, is_traced
from jaxmal.games.base import Game
from jaxmal.games.counts import all_counts, index_of_counts, number_of_counts
from jaxmal.populations.processes import Process
from jaxmal.run.failures import Run, Status, first_failure
from jaxmal.run.system import System
from jaxmal.run.trajectory import Labels

MAX_STATES, MAX_MOVES = 2 * 10**6, 5 * 10**7


class LongRun(Module):
    """Attributes:
    shares: `(..., actions)`, each action's mean share.
    states: `(states, actions)`, the number of members with each action.
    probability: `(..., states)`, the share of time in each.
    """

    shares: Float[Array, "... actions"]
    states: Int[Any, "states actions"]
    probability: Float[Array, "... states"]
    labels: Labels = eqx.field(static=True)

    def __repr__(self) -> str:
        title = f"The long run over {counted(len(self.states), 'state')}"
        if self.shares.ndim > 1 or is_traced(self.shares):
            return f"{title}, in a batch {self.shares.shape[:-1]}"
        return table(title, {"action": self.labels.actions[0], "share": np.asarray(self.shares)})


def long_run(process: Process, game: Game) -> LongRun:
    """The stationary distribution of a finite population, however rare the moves between its traps are.

    With `mutation=0` it is the limit of rare mutations: the chain on the uniform populations, which moves with the
    chances of `fixation`. That has derivatives. Otherwise it is the whole chain, of up to 2 million states.

    Args:
        process: from `jaxmal.populations`. Its numbers and the game's may have batch axes.
        game: of a population.

    Returns:
        The mean `.shares`, and the `.states`, as counts, with their `.probability`.

    Examples:
        >>> print(jm.long_run(jm.populations.Fermi(100, 1.0, 0.001), jm.PopulationGame([[-0.5, 2], [0, 1]])))
        The long run over 101 states
           action  share
        0  0       0.6881
        1  1       0.3119
    """
    system, (count,) = as_system(process, game, "long_run"), game.num_actions
    if not is_traced(process.mutation) and not np.asarray(process.mutation).any():
        shares = with_rare_mutations(system)
        return LongRun(shares, process.size * np.eye(count, dtype=np.int32), shares, Labels.of(game))
    total = number_of_counts(process.size, count) if min(count, process.size) < 30 else MAX_STATES + 1
    if total > MAX_STATES or total * (total if process.generational else count * min(count, process.size)) > MAX_MOVES:
        raise TooLargeError(
            f"The chain of {process.size:,} members with {count} actions is beyond the limits of {MAX_STATES:,} states "
            f"and {MAX_MOVES:,} moves. Use mutation=0 for the limit of rare mutations, or simulate with record=True."
        )
    reason = "long_run has no derivative with mutations. It has one in the limit of rare ones, with mutation=0."
    found = on_host_for_each(_whole_chain, (count + total,), (system,), reason)
    return LongRun(found[..., :count], all_counts(process.size, count), found[..., count:], Labels.of(game))


def with_rare_mutations(system: System, on_host: bool = False) -> Float[Array, "... actions"]:
    return run_batch(_RareMutations(), system, throw=True, on_host=on_host)[0]


@dataclasses.dataclass(frozen=True)
class _RareMutations(Run):
    compact: ClassVar[bool] = True

    def __call__(self, system: System, mode: Mode) -> tuple[Array, Array]:
        logs, status = log_fixation(system.rules[0], system.game), validity(system)
        if not system.rules[0].generational:
            shares = jnp.exp(log_stationary(logs))
        else:  # Chances that have underflowed must make no difference.
            shares, other = jnp.exp(jax.vmap(log_stationary)(jnp.maximum(logs, jnp.array([-3e3, -700])[:, None, None])))
            linked = jnp.linalg.matrix_power((logs > NEVER) + jnp.eye(len(logs)), len(logs)) > 0
            status = first_failure(status, ((abs(shares - other) < 1e-9).all() & linked.all(0).any(), Status.UNDERFLOW))
        return shares, first_failure(status, (jnp.isfinite(shares).all(), Status.NOT_FINITE))


def _switches(system: System, counts: Array) -> tuple[Array, Array]:
    """Their chances, and the states that they lead to."""
    process, one = system.rules[0], jnp.eye(len(counts), dtype=np.int32)
    after = jnp.maximum(counts + one - one[:, None], 0)
    return process.switches_by_action(counts.astype(float), system.game.centred()), index_of_counts(after, process.size)


def _whole_chain(system: System) -> np.ndarray:
    """The mean shares, and then the probabilities."""
    (process,), (count,) = system.rules, system.game.num_actions
    enforce([*system.game.requirements(), *system.requirements()])
    states = all_counts(process.size, count)
    if not process.mutation:
        probability = (states == process.size) @ with_rare_mutations(system, on_host=True)
        return np.append(probability @ states / process.size, probability)
    chances, targets = for_rows(_switches, (system,), states)
    if not np.isfinite(chances).all():
        raise ValueError(f"The payoffs at the counts {states[np.isnan(chances).any((1, 2))][0]} are not finite.")
    if process.generational:
        probability = _by_generations(states, chances.sum(1))
    elif count == 2:
        probability = softmax(np.append(0, np.cumsum(np.log(chances[:-1, 0, 1] / chances[1:, 1, 0]))))
    else:
        origin, old, new = np.nonzero((chances > 0) & ~np.eye(count, dtype=bool))
        rates, target = chances[origin, old, new], targets[origin, old, new]
        moves = Moves(origin.astype(np.int32), target, np.log(rates), len(states))
        probability = stationary(
            moves, rates >= (1 - 1e-9) * chances[target, new, old], count == 3 or len(states) < 3000
        )
    return np.append(probability @ states / process.size, probability)


def _by_generations(states: np.ndarray, offspring: np.ndarray) -> np.ndarray:
    logs = gammaln(states[0].sum() + 1) - gammaln(states + 1).sum(1) + xlogy(states, offspring[:, None]).sum(-1)
    origin, target = np.array(np.nonzero(np.isfinite(logs) & ~np.eye(len(states), dtype=bool)), np.int32)
    # A trap is where the likeliest next states lead.
    uphill = target == logs.argmax(1)[origin]
    return stationary(Moves(origin, target, logs[origin, target], len(states)), uphill, True)
