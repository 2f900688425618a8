"""A function of one run as a jaxpr in a chosen precision, and its derivatives as further such programs."""

import abc
import contextlib
import dataclasses
import enum
import functools
import gc
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmal.backend.compiler.operations import PROGRESS
from jaxmal.core.axes import Shape, broadcast_batch
from jaxmal.core.dataflow import equations_within
from jaxmal.core.derivatives import by_forward_mode
from jaxmal.core.fingerprints import in_full_precision

Types = tuple[jax.ShapeDtypeStruct, ...]
# So many are remembered, with their compiled code.
MOST_PROGRAMS = 128
# The name of the primitive that runs one.
BATCH = "jaxmal_batch"


class Mode(enum.Enum):
    """How a job is about to be differentiated."""

    PLAIN = enum.auto()
    FORWARD = enum.auto()
    REVERSE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Job(abc.ABC):
    """A function of one run's inputs. Its fields are its options, so equal jobs share their compiled code.

    Floats are converted to `dtype` on the way in, and are narrowed to JAX's current precision on the way out.
    """

    dtype: np.dtype = dataclasses.field(default=np.dtype(np.float64), kw_only=True)

    # What the progress bar counts.
    unit: ClassVar[str] = "run"
    # Whether it comes in batches of many sizes, for which one kernel takes less time than the best for each.
    one_kernel: ClassVar[bool] = False
    # Whether the time to compile counts for more than the time to run.
    compact: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, inputs: Any, mode: Mode) -> tuple[Any, Int[Array, ""]]:
        """The results, and a status that is 0 if all went well. Otherwise its floats become NaN, derivatives too."""

    def report(self, status: Int[np.ndarray, "*batch"]) -> None:
        """Raise, for statuses that are not all 0."""
        raise NotImplementedError

    def check_derivative(self, first: bool) -> None:  # noqa: B027
        """Raise if there is no first derivative, or no higher one."""


def before(done: Any, total: Any) -> Bool[Array, ""]:
    """`done < total`. In a loop's condition it also moves the progress bar."""
    with jax.named_scope(PROGRESS):
        return jax.lax.lt(done, jnp.asarray(total, done.dtype))


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Tracing and emitting code make so many short-lived objects that Python would go through all of JAX's as well."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def chosen(mask: Sequence[bool], items: Any) -> list[Any]:
    return [item for item, kept in zip(items, mask, strict=True) if kept]


def merged(mask: Sequence[bool], new: Any, others: Any) -> list[Any]:
    """`others`, with the next of `new` wherever the mask is true."""
    remaining = iter(new)
    return [next(remaining) if replaced else other for replaced, other in zip(mask, others, strict=True)]


def _is_real(typed: Any) -> bool:
    return bool(jnp.issubdtype(typed.dtype, jnp.floating))


