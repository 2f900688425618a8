"""Why a run failed, and how the user hears of it."""

import enum
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxmal.core.checks import fail_unless, in_sweep, is_traced


class RunError(RuntimeError):
    """A run failed. Under `jit`, JAX wraps the message in an error of its own."""


class Status(enum.IntEnum):
    OK = 0
    BAD_GAME = 1
    BAD_RULE = 2
    BAD_START = 3
    BAD_TIMES = 4
    NOT_FINITE = 5
    OFF_SIMPLEX = 6
    TOO_MANY_STEPS = 7
    TOO_MANY_SWITCHES = 8
    NO_DERIVATIVE = 9
    BAD_PLAY = 10
    NO_REST_POINT = 11
    NO_BOUNDARY = 12


_REASONS = {
    Status.BAD_GAME: "its game has a value that is not finite, or probabilities that are not a distribution",
    Status.BAD_RULE: "a parameter or schedule of its rule is out of range, or the rule cannot play its game",
    Status.BAD_START: "its start is not finite, or is not a distribution over the legal actions",
    Status.BAD_TIMES: "its times are not finite and in order",
    Status.NOT_FINITE: "its values stopped being finite, or changed faster than time can be resolved",
    Status.OFF_SIMPLEX: "its policy left the simplex of legal actions",
    Status.TOO_MANY_STEPS: "it needs more than max_steps steps; raise max_steps, or shorten the horizon",
    Status.TOO_MANY_SWITCHES: "it changed cell more than max_switches times; raise PiecewiseReplicator's max_switches",
    Status.BAD_PLAY: "an observed action or state is not an index of its game",
    Status.NO_REST_POINT: "no rest point was found from its guess; try a closer one, or rest_points",
    Status.NO_BOUNDARY: "the search for its nearest boundary did not converge",
    Status.NO_DERIVATIVE: "its path has no derivative: it starts on a tie of Q-values, or meets two ties at once",
}


def first_failure(*checks: tuple[Any, Any]) -> Int[Array, "..."]:
    """The status of the first pair (condition, status) whose condition is false."""
    result = jnp.int32(Status.OK)
    for holds, status in reversed(checks):
        result = jnp.where(holds, result, jnp.asarray(status, jnp.int32))
    return result


def then(status: Int[Array, "..."], *checks: tuple[Any, Any]) -> Int[Array, "..."]:
    """An earlier failure, or else the first among `checks`."""
    return first_failure((status == Status.OK, status), *checks)


def spoil(tree: Any, status: Int[Array, "*batch"]) -> Any:
    """Make every number of a failed run NaN, and its derivatives too."""

    def one(leaf: Any) -> Any:
        if not eqx.is_inexact_array(leaf):
            return leaf
        return leaf * jnp.where(status == Status.OK, 1, jnp.nan).reshape(
            status.shape + (1,) * (leaf.ndim - status.ndim)
        )

    return jax.tree.map(one, tree)


def _report(status: Any) -> Any:
    status = np.asarray(status)
    if status.any():
        index = tuple(np.argwhere(status)[0].tolist())
        which = f"{np.count_nonzero(status)} of {status.size} runs failed. Run {list(index)}" if index else "The run"
        raise RunError(
            f"{which} failed because {_REASONS[Status(status[index])]}. "
            "With throw=False a failed run has NaN values and ok=False instead."
        )
    return status


@jax.custom_batching.custom_vmap
def _reported(status: Int[Array, "..."]) -> Int[Array, "..."]:
    shape = jax.ShapeDtypeStruct(status.shape, status.dtype)
    return jax.lax.cond(status.any(), lambda: jax.pure_callback(_report, shape, status), lambda: status)


@_reported.def_vmap
def _report_whole_batch(_size: int, _batched: Any, status: Array) -> tuple[Array, bool]:
    return (_reported(status) if is_traced(status) else jnp.asarray(_report(status))), True


def deliver(outcome: tuple[Any, Int[Array, "*batch"]], throw: bool = True) -> Any:
    """The results of a pair (results, status), after raising for any failed run if asked to."""
    results, status = outcome
    if throw and in_sweep():
        results = fail_unless(status == Status.OK, results, "A run failed.")
    elif throw and not is_traced(status):
        _report(status)
    elif throw:
        # The results depend on the report, so that the compiler keeps it.
        status = _reported(status)
        results = jax.tree.map(lambda leaf: jnp.where(status.any(), jnp.zeros_like(leaf), leaf), results)
    return results
