import jax
import jax.numpy as jnp
import numpy as np
import pytest
import truth
from truth import KEY, PAPERS, close, coordinates, paper_game, policy_of

import jaxmal as jm
from jaxmal import learners
from jaxmal.dynamics import MeanField
from jaxmal.learners import Automata, Boltzmann, EpsilonGreedy, Fixed, QLearning


class Optimist(learners.Learner):
    """A user's rule that is not affine in the reward and looks at another player's action."""

    learning_rate: float

    def update(self, x, t):
        return self.learning_rate * t.reward**2 * (1 + t.actions[0]) / 2 * (jnp.zeros_like(x).at[t.action].set(1) - x)


WITH_MEAN_FIELD = {
    "automata": Automata,
    "penalty": lambda rate: Automata(rate, rate / 2),
    "greedy": lambda rate: QLearning(rate, EpsilonGreedy(0.5)),
    "boltzmann": lambda rate: QLearning(rate, Boltzmann(0.5)),
    "adjusted": lambda rate: learners.FrequencyAdjustedQ(2 * rate, Boltzmann(0.5), 0.2),
    "lenient": lambda rate: learners.LenientQ(2 * rate, Boltzmann(0.5), 3),
    "sarsa": lambda rate: learners.ExpectedSarsa(rate, Boltzmann(0.5)),
    "gradient": lambda rate: learners.SoftmaxPolicyGradient(2 * rate, rate),
    "hedge": learners.Hedge,
    "user": Optimist,
}


@pytest.mark.parametrize("name", WITH_MEAN_FIELD)
def test_sampled_runs_approach_the_mean_field(name):
    rewards, transitions, policy = truth.random_arrays(0, (2, 3, 2), 2)
    game, make = jm.MarkovGame(rewards, transitions, discount=0.3), WITH_MEAN_FIELD[name]
    # The greedy action starts far enough ahead to stay so.
    start = [jm.QValues(np.eye(x.shape[1])[[0, 1]] * 1.5) for x in policy] if make(0.1).keeps_q else policy

    def observed(result):
        return np.concatenate(result.q or result.policy, -1)

    model = observed(jm.solve(MeanField(make(1e-3)), game, start, [0, 2000]))
    # One program serves both rates: the fast learners are read after a fiftieth of the steps.
    runs = observed(jm.simulate(make(np.array([5e-2, 1e-3])), game, start, 2000, key=KEY, runs=400, save_every=40))
    fast, slow = runs[:, 0, 1], runs[:, 1, -1]
    assert abs(model[-1] - model[0]).max() > 0.03
    assert abs(slow - model[-1]).mean() < abs(fast - model[-1]).mean() / 4
    assert (abs(slow.mean(0) - model[-1]) < 5 * slow.std(0) / 20 + 1e-3).all()


@pytest.mark.parametrize("kind", ["eq5", "cum_action"])
def test_network_of_automata_matches_the_reference(kind, float32):
    for case in PAPERS["p1_trajectories"]:
        game = paper_game(case["game"])
        learner = Automata(1e-4, cumulative=kind != "eq5")
        result = jm.simulate(
            learner,
            jm.MarkovGame(game.rewards, game.transitions),
            policy_of(case["p0"]),
            10**6,
            key=KEY,
            runs=32,
            save_every=50_000,
        )
        expected = case["automata"][kind]
        error = abs(coordinates(result.policy)[:, [2, 5, 10, 20]].mean(0) - np.array(expected["mean"]))
        assert (error <= 6 * np.array(expected["se"]) + 0.002).all()


def test_float32_automata_converge_as_float64_ones_do():
    def ends(x64):
        with jax.enable_x64(x64):
            game = jm.NormalFormGame(([1.0, 0.5],))
            result = jm.simulate(Automata(1e-4), game, ([0.5, 0.5],), 400_000, key=KEY, runs=32, save_every=400_000)
        return np.log(np.asarray(result.policy[0], float)[:, -1])

    single = ends(False)
    close(single, ends(True), 0.05)
    assert single[:, 0].min() > -1e-7 and single[:, 1].max() < -20


def test_frozen_states_and_fixed_players_do_not_move():
    start = policy_of([0.4, 0.6, 0.7, 0.2])
    rules = Automata(0.01, frozen="state 2"), Fixed()
    for result in (
        jm.simulate(rules, paper_game("PD"), start, 500, key=KEY, save_every=500),
        jm.iterate((MeanField(rules[0]), Fixed()), paper_game("PD"), start, 500, save_every=500),
    ):
        end = coordinates(result.policy)[-1]
        close(end[1:], [0.6, 0.7, 0.2], 1e-15)
        assert end[0] < 0.35


