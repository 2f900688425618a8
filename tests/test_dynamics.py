import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import truth
from scipy.integrate import solve_ivp
from scipy.optimize import minimize
from truth import PEERS, close

import jaxmal as jm
from jaxmal import dynamics


def field(model, game, point):
    return np.concatenate(jm.vector_field(model, game, point))


def test_fields_match_peers():
    for name, model in [
        ("os_boltzmannq_2x3", dynamics.BoltzmannQ(temperature=0.3)),
        ("os_qpg_2x3", dynamics.PolicyGradient()),
    ]:
        given = PEERS[name]["inputs"]
        close(
            field(model, jm.NormalFormGame(given["payoffs"]), given["x"]),
            np.concatenate(PEERS[name]["outputs"]["dx"]),
            1e-13,
        )
    mutator = dynamics.ReplicatorMutator(mutation=PEERS["nashpy_mutation_field"]["inputs"]["Q"])
    for name, model in [("os_boltzmannq_single", dynamics.BoltzmannQ(0.5)), ("nashpy_mutation_field", mutator)]:
        given = PEERS[name]["inputs"]
        close(field(model, jm.PopulationGame(given["A"]), [given["x"]]), PEERS[name]["outputs"]["dx"], 1e-13)


@pytest.mark.parametrize(("name", "kind"), [("AC", dynamics.ActorCritic), ("SARSA", dynamics.Sarsa)])
def test_temporal_difference_models_match_pycrld(name, kind):
    given, expected = (PEERS[f"crld_strat{name}_vrancx_pd"][part] for part in ("inputs", "outputs"))
    game = jm.MarkovGame(given["R"], given["T"], tuple(given["gamma"]), next_state_rewards=True)

    def models(scale):
        numbers = zip(given["alpha"], given["beta"], given["gamma"], strict=True)
        return tuple(
            kind(learning_rate=scale * alpha, temperature=1 / (beta * (1 - gamma))) for alpha, beta, gamma in numbers
        )

    policy = np.asarray(jm.iterate(models(1), game, given["X"], 100).policy)
    close([policy[:, 1], policy[:, 100]], [expected["X_after_1"], expected["X_after_100"]], 1e-10)
    small_steps = np.asarray(jm.iterate(models(1e-3), game, given["X"], 100).policy)[:, ::100]
    close(jm.solve(models(1), game, given["X"], [0, 0.1]).policy, small_steps, 1e-5)


PAYOFFS = np.array([[0.0, -1, 2], [1, 0.3, -1], [-1, 1, 0]])


def nearest_feasible(x, f):
    bounds = [(0 if share <= 0 else None, None) for share in x]
    return minimize(
        lambda v: ((v - f) ** 2).sum(), 0 * f, bounds=bounds, constraints={"type": "eq", "fun": sum}, tol=1e-14
    ).x


