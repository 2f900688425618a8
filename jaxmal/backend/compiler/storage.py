"""Where an array's entries are kept: in values, or in memory with one of three layouts."""

import abc
import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxmal.backend.compiler import arithmetic as do
from jaxmal.backend.compiler.indices import Index, Sum, Term, cases, choices, chosen, parts, total
from jaxmal.backend.compiler.instructions import BOOL, INT32, INT64, POINTER, TYPES, Code, UnsupportedError, Value

# Up to this many, selecting among the entries that an index can pick is faster than a load for each lane.
MOST_CHOICES = 8
# Arrays up to this size are kept in values, and computed without a loop.
SMALL = 64
_LONGEST_TILE = 8
BYTE = np.dtype(np.uint8)


class Region:
    """A stretch of memory that grows as parts of it are taken."""

    def __init__(self) -> None:
        self.size, self.free = 0, collections.defaultdict[int, list[int]](list)

    def take(self, span: int, reuse: bool) -> tuple[int, Callable[[], None] | None]:
        """The part's first byte, and a function that gives it back."""
        if reuse and self.free[span]:
            start = self.free[span].pop()
        else:
            start, self.size = self.size, self.size + span
        return start, functools.partial(self.free[span].append, start) if reuse else None


class Memory:
    """A thread's working memory. `lanes` runs advance together; a single one uses the vectors for its own arrays."""

    def __init__(self, code: Code, lanes: int, compact: bool = False) -> None:
        self.code, self.lanes, self.scratch = code, lanes, Region()
        self.compact, self.small = compact, SMALL // 8 if compact else SMALL
        self.in_loop = False  # Whether what is being emitted is within one of the program's loops.

    def selects(self, terms: Sequence[Term], values: Sequence[Value]) -> bool:
        """Whether selecting among values is faster than storing them, to load the one that the terms pick."""
        own = all(term.value.vector and term.value is not self.code.lane for term in terms)
        return own and choices(terms) <= 4 * MOST_CHOICES

    def allocate(self, size: int, dtype: np.dtype, varying: bool, by_run: bool = False, reuse: bool = True) -> "Buffer":
        """`by_run` keeps each run's entries together, for a table whose rows each run picks for itself."""
        copies = self.lanes if varying else 1
        if size * copies >= 2**31:
            raise UnsupportedError(f"it has an array of {size:,} entries")
        # An odd number of cache lines keeps the runs' rows from competing for the same place in the cache.
        stride = 64 * (math.ceil(size * dtype.itemsize / 64) | 1)
        span = stride * copies if by_run else 64 * math.ceil(size * copies * dtype.itemsize / 64)
        start, release = self.scratch.take(span, reuse)
        with self.code.within(self.code.root):
            starts = range(start, start + span, stride) if by_run and varying else [start]
            bases = [address(self.code.argument("scratch"), BYTE, each) for each in starts]
        layout = ByRun if by_run and varying else Interleaved if varying else Shared
        return layout(bases, size, dtype, release)


def address(base: Value, dtype: np.dtype, step: Value | int) -> Value:
    code = base.code
    step = step if isinstance(step, Value) else code.constant(step, INT64)
    if step.constant == 0:
        return base
    kind = TYPES[BYTE if dtype == BOOL else dtype]
    return code.emit(f"getelementptr inbounds {kind}, {base}, {step}", POINTER, False, base, step)


def _split(index: Index) -> tuple[list[Term], Index]:
    """The terms that differ between lanes, and the rest."""
    terms, constant = parts(index)
    if not any(term.value.vector for term in terms):
        return [], index
    shared = tuple(term for term in terms if not term.value.vector)
    return [term for term in terms if term.value.vector], Sum(shared, constant) if shared else constant


class Storage(abc.ABC):
    size: int
    dtype: np.dtype
    varying: bool

    @abc.abstractmethod
    def load(self, index: Index) -> Value: ...

    @abc.abstractmethod
    def store(self, indices: Sequence[Index], values: Sequence[Value]) -> None: ...


class Registers(Storage):
    def __init__(self, memory: Memory, values: Sequence[Value], dtype: np.dtype) -> None:
        self.memory, self.values, self.size, self.dtype = memory, list(values), len(values), dtype
        self._spilled: Buffer | None = None

    @classmethod
    def of(cls, memory: Memory, array: np.ndarray) -> "Registers":
        return cls(memory, [memory.code.constant(number, array.dtype) for number in array.flat], array.dtype)

    @property
    def varying(self) -> bool:  # type: ignore[override]
        return any(value.vector for value in self.values)

    def load(self, index: Index) -> Value:
        if not isinstance(index, Sum):
            return self.values[index]
        code, terms = self.memory.code, index.terms
        if self.memory.selects(terms, self.values):
            return chosen(terms, [self.values[index.constant + place] for _, place in cases(code, terms)])
        if self._spilled is None:
            # It is written where its values are computed, which may be before buffers that have been freed since.
            with code.within(max((value.scope for value in self.values), key=lambda scope: scope.depth)):
                self._spilled = self.memory.allocate(self.size, self.dtype, self.varying, reuse=False)
                self._spilled.store(range(self.size), self.values)
        return self._spilled.load(index)

    def store(self, indices: Sequence[Index], values: Sequence[Value]) -> None:
        self._spilled = None
        for (terms, constant), value in zip(map(parts, indices), values, strict=True):
            if not terms:
                self.values[constant] = value
                continue
            for matches, place in cases(self.memory.code, terms):
                self.values[constant + place] = do.select(matches, value, self.values[constant + place])


