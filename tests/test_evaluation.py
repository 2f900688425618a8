"""Values, best responses and rollouts, against plain NumPy."""

import itertools

import jax
import numpy as np
import pytest
import truth
from truth import KEY, close

import jaxmal as jm

DILEMMA = jm.with_memory(jm.games.prisoners_dilemma(), 1, discount=0.9)
TIT_FOR_TAT = np.eye(2)[[0, 1, 0, 1]], np.eye(2)[[0, 0, 1, 1]]


def induced(rewards, transitions, policy):
    return (
        np.einsum(formula, *policy, table)
        for formula, table in [("sa,sb,sabj->sj", transitions), ("sa,sb,ksab->sk", rewards)]
    )


def expected_values(rewards, transitions, policy, discount):
    """The gains, the values, and the first player's Q-values."""
    chain, mean = induced(rewards, transitions, policy)
    identity = np.eye(len(chain))
    # A lazy chain has the same long run, and no period.
    limit = (identity + chain) / 2
    for _ in range(60):
        limit = limit @ limit
        limit /= limit.sum(1, keepdims=True)
    gains = limit @ mean
    if discount is None:
        values = np.linalg.solve(identity - chain + limit, mean - gains)
        q = rewards[0] - gains[:, 0, None, None] + transitions @ values[:, 0]
    else:
        values = np.linalg.solve(identity - discount * chain, mean)
        q = rewards[0] + discount * transitions @ values[:, 0]
    return gains, values, np.einsum("sab,sb->sa", q, policy[1])


def deterministic(seed, states):
    rng = np.random.default_rng(seed)
    successors = rng.integers(states, size=(states, 3, 2))
    policy = [np.eye(count)[rng.integers(count, size=states)] for count in (3, 2)]
    return rng.random((2, states, 3, 2)), successors, policy


@pytest.mark.parametrize("discount", [None, 0.999])
@pytest.mark.parametrize(("kind", "states"), [("dense", 4), ("dense", 100), ("pure", 6), ("pure", 100), ("mixed", 100)])
def test_values(kind, states, discount):
    if kind == "dense":
        rewards, transitions, policy = truth.random_arrays(0, (3, 2), states)
        game = jm.MarkovGame(rewards, transitions, discount)
    else:
        rewards, successors, policy = deterministic(1, states)
        game, transitions = jm.MarkovGame(rewards, discount=discount, successors=successors), np.eye(states)[successors]
        policy = policy if kind == "pure" else [policy[0], np.full((states, 2), 0.5)]
    gains, values, q = expected_values(rewards, transitions, policy, discount)
    close(jm.values(game, policy), values, 1e-9)
    close(jm.action_values(game, policy)[0], q, 1e-9)
    close(jm.average_reward(game, policy, initial=np.arange(states)), gains, 1e-12)
    mean = list(induced(rewards, transitions, policy))[1]
    close(jm.stationary_distribution(game, policy, initial="state 1") @ mean, gains[1], 1e-12)

    best = np.asarray(jm.best_response(game, policy)[0])
    gained = expected_values(rewards, transitions, [best, policy[1]], discount)
    # No single change improves on a best response.
    if discount is not None or kind == "dense":
        close(gained[2].max(-1), gained[1][:, 0], 1e-9)
    regret = (gained[0] - gains if discount is None else (1 - discount) * (gained[1] - values))[:, 0]
    close(jm.regret(game, policy, by_state=True)[:, 0], regret, 1e-10)


def test_a_best_response_in_a_reducible_chain_beats_all_pure_policies():
    rewards, successors, policy = deterministic(3, 5)
    game = jm.MarkovGame(rewards, successors=successors)
    every = np.eye(3)[list(itertools.product(range(3), repeat=5))]
    best = jm.average_reward(game, [every[:, None], policy[1]], initial=np.arange(5))[..., 0].max(0)
    close(
        jm.average_reward(game, [jm.best_response(game, policy)[0], policy[1]], initial=np.arange(5))[:, 0], best, 1e-12
    )


@pytest.mark.parametrize(("states", "discount"), [(3, None), (3, 0.9), (70, None)])
def test_derivatives_of_values(states, discount):
    rewards, transitions, policy = truth.random_arrays(0, (2, 2), states)
    game, logits = jm.MarkovGame(rewards, transitions, discount), np.log(policy)

    def total(scales):
        policy = tuple(jax.nn.softmax(scales[:, None, None] * logits))
        return jm.values(game, policy)[0, 0] + jm.average_reward(game, policy)[1]

    point = np.array([0.7, 1.2])
    close(jax.grad(total)(point), truth.finite_differences(total, point), 1e-8)
    close(jax.hessian(total)(point), truth.finite_differences(jax.grad(total), point), 1e-7)


def test_pure_policies_in_50_625_states(float32):
    game = jm.with_memory(jm.games.pricing(15), 2, discount=0.95)
    policy = jm.greedy_policy(
        game, list(np.random.default_rng(0).permuted(np.tile(np.arange(15), (2, 15**4, 1)), axis=-1))
    )
    rewards = np.asarray(jm.rollout(game, policy, 7, 3000).rewards, float)
    close(jm.values(game, policy)[7], 0.95 ** np.arange(3000) @ rewards, 1e-5)
    length = np.count_nonzero(jm.stationary_distribution(game, policy, initial=7))
    close(jm.average_reward(game, policy, initial=7), rewards[-length:].mean(0), 1e-6)
    reply = jm.best_response(game, policy)[0], policy[1]
    regret = jm.regret(game, reply)
    assert regret[0] < 1e-7 < regret[1]


