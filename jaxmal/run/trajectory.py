"""What a run starts from, and what it returns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmal.backend import as_arrays
from jaxmal.core.axes import Module, own_axes, replace
from jaxmal.core.checks import Numbers, as_real, is_traced
from jaxmal.core.derivatives import variation
from jaxmal.games.base import Game, Policy
from jaxmal.games.names import Names

if TYPE_CHECKING:
    import xarray

QTables = tuple[Float[Array, "... actions"] | None, ...]
# What a trajectory may hold.
SERIES = "policy", "q", "saved", "switches", "rewards", "frequencies", "states", "actions", "observations"


class QValues(Module):
    """Marks one player's start as Q-values, `(..., actions)` or `(..., states, actions)`.

    Args:
        values: with any leading axes.

    Examples:
        >>> print(jm.QValues([0, 1]).values)
        [0. 1.]
    """

    values: Float[Array, "... actions"]

    def __init__(self, values: Numbers) -> None:
        self.values = as_real("QValues", values)


class Snapshot(NamedTuple):
    """One run at one saved time, as `save` and `until` receive it. `state` is the game's, under `simulate`."""

    t: Array
    policy: Policy
    q: QTables | None
    state: Any = None


def _beyond_batch(state: "State", leaf: Array) -> int:
    return leaf.ndim - state.step.ndim


class State(Module):
    """All that a run needs to go on. As the start of another kind of rule, it stands for its policy or Q-values."""

    policy: Policy = eqx.field(metadata=own_axes(_beyond_batch))
    q: QTables | None = eqx.field(metadata=own_axes(_beyond_batch))
    step: Int[Array, "..."]
    memory: tuple[Any, ...] = eqx.field(metadata=own_axes(_beyond_batch), repr=False)
    # After `simulate`: the game's state, what each player sees of it, and its rewards so far if it needs them.
    state: Int[Array, "..."] | None
    observations: tuple[Int[Array, "..."], ...] | None = eqx.field(repr=False)
    earned: tuple[Any, ...] | None = eqx.field(metadata=own_axes(_beyond_batch), repr=False)
    # Under `StableGreedy`: the steps since a greedy action last changed.
    unchanged: Int[Array, "..."] | None = eqx.field(repr=False)
    # If JAX's precision is float32: the bits of the float64 memories and rewards, as high and low words.
    bits: tuple[Any, Any] | None = eqx.field(metadata=own_axes(_beyond_batch), repr=False)
    kinds: tuple[str, ...] = eqx.field(static=True, repr=False)

    def with_bits(self) -> "State":
        """Ready to be rounded to float32 without loss."""
        exact = jax.tree.map(lambda x: x.view(np.uint64) if x.dtype == np.float64 else None, (self.memory, self.earned))
        return replace(
            self, bits=tuple(jax.tree.map(lambda x, s=s: (x >> s).astype(np.uint32), exact) for s in (32, 0))
        )

    def unrounded(self) -> "State":
        """With the float64 numbers, except where a user has changed their rounded values since."""

        def one(high: Any, low: Any, rounded: Any) -> Any:
            if high is None or rounded.dtype != np.float64:
                return rounded
            exact = ((high.astype(np.uint64) << 32) | low).view(np.float64)
            # The derivative goes through the rounded value.
            restored = exact + jnp.where(jnp.isfinite(rounded), variation(rounded), 0)
            return jnp.where(exact.astype(np.float32) == rounded, restored, rounded)

        if self.bits is None:
            return self
        memory, earned = jax.tree.map(one, *self.bits, (self.memory, self.earned), is_leaf=lambda node: node is None)
        return replace(self, memory=memory, earned=earned)


class Switches(NamedTuple):
    """A piecewise path's changes of cell, in order. In a batch, or under `jit`, only the first `count` are real."""

    count: Int[Array, "..."]  # type: ignore[assignment]
    ts: Float[Array, "... switches"]
    state: Int[Array, "... switches"]
    before: Bool[Array, "... switches joint_action"]
    after: Bool[Array, "... switches joint_action"]


class Labels(NamedTuple):
    players: Names
    actions: tuple[Names, ...]
    states: Names | None
    observations: tuple[Sequence[Any], ...] | None = None
    many: int | None = None  # The number of players, if they are the rows of one array.
    has_table: bool = True
    greedy: tuple[int, ...] = ()  # The players whose policy follows from their greedy action.

    def rows(self, player: int) -> Sequence[Any] | None:
        """Of a player's policy."""
        if self.many:
            return range(self.many)
        return self.observations[player] if self.observations else self.states

    @classmethod
    def of(cls, game: Game) -> "Labels":
        seen = tuple(map(game.observation_names, range(game.num_players))) if game.hides_state else None
        return cls(
            game.player_names,
            game.action_names,
            game.state_names if game.has_states else None,
            seen,
            game.players,
            game.has_table,
        )


class Trajectory(Module):
    """The result of `solve`, `iterate` or `simulate`. Axes are `(*batch, time, ...)`, and `ts` is `(time,)`.

    Attributes:
        policy, q: an array per player. `q` is None for a player without Q-values. Both are None when `save` is given.
        saved: what the `save` function returned.
        final: the whole state at the end, which is a valid start.
        ok: whether each run succeeded.
        switches: for `PiecewiseReplicator`, its changes of cell.
        rewards, frequencies: under `simulate(..., record=True)`, each player's mean reward and the share of each state
            and joint action, between consecutive saves. Their time axis is one shorter than `ts`. In a network or in
            groups, the shares are each player's own, `(..., players, actions)`.
        states, actions: under `simulate(..., trace=True)`, `(..., steps)` and `(..., steps, players)`; −1 after a stop.
            A game with observations adds `observations`, in the shape of `actions`.
        stopped, stopped_at: under `until=`, whether each run met it, and the last step that it reached.

    Examples:
        >>> print(jm.solve(jm.dynamics.Replicator(), jm.games.stag_hunt(), ([0.9, 0.1], [0.9, 0.1]), [0, 50]))
        Trajectory(2 times; with policy)
    """

    ts: Array
    _final: State
    ok: Bool[Array, "..."]
    labels: Labels = eqx.field(static=True)
    policy: Any = None
    q: Any = None
    saved: Any = None
    switches: Any = None
    rewards: Any = None
    frequencies: Any = None
    states: Any = None
    actions: Any = None
    observations: Any = None
    stopped: Any = None
    stopped_at: Any = None

    @property
    def final(self) -> State:
        # Making its many arrays would take a third of a small call's time, so it waits until they are wanted.
        return as_arrays(self._final)

    def to_xarray(self) -> "xarray.Dataset":
        """A dataset with labelled axes and a variable per player, such as `policy_0`. Save it with xarray."""
        from jaxmal.run.datasets import trajectory_dataset  # Importing xarray is slow.

        return trajectory_dataset(self)

    def __repr__(self) -> str:
        parts = [
            f"{self.ts.shape[-1]} times",
            "with " + ", ".join(name for name in SERIES if getattr(self, name) is not None),
        ]
        if self.ok.ndim:
            parts.insert(0, f"batch {self.ok.shape}")
        if not is_traced(self.ok) and not np.all(self.ok):
            parts.append(f"{np.size(self.ok) - np.count_nonzero(self.ok)} failed")
        return f"Trajectory({'; '.join(parts)})"