def test_a_run_in_parts_keeps_its_state_and_pending_feedback():
    # Play alternates between two states. Only the second pays, so the first learns from it alone.
    game = jm.MarkovGame(([[0, 0], [1, 1]],), successors=[[1, 1], [0, 0]], initial=[1, 0])
    result = jm.simulate(Automata(1.0), game, (np.full((2, 2), 0.5),), 1, key=KEY)
    for _ in range(2):
        result = jm.simulate(Automata(1.0), game, result.final, 1, key=KEY)
    close(np.sort(result.policy[0][-1]), [[0.25, 0.75], [0.5, 0.5]], 1e-15)


@pytest.mark.parametrize("states", [3, 70])
def test_records_match_the_chain(states):
    rewards, transitions, policy = truth.random_arrays(2, (2, 3), states)
    transitions[..., 1] = 0
    transitions /= transitions.sum(-1, keepdims=True)
    rewards = rewards[..., None] * (np.arange(states) % 2 + 1)
    game = jm.MarkovGame(rewards, transitions, next_state_rewards=True)
    result = jm.simulate(Fixed(), game, policy, 2001, key=KEY, runs=100, save_every=1000, record=True)
    chain, mean = truth.induced((rewards * transitions).sum(-1), transitions, policy)
    visits = truth.long_run(chain)
    close(result.rewards[:, 1].mean(0), visits @ mean, 0.01)
    close(result.frequencies[:, 1].mean(0), np.einsum("s,sa,sb->sab", visits, *policy), 0.006)
    assert not result.frequencies[:, 1:, 1].any() and result.frequencies[:, 2].max() == 1


def test_large_tables_learn_the_optimal_values():
    rng = np.random.default_rng(0)
    rewards, successors = (
        rng.random((40, 3)),
        np.column_stack([(np.arange(40) + 1) % 40, rng.integers(40, size=(40, 2))]),
    )
    optimal = np.zeros((40, 3))
    for _ in range(100):
        optimal = rewards + 0.5 * optimal.max(1)[successors]
    game = jm.MarkovGame((rewards,), successors=successors, discount=0.5)
    result = jm.simulate(
        QLearning(1.0, EpsilonGreedy(1.0)),
        game,
        (jm.QValues(np.zeros((40, 3))),),
        30_000,
        key=KEY,
        runs=2,
        save_every=30_000,
    )
    close(result.q[0][:, -1], [optimal] * 2, 1e-6)


def test_illegal_actions_are_never_played():
    rewards, transitions, _ = truth.random_arrays(0, (3, 3, 3), 2)
    legal = np.array([[True, False, True], [False, True, False]])
    game = jm.MarkovGame(rewards, transitions, 0.5, legal=[legal] * 3)
    rules = QLearning(0.1, EpsilonGreedy(0.5)), Automata(0.1, 0.1), learners.WoLFPHC(0.1, 0.01, 0.04)
    start = jm.QValues(np.where(legal, 0, 100)), *jm.random_policy(game, KEY)[1:]
    result = jm.simulate(rules, game, start, 300, key=KEY, record=True)
    assert not np.asarray(result.policy)[:, :, ~legal].any() and result.q[0][:, legal].max() < 2
    close(result.policy[0][-1, 0].max(), 0.75, 1e-15)
    with pytest.raises(ValueError, match="illegal"):
        jm.simulate(Automata(0.1), game, [np.full((2, 3), 1 / 3)] * 3, 5, key=KEY)


@pytest.mark.parametrize(
    ("learner", "bound"),
    [
        (learners.Hedge(np.sqrt(8 * np.log(3) / 4000)), np.sqrt(np.log(3) / 8000)),
        (learners.RegretMatching(), np.sqrt(3 / 4000)),
    ],
    ids=["hedge", "matching"],
)
def test_no_regret_bounds(learner, bound):
    payoffs = np.array([[0.5, 0, 1], [1, 0.5, 0], [0, 0.9, 0.5]])
    game = jm.NormalFormGame((payoffs, 1 - payoffs))
    rules = learner, learners.FictitiousPlay()
    result = jm.simulate(rules, game, jm.uniform_policy(game), 4000, key=KEY, runs=50, save_every=4000, record=True)
    regret = (result.frequencies[:, 0].sum(1) @ payoffs.T).max(-1) - result.rewards[:, 0, 0]
    assert regret.mean() <= bound


