"""Ready-made games. Their numbers may be traced, so they can be swept and differentiated."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxmal.core.checks import Numbers, as_count, as_real, enforce, positive, within
from jaxmal.games.base import check_players, check_size
from jaxmal.games.groups import GroupGame
from jaxmal.games.markov import MarkovGame
from jaxmal.games.normal_form import NormalFormGame

_PAPER_NAMES: dict[str, Any] = {"player_names": ("agent 1", "agent 2"), "state_names": ("state 1", "state 2")}


def _table(entries: Any) -> Float[Array, "..."]:
    """Nested lists of numbers as an array; the numbers' own axes come first, as batch axes."""
    flat, shape = jax.tree.leaves(entries), np.shape(jax.tree.map(lambda _: 0, entries))
    stacked = jnp.stack(jnp.broadcast_arrays(*flat), -1)
    return stacked.reshape(stacked.shape[:-1] + shape)


def _numbers(**named: Any) -> list[Array]:
    return [as_real(name, value) for name, value in named.items()]


def _spread(number: Array, axes: int) -> Array:
    return number.reshape(number.shape + (1,) * axes)


def _player_count(players: int, actions: int) -> int:
    """`players`, checked, for a game in which each has this many actions."""
    players = as_count("players", players)
    check_players(players)
    check_size("The payoff table", players * actions**players)
    return players


def two_state_prisoners_dilemma(temptation: Numbers = 1.0, stay: Numbers = 0.9) -> MarkovGame:
    """Table 1(a) of Vrancx et al. Equal actions keep the state with probability `stay`; unequal ones leave it.

    Args:
        temptation: a lone defector's reward.

    Returns:
        A `MarkovGame` of two states. Axes on the numbers make a batch.

    Examples:
        >>> print(jm.games.two_state_prisoners_dilemma().state_names)
        ('state 1', 'state 2')
    """
    temptation, stay = _numbers(temptation=temptation, stay=stay)
    rewards = _table([[[0.3, 0.0], [temptation, 0.2]], [[0.4, 0.0], [temptation, 0.1]]])
    first, second = [stay, 1 - stay], [1 - stay, stay]
    transitions = _table([[[first, second], [second, first]], [[second, first], [first, second]]])
    return MarkovGame((rewards, jnp.swapaxes(rewards, -1, -2)), transitions, action_names=("C", "D"), **_PAPER_NAMES)


def common_interest() -> MarkovGame:
    """Table 1(b) of Vrancx et al.

    Returns:
        A `MarkovGame` of two states.

    Examples:
        >>> print(jm.games.common_interest().state_names)
        ('state 1', 'state 2')
    """
    rewards = [[[0.5, 0.6], [0.6, 0.7]], [[0.0, 1.0], [0.5, 0.0]]]
    transitions = [[[[0.1, 0.9], [0.1, 0.9]], [[0.1, 0.9], [0.9, 0.1]]]] * 2
    return MarkovGame((rewards, rewards), transitions, action_names=(("a1", "a2"), ("b1", "b2")), **_PAPER_NAMES)


def prisoners_dilemma(
    temptation: Numbers = 5, reward: Numbers = 3, punishment: Numbers = 1, sucker: Numbers = 0
) -> NormalFormGame:
    """As in Gomes and Kowalczyk, where action 0 is to defect.

    Args:
        temptation, sucker: the defector's and the cooperator's payoff when they meet.
        reward, punishment: each one's when both cooperate, and when both defect.

    Returns:
        A `NormalFormGame`. Axes on the numbers make a batch.

    Examples:
        >>> print(jm.games.prisoners_dilemma().payoffs[0])
        [[1. 5.]
         [0. 3.]]
    """
    t, r, p, s = _numbers(temptation=temptation, reward=reward, punishment=punishment, sucker=sucker)
    return NormalFormGame.symmetric(_table([[p, t], [s, r]]), action_names=("D", "C"))


