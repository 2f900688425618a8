"""Finite populations and α-rank, against chains that are written out by hand and solved in logarithms."""

import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import networkx
import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logsumexp, softmax
from truth import KEY, close

import jaxmal as jm
from jaxmal.analysis.chance import large_chains
from jaxmal.dynamics import MeanField
from jaxmal.populations import Fermi, Moran, WrightFisher

REFERENCE = json.loads((Path(__file__).parent / "data" / "workflows.json").read_text("utf-8"))
A = np.array([[3.0, 0, 3], [5, 1, 1.4], [2.9, 0.8, 2.9]])
KINDS = [Fermi, Moran, WrightFisher]


def relatively_close(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=1e-290)


def stationary(logs):
    logs = np.array(logs)
    for k in range(len(logs) - 1, 0, -1):
        logs[:k, k] -= logsumexp(logs[k, :k])
        logs[:k, :k] = np.logaddexp(logs[:k, :k], logs[:k, k, None] + logs[k, :k])
    found = np.zeros(len(logs))
    for k in range(1, len(logs)):
        found[k] = logsumexp(found[:k] + logs[:k, k])
    return softmax(found)


def in_pairs(matrix):
    return lambda n: (matrix @ n - np.diag(matrix)) / (n.sum() - 1)


def chain(kind, payoffs, actions, size, selection, mutation):
    """The states, and the logarithms of the transitions."""
    states = np.array([n for n in itertools.product(range(size, -1, -1), repeat=actions) if sum(n) == size])
    index, matrix = {tuple(n): k for k, n in enumerate(states)}, np.zeros((len(states),) * 2)
    with np.errstate(divide="ignore"):
        for k, n in enumerate(states):
            f = payoffs(n)
            parents = softmax(np.log(n) + selection * f)
            born = (1 - mutation) * parents + mutation * (1 - parents) / (actions - 1)
            if kind is WrightFisher:
                matrix[k] = stats.multinomial.logpmf(states, size, born)
                continue
            for a, b in itertools.permutations(range(actions), 2):
                copied = (1 - mutation) * n[b] / (size - 1) * expit(selection * (f[b] - f[a])) + mutation / (
                    actions - 1
                )
                if n[a]:
                    after = tuple(n + np.eye(actions, dtype=int)[b] - np.eye(actions, dtype=int)[a])
                    matrix[k, index[after]] = n[a] / size * (copied if kind is Fermi else born[b])
            matrix[k, k] = 1 - matrix[k].sum()
        return states, matrix if kind is WrightFisher else np.log(matrix)


@pytest.mark.parametrize("case", REFERENCE["fermi"])
def test_the_reference_values(case):
    game, numbers = jm.PopulationGame(case["payoffs"]), (case["size"], case["selection"])
    relatively_close(jm.fixation(Fermi(*numbers), game), case["fixation"])
    relatively_close(jm.long_run(Fermi(*numbers), game).shares, case["rare_mutations"])
    relatively_close(jm.alpha_rank(game, *numbers[::-1]).mass, case["rare_mutations"])
    mixed = jm.long_run(Fermi(*numbers, [case["mutation"], 0]), game)
    relatively_close(mixed.shares, [case["mean_shares"], case["rare_mutations"]])
    close(mixed.probability @ mixed.states / case["size"], mixed.shares, 1e-12)


def group_payoff(others):
    return jnp.sin(jnp.asarray(A) @ others)


def in_groups(n):
    ways = np.array([k for k in itertools.product(range(4), repeat=3) if sum(k) == 3])
    pools = [np.maximum(n - own, 0) if n @ own else n for own in np.eye(3, dtype=int)]
    return np.array([stats.multivariate_hypergeom.pmf(ways, m, 3) @ np.sin(ways @ A[a]) for a, m in enumerate(pools)])


GAMES = {
    "pairs": (jm.PopulationGame(A), in_pairs(A)),
    "fitness": (jm.PopulationGame.from_fitness(lambda x: A @ x, 3), in_pairs(A)),
    "groups": (jm.GroupGame(group_payoff, 3, 4), in_groups),
}


