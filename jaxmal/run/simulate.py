"""Sampled play."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxmal.backend import Mode
from jaxmal.core.arrays import compensated_add
from jaxmal.core.axes import Shape, batch_shape, broadcast_batch
from jaxmal.core.checks import as_count
from jaxmal.core.tables import with_row
from jaxmal.games.base import Game
from jaxmal.games.sampling import Sampler
from jaxmal.populations.processes import Process
from jaxmal.run.failures import Sampled, first_failure
from jaxmal.run.play.players import Index, Players
from jaxmal.run.play.populations import Evolve, check_options
from jaxmal.run.play.random import Generator, Seed, as_key, choose, uniform, uniforms
from jaxmal.run.play.rounds import Round, sampling
from jaxmal.run.play.together import AllPlayers, play_together
from jaxmal.run.saving import Problem, as_dtype, as_save, check_fits, trajectory
from jaxmal.run.starts import StartLike, as_start, begin, end, first_step
from jaxmal.run.stepping import Clock, Intervals, take_steps, watches_greedy
from jaxmal.run.stopping import Until, as_stop
from jaxmal.run.system import Learners, System
from jaxmal.run.trajectory import Snapshot, Trajectory


def simulate(
    learner: Learners,
    game: Game,
    start: StartLike,
    steps: int,
    *,
    key: PRNGKeyArray,
    save_every: int = 1,
    runs: int | None = None,
    record: bool = False,
    trace: bool = False,
    save: Callable[[Snapshot], Any] | None = None,
    until: Until = None,
    throw: bool = True,
    dtype: DTypeLike = np.float64,
) -> Trajectory:
    """Let real learners play. Each run's random numbers depend only on the key and on its index in the batch.

    Args:
        learner: a rule from `jaxmal.learners`, a tuple with one per player, or one of `jaxmal.populations`.
        start: a policy or `QValues` per player, or an earlier run's `.final`.
        save_every: the start and the last step are saved as well.
        runs: adds a first axis of this many repeats.
        record: also keep `.rewards` and `.frequencies`, the means between consecutive saves.
        trace: also keep `.states` and `.actions`, of every step.
        save: a function of one run's `Snapshot`, whose results are kept, in `.saved`, instead of the policies.
        until: `StableGreedy(steps)`, `Fixation()`, or a function that says of a saved `Snapshot` whether to stop.
        throw: if false, a failed run has NaN values and `ok` false instead of raising.
        dtype: the precision in which to compute. float32 is faster, and loses small changes and chances below 6e-8.

    Returns:
        A `Trajectory`, in JAX's current precision.

    Examples:
        >>> game, start = jm.games.stag_hunt(), ([0.5, 0.5], [0.5, 0.5])
        >>> jm.simulate(jm.learners.Hedge(0.1), game, start, 100, key=jax.random.key(0), runs=8).policy[0].shape
        (8, 101, 2)
    """
    dtype = as_dtype(dtype)
    system = System.of_learners(learner, game, dtype, processes=True)
    if evolves := isinstance(system.rules[0], Process):
        check_options(system, trace, record, dtype)
    else:
        system = sampling(system)
    first, key = as_start(system, start), as_key(key)
    clock, batch = Clock.of(first, steps, save_every), batch_shape((system, first))
    padding = (1,) * (len(broadcast_batch([batch, key.shape])) - len(batch))
    shape = batch if runs is None else (as_count("runs", runs), *padding, *batch)
    kept, stop = as_save(system, save, dtype, True), as_stop(system, until, dtype, True)
    words, traced = jax.random.key_data(key), int(clock.count) if trace else None

    def problem(index: Any) -> Problem:
        return Problem(system, first, clock, kept, Seed(words, index), stop)

    more = record * math.prod(_counted(game)), (traced or 0) * (1 + 2 * _seats(game))
    check_fits(problem(np.broadcast_to(0, shape)), clock.saves, *more)
    inputs = problem(np.arange(math.prod(shape), dtype=np.uint32).reshape(shape))
    options = Intervals.of(inputs), bool(record)
    job = Evolve(*options, dtype=dtype) if evolves else _Simulate(*options, traced, dtype=dtype)
    return trajectory(job, inputs, clock.ts, throw)


def _seats(game: Game) -> int:
    return game.players or len(game.seats)


def _counted(game: Game) -> Shape:
    """The states and joint actions, or without a table each player's own actions."""
    if not game.has_table:
        return _seats(game), max(game.num_actions)
    return game.num_states, *(game.num_actions[player] for player in game.seats)


class _Tally(NamedTuple):
    """Play since the last save."""

    steps: Int[Array, ""]
    rewards: Float[Array, " players"]
    residual: Float[Array, " players"]
    counts: Int[Array, "states *actions"]


class _Play(NamedTuple):
    players: Any  # `Players`, or in a game without a table `AllPlayers`.
    generator: Generator
    # For observations and for the rules' own numbers, so that asking for those changes no other draw.
    spare: Generator
    tally: _Tally | None
    trace: Int[Array, "steps columns"] | None