def battle_of_the_sexes() -> NormalFormGame:
    """As in Gomes and Kowalczyk.

    Returns:
        A `NormalFormGame`.

    Examples:
        >>> print(jm.games.battle_of_the_sexes().payoffs[0])
        [[2. 0.]
         [0. 1.]]
    """
    return NormalFormGame(([[2, 0], [0, 1]], [[1, 0], [0, 2]]), action_names=("opera", "football"))


def no_pure_equilibrium() -> NormalFormGame:
    """Gomes and Kowalczyk's "game with no equilibrium". It has a mixed one, at (½, ½) for both players.

    Returns:
        A `NormalFormGame`.

    Examples:
        >>> print(jm.games.no_pure_equilibrium().payoffs[0])
        [[2. 3.]
         [4. 1.]]
    """
    return NormalFormGame(([[2, 3], [4, 1]], [[3, 1], [2, 4]]), action_names=(("up", "down"), ("left", "right")))


def matching_pennies() -> NormalFormGame:
    """The first player wins if both choose the same side.

    Returns:
        A `NormalFormGame`.

    Examples:
        >>> print(jm.games.matching_pennies().payoffs[0])
        [[ 1. -1.]
         [-1.  1.]]
    """
    return NormalFormGame.zero_sum([[1, -1], [-1, 1]], action_names=("heads", "tails"))


def stag_hunt() -> NormalFormGame:
    """Hunting stag pays most, but only together. Hare is safe.

    Returns:
        A `NormalFormGame`.

    Examples:
        >>> print(jm.games.stag_hunt().payoffs[0])
        [[4. 0.]
         [3. 2.]]
    """
    return NormalFormGame.symmetric([[4, 0], [3, 2]], action_names=("stag", "hare"))


def hawk_dove(value: Numbers = 2, cost: Numbers = 3) -> NormalFormGame:
    """Hawks fight for a resource, and doves share it or give way.

    Args:
        value: of the resource.
        cost: of a fight, which its two hawks share.

    Returns:
        A `NormalFormGame`. Axes on the numbers make a batch.

    Examples:
        >>> print(jm.games.hawk_dove().payoffs[0])
        [[-0.5  2. ]
         [ 0.   1. ]]
    """
    value, cost = _numbers(value=value, cost=cost)
    payoffs = _table([[(value - cost) / 2, value], [0.0, value / 2]])
    return NormalFormGame.symmetric(payoffs, action_names=("hawk", "dove"))


def rock_paper_scissors(win: Numbers = 1, loss: Numbers = -1, tie: Numbers = 0) -> NormalFormGame:
    """A tie pays the first player `tie` and the second `−tie`, as in Sato, Akiyama and Farmer.

    Args:
        win, loss: what each pays.

    Returns:
        A `NormalFormGame`. Axes on the numbers make a batch.

    Examples:
        >>> print(jm.games.rock_paper_scissors().payoffs[0][0])
        [ 0. -1.  1.]
    """
    win, loss, tie = _numbers(win=win, loss=loss, tie=tie)
    first, second = (_table([[t, loss, win], [win, t, loss], [loss, win, t]]) for t in (tie, -tie))
    return NormalFormGame((first, jnp.swapaxes(second, -1, -2)), action_names=("rock", "paper", "scissors"))


def public_goods(players: int = 3, multiplier: Numbers = 2.0, cost: Numbers = 1.0) -> NormalFormGame:
    """Each cooperator pays `cost` into a pot, which is multiplied and shared by all.

    Args:
        players: their number.
        multiplier: of the pot.

    Returns:
        A `NormalFormGame`. Axes on the numbers make a batch.

    Examples:
        >>> print(jm.games.public_goods().payoffs[0][0, 0, 0])
        1.0
    """
    players = _player_count(players, 2)
    multiplier, cost = (_spread(number, players) for number in _numbers(multiplier=multiplier, cost=cost))
    gives = 1 - np.indices((2,) * players)
    return NormalFormGame([cost * (multiplier * gives.mean(0) - own) for own in gives], action_names=("C", "D"))


def _by_cooperators(payoffs: Callable[[Array], Any], size: int, names: tuple[str, str] = ("C", "D")) -> GroupGame:
    return GroupGame(lambda others: _table(payoffs(others[0])), names, size)


