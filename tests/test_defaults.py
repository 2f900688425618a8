"""Runs are right under default settings, at the extremes: tiny rates, patient players, rare events, sharp schedules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import truth
from scipy.linalg import expm
from truth import KEY, close, paper_game, policy_of

import jaxmal as jm
from jaxmal import dynamics, learners
from jaxmal.dynamics import MeanField
from jaxmal.learners import Boltzmann, EpsilonGreedy, QLearning
from jaxmal.run.play.random import choose, uniform

STAG_HUNT, LEANING = jm.games.stag_hunt(), ([0.875, 0.125], [0.875, 0.125])
MIXED = policy_of([0.375, 0.625, 0.75, 0.25])


def in_both_precisions(compute):
    with jax.enable_x64(False):
        single = compute()
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(single))
    return single, compute()


@pytest.mark.parametrize("discount", [0.999, 0.99999])
@pytest.mark.parametrize("verb", ["solve", "iterate", "simulate"])
def test_updates_far_below_the_size_of_q_count(verb, discount):
    def cooperation():
        game, start = (
            jm.NormalFormGame.symmetric([[3, 0], [5, 1]]),
            (jm.QValues([round(2.25 / (1 - discount))] * 2),) * 2,
        )
        learner = QLearning(2**-13, Boltzmann(0.125), discount=discount)
        if verb == "simulate":
            return jm.simulate(learner, game, start, 8000, key=KEY, save_every=8000).policy[0][-1]
        return getattr(jm, verb)(MeanField(learner), game, start, [0, 8000] if verb == "solve" else 8000).policy[0][-1]

    single, double = in_both_precisions(cooperation)
    close(single, double, 1e-7)
    assert double[0] < 0.3


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_gradient_near_discount_one(transform):
    def end(discount):
        model = dynamics.ActorCritic(0.125, discount=discount)
        return jm.iterate(model, paper_game("PD"), MIXED, 200, save_every=200).policy[0][-1, 0, 0]

    single, double = in_both_precisions(lambda: transform(jax.grad(end))(1 - 2**-16))
    close([single, double], [truth.finite_differences(end, 1 - 2**-16, 1e-5)] * 2, 2e-6)


@pytest.mark.parametrize("horizon", [200, 20_000])
def test_gradient_at_a_corner(horizon, float32):
    def hawks(value):
        return jm.solve(dynamics.Smith(), jm.games.hawk_dove(value), ([1, 0], [0.3, 0.7]), [0, horizon]).policy[1][
            -1, 0
        ]

    close(jax.grad(hawks)(2.0), 0, 1e-7)


@pytest.mark.parametrize("mode", [jax.jacrev, jax.jacfwd])
def test_gradient_of_a_path_at_rest_is_that_of_its_linearisation(mode):
    """The path itself would allow one step of any length."""

    def end(shares):
        start = [jnp.stack([share, 1 - share]) for share in shares]
        game = jm.NormalFormGame.zero_sum([[1, -1], [-1, 1]])
        return jnp.stack(jm.solve(dynamics.Replicator(), game, start, [0, 40]).policy)[:, -1, 0]

    close(mode(end)(jnp.array([0.5, 0.5])), expm(40 * np.array([[0, 1], [-1, 0]])), 1e-5)


def test_second_derivatives_in_every_order_of_modes():
    def end(rate):
        return jm.iterate(
            dynamics.ActorCritic(rate, discount=0.5), paper_game("PD"), MIXED, 300, save_every=300
        ).policy[0][-1, 0, 0]

    expected = truth.finite_differences(jax.grad(end), 0.01, 1e-6)
    pairs = (jax.jacfwd, jax.grad), (jax.grad, jax.grad), (jax.grad, jax.jacfwd), (jax.jacfwd, jax.jacfwd)
    np.testing.assert_allclose([outer(inner(end))(0.01) for outer, inner in pairs], expected, 1e-6)


def test_gradient_with_several_segments_of_saves_and_a_long_replay():
    def outcome(scale):
        game = jm.NormalFormGame([scale * table for table in jm.games.no_pure_equilibrium().payoffs])
        path = jm.solve(dynamics.Replicator(), game, LEANING, np.linspace(0, 20, 301)).policy[0][:, 0]
        steps = jm.iterate(dynamics.ActorCritic(1e-3), game, LEANING, 50_000, save_every=30_000).policy[0][:, 0]
        return jnp.stack([path @ np.cos(np.arange(301)), steps.sum()])

    np.testing.assert_allclose(jax.jacrev(outcome)(1.0), truth.finite_differences(outcome, 1.0, 1e-5), 1e-4)


@pytest.mark.parametrize("name", ["automata", "q", "field"])
def test_short_calls_lose_nothing(name, float32):
    """A probability falls far below the smallest float32, and Q-values change by far less than their last digit."""
    game = jm.NormalFormGame(([1.0, 0.0],))
    learner, start = learners.Automata(0.5), ([0.5, 0.5],)
    if name != "automata":
        game, learner, start = (
            jm.NormalFormGame(([1000.0],)),
            QLearning(1e-9, EpsilonGreedy(0.5)),
            (jm.QValues([999.0]),),
        )

    def run(start, steps):
        if name == "field":
            return jm.iterate(MeanField(learner), game, start, steps, save_every=steps).final
        return jm.simulate(learner, game, start, steps, key=KEY, save_every=steps).final

    state = first = run(start, 100)
    for _ in range(100):
        state = run(state, 4)
    with jax.enable_x64(True):
        parts, whole = (
            jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, each)
            for each in (state, run_in(False, run, first))
        )
        np.testing.assert_array_equal(parts.unrounded().memory[0], whole.unrounded().memory[0])
        assert (parts.unrounded().memory[0] != parts.memory[0]).any()


def run_in(x64, run, start):
    with jax.enable_x64(x64):
        return run(start, 400)


def test_plain_float32_on_request():
    model, game = MeanField(QLearning(1e-6, EpsilonGreedy(0.2))), jm.NormalFormGame(([101.0],))
    ends = [
        jm.iterate(model, game, (jm.QValues([100.75]),), 1000, dtype=dtype).q[0][-1, 0] for dtype in ("float32", float)
    ]
    assert ends[0].dtype == np.float32 and ends[0] == 100.75 < ends[1]

    def path(temperature, dtype):
        model = dynamics.BoltzmannQ(lambda t: 1 + 0 * t), dynamics.Logit(temperature)
        return jm.solve(model, paper_game("PD"), MIXED, [0, 3], dtype=dtype).policy[1][-1, 0, 0]

    close(*(jax.value_and_grad(path)(0.5, dtype) for dtype in (np.float32, np.float64)), 1e-5)
    runs = jm.simulate(
        learners.Fixed(), STAG_HUNT, LEANING, 10**5, key=KEY, save_every=10**5, record=True, dtype=np.float32
    )
    close(runs.frequencies[0], np.outer(*LEANING), 5e-3)
    with pytest.raises(TypeError, match="float32 or float64"):
        path(0.5, np.float16)


def test_draws_resolve_chances_of_1e_15():
    def drawn(word):
        return uniform((jnp.uint64(word), *[jnp.uint64(0)] * 3))[1]

    lowest, highest = [drawn(number << 12) for number in range(8)], [drawn(2**64 - 1 - (n << 12)) for n in range(8)]
    assert [sum(int(choose(jnp.array([chance, 1]), u)) == 0 for u in lowest) for chance in (0, 1e-15)] == [0, 5]
    assert [sum(int(choose(jnp.array([1, chance]), u)) == 1 for u in highest) for chance in (0, 1e-15)] == [0, 5]


def test_rare_actions_and_transitions_happen_at_their_rate(float32):
    """Float32 could not tell either chance from 0."""
    chance, steps = 2e-8, 10**6
    game = jm.MarkovGame((np.zeros((2, 2)),), np.broadcast_to([1, chance], (2, 2, 2)), initial=[1, 0])
    runs = jm.simulate(
        learners.Fixed(), game, ([[1, chance]] * 2,), steps, key=KEY, runs=1000, save_every=steps, record=True
    )
    counts = np.round(np.asarray(runs.frequencies, float) * steps).sum((0, 1))
    close([counts[0, 1], counts[1].sum()], [20, 20], 15)


class Plain(QLearning):
    """It inherits nothing that would let sampled play take a shortcut."""

    def policy(self, memory, legal):
        return super().policy(memory, legal)

    def update(self, memory, transition):
        return super().update(memory, transition._replace(next_summary=None))


@pytest.mark.parametrize("epsilon", [0.0, 0.3, 1.0])
def test_the_shortcuts_of_q_learning_change_nothing(epsilon):
    game = jm.with_memory(jm.games.pricing(4), 1, discount=0.9)
    start = (jm.QValues(np.random.default_rng(0).integers(3, size=(16, 4))),) * 2
    short, full = (
        jm.simulate(kind(0.2, EpsilonGreedy(epsilon)), game, start, 2000, key=KEY, runs=9, save_every=1000).q
        for kind in (QLearning, Plain)
    )
    close(short, full, 1e-12)


def pulse(begin, length):
    return lambda step: jnp.where((step >= begin) & (step < begin + length), 1.0, 0.0)


class Timed(learners.Hedge):
    def update(self, memory, transition):
        return jax.tree.map(
            lambda change: pulse(7000, 50)(transition.step) * change, super().update(memory, transition)
        )


@pytest.mark.parametrize(
    "model",
    [
        MeanField(learners.Hedge(optax.warmup_cosine_decay_schedule(0.0, 1e-2, 100, 1500))),
        dynamics.ActorCritic(optax.piecewise_constant_schedule(1e-4, {5000: 100.0, 5200: 0.01})),
        dynamics.ActorCritic(lambda step: 0.02 * pulse(7321, 1)(step)),
        dynamics.ActorCritic(lambda step: 1e-8 * step + 1e-2 * jnp.exp(-(((step - 6100) / 15) ** 2))),
        dynamics.ActorCritic(lambda step: 1e-2 * (step >= 5000), lambda step: jnp.where(step < 5050, 1, 1e9)),
        MeanField(Timed(0.01)),
    ],
    ids=["warm-up", "pulse", "one step", "bump on a ramp", "overlap of two", "within the rule"],
)
def test_solve_sees_every_change_that_iterate_sees(model):
    expected = jm.iterate(model, STAG_HUNT, LEANING, 10_000, save_every=10_000).policy[0][-1]
    moved = expected[0] - LEANING[0][0]
    assert moved > 1e-3
    close(jm.solve(model, STAG_HUNT, LEANING, [0, 10_000]).policy[0][-1], expected, 0.02 * moved)


def test_pulses_are_seen_backwards_under_greedy_play_and_by_gradients():
    def end(height, ts):
        return jm.solve(dynamics.ActorCritic(lambda t: height * pulse(500, 2)(t)), STAG_HUNT, LEANING, ts).policy[0][
            -1, 0
        ]

    constant = jm.solve(dynamics.ActorCritic(0.1), STAG_HUNT, LEANING, [0, -2]).policy[0][-1, 0]
    close(end(0.1, [900.5, 3.25]), constant, 1e-8)
    close(jax.grad(end)(0.1, [0, 1000]), truth.finite_differences(lambda h: end(h, [0, 1000]), 0.1, 1e-4), 1e-5)
    greedy = MeanField(QLearning(lambda t: 0.5 * pulse(500, 1)(t), EpsilonGreedy(0.1)))
    close(
        jm.solve(greedy, jm.NormalFormGame(([1.0],)), (jm.QValues([0]),), [0.4, 1000]).q[0][-1],
        [1 - np.exp(-0.5)],
        1e-4,
    )


def test_a_gradient_in_the_first_time_leaves_the_jumps_where_they_are():
    def end(ts):
        return jm.solve(dynamics.ActorCritic(lambda t: 0.01 + 0.1 * pulse(5, 2)(t)), STAG_HUNT, LEANING, ts).policy[0][
            :, 0
        ]

    ts = np.array([1.5, 6.0, 9.0])
    close(jax.jacrev(end)(ts), truth.finite_differences(end, ts, 1e-3), 2e-6)


@pytest.mark.parametrize(
    "model", [dynamics.PiecewiseReplicator(samples=64), MeanField(QLearning(0.1, EpsilonGreedy(0.1), discount=0.5))]
)
def test_a_second_derivative_through_switches_is_refused(model):
    def end(time):
        start = list(map(jm.QValues, MIXED)) if model.keeps_q else MIXED
        return jm.solve(model, paper_game("PD"), start, jnp.array([0, time])).policy[0][-1, 0, 0]

    with pytest.raises(TypeError, match="only first derivatives"):
        jax.eval_shape(jax.hessian(end), 1.0)


def test_a_smooth_rule_may_guard_against_infinities():
    class Soft(dynamics.Dynamics):
        def velocity(self, x, f, legal):
            return jnp.exp(f - jax.nn.logsumexp(f)) - x

    def slope(model):
        return jax.grad(lambda time: jm.solve(model, STAG_HUNT, LEANING, jnp.array([0, time])).policy[0][-1, 0])(1.0)

    close(slope(Soft()), slope(dynamics.Logit(1.0)), 1e-9)


def test_a_gradient_in_the_time_of_a_jump_is_refused():
    def end(begin):
        return jm.solve(dynamics.ActorCritic(lambda t: 0.1 * (t > begin)), STAG_HUNT, LEANING, [0, 10]).policy[0][-1, 0]

    with pytest.raises(TypeError, match="time of a jump"):
        jax.grad(end)(5.0)


@pytest.mark.parametrize(
    "jump",
    [
        lambda f: jnp.argsort(jnp.argsort(f)).astype(float),
        lambda f: jax.nn.one_hot(jax.lax.top_k(f, 1)[1][0], 2),
        lambda f: jax.lax.sort((f, jnp.arange(2.0)), num_keys=1)[1],
        lambda f: jnp.searchsorted(f[:1], f).astype(float),
        lambda f: jnp.signbit(f - f[::-1]).astype(float),
    ],
    ids=["argsort", "top_k", "sort by key", "searchsorted", "signbit"],
)
def test_a_gradient_through_ranks_is_refused(jump):
    class Ranks(dynamics.Dynamics):
        def velocity(self, x, f, legal):
            return jump(f) - x

    def end(share):
        start = jnp.array([share, 1 - share]), [0.3, 0.7]
        return jm.solve(Ranks(), STAG_HUNT, start, [0, 0.1]).policy[0][-1, 0]

    with pytest.raises(TypeError, match="jump"):
        jax.grad(end)(0.8)


class Counting(learners.Learner):
    """It explores less as it counts more, and keeps an index that never changes."""

    keeps_q = True

    def init(self, q):
        return q, jnp.zeros(2, jnp.int32), jnp.int32(0)

    def q_values(self, memory):
        return memory[0]

    def policy(self, memory, legal):
        return jax.nn.softmax(memory[0] + 3 / jnp.sqrt(1.0 + memory[1]) - memory[0][memory[2]])

    def update(self, memory, transition):
        return 0.01 * transition.chosen * (transition.reward - memory[0]), transition.chosen.astype(jnp.int32), None


def test_the_mean_of_a_counter_is_not_truncated():
    game, start = jm.NormalFormGame(([1.0, 0.0],)), (jm.QValues([0, 0]),)
    q, count = np.zeros(2), np.zeros(2)
    for _ in range(300):
        x = truth.softmax(q + 3 / np.sqrt(1 + count))
        q, count = q + 0.01 * x * ([1, 0] - q), count + x
    close(jm.iterate(MeanField(Counting()), game, start, 300).q[0][-1], q, 1e-12)
    close(jm.solve(MeanField(Counting()), game, start, [0, 300]).q[0][-1], q, 5e-3)


class Logits(learners.Learner):
    def init(self, x):
        return jnp.log(x)

    def policy(self, memory, legal):
        return jax.nn.softmax(memory)

    def update(self, memory, transition):
        return 1e-4 * transition.payoffs


def test_an_infinite_logit_survives_long_and_continued_runs(float32):
    game, start = jm.games.rock_paper_scissors(), ([0.5, 0.5, 0],) * 2
    for run in (
        lambda start: jm.simulate(Logits(), game, start, 9000, key=KEY, save_every=9000),
        lambda start: jm.iterate(MeanField(Logits()), game, start, 9000, save_every=9000),
        lambda start: jm.solve(MeanField(Logits()), game, start, [0, 9000]),
    ):
        end = run(run(start).final).policy[0][-1]
        assert end[2] == 0 and end[1] > 0.8


@pytest.mark.parametrize("name", ["PD", "CI"])
def test_rounding_the_game_to_float32_adds_no_switches(name):
    def switches():
        starts = policy_of(np.random.default_rng(0).integers(1, 64, (100, 4)) / 64 + np.arange(4) / 1024)
        return jm.solve(dynamics.PiecewiseReplicator(), paper_game(name), starts, [0, 60]).switches.ts

    np.testing.assert_allclose(*in_both_precisions(switches), 1e-3)
