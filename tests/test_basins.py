import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tqdm import tqdm
from truth import KEY, close, coordinates, paper_game, policy_of

import jaxmal as jm
from jaxmal.backend import threads
from jaxmal.dynamics import MeanField, Replicator, StateCoupledReplicator

GAME = jm.NormalFormGame(([[4, 0], [3, 2]], [[6, 3], [0, 2]]))


def invariant(policy):
    """Constant along the replicator's paths in GAME, and 0 on those through its saddle at (0.4, 2/3)."""

    def level(x, y):
        return 2 * np.log(y) + np.log(1 - y) - 2 * np.log(x) - 3 * np.log(1 - x)

    return level(policy[0][..., 0], policy[1][..., 0]) - level(0.4, 2 / 3)


def test_shares_and_separatrix_match_the_invariant():
    starts = list(np.random.default_rng(0).dirichlet([1, 1], (2, 20, 20)))
    found = jm.basins(Replicator(), GAME, starts)
    close(found.attractors, [np.eye(2)] * 2, 1e-6)
    x, y = starts[0][..., 0] > 0.4, starts[1][..., 0] > 2 / 3
    np.testing.assert_array_equal(found.label == 0, np.where(x == y, x, (invariant(starts) > 0) == x))
    close(found.share, [(found.label == n).mean() for n in (0, 1)], 0)
    close(np.diff(found.interval)[:, 0], 2 * 1.96 * np.sqrt(found.share.prod() / 400), 1e-3)
    boundary = jm.basin_boundary(Replicator(), GAME, starts, points=16)
    assert len(boundary.between) == 16 and abs(invariant(boundary.policy)).max() < 1e-6


def test_cycles_and_saddles_are_undecided():
    starts = [[0.5, 0.5], [1, 0], [0.9, 0.1]], [[0.5, 0.5], [0, 1], [0.9, 0.1]]
    assert jm.basins(Replicator(), jm.NormalFormGame.symmetric(np.eye(2)), starts).label.tolist() == [-1, -1, 0]
    for loss in (-1, -2):
        game = jm.PopulationGame([[0, loss, 1], [1, 0, loss], [loss, 1, 0]])
        found = jm.basins(Replicator(), game, ([[0.5, 0.3, 0.2], [1 / 3] * 3],))
        assert found.label.tolist() == [-1, -1] and found.attractors[0].shape == (0, 3)


def test_a_direction_that_never_moves_splits_no_attractor():
    rewards = np.array([[[4, 0], [3, 2]], np.ones((2, 2))])
    game = jm.MarkovGame((rewards, rewards.swapaxes(1, 2)), np.full((2, 2, 2, 2), 0.5))
    found = jm.basins(StateCoupledReplicator(), game, jm.random_policy(game, KEY, 40))
    assert len(found.share) == 2 and found.share.sum() == 1


def test_piecewise_model_and_real_automata():
    game, starts = paper_game("PD"), policy_of([[0.4, 0.6, 0.7, 0.2], [0.6, 0.4, 0.2, 0.7]] * 4)
    for found in (
        jm.basins(jm.dynamics.PiecewiseReplicator(), game, starts),
        jm.basins(jm.learners.Automata(2e-3), game, starts, key=KEY),
    ):
        close(coordinates(found.attractors)[found.label], [[0, 1, 1, 0], [1, 0, 0, 1]] * 4, 1e-4)


def test_greedy_model_and_a_users_classifier():
    model = MeanField(jm.learners.QLearning(0.1, jm.learners.EpsilonGreedy(0.2)))
    starts = [jm.QValues([[1, 0], [0, 1], [3, 0]])] * 2
    assert jm.basins(model, GAME, starts).label.tolist() == [0, 1, 0]
    found = jm.basins(model, GAME, starts, classify=lambda policy: policy[0][0] > 0.5, horizon=10)
    assert found.label.tolist() == [1, 0, 1]
    with pytest.raises(TypeError, match="whole number"):
        jm.basins(model, GAME, starts, classify=lambda policy: policy[0][0], horizon=10)


def with_a_rare_state(second, chance):
    rewards = np.array([[[0.2, 1], [0, 0.6]], second])
    return jm.MarkovGame((rewards, rewards.swapaxes(1, 2)), np.broadcast_to([1 - chance, chance], (2, 2, 2, 2)))


@pytest.mark.parametrize("chance", [1e-4, 1e-6])
@pytest.mark.parametrize("model", [StateCoupledReplicator(), MeanField(jm.learners.Automata(0.1))])
def test_a_rare_state_is_slow_but_not_at_rest(model, chance):
    game = with_a_rare_state([[0.2, 1], [0, 0.6]], chance)
    starts = jm.random_policy(game, KEY, 32)
    assert jm.basins(model, game, starts).share.tolist() == [1]
    found = jm.basins(model, with_a_rare_state(np.eye(2), chance), starts)
    np.testing.assert_array_equal(found.label, starts[0][:, 1, 0] + starts[1][:, 1, 0] < 1)


