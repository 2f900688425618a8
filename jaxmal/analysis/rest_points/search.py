"""The search for rest points, which goes on for as long as its cross-checks show that one is missing."""

import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxmal.analysis.coordinates import Chart, jacobian_cost
from jaxmal.analysis.equilibria.nash import nash_equilibria
from jaxmal.analysis.equilibria.regret import payoff_ranges
from jaxmal.analysis.faces import count_faces, faces
from jaxmal.analysis.forward_runs import anchor
from jaxmal.analysis.memories import holds_policy
from jaxmal.analysis.programs import for_rows
from jaxmal.analysis.rest_points.guesses import Guesser, Guesses
from jaxmal.analysis.rest_points.stability import (
    NEGLIGIBLE,
    Linearisation,
    growth_across,
    linearisation,
    nudge,
    spectrum_within,
    with_smoothness,
)
from jaxmal.analysis.rows import Rows, distinct, distinct_masks, flattened, joined, take
from jaxmal.core.checks import TooLargeError, as_count
from jaxmal.games.policies import with_state_axis
from jaxmal.run.system import Memories, System

MAX_FACES, MAX_PROFILES = 20_000, 2**17
# The starts times the cost of a Jacobian. A game of 2×2 actions reaches it at about 40 states.
MAX_SEARCH_COST = 2 * 10**9
# The starts times the entries of a Jacobian, which take 32 bytes each.
MAX_SEARCH_SIZE = 2**26
# A search's first damping. From near a root, Newton's steps keep to the policy and correct only the logarithms.
_FAR, _NEAR = 0.1, 1e-14
_RUNS, _MORE_ROUNDS, _BEST_REPLY_ROUNDS = 32, 3, 30


class Found(NamedTuple):
    """Rest points, with the runs' axis first."""

    anchors: Memories  # The guess, which fixes the face.
    linearisation: Linearisation
    continuum: np.ndarray
    complete: bool = False
    missing: bool = False


class _Roots(NamedTuple):
    """With repeats."""

    anchors: Memories
    masks: Rows
    linearisation: Linearisation


def _descend(
    system: System, iterations: Array, damping: Array, memories: Memories, y: Array, mask: Any, rate_scale: Array
) -> tuple[Linearisation, Array]:
    """Where a search ends, and whether that is a rest point. With no iterations it only linearises."""
    chart = Chart(system, memories)
    # A policy that is not in logarithms is held on its face here, where its field may have a kink.
    free = chart.by_part(lambda *_: 1.0, lambda player, _: mask[player] | (iterations == 0), lambda *_: 1.0)
    root = chart.approach_rest(y, rate_scale, iterations, free, damping)
    y = root.point * chart.units
    return linearisation(chart, y, *root.carried), root.is_root() & chart.is_consistent(y)


def _rate_scales(points: Linearisation) -> np.ndarray:
    """For each coordinate, that of its own simplex. A slow one's equations would be lost beside its normalisation."""
    sizes = points.on_face * (abs(points.jacobian * points.units[:, None]).max(-1) + abs(points.change)) / points.units
    own = np.where(points.simplices[:, :, None] == points.simplices[:, None], sizes[:, None], 0).max(-1)
    return np.maximum(own, 1e-4 * points.rate_scale[:, None])


def _roots(system: System, guesses: Guesses, damping: float = _NEAR) -> tuple[_Roots, float]:
    """Also the greatest rate of change among the guesses."""
    anchors, y = for_rows(anchor, (system,), guesses.arrays)

    def descend(rows: np.ndarray, y: np.ndarray, iterations: int = 0, rate_scale: Any = 1.0) -> Any:
        starts = take(anchors, rows), y, take(guesses.masks, rows), np.broadcast_to(rate_scale, y.shape)
        return for_rows(_descend, (system, iterations, damping), *starts)

    rows = np.arange(len(y))
    ends = first = descend(rows, y)[0]
    for iterations in 20, 40:  # The rate scale near a root may be far from that at its guess.
        ends = descend(rows, ends.y, iterations, _rate_scales(ends))[0]
    # Rounding errors are as large as the field is steep anywhere.
    ends, at_rest = descend(rows, ends.y, 0, np.maximum(first.rate_scale, ends.rate_scale)[:, None])
    rows, ends = take((rows, ends), at_rest)
    points = with_smoothness(ends, *(descend(rows, ends.y + side * nudge(ends))[0] for side in (1, -1)))
    rate_scale = np.nan_to_num(first.rate_scale * first.frequency.max(-1)).max(initial=0) or 1
    return _Roots(take(anchors, rows), take(guesses.masks, rows), points), float(rate_scale)


