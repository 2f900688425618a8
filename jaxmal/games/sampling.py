"""One sampled step of a game."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmal.core.tables import entry, row
from jaxmal.games.base import Game

Index = Int[Array, ""]
# A state and each seat's action.
Cell = tuple[Index, ...]

# Up to this many next states, comparing with all their thresholds is faster than a binary search.
_MOST_COMPARED = 17
_MOST_CACHED = 1024


class _Lookup:
    """A table by state. If all states have the same entries, as in a repeated game, only the first's are read.

    The others would crowd the learners' own tables out of the cache.
    """

    def __init__(self, table: Array) -> None:
        self.table, self.varies = table, table.size <= _MOST_CACHED or (table != table[:1]).any()

    def __call__(self, state: Index, *indices: Any) -> Array:
        return entry(self.table, (state * self.varies, *indices))


class Sampler:
    """An unbatched game, with what drawing from it needs."""

    def __init__(self, game: Game) -> None:
        self.game, chance = game, game.outcomes()[0]
        self.has_chance = chance.shape[-1] > 1
        self.thresholds, self.successors = _thresholds(chance), _Lookup(game.outcomes()[1])
        self.paid = [_Lookup(game.outcome_rewards(player)) for player in range(game.num_players)]
        seen = getattr(game, "observations", None) or ()
        # For each player its table of observations, or their thresholds.
        self._views = [_thresholds(each) if each.dtype.kind == "f" else each for each in seen]
        self.observing_draws = len(seen) * any(each.ndim > 1 for each in seen)

    def observe(self, state: Index, uniforms: Float[Array, " draws"]) -> tuple[Index, ...]:
        """What each player sees, from as many numbers as there are `observing_draws`."""
        views = enumerate(self._views)
        seen = tuple(_draw(view, (state,), uniforms[k]) if view.ndim > 1 else row(view, state) for k, view in views)
        return seen or (state,) * self.game.num_players

    def is_observed_surely(self, state: Index) -> Bool[Array, ""]:
        return jnp.array([_is_sure(row(view, state)) for view in self._views if view.ndim > 1], bool).all()

    def moves_surely(self, cell: Cell) -> Bool[Array, ""]:
        return _is_sure(entry(self.thresholds, cell)) if self.has_chance else jnp.array(True)

    def step(self, cell: Cell, uniform: Float[Array, ""]) -> tuple[Index, tuple[Array, ...]]:
        """The next state and each player's reward. `uniform` is used only if the game `has_chance`."""
        following = _draw(self.thresholds, cell, uniform) if self.has_chance else self.successors(*cell, 0)
        return following, self.rewards(cell, following)

    def rewards(self, cell: Cell, following: Index) -> tuple[Array, ...]:
        return tuple(paid(*cell, following) for paid in self.paid)


def payoffs_against(game: Game, player: int, state: Index, actions: tuple[Index, ...]) -> Float[Array, " actions"]:
    """What each of a player's actions pays against the others' actions."""
    return entry(
        jnp.moveaxis(game.stage_rewards(player), 1 + player, -1), (state, *actions[:player], *actions[player + 1 :])
    )


def _draw(thresholds: Array, cell: Cell, uniform: Float[Array, ""]) -> Index:
    count, found = thresholds.shape[-1], jnp.int32(0)
    if count < _MOST_COMPARED:
        return (entry(thresholds, cell) <= uniform).sum(dtype=jnp.int32)
    for level in reversed(range(count.bit_length())):
        further = jnp.minimum(found + 2**level, count)
        found = jnp.where(entry(thresholds, (*cell, further - 1)) <= uniform, further, found)
    return found


def _is_sure(thresholds: Float[Array, " choices-1"]) -> Bool[Array, ""]:
    return ((thresholds <= 0) | (thresholds >= 1)).all()


def _thresholds(chances: Float[Array, "... choices"]) -> Float[Array, "... choices-1"]:
    """Where in [0, 1) each choice after the first begins. One of chance 0 gets no width, whatever the rounding."""
    totals = jnp.cumsum(chances, -1)
    starts = jnp.where(chances[..., 1:] > 0, totals[..., :-1] / totals[..., -1:], 1)
    return jax.lax.cummin(starts, starts.ndim - 1, reverse=True)
