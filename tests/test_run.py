"""The conventions that all three verbs share."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import truth
from truth import KEY, close, paper_game, policy_of, slides

import jaxmal as jm
from jaxmal.dynamics import MeanField, Replicator, StateCoupledReplicator
from jaxmal.learners import Automata, EpsilonGreedy, ExponentialDecay, QLearning
from jaxmal.run.play.random import next_word

GAME = jm.games.no_pure_equilibrium()
START = ([0.7, 0.3], [0.2, 0.8])
TS = np.linspace(0, 10, 3)
REMEMBERING = jm.with_memory(GAME, 7)


def solved(scale, x, **options):
    game = jm.NormalFormGame([scale[..., None, None] * table for table in GAME.payoffs])
    return jm.solve(Replicator(), game, (x, START[1]), TS, **options)


def test_batched_vmapped_jitted_and_looped_runs_agree():
    scales, starts = np.array([0.5, 1.0, 2.0]), np.random.default_rng(0).dirichlet([1, 1], 100)
    batched = solved(scales[:, None], starts).policy[0]
    assert batched.shape == (3, 100, 3, 2)
    nested = jax.vmap(jax.vmap(solved, (None, 0)), (0, None))
    close(nested(scales, starts).policy[0], batched, 1e-8)
    close(jax.jit(nested)(scales, starts).policy[0], batched, 1e-8)
    close(jax.vmap(solved, (None, 0), 1)(scales, starts).policy[0], batched, 1e-8)
    close(solved(scales[2, ...], starts[77]).policy[0], batched[2, 77], 1e-8)


def test_vmap_over_times():
    paths = jax.vmap(lambda end: jm.solve(Replicator(), GAME, START, jnp.array([0, end])).policy[0][-1])(TS)
    close(paths, solved(np.ones(()), np.array(START[0])).policy[0], 1e-8)


def test_new_numbers_do_not_compile(compilations):
    def everything(number):
        game, learner = jm.NormalFormGame(number * np.ones((2, 2, 2))), Automata(ExponentialDecay(number, number))
        start = (np.full((50, 2), [number, 1 - number]), START[1])
        jm.solve(Replicator(), game, start, TS * number, rtol=number * 1e-6)
        jm.iterate(MeanField(learner), game, start, 5)
        jm.simulate(learner, game, start, 5, key=KEY)

    everything(0.5)
    assert compilations
    compilations.clear()
    everything(0.25)
    assert not compilations


def test_gradients_of_solve():
    def outcome(numbers, **options):
        game = jm.games.two_state_prisoners_dilemma(numbers[0], numbers[1])
        start = policy_of(jnp.stack([numbers[2:6], numbers[2:6] ** 2]))
        return (
            jm.solve(StateCoupledReplicator(), game, start, jnp.array([0, numbers[6]]), **options)
            .policy[0][:, -1, 0, 0]
            .sum()
        )

    numbers = np.array([1.0, 0.9, 0.4, 0.6, 0.7, 0.2, 10.0])
    expected = truth.finite_differences(outcome, numbers, 1e-5)
    close(jax.jit(jax.grad(outcome))(numbers), expected, 1e-6)
    close(jax.jacfwd(lambda numbers: outcome(numbers, adjoint=diffrax.ForwardMode()))(numbers), expected, 1e-6)


def test_gradient_of_a_long_path_with_many_saves(monkeypatch):
    """Thousands of steps, so the backward pass has to refine its checkpoints twice. The path never settles."""
    monkeypatch.setattr("jaxmal.core.loops._NUMBERS", 0)
    monkeypatch.setattr("jaxmal.core.loops._LEAST_CHECKPOINTS", 64)

    def outcome(numbers):
        game = jm.NormalFormGame([numbers[0] * GAME.payoffs[0], GAME.payoffs[1]])
        start, ts = (jnp.stack([numbers[1], 1 - numbers[1]]), START[1]), numbers[2] * jnp.array([0, 0, 0.01, 0.5, 1])
        path = jm.solve(Replicator(), game, start, ts, rtol=1e-13, atol=1e-13)
        return path.policy[0][:, 0] @ jnp.arange(1.0, 6) + path.final.policy[1][0]

    numbers, gradient = np.array([1.0, 0.7, 300.0]), jax.jit(jax.grad(outcome))
    np.testing.assert_allclose(gradient(numbers), truth.finite_differences(outcome, numbers, 1e-6), rtol=1e-5)
    velocity = np.array(jm.vector_field(Replicator(), GAME, START))[:, 0]
    close(gradient(np.array([1.0, 0.7, 0.0])), [0, 15, velocity @ [7.03, 1]], 1e-9)


@pytest.mark.parametrize("solver", [diffrax.Dopri8(), diffrax.Bosh3(), diffrax.Heun(), diffrax.Kvaerno5()], ids=repr)
def test_other_solvers_agree_in_value_and_gradient(solver):
    def outcome(scale, **options):
        return solved(scale, np.array(START[0]), **options).policy[0][1:, 0].sum()

    ours = jax.value_and_grad(lambda scale: outcome(scale, solver=solver, rtol=1e-8, atol=1e-8))(jnp.ones(()))
    close(ours, [outcome(np.ones(())), truth.finite_differences(outcome, np.ones(()), 1e-5)], 1e-4)


def test_second_derivative():
    gradient = jax.jit(jax.grad(lambda scale: solved(scale, np.array(START[0])).policy[0][-1, 0]))
    close(jax.jacfwd(gradient)(jnp.ones(())), truth.finite_differences(gradient, np.ones(()), 1e-4), 1e-4)


def test_gradient_of_vmap_and_vmap_of_gradient():
    def outcome(scale):
        return solved(jnp.asarray(scale), np.array(START[0])).policy[0][-1, 0]

    scales = np.array([0.5, 1.0])
    expected = [truth.finite_differences(outcome, scale, 1e-5) for scale in scales]
    close(jax.vmap(jax.grad(outcome))(scales), expected, 1e-5)
    close(jax.grad(lambda scales: jax.vmap(outcome)(scales).sum())(scales), expected, 1e-5)


def test_simulate_has_no_gradient():
    with pytest.raises(TypeError, match="MeanField"):
        jax.grad(
            lambda rate: jm.simulate(Automata(rate), paper_game("PD"), policy_of([0.5] * 4), 5, key=KEY).policy[0].sum()
        )(0.1)


def test_a_failed_run_spares_its_neighbours():
    scales, start = np.array([1.0, 1e5, 1.0]), np.array(START[0])
    result = solved(scales, start, max_steps=2000, throw=False)
    assert result.ok.tolist() == [True, False, True] and np.isnan(result.policy[0][1]).all()
    close(result.policy[0][2], solved(np.ones(()), start).policy[0], 1e-8)
    with pytest.raises(jm.RunError, match=r"1 of 3 runs failed. Run \[1\].*max_steps.*throw=False"):
        solved(scales, start, max_steps=2000)


def test_traced_bad_values_fail_the_run():
    scales, starts = np.array([1.0, np.nan, 1.0]), np.array([[0.5, 0.5], [0.5, 0.5], [0.5, 0.6]])
    result = jax.jit(jax.vmap(lambda *run: solved(*run, throw=False)))(scales, starts)
    assert result.ok.tolist() == [True, False, False] and np.isfinite(result.policy[0][0]).all()
    with pytest.raises(Exception, match=r"Run \[1\] failed because its game"):
        jax.jit(jax.vmap(lambda *run: solved(*run).policy[0]))(scales, starts).block_until_ready()
    rated = jax.vmap(
        lambda rate: jm.simulate(Automata(rate), jm.NormalFormGame(np.ones((2, 2, 2))), START, 3, key=KEY, throw=False)
    )
    assert rated(np.array([0.5, 1.5])).ok.tolist() == [True, False]


def test_saves_include_both_ends_and_final_continues():
    learner, game, start = slides("NoEq")
    model = MeanField(QLearning(0.1, EpsilonGreedy(ExponentialDecay(0.9, 0.05))))
    whole = jm.iterate(model, game, start, 25, save_every=10)
    assert whole.ts.tolist() == [0, 10, 20, 25]
    rest = jm.iterate(model, game, jm.iterate(model, game, start, 10).final, 15, save_every=10)
    assert rest.ts.tolist() == [10, 20, 25]
    close(rest.q, np.asarray(whole.q)[:, 1:], 1e-15)
    close(jm.iterate(MeanField(learner), game, start, 0).q, [[[0, 1]], [[2, 3]]], 0)


def test_small_updates_survive_many_short_calls(float32):
    """Each step's change is a thirtieth of the last digit of Q."""
    model, game = MeanField(QLearning(1e-6, EpsilonGreedy(0.2))), jm.NormalFormGame(([101.0],))
    state = jm.iterate(model, game, (jm.QValues([100.75]),), 0).final
    for _ in range(1000):
        state = jm.iterate(model, game, state, 10, save_every=10).final
    close(state.q[0], [101 - 0.25 * (1 - 1e-6) ** 10_000], 1e-5)