@pytest.mark.parametrize(
    ("kind", "name"), [*zip(KINDS, ["pairs"] * 3, strict=True), (Fermi, "fitness"), (Moran, "groups")]
)
def test_runs_chain_fixation_and_mean_field_are_one_process(kind, name):
    (game, payoffs), size, start = GAMES[name], 6, np.array([3, 1, 2])
    states, logs = chain(kind, payoffs, 3, size, 0.7, 0.05)
    process, first = kind(size, 0.7, 0.05), (states == start).all(1).argmax()
    exact = jm.long_run(process, game)
    np.testing.assert_array_equal(exact.states, states)
    relatively_close(exact.probability, stationary(logs))
    close(
        jm.vector_field(MeanField(process), game, (states / size,))[0], (np.exp(logs) @ states - states) / size, 1e-13
    )

    ends = np.asarray(jm.simulate(process, game, (start / size,), 4, key=KEY, runs=40_000).final.policy[0])
    found = (abs(ends[:, None] * size - states) < 1e-9).all(-1).sum(0)
    expected = 40_000 * np.linalg.matrix_power(np.exp(logs), 4)[first]
    assert stats.chisquare(found[expected > 0], expected[expected > 0]).pvalue > 1e-3

    absorbed = np.linalg.matrix_power(np.exp(chain(kind, payoffs, 3, size, 0.7, 0)[1]), 2**14)
    for (resident, invader), chance in np.ndenumerate(jm.fixation(process, game)):
        one, every = (((states[:, invader] == k) & (states[:, resident] == size - k)).argmax() for k in (1, size))
        close(chance, absorbed[one, every] * (resident != invader), 1e-10)


def test_fixation_at_the_extremes():
    """A constant gain u has the chance (1 − exp(−u)) / (1 − exp(−size u))."""
    for size, gains in (10**6, np.array([6.9e-4, 1e-9, 0.5])), (100, np.array([6.9])):
        found = jm.fixation(Moran(size, gains), jm.PopulationGame([[0, 0], [1, 1]]))
        chance = np.expm1(-gains) / np.expm1(-size * gains)
        relatively_close(
            np.stack([found[:, 0, 1], found[:, 1, 0]]), [chance, chance * np.exp((1 - size) * gains)], 1e-7
        )
    assert 0 < found[0, 1, 0] < 1e-290
    states, logs = chain(WrightFisher, in_pairs(np.array([[0, 0], [1, 1]])), 2, 100, 3.0, 0)
    logs[[0, -1]] = -np.inf
    logs[0, 1] = logs[-1, -2] = 0  # A mutant arises, and so the uniform populations' odds are those of fixation.
    shares = jm.long_run(WrightFisher(100, 3.0), jm.PopulationGame([[0, 0], [1, 1]])).shares
    relatively_close(shares[0] / shares[1], np.divide(*stationary(logs)[[0, -1]]))
    with pytest.raises(jm.RunError, match=r"below 1e-300.*the size\.$"):
        jm.long_run(WrightFisher(100, 50.0), jm.PopulationGame([[1, 0], [0, 1.1]]))


@pytest.mark.parametrize("kind", [Fermi, WrightFisher])
def test_derivatives(kind):
    def both(scale):
        process, game = kind(12, 0.3 * scale), jm.GroupGame(lambda k: scale * group_payoff(k), 3, 4)
        return jm.fixation(process, game)[0, 1] + jm.long_run(process, game).shares[2]

    close(jax.jit(jax.grad(both))(1.0), (both(1 + 1e-5) - both(1 - 1e-5)) / 2e-5, 1e-8)


