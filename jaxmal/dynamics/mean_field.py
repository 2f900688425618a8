"""The deterministic model of any learner, derived by averaging its update."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmal.core.arrays import Logits, quotient
from jaxmal.core.axes import replace
from jaxmal.core.checks import Requirement, positive
from jaxmal.core.dataflow import Dependence, dependence
from jaxmal.dynamics.base import InLogs, Model, Vector, of_averages
from jaxmal.games.base import Game
from jaxmal.games.cases import Cases, all_cases, mean_case
from jaxmal.games.chains import restart_rate
from jaxmal.games.play import Play
from jaxmal.learners.base import Learner, Transition
from jaxmal.learners.rule import Legal, Memory, Parameter, is_change, same_as
from jaxmal.populations.processes import Process


class MeanField(Model):
    """`Δm[s] = π[s] E[update(m[s], transition)]`: a learner's expected change of memory per step.

    For a finite population it is the gradient of selection: the expected change of the shares per step.

    `iterate` gives that difference equation and `solve` its continuous-time limit; both count time in steps. Where the
    policy jumps, as under `EpsilonGreedy`, `solve` takes fixed steps of `resolution` / learning rate.

    Args:
        learner: or a process from `jaxmal.populations`.
        resolution: of the fixed steps.

    Examples:
        >>> model, point = jm.dynamics.MeanField(jm.learners.Hedge(0.1)), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.0250
    """

    learner: Learner
    resolution: Parameter = eqx.field(default=1e-4, kw_only=True)

    has_difference_equation: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.learner, Learner | Process):
            raise TypeError(
                f"MeanField needs a learner, but got a {type(self.learner).__name__}. "
                "To give each player its own, pass a tuple of MeanFields to solve or iterate."
            )
        reason = isinstance(self.learner, Learner) and (
            self.learner.no_mean_field
            or "it draws random numbers of its own" * bool(self.learner.random_numbers)
            or "its updates of other states depend on the order of the visits" * bool(self.learner.update_all)
        )
        if reason:
            raise ValueError(f"{type(self.learner).__name__} has no mean field, because {reason}. Use simulate.")
        super().__post_init__()

    def requirements(self) -> Iterator[Requirement]:
        yield positive("resolution", self.resolution)

    def game_requirements(self, game: Game, player: int) -> Iterable[Requirement]:
        if isinstance(self.learner, Process) and game.players:
            raise ValueError("Imitation on a network has no mean field, because neighbours' actions are correlated.")
        return self.learner.game_requirements(game, player)

    keeps_q = same_as("learner.keeps_q")
    continuous = same_as("learner.continuous")
    tracks_small_values = same_as("learner.tracks_small_values")
    declared_rate = same_as("learner.declared_rate")

    def rate_and_discount(self, game: Game, player: int) -> tuple[Array, Array]:
        return self.learner.rate_and_discount(game, player)

    def bind(self, game: Game, player: int) -> "MeanField":
        return replace(self, learner=self.learner.bind(game, player))

    def init(self, start: Vector) -> Memory:
        return self.learner.init(start)

    def policy(self, memory: Memory, legal: Legal) -> Vector:
        return self.learner.policy(memory, legal)

    def q_values(self, memory: Memory) -> Vector:
        return self.learner.q_values(memory)

    def sample_calls(self, game: Game, player: int, step: Array) -> list[Any]:
        return self.learner.sample_calls(game, player, step)

    def in_continuous_time(self) -> Model:
        return _Multiplicative(self) if getattr(self.learner, "multiplicative", False) else self

    def motion(self, memory: Memory, play: Play, player: int, time: Array) -> Memory:
        changes = self.mean_changes(memory, play.policy[player], play, player, time)
        return jax.tree.map(jnp.multiply, _by_visits(play, player, changes), changes)

    def factors(self, memory: Memory, play: Play, player: int, time: Array) -> tuple[Memory, Memory]:
        if not self.keeps_q:
            changes = self.mean_changes(memory, play.policy[player], play, player, time)
            return _by_visits(play, player, changes), changes
        # The floor lets an action of probability 0 show its mean update.
        x = play.policy[player] + restart_rate(play.policy[player])
        changes = self.mean_changes(memory, x, play, player, time)

        def share(change: Array | None, by_action: Any) -> Array | None:
            """The chance of the action, for entries that only their own action updates."""
            if change is None:
                return None
            if change.shape != x.shape or is_change(by_action):
                return jnp.ones_like(change)
            return jnp.where(jnp.where(jnp.eye(len(by_action), dtype=bool), 0, by_action).any(), 1, x)

        first, ones = jax.tree.map(lambda table: table[0], memory), jnp.ones_like(x[0])
        examples = jax.vmap(lambda a: Transition.example(play.game, player, first, ones / len(ones), time, a))
        by_action = jax.vmap(self.learner.update, (None, 0))(first, examples(jnp.arange(len(ones), dtype=np.int32)))
        shares = jax.tree.map(share, changes, by_action, is_leaf=is_change)
        return jax.tree.map(jnp.multiply, _by_visits(play, player, changes), shares), jax.tree.map(
            quotient, changes, shares
        )

    def mean_changes(self, memory: Memory, policy: Array, play: Play, player: int, time: Array) -> Memory:
        """The mean update in each state, given a visit to it."""
        if isinstance(self.learner, Process):
            return self.learner.mean_change(policy[0], play.game)[None]
        game, legal = play.game, play.game.legal_actions(player)
        feedback = self.learner.mean_feedback(play, player)

        def transitions(cases: Cases) -> Transition:
            shape = cases.chance.shape
            states, action, _ = (jax.lax.broadcasted_iota(np.int32, shape, axis) for axis in range(3))

            def ahead(table: Array) -> Array:
                return jnp.broadcast_to(table[cases.following], (*shape, *table.shape[1:]))

            return Transition(
                state=states,
                action=action,
                reward=jnp.broadcast_to(cases.reward, shape),
                policy=_each_outcome(policy, cases.chance),
                legal=_each_outcome(legal, cases.chance),
                payoffs=jnp.broadcast_to(jnp.swapaxes(cases.payoffs, 1, 2)[:, None], (*shape, shape[1])),
                actions=jax.tree.map(lambda each: jnp.broadcast_to(each, shape), cases.actions),
                next_state=jnp.broadcast_to(cases.following, shape),
                next_memory=jax.tree.map(ahead, memory),
                next_legal=ahead(legal),
                step=jnp.broadcast_to(time, shape),
            )

        seen = transitions(cases := mean_case(play, player, feedback))
        if not self._needs_only_mean_rewards(memory, seen, game):
            seen = transitions(cases := all_cases(play, player, feedback))
        return jax.vmap(self.learner.mean_update)(memory, seen, cases.chance)

    def _needs_only_mean_rewards(self, memory: Memory, cases: Transition, game: Game) -> bool:
        """Whether the update is affine in the rewards and blind to the rest of the outcome."""
        row, case = jax.tree.map(lambda table: table[0], memory), jax.tree.map(lambda table: table[0, 0, 0], cases)

        def on(*fields: str) -> Dependence:
            varied = {field: getattr(case, field) for field in fields}
            return dependence(lambda varied: self.learner.update(row, case._replace(**varied)), varied)

        outcome = (
            ("actions", "next_state", "next_memory", "next_legal")
            if game.num_states > 1 or game.hides_state
            else ("actions",)
        )
        return on("reward", "payoffs") <= Dependence.AFFINE and on(*outcome) == Dependence.NONE


def _by_visits(play: Play, player: int, changes: Memory) -> Memory:
    """For each entry of `changes`, the share of time that play spends in its state."""
    return jax.tree.map(lambda change: jnp.broadcast_to(play.visits(player), change.T.shape).T, changes)


def _each_outcome(table: Array, chance: Float[Array, "states actions outcomes"]) -> Array:
    return jnp.broadcast_to(table[:, None, None], (*chance.shape, table.shape[-1]))


class _Multiplicative(InLogs):
    """The mean field of a multiplicative learner, as growth rates."""

    field: MeanField

    def game_requirements(self, game: Game, player: int) -> Iterable[Requirement]:
        return self.field.game_requirements(game, player)

    def bind(self, game: Game, player: int) -> "_Multiplicative":
        return replace(self, field=self.field.bind(game, player))

    def motion(self, memory: Memory, play: Play, player: int, time: Array) -> Memory:
        # The floor lets an action of probability 0 show its growth rate.
        x = play.policy[player] + restart_rate(memory.log)
        return Logits(play.visits(player)[:, None] * self.field.mean_changes(x, x, play, player, time) / x)

    def factors(self, memory: Memory, play: Play, player: int, time: Array) -> tuple[Memory, Memory]:
        return of_averages(play.visits(player), self.motion(memory, play, player, time), by_visit=True)
