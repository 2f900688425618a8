"""One sampled step of a game."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmal.core.tables import entry
from jaxmal.games.base import Game

Index = Int[Array, ""]
# A state and each seat's action.
Cell = tuple[Index, ...]

# Up to this many next states, comparing with all their thresholds is faster than a binary search.
_MOST_COMPARED = 17


class Sampler:
    """An unbatched game, with what drawing from it needs."""

    def __init__(self, game: Game) -> None:
        self.game, chance = game, game.outcomes()[0]
        self.has_chance = chance.shape[-1] > 1
        self.thresholds = _thresholds(chance)

    def step(self, cell: Cell, uniform: Float[Array, ""]) -> tuple[Index, tuple[Array, ...]]:
        """The next state and each player's reward. `uniform` is used only if the game `has_chance`."""
        following = self._draw(cell, uniform) if self.has_chance else entry(self.game.outcomes()[1], (*cell, 0))
        return following, self.rewards(cell, following)

    def rewards(self, cell: Cell, following: Index) -> tuple[Array, ...]:
        return tuple(entry(self.game.outcome_rewards(k), (*cell, following)) for k in range(self.game.num_players))

    def _draw(self, cell: Cell, uniform: Float[Array, ""]) -> Index:
        count, found = self.thresholds.shape[-1], jnp.int32(0)
        if count < _MOST_COMPARED:
            return (entry(self.thresholds, cell) <= uniform).sum(dtype=jnp.int32)
        for level in reversed(range(count.bit_length())):
            further = jnp.minimum(found + 2**level, count)
            found = jnp.where(entry(self.thresholds, (*cell, further - 1)) <= uniform, further, found)
        return found


def _thresholds(chances: Float[Array, "... choices"]) -> Float[Array, "... choices-1"]:
    """Where in [0, 1) each choice after the first begins. One of chance 0 gets no width, whatever the rounding."""
    totals = jnp.cumsum(chances, -1)
    starts = jnp.where(chances[..., 1:] > 0, totals[..., :-1] / totals[..., -1:], 1)
    return jax.lax.cummin(starts, starts.ndim - 1, reverse=True)
