"""Time single features beside the nearest alternative. Arguments select rows by substring."""

import math

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import quantecon.game_theory as quantecon
from numba_kernels import collusion, collusion_until_stable
from problems import TS
from scipy.integrate import solve_ivp
from scipy.special import expit, logit
from timing import print_comparisons

import jaxmal as jm

KEY = jax.random.key(0)


def piecewise_per_path():
    """SciPy gets the mean games ready-made, and the state games' gains in closed form."""
    game, runs, looped = jm.games.two_state_prisoners_dilemma(), 8192, 32
    starts = jm.random_policy(game, KEY, runs)
    sample = jm.random_policy(game, jax.random.key(1), 2**15)

    def gains(p):
        x1, y1, x2, y2 = p
        first = [
            g
            for a, b in ((x2, y2), (y2, x2))
            for g in (76 * a * b - 24 * a - 64 * b + 1, 14 * b - 2 * a * b - 6 * a - 3)
        ]
        return np.array(
            [
                first,
                [
                    g
                    for a, b in ((x1, y1), (y1, x1))
                    for g in (34 * a * b - 8 * a - 28 * b + 1, 28 * b - 12 * a * b - 12 * a + 3)
                ],
            ]
        )

    def flat(policy):
        return np.stack(policy, -1)[..., 0, :].reshape(-1, 4)

    codes, tables = (
        (gains(flat(sample).T) > 0).transpose(0, 2, 1) @ 2 ** np.arange(4),
        np.array(jm.state_games(game, sample).payoffs),
    )
    means = [{code: tables[:, codes[s] == code, s].mean(1) for code in set(codes[s])} for s in range(2)]

    def path(start):
        z, t = logit(start), 0.0
        while t < TS[-1]:
            signs = gains(expit(z)) > 0
            slopes = np.array(
                [
                    [A[0] - A[1], B[:, 0] - B[:, 1]]
                    for A, B in (means[s][signs[s] @ 2 ** np.arange(4)] for s in range(2))
                ]
            ).reshape(4, 2)

            def field(_, z, slopes=slopes):
                return slopes[:, 1] + (slopes[:, 0] - slopes[:, 1]) * expit(z[[1, 0, 3, 2]])

            def leaves(_, z, inside=2 * signs - 1):
                return (inside * gains(expit(z))).min() + 1e-9

            leaves.terminal = True
            segment = solve_ivp(field, (t, TS[-1]), z, t_eval=TS[t <= TS], events=leaves, rtol=1e-7, atol=1e-7)
            z, t = (segment.y_events[0][0], segment.t_events[0][0]) if segment.status else (z, TS[-1])

    def ours():
        return jm.solve(jm.dynamics.PiecewiseReplicator(), game, starts, TS, rtol=1e-7, atol=1e-7).policy

    return ours, lambda: [path(start) for start in flat(starts)[:looped]], "a SciPy loop with events", runs / looped


def actor_critic():
    game, steps = jm.games.two_state_prisoners_dilemma(), 200
    starts, rewards = jm.random_policy(game, KEY, 8192), jnp.array(game.rewards)

    def step(policy, _):
        x, y = policy
        chain, mean = jnp.einsum("sa,sb,sabj->sj", x, y, game.transitions), jnp.einsum("sa,sb,ksab->sk", x, y, rewards)
        q = rewards + 0.9 * jnp.einsum(
            "sabj,jk->ksab", game.transitions, jnp.linalg.solve(jnp.eye(2) - 0.9 * chain, mean)
        )
        weights = policy * jnp.exp(
            0.1 * jnp.stack([jnp.einsum("sab,sb->sa", q[0], y), jnp.einsum("sab,sa->sb", q[1], x)])
        )
        return weights / weights.sum(-1, keepdims=True), None

    plain = jax.jit(jax.vmap(lambda start: jax.lax.scan(step, start, length=steps)[0]))

    def ours():
        return jm.iterate(
            jm.dynamics.ActorCritic(0.1, discount=0.9), game, starts, steps, save_every=steps
        ).final.policy

    assert abs(jnp.stack(ours(), 1) - plain(jnp.stack(starts, 1))).max() < 1e-9
    return ours, lambda: plain(jnp.stack(starts, 1)), "the same step under `vmap` and `scan`", 1