def test_schedules_follow_the_step():
    game, start = jm.NormalFormGame(([1.0],)), (jm.QValues([0.0]),)

    def learned(rate):
        return jm.iterate(MeanField(QLearning(rate, EpsilonGreedy(0.1))), game, start, 4).q[0][..., -1, 0]

    expected = 1 - np.prod(1 - np.array([0.4, 0.3, 0.2, 0.1]))
    close(learned(jm.learners.LinearDecay([0.4, 0.0], 0.0, 4)), [expected, 0], 1e-15)
    close(learned(optax.linear_schedule(0.4, 0.0, 4)), expected, 1e-7)
    close(jax.vmap(lambda top: learned(optax.linear_schedule(top, 0.0, 4)))(jnp.array([0.4, 0.0])), [expected, 0], 1e-7)
    close(learned(jm.learners.PowerDecay(0.5)), 1 - np.prod(1 - 0.5 / np.arange(1, 5)), 1e-15)
    with pytest.raises(jm.RunError, match="schedule"):
        learned(optax.linear_schedule(0.4, -0.4, 4))


def test_save_keeps_only_what_is_asked():
    result = solved(np.ones(2), np.array(START[0]), save=lambda now: {"t": now.t, "x": now.policy[0][0]})
    assert result.policy is None
    close(result.saved["t"], [TS, TS], 0)
    close(result.saved["x"][1], solved(np.ones(()), np.array(START[0])).policy[0][:, 0], 1e-8)


