import diffrax
import jax
import numpy as np
import pytest
import truth
from truth import KEY, PAPERS, PEERS, close, coordinates, paper_game, policy_of

import jaxmal as jm
from jaxmal.dynamics import MeanField, Replicator, StateCoupledReplicator, StateGameReplicator

TS = np.linspace(0, 50, 11)
RPS = np.array([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]])
AUTOMATA = MeanField(jm.learners.Automata(1.0))


def path(payoffs, start, ts=TS, **options):
    game = jm.PopulationGame(payoffs[0]) if len(payoffs) == 1 else jm.NormalFormGame(payoffs)
    return np.concatenate(jm.solve(Replicator(), game, start, ts, **options).policy, -1)


@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-6), (False, 1e-3)])
def test_defaults_match_scipy_whatever_the_payoffs_units(x64, tolerance):
    rewards, _, policy = truth.random_arrays(3, (2, 3, 1), 1)
    payoffs, start = np.round(rewards[:, 0] * 64) / 16, [x[0] for x in policy]
    expected = truth.replicator_path(payoffs, start, TS)
    with jax.enable_x64(x64):
        for shift, scale in [(0, 1), (-1000, 1), (0, 1e6), (0, 1e-6)]:
            close(path(scale * payoffs + shift, start, TS / scale), expected, tolerance)


@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-6), (False, 1e-3)])
def test_heteroclinic_cycle_keeps_its_timing(x64, tolerance):
    payoffs, start, ts = [np.where(RPS < 0, -2, RPS)], [[0.5, 0.3, 0.2]], np.linspace(0, 2000, 1001)
    with jax.enable_x64(x64):
        close(path(payoffs, start, ts), truth.replicator_path(payoffs, start, ts), tolerance)


@pytest.mark.parametrize("x64", [True, False])
def test_rock_paper_scissors_keeps_its_invariant(x64):
    with jax.enable_x64(x64):
        x = path([RPS], [[0.5, 0.3, 0.2]], np.linspace(0, 10_000, 1001))
    close(x.astype(float).prod(-1), 0.03, 1e-5 if not x64 else 1e-8)


def test_continuing_remembers_probabilities_too_small_for_a_float():
    game, start = jm.PopulationGame(np.where(RPS < 0, -2, RPS)), ([0.5, 0.3, 0.2],)
    first = jm.solve(Replicator(), game, start, np.linspace(0, 5000, 1001))
    assert first.policy[0][-1].min() == 0
    rest = jm.solve(Replicator(), game, first.final, np.linspace(5000, 20_000, 3))
    close(rest.policy[0][-1], jm.solve(Replicator(), game, start, np.linspace(0, 20_000, 1001)).policy[0][-1], 1e-6)
    assert rest.policy[0][-1].argmax() != first.policy[0][-1].argmax()


def test_zeros_stay_zero_and_have_the_right_derivative():
    game = jm.PopulationGame([[0.0, 0.0], [1.0, 1.0]])

    def revived(share, end=1.15):
        return jm.solve(Replicator(), game, (jax.numpy.stack([1 - share, share]),), [0, end]).policy[0][-1, 1]

    assert revived(0.0, 1e4) == 0
    close(jax.grad(revived)(0.0), np.exp(1.15), 1e-8)


def test_agrees_with_peers():
    case = PEERS["os_replicator_2x3"]
    field = jm.vector_field(Replicator(), jm.NormalFormGame(case["inputs"]["payoffs"]), case["inputs"]["x"])
    close(np.concatenate(field), np.concatenate(case["outputs"]["dx"]), 1e-13)
    case = PEERS["egt_replicator_field"]
    close(
        jm.vector_field(Replicator(), jm.PopulationGame(case["inputs"]["A"]), [case["inputs"]["x"]])[0],
        case["outputs"]["dx"],
        1e-13,
    )
    given, expected = PEERS["nashpy_asym_endpoint_2x2"]["inputs"], PEERS["nashpy_asym_endpoint_2x2"]["outputs"]
    close(path((given["A"], given["B"]), (given["x0"], given["y0"]), TS / 5)[-1], expected["x"] + expected["y"], 1e-5)


