"""What learners and dynamics have in common: parameters, schedules, and a memory for each state."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmal.core.arrays import normalise
from jaxmal.core.axes import Module, batch_shape, flatten, overlay, own_axes, replace
from jaxmal.core.checks import Numbers, Requirement, as_real, discount_factor, enforce, real_dtype
from jaxmal.core.closures import Closure
from jaxmal.games.base import Game

Memory = Any  # A pytree of arrays.
Legal = Bool[Array, " actions"]
# A number, an array to sweep over, a schedule, or `PerPlayer`. A rule's methods always see one number, and no type can
# say both.
if TYPE_CHECKING:
    Parameter = Any
else:
    type Parameter = Numbers | Callable[[Array], Array] | PerPlayer


class Assign(NamedTuple):
    """In a change of memory: replace the entry with `value`, instead of adding to it.

    Args:
        value: an array in the entry's shape.

    Examples:
        >>> print(jm.learners.Assign(0.5).value)
        0.5
    """

    value: Array


class PerPlayer(Module):
    """A value of a rule's parameter for each player.

    Args:
        values: `(..., players)`. Leading axes make a batch.

    Examples:
        >>> pair, learner = jm.NetworkGame([[0, 1]], [[1, 1], [0, 0]]), jm.learners.Hedge(jm.PerPlayer([0, 9]))
        >>> played = jm.simulate(learner, pair, jm.uniform_policy(pair), 1, key=jax.random.key(0))
        >>> print(played.final.policy[0].round(2))
        [[0.5 0.5]
         [1.  0. ]]
    """

    values: Float[Array, "... players"] = eqx.field(metadata=own_axes(1))

    def __init__(self, values: Numbers) -> None:
        self.values = as_real("PerPlayer", values)
        if not self.values.ndim:
            raise ValueError(f"PerPlayer needs a value for each player, but got the one number {values}.")


def _is_per_player(node: Any) -> bool:
    return isinstance(node, PerPlayer)


def over_rows(function: Callable[..., Any], rule: Any, *tables: Any) -> Any:
    """`function(rule, *row)` for each row of the tables. If those are players, each has its `PerPlayer` values."""
    if not rule.per_player:
        return jax.vmap(functools.partial(function, rule))(*tables)
    nodes, structure = flatten(rule, _is_per_player)
    values = [node.values if _is_per_player(node) else None for node in nodes]
    return jax.vmap(lambda own, *row: function(structure.unflatten(overlay(own, nodes)), *row))(values, *tables)


def value_of(schedule: Any, step: Any) -> Array | PerPlayer:
    own = isinstance(schedule, Parametrised) and schedule.per_player
    value = jnp.asarray((schedule.of_all_players() if own else schedule)(jnp.asarray(step, real_dtype())), real_dtype())
    return PerPlayer(jnp.moveaxis(value, 0, -1)) if own else value


class Parametrised(Module):
    """A module whose fields are numbers, schedules (functions of the step) or other such modules."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if _is_per_player(value) and field.metadata.get("rank"):
                raise TypeError(f"{field.name} is an array, but PerPlayer holds only one number for each player.")
            is_object = isinstance(value, eqx.Module) and not (callable(value) or _is_per_player(value))
            if not field.metadata.get("static") and isinstance(value, type):
                raise TypeError(f"{field.name} is the class {value.__name__}; call it to make one.")
            if (is_object or (value is None and field.default is not None)) and field.type in (Parameter, float):
                raise TypeError(
                    f"{type(self).__name__}'s {field.name} is {value!r:.60}, but needs to be a number, "
                    "an array or a schedule."
                )
            if field.metadata.get("static") or value is None or isinstance(value, eqx.Module):
                continue
            if isinstance(value, tuple) and not field.metadata.get("rank"):
                raise TypeError(
                    f"{field.name} is the tuple {value}, which is ambiguous. To sweep over these values pass a list; "
                    "to give each player its own, pass a tuple of rules."
                )
            setattr(self, field.name, Closure.of(value, 0.0) if callable(value) else as_real(field.name, value))

    def __check_init__(self) -> None:
        batch_shape(self)
        enforce(self.at(0).of_all_players().requirements())

    def requirements(self) -> Iterable[Requirement]:
        """Conditions on this module's own parameters."""
        return ()

    def parts(self) -> Iterator["Parametrised"]:
        """This module and those within it."""
        yield self
        for value in vars(self).values():
            if isinstance(value, Parametrised):
                yield from value.parts()

    def at(self, step: Any) -> Self:
        """A copy in which each schedule is replaced by its value at `step`."""

        def is_schedule(node: Any) -> bool:
            return node is not self and callable(node)

        return jax.tree.map(lambda node: value_of(node, step) if is_schedule(node) else node, self, is_leaf=is_schedule)

    @property
    def per_player(self) -> list[PerPlayer]:
        return [value for part in self.parts() for value in vars(part).values() if _is_per_player(value)]

    def of_player(self, player: Any) -> Self:
        """With that player's number in place of each `PerPlayer`."""
        return self._with_values(lambda values: values[..., player])

    def of_all_players(self) -> Self:
        """With arrays in place of each `PerPlayer`, as if the players were a first batch axis."""

        def first(values: Array) -> Array:
            padding = tuple(range(1, 2 + len(batch_shape(self)) - values.ndim))
            return jnp.expand_dims(jnp.moveaxis(values, -1, 0), padding) if padding or values.ndim > 1 else values

        return self._with_values(first)

    def _with_values(self, change: Callable[[Array], Array]) -> Self:
        if not self.per_player:
            return self
        return jax.tree.map(lambda x: change(x.values) if _is_per_player(x) else x, self, is_leaf=_is_per_player)


