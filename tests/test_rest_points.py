import jax
import jax.numpy as jnp
import numpy as np
import pytest
import truth
from truth import PAPERS, PEERS, close, coordinates, paper_game, policy_of

import jaxmal as jm
from jaxmal.dynamics import BoltzmannQ, Logit, MeanField, Replicator, ReplicatorMutator, StateGameReplicator
from jaxmal.learners import EpsilonGreedy, Fixed, QLearning

RPS = np.array([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]])


def row_at(found, point):
    distances = abs(np.concatenate([x[..., 0].reshape(len(found), -1) for x in found.policy], -1) - point).max(-1)
    assert distances.min() < 1e-6
    return distances.argmin()


def test_corners_and_interior_of_the_stag_hunt(float32):
    found = jm.rest_points(Replicator(), jm.games.stag_hunt())
    rows = [row_at(found, point) for point in ([1, 1], [0, 0], [1, 0], [2 / 3, 2 / 3])]
    assert len(found) == 5 and found.stability[rows].tolist() == ["stable", "stable", "unstable", "saddle"]
    assert found.nash[rows].tolist() == [True, True, False, True]
    close(found.eigenvalues[rows].real, [[-1, -1], [-2, -2], [2, 1], [2 / 3, -2 / 3]], 1e-6)
    assert "0.6667 stag + 0.3333 hare" in repr(found)


def test_a_continuum_is_flagged_once():
    found = jm.rest_points(
        Replicator(), jm.NormalFormGame(([[-3, 3], [-3, 5]], [[2, 7], [4, 2]]), action_names=["stag", "hare"])
    )
    assert len(found) == 5 and found.continuum.sum() == 1
    assert (
        found.policy[1][found.continuum].tolist() == [[1, 0]]
        and found.stability[row_at(found, [0, 1])] == "undetermined"
    )


def test_the_centre_of_rock_paper_scissors():
    for loss, stability in [(-1, "neutral"), (-0.5, "stable"), (-2, "unstable")]:
        found = jm.rest_points(Replicator(), jm.PopulationGame(1e-6 * np.where(RPS < 0, loss, RPS)))
        assert found.stability.tolist() == ["saddle"] * 3 + [stability]
        close(1e6 * abs(found.eigenvalues[3].imag), [(1 - loss) / 2 / np.sqrt(3)] * 2, 1e-9)


def test_a_kink_is_undetermined_and_fixed_players_need_a_base():
    found = jm.rest_points(jm.dynamics.Smith(), jm.games.stag_hunt())
    assert found.stability.tolist() == ["stable", "stable", "undetermined"] and found.nash.all()
    models = Logit(0.5), Fixed()
    with pytest.raises(ValueError, match="base="):
        jm.rest_points(models, jm.games.stag_hunt())
    found = jm.rest_points(models, jm.games.stag_hunt(), base=([0.5, 0.5], [1, 0]))
    close(found.policy[0], [truth.softmax([8, 6])], 1e-12)
    close(found.eigenvalues.real, [[-1]], 1e-12)


def test_exact_automata_match_the_reference():
    found = jm.rest_points(MeanField(jm.learners.Automata(1.0)), paper_game("PD"))
    points = np.asarray(coordinates(found.policy))
    stable = {"{}{},{}{}".format(*(1 - row).astype(int)) for row in points[found.stability == "stable"]}
    assert stable == set(PAPERS["p1_PD_eq5_stable_corners"])
    distances = abs(points - PAPERS["p1_PD_symmetric_saddles"]["rest_eq5"]).max(-1)
    assert distances.min() < 1e-9 and found.stability[distances.argmin()] == "saddle"