def threshold_public_good(
    size: int = 6, threshold: Numbers = 3, benefit: Numbers = 1.0, cost: Numbers = 0.1
) -> GroupGame:
    """Each cooperator pays `cost`, and all get `benefit` if at least `threshold` of them cooperate.

    Args:
        size: of a group.

    Returns:
        A game with the actions C and D.

    Examples:
        >>> print(jm.action_values(jm.games.threshold_public_good(3, 2), ([0.5, 0.5],))[0].round(2))
        [0.65 0.25]
    """
    threshold, benefit, cost = _numbers(threshold=threshold, benefit=benefit, cost=cost)
    return _by_cooperators(lambda k: [benefit * (k + 1 >= threshold) - cost, benefit * (k >= threshold)], size)


def n_player_stag_hunt(
    size: int = 6, threshold: Numbers = 3, multiplier: Numbers = 5.0, cost: Numbers = 1.0
) -> GroupGame:
    """Each cooperator pays `cost` into a pot, which is multiplied and shared only if at least `threshold` do.

    After Pacheco, Santos, Souza and Skyrms (2009).

    Args:
        size: of a group.

    Returns:
        A game with the actions C and D.

    Examples:
        >>> print(jm.action_values(jm.games.n_player_stag_hunt(4, 2, 6.0), ([1, 0],))[0])
        [5.  4.5]
    """
    threshold, multiplier, cost = _numbers(threshold=threshold, multiplier=multiplier, cost=cost)

    def share(cooperators: Array) -> Array:
        return cooperators * multiplier * cost / size * (cooperators >= threshold)

    return _by_cooperators(lambda k: [share(k + 1) - cost, share(k)], size)


def volunteers_dilemma(size: int = 6, benefit: Numbers = 1.0, cost: Numbers = 0.1) -> GroupGame:
    """Each volunteer pays `cost`, and all get `benefit` if there is one (Diekmann, 1985).

    Args:
        size: of a group.

    Returns:
        A game with the actions "volunteer" and "ignore".

    Examples:
        >>> print(jm.action_values(jm.games.volunteers_dilemma(3), ([0.5, 0.5],))[0].round(2))
        [0.9  0.75]
    """
    benefit, cost = _numbers(benefit=benefit, cost=cost)
    return _by_cooperators(lambda k: [benefit - cost, benefit * (k > 0)], size, ("volunteer", "ignore"))


def ecological_public_good(
    players: int = 2,
    multiplier: Numbers = 1.2,
    cost: Numbers = 5.0,
    impact: Numbers = -5.0,
    collapse: Numbers = 0.2,
    recovery: Numbers = 0.01,
    discount: Numbers = 0.9,
) -> MarkovGame:
    """A public good that defection can collapse, after Barfuss, Donges, Vasconcelos, Kurths and Levin (2020).

    The prosperous state collapses with probability `collapse` times the share of defectors; the degraded one recovers
    with probability `recovery`. Every step that starts or ends degraded pays `impact`.

    Args:
        players: their number.
        multiplier, cost: as in `public_goods`.
        discount: of all players.

    Returns:
        A `MarkovGame` of two states. Axes on the numbers make a batch.

    Examples:
        >>> print(jm.games.ecological_public_good().state_names)
        ('prosperous', 'degraded')
    """
    players = _player_count(players, 2)
    check_size("The reward table", players * 4 * 2**players)
    goods = public_goods(players, multiplier, cost).payoffs
    numbers = _numbers(impact=impact, collapse=collapse, recovery=recovery)
    impact, collapse, recovery = (_spread(number, players) for number in numbers)
    risk = collapse * np.indices((2,) * players).mean(0)

    def by_states(entries: Any) -> Array:
        return jnp.moveaxis(_table(entries), -2, -players - 2)

    return MarkovGame(
        [by_states([[payoff, impact], [impact, impact]]) for payoff in goods],
        by_states([[1 - risk, risk], [recovery, 1 - recovery]]),
        discount,
        next_state_rewards=True,
        action_names=("C", "D"),
        state_names=("prosperous", "degraded"),
    )


