"""What has to be known of the operations before code is emitted: which are needed, and what differs between lanes."""

import math
from collections.abc import Iterator

from jaxmal.backend.compiler.indexing import READS, UPDATES
from jaxmal.backend.compiler.operations import Block, Operation, Translation, Variable
from jaxmal.backend.compiler.storage import SMALL

# Among up to this many rows, selecting is faster than transposing.
_MOST_SELECTED = 3
_ADDING = {"dynamic_update_slice": "dynamic_add", "scatter-add": "scatter-add"}
# Their result has the same entries in the same order.
_RESHAPES = {"reshape", "squeeze"}


def operations_within(block: Block) -> Iterator[Operation]:
    for op in block.operations:
        yield op
        if op.body:
            yield from operations_within(op.body)


def analyse(program: Translation, lanes: int, in_warps: bool = False) -> None:
    """Runs `in_warps` have a thread each, so nothing is a vector. Their tables are still laid out as for lanes."""
    operations = [*operations_within(program.shared), *operations_within(program.run)]
    variables = [*program.inputs, *(each for op in operations for each in _defined(op))]
    for variable in variables:
        variable.varying = (lanes > 1 or in_warps) and variable.maker is None and variable.block is program.run
        variable.indexed = variable.by_run = False
    while any([_spread_variation(op) for op in operations]):  # noqa: C419
        pass
    _mark_tables(operations)
    for variable in variables:
        variable.varying &= not in_warps


def simplify(program: Translation) -> None:
    _prune(program)
    _count_uses(program)
    for op in [*operations_within(program.shared), *operations_within(program.run)]:
        _fuse_update(op)
        _fuse_product(op)
    _prune(program)
    _count_uses(program)


def _defined(op: Operation) -> list[Variable]:
    return op.outputs + (op.body.parameters if op.body else [])


def _prune(program: Translation) -> None:
    """Drop the operations, and the values carried by loops, on which no result depends."""
    sources: dict[Variable, list[Variable]] = {}
    for op in [*operations_within(program.shared), *operations_within(program.run)]:
        if op.body is None:
            sources.update(dict.fromkeys(op.outputs, op.inputs))
            continue
        for first, now, following, last in zip(op.inputs, op.body.parameters, op.body.results, op.outputs, strict=True):
            sources[now], sources[last] = [first, following, op.body.parameters[0]], [now]
    needed, pending = set(), list(program.run.results)
    while pending:
        if (variable := pending.pop()) not in needed:
            needed.add(variable)
            pending += sources.get(variable, ())

    def prune(block: Block) -> None:
        block.operations = [op for op in block.operations if not needed.isdisjoint(op.outputs)]
        for op in block.operations:
            if body := op.body:
                kept = [index for index, each in enumerate(body.parameters) if each in needed]
                lists = op.inputs, op.outputs, body.parameters, body.results
                op.inputs, op.outputs, body.parameters, body.results = ([each[i] for i in kept] for each in lists)
                prune(body)

    prune(program.shared)
    prune(program.run)


def _count_uses(program: Translation) -> None:
    def count(block: Block) -> None:
        seen = set(block.results)
        for op in reversed(block.operations):
            inner = op.body.free if op.body else []
            op.last_uses = [
                each for each in dict.fromkeys(op.inputs + inner) if each.block is block and each not in seen
            ]
            seen.update(op.last_uses)
        for variable in [*(each for op in block.operations for each in op.inputs), *block.results]:
            variable.uses += 1
            variable.in_loop |= variable.block is not block

    operations = [*operations_within(program.shared), *operations_within(program.run)]
    for variable in [*program.inputs, *(each for op in operations for each in _defined(op))]:
        variable.uses, variable.in_loop = 0, False
    for block in program.shared, program.run, *(op.body for op in operations if op.body):
        count(block)
    for op in program.shared.operations:
        op.last_uses = [each for each in op.last_uses if not each.in_loop]


