"""Going on with runs for a while, to see where they lead."""

import functools
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmal.analysis.coordinates import Chart
from jaxmal.backend import before
from jaxmal.core.axes import overlay, replace
from jaxmal.run.failures import first_failure
from jaxmal.run.iterate import next_memories
from jaxmal.run.ode.flow import Limits
from jaxmal.run.ode.rosenbrock import Rosenbrock
from jaxmal.run.saving import Problem
from jaxmal.run.solve import integrate
from jaxmal.run.system import Memories, System


class Reached(NamedTuple):
    memories: Memories
    policy: Any
    observed: Any  # Q-values, or else policies.
    status: Any


def anchor(system: System, start: Any) -> tuple[Memories, Array]:
    """The memories that each player's policy or Q-values stand for, and their coordinates."""
    chart = Chart.around(system, start)
    return chart.anchor, chart.origin


def stretch(system: System, length: Array, limits: Limits, memories: Memories, solver: Any = None) -> Reached:
    """For a time, or a number of a map's steps."""
    if system.discrete:
        _, memories = jax.lax.while_loop(
            lambda now: before(now[0], length),
            lambda now: (now[0] + 1, next_memories(system, now[1], now[0])),
            (jnp.zeros(()), memories),
        )
        status = jnp.int32(0)
    else:
        memories, status = integrate(
            replace(system, for_jacobians=solver is Rosenbrock), memories, length, limits, solver
        )
    now, sound = system.at(0.0), Problem(system, None, None, None).observe(memories, length)[1]
    policy = tuple(jnp.maximum(x, 0) for x in now.policy(memories))
    return Reached(memories, policy, overlay(now.q(memories), policy), first_failure(status, sound))


stiff_stretch = functools.partial(stretch, solver=Rosenbrock)
high_order_stretch = functools.partial(stretch, solver=diffrax.Dopri8())
