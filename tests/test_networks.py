"""Network games, against the same games as dense tensors."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import networkx
import numpy as np
import pytest
from scipy import sparse

import jaxmal as jm
from jaxmal import dynamics, learners
from jaxmal.dynamics import MeanField
from jaxmal.dynamics.base import Model
from jaxmal.learners import Boltzmann, EpsilonGreedy, QLearning

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
# A triangle with a tail, and a player alone.
EDGES, PLAYERS = np.array([[0, 1], [2, 1], [0, 2], [2, 3]]), 5
TABLES = RNG.random((4, 2, 2, 2))
GAME = jm.NetworkGame(EDGES, edge_payoffs=TABLES, players=PLAYERS, average=True)
X, Q, RATES = RNG.dirichlet([2, 2], PLAYERS), RNG.random((PLAYERS, 2)), jm.PerPlayer([0.1, 0.2, 0.05, 0.3, 0.15])
STAG = np.array([[4.0, 0], [3, 2]])


def close(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def dense(edges, tables, players, average=False):
    joint, payoffs = np.indices((tables.shape[-1],) * players), []
    for player in range(players):
        own = [tables[e, end][tuple(joint[edges[e]])] for e, end in np.argwhere(edges == player)]
        payoffs.append(sum(own, 0.0 * joint[0]) / (max(len(own), 1) if average else 1))
    return jm.NormalFormGame(payoffs)


DENSE = dense(EDGES, TABLES, PLAYERS, True)


def starts(rule, x=X, q=Q):
    return ((jm.QValues(q),), list(map(jm.QValues, q))) if rule.keeps_q else ((x,), tuple(x))


def together(arrays):
    return np.stack([getattr(each, "values", each) for each in arrays], -2)


class Optimist(learners.Learner):
    up: float
    keeps_q = True

    def policy(self, q, legal):
        return jax.nn.softmax(3 * q)

    def update(self, q, transition):
        surprise = transition.reward - q[transition.action]
        return transition.chosen * (self.up * jnp.maximum(surprise, 0) + 0.05 * jnp.minimum(surprise, 0))


class Scores(Model):
    temperature: float

    def init(self, start):
        return self.temperature * jnp.log(start)

    def policy(self, memory, legal):
        return jax.nn.softmax(memory / self.temperature)

    def motion(self, memory, play, player, time):
        return self.payoffs(play, player) - memory


MODELS = [
    dynamics.Replicator(),
    dynamics.Replicator(mutation=RATES),
    dynamics.StateCoupledReplicator(),
    dynamics.DiscreteReplicator(),
    dynamics.ReplicatorMutator([[0.9, 0.1], [0.2, 0.8]]),
    dynamics.Logit(RATES),
    dynamics.BestResponse(),
    dynamics.Smith(),
    dynamics.BrownVonNeumannNash(),
    dynamics.Projection(),
    dynamics.BoltzmannQ(RATES),
    dynamics.LenientBoltzmannQ(0.2, jm.PerPlayer([1, 2, 3, 4, 5])),
    dynamics.PolicyGradient(),
    dynamics.ActorCritic(RATES),
    dynamics.Sarsa(0.1, RATES),
    Scores(RATES),
]
LEARNERS = [
    QLearning(RATES, EpsilonGreedy(RATES), discount=0.5),
    learners.ExpectedSarsa(0.1, Boltzmann(learners.ExponentialDecay(RATES, 0.1, 0.5)), discount=RATES),
    learners.FrequencyAdjustedQ(0.1, Boltzmann(0.3)),
    learners.LenientQ(RATES, Boltzmann(0.3), 3),
    learners.Automata(RATES, 0.01),
    learners.Hedge(RATES),
    learners.OptimisticHedge(0.1),
    learners.SoftmaxPolicyGradient(RATES, discount=0.5),
    learners.ExperienceWeightedAttraction(0.9, RATES, 0.8, experience=RATES),
    learners.RothErev(0.1, RATES),
    learners.Batched(learners.Hedge(RATES), 2),
    Optimist(RATES),
]
SAMPLED = [
    learners.Automata(RATES, cumulative=True),
    learners.FictitiousPlay(),
    learners.RegretMatching(),
    learners.WoLFPHC(0.1, RATES, 0.4),
]


def name(rule):
    return type(getattr(rule, "learner", rule)).__name__


@pytest.mark.parametrize("model", [*MODELS, *map(MeanField, LEARNERS)], ids=name)
def test_every_field_is_that_of_the_dense_game(model):
    own, theirs = starts(model)
    close(jm.vector_field(model, GAME, own, t=2)[0], together(jm.vector_field(model, DENSE, theirs, t=2)), 1e-13)


@pytest.mark.parametrize("learner", LEARNERS + SAMPLED, ids=name)
def test_every_learner_makes_the_choices_that_it_would_in_the_dense_game(learner):
    own, theirs = starts(learner)
    run = jm.simulate(learner, GAME, own, 12, key=KEY, runs=3, trace=True)
    # Cumulative automata learn on arriving, after the policy is saved.
    played = np.asarray(run.policy[0][:, 1:] if learner is SAMPLED[0] else run.policy[0][:, :-1])
    chances = np.take_along_axis(played, np.asarray(run.actions)[..., None], -1)
    close(jm.log_likelihood(learner, DENSE, theirs, run.actions), np.log(chances).sum((1, 2, 3)))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_players_draw_independently_and_are_paid_for_what_they_drew(dtype):
    options = {"key": KEY, "save_every": 40_000, "record": True, "trace": True, "dtype": dtype}
    run = jm.simulate(learners.Fixed(), GAME, (X,), 40_000, **options)
    actions = np.asarray(run.actions)
    close(run.frequencies[0], np.eye(2)[actions].mean(0), 1e-6)
    close(run.frequencies[0], X, 0.01)
    close(np.corrcoef(np.hstack([actions[1:], actions[:-1]]).T), np.eye(2 * PLAYERS), 0.02)
    close(run.rewards[0], [np.asarray(table)[tuple(actions.T)].mean() for table in DENSE.payoffs], 1e-6)
    assert (
        run.to_xarray().frequencies.dims
        == ("until", "player", "action_0")
        == ("until", *run.to_xarray().policy_0.dims[1:])
    )


def test_runs_gradients_and_sweeps():
    def ends(scale, game_of, start, gather):
        game = game_of(EDGES, scale * jnp.asarray(TABLES), PLAYERS)
        path = jm.solve(dynamics.BoltzmannQ(RATES), game, start, [0, 1]).final.policy
        return gather(path) + gather(jm.iterate(dynamics.ActorCritic(RATES), game, start, 5).final.policy)

    def own(scale):
        return ends(scale, lambda e, t, n: jm.NetworkGame(e, edge_payoffs=t, players=n), (X,), lambda x: x[0][:, 0])

    def theirs(scale):
        return ends(scale, dense, tuple(X), lambda x: together(x)[:, 0])

    close(jm.sweep(own, {"scale": [0.5, 2.0]}).value, [theirs(0.5), theirs(2.0)])
    close(jax.grad(lambda scale: own(scale).sum())(1.0), (theirs(1 + 1e-4) - theirs(1 - 1e-4)).sum() / 2e-4, 1e-6)


def test_greedy_learners_slide_stop_and_can_be_frozen():
    learner = QLearning(RATES, EpsilonGreedy(0.1))
    model, (own, theirs) = MeanField(learner), starts(learner)
    close(jm.solve(model, GAME, own, [0, 30]).q[0], together(jm.solve(model, DENSE, theirs, [0, 30]).q))
    until = jm.StableGreedy(20)
    assert jm.iterate(model, GAME, own, 500, until=until).stopped_at == (
        jm.iterate(model, DENSE, theirs, 500, until=until).stopped_at
    )
    run = jm.simulate(
        QLearning(0.1, EpsilonGreedy(0.4), frozen=[1, 4]),
        GAME,
        (jm.QValues(1 + Q),),
        3000,
        key=KEY,
        until=jm.StableGreedy(200),
    )
    greedy = np.asarray(run.q[0]).argmax(-1)[: int(run.stopped_at) + 1]
    assert (greedy[-201:] == greedy[-1]).all() and (greedy[-202] != greedy[-1]).any() and run.stopped
    np.testing.assert_array_equal((run.final.q[0] == 1 + Q).all(-1), [False, True, False, False, True])


def test_evaluation():
    x = RNG.dirichlet([1, 1, 1], (7, 4))
    shared = RNG.normal(size=(3, 3))
    game, table = jm.NetworkGame(EDGES, shared), dense(EDGES, np.array([[shared, shared.T]] * 4), 4)
    for call in jm.regret, jm.average_reward, jm.values:
        close(call(game, (x,)), call(table, tuple(x.swapaxes(0, 1))))
    for call in jm.action_values, jm.best_response:
        close(call(game, (x,))[0], together(call(table, tuple(x.swapaxes(0, 1)))))
    close(together(table.expected_payoffs(tuple(x[0]))), game.expected_payoffs((x[0],))[0])
    assert jm.average_reward(GAME, (X,))[4] == 0 and jm.random_policy(game, KEY, 6)[0].shape == (6, 4, 3)


def test_analyses():
    edges, heat = np.array([[0, 1], [1, 2]]), jm.PerPlayer([0.3, 0.4, 0.5])
    game, table = jm.NetworkGame(edges, STAG), dense(edges, np.array([[STAG, STAG.T]] * 2), 3)
    x, model = np.asarray(jm.random_policy(game, KEY, 12)[0]), dynamics.BoltzmannQ(heat)
    theirs = tuple(x.swapaxes(0, 1))
    own, dense_points = (jm.rest_points(model, each, interior=True) for each in (game, table))
    orders = np.argsort(own.policy[0][:, 0, 0]), np.argsort(dense_points.policy[0][:, 0])
    close(own.policy[0][orders[0]], together(dense_points.policy)[orders[1]])
    close(own.eigenvalues[orders[0]], dense_points.eigenvalues[orders[1]], 1e-7)
    assert own.stability[orders[0]].tolist() == ["stable", "saddle", "stable"]
    found = jm.basins(model, game, (x,))
    np.testing.assert_array_equal(found.label, jm.basins(model, table, theirs).label)
    close(jm.find_rest_point(model, game, found.attractors)[0], found.attractors[0], 1e-6)
    # A user's memory of logits has the same rest points, and its constants have no exponents.
    exponents = jm.lyapunov_exponents(Scores(heat), game, (x[0],))
    close(exponents, jm.lyapunov_exponents(Scores(heat), table, tuple(x[0])), 1e-3)
    assert exponents.shape == (3,)


def test_continuation_finds_where_a_ring_splits():
    """The uniform policy loses stability where τ is half of the largest eigenvalue of the adjacency matrix."""
    game = jm.NetworkGame(networkx.cycle_graph(5), np.eye(2))
    found = jm.continuation(lambda heat: (dynamics.BoltzmannQ(heat), game), (0.6, 1.5), interior=True)
    assert set(found.kind) == {"branch"}
    close(found.parameter, 1, 1e-6)


def test_the_leading_exponent_of_a_large_ring():
    """At the uniform policy it is the adjacency matrix's largest eigenvalue over 2 τ, less 1."""
    game = jm.NetworkGame(networkx.cycle_graph(2000), np.eye(2))
    close(jm.lyapunov_exponents(dynamics.BoltzmannQ(2.0), game, jm.uniform_policy(game), 400, count=1), [-0.5], 0.005)


