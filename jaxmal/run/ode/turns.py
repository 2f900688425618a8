"""Where schedules change their course. An adaptive step has to end there, or it could pass over a pulse unawares."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxmal.learners.schedules import ExponentialDecay, LinearDecay, PowerDecay
from jaxmal.run.ode.flow import Flow, Point
from jaxmal.run.system import motion_at

# A course has changed when a schedule's slope has, by this share.
_CHANGE = 0.25
# A schedule is read at each whole step that `iterate` can count, and at least this often in a run.
_LAST_STEP, _LEAST_READINGS = 2.0**31, 1024


def has_turns(flow: Flow) -> bool:
    """The library's own schedules only rise or only fall, which a solver's error estimate cannot miss."""
    return flow.system.reads_time or not all(
        type(each) in (ExponentialDecay, LinearDecay, PowerDecay) for each in flow.system.schedules
    )


def _spacing(span: Array) -> Array:
    return 2.0 ** jnp.clip(jnp.floor(jnp.log2(span / _LEAST_READINGS)), -60, 0)


def first_turn(flow: Flow, span: Array) -> Array:
    """The last reading that is not after the start, in the user's time."""
    step = flow.direction * _spacing(span)
    return jax.lax.stop_gradient(jnp.floor(flow.origin / step) * step)


def next_turn(flow: Flow, y: Point, turn: Array, t: Array, span: Array) -> Array:
    """`turn` if that still lies ahead of `t`, and otherwise the next one."""
    flow, y, turn, t, span = jax.lax.stop_gradient((flow, y, turn, t, span))
    eps, spacing = jnp.finfo(t.dtype).eps, _spacing(span)

    def values(time: Array) -> Float[Array, " values"]:
        own = motion_at(flow.system, flow.memories(y), time) if flow.system.reads_time else None
        return ravel_pytree((flow.system.scheduled(time), own))[0]

    def following(time: Array) -> Array:
        share = jnp.where(abs(time) < _LAST_STEP, 2 * eps, 2.0**-20)
        return time + flow.direction * jnp.maximum(spacing, share * abs(time))

    def elapsed(time: Array) -> Array:
        return flow.direction * (time - flow.origin)

    def search(last: Array) -> Array:
        first = values(following(last))
        slope, scale = first - values(last), abs(values(flow.origin))

        def read(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            time, before, _ = carry
            now = values(following(time))
            noise = max(1e-12, 16 * eps) * jnp.maximum(abs(now), scale)
            steady = ~(abs(now - before - slope) > _CHANGE * abs(slope) + noise).any()
            return jnp.where(steady, following(time), time), now, steady

        return jax.lax.while_loop(
            lambda c: c[2] & (elapsed(c[0]) <= span), read, (following(last), first, jnp.array(True))
        )[0]

    return jax.lax.while_loop(lambda turn: elapsed(turn) <= t * (1 + 8 * eps), search, turn)