@pytest.mark.parametrize("exploration", [jm.learners.EpsilonGreedy(1e-3), jm.learners.Boltzmann(0.02)])
def test_the_values_of_rare_actions_split_no_attractor(exploration):
    first = np.random.default_rng(0).integers(2, size=(40, 1)) == [0, 1]
    starts = jm.QValues(first + np.random.default_rng(1).uniform(0, 0.5, (40, 2)))
    game = jm.NormalFormGame.symmetric(np.eye(2))
    found = jm.basins(MeanField(jm.learners.QLearning(0.1, exploration)), game, (starts, starts))
    assert len(found.share) == 2
    np.testing.assert_array_equal(found.attractors[0][found.label] > 0.5, first)


def test_an_attracting_continuum_is_one_attractor():
    game = jm.PopulationGame([[3, 3, 0.9], [3, 3, 0], [1, 5, 1]])
    starts = jm.random_policy(game, KEY, 60)
    found, ends = jm.basins(Replicator(), game, starts), jm.solve(Replicator(), game, starts, [0, 1e4]).policy[0][:, -1]
    np.testing.assert_array_equal(found.label, ends[:, 2] > 0.5)
    # The paths on the two sides of its boundary end on the edge and in the corner.
    (points,) = jm.basin_boundary(Replicator(), game, starts, points=4).policy
    sides = points[:, None] + 1e-6 * np.array([[1, 0, -1], [-1, 0, 1]])
    close(jm.solve(Replicator(), game, (sides,), [0, 1e5]).policy[0][..., -1, 2], [[0, 1]] * 4, 1e-3)


def test_a_continuum_on_a_face_is_one_attractor_where_the_field_jumps():
    game = jm.PopulationGame([[3, 3, 0], [3, 3, 0], [0, 0, 1]])
    (starts,) = jm.random_policy(game, KEY, 60)
    found = jm.basins(jm.dynamics.Projection(), game, (starts,))
    np.testing.assert_array_equal(found.label, starts[:, 2] > 0.75)


def test_isolated_attractors_whose_jacobians_vanish_stay_apart():
    class Flat(jm.dynamics.Dynamics):
        def velocity(self, policy, f, legal):
            x = policy[..., :1]
            speed = -1e3 * (x - 0.2) ** 3 * (x - 0.5) * (x - 0.8) ** 3
            return jnp.concatenate([speed, -speed], -1)

    starts = np.array([0.1, 0.3, 0.45, 0.55, 0.7, 0.9])
    found = jm.basins(Flat(), jm.PopulationGame(np.eye(2)), (np.column_stack([starts, 1 - starts]),))
    np.testing.assert_array_equal(found.label, starts < 0.5)


def test_a_memory_that_grows_for_ever_can_still_settle():
    class Scores(jm.learners.Learner):
        def init(self, start):
            return jnp.log(start)

        def policy(self, memory, legal):
            return jax.nn.softmax(memory)

        def update(self, memory, transition):
            return 0.1 * transition.payoffs

    starts = jm.random_policy(GAME, KEY, 40)
    mine, ours = (jm.basins(model, GAME, starts) for model in (MeanField(Scores()), Replicator()))
    assert mine.share.sum() == 1
    np.testing.assert_array_equal(mine.label, ours.label)


@pytest.mark.parametrize(("temperature", "discount"), [(0.07, 0.5), (0.04, 0.0), (0.1, 0.999)])
def test_runs_that_creep_while_their_fast_parts_rest_end_at_the_stable_points(temperature, discount):
    game = jm.NormalFormGame.symmetric([[1.0, 0.0], [0.6, 0.5]])
    model = jm.dynamics.MeanField(jm.learners.QLearning(0.1, jm.learners.Boltzmann(temperature), discount=discount))
    starts = [jm.QValues(1 / (1 - discount) + 0.3 * x - 0.4) for x in jm.random_policy(game, KEY, 16)]
    found, points = jm.basins(model, game, starts), jm.rest_points(model, game)
    assert (found.label >= 0).all()
    stable = points.policy[0][points.stability == "stable"]
    assert abs(found.attractors[0][:, None] - stable).max(-1).min(-1).max() < 2e-5
    ends = jm.solve(model, game, starts, [0, 3e7], rtol=1e-8, atol=1e-8, max_steps=10**7).final.policy[0]
    close(found.attractors[0][found.label], ends, 1e-3)


def test_a_rare_state_settles_long_after_the_others():
    rewards = np.array([[[1.0, 0.0], [0.6, 0.5]]] * 2)
    game = jm.MarkovGame((rewards, rewards.mT), np.broadcast_to([1 - 1e-6, 1e-6], (2, 2, 2, 2)), 0.5)
    model = jm.dynamics.MeanField(jm.learners.QLearning(0.1, jm.learners.Boltzmann(1.0)))
    found = jm.basins(model, game, list(map(jm.QValues, jm.random_policy(game, KEY, 8))))
    assert found.share.tolist() == [1]
    close(found.attractors, jm.rest_points(model, game).policy, 2e-5)


def test_a_long_analysis_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(threads, "QUIET_SECONDS", 0)
    monkeypatch.setattr(threads, "tqdm", lambda **options: tqdm(**options | {"disable": False, "mininterval": 0}))
    jm.basin_boundary(jm.dynamics.Replicator(), jm.games.stag_hunt(), points=2, tolerance=1e-3)
    shown = capsys.readouterr().err
    assert all(words in shown for words in ("step/s", "run/s", "halving/s", "100%"))
