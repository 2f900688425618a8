"""Piecewise replicator dynamics (Vrancx, Tuyls, Westra and Nowé, 2008)."""

import functools
import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from jaxmal.core.axes import Module, over_batch, own_axes, replace
from jaxmal.core.checks import as_count
from jaxmal.core.derivatives import without_derivative
from jaxmal.dynamics.replicator import StateGameReplicator
from jaxmal.games.base import Game
from jaxmal.games.play import Play
from jaxmal.games.policies import quasi_random_policies
from jaxmal.games.replies import Pattern, best_replies


class Held(NamedTuple):
    """A player's payoffs in the games that the states keep while a pattern lasts."""

    payoffs: Float[Array, "states *actions"]
    sampled: Bool[Array, " states"]


class MeanGames(Module):
    """For each state, the mean state game of every sampled pattern, sorted by the pattern's hash."""

    hashes: UInt32[Array, "... states patterns"] = eqx.field(metadata=own_axes(2))
    games: tuple[Float[Array, "... states patterns entries"], ...] = eqx.field(metadata=own_axes(3))

    def of(self, game: Game, pattern: Pattern, player: int) -> Held:
        states, hashes = jnp.arange(game.num_states), _hash(pattern)
        method = "compare_all" if self.hashes.shape[-1] <= 128 else "scan"
        rows = jax.vmap(functools.partial(jnp.searchsorted, method=method))(self.hashes, hashes)
        games = tuple(table[states, rows].reshape(pattern[0].shape) for table in self.games)
        # A mean of games with one pattern has that pattern, so this also tells whether the search found it.
        agree = jnp.stack(best_replies(game, games), 1) == jnp.stack(pattern, 1)
        return Held(games[player], agree.reshape(len(rows), -1).all(-1) & (self.hashes[states, rows] == hashes))


class PiecewiseReplicator(StateGameReplicator):
    """`ẋ[s] = x[s] (f − x[s]·f)`, with `f` from a game that is fixed while the best replies in `J[s]` stay the same.

    That game is the mean of `J[s]` over the policies with those best replies, among `samples` quasi-random ones. Where
    the sample has none, it is `J[s]` itself. A run fails if it changes cell more than `max_switches` times.
    """

    samples: int = eqx.field(default=2**14, static=True, converter=functools.partial(as_count, "samples"))
    max_switches: int = eqx.field(default=256, static=True, converter=functools.partial(as_count, "max_switches"))
    means: MeanGames | None = eqx.field(default=None, kw_only=True, repr=False)
    held: Any = eqx.field(default=None, kw_only=True, repr=False)

    continuous: ClassVar[bool] = True

    def prepare(self, game: Game) -> "PiecewiseReplicator":
        reason = (
            "PiecewiseReplicator has no derivative with respect to the game, because the regions over which its games "
            "are averaged move too. Differentiate with respect to the start, or use StateGameReplicator."
        )
        return replace(self, means=over_batch(self._mean_games, without_derivative(game, reason)))

    def payoff_tables(self, play: Play, player: int) -> Float[Array, "states *actions"]:
        assert self.means is not None
        live = play.state_games
        held = self.held or self.means.of(play.game, best_replies(play.game, live), player)
        return jnp.where(held.sampled.reshape(-1, *(1,) * len(play.game.seats)), held.payoffs, live[player])

    def _mean_games(self, game: Game) -> MeanGames:
        def one(policy: Any) -> tuple[Array, list[Array]]:
            tables = Play(game, policy).state_games
            return _hash(best_replies(game, tables)), [table.reshape(game.num_states, -1) for table in tables]

        chunk = max(1, 2**20 // (game.num_states * (game.num_states + math.prod(game.num_actions))))
        hashes, tables = jax.lax.map(
            one, quasi_random_policies(game, self.samples), batch_size=min(chunk, self.samples)
        )
        size = min(self.samples, _possible_patterns(game))

        def by_pattern(hashes: Array, tables: list[Array]) -> MeanGames:
            ordered = jnp.sort(hashes)
            first = jnp.concatenate([jnp.ones(1, bool), ordered[1:] != ordered[:-1]])
            distinct = jnp.full(size, np.uint32(2**32 - 1)).at[jnp.cumsum(first) - 1].set(ordered)
            rows = jnp.searchsorted(distinct, hashes)
            counts = jnp.maximum(jnp.bincount(rows, length=size), 1)[:, None]
            return MeanGames(distinct, tuple(jax.ops.segment_sum(table, rows, size) / counts for table in tables))

        return jax.vmap(by_pattern, 1)(hashes, tables)


def _hash(pattern: Pattern) -> UInt32[Array, " states"]:
    bits = jnp.stack(pattern, 1).reshape(len(pattern[0]), -1)
    codes = np.random.default_rng(0).integers(2**32, size=bits.shape[1], dtype=np.uint32)
    return (bits * codes).sum(-1, dtype=jnp.uint32)


def _possible_patterns(game: Game) -> int:
    counts = [game.num_actions[player] for player in game.seats]
    return math.prod((2**count - 1) ** min(math.prod(counts) // count, 32) for count in counts)
