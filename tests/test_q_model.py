import jax
import jax.numpy as jnp
import numpy as np
import pytest
import truth
from truth import KEY, PAPERS, close, q_start, slides

import jaxmal as jm
from jaxmal.dynamics import MeanField
from jaxmal.learners import EpsilonGreedy, Fixed, QLearning

CASES = ["PD", "BoS", "NoEq"]


def values(result):
    return jnp.concatenate(result.q, -1)


def limit(name, taus):
    learner, game, start = slides(name)
    return values(jm.solve(MeanField(learner), game, start, 10 * np.array([0, *taus])))[1:]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-12), (False, 1e-5)])
def test_difference_equation(name, x64, tolerance):
    case = PAPERS[f"p2_{name}_model"]
    with jax.enable_x64(x64):
        learner, game, start = slides(name)
        result = jm.iterate(MeanField(learner), game, start, 5000)
    close(np.concatenate(result.q, -1)[case["steps"]], case["Q"], tolerance)
    for q, expected, count in zip(result.q, (case["switches_a"], case["switches_b"]), case["n_switches"], strict=True):
        switches = 1 + np.flatnonzero(np.diff(np.argmax(np.asarray(q), -1)))
        assert switches[:20].tolist() == expected and len(switches) == count


@pytest.mark.parametrize("name", CASES)
def test_ties_are_split_equally(name):
    learner, game, _ = slides(name)
    result = jm.iterate(MeanField(learner), game, q_start(np.zeros(4)), 5000)
    close(values(result)[1], PAPERS[f"p2_{name}_ties"]["0.5"]["Q1"], 1e-12)
    real = jm.simulate(learner, game, q_start(np.zeros(4)), 1000, key=KEY, runs=4000, save_every=1000)
    profiles = 2 * real.q[0][:, -1].argmax(-1) + real.q[1][:, -1].argmax(-1)
    close(np.bincount(profiles, minlength=4) / 4000, PAPERS[f"p2_{name}_ties"]["real_profile_1000"], 0.045)


@pytest.mark.parametrize("name", CASES)
def test_real_learners(name):
    case, steps = PAPERS[f"p2_{name}_real"], PAPERS[f"p2_{name}_model"]["steps"]
    learner, game, start = slides(name)
    result = jm.simulate(learner, game, start, 1000, key=KEY, runs=10_000)
    last = jm.simulate(learner, game, result.final, 4000, key=KEY, save_every=4000)
    assert last.ts.tolist() == [1000, 5000]
    q = np.concatenate([values(result)[:, steps[:-1]], values(last)[:, 1:]], 1)
    assert (abs(q.mean(0) - case["mean"]) <= case["tol"]).all()
    close(np.eye(4)[2 * q[..., :2].argmax(-1) + q[..., 2:].argmax(-1)].mean(0), case["greedy_profile"], 0.03)


def test_continuous_time_through_crossing_and_sliding():
    case = PAPERS["p2_PD_ode"]
    close(limit("PD", [case["switch_tau"], 5, 10])[::2], [case["Q_switch"], case["Q_tau10"]], 2e-3)
    case = PAPERS["p2_BoS_ode"]
    close(
        limit("BoS", [case["entry_tau"], 2, case["exit_tau"]]), [case["Q_entry"], case["Q_tau2"], case["Q_exit"]], 2e-3
    )
    q = limit("NoEq", PAPERS["p2_NoEq_ode"]["first_switch_tau"])
    close(np.concatenate([q[::2, 0] - q[::2, 1], q[1::2, 2] - q[1::2, 3]]), 0, 2e-3)


def test_small_steps_do_not_round_away_in_float32(float32):
    close(limit("BoS", [1, 2, 3])[1], PAPERS["p2_BoS_ode"]["Q_tau2"], 2e-3)
    _, game, start = slides("PD")
    slow = jm.iterate(MeanField(QLearning(1e-5, EpsilonGreedy(0.4))), game, start, 10**6, save_every=10**6)
    close(values(slow)[-1], PAPERS["p2_PD_ode"]["Q_tau10"], 1e-4)


@pytest.mark.parametrize("case", PAPERS["p2_codim2"], ids=lambda case: f"{case['game']}-{case['eps']}")
def test_sliding_on_two_ties(case):
    start = q_start(np.repeat(case["q0"], 2) + [3e-5, 0, 0, 7e-5])
    model = MeanField(QLearning(1.0, EpsilonGreedy(case["eps"])))
    result = jm.solve(model, slides(case["game"])[1], start, np.linspace(0, case["tau"], 4))
    close(values(result)[-1, ::2], np.mean(case["euler"]["1e-06"], 0), 0.005)


