"""What users' rules compute at this moment, so that compiled code is reused exactly when it is still right."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxmal.core.axes import unbatched_types
from jaxmal.core.checks import is_traced
from jaxmal.core.closures import Closure
from jaxmal.core.fingerprints import Traced
from jaxmal.learners.rule import Rule

if TYPE_CHECKING:
    from jaxmal.run.system import System

_FLAGS = (
    "keeps_q learns switches jumps continuous tracks_small_values multiplicative shift_invariant slides random_numbers"
)
# Tracing these takes a whole model's time, so it is done only for a class that has its own.
_COSTLY = ["motion", "payoffs", "payoff_tables", "mean_update", "mean_feedback"]


class Code(NamedTuple):
    traced: Traced
    flags: tuple[Any, ...]
    reads_time: bool  # Other than through schedules.


def _modules(module: Any) -> Iterator[Any]:
    yield module
    for value in vars(module).values():
        if isinstance(value, eqx.Module):
            yield from _modules(value)


def _is_ours(thing: Any) -> bool:
    return thing.__module__.startswith("jaxmal.")


def with_present_schedules(rule: Rule, dtype: np.dtype) -> Rule:
    def is_closure(node: Any) -> bool:
        return isinstance(node, Closure)

    if not any(map(is_closure, _modules(rule))):
        return rule
    return jax.tree.map(lambda node: node.renewed(0.0, dtype) if is_closure(node) else node, rule, is_leaf=is_closure)


def code_of(system: "System", dtype: np.dtype) -> Code | None:
    """None if all rules are the library's own. Otherwise it traces a call of each of their methods."""
    classes = {type(module) for rule in system.rules for module in _modules(rule) if not _is_ours(type(module))}
    if not classes:
        return None
    costly = any(not _is_ours(getattr(each, name)) for each in classes for name in _COSTLY if hasattr(each, name))

    def calls(step: Any, time: Any, system: "System") -> Any:
        now, game = system.at(time), system.game
        own = {player: rule for player, rule in enumerate(now.rules) if classes & set(map(type, _modules(rule)))}
        results = [rule.of_player(0).sample_calls(game, player, step) for player, rule in own.items()]
        results.append(system.scheduled(time))
        parts = [part for rule in own.values() for part in rule.of_all_players().parts()]
        results.append([each.holds for part in parts for each in part.requirements()])
        if costly and hasattr(now.rules[0], "motion"):
            now = system.prepared().at(time)
            results.append(
                now.motion(now.init([jnp.ones(game.legal_actions(k).shape) for k in range(len(now.rules))]), step)
            )
        return results

    with jax.enable_x64(dtype == np.float64):
        step, time = (jax.ShapeDtypeStruct((), each) for each in (np.int32, dtype))
        traced, captured = Traced.of(calls, step, time, unbatched_types(system, dtype), lifts=is_traced)
    if captured:
        raise TypeError(
            f"A method of {' or '.join(sorted(each.__name__ for each in classes))} reads a traced value from outside "
            "its class. Make that value a field of the rule."
        )
    flags = tuple(
        getattr(part, name, None) for rule in system.rules for part in rule.parts() for name in _FLAGS.split()
    )
    return Code(traced, flags, traced.reads(0))