FORMULAS = {
    "logit": (dynamics.Logit(0.2), lambda x, f: truth.softmax(f / 0.2) - x),
    "smith": (
        dynamics.Smith(),
        lambda x, f: np.array(
            [sum(x[j] * max(f[i] - f[j], 0) - x[i] * max(f[j] - f[i], 0) for j in range(3)) for i in range(3)]
        ),
    ),
    "bnn": (dynamics.BrownVonNeumannNash(), lambda x, f: np.maximum(f - x @ f, 0) - x * np.maximum(f - x @ f, 0).sum()),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_revision_dynamics_from_a_corner(name):
    model, formula = FORMULAS[name]
    ts, corner = np.linspace(0, 5, 6), [1.0, 0, 0]
    expected = solve_ivp(lambda _, x: formula(x, PAYOFFS @ x), (0, 5), corner, "DOP853", ts, rtol=1e-12, atol=1e-12).y.T
    close(jm.solve(model, jm.PopulationGame(PAYOFFS), [corner], ts).policy[0], expected, 1e-6)


def test_projection_is_the_nearest_feasible_direction():
    points = np.array([[0.2, 0.3, 0.5], [0, 0.4, 0.6], [0.1, 0.9, 0], *np.eye(3)])
    expected = [nearest_feasible(x, PAYOFFS @ x) for x in points]
    close(jm.vector_field(dynamics.Projection(), jm.PopulationGame(PAYOFFS), [points])[0], expected, 1e-6)


def test_projection_along_a_face_and_its_gradient():
    def end(numbers):
        game = jm.NormalFormGame((jnp.array([numbers[0], 1, 0]),))
        return jm.solve(dynamics.Projection(), game, [jnp.array([0.3, 0.7 - numbers[1], numbers[1]])], [0, 0.4]).policy[
            0
        ][-1]

    # The first two drift apart at the gap of their payoffs throughout, and the third runs out at t = 0.1.
    numbers = np.array([2.0, 0.1])
    close(end(numbers), [0.55, 0.45, 0], 1e-8)
    close(jax.jacrev(end)(numbers), [[0.2, 0.5], [-0.2, -0.5], [0, 0]], 1e-6)


def test_lenient_payoffs_are_the_expected_best_of_several():
    x = np.array([0.2, 0.3, 0.5])
    f = sum(np.prod(x[list(draws)]) * PAYOFFS[:, draws].max(1) for draws in itertools.product(range(3), repeat=4))
    growth = f / 0.5 - np.log(x)
    close(field(dynamics.LenientBoltzmannQ(0.5, 4), jm.PopulationGame(PAYOFFS), [x]), x * (growth - x @ growth), 1e-13)


@pytest.mark.parametrize("x64", [True, False])
def test_low_temperatures_and_boundary_starts(x64):
    with jax.enable_x64(x64):
        models = dynamics.BoltzmannQ(1e-3), dynamics.Logit(1e-3), dynamics.Sarsa(0.5, 1e-3)
        own = np.array([1.0, 0.999, 2.0])
        game = jm.NormalFormGame(np.meshgrid(own, own * [1, 1, 0], own, indexing="ij"))
        result = jm.solve(models, game, ([0.5, 0.5, 0], [0, 0, 1], [0.5, 0.5, 0]), [0, 60])
    close(np.asarray(result.policy)[:, -1], [[np.e / (1 + np.e), 1 / (1 + np.e), 0]] * 3, 1e-8 if x64 else 1e-3)


def test_mutation_revives_and_negative_birth_rates_fail():
    mutator = dynamics.ReplicatorMutator([[1, 1e-30], [0, 1]])
    # The rare type grows as 1e-30 (eᵗ − 1), so it takes over at t = 30 ln 10.
    result = jm.solve(mutator, jm.PopulationGame([[1, 1], [2, 2]]), ([1, 0],), [0, 30 * np.log(10)])
    close(result.policy[0][-1], [0.5, 0.5], 1e-6)
    with pytest.raises(jm.RunError, match="simplex"):
        jm.solve(mutator, jm.PopulationGame([[-1, -1], [2, 2]]), ([1, 0],), [0, 23])


def test_invariants():
    rng = np.random.default_rng(0)
    table, start, ts = rng.random((3, 3)), rng.dirichlet(np.ones(3), (2, 20)), np.linspace(0, 20, 41)
    rules = dynamics.Replicator(), dynamics.Smith()
    x, y = jm.solve(rules, jm.NormalFormGame((table, table)), list(start), ts).policy
    assert np.diff(np.einsum("rta,ab,rtb->rt", x, table, y)).min() > -1e-9
    x, y = jm.solve(rules[0], jm.games.rock_paper_scissors(tie=0.3), list(start), ts).policy
    assert np.ptp(np.log(x * y).sum(-1), -1).max() < 1e-7


class BestReply(dynamics.Dynamics):
    def velocity(self, x, f, legal):
        return jnp.where(f == f.max(), 1.0, 0.0) - x


def test_a_gradient_through_an_unmarked_jump_is_refused():
    def end(share):
        return jm.solve(BestReply(), jm.games.stag_hunt(), [jnp.array([share, 1 - share])] * 2, [0, 1]).policy[0][-1, 0]

    close(end(0.2), 0.2 / np.e, 1e-8)
    with pytest.raises(TypeError, match="jump"):
        jax.grad(end)(0.2)