def test_fixed_opponent_gives_the_closed_form():
    models, start = (MeanField(QLearning(0.2, EpsilonGreedy(0.2))), Fixed()), (jm.QValues([2.0, 1.0]), [0.8, 0.2])
    result = jm.solve(models, jm.games.prisoners_dilemma(), start, [0, 10])
    close(result.q[0][-1], [1.8 + 0.2 * np.exp(-0.9 * 2), 0.6 + 0.4 * np.exp(-0.1 * 2)], 1e-4)
    assert result.q[1] is None and result.policy[1][-1].tolist() == [0.8, 0.2]


def test_several_states_match_the_formula():
    rewards, transitions, _ = truth.random_arrays(0, (2, 3), 3)
    rng = np.random.default_rng(1)
    q = rng.random((3, 2)), rng.random((3, 3))
    x, y = (0.3 / table.shape[1] + 0.7 * np.eye(table.shape[1])[table.argmax(-1)] for table in q)
    visits = truth.long_run(truth.induced(rewards, transitions, (x, y))[0])
    target = np.einsum("sab,sa->sb", rewards[1] + 0.8 * transitions @ q[1].max(-1), x)
    game = jm.MarkovGame(rewards, transitions, discount=(0.5, 0.8))
    field = jm.vector_field(MeanField(QLearning(0.1, EpsilonGreedy(0.3))), game, tuple(map(jm.QValues, q)))
    close(field[1], 0.1 * visits[:, None] * y * (target - q[1]), 1e-14)


def outcome(numbers, verb, horizon):
    model = MeanField(QLearning(numbers[0], EpsilonGreedy(numbers[1])), resolution=1e-5)
    return values(verb(model, jm.NormalFormGame(numbers[2:10].reshape(2, 2, 2)), q_start(numbers[10:]), horizon))[-1]


def numbers_of(name):
    case = PAPERS[f"p2_{name}_model"]
    return np.concatenate([[case["alpha"], case["eps"]], np.ravel([case["A"], case["B"]]), case["Q0"]])


def test_gradient_of_the_difference_equation():
    def function(numbers):
        return outcome(numbers, jm.iterate, 37)

    close(jax.jacrev(function)(numbers_of("PD")), truth.finite_differences(function, numbers_of("PD")), 1e-7)


@pytest.mark.parametrize(("name", "end"), [("PD", 40), ("BoS", 20), ("BoS", 60)], ids=["crossing", "sliding", "after"])
def test_gradient_through_greedy_switches(name, end):
    numbers = numbers_of(name)
    numbers[10] += 0.05  # Keeps the finite differences away from a second tie.

    def function(numbers):
        return outcome(numbers, jm.solve, np.array([0, end]))

    # The differences see the fixed steps as noise, so they have to be wide.
    np.testing.assert_allclose(
        jax.jacrev(function)(numbers), truth.finite_differences(function, numbers, 3e-3), 0.02, 0.02
    )


def test_gradient_on_two_ties_is_refused():
    numbers = numbers_of("PD")
    numbers[10:] = 6.5, 6.4, 7, 6.9
    with pytest.raises(Exception, match="no derivative"):
        jax.jacrev(lambda numbers: outcome(numbers, jm.solve, np.array([0, 40])))(numbers)


def test_gradient_from_a_tied_start_is_refused():
    learner, game, _ = slides("PD")
    with pytest.raises(Exception, match="no derivative"):
        jax.grad(lambda q: values(jm.solve(MeanField(learner), game, q_start(q), [0, 5]))[-1, 0])(np.zeros(4))


def test_near_two_ties_at_once_it_is_the_difference_equation_that_depends_on_its_step():
    def path(starts, step):
        q, saved, payoffs = starts.copy(), [starts.copy()], np.array([[1, 5], [0, 3]])
        for _ in range(10):
            for _ in range(round(1 / step)):
                x = 0.1 + 0.8 * (q == q.max(-1, keepdims=True))
                q += step * x * (x[::-1] @ payoffs.T - q)
            saved.append(q.copy())
        return np.stack(saved, 2)

    starts = np.random.default_rng(0).uniform(0, 5, (2, 64, 2))
    model = MeanField(jm.learners.QLearning(0.1, jm.learners.EpsilonGreedy(0.2)))
    found = jm.solve(model, jm.games.prisoners_dilemma(), list(map(jm.QValues, starts)), np.linspace(0, 100, 11)).q
    close(found, path(starts, 1e-4), 1e-8)
    changes = abs(np.array(found) - path(starts, 5e-5)).max((0, 2, 3))
    assert np.median(changes) < 1e-4 * np.ptp(starts) and changes.max() > 1e-2
