"""Players on a network, each of whom takes one action against all its neighbours."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmal.core.arrays import einsum
from jaxmal.core.axes import own_axes, replace
from jaxmal.core.checks import Requirement, as_real, finite
from jaxmal.core.placement import placed
from jaxmal.core.tables import rows_of
from jaxmal.games.base import Game, Policy, check_size
from jaxmal.games.edges import as_edges, places_among_own
from jaxmal.games.names import as_names


class NetworkGame(Game):
    """`f_i = Σ_j A_ij x_j`, over the neighbours j of player i: a polymatrix game.

    A policy or `QValues` is a 1-tuple of `(..., players, actions)`. Leading axes on the payoffs make a batch of games.

    Args:
        edges: an integer array `(edges, 2)`, a symmetric SciPy sparse matrix of zeros and ones, or a networkx graph.
            A graph's nodes are numbered in order, unless they are the numbers from 0; its weights are not used.
        payoffs: `[a, b]`, one symmetric game on every edge.
        edge_payoffs: in place of that, `[e, k, a, b]` pays end k of edge e when its first end plays a and its second b.
        players: by default as many as the edges mention. A player without neighbours earns 0.
        average: whether each player's payoff is divided by its number of neighbours.

    Example:
        >>> path = jm.NetworkGame([[0, 1], [1, 2]], [[4, 0], [3, 2]])
        >>> print(jm.average_reward(path, ([[1, 0], [1, 0], [0, 1]],)))
        [4. 4. 3.]
    """

    payoffs: Float[Array, "... actions actions"] | None = eqx.field(metadata=own_axes(2))
    edge_payoffs: Float[Array, "... edges 2 actions actions"] | None = eqx.field(metadata=own_axes(4))
    edges: Int[Array, "edges 2"] = eqx.field(metadata=own_axes(2))
    degrees: Int[Array, " players"] = eqx.field(metadata=own_axes(1))
    # For each end of an edge, how many of that player's edges come before it.
    places: Int[Array, "edges 2"] = eqx.field(metadata=own_axes(2))
    max_degree: int = eqx.field(static=True)
    average: bool = eqx.field(static=True)

    def __init__(
        self,
        edges: Any,
        payoffs: Any = None,
        *,
        edge_payoffs: Any = None,
        players: int | None = None,
        average: bool = False,
        action_names: Sequence[Any] | None = None,
    ) -> None:
        if (payoffs is None) == (edge_payoffs is None):
            raise TypeError("A NetworkGame needs either payoffs, for all its edges, or edge_payoffs, for each.")
        pairs, players = as_edges(edges, players)
        self.payoffs = None if payoffs is None else as_real("payoffs", payoffs)
        self.edge_payoffs = None if edge_payoffs is None else as_real("edge_payoffs", edge_payoffs)
        shape, leading = self.reward_arrays[0].shape, () if edge_payoffs is None else (len(pairs), 2)
        if not shape or not shape[-1] or shape[-2 - len(leading) :] != (*leading, shape[-1], shape[-1]):
            axes = f"(edges, 2, actions, actions), with {len(pairs)} edges" if leading else "(actions, actions)"
            raise ValueError(f"{self._argument} has shape {shape}, but needs to end in {axes}.")
        super().__init__(as_names("action_names", action_names, shape[-1]), players=players)
        degrees = np.bincount(pairs.ravel(), minlength=players).astype(np.int32)
        self.edges, self.degrees, self.places = map(placed, (pairs, degrees, places_among_own(pairs)))
        self.max_degree, self.average = int(degrees.max()), bool(average)

    @property
    def _argument(self) -> str:
        return "edge_payoffs" if self.payoffs is None else "payoffs"

    def requirements(self) -> Iterator[Requirement]:
        yield finite(self._argument, self.reward_arrays[0])

    @property
    def reward_arrays(self) -> tuple[Array, ...]:
        return (getattr(self, self._argument),)

    def with_rewards(self, rewards: Sequence[Array]) -> Self:
        return replace(self, **{self._argument: rewards[0]})

    def _tables(self) -> list[Float[Array, "#edges own other"]]:
        """For each end."""
        if self.payoffs is not None:
            return [self.payoffs[None]] * 2
        return [self.reward_arrays[0][:, 0], self.reward_arrays[0][:, 1].mT]

    def _total(self, terms: Sequence[Float[Array, "#edges ..."]]) -> Float[Array, "players ..."]:
        """Over each player's edges, of a term for each end."""
        total = jnp.zeros((len(self.degrees), *terms[0].shape[1:]), terms[0].dtype)
        for end, term in enumerate(terms):
            total = total.at[self.edges[:, end]].add(term, mode="clip", wrap_negative_indices=False)
        return self._averaged(total)

    def _averaged(self, total: Float[Array, "players ..."]) -> Array:
        return (total.T * (1 / jnp.maximum(self.degrees, 1).astype(total.dtype))).T if self.average else total

    def expected_payoffs(self, policy: Policy) -> Policy:
        met = [rows_of(policy[0], self.edges[:, end]) for end in (1, 0)]
        if self.payoffs is not None:
            return (einsum("ib,ab->ia", self._total(met), self.payoffs),)
        return (self._total([einsum("eab,eb->ea", *pair) for pair in zip(self._tables(), met, strict=True)]),)

    def payoff_distribution(self, policy: Policy) -> tuple[tuple[Array, Array], ...]:
        (players, count), degree = policy[0].shape, self.max_degree
        what = "The table of each player's neighbours' joint actions, which a rule that is not linear in rewards needs,"
        check_size(what, players * count ** min(degree + 1, 64))
        # A missing neighbour takes its first action and pays nothing.
        chances = jnp.broadcast_to(jnp.eye(count)[0], (degree, players, count))
        tables = jnp.zeros((degree, players, count, count))
        for end, table in enumerate(self._tables()):
            place = self.places[:, end], self.edges[:, end]
            chances = chances.at[place].set(rows_of(policy[0], self.edges[:, 1 - end]))
            tables = tables.at[place].set(table.mT)
        chance, payoffs = jnp.ones((players, 1)), jnp.zeros((players, 1, count))
        for own, table in zip(chances, tables, strict=True):
            chance = jax.lax.collapse(chance[:, :, None] * own[:, None], 1)
            payoffs = jax.lax.collapse(payoffs[:, :, None] + table[:, None], 1, 3)
        return ((chance, self._averaged(payoffs)),)

    def reward_bounds(self, player: int) -> tuple[Array, Array]:
        lows, highs = ([bound(table, -1) for table in self._tables()] for bound in (jnp.min, jnp.max))
        return self._total(lows).min(), self._total(highs).max()
