"""Joint actions, ranked by the time that populations with rare mutations spend in them."""

import dataclasses
import itertools
import math
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmal.analysis.chance.fixation import as_system
from jaxmal.analysis.chance.large_chains import Moves, stationary
from jaxmal.analysis.chance.long_run import with_rare_mutations
from jaxmal.analysis.chance.on_host import on_host_for_each
from jaxmal.analysis.chance.small_chains import NEVER, log_stationary
from jaxmal.analysis.tables import table
from jaxmal.backend import Mode, run_batch
from jaxmal.core.axes import Module, Shape
from jaxmal.core.checks import Numbers, TooLargeError, enforce, is_traced, satisfied
from jaxmal.games.base import Game
from jaxmal.games.policies import check_game
from jaxmal.games.replies import deviation_gains
from jaxmal.populations.processes import Fermi
from jaxmal.run.failures import Run, Status, first_failure
from jaxmal.run.trajectory import Labels

MAX_MOVES = 5 * 10**7
# Up to this many joint actions, the chain is dense and is solved in JAX.
_FEW = 100


class AlphaRank(Module):
    """Attributes:
    mass: `(..., *actions)`, the share of time in each joint action, or for one population in each action.
    selection: as it was given.
    """

    mass: Float[Array, "..."]
    selection: Float[Array, "..."]
    labels: Labels = eqx.field(static=True)

    @property
    def names(self) -> list[str]:
        """Of the joint actions, in the order of `mass.ravel()`."""
        joined = map(", ".join, itertools.product(*self.labels.actions))
        return [f"({name})" if len(self.labels.actions) > 1 else name for name in joined]

    def __repr__(self) -> str:
        if is_traced(self.mass):
            return f"AlphaRank(mass of shape {self.mass.shape})"
        names, batch = np.array(self.names), self.mass.shape[: -len(self.labels.actions)]
        mass = np.asarray(self.mass).reshape(-1, len(names))[-1]
        selection, order = np.ravel(np.broadcast_to(self.selection, batch))[-1], np.argsort(-mass, kind="stable")
        title = f"α-rank at selection {selection:.4g}" + f", the last of a batch {batch}" * bool(batch)
        return table(title, {"actions": names[order], "mass": mass[order]})


def alpha_rank(game: Game, selection: Numbers, size: int) -> AlphaRank:
    """The long run of a population for each player, in which one mutant at a time takes over or dies out.

    A mutant that gains u takes over with the chance `(1 − exp(−α u)) / (1 − exp(−size α u))`. For the game of one
    population it is the `long_run` of `Fermi`. Up to 100 joint actions it has derivatives.

    Args:
        game: a normal form, or the game of a population.
        selection: α, or a batch of them.
        size: of each population.

    Returns:
        The `.mass` of each joint action, which prints as a ranking.

    Examples:
        >>> print(jm.alpha_rank(jm.games.stag_hunt(), 0.1, 20).mass.argmax())
        3
    """
    process = Fermi(size, selection)
    if check_game(game).is_population:
        return AlphaRank(
            with_rare_mutations(as_system(process, game, "alpha_rank")), process.selection, Labels.of(game)
        )
    game.require_table("alpha_rank")
    if game.has_states or callable(process.selection):
        raise TypeError("alpha_rank needs a game without states, and a selection that is no schedule.")
    if (moves := (states := math.prod(game.num_actions)) * sum(count - 1 for count in game.num_actions)) > MAX_MOVES:
        raise TooLargeError(
            f"The game has {moves:,} deviations from its joint actions, but the limit is {MAX_MOVES:,}."
        )
    if states <= _FEW:
        mass = run_batch(_Dense(), (process, game), throw=True)[0]
    else:
        reason = f"alpha_rank has derivatives only up to {_FEW} joint actions."
        mass = on_host_for_each(_sparse, game.num_actions, (process, game), reason)
    return AlphaRank(mass, process.selection, Labels.of(game))


def _log_fixation(gain: Any, size: int, xp: Any = jnp) -> Any:
    """Of a gain times the selection. Near 0 it is a series, which has the right derivatives there."""
    small = abs(gain) * size < 1e-4
    far = xp.where(small, 1, abs(gain))
    exact = xp.log(xp.expm1(-far) / xp.expm1(-size * far)) + (size - 1) * xp.minimum(gain, 0)
    return xp.where(small, (size - 1) * gain / 2 - (size**2 - 1.0) * gain**2 / 24 - math.log(size), exact)


def _targets(counts: Shape) -> np.ndarray:
    """For each joint action, where each player's changes lead, player by player."""
    index = np.arange(math.prod(counts), dtype=np.int32).reshape(counts)
    shifted = [np.roll(index, -shift, player) for player, count in enumerate(counts) for shift in range(1, count)]
    return np.stack(shifted, -1).reshape(index.size, -1) if shifted else np.zeros((1, 0), np.int32)


@dataclasses.dataclass(frozen=True)
class _Dense(Run):
    compact: ClassVar[bool] = True

    def __call__(self, inputs: tuple[Fermi, Game], mode: Mode) -> tuple[Array, Array]:
        process, game = inputs
        targets = _targets(game.num_actions)
        logs = _log_fixation(process.selection * deviation_gains(game, targets), process.size)
        rates = jnp.full((len(targets),) * 2, NEVER).at[np.arange(len(targets))[:, None], targets].set(logs)
        valid = (satisfied(game.requirements()), Status.BAD_GAME), (satisfied(process.requirements()), Status.BAD_RULE)
        return jnp.exp(log_stationary(rates)).reshape(game.num_actions), first_failure(*valid)


def _sparse(process: Fermi, game: Game) -> np.ndarray:
    enforce([*game.requirements(), *process.requirements()])
    targets = _targets(game.num_actions)
    gains = (process.selection * deviation_gains(game, targets)).ravel()
    origins = np.repeat(np.arange(len(targets), dtype=np.int32), targets.shape[1])
    moves = Moves(origins, targets.ravel(), _log_fixation(gains, process.size, np), len(targets))
    return stationary(moves, gains >= 0, False).reshape(game.num_actions)
