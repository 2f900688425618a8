"""Evolutionary dynamics in which an unused action can come back."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmal.core.arrays import einsum, expectation, greedy, normalise, softmax
from jaxmal.core.axes import own_axes
from jaxmal.core.checks import Requirement, distribution, positive, within
from jaxmal.dynamics.base import Dynamics, Vector
from jaxmal.games.base import Game
from jaxmal.learners.rule import Legal, Memory, Parameter


class ReplicatorMutator(Dynamics):
    """`ẋ_j = Σ_i x_i f_i M[i, j] − x_j (x·f)`, where `M[i, j]` is the chance that i's offspring plays j.

    Payoffs are birth rates here: adding a constant changes the path, and negative ones can drive it off the simplex,
    which fails the run. A mutation into an illegal action does not happen.

    Args:
        mutation: M.

    Examples:
        >>> model, point = jm.dynamics.ReplicatorMutator([[0.9, 0.1], [0.1, 0.9]]), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.2000
    """

    mutation: Float[Array, "... actions actions"] = eqx.field(metadata=own_axes(2))

    tracks_small_values: ClassVar[bool] = True

    def requirements(self) -> Iterator[Requirement]:
        if self.mutation.ndim < 2 or self.mutation.shape[-1] != self.mutation.shape[-2]:
            raise ValueError(f"mutation has shape {self.mutation.shape}, but needs to be a square matrix.")
        return distribution("mutation", self.mutation)

    def game_requirements(self, game: Game, player: int) -> Iterable[Requirement]:
        if self.mutation.shape[-1] != game.num_actions[player]:
            raise ValueError(
                f"mutation has shape {self.mutation.shape}, but player {player} has {game.num_actions[player]} "
                "actions. Pass a tuple of rules to give each player its own."
            )
        return ()

    def velocity(self, x: Vector, f: Vector, legal: Legal) -> Vector:
        mutation = self.mutation * legal + jnp.diag((self.mutation * ~legal).sum(-1))
        return einsum("i,ij->j", x * f, mutation) - x * expectation(x, f)


class Logit(Dynamics):
    """`ẋ = softmax(f / τ) − x`.

    Args:
        temperature: τ.

    Examples:
        >>> model, point = jm.dynamics.Logit(0.5), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.3808
    """

    temperature: Parameter

    shift_invariant: ClassVar[bool] = True

    def requirements(self) -> Iterator[Requirement]:
        yield positive("temperature", self.temperature)

    def velocity(self, x: Vector, f: Vector, legal: Legal) -> Vector:
        return softmax(f, legal, self.temperature) - x


class BestResponse(Dynamics):
    """`ẋ = b − x`, where `b` is uniform on the best replies. Its paths can slide, so `solve` takes fixed steps.

    Args:
        resolution: the length of those steps, which is also the order of their error.

    Examples:
        >>> path = jm.solve(jm.dynamics.BestResponse(), jm.games.matching_pennies(), ([1, 0], [1, 0]), [0, 20])
        >>> print(path.final.policy[0].round(2))
        [0.5 0.5]
    """

    resolution: Parameter = eqx.field(default=1e-4, kw_only=True)

    shift_invariant: ClassVar[bool] = True
    jumps: ClassVar[bool] = True
    slides: ClassVar[bool] = True
    declared_rate: ClassVar[float] = 1.0

    def requirements(self) -> Iterator[Requirement]:
        yield positive("resolution", self.resolution)
        yield within("resolution", self.resolution, 0, 1)

    def velocity(self, x: Vector, f: Vector, legal: Legal) -> Vector:
        return greedy(f, legal) - x


class Smith(Dynamics):
    """`ẋ_i = Σ_j x_j [f_i − f_j]₊ − x_i Σ_j [f_j − f_i]₊`.

    Args:
        frozen: the states in which it does not learn.

    Examples:
        >>> model, point = jm.dynamics.Smith(), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.5000
    """

    shift_invariant: ClassVar[bool] = True

    def velocity(self, x: Vector, f: Vector, legal: Legal) -> Vector:
        flow = x[:, None] * legal * jnp.maximum(f - f[:, None], 0)
        return flow.sum(0) - flow.sum(1)


class BrownVonNeumannNash(Dynamics):
    """`ẋ = g − x Σ g`, with `g = [f − x·f]₊`.

    Args:
        frozen: the states in which it does not learn.

    Examples:
        >>> model, point = jm.dynamics.BrownVonNeumannNash(), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.2500
    """

    shift_invariant: ClassVar[bool] = True

    def velocity(self, x: Vector, f: Vector, legal: Legal) -> Vector:
        excess = legal * jnp.maximum(f - expectation(x, f), 0)
        return excess - x * excess.sum()


class Projection(Dynamics):
    """`ẋ` is the direction within the simplex that lies nearest to `f`.

    Args:
        frozen: the states in which it does not learn.

    Examples:
        >>> model, point = jm.dynamics.Projection(), ([0.5, 0.5], [1, 0])
        >>> print(f"{jm.vector_field(model, jm.games.stag_hunt(), point)[0][0]:.4f}")
        0.5000
    """

    shift_invariant: ClassVar[bool] = True
    # The velocity does jump on reaching a face, but `settle` carries the derivative's missing term.
    continuous: ClassVar[bool] = True

    def velocity(self, x: Vector, f: Vector, legal: Legal) -> Vector:
        # The level is the mean payoff of the actions in use and of the unused ones that lie above it.
        moving = (x > 0) | (legal & (f >= jnp.append(f, jnp.inf)[:, None]))
        level = ((moving * f).sum(-1) / moving.sum(-1)).max()
        return jnp.where((x > 0) | (legal & (f > level)), f - level, 0)

    def policy(self, memory: Memory, legal: Legal) -> Vector:
        return _without_overshoot(memory, memory >= 0)

    def settle(self, memory: Memory) -> Memory:
        return _without_overshoot(memory, memory > 0)


def _without_overshoot(x: Vector, kept: Legal) -> Vector:
    """What a step took beyond a face comes equally from the actions still in use."""
    x = jnp.where(kept, x + (x > 0) * jnp.where(kept, 0, x).sum() / (x > 0).sum(), 0)
    return normalise(jnp.where(x < 0, 0, x))
