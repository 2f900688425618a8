"""Rules against hand-written loops on the play that they saw, and their mean fields against their equations."""

import jax.numpy as jnp
import numpy as np
import pytest
import truth
from scipy.integrate import solve_ivp
from scipy.special import softmax
from truth import KEY, close

import jaxmal as jm
from jaxmal import dynamics, learners
from jaxmal.dynamics import MeanField

PAYOFFS = np.random.default_rng(0).random((2, 3, 3))
GAME, X, Y = jm.NormalFormGame(PAYOFFS), np.array([0.2, 0.3, 0.5]), np.array([0.6, 0.3, 0.1])
REWARDS, TRANSITIONS, POLICY = truth.random_arrays(0, (2, 2), 3)
MARKOV, TABLES = jm.MarkovGame(REWARDS, TRANSITIONS, 0.8), list(map(jm.QValues, POLICY))


def played(learner, start):
    """The run, and for each step the first player's action, as one-hot, and what each would have paid."""
    run = jm.simulate(learner, GAME, start, 40, key=KEY, trace=True)
    return run, [(np.eye(3)[a], PAYOFFS[0, :, b]) for a, b in run.actions.tolist()]


def test_experience_weighted_attraction():
    learner, start = learners.ExperienceWeightedAttraction(0.9, 0.4, 0.7, 2.0, 1.5), (jm.QValues(X), jm.QValues(Y))
    (run, steps), attractions, weight = played(learner, start), X, 1.5
    for chosen, payoffs in steps:
        attractions = (0.9 * weight * attractions + (0.4 + 0.6 * chosen) * payoffs) / (weight := 0.7 * weight + 1)
    close(run.final.policy[0], softmax(2 * attractions), 1e-12)
    chances = [np.asarray(x)[np.arange(40), run.actions[:, k]] for k, x in enumerate(run.policy)]
    close(jm.log_likelihood(learner, GAME, start, run.actions), np.log(chances).sum(), 1e-10)
    mean = (1.35 * X + (0.4 + 0.6 * softmax(2 * X)) * (PAYOFFS[0] @ softmax(2 * Y))) / 2.05
    close(jm.iterate(MeanField(learner), GAME, start, 1).final.q[0], mean, 1e-14)


def test_roth_erev():
    (run, steps), q = played(learner := learners.RothErev(0.1, 0.2, 3.0), (X, Y)), 3 * X
    for chosen, payoffs in steps:
        q = 0.9 * q + payoffs @ chosen * (0.1 + 0.7 * chosen)
    close(run.final.policy[0], q / q.sum(), 1e-12)
    earned = X * (PAYOFFS[0] @ Y)
    q = 2.7 * X + 0.1 * earned.sum() + 0.7 * earned
    close(jm.iterate(MeanField(learner), GAME, (X, Y), 1).final.policy[0], q / q.sum(), 1e-14)


def test_plain_propensities_are_not_taken_for_a_policy():
    class Propensities(learners.Learner):
        def update(self, q, transition):
            return transition.reward * (0.1 + 0.7 * transition.chosen) - 0.1 * q

    end = jm.solve(MeanField(learners.RothErev(0.1, 0.2)), GAME, (X, Y), [0, 1e4]).final.policy
    for learner in learners.RothErev(0.1, 0.2), Propensities():
        points = jm.rest_points(MeanField(learner), GAME, interior=True)
        assert abs(np.array(points.policy) - np.array(end)[:, None]).max((0, 2)).min() < 1e-8


def test_optimistic_hedge():
    (run, steps), logits, last = played(learners.OptimisticHedge(0.3), (X, Y)), np.log(X), 0
    for _, payoffs in steps:
        logits, last = logits + 0.3 * (2 * payoffs - last), payoffs
    close(run.final.policy[0], softmax(logits), 1e-12)
    logits, last = np.log([X, Y]), 0
    for _ in range(5):
        payoffs = np.array([PAYOFFS[0] @ softmax(logits[1]), softmax(logits[0]) @ PAYOFFS[1]])
        logits, last = logits + 0.3 * (2 * payoffs - last), payoffs
    close(
        jm.iterate(MeanField(learners.OptimisticHedge(0.3)), GAME, (X, Y), 5).final.policy, softmax(logits, -1), 1e-12
    )


def transitions_of(run):
    following = [*run.states.tolist()[1:], int(run.final.state)]
    steps = zip(run.states.tolist(), run.actions.tolist(), following, strict=True)
    return [(s, a, REWARDS[0, s, a, b], ahead) for s, (a, b), ahead in steps]