def test_greedy_fixed_points_and_sliding_ones():
    for name, expected in PAPERS["p2_PD_pseudo_equilibria"]["by_eps"].items():
        epsilon = np.divide(*map(int, name.split("/")))
        found = jm.rest_points(MeanField(QLearning(0.1, EpsilonGreedy(epsilon))), jm.games.prisoners_dilemma())
        close(found.q[0][~found.sliding], [[1 + 2 * epsilon, 1.5 * epsilon]], 1e-12)
        close(found.eigenvalues[0].real, np.repeat([-0.05 * epsilon, -0.1 + 0.05 * epsilon], 2), 1e-12)
        close(np.sort(found.q[1][found.sliding, 0]), [entry["q"] for entry in expected], 1e-10)


def test_logit_equilibria_match_gambit_and_sgamesolver():
    case = PEERS["gambit_qre_2x3"]
    game, temperatures = jm.NormalFormGame(case["inputs"]["payoffs"]), 1 / np.array(case["outputs"]["lambda_reached"])
    found = jm.find_rest_point(BoltzmannQ(temperatures), game, jm.uniform_policy(game))
    close(np.concatenate(found, -1), [np.concatenate(each) for each in case["outputs"]["profiles"]], 1e-6)
    case = PEERS["sg_3state_qre_lambda5"]
    game = jm.MarkovGame(np.swapaxes(case["inputs"]["u"], 0, 1), case["inputs"]["phi"], 0.9)
    close(
        np.stack(jm.find_rest_point(Logit(0.2), game, jm.uniform_policy(game)), 1), case["outputs"]["strategies"], 1e-5
    )


def test_a_root_in_a_sweep():
    def root(temperature):
        return jm.find_rest_point(BoltzmannQ(temperature), jm.games.stag_hunt(), ([0.5, 0.5],) * 2)[0][0]

    temperatures = np.array([1.0, 2.0])
    found = jm.sweep(root, {"temperature": temperatures}).value.values
    close(found, 1 / (1 + np.exp(-(3 * found - 2) / temperatures)), 1e-12)


def test_a_root_and_its_derivative_in_the_game():
    def root(numbers):
        game = jm.games.two_state_prisoners_dilemma(*numbers)
        return coordinates(jm.find_rest_point(StateGameReplicator(), game, policy_of([0.1, 0.1, 0.5, 0.5])))

    numbers = np.array([1.0, 0.9])
    close(root(numbers), PAPERS["p1_PD_symmetric_saddles"]["rest_state_game"], 1e-9)
    close(jax.jacrev(root)(numbers), truth.finite_differences(root, numbers), 1e-7)


def test_a_greedy_root_its_derivative_and_its_failure(float32):
    def root(epsilon, guess=(1.0, 0.0), throw=True):
        model = MeanField(QLearning(0.1, EpsilonGreedy(epsilon)))
        return jm.find_rest_point(model, jm.games.prisoners_dilemma(), [jm.QValues(np.array(guess))] * 2, throw=throw)[
            0
        ].values

    close(jax.vmap(jax.jacfwd(root))(jnp.array([0.2, 0.4])), [[2, 1.5]] * 2, 1e-4)
    assert np.isnan(root(0.2, (0.0, 1.0), throw=False)).all()
    with pytest.raises(jm.RunError, match="no rest point"):
        root(0.2, (0.0, 1.0))


def test_continuation_finds_the_separate_branch_and_its_fold():
    result = jm.continuation(lambda temperature: (BoltzmannQ(temperature), jm.games.stag_hunt()), (0.1, 2))
    assert result.kind.tolist() == ["fold"]
    close(result.parameter, [0.3212], 1e-4)
    coldest = np.sort(
        np.concatenate([branch.policy[0][abs(branch.parameter - 0.1) < 1e-9, 0] for branch in result.branches])
    )
    close(coldest, 1 / (1 + np.exp(-(3 * coldest - 2) / 0.1)), 1e-9)
    assert len(coldest) == 3 and np.diff(coldest).min() > 0.2


def test_continuation_switches_branch_at_a_pitchfork():
    game = jm.NormalFormGame.symmetric(np.eye(2), action_names=["stag", "hare"])
    result = jm.continuation(lambda temperature: (BoltzmannQ(temperature), game), (0.1, 2))
    assert result.kind.tolist() == ["branch"] and len(result.branches) == 2
    close(result.parameter, [0.5], 1e-6)


