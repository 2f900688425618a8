"""Properties that every model and every reported equilibrium has to have, on seeded random games."""

import itertools

import numpy as np
import pytest
import truth
from truth import close

import jaxmal as jm
from jaxmal import dynamics, learners

TS = np.linspace(0, 10, 3)


@pytest.mark.parametrize(
    ("model", "tolerance"), [(dynamics.StateCoupledReplicator(), 1e-8), (dynamics.PiecewiseReplicator(), 3e-3)]
)
def test_relabelling_permutes_the_path_and_shifting_keeps_it(model, tolerance):
    for seed in range(5):
        rewards, transitions, policy = truth.random_arrays(seed, (2, 2), 2)
        x, y = map(np.asarray, jm.solve(model, jm.MarkovGame(rewards, transitions), policy, TS).policy)
        assert min(x.min(), y.min()) >= 0 and abs(x.sum(-1) - 1).max() < 1e-14
        # Swap the players, reverse the states and the first player's actions, and shift each player's rewards.
        swapped = rewards[::-1, ::-1, ::-1].swapaxes(2, 3) + np.reshape([-7, 300], (2, 1, 1, 1))
        game = jm.MarkovGame(swapped, transitions[::-1, ::-1, :, ::-1].swapaxes(1, 2))
        result = jm.solve(model, game, (policy[1][::-1], policy[0][::-1, ::-1]), TS)
        close(result.policy, [y[:, ::-1], x[:, ::-1, ::-1]], tolerance)


