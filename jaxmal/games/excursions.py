"""The mean of reward over duration on an excursion from a state, which is what a network of automata learns from."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import roots_legendre

from jaxmal.core.arrays import einsum
from jaxmal.games.chains import accumulate
from jaxmal.games.play import Play


def _quadrature(nodes: int = 48, resolution: float = 1e-10) -> tuple[np.ndarray, np.ndarray]:
    """Nodes `1 − z` and weights on [0, 1]. They crowd towards z = 1, where slow returns put their mass."""
    points, weights = roots_legendre(nodes)
    span = np.log1p(1 / resolution)
    gaps = resolution * np.expm1(span * (points + 1) / 2)
    return gaps, weights * span / 2 * (gaps + resolution)


def mean_reward_rates(play: Play, player: int) -> Float[Array, "states *actions"]:
    """`β[s, a1..aN] = E[Δr / Δt] = ∫₀¹ E[Δr z^(Δt − 1)] dz`, from a joint action in s until the return to s."""
    game = play.game
    rewards = game.outcome_rewards(player)
    gaps, weights = map(jnp.asarray, _quadrature())
    identity = jnp.eye(game.num_states)[..., None]
    # E[z^Δt] and E[Δr z^Δt] on the way from each state to each other, with an axis for z, from one resolvent.
    resolvent = accumulate((1 - gaps) * play.chain[..., None], identity + 0 * gaps, gaps)
    arrival = resolvent / (identity * resolvent).sum(0)
    gathered = einsum("oiz,itz->otz", resolvent, (1 - identity) * einsum("ij,jtz->itz", play.flow(rewards), arrival))
    gathered = (1 - gaps) * (gathered - arrival * (identity * gathered).sum(0))
    arrival, gathered = (einsum("otz,z->ot", integrand, weights) for integrand in (arrival, gathered))
    chance, following = game.outcomes()
    origin = jnp.arange(game.num_states).reshape(-1, *(1,) * (following.ndim - 1))
    return (chance * (rewards * arrival[following, origin] + gathered[following, origin])).sum(-1)
