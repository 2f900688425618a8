"""Time every public run and analysis call, first and warm, with peak memory. Arguments select rows by substring.

Each cell is measured in a new process, under JAX's default precision.
"""

import multiprocessing
import resource
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from timing import seconds

import jaxmal as jm
from jaxmal import dynamics, learners, populations

TS, PATIENCE = np.linspace(0, 10, 11), 30
# Action counts and states.
GAMES = {
    "2×2": ((2, 2), None),
    "5×5×5": ((5, 5, 5), None),
    "30×30": ((30, 30), None),
    "2×2×2×2×2": ((2,) * 5, None),
    "2×2, 3 states": ((2, 2), 3),
    "3×3, 10 states": ((3, 3), 10),
    "2×2, 100 states": ((2, 2), 100),
}
ANALYSED = ["30×30", "2×2×2×2×2", "2×2, 3 states", "3×3, 10 states", "2×2, 100 states"]
INTERFACES = ["one run", "batch", "a game per run", "sweep", "jit(vmap)", "jit(grad)"]


def random_game(actions, states, batch=()):
    rng = np.random.default_rng(0)
    if states is None:
        return jm.NormalFormGame(tuple(rng.random((len(actions), *batch, *actions))))
    shape = (*batch, states, *actions)
    return jm.MarkovGame(tuple(rng.random((len(actions), *shape))), rng.dirichlet(np.ones(states), shape))


def random_policy(game, batch=()):
    rng = np.random.default_rng(1)
    shapes = [(*batch, *game.policy_shape(player)) for player in range(game.num_players)]
    return [jnp.asarray(rng.dirichlet(np.ones(shape[-1]), shape[:-1])) for shape in shapes]


def solve(game, start, ts=TS):
    return jm.solve(dynamics.StateCoupledReplicator(), game, start, ts).policy[0]