def test_the_first_state_by_name_index_or_distribution():
    expected = jm.average_reward(DILEMMA, TIT_FOR_TAT, initial=np.eye(4))
    close(expected[::3], np.diagonal(jm.games.prisoners_dilemma().payoffs, axis1=1, axis2=2).T, 1e-12)
    assert np.count_nonzero(jm.stationary_distribution(DILEMMA, (TIT_FOR_TAT[0], np.eye(2)[[0] * 4]))) == 1
    for initial, row in ("C,C", 3), (1, 1), (np.array([2, 0]), [2, 0]), ([0.0, 0.0, 1.0, 0.0], 2):
        close(jm.average_reward(DILEMMA, TIT_FOR_TAT, initial=initial), np.asarray(expected)[row], 1e-12)
        game = jm.with_memory(jm.games.prisoners_dilemma(), 1, initial=initial)
        close(jm.average_reward(game, TIT_FOR_TAT), np.asarray(expected)[row], 1e-12)
    close(
        jax.jit(jax.vmap(lambda s: jm.average_reward(DILEMMA, TIT_FOR_TAT, initial=s)))(np.arange(4)), expected, 1e-12
    )
    assert jm.with_memory(jm.games.prisoners_dilemma(), 1, initial=[0, 0, 1, 0]).initial.tolist() == [0, 0, 1, 0]
    for initial, cause in ([0, 0, 1, 0], "could be"), (4, "index below 4"), ("C", "no state"), ([0.5, 0.5], "shape"):
        with pytest.raises(ValueError, match=cause):
            jm.average_reward(DILEMMA, TIT_FOR_TAT, initial=initial)


def test_greedy_policies_share_ties_among_legal_actions():
    game = jm.MarkovGame(np.zeros((1, 2, 3)), successors=np.zeros((2, 3), int), legal=[[[1, 1, 1], [0, 1, 1]]])
    close(jm.greedy_policy(game, [jm.QValues([[2, 2, 1], [9, 0, 1]])])[0], [[0.5, 0.5, 0], [0, 0, 1]], 0)


def test_a_rollout_with_forced_actions():
    run = jm.rollout(DILEMMA, TIT_FOR_TAT, "C,C", 3, force={(0, "player 1"): np.array([0, 1]), (2, 0): "D"})
    assert run.actions.tolist() == [[[1, 0], [0, 1], [0, 0]], [[1, 1], [1, 1], [0, 1]]]
    assert run.states.tolist() == [[3, 2, 1], [3, 3, 3]]
    close(
        run.rewards, np.moveaxis(np.array(DILEMMA.rewards)[:, run.states, *np.moveaxis(run.actions, -1, 0)], 0, -1), 0
    )

    def earned(scale):
        game = jm.MarkovGame([scale * each for each in DILEMMA.rewards], successors=DILEMMA.successors)
        return jm.rollout(game, TIT_FOR_TAT, 3, 5).rewards.sum()

    close(jax.grad(earned)(2.0), earned(1.0), 1e-12)
    with pytest.raises(TypeError, match="only in the rewards"):
        jax.grad(lambda x: jm.rollout(DILEMMA, (x, x), 3, 5).rewards.sum())(TIT_FOR_TAT[0])
    with pytest.raises(ValueError, match="limit here is 2"):
        jm.rollout(DILEMMA, TIT_FOR_TAT, 0, 3, force={(3, 0): 0})


def test_a_rollout_by_chance_needs_a_key_and_has_the_long_run():
    rewards, transitions, policy = truth.random_arrays(0, (2, 2), 3)
    game = jm.MarkovGame(rewards, transitions)
    run = jm.rollout(game, policy, np.zeros(200, int), 2000, key=KEY)
    close(run.rewards.mean((0, 1)), jm.average_reward(game, policy), 3e-3)
    for arguments in (
        (game, jm.greedy_policy(game, policy), 0),
        (DILEMMA, TIT_FOR_TAT, None),
        (DILEMMA, jm.uniform_policy(DILEMMA), 0),
    ):
        with pytest.raises(ValueError, match="needs key="):
            jm.rollout(*arguments, 5)


def test_evaluators_work_in_a_save_and_in_a_sweep():
    def evaluated(q, state):
        policy = jm.greedy_policy(DILEMMA, q)
        return {
            "value": jm.values(DILEMMA, policy)[0, 0],
            "q": jm.action_values(DILEMMA, policy)[1][2, 1],
            "reply": jm.best_response(DILEMMA, policy)[0][1, 0],
            "reward": jm.average_reward(DILEMMA, policy, initial=state)[0],
            "played": jm.rollout(DILEMMA, policy, state, 3).rewards.sum(),
        }

    def run(rate, **options):
        learner = jm.learners.QLearning(rate, jm.learners.EpsilonGreedy(0.3))
        start = list(map(jm.QValues, jm.random_policy(DILEMMA, KEY)))
        return jm.simulate(learner, DILEMMA, start, 50, key=KEY, save_every=25, **options)

    expected = evaluated((final := run(0.25).final).q, final.state)
    saved = run(0.25, save=lambda now: evaluated(now.q, now.state)).saved
    swept = jm.sweep(lambda rate: evaluated((final := run(rate).final).q, final.state), {"rate": [0.25, 0.5]})
    for name, value in expected.items():
        close([saved[name][-1], swept[name][0]], [value] * 2, 1e-10)