@dataclasses.dataclass(frozen=True)
class _Simulate(Sampled):
    intervals: Intervals
    record: bool
    traced_steps: int | None

    def __call__(self, problem: Problem, mode: Mode) -> tuple[dict[str, Any], Array]:
        problem = problem.as_meant()
        system, game, first = problem.system, problem.system.game, first_step(problem.start)
        (memories, status), seats, zero = begin(system, problem.start, first), _seats(game), jnp.int32(0)
        generator, spare = (problem.options.generator(each) for each in (jnp.asarray(first), ~jnp.asarray(first)))
        if game.has_table:
            sampler, (generator, drawn) = Sampler(game), uniform(generator)
            state = getattr(problem.start, "state", None)
            state = choose(game.initial_states(), drawn) if state is None else state
            spare, drawn = uniforms(spare, sampler.observing_draws)
            seen = (game.hides_state and getattr(problem.start, "observations", None)) or sampler.observe(state, drawn)
            players: Any = Players.of(system, problem.start, memories, state, seen, first)
            advance: Any = functools.partial(_advance, sampler)
        else:
            players, advance = AllPlayers.of(system, problem.start, memories), _advance_together
        zeros, columns = jnp.zeros(game.players or game.num_players), 1 + seats * (1 + game.hides_state)
        tally = _Tally(zero, zeros, zeros, jnp.zeros(_counted(game), jnp.int32)) if self.record else None
        trace = None if self.traced_steps is None else jnp.full((self.traced_steps, columns), -1, jnp.int32)
        taken = take_steps(
            problem, self.intervals, _Play(players, generator, spare, tally, trace), advance, _observe, mode
        )
        players, trace = taken.state.players, taken.state.trace
        played = {"state": players.state, "observations": players.seen, "earned": players.earned}
        final = end(system, players.whole(), taken.step, unchanged=taken.unchanged, **played)
        results = {
            name: series[1:] if name in ("rewards", "frequencies") else series for name, series in taken.kept.items()
        }
        if trace is not None:
            results |= {"states": trace[:, 0], "actions": trace[:, 1 : 1 + seats]}
            results |= {"observations": trace[:, 1 + seats :]} if game.hides_state else {}
        return {**results, **taken.stopping, "final": problem.final(final)}, first_failure(status, taken.status)


def _advance(sampler: Sampler, problem: Problem, play: _Play, step: Index) -> tuple[_Play, Array | None]:
    current, generator, actions = Round(problem.system, play.players, step), play.generator, []
    for player in problem.system.game.seats:
        generator, drawn = uniform(generator)
        actions.append(current.draw(player, drawn))
    if sampler.has_chance:
        generator, drawn = uniform(generator)
    cell = play.players.state, *actions
    following, rewards = sampler.step(cell, drawn)
    play = _noted(problem, play, step, [*cell, *(play.players.seen or ())], rewards, lambda n: n.at[cell].add(1))
    spare, drawn = uniforms(play.spare, sampler.observing_draws)
    seen, randoms = sampler.observe(following, drawn), []
    for rule in problem.system.rules:
        spare, drawn = uniforms(spare, rule.random_numbers)
        randoms.append(drawn)
    players, changed = current.finish(tuple(actions), rewards, following, seen, randoms, watches_greedy(problem))
    return play._replace(players=players, generator=generator, spare=spare), changed


def _advance_together(problem: Problem, play: _Play, step: Index) -> tuple[_Play, Array | None]:
    new, generator, actions, rewards, changed = play_together(problem.system, play.players, play.generator, step)
    play = _noted(
        problem, play, step, [new.state, actions], [rewards], lambda n: n + (actions[:, None] == np.arange(n.shape[1]))
    )
    return play._replace(players=new, generator=generator), changed if watches_greedy(problem) else None


def _noted(
    problem: Problem, play: _Play, step: Index, columns: Any, rewards: Any, count: Callable[..., Array]
) -> _Play:
    """With a step in the tally and in the trace."""
    tally, trace = play.tally, play.trace
    if tally is not None:
        totals = compensated_add(tally.rewards, tally.residual, jnp.hstack(rewards))
        tally = _Tally(tally.steps + 1, *totals, count(tally.counts))
    if trace is not None and len(trace):
        trace = with_row(trace, step - first_step(problem.start), jnp.hstack(columns))
    return play._replace(tally=tally, trace=trace)


def _observe(problem: Problem, play: _Play, step: Index) -> tuple[_Play, Any, Array]:
    saved, status = problem.observe(play.players.whole(), step, play.players.state)
    if play.tally is None:
        return play, saved, status
    steps, game = jnp.maximum(play.tally.steps, 1).astype(float), problem.system.game
    shares = play.tally.counts / steps
    means = {
        "rewards": play.tally.rewards / steps,
        "frequencies": shares[0] if game.has_table and not game.has_states else shares,
    }
    return play._replace(tally=jax.tree.map(jnp.zeros_like, play.tally)), saved | means, status
