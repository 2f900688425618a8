"""Runs that end early, and the trace of their play."""

import jax
import numpy as np
import pytest
from truth import KEY, close

import jaxmal as jm
from jaxmal.learners import EpsilonGreedy, ExponentialDecay, QLearning

GAME = jm.with_memory(jm.games.pricing(4), 1, discount=0.5)
START = list(map(jm.QValues, jm.random_policy(GAME, KEY)))
LEARNER = QLearning(0.3, EpsilonGreedy(ExponentialDecay(1.0, 0.01)))


def first_calm(tables, patience):
    """From `(time, ...)` arrays: the first step that ends so many without a change of any argmax."""
    changed = np.any([np.diff(np.asarray(x).argmax(-1), axis=0).reshape(len(x) - 1, -1).any(1) for x in tables], 0)
    calm = np.convolve(changed, np.ones(patience, int), "valid") == 0
    return patience + calm.argmax() if calm.any() else None


@pytest.mark.parametrize("kind", ["Q", "Batched", "policy"])
def test_each_run_stops_at_its_first_calm_stretch(kind):
    learner = {"Q": LEARNER, "Batched": jm.learners.Batched(LEARNER, 3), "policy": jm.learners.Automata(0.9)}[kind]
    start = START if learner.keeps_q else jm.random_policy(GAME, KEY)
    whole = jm.simulate(learner, GAME, start, 300, key=KEY, runs=21, trace=True)
    options = {"key": KEY, "runs": 21, "save_every": 70, "until": jm.StableGreedy(40), "trace": True, "record": True}
    run, tables = jm.simulate(learner, GAME, start, 300, **options), whole.q or whole.policy
    expected = [first_calm([x[index] for x in tables], 40) for index in range(21)]
    assert run.stopped.tolist() == [each is not None for each in expected] and len(set(expected)) > 3
    assert run.stopped_at.tolist() == run.final.step.tolist() == [each or 300 for each in expected]
    times = np.minimum(run.ts, np.asarray(run.stopped_at)[:, None])
    close(run.policy[1], np.asarray(whole.policy[1])[np.arange(21)[:, None], times], 1e-12)
    np.testing.assert_array_equal(run.actions, np.where((np.arange(300) < times[:, -1:])[..., None], whole.actions, -1))
    assert run.rewards.min() > 0 and run.to_xarray()["stopped_at"].dims == ("run",)


def test_the_count_and_each_runs_own_step_carry_over():
    learner, until, start = jm.learners.Hedge(0.1), jm.StableGreedy(50), ([[0.9, 0.1], [0.45, 0.55]], [1, 0])
    game = jm.games.stag_hunt()
    whole = jm.simulate(learner, game, start, 200, key=KEY, until=until)
    assert whole.stopped_at.tolist() == [50, 53]
    for _ in range(7):
        start = (run := jm.simulate(learner, game, start, 13, key=KEY, until=until)).final
    assert run.stopped_at.tolist() == [50, 53]
    assert jm.simulate(learner, game, start, 10, key=KEY).final.step.tolist() == [60, 63]


def test_a_function_stops_a_map_at_a_save_and_keeps_its_gradient():
    model, game = jm.dynamics.ActorCritic(0.1), jm.games.stag_hunt()

    def run(share, steps=500, **options):
        x = jax.numpy.stack([share, 1 - share], -1)
        return jm.iterate(model, game, (x, x), steps, save_every=10, **options)

    def until(now):
        return now.policy[0][0] > 0.9

    shares = np.array([0.95, 0.8, 0.7, 0.1])
    stopped, whole = jax.jit(lambda shares: run(shares, until=until))(shares), np.asarray(run(shares).policy[0][..., 0])
    assert stopped.stopped.tolist() == [True] * 3 + [False]
    assert stopped.stopped_at.tolist() == [*(10 * (whole[:3] > 0.9).argmax(1)), 500]
    slope = jax.grad(lambda share: run(share, until=until).policy[0][-1, 0])(0.7)
    close(slope, jax.grad(lambda share: run(share, int(stopped.stopped_at[2])).policy[0][-1, 0])(0.7), 1e-12)
    assert run(0.6, until=jm.StableGreedy(30)).stopped_at == first_calm(
        jm.iterate(model, game, ([0.6, 0.4],) * 2, 99).policy, 30
    )
    with pytest.raises(TypeError, match="one true or false"):
        run(shares, until=lambda now: now.policy[0] > 0.9)


def test_a_trace_is_the_play_that_was_learned_from():
    run = jm.simulate(LEARNER, GAME, START, 100, key=KEY, runs=3, trace=True)
    states, actions = np.asarray(run.states), np.asarray(run.actions)
    following = np.asarray(GAME.successors)[states, actions[..., 0], actions[..., 1]]
    np.testing.assert_array_equal(following, np.column_stack([states[:, 1:], run.final.state]))
    chances = [
        np.asarray(x)[np.arange(3)[:, None], np.arange(100), states, actions[..., k]] for k, x in enumerate(run.policy)
    ]
    close(jm.log_likelihood(LEARNER, GAME, START, run.actions, run.states), np.log(chances).sum((0, 2)), 1e-9)
    seen = jm.simulate(LEARNER, GAME, START, 100, key=KEY, runs=3, save=lambda now: now.state).saved
    np.testing.assert_array_equal(seen[:, :-1], states)
