"""Follows a path through its saved times, whatever takes the steps."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmal.backend import Mode, before
from jaxmal.core.axes import pytree
from jaxmal.core.loops import Loop
from jaxmal.core.tables import row, with_row
from jaxmal.run.failures import Status, earliest, first_failure
from jaxmal.run.ode.flow import Flow, Point

# Points are gathered for a segment of the saves and then observed, so that no lane waits for another's save.
_MOST_SAVES, _MOST_NUMBERS = 128, 2**14


class SolverState(NamedTuple):
    position: Array  # The flow's time.
    y: Point
    attempts: Int[Array, ""]
    status: Int[Array, ""]
    own: Any  # The stepper's.


@dataclasses.dataclass(frozen=True)
class Stepper(abc.ABC):
    """A way to take steps. It may also log events, for which it follows the protocol of a `Loop`."""

    flow: Flow
    span: Array
    mode: Mode = dataclasses.field(metadata={"static": True})

    @abc.abstractmethod
    def begin(self, y: Point, status: Int[Array, ""]) -> tuple[SolverState, Any]:
        """Also an empty log of events."""

    @abc.abstractmethod
    def attempt(self, current: SolverState, until: Array, after: SolverState | None) -> tuple[SolverState, Any, Any]:
        """Try a step that ends by `until`, or take the one to `after`. It also gives dense output, and any event."""

    @abc.abstractmethod
    def interpolate(self, dense: Any, fraction: Array) -> Point: ...

    def record(self, events: Any, event: Any) -> Any:
        return events

    def unrecord(self, on_events: Any, event: Any) -> Any:
        """The event's cotangent."""
        return None


class _Step(NamedTuple):
    begin: Array
    end: Array  # The same, if the step was rejected.
    dense: Any
    event: Any


class _Log(NamedTuple):
    ts: Float[Array, " saves"]
    points: Float[Array, "saves coordinates"]
    made: Int[Array, ""]
    due: Array  # The next save's time, or infinity.
    events: Any


@pytree
@dataclasses.dataclass(frozen=True)
class _Segment(Loop):
    stepper: Stepper
    begin: Array
    until: Array
    alone: bool = dataclasses.field(metadata={"static": True})

    @property
    def remembers(self) -> bool:
        return self.alone

    def going(self, current: SolverState) -> Bool[Array, ""]:
        underway = before(current.position, jnp.maximum(self.until, self.stepper.span))
        return underway & (current.position < self.until) & (current.status == Status.OK)

    def step(self, current: SolverState, after: SolverState | None = None) -> tuple[SolverState, _Step]:
        new, dense, event = self.stepper.attempt(current, self.until, after)
        status = first_failure(
            new.status, (current.attempts < self.stepper.flow.limits.max_steps, Status.TOO_MANY_STEPS)
        )
        step = _Step(*jax.lax.stop_gradient((current.position, new.position)), dense, event)
        return new._replace(attempts=current.attempts + 1, status=status), step

    def _point(self, step: _Step, dense: Any, t: Array) -> Point:
        return self.stepper.interpolate(dense, (t - step.begin) * (1 / (step.end - step.begin)))

    def record(self, log: _Log, step: _Step) -> _Log:
        def save(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            points, made, due = carry
            following = row(jnp.append(log.ts, jnp.inf), made + 1)
            return with_row(points, made, self._point(step, step.dense, due)), made + 1, following

        saves = jax.lax.while_loop(lambda c: (c[2] <= step.end) & (step.end > step.begin), save, log[1:4])
        return _Log(log.ts, *saves, self.stepper.record(log.events, step.event))  # type: ignore[call-arg]

    def unrecord(self, log: _Log, on_log: _Log, step: _Step) -> tuple[_Log, _Step]:
        def unsave(carry: Any) -> Any:
            made, on_ts, on_dense = carry
            pull = jax.vjp(lambda *given: self._point(step, *given), step.dense, row(log.ts, made - 1))[1]
            more, on_t = pull(row(on_log.points, made - 1))
            return made - 1, with_row(on_ts, made - 1, on_t), jax.tree.map(jnp.add, on_dense, more)

        def is_own(carry: Any) -> Array:
            return (carry[0] > 0) & ((row(log.ts, carry[0] - 1) > step.begin) | (step.begin == self.begin))

        nothing = jax.tree.map(jnp.zeros_like, step.dense)
        made, on_ts, on_dense = jax.lax.while_loop(is_own, unsave, (on_log.made, on_log.ts, nothing))
        on_step = _Step(None, None, on_dense, self.stepper.unrecord(on_log.events, step.event))  # type: ignore[arg-type]
        return on_log._replace(ts=on_ts, made=made), on_step


def follow(
    stepper: Stepper, y: Point, status: Int[Array, ""], ts: Array, observe: Callable[[Array, Point], tuple[Any, Array]]
) -> tuple[Any, Point, Any, Int[Array, ""]]:
    """What `observe(t, y)` keeps at each of the flow's times `ts`; the last point; the events; and the status."""
    segments = math.ceil(len(ts) / max(min(_MOST_SAVES, _MOST_NUMBERS // len(y)), 2))
    length, eps = math.ceil(len(ts) / segments), jnp.finfo(ts.dtype).eps

    def segment(carry: Any, ts: Array) -> Any:
        current, events, _, seen = carry
        # Even a path of no length takes a step, which gives the derivatives in its times.
        least = current.position * (1 + 4 * eps) + jnp.where(ts[-1] > 0, 0, eps**2)
        loop = _Segment(stepper, *jax.lax.stop_gradient((current.position, jnp.maximum(ts[-1], least))), segments == 1)
        log = _Log(ts, jax.lax.empty((length, len(y)), y.dtype), jnp.int32(0), ts[0], events)
        current, log = loop.run(current, log, stepper.mode == Mode.REVERSE)

        def save(seen: Array, pair: tuple[Array, Point]) -> tuple[Array, Any]:
            kept, status = observe(pair[0], jnp.where(current.status == Status.OK, pair[1], 0))
            return earliest(seen, status), kept

        seen, kept = jax.lax.scan(save, seen, (ts, log.points))
        return (current, log.events, jnp.where(current.status == Status.OK, log.points[-1], 0), seen), kept

    first = *stepper.begin(y, status), y, jnp.int32(0)
    if segments == 1:
        (current, events, last, seen), kept = segment(first, ts)
    else:
        padded = jnp.pad(ts, (0, segments * length - len(ts)), "edge").reshape(segments, length)
        (current, events, last, seen), kept = jax.lax.scan(segment, first, padded)
        kept = jax.tree.map(lambda series: jax.lax.collapse(series, 0, 2)[: len(ts)], kept)
    return kept, stepper.flow.settle(last), events, first_failure(current.status, seen)
