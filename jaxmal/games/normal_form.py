"""Games of one state."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.axes import batch_shape, own_axes, replace
from jaxmal.core.checks import Requirement, as_real, enforce, finite
from jaxmal.games.base import Game, as_action_names, as_names, per_player_arrays


class _OneState(Game):
    payoffs: tuple[Float[Array, "... joint_action"], ...] = eqx.field(
        metadata=own_axes(lambda self, _: len(self.seats))
    )

    def __check_init__(self) -> None:
        batch_shape(self)
        enforce(self.requirements())

    def requirements(self) -> Iterator[Requirement]:
        return (finite(f"payoffs[{k}]", array) for k, array in enumerate(self.payoffs))

    @property
    def reward_arrays(self) -> tuple[Array, ...]:
        return self.payoffs

    def with_rewards(self, rewards: Sequence[Array]) -> Self:
        return replace(self, payoffs=tuple(rewards))

    def outcome_rewards(self, player: int) -> Float[Array, "1 *actions 1"]:
        return self.payoffs[player][None, ..., None]


class NormalFormGame(_OneState):
    """`payoffs[k][a1, ..., aN]` is player k's payoff; all players' arrays share one axis order.

    `action_names` is one list for all players or a list per player. Leading axes make a batch of games.
    """

    def __init__(
        self, payoffs: Any, *, player_names: Sequence[str] | None = None, action_names: Sequence[Any] | None = None
    ) -> None:
        self.payoffs, counts = per_player_arrays("payoffs", payoffs, "one for each player's actions")
        self.player_names = as_names("player_names", player_names, len(counts), "player ")
        self.action_names = as_action_names(action_names, counts)
        self.state_names = ("0",)

    @classmethod
    def symmetric(cls, payoffs: Any, **names: Any) -> Self:
        """The two-player game (A, Aᵀ)."""
        matrix = _square(payoffs)
        return cls((matrix, jnp.swapaxes(matrix, -1, -2)), **names)

    @classmethod
    def zero_sum(cls, payoffs: Any, **names: Any) -> Self:
        """The two-player game (A, −A)."""
        matrix = as_real("payoffs", payoffs)
        return cls((matrix, -matrix), **names)


class PopulationGame(_OneState):
    """One population playing itself: `A[a, b]` is the payoff of a against b. Its policy is a 1-tuple."""

    def __init__(
        self, payoffs: Any, *, player_names: Sequence[str] = ("population",), action_names: Sequence[Any] | None = None
    ) -> None:
        self.payoffs = (_square(payoffs),)
        self.player_names = as_names("player_names", player_names, 1)
        self.action_names = as_action_names(action_names, self.payoffs[0].shape[-1:])
        self.state_names = ("0",)

    @property
    def seats(self) -> tuple[int, ...]:
        return (0, 0)


def _square(payoffs: Any) -> Float[Array, "... actions actions"]:
    matrix = as_real("payoffs", payoffs)
    if matrix.ndim < 2 or not 0 < matrix.shape[-1] == matrix.shape[-2]:
        raise ValueError(f"payoffs has shape {matrix.shape}, but needs to be a square matrix.")
    return matrix
