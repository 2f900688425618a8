"""Sampled play."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxmal.core.arrays import compensated_add
from jaxmal.core.axes import Module, Ranked, batch_shape, broadcast_batch, own_axes
from jaxmal.core.checks import as_count, is_traced
from jaxmal.games.base import Game
from jaxmal.run.block import Block, lanes_for, runs_first
from jaxmal.run.failures import then
from jaxmal.run.lanes import Rows
from jaxmal.run.playing import Index, Players, Round, earned_so_far, sampling
from jaxmal.run.random import Generator, Seed, as_key, choose, seed_words, uniform
from jaxmal.run.saving import Problem, as_save, check_fits, earliest, trajectory
from jaxmal.run.starts import as_start, begin, first_step
from jaxmal.run.stepping import Stepping
from jaxmal.run.tables import Tables, entry
from jaxmal.run.team import Team
from jaxmal.run.trajectory import Snapshot, Trajectory


def simulate(
    learner: Any,
    game: Game,
    start: Any,
    steps: int,
    *,
    key: PRNGKeyArray,
    save_every: int = 1,
    runs: int | None = None,
    record: bool = False,
    save: Callable[[Snapshot], Any] | None = None,
    throw: bool = True,
) -> Trajectory:
    """Let real learners play. Each run's random numbers depend only on the key and on its index in the batch.

    Args:
        learner: a rule from `jaxmal.learners`, or a tuple with one per player.
        start: a policy or `QValues` per player, or an earlier run's `.final`.
        save_every: the start and the last step are saved as well.
        runs: adds a first axis of this many repeats.
        record: also keep `.rewards` and `.frequencies`, the means between consecutive saves.
        save: a function of one run's `Snapshot`, whose results are kept, in `.saved`, instead of the policies.
        throw: if false, a failed run has NaN values and `ok` false instead of raising.
    """
    team = sampling(Team.of_learners(learner, game))
    start, key = as_start(team, start), as_key(key)
    first = first_step(start)
    kernel = _Simulate(*Stepping.checked(steps, save_every, start), bool(record))
    clock = first if is_traced(first) else np.int32(first)
    batch = batch_shape((team, start))
    padding = (1,) * (len(broadcast_batch([batch, key.shape])) - len(batch))
    shape = batch if runs is None else (as_count("runs", runs), *padding, *batch)

    def problem(index: Any) -> Problem:
        return Problem(team, start, clock, kept, _Chance(Seed(words, index), thresholds))

    kept, words = as_save(team, save), seed_words(key, clock)
    thresholds = None if getattr(game, "transitions", None) is None else Ranked(_thresholds(game), game.num_players + 2)
    check_fits(problem(np.broadcast_to(0, shape)), kernel.saves, record * game.num_states * math.prod(game.num_actions))
    index = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
    return trajectory(kernel, problem(index), clock + kernel.offsets(), throw)


class _Chance(Module):
    seed: Seed
    thresholds: Ranked | None = eqx.field(metadata=own_axes(0))


def _starts(chances: Float[Array, "... choices"]) -> Float[Array, "... choices-1"]:
    """Where in [0, 1) each choice after the first begins. One of chance 0 gets no width, whatever the rounding."""
    totals = jnp.cumsum(chances, -1)
    starts = jnp.where(chances > 0, (totals - chances) / totals[..., -1:], 1)
    return jax.lax.cummin(starts, starts.ndim - 1, reverse=True)[..., 1:]


@jax.jit
def _thresholds(game: Any) -> Float[Array, "... thresholds"]:
    """Cumulative transition probabilities, padded with 1 for a binary search."""
    starts = _starts(game.transitions)
    width = max(1, 2 ** (game.num_states - 1).bit_length() - 1)
    return jnp.pad(starts, [(0, 0)] * (starts.ndim - 1) + [(0, width - starts.shape[-1])], constant_values=1)


def _search(thresholds: Array, cell: tuple[Index, ...], drawn: Array) -> Index:
    found = jnp.int32(0)
    for level in reversed(range(thresholds.shape[-1].bit_length())):
        found += 2**level * (entry(thresholds, (*cell, found + 2**level - 1)) <= drawn).astype(jnp.int32)
    return found


class _Tally(NamedTuple):
    """Play since the last save."""

    rewards: Float[Array, " players"]
    residual: Float[Array, " players"]
    counts: Rows  # By state and joint action.


class _Run(NamedTuple):
    players: Players
    state: Index
    generator: Generator
    tally: _Tally | None


@dataclasses.dataclass(frozen=True)
class _Simulate(Stepping):
    record: bool

    def lanes(self, inputs: Problem) -> int:
        # A step touches only two states' rows, but all of them should stay in the last cache.
        game = inputs.team.game
        return max(64, lanes_for(sum(game.num_actions) * (4 + game.num_states // 8)))

    def check_derivative(self) -> None:
        raise TypeError(
            "simulate has no derivative, because it would leave out the effect on the sampled choices. "
            "Differentiate dynamics.MeanField(learner) under solve or iterate instead."
        )

    def __call__(self, block: Block) -> tuple[Any, Array]:
        def finish(problem: Problem, run: _Run) -> Any:
            return self.final(problem, *run.players.tables.whole(), run.state, run.players.earned)

        run, status = block.each(self._begin)
        run, (saved, statuses, means) = self.march(block, run, _advance, _observe)
        means = {name: series[:, 1:] for name, series in means.items()}
        return {**saved, **means, "final": runs_first(block.each(finish, run))}, then(
            status, (False, earliest(statuses))
        )

    def _begin(self, problem: Problem) -> tuple[_Run, Array]:
        team, game = problem.team, problem.team.game
        memories, status = begin(team, problem.start, problem.clock)
        generator, drawn = uniform(problem.options.seed.generator())
        state = getattr(problem.start, "location", None)
        state = (
            jnp.searchsorted(_starts(game.initial_states()), drawn, "right", method="compare_all").astype(jnp.int32)
            if state is None
            else state
        )
        counts = Rows(jnp.zeros(game.stage_rewards(0).shape, jnp.int32))
        tally = _Tally(jnp.zeros(game.num_players), jnp.zeros(game.num_players), counts) if self.record else None
        players = Players(Tables.of((memories, self.residuals(problem, memories))), earned_so_far(team, problem.start))
        return _Run(players, state, generator, tally), status


def _advance(problem: Problem, run: _Run, step: Index) -> _Run:
    game, generator, actions = problem.team.game, run.generator, []
    current = Round(problem.team, run.players, run.state, step)
    for player in game.seats:
        generator, drawn = uniform(generator)
        actions.append(choose(current.policy[player], drawn))
    cell, outcome = (run.state, *actions), jnp.int32(0)
    if problem.options.thresholds is not None and game.num_states > 1:
        generator, drawn = uniform(generator)
        following = outcome = _search(problem.options.thresholds.value, cell, drawn)
    else:
        following = entry(game.outcomes()[1], (*cell, outcome))
    players, rewards = current.finish(tuple(actions), outcome, following)
    tally = run.tally
    if tally is not None:
        counts = Rows(tally.counts.table.at[cell].add(1))
        tally = _Tally(*compensated_add(tally.rewards, tally.residual, jnp.stack(rewards)), counts)
    return _Run(players, following, generator, tally)


def _observe(problem: Problem, run: _Run, step: Index) -> tuple[_Run, Any]:
    saved, status = problem.observe(run.players.tables.whole()[0], step)
    if run.tally is None:
        return run, (saved, status, {})
    steps = jnp.maximum(run.tally.counts.table.sum(), 1)
    shares = run.tally.counts.table / steps
    means = {
        "rewards": run.tally.rewards / steps,
        "frequencies": (shares if problem.team.game.has_states else shares[0]).astype(float),
    }
    return run._replace(tally=jax.tree.map(jnp.zeros_like, run.tally)), (saved, status, means)
