"""Games whose players do not see the state."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
import truth
from scipy.special import softmax
from truth import KEY, close

import jaxmal as jm
from jaxmal import dynamics, learners

REWARDS, TRANSITIONS, _ = truth.random_arrays(0, (2, 3), 3)
NOISY = np.random.default_rng(1).dirichlet(np.ones(4), 3)
VIEWS = np.eye(2)[[0, 1, 1]], NOISY
GAME = jm.MarkovGame(REWARDS, TRANSITIONS, 0.8, observations=([0, 1, 1], NOISY))
Q = [np.random.default_rng(2).random(shape) for shape in ((2, 2), (4, 3))]
POLICY = [softmax(q / 0.5, -1) for q in Q]
LEARNER = learners.QLearning(0.1, learners.Boltzmann(0.5))


def process(player):
    """On a player's observations: how often each comes, and the mean rewards and moves of each action."""
    acting = [view @ x for view, x in zip(VIEWS, POLICY, strict=True)]
    stationary = np.linalg.matrix_power(np.einsum("sa,sb,sabj->sj", *acting, TRANSITIONS), 200)[0]
    weights, own, other = stationary[:, None] * VIEWS[player], "ab"[player], "ba"[player]
    given = weights / weights.sum(0), acting[1 - player]
    rewards = np.einsum(f"so,s{other},sab->o{own}", *given, REWARDS[player])
    return weights.sum(0), rewards, np.einsum(f"so,s{other},sabj,jp->o{own}p", *given, TRANSITIONS, VIEWS[player])


@pytest.mark.parametrize("player", [0, 1])
def test_the_mean_field_and_q_values_follow_their_equations(player):
    (visits, rewards, moves), x, q = process(player), POLICY[player], Q[player]
    field = jm.vector_field(dynamics.MeanField(LEARNER), GAME, list(map(jm.QValues, Q)))[player]
    close(field, 0.1 * visits[:, None] * x * (rewards + 0.8 * moves @ q.max(-1) - q), 1e-14)
    values = np.linalg.solve(np.eye(len(x)) - 0.8 * np.einsum("oa,oap->op", x, moves), (x * rewards).sum(-1))
    close(jm.action_values(GAME, POLICY)[player], expected := rewards + 0.8 * moves @ values, 1e-12)
    for model, logits in (dynamics.ActorCritic(0.3), np.log(x)), (dynamics.Sarsa(0.3), 0.7 * np.log(x)):
        close(jm.iterate(model, GAME, POLICY, 1).final.policy[player], softmax(logits + 0.3 * expected, -1), 1e-12)


def test_evaluation_is_that_of_the_policy_by_state():
    acting = [view @ x for view, x in zip(VIEWS, POLICY, strict=True)]
    for evaluator in jm.values, jm.average_reward, jm.stationary_distribution:
        close(evaluator(GAME, POLICY), evaluator(GAME.fully_observed(), acting), 1e-12)
    rewards = jm.rollout(GAME, POLICY, np.zeros(100, int), 2000, key=KEY).rewards
    close(rewards.mean((0, 1)), jm.average_reward(GAME, POLICY), 4e-3)


@pytest.mark.parametrize("learner", [learners.QLearning(0.0005, learners.Boltzmann(0.5)), learners.Hedge(0.0005)])
def test_real_learners_follow_the_mean_field(learner):
    start = list(map(jm.QValues, Q)) if learner.keeps_q else POLICY
    real = jm.simulate(learner, GAME, start, 40_000, key=KEY, runs=400, save_every=40_000).final
    model = jm.solve(dynamics.MeanField(learner), GAME, start, [0, 40_000]).final
    for sampled, mean, first in zip(
        real.q or real.policy, model.q or model.policy, Q if real.q else POLICY, strict=True
    ):
        close(sampled.mean(0), mean, 0.01)
        assert abs(mean - first).max() > 0.1