@pytest.mark.parametrize(
    "model",
    [
        dynamics.Replicator(),
        dynamics.ReplicatorMutator([[0.9, 0.1], [0.2, 0.8]]),
        dynamics.Sarsa(0.1, 0.5, discount=0.5),
        dynamics.MeanField(learners.Automata(0.1)),
        dynamics.MeanField(learners.QLearning(0.1, learners.Boltzmann(0.3), discount=0.5)),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_one_state_markov_game_is_its_normal_form(model):
    rewards, transitions, policy = truth.random_arrays(0, (2, 2, 2), 1)
    kind = jm.QValues if model.keeps_q else np.asarray
    markov = jm.vector_field(model, jm.MarkovGame(rewards, transitions, 0.5), [kind(x) for x in policy])
    close(
        np.array(markov)[:, 0],
        jm.vector_field(model, jm.NormalFormGame(rewards[:, 0]), [kind(x[0]) for x in policy]),
        1e-15,
    )


# Three players in two states. The first and the last have equal action counts, so swapping them compiles nothing new.
ACTIONS, RUNS = (3, 2, 3), 6
BOLTZMANN = learners.Boltzmann(0.3)
LEARNERS = [
    learners.QLearning(0.3, BOLTZMANN),
    learners.Automata(0.5, penalty_rate=0.2),
    learners.ExpectedSarsa(0.3, BOLTZMANN),
    learners.FrequencyAdjustedQ(0.3, BOLTZMANN, 0.2),
    learners.LenientQ(0.3, BOLTZMANN, 3),
    learners.SoftmaxPolicyGradient(0.3),
    learners.Hedge(0.3),
]
MODELS = [
    dynamics.BoltzmannQ(0.2),
    dynamics.StateGameReplicator(),
    dynamics.PolicyGradient(),
    dynamics.ActorCritic(0.3, 0.5),
    dynamics.Logit(0.2),
    dynamics.Smith(),
    dynamics.BrownVonNeumannNash(),
    dynamics.Projection(),
    *map(dynamics.MeanField, LEARNERS),
]


def named(rules):
    def name(rule):
        return type(getattr(rule, "learner", rule)).__name__

    return [pytest.param(rule, id=name(rule)) for rule in rules]


def masked_batch():
    """Rewards, transitions, legal masks and policies, each with a first axis of runs after any of players."""
    rng = np.random.default_rng(0)
    rewards, transitions = rng.random((3, RUNS, 2, *ACTIONS)), rng.dirichlet([0.5, 0.5], (RUNS, 2, *ACTIONS))
    draws = [rng.random((RUNS, 2, count)) for count in ACTIONS]
    legal = [draw >= np.minimum(0.3, draw.max(-1, keepdims=True)) for draw in draws]
    weights = [draw * mask for draw, mask in zip(draws, legal, strict=True)]
    return rewards, transitions, legal, [each / each.sum(-1, keepdims=True) for each in weights]


def start_for(rule, policy):
    return [jm.QValues(x) if rule.keeps_q else x for x in policy]


def assert_on_legal_simplices(paths, legal, tolerance):
    for path, mask in zip(map(np.asarray, paths), legal, strict=True):
        assert path.min() >= 0 and not (path * ~mask[:, None]).any()
        close(path.sum(-1), 1, tolerance)


@pytest.mark.parametrize("model", named(MODELS))
def test_three_players_with_illegal_actions(model):
    def paths(rewards, transitions, legal, policy):
        game = jm.MarkovGame(rewards, transitions, 0.8, legal=legal)
        return jm.solve(model, game, start_for(model, policy), TS).policy

    def same(found, expected):
        for one, other in zip(found, expected, strict=True):
            close(one, other, 1e-6)

    # Swap the outer players, reverse the states, and rotate every player's actions.
    def relabelled_table(table):
        return np.roll(table[:, ::-1], 1, (2, 3, 4)).swapaxes(2, 4)

    def relabelled(arrays):
        return [np.roll(np.flip(np.asarray(array), -2), 1, -1) for array in arrays[::-1]]

    rewards, transitions, legal, policy = batch = masked_batch()
    found = paths(*batch)
    assert_on_legal_simplices(found, legal, 1e-14)
    assert all(abs(path[:, -1] - path[:, 0]).max() > 0.01 for path in found)
    tables = list(map(relabelled_table, rewards[::-1])), relabelled_table(transitions)[..., ::-1]
    same(paths(*tables, relabelled(legal), relabelled(policy)), relabelled(found))
    # Nothing depends on the entries for illegal actions, or on the other runs of the batch.
    used = np.einsum("rsa,rsb,rsc->rsabc", *legal)
    unused_changed = np.where(used, rewards, 1 - rewards), np.where(used[..., None], transitions, [1, 0])
    same(paths(*unused_changed, legal, policy), found)
    copies = np.full(RUNS, 3)
    alone = paths(rewards[:, copies], transitions[copies], [m[copies] for m in legal], [x[copies] for x in policy])
    same(alone, [path[copies] for path in found])


@pytest.mark.parametrize(
    "learner",
    named(
        [
            learners.WoLFPHC(0.3, 0.1, 0.4),
            learners.RegretMatching(),
            learners.FictitiousPlay(),
            learners.QLearning(0.3, learners.EpsilonGreedy(0.2)),
            *LEARNERS,
        ]
    ),
)
def test_sampled_policies_stay_on_the_legal_simplices_in_float32(learner, float32):
    rewards, transitions, legal, policy = masked_batch()
    game = jm.MarkovGame(rewards, transitions, 0.8, legal=legal)
    runs = jm.simulate(learner, game, start_for(learner, policy), 3000, key=truth.KEY, save_every=10)
    assert_on_legal_simplices(runs.policy, legal, 1e-6)


def brute_force_regret(rewards, transitions, policy):
    """Each player's, under average reward, over all pure stationary deviations."""
    policy, gains = [np.asarray(x, float) for x in policy], np.zeros(len(policy))
    earned = truth.average_rewards(rewards, transitions, policy)
    for k, x in enumerate(policy):
        for plan in itertools.product(np.eye(x.shape[1]), repeat=len(x)):
            changed = [*policy[:k], np.array(plan), *policy[k + 1 :]]
            gains[k] = max(gains[k], truth.average_rewards(rewards, transitions, changed)[k] - earned[k])
    return gains


def test_rounded_transitions_hide_no_regret():
    for seed in range(8):
        rewards, transitions, policy = truth.random_arrays(seed, (2, 2), 3)
        found = jm.regret(jm.MarkovGame(rewards, transitions.round(6)), policy)
        close(found, brute_force_regret(rewards, transitions, policy), 1e-5)


def test_a_huge_penalty_on_an_illegal_action_hides_no_regret(float32):
    legal = np.array([[1, 0], [1, 1], [1, 1]]), np.ones((3, 2))
    for seed in range(8):
        rewards, transitions, policy = truth.random_arrays(seed, (2, 2), 3)
        # As a copy of the legal action, the illegal one changes no regret.
        rewards[:, 0, 1], transitions[0, 1], policy[0][0] = rewards[:, 0, 0], transitions[0, 0], (1, 0)
        expected = brute_force_regret(rewards, transitions, policy)
        rewards[:, 0, 1] = -1e9
        close(jm.regret(jm.MarkovGame(rewards, transitions, legal=legal), policy), expected, 1e-5)


def test_reported_equilibria_of_markov_games_have_no_regret_in_float32(float32):
    for seed in range(6):
        rewards, transitions, _ = truth.random_arrays(seed, (2, 2), 3)
        found = jm.nash_equilibria(jm.MarkovGame(rewards, transitions))
        assert len(found)
        close([brute_force_regret(rewards, transitions, each) for each in zip(*found.policy, strict=True)], 0, 1e-6)


@pytest.mark.parametrize("actions", [(4, 5), (2, 3, 2)], ids=str)
def test_reported_equilibria_of_games_with_ties_have_no_regret(actions):
    for payoffs in np.random.default_rng(0).integers(-2, 3, (20, len(actions), *actions)):
        found = jm.nash_equilibria(jm.NormalFormGame(payoffs))
        assert len(found)
        for policy, k in itertools.product(zip(*found.policy, strict=True), range(len(actions))):
            each_action = truth.action_payoffs(payoffs[k], policy, k)
            close(each_action @ policy[k], each_action.max(), 1e-8)