def test_batches():
    inner = learners.QLearning(0.5, learners.Boltzmann(0.5))
    run = jm.simulate(learners.Batched(inner, 7), MARKOV, TABLES, 40, key=KEY, trace=True)
    q, pending = POLICY[0], np.zeros((3, 2))
    for step, (s, a, reward, ahead) in enumerate(transitions_of(run), 1):
        pending[s, a] += 0.5 * (reward + 0.8 * q[ahead].max() - q[s, a])
        if step % 7 == 0:
            q, pending = q + pending / 7, 0 * pending
        close(run.q[0][step], q, 1e-12)
    fields = (jm.vector_field(MeanField(each), MARKOV, TABLES)[0] for each in (learners.Batched(inner, 7), inner))
    close(7 * next(fields), next(fields), 1e-14)
    with pytest.raises(ValueError, match="no mean in a batch"):
        jm.simulate(learners.Batched(learners.Automata(0.1), 3), MARKOV, POLICY, 1, key=KEY)
    with pytest.raises(TypeError, match="whole numbers"):
        jm.simulate(learners.Batched(learners.LenientQ(0.1, inner.exploration), 3), MARKOV, TABLES, 1, key=KEY)


class Traces(learners.QLearning):
    def init(self, start):
        return {"q": start, "trace": 0 * start}

    def q_values(self, memory):
        return memory["q"]

    def update(self, memory, transition):
        return {"q": None, "trace": transition.chosen}

    def update_all(self, memories, transition):
        surprise = self.target(transition) - memories["q"][transition.state, transition.action]
        return {"q": self.learning_rate * surprise * memories["trace"], "trace": -0.4 * memories["trace"]}


def test_a_rule_that_updates_other_states():
    learner = Traces(0.2, learners.EpsilonGreedy(0.3))
    run, q, trace = jm.simulate(learner, MARKOV, TABLES, 40, key=KEY, trace=True), POLICY[0], np.zeros((3, 2))
    for s, a, reward, ahead in transitions_of(run):
        trace[s, a] += 1
        q, trace = q + 0.2 * (reward + 0.8 * q[ahead].max() - q[s, a]) * trace, 0.6 * trace
    close(run.final.q[0], q, 1e-12)
    with pytest.raises(ValueError, match="other states"):
        MeanField(learner)


def test_a_rule_with_random_numbers_of_its_own():
    class Noting(learners.Learner):
        keeps_q, random_numbers = True, 3

        def policy(self, memory, legal):
            return jnp.ones(3) / 3

        def update(self, memory, transition):
            return learners.Assign(transition.random)

    run = jm.simulate(Noting(), GAME, (jm.QValues(X),) * 2, 20_000, key=KEY, trace=True)
    numbers = np.hstack([run.q[0][1:], run.q[1][1:], run.actions])
    close(np.corrcoef(numbers.T), np.eye(8), 0.03)
    close(np.quantile(numbers[:, :6], [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], 0.005)
    for call in lambda: MeanField(Noting()), lambda: jm.log_likelihood(Noting(), GAME, run.final, run.actions):
        with pytest.raises(ValueError, match="random numbers"):
            call()


def test_the_discrete_replicator():
    x, y, model = X, Y, dynamics.DiscreteReplicator()
    for _ in range(10):
        x, y = x * (PAYOFFS[0] @ y) / (x @ PAYOFFS[0] @ y), y * (x @ PAYOFFS[1]) / (x @ PAYOFFS[1] @ y)
    close(jm.iterate(model, GAME, (X, Y), 10).final.policy, [x, y], 1e-13)
    close(jm.vector_field(model, GAME, (X, Y))[0], X * (PAYOFFS[0] @ Y) / (X @ PAYOFFS[0] @ Y) - X, 1e-14)
    points = jm.rest_points(model, jm.PopulationGame([[1, 3], [2, 1]]), interior=True)
    close(points.multipliers.real, [[1 - 2 / 9 * 3 / (5 / 3)]], 1e-10)
    with pytest.raises(ValueError, match="add a constant"):
        jm.iterate(model, jm.games.matching_pennies(), ([1, 0], [1, 0]), 1)


def test_best_response_paths_are_straight_and_then_slide():
    game = jm.PopulationGame([[-1, 2], [0, 1]])
    path = jm.solve(dynamics.BestResponse(), game, ([0.9, 0.1],), ts := np.linspace(0, 3, 13))
    close(path.policy[0][:, 0], np.maximum(0.9 * np.exp(-ts), 0.5), 1e-4)
    found = jm.basins(dynamics.BestResponse(), jm.games.stag_hunt(), ([[0.9, 0.1], [0.1, 0.9]],) * 2)
    close(found.attractors[0][found.label], np.eye(2), 1e-3)
    with pytest.raises(ValueError, match="nash_equilibria"):
        jm.rest_points(dynamics.BestResponse(), game)


def test_mutation_at_a_constant_rate_with_negative_payoffs():
    payoffs, model = PAYOFFS[0] - 5, dynamics.Replicator(mutation=0.05)

    def field(_, x):
        x = x / x.sum()
        return x * (payoffs @ x - x @ payoffs @ x) + 0.05 * (1 / 3 - x)

    expected = solve_ivp(field, (0, 600), [1, 0, 0], t_eval=[0, 5, 600], rtol=1e-12, atol=1e-12).y.T
    close(jm.solve(model, jm.PopulationGame(payoffs), ([1, 0, 0],), [0, 5, 600]).policy[0], expected, 1e-8)
    assert abs(jm.rest_points(model, jm.PopulationGame(payoffs)).policy[0] - expected[-1]).max(-1).min() < 1e-7