def search(system: System, base: Any, interior: bool, starts: int | None, seed: int) -> Found:
    def choice(rule: Any) -> str:
        return "one" if rule.switches else "all" if interior or rule.keeps_q else "any"

    guesser, game = Guesser(system, base, interior, seed), system.game
    choices: Any = [
        [choice(rule) if each else "all" for each in system.learns(k)] for k, rule in enumerate(system.rules)
    ]
    starts = None if starts is None else as_count("starts", starts, most=MAX_PROFILES)
    greedy = all(rule.switches or not system.learns(k).any() for k, rule in enumerate(system.rules))
    if greedy and (listed := _among_profiles(guesser, choices, starts)):
        return listed

    masks = _faces_to_search(guesser, choices, starts)
    roots, rate_scale = _roots(system, guesser.at_random(masks), _FAR)
    # Wherever a run settles, the list has to hold that point. When play is cold, rest points lie near equilibria.
    simple = not game.has_states and game.num_players <= 2 and min(game.num_actions) <= 12
    more, near = [guesser.after_runs(_spread_out(guesser), rate_scale)], _near_equilibria(guesser) if simple else []
    # Those guesses serve in two rounds, once with each damping.
    for count in range(_MORE_ROUNDS + 1):
        roots = joined(
            roots, _roots(system, joined(*more, *near * (count < 3 - simple)), _FAR if count % 2 else _NEAR)[0]
        )
        found = _distinct(system, roots)
        if not (missing := _is_one_missing(system, found, interior)):
            break
        more = [guesser.at_random(masks), guesser.of_policies(_between(guesser, found.linearisation.policy))]
        near = near or _near_equilibria(guesser)
    return found._replace(missing=missing)


