"""How well a learner explains observed play."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmal.backend import Mode, run_batch
from jaxmal.core.axes import Module, batch_shape, own_axes, replace
from jaxmal.core.checks import Numbers, Requirement, as_numbers, enforce, index_below, satisfied
from jaxmal.games.base import Game
from jaxmal.games.policies import one_per_player
from jaxmal.games.sampling import Sampler
from jaxmal.run.failures import Run, Status, first_failure
from jaxmal.run.play.players import Players
from jaxmal.run.play.rounds import Round, sampling
from jaxmal.run.starts import Start, StartLike, as_start, begin, first_step
from jaxmal.run.system import Learners, System


class _Observed(Module):
    actions: tuple[Float[Array, "... steps"], ...] = eqx.field(metadata=own_axes(1))
    states: Float[Array, "... steps"] | None = eqx.field(metadata=own_axes(1))
    observations: tuple[Float[Array, "... steps"], ...] | None = eqx.field(default=None, metadata=own_axes(1))

    def requirements(self, game: Game) -> list[Requirement]:
        columns = [(f"actions[{seat}]", self.actions[seat], game.num_actions[k]) for seat, k in enumerate(game.seats)]
        columns += [] if self.states is None else [("states", self.states, game.num_states)]
        columns += [("observations", seen, game.table_shape(k)[0]) for k, seen in enumerate(self.observations or ())]
        return [index_below(*column) for column in columns]


def log_likelihood(
    learner: Learners,
    game: Game,
    start: StartLike,
    actions: Numbers,
    states: Numbers | None = None,
    observations: Numbers | None = None,
) -> Float[Array, "..."]:
    """`Σ_t Σ_k ln x_k(t)[a_k(t)]`: the log-probability of the players' choices, replaying what they learned.

    It is differentiable in the learner, the game and the start. The chance of the game's own transitions is left out.

    Args:
        actions: a tuple with each player's action indices `(..., steps)`, or one array `(..., steps, players)`.
        states: in a Markov game, the state in which each step was played, `(..., steps)`. One more may follow.
        observations: where the game leaves them to chance, what each player saw, `(..., steps, players)`.

    Returns:
        One number for each run.

    Examples:
        >>> learner, game = jm.learners.Fixed(), jm.games.stag_hunt()
        >>> print(f"{jm.log_likelihood(learner, game, ([0.5, 0.5], [1, 0]), ([0, 1], [0, 0])):.3f}")
        -1.386
    """
    system = sampling(System.of_learners(learner, game))
    game.require_table("log_likelihood")
    first, observed = as_start(system, start), _as_observed(game, actions, states)
    if any(rule.random_numbers for rule in system.rules):
        raise ValueError(
            "A learner draws random numbers of its own, so the observed play does not tell what it learned."
        )
    if observations is not None or any(each.ndim > 1 for each in getattr(game, "observations", None) or ()):
        table = as_numbers("observations", () if observations is None else observations)
        if table.shape[-2:] != (shape := (observed.actions[0].shape[-1], game.num_players)) or not game.hides_state:
            raise ValueError(f"observations needs to end in (steps, players) = {shape}, in a game that has them.")
        observed = replace(observed, observations=tuple(table[..., k] for k in range(game.num_players)))
    batch_shape((system, first, observed))
    enforce(observed.requirements(game))
    return run_batch(_Replay(), (system, first, observed, first_step(first)), throw=True)[0]


def _as_observed(game: Game, actions: Any, states: Any) -> _Observed:
    seats = len(game.seats)
    if isinstance(actions, tuple):
        entries = actions if len(actions) == seats else one_per_player(game, "actions", actions)
        columns = tuple(as_numbers(f"actions[{k}]", column) for k, column in enumerate(entries))
    else:
        table = as_numbers("actions", actions)
        columns = tuple(table[..., seat] for seat in range(table.shape[-1])) if table.ndim > 1 else ()
    if (
        len(columns) != seats
        or len({column.shape[-1:] for column in columns} - {(), (0,)}) != 1
        or not min(map(np.ndim, columns))
    ):
        raise ValueError(
            f"actions needs to be a tuple of {seats} arrays (..., steps) of one length, "
            f"or one array (..., steps, {seats})."
        )
    if states is None:
        if game.num_states > 1:
            raise ValueError(
                f"states is missing, but the game has {game.num_states} states; give the one at each step."
            )
        return _Observed(columns, None)
    states, steps = as_numbers("states", states), columns[0].shape[-1]
    if states.shape[-1:] not in ((steps,), (steps + 1,)):
        raise ValueError(
            f"states has shape {states.shape}, but needs to end in the number of steps, {steps}, or one more."
        )
    return _Observed(columns, states)


@dataclasses.dataclass(frozen=True)
class _Replay(Run):
    def __call__(self, inputs: tuple[System, Start, _Observed, Array], mode: Mode) -> tuple[Array, Array]:
        system, start, observed, first = inputs
        game, steps, sampler = system.game, len(observed.actions[0]), Sampler(system.game)
        actions = tuple(column.astype(jnp.int32) for column in observed.actions)
        states = jnp.zeros(steps, jnp.int32) if observed.states is None else observed.states.astype(jnp.int32)
        # What is learned from the last step affects no choice, so its next state does not matter.
        following = jnp.append(states[1:steps], states[-1])
        if observed.observations is None:
            views = jax.vmap(sampler.observe, (0, None))(jnp.append(states[0], following), jnp.zeros(0))
        else:
            views = tuple(jnp.append(column, column[-1]).astype(jnp.int32) for column in observed.observations)

        def step(players: Players, seen: Any) -> tuple[Players, Any]:
            index, actions, following, views = seen
            current = Round(system, players, first + index)
            chances = jnp.stack([current.policy[k][action] for k, action in zip(game.seats, actions, strict=True)])
            valid = satisfied(current.system.requirements()) if system.schedules else True
            rewards = sampler.rewards((players.state, *actions), following)
            return current.finish(actions, rewards, following, views)[0], (jnp.log(chances).sum(), valid)

        memories, status = begin(system, start, first)
        seen = jnp.arange(steps, dtype=jnp.int32), actions, following, tuple(view[1:] for view in views)
        players = Players.of(system, start, memories, states[0], tuple(view[0] for view in views), first)
        terms, valid = jax.lax.scan(step, players, seen)[1]
        checks = (satisfied(observed.requirements(game)), Status.BAD_PLAY), (jnp.all(valid), Status.BAD_RULE)
        return terms.sum(), first_failure(status, *checks)