@dataclasses.dataclass(eq=False)
class Program:
    """`function(leaves, mode)` gives a list of arrays, of which the last is the status."""

    job: Job
    function: Callable[[list[Array], Mode], list[Array]]
    inputs: Types
    x64: bool  # The caller's setting.
    name: str
    # A derivative knows these without being traced.
    known_outputs: Types | None = None
    # A tangent's program keeps what it is the tangent of, and in which inputs.
    origin: "tuple[Program, tuple[bool, ...]] | None" = None
    # Of the job's results, once they have been traced.
    structure: Any = None
    # Derivatives and compiled code, which are dropped with the program.
    cache: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return self.name

    @property
    def has_float64(self) -> bool:
        return self.x64 or self.job.dtype == np.float64

    @functools.cached_property
    def jaxpr(self) -> Any:
        def converted(leaves: Sequence[Array], x64: bool) -> list[Array]:
            with jax.enable_x64(x64):
                types = [jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in leaves]
            return [jax.lax.convert_element_type(leaf, dtype) for leaf, dtype in zip(leaves, types, strict=True)]

        def run(*leaves: Array) -> list[Array]:
            x64 = self.job.dtype == np.float64
            given = converted([leaf.astype(self.job.dtype) if _is_real(leaf) else leaf for leaf in leaves], x64)
            with jax.enable_x64(x64):
                results = list(map(jnp.asarray, self.function(given, Mode.PLAIN)))
                results = [jnp.where(results[-1] == 0, each, np.nan) if _is_real(each) else each for each in results]
            if self.known_outputs is None:
                return converted(results, self.x64)
            return [result.astype(known.dtype) for result, known in zip(results, self.known_outputs, strict=True)]

        with jax.enable_x64(self.has_float64), jax.disable_jit(False), in_full_precision(), without_collections():
            return jax.make_jaxpr(run)(*self.inputs)

    @functools.cached_property
    def outputs(self) -> Types:
        return self.known_outputs or tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in self.jaxpr.out_avals)

    @functools.cached_property
    def widest_batch(self) -> int:
        """The most runs in a batch within one of its own, such as a sweep's."""
        inner = [each.params["shapes"] for each in equations_within(self.jaxpr.jaxpr) if each.primitive.name == BATCH]
        return max((math.prod(broadcast_batch(list(shapes))) for shapes in inner), default=1)

    def results(self, batch: Shape) -> Types:
        return tuple(jax.ShapeDtypeStruct(batch + each.shape, each.dtype) for each in self.outputs)

    @property
    def real_outputs(self) -> tuple[bool, ...]:
        return tuple(map(_is_real, self.outputs))

    def _in(self, varied: Sequence[bool], wanted: Sequence[bool], leaves: list[Array], mode: Mode) -> Any:
        """Some outputs as a function of some inputs, with the status beside them."""

        def function(*given: Array) -> tuple[list[Array], Array]:
            results = self.function(merged(varied, given, leaves[: len(varied)]), mode)
            return chosen(wanted, results), results[-1]

        return function

    def _derived(self, key: Any, function: Any, seeds: list[Any], outputs: list[Any], origin: Any = None) -> "Program":
        inputs, known = (*self.inputs, *seeds), (*outputs, self.outputs[-1])
        program = Program(self.job, function, inputs, self.x64, f"{key[0]} of {self.name}", known, origin)
        return self.cache.setdefault(key, program)

    def tangent(self, varied: tuple[bool, ...]) -> "Program":
        """From the inputs and the tangents of the `varied` ones, the tangents of the real outputs."""

        def push(leaves: list[Array], _: Mode) -> list[Array]:
            function = self._in(varied, self.real_outputs, leaves, Mode.FORWARD)
            point, tangents = chosen(varied, leaves[: len(varied)]), leaves[len(varied) :]
            _, changes, status = jax.jvp(function, point, tangents, has_aux=True)
            return [*changes, status]

        outputs = chosen(self.real_outputs, self.outputs)
        return self._derived(("tangent", varied), push, chosen(varied, self.inputs), outputs, (self, varied))

    def gradient(self, varied: tuple[bool, ...], wanted: tuple[bool, ...]) -> "Program":
        """From the inputs and the cotangents of the `wanted` outputs, the cotangents of the `varied` inputs."""

        def pull(leaves: list[Array], _: Mode) -> list[Array]:
            function = self._in(varied, wanted, leaves, Mode.REVERSE)
            # A derivative has loops that reverse mode cannot go through.
            vjp: Any = jax.vjp if self.known_outputs is None else by_forward_mode
            results, back, status = vjp(function, *chosen(varied, leaves[: len(varied)]), has_aux=True)
            return [*back([c.astype(r.dtype) for c, r in zip(leaves[len(varied) :], results, strict=True)]), status]

        return self._derived(
            ("gradient", varied, wanted), pull, chosen(wanted, self.outputs), chosen(varied, self.inputs)
        )


@functools.lru_cache(MOST_PROGRAMS)
def program_for(job: Job, structure: Any, inputs: tuple[Any, ...], x64: bool) -> Program:
    """`inputs` are the pairs (shape, dtype) of one run's leaves."""

    def function(leaves: list[Array], mode: Mode) -> list[Array]:
        results, status = job(structure.unflatten(leaves), mode)
        outputs, program.structure = jax.tree.flatten((results, status == 0))
        return [*outputs, status]

    types = tuple(jax.ShapeDtypeStruct(*pair) for pair in inputs)
    program = Program(job, function, types, x64, type(job).__name__.strip("_"))
    return program
