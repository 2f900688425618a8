"""Perturbations of a model's memory, measured in probabilities and not in their logarithms, so that faces are finite.

A rare action's perturbation is as small as its probability, and grows back with it. So each coordinate has a unit,
kept as a logarithm; otherwise rounding errors would grow back too, by the same huge factor.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxmal.analysis.coordinates import Chart
from jaxmal.analysis.roots import Vector
from jaxmal.core.arrays import Logits, expectation, is_logits
from jaxmal.core.derivatives import variation

Columns = Float[Array, "coordinates count"]
# The least share of its unit that a probability is taken to have, so that its logarithm's perturbation stays finite.
_LEAST = 1e-280


class Frame(NamedTuple):
    """Perturbations at the point `y` of a chart."""

    y: Vector
    columns: Columns
    log_units: Vector

    @property
    def units(self) -> Float[Array, "coordinates 1"]:
        return jnp.exp(self.log_units)[:, None]

    def probabilities(self, chart: Chart) -> Float[Array, "coordinates 1"]:
        """In the units, and 0 for memory that is no policy."""

        def of_logs(_: int, part: Logits, log: Array, log_units: Array) -> Array:
            log = jnp.where(part.weight > 0, log, -jnp.inf)
            return jnp.exp(jax.nn.log_softmax(log) - log_units)

        parts = map(chart.unravel, (self.y, self.log_units))
        return chart.by_part(of_logs, lambda _, _part, x, _units: x, lambda *_: 0.0, *parts)[:, None]

    def tangent(self, chart: Chart) -> "Frame":
        """Without what would leave a simplex, or move what is fixed."""

        def total(_: int, _part: Any, entries: Array) -> Array:
            return entries.sum(-1, keepdims=True)

        def totals(column: Vector) -> Vector:
            return chart.by_part(total, total, lambda *_: 0.0, chart.unravel(column))

        columns = jnp.where(chart.alive[:, None], self.columns, 0)
        return self._replace(columns=columns - self.probabilities(chart) * jax.vmap(totals, 1, 1)(self.units * columns))

    def pushed(self, chart: Chart) -> tuple["Frame", Vector]:
        """The columns' rates of change, or for a map the next frame. Also the growth of each logarithm."""
        in_logs, shares = chart.in_logs[:, None], jnp.maximum(self.probabilities(chart), _LEAST)

        def motion(y: Vector, shift: Vector) -> Vector:
            memories = chart.memories(y)
            policy = list(chart.policy(memories))
            for player, parts in enumerate(chart.unravel(shift)):
                for part in filter(is_logits, jax.tree.leaves(parts, is_leaf=is_logits)):
                    policy[player] = jax.lax.stop_gradient(policy[player]) + variation(part.log)
            return ravel_pytree(chart.system.motion(memories, 0.0, tuple(policy)))[0]

        def growth(_: int, part: Logits, log: Array, rate: Array) -> Array:
            if not chart.system.discrete:
                return rate - expectation(part._replace(log=log).policy, rate)
            log = jax.nn.log_softmax(jnp.where(part.weight > 0, log, -jnp.inf))
            return rate - jax.nn.logsumexp(log + rate, -1, keepdims=True)

        tangents = jnp.where(in_logs, self.columns / shares, self.columns), self.units * self.columns
        rates, changes = jax.vmap(lambda *pair: jax.jvp(motion, (self.y, 0 * self.y), pair), 1, (None, 1))(*tangents)
        changes = jnp.where(in_logs, shares * changes, changes)
        growths = chart.by_part(growth, lambda *_: 0.0, lambda *_: 0.0, *map(chart.unravel, (self.y, rates)))
        if chart.system.discrete:
            y = self.y + jnp.where(chart.in_logs, growths, rates)
            return Frame(y, self.columns + changes, self.log_units + growths).tangent(chart), growths
        return self._replace(columns=changes + growths[:, None] * self.columns).tangent(chart), growths


def policy_jacobian(chart: Chart) -> Float[Array, "coordinates coordinates"]:
    """Of the velocity at the chart's origin, or of a map's change in one step."""
    frame = Frame(chart.origin, jnp.eye(len(chart.origin)), 0 * chart.origin).tangent(chart)
    pushed = frame.pushed(chart)[0]
    return pushed.units * pushed.columns - chart.system.discrete * frame.columns