@pytest.mark.parametrize(
    ("kind", "payoffs", "size", "selection", "mutation"),
    [
        (Fermi, np.diag([1, 1.01, 0.9]), 22, 20, 1e-12),
        (Moran, np.diag([1, 1.002, 0.9]), 22, 200, 1e-40),
        (Fermi, np.array([[0, -2, 1], [1, 0, -2], [-2, 1.1, 0]]), 22, 10, 1e-9),
        (Fermi, np.zeros((3, 3)), 22, 1, 1e-3),
        (Moran, np.random.default_rng(0).random((4, 4)) + np.eye(4), 9, 30, 1e-7),
        (WrightFisher, np.diag([1, 1.01]), 200, 9, 1e-3),
    ],
)
def test_chains_that_are_nearly_reducible(kind, payoffs, size, selection, mutation, monkeypatch):
    expected = stationary(chain(kind, in_pairs(payoffs), len(payoffs), size, selection, mutation)[1])
    for method in large_chains._by_factors, large_chains._by_iteration:
        monkeypatch.setattr(large_chains, "_by_factors", method)
        found = jm.long_run(kind(size, selection, mutation), jm.PopulationGame(payoffs)).probability
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-200)


def test_a_sweep_over_mutation():
    found = jm.sweep(lambda rate: jm.long_run(Moran(8, 1.0, rate), GAMES["pairs"][0]).shares, {"rate": [0.0, 0.1]})
    close(found.value, jm.long_run(Moran(8, 1.0, [0, 0.1]), GAMES["pairs"][0]).shares, 1e-12)


@pytest.mark.parametrize(
    ("counts", "dtype"),
    [
        ((1, 0, 4), float),
        ((9, 11, 80), float),
        ((30, 1, 0), float),
        ((2, 6 * 10**8, 4 * 10**8 - 2), float),
        ((10, 3 * 10**6, 5 * 10**6), np.float32),
    ],
)
def test_a_generation_is_multinomial(counts, dtype):
    size, runs, game = sum(counts), 200_000, jm.PopulationGame(np.zeros((3, 3)))
    shares = np.divide(counts, size)
    played = jm.simulate(WrightFisher(size, 1.0), game, (shares,), 1, key=KEY, runs=runs, dtype=dtype)
    found = np.round(size * np.asarray(played.final.policy[0], float))
    assert dtype is not float or (found.sum(1) == size).all()
    for column, share in zip(found.T, shares, strict=True):
        law = stats.binom(size, share)
        cuts = np.unique(law.ppf([1e-4, 1e-3, *np.linspace(0.01, 0.99, 50), 0.999]))
        # By Dvoretzky, Kiefer and Wolfowitz's bound, and in the tails by the deviation of each share.
        expected = law.cdf(cuts)
        allowed = np.minimum(2.5, 5 * np.sqrt(expected * (1 - expected))) / runs**0.5
        assert (abs((column[:, None] <= cuts).mean(0) - expected) <= allowed).all()


def test_runs_stop_at_fixation_as_often_as_it_says():
    process, game = Fermi(10, 0.5), jm.PopulationGame(A[:2, :2])
    options = {"key": KEY, "until": jm.Fixation()}
    runs = jm.simulate(process, game, ([0.9, 0.1],), 10**6, runs=20_000, save_every=10**6, **options)
    assert runs.stopped.all()
    close(runs.final.policy[0][:, 1].mean(), jm.fixation(process, game)[0, 1], 0.012)
    run = jm.simulate(process, game, ([[0.5, 0.5], [1, 0]],), 2000, **options)
    np.testing.assert_array_equal(run.stopped_at, (run.policy[0].max(-1) == 1).argmax(1))


def test_a_payoff_that_is_nan_fails_the_run():
    game = jm.PopulationGame.from_fitness(lambda x: jnp.sqrt(x - 0.3), 2)
    assert not jm.simulate(Fermi(10, 1.0), game, ([0.1, 0.9],), 100, key=KEY, runs=4, throw=False).ok.any()


@pytest.mark.parametrize(
    ("size", "option", "cause"),
    [(10, {"trace": True}, "no joint actions to trace"), (10**8, {"dtype": np.float32}, "exact only to 8,388,608")],
)
def test_an_option_that_a_population_cannot_take_is_named(size, option, cause):
    with pytest.raises(ValueError, match=cause):
        jm.simulate(Fermi(size, 1.0), jm.PopulationGame(np.eye(2)), ([0.5, 0.5],), 10, key=KEY, **option)