def users_vmap(actions, runs, own_games):
    """Both are at tolerance 1e-7, under `jit`."""
    rng = np.random.default_rng(0)
    payoffs = jnp.asarray(rng.random((runs,) * own_games + (2, actions, actions)))
    starts = jnp.asarray(rng.dirichlet(np.ones(actions), (runs, 2)))

    def ours(payoffs, start):
        game = jm.NormalFormGame(tuple(payoffs))
        return jm.solve(jm.dynamics.Replicator(), game, tuple(start), TS, rtol=1e-7, atol=1e-7).policy

    def field(_, x, payoffs):
        f = jnp.stack([payoffs[0] @ x[1], x[0] @ payoffs[1]])
        return x * (f - (x * f).sum(-1, keepdims=True))

    def plain(payoffs, start):
        options = {"saveat": diffrax.SaveAt(ts=TS), "stepsize_controller": diffrax.PIDController(1e-7, 1e-7)}
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field), diffrax.Tsit5(), 0, TS[-1], None, start, payoffs, **options
        ).ys

    first, second = (jax.jit(jax.vmap(function, (0 if own_games else None, 0))) for function in (ours, plain))
    return lambda: first(payoffs, starts), lambda: second(payoffs, starts), "`vmap` over diffrax", 1


def sweep_of_200_000_runs():
    axes = {"temperature": np.linspace(0.1, 1, 400), "share": np.linspace(0.01, 0.99, 500)}

    def end(temperature, share):
        start = jnp.stack([share, 1 - share], -1)
        return jm.solve(jm.dynamics.BoltzmannQ(temperature), jm.games.stag_hunt(), (start, start), [0, 10]).policy[0][
            ..., -1, 0
        ]

    return (
        lambda: jm.sweep(end, axes).value.values,
        lambda: end(axes["temperature"][:, None], axes["share"]),
        "one batched call",
        1,
    )


def users_learner():
    class Mine(jm.learners.Learner):
        rate: float

        def update(self, x, transition):
            return self.rate * transition.reward * (jnp.zeros_like(x).at[transition.action].set(1) - x)

    game = jm.games.random_game(KEY)

    def run(learner):
        return lambda: (
            jm.simulate(learner, game, jm.uniform_policy(game), 4000, key=KEY, runs=8192, save_every=4000).policy
        )

    return run(Mine(0.01)), run(jm.learners.Automata(0.01)), "the built-in `Automata`", 1


def collusion_in_225_states(runs, steps):
    stage, seeds = jm.games.pricing(15), np.arange(runs, dtype=np.uint64) * np.uint64(2**40)
    game, start = (
        jm.with_memory(stage, 1, discount=0.95),
        np.full((2, 225, 15), 5, np.float32) + np.arange(15, dtype=np.float32) / 100,
    )

    def ours():
        with jax.enable_x64(False):
            learner = jm.learners.QLearning(0.15, jm.learners.EpsilonGreedy(jm.learners.ExponentialDecay(1.0, 4e-5)))
            return jm.simulate(
                learner, game, list(map(jm.QValues, start)), steps, key=KEY, runs=len(seeds), save_every=steps
            ).q

    numbers = np.float32(0.15), np.exp(-4e-5), np.float32(0.95)
    return (
        ours,
        lambda: collusion(np.array(stage.payoffs, np.float32), start, seeds, steps, *numbers),
        "a two-thread Numba loop" if runs > 1 else "that loop",
        1,
    )


def collusion_to_convergence(dtype, runs=256):
    stage, seeds = jm.games.pricing(15), np.arange(runs, dtype=np.uint64) * np.uint64(2**40)
    game, profits = jm.with_memory(stage, 1, discount=0.95), np.array(stage.payoffs, np.float32)
    start = np.tile(profits[0].mean(1) / np.float32(0.05), (2, 225, 1))
    learner = jm.learners.QLearning(0.15, jm.learners.EpsilonGreedy(jm.learners.ExponentialDecay(1.0, 4e-6)))
    options = {"key": KEY, "runs": runs, "save_every": 10**8, "until": jm.StableGreedy(100_000)}

    def ours():
        return jm.simulate(learner, game, list(map(jm.QValues, start)), 10**8, dtype=dtype, **options).stopped_at

    def theirs():
        return collusion_until_stable(profits, start, seeds, 100_000, np.float32(0.15), np.exp(-4e-6), np.float32(0.95))

    assert abs(np.mean(np.asarray(ours())) / theirs().mean() - 1) < 0.06
    return ours, theirs, "a two-thread Numba loop", 1


