"""The search for rest points leaves nothing out when play is cold, learners are patient, or states are rare."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import truth
from truth import close

import jaxmal as jm
from jaxmal import dynamics, learners
from jaxmal.analysis.rest_points import search
from jaxmal.dynamics import MeanField

DILEMMA = np.array([[1.0, 5], [0, 3]])


def greedy(epsilon):
    return MeanField(learners.QLearning(0.1, learners.EpsilonGreedy(epsilon)))


def logit_models(temperature):
    learner = learners.QLearning(0.1, learners.Boltzmann(temperature))
    return dynamics.Logit(temperature), dynamics.BoltzmannQ(temperature), MeanField(learner)


def inside(found):
    """The points without an infinite eigenvalue, as sorted rows, with their stability."""
    kept = ~np.isinf(found.eigenvalues).any(-1)
    rows = np.concatenate([x.reshape(len(x), -1) for x in found.policy], -1)[kept]
    order = np.lexsort(rows.round(5).T)
    return rows[order], found.stability[kept][order], found.eigenvalues[kept][order]


def consistent_profiles(epsilon, discount):
    """Of the dilemma with memory, each from its own linear equations."""
    found = set()
    for profile in itertools.product(itertools.product((0, 1), repeat=4), repeat=2):
        best = []
        for player, own in enumerate(profile):
            other, system = epsilon / 2 + (1 - epsilon) * np.eye(2)[list(profile[1 - player])], np.eye(8)
            for state, mine, theirs in np.ndindex(4, 2, 2):
                following = 2 * theirs + mine if player else 2 * mine + theirs
                system[2 * state + mine, 2 * following + own[following]] -= discount * other[state, theirs]
            best.append(tuple(np.linalg.solve(system, (other @ DILEMMA.T).ravel()).reshape(4, 2).argmax(1)))
        found |= {profile} if tuple(best) == profile else set()
    return found


def profiles(found):
    return {tuple(tuple(q[row].argmax(-1)) for q in found.q) for row in range(len(found))}


@pytest.mark.parametrize("discount", [0.3, 0.8, 0.95, 0.999])
@pytest.mark.parametrize("epsilon", [1e-3, 0.01, 0.2])
def test_every_greedy_profile_at_rest_is_listed(epsilon, discount):
    found = jm.rest_points(greedy(epsilon), jm.with_memory(jm.NormalFormGame.symmetric(DILEMMA), 1, discount=discount))
    assert profiles(found) == consistent_profiles(epsilon, discount)
    assert found.complete and "complete" in repr(found) and set(found.stability) == {"stable"}


def test_many_profiles_are_listed_and_more_are_searched(monkeypatch):
    rewards, transitions, _ = truth.random_arrays(3, (2, 2), 8)
    game = jm.MarkovGame(rewards + 0.7 * np.eye(2), transitions, 0.9)
    listed = jm.rest_points(greedy(0.05), game)
    monkeypatch.setattr(search, "MAX_PROFILES", 2**15)
    searched = jm.rest_points(greedy(0.05), game)
    assert listed.complete and not searched.complete and "may be more" in repr(searched)
    assert profiles(searched) <= profiles(listed) and len(searched) > 0.9 * len(listed) > 1


def test_a_greedy_rule_that_is_not_linear_proves_nothing():
    class Cautious(learners.QLearning):
        def update(self, memory, transition):
            return jnp.tanh(super().update(memory, transition))

    found = jm.rest_points(MeanField(Cautious(0.1, learners.EpsilonGreedy(0.1))), jm.games.stag_hunt())
    assert not found.complete and profiles_of_one_state(found) == {(0, 0), (1, 1)}


def profiles_of_one_state(found):
    return set(zip(*(q[~found.sliding].argmax(-1) for q in found.q), strict=True))


GAMES = {
    "battle of the sexes": np.array([[[3, 0], [0, 2]], [[2, 0], [0, 3]]]) / 3,
    "identity": np.array([np.eye(4)] * 2),
    **{f"random {seed}": np.random.default_rng(seed).random((2, 4, 4)) + seed % 2 * np.eye(4) / 2 for seed in range(6)},
}


@pytest.mark.parametrize("temperature", [1e-3, 0.02, 0.1])
@pytest.mark.parametrize("name", GAMES)
def test_the_three_logit_models_agree_and_their_indices_add_up(name, temperature):
    (a, b), game = GAMES[name], jm.NormalFormGame(GAMES[name])
    each = [jm.rest_points(model, game) for model in logit_models(temperature)]
    points = inside(each[0])[0]
    for found in each:
        rows, _, eigenvalues = inside(found)
        close(rows, points, 1e-6)
        assert ((-1) ** (eigenvalues.real > 0).sum(-1)).sum() == 1 and not (found.missing or found.complete)
    for x, y in zip(*np.split(points, 2, 1), strict=True):
        close([x, y], [truth.softmax(a @ y / temperature), truth.softmax(x @ b / temperature)], 1e-7)
    if temperature == 1e-3:
        assert len(points) == len(jm.nash_equilibria(game))


@pytest.mark.parametrize("temperature", [2e-3, 0.05])
@pytest.mark.parametrize("seed", range(3))
def test_a_run_that_settles_ends_at_a_listed_stable_point(seed, temperature):
    rewards, transitions, _ = truth.random_arrays(seed, (2, 2), 2)
    game = jm.MarkovGame(rewards + np.eye(2), transitions, 0.9)
    for model in logit_models(temperature)[:2]:
        rows, stability, _ = inside(jm.rest_points(model, game))
        paths = jm.solve(model, game, jm.random_policy(game, jax.random.key(seed), 100), [0, 90, 100]).policy
        paths = np.concatenate([np.reshape(x, (100, 3, -1)) for x in paths], -1)
        ends = paths[abs(paths[:, 2] - paths[:, 1]).max(-1) < 1e-8, 2]
        assert len(ends) > 50 and abs(ends[:, None] - rows[stability == "stable"]).max(-1).min(-1).max() < 1e-6


def test_a_rare_action_has_its_own_small_eigenvalue():
    found = jm.rest_points(logit_models(0.02)[2], jm.NormalFormGame.symmetric(DILEMMA))
    assert found.stability.tolist() == ["stable"]
    # Each Q-value relaxes at the learning rate times its action's probability, which is e⁻⁵⁰ for cooperation.
    np.testing.assert_allclose(found.eigenvalues[0], -0.1 * np.exp([-50, -50, 0, 0]), 1e-9)


@pytest.mark.parametrize("model", [dynamics.StateCoupledReplicator(), MeanField(learners.Automata(1.0))])
def test_a_rare_state_is_searched_and_judged_like_a_frequent_one(model):
    rewards = np.array([DILEMMA, [[4, 0], [3, 2]]]) / 5
    game = jm.MarkovGame((rewards, rewards.swapaxes(1, 2)), np.broadcast_to([1 - 1e-6, 1e-6], (2, 2, 2, 2)))
    found = jm.rest_points(model, game)
    assert len(found) == 4 * 5 and sorted(found.stability[found.nash]) == ["saddle", "stable", "stable"]
    close(np.sort(found.policy[0][found.nash, 1, 0]), [0, 2 / 3, 1], 1e-6)


def test_a_root_is_one_in_rare_entries_too(float32):
    game, guess = jm.with_memory(jm.games.prisoners_dilemma(), 1, discount=0.999), np.tile([2e3, 1e3], (4, 1))
    root = jm.find_rest_point(greedy(1e-3), game, [jm.QValues(guess)] * 2)[0].values
    close(root, np.tile([1002, 0.0015 + 0.999 * 1002], (4, 1)), 2e-4)


def test_the_part_of_a_continuum_that_is_nash_stands_for_it():
    found = jm.rest_points(dynamics.Replicator(), jm.PopulationGame([[3, 3, 0.9], [3, 3, 0], [1, 5, 1]]))
    (point,) = found.policy[0][found.continuum]
    assert found.nash[found.continuum].all() and point[0] >= 0.5 and point[2] == 0


def test_a_list_whose_indices_do_not_add_up_says_so(monkeypatch):
    def without_saddles(system, roots):
        found = distinct(system, roots)
        return search.Found(*search.take(found[:3], found.linearisation.policy[0].max((1, 2)) > 0.9))

    distinct = search._distinct
    monkeypatch.setattr(search, "_distinct", without_saddles)
    found = jm.rest_points(dynamics.Logit(0.1), jm.games.stag_hunt())
    assert found.missing and "there are more" in repr(found)


def test_an_init_that_changes_nothing_changes_nothing():
    class Mine(dynamics.Dynamics):
        def init(self, start):
            return start / start.sum()

        def velocity(self, x, f, legal):
            return x * (f - x @ f)

    mine, ours = (inside(jm.rest_points(model, jm.games.stag_hunt())) for model in (Mine(), dynamics.Replicator()))
    close(mine[0], ours[0], 1e-9)
    assert mine[1].tolist() == ours[1].tolist()


def test_too_many_starts_are_refused():
    for model in dynamics.Replicator(), greedy(0.1):
        with pytest.raises(ValueError, match="starts is 1,000,000,000.*limit"):
            jm.rest_points(model, jm.games.stag_hunt(), starts=10**9)
