"""Each process has one method for its transition. Its runs, its chain and its mean field follow from that."""

import abc
from collections.abc import Iterable, Iterator
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmal.core.arrays import normalise
from jaxmal.core.checks import Requirement, count_of, on_host, within
from jaxmal.games.base import Game
from jaxmal.learners.rule import Parameter, Rule

Vector = Float[Array, " actions"]


class Process(Rule):
    """A population of `size` members. Its policy is the actions' shares."""

    size: int = eqx.field(static=True, converter=count_of("size", least=2, most=10**9))
    selection: Parameter
    mutation: Parameter = 0.0

    tracks_small_values: ClassVar[bool] = True
    # Whether all members are replaced in one step, and not just one.
    generational: ClassVar[bool] = False
    # Whether it also has a meaning among neighbours.
    on_networks: ClassVar[bool] = False

    @abc.abstractmethod
    def successor(self, own: Vector, counts: Vector, payoffs: Vector) -> Vector:
        """The chance of each action for the one who takes the place of a member, whose action `own` marks."""

    def switches_by_action(self, counts: Vector, game: Game) -> Float[Array, "actions actions"]:
        """The chance that a random member has the first action, and its successor the second."""
        payoffs = game.payoffs_among(counts, self.size)
        successors = jax.vmap(self.successor, (0, None, None))(jnp.eye(len(counts)), counts, payoffs)
        return counts[:, None] * (1 / self.size) * successors

    def mean_change(self, shares: Vector, game: Game) -> Vector:
        flow = self.switches_by_action(self.size * shares, game) * (1 - jnp.eye(len(shares)))
        return (flow.sum(0) - flow.sum(1)) * (1 if self.generational else 1 / self.size)

    def requirements(self) -> Iterator[Requirement]:
        yield within("selection", self.selection, 0, 1e30, "needs to be finite and at least 0")
        yield within("mutation", self.mutation, 0, 1)

    def game_requirements(self, game: Game, player: int) -> Iterable[Requirement]:
        if game.players is None or not (self.on_networks and hasattr(game, "payoffs_of")):
            game.check_population(self.size)
        elif game.players != self.size:
            raise ValueError(f"size is {self.size:,}, but the network has {game.players:,} players.")
        if game.num_actions[0] < 2:
            raise ValueError("The game has one action, but a process needs two or more.")
        if self.frozen and game.players is None:
            raise ValueError("A process can be frozen only on a network, where its members can be told apart.")
        return ()

    def start_requirements(self, game: Game, name: str, start: Array) -> Iterator[Requirement]:
        size = 1 if game.players else self.size
        counts = size * on_host(start)
        whole = abs(counts - counts.round()) <= 2 * np.finfo(np.float32).eps * counts + 1e-9
        need = "0 or 1, since each player has one action" if game.players else f"a whole count over the size, {size:,}"
        yield Requirement(name, start, whole, f"needs to be {need}")

    def _mutated(self, chances: Vector) -> Vector:
        return (1 - self.mutation) * chances + self.mutation / (len(chances) - 1) * (1 - chances)


class Fermi(Process):
    """A random member takes another's action with the chance `1 / (1 + exp(−β (f_other − f_own)))`.

    On a `NetworkGame` the other is one of its neighbours.

    Args:
        size: the number of members.
        selection: β.
        mutation: the chance that the member takes one of the other actions at random instead.

    Examples:
        >>> game = jm.PopulationGame([[1, 1], [1, 1]])
        >>> print(jm.fixation(jm.populations.Fermi(20, 1.0), game)[0])
        [0.   0.05]
    """

    on_networks: ClassVar[bool] = True

    def successor(self, own: Vector, counts: Vector, payoffs: Vector) -> Vector:
        gains = payoffs - jnp.where(own > 0, payoffs, 0).sum()
        return self.after_meeting(own, counts * (1 / (self.size - 1)), gains)

    def after_meeting(self, own: Vector, met: Vector, gains: Vector) -> Vector:
        """Given the chance of meeting each other action, and by how much it earns more."""
        copies = (1 - self.mutation) * met * jax.nn.sigmoid(self.selection * gains)
        leaves = jnp.where(own > 0, 0, copies + self.mutation / (len(own) - 1))
        return leaves + own * (1 - leaves.sum())


class Moran(Process):
    """A random member is replaced by the offspring of one, itself included, drawn in proportion to `exp(β f)`.

    Args:
        size: the number of members.
        selection: β.
        mutation: the chance that the offspring has one of the other actions.

    Examples:
        >>> game = jm.PopulationGame([[1, 1], [1, 1]])
        >>> print(jm.long_run(jm.populations.Moran(20, 1.0, 0.01), game).shares)
        [0.5 0.5]
    """

    def successor(self, own: Vector, counts: Vector, payoffs: Vector) -> Vector:
        scores = self.selection * payoffs
        # Only an action that nobody has can lie above the top. The cap keeps 0 · exp from becoming NaN.
        top = jax.lax.stop_gradient(jnp.where(counts > 0, scores, -jnp.inf).max())
        cap = 0.3 * jnp.finfo(scores.dtype).maxexp
        return self._mutated(normalise(counts * jnp.exp(jnp.minimum(scores - top, cap))))


class WrightFisher(Moran):
    """In each step all members are replaced, by offspring of parents drawn in proportion to `exp(β f)`.

    Args:
        size: the number of members.
        selection: β.
        mutation: the chance that an offspring has one of the other actions.

    Examples:
        >>> process, game = jm.populations.WrightFisher(20, 1.0), jm.PopulationGame([[4, 0], [3, 2]])
        >>> print(jm.simulate(process, game, ([0.1, 0.9],), 50, key=jax.random.key(0)).final.policy[0])
        [0. 1.]
    """

    generational: ClassVar[bool] = True
