"""Time games on networks and in groups beside the nearest alternative. Arguments select rows by substring."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import networkx
import numpy as np
from numba_kernels import network_q_learners
from scipy import stats
from scipy.integrate import solve_ivp
from timing import TOLERANCES, print_comparisons

import jaxmal as jm
from jaxmal.games.counts import all_counts

KEY, RNG, TS = jax.random.key(0), np.random.default_rng(0), np.linspace(0, 10, 11)


def network(players, actions):
    matrix = networkx.to_scipy_sparse_array(networkx.random_regular_graph(4, players, seed=0), range(players), float)
    return matrix, RNG.random((actions, actions))


def at_equal_accuracy(ours, theirs):
    """Each at its cheapest tolerance that puts 99.9% of the results within 1e-6."""
    truth = theirs(1e-12)

    def tuned(function):
        good = (each for each in TOLERANCES if np.quantile(abs(function(each) - truth), 0.999) <= 1e-6)
        return functools.partial(function, next(good))

    return tuned(ours), tuned(theirs)


def replicator_on_a_network(players, actions, runs):
    """SciPy takes the batch as one system, so that each field is one sparse product."""
    matrix, payoffs = network(players, actions)
    game, starts = jm.NetworkGame(matrix, payoffs), RNG.dirichlet(np.ones(actions), (runs, players))

    def field(_, y):
        x = y.reshape(actions, players, runs)
        f = np.tensordot(payoffs, [matrix @ each for each in x], 1)
        return (x * (f - (x * f).sum(0))).ravel()

    def ours(tolerance):
        return jm.solve(jm.dynamics.Replicator(), game, (starts,), TS, rtol=tolerance, atol=tolerance).policy[0]

    def theirs(tolerance):
        y = solve_ivp(field, TS[[0, -1]], starts.T.ravel(), t_eval=TS, rtol=tolerance, atol=tolerance / 100).y
        return y.reshape(actions, players, runs, -1).transpose(2, 3, 1, 0)

    return *at_equal_accuracy(ours, theirs), "SciPy with a sparse matrix", 1


def gradient_on_a_network(players):
    """Of the first action's total share at the end, in the start."""
    matrix, payoffs = network(players, 2)
    game, start = jm.NetworkGame(matrix, payoffs), RNG.dirichlet([1, 1], players)
    own, other = matrix.nonzero()

    def ours(start, tolerance):
        path = jm.solve(jm.dynamics.Replicator(), game, (start,), TS[[0, -1]], rtol=tolerance, atol=tolerance)
        return path.policy[0][-1]

    def field(_, logits, __):
        x = jax.nn.softmax(logits)
        f = jax.ops.segment_sum(x[other], own, players, indices_are_sorted=True) @ payoffs.T
        return f - (x * f).sum(-1, keepdims=True)

    def theirs(start, tolerance):
        problem = diffrax.ODETerm(field), diffrax.Tsit5(), 0, TS[-1], None, jnp.log(start)
        controller = diffrax.PIDController(tolerance, tolerance)
        return jax.nn.softmax(diffrax.diffeqsolve(*problem, stepsize_controller=controller).ys[-1])

    def gradient(run):
        return functools.partial(jax.jit(jax.grad(lambda *given: run(*given)[:, 0].sum())), start)

    return *at_equal_accuracy(gradient(ours), gradient(theirs)), "diffrax", 1


def q_learners_on_a_network(players, actions, runs, steps, dtype=np.float64):
    matrix, payoffs = network(players, actions)
    game, start = jm.NetworkGame(matrix, payoffs), RNG.random((players, actions))
    learner, kernel = jm.learners.QLearning(0.1, jm.learners.EpsilonGreedy(0.1)), network_q_learners(actions)
    arrays = *map(np.uint32, (matrix.indptr, matrix.indices)), np.float32(payoffs), np.float32(start)
    seeds, options = np.arange(runs, dtype=np.uint64) << np.uint64(40), {"runs": runs, "dtype": dtype}

    def ours():
        return jm.simulate(learner, game, (jm.QValues(start),), steps, key=KEY, save_every=steps, **options).q[0]

    def theirs():
        return kernel(*arrays, seeds, steps, np.float32(0.1), np.float32(0.1))

    assert abs(np.mean(np.asarray(ours())[:, -1]) / theirs().mean() - 1) < 0.02
    return ours, theirs, "a two-thread Numba loop", 1


def replicator_in_groups(size, actions, runs):
    counts, weights = all_counts(size - 1, actions), RNG.normal(size=(actions, actions))
    game = jm.GroupGame(lambda others: jnp.tanh(weights @ others / size), actions, size)
    starts = RNG.dirichlet(np.ones(actions), runs)
    logs = stats.multinomial.logpmf(counts, size - 1, np.full(actions, 1 / actions)) + (size - 1) * np.log(actions)
    payoffs = np.asarray(game.payoffs)

    def field(_, y):
        x = y.reshape(runs, actions)
        f = np.exp(logs + np.log(np.maximum(x, 1e-300)) @ counts.T) @ payoffs
        return (x * (f - (x * f).sum(1, keepdims=True) / x.sum(1, keepdims=True))).ravel()

    def ours(tolerance):
        return jm.solve(jm.dynamics.Replicator(), game, (starts,), TS, rtol=tolerance, atol=tolerance).policy[0]

    def theirs(tolerance):
        y = solve_ivp(field, TS[[0, -1]], starts.ravel(), t_eval=TS, rtol=tolerance, atol=tolerance / 100).y
        return y.reshape(runs, actions, -1).swapaxes(1, 2)

    return *at_equal_accuracy(ours, theirs), "SciPy, as one system", 1


jax.config.update("jax_enable_x64", True)
TASKS = {
    f"replicator, {players:,} players, {actions} actions, {runs} runs": functools.partial(
        replicator_on_a_network, players, actions, runs
    )
    for players, actions, runs in [
        (20, 2, 1),
        (100, 2, 512),
        (100, 5, 256),
        (10_000, 2, 16),
        (10_000, 5, 16),
        (100_000, 2, 2),
    ]
}
TASKS |= {
    f"Q-learners, {players:,} players, {actions} actions, {runs} runs": functools.partial(
        q_learners_on_a_network, players, actions, runs, 5 * 10**7 // (players * runs)
    )
    for players, actions, runs in [(100, 2, 256), (100, 5, 256), (10_000, 2, 16), (10_000, 5, 16), (100_000, 2, 2)]
}
TASKS |= {
    f"replicator, groups of {size}, {actions} actions, {runs:,} runs": functools.partial(
        replicator_in_groups, size, actions, runs
    )
    for size, actions, runs in [(6, 2, 4096), (100, 3, 256)]
}
TASKS |= {f"gradient, {each:,} players": functools.partial(gradient_on_a_network, each) for each in (1000, 10_000)}
print_comparisons(TASKS)