def test_fictitious_play_and_wolf_find_the_mixed_equilibrium():
    game, start = jm.NormalFormGame.zero_sum([[2, -1], [-1, 1]]), ([0.9, 0.1], [0.9, 0.1])
    played = jm.simulate(
        learners.FictitiousPlay(), game, start, 40_000, key=KEY, save_every=40_000, record=True
    ).frequencies[0]
    close([played.sum(1), played.sum(0)], [[0.4, 0.6]] * 2, 0.02)
    wolf = jm.simulate(learners.WoLFPHC(0.02, 1e-4, 4e-4), game, start, 200_000, key=KEY, runs=16, save_every=200_000)
    assert abs(np.asarray(wolf.policy)[:, :, -1, 0] - 0.4).mean() < 0.06


def test_mean_fields_are_the_published_dynamics():
    rewards, _, policy = truth.random_arrays(0, (2, 3), 1)
    game, start, ts = jm.NormalFormGame(rewards[:, 0]), [x[0] for x in policy], np.array([0, 3.0])

    def end(model, start=start, ts=ts):
        return np.concatenate(jm.solve(model, game, start, ts).policy, -1)[-1]

    close(end(MeanField(learners.Hedge(1.0))), truth.replicator_path(rewards[:, 0], start, ts)[-1], 1e-8)
    close(end(MeanField(learners.SoftmaxPolicyGradient(1.0))), end(jm.dynamics.PolicyGradient()), 1e-8)
    adjusted = MeanField(learners.FrequencyAdjustedQ(0.1, Boltzmann(0.5), 0.01))
    close(
        end(adjusted, [jm.QValues(0.5 * np.log(x)) for x in start], 1000 * ts), end(jm.dynamics.BoltzmannQ(0.5)), 1e-8
    )


def test_a_population_learns_against_itself():
    game = jm.PopulationGame([[0, 1], [0.25, 0.5]])
    runs = jm.simulate(Automata(0.002), game, ([0.2, 0.8],), 5000, key=KEY, runs=200, save_every=5000)
    expected = truth.replicator_path(game.payoffs, ([0.2, 0.8],), [0, 10])[-1]
    close(runs.policy[0][:, -1].mean(0), expected, 0.01)
    close(jm.solve(MeanField(Automata(0.002)), game, ([0.2, 0.8],), [0, 5000]).policy[0][-1], expected, 1e-8)


def test_log_likelihood_matches_a_numpy_replay():
    rewards, transitions, _ = truth.random_arrays(0, (2, 3), 2)
    rng = np.random.default_rng(0)
    states, actions = rng.integers(2, size=31), (rng.integers(2, size=30), rng.integers(3, size=30))
    game, start = jm.MarkovGame(rewards, transitions, 0.9), (jm.QValues(np.zeros((2, 2))), jm.QValues(np.zeros((2, 3))))

    def replayed(numbers):
        q, total = [np.zeros((2, 2)), np.zeros((2, 3))], 0.0
        for s, following, *joint in zip(states, states[1:], *actions, strict=False):
            for k, a in enumerate(joint):
                total += np.log(truth.softmax(q[k][s] / numbers[1])[a])
                q[k][s, a] += numbers[0] * (rewards[k, s, *joint] + 0.9 * q[k][following].max() - q[k][s, a])
        return total

    def ours(numbers, actions=actions, states=states):
        return jm.log_likelihood(QLearning(numbers[0], Boltzmann(numbers[1])), game, start, actions, states)

    numbers = np.array([0.3, 0.5])
    close([ours(numbers), ours(numbers, np.stack(actions, -1), states[:-1])], replayed(numbers), 1e-12)
    close(jax.grad(ours)(numbers), truth.finite_differences(replayed, numbers), 1e-6)
    with pytest.raises(ValueError, match=r"actions\[0\].*index below 2"):
        ours(numbers, actions[::-1])
    with pytest.raises(ValueError, match="states is missing"):
        ours(numbers, states=None)


@pytest.mark.parametrize("wrong", [jm.learners.EpsilonGreedy(0.01), jm.learners.Boltzmann, jm.games.stag_hunt(), None])
def test_a_parameter_of_the_wrong_kind_is_named(wrong):
    with pytest.raises(TypeError, match="temperature is"):
        jm.dynamics.Sarsa(0.1, wrong)