def test_every_way_to_give_a_network():
    graph = networkx.Graph(EDGES[::-1].tolist())
    graph.add_node(4)
    named = networkx.relabel_nodes(
        networkx.from_scipy_sparse_array(matrix := networkx.to_scipy_sparse_array(graph, range(5))), str
    )
    expected = np.asarray(matrix @ X @ STAG.T)
    for given in graph, named, matrix, sparse.coo_matrix(matrix), matrix != 0, 1.0 * EDGES, EDGES.tolist():
        close(jm.NetworkGame(given, STAG, players=5).expected_payoffs((X,))[0], expected)
    assert not jm.regret(jm.NetworkGame([], STAG, players=5), (X,)).any()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jm.NetworkGame([[0, 5]], STAG, players=5), r"edges\[0\] is \[0, 5\].*from 0 to 4"),
        (lambda: jm.NetworkGame([[0, 1], [-1, 1]], STAG), r"edges\[1\].*from 0 to 1"),
        (lambda: jm.NetworkGame([[0, 1], [1, 1]], STAG), "own neighbour"),
        (lambda: jm.NetworkGame(sparse.eye_array(2), STAG), "own neighbour"),
        (lambda: jm.NetworkGame([[0, 1], [1, 2], [1, 0]], STAG), r"edges\[2\].*earlier edge"),
        (lambda: jm.NetworkGame(networkx.MultiGraph([(0, 1), (0, 1)]), STAG), "earlier edge"),
        (lambda: jm.NetworkGame(networkx.DiGraph([(0, 1)]), STAG), "directed"),
        (lambda: jm.NetworkGame(sparse.csr_array([[0, 1], [0, 0]]), STAG), "not symmetric"),
        (lambda: jm.NetworkGame(sparse.csr_array([[0, 2], [2, 0]]), STAG), "weights"),
        (lambda: jm.NetworkGame(np.ones((3, 3)), STAG), "csr_array"),
        (lambda: jm.NetworkGame([[0, 1.5]], STAG), "integers"),
        (lambda: jm.NetworkGame(EDGES), "either payoffs"),
        (lambda: jm.NetworkGame(EDGES, edge_payoffs=TABLES[:3]), "with 4 edges"),
        (lambda: jm.NetworkGame(EDGES, [[1, np.nan], [0, 0]]), "finite"),
        (lambda: jm.regret(GAME, (X[0],)), r"\(players, actions\)"),
        (lambda: dynamics.Logit(jm.PerPlayer([1, -1])), r"temperature\[1\] is -1"),
        (lambda: jm.vector_field(dynamics.Logit(jm.PerPlayer([1, 1])), GAME, (X,)), "2 values.*5 players"),
        (lambda: jm.simulate(learners.Automata(0.1), jm.NetworkGame(EDGES, STAG / 4), (X[:4],), 1, key=KEY), "is 3"),
        (lambda: jm.vector_field(dynamics.PiecewiseReplicator(), GAME, (X,)), "needs a table"),
        (lambda: jm.nash_equilibria(GAME), "needs a table.*rest_points"),
        (lambda: jm.state_games(GAME, (X,)), "needs a table"),
        (lambda: jm.rollout(GAME, (X,), None, 2), "needs a table"),
        (lambda: jm.write_game(GAME, "game.csv"), "needs a table"),
        (
            lambda: jm.vector_field(
                MeanField(Optimist(0.1)), jm.NetworkGame(networkx.star_graph(40), STAG), (jm.QValues(np.ones((41, 2))),)
            ),
            "not linear in rewards",
        ),
    ],
)
def test_bad_input_is_refused(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_batches_of_values_per_player():
    heat = RNG.uniform(0.2, 1, (3, 1, PLAYERS))
    learner = QLearning([0.1, 0.2], Boltzmann(learners.LinearDecay(jm.PerPlayer(heat), [0.5, 1], 4)))
    found = jm.iterate(MeanField(learner), GAME, (jm.QValues(Q),), 3).final.q[0]
    one = [MeanField(QLearning(0.2, Boltzmann(learners.LinearDecay(each, 1, 4)))) for each in heat[2, 0]]
    close(found[2, 1], together(jm.iterate(one, DENSE, list(map(jm.QValues, Q)), 3).final.q))


def test_a_hundred_thousand_players_take_under_two_gigabytes():
    code = """
import jax, numpy as np, jaxmal as jm
n = np.arange(100_000)
game = jm.NetworkGame(np.concatenate([np.column_stack([n, np.roll(n, k)]) for k in (1, 2)]), [[4, 0], [3, 2]])
start = (np.tile([0.9, 0.1], (len(n), 1)),)
assert jm.solve(jm.dynamics.Replicator(), game, start, [0, 3]).final.policy[0][:, 0].min() > 0.99
learner = jm.learners.QLearning(0.1, jm.learners.EpsilonGreedy(0.1))
jm.simulate(learner, game, (jm.QValues(start[0]),), 10, key=jax.random.key(0))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    if sys.platform != "linux":
        pytest.skip("It reads the memory from /proc.")
    assert int(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout) < 2e6
