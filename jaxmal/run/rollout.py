"""Play by fixed policies."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxmal.backend import Mode, run_batch
from jaxmal.backend.machine import refuse_oversized
from jaxmal.core.axes import Ranked, batch_shape, broadcast_batch
from jaxmal.core.checks import Numbers, as_count, as_numbers, enforce, index_below, is_traced, satisfied
from jaxmal.core.derivatives import without_derivative
from jaxmal.core.tables import row
from jaxmal.games.base import Game, PolicyLike
from jaxmal.games.names import index_of
from jaxmal.games.policies import as_policy, policy_requirements, with_state_axis
from jaxmal.games.sampling import Sampler
from jaxmal.games.states import as_initial, initial_chances, initial_requirements
from jaxmal.run.failures import Run, Status, explanation, first_failure
from jaxmal.run.play.random import Generator, Seed, as_key, choose, uniform, uniforms


class Rollout(NamedTuple):
    """`states` are those in which each step is played."""

    states: Int[Array, "... steps"]
    actions: Int[Array, "... steps players"]
    rewards: Float[Array, "... steps players"]


def rollout(
    game: Game,
    policy: PolicyLike,
    initial: str | Numbers,
    steps: int,
    *,
    key: PRNGKeyArray | None = None,
    force: Mapping[tuple[int, int | str], Any] | None = None,
) -> Rollout:
    """Let fixed policies play. Leading axes of all arguments broadcast, and each run has its own random numbers.

    Args:
        initial: a state's name, indices or a distribution; or None for the game's.
        key: needed only if a choice, a move or an observation is left to chance.
        force: `{(step, player): action}` overrides a choice. An action is a name, an index or an array of indices.

    Returns:
        `.states` `(..., steps)`, and `.actions` and `.rewards` `(..., steps, players)`.

    Examples:
        >>> game = jm.with_memory(jm.games.prisoners_dilemma(), 1)
        >>> tit_for_tat = [[1, 0], [0, 1], [1, 0], [0, 1]], [[1, 0], [1, 0], [0, 1], [0, 1]]
        >>> print(jm.rollout(game, tit_for_tat, "C,C", 4, force={(1, 0): "D"}).actions.T)
        [[1 0 1 0]
         [1 1 0 1]]
    """
    played, steps = as_policy(game, policy), as_count("steps", steps)
    game.require_table("rollout", "Use simulate with learners.Fixed() and trace=True.")
    first, forced = None if initial is None else as_initial(game, initial), _as_forced(game, steps, force or {})
    words = jax.random.key_data(as_key(key)) if key is not None else np.zeros(2, np.uint32)
    inputs = game, played, first, list(forced.values())
    batch = broadcast_batch([batch_shape(inputs), words.shape[:-1]])
    size = 8 * int(np.prod(batch)) * steps * (1 + 2 * len(game.seats))
    refuse_oversized(size, "Take fewer steps, or reduce each run inside sweep.", is_traced(inputs))
    own = batch_shape(inputs)
    seed = Seed(words, np.arange(np.prod(own, dtype=int), dtype=np.uint32).reshape(own))
    return run_batch(_Rollout(steps, tuple(forced), key is not None), (*inputs, seed), throw=True)[0]


def _as_forced(game: Game, steps: int, force: Mapping[tuple[int, int | str], Any]) -> dict[tuple[int, int], Any]:
    forced = {}
    for place, action in force.items():
        if not isinstance(place, tuple) or len(place) != 2:
            raise TypeError(f"force has the key {place!r:.40}, but its keys need to be pairs (step, player).")
        step, player = (
            as_count("a step in force", place[0], 0, steps - 1),
            index_of("player", place[1], game.player_names),
        )
        names = game.action_names[player]
        action = as_numbers(f"force[{place}]", index_of("action", action, names) if isinstance(action, str) else action)
        enforce([index_below(f"force[{place}]", action, len(names))])
        forced[step, player] = action
    return forced


@dataclasses.dataclass(frozen=True)
class _Rollout(Run):
    steps: int
    forced: tuple[tuple[int, int], ...]
    has_key: bool

    def report(self, status: np.ndarray) -> None:
        raise ValueError(explanation(status))

    def __call__(
        self, inputs: tuple[Game, Ranked, Ranked | None, list[Array], Seed], mode: Mode
    ) -> tuple[Rollout, Array]:
        game, given, initial, forced, seed = inputs
        reason = "rollout has a derivative only in the rewards, since the rest decides its draws. Differentiate values."
        fixed = game.with_rewards([None] * game.num_players), given.value, initial  # type: ignore[list-item]
        fixed, arrays, initial = without_derivative(fixed, reason)
        game = fixed.with_rewards(game.reward_arrays)
        sampler, policy, chances = Sampler(game), with_state_axis(game, arrays), initial_chances(game, initial)

        def observed(generator: Generator, state: Array) -> tuple[Generator, Any]:
            generator, drawn = uniforms(generator, sampler.observing_draws)
            return generator, sampler.observe(state, drawn)

        def step(carry: tuple[Generator, Array], index: Array) -> tuple[Any, Any]:
            (generator, seen), state = observed(*carry), carry[1]
            actions, certain, legal = [], sampler.is_observed_surely(state), jnp.array(True)
            for seat, player in enumerate(game.seats):
                (generator, drawn), x = uniform(generator), row(policy[player], seen[player])
                action, sure = choose(x, drawn), jnp.count_nonzero(x) == 1
                for (when, who), value in zip(self.forced, forced, strict=True):
                    if who == seat:
                        action, sure = jnp.where(index == when, value.astype(np.int32), action), sure | (index == when)
                actions.append(action)
                certain, legal = certain & sure, legal & row(row(game.legal_actions(player), seen[player]), action)
            generator, drawn = uniform(generator)
            following, rewards = sampler.step((state, *actions), drawn)
            certain &= sampler.moves_surely((state, *actions))
            return (generator, following), (Rollout(state, jnp.stack(actions), jnp.stack(rewards)), certain, legal)

        generator, drawn = uniform(seed.generator(jnp.int32(0)))
        first = generator, choose(chances, drawn)
        result, certain, legal = jax.lax.scan(step, first, jnp.arange(self.steps, dtype=np.int32))[1]
        starts = [each for k, x in enumerate(arrays) for each in policy_requirements(game, "policy", k, x)]
        plays = (index_below("force", x, game.num_actions[k]) for (_, k), x in zip(self.forced, forced, strict=True))
        return result, first_failure(
            (satisfied(game.requirements()), Status.BAD_GAME),
            (satisfied([*starts, *initial_requirements(game, initial)]), Status.BAD_START),
            (satisfied(plays) & legal.all(), Status.BAD_FORCE),
            (self.has_key | (certain.all() & (jnp.count_nonzero(chances) == 1)), Status.NO_KEY),
        )
