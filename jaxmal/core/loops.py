"""Open-ended loops with a reverse mode, in a fixed amount of memory.

The backward pass replays the loop from a stack of checkpoints, which it refines as it goes. Each step is differentiated
with its end held fixed.
"""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Int

from jaxmal.core.axes import flatten
from jaxmal.core.tables import Table

# A run's checkpoints hold about this many numbers, but there are never fewer than the least.
_NUMBERS, _LEAST_CHECKPOINTS = 2**14, 256
# Each replay leaves half of the free checkpoints to later ones. The last of them halve any number of steps down to 1.
_RESERVED = 32


class Loop(abc.ABC):
    """Steps that move a state on, and leave a trace in a log that they never read. Subclasses are pytrees.

    A state's `position` only grows. A step that leaves it where it was has been rejected.
    """

    @property
    def remembers(self) -> bool:
        """Whether the forward pass keeps its first states. That spares a replay, but takes memory until it comes."""
        return False

    @abc.abstractmethod
    def going(self, state: Any) -> Bool[Array, ""]: ...

    @abc.abstractmethod
    def step(self, state: Any, after: Any = None) -> tuple[Any, Any]:
        """The next state, and what to record. The backward pass already knows that state, and gives it as `after`."""

    def record(self, log: Any, entry: Any) -> Any:
        return log

    def unrecord(self, log: Any, on_log: Any, entry: Any) -> tuple[Any, Any]:
        """The transpose of `record`: the cotangents of the log before it, and of the entry.

        `log` is the one from the loop's start. Beside its cotangents, `on_log` has the log's own whole numbers.
        """
        return on_log, None

    def run(self, state: Any, log: Any = None, reversible: bool = False) -> tuple[Any, Any]:
        """The last state and log."""
        return _reversible(self, state, log) if reversible else _run(self, state, log, None)[:2]


class _Checkpoint(NamedTuple):
    state: Any
    steps: Int[Array, ""]  # Before it.
    reach: Array  # The position after the next step.


class _Stack(NamedTuple):
    table: Table
    size: Int[Array, ""]

    @classmethod
    def of(cls, first: _Checkpoint) -> "_Stack":
        size = sum(jnp.size(leaf) for leaf in jax.tree.leaves(first))
        return cls(Table.empty(max(_NUMBERS // size, _LEAST_CHECKPOINTS), first), jnp.int32(0))

    @property
    def capacity(self) -> int:
        return len(self.table.arrays[0])

    def pushed(self, checkpoint: _Checkpoint, really: Any) -> "_Stack":
        return _Stack(self.table.write(self.size, checkpoint), self.size + really)

    def popped(self) -> tuple["_Stack", _Checkpoint]:
        return _Stack(self.table, self.size - 1), self.table.read(self.size - 1)


def _run(loop: Loop, state: Any, log: Any, stack: _Stack | None) -> tuple[Any, Any, Array, Any]:
    def trip(carry: Any) -> Any:
        state, log, count, stack = carry
        following, entry = loop.step(state)
        kept = following.position > state.position
        if stack is not None:
            stack = stack.pushed(_Checkpoint(state, count, following.position), kept & (count < stack.capacity // 2))
        return following, loop.record(log, entry), count + kept, stack

    return jax.lax.while_loop(lambda carry: loop.going(carry[0]), trip, (state, log, jnp.int32(0), stack))


def _replay(loop: Loop, stack: _Stack, later: _Checkpoint) -> tuple[_Stack, _Checkpoint]:
    """Go on from the top checkpoint, leaving more, to the last state before `later`."""
    stack, top = stack.popped()
    room, target = jnp.maximum((stack.capacity - _RESERVED - stack.size) // 2, 2), later.state.position
    # Checkpoints lie a power of 2 apart, counted from the end, so that runs in neighbouring lanes replay together.
    stride = 1 << (32 - jax.lax.clz(jnp.maximum(later.steps - top.steps - 1, 0) // room))

    def trip(carry: Any) -> Any:
        stack, _, state, steps = carry
        following = loop.step(state)[0]
        # Rounding may differ from the forward pass, so it is the position that counts, and not the number of steps.
        now = _Checkpoint(state, steps, jnp.where(loop.going(following), following.position, target))
        kept, due = (
            following.position > state.position,
            (steps == top.steps) | ((later.steps - steps) & (stride - 1) == 0),
        )
        stack = stack.pushed(now, kept & due & (now.reach < target) & (stack.size < stack.capacity - 1))
        return stack, now, following, steps + kept

    return jax.lax.while_loop(lambda carry: carry[1].reach < target, trip, (stack, top, top.state, top.steps))[:2]


@jax.tree_util.register_static
class _Mask(tuple[bool, ...]):
    """Which of a loop's leaves are being differentiated."""


@jax.custom_vjp
def _reversible(loop: Loop, first: Any, log: Any) -> tuple[Any, Any]:
    return _run(loop, first, log, None)[:2]


def _forward(*inputs: Any) -> Any:
    mask = _Mask(each.perturbed and eqx.is_inexact_array(each.value) for each in jax.tree.leaves(inputs[0]))
    loop, first, log = jax.custom_derivatives.custom_vjp_primal_tree_values(inputs)
    stack = _Stack.of(_Checkpoint(first, jnp.int32(0), first.position)) if loop.remembers else None
    last, full, count, stack = _run(loop, first, log, stack)
    counters = eqx.filter(full, eqx.is_inexact_array, inverse=True)
    return (last, full), (loop, mask, first, log, _Checkpoint(last, count, last.position), counters, stack)


def _instantiated(cotangents: Any, primals: Any) -> Any:
    """With zeros where they are missing, and None for whole numbers."""

    def one(cotangent: Any, primal: Any) -> Any:
        missing = cotangent is None or isinstance(cotangent, SymbolicZero)
        return None if not eqx.is_inexact_array(primal) else jnp.zeros_like(primal) if missing else cotangent

    return jax.tree.map(one, cotangents, primals, is_leaf=lambda node: node is None)


def _backward(residuals: Any, cotangents: Any) -> Any:
    loop, mask, first, log, last, counters, stack = residuals
    varied, fixed = eqx.partition(loop, flatten(loop)[1].unflatten(mask))
    if stack is None:
        start = _Checkpoint(first, jnp.int32(0), jnp.where(last.steps == 1, last.reach, first.position))
        stack = _Stack.of(start).pushed(start, True)

    def step_back(carry: Any) -> Any:
        stack, later, on_state, on_log, on_loop = carry
        stack, now = _replay(loop, stack, later)
        real, whole = eqx.partition(now.state, eqx.is_inexact_array)

        def step(varied: Any, real: Any) -> Any:
            results = eqx.combine(varied, fixed).step(eqx.combine(real, whole), later.state)
            return eqx.filter(results, eqx.is_inexact_array), results[1]

        (_, real_entry), pull, entry = jax.vjp(step, varied, real, has_aux=True)
        on_log, on_entry = loop.unrecord(log, on_log, entry)
        more, on_state = pull((on_state, _instantiated(on_entry, real_entry)))
        return stack, now, on_state, on_log, jax.tree.map(jnp.add, on_loop, more)

    on_state, on_log = _instantiated(cotangents, (first, log))
    carry = stack, last, on_state, eqx.combine(on_log, counters), jax.tree.map(jnp.zeros_like, varied)
    *_, on_state, on_log, on_loop = jax.lax.while_loop(lambda c: c[1].state.position > first.position, step_back, carry)
    return on_loop, on_state, eqx.filter(on_log, eqx.is_inexact_array)


_reversible.defvjp(_forward, _backward, symbolic_zeros=True)