def _fuse_update(op: Operation) -> None:
    """The derivative of a read is an update of zeros that is then added. Adding in place spares two passes."""
    for side, term in enumerate(op.inputs if op.name == "add_any" else ()):
        update = term.maker
        if update and update.name in _ADDING and term.uses == 1 and _is_zero(update.inputs[0]):
            op.name, op.inputs, op.params = (
                _ADDING[update.name],
                [op.inputs[1 - side], *update.inputs[1:]],
                update.params,
            )
            return


def _is_zero(variable: Variable) -> bool:
    if variable.maker and variable.maker.name == "broadcast_in_dim":
        return _is_zero(variable.maker.inputs[0])
    return variable.constant is not None and not variable.constant.any()


def _fuse_product(op: Operation) -> None:
    """A product that is only added joins its sum. That is decided here so as not to depend on what runs share."""
    for side, term in reversed(list(enumerate(op.inputs))):
        product = term.maker
        if product and product.name == "mul" and term.uses == 1 and term.dtype == product.inputs[0].dtype:
            if op.name == "reduce_sum":
                op.name, op.inputs, op.params = "sum_of_products", product.inputs, product.params | op.params
            elif op.name in ("add", "add_any", "sub"):
                op.params = {"negated": None if op.name != "sub" else "product" if side else "term"}
                op.params["finite"] = "finite" in product.params
                op.name, op.inputs = "multiply_add", [*product.inputs, op.inputs[1 - side]]


def _spread_variation(op: Operation) -> bool:
    """Whether it found another variable that differs between lanes."""
    if op.body is None:
        found = op.outputs if any(each.varying for each in op.inputs) else []
    else:
        masked, found = op.body.parameters[0].varying, []
        for first, now, following, last in zip(op.inputs, op.body.parameters, op.body.results, op.outputs, strict=True):
            # While lanes drop out of a loop, those that remain still agree on a counter.
            found += [now] * (first.varying or following.varying or (masked and now.shape != ()))
            found += [last] * (now.varying or masked)
    found = [each for each in found if not each.varying]
    for variable in found:
        variable.varying = True
    return bool(found)


def _mark_tables(operations: list[Operation]) -> None:
    """A table keeps its layout through updates and loops, so the way in which it is indexed anywhere counts for all."""
    groups: dict[Variable, list[Variable]] = {}

    def unite(*variables: Variable) -> None:
        group = list(dict.fromkeys(each for variable in variables for each in groups.get(variable, [variable])))
        groups.update(dict.fromkeys(group, group))

    for op in operations:
        if op.body:
            for same in zip(op.inputs, op.body.parameters, op.body.results, op.outputs, strict=True):
                # A table that is made once and copied into a loop can be the start of several others.
                unite(*same[same[0].block is not same[-1].block or same[0].uses > 1 :])
        elif op.name in UPDATES or op.name in _RESHAPES:
            unite(op.inputs[0], op.outputs[0])
    for op in operations:
        if op.name in READS | UPDATES:
            indices, row = _access(op)
            varying = any(each.varying for each in indices)
            for table in groups.get(op.inputs[0], op.inputs[:1]):
                table.indexed |= not varying and any(each.block.depth > 1 for each in indices)
                table.by_run |= (
                    varying and table.varying and row > 1 and table.size > max(SMALL // 2, _MOST_SELECTED * row)
                )


def _access(op: Operation) -> tuple[list[Variable], int]:
    """The indices of a read or an update, and the number of entries that each of them picks."""
    if op.name.startswith("scatter"):
        return op.inputs[1:2], math.prod(
            op.inputs[2].shape[a] for a in op.params["dimension_numbers"].update_window_dims
        )
    if op.name == "gather":
        return op.inputs[1:], math.prod(op.params["slice_sizes"])
    return (op.inputs[1:], op.outputs[0].size) if op.name in READS else (op.inputs[2:], op.inputs[1].size)