def _faces_to_search(guesser: Guesser, choices: Any, starts: int | None) -> Rows:
    """One for each random start."""
    system, cost = guesser.system, jacobian_cost(guesser.game)
    if (count := count_faces(guesser.legal, choices)) > MAX_FACES:
        raise ValueError(
            f"The policies have more than {MAX_FACES:,} faces or greedy profiles, which is the limit. Pass "
            "interior=True to search only the interior, or use find_rest_point or basins."
        )
    every = faces(guesser.legal, choices)
    # A corner needs one start, and the largest face, which has the most room, gets extra.
    pairs = zip(every, system.rules, strict=True)
    corner = np.all([(mask.sum(-1) == 1).all(-1) | rule.switches for mask, rule in pairs], 0)
    extra = 64 * (starts is None or count > 1) * (np.arange(count) == count - 1)
    repeats = np.where(corner, 1, (starts or int(np.clip(512 // count, 4, 128))) + extra)
    total, most = int(repeats.sum()), MAX_SEARCH_SIZE // flattened(every).shape[1] ** 2
    if starts is None and total * cost > MAX_SEARCH_COST:
        raise ValueError(
            f"A search from {total:,} starts takes about {total * cost:.0e} operations a step, "
            f"but the limit is {MAX_SEARCH_COST:.0e}. Use find_rest_point, or give rest_points a few starts=."
        )
    if starts is not None and total > most:
        raise ValueError(f"starts is {starts:,}, which makes {total:,} in all faces, but the limit here is {most:,}.")
    return take(every, np.repeat(np.arange(count), repeats))


def _random_corners(guesser: Guesser, count: int) -> Rows:
    draws = [legal * (1 + guesser.rng.random((count, *legal.shape))) for legal in guesser.legal]
    return tuple(draw == draw.max(-1, keepdims=True) for draw in draws)


def _spread_out(guesser: Guesser) -> Rows:
    """Random starts, half of them close to a corner."""
    arrays = guesser.at_random(guesser.faces_of(_random_corners(guesser, _RUNS), -1))
    pull = np.arange(_RUNS)[:, None, None] % 2 * 0.99
    parts = zip(guesser.system.rules, arrays.arrays, _random_corners(guesser, _RUNS), guesser.learns, strict=True)
    return tuple(x if rule.keeps_q else x + learns * pull * (corner - x) for rule, x, corner, learns in parts)


def _near_equilibria(guesser: Guesser) -> list[Guesses]:
    if guesser.game.hides_state or not guesser.game.has_table:
        return []
    with contextlib.suppress(TooLargeError):
        return [guesser.of_policies(with_state_axis(guesser.game, nash_equilibria(guesser.game).policy))]
    return []


def _between(guesser: Guesser, policy: Any) -> Rows:
    """Mixtures of known rest points, since a saddle lies between attractors."""
    weights = guesser.rng.dirichlet(np.full(len(policy[0]), 2 / max(len(policy[0]), 2)), 128 * bool(len(policy[0])))
    return tuple(np.tensordot(weights, x, 1) for x in policy)


def _among_profiles(guesser: Guesser, choices: Any, starts: int | None) -> Found | None:
    """For greedy learners whose Q-values solve a linear system in each profile. It gives None for others."""
    system, cost = guesser.system, jacobian_cost(guesser.game)
    # A profile takes one step, where a start takes many.
    most = max(_BEST_REPLY_ROUNDS * MAX_SEARCH_COST // cost, 2)
    complete = count_faces(guesser.legal, choices) <= min(most, MAX_PROFILES)
    if complete:
        masks = faces(guesser.legal, choices)
    else:
        masks = guesser.faces_of(
            _random_corners(guesser, starts or int(np.clip(most // _BEST_REPLY_ROUNDS**2, 2, 4096)))
        )
    found = []
    for _ in range(1 if complete else _BEST_REPLY_ROUNDS):
        guesses, consistent, linear = guesser.of_profiles(masks)
        if not linear:
            return None
        found.append(take(guesses, consistent))
        # Each state takes its best reply with a chance of a half, so that the search does not go round in circles.
        pairs = zip(guesser.faces_of(guesses.arrays), masks, strict=True)
        masks = tuple(np.where(guesser.rng.random((*new.shape[:2], 1)) < 0.5, new, old) for new, old in pairs)
    guesses = joined(*found)
    guesses = take(guesses, distinct_masks(flattened(guesses.masks))[0])
    roots = _roots(system, guesses)[0]
    # In a state that is never visited, any Q-values are at rest.
    visited = (roots.linearisation.frequency > 1e-100)[roots.linearisation.alive].all()
    complete = complete and visited and len(roots.masks[0]) == len(guesses.masks[0])
    return _distinct(system, roots)._replace(complete=bool(complete))


def _is_one_missing(system: System, found: Found, interior: bool) -> bool:
    """If all are regular, the indices `sign det(−J)` of the points that no unused action can invade add up to 1."""
    points = [take(found.linearisation, row) for row in range(len(found.continuum))]
    # Otherwise the field may jump, or have rest points on faces that were not searched.
    inward = all(rule.keeps_q or holds_policy(system, player) for player, rule in enumerate(system.rules))
    if any(rule.switches for rule in system.rules) or found.continuum.any() or (interior and not inward):
        return False
    total = 0
    for point in points:
        within, across = spectrum_within(point), growth_across(point)
        # A policy that is not in logarithms has its unused actions among its coordinates.
        unused = point.on_face & (point.simplices >= 0) & (abs(point.y) < 1e-9)
        if not (np.append(across, np.diagonal(point.jacobian)[unused] / point.rate_scale) > NEGLIGIBLE).any():
            if not (point.smooth and (abs(np.append(within.relative, across)) > NEGLIGIBLE).all()):
                return False
            total += (-1) ** within.rising
    return total != 1


def _distinct(system: System, roots: _Roots) -> Found:
    """One of each isolated point, and one point of each face's continuum: if it can, one that nothing invades."""
    points = roots.linearisation
    scale = max([*payoff_ranges(system.game), *(abs(q).max(initial=0) for q in jax.tree.leaves(points.q))])
    where, masks = flattened([points.policy, jax.tree.map(lambda q: q / scale, points.q)]), flattened(roots.masks)
    triples = zip(system.rules, roots.masks, points.policy, strict=True)
    smallest = flattened([np.where(mask & (not rule.keeps_q), x, 1) for rule, mask, x in triples]).min(-1)
    # Q-values have no face to run off, and a discount near 1 gives them eigenvalues near 0.
    least = NEGLIGIBLE if all(rule.keeps_q for rule in system.rules) else 1e-5
    first, face = distinct_masks(masks)
    kept, flags = [], []
    for number in np.lexsort([first, masks[first].sum(-1)]):
        members = np.flatnonzero(face == number)
        regular, singular = list[int](), list[int]()
        for row in members[distinct(where[members], 1e-7)[0]]:
            point = take(points, row)
            isolated = point.smooth and (abs(spectrum_within(point).relative) > least).all()
            (regular if isolated else singular).append(row)
        # A singular root converges slowly. One that is running off its face belongs to a smaller one.
        singular = [row for row in singular if smallest[row] > 1e-4]
        singular = [singular[index] for index in distinct(where[singular], 1e-3)[0]]
        if spread := len(singular) > 2:
            singular = [max(singular, key=lambda r: ((growth_across(take(points, r)) <= 0).all(), smallest[r]))]
        kept += regular + singular
        flags += [False] * len(regular) + [spread] * len(singular)
    # Where the policy is not in logarithms, a search in one face can end in a smaller one.
    direct = any(holds_policy(system, player) for player in range(len(system.rules)))
    rows = distinct(where[kept], 1e-7)[0] if direct else np.arange(len(kept))
    chosen = np.array(kept, int)[rows]
    return Found(take(roots.anchors, chosen), take(points, chosen), np.array(flags, bool)[rows])