def test_a_learner_bootstraps_from_the_observation_that_it_next_acts_on():
    run = jm.simulate(LEARNER, GAME, start := list(map(jm.QValues, Q)), 60, key=KEY, trace=True)
    seen, total = np.vstack([run.observations, np.stack(run.final.observations)]), 0.0
    assert (seen[:-1, 0] == np.array([0, 1, 1])[run.states]).all()
    for k, q in enumerate(map(np.copy, Q)):
        for t, (state, actions) in enumerate(zip(run.states.tolist(), run.actions.tolist(), strict=True)):
            total += np.log(softmax(q[seen[t, k]] / 0.5)[actions[k]])
            target = REWARDS[k, state, *actions] + 0.8 * q[seen[t + 1, k]].max()
            q[seen[t, k], actions[k]] += 0.1 * (target - q[seen[t, k], actions[k]])
        close(run.final.q[k], q, 1e-12)
    close(jm.log_likelihood(LEARNER, GAME, start, run.actions, run.states, run.observations), total, 1e-10)
    assert run.to_xarray()["q_1"].dims == ("time", "observation_1", "action_1")
    assert "observation 3" in jm.plot.q_values(learners=run, player=1, state=3).get_ylabel()


def test_runs_end_at_the_listed_rest_points():
    for model, wrap in (dynamics.MeanField(LEARNER), jm.QValues), (dynamics.Sarsa(0.2, 0.1), np.asarray):
        points = jm.rest_points(model, GAME, interior=True)
        found = jm.basins(model, GAME, list(map(wrap, jm.random_policy(GAME, KEY, 8))))
        stable = points.policy[1][points.stability == "stable"]
        assert (found.label >= 0).all() and "Nash" not in repr(points)
        assert abs(found.attractors[1][:, None] - stable).max((2, 3)).min(1).max() < 1e-5


def test_identity_observations_change_nothing():
    def results(observations):
        game = jm.MarkovGame(REWARDS, TRANSITIONS, 0.8, observations=observations)
        policy = jm.random_policy(game, KEY)
        start = list(map(jm.QValues, policy))
        return (
            jm.simulate(LEARNER, game, start, 50, key=KEY).q[1],
            jm.simulate(learners.Automata(0.1), game, policy, 50, key=KEY).policy[1],
            jm.iterate(dynamics.MeanField(LEARNER), game, start, 5).q[1],
            jm.iterate(dynamics.Sarsa(0.1), game, policy, 5).policy[1],
        )

    # Traced ones cannot be recognised, and take the general way.
    for found, expected in zip(jax.jit(results)((np.eye(3), np.eye(3))), results(None), strict=True):
        close(found, expected, 1e-12)
    assert not jm.with_memory(jm.games.stag_hunt(), 1, observations=(np.arange(4), np.eye(4, dtype=int))).hides_state


@pytest.mark.parametrize(
    "call",
    [
        lambda: jm.state_games(GAME, POLICY),
        lambda: jm.cell_of(GAME, POLICY),
        lambda: jm.cells(GAME, 0),
        lambda: jm.regret(GAME, POLICY),
        lambda: jm.best_response(GAME, POLICY),
        lambda: jm.nash_equilibria(GAME),
        lambda: jm.vector_field(dynamics.StateCoupledReplicator(), GAME, POLICY),
        lambda: jm.solve(dynamics.PiecewiseReplicator(), GAME, POLICY, [0, 1]),
        lambda: jm.vector_field(dynamics.MeanField(learners.Automata(0.1)), GAME, POLICY),
    ],
)
def test_what_is_not_defined_says_so(call):
    with pytest.raises(ValueError, match="not defined in a game with observations"):
        call()


def test_converting_and_writing(tmp_path):
    rewards, views = np.repeat(REWARDS[..., None], 3, -1), np.stack([NOISY] * 2)
    game = jm.convert_game(SimpleNamespace(T=TRANSITIONS, R=rewards, O=views, Aset=["ab", "abc"], Sset="xyz"))
    close(game.observations, views, 0)
    with pytest.raises(ValueError, match="observations"):
        jm.write_game(game, tmp_path / "game.csv")
    with pytest.raises(ValueError, match=r"the sum of observations\[1\]"):
        jm.MarkovGame(REWARDS, TRANSITIONS, observations=(NOISY, NOISY / 2))


def test_a_path_has_its_derivative_in_the_noise():
    def end(noise):
        game = jm.MarkovGame(REWARDS, TRANSITIONS, 0.8, observations=(VIEWS[0], (1 - noise[0]) * NOISY + noise[0] / 4))
        return jm.solve(dynamics.Sarsa(0.1), game, POLICY, [0, 10]).final.policy[1][0, 0]

    close(jax.grad(end)(np.array([0.3])), truth.finite_differences(end, np.array([0.3])), 1e-7)
