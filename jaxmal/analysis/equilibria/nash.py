"""Nash equilibria."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmal.analysis.equilibria.complementarity import Conditions, along_curve, from_guesses, refined
from jaxmal.analysis.equilibria.regret import regret_of_rows, rounding, values_per_step
from jaxmal.analysis.equilibria.vertices import extreme_equilibria, extreme_symmetric_equilibria, resolved
from jaxmal.analysis.faces import count_faces, faces, legal_masks, random_on
from jaxmal.analysis.precision import in_float64
from jaxmal.analysis.programs import compiled, for_rows
from jaxmal.analysis.rows import Rows, distinct, flattened, joined
from jaxmal.analysis.tables import counted, policy_columns, table
from jaxmal.core.checks import TooLargeError, as_count
from jaxmal.games.base import Game
from jaxmal.games.normal_form import PopulationGame
from jaxmal.games.play import Play
from jaxmal.games.policies import as_users_see, check_game
from jaxmal.run.trajectory import Labels

MAX_PURE_POLICIES = 2**22
MAX_UNKNOWNS = 4000
# Relative to the payoffs that are at stake.
ACCEPTED_REGRET = 1e-9
_MOST_CURVES = 8
_WITHOUT_TABLE = "Use rest_points with Replicator, whose .nash marks the equilibria."


@dataclasses.dataclass(frozen=True, repr=False)
class Equilibria:
    """Attributes:
    policy: an array per player, whose first axis counts the equilibria.
    regret: `(equilibria, players)`.
    complete: whether the list is known to hold all that were asked for.
    degenerate: whether equilibria may form continua. A complete list then has their extreme points.
    best_regret: the least regret of any candidate, which says how near an empty search came.
    """

    policy: Rows
    regret: np.ndarray
    complete: bool
    degenerate: bool
    best_regret: float
    labels: Labels

    def __len__(self) -> int:
        return len(self.regret)

    def __repr__(self) -> str:
        notes = ["complete" if self.complete else "there may be more"] + ["degenerate"] * self.degenerate
        notes += [f"the best regret seen was {self.best_regret:.3g}"] * (not len(self) and not self.complete)
        title = f"{counted(len(self), 'equilibrium', 'equilibria')} ({'; '.join(notes)})"
        return table(title, {**policy_columns(self.labels, self.policy), "regret": self.regret.max(-1)})


def _result(game: Game, policy: Rows, complete: bool, degenerate: bool = False, best: float = np.inf) -> Equilibria:
    flat = flattened(policy)
    order = np.lexsort([*-flat.round(9).T[::-1], (flat > 0).sum(-1)])
    policy = tuple(x[order] for x in policy)
    regret = regret_of_rows(game, policy)[0]
    best = float(regret.max(-1).min(initial=best))
    return Equilibria(as_users_see(game, policy), regret, complete, degenerate, best, Labels.of(game))


@in_float64
def pure_equilibria(game: Game) -> Equilibria:
    """All equilibria in pure stationary policies, weak ones included.

    Args:
        game: a normal form, a population, or a Markov game of a few states.

    Returns:
        Their `.policy`, as an array per player whose first axis counts them.

    Examples:
        >>> print(len(jm.pure_equilibria(jm.games.stag_hunt())))
        2
    """
    check_game(game, single="pure_equilibria").require_states("Equilibria")
    game.require_table("pure_equilibria", _WITHOUT_TABLE)
    if game.num_states > 1 and _pure_policies(game) > MAX_PURE_POLICIES:
        raise ValueError(
            f"game has about 10^{math.log10(_pure_policies(game)):.0f} pure joint policies, but the limit is "
            f"{MAX_PURE_POLICIES:,}. nash_equilibria searches instead."
        )
    return _result(game, _pure(game), complete=True)


def _pure_policies(game: Game) -> int:
    return math.prod(int(count) for k in range(game.num_players) for count in legal_masks(game)[k].sum(-1))


def _pure(game: Game) -> Rows:
    """A best reply can be pure, so these are those of the normal form whose actions are pure policies."""
    plans = [
        np.array(list(itertools.product(*map(np.flatnonzero, legal_masks(game)[k])))) for k in range(game.num_players)
    ]
    shape = tuple(map(len, plans))
    if isinstance(game, PopulationGame):
        payoffs = np.asarray(game.payoffs[0])
        return (np.eye(len(payoffs))[plans[0][np.diagonal(payoffs) >= payoffs.max(0)]],)
    if game.num_states == 1:
        values = [
            np.asarray(game.stage_rewards(k))[0][np.ix_(*(plan[:, 0] for plan in plans))] for k in range(len(plans))
        ]
    else:
        values = for_rows(_values, (game, plans), np.arange(math.prod(shape))).T.reshape(-1, *shape)

    def stable(player: int) -> np.ndarray:
        best = values[player].max(player, keepdims=True)
        return values[player] >= best - (1e-12 * abs(best) + rounding(game)[player]) * (game.num_states > 1)

    chosen = np.nonzero(np.all(list(map(stable, range(game.num_players))), 0))
    return tuple(np.eye(count)[plan[rows]] for count, plan, rows in zip(game.num_actions, plans, chosen, strict=True))


def _values(game: Game, plans: list[Array], index: Array) -> Array:
    choices = zip(plans, jnp.unravel_index(index, tuple(map(len, plans))), game.num_actions, strict=True)
    play = Play(game.centred(), tuple(jax.nn.one_hot(plan[row], count) for plan, row, count in choices))
    # A discounted best reply is best from every state at once, and so in their mean.
    weights = game.initial_states() if game.discount_of(0) is None else 1 / game.num_states
    return (weights * values_per_step(play)).sum(-1)


@in_float64
def nash_equilibria(game: Game, *, starts: int | None = None, seed: int = 0) -> Equilibria:
    """Equilibria in stationary policies; for a `PopulationGame`, the symmetric ones.

    A normal form of one or two players gets the complete list of its extreme equilibria. Any other game, a large one
    whose payoffs span too many digits, or any game if `starts` is given, gets a search from random starts, which
    accepts a point only by its regret. The list is then not known to be complete, and may be empty.

    Args:
        starts: the number of random starts of a search.
        seed: for those starts.

    Returns:
        Their `.policy` and `.regret`, and whether the list is `.complete`.

    Examples:
        >>> print(len(jm.nash_equilibria(jm.games.stag_hunt())))
        3
    """
    check_game(game, single="nash_equilibria").require_states("Equilibria")
    game.require_table("nash_equilibria", _WITHOUT_TABLE)
    if starts is not None or game.has_states or game.num_players > 2:
        return _search(game, None if starts is None else as_count("starts", starts), np.random.default_rng(seed))
    payoffs = [np.asarray(array) for array in game.reward_arrays]
    if payoffs[0].ndim == 1:
        pure = _pure(game)
        return _result(game, pure, True, len(pure[0]) > 1)
    # A huge penalty would swamp the other payoffs' digits, and an action that always loses is in no equilibrium.
    own = [payoffs[0], payoffs[-1].T if len(payoffs) == 2 else payoffs[0]]
    kept = [table.max(1) >= table.min(1).max() for table in own]
    if (tables := resolved([table[np.ix_(*kept)] for table in payoffs])) is None:
        return _search(game, None, np.random.default_rng(seed))
    policy, degenerate = (extreme_equilibria if len(tables) == 2 else extreme_symmetric_equilibria)(*tables)
    whole = tuple(np.zeros((len(x), 1, len(mask))) for x, mask in zip(policy, kept, strict=False))
    for padded, x, mask in zip(whole, policy, kept, strict=False):
        padded[:, 0, mask] = x
    return _result(game, whole, True, degenerate)


def _discounts(game: Game) -> np.ndarray:
    """Average reward is a discount of 1 if some state can always come next. Otherwise values need one just below."""
    transitions = getattr(game, "transitions", None)
    unichain = transitions is not None and (np.asarray(transitions) > 0).reshape(-1, game.num_states).all(0).any()
    discounts = map(game.discount_of, range(game.num_players))
    return np.array([(1 if unichain else 1 - 1e-10) if each is None else each for each in discounts], float)


def _search(game: Game, starts: int | None, rng: np.random.Generator) -> Equilibria:
    conditions = Conditions(compiled(type(game).centred)(game), _discounts(game))
    size = math.prod(conditions.shape)
    if size > MAX_UNKNOWNS:
        raise TooLargeError(
            f"game has {size:,} probabilities and values to solve for, but the limit is {MAX_UNKNOWNS:,}."
        )
    if starts is not None:
        as_count("starts", starts, most=2**25 // size)
    # Random starts seldom converge in many states, where the curves have to do the work.
    starts = starts or (
        min(20 * size**2, 2**25 // size**3 + 64) if game.num_states == 1 else 2**15 // size**2 * (size <= 32)
    )
    solve = functools.partial(from_guesses, conditions)
    found = [solve(*_guesses(game, starts, rng))] if starts else []
    if game.num_states == 1 or _pure_policies(game) <= 2**8:
        pure = _pure(game)
        found.insert(0, (pure, np.zeros(len(pure[0]), bool)))

    scored = [_scored(game, *each) for each in found]

    def ends() -> Iterator[np.ndarray]:
        for _ in range(_MOST_CURVES):
            yield (end := np.asarray(along_curve(conditions, 0.5 + rng.random(conditions.shape))))
            yield refined(conditions, end)

    for end in ends():
        scored.append(_scored(game, *solve(end[None], np.zeros(1, bool))))
        policy, singular, regret, accepted = joined(*scored)
        if accepted.any():
            break

    flat = flattened(policy)
    order = np.flatnonzero(accepted)[np.lexsort([regret.max(-1)[accepted], (flat > 0).sum(-1)[accepted]])]
    order = order[distinct(flat[order], 1e-4)[0]]
    # One point stands for all the singular ones of its support, which may be a continuum.
    supports = np.column_stack([flat[order] > 0, np.where(singular[order], -1, order)])
    order = order[np.unique(supports, axis=0, return_index=True)[1]]
    return _result(
        game, tuple(x[order] for x in policy), False, bool(singular[order].any()), regret.max(-1).min(initial=np.inf)
    )


def _scored(game: Game, policy: Rows, singular: np.ndarray) -> tuple[Any, ...]:
    flat = flattened(policy)
    rows = np.flatnonzero(np.isfinite(flat).all(-1))
    rows = rows[np.unique(flat[rows].round(10), axis=0, return_index=True)[1]]
    policy = tuple(x[rows] for x in policy)
    return policy, singular[rows], *regret_of_rows(game, policy, ACCEPTED_REGRET)


def _guesses(game: Game, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Starts, and whether each keeps its support. Most go through all supports, if there are few enough."""
    legal = legal_masks(game)
    density = rng.uniform(0.1, 1.1, (count, 1, 1))
    draws = [mask * rng.random((count, *mask.shape)) for mask in legal]
    masks = [(draw > 0) & ((draw < density) | (draw == draw.max(-1, keepdims=True))) for draw in draws]
    choices: Any = [["any"] * game.num_states] * game.num_players
    total = count_faces(legal, choices)
    listed = total * (3 * count // 4 // total)
    if listed:
        for mask, every in zip(masks, faces(legal, choices), strict=True):
            mask[:listed] = every[np.arange(listed) % total]
    parts = [np.where(mask, random_on(mask, rng), -0.2 * rng.random(mask.shape)) for mask in masks]
    values = np.full((count, game.num_states, game.num_players), 0.5)
    return np.concatenate([*parts, values], -1).reshape(count, -1), np.arange(count) < listed
