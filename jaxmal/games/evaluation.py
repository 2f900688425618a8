"""The public view of a policy: where it spends its time, what it earns, and the game that it leaves in each state."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxmal.backend import Job, Mode, run_batch
from jaxmal.core.axes import Ranked
from jaxmal.core.checks import is_traced, real_dtype, satisfied
from jaxmal.games.base import Game
from jaxmal.games.normal_form import NormalFormGame
from jaxmal.games.play import Play
from jaxmal.games.policies import as_policy, policy_requirements, with_state_axis
from jaxmal.games.replies import best_replies, by_seat, equilibria_of


def evaluate(quantity: Callable[[Play], Any], game: Game, policy: Any, dtype: DTypeLike = np.float64) -> Any:
    """A function of one `Play`, over the leading axes of a game and a user's policy."""
    inputs = game, as_policy(game, policy)
    return run_batch(_Evaluation(quantity, is_traced(inputs), dtype=np.dtype(dtype)), inputs, throw=True)[0]


@dataclasses.dataclass(frozen=True)
class _Evaluation(Job):
    quantity: Callable[[Play], Any]
    unchecked: bool

    unit: ClassVar[str] = "policy"

    def __call__(self, inputs: tuple[Game, Ranked], mode: Mode) -> tuple[Any, Array]:
        game, arrays = inputs[0], inputs[1].value
        checks = (check for k, array in enumerate(arrays) for check in policy_requirements(game, "policy", k, array))
        valid = satisfied(itertools.chain(game.requirements(), checks) if self.unchecked else ())
        return self.quantity(Play(game, with_state_axis(game, arrays))), (~valid).astype(np.int32)

    def report(self, status: np.ndarray) -> None:
        raise ValueError("A traced policy or game is invalid; call without jit to see where.")


def _stationary(play: Play) -> Array:
    return play.stationary


def _average_reward(play: Play) -> Array:
    return play.average_reward


def _state_games(play: Play) -> tuple[Array, ...]:
    return by_seat(play.game, play.state_games)


def cell_mask(play: Play) -> Bool[Array, "states *actions"]:
    game = play.game.centred() if play.game.num_states > 1 else play.game
    return jnp.asarray(equilibria_of(best_replies(game, Play(game, play.policy).state_games)))


def stationary_distribution(game: Game, policy: Any) -> Float[Array, "... states"]:
    """The long-run share of time in each state. In a reducible chain it follows the game's `initial` distribution."""
    return evaluate(_stationary, game, policy)


def average_reward(game: Game, policy: Any) -> Float[Array, "... players"]:
    """`π · r̄`: each player's long-run reward per step, whatever the game's discount."""
    return evaluate(_average_reward, game, policy)


def state_games(game: Game, policy: Any) -> NormalFormGame:
    """`J[s, a1..aN]`: the average reward when that joint action is played in s, and the policy elsewhere.

    The last batch axis of the result is the state. A state that play never returns to has a constant game.
    """
    payoffs = evaluate(_state_games, game, policy)
    players = game.player_names if len(payoffs) == game.num_players else None
    return NormalFormGame(payoffs, player_names=players, action_names=[game.action_names[k] for k in game.seats])


def cell_of(game: Game, policy: Any) -> Bool[Array, "... states joint_action"]:
    """A mask of each state game's pure equilibria. Entries that differ only by rounding count as tied."""
    return evaluate(cell_mask, game, policy, real_dtype())
