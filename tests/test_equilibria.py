import itertools
from fractions import Fraction

import jax
import numpy as np
import pytest
import truth
from truth import PAPERS, PEERS, close, coordinates, paper_game

import jaxmal as jm


def same_points(found, expected, tolerance=1e-9):
    found, expected = np.concatenate(found, -1), np.array([np.concatenate(each) for each in expected])
    assert len(found) == len(expected)
    assert abs(found[:, None] - expected).max(-1).min(0).max() < tolerance


def brute_force_regret(rewards, transitions, policy, discount):
    def value(policy, player):
        chain, mean = truth.induced(rewards, transitions, policy)
        if discount is None:
            return truth.long_run(chain) @ mean[:, player]
        return (1 - discount) * np.linalg.solve(np.eye(len(chain)) - discount * chain, mean[:, player])

    def best(k):
        plans = itertools.product(np.eye(policy[k].shape[1]), repeat=len(transitions))
        return max(
            np.max(value([*policy[:k], np.array(plan), *policy[k + 1 :]], k) - value(policy, k)) for plan in plans
        )

    return [best(k) for k in range(len(policy))]


@pytest.mark.parametrize("discount", [None, 0.9])
def test_regret_matches_brute_force(discount):
    for seed in range(8):
        rewards, transitions, policy = truth.random_arrays(seed, (2, 3), 4)
        if seed % 2:  # Deterministic moves make the chains reducible.
            transitions, policy = np.eye(4)[transitions.argmax(-1)], [np.eye(x.shape[1])[x.argmax(-1)] for x in policy]
        close(
            jm.regret(jm.MarkovGame(rewards, transitions, discount), policy),
            brute_force_regret(rewards, transitions, policy, discount),
            1e-12,
        )


def test_regret_in_a_normal_form_and_its_gradient():
    close(jm.regret(jm.games.stag_hunt(), ([0.5, 0.5], [1, 0])), [0.5, 0.5], 1e-15)

    def regret(numbers):
        return jm.regret(jm.games.two_state_prisoners_dilemma(stay=numbers[0]), truth.policy_of(numbers[1:]))

    numbers = np.array([0.8, 0.4, 0.6, 0.7, 0.2])
    close(jax.jacrev(regret)(numbers), truth.finite_differences(regret, numbers), 1e-8)


@pytest.mark.parametrize("name", ["PD", "CI"])
def test_pure_equilibria_of_the_papers_games(name):
    found = jm.pure_equilibria(paper_game(name))
    keys = {"{}{},{}{}".format(*(1 - row).astype(int)) for row in np.asarray(coordinates(found.policy))}
    assert keys == {entry["policy"] for entry in PAPERS[f"p1_{name}_pure_equilibria"]} and found.complete


@pytest.mark.parametrize("name", ["nashpy_all_nash_3x2", "qe_all_nash_4x4_seed26", "qe_all_nash_6x6_seed0"])
def test_bimatrix_lists_match_peers(name):
    found = jm.nash_equilibria(jm.NormalFormGame([PEERS[name]["inputs"][table] for table in "AB"]))
    same_points(found.policy, PEERS[name]["outputs"]["equilibria"])
    assert found.complete and not found.degenerate and found.regret.max() < 1e-12


@pytest.mark.parametrize("x64", [True, False])
def test_degenerate_games_give_their_extreme_equilibria(x64):
    with jax.enable_x64(x64):
        found = jm.nash_equilibria(jm.NormalFormGame(np.array([[[-3, 3], [-3, 5]], [[2, 7], [4, 2]]]) / 7))
        assert found.policy[0].dtype == jax.numpy.zeros(()).dtype
    same_points(found.policy, [[[0, 1], [1, 0]], [[2 / 7, 5 / 7], [1, 0]]], 1e-7)
    assert found.degenerate and "degenerate" in repr(found)
    assert [len(jm.nash_equilibria(jm.NormalFormGame(np.zeros((2, *shape))))) for shape in ((1, 1), (2, 3))] == [1, 6]


