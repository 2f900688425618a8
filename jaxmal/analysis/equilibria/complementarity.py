"""The search for equilibria of any game, as roots of one system of equations.

Each action has an unknown `u`, which stands for its probability where positive and for its shortfall from the best
payoff where negative. Each player and state has a value. Smoothing the corner between the two by `t` gives a curve that
leads from an easy problem at t = 1 to an equilibrium at t = 0.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from jaxmal.analysis.programs import for_rows, on_xla
from jaxmal.analysis.roots import approach_root, step_along
from jaxmal.analysis.rows import Rows
from jaxmal.core.arrays import normalise
from jaxmal.games.base import Game, Policy
from jaxmal.games.play import Play
from jaxmal.games.replies import reward_scales

_MOST_STEPS = 5000
# Unknowns. With more, LAPACK is faster.
_MOST_IN_LANES = 64


class Conditions(NamedTuple):
    """Unknowns form a table with a row per state: all players' `u`, then their values."""

    game: Game  # With centred rewards.
    discounts: Float[Array | np.ndarray, " players"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.game.num_states, sum(self.game.num_actions) + self.game.num_players

    def by_player(self, table: Array) -> list[Array]:
        return jnp.split(table, np.cumsum(self.game.num_actions), -1)

    def residual(
        self, table: Array, values: Array, t: Array | float = 0.0, prior: Any = None, signs: Any = None
    ) -> Array:
        """`values` are the next state's, and equal the table's own at a solution. `signs` hold the support fixed."""
        game, (*unknowns, own_values) = self.game, self.by_player(table)
        legal = [game.legal_actions(k) for k in range(game.num_players)]
        signs = jnp.where(table > 0, 1, -1) if signs is None else signs.reshape(self.shape)
        sizes = self.by_player(signs * table if prior is None else jnp.sqrt(table**2 + 4 * t**2 * prior))[:-1]
        play = Play(game, tuple(mask * (size + u) / 2 for mask, size, u in zip(legal, sizes, unknowns, strict=True)))
        # Values relative to their mean stay well conditioned as the discount nears 1, and are the biases at 1.
        future = play.next_mean((self.discounts * (values - values.mean(0)))[None])
        gaps = []
        for k, scale in enumerate(reward_scales(game)):
            payoffs = (1 - t) * play.average(game.stage_rewards(k) / scale + future[..., k], k)
            gaps.append(
                jnp.where(legal[k], payoffs + (sizes[k] - unknowns[k]) / 2 - own_values[:, k, None], unknowns[k] + 1)
            )
        return jnp.concatenate([*gaps, jnp.stack([x.sum(-1) - 1 for x in play.policy], -1)], -1)

    def equations(self, point: Array, t: Array | float = 0.0, prior: Any = None, signs: Any = None) -> Array:
        table = point.reshape(self.shape)
        return self.residual(table, table[:, -self.game.num_players :], t, prior, signs).ravel()

    def jacobian(self, point: Array, t: Array, prior: Array) -> Array:
        """In the unknowns and `t`. States interact only through the values, so all their rows are perturbed at once."""
        (states, width), players = self.shape, self.game.num_players
        table = point.reshape(self.shape)
        local, coupling, by_t = jax.jacfwd(
            lambda row, values, t: self.residual(table + row, values, t, prior), (0, 1, 2)
        )(jnp.zeros(width), table[:, -players:], t)
        full = jnp.eye(states)[:, None, :, None] * local[:, :, None] + jnp.pad(
            coupling, ((0, 0),) * 3 + ((width - players, 0),)
        )
        return jnp.concatenate([full.reshape(len(point), -1), by_t.reshape(-1, 1)], 1)

    def policy(self, point: Array) -> Policy:
        *unknowns, _ = self.by_player(point.reshape(self.shape))
        return tuple(
            normalise(jnp.where(self.game.legal_actions(k) & (u > 1e-9), u, 0)) for k, u in enumerate(unknowns)
        )


def _from_guess(conditions: Conditions, guess: Float[Array, " unknowns"], keep_support: Array) -> tuple[Policy, Array]:
    def equations(point: Array) -> Array:
        return conditions.equations(point, signs=jnp.where(jnp.where(keep_support, guess, point) > 0, 1, -1))

    root = approach_root(equations, guess, 20)
    return conditions.policy(root.point), abs(jnp.diagonal(jax.scipy.linalg.lu_factor(root.jacobian)[0])).min() < 1e-6


_from_large_guess = on_xla(_from_guess)


def from_guesses(conditions: Conditions, guesses: np.ndarray, keep_support: np.ndarray) -> tuple[Rows, np.ndarray]:
    """Candidates, and whether the equations are singular there. It finds unstable equilibria too, from nearby."""
    if guesses.shape[1] <= _MOST_IN_LANES:
        return for_rows(_from_guess, (conditions,), guesses, keep_support)
    found = [_from_large_guess(conditions, *pair) for pair in zip(guesses, keep_support, strict=True)]
    return jax.tree.map(lambda *parts: np.stack(parts), *found)


@on_xla
def _linearised(conditions: Conditions, point: Array) -> tuple[Array, Array]:
    return conditions.jacobian(point, jnp.zeros(()), jnp.ones(conditions.shape))[:, :-1], conditions.equations(point)


def refined(conditions: Conditions, point: np.ndarray) -> np.ndarray:
    """After Newton's steps. Patient players make the equations so ill-conditioned that normal equations lose them."""
    for _ in range(6):
        if np.isfinite((linear := jax.device_get(_linearised(conditions, point)))[0]).all():
            point = point - scipy.linalg.lstsq(*linear, 1e-14, lapack_driver="gelsy")[0]
    return point


@on_xla
def along_curve(conditions: Conditions, prior: Float[Array, "states width"]) -> Float[Array, " unknowns"]:
    """The end of the curve that starts at a random `prior`. In almost any game it lies next to an equilibrium."""
    game = conditions.game
    shares = [normalise(game.legal_actions(k) * x) for k, x in enumerate(conditions.by_player(prior)[:-1])]
    ones = jnp.ones((game.num_states, game.num_players))
    prior = jnp.concatenate([*shares, ones], -1)
    # At t = 1 the policy is the prior, and each shortfall and value is 1.
    start = jnp.append(jnp.concatenate([*(x - 1 for x in shares), ones], -1), 1)

    def equations(point: Array) -> Array:
        return conditions.equations(point[:-1], point[-1], prior)

    def advance(state: Any) -> Any:
        point, tangent, length, count = state
        # Aim no further than a tenth of the way that is left.
        length = jnp.where(tangent[-1] < 0, jnp.minimum(length, -0.9 * point[-1] / tangent[-1]), length)
        step = step_along(
            equations, point, tangent, length, lambda point: conditions.jacobian(point[:-1], point[-1], prior)
        )
        keep = (step.sound | (count == 0)) & (step.point[-1] > 0)
        length = jnp.where(keep, jnp.maximum(length, 0.1 * (count == 0)) / jnp.clip(step.strain, 0.4, 2), length / 2)
        return jnp.where(keep, step.point, point), jnp.where(keep, step.tangent, tangent), length, count + 1

    def underway(state: Any) -> Array:
        return (state[0][-1] > 1e-7) & ((state[2] > 1e-13) | (state[3] == 0)) & (state[3] < _MOST_STEPS)

    return jax.lax.while_loop(underway, advance, (start, jnp.zeros_like(start).at[-1].set(-1), 0.0, 0))[0][:-1]