def test_what_imitation_on_a_network_cannot_take_is_named():
    game, start = jm.NetworkGame([[0, 1]], np.eye(2)), (np.eye(2),)
    with pytest.raises(ValueError, match="on a network keeps no record"):
        jm.simulate(Fermi(2, 1.0), game, start, 10, key=KEY, record=True)
    with pytest.raises(ValueError, match="takes no PerPlayer"):
        jm.simulate(Fermi(2, jm.PerPlayer([1.0, 2.0])), game, start, 10, key=KEY)


def test_a_long_record_is_the_long_run(float32):
    process, game = Moran(20, 0.5, 0.05), GAMES["pairs"][0]
    run = jm.simulate(process, game, ([0.35, 0.15, 0.5],), 10**5, key=KEY, runs=16, save_every=10**5, record=True)
    exact = jm.long_run(process, game)
    close(run.frequencies.mean((0, 1)), exact.shares, 0.02)
    close(run.rewards.mean(), exact.probability @ np.array([n @ in_pairs(A)(n) / 20 for n in exact.states]), 0.03)
    assert jm.simulate(process, game, run.final, 5, key=KEY).to_xarray().time[0] == 10**5


def test_the_gradient_of_selection_rests_where_the_payoffs_are_equal():
    """Among 100, hawks earn as much as doves where there are 203 / 3 of them."""
    points = jm.rest_points(MeanField(Fermi(100, 1.0)), jm.PopulationGame([[-0.5, 2], [0, 1]]))
    close(points.policy[0][points.stability == "stable", 0], [203 / 300], 1e-9)
    assert sorted(points.stability) == ["stable", "unstable", "unstable"] and not points.missing


def test_imitation_on_a_network():
    edges, tables = np.array([[0, 1], [2, 1], [0, 2], [2, 3]]), np.random.default_rng(0).random((4, 2, 2, 2))
    game = jm.NetworkGame(edges, edge_payoffs=tables, players=5, average=True)
    states, matrix = list(itertools.product(range(2), repeat=5)), np.zeros((32, 32))
    for (k, state), i in itertools.product(enumerate(states), range(1, 5)):
        f = (np.asarray(game.expected_payoffs((np.eye(2)[list(state)],))[0]) * np.eye(2)[list(state)]).sum(1)
        copied = [(state[j] != state[i]) * expit(3 * (f[j] - f[i])) for j in edges[:, ::-1][edges == i]]
        matrix[k, k ^ (16 >> i)] = (0.9 * np.mean(copied or 0) + 0.1) / 5
    expected = np.linalg.matrix_power(matrix + np.diag(1 - matrix.sum(1)), 8)[0b01001, :16]
    runs = jm.simulate(Fermi(5, 3.0, 0.1, frozen=0), game, (np.eye(2)[[0, 1, 0, 0, 1]],), 8, key=KEY, runs=40_000)
    found = np.bincount(np.asarray(runs.final.policy[0]).argmax(-1) @ [16, 8, 4, 2, 1])
    assert stats.chisquare(found, 40_000 * expected).pvalue > 1e-3


