"""Play that is differentiated in many directions at once.

Each direction would repeat the solve of the chain, so a Jacobian would be quartic in the states. But a change in one
state acts on an excursion only through the visits to that state, and one solve gives all of those.
"""

import math
from collections.abc import Callable
from functools import cached_property

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import Array, Float

from jaxmal.core.derivatives import is_perturbed
from jaxmal.games.base import Game, Policy
from jaxmal.games.play import Play

# With fewer states, their shares alone are not worth compiling all the passages.
_MANY_FOR_SHARES = 40


def has_many_states(game: Game) -> bool:
    """With fewer, solving the chain again takes less time than a product with the Jacobian."""
    return game.has_states and game.num_states >= math.prod(game.num_actions) * sum(game.num_actions)


class JacobianPlay(Play):
    def with_jacobian(
        self, quantity: Callable[[Play], Array], jacobian: Callable[[Play], Array], any_chain: bool = False
    ) -> Array:
        @jax.custom_jvp
        def function(game: Game, policy: Policy) -> Array:
            return quantity(Play(game, policy))

        def derivative(primals: tuple[Game, Policy], tangents: tuple[Game, Policy]) -> tuple[Array, Array]:
            (game, policy), in_game = primals, any(map(is_perturbed, jax.tree.leaves(tangents[0])))
            on_game, on_policy = jax.tree.map(
                lambda tangent, x: zero_from_primal(x) if isinstance(tangent, SymbolicZero) else tangent,
                tangents,
                primals,
            )
            if in_game:
                return jax.jvp(function.fun, primals, (on_game, on_policy))
            play = Play(game, policy)

            def in_closed_form() -> Array:
                return jnp.tensordot(jacobian(play), jnp.concatenate(on_policy, -1), 2)

            if any_chain:
                return quantity(play), in_closed_form()
            # Subtracting times of passage costs as many digits as those have.
            accurate = play.passages[..., 0].max() < jnp.finfo(play.chain.dtype).eps ** -0.45
            return quantity(play), jax.lax.cond(
                accurate,
                in_closed_form,
                lambda: jax.jvp(lambda policy: function.fun(game, policy), (policy,), (on_policy,))[1],
            )

        function.defjvp(derivative, symbolic_zeros=True)
        return function(self.game.fully_observed(), self.acting)

    @cached_property
    def _excursions(self) -> Float[Array, "states entries+1 kinds"]:
        return self.with_jacobian(_excursions, _excursion_jacobian)

    @cached_property
    def long_run(self) -> Float[Array, " states"]:
        return self.stationary if self.game.num_states > _MANY_FOR_SHARES else super().long_run

    @cached_property
    def away(self) -> Float[Array, "states *actions kinds"]:
        return self._excursions[:, :-1].reshape(self.game.num_states, *self.game.num_actions, -1)

    @cached_property
    def elsewhere(self) -> Float[Array, "states kinds"]:
        return self._excursions[:, -1]

    @cached_property
    def absence(self) -> Float[Array, " states"]:
        return self.average(self.away[..., 0])


def _excursions(play: Play) -> Float[Array, "states entries+1 kinds"]:
    return jnp.concatenate([jax.lax.collapse(play.away, 1, -1), play.elsewhere[:, None]], 1)


def _excursion_jacobian(play: Play) -> Float[Array, "states entries+1 kinds states actions"]:
    """For an irreducible chain, in which play is never `elsewhere`."""
    game, passages = play.game, play.passages
    ahead = play.next_mean(jax.lax.collapse(passages.swapaxes(0, 1), 1)[None])
    ahead = ahead.reshape(*ahead.shape[:-1], game.num_states, -1)
    times = jax.lax.collapse(ahead[..., 0], 1, -1)
    # To i, on an excursion from s: π[i] times what it saves to go to i directly, and not by way of s.
    visits = play.stationary * (jnp.einsum("ses->se", times)[..., None] + passages[..., 0].T[:, None] - times)
    stages = [game.stage_rewards(k) for k in range(game.num_players)]
    gathered = ahead + jnp.stack([jnp.zeros_like(stages[0]), *stages], -1)[..., None, :]
    effects = play.by_action(gathered) - passages.swapaxes(0, 1)[:, None]
    return jnp.pad(visits, ((0, 0), (0, 1), (0, 0)))[:, :, None, :, None] * jnp.einsum("iask->skia", effects)[:, None]