def test_a_corner_rests_and_its_neighbour_leaves():
    payoffs, near = ([[1, 2], [4, 4]], [[1, 5], [2, 4]]), [0.99999, 1e-5]
    close(path(payoffs, ([1, 0], [1, 0]), TS / 5)[-1], [1, 0, 1, 0], 0)
    np.testing.assert_allclose(
        path(payoffs, (near, near), TS / 5)[-1, ::2], [1.1401265864413189e-05, 3.605478852656849e-08], 1e-7
    )


@pytest.mark.parametrize(
    "solver", [diffrax.Dopri5(), diffrax.Heun(), diffrax.Kvaerno5()], ids=lambda s: type(s).__name__
)
def test_other_solvers_and_backward_time(solver):
    start, ts = [[0.5, 0.3, 0.2]], [3.0, 2.0, 0.0]
    close(path([RPS], start, ts, solver=solver, rtol=1e-8, atol=1e-8), truth.replicator_path([RPS], start, ts), 1e-6)


MODELS = [
    (StateCoupledReplicator(), "field_state_coupled", "coupled", 1),
    (StateGameReplicator(), "field_continuous_unweighted", "continuous_half", 0.5),
    (AUTOMATA, "field_exact", "exact", 1),
]


@pytest.mark.parametrize(("model", "field", "paths", "speed"), MODELS, ids=[entry[2] for entry in MODELS])
def test_markov_models_match_the_reference(model, field, paths, speed):
    def unnamed(name):
        return jm.MarkovGame(PAPERS[f"p1_{name}_game"]["R"], PAPERS[f"p1_{name}_game"]["T"])

    for name in ("PD", "CI"):
        case = PAPERS[f"p1_{name}_fields"]
        close(coordinates(jm.vector_field(model, unnamed(name), policy_of(case["p"]))), case[field], 1e-12)
    for case in PAPERS["p1_trajectories"]:
        result = jm.solve(model, unnamed(case["game"]), policy_of(case["p0"]), speed * np.array([0, *case["tau"]]))
        close(coordinates(result.policy)[1:], case["ode"][paths], 1e-8)


def test_markov_model_in_float32_with_shifted_rewards(float32):
    case, game = PAPERS["p1_trajectories"][0], paper_game("PD")
    shifted = jm.MarkovGame([np.asarray(table, float) - 1000 for table in game.rewards], game.transitions)
    result = jm.solve(StateCoupledReplicator(), shifted, policy_of(case["p0"]), [0, *case["tau"]])
    close(coordinates(result.policy)[1:], case["ode"]["coupled"], 1e-3)


def test_automata_feedback_in_three_states():
    case = PAPERS["p1_three_state_beta"]
    x, y, beta = (np.array(case[name]) for name in ("X", "Y", "beta"))
    game = jm.MarkovGame(case["R"], case["T"])
    f, visits = np.einsum("sab,sb->sa", beta[:, 0], y), jm.stationary_distribution(game, (x, y))[:, None]
    close(jm.vector_field(AUTOMATA, game, (x, y))[0], visits * x * (f - (x * f).sum(-1, keepdims=True)), 1e-10)


@pytest.mark.parametrize("leave", [1e-2, 1e-5, 1e-8])
def test_automata_feedback_on_slow_returns(leave):
    # Action 1 earns 0, then 1 per step for a geometric time: E[Δr / Δt] has a closed form.
    game = jm.MarkovGame(([[0, 0], [1, 1]],), [[[1, 0], [0, 1]], [[leave, 1 - leave]] * 2])
    beta = 1 - leave / (1 - leave) ** 2 * (-np.log(leave) - (1 - leave))
    policy = (np.full((2, 2), 0.5),)
    close(
        jm.vector_field(AUTOMATA, game, policy)[0][0, 1] / jm.stationary_distribution(game, policy)[0], beta / 4, 1e-9
    )


def test_replicator_refuses_several_states():
    with pytest.raises(ValueError, match="StateCoupledReplicator"):
        jm.solve(Replicator(), paper_game("PD"), jm.random_policy(paper_game("PD"), KEY), TS)
