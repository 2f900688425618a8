"""How well a learner explains observed play."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmal.backend import Mode, run_batch
from jaxmal.core.axes import Module, batch_shape, own_axes
from jaxmal.core.checks import Requirement, as_numbers, enforce, on_host, satisfied
from jaxmal.games.base import Game
from jaxmal.games.policies import one_per_player
from jaxmal.games.sampling import Sampler
from jaxmal.run.failures import Run, Status, then
from jaxmal.run.play.rounds import Players, Round, sampling
from jaxmal.run.starts import Start, as_start, begin, first_step
from jaxmal.run.team import Team


class _Observed(Module):
    actions: tuple[Float[Array, "... steps"], ...] = eqx.field(metadata=own_axes(1))
    states: Float[Array, "... steps"] | None = eqx.field(metadata=own_axes(1))

    def requirements(self, game: Game) -> list[Requirement]:
        columns = [(f"actions[{seat}]", self.actions[seat], game.num_actions[k]) for seat, k in enumerate(game.seats)]
        columns += [] if self.states is None else [("states", self.states, game.num_states)]
        return [_index_below(*column) for column in columns]


def _index_below(name: str, values: Any, count: int) -> Requirement:
    values = on_host(values)
    return Requirement(
        name, values, (values >= 0) & (values < count) & (values % 1 == 0), f"needs to be an index below {count}"
    )


def log_likelihood(learner: Any, game: Game, start: Any, actions: Any, states: Any = None) -> Float[Array, "..."]:
    """`Σ_t Σ_k ln x_k(t)[a_k(t)]`: the log-probability of the players' choices, replaying what they learned.

    It is differentiable in the learner, the game and the start. The chance of the game's own transitions is left out.

    Args:
        actions: a tuple with each player's action indices `(..., steps)`, or one array `(..., steps, players)`.
        states: in a Markov game, the state in which each step was played, `(..., steps)`. One more may follow.
    """
    team = sampling(Team.of_learners(learner, game))
    start, observed = as_start(team, start), _as_observed(game, actions, states)
    batch_shape((team, start, observed))
    enforce(observed.requirements(game))
    return run_batch(_Replay(), (team, start, observed, first_step(start)), throw=True)[0]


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
    def __call__(self, inputs: tuple[Team, Start, _Observed, Array], mode: Mode) -> tuple[Array, Array]:
        team, start, observed, first = inputs
        game, steps, sampler = team.game, len(observed.actions[0]), Sampler(team.game)
        actions = tuple(column.astype(jnp.int32) for column in observed.actions)
        states = jnp.zeros(steps, jnp.int32) if observed.states is None else observed.states.astype(jnp.int32)
        # What is learned from the last step affects no choice, so its next state does not matter.
        following = jnp.append(states[1:steps], states[-1])

        def step(players: Players, seen: Any) -> tuple[Players, Any]:
            index, actions, following = seen
            current = Round(team, players, first + index)
            chances = jnp.stack([current.policy[k][action] for k, action in zip(game.seats, actions, strict=True)])
            valid = satisfied(current.team.requirements()) if team.schedules else True
            rewards = sampler.rewards((players.state, *actions), following)
            return current.finish(actions, rewards, following), (jnp.log(chances).sum(), valid)

        memories, status = begin(team, start, first)
        seen = jnp.arange(steps, dtype=jnp.int32), actions, following
        terms, valid = jax.lax.scan(step, Players.of(team, start, memories, states[0], first), seen)[1]
        checks = (satisfied(observed.requirements(game)), Status.BAD_PLAY), (jnp.all(valid), Status.BAD_RULE)
        return terms.sum(), then(status, *checks)
