"""All extreme equilibria of a two-player game, from the vertices of its best-reply polytopes."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxmal.analysis.rows import Rows
from jaxmal.core.checks import TooLargeError

# The most vertices that a shape can have, times the facets. It admits 18×18.
MAX_SIZE = 250_000_000
# The same in exact arithmetic, which admits 10×10.
_MAX_EXACT_SIZE = 150_000
_ZERO = 1e-11
# Nearer than this to a tie, both polytopes are enumerated.
_MARGIN = 1e-7


class Vertices(NamedTuple):
    """Of `{x ≥ 0 : M x ≤ 1}`, without the origin."""

    policy: np.ndarray  # x, scaled to sum to 1.
    unused: np.ndarray  # Where x is 0.
    best: np.ndarray  # Where M x is 1: the other side's best replies.
    degenerate: np.ndarray  # Whether more of those hold than x has entries.


def _most_vertices(rows: int, columns: int) -> int:
    """McMullen's bound for a polytope with `rows + columns` facets."""
    low, high = columns // 2, (columns + 1) // 2
    return math.comb(rows + low, low) + math.comb(rows + high - 1, max(high - 1, 0))


def _codes(count: int) -> np.ndarray:
    """Sums of these identify subsets: exactly for up to 64 members, and otherwise as a 64-bit hash."""
    if count <= 64:
        return np.uint64(1) << np.arange(count, dtype=np.uint64)
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)


def _positive(payoffs: np.ndarray) -> np.ndarray:
    """Between 1 and 2, with the same best replies."""
    shifted = payoffs - payoffs.min(0)
    return 1 + shifted / (shifted.max() or 1)


def _fraction(number: float) -> Fraction:
    """A simple one if the number is its rounding, so that ties stay ties."""
    simple = Fraction(number).limit_denominator(10**6)
    return simple if float(simple) == number else Fraction(number)


def resolved(payoffs: list[np.ndarray]) -> list[np.ndarray] | None:
    """A game's tables, as fractions if floats would blur their differences. None if the game is too large for that."""
    blurred = max(map(_share_blurred, [payoffs[0], *(table.T for table in payoffs[1:])]))
    shape = payoffs[0].shape
    if blurred and max(_most_vertices(*shape), _most_vertices(*shape[::-1])) * sum(shape) <= _MAX_EXACT_SIZE:
        return [np.asarray(np.frompyfunc(_fraction, 1, 1)(table)) for table in payoffs]
    return payoffs if blurred <= 1 / 4 else None


def _share_blurred(payoffs: np.ndarray) -> float:
    """Of the differences in a player's payoffs `[own action, column]`, those not far above what counts as a tie."""
    gaps = np.diff(np.sort(payoffs, 0), axis=0)
    # Differences that are only rounding are meant as ties.
    gaps = gaps[gaps > 1e-13 * np.abs(payoffs).min(0, where=payoffs != 0, initial=np.inf)]
    return float((gaps < _MARGIN * gaps.max(initial=0)).sum() / max(gaps.size, 1))


def vertices(payoffs: np.ndarray) -> Vertices:
    """For the player who mixes over the columns, given the other's payoffs `[own action, column]`.

    A breadth-first search pivots from basis to basis, a whole layer at a time. It walks a slightly perturbed polytope,
    which has no ties, and whose bases give all the vertices of the true one.
    """
    rows, columns = payoffs.shape
    if _most_vertices(rows, columns) * (rows + columns) > MAX_SIZE:
        raise TooLargeError(
            f"A game with {columns} and {rows} actions may have too many vertices for a complete list; the limit is "
            "about that of 18×18. Pass starts= to search instead."
        )
    payoffs, generic = _positive(payoffs), 1 + np.sqrt(np.arange(rows) + np.pi) * np.e % 1
    if payoffs.dtype == object:
        # The perturbation is too small to change the order of any two ratios that differ.
        scale = (2 * rows * math.lcm(*(each.denominator for each in payoffs.flat))) ** (2 * min(rows, columns) + 2)
        zero, perturbed = 0.0, np.array([1 + Fraction(each) / scale for each in generic])
    else:
        zero, perturbed = _ZERO, 1 + 10 * _ZERO * generic
    # Tableaux have the free variables, then the true and the perturbed right-hand side. The bases' axis comes last.
    tables = np.column_stack([payoffs, np.ones(rows, payoffs.dtype), perturbed])[..., None]
    codes, identity = _codes(rows + columns), np.eye(rows, dtype=payoffs.dtype)
    basic, free = np.arange(columns, columns + rows)[:, None], np.arange(columns)[:, None]
    keys = known = codes[basic].sum(0)
    layers = []
    while count := len(keys):
        leaving = _first_argmax(tables[:, :columns] / tables[:, -1:])
        reached = keys + codes[free] - codes[basic].take(leaving * count + np.arange(count))
        # A basis's neighbours lie in its own layer, the last or the next.
        new = _first_unseen(reached.ravel(), known)
        (column, parent), row, each = np.divmod(new, count), leaving.take(new), np.arange(len(new))
        known, keys = np.concatenate([keys, reached.take(new)]), reached.take(new)

        entering = tables.reshape(rows, -1).take(new, 1)
        tables, basic, free = tables.take(parent, -1), basic.take(parent, -1), free.take(parent, -1)
        unit = identity.take(row, 1)
        tables[:, column, each] = unit
        tables -= ((entering - unit) / entering[row, each])[:, None] * tables[row, :, each].T.copy()
        basic[row, each], free[column, each] = free[column, each], basic[row, each]
        layers.append((basic, tables[:, columns].copy()))

    basic, solved = (np.concatenate(parts, -1) for parts in zip(*layers, strict=True))
    values = np.zeros((rows + columns, basic.shape[1]))
    values[basic, np.arange(basic.shape[1])] = solved * (solved > zero)
    if solved.min() <= zero:
        values = values[:, np.unique(codes @ (values == 0), return_index=True)[1]]
    x, tight = values[:columns], values == 0
    return Vertices((x / x.sum(0)).T, tight[:columns].T, tight[columns:].T, tight.sum(0) > columns)