def test_a_complete_graph_is_well_mixed():
    process, game = Fermi(8, 0.5), jm.NetworkGame(networkx.complete_graph(8), A[:2, :2], average=True)
    start = (np.eye(2)[[1, *[0] * 7]],)
    runs = jm.simulate(process, game, start, 10**6, key=KEY, runs=20_000, save_every=10**6, until=jm.Fixation())
    close(runs.final.policy[0][..., 1].mean(), jm.fixation(process, jm.PopulationGame(A[:2, :2]))[0, 1], 0.012)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jm.simulate(Fermi(10, 1.0), GAMES["pairs"][0], ([0.25, 0.25, 0.5],), 1, key=KEY), "whole count"),
        (lambda: jm.simulate(Fermi(2, 1.0), jm.NetworkGame([[0, 1]], A), (np.ones((2, 3)) / 3,), 1, key=KEY), "0 or 1"),
        (
            lambda: jm.simulate(Fermi(3, 1.0), jm.NetworkGame([[0, 1]], A), (np.eye(3)[:2],), 1, key=KEY),
            "has 2 players",
        ),
        (lambda: jm.simulate(Moran(2, 1.0), jm.NetworkGame([[0, 1]], A), (np.eye(3)[:2],), 1, key=KEY), "plays a Pop"),
        (lambda: jm.solve(MeanField(Fermi(2, 1.0)), jm.NetworkGame([[0, 1]], A), (np.eye(3)[:2],), [0]), "correlated"),
        (lambda: jm.solve(Fermi(10, 1.0), GAMES["pairs"][0], ([1, 0, 0],), [0, 1]), "wrap it in dynamics.MeanField"),
        (lambda: jm.fixation(Fermi(10, 1.0), jm.games.stag_hunt()), "plays a PopulationGame"),
        (lambda: jm.fixation(Fermi(3, 1.0), GAMES["groups"][0]), "population has only 3"),
        (lambda: jm.fixation(WrightFisher(10**6, 1.0), GAMES["pairs"][0]), "limit"),
        (lambda: jm.long_run(Fermi(10**4, 1.0, 0.1), GAMES["pairs"][0]), "limits"),
        (
            lambda: jax.grad(lambda mu: jm.long_run(Fermi(9, 1.0, mu), GAMES["pairs"][0]).shares[0])(0.1),
            "no derivative",
        ),
        (lambda: Fermi(1, 1.0), "at least 2"),
        (lambda: Fermi(10, -1.0), "selection"),
        (lambda: jm.alpha_rank(jm.games.two_state_prisoners_dilemma(), 1.0, 10), "without states"),
    ],
)
def test_bad_input_is_refused(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


@pytest.mark.parametrize("case", REFERENCE["alpha_rank"])
def test_alpha_rank_against_the_reference(case):
    def mass(scale):
        return jm.alpha_rank(
            jm.NormalFormGame(scale * jnp.array(case["payoffs"])), case["selection"], case["size"]
        ).mass

    relatively_close(mass(1.0), case["mass"])
    for scale in 0.0, 1.0:
        close(jax.jacfwd(mass)(scale), (mass(scale + 1e-5) - mass(scale - 1e-5)) / 2e-5, 1e-7)


@pytest.mark.parametrize("shape", [(6, 5), (12, 11), (5, 5, 5), (2,) * 7])
def test_alpha_rank_of_a_potential_game_is_its_gibbs_distribution(shape):
    potential, selections = np.random.default_rng(0).random(shape), np.array([0, 1e-3, 0.1, 3, 100, 1e4])
    # Two peaks so nearly equal that they share the mass even when selection is strongest.
    potential[(0,) * len(shape)], potential[(1,) * len(shape)] = 1, 1 - 1e-6
    found = jm.alpha_rank(jm.NormalFormGame([potential] * len(shape)), selections, 50).mass
    expected = softmax(49 * selections[:, None] * (potential.ravel() - 1), 1)
    relatively_close(found.reshape(expected.shape), expected, 1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_alpha_rank_of_larger_games(seed):
    payoffs = np.random.default_rng(seed).random((2, 11, 11)).round([9, 9, 1, 9][seed])
    payoffs[1] = -payoffs[0] if seed == 3 else payoffs[1]
    joint = np.indices((11, 11)).reshape(2, -1)
    differs = joint[:, :, None] != joint[:, None]
    gains = (differs * (payoffs.reshape(2, 1, -1) - payoffs.reshape(2, -1, 1))).sum(0)
    for selection in 0.3, 30, 1e4:
        logs = -logsumexp(-selection * gains[..., None] * np.arange(20), -1)
        expected = stationary(np.where(differs.sum(0) == 1, logs, -np.inf))
        relatively_close(jm.alpha_rank(jm.NormalFormGame(payoffs), selection, 20).mass.ravel(), expected, 1e-7)


def test_a_ranking_names_the_actions():
    lines = repr(jm.alpha_rank(jm.games.prisoners_dilemma(), [0.01, 1.0], 50)).splitlines()
    assert lines[0] == "α-rank at selection 1, the last of a batch (2,)" and lines[2].split()[1:] == ["(D,", "D)", "1"]