class Buffer(Storage):
    """Memory at `bases`. Only the lanes in `mask` may be changed, while the others wait for a loop to end."""

    by_run = False  # Whether each run's entries lie apart from those of the runs beside it.

    def __init__(self, bases: Sequence[Value], size: int, dtype: np.dtype, release: Any = None) -> None:
        self.bases, self.size, self.dtype, self.release = bases, size, dtype, release
        self.code, self.kept = bases[0].code, BYTE if dtype == BOOL else dtype
        self.mask: Value | None = None
        self.touch()

    def __del__(self) -> None:
        if self.release:
            self.release()

    @property
    def writable(self) -> bool:
        return self.release is not None

    def touch(self) -> None:
        """It may have changed here, so later loads can neither reuse earlier ones nor move before this point."""
        self.scope, self.version = self.code.scope, next(self.code.names)

    def load(self, index: Index) -> Value:
        value = self._load(index)
        return do.convert(value, BOOL) if self.dtype == BOOL else value

    def store(self, indices: Sequence[Index], values: Sequence[Value]) -> None:
        self.touch()
        if self.mask is not None:
            values = [do.select(self.mask, new, self.load(index)) for index, new in zip(indices, values, strict=True)]
        self._store(indices, [do.convert(value, self.kept) for value in values])
        self.touch()

    @abc.abstractmethod
    def _load(self, index: Index) -> Value: ...

    @abc.abstractmethod
    def _store(self, indices: Sequence[Index], values: Sequence[Value]) -> None: ...

    def _address(self, base: Value, index: Index) -> Value:
        terms, constant = parts(index)
        if terms:
            # A row's entries share this, and working it out again for each would take most of the emitter's time.
            if (start := self.code.scope.known.get(key := (base, self.kept, terms))) is None:
                start = self.code.scope.known[key] = address(base, self.kept, total(self.code, terms))
            base = start
        return address(base, self.kept, constant)

    def _addresses(self, index: Index) -> list[Value]:
        """One for each lane."""
        (own, shared), code = _split(index), self.code
        steps, lanes = total(code, own, INT32), range(code.width)
        bases = list(self.bases) * (code.width // len(self.bases))
        starts = [address(bases[lane], self.kept, do.convert(code.extract(steps, lane), INT64)) for lane in lanes]
        return [self._address(start, shared) for start in starts]

    def _read(self, place: Value, count: int | None = None) -> Value:
        kind = TYPES[self.kept] if count is None else f"<{count} x {TYPES[self.kept]}>"
        text = f"load {kind}, {place}, align {self.kept.itemsize}"
        return self.code.emit(text, self.kept, count is not None, place, self, version=self.version)

    def _write(self, place: Value, value: Any) -> None:
        self.code.effect(f"store {value}, {place}, align {self.kept.itemsize}")

    def _gather(self, index: Index) -> Value:
        return self.code.join([self._read(place) for place in self._addresses(index)])

    def _scatter(self, index: Index, value: Value) -> None:
        for lane, place in enumerate(self._addresses(index)):
            self._write(place, self.code.extract(value, lane))


class Interleaved(Buffer):
    """Each entry is a vector over the runs."""

    varying = True

    def _spread(self, index: Index) -> Index:
        return index * self.code.width + Sum((Term(self.code.lane, self.code.width, 1),))

    def _entry(self, index: Index) -> Value:
        return self._address(self.bases[0], index * self.code.width)

    def _load(self, index: Index) -> Value:
        own, shared = _split(index)
        if not own:
            return self._read(self._entry(index), self.code.width)
        if choices(own) > MOST_CHOICES:
            return self._gather(self._spread(index))
        places = [self._entry(shared + place) for _, place in cases(self.code, own)]
        return chosen(own, [self._read(place, self.code.width) for place in places])

    def _store(self, indices: Sequence[Index], values: Sequence[Value]) -> None:
        for index, value in zip(indices, values, strict=True):
            own, shared = _split(index)
            if not own:
                self._write(self._entry(index), self.code.spread(value))
                continue
            if choices(own) > MOST_CHOICES:
                self._scatter(self._spread(index), value)
                continue
            for matches, place in cases(self.code, own):
                new = do.select(matches, value, self._load(shared + place))
                self._write(self._entry(shared + place), self.code.spread(new))
                self.touch()


class ByRun(Buffer):
    """Each run has its own entries, in order. Neighbouring ones are moved together, as a tile that is transposed."""

    varying = by_run = True

    def _tile(self, terms: Sequence[Term], constant: int) -> tuple[int, int]:
        """The start and length of the tile for an entry: a part of its row, if that is sure to be within the buffer."""
        row = min((abs(term.stride) for term in terms), default=self.size)
        longest = min(_LONGEST_TILE, self.code.width, 1 << row.bit_length() - 1)
        within = constant % row
        first = within - within % longest
        length = min(longest, 1 << (row - first - 1).bit_length())
        start, spans = constant - within + min(first, row - length), [t.stride * (t.limit - 1) for t in terms]
        low, high = (start + sum(end(span, 0) for span in spans) for end in (min, max))
        return (start, length) if low >= 0 and high + length <= self.size else (constant, 1)

    def _shuffle(self, a: Value, b: Value, length: int, picks: Sequence[int]) -> Value:
        kind, order = f"<{length} x {TYPES[self.kept]}>", ", ".join(f"i32 {pick}" for pick in picks)
        text = f"shufflevector {kind} {a.text}, {kind} {b.text}, <{len(picks)} x i32> <{order}>"
        return self.code.emit(text, self.kept, True, a, b)

    def _transposed(self, vectors: list[Value]) -> list[Value]:
        """Each group of `len(vectors)` lanes is a square, which is transposed by swapping ever smaller blocks."""
        width, half = self.code.width, len(vectors) // 2
        while half:
            low = [width + lane - half if lane & half else lane for lane in range(width)]
            high = [width + lane if lane & half else lane + half for lane in range(width)]
            vectors = [
                self._shuffle(vectors[row & ~half], vectors[row | half], width, high if row & half else low)
                for row in range(len(vectors))
            ]
            half //= 2
        return vectors

    def _load(self, index: Index) -> Value:
        terms, constant = parts(index)
        start, length = self._tile(terms, constant)
        if length == 1:
            return self._gather(index)
        # The columns are remembered under the first lane's load, which stands for the whole tile.
        first = self._read(self._first_address(Sum(terms, start)), length)
        if (columns := first.scope.known.get((first, terms))) is None:
            pieces, size = [self._read(place, length) for place in self._addresses(Sum(terms, start))], length
            rows = [pieces[row::length] for row in range(length)]
            while size < self.code.width:
                pairs = [zip(row[::2], row[1::2], strict=True) for row in rows]
                rows, size = [[self._shuffle(*pair, size, range(2 * size)) for pair in row] for row in pairs], 2 * size
            columns = first.scope.known[first, terms] = self._transposed([row[0] for row in rows])  # type: ignore[assignment]
        return columns[constant - start]  # type: ignore[index]

    def _first_address(self, index: Index) -> Value:
        own, shared = _split(index)
        step = do.convert(self.code.extract(total(self.code, own, INT32), 0), INT64)
        return self._address(address(self.bases[0], self.kept, step), shared)

    def _store(self, indices: Sequence[Index], values: Sequence[Value]) -> None:
        code, pending = self.code, dict(zip(map(parts, indices), values, strict=True))
        given = dict(pending)
        while pending:
            terms, start = next(iter(pending))
            length = 1
            while 2 * length <= min(_LONGEST_TILE, code.width) and all(
                (terms, start + more) in given for more in range(length, 2 * length)
            ):
                length *= 2
            columns = [given[terms, start + more] for more in range(length)]
            pending = {key: v for key, v in pending.items() if key[0] != terms or not start <= key[1] < start + length}
            if length == 1:
                self._scatter(Sum(terms, start), columns[0])
                continue
            rows = self._transposed(list(map(code.spread, columns)))
            for lane, place in enumerate(self._addresses(Sum(terms, start))):
                row, first = rows[lane % length], lane - lane % length
                piece = self._shuffle(row, row, code.width, range(first, first + length))
                self._write(place, f"<{length} x {TYPES[self.kept]}> {piece.text}")


class Shared(ByRun):
    """One copy of the entries, for all lanes."""

    varying = by_run = False

    def _is_contiguous(self, own: Sequence[Term]) -> bool:
        return len(own) == 1 and own[0].value is self.code.lane and own[0].stride == 1

    def _load(self, index: Index) -> Value:
        own, shared = _split(index)
        if not own:
            return self._read(self._address(self.bases[0], index))
        if self._is_contiguous(own):
            return self._read(self._address(self.bases[0], shared), self.code.width)
        if choices(own) > MOST_CHOICES or any(term.value is self.code.lane for term in own):
            return super()._load(index)
        places = [self._address(self.bases[0], shared + place) for _, place in cases(self.code, own)]
        return chosen(own, list(map(self._read, places)))

    def _store(self, indices: Sequence[Index], values: Sequence[Value]) -> None:
        for index, value in zip(indices, values, strict=True):
            own, shared = _split(index)
            if not own or self._is_contiguous(own):
                self._write(self._address(self.bases[0], shared), self.code.spread(value) if own else value)
            else:
                self._scatter(index, value)
