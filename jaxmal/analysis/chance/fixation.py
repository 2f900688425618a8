"""The chance that one mutant takes over a finite population."""

import dataclasses
import itertools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import gammaln

from jaxmal.analysis.chance.small_chains import NEVER
from jaxmal.backend import Mode, run_batch
from jaxmal.core.axes import replace
from jaxmal.core.checks import TooLargeError, satisfied
from jaxmal.games.base import Game
from jaxmal.games.chains import solver
from jaxmal.games.policies import check_game
from jaxmal.populations.processes import Process
from jaxmal.run.failures import Run, Status, first_failure
from jaxmal.run.system import System

MAX_SIZE, MAX_GENERATIONAL = 10**7, 4000


def as_system(process: Any, game: Game, caller: str) -> System:
    if not isinstance(process, Process):
        raise TypeError(f"process is a {type(process).__name__}, but needs to be one from jaxmal.populations.")
    check_game(game).check_population(process.size)
    system = System.of_learners(process, game, processes=True)
    if system.schedules:
        raise ValueError(f"{caller} needs constant parameters, but process has a schedule.")
    if process.size > (most := MAX_GENERATIONAL if process.generational else MAX_SIZE):
        raise TooLargeError(f"size is {process.size:,}, but the limit of {caller} for this process is {most:,}.")
    return system


def validity(system: System) -> Array:
    return first_failure(
        (satisfied(system.game.requirements()), Status.BAD_GAME), (satisfied(system.requirements()), Status.BAD_RULE)
    )


def fixation(process: Process, game: Game) -> Float[Array, "... actions actions"]:
    """`ρ = 1 / Σ_j exp(−β Σ_{k ≤ j} (f_invader(k) − f_resident(k)))`: the chance that one mutant takes over.

    That holds for `Fermi` and `Moran`; the chain of `WrightFisher` is solved instead. No further mutants arise. It
    takes batches, and has derivatives. Chances below 1e-38 need `jax_enable_x64` to show.

    Args:
        process: from `jaxmal.populations`.
        game: of a population.

    Returns:
        An array `(..., resident, invader)`, with 0 on the diagonal.

    Examples:
        >>> print(f"{jm.fixation(jm.populations.Fermi(100, 1.0), jm.PopulationGame([[-0.5, 2], [0, 1]]))[1, 0]:.4f}")
        0.6325
    """
    return run_batch(_Fixation(), as_system(process, game, "fixation"), throw=True)[0]


@dataclasses.dataclass(frozen=True)
class _Fixation(Run):
    compact: ClassVar[bool] = True

    def __call__(self, system: System, mode: Mode) -> tuple[Array, Array]:
        logs = log_fixation(system.rules[0], system.game)
        return jnp.exp(logs), first_failure(validity(system), (~jnp.isnan(logs).any(), Status.NOT_FINITE))


def log_fixation(process: Process, game: Game) -> Float[Array, "resident invader"]:
    (count,), game, size = game.num_actions, game.centred(), process.size
    pairs, invaders = np.array(list(itertools.combinations(range(count), 2)), np.int32), jnp.arange(1.0, size)

    def both_ways(pair: Array) -> Array:
        counts = jnp.stack([size - invaders, invaders], -1)
        payoffs = jax.lax.map(lambda counts: game.payoffs_among(counts, size, pair), counts)
        if process.generational:
            return _by_generations(replace(process, mutation=0.0), counts, payoffs)
        # The chance of losing an invader, over that of gaining one, is exp(−β (f_invader − f_resident)).
        losses = process.selection * (payoffs[:, 0] - payoffs[:, 1])
        return -jax.nn.logsumexp(jnp.pad(jnp.cumsum(jnp.stack([losses, -losses[::-1]]), 1), ((0, 0), (1, 0))), 1)

    logs = jax.lax.map(both_ways, pairs)
    return jnp.full((count, count), NEVER).at[*pairs.T].set(logs[:, 0]).at[*pairs.T[::-1]].set(logs[:, 1])


def _by_generations(process: Process, counts: Array, payoffs: Array) -> Float[Array, " 2"]:
    size, tiny, k = process.size, jnp.finfo(float).tiny, np.arange(process.size + 1)
    logs = jnp.log(jnp.maximum(jax.vmap(process.successor)(0 * counts, counts, payoffs), tiny))
    ways = gammaln(size + 1) - gammaln(k + 1) - gammaln(size - k + 1)
    chain = jnp.exp(ways + (size - k) * logs[:, :1] + k * logs[:, 1:])
    ends = chain[:, [-1, 0]]
    fixed = solver(chain[:, 1:-1], ends.sum(1, keepdims=True))(ends)
    fixed = jnp.stack([fixed[0, 0], fixed[-1, 1]])
    return jnp.where(fixed <= 1e-305, NEVER, jnp.log(jnp.maximum(fixed, 1e-305)))
