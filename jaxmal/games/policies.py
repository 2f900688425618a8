"""Checking policies, and making them: uniform, random or on a grid."""

__lazy_modules__ = ["scipy.stats.qmc"]

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.stats.qmc import Sobol

from jaxmal.core.arrays import normalise
from jaxmal.core.axes import Ranked, batch_shape, over_batch
from jaxmal.core.checks import Requirement, as_count, as_numbers, distribution, enforce, on_host
from jaxmal.games.base import Game, Policy, PolicyLike, check_size
from jaxmal.games.names import index_of
from jaxmal.games.user_games import code_of_game


def check_game(game: Any, *, single: str = "") -> Game:
    """`single` names a caller that cannot take a batch of games."""
    if not isinstance(game, Game):
        raise TypeError(
            f"game is a {type(game).__name__}, but needs to be a NormalFormGame, a MarkovGame or another kind of Game."
        )
    if not type(game).__module__.startswith("jaxmal."):
        vars(game)["code"] = code_of_game(game)
    if single and game.batch_shape:
        raise ValueError(f"{single} takes one game, but got a batch of shape {game.batch_shape}; loop over the batch.")
    return game


def one_per_player(game: Game, name: str, entries: Any) -> Sequence[Any]:
    if not isinstance(entries, tuple | list):
        example = "(x,)" if game.num_players == 1 else "(x, y)"
        raise TypeError(
            f"{name} is a {type(entries).__name__}, but needs to be a tuple with an entry per player, as in {example}."
        )
    if len(entries) != game.num_players:
        raise ValueError(
            f"{name} has {len(entries)} entries, but needs one for each of the {game.num_players} players."
        )
    return entries


def player_array(game: Game, name: str, player: int, value: Any) -> Float[Array, "... actions"]:
    array, shape = as_numbers(f"{name}[{player}]", value), game.policy_shape(player)
    if array.shape[-len(shape) :] != shape:
        rows = "players" if game.players else "observations" if game.hides_state else "states"
        axes = f"{rows}, actions" if game.has_rows else "actions"
        raise ValueError(f"{name}[{player}] has shape {array.shape}, but needs to end in ({axes}) = {shape}.")
    return array


def policy_requirements(game: Game, name: str, player: int, policy: Array) -> Iterator[Requirement]:
    yield from distribution(f"{name}[{player}]", policy)
    if legal := getattr(game, "legal", None):
        holds = on_host(legal[player]) | (on_host(policy) == 0)
        yield Requirement(f"{name}[{player}]", policy, holds, "needs to be 0, since that action is illegal there")


def as_policy(game: Game, policy: Any, name: str = "policy") -> Ranked:
    """A user's policy, converted and checked."""
    entries = one_per_player(check_game(game), name, policy)
    arrays = tuple(player_array(game, name, k, entry) for k, entry in enumerate(entries))
    ranked = Ranked(arrays, 1 + game.has_rows)
    batch_shape((game, ranked))
    for k, array in enumerate(arrays):
        enforce(policy_requirements(game, name, k, array))
    return ranked


def with_state_axis(game: Game, arrays: Any) -> Any:
    return arrays if game.has_rows else jax.tree.map(lambda array: array[..., None, :], arrays)


def as_users_see(game: Game, arrays: Any) -> Any:
    """Undo `with_state_axis`."""
    return arrays if game.has_rows else jax.tree.map(lambda array: array[..., 0, :], arrays)


def uniform_policy(game: Game) -> Policy:
    """Equal probability on each legal action.

    Args:
        game: of any kind.

    Returns:
        An array per player.

    Examples:
        >>> print(jm.uniform_policy(jm.games.stag_hunt())[0])
        [0.5 0.5]
    """

    def one(game: Game) -> Policy:
        return as_users_see(game, tuple(normalise(1.0 * game.legal_actions(k)) for k in range(game.num_players)))

    return over_batch(one, game) if getattr(check_game(game), "legal", None) else one(game)


def random_policy(game: Game, key: PRNGKeyArray, shape: int | Sequence[int] = ()) -> Policy:
    """Policies drawn uniformly from each simplex of legal actions, with leading axes `shape`.

    Args:
        key: a JAX key.
        shape: a count, or a tuple of them.

    Returns:
        An array per player.

    Examples:
        >>> print(jm.random_policy(jm.games.stag_hunt(), jax.random.key(0), 5)[0].shape)
        (5, 2)
    """
    leading = tuple(as_count("shape", size, 0) for size in (shape if isinstance(shape, Sequence) else (shape,)))
    keys = jax.random.split(key, check_game(game).num_players)

    def draw(player: int) -> Array:
        # The lower bound keeps every legal action's probability above 0.
        uniforms = jax.random.uniform(keys[player], leading + game.policy_shape(player), minval=1e-30)
        return normalise(-jnp.log(uniforms) * (game.legal_actions(player) if game.has_states else 1))

    return tuple(map(draw, range(game.num_players)))