def pricing(
    prices: Numbers = 15, players: int = 2, quality: Numbers = 2.0, cost: Numbers = 1.0, differentiation: Numbers = 0.25
) -> NormalFormGame:
    """Price competition under logit demand, with an outside good of quality 0, after Calvano et al. (2020).

    `prices` is a list, or a count of even steps from 1.43 to 1.97. With the default numbers that range just holds the
    competitive price, 1.473, and the monopoly price, 1.925.

    Args:
        quality, cost: of each firm's product.
        differentiation: how little the demand follows the prices.

    Returns:
        A `NormalFormGame`. Axes on the numbers make a batch.

    Examples:
        >>> print(jm.games.pricing([1.5, 1.9]).action_names[0])
        ('1.5', '1.9')
    """
    given = np.asarray(prices)
    count = len(given) if given.ndim else as_count("prices", prices)
    players = _player_count(players, count)
    grid = given.astype(float) if given.ndim else np.linspace(1.43, 1.97, count)
    numbers = _numbers(quality=quality, cost=cost, differentiation=differentiation)
    enforce([positive("differentiation", numbers[-1])])
    quality, cost, differentiation = (_spread(number, players) for number in numbers)
    charged = np.meshgrid(*[grid] * players, indexing="ij")
    appeal = jnp.broadcast_arrays(0.0, *[(quality - price) / differentiation for price in charged])
    demand = jax.nn.softmax(jnp.stack(appeal), axis=0)[1:]
    payoffs = [(price - cost) * sold for price, sold in zip(charged, demand, strict=True)]
    return NormalFormGame(payoffs, action_names=[f"{price:.6g}" for price in grid])


def correlated_gaussian(key: PRNGKeyArray, actions: int = 50, correlation: Numbers = 0.0) -> NormalFormGame:
    """Standard normal payoffs, correlated between the two players in each joint action (Galla and Farmer, 2013).

    Args:
        key: it sets the first player's payoffs, whatever the correlation.
        actions: of each player.
        correlation: from −1, a zero-sum game, to 1, one of common interest.

    Returns:
        A game of two players, or a batch with the correlation's axes.

    Examples:
        >>> first, second = jm.games.correlated_gaussian(jax.random.key(0), 3, -1.0).payoffs
        >>> print((first == -second).all())
        True
    """
    count, (correlation,) = as_count("actions", actions), _numbers(correlation=correlation)
    check_size("The payoff table", 2 * count**2)
    enforce([within("correlation", correlation, -1, 1)])
    (first, other), correlation = jax.random.normal(key, (2, count, count)), _spread(correlation, 2)
    return NormalFormGame((first, correlation * first + jnp.sqrt(1 - correlation**2) * other))


def random_game(
    key: PRNGKeyArray, actions: tuple[int, ...] = (2, 2), states: int | None = None, discount: Numbers | None = None
) -> NormalFormGame | MarkovGame:
    """Payoffs uniform on [0, 1]. Given `states`, a Markov game whose transition rows are uniform on the simplex.

    Args:
        key: a JAX key.
        actions: each player's number of them.
        discount: of a Markov game.

    Returns:
        A `NormalFormGame` or a `MarkovGame`.

    Examples:
        >>> print(jm.games.random_game(jax.random.key(0), (2, 3)).num_actions)
        (2, 3)
    """
    counts = tuple(as_count("actions", count) for count in actions)
    check_players(len(counts))
    rewards_key, transitions_key = jax.random.split(key)
    if states is None:
        if discount is not None:
            raise ValueError("discount needs states: a normal-form game has no discount.")
        check_size("The payoff table", len(counts) * math.prod(counts))
        return NormalFormGame(tuple(jax.random.uniform(rewards_key, (len(counts), *counts))))
    shape = (as_count("states", states), *counts)
    check_size("The reward or transition table", max(shape[0], len(counts)) * math.prod(shape))
    weights = jax.random.exponential(transitions_key, (*shape, shape[0]))
    rewards = jax.random.uniform(rewards_key, (len(counts), *shape))
    return MarkovGame(tuple(rewards), weights / weights.sum(-1, keepdims=True), discount)
