"""Sampled runs of a finite population."""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxmal.backend import Mode
from jaxmal.core.tables import row, with_row
from jaxmal.games.network import NetworkGame
from jaxmal.run.failures import Sampled, first_failure
from jaxmal.run.play.multinomial import multinomial
from jaxmal.run.play.players import Index
from jaxmal.run.play.random import Generator, choose, uniform
from jaxmal.run.saving import Problem
from jaxmal.run.starts import begin, end, first_step
from jaxmal.run.stepping import Intervals, take_steps, watches_greedy
from jaxmal.run.system import Memories, System


def check_options(system: System, trace: bool, record: bool, dtype: DTypeLike) -> None:
    if trace:
        raise ValueError("A finite population has no joint actions to trace. For each step's shares, use save_every=1.")
    if record and system.game.players:
        raise ValueError("A finite population on a network keeps no record. Average what save= keeps instead.")
    if (size := system.rules[0].size) > (most := 2 ** np.finfo(np.dtype(dtype)).nmant):
        raise ValueError(f"size is {size:,}, but with dtype={np.dtype(dtype)} the counts are exact only to {most:,}.")


class _Population(NamedTuple):
    counts: Float[Array, " actions"]
    actions: Int[Array, " players"] | None  # On a network.
    generator: Generator
    # Since the last save: the steps, and the sums of the counts and of the payoffs.
    sums: tuple[Array, Array, Array] | None

    def memories(self) -> Memories:
        if self.actions is None:
            return (self.counts[None],)
        return (jax.nn.one_hot(self.actions, len(self.counts)),)

    def is_fixed(self, system: System) -> Bool[Array, ""]:
        return (self.counts == system.rules[0].size).any()


@dataclasses.dataclass(frozen=True)
class Evolve(Sampled):
    intervals: Intervals
    record: bool

    def __call__(self, problem: Problem, mode: Mode) -> tuple[dict[str, Any], Array]:
        system, first = problem.system, first_step(problem.start)
        memories, status = begin(system, problem.start, first)
        (shares,), zero = system.policy(memories), jnp.zeros(())
        counts = jnp.round(shares.sum(0) if system.game.players else system.rules[0].size * shares[0])
        now = _Population(
            # Rounded shares of a huge population may be a few members off.
            counts.at[counts.argmax()].add(system.rules[0].size - counts.sum()),
            shares.argmax(-1).astype(np.int32) if system.game.players else None,
            problem.options.generator(jnp.asarray(first)),
            (zero, 0 * counts, zero) if self.record else None,
        )
        taken = take_steps(
            problem, self.intervals, now, _advance, _observe, mode, now.is_fixed(system).astype(np.int32)
        )
        final = problem.final(end(system, taken.state.memories(), taken.step, state=jnp.int32(0)))
        kept = {name: each[1:] if name in ("rewards", "frequencies") else each for name, each in taken.kept.items()}
        return {**kept, **taken.stopping, "final": final}, first_failure(status, taken.status)


def _advance(problem: Problem, now: _Population, step: Index) -> tuple[_Population, Array | None]:
    system = problem.system.at(step)
    now = (_well_mixed if now.actions is None else _among_neighbours)(system, now)
    return now, ~now.is_fixed(system) if watches_greedy(problem) else None


def _well_mixed(system: System, now: _Population) -> _Population:
    (process,), counts = system.rules, now.counts
    payoffs, marked = system.game.payoffs_among(counts, process.size), functools.partial(_marked, counts)
    sums = now.sums and (now.sums[0] + 1, now.sums[1] + counts, now.sums[2] + (counts * payoffs).sum())
    if process.generational:
        generator, offspring = multinomial(now.generator, process.size, process.successor(0 * counts, counts, payoffs))
        return _Population(offspring, None, generator, sums)
    generator, drawn = uniform(now.generator)
    own = marked(choose(counts, drawn))
    generator, drawn = uniform(generator)
    new = marked(choose(chances := process.successor(own, counts, payoffs), drawn))
    # A payoff that is NaN has to fail the run, and not pass for a choice.
    return _Population(counts + (new - own + 0 * chances), None, generator, sums)


def _marked(like: Array, action: Index) -> Float[Array, " actions"]:
    return jax.nn.one_hot(action, len(like), dtype=like.dtype)


def _among_neighbours(system: System, now: _Population) -> _Population:
    (process,), generator = system.rules, now.generator
    game, actions = cast(NetworkGame, system.game), cast(Array, now.actions)
    marked, learns = functools.partial(_marked, now.counts), system.learns(0)

    def among(low: Any, high: Any) -> Index:
        nonlocal generator
        generator, drawn = uniform(generator)
        return jnp.minimum(low + (drawn * (high - low)).astype(np.int32), high - 1)

    def earned(player: Index) -> Array:
        return (game.payoffs_of(player, actions) * marked(row(actions, player))).sum()

    low, high = game.ends.of_player(player := among(0, process.size))
    end = among(low, high)
    other = jnp.where(high > low, row(game.ends.neighbour, end), player) if game.max_degree else player
    old = row(actions, player)
    chances = process.after_meeting(marked(old), marked(row(actions, other)), earned(other) - earned(player))
    generator, drawn = uniform(generator)
    new = choose(chances, drawn)
    if not learns.all():
        new = jnp.where(row(jnp.asarray(learns), player), new, old)
    return _Population(now.counts + (marked(new) - marked(old)), with_row(actions, player, new), generator, None)


def _observe(problem: Problem, now: _Population, step: Index) -> tuple[_Population, Any, Array]:
    saved, status = problem.observe(now.memories(), step, jnp.int32(0))
    if now.sums is None:
        return now, saved, status
    total = jnp.maximum(now.sums[0], 1) * problem.system.rules[0].size
    shares = now.sums[1] / total
    means = {
        "frequencies": shares if problem.system.game.has_table else shares[None],
        "rewards": now.sums[2][None] / total,
    }
    return now._replace(sums=jax.tree.map(jnp.zeros_like, now.sums)), saved | means, status