def test_a_huge_penalty_excuses_no_regret():
    payoffs = np.random.default_rng(0).random((3, 3, 2, 2))
    payoffs[0, 2] = -1e9
    found = jm.nash_equilibria(jm.NormalFormGame(payoffs))
    assert len(found) and found.regret.max() < 1e-5
    payoffs = np.random.default_rng(2).random((2, 4, 4))
    without = jm.nash_equilibria(jm.NormalFormGame(payoffs[:, :3]))
    payoffs[0, 3, 1:] = -1e9
    found = jm.nash_equilibria(jm.NormalFormGame(payoffs))
    assert (found.regret < 1e-12).all() and found.complete
    payoffs[0, 3] = -1e9
    found = jm.nash_equilibria(jm.NormalFormGame(payoffs))
    assert found.complete and not found.policy[0][:, 3].any()
    close(found.policy[1], without.policy[1], 1e-12)
    points = jm.rest_points(jm.dynamics.Replicator(), jm.PopulationGame([[3, 0, 0], [5, 1, 0], [-1e9] * 3]))
    close(points.policy[0][points.nash], [[0, 1, 0]], 0)


def test_known_counts():
    assert len(jm.nash_equilibria(jm.NormalFormGame.symmetric(np.diag([1, 2, 3, 4, 5, 6])))) == 2**6 - 1
    same_points(jm.nash_equilibria(jm.PopulationGame(jm.games.hawk_dove().payoffs[0])).policy, [[[2 / 3, 1 / 3]]])
    rng = np.random.default_rng(0)
    for _ in range(20):
        found = jm.nash_equilibria(jm.NormalFormGame(rng.normal(size=(2, 7, 9)) * 1e6 - 1e8))
        assert len(found) % 2 == 1 and found.regret.max() < 1e-4


def test_a_continuum_that_no_equal_payoffs_betray():
    # The last row is the mean of the others, and so a best reply wherever both of them are.
    first, second = np.array([[4, 0, -1], [0, 4, -2], [2, 2, -3]]), np.array([[0, 3, -1], [5, 1, -2], [2, 4, -4]])
    found = jm.nash_equilibria(jm.NormalFormGame((first, second)))
    same_points(found.policy, [[[4 / 7, 3 / 7, 0], [0.5, 0.5, 0]], [[0, 1 / 3, 2 / 3], [0.5, 0.5, 0]]])
    assert found.degenerate


def test_three_players_have_all_nine_equilibria():
    case = PEERS["gambit_all_nash_2x2x2"]
    found = jm.nash_equilibria(jm.NormalFormGame(case["inputs"]["payoffs"]))
    assert len(found) == 9 and not found.complete
    expected = np.reshape(case["outputs"]["equilibria"], (-1, 6))
    assert abs(np.concatenate(found.policy, -1)[:, None] - expected).max(-1).min(0).max() < 1e-6


@pytest.mark.parametrize("discount", [None, 0.95])
def test_random_markov_games_have_an_equilibrium(discount):
    for seed in range(20):
        rewards, transitions, _ = truth.random_arrays(seed, (2, 3), 5)
        found = jm.nash_equilibria(jm.MarkovGame(rewards, transitions, discount))
        assert len(found) and found.regret.max() < 1e-8
    assert max(brute_force_regret(rewards, transitions, [x[0] for x in found.policy], discount)) < 1e-8


def test_illegal_actions_match_sgamesolver():
    case = PEERS["sg_ragged_equilibrium"]
    rewards, transitions = np.full((2, 2, 3, 3), 9.0), np.full((2, 3, 3, 2), 0.5)
    rewards[:, 0, :2], rewards[:, 1, :, :2] = case["inputs"]["u"]
    transitions[0, :2], transitions[1, :, :2] = case["inputs"]["phi"]
    legal = [[1, 1, 0], [1, 1, 1]], [[1, 1, 1], [1, 1, 0]]
    found = jm.nash_equilibria(jm.MarkovGame(rewards, transitions, 0.95, legal=legal))
    assert [[0, 2], [2, 0]] in np.stack(found.policy, 1).argmax(-1).tolist()


