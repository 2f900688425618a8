"""What a user's kind of game computes at this moment, so that compiled code is reused only while it is right."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmal.core.axes import replace, unbatched_types
from jaxmal.core.checks import is_traced
from jaxmal.core.fingerprints import Traced
from jaxmal.games.base import Game, Policy


def code_of_game(game: Game) -> Traced:
    """It also checks the shapes of the answers."""
    name = type(game).__name__

    def calls(game: Game, policy: Policy, actions: Any, random: Any) -> Any:
        answers = [game.expected_payoffs(policy), game.sample_payoffs(policy, actions, random)]
        for method, answer in zip(("expected_payoffs", "sample_payoffs"), answers, strict=True):
            found, needed = jax.tree.map(jnp.shape, (answer, policy))
            if found != needed and not game.hides_state:
                raise ValueError(
                    f"{name}.{method} returns the shapes {found}, but needs those of the policy, {needed}."
                )
        with contextlib.suppress(TypeError, ValueError):  # Few models need it, and those show the error.
            answers.append(game.payoff_distribution(policy))  # type: ignore[arg-type]
        return answers, [game.reward_bounds(k) for k in range(game.num_players)]

    policy = tuple(jax.ShapeDtypeStruct(game.policy_shape(k), np.float64) for k in range(game.num_players))
    actions = tuple(jax.ShapeDtypeStruct(x.shape[:-1], np.int32) for x in policy)
    with jax.enable_x64(True):
        inputs = unbatched_types(replace(game, code=None), np.float64), policy, actions
        random = jax.ShapeDtypeStruct((game.random_numbers,), np.float64)
        traced, captured = Traced.of(calls, *inputs, random, lifts=is_traced)
    if captured:
        raise TypeError(f"A method of {name} reads a traced value from outside its class. Make that value a field.")
    return traced
