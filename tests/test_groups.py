"""Populations in groups, with any fitness, and users' own kinds of game."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from test_networks import KEY, Optimist, close, name

import jaxmal as jm
from jaxmal import dynamics, learners
from jaxmal.dynamics import MeanField
from jaxmal.games.counts import all_counts, index_of_counts

WEIGHTS = np.random.default_rng(0).random((3, 3))
X = np.array([0.2, 0.5, 0.3])


def payoff(others):
    return jnp.sin(jnp.asarray(WEIGHTS) @ others) ** 2


def dense(payoff, actions, size):
    tables = np.zeros((size, *(actions,) * size))
    for joint, player in itertools.product(np.ndindex(tables.shape[1:]), range(size)):
        tables[player][joint] = payoff(np.bincount(np.delete(joint, player), minlength=actions))[joint[player]]
    return jm.NormalFormGame(tables)


GAME, DENSE = jm.GroupGame(payoff, 3, 3), dense(payoff, 3, 3)


@pytest.mark.parametrize(
    "model",
    [
        dynamics.Replicator(),
        dynamics.Smith(),
        dynamics.LenientBoltzmannQ(0.2),
        dynamics.Sarsa(0.1),
        MeanField(learners.Automata(0.1)),
        MeanField(learners.LenientQ(0.1, learners.Boltzmann(0.3))),
        MeanField(learners.QLearning(0.1, learners.EpsilonGreedy(0.1), discount=0.5)),
        MeanField(Optimist(0.2)),
    ],
    ids=name,
)
def test_a_field_is_that_of_the_dense_game_where_all_play_alike(model):
    start = (jm.QValues(X) if model.keeps_q else X,)
    close(jm.vector_field(model, GAME, start)[0], jm.vector_field(model, DENSE, start * 3)[0], 1e-13)


@pytest.mark.parametrize(("members", "actions"), [(0, 3), (4, 1), (5, 2), (6, 4)])
def test_counts_are_listed_in_the_order_of_their_indices(members, actions):
    every = [each for each in itertools.product(range(members, -1, -1), repeat=actions) if sum(each) == members]
    np.testing.assert_array_equal(all_counts(members, actions), every)
    np.testing.assert_array_equal(index_of_counts(jnp.array(every, np.int32), members), range(len(every)))


@pytest.mark.parametrize("x", [X, [1, 0, 0], [0, 0.5, 0.5], [1e-200, 1e-9, 1 - 1e-9]])
def test_groups_of_a_hundred(x):
    """The moments of a multinomial are polynomials, and so have known derivatives on the faces too."""
    game = jm.GroupGame(lambda k: jnp.array([k[0], k[0] * k[1], k[0] * (k[0] - 1)]), 3, 100)

    def exact(x):
        return jnp.array([99 * x[0], 99 * 98 * x[0] * x[1], 99 * 98 * x[0] ** 2])

    def along(function):
        return lambda t: function(np.array(x) + t * np.array([1.0, 1, -2]))

    own, theirs = along(lambda x: game.expected_payoffs((x,))[0]), along(exact)
    for _ in range(3):
        np.testing.assert_allclose(jax.jit(own)(0.0), theirs(0.0), rtol=1e-9, atol=1e-7)
        own, theirs = jax.jacfwd(own), jax.jacfwd(theirs)


def test_large_groups_in_either_precision(float32):
    game, x = jm.games.threshold_public_good(2000, 1000, cost=0.0), np.float32([0.49, 0.51])
    expected = stats.binom.sf([998, 999], 1999, float(x[0]) / x.sum(dtype=float))
    close(jm.action_values(game, (x,))[0], expected, 1e-6)
    ends = [
        jm.solve(dynamics.Replicator(), game, (x,), [0, 1], dtype=each).final.policy[0] for each in (float, "float32")
    ]
    close(*ends, 1e-5)


def test_sampled_groups_are_multinomial():
    class Recorder(learners.Learner):
        def init(self, start):
            return start, jnp.zeros(10)

        def policy(self, memory, legal):
            return memory[0]

        def update(self, memory, transition):
            return None, jax.nn.one_hot(transition.payoffs[0].astype(int), 10)

    game = jm.GroupGame(lambda k: jnp.full(3, 3 * k[0] + k[1]), 3, 3)
    seen = jm.simulate(Recorder(), game, (X,), 10**5, key=KEY, save_every=10**5).final.memory[0][1][0] / 1e5
    counts = all_counts(2, 3)
    close(seen[counts @ [3, 1, 0]], stats.multinomial.pmf(counts, 2, X), 0.005)


def test_the_volunteers_equilibrium_with_its_gradient_sweep_and_batch():
    def share(cost):
        game = jm.games.volunteers_dilemma(6, cost=cost)
        return jm.find_rest_point(dynamics.Replicator(), game, ([0.3, 0.7],))[0][..., 0]

    costs = np.array([0.05, 0.2])
    close(share(costs), 1 - costs**0.2)
    close(jm.sweep(share, {"cost": costs}).value, 1 - costs**0.2)
    close(jax.grad(share)(0.1), -0.2 * 0.1**-0.8)


def test_analyses_of_a_threshold_good():
    """A cooperator is pivotal with chance 10 x² (1 − x)³, whose largest value is at x = 0.4."""
    model, game = dynamics.Replicator(), jm.games.threshold_public_good(6, 3, cost=0.1)
    roots = np.roots(np.polysub(10 * np.poly([0, 0, 1, 1, 1]), [-0.1]))
    low, high = np.sort(roots[(abs(roots.imag) < 1e-9) & (abs(roots - 0.5) < 0.5)].real)
    points = jm.rest_points(model, game)
    order = np.argsort(points.policy[0][:, 0])
    close(points.policy[0][order, 0], [0, low, high, 1])
    assert points.stability[order].tolist() == ["stable", "unstable"] * 2
    assert points.nash[order].tolist() == [True, True, True, False]
    starts = jm.policy_grid(game, 20)
    np.testing.assert_array_equal(jm.basins(model, game, starts).label, starts[0][:, 0] < low)
    close(jm.lyapunov_exponents(model, game, ([0.5, 0.5],)), points.eigenvalues[order[2]].real, 1e-4)
    found = jm.continuation(lambda cost: (model, jm.games.threshold_public_good(6, 3, cost=cost)), (0.1, 0.5))
    assert found.kind.tolist() == ["fold"]
    close([found.parameter[0], found.policy[0][0, 0]], [10 * 0.4**2 * 0.6**3, 0.4], 1e-6)


def test_a_payoff_may_be_plain_python():
    def stag_hunt(others):
        pot = [k * 5 / 6 if k >= 3 else 0 for k in (others[0] + 1, others[0])]
        return [pot[0] - 1, pot[1]]

    close(jm.GroupGame(stag_hunt, ("C", "D"), 6).payoffs, jm.games.n_player_stag_hunt().payoffs)
    close(jm.GroupGame(lambda k: np.sin(WEIGHTS @ k) ** 2, 3, 3).payoffs, GAME.payoffs)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jm.GroupGame(payoff, 3, 2582), "the limit"),
        (lambda: jm.GroupGame(payoff, 10**5, 10**6), "the limit"),
        (lambda: jm.GroupGame(lambda k: k[0], 3, 4), "one number per action"),
        (lambda: jm.GroupGame(lambda k: 1 / k, 2, 4), r"payoff\(\[3, 0\]\) has inf"),
        (lambda: jm.GroupGame(np.eye(2), 2, 4), "function"),
        (lambda: jm.PopulationGame.from_fitness(lambda x: x[0], 2), "a payoff per action"),
        (lambda: jm.regret(jm.Game(2), ([1, 0],)), "needs to define expected_payoffs"),
    ],
)
def test_bad_input_is_refused(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_a_linear_fitness_is_a_population_game():
    def end(scale, make):
        return jm.solve(dynamics.Logit(0.3), make(scale * WEIGHTS), (X,), [0, 2]).final.policy[0][0]

    def linear(matrix):
        return jm.PopulationGame.from_fitness(lambda x: matrix @ x, 3)

    close(jax.value_and_grad(end)(1.0, linear), jax.value_and_grad(end)(1.0, jm.PopulationGame))
    close(jm.sweep(lambda scale: end(scale, linear), {"scale": [2.0]}).value, [end(2.0, jm.PopulationGame)])


def test_congestion_rests_where_the_routes_cost_the_same():
    def roads(toll):
        return jm.PopulationGame.from_fitness(lambda x: -(x**2) * jnp.array([1, toll]), 2)

    points = jm.rest_points(dynamics.Replicator(), roads(4.0))
    close(points.policy[0][points.nash], [[2 / 3, 1 / 3]])
    (branch,) = jm.continuation(lambda toll: (dynamics.Replicator(), roads(toll)), (1, 9), interior=True).branches
    close(branch.policy[0][:, 1], 1 / (1 + branch.parameter**0.5))
    run = jm.simulate(learners.Hedge(0.1), roads(4.0), ([0.5, 0.5],), 500, key=KEY, dtype=np.float32)
    close(run.final.policy[0], [2 / 3, 1 / 3], 1e-5)
    greedy = jm.rest_points(MeanField(learners.QLearning(0.1, learners.EpsilonGreedy(0.1))), roads(4.0))
    assert greedy.sliding.tolist() == [True]


SCALE = 1.0


class LowRank(jm.Game):
    """Two players, whose payoffs are products."""

    left: jax.Array = eqx.field(metadata=jm.own_axes(1))
    right: jax.Array = eqx.field(metadata=jm.own_axes(1))

    def __init__(self, left, right):
        super().__init__((len(left), len(right)))
        self.left, self.right = jnp.asarray(left), jnp.asarray(right)

    def expected_payoffs(self, policy):
        return SCALE * self.left * (self.right @ policy[1]), -self.right * (self.left @ policy[0])


def test_a_users_kind_of_game(monkeypatch):
    game, start = LowRank([1.0, -2.0], [1.0, 0.5, -1.0]), ([0.3, 0.7], X)
    for scale in 1.0, 3.0:
        monkeypatch.setitem(globals(), "SCALE", scale)
        table = jm.NormalFormGame([factor * np.outer(game.left, game.right) for factor in (scale, -1)])
        close(jm.regret(game, start), jm.regret(table, start))
        run = jm.simulate(learners.Hedge(0.1), game, start, 8, key=KEY, trace=True)
        chances = [x[np.arange(8), run.actions[:, k]] for k, x in enumerate(run.policy)]
        close(jm.log_likelihood(learners.Hedge(0.1), table, start, run.actions), np.log(chances).sum())
    own, theirs = (jm.rest_points(dynamics.Logit(0.5), each) for each in (game, table))
    close(np.hstack(own.policy), np.hstack(theirs.policy))
    with pytest.raises(TypeError, match="payoff_distribution"):
        jm.vector_field(dynamics.LenientBoltzmannQ(1.0), game, start)


def test_a_rule_cannot_read_a_joint_action_that_is_not_listed():
    class Imitator(learners.Learner):
        def update(self, memory, transition):
            return jax.nn.one_hot(transition.actions[1], 3) - memory

    with pytest.raises(TypeError, match="reads transition.actions"):
        jm.simulate(Imitator(), GAME, (X,), 1, key=KEY)