def test_the_big_match_has_none():
    rewards = np.array([np.eye(2), np.ones((2, 2)), np.zeros((2, 2))])
    found = jm.nash_equilibria(
        jm.MarkovGame((rewards, -rewards), successors=[[[1, 2], [0, 0]], [[1, 1]] * 2, [[2, 2]] * 2])
    )
    assert len(found) == 0 and found.policy[0].shape == (0, 3, 2) and 0.05 < found.best_regret < 1


def test_limits_are_refused_at_once():
    with pytest.raises(ValueError, match="starts="):
        jm.nash_equilibria(jm.NormalFormGame(np.ones((2, 40, 40))))
    with pytest.raises(ValueError, match="limit"):
        jm.pure_equilibria(jm.MarkovGame(*truth.random_arrays(0, (3, 3), 20)[:2]))
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(jm.nash_equilibria)(jm.games.stag_hunt())


def by_supports(first, second):
    """The equilibria of a game without ties, in exact arithmetic."""

    def equalising(table, own, other):
        rows = [[*map(Fraction, table[row, other]), -1, 0] for row in own] + [[*[1] * len(other), 0, 1]]
        rows = np.array(rows, object) * Fraction(1)
        for k in range(len(rows)):
            pivot = k + np.flatnonzero(rows[k:, k])[0]
            rows[[k, pivot]] = rows[[pivot, k]]
            rows[k] /= rows[k, k]
            rows -= np.outer(rows[:, k] * (np.arange(len(rows)) != k), rows[k])
        x = np.zeros(table.shape[1], object)
        x[other] = rows[:-1, -1]
        return x.astype(float), min(x) >= 0 and max(np.frompyfunc(Fraction, 1, 1)(table) @ x) == rows[-1, -1]

    supports = [list(each) for size in range(1, 5) for each in itertools.combinations(range(4), size)]
    pairs = ((a, b) for a in supports for b in supports if len(a) == len(b))
    both = ((equalising(second.T, b, a), equalising(first, a, b)) for a, b in pairs)
    return np.array([np.append(x, y) for (x, holds), (y, too) in both if holds and too])


@pytest.mark.parametrize("seed", range(12))
def test_the_list_is_complete_despite_huge_penalties(seed):
    rng = np.random.default_rng(seed)
    payoffs = rng.random((2, 4, 4)) + np.eye(4) / 2
    payoffs[(0, 1), rng.integers(4, size=2), rng.integers(4, size=2)] = -(10.0 ** (6 + seed))
    found, expected = jm.nash_equilibria(jm.NormalFormGame(payoffs)), by_supports(*payoffs)
    assert found.complete and len(found) == len(expected)
    assert abs(np.hstack(found.policy)[:, None] - expected).max(-1).min(0).max() < 1e-14


@pytest.mark.parametrize("discount", [0.9, 0.99, 0.999, 0.9999])
def test_a_patient_absorbing_game(discount):
    """Row 0 ends the game. Indifference gives P(row 0) = (1 − γ) / (3 − γ) and P(column 0) = 1/3."""
    rewards = np.array([[[2, 0], [0, 1]], [[2, 2], [2, 2]], [[0, 0], [0, 0]]])
    successors = np.array([[[1, 2], [0, 0]], [[1, 1], [1, 1]], [[2, 2], [2, 2]]])
    x, y = jm.nash_equilibria(jm.MarkovGame((rewards, -rewards), successors=successors, discount=discount)).policy
    close([x[0, 0, 0] * (3 - discount) / (1 - discount), y[0, 0, 0]], [1, 1 / 3], 1e-6)
