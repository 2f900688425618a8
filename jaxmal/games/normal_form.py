"""Games of one state."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmal.core.axes import own_axes, replace
from jaxmal.core.checks import Numbers, Requirement, as_real, finite
from jaxmal.core.closures import Closure
from jaxmal.games.base import Game, Policy, per_player_arrays
from jaxmal.games.names import as_action_names, as_names


class _OneState(Game):
    payoffs: tuple[Float[Array, "... joint_action"], ...] = eqx.field(
        metadata=own_axes(lambda self, _: len(self.seats))
    )

    has_table: ClassVar[bool] = True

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

    Args:
        payoffs: an array per player.

    Examples:
        >>> print(jm.NormalFormGame(([[3, 0], [5, 1]], [[3, 5], [0, 1]]), action_names=["C", "D"]))
        NormalFormGame(player 0: C, D; player 1: C, D)
    """

    def __init__(
        self, payoffs: Numbers, *, player_names: Sequence[str] | None = None, action_names: Sequence[Any] | None = None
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
    """One population playing itself: `A[a, b]` is the payoff of a against b. Its policy is a 1-tuple.

    Args:
        payoffs: a square matrix. Leading axes make a batch of games.

    Examples:
        >>> print(jm.average_reward(jm.PopulationGame([[4, 0], [3, 2]]), ([0.5, 0.5],)))
        [2.25]
    """

    def __init__(
        self,
        payoffs: Numbers,
        *,
        player_names: Sequence[str] = ("population",),
        action_names: Sequence[Any] | None = None,
    ) -> None:
        self.payoffs = (_square(payoffs),)
        self.player_names = as_names("player_names", player_names, 1)
        self.action_names = as_action_names(action_names, self.payoffs[0].shape[-1:])
        self.state_names = ("0",)

    @staticmethod
    def from_fitness(function: Callable[[Array], Any], actions: Any) -> "FitnessGame":
        """A population whose payoffs are any function of its shares, as in congestion.

        Args:
            function: from the shares `(actions,)` to each action's payoff, written with `jax.numpy`. Numbers that it
                closes over can be swept and differentiated.
            actions: a count or a list of names.

        Returns:
            A game without a table, whose policy is that of a `PopulationGame`.

        Examples:
            >>> game = jm.PopulationGame.from_fitness(lambda x: -(x**2) * jnp.array([1, 4]), ["highway", "lane"])
            >>> print(jm.action_values(game, ([0.5, 0.5],))[0])
            [-0.25 -1.  ]
        """
        return FitnessGame(function, actions)

    @property
    def seats(self) -> tuple[int, ...]:
        return (0, 0)

    def payoffs_among(self, counts: Float[Array, " kinds"], size: int, kinds: Any = None) -> Float[Array, " kinds"]:
        matrix = (self.payoffs[0] if kinds is None else self.payoffs[0][kinds][:, kinds]) * (1 / (size - 1))
        return (matrix * counts).sum(-1) - (matrix * jnp.eye(len(counts))).sum(-1)


class FitnessGame(Game):
    """What `PopulationGame.from_fitness` returns."""

    fitness: Closure

    def __init__(self, function: Callable[[Array], Any], actions: Any) -> None:
        super().__init__(list(actions) if np.ndim(actions) else actions)
        shares = jax.ShapeDtypeStruct(self.num_actions, np.float64)
        self.fitness = Closure.of(lambda x: jnp.asarray(function(x), x.dtype), shares)
        if (shape := self.fitness.traced.results.shape) != shares.shape:
            raise ValueError(f"function returns the shape {shape}, but needs a payoff per action, {shares.shape}.")

    def expected_payoffs(self, policy: Policy) -> Policy:
        return (self.fitness(policy[0]).astype(policy[0].dtype),)


def _square(payoffs: Any) -> Float[Array, "... actions actions"]:
    matrix = as_real("payoffs", payoffs)
    if matrix.ndim < 2 or not 0 < matrix.shape[-1] == matrix.shape[-2]:
        raise ValueError(f"payoffs has shape {matrix.shape}, but needs to be a square matrix.")
    return matrix
