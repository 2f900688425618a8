"""Models that are defined as maps are studied as maps."""

import jax
import numpy as np
import pytest
import truth
from truth import KEY, close

import jaxmal as jm
from jaxmal.dynamics import ActorCritic, MeanField, Replicator, Sarsa

PENNIES = jm.NormalFormGame.zero_sum([[1, -1], [-1, 1]])
# Under ActorCritic(α) the log-odds gain α (0.3 − x) in a step.
CONGESTION = jm.PopulationGame([[-0.7, 0], [0, -0.3]])


def test_a_map_is_unstable_where_its_flow_is_stable():
    found = jm.rest_points(Sarsa(0.1, 0.1), PENNIES, interior=True)
    assert found.stability.tolist() == ["unstable"] and "of the map" in repr(found)
    np.testing.assert_allclose(np.sort_complex(found.multipliers[0].round(10)), [0.9 - 1j, 0.9 + 1j])
    flow = jm.rest_points(Sarsa(0.1, 0.1), PENNIES, interior=True, discrete=False)
    assert flow.stability.tolist() == ["stable"] and flow.multipliers is None and "of the flow" in repr(flow)


def test_a_corner_of_a_map_in_logarithms_is_stable_at_any_rate():
    game, model = jm.games.stag_hunt(), ActorCritic(5.0)
    found = jm.rest_points(model, game)
    close(np.sort(found.multipliers[found.stability == "stable"].real.ravel()), np.exp([-10, -10, -5, -5]), 1e-12)
    close(jm.lyapunov_exponents(model, game, ([0.9, 0.1],) * 2), [-5, -5], 1e-9)
    assert jm.basins(model, game, ([[0.9, 0.1], [0.1, 0.9]],) * 2).label.tolist() == [0, 1]


def test_a_mean_field_is_a_map_only_on_request():
    model, game = MeanField(jm.learners.Automata(0.5)), jm.NormalFormGame.symmetric(np.array([[4, 0], [3, 2]]) / 4)
    found = jm.rest_points(model, game, discrete=True)
    close(np.sort(found.multipliers[found.stability == "stable"].real.ravel()), [0.75, 0.75, 0.875, 0.875], 1e-12)
    assert jm.rest_points(model, game).multipliers is None
    with pytest.raises(TypeError, match="no difference equation"):
        jm.rest_points(Replicator(), game, discrete=True)


def test_continuation_marks_a_period_doubling_and_a_neimark_sacker_point():
    result = jm.continuation(lambda rate: (ActorCritic(rate), CONGESTION), (1, 20), interior=True)
    assert result.kind.tolist() == ["period doubling"]
    close(result.parameter, [2 / 0.21], 1e-6)
    # The multipliers are 1 − α ± i α / τ.
    result = jm.continuation(lambda rate: (Sarsa(rate, 0.5), PENNIES), (0.1, 0.9), interior=True)
    assert result.kind.tolist() == ["neimark-sacker"]
    close(result.parameter, [0.4], 1e-6)
    assert jm.plot.bifurcation(result).get_legend().get_texts()[-1].get_text() == "Neimark–Sacker point"


@pytest.mark.parametrize("rate", [5.0, 11.0, 40.0])
def test_the_exponent_of_a_map_is_the_mean_logarithm_of_its_slope(rate):
    odds, slopes = np.log(0.4 / 0.6), []
    for _ in range(100_000):
        x = truth.softmax([odds, 0])[0]
        odds += rate * (0.3 - x)
        slopes.append(np.log(abs(1 - rate * x * (1 - x))))
    close(jm.lyapunov_exponents(ActorCritic(rate), CONGESTION, ([0.4, 0.6],)), [np.mean(slopes[1000:])], 0.02)


def test_a_cycle_of_a_map_is_no_attractor():
    starts = jm.random_policy(CONGESTION, KEY, 10)
    assert (jm.basins(ActorCritic(11.0), CONGESTION, starts).label == -1).all()
    for found in (
        jm.basins(ActorCritic(9.0), CONGESTION, starts),
        jm.basins(ActorCritic(11.0), CONGESTION, starts, discrete=False),
    ):
        assert found.share.tolist() == [1]
        close(found.attractors[0], [[0.3, 0.7]], 1e-6)