def _first_argmax(array: np.ndarray) -> np.ndarray:
    """`array.argmax(0)`, in a third of the time when that axis is short."""
    countdown = np.arange(len(array), 0, -1, dtype=np.min_scalar_type(len(array)))[:, None, None]
    return len(array) - ((array == array.max(0)) * countdown).max(0).astype(int)


def _first_unseen(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """One index for each key that is not known."""
    every = np.concatenate([known, keys])
    order = every.argsort()
    ordered = every[order]
    first = np.minimum.reduceat(order, np.concatenate([[True], ordered[1:] != ordered[:-1]]).nonzero()[0])
    return first[first >= len(known)] - len(known)


def _partners(xs: Vertices, payoffs: np.ndarray) -> Rows | None:
    """The equilibria, from the first player's vertices and payoffs alone; or None if a tie makes that unsafe.

    Without ties, a vertex can pair only with the mixture of its best replies that equalises the actions that it uses.
    """
    if payoffs.dtype == object or xs.degenerate.any() or not np.diff(np.sort(payoffs, 0), axis=0).all():
        return None
    payoffs, rows = _positive(payoffs), len(payoffs)
    # Most vertices use an action that another beats against all those replies.
    holds = (payoffs[:, None] > payoffs - _MARGIN).reshape(rows**2, -1).astype(np.float32)
    unbeaten = (holds @ xs.best.T).reshape(rows, rows, -1).min(1) > 0
    kept = np.flatnonzero((xs.unused.T | unbeaten).all(0))
    x, used, best = xs.policy[kept], ~xs.unused[kept], xs.best[kept]
    # A basis of the other polytope has a reply in place of each used action's slack.
    basic = np.tile(np.arange(rows), (len(kept), 1))
    basic[used] = rows + best.nonzero()[1]
    # The second right-hand side is generic, and shows whether a basis is nearly singular.
    sides = np.cos(np.arange(rows)[:, None] * [0, 2.4])
    try:
        solutions = np.linalg.solve(np.vstack([np.eye(rows), payoffs.T])[basic].swapaxes(1, 2), sides)
    except np.linalg.LinAlgError:
        return None
    least = solutions[..., 0].min(1)
    if abs(least).min() < _MARGIN or abs(solutions).max() > 1 / _MARGIN:
        return None
    feasible = least > 0
    y = 1.0 * best[feasible]
    y[best[feasible]] = solutions[feasible, :, 0][used[feasible]]
    return x[feasible], y / y.sum(1, keepdims=True)


def extreme_equilibria(first: np.ndarray, second: np.ndarray) -> tuple[Rows, bool]:
    """The equilibria, and whether ties may join them into continua."""
    if len(first) > first.shape[1]:  # The player with fewer actions has the smaller polytope.
        policy, degenerate = extreme_equilibria(second.T, first.T)
        return policy[::-1], degenerate
    xs = vertices(second.T)
    if regular := _partners(xs, first):
        return regular, False
    ys = vertices(first)
    # A pair is an equilibrium if each action is unused or a best reply.
    missing_x, missing_y = ~np.hstack([xs.unused, xs.best]), ~np.hstack([ys.best, ys.unused])
    codes = _codes(missing_x.shape[1])
    _, i, j = np.intersect1d(missing_x @ codes, ~missing_y @ codes, return_indices=True)
    pairs = set(zip(i, j, strict=True))
    for a in np.flatnonzero(xs.degenerate):
        pairs.update((a, b) for b in np.flatnonzero(~missing_y[:, missing_x[a]].any(1)))
    for b in np.flatnonzero(ys.degenerate):
        pairs.update((a, b) for a in np.flatnonzero(~missing_x[:, missing_y[b]].any(1)))
    i, j = np.array(sorted(pairs), int).reshape(-1, 2).T
    return (xs.policy[i], ys.policy[j]), bool(xs.degenerate.any() or ys.degenerate.any())


def extreme_symmetric_equilibria(payoffs: np.ndarray) -> tuple[Rows, bool]:
    xs = vertices(payoffs)
    return (xs.policy[(xs.unused | xs.best).all(1)],), bool(xs.degenerate.any())
