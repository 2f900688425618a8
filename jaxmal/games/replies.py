"""Best replies and pure equilibria of the games in each state."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmal.core.checks import is_traced
from jaxmal.games.base import Game
from jaxmal.games.play import outer

Tables = tuple[Float[Array, "states *actions"], ...]
Pattern = tuple[Bool[Array, "states *actions"], ...]


def legal_profiles(game: Game) -> Bool[Array, "states *actions"]:
    return outer([game.fully_observed().legal_actions(player) for player in game.seats])


def by_seat(game: Game, tables: Tables) -> Tables:
    """A table per action axis: a population's opponent has the transposed payoffs."""
    return tables if len(tables) == len(game.seats) else (tables[0], jnp.swapaxes(tables[0], -1, -2))


def is_symmetric(game: Game) -> bool:
    """Whether, in one state, all face the same payoffs whenever the others play alike."""
    if not game.has_table:
        return game.is_population
    tables = [np.moveaxis(np.asarray(game.stage_rewards(k))[0], k, 0) for k in range(game.num_players)]
    return all(np.array_equal(table, tables[0]) for table in tables)


def deviation_gains(game: Game, targets: np.ndarray) -> Any:
    """In a normal form, what a player gains by each change of its action. `targets` lists those player by player."""
    players = np.repeat(np.arange(game.num_players), [count - 1 for count in game.num_actions])
    payoffs = (jnp if is_traced(game) else np).stack([array.ravel() for array in game.reward_arrays], -1)
    return payoffs[targets, players] - payoffs[:, players]


def reward_scales(game: Game) -> tuple[Float[Array, ""], ...]:
    """Each seat's largest reward in absolute value, or 1 if all are 0."""
    if game.has_table:
        sizes = [jnp.where(legal_profiles(game), abs(game.stage_rewards(player)), 0).max() for player in game.seats]
    else:
        sizes = [abs(jnp.stack(game.reward_bounds(player))).max() for player in game.seats]
    return tuple(jnp.where(size > 0, size, 1) for size in sizes)


def tie_tolerance(game: Game) -> float:
    """State-game entries this close, relative to `reward_scales`, differ only by rounding."""
    return 0.0 if game.num_states == 1 else 8 * float(jnp.finfo(game.reward_arrays[0].dtype).eps)


def best_replies(game: Game, tables: Tables) -> Pattern:
    """For each seat, whether its action in a joint action is a best reply to the others'."""
    legal = legal_profiles(game)
    masked = [jnp.where(legal, table, -jnp.inf) for table in by_seat(game, tables)]
    return tuple(
        legal & (table >= table.max(axis, keepdims=True) - tie_tolerance(game) * scale)
        for axis, (table, scale) in enumerate(zip(masked, reward_scales(game), strict=True), 1)
    )


def margins_of(game: Game, tables: Tables, pattern: Pattern) -> Float[Array, " margins"]:
    """How far each entry of the tables is from breaking a pattern of best replies."""
    legal, margins = legal_profiles(game), []
    for axis, (table, best, scale) in enumerate(
        zip(by_seat(game, tables), pattern, reward_scales(game), strict=True), 1
    ):
        lead = (jnp.where(best, table, -jnp.inf).max(axis, keepdims=True) - table) * (1 / scale)
        margins.append(jnp.where(legal, jnp.where(best, -lead, lead) + 2 * tie_tolerance(game), 1).ravel())
    return jnp.concatenate(margins)


def equilibria_of(pattern: Pattern) -> Bool[Array, "states *actions"]:
    return functools.reduce(jnp.logical_and, pattern)
