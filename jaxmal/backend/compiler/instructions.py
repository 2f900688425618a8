"""LLVM IR as text: values, the loops that contain them, and one instruction for each distinct computation."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
# Addresses have no dtype of their own.
POINTER = np.dtype(object)
TYPES = {
    BOOL: "i1",
    POINTER: "ptr",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
    **{np.dtype(f"{kind}{size}"): f"i{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)},
}


# Tells LLVM to keep spills and moves out of the other way.
_RARE = ', !prof !{!"branch_weights", i32 1, i32 1000}'


def is_supported(dtype: Any) -> bool:
    return dtype in TYPES and dtype != POINTER


class UnsupportedError(Exception):
    """The program is one for XLA. The message says why."""


class Scope:
    """The body of a loop. An instruction goes to the outermost scope that has its operands, but not beyond `floor`."""

    def __init__(self, parent: "Scope | None", hoists: bool = False) -> None:
        self.depth: int = parent.depth + 1 if parent else 0
        self.floor: Scope = parent.floor if parent and hoists else self
        self.lines: list[str] = []
        self.known: dict[Any, Value] = {}


class Value:
    """A scalar that all lanes share, or a vector with an entry for each."""

    __slots__ = ("code", "constant", "masks", "dtype", "scope", "text", "vector")

    def __init__(self, code: "Code", text: str, dtype: np.dtype, vector: bool, scope: Scope, constant: Any = None):
        self.code, self.text, self.dtype, self.vector = code, text, dtype, vector
        self.scope, self.constant = scope, constant
        # A condition and a value, if it is that value where the condition holds, and 0 elsewhere.
        self.masks: tuple[Value, Value] | None = None

    def like(self, number: Any) -> "Value":
        return number if isinstance(number, Value) else self.code.constant(number, self.dtype)

    @property
    def type(self) -> str:
        return self.code.type(self.dtype, self.vector)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


class Code:
    """The body of one function, whose vectors have `width` entries. It is for a CPU, unless that is 1."""

    def __init__(self, width: int) -> None:
        self.width, self.names = width, itertools.count()
        self.dtypes: dict[str, np.dtype] = {}  # Of the values that have a name.
        self.root = self.scope = Scope(None)
        self.declarations: set[str] = set()
        self._constants: dict[Any, Value] = {}

    def type(self, dtype: np.dtype, vector: bool) -> str:
        return f"<{self.width} x {TYPES[dtype]}>" if vector else TYPES[dtype]

    def constant(self, number: Any, dtype: np.dtype) -> Value:
        if type(number) is int:  # Most are offsets, and NumPy is slow on them.
            if (number, dtype) not in self._constants:
                self._constants[number, dtype] = self.constant(np.asarray(number), dtype)
            return self._constants[number, dtype]
        with np.errstate(all="ignore"):
            number = np.asarray(number).astype(dtype)[()]
        key = dtype, number.tobytes()
        if key not in self._constants:
            if dtype.kind == "f":
                text = "0x" + struct.pack(">d", number).hex()
            else:
                text = str(bool(number)).lower() if dtype == BOOL else str(number.view(f"i{dtype.itemsize}"))
            self._constants[key] = Value(self, text, dtype, False, self.root, number)
        return self._constants[key]

    @functools.cached_property
    def lane(self) -> Value:
        """0, 1, 2 and so on."""
        return Value(self, f"<{', '.join(f'i32 {lane}' for lane in range(self.width))}>", INT32, True, self.root)

    def argument(self, name: str) -> Value:
        return Value(self, f"%{name}", POINTER, False, self.root)

    def _new(self, dtype: np.dtype, vector: bool, scope: Scope) -> Value:
        self.dtypes[name := f"%v{next(self.names)}"] = dtype
        return Value(self, name, dtype, vector, scope)

    def emit(self, text: str, dtype: np.dtype, vector: bool, *operands: Any, version: int = 0) -> Value:
        """The result of an instruction without side effects. Each of the `operands` has a `scope`."""
        scope = self.scope.floor
        for operand in operands:
            if operand.scope.depth > scope.depth:
                scope = operand.scope
        value = scope.known.get(key := (text, dtype, version))
        if value is None:
            value = scope.known[key] = self._new(dtype, vector, scope)
            scope.lines.append(f"{value.text} = {text}")
        return value

    def effect(self, text: str, dtype: np.dtype | None = None) -> Any:
        """An instruction that has to stay where it is."""
        value = None if dtype is None else self._new(dtype, False, self.scope)
        self.scope.lines.append(f"{value.text} = {text}" if value else text)
        return value

    def spread(self, value: Value) -> Value:
        """As a vector."""
        if value.vector:
            return value
        if value.constant is not None:
            return Value(self, f"splat ({value})", value.dtype, True, self.root)
        kind = self.type(value.dtype, True)
        first = self.emit(f"insertelement {kind} poison, {value}, i32 0", value.dtype, True, value)
        text = f"shufflevector {first}, {kind} poison, <{self.width} x i32> zeroinitializer"
        return self.emit(text, value.dtype, True, first)

    def alike(self, *values: Value) -> Sequence[Value]:
        """All scalars or all vectors."""
        for value in values:
            if value.vector:
                return [self.spread(each) for each in values]
        return values

    def extract(self, value: Value, lane: int) -> Value:
        return self.emit(f"extractelement {value}, i32 {lane}", value.dtype, False, value) if value.vector else value

    def join(self, lanes: Sequence[Value]) -> Value:
        dtype = lanes[0].dtype
        vector = Value(self, "poison", dtype, True, self.root)
        for lane, value in enumerate(lanes):
            vector = self.emit(f"insertelement {vector}, {value}, i32 {lane}", dtype, True, vector, value)
        return vector

    def call(self, name: str, *operands: Value, flag: str = "") -> Value:
        """A function whose result has the type of its operands. One of LLVM's own takes vectors too."""
        operands = tuple(self.alike(*operands))
        first = operands[0]
        if name.startswith("llvm."):
            name += f".{f'v{self.width}' * first.vector}{'f' if first.dtype.kind == 'f' else 'i'}"
            name += str(8 * first.dtype.itemsize)
        elif first.vector:
            lanes = range(self.width)
            return self.join([self.call(name, *(self.extract(each, lane) for each in operands)) for lane in lanes])
        types = ", ".join([first.type] * len(operands) + ["i1"] * bool(flag))
        self.declarations.add(f"declare {first.type} @{name}({types}) nounwind willreturn memory(none)")
        arguments = ", ".join([*map(str, operands), *[f"i1 {flag}"] * bool(flag)])
        return self.emit(f"call {first.type} @{name}({arguments})", first.dtype, first.vector, *operands)

    def any(self, mask: Value) -> Value:
        if not mask.vector:
            return mask
        bits = self.emit(f"bitcast {mask} to i{self.width}", BOOL, False, mask)
        return self.emit(f"icmp ne i{self.width} {bits.text}, 0", BOOL, False, bits)

    @contextlib.contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        yield
        self.scope = outer

    def leave_if(self, condition: Value) -> None:
        """Jump to the function's end, which is labelled `exit`."""
        label = f"b{next(self.names)}"
        self.effect(f"br {condition}, label %exit, label %{label}{_RARE}\n{label}:")

    def loop(
        self, initial: Sequence[Value], body: Callable[[list[Value]], tuple[Value, list[Value]]], hoists: bool = False
    ) -> list[Value]:
        """Run `body`, which gives a condition and the next values, once and then for as long as the condition holds."""
        outer, inner, label = self.scope, Scope(self.scope, hoists), f"b{next(self.names)}"
        carried = [self._new(each.dtype, each.vector, inner) for each in initial]
        with self.within(inner):
            again, following = body(carried)
            following = [self.spread(new) if old.vector else new for old, new in zip(carried, following, strict=True)]
        outer.lines += [
            f"br label %{label}.in\n{label}.in:\nbr label %{label}\n{label}:",
            *(
                f"{now.text} = phi {now.type} [{first.text}, %{label}.in], [{new.text}, %{label}.end]"
                for now, first, new in zip(carried, initial, following, strict=True)
            ),
            *inner.lines,
            f"br label %{label}.end\n{label}.end:\nbr {again}, label %{label}, label %{label}.out\n{label}.out:",
        ]
        return [self._leaving(each, inner) for each in following]

    def when(
        self, condition: Value, otherwise: Sequence[Value], body: Callable[[], list[Value]], rare: bool = False
    ) -> list[Value]:
        """The results of `body` if the scalar condition holds, or else `otherwise`."""
        outer, inner, label = self.scope, Scope(self.scope), f"b{next(self.names)}"
        with self.within(inner):
            results = body()
        merged = [self._new(each.dtype, each.vector, outer) for each in otherwise]
        outer.lines += [
            f"br label %{label}.in\n{label}.in:",
            f"br {condition}, label %{label}, label %{label}.out{_RARE * rare}\n{label}:",
            *inner.lines,
            f"br label %{label}.end\n{label}.end:\nbr label %{label}.out\n{label}.out:",
            *(
                f"{now.text} = phi {now.type} [{old.text}, %{label}.in], [{new.text}, %{label}.end]"
                for now, old, new in zip(merged, otherwise, results, strict=True)
            ),
        ]
        return merged

    def _leaving(self, value: Value, inner: Scope) -> Value:
        return Value(self, value.text, value.dtype, value.vector, self.scope) if value.scope is inner else value
