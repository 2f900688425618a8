"""Batches: which path they take, what they reuse, and how they use the machine."""

import concurrent.futures
import gc
import logging

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import truth
from truth import KEY, close, paper_game, slides

import jaxmal as jm
from jaxmal import dynamics, learners
from jaxmal.backend import native, programs
from jaxmal.dynamics import MeanField

GAME, START = jm.games.stag_hunt(), ([0.9, 0.1], [0.6, 0.4])
MARKOV = paper_game("PD")
STARTS = tuple(np.random.default_rng(0).dirichlet([1, 1], (2, 37, 2)))
GREEDY = learners.QLearning(0.1, learners.EpsilonGreedy(0.2), discount=0.5)
JOBS = {
    "smooth": lambda x: jm.solve(dynamics.StateCoupledReplicator(), MARKOV, x, np.linspace(0, 30, 200)).policy,
    "projection": lambda x: jm.solve(dynamics.Projection(), MARKOV, x, [0, 5], rtol=1e-8, atol=1e-8).policy,
    "piecewise": lambda x: jm.solve(dynamics.PiecewiseReplicator(samples=256), MARKOV, x, [0, 20]).policy,
    "sliding": lambda x: jm.solve(MeanField(GREEDY), MARKOV, list(map(jm.QValues, x)), [0, 2]).q,
    "iterate": lambda x: jm.iterate(dynamics.ActorCritic(0.1, discount=0.9), MARKOV, x, 50, save_every=20).policy,
    "simulate": lambda x: jm.simulate(GREEDY, MARKOV, list(map(jm.QValues, x)), 200, key=KEY, save_every=100).q,
}


@pytest.fixture
def paths_taken(caplog):
    caplog.set_level(logging.DEBUG, "jaxmal")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "jaxmal"]


def all_native(messages):
    return bool(messages) and all("native code" in message for message in messages)


@pytest.mark.parametrize("name", JOBS)
def test_runs_are_native_and_depend_on_their_own_inputs_only(name, paths_taken):
    batch = np.asarray(JOBS[name](STARTS))
    np.testing.assert_array_equal(JOBS[name]([x[0] for x in STARTS]), batch[:, 0])
    np.testing.assert_array_equal(jax.jit(JOBS[name])([x[:9] for x in STARTS]), batch[:, :9])
    assert all_native(paths_taken()) and "in 1 lanes" in paths_taken()[1] and "in 1 lanes" not in paths_taken()[0]


def test_an_unknown_primitive_goes_to_xla_and_still_reports_failures(paths_taken):
    def run(scales):
        game = jm.NormalFormGame([scales[:, None, None] * table for table in GAME.payoffs])
        return jm.solve(
            dynamics.Replicator(), game, START, [0, 1], save=lambda now: jax.scipy.special.erfinv(now.policy[0])
        ).saved

    close(
        jax.scipy.special.erf(run(np.ones(3))[2]), jm.solve(dynamics.Replicator(), GAME, START, [0, 1]).policy[0], 1e-9
    )
    assert "because it has the primitive erf_inv" in paths_taken()[0]
    with pytest.raises(Exception, match=r"Run \[1\] failed because its game"):
        jax.jit(run)(np.array([1, np.nan, 1])).block_until_ready()


def test_a_hard_run_costs_its_neighbours_no_steps():
    game, starts = jm.games.rock_paper_scissors(), jm.random_policy(jm.games.rock_paper_scissors(), KEY, 64)
    alone = jm.solve(dynamics.BoltzmannQ(1.0), game, starts, [0, 5], max_steps=300)
    mixed = jm.solve(dynamics.BoltzmannQ(np.r_[1e-3, np.ones(63)]), game, starts, [0, 5], max_steps=300, throw=False)
    assert mixed.ok.tolist() == [False] + [True] * 63
    np.testing.assert_array_equal(mixed.policy[0][1:], alone.policy[0][1:])


def test_a_batch_under_jit_gets_a_thread_for_each_core(monkeypatch):
    counts, launch = [], native.in_threads
    monkeypatch.setattr(native, "cores", lambda: 3)
    monkeypatch.setattr(native, "in_threads", lambda tasks, *more: counts.append(len(tasks)) or launch(tasks, *more))
    starts = jm.random_policy(GAME, KEY, 500)
    jax.block_until_ready(jax.jit(jax.vmap(lambda x: jm.solve(dynamics.Replicator(), GAME, x, [0, 1]).policy))(starts))
    assert counts == [3]


