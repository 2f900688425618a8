"""Learning automata, and their network for Markov games (Vrancx, Tuyls, Westra and Nowé, 2008)."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.arrays import normalise
from jaxmal.core.checks import Requirement, within
from jaxmal.games.base import Game
from jaxmal.games.cases import Feedback
from jaxmal.games.excursions import mean_reward_rates
from jaxmal.games.play import Play
from jaxmal.learners.base import DelayedLearner, Learner, Transition, Visit, uniform_on_others
from jaxmal.learners.rule import Assign, Legal, Memory, Parameter


class Automata(Learner):
    """`Δx = α β (e − x) + α_p (1 − β) (ē − x)`, for a feedback β in [0, 1].

    `e` is the action taken and `ē` is uniform on the others. Without a `penalty_rate` α_p this is L_R-I; with α_p = α
    it is L_R-P, and with a small one L_R-εP.

    In a Markov game each state has an automaton, which learns on the next visit from β = Δr / Δt, the reward per step
    since the last one. With `cumulative=True`, Δr and Δt are summed over all the times that the action was taken there.

    Args:
        learning_rate: α.
        penalty_rate: α_p.

    Examples:
        >>> learner, start = jm.learners.Automata(0.1, 0.1), ([1, 0], [0, 1])
        >>> run = jm.simulate(learner, jm.games.prisoners_dilemma(0.5, 0.3, 0.2, 0), start, 1, key=jax.random.key(0))
        >>> print(f"{run.final.policy[0][0]:.3f}")
        0.950
    """

    learning_rate: Parameter
    penalty_rate: Parameter = None
    cumulative: bool = eqx.field(default=False, static=True, kw_only=True)

    tracks_small_values: ClassVar[bool] = True

    def requirements(self) -> Iterator[Requirement]:
        yield within("learning_rate", self.learning_rate, 0, 1)
        if self.penalty_rate is not None:
            yield within("penalty_rate", self.penalty_rate, 0, 1)

    def game_requirements(self, game: Game, player: int) -> Iterator[Requirement]:
        need = "automata need rewards in [0, 1]; rescale them, as in (R - R.min()) / (R.max() - R.min())"
        yield game.rewards_within(player, 0, 1, need)

    @property
    def no_mean_field(self) -> str:  # type: ignore[override]
        return "its cumulative feedback depends on the whole past" if self.cumulative else ""

    @property
    def multiplicative(self) -> bool:
        return self.penalty_rate is None

    def reinforce(self, x: Array, chosen: Array, feedback: Array, legal: Legal) -> Float[Array, " actions"]:
        change = self.learning_rate * feedback * (chosen - x)
        if self.penalty_rate is None:
            return change
        return change + self.penalty_rate * (1 - feedback) * (uniform_on_others(chosen, legal) - x)

    def update(self, memory: Memory, transition: Transition) -> Memory:
        return self.reinforce(memory, transition.chosen, transition.reward, transition.legal)

    def mean_feedback(self, play: Play, player: int) -> Feedback:
        if play.game.num_states == 1 and not play.game.hides_state:
            return super().mean_feedback(play, player)
        return mean_reward_rates(play, player)[..., None]

    def sampled(self, game: Game) -> Learner:
        return (
            _Network(self, frozen=self.frozen) if game.num_states > 1 or game.hides_state or self.cumulative else self
        )


class _Ledger(NamedTuple):
    x: Any
    action: Any  # Taken on the last visit, or −1 before the first.
    step: Any  # Of the last visit.
    earned: Any  # Before the last visit.
    sums: Any  # For cumulative feedback: Δr and Δt by action.


class _Network(DelayedLearner):
    """Section 2.2 of the paper: an automaton learns when play returns to its state."""

    automaton: Automata

    def init(self, start: Float[Array, " actions"]) -> Memory:
        sums = jnp.zeros((2, len(start))) if self.automaton.cumulative else None
        return _Ledger(start, jnp.int32(-1), jnp.int32(-1), jnp.zeros(2), sums)

    def policy(self, memory: Memory, legal: Legal) -> Float[Array, " actions"]:
        return normalise(memory.x)

    def arrive(self, memory: Memory, visit: Visit) -> Memory:
        chosen = jax.nn.one_hot(memory.action, len(memory.x))
        gathered, waited = (visit.earned - memory.earned).sum(), (visit.step - memory.step).astype(float)
        sums = None
        if self.automaton.cumulative:
            sums = jnp.stack([gathered, waited])[:, None] * chosen
            gathered, waited = ((memory.sums + sums) * chosen).sum(-1)
        # Rounding may put a mean of rewards a hair outside [0, 1].
        feedback = jnp.clip(gathered / jnp.maximum(waited, 1), 0, 1)
        change = jnp.where(memory.action >= 0, self.automaton.reinforce(memory.x, chosen, feedback, visit.legal), 0)
        return _Ledger(change, None, Assign(visit.step), Assign(visit.earned), sums)

    def update(self, memory: Memory, transition: Transition) -> Memory:
        return _Ledger(None, Assign(transition.action), None, None, None)
