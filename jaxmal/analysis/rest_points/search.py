"""The search of every face for rest points."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxmal.analysis.coordinates import Chart, holds_policy, jacobian_cost
from jaxmal.analysis.equilibria.regret import payoff_ranges
from jaxmal.analysis.faces import count_faces, faces, legal_masks, random_on
from jaxmal.analysis.programs import for_rows
from jaxmal.analysis.rest_points.stability import (
    Linearisation,
    eigenvalues_within,
    linearisation,
    nudge,
    with_smoothness,
)
from jaxmal.analysis.roots import tolerance
from jaxmal.analysis.rows import distinct, flattened, take
from jaxmal.core.checks import as_count
from jaxmal.games.policies import with_state_axis
from jaxmal.run.starts import as_start, plain
from jaxmal.run.team import Memories, Team

MAX_FACES = 20_000
# The starts times the cost of a Jacobian. A game of 2×2 actions reaches it at about 40 states.
MAX_SEARCH_COST = 2 * 10**9


class Found(NamedTuple):
    """Rest points, with the runs' axis first."""

    anchors: Memories  # The guess, which fixes the face.
    linearisation: Linearisation
    continuum: np.ndarray


def _anchor(team: Team, guess: Any) -> tuple[Memories, Array]:
    chart = Chart.around(team, guess)
    return chart.anchor, chart.origin


def _descend(
    team: Team, iterations: Array, anchor: Memories, y: Array, mask: Any, pace: Array
) -> tuple[Linearisation, Array]:
    """Where a search ends, and whether that is a rest point. With no iterations it only linearises."""
    chart = Chart(team, anchor)
    # A policy that is not in logarithms is held on its face here, where its field may have a kink.
    free = chart.by_part(lambda *_: 1.0, lambda player, _: mask[player] | (iterations == 0), lambda *_: 1.0)
    root = chart.approach_rest(y, pace, iterations, free)
    y = root.point * chart.units
    return linearisation(chart, y, *root.carried), (root.error < tolerance(y)) & chart.is_consistent(y)


def _choices(team: Team, interior: bool) -> list[list[Any]]:
    def choice(rule: Any) -> str:
        return "one" if rule.switches else "all" if interior or rule.keeps_q else "any"

    return [[choice(rule) if learns else "all" for learns in team.learns(k)] for k, rule in enumerate(team.rules)]


def search(team: Team, base: Any, interior: bool, starts: int | None, seed: int) -> Found:
    game, rng = team.game, np.random.default_rng(seed)
    legal, choices = legal_masks(game), _choices(team, interior)
    if (count := count_faces(legal, choices)) > MAX_FACES:
        raise ValueError(
            f"The policies have more than {MAX_FACES:,} faces or greedy profiles, which is the limit. Pass "
            "interior=True to search only the interior, or use find_rest_point or basins."
        )
    learns = [team.learns(k)[:, None] for k in range(game.num_players)]
    if base is None and not np.all(learns):
        raise ValueError("dynamics has fixed players or frozen states; pass base=, a start that says what they hold.")
    repeats = as_count("starts", starts) if starts is not None else int(np.clip(512 // count, 4, 128))
    every = faces(legal, choices)
    # A corner needs one start, and the largest face, which has the most room, gets extra.
    corner = np.all(
        [(mask.sum(-1) == 1).all(-1) | rule.switches for mask, rule in zip(every, team.rules, strict=True)], 0
    )
    extra = 64 * (starts is None or count > 1) * (np.arange(count) == count - 1)
    face = np.repeat(np.arange(count), np.where(corner, 1, repeats + extra))
    if starts is None and len(face) * jacobian_cost(game) > MAX_SEARCH_COST:
        raise ValueError(
            f"A search from {len(face):,} starts takes about {len(face) * jacobian_cost(game):.0e} operations a step, "
            f"but the limit is {MAX_SEARCH_COST:.0e}. Use find_rest_point, or give rest_points a few starts=."
        )
    masks = tuple(mask[face] for mask in every)

    def guess(player: int, mask: np.ndarray) -> np.ndarray:
        rule, rewards = team.rules[player], np.asarray(game.reward_arrays[player])
        if not rule.keeps_q:
            return random_on(mask, rng) ** rng.choice([1, 1, 4], (len(mask), 1, 1))
        low, high = np.array([rewards.min(), rewards.max()]) / (
            1 - (getattr(rule.bind(game, player).learner, "discount", 0) or 0)
        )
        return np.where(mask, high, low - (abs(low) or 1)) if rule.switches else rng.uniform(low, high, mask.shape)

    guesses = [guess(k, mask) for k, mask in enumerate(masks)]
    guesses = [x if rule.keeps_q else x / x.sum(-1, keepdims=True) for rule, x in zip(team.rules, guesses, strict=True)]
    if base is not None:
        guesses = list(map(np.where, learns, guesses, with_state_axis(game, plain(team, as_start(team, base, "base")))))
    anchors, y = for_rows(_anchor, (team,), tuple(guesses))

    def descend(rows: np.ndarray, y: np.ndarray, iterations: int = 0, pace: Any = 1.0) -> Any:
        starts = take(anchors, rows), y, take(masks, rows), np.broadcast_to(pace, len(rows))
        return for_rows(_descend, (team, iterations), *starts)

    rows = np.arange(len(face))
    ends, solved = descend(rows, y, 50, descend(rows, y)[0].pace)
    rows, ends = take((rows, ends), solved)
    points = with_smoothness(*(descend(rows, ends.y + side * nudge(ends))[0] for side in (0, 1, -1)))
    kept, continuum = _representatives(team, face[rows], take(masks, rows), points)
    return Found(take(anchors, rows[kept]), take(points, kept), continuum)


def _representatives(team: Team, face: np.ndarray, masks: Any, points: Linearisation) -> tuple[np.ndarray, np.ndarray]:
    """One of each isolated point, and one point of each face's continuum."""
    scale = payoff_ranges(team.game).max()
    where = flattened([points.policy, jax.tree.map(lambda q: q / scale, points.q)])
    smallest = flattened([np.where(mask, x, 1) for mask, x in zip(masks, points.policy, strict=True)]).min(-1)
    sizes = flattened(masks).sum(-1)
    kept, flags = [], []
    for number in sorted(set(face), key=lambda number: sizes[face == number][0]):
        members = np.flatnonzero(face == number)
        regular, singular = list[int](), list[int]()
        for row in members[distinct(where[members], 1e-7)[0]]:
            point = take(points, row)
            isolated = point.smooth and (abs(eigenvalues_within(point)) > 1e-5 * point.pace).all()
            (regular if isolated else singular).append(row)
        # A singular root converges slowly. One that is running off its face belongs to a smaller one.
        singular = [row for row in singular if smallest[row] > 1e-4]
        singular = [singular[index] for index in distinct(where[singular], 1e-3)[0]]
        spread = len(singular) > 2
        singular = [max(singular, key=lambda row: smallest[row])] if spread else singular
        kept += regular + singular
        flags += [False] * len(regular) + [spread] * len(singular)
    # Where the policy is not in logarithms, a search in one face can end in a smaller one.
    direct = any(holds_policy(rule) for rule in team.rules)
    first = distinct(where[kept], 1e-7)[0] if direct else np.arange(len(kept))
    return np.array(kept, int)[first], np.array(flags, bool)[first]
