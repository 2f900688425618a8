"""The stationary distribution of a large sparse chain, however nearly reducible it is.

A plain linear solve loses the rare moves between a chain's traps, which decide how they share the time. So one state of
each trap is kept, and excursions from it last until the next kept state. Those are short, so their visits are a
well-conditioned problem, in which even the rarest keep their relative accuracy. What is left is a small chain.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse
from scipy.sparse import linalg
from scipy.special import logsumexp

from jaxmal.analysis.chance.small_chains import NEVER, log_stationary
from jaxmal.analysis.programs import compiled
from jaxmal.backend.threads import progress
from jaxmal.run.failures import RunError

Logs = Float[np.ndarray, " states"]
Mask = Bool[np.ndarray, " states"]
# Rounding errors grow with the steps of an excursion.
_LONGEST_EXCURSION, _MOST_ADDED, _MOST_KEPT = 1e8, 20, 2000
_SMALLEST = 1e-250


class Moves(NamedTuple):
    """Sorted by origin, and without those that stay."""

    origin: np.ndarray
    target: np.ndarray
    logs: np.ndarray
    states: int

    def matrix(self, entries: np.ndarray) -> Any:
        starts = np.searchsorted(self.origin, np.arange(self.states + 1, dtype=self.origin.dtype))
        return sparse.csr_array((entries, self.target, starts), (self.states,) * 2)

    def where(self, chosen: np.ndarray) -> "Moves":
        return Moves(self.origin[chosen], self.target[chosen], self.logs[chosen], self.states)

    def summed(self, groups: np.ndarray, logs: np.ndarray) -> Logs:
        tops = np.full(self.states, NEVER)
        np.maximum.at(tops, groups, logs)
        return tops + np.log(np.maximum(np.bincount(groups, np.exp(logs - tops[groups]), self.states), 1))

    def inflow(self, visits: Logs) -> Logs:
        return self.summed(self.target, visits[self.origin] + self.logs)


class _TooLongError(Exception):
    """Excursions linger at this state."""


def stationary(rates: Moves, uphill: np.ndarray, factorise: bool) -> Float[np.ndarray, " states"]:
    """`uphill` marks the moves that are at least as likely as their reverses. A flat lattice is best `factorise`d."""
    leaving = rates.summed(rates.origin, rates.logs)
    jumps, kept = rates._replace(logs=rates.logs - leaving[rates.origin]), _one_of_each_trap(rates.where(uphill))
    for _ in range(_MOST_ADDED):
        if kept.sum() > _MOST_KEPT:
            raise ValueError(f"The chain has {kept.sum():,} states that trap it, but the limit is {_MOST_KEPT:,}.")
        try:
            logs = _visits(jumps, kept, _by_factors if factorise else _by_iteration) - leaving
            return np.exp(logs - logsumexp(logs))
        except _TooLongError as error:
            kept[error.args[0]] = True
    raise RunError("The chain mixes too slowly for its stationary distribution to be found accurately.")


def _one_of_each_trap(uphill: Moves) -> Mask:
    count, part = sparse.csgraph.connected_components(uphill.matrix(np.ones(len(uphill.logs))), connection="strong")
    left = part[uphill.origin[part[uphill.origin] != part[uphill.target]]]
    # Within a trap, the state with the fewest ways up is likely to be visited often.
    order = np.argsort(np.bincount(uphill.origin, minlength=uphill.states), kind="stable")
    first = order[np.unique(part[order], return_index=True)[1]]
    return np.isin(np.arange(uphill.states), first[~np.isin(np.arange(count), left)])


def _visits(jumps: Moves, kept: Mask, excursions: Callable[[Moves, Mask], Iterator[Logs]]) -> Logs:
    arriving, visits, between = jumps.where(kept[jumps.target]), [], []
    with progress("excursion", int(kept.sum())) as bar:
        for each in excursions(jumps, kept):
            visits.append(each)
            between.append(arriving.inflow(each)[kept])
            bar.update()
    if len(visits) == 1:
        return visits[0]
    return logsumexp(compiled(log_stationary)(np.array(between))[:, None] + visits, 0)


def _sources(kept: Mask) -> Iterator[tuple[int, Logs]]:
    for state in np.flatnonzero(kept).tolist():
        yield state, np.where(np.arange(len(kept)) == state, 0, NEVER)


def _check_length(steps: np.ndarray, candidates: np.ndarray) -> None:
    if not (steps.min(initial=1) > 0 and steps.max(initial=1) < _LONGEST_EXCURSION):
        raise _TooLongError(candidates.argmax())


def _by_factors(jumps: Moves, kept: Mask) -> Iterator[Logs]:
    """Without pivoting, the factors keep their signs, and so each result its relative accuracy.

    States whose visits underflow are solved for again, from the flow into them.
    """
    matrix = jumps.matrix(np.exp(jumps.logs))

    def factors(free: Mask) -> Any:
        # The margin keeps rounding from making a pivot exactly 0.
        system = sparse.csc_array((sparse.eye_array(free.sum()) * (1 + 2e-16) - matrix[free][:, free]).T)
        return linalg.splu(system, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})

    whole, lingering = factors(~kept), np.zeros(len(kept))
    lingering[~kept] = whole.solve(np.ones((~kept).sum()))
    _check_length(whole.solve(np.ones((~kept).sum()), "T"), abs(lingering))
    for _, visits in _sources(kept):
        unknown, solver = ~kept, whole
        while True:
            inflow = jumps.where(unknown[jumps.target] & ~unknown[jumps.origin]).inflow(visits)[unknown]
            found = solver.solve(np.exp(inflow - inflow.max(initial=NEVER)))
            visits[unknown] = np.where(found > _SMALLEST, inflow.max(initial=NEVER) + np.log(found + 1e-320), NEVER)
            unknown[unknown] = found <= _SMALLEST
            # With one trap, such rare visits count for nothing.
            if kept.sum() == 1 or not unknown[jumps.origin[kept[jumps.target]]].any():
                break
            solver = factors(unknown)
        yield visits


def _by_iteration(jumps: Moves, kept: Mask) -> Iterator[Logs]:
    """Visits are measured against the chance of the likeliest path, so that none underflows."""
    onward = jumps.where(~kept[jumps.target])
    costs = jumps.summed(jumps.origin, 8 * jumps.logs)[onward.origin] / 8 - onward.logs
    graph = onward.matrix(np.maximum(costs, 0))
    for state, source in _sources(kept):
        scale = np.maximum(-sparse.csgraph.dijkstra(graph, indices=state), NEVER)
        exponents = np.where(
            scale[onward.origin] > NEVER, onward.logs + scale[onward.origin] - scale[onward.target], NEVER
        )
        found, steps = _fixed_point(onward.matrix(np.exp(exponents)).T, np.exp(source), scale > NEVER)
        visits = np.where(scale > NEVER, scale + np.log(found), NEVER)
        _check_length(steps, np.where(~kept & ~(abs(steps) < abs(steps).max() / 2), visits, NEVER))
        yield visits


def _fixed_point(matrix: Any, source: np.ndarray, reached: Mask) -> tuple[np.ndarray, np.ndarray]:
    """`x = matrix x + source` with a small relative error in each entry, and by how much such errors are magnified."""
    source, one = np.where(reached, source, 1), sparse.eye_array(len(source))
    lower, upper = sparse.tril(matrix, format="csc"), sparse.triu(matrix, format="csc")
    forth, back = (
        linalg.splu(sparse.csc_array(one - part), "NATURAL", diag_pivot_thresh=0, relax=1, panel_size=1)
        for part in (lower, upper)
    )

    def sweep(right: np.ndarray) -> np.ndarray:
        """Of Gauss and Seidel, in both directions. It follows long paths at once."""
        return back.solve(forth.solve(right))

    def relative(right: np.ndarray, tolerance: float) -> np.ndarray:
        system, near = (
            linalg.LinearOperator(matrix.shape, each, dtype=float)
            for each in (lambda z: z - matrix @ (x * z) / x, lambda z: sweep(x * z) / x)
        )
        return linalg.bicgstab(system, right, rtol=tolerance, atol=0, maxiter=400, M=near)[0]

    x = np.zeros(len(source))
    for _ in range(40):
        # Sweeps come first, since the other method fails while entries are off by many orders of magnitude.
        for _ in range(2000):
            x = back.solve(lower @ forth.solve(upper @ x + source) + source)
            if x.all() and (worst := abs(residual := (matrix @ x + source) / np.maximum(x, 1e-200) - 1).max()) < 0.02:
                break
        else:
            break
        if worst < 2e-14:
            return x, relative(np.ones(len(x)), 0.3 / len(x) ** 0.5)
        x = x * np.clip(np.nan_to_num(1 + relative(residual, 1e-3 if worst > 1e-4 else 1e-6), nan=1), 0.1, 1e12)
    return x, np.full(len(x), np.inf)
