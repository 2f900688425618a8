"""Running starts until they come to rest at an attractor."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.linalg import null_space

from jaxmal.analysis.basins.time_scale import policy_jacobians, rate_and_directions
from jaxmal.analysis.coordinates import Chart, autonomous, prepared
from jaxmal.analysis.forward_runs import Reached, anchor, high_order_stretch, stiff_stretch, stretch
from jaxmal.analysis.programs import compiled, for_rows
from jaxmal.analysis.rest_points.stability import NEGLIGIBLE, graded_spectrum
from jaxmal.analysis.rows import Rows, distinct, flattened, take
from jaxmal.backend.threads import progress
from jaxmal.core.arrays import is_logits
from jaxmal.core.axes import batch_shape
from jaxmal.games.base import Game
from jaxmal.games.policies import as_users_see, with_state_axis
from jaxmal.games.replies import reward_scales
from jaxmal.run.failures import RunError, Status, explanation
from jaxmal.run.ode.flow import Limits
from jaxmal.run.starts import as_start, plain
from jaxmal.run.stepping import MAX_STEP
from jaxmal.run.system import Memories, System

# In units of the model's time scale. Runs that creep take long steps, so a long horizon costs little, unless
# the steps are fixed.
_FIRST_STRETCH, _HORIZON, _FIXED_HORIZON = 8.0, 1e16, 2e3
# A run that needs more steps than this to double its time is taken to be cycling.
_MOST_STEPS, _SHORT_WAY = 1500, 10.0
_TOLERANCE, _STIFF_TOLERANCE = 1e-10, 1e-7
_LEAST_MAP_STEPS = 10**4
# A probability that changes by less while the time doubles stands still.
_STILL = 1e-6


class Ends(NamedTuple):
    """Where runs have come to."""

    policy: Rows
    position: np.ndarray
    settled: np.ndarray
    neutral: np.ndarray  # For each run, None or the directions along the continuum of rest points on which it lies.


class Settler:
    """Runs starts in stretches that double in length, and drops each run when it is done."""

    def __init__(self, dynamics: Any, game: Game, horizon: float | None, caller: str, discrete: bool | None) -> None:
        self.game, self.system = game, prepared(autonomous(dynamics, game, caller, discrete))
        self.rate_scale, self.basis = rate_and_directions(self.system)
        self.scales = compiled(reward_scales)(game)
        self.greedy = any(rule.slides for rule in self.system.rules)
        self.keeps_q = any(rule.keeps_q for rule in self.system.rules)
        self.horizon = (
            horizon or (_FIXED_HORIZON if self.greedy or self.system.discrete else _HORIZON) / self.rate_scale
        )
        if self.system.discrete and not horizon:
            self.horizon = float(np.clip(self.horizon, _LEAST_MAP_STEPS, MAX_STEP))
        self.max_steps = None if horizon or self.greedy else _MOST_STEPS
        # Fixed steps leave a path that slides on a tie trembling.
        self.stillness = 1e-3 if self.greedy else _STILL
        self.radius = 10 * self.stillness if self.greedy else 1e-3

    def rows(self, starts: Any) -> tuple[Rows, tuple[int, ...]]:
        """Each player's policies or Q-values along one axis, and the starts' batch shape."""
        start = as_start(self.system, starts, "starts")
        batch, shapes = batch_shape(start), map(self.game.policy_shape, range(self.game.num_players))
        pairs = zip(plain(self.system, start), shapes, strict=True)
        return tuple(
            np.broadcast_to(np.asarray(x, float), batch + shape).reshape(-1, *shape) for x, shape in pairs
        ), batch

    def position(self, arrays: Any) -> np.ndarray:
        """Policies, or Q-values in units of the rewards."""
        scales = zip(self.system.rules, arrays, self.scales, strict=False)
        return flattened([x / scale if rule.keeps_q else x for rule, x, scale in scales])

    def rows_at(self, position: np.ndarray) -> Rows:
        """The inverse of `position`."""
        shapes = list(map(self.game.policy_shape, range(self.game.num_players)))
        parts = np.split(position, np.cumsum(list(map(math.prod, shapes)))[:-1], -1)
        return tuple(
            x.reshape(-1, *shape) * (np.asarray(scale) if rule.keeps_q else 1)
            for rule, x, shape, scale in zip(self.system.rules, parts, shapes, self.scales, strict=False)
        )

    def settle(self, rows: Rows) -> Ends:
        rows, count = with_state_axis(self.game, rows), len(rows[0])
        memories, active, elapsed = for_rows(anchor, (self.system,), rows)[0], np.arange(count), 0.0
        ends = Ends(
            tuple(np.full_like(x, np.nan) for x in rows),
            self.position(rows),
            np.zeros(count, bool),
            np.full(count, None),
        )
        with progress("run", count) as bar:
            while len(active) and elapsed < self.horizon:
                length = min(
                    max(elapsed, _FIRST_STRETCH / self.rate_scale, self.system.discrete), self.horizon - elapsed
                )
                active, memories = self._go_on(ends, active, memories, length)
                elapsed += length
                bar.update(count - len(active) - bar.n)
        return ends._replace(policy=as_users_see(self.game, ends.policy))

    def _stretch(self, memories: Memories, length: float) -> Reached:
        # Flows of logits have no kinks, so a method of order 8 goes further in a third of the steps.
        smooth = all(
            is_logits(memory) and not rule.jumps for memory, rule in zip(memories, self.system.rules, strict=True)
        )
        steps = self.max_steps // (3 if smooth else 1) if self.max_steps else 10**9 if self.greedy else 10**6
        limits = Limits(_TOLERANCE, _TOLERANCE, np.int32(steps))
        reached = for_rows(high_order_stretch if smooth else stretch, (self.system, length, limits), memories)
        if self.max_steps is None and not self.system.discrete and reached.status.any():
            raise RunError(explanation(reached.status))
        if len(rows := np.flatnonzero(reached.status == Status.TOO_MANY_STEPS)):
            # A run that needs many steps for a short way does not cycle. It creeps, while its fast parts are at rest.
            rows = rows[for_rows(_unrest, (self.system,), take(memories, rows))[1] * length < _SHORT_WAY]
        if len(rows):
            limits = Limits(_STIFF_TOLERANCE, _STIFF_TOLERANCE, np.int32(_MOST_STEPS))
            again = for_rows(stiff_stretch, (self.system, length, limits), take(memories, rows))
            for old, new in zip(*map(jax.tree.leaves, (reached, again)), strict=True):
                old[rows] = new
        return reached

    def _go_on(self, ends: Ends, rows: np.ndarray, memories: Memories, length: float) -> tuple[np.ndarray, Memories]:
        """Note where the runs get to. It gives those that are still under way."""
        reached = self._stretch(memories, length)
        rows, reached = take((rows, reached), reached.status == Status.OK)
        position = self.position(reached.observed)
        still = abs(position - ends.position[rows]).max(-1) < self.stillness
        # A rare action's Q-value may creep on long after play has settled.
        played = abs(flattened(reached.policy) - flattened(take(ends.policy, rows))).max(-1) < _STILL
        for old, new in zip((ends.position, *ends.policy), (position, *reached.policy), strict=True):
            old[rows] = new
        if (steady := still | self.keeps_q & played).any():
            self._judge(ends, *take((rows, reached, still), steady))
        return take((rows, reached.memories), ~ends.settled[rows])

    def _judge(self, ends: Ends, rows: np.ndarray, reached: Reached, still: np.ndarray) -> None:
        """Note those of the runs that are not just slow, but at an attractor or bound for one."""
        memories, positions = reached.memories, ends.position[rows]
        resting = still & (for_rows(_unrest, (self.system,), memories)[0] < NEGLIGIBLE * self.rate_scale)
        if self.keeps_q:
            roots, observed, bound = for_rows(_destination, (self.system, self.rate_scale), memories)
            # A path that slides on a tie has no root.
            resting |= bound | (still & self._is_tied(reached.observed))
            memories = jax.tree.map(lambda root, now: np.where(bound, root.T, now.T).T, roots, memories)
            positions = np.where(bound[:, None], self.position(observed), positions)
        rows, memories, positions = take((rows, memories, positions), resting)
        first, cluster = distinct(positions, 1e-9)
        pairs = zip(*policy_jacobians(self.system, take(memories, first)), strict=True)
        for number, (jacobian, frequency) in enumerate(pairs):
            changes = np.nan_to_num(jacobian / np.where(frequency > 0, frequency, 1)[:, None]) / self.rate_scale
            within = self.basis.T @ changes @ self.basis
            found, own = graded_spectrum(self.rate_scale * frequency @ self.basis**2, within), cluster == number
            values = (found.of_map() if self.system.discrete else found).relative
            if ((values.real < -1e-9) | (abs(values) < 1e-9)).all():
                ends.settled[rows[own]], ends.position[rows[own]] = True, positions[own]
                if (abs(values) < 1e-9).any() and len(self.basis) == positions.shape[1]:
                    along = self.basis @ null_space(within, 1e-6)
                    for row in rows[own]:
                        ends.neutral[row] = along

    def _is_tied(self, arrays: Rows) -> np.ndarray:
        gaps = [
            np.diff(np.sort(np.where(self.game.legal_actions(k), q, -1e300) / scale)[..., -2:]).reshape(len(q), -1)
            for k, (rule, q, scale) in enumerate(zip(self.system.rules, arrays, self.scales, strict=False))
            if rule.switches
        ]
        return np.hstack([np.ones((len(arrays[0]), 1)), *gaps]).min(-1) < self.stillness


def _unrest(system: System, memories: Memories) -> tuple[Array, ...]:
    """The greatest change on an update, and in a unit of time.

    That is of a probability, of a Q-value, or upwards of a logarithm. Other memory, such as a count, may grow for ever.
    """
    chart, scales = Chart(system, memories), zip(system.rules, reward_scales(system.game), strict=False)
    units = [scale if rule.keeps_q else 1 for rule, scale in scales]

    def greatest(change: Array) -> Array:
        seen = jax.jvp(lambda y: chart.system.observed(chart.memories(y)), (chart.origin,), (change,))[1]
        growth = jnp.where(chart.on_face & chart.in_logs, change, 0).max()
        return jnp.array([growth, *(abs(each).max() / unit for each, unit in zip(seen, units, strict=True))]).max()

    frequency, change = chart.factors(chart.origin)
    return tuple(jax.vmap(greatest)(jnp.stack([change, frequency * change])))


def _destination(system: System, rate_scale: Array, memories: Memories) -> tuple[Memories, Any, Array]:
    """The rest point that Newton's method finds, and whether the Q-values can go there without changing the policy."""
    chart = Chart(system, memories)
    root = chart.approach_rest(chart.origin, rate_scale, 20, damping=1e-14)
    rest = chart.memories(root.point * chart.units)
    now, then = (chart.system.observed(each) for each in (memories, rest))

    def least_favourable(x: Array, now: Array, then: Array) -> Array:
        return jnp.where(x > x.mean(-1, keepdims=True), jnp.minimum(now, then), jnp.maximum(now, then))

    policy = chart.system.policy(memories)
    worst = chart.system.policy(chart.system.init(list(map(least_favourable, policy, now, then))))
    gaps = [
        abs(x - y).max() for other in (worst, chart.system.policy(rest)) for x, y in zip(policy, other, strict=True)
    ]
    return rest, then, root.is_root() & (jnp.array(gaps).max() < 10 * _STILL)
