"""Independent references for the tests: stored values, plain NumPy and finite differences."""

import itertools
import json
from pathlib import Path

import jax
import numpy as np
from scipy.integrate import solve_ivp
from scipy.special import softmax

import jaxmal as jm

DATA = Path(__file__).parent / "data"
PAPERS = {
    name: entry["value"] for name, entry in json.loads((DATA / "papers.json").read_text()).items() if name != "source"
}
PEERS = json.loads((DATA / "peers.json").read_text())
KEY = jax.random.key(0)


def close(actual, expected, atol):
    np.testing.assert_allclose(
        np.asarray(actual, float), np.asarray(expected, float), rtol=0, atol=atol, equal_nan=False
    )


def paper_game(name):
    return {"PD": jm.games.two_state_prisoners_dilemma, "CI": jm.games.common_interest}[name]()


def policy_of(p):
    """From the papers' coordinates (x1, y1, x2, y2), each the probability of action 0."""
    p = jax.numpy.asarray(p, float)
    return tuple(jax.numpy.stack([p[..., k::2], 1 - p[..., k::2]], -1) for k in range(2))


def coordinates(policy):
    first = jax.numpy.stack([policy[0][..., 0], policy[1][..., 0]], -1)
    return first.reshape(*first.shape[:-2], -1)


def q_start(q):
    q = jax.numpy.asarray(q, float)
    return jm.QValues(q[..., :2]), jm.QValues(q[..., 2:])


def slides(name):
    """The learner, game and start of one of the slides' three cases."""
    case = PAPERS[f"p2_{name}_model"]
    learner = jm.learners.QLearning(case["alpha"], jm.learners.EpsilonGreedy(case["eps"]))
    return learner, jm.NormalFormGame((case["A"], case["B"])), q_start(case["Q0"])


def random_arrays(seed, actions, states):
    rng = np.random.default_rng(seed)
    rewards, transitions = (
        rng.random((len(actions), states, *actions)),
        rng.dirichlet(np.ones(states), (states, *actions)),
    )
    return rewards, transitions, tuple(rng.dirichlet(np.full(n, 3), states) for n in actions)


def induced(rewards, transitions, policy):
    """The chain and each state's mean rewards, by enumeration."""
    chain, mean = np.zeros((len(transitions),) * 2), np.zeros((len(transitions), len(rewards)))
    for cell in np.ndindex(transitions.shape[:-1]):
        chance = np.prod([x[cell[0], action] for x, action in zip(policy, cell[1:], strict=True)])
        chain[cell[0]] += chance * transitions[cell]
        mean[cell[0]] += chance * np.array([table[cell] for table in rewards])
    return chain, mean


def long_run(chain, initial=None):
    """The limit of the lazy chain, which has the same long run and no period."""
    power = (np.eye(len(chain)) + chain) / 2
    for _ in range(70):
        power = power @ power
        power /= power.sum(1, keepdims=True)
    return power.mean(0) if initial is None else initial @ power


def average_rewards(rewards, transitions, policy, initial=None):
    chain, mean = induced(rewards, transitions, policy)
    return long_run(chain, initial) @ mean


def state_games(rewards, transitions, policy, initial=None):
    games = np.zeros(np.shape(rewards))
    for state, *actions in itertools.product(*map(range, transitions.shape[:-1])):
        changed = [np.array(x) for x in policy]
        for x, action in zip(changed, actions, strict=True):
            x[state] = np.eye(x.shape[1])[action]
        games[(slice(None), state, *actions)] = average_rewards(rewards, transitions, changed, initial)
    return games


def action_payoffs(table, policy, player):
    for axis in reversed(range(len(policy))):
        if axis != player:
            table = np.tensordot(table, policy[axis], (axis, 0))
    return table


def replicator_path(payoffs, start, ts):
    """SciPy's DOP853 in log coordinates, as an array (time, all players' actions)."""
    cuts = np.cumsum([len(x) for x in start])[:-1]

    def field(_, z):
        policy = [softmax(part) for part in np.split(z, cuts)]
        opponents = policy * 2 if len(policy) == 1 else policy
        growth = [action_payoffs(np.asarray(table), opponents, k) for k, table in enumerate(payoffs)]
        return np.concatenate([f - x @ f for f, x in zip(growth, policy, strict=True)])

    z = solve_ivp(field, (ts[0], ts[-1]), np.log(np.concatenate(start)), "DOP853", ts, rtol=1e-13, atol=1e-13).y.T
    return np.concatenate([softmax(part, -1) for part in np.split(z, cuts, -1)], -1)


def finite_differences(function, point, step=1e-6):
    point = np.asarray(point, float)
    moves = step * np.eye(point.size).reshape(-1, *point.shape)
    slopes = [(np.asarray(function(point + move)) - np.asarray(function(point - move))) / (2 * step) for move in moves]
    return np.moveaxis(np.array(slopes), 0, -1).reshape(np.shape(slopes[0]) + point.shape)


def leading_exponent(first, second, loss, intensity, steps):
    """Of experience-weighted attraction from the uniform policy, after a fifth of the steps."""
    u, v, growth = np.zeros(len(first)), np.zeros(len(first.T)), 0.0
    du, dv = np.cos(np.arange(len(u))), np.sin(np.arange(len(v)))
    for step in range(steps):
        x, y = softmax(u), softmax(v)
        dx, dy = x * (du - x @ du), y * (dv - y @ dv)
        u, v = (1 - loss) * u + intensity * first @ y, (1 - loss) * v + intensity * x @ second
        du, dv = (1 - loss) * du + intensity * first @ dy, (1 - loss) * dv + intensity * dx @ second
        du, dv = du - du.mean(), dv - dv.mean()
        length = np.sqrt(du @ du + dv @ dv)
        du, dv, growth = du / length, dv / length, growth + np.log(length) * (step >= steps // 5)
    return growth / (steps - steps // 5)
