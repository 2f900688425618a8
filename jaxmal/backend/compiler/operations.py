"""A jaxpr in the form that the compiler reads: calls inlined, and one kind of loop for `scan`, `while` and `cond`.

Each operation stands once, in the outermost block that has its inputs. The outermost of all is for what runs share.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxmal.backend.compiler.definitions import DEFINITIONS
from jaxmal.backend.compiler.instructions import BOOL, INT32, UnsupportedError
from jaxmal.core.arrays import WITHOUT_NAN
from jaxmal.core.axes import Shape
from jaxmal.core.dataflow import CALLS, scan_operands

# The name of a scope whose comparison `done < total` tells how far a run has come.
PROGRESS = "jaxmal_progress"
_IDENTITIES = {"copy", "device_put", "name", "optimization_barrier", "stop_gradient"}


def _for_cpu(platforms: Sequence[Any]) -> int:
    """Which branch of `platform_dependent` to take, on a GPU too. The last one may be a default, with None."""
    if not (fitting := [number for number, each in enumerate(platforms) if each is None or "cpu" in each]):
        raise UnsupportedError("it has no branch for a CPU")
    return fitting[0]


@dataclasses.dataclass(eq=False)
class Variable:
    shape: Shape
    dtype: Any
    block: "Block"
    constant: np.ndarray | None = None
    maker: "Operation | None" = None
    # These are filled in by `analysis.analyse`.
    uses: int = 0
    in_loop: bool = False  # Whether a loop within its block reads it.
    varying: bool = False
    indexed: bool = False  # Whether it is, or becomes, a table that all runs index alike within a loop.
    by_run: bool = False  # Whether each run picks its own among many rows.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False)
class Operation:
    name: str
    inputs: list[Variable]
    outputs: list[Variable]
    params: dict[str, Any]
    # A loop's inputs are the first values of its body's parameters, and its outputs the last. The first parameter is a
    # counter if there is a `count` among the params, and otherwise the condition.
    body: "Block | None" = None
    last_uses: list[Variable] = dataclasses.field(default_factory=list)


class Block:
    def __init__(self, parent: "Block | None", hoists: bool = True) -> None:
        self.parent, self.depth = parent, parent.depth + 1 if parent else 0  # type: ignore[has-type]
        self.floor: Block = parent.floor if parent and hoists else self
        self.parameters: list[Variable] = []
        self.operations: list[Operation] = []
        self.results: list[Variable] = []
        self.known: dict[Any, list[Variable]] = {}

    @property
    def free(self) -> list[Variable]:
        """What it reads from outer blocks."""
        read = [each for op in self.operations for each in op.inputs + (op.body.free if op.body else [])]
        return [each for each in dict.fromkeys(read + self.results) if each.block is not self]


class Translation:
    """`shared` is computed once, and `run` for each run. The latter has all the results.

    `compact` code has loops in place of small arrays that are written out. It compiles several times as fast.
    """

    def __init__(self, closed: Any, batched: Sequence[bool], compact: bool = False) -> None:
        self.shared, self.compact = Block(None), compact
        self.run = self._block = Block(self.shared)
        self.constants: dict[Any, Variable] = {}
        pairs = zip(closed.in_avals, batched, strict=True)
        self.inputs = [Variable(aval.shape, aval.dtype, self.run if own else self.shared) for aval, own in pairs]
        self.run.results = self._call(closed, self.inputs)

    def _constant(self, value: Any, dtype: Any) -> Variable:
        array = np.asarray(value, dtype, "C") if isinstance(dtype, np.dtype) else np.zeros(value.shape, object)
        key = array.shape, array.dtype, array.tobytes()
        return self.constants.setdefault(key, Variable(array.shape, array.dtype, self.shared, array))

    def _call(self, closed: Any, arguments: Sequence[Variable]) -> list[Variable]:
        jaxpr: Any = getattr(closed, "jaxpr", closed)
        constants = getattr(closed, "consts", ())
        names = {var: self._constant(c, var.aval.dtype) for var, c in zip(jaxpr.constvars, constants, strict=True)}
        names.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Variable:
            return names[atom] if type(atom) is not Literal else self._constant(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]

        for equation in jaxpr.eqns:
            names.update(zip(equation.outvars, self._equation(equation, list(map(read, equation.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, inputs: list[Variable]) -> list[Variable]:
        name, params, types = equation.primitive.name, equation.params, [var.aval for var in equation.outvars]
        if equation.effects and not list(jaxprs_in_params(params)):
            raise UnsupportedError(f"its primitive {name} has a side effect")
        if name in _IDENTITIES or (name == "convert_element_type" and inputs[0].dtype == types[0].dtype):
            return inputs
        if name in CALLS:
            return self._call(params[CALLS[name]], inputs)
        if name in DEFINITIONS:
            with jax.enable_x64(True):  # The operands' types are settled, and must not be narrowed.
                shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in inputs]
                return self._call(jax.make_jaxpr(functools.partial(DEFINITIONS[name], **params))(*shapes), inputs)
        if name == "empty2":
            return [self._empty(types[0])]
        if name == "scan":
            return self._scan(inputs, types, **params)
        if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            return self._while(inputs, **params)
        if name == "platform_index":
            return [self._constant(_for_cpu(params["platforms"]), types[0].dtype)]
        if name == "cond" and (platforms := params.get("branches_platforms")):
            return self._call(params["branches"][_for_cpu(platforms)], inputs[1:])
        if name == "cond":
            return self._cond(inputs[0], inputs[1:], types, params["branches"])
        if name == "lt" and PROGRESS in str(equation.source_info.name_stack):
            name = "progress"
        if name in ("mul", "reduce_max") and WITHOUT_NAN in str(equation.source_info.name_stack):
            params = {**params, "finite": True}
        return self._add(name, inputs, types, **params)

    def _place(self, inputs: Sequence[Variable]) -> Block:
        return max((self._block.floor, *(each.block for each in inputs)), key=lambda block: block.depth)

    def _add(self, operation: str, inputs: list[Variable], types: Sequence[Any], /, **params: Any) -> list[Variable]:
        block = self._place(inputs)
        key = operation, *inputs, *((each.shape, each.dtype) for each in types), *params.values()
        if key not in block.known:
            op = Operation(operation, inputs, [], params)
            op.outputs = block.known[key] = [Variable(each.shape, each.dtype, block, maker=op) for each in types]
            block.operations.append(op)
        return block.known[key]

    def _empty(self, like: Any) -> Variable:
        return self._add("empty", [], [like])[0]

    def _loop(self, initial: list[Variable], body: Callable[..., list[Variable]], **params: Any) -> list[Variable]:
        outer = self._block
        inner = self._block = Block(outer, hoists=not params.get("once"))
        inner.parameters = [Variable(each.shape, each.dtype, inner) for each in initial]
        inner.results = body(*inner.parameters)
        self._block = outer
        # A loop that was never meant to start might never end, so it stays within the loops around it.
        block = self._place(initial + inner.free) if "count" in params or outer is self.run else outer
        op = Operation("loop", initial, [], params, inner)
        op.outputs = [Variable(each.shape, each.dtype, block, maker=op) for each in initial]
        block.operations.append(op)
        return op.outputs[1:]

    def _scan(
        self, inputs: list[Variable], types: list[Any], *, jaxpr: Any, length: int, reverse: bool, **more: Any
    ) -> Any:
        constants, carried, scanned = scan_operands(inputs, more)
        initial = [*carried, *map(self._empty, types[len(carried) :])]
        if length == 0:
            return initial

        def body(counter: Variable, *values: Variable) -> list[Variable]:
            def row(table: Variable) -> Variable:
                return self._add("row", [table, counter], [jax.ShapeDtypeStruct(table.shape[1:], table.dtype)])[0]

            results = self._call(jaxpr, [*constants, *values[: len(carried)], *map(row, scanned)])
            rows = zip(values[len(carried) :], results[len(carried) :], strict=True)
            following = self._add("add", [counter, self._constant(-1 if reverse else 1, INT32)], [counter])
            tables = [self._add("with_row", [table, new, counter], [table])[0] for table, new in rows]
            return [*following, *results[: len(carried)], *tables]

        return self._loop([self._constant((length - 1) * reverse, INT32), *initial], body, count=length)

    def _while(self, inputs: list[Variable], *, cond_jaxpr: Any, body_jaxpr: Any, **counts: int) -> list[Variable]:
        first, second = counts["cond_nconsts"], counts["cond_nconsts"] + counts["body_nconsts"]

        def with_condition(values: list[Variable]) -> list[Variable]:
            return [*self._call(cond_jaxpr, [*inputs[:first], *values]), *values]

        def body(_: Variable, *values: Variable) -> list[Variable]:
            return with_condition(self._call(body_jaxpr, [*inputs[first:second], *values]))

        return self._loop(with_condition(inputs[second:]), body)

    def _cond(self, index: Variable, inputs: list[Variable], types: list[Any], branches: Any) -> list[Variable]:
        """Each branch is a loop of at most one trip, but for one that computes nothing. JAX has clamped the index."""
        default = next((branch for branch in branches if not branch.eqns), None)
        results = list(map(self._empty, types)) if default is None else self._call(default, inputs)
        for number, branch in enumerate(branches):

            def body(*_: Variable, branch: Any = branch) -> list[Variable]:
                return [self._constant(False, BOOL), *self._call(branch, inputs)]

            if branch is not default:
                taken = self._add("eq", [index, self._constant(number, index.dtype)], [jax.ShapeDtypeStruct((), BOOL)])
                results = self._loop([*taken, *results], body, once=True, rare=default is not None)
        return results
