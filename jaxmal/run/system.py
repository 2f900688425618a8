"""All players' rules in one game: their joint memory, policy and motion."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from jaxmal.core.axes import is_none, overlay, pytree, replace
from jaxmal.core.checks import Requirement, enforce
from jaxmal.core.dataflow import Dependence, dependence
from jaxmal.dynamics.base import Model
from jaxmal.dynamics.many_players import in_play
from jaxmal.dynamics.mean_field import MeanField
from jaxmal.games.base import Game, Policy
from jaxmal.games.jacobians import JacobianPlay, has_many_states
from jaxmal.games.names import index_of
from jaxmal.games.play import Play
from jaxmal.games.policies import check_game, one_per_player
from jaxmal.learners.base import Learner
from jaxmal.learners.rule import Memory, Rule, over_rows, value_of
from jaxmal.populations.processes import Process
from jaxmal.run.trajectory import QTables
from jaxmal.run.user_code import Code, code_of, with_present_schedules

# One rule for all players, or one for each.
type Models = Model | Sequence[Model | Learner]
type Learners = Learner | Process | Sequence[Learner]
Memories = tuple[Memory, ...]


def like(partial: Any, whole: Any) -> Any:
    """The parts of `whole` that are not None in `partial`."""
    return jax.tree.map(lambda new, old: None if new is None else old, partial, whole, is_leaf=is_none)


@pytree
@dataclasses.dataclass(frozen=True)
class System:
    """A game with a rule for each player. Memories have a state axis.

    The methods after `given` need a system without batch axes, in which `at` has replaced schedules by their values.
    """

    rules: tuple[Any, ...]
    game: Game
    code: Code | None = dataclasses.field(default=None, metadata={"static": True})
    # Whether an analysis studies the models' map.
    discrete: bool = dataclasses.field(default=False, metadata={"static": True})
    # The players whose memory starts as their policy, but does not keep its sum.
    off_simplex: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})
    # Whether the motion will be differentiated in many directions at once.
    for_jacobians: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of_learners(cls, learner: Any, game: Any, dtype: DTypeLike = np.float64, processes: bool = False) -> Self:
        rules = _per_player("learner", learner, check_game(game))
        for rule in rules:
            if not isinstance(rule, Learner | Process if processes else Learner):
                advice = "; run a deterministic model with solve or iterate" * isinstance(rule, Model)
                raise TypeError(f"learner needs to be a rule from jaxmal.learners, but is {_described(rule)}{advice}.")
        return cls(rules, game)._checked(np.dtype(dtype))

    @classmethod
    def of_models(cls, dynamics: Any, game: Any, dtype: DTypeLike = np.float64) -> Self:
        rules = _per_player("dynamics", dynamics, check_game(game))
        rules = tuple(MeanField(rule) if isinstance(rule, Learner) and not rule.learns else rule for rule in rules)
        for rule in rules:
            if not isinstance(rule, Model):
                advice = "; wrap it in dynamics.MeanField, or use simulate" * isinstance(rule, Learner | Process)
                raise TypeError(
                    f"dynamics needs to be a model from jaxmal.dynamics, but is {_described(rule)}{advice}."
                )
        return cls(rules, game)._checked(np.dtype(dtype))

    def _checked(self, dtype: np.dtype) -> Self:
        if any(isinstance(rule, Process) and rule.per_player for rule in self.rules):
            raise ValueError("A process takes no PerPlayer, as its members share their parameters.")
        count = self.game.players or self.game.num_players
        for each in (each for rule in self.rules for each in rule.per_player):
            if each.values.shape[-1] != count:
                raise ValueError(f"PerPlayer has {each.values.shape[-1]} values, but the game has {count} players.")
        if self.game.players is None and any(rule.per_player for rule in self.rules):
            return self.with_rules(rule.of_player(k) for k, rule in enumerate(self.rules))._checked(dtype)
        for player, rule in enumerate(self.rules):
            enforce(rule.of_all_players().game_requirements(self.game, player))
            self.learns(player)
        system = self.with_rules(with_present_schedules(rule, dtype) for rule in self.rules)
        return replace(system, code=code_of(system, dtype))

    def with_rules(self, rules: Any) -> Self:
        return replace(self, rules=tuple(rules))

    def for_iterate(self) -> Self:
        for rule in self.rules:
            if not rule.has_difference_equation:
                name = type(rule).__name__
                raise TypeError(f"{name} has no difference equation; use solve for its differential equation.")
        return self

    def for_solve(self) -> Self:
        return self.with_rules(rule.in_continuous_time() for rule in self.rules)

    @jax.jit
    def prepared(self) -> Self:
        """With centred payoffs where that is harmless, and what the models compute once per game."""
        arrays = zip(self.rules, self.game.centred().reward_arrays, self.game.reward_arrays, strict=False)
        game = self.game.with_rewards([centred if rule.shift_invariant else given for rule, centred, given in arrays])
        rules: list[Model] = []
        for rule in self.rules:
            rules.append(rule.prepare(game, rules))
        return replace(self, rules=tuple(rules), game=game)

    @property
    def kinds(self) -> tuple[str, ...]:
        """Rules of one kind can take over each other's memory."""
        return tuple(
            "/".join(type(part).__name__ for part in rule.parts() if isinstance(part, Rule)) for rule in self.rules
        )

    @property
    def schedules(self) -> list[Any]:
        return list(filter(callable, jax.tree.leaves(self.rules, is_leaf=callable)))

    @property
    def reads_time(self) -> bool:
        """Whether a rule does so other than through a schedule."""
        return self.code is not None and self.code.reads_time

    def learns(self, player: int) -> Bool[np.ndarray, " states"]:
        parts = list(self.rules[player].parts())
        names = self.game.observation_names(player)
        learns = np.full(len(names), all(getattr(part, "learns", True) for part in parts))
        kind = "player" if self.game.players else "state"
        learns[[index_of(kind, state, names) for part in parts for state in getattr(part, "frozen", ())]] = False
        return learns

    def requirements(self) -> Iterator[Requirement]:
        for player, rule in enumerate(rule.of_all_players() for rule in self.rules):
            yield from rule.game_requirements(self.game, player)
            for part in rule.parts():
                yield from part.requirements()

    def at(self, time: Any) -> Self:
        return self.with_rules(rule.at(time).bind(self.game, player) for player, rule in enumerate(self.rules))

    def scheduled(self, time: Any) -> list[Any]:
        return [value_of(schedule, time) for schedule in self.schedules]

    def given(self, scheduled: Sequence[Any]) -> Self:
        """As `at`, from the schedules' values."""
        values = iter(scheduled)
        return self.with_rules(
            jax.tree.map(lambda x: next(values) if callable(x) else x, self.rules, is_leaf=callable)
        ).at(0)

    def init(self, arrays: Sequence[Array]) -> Memories:
        """From each player's policy or Q-values."""
        memories = tuple(over_rows(type(rule).init, rule, x) for rule, x in zip(self.rules, arrays, strict=True))
        if all(map(eqx.is_inexact_array, jax.tree.leaves(memories))) or not isinstance(self.rules[0], Model):
            return memories
        # The mean of a counter is no whole number.
        return overlay(jax.tree.map(lambda part: part.astype(float), self.moving(memories)), memories)

    def policy(self, memories: Memories) -> Policy:
        return tuple(self._policy(*pair) for pair in enumerate(memories))

    def _policy(self, player: int, memory: Memory) -> Array:
        return over_rows(type(self.rules[player]).policy, self.rules[player], memory, self.game.legal_actions(player))

    def q(self, memories: Memories) -> QTables | None:
        pairs = zip(self.rules, memories, strict=True)
        tables = tuple(over_rows(type(rule).q_values, rule, memory) if rule.keeps_q else None for rule, memory in pairs)
        return tables if any(rule.keeps_q for rule in self.rules) else None

    def observed(self, memories: Memories) -> Policy:
        """What each player's start would hold: its Q-values, or else its policy."""
        return overlay(self.q(memories), self.policy(memories))

    def motion(self, memories: Memories, time: Any, policy: Policy | None = None) -> Memories:
        """The memories' rates of change, with None for the parts that never move. `policy` overrides theirs."""
        play, pairs = self._play(policy or self.policy(memories)), enumerate(zip(self.rules, memories, strict=True))
        return tuple(
            self._unless_frozen(k, in_play(type(rule).motion, rule, memory, play, k, time))
            for k, (rule, memory) in pairs
        )

    @jax.jit
    def factors(self, memories: Memories, policy: Policy) -> tuple[Memories, Memories]:
        """As a model's, at time 0. It is under `jit`, so that all who ask share one trace."""
        play, pairs = self._play(policy), enumerate(zip(self.rules, memories, strict=True))
        both = [in_play(type(rule).factors, rule, memory, play, k, 0.0) for k, (rule, memory) in pairs]
        frequencies, changes = zip(*both, strict=True)
        return frequencies, tuple(self._unless_frozen(*pair) for pair in enumerate(changes))

    def _play(self, policy: Policy) -> Play:
        return (JacobianPlay if self.for_jacobians and has_many_states(self.game) else Play)(self.game, policy)

    def _unless_frozen(self, player: int, motion: Memory) -> Memory:
        return self.where_learning(player, motion, jax.tree.map(lambda _: np.float32(0), motion))

    def where_learning(self, player: int, new: Memory, old: Memory) -> Memory:
        learns = self.learns(player)
        return new if learns.all() else jax.tree.map(lambda new, old: jnp.where(learns, new.T, old.T).T, new, old)

    def rate_and_discount(self, player: int) -> tuple[Array, Array]:
        """As the rule's. They have an axis for the players if those have values of their own."""

        def one(rule: Rule) -> tuple[Array, Array]:
            return rule.rate_and_discount(self.game, player)

        return over_rows(one, rule) if (rule := self.rules[player]).per_player else one(rule)

    def moving(self, memories: Memories) -> Memories:
        """The parts of the memories that can move."""
        return like(jax.eval_shape(self.motion, memories, 0.0), memories)

    def compares(self, memories: Memories, player: int) -> bool:
        """Whether a player's motion may jump, other than where greedy actions change."""
        rule = self.rules[player]

        def outputs(varied: Any) -> Any:
            memory = overlay(varied[0], memories[player])
            policy = None if rule.switches and rule.keeps_q else self._policy(player, memory)
            return policy, in_play(type(rule).motion, rule, memory, Play(self.game, varied[1]), player, 0.0)

        return dependence(outputs, (self.moving(memories)[player], self.policy(memories))) == Dependence.JUMPS

    def refuse_unmarked_jumps(self, memories: Memories) -> None:
        """A derivative through a jump would silently drop the motion of its time."""
        for player, rule in enumerate(self.rules):
            if rule.jumps and not rule.continuous:
                raise TypeError(f"{self.kinds[player]}'s motion jumps, and a derivative through a jump would be wrong.")
            if not rule.continuous and self.compares(memories, player):
                raise TypeError(
                    f"{self.kinds[player]} compares or rounds values, so its motion may jump, and a derivative through "
                    "a jump would be wrong. If its motion is continuous, set `continuous = True` in its class."
                )

    def jumps(self, memories: Memories) -> bool:
        """Whether a field is known to jump: by its own word, or because it compares values and settles on faces."""

        def settles(rule: Model, memory: Memory) -> bool:
            return bool(jax.make_jaxpr(jax.vmap(rule.of_player(0).settle))(memory).eqns)

        return any(
            rule.switches or rule.jumps or (settles(rule, memory) and self.compares(memories, player))
            for player, (rule, memory) in enumerate(zip(self.rules, memories, strict=True))
        )


@jax.jit
def motion_at(system: System, memories: Memories, time: Array) -> Memories:
    """Under `jit`, so that the many places that ask for it share one trace."""
    return system.at(time).motion(memories, time)


def _per_player(name: str, rules: Any, game: Game) -> tuple[Any, ...]:
    return tuple(one_per_player(game, name, rules)) if isinstance(rules, tuple | list) else (rules,) * game.num_players


def _described(rule: Any) -> str:
    return f"the class {rule.__name__}, not an instance of it" if isinstance(rule, type) else f"a {type(rule).__name__}"
