"""Adaptive steps along a smooth flow.

A run that is differentiated also carries a probe: a perturbation that the flow transports, whose error counts too.
Without it a path at rest would take huge steps, which are exact for the path but useless for its derivative.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxmal.backend import Mode
from jaxmal.core.axes import pytree
from jaxmal.core.tables import where
from jaxmal.run.failures import Status, first_failure
from jaxmal.run.ode import runge_kutta
from jaxmal.run.ode.flow import Flow, Point
from jaxmal.run.ode.paths import SolverState, Stepper
from jaxmal.run.ode.turns import first_turn, has_turns, next_turn

# The probe's tolerance is this many times the path's. It is fed a little on each step, so that no mode dies out in it.
_PROBE_SLACK, _PROBE_FEED = 100, 1e-12


class Control(NamedTuple):
    # Of the next step. One of size 0 only finds the slope, so that the field is compiled in just one place.
    size: Array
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


@pytree
@dataclasses.dataclass(frozen=True)
class Smooth(Stepper):
    solver: Any = dataclasses.field(metadata={"static": True})

    def begin(self, y: Point, status: Int[Array, ""]) -> tuple[SolverState, Any]:
        return SolverState(jnp.zeros(()), y, jnp.int32(0), status, self.first_control(self.flow, y)), None

    def first_control(self, flow: Flow, y: Point) -> Control:
        zero, probed = jnp.zeros(()), self.mode != Mode.PLAIN and runge_kutta.is_explicit(self.solver)
        probe = (_generic(len(y)), jnp.zeros_like(y)) if probed else None
        turn = first_turn(flow, self.span) if has_turns(flow) else None
        return self.restarted(flow, zero, y, Control(zero, None, probe, turn))

    def restarted(self, flow: Flow, t: Array, y: Point, control: Control) -> Control:
        """For a field of which nothing is known yet."""
        if runge_kutta.is_explicit(self.solver):
            return control._replace(size=jnp.zeros(()), solver_state=jnp.zeros_like(y))
        state = runge_kutta.begin(self.solver, flow.field, t, y)
        return control._replace(size=self._first_size(flow.field(t, y)), solver_state=state)

    def _first_size(self, slope: Point) -> Array:
        """What a method of order 4 allows, if the speed gives the problem's time scale."""
        rtol, atol, _ = self.flow.limits
        return jax.lax.stop_gradient((rtol + atol) ** 0.2 / jnp.nan_to_num(abs(slope).max()))

    def attempt(self, current: SolverState, until: Array, after: SolverState | None) -> tuple[SolverState, Any, Any]:
        trial = self.trial(self.flow, current, current.own, until, after)
        moved, control = self.judged(current, current.own, trial, trial.error <= 1 if after is None else True)
        return moved._replace(own=control), trial.dense, None

    def interpolate(self, dense: Any, fraction: Array) -> Point:
        return runge_kutta.interpolate(self.solver, dense, fraction)

    def trial(
        self, flow: Flow, current: SolverState, control: Control, until: Array, after: SolverState | None
    ) -> Trial:
        t, eps = jax.lax.stop_gradient(current.position), jnp.finfo(current.y.dtype).eps
        smallest, state = 4 * eps * t + eps**3 * until, control.solver_state
        if after is not None:
            end, state = after.position, None if runge_kutta.is_explicit(self.solver) else state
        else:
            if control.turn is not None:
                turn = next_turn(flow, current.y, control.turn, t, self.span)
                control, until = control._replace(turn=turn), jnp.minimum(until, flow.direction * (turn - flow.origin))
            end = jnp.where(control.size > 0, jnp.minimum(t + jnp.maximum(control.size, smallest), until), t)
        end = jax.lax.stop_gradient(end)
        if control.probe is None or after is not None:
            solver = runge_kutta.with_tolerances(self.solver, *jax.lax.stop_gradient(flow.limits[:2]))
            y, estimate, dense, state = runge_kutta.step(solver, flow.field, t, end, current.y, state)
            control, strain = control._replace(solver_state=state), jnp.zeros(())
        else:
            y, estimate, dense, control, strain = self._with_probe(flow, t, end, current.y, control)
        error = jnp.fmax(flow.error(current.y, y, estimate), strain)
        return Trial(end, flow.settle(y), control, dense, error, end - t <= 2 * smallest)

    def _with_probe(self, flow: Flow, t0: Array, t1: Array, y: Point, control: Control) -> tuple[Any, ...]:
        """A step's point, error estimate, dense output and control, and the probe's error in units of its tolerance."""

        def field(t: Array, both: tuple[Point, Point]) -> tuple[Point, Point]:
            slope, change = jax.jvp(lambda y: flow.field(t, y), both[:1], both[1:])
            return slope, jax.lax.stop_gradient(change)

        assert control.probe
        start, slopes = (y, control.probe[0]), (control.solver_state, control.probe[1])
        (y, probe), estimates, dense, slopes = runge_kutta.step(self.solver, field, t0, t1, start, slopes)
        size, tolerance = jnp.maximum(abs(probe).max(), 1), _PROBE_SLACK * (flow.limits.rtol + flow.limits.atol)
        strain = jax.lax.stop_gradient(abs(estimates[1]).max() / (size * jnp.minimum(tolerance, 1e-2)))
        renewed = probe / size + _PROBE_FEED * _generic(len(y)), slopes[1] / size
        # Where the field has no derivative, the probe starts afresh.
        renewed = jax.lax.stop_gradient(where(jnp.isnan(strain), (jnp.zeros_like(y),) * 2, renewed))
        dense = {name: both[0] for name, both in dense.items()}
        return y, estimates[0], dense, control._replace(solver_state=slopes[0], probe=renewed), strain

    def judged(self, current: SolverState, control: Control, trial: Trial, keep: Any) -> tuple[SolverState, Control]:
        """After keeping or rejecting a trial."""
        taken = jax.lax.stop_gradient(trial.end - current.position)
        factor = 0.9 * jnp.exp(jnp.log(trial.error) * (-1 / runge_kutta.error_order(self.solver)))
        size = taken * jnp.clip(factor, 0.2, 10.0)
        # A step that was cut short says nothing against a longer one.
        size = jnp.where((trial.error <= 1) & (taken < control.size / 2), jnp.maximum(size, control.size), size)
        if runge_kutta.is_explicit(self.solver):
            size = jnp.where(taken > 0, size, self._first_size(trial.control.solver_state))
        position, y, control = where(keep, trial[:3], (current.position, current.y, control))
        status = first_failure(current.status, ((trial.error <= 1) | ~trial.forced, Status.NOT_FINITE))
        control = control._replace(size=size, turn=trial.control.turn)
        return current._replace(position=position, y=y, status=status), control