LONG_RUNS = {
    "simulate": lambda steps: jm.simulate(*slides("BoS"), steps, key=KEY, save_every=steps),
    "solve": lambda steps: jm.solve(MeanField(slides("BoS")[0]), *slides("BoS")[1:], [0, steps / 4000]),
}


@pytest.mark.parametrize("name", LONG_RUNS)
def test_one_long_run_shows_progress_and_stops_on_ctrl_c(name, ctrl_c):
    LONG_RUNS[name](10)
    seen = ctrl_c(lambda: LONG_RUNS[name](2 * 10**9))
    assert 0 <= seen[0] < seen[-1] < 1


SCALE = 1.0
TABLE = np.ones(2)


class Pull(dynamics.Selection):
    def fitness(self, x, f, log_x):
        return SCALE * TABLE[0] * x


class Richer(dynamics.Replicator):
    def payoffs(self, play, player):
        return SCALE * TABLE[0] * super().payoffs(play, player)


class Hopeful(learners.QLearning):
    def target(self, transition):
        return SCALE * jnp.asarray(TABLE)[transition.action]


class Cold(learners.Exploration):
    def policy(self, q, legal):
        return jax.nn.softmax(SCALE * TABLE[0] * q)


def test_a_changed_global_is_seen_wherever_it_is_read(monkeypatch):
    scheduled, q = dynamics.ActorCritic(lambda step: SCALE * TABLE[0] + 0 * step), (jm.QValues([0, 1]),) * 2
    hopeful, cold = Hopeful(1.0, learners.EpsilonGreedy(1.0)), learners.QLearning(0.1, Cold())
    plain = jm.vector_field(dynamics.Replicator(), GAME, START)[0]

    def save(now):
        return SCALE * jnp.asarray(TABLE) * now.policy[0]

    for scale, entry in (1.0, 1.0), (3.0, 1.0), (3.0, 2.0), (1.0, 1.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        TABLE[:], both = entry, scale * entry
        close(
            jm.solve(dynamics.Replicator(), GAME, START, [0, 1], save=save).saved[0], both * np.array(START[0]), 1e-14
        )
        close(jm.vector_field(Pull(), GAME, START)[0][0], 0.072 * both, 1e-14)
        close([jm.vector_field(model, GAME, START)[0] for model in (Richer(), scheduled)], [both * plain] * 2, 1e-14)
        close(jm.simulate(hopeful, GAME, q, 60, key=KEY).q[0][-1], [both] * 2, 1e-14)
        close(jm.log_likelihood(cold, GAME, q, ([1], [1])), -2 * np.log1p(np.exp(-both)), 1e-14)
        close(jm.find_rest_point(MeanField(hopeful), GAME, q)[0].values, [both] * 2, 1e-9)


def test_equal_functions_share_one_program():
    def run():
        model = dynamics.BoltzmannQ(optax.linear_schedule(1.0, 0.5, 10))
        return jm.solve(
            (model, Pull()), GAME, START, [0, 1], save=lambda now: jax.nn.relu(now.policy[0] - np.ones(2) / 2)
        )

    run()
    misses = programs.program_for.cache_info().misses
    run()
    assert programs.program_for.cache_info().misses == misses


def test_functions_that_differ_only_in_their_derivative_do_not():
    def slope(factor):
        function = jax.custom_jvp(lambda x: x)
        function.defjvps(factor)
        return jax.grad(
            lambda x: jm.solve(
                dynamics.Replicator(), GAME, (x, x), [0], save=lambda now: function(now.policy[0][0])
            ).saved[0]
        )(jnp.array([0.5, 0.5]))[0]

    first = slope(lambda change, *_: change)
    close([first, slope(lambda change, *_: 2 * change)], [0.5, 1], 1e-12)


def test_compiled_code_is_dropped_beyond_a_bound():
    point = jm.solve(dynamics.Replicator(), GAME, START, [0]).final
    for number in range(programs.MOST_PROGRAMS + 20):
        jm.iterate(learners.Fixed(), GAME, point, 0, save=lambda now, number=number: number + now.t)
    jax.clear_caches()  # What earlier tests compiled under `jit` keeps its kernels.
    gc.collect()
    assert sum(type(each) is native.Kernel for each in gc.get_objects()) <= programs.MOST_PROGRAMS + 10


def test_a_rule_that_reads_a_traced_value_from_outside_is_refused():
    def field(strength):
        class Leaky(dynamics.Selection):
            def fitness(self, x, f, log_x):
                return strength * f

        return jm.vector_field(Leaky(), GAME, START)[0]

    with pytest.raises(TypeError, match="field of the rule"):
        jax.jit(field)(1.0)


@pytest.mark.parametrize(
    "function",
    [
        lambda policy: policy[0].at[0].apply(jnp.sin),
        lambda policy: jm.average_reward(MARKOV, policy),
        lambda policy: jm.regret(MARKOV, policy),
        lambda policy: jm.state_games(MARKOV, policy).payoffs[0],
        lambda policy: jm.vector_field(dynamics.Smith(), MARKOV, policy)[0],
        lambda policy: jnp.stack([(policy[0] > 0.5).mean(), policy[1][0, 0]]),
        lambda policy: jnp.isnan(0 * jnp.exp(1e4 * policy[0])),
        lambda policy: (policy[0] > 0.5) @ (policy[1] > 0.5),
        lambda policy: jax.random.normal(KEY, (2,)) * jnp.sort(policy[0]),
    ],
)
def test_ordinary_jax_in_save_means_what_it_means_outside(function):
    start = tuple(jnp.asarray(x[0]) for x in STARTS)
    saved = jm.iterate(learners.Fixed(), MARKOV, start, 1, save=lambda now: function(now.policy)).saved
    close(saved[1], function(start), 1e-12)


def test_an_evaluator_in_save_neither_raises_for_a_failed_run_nor_upsets_a_sweep():
    def outcome(temperature):
        model = dynamics.Logit(temperature)
        return jm.solve(model, GAME, START, [0, 1], save=lambda now: jm.regret(GAME, now.policy), throw=False).saved[-1]

    with pytest.warns(RuntimeWarning, match="1 of 2"):
        found = jm.sweep(outcome, {"temperature": [1.0, -1.0]})
    close(found.value[0], jm.regret(GAME, jm.solve(dynamics.Logit(1.0), GAME, START, [0, 1]).final.policy), 1e-12)


def test_a_batch_of_large_chains_on_both_paths():
    rewards, transitions, _ = truth.random_arrays(0, (2, 5), 130)
    game = jm.MarkovGame(rewards, transitions)
    policies = jm.random_policy(game, KEY, 2)
    expected = truth.average_rewards(rewards, transitions, [np.asarray(x[1]) for x in policies])
    close(jm.average_reward(game, policies)[1], expected, 1e-12)
    rewards = jax.jit(jax.vmap(lambda policy: (play := jm.games.play.Play(game, policy)).stationary @ play.rewards))
    close(rewards(policies)[1], expected, 1e-12)


def test_adjoints_that_mean_something_else_are_refused():
    with pytest.raises(ValueError, match="BacksolveAdjoint.*Leave adjoint out"):
        jm.solve(dynamics.Replicator(), GAME, START, [0, 1], adjoint=diffrax.BacksolveAdjoint())


def test_a_large_gradient_in_a_shared_game_is_summed_in_parts(monkeypatch):
    def outcome(payoffs, shares):
        start = jnp.stack([shares, 1 - shares], -1), START[1]
        return (
            jm.iterate(dynamics.ActorCritic(0.1), jm.NormalFormGame.symmetric(payoffs), start, 5)
            .policy[0][..., 0]
            .sum()
        )

    rng = np.random.default_rng(0)
    point = rng.random((3, 1, 2, 2)), rng.random(7)
    expected = jax.grad(outcome, (0, 1))(*point)
    close(expected[1], truth.finite_differences(lambda shares: outcome(point[0], shares), point[1]), 1e-7)
    monkeypatch.setattr("jaxmal.backend.batching._MOST_TERMS", 30)
    for found, wanted in zip(jax.grad(outcome, (0, 1))(*point), expected, strict=True):
        close(found, wanted, 1e-12)


def test_users_threads_can_make_the_same_first_call_at_once():
    def run(count):
        return jm.iterate(dynamics.Sarsa(0.1), GAME, jm.random_policy(GAME, KEY, count), 17, save_every=3).policy[0]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, [1, 40] * 4))
    for count, result in zip([1, 40] * 4, results, strict=True):
        np.testing.assert_array_equal(result, run(count))
