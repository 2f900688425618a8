"""Which axes of a leaf are its own, and which are leading batch axes that broadcast."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

Shape = tuple[int, ...]


def flatten(tree: Any, is_leaf: Any = None) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose structure has no type that a checker can read."""
    return jax.tree.flatten(tree, is_leaf)


def is_none(node: Any) -> bool:
    return node is None


def overlay(partial: Any, whole: Any) -> Any:
    """`whole`, with the parts that are not None in `partial` taken from there."""
    return jax.tree.map(lambda new, old: old if new is None else new, partial, whole, is_leaf=is_none)


def own_axes(rank: int | Callable[[Any, Any], int]) -> dict[str, Any]:
    """Metadata for a field whose arrays have `rank` axes of their own. Other fields hold scalars.

    Args:
        rank: any axes before those make a batch. It may be a function of the module and the array.

    Returns:
        A dict for `equinox.field(metadata=...)`.

    Examples:
        >>> print(jm.own_axes(1))
        {'rank': 1}
    """
    return {"rank": rank}


class Module(eqx.Module):
    """An equinox module with plain methods. Making each one a pytree would take most of a small call's time."""

    __getattribute__ = object.__getattribute__


def pytree[Kind](cls: type[Kind]) -> type[Kind]:
    """Registers a dataclass as a pytree. One that every call builds is ten times cheaper so than as a module."""
    return jax.tree_util.register_dataclass(cls)


@pytree
@dataclasses.dataclass(frozen=True)
class Ranked:
    """Arrays that stand outside any module, with their rank."""

    value: Any = dataclasses.field(metadata=own_axes(lambda self, _: self.rank))
    rank: int = dataclasses.field(metadata={"static": True})


@pytree
@dataclasses.dataclass(frozen=True)
class Whole:
    """Arrays that have no batch axes."""

    value: Any = dataclasses.field(metadata=own_axes(lambda _, leaf: leaf.ndim))


def batch_shapes(tree: Any) -> list[Shape]:
    """The leading axes of each leaf, in the order of `jax.tree.leaves`."""
    leaves, structure = jax.tree.flatten(tree)
    key = structure, tuple(getattr(leaf, "shape", ()) for leaf in leaves)
    return list(batch_shapes_of(*key))


@functools.lru_cache(1024)
def batch_shapes_of(structure: Any, leaf_shapes: tuple[Shape, ...]) -> tuple[Shape, ...]:
    tree = structure.unflatten(jax.ShapeDtypeStruct(shape, float) for shape in leaf_shapes)
    shapes: list[Shape] = []

    def visit(node: Any, owner: Any, rank: Any) -> None:
        if dataclasses.is_dataclass(node) and not callable(rank):
            for name, field_rank in _dynamic_fields(node.__class__):
                visit(getattr(node, name), node, field_rank)
        elif isinstance(node, tuple | list):
            for child in node:
                visit(child, owner, rank)
        elif node is not None:
            for leaf in jax.tree.leaves(node):
                shape = leaf.shape
                shapes.append(shape[: len(shape) - (rank(owner, leaf) if callable(rank) else rank)])

    visit(tree, None, 0)
    return tuple(shapes)


def _dynamic_fields(module: Any) -> list[tuple[str, Any]]:
    fields = dataclasses.fields(module)
    return [(field.name, field.metadata.get("rank", 0)) for field in fields if not field.metadata.get("static")]


def broadcast_batch(shapes: list[Shape]) -> Shape:
    distinct = sorted(set(shapes) - {()})
    if len(distinct) < 2:
        return distinct[0] if distinct else ()
    try:
        return np.broadcast_shapes(*distinct)
    except ValueError:
        raise ValueError(
            f"The leading axes of the game, the start and the parameters are {', '.join(map(str, distinct))}, which "
            "do not broadcast. To cross two batches, give one an extra axis, as in rates[:, None]."
        ) from None


def batch_shape(tree: Any) -> Shape:
    return broadcast_batch(batch_shapes(tree))


def unbatched_types(tree: Any, real: Any) -> Any:
    """The shapes and dtypes of one member of a batch, whose floats are `real`."""
    leaves, structure = flatten(tree)
    dtypes = (real if (own := jax.numpy.result_type(leaf)).kind == "f" else own for leaf in leaves)
    shapes = (np.shape(leaf)[len(batch) :] for leaf, batch in zip(leaves, batch_shapes(tree), strict=True))
    return structure.unflatten(map(jax.ShapeDtypeStruct, shapes, dtypes))


def over_batch(function: Callable[..., Any], *arguments: Any) -> Any:
    """Apply a function of unbatched arguments over their broadcast leading axes."""
    leaves, structure = flatten(arguments)
    shapes = batch_shapes(arguments)
    batch = broadcast_batch(shapes)
    padded = [(1,) * (len(batch) - len(shape)) + shape for shape in shapes]

    def mapped(*leaves: Any) -> Any:
        return function(*structure.unflatten(leaves))

    for axis in reversed(range(len(batch))):
        mapped = jax.vmap(mapped, [None if shape[axis] == 1 else 0 for shape in padded], axis_size=batch[axis])
    squeezed = [
        leaf.reshape(tuple(size for size in shape if size != 1) + leaf.shape[len(shape) :]) if shape else leaf
        for leaf, shape in zip(leaves, shapes, strict=True)
    ]
    return mapped(*squeezed)


def replace(module: Any, **changes: Any) -> Any:
    """A copy of a module with some fields changed, without running its constructor's checks."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **changes)
    return copy
