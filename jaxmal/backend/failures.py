"""Collects the statuses of the batches within a traced function, in place of raising for them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jaxtyping import Array, Bool

from jaxmal.backend.programs import BATCH
from jaxmal.core.dataflow import CALLS, equations_within, needed, scan_operands

type Outcome = tuple[Sequence[Any], Bool[Array, ""]]


def with_failure(closed: Any, *arguments: Any) -> Outcome:
    """A jaxpr's results, and whether a batch failed that was to raise. It follows calls, loops and branches."""
    jaxpr, failed = getattr(closed, "jaxpr", closed), jnp.array(False)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in needed(jaxpr):
        results, own = _equation(equation, list(map(read, equation.invars)), jaxpr)
        values.update(zip(equation.outvars, results, strict=True))
        failed = failed if own is None else failed | own
    return list(map(read, jaxpr.outvars)), failed


def _equation(equation: Any, operands: list[Any], jaxpr: Any) -> tuple[Sequence[Any], Array | None]:
    primitive, params = equation.primitive, equation.params
    within = equations_within(jaxpr.replace(eqns=[equation]))
    match any(each.primitive.name == BATCH and each.params["throw"] for each in within) and primitive.name:
        case name if name == BATCH:
            results = primitive.bind(*operands, **params | {"throw": False})
            return results, results[-1].any()
        case name if name in CALLS:
            return with_failure(params[CALLS[name]], *operands)
        case "cond":
            branches = [lambda *given, each=each: with_failure(each, *given) for each in params["branches"]]
            return jax.lax.switch(operands[0], branches, *operands[1:])
        case "scan":
            return _scan(params, *scan_operands(operands, params))
        case "while":
            return _while(operands, **params)
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results], None


def _scan(params: dict[str, Any], constants: list[Any], first: list[Any], scanned: list[Any]) -> Outcome:
    def step(carry: Any, rows: list[Any]) -> tuple[Any, Any]:
        results, failed = with_failure(params["jaxpr"], *constants, *carry[0], *rows)
        return (results[: len(first)], carry[1] | failed), results[len(first) :]

    (last, failed), rows = jax.lax.scan(step, (first, jnp.array(False)), scanned, params["length"], params["reverse"])
    return [*last, *rows], failed


def _while(operands: list[Any], *, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int) -> Outcome:
    def tested(values: Sequence[Any], failed: Array) -> Any:
        (going,), own = with_failure(cond_jaxpr, *operands[:cond_nconsts], *values)
        return values, failed | own, going

    def step(carry: Any) -> Any:
        old, failed, going = carry
        new, own = with_failure(body_jaxpr, *operands[cond_nconsts:][:body_nconsts], *old)
        # Under `vmap` the condition has the first axes of all values, and those that are done have to stay.
        kept = [jnp.where(going.T, x.T, y.T).T for x, y in zip(new, old, strict=True)] if going.ndim else new
        return tested(kept, failed | own)

    first = tested(operands[cond_nconsts + body_nconsts :], jnp.array(False))
    return jax.lax.while_loop(lambda carry: carry[2].any(), step, first)[:2]