def iterate(game, start, steps=100):
    return jm.iterate(dynamics.ActorCritic(0.1, discount=0.9), game, start, steps, save_every=steps // 10).policy[0]


def simulate(game, start, steps=1000):
    return jm.simulate(
        learners.Automata(0.01), game, start, steps, key=jax.random.key(0), save_every=steps // 10
    ).policy[0]


def piecewise(game, start):
    return jm.solve(dynamics.PiecewiseReplicator(), game, start, TS).policy[0]


def greedy(game, start):
    learner = learners.QLearning(0.1, learners.EpsilonGreedy(0.2), discount=0.5)
    return jm.solve(dynamics.MeanField(learner), game, list(map(jm.QValues, start)), TS).q[0]


def run_call(verb, size, interface):
    game, runs = random_game(*GAMES[size]), 16 if GAMES[size][1] == 100 or verb in (piecewise, greedy) else 1024
    starts = random_policy(game, (runs,))

    def point(run):
        return verb(game, [x[run] for x in starts]).ravel()[-1]

    def outcome(game, start):
        return verb(game, start)[..., 0].sum()

    function, *arguments = {
        "one run": lambda: (verb, game, random_policy(game)),
        "batch": lambda: (verb, game, starts),
        "a game per run": lambda: (verb, random_game(*GAMES[size], (runs,)), starts),
        "sweep": lambda: (jm.sweep, point, {"run": np.arange(runs)}),
        "jit(vmap)": lambda: (jax.jit(jax.vmap(verb, (None, 0))), game, starts),
        "jit(grad)": lambda: (
            jax.jit(jax.vmap(jax.grad(outcome, 1), (None, 0)))
            if verb in (piecewise, greedy)
            else jax.jit(jax.grad(outcome, 1)),
            game,
            starts,
        ),
    }[interface]()
    return lambda: function(*arguments)


def analyses(game):
    model, start, starts = dynamics.StateCoupledReplicator(), random_policy(game), random_policy(game, (256,))
    played = (np.zeros(1000, int),) * game.num_players

    def heated(temperature):
        return dynamics.BoltzmannQ(temperature), game

    return {
        "vector_field": lambda: jm.vector_field(model, game, starts),
        "stationary_distribution": lambda: jm.stationary_distribution(game, starts),
        "average_reward": lambda: jm.average_reward(game, starts),
        "state_games": lambda: jm.state_games(game, starts),
        "cell_of": lambda: jm.cell_of(game, starts),
        "regret": lambda: jm.regret(game, starts),
        "log_likelihood": lambda: jm.log_likelihood(learners.Automata(0.01), game, start, played, played[0]),
        "pure_equilibria": lambda: jm.pure_equilibria(game),
        "nash_equilibria": lambda: jm.nash_equilibria(game),
        "rest_points": lambda: jm.rest_points(model, game, interior=True),
        "find_rest_point": lambda: jm.find_rest_point(dynamics.BoltzmannQ(0.1), game, start),
        "continuation": lambda: jm.continuation(heated, (0.05, 1), interior=True),
        "lyapunov_exponents": lambda: jm.lyapunov_exponents(model, game, start),
        "cells": lambda: jm.cells(game, 0),
        "cell_boundaries": lambda: jm.cell_boundaries(game, 0),
        "nearest_boundary": lambda: jm.nearest_boundary(game, 0, start),
        "basins": lambda: jm.basins(model, game, starts),
        "basin_boundary": lambda: jm.basin_boundary(model, game, starts, points=16),
    }


def ring(players):
    return jm.NetworkGame(np.column_stack([np.arange(players), np.roll(np.arange(players), 1)]), [[4, 0], [3, 2]])


def studies(size):
    """Functions of one number, each on a problem that grows with `size`."""
    key, matrix = jax.random.key(0), np.random.default_rng(0).random((3, 3))
    markov, population, network = random_game((2, 2), 2 * size), jm.PopulationGame(matrix), ring(1000 * size)
    policy, table = random_policy(markov), random_game((3 * size,) * 2, None)
    groups, on_network = jm.games.n_player_stag_hunt(10 * size), random_policy(network)

    def discounted(x):
        return jm.MarkovGame(markov.rewards, markov.transitions, x)

    def learner(x):
        return learners.QLearning(0.01, learners.Boltzmann(x), discount=0.5)

    def sampled(rule, game, start, steps, **options):
        return jm.simulate(rule, game, start, steps, key=key, save_every=steps, **options).policy[0]

    q, shares = list(map(jm.QValues, policy)), ([0.3, 0.3, 0.4],)
    noisy = np.random.default_rng(0).dirichlet(np.ones(2 * size), (2, 2 * size))
    hidden = jm.MarkovGame(markov.rewards, markov.transitions, 0.9, observations=noisy)
    crowded = jm.PopulationGame.from_fitness(lambda x: -(x**2) * np.arange(1, 1 + 3 * size), 3 * size)
    table_policy, crowd = random_policy(table), random_policy(crowded)

    def attraction(x):
        return learners.ExperienceWeightedAttraction(0.9, x, 0.8)

    return {
        "greedy_policy (no gradient)": lambda x: jm.greedy_policy(discounted(x), policy)[0],
        "observations, iterate": lambda x: jm.iterate(dynamics.ActorCritic(x), hidden, policy, 100).policy[0],
        "observations (sampled)": lambda x: sampled(learner(x), hidden, q, 10**4),
        "from_fitness, solve": lambda x: jm.solve(dynamics.BoltzmannQ(x), crowded, crowd, TS).policy[0],
        "Batched (sampled)": lambda x: sampled(learners.Batched(learner(x), 10), markov, q, 10**4),
        "attraction (sampled)": lambda x: sampled(attraction(x), table, list(map(jm.QValues, table_policy)), 10**4),
        "values": lambda x: jm.values(discounted(x), policy),
        "action_values": lambda x: jm.action_values(discounted(x), policy)[0],
        "best_response": lambda x: jm.best_response(discounted(x), policy)[0],
        "rollout (sampled)": lambda x: jm.rollout(discounted(x), policy, 0, 1000, key=key).rewards,
        "until (sampled)": lambda x: sampled(learner(x), markov, q, 10**4, until=jm.StableGreedy(1000)),
        "network, solve": lambda x: jm.solve(dynamics.BoltzmannQ(x), network, on_network, [0, 1]).policy[0],
        "network (sampled)": lambda x: sampled(learner(x), network, (jm.QValues(on_network[0]),), 100),
        "groups, solve": lambda x: jm.solve(dynamics.BoltzmannQ(x), groups, ([0.5, 0.5],), TS).policy[0],
        "Fermi (sampled)": lambda x: sampled(populations.Fermi(100 * size, x, 0.01), population, shares, 10**5),
        "WrightFisher (sampled)": lambda x: sampled(populations.WrightFisher(100 * size, x), population, shares, 1000),
        "fixation": lambda x: jm.fixation(populations.Moran(1000 * size, x), population),
        "long_run, rare mutations": lambda x: jm.long_run(populations.Fermi(1000 * size, x), population).shares,
        "long_run (no gradient)": lambda x: jm.long_run(populations.Fermi(10 * size, x, 0.01), population).shares,
        "alpha_rank (no gradient)": lambda x: jm.alpha_rank(table, x, 50).mass,
        "fluctuations": lambda x: jm.fluctuations(learner(x), markov, q, [0, 1000]).std[0],
        "stationary_fluctuations (alone)": lambda x: jm.stationary_fluctuations(learner(x), markov, q).std[0],
    }


def study_call(name, size, interface):
    function, numbers = studies(size)[name], np.linspace(0.3, 0.7, 32)

    def first(x):
        return function(x).ravel()[-1]

    call, *arguments = {
        "one": (function, 0.5),
        "batch of 32": (function, numbers),
        "sweep": (jm.sweep, first, {"x": numbers}),
        "jit(grad)": (jax.jit(jax.grad(first)), 0.5),
    }[interface]
    return lambda: call(*arguments)


def analysis_call(name, size):
    return analyses(random_game(*GAMES[size]))[name]


def scaled_call(name, factor):
    """A job with one of its sizes times `factor`."""
    states = 4 * factor if "states" in name else None
    game = jm.games.no_pure_equilibrium() if "horizon" in name else random_game((2, 2), states)
    starts = random_policy(game, (50_000 * factor if "runs" in name else 512,))
    gradient = jax.jit(jax.grad(lambda starts: solve(game, starts, TS * 10 * factor)[:, -1, 0].sum()))
    return {
        "solve, 50,000 runs": lambda: solve(game, starts),
        "simulate, 10,000 steps": lambda: simulate(game, starts, 10_000 * factor),
        "iterate, 10,000 steps": lambda: iterate(game, starts, 10_000 * factor),
        "solve, 4 states": lambda: solve(game, starts),
        "gradient of solve, horizon 100": lambda: gradient(starts),
    }[name]


def measure(make, *arguments):
    call = make(*arguments)
    try:
        first = seconds(call)
    except (ValueError, jm.RunError) as error:
        print(arguments, error, file=sys.stderr)
        return "refused" if isinstance(error, ValueError) else "fails"
    began, times = time.perf_counter(), []
    while len(times) < 20 and time.perf_counter() - began < 0.3:
        times.append(seconds(call))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    return f"{first:.1f} / {min(times) * 1e3:,.{int(min(times) < 0.1)}f} / {peak:.1f}"


def in_new_process(*task):
    with CONTEXT.Pool(1) as pool:
        try:
            return pool.apply_async(measure, task).get(PATIENCE)
        except multiprocessing.TimeoutError:
            return f"over {PATIENCE} s"


def table(title, columns, rows):
    """`rows` maps a name to a task per column, or None where there is none."""
    chosen = {
        name: tasks for name, tasks in rows.items() if any(word in f"{title}: {name}" for word in sys.argv[1:] or [""])
    }
    if chosen:
        print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    for name, tasks in chosen.items():
        print(f"| {name} | {' | '.join(in_new_process(*task) if task else '' for task in tasks)} |", flush=True)


if __name__ == "__main__":
    CONTEXT = multiprocessing.get_context("forkserver")
    CONTEXT.set_forkserver_preload(["jaxmal"])
    print("First call in s / warm call in ms / the process's peak memory in GiB")
    pairs = [(verb, size) for verb in (solve, iterate, simulate) for size in GAMES]
    table(
        "Run",
        INTERFACES,
        {
            f"{verb.__name__}, {size}": [
                None if verb is simulate and "grad" in way else (run_call, verb, size, way) for way in INTERFACES
            ]
            for verb, size in [*pairs, (piecewise, "2×2, 3 states"), (greedy, "2×2")]
        },
    )
    names = list(analyses(random_game((2, 2), None)))
    table("Analysis", ANALYSED, {name: [(analysis_call, name, size) for size in ANALYSED] for name in names})
    ways = ["one", "batch of 32", "sweep", "jit(grad)"]
    table(
        "Study",
        ways,
        {
            name + ", ten times the size" * (size > 1): [
                None
                if ("grad" in way and "(" in name) or (way != "one" and "alone" in name)
                else (study_call, name, size, way)
                for way in ways
            ]
            for name in studies(1)
            for size in (1, 10)
        },
    )
    jobs = [
        "solve, 50,000 runs",
        "simulate, 10,000 steps",
        "iterate, 10,000 steps",
        "solve, 4 states",
        "gradient of solve, horizon 100",
    ]
    table("Growth", ["As named", "Ten times that"], {job: [(scaled_call, job, n) for n in (1, 10)] for job in jobs})