def test_the_boundary_of_a_maps_basins():
    game, model = jm.PopulationGame([[4, 0], [3, 2]]), ActorCritic(2.0)
    found = jm.basin_boundary(model, game, jm.random_policy(game, KEY, 20), points=1)
    assert "of the map" in repr(found)
    close(found.policy[0], [[2 / 3, 1 / 3]], 1e-8)


@pytest.mark.parametrize("discrete", [False, True])
def test_the_leading_exponents_are_those_of_the_whole_spectrum(discrete):
    game, model = jm.NormalFormGame(np.random.default_rng(0).random((2, 4, 4))), Sarsa(0.5, 0.3)
    point = jm.rest_points(model, game, interior=True, discrete=discrete)
    expected = np.sort(np.log(abs(point.multipliers[0])) if discrete else point.eigenvalues[0].real)[::-1]
    for count in None, 2:
        found = jm.lyapunov_exponents(model, game, jm.uniform_policy(game), count=count, discrete=discrete)
        close(found, expected[:count], 1e-3)
    with pytest.raises(ValueError, match="only 6 exponents"):
        jm.lyapunov_exponents(model, game, jm.uniform_policy(game), count=7)


def test_the_leading_exponent_of_large_games_in_batches_under_jit_and_in_a_sweep():
    start, losses, correlations = (np.full(50, 0.02),) * 2, np.array([0.005, 0.03]), np.array([-0.9, -0.4])

    def leading(loss, correlation):
        game = jm.games.correlated_gaussian(jax.random.key(0), 50, correlation)
        return jm.lyapunov_exponents(jm.dynamics.Sarsa(loss, loss / 0.07), game, start, 20_000, count=1)[..., 0]

    found = leading(losses[:, None], correlations)
    for i, j in np.ndindex(2, 2):
        payoffs = np.array(jm.games.correlated_gaussian(jax.random.key(0), 50, correlations[j]).payoffs)
        close(np.corrcoef(payoffs.reshape(2, -1))[0, 1], correlations[j], 0.05)
        close(found[i, j], truth.leading_exponent(*payoffs, losses[i], 0.07, 20_000), 1.5e-3)
    assert found[0, 1] > 5e-4 and found[1, 0] < -2e-3
    close(jax.jit(jax.vmap(leading, (None, 0)))(0.03, correlations), found[1], 1e-3)
    swept = jm.sweep(lambda **point: {"leading": leading(**point)}, {"loss": losses, "correlation": correlations})
    close(swept["leading"], found, 1.5e-3)


@pytest.mark.parametrize("discrete", [False, True])
def test_illegal_actions_have_no_exponents(discrete):
    rewards, transitions, _ = truth.random_arrays(0, (3, 2), 2)
    legal = np.array([[1, 1, 0], [1, 1, 1]], bool), np.ones((2, 2), bool)
    game, model = jm.MarkovGame(rewards, transitions, 0.5, legal=legal), jm.dynamics.Sarsa(0.1, 1.0)

    def exponents(game):
        return jm.lyapunov_exponents(model, game, jm.uniform_policy(game), 50_000, discrete=discrete)

    point, traced = jm.rest_points(model, game, interior=True), jax.jit(exponents)(game)
    expected = np.sort(np.log(abs(point.multipliers[0])) if discrete else point.eigenvalues[0].real)[::-1]
    close(exponents(game), expected, 1e-4)
    close(traced[:5], expected, 1e-4)
    assert np.isnan(traced[5])


@pytest.mark.parametrize("discrete", [False, True])
def test_actions_that_come_back_from_1e_minus_90_add_no_growth(discrete):
    game = jm.games.correlated_gaussian(jax.random.key(0), 50, -0.4)
    found = jm.lyapunov_exponents(
        Sarsa(1e-3, 1e-3 / 0.07), game, jm.uniform_policy(game), 40_000, count=2, discrete=discrete
    )
    close(found[0], truth.leading_exponent(*np.array(game.payoffs), 1e-3, 0.07, 40_000), 1.5e-3)