def _as_states(states: int | str | Sequence[int | str]) -> tuple[Any, ...]:
    return tuple(np.ravel(np.array(states, object)))


class Rule(Parametrised):
    """One player's rule. It is written for one state; in a Markov game each state has its own memory.

    `frozen` lists the states, by index or name, in which the rule does not learn; in a network, the players who do not.
    """

    frozen: tuple[int | str, ...] = eqx.field(default=(), static=True, kw_only=True, converter=_as_states)

    # Whether the rule starts from `QValues` and not from a policy.
    keeps_q: ClassVar[bool] = False
    # Whether the memory ever changes. If not, the analyses take it as given.
    learns: ClassVar[bool] = True
    # Whether the rule's comparisons (`where`, `argmax`) are known to cause no jump. Otherwise `solve` has no gradient.
    continuous: ClassVar[bool] = False
    # Whether tiny probabilities have accurate velocities and can grow back, so that they need relative accuracy.
    tracks_small_values: ClassVar[bool] = False

    def init(self, start: Float[Array, " actions"]) -> Memory:
        """The memory that a start stands for."""
        return start

    def policy(self, memory: Memory, legal: Legal) -> Float[Array, " actions"]:
        return normalise(memory)

    def q_values(self, memory: Memory) -> Float[Array, " actions"]:
        return memory

    def sample_calls(self, game: Game, player: int, step: Array) -> list[Any]:
        """The results of each method that a run calls, in one state. Their trace shows what the rule computes."""
        legal = game.legal_actions(player)[0]
        memory = self.init(jnp.ones(len(legal)))
        return [memory, self.policy(memory, legal), self.q_values(memory) if self.keeps_q else None]

    @property
    def switches(self) -> bool:
        """Whether the policy jumps when two Q-values cross."""
        return any(part.switches for part in vars(self).values() if hasattr(part, "switches"))

    @property
    def declared_rate(self) -> Parameter | None:
        return getattr(self, "learning_rate", None)

    def rate_and_discount(self, game: Game, player: int) -> tuple[Array, Array]:
        """As they show in an update of Q-values, whatever the rule calls them. They are 0 where nothing shows."""
        return jnp.zeros(()), jnp.zeros(())

    def game_requirements(self, game: Game, player: int) -> Iterable[Requirement]:
        """Conditions on the game. It may also raise."""
        if hasattr(self, "discount") and vars(self)["discount"] is None and game.discount_of(player) is None:
            raise ValueError(
                f"{type(self).__name__} discounts, but neither it nor the game has a discount; pass discount=."
            )
        own = getattr(self, "discount", None)
        return () if own is None else (discount_factor("discount", own),)

    def start_requirements(self, game: Game, name: str, start: Array) -> Iterable[Requirement]:
        return ()

    def bind(self, game: Game, player: int) -> "Rule":
        """The rule as it plays one game: a `discount` field left at None takes the game's."""
        unset = hasattr(self, "discount") and vars(self)["discount"] is None
        return replace(self, discount=game.discount_of(player)) if unset else self


def same_as(path: str) -> Any:
    """For a rule that wraps another: a declaration that is read from there, as in "learner.keeps_q"."""
    return property(operator.attrgetter(path))


def is_change(node: Any) -> bool:
    """A change has the structure of the memory, with None where nothing changes."""
    return node is None or isinstance(node, Assign)
