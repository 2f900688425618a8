"""Positions in arrays, as sums that stay symbolic until an address is needed."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxmal.backend.compiler import arithmetic as do
from jaxmal.backend.compiler.instructions import BOOL, INT32, INT64, Code, Value


class Term(NamedTuple):
    """`value` lies in `range(limit)`. Every address is safe because of that."""

    value: Value
    limit: int
    stride: int


class Sum:
    """An index that is known only at run time."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: tuple[Term, ...], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant

    def __add__(self, other: "Index") -> "Sum":
        if isinstance(other, Sum):
            return Sum(self.terms + other.terms, self.constant + other.constant)
        return Sum(self.terms, self.constant + other)

    def __mul__(self, factor: int) -> "Sum":
        terms = tuple(Term(value, count, stride * factor) for value, count, stride in self.terms)
        return Sum(terms, self.constant * factor)

    __radd__ = __add__


Index = int | Sum
Position = tuple[Index, ...]


def counted(value: Value, count: int) -> Sum:
    return Sum((Term(value, count, 1),))


def clamped(value: Value, count: int) -> Index:
    """The nearest index in `range(count)`."""
    top = value.like(min(count - 1, np.iinfo(value.dtype).max))
    value = do.minimum(do.maximum(value, value.like(0)), top)
    if count == 1 or value.constant is not None:
        return int(value.constant or 0)
    return counted(do.convert(value, INT32), count)


def parts(index: Index) -> tuple[tuple[Term, ...], int]:
    return (index.terms, index.constant) if isinstance(index, Sum) else ((), index)


def offset(position: Position, shape: Sequence[int]) -> Index:
    """In row-major order."""
    total: Index = 0
    for index, size in zip(position, shape, strict=True):
        total = total * size + index
    return total


def total(code: Code, terms: Sequence[Term], dtype: np.dtype = INT64) -> Value:
    """Outer loops' terms come first, so that their sum is computed there."""
    ordered = sorted(terms, key=lambda term: term.value.scope.depth)
    products = (do.multiply(do.convert(term.value, dtype), term.stride) for term in ordered)
    return functools.reduce(do.add, products, code.constant(0, dtype))


def as_value(code: Code, index: Index) -> Value:
    terms, constant = parts(index)
    return do.add(total(code, terms, INT32), constant)


def choices(terms: Sequence[Term]) -> int:
    return math.prod(term.limit for term in terms)


def cases(code: Code, terms: Sequence[Term]) -> Iterator[tuple[Value, int]]:
    """Each number that the terms can add up to, with the condition that they do."""
    for picks in np.ndindex(*(term.limit for term in terms)):
        matches = [do.compare("eq", term.value, pick) for term, pick in zip(terms, picks, strict=True)]
        place = sum(term.stride * pick for term, pick in zip(terms, picks, strict=True))
        yield functools.reduce(do.both, matches, code.constant(True, BOOL)), place


def chosen(terms: Sequence[Term], values: Sequence[Value]) -> Value:
    """The one of `values`, which are in the order of `cases`, that the terms pick. Each bit of a term halves them."""
    for value, count, _ in reversed(terms):
        groups = [values[first : first + count] for first in range(0, len(values), count)]
        for bit in range((count - 1).bit_length()):
            odd = do.compare("ne", do.both(value, 1 << bit), 0)
            groups = [
                [do.select(odd, row[min(i + 1, len(row) - 1)], row[i]) for i in range(0, len(row), 2)] for row in groups
            ]
        values = [row[0] for row in groups]
    return values[0]
