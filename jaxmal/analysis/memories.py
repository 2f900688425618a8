"""What a rule's memory means, read from what the rule computes, so that users' rules are treated like ours."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxmal.analysis.programs import compiled
from jaxmal.core.arrays import Logits, is_logits, normalise
from jaxmal.core.axes import batch_shapes, flatten, replace
from jaxmal.core.checks import is_traced
from jaxmal.dynamics.logits import WithLogits
from jaxmal.dynamics.many_players import in_play
from jaxmal.games.play import Play
from jaxmal.run.system import System

# Of probabilities among the parameters, which may be in float32.
_ROUNDING = 1e-4


def holds_policy(system: System, player: int) -> bool:
    """Whether the rule's memory is the policy itself, as it is for a policy of no special kind."""
    rule, actions = system.rules[player].of_player(0), system.game.num_actions[player]
    example = np.arange(1, actions + 1) / (actions * (actions + 1) / 2)
    if (
        rule.keeps_q
        or player in system.off_simplex
        or getattr(jax.eval_shape(lambda x: rule.init(x), example), "shape", None) != example.shape
    ):
        return False
    with jax.ensure_compile_time_eval():
        memory = rule.init(jax.device_put(example))
    return not is_traced(memory) and np.allclose(memory, example)


@compiled
def rates_and_discounts(system: System) -> list[tuple[Array, Array]]:
    return list(map(system.at(0.0).rate_and_discount, range(len(system.rules))))


def generic(system: System) -> System:
    """One system of the same kind, whose numbers are neither traced nor special, and in which all actions are legal."""
    (leaves, structure), rng = flatten(system), np.random.default_rng(0)

    def one(leaf: Any, batch: tuple[int, ...]) -> np.ndarray:
        shape, dtype = np.shape(leaf)[len(batch) :], jnp.result_type(leaf)
        numbers = rng.uniform(0.3, 0.7, shape)
        return np.asarray(numbers / numbers.sum(-1, keepdims=True) if shape else numbers, dtype)

    example = structure.unflatten(map(one, leaves, batch_shapes(system)))
    return example.with_rules(rule.of_player(0) for rule in example.rules)


def with_memories_read(system: System) -> System:
    """Each model whose policy is a softmax of an array, and whose motion ignores a constant in that, gets `Logits`.

    That constant is then no mode, and the model can rest on a face. Propensities are told from policies too.
    """
    if system.code is None:
        return system
    example = generic(system)
    if not any(paths := [_candidates(example, player) for player in range(len(system.rules))]):
        return system
    fitting, conserved = _fits(example)
    system = replace(system, off_simplex=tuple(player for player, each in enumerate(conserved) if not each))
    chosen = [[path for path, fits in zip(*pair, strict=True) if fits] for pair in zip(paths, fitting, strict=True)]
    return system.with_rules(
        WithLogits(rule, own[0]) if own else rule for rule, own in zip(system.rules, chosen, strict=True)
    )


def _candidates(system: System, player: int) -> list[tuple[Any, ...]]:
    """The paths to the parts of a memory that move, and that have a number for each action."""
    rule, game = system.rules[player], system.game
    if rule.keeps_q or rule.switches or game.num_actions[player] == 1:
        return []
    parts = jax.tree.leaves_with_path(jax.eval_shape(_moving, system)[player], is_leaf=is_logits)
    if any(is_logits(part) for _, part in parts):
        return []
    return [path for path, part in parts if part.shape == game.table_shape(player)]


def _policies(system: System) -> tuple[Array, ...]:
    rng, game = np.random.default_rng(0), system.game
    return tuple(normalise(jnp.exp(rng.uniform(-4, 4, game.table_shape(k)))) for k in range(game.num_players))


@jax.jit
def _moving(system: System) -> Any:
    now = system.prepared().at(0.0)
    return now.moving(now.init(_policies(system)))


@compiled
def _fits(system: System) -> tuple[list[list[Array]], list[Array]]:
    """For each of each player's candidates, whether it holds logits. Also whether each memory keeps its sum."""
    now, policy = system.prepared().at(0.0), _policies(system)

    def fits(player: int, path: tuple[Any, ...]) -> Array:
        model, x = now.rules[player], policy[player]
        rule = WithLogits(model, path)
        (logits, rest), played = jax.vmap(rule.init)(x), jax.vmap(model.policy)
        both = [(Logits(logits.log + shift, logits.weight), rest) for shift in (0, 100)]
        policies = jnp.stack([played(each, x > 0) for each in (jax.vmap(model.init)(x), *map(rule.inner, both))])
        here, shifted = (
            ravel_pytree(in_play(WithLogits.motion, rule, each, Play(now.game, policy), player, jnp.zeros(())))[0]
            for each in both
        )
        return (abs(policies / x - 1) < 1e-7).all() & (abs(shifted - here) <= _ROUNDING * abs(here).max()).all()

    def keeps_sum(motion: Any) -> Array:
        return jnp.array(
            [(abs(x.sum(-1)) <= _ROUNDING * abs(x).max()).all() for x in jax.tree.leaves(motion)], bool
        ).all()

    fitting = [[fits(player, path) for path in _candidates(system, player)] for player in range(len(policy))]
    return fitting, list(map(keeps_sum, now.motion(now.init(policy), 0.0)))
