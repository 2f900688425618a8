"""How well a learner explains observed play."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmal.core.axes import Module, batch_shape, over_batch, own_axes
from jaxmal.core.checks import Requirement, as_real, enforce, on_host, satisfied
from jaxmal.games.base import Game
from jaxmal.games.policies import one_per_player
from jaxmal.run.failures import Status, deliver, spoil, then
from jaxmal.run.playing import Players, Round, earned_so_far, sampling
from jaxmal.run.starts import Start, as_start, begin, first_step
from jaxmal.run.tables import Tables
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
    return deliver(_replay(team, start, observed, jnp.int32(first_step(start))))


def _as_observed(game: Game, actions: Any, states: Any) -> _Observed:
    seats = len(game.seats)
    if isinstance(actions, tuple):
        entries = actions if len(actions) == seats else one_per_player(game, "actions", actions)
        columns = tuple(as_real(f"actions[{k}]", column) for k, column in enumerate(entries))
    else:
        table = as_real("actions", actions)
        columns = tuple(jnp.moveaxis(table, -1, 0)) if table.ndim > 1 else ()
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
    states, steps = as_real("states", states), columns[0].shape[-1]
    if states.shape[-1:] not in ((steps,), (steps + 1,)):
        raise ValueError(
            f"states has shape {states.shape}, but needs to end in the number of steps, {steps}, or one more."
        )
    return _Observed(columns, states)


@jax.jit
def _replay(team: Team, start: Start, observed: _Observed, first: Int[Array, ""]) -> tuple[Array, Array]:
    def one(team: Team, start: Start, observed: _Observed) -> tuple[Array, Array]:
        game, steps = team.game, len(observed.actions[0])
        actions = tuple(column.astype(jnp.int32) for column in observed.actions)
        states = jnp.zeros(steps, jnp.int32) if observed.states is None else observed.states.astype(jnp.int32)
        # What is learned from the last step affects no choice, so its next state does not matter.
        following = jnp.append(states[1:steps], states[-1])

        def step(players: Players, seen: Any) -> tuple[Players, Any]:
            index, state, actions, following = seen
            current = Round(team, players, state, first + index)
            chances = jnp.stack([current.policy[k][action] for k, action in zip(game.seats, actions, strict=True)])
            valid = satisfied(current.team.requirements()) if team.scheduled else True
            return current.finish(actions, following, following)[0], (jnp.log(chances).sum(), valid)

        memories, status = begin(team, start, first)
        players = Players(Tables((memories, jax.tree.map(jnp.zeros_like, memories))), earned_so_far(team, start))
        terms, valid = jax.lax.scan(
            step, players, (jnp.arange(steps, dtype=jnp.int32), states[:steps], actions, following)
        )[1]
        status = then(
            status, (satisfied(observed.requirements(game)), Status.BAD_PLAY), (jnp.all(valid), Status.BAD_RULE)
        )
        return spoil(terms.sum(), status), status

    return over_batch(one, team, start, observed)
