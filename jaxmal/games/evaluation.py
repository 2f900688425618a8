"""The public view of a policy: where it spends its time, what it earns, and the game that it leaves in each state."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxmal.backend import Job, Mode, run_batch
from jaxmal.core.arrays import einsum
from jaxmal.core.axes import Ranked, replace
from jaxmal.core.checks import Numbers, is_traced, real_dtype, satisfied
from jaxmal.core.derivatives import variation
from jaxmal.games.base import MAX_ENTRIES, Game, PolicyLike, with_exact_discounts
from jaxmal.games.chains import restart_rate
from jaxmal.games.normal_form import NormalFormGame
from jaxmal.games.play import Play
from jaxmal.games.policies import (
    as_policy,
    policy_requirements,
    with_state_axis,
)
from jaxmal.games.pure import PurePlay, is_pure
from jaxmal.games.replies import best_replies, by_seat, equilibria_of
from jaxmal.games.states import as_initial, initial_chances, initial_requirements

# With more states, a chain's own solves beat those that give all passages, and pure policies get a way of their own.
_MANY_STATES = 32
_INVALID, _MIXED = 1, 2


def evaluate(
    quantity: Callable[[Play], Any],
    game: Game,
    policy: Any,
    initial: Any = None,
    *,
    dtype: DTypeLike = np.float64,
    pure: bool = False,
) -> Any:
    """A function of one `Play`, over the leading axes of a game and a user's policy.

    `pure` says whether a `PurePlay` will do.
    """
    inputs = game, as_policy(game, policy), None if initial is None else as_initial(game, initial)
    large = game.num_states > _MANY_STATES
    pure = pure and large and getattr(game, "successors", None) is not None
    job = _Evaluation(quantity, is_traced(inputs), large, pure, real_dtype() != dtype, dtype=np.dtype(dtype))
    return run_batch(job, inputs, throw=True)[0]


@dataclasses.dataclass(frozen=True)
class _Evaluation(Job):
    quantity: Callable[[Play], Any]
    unchecked: bool
    large: bool
    pure: bool
    widens: bool

    unit: ClassVar[str] = "policy"

    @property
    def compact(self) -> bool:  # type: ignore[override]
        return self.large

    def __call__(self, inputs: tuple[Game, Ranked, Ranked | None], mode: Mode) -> tuple[Any, Array]:
        game, policy, initial = inputs[0], with_state_axis(inputs[0], inputs[1].value), inputs[2]
        own = (each for k, x in enumerate(inputs[1].value) for each in policy_requirements(game, "policy", k, x))
        checks = itertools.chain(game.requirements(), own, initial_requirements(game, initial))
        status = jnp.where(satisfied(checks if self.unchecked else ()), 0, _INVALID)
        game = replace(game, initial=initial_chances(game, initial)) if game.has_states else game
        game = with_exact_discounts(game) if self.widens else game

        def of(kind: type[Play]) -> Callable[[], Any]:
            return lambda: self.quantity(kind(game, policy))

        if not self.pure or mode != Mode.PLAIN:
            results = of(Play)()
        elif game.num_states**2 <= MAX_ENTRIES:
            results = jax.lax.cond(is_pure(Play(game, policy)), of(PurePlay), of(Play))
        else:
            results, status = of(PurePlay)(), jnp.where(is_pure(Play(game, policy)), status, _MIXED)
        return results, status.astype(np.int32)

    def report(self, status: np.ndarray) -> None:
        if (status == _MIXED).any():
            raise ValueError(
                f"A policy is mixed, but beyond {math.isqrt(MAX_ENTRIES):,} states only pure ones can be evaluated. "
                "If it is greedy, its Q-values have ties; break them, for instance by argmax."
            )
        raise ValueError("A traced policy or game is invalid; call without jit to see where.")


def _stationary(play: Play) -> Array:
    shares = play.long_run if play.game.num_states > _MANY_STATES else play.stationary
    # A state that only restarts lead to has a share of exactly 0.
    return jnp.where(shares < 1e20 * restart_rate(shares), variation(shares), shares)


def _average_reward(play: Play) -> Array:
    return einsum("s,sk->k", _stationary(play), play.rewards)


def _state_games(play: Play) -> tuple[Array, ...]:
    return by_seat(play.game, play.state_games)


def cell_mask(play: Play) -> Bool[Array, "states *actions"]:
    game = play.game.centred() if play.game.num_states > 1 else play.game
    return jnp.asarray(equilibria_of(best_replies(game, Play(game, play.policy).state_games)))


def stationary_distribution(
    game: Game, policy: PolicyLike, *, initial: str | Numbers | None = None
) -> Float[Array, "... states"]:
    """The long-run share of time in each state.

    Args:
        initial: a state's name, indices or a distribution; by default the game's. It matters in a reducible chain.

    Returns:
        An array `(..., states)`.

    Examples:
        >>> game = jm.with_memory(jm.games.prisoners_dilemma(), 1)
        >>> repeat = [[1, 0], [1, 0], [0, 1], [0, 1]], [[1, 0], [0, 1], [1, 0], [0, 1]]
        >>> print(jm.stationary_distribution(game, repeat, initial="C,D"))
        [0. 0. 1. 0.]
    """
    return evaluate(_stationary, game, policy, initial, pure=True)


def average_reward(
    game: Game, policy: PolicyLike, *, initial: str | Numbers | None = None
) -> Float[Array, "... players"]:
    """`π · r̄`: each player's long-run reward per step, whatever the game's discount.

    Args:
        initial: as in `stationary_distribution`.

    Returns:
        An array `(..., players)`.

    Examples:
        >>> print(jm.average_reward(jm.games.stag_hunt(), ([1, 0], [1, 0])))
        [4. 4.]
    """
    return evaluate(_average_reward, game, policy, initial, pure=True)


def state_games(game: Game, policy: PolicyLike) -> NormalFormGame:
    """`J[s, a1..aN]`: the average reward when that joint action is played in s, and the policy elsewhere.

    The last batch axis of the result is the state. A state that play never returns to has a constant game.

    Args:
        policy: an array per player, with any leading axes.

    Returns:
        A batch of normal forms.

    Examples:
        >>> game = jm.games.two_state_prisoners_dilemma()
        >>> print(f"{jm.state_games(game, ([[1, 0], [0.7, 0.3]], [[1, 0], [0.2, 0.8]])).payoffs[0][0, 0, 0]:.4f}")
        0.2770
    """
    payoffs = evaluate(_state_games, game, policy)
    players = game.player_names if len(payoffs) == game.num_players else None
    return NormalFormGame(payoffs, player_names=players, action_names=[game.action_names[k] for k in game.seats])


def cell_of(game: Game, policy: PolicyLike) -> Bool[Array, "... states joint_action"]:
    """A mask of each state game's pure equilibria. Entries that differ only by rounding count as tied.

    Args:
        policy: an array per player, with any leading axes.

    Returns:
        A mask `(..., states, a1..aN)`.

    Examples:
        >>> print(jm.cell_of(jm.games.stag_hunt(), ([1, 0], [1, 0]))[0])
        [[ True False]
         [False  True]]
    """
    return evaluate(cell_mask, game, policy, dtype=real_dtype())
