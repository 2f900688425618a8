"""The mean of reward over duration on an excursion from a state, which is what a network of automata learns from."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import roots_legendre

from jaxmal.core.arrays import einsum
from jaxmal.games.chains import accumulate
from jaxmal.games.play import Play


@functools.cache
def _quadrature(nodes: int = 48, resolution: float = 1e-10) -> tuple[np.ndarray, np.ndarray]:
    """Nodes `1 − z` and weights on [0, 1]. They crowd towards z = 1, where slow returns put their mass."""
    points, weights = roots_legendre(nodes)
    span = np.log1p(1 / resolution)
    gaps = resolution * np.expm1(span * (points + 1) / 2)
    return gaps, weights * span / 2 * (gaps + resolution)


def mean_reward_rates(play: Play, player: int) -> Float[Array, "states *actions"]:
    """`β[s, a1..aN] = E[Δr / Δt] = ∫₀¹ E[Δr z^(Δt − 1)] dz`, from a joint action in s until the return to s."""
    play.game.require_states("The excursions of automata, and so their mean field,")
    return play.with_jacobian(
        functools.partial(_rates, player=player), functools.partial(_jacobian, player=player), any_chain=True
    )


def _transforms(play: Play, player: int) -> tuple[Array, Array, Float[Array, "states z"]]:
    """`E[z^Δt]` and `E[Δr z^Δt]` on the way from each state to each other, and the resolvent's diagonal."""
    gaps, identity = jnp.asarray(_quadrature()[0]), jnp.eye(play.game.num_states)[..., None]
    resolvent = accumulate((1 - gaps) * play.chain[..., None], identity + 0 * gaps, gaps)
    arrival = resolvent / (returns := (identity * resolvent).sum(0))
    flow = play.flow(play.game.outcome_rewards(player))
    gathered = einsum("oiz,itz->otz", resolvent, (1 - identity) * einsum("ij,jtz->itz", flow, arrival))
    return arrival, (1 - gaps) * (gathered - arrival * (identity * gathered).sum(0)), returns


def _rates(play: Play, player: int) -> Float[Array, "states *actions"]:
    game, weights = play.game, jnp.asarray(_quadrature()[1])
    arrival, gathered = (einsum("otz,z->ot", integrand, weights) for integrand in _transforms(play, player)[:2])
    (chance, following), rewards = game.outcomes(), game.outcome_rewards(player)
    origin = jnp.arange(game.num_states).reshape(-1, *(1,) * (following.ndim - 1))
    return (chance * (rewards * arrival[following, origin] + gathered[following, origin])).sum(-1)


def _jacobian(play: Play, player: int) -> Float[Array, "states *actions states actions"]:
    """That of `∫ E[z^(Δt − 1) exp(θ Δr)] dz` has a short form, and β is its derivative in θ at 0."""
    (gaps, weights), (arrival, gathered, returns) = _quadrature(), _transforms(play, player)
    game, shape = play.game, (play.game.num_states, *play.game.num_actions)

    def after_action(values: Array, weights: Array | None = None) -> Float[Array, "states *actions target z"]:
        return play.next_mean(jax.lax.collapse(values, 1)[None], weights).reshape(*shape, *values.shape[1:])

    def at(ahead: Array, arrival: Array, returns: Array) -> Array:
        flat = jax.lax.collapse(ahead, 1, -2)
        # To i, before the return to s.
        visits = returns * (flat - jnp.einsum("sesz->sez", flat)[:, :, None] * arrival[:, None])
        effects = play.by_action(ahead) * weights * (1 - gaps)
        return einsum("seiz,iasz->seia", visits, effects).reshape(*shape, game.num_states, -1)

    on_ahead = after_action(gathered) + after_action(arrival, game.outcome_rewards(player))
    on_returns = returns**2 * (1 - gaps) * jnp.einsum("ssz->sz", play.average(on_ahead))
    return jax.jvp(at, (after_action(arrival), arrival, returns), (on_ahead, gathered, on_returns))[1]