def policy_grid(game: Game, points: int, *, state: int | str | None = None, base: PolicyLike | None = None) -> Policy:
    """Interior policies on a lattice with `points` values along each edge of a simplex, along one leading axis.

    With two actions the first has probability (i + ½) / points. Given a `state`, only that state varies and the others
    follow `base`, by default the uniform policy.

    Args:
        points: along each edge.
        state: by index or name.
        base: a policy.

    Returns:
        An array per player.

    Examples:
        >>> print(jm.policy_grid(jm.PopulationGame([[4, 0], [3, 2]]), 4)[0][:, 0])
        [0.125 0.375 0.625 0.875]
    """
    points = as_count("points", points)
    check_game(game, single="policy_grid")
    legal = [np.asarray(game.legal_actions(k)) for k in range(game.num_players)]
    names = map(game.observation_names, range(game.num_players))
    rows = [range(len(own)) if state is None else [index_of("state", state, own)] for own in names]
    simplices, sizes, entries = [], [], sum(mask.size for mask in legal)
    for s, k in sorted((s, k) for k, own in enumerate(rows) for s in own):
        simplices.append((k, s, actions := np.flatnonzero(legal[k][s])))
        sizes.append(math.comb(points + len(actions) - 2, len(actions) - 1))
        check_size("The grid", entries := entries * sizes[-1])

    base = with_state_axis(game, uniform_policy(game) if base is None else as_policy(game, base, "base").value)
    grid = [np.tile(array, (math.prod(sizes), 1, 1)) for array in base]
    choices = np.unravel_index(np.arange(math.prod(sizes)), sizes)
    for (k, s, actions), choice in zip(simplices, choices, strict=True):
        cuts = np.array(list(itertools.combinations_with_replacement(range(points), len(actions) - 1)))
        weights = np.diff(cuts, prepend=0, append=points - 1) + 0.5
        grid[k][:, s, actions] = (weights / weights.sum(-1, keepdims=True))[choice]
    return as_users_see(game, tuple(map(jnp.asarray, grid)))


def dimensions(game: Game) -> int:
    """Of the space of policies."""
    return sum(rows * (count - 1) for rows, count in map(game.table_shape, range(game.num_players)))


def policy_from_cube(game: Game, point: Float[Array, " dimensions"]) -> Policy:
    """Map the unit cube onto policies with a state axis, so that uniform points give uniform policies.

    With two actions, a coordinate is the probability of the first.
    """
    widths = [count - 1 for count in game.num_actions]
    rows = [game.table_shape(k)[0] for k in range(game.num_players)]
    if game.hides_state:
        pieces = jnp.split(point, np.cumsum(np.multiply(rows, widths))[:-1])
        parts = [piece.reshape(shape) for piece, *shape in zip(pieces, rows, widths, strict=True)]
    else:
        parts = jnp.split(point.reshape(rows[0], sum(widths)), np.cumsum(widths)[:-1], -1)

    def break_stick(player: int, uniforms: Array) -> Array:
        legal = game.legal_actions(player)
        later = (legal.sum(-1, keepdims=True) - jnp.cumsum(legal, -1))[:, :-1]
        kept = jnp.where(legal[:, :-1], jnp.where(later > 0, (1 - uniforms) ** (1 / jnp.maximum(later, 1)), 0), 1)
        remaining = jnp.pad(jnp.cumprod(kept, -1), ((0, 0), (1, 0)), constant_values=1)
        return remaining * (1 - jnp.pad(kept, ((0, 0), (0, 1))))

    return tuple(break_stick(player, part) for player, part in enumerate(parts))


def sobol_points(count: int, dimensions: int) -> np.ndarray:
    """A fixed quasi-random sample of the open unit cube."""
    points = Sobol(max(dimensions, 1), seed=0).random_base2(math.ceil(math.log2(count)))
    return np.clip(points[:count, :dimensions], 1e-7, 1 - 1e-7)


def quasi_random_policies(game: Game, count: int) -> Policy:
    """A fixed sample of policies with a state axis, uniform on the simplices."""
    points = sobol_points(count, dimensions(game))
    return jax.vmap(functools.partial(policy_from_cube, game))(jnp.asarray(points))
