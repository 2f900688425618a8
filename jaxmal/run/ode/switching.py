"""Piecewise dynamics: a run steps with its games held, and lands on every boundary that it meets."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmal.backend import Mode
from jaxmal.core.axes import pytree, replace
from jaxmal.core.derivatives import variation
from jaxmal.core.tables import row, where, with_row
from jaxmal.dynamics.piecewise import Held, PiecewiseReplicator
from jaxmal.games.play import Play
from jaxmal.games.replies import Pattern, Tables, best_replies, equilibria_of, margins_of
from jaxmal.run.failures import Status, first_failure
from jaxmal.run.ode import runge_kutta
from jaxmal.run.ode.flow import Flow, Point
from jaxmal.run.ode.paths import SolverState
from jaxmal.run.ode.smooth import Control, Smooth
from jaxmal.run.trajectory import Switches

# No probability moves further in one step, so that the margins are close to linear within it.
_LONGEST_MOVE = 0.05


class _Regime(NamedTuple):
    pattern: Pattern
    held: tuple[Held | None, ...]


class _Own(NamedTuple):
    control: Control
    regime: _Regime
    margins: Float[Array, " margins"]
    policy: Float[Array, " probabilities"]
    reach: Array  # The time to the nearest boundary, by the last step's slopes.
    switches: Int[Array, ""]


class _Event(NamedTuple):
    first: Int[Array, ""]  # Its place in the log.
    time: Array
    before: Bool[Array, "states *actions"]
    after: Bool[Array, "states *actions"]

    @property
    def changed(self) -> Bool[Array, " states"]:
        return (self.before != self.after).reshape(len(self.before), -1).any(-1)


@pytree
@dataclasses.dataclass(frozen=True)
class Switching(Smooth):
    max_switches: int = dataclasses.field(metadata={"static": True})

    def begin(self, y: Point, status: Int[Array, ""]) -> tuple[SolverState, Any]:
        tables, policy = self._state_games(jnp.zeros(()), y)
        regime, room = self._regime(tables), self.max_switches
        margins, control = (
            margins_of(self.flow.system.game, tables, regime.pattern),
            self.first_control(self._holding(regime), y),
        )
        own = _Own(control, regime, *jax.lax.stop_gradient((margins, policy)), jnp.full((), jnp.inf), jnp.int32(0))
        masks = jnp.zeros((room, *regime.pattern[0].shape[1:]), bool)
        log = Switches(jnp.int32(0), jnp.full(room, jnp.nan), jnp.full(room, -1, jnp.int32), masks, masks)
        return SolverState(jnp.zeros(()), y, jnp.int32(0), status, own), log

    def _state_games(self, t: Array, y: Point) -> tuple[Tables, Array]:
        """Also all probabilities."""
        system = self.flow.system.at(self.flow.time(t))
        policy = system.policy(self.flow.memories(y))
        return Play(system.game, policy).state_games, jnp.concatenate([x.ravel() for x in policy])

    def _regime(self, tables: Tables) -> _Regime:
        game, rules = self.flow.system.game, self.flow.system.rules
        pattern = best_replies(game, tables)
        means = [rule.means if isinstance(rule, PiecewiseReplicator) else None for rule in rules]
        return _Regime(
            pattern, tuple(None if each is None else each.of(game, pattern, k) for k, each in enumerate(means))
        )

    def _holding(self, regime: _Regime) -> Flow:
        pairs = zip(self.flow.system.rules, regime.held, strict=True)
        rules = (rule if held is None else replace(rule, held=held) for rule, held in pairs)
        return dataclasses.replace(self.flow, system=self.flow.system.with_rules(rules))

    def attempt(self, current: SolverState, until: Array, after: SolverState | None) -> tuple[SolverState, Any, Any]:
        """Boundaries are found by the secant method, with the step as the unknown."""
        own: _Own = current.own
        eps = jnp.finfo(current.y.dtype).eps
        limit = jnp.minimum(
            until, current.position + jnp.maximum(own.reach, 4 * eps * current.position + eps**3 * until)
        )
        trial = self.trial(self._holding(own.regime), current, own.control, limit, after)
        tables, policy = jax.lax.stop_gradient(self._state_games(*jax.lax.stop_gradient((trial.end, trial.y))))
        margins = jax.lax.stop_gradient(margins_of(self.flow.system.game, tables, own.regime.pattern))
        move = (abs(policy - own.policy).max() / _LONGEST_MOVE) ** runge_kutta.error_order(self.solver)
        trial = trial._replace(error=jnp.nan_to_num(jnp.maximum(trial.error, move), nan=jnp.inf))

        # A step may end this far beyond a boundary, and aims for half of that.
        depth = jax.lax.stop_gradient(jnp.maximum(self.flow.limits.rtol / 100, 32 * eps))
        accurate, taken, fall = (
            trial.error <= 1,
            jax.lax.stop_gradient(trial.end - current.position),
            own.margins - margins,
        )
        keep = accurate & ((margins.min() >= -depth) | trial.forced) if after is None else jnp.array(True)
        reach = taken * (jnp.where(fall > 0, (own.margins + depth / 2) / fall, jnp.inf).min() - keep)
        moved, control = self.judged(current, own.control, trial, keep)
        margins, policy = where(keep, (margins, policy), (own.margins, own.policy))
        moved = moved._replace(
            own=own._replace(
                control=control,
                margins=margins,
                policy=policy,
                reach=jnp.where(accurate & (taken > 0), reach, own.reach),
            )
        )

        if after is None:
            crossed = keep & (taken > 0) & (margins.min() < 0)
        else:
            crossed = (jnp.stack(after.own.regime.pattern) != jnp.stack(own.regime.pattern)).any()

        def switch(current: SolverState) -> tuple[SolverState, Array]:
            regime = self._regime(tables) if after is None else after.own.regime
            return self._switch(current, regime, tables, self.mode == Mode.FORWARD or after is not None)

        moved, delay = jax.lax.cond(crossed, switch, lambda current: (current, jnp.zeros(())), moved)
        cells = (equilibria_of(each.regime.pattern) for each in (own, moved.own))
        event = _Event(own.switches, self.flow.time(trial.end) + delay, *cells)
        switches = own.switches + event.changed.sum(dtype=jnp.int32)
        status = first_failure(moved.status, (switches <= self.max_switches, Status.TOO_MANY_SWITCHES))
        return moved._replace(status=status, own=moved.own._replace(switches=switches)), trial.dense, event

    def _switch(
        self, current: SolverState, new: _Regime, tables: Tables, differentiates: bool
    ) -> tuple[SolverState, Array]:
        """Also a zero with the derivative of the switch's time."""
        t, y, old, game, delay = current.position, current.y, current.own.regime, self.flow.system.game, jnp.zeros(())
        if differentiates:
            before, after = (self._holding(each).field(t, y) for each in (old, new))
            values, rates = jax.jvp(
                lambda y: margins_of(game, self._state_games(t, y)[0], old.pattern), (y,), (before,)
            )
            nearest = values.argmin()
            delay = -variation(values[nearest]) / jax.lax.stop_gradient(rates[nearest])
            y += jax.lax.stop_gradient(before - after) * delay
        control = self.restarted(self._holding(new), t, y, current.own.control)
        margins = jax.lax.stop_gradient(margins_of(game, tables, new.pattern))
        own = current.own._replace(control=control, regime=new, margins=margins, reach=jnp.full((), jnp.inf))
        return current._replace(y=y, own=own), delay

    def record(self, log: Switches, event: _Event) -> Switches:
        def add(carry: tuple[Switches, Array]) -> tuple[Switches, Array]:
            log, left = carry
            state = left.argmax().astype(jnp.int32)
            entries = event.time, state, row(event.before, state), row(event.after, state)
            lists = (with_row(old, log.count, new) for old, new in zip(log[1:], entries, strict=True))
            return Switches(log.count + 1, *lists), left & (jnp.arange(len(left)) != state)

        return jax.lax.while_loop(lambda carry: carry[1].any(), add, (log, event.changed))[0]

    def unrecord(self, on_log: Switches, event: _Event) -> _Event:
        places = event.first + jnp.cumsum(event.changed) - 1
        return _Event(None, jnp.where(event.changed, on_log.ts[places], 0).sum(), None, None)  # type: ignore[arg-type]
