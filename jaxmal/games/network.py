"""Players on a network, each of whom takes one action against all its neighbours."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmal.core.arrays import einsum
from jaxmal.core.axes import own_axes, replace
from jaxmal.core.checks import Numbers, Requirement, as_real, finite
from jaxmal.core.placement import placed
from jaxmal.core.tables import row, rows_of
from jaxmal.games.base import Game, Policy, check_size
from jaxmal.games.edges import Ends, as_edges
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

    Examples:
        >>> path = jm.NetworkGame([[0, 1], [1, 2]], [[4, 0], [3, 2]])
        >>> print(jm.average_reward(path, ([[1, 0], [1, 0], [0, 1]],)))
        [4. 4. 3.]
    """

    payoffs: Float[Array, "... actions actions"] | None = eqx.field(metadata=own_axes(2))
    edge_payoffs: Float[Array, "... edges 2 actions actions"] | None = eqx.field(metadata=own_axes(4))
    edges: Int[Array, "edges 2"] = eqx.field(metadata=own_axes(2))
    # The ends of all edges are sorted by player, so that a sum over each one's edges goes through memory in order.
    ends: Ends = eqx.field(metadata=own_axes(1))
    max_degree: int = eqx.field(static=True)
    average: bool = eqx.field(static=True)

    def __init__(
        self,
        edges: Any,
        payoffs: Numbers | None = None,
        *,
        edge_payoffs: Numbers | None = None,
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
        ends = Ends.of(pairs, players)
        self.edges, self.ends = jax.tree.map(placed, (pairs, ends))
        self.max_degree, self.average = int(np.diff(ends.first).max()), bool(average)

    @property
    def degrees(self) -> Int[Array, " players"]:
        return jnp.diff(self.ends.first)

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

    def _tables(self) -> Float[Array, "#ends own other"]:
        if self.payoffs is not None:
            return self.payoffs[None]
        first, second = jnp.unstack(self.reward_arrays[0], axis=1)
        return rows_of(jax.lax.collapse(jnp.stack([first, second.mT], 1), 0, 2), self.ends.index)

    def _total(self, terms: Float[Array, "#ends ..."]) -> Float[Array, "players ..."]:
        total = jnp.zeros((len(self.ends.first) - 1, *terms.shape[1:]), terms.dtype).at[self.ends.player]
        return self._averaged(total.add(terms, indices_are_sorted=True, mode="clip", wrap_negative_indices=False))

    def _averaged(self, total: Float[Array, "players ..."]) -> Array:
        return (total.T * (1 / jnp.maximum(self.degrees, 1).astype(total.dtype))).T if self.average else total

    def expected_payoffs(self, policy: Policy) -> Policy:
        met = rows_of(policy[0], self.ends.neighbour)
        if self.payoffs is not None:
            return (einsum("ib,ab->ia", self._total(met), self.payoffs),)
        return (self._total(einsum("eab,eb->ea", self._tables(), met)),)

    def sample_by_row(self, policy: Policy, actions: tuple[Array, ...], random: Array) -> Callable[[int, Array], Array]:
        return lambda _, player: self.payoffs_of(player, actions[0])

    def payoffs_of(self, player: Int[Array, ""], actions: Int[Array, " players"]) -> Float[Array, " actions"]:
        """Against its neighbours' actions, at the cost of its own edges."""
        (count,), array, (low, high) = self.num_actions, self.reward_arrays[0], self.ends.of_player(player)

        def add(end: Array, total: Array) -> Array:
            met = row(actions, row(self.ends.neighbour, end)) == np.arange(count, dtype=np.int32)
            if self.payoffs is not None:
                return total + met
            table = row(jax.lax.collapse(array, 0, 2), index := row(self.ends.index, end))
            return total + jnp.where(met, jnp.where(index % 2 == 0, table, table.T), 0).sum(-1)

        zeros = jnp.zeros(count, array.dtype if self.payoffs is None else np.int32)
        total = jax.lax.fori_loop(low, high, add, zeros).astype(array.dtype)
        total = total if self.payoffs is None else (self.payoffs * total).sum(-1)
        return total * (1 / jnp.maximum(high - low, 1).astype(array.dtype)) if self.average else total

    def payoff_distribution(self, policy: Policy) -> tuple[tuple[Array, Array], ...]:
        (players, count), degree = policy[0].shape, self.max_degree
        what = "The table of each player's neighbours' joint actions, which a rule that is not linear in rewards needs,"
        check_size(what, players * count ** min(degree + 1, 64))
        # A missing neighbour takes its first action and pays nothing.
        place = jnp.arange(len(self.ends.player)) - self.ends.first[self.ends.player], self.ends.player
        chances = jnp.broadcast_to(jnp.eye(count)[0], (degree, players, count))
        chances = chances.at[place].set(rows_of(policy[0], self.ends.neighbour))
        tables = jnp.zeros((degree, players, count, count)).at[place].set(self._tables().mT)
        chance, payoffs = jnp.ones((players, 1)), jnp.zeros((players, 1, count))
        for own, table in zip(chances, tables, strict=True):
            chance = jax.lax.collapse(chance[:, :, None] * own[:, None], 1)
            payoffs = jax.lax.collapse(payoffs[:, :, None] + table[:, None], 1, 3)
        return ((chance, self._averaged(payoffs)),)

    def reward_bounds(self, player: int) -> tuple[Array, Array]:
        return self._total(self._tables().min(-1)).min(), self._total(self._tables().max(-1)).max()
