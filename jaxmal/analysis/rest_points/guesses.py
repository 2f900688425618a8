"""Where to start looking for rest points. A guess is each player's policy or Q-values, with a state axis."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmal.analysis.coordinates import Chart
from jaxmal.analysis.equilibria.regret import payoff_bounds
from jaxmal.analysis.faces import legal_masks, random_on
from jaxmal.analysis.forward_runs import anchor, stretch
from jaxmal.analysis.memories import rates_and_discounts
from jaxmal.analysis.programs import for_rows
from jaxmal.analysis.roots import value_and_jacobian
from jaxmal.analysis.rows import Rows, joined, take
from jaxmal.core.axes import replace
from jaxmal.games.base import Policy
from jaxmal.games.policies import with_state_axis
from jaxmal.run.ode.flow import Limits
from jaxmal.run.starts import as_start, plain
from jaxmal.run.system import System

# Forward runs go on in stretches, each this much longer than the last, while one takes no more than so many steps.
_STRETCHES, _GROWTH, _MOST_STEPS = 9, 8.0, 400
_UNUSED = 1e-6


class Guesses(NamedTuple):
    arrays: Rows
    masks: Rows  # The face, or the greedy actions, to which each search keeps.


def _held_root(system: System, policy: Policy, first: Any, second: Any) -> tuple[Any, Array, Array]:
    """The Q-values at rest while `policy` is played, if their changes are linear in them.

    Also whether they lead to that policy, and whether the changes are linear between two guesses, with one root.
    """
    chart, other = Chart.around(system, first, policy), Chart.around(system, second).origin
    change, jacobian = value_and_jacobian(chart.change, chart.origin)
    moving = chart.alive & chart.by_part(lambda *_: False, lambda *_: False, lambda k, _: system.rules[k].keeps_q)
    steps = jnp.linalg.solve(
        jnp.where(moving[:, None], jacobian, jnp.eye(len(other))),
        jnp.where(moving[:, None], jnp.stack([change, change - chart.change(other)], 1), 0),
    )
    root, errors = chart.origin - steps[:, 0], moving * (chart.origin - steps[:, 1] - other) / chart.units
    return chart.system.observed(chart.memories(root)), chart.is_consistent(root), (abs(errors) < 1e-7).all()


def _policy(system: System, guess: Any) -> Policy:
    chart = Chart.around(system, guess)
    return chart.policy(chart.anchor)


class Guesser:
    """For one system. `base` is a start that says what fixed players and frozen states hold."""

    def __init__(self, system: System, base: Any, interior: bool, seed: int) -> None:
        self.system, self.game, self.interior, self.rng = system, system.game, interior, np.random.default_rng(seed)
        self.legal, self.learns = (
            legal_masks(system.game),
            [system.learns(k)[:, None] for k in range(len(system.rules))],
        )
        if base is None and not all(map(np.all, self.learns)):
            raise ValueError(
                "dynamics has fixed players or frozen states; pass base=, a start that says what they hold."
            )
        self.base = None if base is None else with_state_axis(self.game, plain(system, as_start(system, base, "base")))

    @functools.cached_property
    def _discounts(self) -> list[Any]:
        return [discount.max() for _, discount in rates_and_discounts(self.system)]

    @functools.cached_property
    def _bounds(self) -> np.ndarray:
        return payoff_bounds(self.game)

    def _with_base(self, arrays: Any) -> Rows:
        return tuple(arrays if self.base is None else map(np.where, self.learns, arrays, self.base))

    def at_random(self, masks: Rows) -> Guesses:
        def one(player: int, mask: np.ndarray) -> np.ndarray:
            rule = self.system.rules[player]
            if not rule.keeps_q:
                weights = random_on(mask, self.rng) ** self.rng.choice([1, 1, 4], (len(mask), 1, 1))
                return weights / weights.sum(-1, keepdims=True)
            discount, (low, high) = self._discounts[player], self._bounds[player]
            low, span = (each / (1 - discount if discount < 1 else 1) for each in (low, high - low or 1))
            share = self.rng.random(mask.shape)
            return low + span * ((share + 2 * mask) / 3 if rule.switches else share)

        return Guesses(self._with_base([one(*pair) for pair in enumerate(masks)]), masks)

    def _held(self, policy: Rows, masks: Rows) -> tuple[Rows, np.ndarray, np.ndarray]:
        return for_rows(_held_root, (self.system,), policy, self.at_random(masks).arrays, self.at_random(masks).arrays)

    def of_profiles(self, masks: Rows) -> tuple[Guesses, np.ndarray, bool]:
        """The root for each greedy profile, whether it has that profile, and whether all equations were linear."""
        roots, consistent, linear = self._held(for_rows(_policy, (self.system,), self.at_random(masks).arrays), masks)
        return Guesses(self._with_base(roots), masks), consistent, bool(linear.all())

    def faces_of(self, arrays: Rows, least: float = 0.0) -> Rows:
        """Each guess's greedy actions, or those with more than the `least` probability."""

        def one(rule: Any, array: np.ndarray, legal: np.ndarray, learns: np.ndarray) -> np.ndarray:
            if rule.switches:
                best = np.where(legal, array, -np.inf).argmax(-1)
                return np.where(learns, np.arange(legal.shape[-1]) == best[..., None], legal)
            return legal & ((array > least) | rule.keeps_q | self.interior | ~learns)

        return tuple(map(one, self.system.rules, arrays, self.legal, self.learns))

    def around(self, arrays: Rows) -> Guesses:
        """Each point as one of the interior that may lie very close to a face, and as one of that face."""

        def on(masks: Rows) -> Guesses:
            parts = [np.where(mask, np.maximum(x, 1e-30), 0) for x, mask in zip(arrays, masks, strict=True)]
            parts = [x / x.sum(-1, keepdims=True) for x in parts]
            triples = zip(self.system.rules, arrays, parts, strict=True)
            return Guesses(self._with_base([q if rule.keeps_q else x for rule, q, x in triples]), masks)

        return joined(on(self.faces_of(arrays, -np.inf)), on(self.faces_of(arrays, _UNUSED)))

    def of_policies(self, policy: Rows) -> Guesses:
        """Q-values are those that learners would come to under the policy."""
        if any(rule.keeps_q for rule in self.system.rules):
            roots = self._held(policy, self.faces_of(policy))[0]
            policy = tuple(
                q if rule.keeps_q else x for rule, q, x in zip(self.system.rules, roots, policy, strict=True)
            )
        return self.around(take(policy, np.all([np.isfinite(x).all((1, 2)) for x in policy], 0)))

    def after_runs(self, starts: Rows, rate_scale: float) -> Guesses:
        """Where runs are when they have settled, or when going on would take too many steps."""
        flow = replace(self.system, discrete=False)
        ends, memories, rows = (
            tuple(map(np.array, starts)),
            for_rows(anchor, (self.system,), starts)[0],
            np.arange(len(starts[0])),
        )
        for length in _GROWTH ** np.arange(_STRETCHES) / rate_scale:
            reached = for_rows(stretch, (flow, length, Limits(1e-6, 1e-6, np.int32(_MOST_STEPS))), memories)
            rows, memories, observed = take((rows, reached.memories, reached.observed), reached.status == 0)
            for end, array in zip(ends, observed, strict=True):
                end[rows] = array
            if not len(rows):
                break
        return self.around(ends)
