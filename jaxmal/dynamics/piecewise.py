"""Piecewise replicator dynamics (Vrancx, Tuyls, Westra and Nowé, 2008)."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxmal.core.axes import Module, over_batch, own_axes, replace
from jaxmal.core.checks import Requirement, count_of
from jaxmal.core.derivatives import without_derivative
from jaxmal.dynamics.base import Model
from jaxmal.dynamics.replicator import StateGameReplicator
from jaxmal.games.base import Game
from jaxmal.games.play import Play
from jaxmal.games.policies import dimensions, policy_from_cube, sobol_points
from jaxmal.games.replies import Pattern, best_replies


class Held(NamedTuple):
    """A player's payoffs in the games that the states keep while a pattern lasts."""

    payoffs: Float[Array, "states *actions"]
    sampled: Bool[Array, " states"]


class MeanGames(Module):
    """For each state, the mean state game of every sampled pattern, in a hash table. An empty slot has the hash 0."""

    hashes: UInt32[Array, "... states slots"] = eqx.field(metadata=own_axes(2))
    games: Float[Array, "... states slots players entries"] = eqx.field(metadata=own_axes(4))

    def of(self, game: Game, pattern: Pattern, player: int) -> Held:
        states, hashes = jnp.arange(game.num_states), _hash(pattern)
        slots = _slots(self.hashes, hashes)
        games = tuple(table.reshape(pattern[0].shape) for table in jnp.unstack(self.games[states, slots], axis=1))
        # A mean of games with one pattern has that pattern, so this also tells whether two hashes collided.
        agree = jnp.stack(best_replies(game, games), 1) == jnp.stack(pattern, 1)
        return Held(games[player], agree.reshape(len(slots), -1).all(-1) & (self.hashes[states, slots] == hashes))


def _slots(table: UInt32[Array, "states slots"], hashes: UInt32[Array, "... states"]) -> Int[Array, "... states"]:
    """Where each hash is, or else the first empty slot from its own on. The number of slots is a power of 2."""
    states, last = jnp.arange(len(table)), table.shape[1] - 1

    def taken(slots: Array) -> Array:
        return (table[states, slots] != 0) & (table[states, slots] != hashes)

    first = (hashes >> 1).astype(jnp.int32) & last
    return jax.lax.while_loop(lambda slots: taken(slots).any(), lambda slots: (slots + taken(slots)) & last, first)


class PiecewiseReplicator(StateGameReplicator):
    """`ẋ[s] = x[s] (f − x[s]·f)`, with `f` from a game that is fixed while the best replies in `J[s]` stay the same.

    That game is the mean of `J[s]` over the policies with those best replies, among `samples` quasi-random ones. Where
    the sample has none, it is `J[s]` itself. A run fails if it changes cell more than `max_switches` times.

    Args:
        samples: for the mean games.
        max_switches: in one run.

    Examples:
        >>> model, point = jm.dynamics.PiecewiseReplicator(samples=16), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.2500
    """

    samples: int = eqx.field(default=2**14, static=True, converter=count_of("samples", most=2**20))
    max_switches: int = eqx.field(default=256, static=True, converter=count_of("max_switches", most=10**6))
    means: MeanGames | None = eqx.field(default=None, init=False, repr=False)
    held: Any = eqx.field(default=None, init=False, repr=False)

    continuous: ClassVar[bool] = True
    jumps: ClassVar[bool] = True

    def game_requirements(self, game: Game, player: int) -> Iterable[Requirement]:
        game.require_table("PiecewiseReplicator")
        return ()

    def prepare(self, game: Game, earlier: Sequence[Model]) -> "PiecewiseReplicator":
        reason = (
            "PiecewiseReplicator has no derivative with respect to the game, because the regions over which its games "
            "are averaged move too. Differentiate with respect to the start, or use StateGameReplicator."
        )
        same = [
            each.means for each in earlier if isinstance(each, PiecewiseReplicator) and each.samples == self.samples
        ]
        return replace(self, means=same[0] if same else over_batch(self._mean_games, without_derivative(game, reason)))

    def payoff_tables(self, play: Play, player: int) -> Float[Array, "states *actions"]:
        assert self.means is not None
        held = self.held or self.means.of(play.game, best_replies(play.game, play.state_games), player)

        def with_live(play: Play) -> Array:
            sampled = held.sampled.reshape(-1, *(1,) * len(play.game.seats))
            return jnp.where(sampled, held.payoffs, play.state_games[player])

        if self.held is None:
            return with_live(play)
        # The state games take most of the time, and are seldom needed.
        return jax.lax.cond(held.sampled.all(), lambda: held.payoffs, lambda: with_live(Play(play.game, play.policy)))

    def _mean_games(self, game: Game) -> MeanGames:
        states, entries = jnp.arange(game.num_states), game.stage_rewards(0)[0].size
        slots = 2 ** min(self.samples, _possible_patterns(game)).bit_length() * 2

        def one(point: Array) -> tuple[Array, Array]:
            tables = Play(game, policy_from_cube(game, point)).state_games
            return _hash(best_replies(game, tables)), jnp.stack(tables, 1).reshape(len(states), -1, entries)

        def add(sums: tuple[Array, Array, Array], sample: tuple[Array, Array]) -> tuple[Any, None]:
            place = states, _slots(sums[0], sample[0])
            return (sums[0].at[place].set(sample[0]), sums[1].at[place].add(sample[1]), sums[2].at[place].add(1)), None

        points = sobol_points(self.samples, dimensions(game))
        shape = game.num_states, slots
        empty = jnp.zeros(shape, np.uint32), jnp.zeros((*shape, game.num_players, entries)), jnp.zeros(shape)
        hashes, totals, counts = jax.lax.scan(lambda sums, point: add(sums, one(point)), empty, jnp.asarray(points))[0]
        return MeanGames(hashes, totals / jnp.maximum(counts, 1)[..., None, None])


def _hash(pattern: Pattern) -> UInt32[Array, " states"]:
    bits = jnp.stack(pattern, 1).reshape(len(pattern[0]), -1)
    codes = np.random.default_rng(0).integers(2**32, size=bits.shape[1], dtype=np.uint32)
    return (bits * codes).sum(-1, dtype=jnp.uint32) | 1


def _possible_patterns(game: Game) -> int:
    counts = [game.num_actions[player] for player in game.seats]
    return math.prod((2**count - 1) ** min(math.prod(counts) // count, 32) for count in counts)
