"""The predicted spread of learners, against reference values, closed forms and real runs."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from truth import KEY, close

import jaxmal as jm
from jaxmal import learners
from jaxmal.learners import Boltzmann, QLearning

CASES = json.loads((Path(__file__).parent / "data" / "workflows.json").read_text("utf-8"))["fluctuations"]
PENNIES, ZEROS = jm.games.matching_pennies(), [jm.QValues([0.0, 0.0])] * 2
SLOW = jm.MarkovGame(np.array(CASES[1]["rewards"]), CASES[1]["transitions"], 0.5)


@pytest.mark.parametrize("case", CASES)
def test_the_reference_values(case):
    game = jm.MarkovGame(np.array(case["rewards"]), case["transitions"], case["discount"])
    learner = QLearning(case["learning_rate"], Boltzmann(case["temperature"]))
    found = jm.fluctuations(learner, game, list(map(jm.QValues, case["start"])), [0, case["steps"]])
    close(np.array(found.mean.q)[:, -1], case["mean"], 1e-7)
    close(np.array(found.std)[:, -1], case["std"], 1e-7)
    close(np.sqrt(np.diagonal(found.covariance[-1])), np.ravel(case["std"]), 1e-7)
    assert not np.any(found.covariance[0]) and found.mean.saved is None


class Scores(learners.Learner):
    """A user's memory of plain logits, which it slowly forgets."""

    def init(self, start):
        return jnp.log(start)

    def policy(self, memory, legal):
        return jax.nn.softmax(memory)

    def update(self, memory, transition):
        return 0.004 * (transition.payoffs - (memory - memory.mean()))


@pytest.mark.parametrize(
    ("learner", "game"),
    [
        ((learners.SoftmaxPolicyGradient(0.002), QLearning(0.002, Boltzmann(0.5), frozen=0)), SLOW),
        ((learners.Automata(0.002, 0.001), Scores(), learners.Fixed()), jm.games.random_game(KEY, (2, 3, 2))),
        (learners.Hedge(0.002), jm.PopulationGame([[0, 2], [1, 0]])),
        (QLearning(0.002, Boltzmann(2.0)), jm.games.n_player_stag_hunt()),
    ],
    ids=["markov", "three players", "population", "groups"],
)
def test_real_learners_spread_as_predicted(learner, game):
    rules = learner if isinstance(learner, tuple) else (learner,)
    start = [jm.QValues(x) if rule.keeps_q else x for rule, x in zip(rules, jm.uniform_policy(game), strict=True)]
    found = jm.fluctuations(learner, game, start, [0, 1500])
    runs = jm.simulate(learner, game, start, 1500, key=KEY, runs=8000, save_every=1500).final
    ends = [runs.q[k] if rule.keeps_q else runs.policy[k] for k, rule in enumerate(rules)]
    real = np.cov(np.hstack([np.reshape(each, (8000, -1)) for each in ends]).T)
    assert (abs(found.covariance[-1] - real) <= 0.07 * np.sqrt(np.outer(*[np.diagonal(real)] * 2)) + 1e-20).all()
    np.testing.assert_allclose(found.policy_std[0][-1], runs.policy[0].std(0), rtol=0.04)


def test_batches_and_derivatives():
    def spread(rate):
        learner = QLearning(rate, Boltzmann(learners.ExponentialDecay(1.0, 0.01, 0.5)))
        return jm.fluctuations(learner, SLOW, [jm.QValues(np.eye(2))] * 2, [0, 100]).std[0][..., 0, 0].sum(-1)

    low, high = spread(np.array([0.01 - 1e-6, 0.01 + 1e-6]))
    np.testing.assert_allclose(jax.grad(spread)(0.01), (high - low) / 2e-6, rtol=1e-5)


def test_the_stationary_spread_of_an_average():
    """Against a fixed coin, each Q-value is an Ornstein–Uhlenbeck process with the rate α / 2 and the noise α² / 2."""
    learner, start = (QLearning(0.01, Boltzmann(1.0)), learners.Fixed()), (jm.QValues([0.3, -0.2]), [0.5, 0.5])
    found, frequencies = jm.stationary_fluctuations(learner, PENNIES, start), np.array([0, 0.003, 0.1])
    close(found.mean, [[0, 0], [0.5, 0.5]], 1e-12)
    close(found.covariance, np.diag([0.005, 0.005, 0, 0]), 1e-12)
    close(found.spectrum(frequencies)[0], np.outer(5e-5 / (frequencies**2 + 0.005**2), [1, 1]), 1e-9)


@pytest.mark.parametrize(
    ("learner", "game"),
    [(QLearning(0.01, Boltzmann(1.0)), SLOW), ((Scores(), learners.Automata(0.01, 0.01)), jm.games.random_game(KEY))],
)
def test_the_stationary_spread_is_the_limit_of_a_run(learner, game):
    start = [jm.QValues(x) if game.has_states else x for x in jm.uniform_policy(game)]
    found, path = jm.stationary_fluctuations(learner, game, start), jm.fluctuations(learner, game, start, [0, 10**5])
    close(found.covariance, path.covariance[-1], 1e-8)
    angles = (np.arange(2000) + 0.5) / 2000 * np.pi / 2
    area = (found.spectrum(0.003 * np.tan(angles))[1].T * 0.003 / np.cos(angles) ** 2).T.mean(0) / 2
    np.testing.assert_allclose(area, found.std[1] ** 2, rtol=1e-5)


APART = jm.MarkovGame(SLOW.rewards, np.broadcast_to(np.eye(2)[:, None, None], (2, 2, 2, 2)), 0.5)
COORDINATION, COLD = jm.NormalFormGame([np.eye(2)] * 2), QLearning(0.01, Boltzmann(0.1))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jm.fluctuations(QLearning(0.1, learners.EpsilonGreedy(0.1)), PENNIES, ZEROS, [0, 1]), "greedy action"),
        (lambda: jm.fluctuations(learners.Automata(0.1), SLOW, jm.uniform_policy(SLOW), [0, 1]), "memory of earlier"),
        (lambda: jm.fluctuations(learners.LenientQ(0.1, Boltzmann(1.0)), PENNIES, ZEROS, [0, 1]), "memory of earlier"),
        (lambda: jm.fluctuations(learners.Batched(COLD, 3), PENNIES, ZEROS, [0, 1]), "memory of earlier"),
        (lambda: jm.fluctuations(learners.FictitiousPlay(), PENNIES, ZEROS, [0, 1]), "no mean field"),
        (lambda: jm.fluctuations(COLD, APART, [jm.QValues(np.eye(2))] * 2, [0, 1]), "closed classes"),
        (lambda: jm.fluctuations(COLD, COORDINATION, ZEROS, [0, 3000]), "unstable point"),
        (lambda: jm.stationary_fluctuations(COLD, COORDINATION, ZEROS), "not stable"),
        (lambda: jm.stationary_fluctuations(learners.Hedge(0.1), PENNIES, jm.uniform_policy(PENNIES)), "not stable"),
    ],
)
def test_where_the_theory_does_not_hold_it_says_why(call, words):
    with pytest.raises((ValueError, jm.RunError), match=words):
        call()
