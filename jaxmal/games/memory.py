"""Repeated games in which the players remember the last rounds."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxmal.core.checks import Numbers, as_count
from jaxmal.games.base import check_size
from jaxmal.games.markov import MarkovGame
from jaxmal.games.normal_form import NormalFormGame

MAX_HISTORIES = 10**6


def with_memory(
    game: NormalFormGame,
    length: int,
    *,
    discount: Numbers | None = None,
    initial: str | Numbers | None = None,
    observations: Sequence[Numbers] | None = None,
) -> MarkovGame:
    """The Markov game whose state is the last `length` joint actions of a repeated game, oldest first.

    States are numbered in row-major order of those actions, and named as in "C,D | D,D". The keywords are those
    of `MarkovGame`.

    Args:
        game: the stage game.
        length: the number of rounds that are remembered.

    Returns:
        A deterministic `MarkovGame`.

    Examples:
        >>> print(jm.with_memory(jm.games.prisoners_dilemma(), 1).state_names)
        ('D,D', 'D,C', 'C,D', 'C,C')
    """
    if not isinstance(game, NormalFormGame):
        raise TypeError(f"game is a {type(game).__name__}, but with_memory needs a NormalFormGame.")
    length, counts = as_count("length", length, 0), game.num_actions
    profiles = math.prod(counts)
    if length > 64 or profiles**length > MAX_HISTORIES:
        raise ValueError(f"length {length} gives {profiles}^{length} states, but the limit is {MAX_HISTORIES:,}.")
    states = profiles**length
    check_size("The reward table", game.num_players * states * profiles)

    successors = (np.arange(states * profiles) % states).reshape(states, *counts)
    rewards = [jnp.repeat(jnp.expand_dims(a, -len(counts) - 1), states, -len(counts) - 1) for a in game.payoffs]
    rounds = [",".join(profile) for profile in itertools.product(*game.action_names)]
    histories = [" | ".join(history) or "start" for history in itertools.product(rounds, repeat=length)]
    return MarkovGame(
        rewards,
        successors=successors,
        discount=discount,
        initial=initial,
        observations=observations,
        player_names=game.player_names,
        action_names=game.action_names,
        # Commas within action names can make two histories read alike.
        state_names=histories if len(set(histories)) == states else None,
    )
