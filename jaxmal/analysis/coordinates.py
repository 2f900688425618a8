"""A model's memory as one vector, on which rest is a square system of equations with the right Jacobian."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool
from scipy.linalg import helmert

from jaxmal.analysis.memories import holds_policy, with_memories_read
from jaxmal.analysis.programs import compiled, evaluation_cost
from jaxmal.analysis.roots import Approach, Vector, approach_root
from jaxmal.core.arrays import Logits, expectation, is_logits
from jaxmal.core.axes import batch_shape, overlay, replace
from jaxmal.games.base import Game, Policy
from jaxmal.games.policies import check_game
from jaxmal.games.replies import reward_scales
from jaxmal.run.system import Memories, System

# For one Jacobian. A game of 2×2 actions reaches it at about 175 states.
MAX_JACOBIAN_COST = 4 * 10**9


def _last(*arguments: Any) -> Any:
    return arguments[-1]


def jacobian_cost(game: Game) -> int:
    """Roughly the operations that it takes to find and factorise one Jacobian of a model."""
    coordinates = sum(math.prod(game.table_shape(k)) for k in range(game.num_players))
    return coordinates * (evaluation_cost(game) + coordinates**2 // 8)


def autonomous(
    dynamics: Any,
    game: Game,
    caller: str,
    discrete: bool | None,
    batched: bool = False,
    roots: bool = False,
    jacobian: bool = True,
) -> System:
    """The models as maps or as flows, by default as they are defined. They must not change with time.

    The flags say what the `caller` takes and needs.
    """
    system = System.of_models(dynamics, check_game(game))
    if discrete is None:
        learning = [rule.discrete for player, rule in enumerate(system.rules) if system.learns(player).any()]
        discrete = any(learning) and all(rule.has_difference_equation for rule in system.rules)
    system = replace(system.for_iterate(), discrete=True) if discrete else system.for_solve()
    if system.schedules or system.reads_time:
        raise ValueError(f"{caller} needs constant parameters, but dynamics has a schedule or reads the step.")
    if roots and any(rule.slides and not rule.switches for rule in system.rules):
        raise ValueError(
            f"{caller} needs a field that is 0 at rest, but this model's jumps there. BestResponse rests at the Nash "
            "equilibria, which nash_equilibria finds."
        )
    if not batched and batch_shape(system):
        raise ValueError(
            f"{caller} takes one game and one set of parameters, but got a batch of shape {batch_shape(system)}."
        )
    if jacobian and jacobian_cost(game) > MAX_JACOBIAN_COST:
        raise ValueError(
            f"{caller} needs the model's Jacobian, which here takes about {jacobian_cost(game):.0e} operations, "
            f"but the limit is {MAX_JACOBIAN_COST:.0e}. solve and simulate have no such limit."
        )
    return replace(with_memories_read(system), for_jacobians=True)


prepared = compiled(System.prepared)


class Chart:
    """Coordinates around some memories of an unbatched system.

    They fix what the coordinates cannot change: the face of a policy in logarithms, the greedy actions of a rule that
    switches, and the states that do not learn. Given a policy to hold, all who keep Q-values play that.
    """

    def __init__(self, system: System, memories: Memories, held: Policy | None = None) -> None:
        self.system, self.anchor = system.at(0.0), memories
        self.template = self.system.moving(memories)
        self.origin, self.unravel = ravel_pytree(self.template)
        self.holds_policy = [holds_policy(self.system, player) for player in range(len(memories))]
        pairs = zip(self.system.rules, held or self.system.policy(memories), strict=True)
        self.held = tuple(x if (rule.keeps_q if held else rule.switches) else None for rule, x in pairs)

    @classmethod
    def around(cls, system: System, arrays: Any, held: Policy | None = None) -> "Chart":
        """From each player's policy or Q-values."""
        return cls(system, system.at(0.0).init(arrays), held)

    def memories(self, y: Vector) -> Memories:
        return overlay(self.unravel(y), self.anchor)

    def widened(self, entering: Bool[Array, " coordinates"]) -> Memories:
        """The anchor, with more actions on its face."""

        def one(part: Any, new: Any) -> Any:
            return Logits(part.log, jnp.maximum(part.weight, new.log)) if is_logits(part) else part

        return jax.tree.map(one, self.anchor, self.memories(1.0 * entering), is_leaf=is_logits)

    def policy(self, memories: Memories) -> Policy:
        return overlay(self.held, self.system.policy(memories))

    def by_part(self, log: Any, simplex: Any, free: Any, *trees: Memories) -> Vector:
        """A vector from one function per kind of part, each of the player, the anchor's part and the trees'."""

        def one(player: int, moving: Any, part: Any, *others: Any) -> Any:
            if moving is None:
                return None
            if is_logits(part):
                return jnp.broadcast_to(log(player, part, *(other.log for other in others)), part.log.shape)
            return jnp.broadcast_to((simplex if self.holds_policy[player] else free)(player, part, *others), part.shape)

        def is_part(node: Any) -> bool:
            return node is None or is_logits(node)

        players = enumerate(zip(self.template, self.anchor, *trees, strict=True))
        return ravel_pytree([jax.tree.map(functools.partial(one, k), *parts, is_leaf=is_part) for k, parts in players])[
            0
        ]

    @property
    def in_logs(self) -> Bool[Array, " coordinates"]:
        return self.by_part(lambda *_: True, lambda *_: False, lambda *_: False)

    @property
    def alive(self) -> Bool[Array, " coordinates"]:
        """The coordinates of legal actions in states that learn."""

        def one(player: int, part: Any) -> Any:
            part, legal = getattr(part, "log", part), self.system.game.legal_actions(player)
            learns = self.system.learns(player).reshape(-1, *(1,) * (part.ndim - 1))
            return learns & legal if part.shape == legal.shape else learns

        return self.by_part(one, one, one)

    @property
    def on_face(self) -> Bool[Array, " coordinates"]:
        return self.alive & self.by_part(lambda _, part: part.weight > 0, lambda *_: True, lambda *_: True)

    @property
    def units(self) -> Vector:
        """Q-values are measured against the rewards."""
        scales = jax.lax.stop_gradient(reward_scales(self.system.game))
        return self.by_part(
            lambda *_: 1.0, lambda *_: 1.0, lambda k, _: scales[k] if self.system.rules[k].keeps_q else 1.0
        )

    def velocity(self, y: Vector) -> Vector:
        """For a logarithm, the growth rate of its probability."""
        return self._as_rates(y, self.system.motion(memories := self.memories(y), 0.0, self.policy(memories)))

    def factors(self, y: Vector) -> tuple[Vector, Vector]:
        """The velocity as a product: how often each coordinate is updated, and its mean change when it is."""
        frequencies, changes = self.system.factors(memories := self.memories(y), self.policy(memories))
        return ravel_pytree(frequencies)[0], self._as_rates(y, changes)

    def change(self, y: Vector) -> Vector:
        return self.factors(y)[1]

    def _as_rates(self, y: Vector, motion: Memories) -> Vector:
        def growth(_: int, part: Logits, log: Array, rate: Array) -> Array:
            return rate - expectation(part._replace(log=log).policy, rate)

        return self.by_part(growth, _last, _last, self.unravel(y), motion)

    def excess(self, y: Vector) -> Vector:
        """How far each simplex is from being normalised. It is the same for all its coordinates."""

        def of_logs(_: int, part: Logits, log: Array) -> Array:
            return jax.nn.logsumexp(jnp.where(part.weight > 0, log, -jnp.inf), -1, keepdims=True)

        return self.by_part(of_logs, lambda _, _part, x: x.sum(-1, keepdims=True) - 1, lambda *_: 0.0, self.unravel(y))

    def rate_scale(self, change: Vector, jacobian: Array) -> Array:
        """The model's rate of change near a point, by which to scale its equations."""
        sizes = abs(jacobian * self.units).max(-1) + abs(change)
        size = jnp.where(self.alive, sizes / self.units, 0).max()
        return jax.lax.stop_gradient(jnp.where(size > 0, size, 1))

    def imbalance(self, y: Vector, rate_scale: Array, change: Vector | None = None) -> Vector:
        """Zero exactly at a normalised rest point of the face."""
        change, units = self.change(y) if change is None else change, self.units
        return jnp.where(self.on_face, change / (rate_scale * units) - self.excess(y), (self.origin - y) / units)

    def approach_rest(
        self, y: Vector, rate_scale: Array, iterations: Array | int, free: Any = 1, damping: Any = 0.1
    ) -> Approach:
        """In `units`, with all but the `free` coordinates at 0. It carries the change, and its Jacobian in `y`."""
        units = self.units

        def equations(u: Vector) -> tuple[Vector, Vector]:
            change = self.change(u * free * units)
            return self.imbalance(u * free * units, rate_scale, change), change

        root = approach_root(equations, y / units, iterations, damping=damping, carry=True)
        return root._replace(point=root.point * free, carried=(root.carried[0], root.carried[1] / units))

    def is_consistent(self, y: Vector) -> Bool[Array, ""]:
        """Whether the policy is on the simplex, and the held greedy actions are the greedy ones."""
        slack = jnp.finfo(y.dtype).eps ** 0.6
        pairs = zip(self.policy(self.memories(y)), self.system.policy(self.memories(y)), strict=True)
        return jnp.array([((x > -slack) & (abs(x - actual) < slack)).all() for x, actual in pairs]).all()

    def simplex_numbers(self) -> Array:
        """Coordinates of one simplex share a number from 0. The others have −1."""

        def number(player: int, _: Any) -> Array:
            rows = [self.system.game.table_shape(k)[0] for k in range(player + 1)]
            return jnp.arange(sum(rows[:-1]), sum(rows))[:, None]

        return self.by_part(number, number, lambda *_: -1)


def tangent_basis(used: Any, simplices: Any) -> np.ndarray:
    """Orthonormal columns that span the `used` coordinates' directions within their simplices."""
    columns = [np.eye(len(used))[:, used & (simplices < 0)]]
    for number in np.unique(simplices[used & (simplices >= 0)]):
        members = np.flatnonzero(used & (simplices == number))
        columns.append(np.zeros((len(used), len(members) - 1)))
        columns[-1][members] = helmert(len(members)).T
    return np.hstack(columns)