def test_continuation_marks_a_hopf_point():
    def problem(rate):
        return ReplicatorMutator(rate + (1 - 3 * rate) * jnp.eye(3)), jm.PopulationGame(np.where(RPS < 0, -2, RPS) + 3)

    result = jm.continuation(problem, (0.002, 0.2))
    # The centre's eigenvalues have real part (1 − 3μ) (8/3 + 1/6) − 8/3.
    assert result.kind.tolist() == ["hopf"]
    close(result.parameter, [1 / 51], 1e-6)


def test_continuation_leaves_a_corner_for_the_interior():
    result = jm.continuation(
        lambda value: (Replicator(), jm.PopulationGame(jm.games.hawk_dove(value).payoffs[0])), (1, 4)
    )
    close(result.parameter, [3], 1e-6)
    (mixed,) = [branch for branch in result.branches if (branch.policy[0] > 0).all()]
    close(mixed.policy[0][:, 0], mixed.parameter / 3, 1e-9)


def test_lyapunov_exponents_at_a_corner_and_in_chaos():
    close(
        jm.lyapunov_exponents(
            Replicator(), jm.NormalFormGame(([[4, 0], [3, 2]], [[6, 3], [0, 2]])), ([0.9, 0.1], [0.8, 0.2])
        ),
        [-1, -3],
        1e-6,
    )
    # Rounding decides how long one chaotic orbit clings to a regular one, so each start has seven copies close by.
    k = (np.array([1, 2, 20]) + 1e-9 * np.arange(7)[:, None]).reshape(-1, 1)
    start = np.hstack([0 * k + 0.5, 0.01 * k, 0.5 - 0.01 * k]), [0.5, 0.25, 0.25]
    regular, chaotic = (
        jm.lyapunov_exponents(Replicator(), jm.games.rock_paper_scissors(tie=tie), start, 5000) for tie in (0, 0.5)
    )
    close(chaotic + chaotic[:, ::-1], 0, 5e-3)
    largest = np.reshape(chaotic[:, 0], (7, 3))
    assert abs(regular).max() < 5e-3 and np.median(largest[:, :2], 0).min() > 0.02 and largest[:, 2].max() < 5e-3


@pytest.mark.parametrize(
    ("states", "analysis"),
    [
        (300, jm.find_rest_point),
        (100, lambda model, game, _: jm.rest_points(model, game, interior=True)),
        (100, jm.lyapunov_exponents),
    ],
)
def test_work_that_would_not_finish_is_refused(states, analysis):
    rewards, transitions, policy = truth.random_arrays(0, (2, 2), states)
    with pytest.raises(ValueError, match="but the limit is"):
        analysis(StateGameReplicator(), jm.MarkovGame(rewards, transitions), policy)


@pytest.mark.parametrize(("gain", "discount"), [(1.8, 0.9), (1.4, 0.999)])
def test_continuation_follows_sliding_points_to_their_fold(gain, discount):
    """In the dilemma of Banchio and Mantegazza they meet at ε = 1 − √((2 − g) / g)."""

    def problem(epsilon):
        game = jm.NormalFormGame.symmetric([[2 * gain, gain], [2 + gain, 2]])
        return MeanField(QLearning(0.05, EpsilonGreedy(epsilon), discount=discount)), game

    result = jm.continuation(problem, (0.05, 0.9))
    (branch,) = [each for each in result.branches if each.sliding]
    assert result.kind.tolist() == ["fold"] and set(branch.stability) == {"undetermined"}
    close(result.parameter, [1 - np.sqrt((2 - gain) / gain)], 1e-7)
    points = jm.rest_points(*problem(0.05))
    np.testing.assert_allclose(np.sort(branch.q[0][[0, -1], 0]), np.sort(points.q[0][points.sliding, 0]), 1e-9)
