"""Running starts until they come to rest at an attractor."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmal.analysis.basins.survey import policy_jacobians, survey
from jaxmal.analysis.coordinates import autonomous
from jaxmal.analysis.programs import for_rows, in_batches, program
from jaxmal.analysis.rows import Rows, flattened, take
from jaxmal.core.axes import Ranked, batch_shape
from jaxmal.games.base import Game
from jaxmal.games.replies import reward_scales
from jaxmal.run.solve import solve
from jaxmal.run.starts import as_start, begin, end, plain
from jaxmal.run.team import Team, overlay
from jaxmal.run.trajectory import State

_BATCH = 480
# In units of the model's time scale. Runs that creep take long steps, so a long horizon costs little.
_FIRST_STRETCH, _HORIZON, _GREEDY_HORIZON = 8.0, 1e8, 2e3
# A run that needs more steps than this to double its time is taken to be cycling.
_MOST_STEPS = 1500


_reward_scales = program(reward_scales)


def save_nothing(_: Any) -> float:
    return 0.0


class Settler:
    """Runs starts in stretches that double in length, and drops each run when it is done."""

    def __init__(self, dynamics: Any, game: Game, horizon: float | None, caller: str) -> None:
        self.dynamics, self.game, self.team = dynamics, game, autonomous(dynamics, game, caller).prepared()
        self.pace, self.basis = survey(self.team)
        self.scales = jax.device_get(_reward_scales(game))
        self.greedy = any(rule.switches for rule in self.team.rules)
        self.horizon = horizon or (_GREEDY_HORIZON if self.greedy else _HORIZON) / self.pace
        self.max_steps = None if horizon or self.greedy else _MOST_STEPS
        # Fixed steps leave a path that slides on a tie trembling.
        self.stillness = 1e-3 if self.greedy else 1e-6
        self.radius = 10 * self.stillness if self.greedy else 1e-3

    def rows(self, starts: Any) -> tuple[Rows, tuple[int, ...]]:
        """Each player's policies or Q-values along one axis, and the starts' batch shape."""
        start = as_start(self.team, starts, "starts")
        batch, shapes = batch_shape(start), map(self.game.policy_shape, range(self.game.num_players))
        pairs = zip(plain(self.team, start), shapes, strict=True)
        return tuple(
            np.broadcast_to(np.asarray(x, float), batch + shape).reshape(-1, *shape) for x, shape in pairs
        ), batch

    def position(self, arrays: Any) -> np.ndarray:
        """Policies, or Q-values in units of the rewards."""
        scales = zip(self.team.rules, arrays, self.scales, strict=False)
        return flattened([x / scale if rule.keeps_q else x for rule, x, scale in scales])

    def _stretch(self, length: float, state: Any) -> State:
        return solve(
            self.dynamics,
            self.game,
            state,
            [0, length],
            max_steps=self.max_steps,
            save=save_nothing,
            throw=self.max_steps is None,
        ).final

    def settle(self, rows: Rows) -> tuple[Rows, np.ndarray, np.ndarray]:
        """The last policies and positions, and which runs settled."""
        size = min(_BATCH, 16 * 4 ** int(np.ceil(np.log(max(len(rows[0]) / 16, 1)) / np.log(4))))
        state = for_rows(_initial, (self.team,), rows)
        position, settled, active = self.position(rows), np.zeros(len(rows[0]), bool), np.arange(len(rows[0]))
        elapsed = 0.0
        while len(active) and elapsed < self.horizon:
            length = min(max(elapsed, _FIRST_STRETCH / self.pace), self.horizon - elapsed)
            following = in_batches(functools.partial(self._stretch, length), size, take(state, active))
            reached = self.position(overlay(following.q, following.policy))
            alive = np.isfinite(reached).all(-1)
            for old, new in zip(jax.tree.leaves(state), jax.tree.leaves(following), strict=True):
                old[active[alive]] = new[alive]
            state.step[:] = 0
            still = active[alive & (abs(reached - position[active]).max(-1) < self.stillness)]
            position[active[alive]] = reached[alive]
            if len(still):
                settled[still] = self._attracts(take(state.memory, still))
            active, elapsed = active[alive & ~settled[active]], elapsed + length
        return state.policy, position, settled

    def _attracts(self, memories: Any) -> np.ndarray:
        """Whether every mode decays or stands still."""
        jacobians = np.nan_to_num(policy_jacobians(self.team, memories, len(self.basis)))
        values = np.linalg.eigvals(self.basis.T @ jacobians @ self.basis) / self.pace
        return np.asarray(((values.real < -1e-9) | (abs(values) < 1e-9)).all(-1))


def _initial(team: Team, start: Any) -> State:
    return end(team, begin(team, Ranked(start, 1 + team.game.has_states), 0.0)[0], jnp.zeros(()))
