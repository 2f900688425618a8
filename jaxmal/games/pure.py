"""Pure policies in a deterministic game, whose cost is about linear in the states."""

from functools import cached_property

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmal.games.play import Play
from jaxmal.games.returns import Path


def is_pure(play: Play) -> Bool[Array, ""]:
    return jnp.array([((x == 0) | (x == 1)).all() for x in play.acting]).all()


class PurePlay(Play):
    """It has no derivative in the policy."""

    @cached_property
    def _actions(self) -> list[Array]:
        return [x.argmax(-1).astype(jnp.int32) for x in self.acting]

    def average(self, table: Float[Array, "states *actions"], keep: int | None = None) -> Float[Array, "states ..."]:
        counts = self.game.num_actions
        shape = (-1, 1)[: 1 + (keep is not None)]
        picks = [jnp.arange(counts[k]) if k == keep else own.reshape(shape) for k, own in enumerate(self._actions)]
        return table.at[(jnp.arange(len(table)).reshape(shape), *picks)].get(mode="clip")

    @cached_property
    def process(self) -> Path:  # type: ignore[override]
        return Path(self.average(self.game.outcomes()[1][..., 0]))

    def ahead(self, values: Float[Array, " states"], player: int) -> Float[Array, "states actions"]:
        return values.at[self.average(self.game.outcomes()[1][..., 0], player)].get(mode="clip")

    @cached_property
    def stationary(self) -> Float[Array, " states"]:
        return self.long_run