def evaluation_in_225_states(evaluator):
    """NumPy is given the chains and their rewards ready-made."""
    game = jm.with_memory(jm.games.pricing(15), 1, discount=0.95)
    policy = jm.random_policy(game, KEY, 1000)
    chains = np.einsum("nsa,nsb->nsab", *policy).reshape(1000, 225, 225)
    matrices, rewards = np.eye(225) - 0.95 * chains, chains @ np.array(game.rewards)[:, 0].reshape(2, 225).T
    return lambda: evaluator(game, policy), lambda: np.linalg.solve(matrices, rewards), "NumPy's batched solve", 1


def leading_exponent():
    game, loss, intensity, steps = jm.games.correlated_gaussian(KEY, 50, -0.5), 0.002, 0.07, 20_000
    first, second = intensity * np.array(game.payoffs)

    def looped():
        u, v, du, dv, growth = np.zeros(50), np.zeros(50), np.cos(np.arange(50)), np.sin(np.arange(50)), 0.0
        for step in range(steps):
            x, y = np.exp(u - u.max()), np.exp(v - v.max())
            x, y = x / x.sum(), y / y.sum()
            dx, dy = x * (du - x @ du), y * (dv - y @ dv)
            length = math.sqrt(dx @ dx + dy @ dy)
            u, v = (1 - loss) * u + first @ y, (1 - loss) * v + x @ second
            du, dv = ((1 - loss) * du + first @ dy) / length, ((1 - loss) * dv + dx @ second) / length
            growth += math.log(length) * (step >= steps / 5)
        return growth / (0.8 * steps)

    def ours():
        return jm.lyapunov_exponents(
            jm.dynamics.Sarsa(loss, loss / intensity), game, jm.uniform_policy(game), steps, count=1
        )

    assert abs(ours()[0] - looped()) < 1e-3
    return ours, looped, "a NumPy loop", 1


def all_equilibria_of_ten_10x10_games():
    tables = np.random.default_rng(0).random((10, 2, 10, 10))
    ours = list(map(jm.NormalFormGame, tables))
    theirs = [quantecon.NormalFormGame([quantecon.Player(A), quantecon.Player(B.T)]) for A, B in tables]
    return (
        lambda: [len(jm.nash_equilibria(game)) for game in ours],
        lambda: list(map(quantecon.vertex_enumeration, theirs)),
        "QuantEcon",
        1,
    )


jax.config.update("jax_enable_x64", True)
TASKS = {
    "piecewise model, 8,192 paths": piecewise_per_path,
    "`ActorCritic`": actor_critic,
    "`jit(vmap(solve))`, 2×2, 1 run": lambda: users_vmap(2, 1, False),
    "`jit(vmap(solve))`, 2×2, 8,192 runs": lambda: users_vmap(2, 8192, False),
    "`jit(vmap(solve))`, 5×5, 1,024 games": lambda: users_vmap(5, 1024, True),
    "`jit(vmap(solve))`, 30×30, 256 runs": lambda: users_vmap(30, 256, False),
    "`jit(vmap(solve))`, 30×30, 256 games": lambda: users_vmap(30, 256, True),
    "sweep of 200,000 runs": sweep_of_200_000_runs,
    "a user's learner": users_learner,
    "collusion in 225 states, 32 runs": lambda: collusion_in_225_states(32, 10**5),
    "collusion in 225 states, one run of 10⁶ steps": lambda: collusion_in_225_states(1, 10**6),
    "collusion to convergence, 256 runs": lambda: collusion_to_convergence(np.float64),
    "collusion to convergence, `dtype=float32`": lambda: collusion_to_convergence(np.float32),
    "`values` of 1,000 policies in 225 states": lambda: evaluation_in_225_states(jm.values),
    "`average_reward` of those": lambda: evaluation_in_225_states(jm.average_reward),
    "`regret` of those": lambda: evaluation_in_225_states(jm.regret),
    "leading Lyapunov exponent, 50×50, 20,000 steps": leading_exponent,
    "all equilibria of ten 10×10 games": all_equilibria_of_ten_10x10_games,
}
print_comparisons(TASKS)