def test_sampled_runs_depend_only_on_the_key_and_their_index():
    def sampled(runs, key=KEY):
        return jm.simulate(*slides("BoS"), 51, key=key, runs=runs, save_every=17).q[0]

    many = sampled(1500)
    np.testing.assert_array_equal(sampled(3), many[:3])
    np.testing.assert_array_equal(jax.jit(sampled, static_argnums=0)(1500, KEY), many)
    assert len(np.unique(many[:, -1], axis=0)) > 1000
    keys = jax.random.split(KEY, 2)
    np.testing.assert_array_equal(jax.vmap(lambda key: sampled(3, key))(keys)[1], sampled(3, keys[1]))


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (np.uint32, [5, 12295, 25178119, 27286542, 39879690, 1140358681]),
        (np.uint64, [5, 211106232532999, 211106635186183, 9223759065350669058, 9250833439874351877]),
    ],
)
def test_generator_matches_its_definition(dtype, expected):
    """xoshiro128+ and xoshiro256+ from the state (1, 2, 3, 4); the outputs are those of the authors' reference code."""
    generator, words = tuple(jnp.arange(1, 5, dtype=dtype)), []
    for _ in expected:
        generator, word = next_word(generator)
        words.append(int(word))
    assert words == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jm.solve(Replicator(), GAME, ([0.8, 0.9], [1, 0]), TS), r"sum of start\[0\] is 1.7.*divide"),
        (lambda: jm.solve(Replicator(), GAME, ([1.2, -0.2], [1, 0]), TS), "between 0 and 1"),
        (lambda: jm.solve(Replicator(), GAME, ([1, 0, 0], [1, 0]), TS), r"shape \(3,\).*\(2,\)"),
        (lambda: jm.solve(Replicator(), GAME, np.eye(2), TS), "entry per player"),
        (lambda: jm.solve(Replicator(), GAME, (np.eye(2), np.full((3, 2), 0.5)), TS), "do not broadcast"),
        (lambda: jm.solve(Replicator(), GAME, START, 10), "ts has shape"),
        (lambda: jm.solve(Replicator(), GAME, START, [0, 2, 1]), "increase"),
        (lambda: jm.solve(Replicator(), GAME, slides("PD")[2], TS), "starts from a policy"),
        (lambda: jm.solve(Replicator, GAME, START, TS), "not an instance"),
        (lambda: jm.solve(Automata(0.1), GAME, START, TS), "MeanField"),
        (lambda: jm.solve(Replicator(frozen=[3]), GAME, START, TS), "no state 3"),
        (lambda: jm.iterate(Replicator(), GAME, START, 5), "no difference equation"),
        (lambda: jm.iterate(MeanField(slides("PD")[0]), GAME, START, 5), "QValues"),
        (lambda: jm.simulate(Automata(0.1), GAME, START, 5, key=KEY), r"payoffs\[0\]\[0, 0\] is 2.*\[0, 1\]; rescale"),
        (lambda: jm.simulate(*slides("PD"), 5, key=0), "jax.random.key"),
        (lambda: jm.simulate(*slides("PD"), 2.5, key=KEY), "whole number"),
        (lambda: jm.simulate(*slides("PD"), 10**6, key=KEY, runs=10**9), "GB.*save_every"),
        (lambda: jm.simulate(slides("PD")[0], paper_game("PD"), [jm.QValues(np.eye(2))] * 2, 5, key=KEY), "discount="),
        (lambda: QLearning(0.1, EpsilonGreedy(1.5)), r"epsilon is 1.5.*\[0, 1\]"),
        (lambda: jm.policy_grid(REMEMBERING, 3), "grid would have more than"),
        (lambda: jm.average_reward(REMEMBERING, jm.uniform_policy(REMEMBERING)), "beyond 10,000 states only pure"),
        (lambda: QLearning(0.1, 0.2), "EpsilonGreedy"),
        (lambda: Automata((0.1, 0.2)), "tuple of rules"),
        (lambda: MeanField(jm.learners.FictitiousPlay()), "no mean field"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
