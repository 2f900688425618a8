"""Adaptive steps along a smooth flow.

A run that is differentiated also carries a probe: a perturbation that the flow transports, whose error counts too.
Without it a path at rest would take huge steps, which are exact for the path but useless for its derivative.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxmal.backend import Mode
from jaxmal.core.axes import record
from jaxmal.core.tables import where
from jaxmal.run.failures import Status, then
from jaxmal.run.ode import runge_kutta
from jaxmal.run.ode.flow import Flow, Point
from jaxmal.run.ode.paths import Stepper, Walk
from jaxmal.run.ode.turns import first_turn, has_turns, next_turn

# The probe's tolerance is this many times the path's. It is fed a little on each step, so that no mode dies out in it.
_PROBE_SLACK, _PROBE_FEED = 100, 1e-12


class Control(NamedTuple):
    size: Array  # Of the next step.
    solver_state: Any
    probe: tuple[Point, Point] | None  # And its slope.
    turn: Array | None  # Of a schedule.


class Trial(NamedTuple):
    """A step that is yet to be judged."""

    end: Array
    y: Point
    control: Control
    dense: Any
    error: Array  # In units of the tolerance.
    forced: Array  # Whether time cannot be resolved any further.


def _generic(size: int) -> Point:
    return jnp.asarray(np.random.default_rng(0).uniform(-1, 1, size), float)


def _with_probe(flow: Flow, t: Array, both: tuple[Point, Point]) -> tuple[Point, Point]:
    slope, change = jax.jvp(lambda y: flow.field(t, y), both[:1], both[1:])
    return slope, jax.lax.stop_gradient(change)


@record
@dataclasses.dataclass(frozen=True)
class Smooth(Stepper):
    solver: Any = dataclasses.field(metadata={"static": True})

    def begin(self, y: Point, status: Int[Array, ""]) -> tuple[Walk, Any]:
        return Walk(jnp.zeros(()), y, jnp.int32(0), status, self.first_control(self.flow, y)), None

    def first_control(self, flow: Flow, y: Point) -> Control:
        zero, probe = jnp.zeros(()), None
        if not runge_kutta.is_explicit(self.solver):
            state, slope = runge_kutta.begin(self.solver, flow.field, zero, y), flow.field(zero, y)
        elif self.mode == Mode.PLAIN:
            state = slope = flow.field(zero, y)
        else:
            state, probe = self.probed(flow, zero, y, _generic(len(y)))
            slope = state
        # What a method of order 4 allows, if the speed gives the problem's time scale.
        size = (flow.limits.rtol + flow.limits.atol) ** 0.2 / jnp.nan_to_num(abs(slope).max(), posinf=0.0)
        turn = first_turn(flow, self.span) if has_turns(flow) else None
        return Control(jax.lax.stop_gradient(size), state, probe, turn)

    @staticmethod
    def probed(flow: Flow, t: Array, y: Point, probe: Point) -> tuple[Point, tuple[Point, Point]]:
        """The slope, and the probe with its own."""
        slope, change = _with_probe(flow, t, (y, probe))
        return slope, (probe, change)

    def attempt(self, walk: Walk, until: Array, after: Walk | None) -> tuple[Walk, Any, Any]:
        trial = self.trial(self.flow, walk, walk.own, until, after)
        moved, control = self.judged(walk, walk.own, trial, trial.error <= 1 if after is None else True)
        return moved._replace(own=control), trial.dense, None

    def interpolate(self, dense: Any, fraction: Array) -> Point:
        return runge_kutta.interpolate(self.solver, dense, fraction)

    def trial(self, flow: Flow, walk: Walk, control: Control, until: Array, after: Walk | None) -> Trial:
        t, eps = jax.lax.stop_gradient(walk.position), jnp.finfo(walk.y.dtype).eps
        smallest = 4 * eps * t + eps**3 * until
        if control.turn is not None and after is None:
            control = control._replace(turn=next_turn(flow, walk.y, control.turn, t, self.span))
            until = jnp.minimum(until, flow.direction * (control.turn - flow.origin))
        end = jnp.minimum(t + jnp.maximum(control.size, smallest), until) if after is None else after.position
        end = jax.lax.stop_gradient(end)
        if control.probe is None or after is not None:
            solver = runge_kutta.with_tolerances(self.solver, *jax.lax.stop_gradient(flow.limits[:2]))
            y, estimate, dense, state = runge_kutta.step(solver, flow.field, t, end, walk.y, control.solver_state)
            error = flow.error(walk.y, y, estimate)
            return Trial(
                end, flow.settle(y), control._replace(solver_state=state), dense, error, end - t <= 2 * smallest
            )

        field = functools.partial(_with_probe, flow)
        start, slopes = (walk.y, control.probe[0]), (control.solver_state, control.probe[1])
        (y, probe), estimates, dense, slopes = runge_kutta.step(self.solver, field, t, end, start, slopes)
        size = jnp.maximum(abs(probe).max(), 1)
        strain = abs(estimates[1]).max() / (
            size * jnp.minimum(_PROBE_SLACK * (flow.limits.rtol + flow.limits.atol), 1e-2)
        )
        # Where the field has no derivative, the probe starts afresh.
        renewed = where(
            jnp.isnan(strain),
            (jnp.zeros_like(y),) * 2,
            (probe / size + _PROBE_FEED * _generic(len(y)), slopes[1] / size),
        )
        control = control._replace(solver_state=slopes[0], probe=jax.lax.stop_gradient(renewed))
        error = jax.lax.stop_gradient(jnp.fmax(flow.error(walk.y, y, estimates[0]), strain))
        return Trial(
            end,
            flow.settle(y),
            control,
            {name: both[0] for name, both in dense.items()},
            error,
            end - t <= 2 * smallest,
        )

    def judged(self, walk: Walk, control: Control, trial: Trial, keep: Any) -> tuple[Walk, Control]:
        """After keeping or rejecting a trial."""
        taken = jax.lax.stop_gradient(trial.end - walk.position)
        factor = 0.9 * jnp.exp(jnp.log(trial.error) * (-1 / runge_kutta.error_order(self.solver)))
        size = taken * jnp.clip(factor, 0.2, 10.0)
        # A step that was cut short says nothing against a longer one.
        size = jnp.where((trial.error <= 1) & (taken < control.size / 2), jnp.maximum(size, control.size), size)
        position, y, control = where(keep, trial[:3], (walk.position, walk.y, control))
        status = then(walk.status, ((trial.error <= 1) | ~trial.forced, Status.NOT_FINITE))
        return walk._replace(position=position, y=y, status=status), control._replace(
            size=size, turn=trial.control.turn
        )
