"""One state's game as a function of the other states' policies."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmal.analysis.programs import evaluation_cost, for_rows
from jaxmal.core.arrays import normalise
from jaxmal.core.axes import Module
from jaxmal.games.base import Game, Policy
from jaxmal.games.play import Play
from jaxmal.games.policies import check_game, policy_from_cube, sobol_points
from jaxmal.games.replies import legal_profiles, reward_scales, tie_tolerance

MAX_COST = 3 * 10**7

Point = Float[Array, " dimensions"]


class CellSpace(Module):
    """Points of the unit cube stand for the other states' policies. Joint actions are flattened into entries."""

    game: Game
    state: Any

    @classmethod
    def of(cls, game: Game, state: int | str, single: str = "") -> "CellSpace":
        if not check_game(game, single=single).has_states:
            raise ValueError(
                f"game is a {type(game).__name__}, which has no states and so no cells; pass a MarkovGame."
            )
        game.require_states("Cells")
        space = cls(game, np.int32(game.state_index(state)))
        if space.cost > MAX_COST:
            raise ValueError(
                f"A search of this game's cells takes about {space.cost:.0e} operations for each policy, but the limit "
                f"is {MAX_COST:.0e}, or about 300 states. cell_of gives the cells of chosen policies."
            )
        return space

    @property
    def dimensions(self) -> int:
        return (self.game.num_states - 1) * sum(count - 1 for count in self.game.num_actions)

    @property
    def cost(self) -> int:
        """Roughly the operations in one evaluation."""
        return evaluation_cost(self.game) + math.prod(self.game.num_actions) * sum(self.game.num_actions)

    @property
    def most_points(self) -> int:
        """At which their coordinates and gains take about 1 GB."""
        return 2**27 // (self.dimensions + math.prod(self.game.num_actions) * sum(self.game.num_actions))

    def policy(self, point: Point) -> Policy:
        """The state's own policy does not affect its game, and is uniform."""
        states = jnp.arange(self.game.num_states)
        rows = jnp.pad(
            point.reshape(len(states) - 1, sum(self.game.num_actions) - self.game.num_players),
            ((0, 1), (0, 0)),
            constant_values=0.5,
        )
        policy = policy_from_cube(
            self.game, rows[jnp.where(states == self.state, -1, states - (states > self.state))].ravel()
        )
        return self.with_own(policy, [normalise(1.0 * self.game.legal_actions(k)) for k in range(len(policy))])

    def with_own(self, policy: Any, own: Any) -> Policy:
        here = (jnp.arange(self.game.num_states) == self.state)[:, None]
        return tuple(jnp.where(here, mine, x) for x, mine in zip(policy, own, strict=True))

    def tables(self, policy: Policy) -> Float[Array, "entries players"]:
        """The state's game, less a constant and relative to the rewards."""
        game = self.game.centred()
        tables = jnp.stack([table.ravel() for table in Play(game, policy).state_game(self.state)], -1)
        return tables / jnp.stack(reward_scales(game))

    def gains(self, policy: Policy, entries: Any = slice(None)) -> Float[Array, "*entries deviations"]:
        """What each player would lose by each deviation from each joint action.

        An equilibrium has none that is negative. An illegal deviation loses 1, and an illegal joint action −1.
        """
        numbers = np.arange(math.prod(self.game.num_actions)).reshape(self.game.num_actions)
        moves = [(k, shift) for k, count in enumerate(numbers.shape) for shift in range(1, count)] or [(0, 0)]
        players = np.array([k for k, _ in moves])
        others = jnp.asarray(np.stack([np.roll(numbers, shift, k).ravel() for k, shift in moves], -1))[entries]
        legal = legal_profiles(self.game)[self.state].ravel()
        tables = self.tables(policy)
        losses = tables[entries][..., players] - tables[others, players]
        return jnp.where(legal[entries][..., None], jnp.where(legal[others] & (numbers.size > 1), losses, 1), -1)

    def flat_gains(self, point: Point) -> Float[Array, " gains"]:
        return self.gains(self.policy(point)).ravel()

    def slack(self, point: Point) -> Float[Array, " entries"]:
        """Positive for the equilibria, ties included, and negative for the rest."""
        return self.gains(self.policy(point)).min(-1) + tie_tolerance(self.game) + 1e-300

    def sample(self, count: int) -> np.ndarray:
        return sobol_points(count, self.dimensions)

    def each(self, method: str, points: np.ndarray) -> Any:
        """A method's results at many points."""
        return for_rows(getattr(CellSpace, method), (self,), points)
