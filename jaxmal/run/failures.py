"""Why a run failed, and how the user hears of it."""

import dataclasses
import enum
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxmal.backend import Job


class RunError(RuntimeError):
    """A run failed. Under `jit`, JAX wraps the message in an error of its own.

    Examples:
        >>> print(issubclass(jm.RunError, RuntimeError))
        True
    """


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
    BAD_FORCE = 13
    NO_KEY = 14
    UNDERFLOW = 15
    REDUCIBLE = 16
    TOO_WIDE = 17
    NO_LONG_RUN = 18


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
    Status.BAD_FORCE: "a forced action is not a legal one",
    Status.NO_KEY: "it leaves its first state, a choice or a move to chance, which needs key=",
    Status.UNDERFLOW: "its long run depends on chances of fixation below 1e-300; lower the selection or the size",
    Status.REDUCIBLE: "its chain has several closed classes of states, so runs part for good and have no one spread",
    Status.TOO_WIDE: "its predicted spread is too wide for probabilities, as where runs part at an unstable point",
    Status.NO_LONG_RUN: "its input is invalid, or its chain is too hard; call it outside jit and sweep to see why",
    Status.NO_REST_POINT: "no rest point was found from its guess; try a closer one, or rest_points",
    Status.NO_BOUNDARY: "the search for its nearest boundary did not converge",
    Status.NO_DERIVATIVE: "its path has no derivative: it starts on a tie of Q-values, or meets two ties at once",
}


def first_failure(*checks: Int[Array, "..."] | tuple[Any, Status]) -> Int[Array, "..."]:
    """The first that is not OK. Each is a status, or a condition and the status for when it is false."""
    result = jnp.int32(Status.OK)
    for check in reversed(checks):
        holds, status = check if isinstance(check, tuple) else (check == Status.OK, check)
        result = jnp.where(holds, result, jnp.asarray(status, jnp.int32))
    return result


def earliest(first: Int[Array, ""], second: Int[Array, ""]) -> Int[Array, ""]:
    """The more basic of two failures, if there is any."""
    return jnp.where((first == Status.OK) | ((second != Status.OK) & (second < first)), second, first)


def explanation(status: Int[np.ndarray, "*batch"]) -> str:
    index = tuple(np.argwhere(status)[0].tolist())
    which = f"{np.count_nonzero(status)} of {status.size} runs failed. Run {list(index)}" if index else "The run"
    return f"{which} failed because {_REASONS[Status(status[index])]}."


@dataclasses.dataclass(frozen=True)
class Run(Job):
    """A job whose status is a `Status`."""

    # Whether its public function takes `throw=`.
    has_throw: ClassVar[bool] = False

    def report(self, status: Int[np.ndarray, "*batch"]) -> None:
        raise RunError(explanation(status) + " With throw=False a failed run has NaN values instead." * self.has_throw)


@dataclasses.dataclass(frozen=True)
class Sampled(Run):
    has_throw: ClassVar[bool] = True

    def check_derivative(self, first: bool) -> None:
        raise TypeError(
            "simulate has no derivative, because it would leave out the effect on the sampled choices. "
            "Differentiate dynamics.MeanField(learner) under solve or iterate instead."
        )
