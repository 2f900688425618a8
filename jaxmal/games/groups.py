"""One population that plays in groups."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmal.core.arrays import weighted_sum
from jaxmal.core.axes import own_axes, replace
from jaxmal.core.checks import Requirement, TooLargeError, as_count, as_real, is_traced, on_host
from jaxmal.core.tables import row
from jaxmal.games.base import Game, Policy
from jaxmal.games.counts import all_counts, hypergeometric, index_of_counts, multinomial, number_of_counts

MAX_PAYOFFS = 10**7
# The chances of larger groups in a finite population would overflow.
MAX_IN_POPULATION = 1400
# From a payoff that is written with `if` or with NumPy.
_NEEDS_VALUES = jax.errors.JAXTypeError, jax.errors.JAXIndexError


class GroupGame(Game):
    """`f[a] = Σ_k P(k) payoff(k)[a]`, where k counts the actions of a group's other members, who are drawn at random.

    Its policy is that of a `PopulationGame`. It keeps a payoff for each action and each k, up to 10⁷ in all: that is
    groups of 2,581 with three actions, or 245 with four.

    Args:
        payoff: from the integers k `(actions,)`, which sum to `size − 1`, to each own action's payoff. Numbers that
            it closes over can be swept and differentiated. Leading axes on its result make a batch of games.
        actions: a count or a list of names.
        size: of a group.

    Examples:
        >>> game = jm.GroupGame(lambda others: jnp.array([others[0] - 1, 0]), ["join", "stay out"], 5)
        >>> print(jm.action_values(game, ([0.5, 0.5],))[0])
        [1. 0.]
    """

    # In the order of `all_counts`.
    payoffs: Float[Array, "... ways actions"] = eqx.field(metadata=own_axes(2))
    size: int = eqx.field(static=True)

    def __init__(self, payoff: Callable[[Array], Any], actions: int | Sequence[str], size: int) -> None:
        super().__init__(list(actions) if isinstance(actions, tuple) else actions)
        self.size, (count,) = as_count("size", size, most=MAX_PAYOFFS), self.num_actions
        if not callable(payoff):
            raise TypeError(f"payoff is {payoff!r:.60}, but needs to be a function of the other members' counts.")
        if min(count, self.size) > 30 or count * number_of_counts(self.size - 1, count) > MAX_PAYOFFS:
            raise TooLargeError(
                f"Groups of {self.size:,} with {count:,} actions have more than {MAX_PAYOFFS:,} payoffs, the limit."
            )
        self.payoffs = _tabulated(payoff, all_counts(self.size - 1, count))

    def requirements(self) -> Iterator[Requirement]:
        holds = abs(payoffs := on_host(self.payoffs)) < np.inf
        if not is_traced(holds) and not holds.all():
            others = all_counts(self.size - 1, *self.num_actions)[np.argwhere(~holds)[0, -2]]
            raise ValueError(f"payoff({others.tolist()}) has {payoffs[~holds][0]}, but needs to be finite.")
        yield Requirement("payoffs", payoffs, holds, "needs to be a finite number")

    @property
    def reward_arrays(self) -> tuple[Array, ...]:
        return (self.payoffs,)

    def with_rewards(self, rewards: Sequence[Array]) -> Self:
        return replace(self, payoffs=rewards[0])

    def reward_bounds(self, player: int) -> tuple[Array, Array]:
        return self.payoffs.min(), self.payoffs.max()

    def payoff_distribution(self, policy: Policy) -> tuple[tuple[Array, Array], ...]:
        return ((multinomial(policy[0], self.size - 1), self.payoffs),)

    def expected_payoffs(self, policy: Policy) -> Policy:
        return (weighted_sum(*self.payoff_distribution(policy)[0]),)

    def payoffs_among(self, counts: Float[Array, " kinds"], size: int, kinds: Any = None) -> Float[Array, " kinds"]:
        payoffs, others = self.payoffs, self.size - 1
        if kinds is not None:
            ways = all_counts(others, len(counts))[..., None] * (kinds[:, None] == np.arange(payoffs.shape[-1]))
            payoffs = payoffs[index_of_counts(ways.sum(1, dtype=np.int32), others)][:, kinds]
        chances = jax.vmap(lambda own: hypergeometric(counts - own, size - 1, others))(jnp.eye(len(counts)))
        return (chances * payoffs.T).sum(-1)

    def check_population(self, size: int) -> None:
        if self.size > min(size, MAX_IN_POPULATION):
            most = f"the population has only {size:,}" if self.size > size else f"the limit is {MAX_IN_POPULATION:,}"
            raise ValueError(f"A group has {self.size:,} members, but {most}.")

    @property
    def random_numbers(self) -> int:
        return self.size - 1

    def sample_payoffs(self, policy: Policy, actions: tuple[Array, ...], random: Float[Array, " numbers"]) -> Policy:
        totals = jnp.cumsum(policy[0])
        so_far = (random * totals[-1] < totals[:, None]).sum(-1, dtype=np.int32)
        return (row(self.payoffs, index_of_counts(jnp.diff(so_far, prepend=np.int32(0)), self.size - 1)),)


def _tabulated(payoff: Callable[[Array], Any], counts: np.ndarray) -> Float[Array, "... ways actions"]:
    def one(others: Any) -> Any:
        result = as_real("The result of payoff", payoff(others))
        if result.shape[-1:] != others.shape:
            raise ValueError(
                f"payoff returns the shape {result.shape}, but needs one number per action, {others.shape}."
            )
        return result

    try:
        return jax.jit(jax.vmap(one, out_axes=-2))(counts)
    except _NEEDS_VALUES:
        rows = [one(others) for others in counts.astype(int)]
        return as_real("payoffs", (jnp if is_traced(rows) else np).stack(rows, -2))
