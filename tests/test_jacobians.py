"""Models' Jacobians in games of many states, which come from closed forms."""

import jax
import numpy as np
import pytest
import truth
from truth import close

import jaxmal as jm
from jaxmal import dynamics, learners
from jaxmal.games.excursions import mean_reward_rates
from jaxmal.games.jacobians import JacobianPlay
from jaxmal.games.play import Play

STATES = 16


def game_of(kind):
    rewards, transitions, _ = truth.random_arrays(0, (2, 2), STATES)
    rng = np.random.default_rng(1)
    if kind == "successors":
        following = rng.integers(STATES, size=(STATES, 2, 2))
        following[:, 0, 0] = np.roll(np.arange(STATES), 1)
        return jm.MarkovGame(rewards, successors=following)
    if kind == "next-state rewards":
        return jm.MarkovGame(rng.random((2, *transitions.shape)), transitions, next_state_rewards=True)
    if kind == "a rare state":
        transitions[..., 0] *= 1e-5
    if leak := {"nearly reducible": 1e-20, "slowly mixing": 1e-9}.get(kind):
        transitions[:8, ..., 8:] *= leak
        transitions[8:, ..., :8] *= leak
    return jm.MarkovGame(rewards, transitions / transitions.sum(-1, keepdims=True))


def policy_of(logits):
    return tuple(jax.nn.softmax(logits))


@pytest.mark.parametrize(
    "kind", ["dense", "successors", "next-state rewards", "a rare state", "slowly mixing", "nearly reducible"]
)
def test_closed_forms_match_the_derivative_of_the_solve(kind):
    game, logits = game_of(kind), np.random.default_rng(2).normal(size=(2, STATES, 2))

    def slopes(kind):
        def quantities(logits):
            play = kind(game, policy_of(logits))
            return jax.numpy.log(play.stationary), play.state_games[1], mean_reward_rates(play, 0)

        return jax.jit(jax.jacfwd(quantities))(logits)

    for found, expected in zip(slopes(JacobianPlay), slopes(Play), strict=True):
        close(found, expected, 1e-9)


@pytest.mark.parametrize("model", [dynamics.StateCoupledReplicator(), dynamics.MeanField(learners.Automata(0.5))])
def test_derivatives_of_a_field_match_finite_differences(model):
    rewards, transitions, _ = truth.random_arrays(0, (2, 2), STATES)
    logits, direction = np.random.default_rng(2).normal(size=(2, 2, STATES, 2))

    def field(numbers, scale=1.0):
        game = jm.MarkovGame(scale * np.asarray(rewards), transitions)
        return jm.vector_field(model, game, policy_of(logits + numbers[0] * direction + numbers[1] * logits))[0][:, 0]

    point = np.array([0.1, 0.2])
    expected = truth.finite_differences(field, point)
    close(jax.jacfwd(field)(point), expected, 1e-9)
    close(jax.grad(lambda point: field(point).sum())(point), expected.sum(0), 1e-9)
    close(jax.jacfwd(lambda scale: field(point, scale))(0.5), field(point), 1e-9)
