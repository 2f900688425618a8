"""Users' ways to say where play starts, and what each player sees of a state."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmal.core.axes import Ranked, Shape
from jaxmal.core.checks import (
    Requirement,
    as_numbers,
    as_real,
    distribution,
    enforce,
    index_below,
    is_traced,
    on_host,
    within,
)
from jaxmal.core.placement import placed
from jaxmal.games.base import Game
from jaxmal.games.names import Names


def _whole_numbers(given: Any) -> Any:
    """None if they are of another kind."""
    array = jnp.asarray(given) if is_traced(given) else on_host(given)
    return array.astype(np.int32) if array.dtype.kind in "iu" else None


def as_initial(game: Game, initial: Any, *, ones_are_chances: bool = False) -> Ranked:
    """Indices, of rank 0, or distributions, of rank 1. Integers such as [0, 1] can be read either way."""
    if isinstance(initial, str):
        return Ranked(np.int32(game.state_index(initial)), 0)
    chances, indices = as_numbers("initial", initial), _whole_numbers(initial)
    fits = chances.shape[-1:] == (game.num_states,)
    if indices is not None and fits and (is_traced(indices) or (abs(indices).sum(-1) == 1).all()):
        if ones_are_chances:
            indices = None
        elif isinstance(initial, list | tuple):
            raise ValueError(
                f"initial is {initial!r:.60}, which could be a distribution or a batch of indices. Write a "
                "distribution with floats, and indices as an array."
            )
    if indices is None and not fits:
        raise ValueError(
            f"initial has shape {chances.shape}, but needs to end in ({game.num_states},), with the axes: state. "
            "A state's name, or indices as integers, will also do."
        )
    ranked = Ranked(chances, 1) if indices is None else Ranked(indices, 0)
    enforce(initial_requirements(game, ranked))
    return ranked


def initial_requirements(game: Game, initial: Ranked | None) -> Iterator[Requirement]:
    if initial is not None and initial.rank:
        yield from distribution("initial", initial.value)
    elif initial is not None:
        yield index_below("initial", initial.value, game.num_states)


def initial_chances(game: Game, initial: Ranked | None) -> Float[Array, " states"]:
    """For one run."""
    if initial is None:
        return game.initial_states()
    return initial.value if initial.rank else jax.nn.one_hot(initial.value, game.num_states)


def as_observations(given: Sequence[Any] | None, players: int, states: int) -> tuple[tuple[Array, ...] | None, Shape]:
    """Each player's array, and its number of observations. If all see the state itself there are none."""
    if given is None:
        return None, ()
    if not isinstance(given, tuple | list | np.ndarray | Array) or len(given) != players:
        raise ValueError(f"observations needs to be a tuple with an array for each of the {players} players.")
    arrays, counts = zip(*(_seen(f"observations[{k}]", each, states) for k, each in enumerate(given)), strict=True)

    def is_identity(seen: Array) -> bool:
        return np.array_equal(seen, np.arange(states) if seen.ndim == 1 else np.eye(states))

    plain = not is_traced(arrays) and set(counts) == {states} and all(map(is_identity, arrays))
    return (None, ()) if plain else (arrays, counts)


def _seen(name: str, given: Any, states: int) -> tuple[Array, int]:
    chances, table = as_real(name, given), _whole_numbers(given)
    if chances.shape[-2:-1] == (states,) and chances.shape[-1]:
        return chances, chances.shape[-1]
    if table is None or table.shape != (states,):
        raise ValueError(
            f"{name} has shape {chances.shape}, but needs to hold chances with the axes (states, observations), "
            f"or an integer for each of the {states} states."
        )
    if is_traced(table):
        raise TypeError(f"{name} sets the number of observations, so its integers cannot be traced; give chances.")
    enforce([within(name, table, 0, states - 1, f"needs to lie in [0, {states - 1}]; number the observations from 0")])
    return placed(table), int(table.max()) + 1


@functools.cache
def numbered_observations(count: int) -> Names:
    return tuple(f"observation {index}" for index in range(count))
