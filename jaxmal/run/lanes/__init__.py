"""Evaluate a function of one run for a block of runs, each in its own SIMD lane.

It means the same as `vmap` with the runs on the last axis. But a small function is re-evaluated as scalar arithmetic on
contiguous vectors, and a larger one as arrays whose last axis stays the runs. Its derivatives are evaluated likewise.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxmal.core.axes import flatten
from jaxmal.run.lanes.translation import evaluate
from jaxmal.run.lanes.wholes import Axis, shape_of_one_run


@dataclasses.dataclass(frozen=True)
class _Program:
    """A function of one run, and the axis on which each of its arguments and results holds the runs."""

    jaxpr: ClosedJaxpr
    axes: tuple[Axis, ...]
    result_axes: tuple[Axis, ...]
    size: int
    budget: int


def lanewise(
    function: Callable[..., Any], arguments: Sequence[Any], axes: Sequence[Axis], size: int, budget: int
) -> Any:
    """`function(*arguments)` for each run. `axes` has an entry per leaf: 0, −1, or None for one that all runs share.

    Results have the runs last, apart from the arrays within `Rows`. `budget` limits the scalar operations, with which
    the time to compile grows.
    """
    leaves, structure = flatten(tuple(arguments))
    leaves = list(map(jnp.asarray, leaves))
    trace = jax.make_jaxpr(lambda *leaves: function(*structure.unflatten(leaves)), return_shape=True)
    closed, shapes = trace(*map(_of_one_run, leaves, axes))
    # What the function closes over may be traced, so it becomes shared arguments.
    jaxpr = closed.jaxpr
    names = jaxpr.debug_info._replace(arg_names=None)
    opened = ClosedJaxpr(jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars], debug_info=names), [])
    program = _Program(opened, (None,) * len(closed.consts) + tuple(axes), axes_of(shapes), size, budget)
    return flatten(shapes)[1].unflatten(_lanewise.bind(*closed.consts, *leaves, program=program))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """A table of which each run reads and writes single rows. It has the runs first, so that a row is contiguous."""

    table: Any


def is_rows(node: Any) -> bool:
    return isinstance(node, Rows)


def axes_of(tree: Any) -> tuple[Axis, ...]:
    """Where each leaf of a per-run pytree has the runs."""
    return tuple(0 if is_rows(node) else -1 for node in jax.tree.leaves(tree, is_rows))


def _of_one_run(leaf: Any, axis: Axis) -> Any:
    shape = shape_of_one_run(leaf.shape, axis)
    return jax.ShapeDtypeStruct(shape, leaf.dtype, weak_type=jax.typeof(leaf).weak_type)


def _result_types(*_: Any, program: _Program) -> tuple[list[Any], Any]:
    pairs = zip(program.jaxpr.out_avals, program.result_axes, strict=True)
    shapes = [(aval, (program.size, *aval.shape) if axis == 0 else (*aval.shape, program.size)) for aval, axis in pairs]
    return [aval.update(shape=shape) for aval, shape in shapes], program.jaxpr.effects


def _evaluate(*leaves: Any, program: _Program, on_cpu: bool = False) -> list[Any]:
    return evaluate(program.jaxpr, leaves, program.axes, program.result_axes, program.size, program.budget, on_cpu)


def _add_batch_axis(leaves: Any, axes: Any, *, program: _Program) -> Any:
    plain = jax.vmap(jaxpr_as_fun(program.jaxpr), program.axes, list(program.result_axes), axis_size=program.size)
    return jax.vmap(plain, tuple(axes))(*leaves), [0] * len(program.result_axes)


def _derived(
    function: Callable[..., Any], given: list[tuple[Any, Axis]], result_axes: Any, program: _Program
) -> list[Any]:
    """`lanewise` for a list of pairs (leaf, axis), with a list of results on the given axes."""

    def marked(*leaves: Any) -> list[Any]:
        return [Rows(leaf) if axis == 0 else leaf for leaf, axis in zip(function(leaves), result_axes, strict=True)]

    leaves, axes = zip(*given, strict=True)
    return jax.tree.leaves(lanewise(marked, leaves, axes, program.size, program.budget))


def _derivative(leaves: Any, tangents: Any, *, program: _Program) -> Any:
    results = _lanewise.bind(*leaves, program=program)
    varied, smooth = [type(each) is not ad.Zero for each in tangents], list(map(eqx.is_inexact_array, results))

    def push(given: Any) -> list[Any]:
        moving, fixed = eqx.partition(list(given[: len(leaves)]), varied)

        def function(*moving: Any) -> list[Any]:
            arguments = _merged(varied, moving, jax.tree.leaves(fixed))
            return _chosen(smooth, jaxpr_as_fun(program.jaxpr)(*arguments))

        return jax.jvp(function, jax.tree.leaves(moving), list(given[len(leaves) :]))[1]

    given = [*zip(leaves, program.axes, strict=True), *_chosen(varied, zip(tangents, program.axes, strict=True))]
    changes = _derived(push, given, _chosen(smooth, program.result_axes), program)
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results if not eqx.is_inexact_array(result)]
    return results, _merged(smooth, changes, zeros)


def _transposed(cotangents: Any, *leaves: Any, program: _Program) -> list[Any]:
    linear, felt = list(map(ad.is_undefined_primal, leaves)), [type(each) is not ad.Zero for each in cotangents]
    known = [(leaf, axis) for leaf, axis, own in zip(leaves, program.axes, linear, strict=True) if not own]

    def pull(given: Any) -> Any:
        def function(*unknown: Any) -> list[Any]:
            return _chosen(felt, jaxpr_as_fun(program.jaxpr)(*_merged(linear, unknown, given)))

        return jax.linear_transpose(function, *_chosen(linear, program.jaxpr.in_avals))(list(given[len(known) :]))

    axes, given = _chosen(linear, program.axes), _chosen(felt, zip(cotangents, program.result_axes, strict=True))
    pulled = _derived(pull, known + given, axes, program)
    summed = [each.sum(-1) if axis is None else each for each, axis in zip(pulled, axes, strict=True)]
    return _merged(linear, summed, [None] * len(known))


def _chosen(mask: Sequence[bool], items: Any) -> list[Any]:
    return [item for item, kept in zip(items, mask, strict=True) if kept]


def _merged(mask: Sequence[bool], chosen: Any, others: Any) -> list[Any]:
    sources = iter(others), iter(chosen)
    return [next(sources[kept]) for kept in mask]


_lanewise = Primitive("jaxmal_lanewise")
_lanewise.multiple_results = True
_lanewise.def_impl(_evaluate)
_lanewise.def_effectful_abstract_eval(_result_types)
mlir.register_lowering(_lanewise, mlir.lower_fun(_evaluate))
mlir.register_lowering(_lanewise, mlir.lower_fun(functools.partial(_evaluate, on_cpu=True)), "cpu")
batching.primitive_batchers[_lanewise] = _add_batch_axis
ad.primitive_jvps[_lanewise] = _derivative
ad.primitive_transposes[_lanewise] = _transposed
