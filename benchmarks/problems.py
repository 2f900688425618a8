"""The five standard jobs: their arrays, and each as a call of jaxmal and in plain JAX."""

import dataclasses
from collections.abc import Callable

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import jaxmal as jm

TS = np.linspace(0, 50, 101)
STEPS, Q_RATE, EPSILON, AUTOMATA_RATE = 4000, 0.1, 0.2, 0.01
ODES, LEARNING = ("replicator", "state-coupled"), ("q-model", "q-learners", "automata")


@dataclasses.dataclass
class Problem:
    """Two players. Rewards are `[player, state, a, b]`, and starts `[run, player, state, action]`."""

    name: str
    rewards: np.ndarray
    transitions: np.ndarray
    starts: np.ndarray

    @classmethod
    def random(cls, name, actions=2, states=2, runs=None, seed=0):
        rng, dtype = np.random.default_rng(seed), np.float64 if name in ODES else np.float32
        states = states if name in ("state-coupled", "automata") else 1
        runs = runs or (32768 // (actions * states**2) if name in ODES else 8192 // min(states, 2))
        shape = (runs, 2, states)
        starts = rng.random((*shape, actions)) if name.startswith("q-") else rng.dirichlet(np.ones(actions), shape)
        rewards, transitions = (
            rng.random((2, states, actions, actions)),
            rng.dirichlet(np.ones(states), (states, actions, actions)),
        )
        if name == "replicator" and actions == 2:
            rewards = np.array(jm.games.no_pure_equilibrium().payoffs)[:, None] / 4  # Its paths never settle.
        return cls(name, *(array.astype(dtype) for array in (rewards, transitions, starts)))

    def in_jaxmal(self, ts=TS, dtype=np.float64) -> Callable:
        """A function of the tolerance that returns each player's paths, or Q-values."""
        stateless = self.name not in ("state-coupled", "automata")
        game = jm.NormalFormGame(self.rewards[:, 0]) if stateless else jm.MarkovGame(self.rewards, self.transitions)
        start = [jnp.asarray(self.starts[:, k, 0] if stateless else self.starts[:, k]) for k in range(2)]
        if self.name in ODES:
            model = jm.dynamics.Replicator() if stateless else jm.dynamics.StateCoupledReplicator()
            return lambda tolerance: jm.solve(model, game, start, ts, rtol=tolerance, atol=tolerance).policy
        options = {"steps": STEPS, "save_every": STEPS, "dtype": dtype}
        if self.name == "automata":
            return lambda _: (
                jm.simulate(jm.learners.Automata(AUTOMATA_RATE), game, start, key=jax.random.key(0), **options).policy
            )
        learner, start = jm.learners.QLearning(Q_RATE, jm.learners.EpsilonGreedy(EPSILON)), list(map(jm.QValues, start))
        if self.name == "q-model":
            return lambda _: jm.iterate(jm.dynamics.MeanField(learner), game, start, **options).q
        return lambda _: jm.simulate(learner, game, start, key=jax.random.key(0), **options).q

    def field(self, xp, z):
        """The ODE in probabilities, for NumPy or JAX, on one flat `[player, state, action]` vector."""
        x, y = xp.split(z, 2)
        if self.name == "replicator":
            f, g = y @ self.rewards[0, 0].T, x @ self.rewards[1, 0]
        else:
            x, y = x.reshape(self.starts.shape[2:]), y.reshape(self.starts.shape[2:])
            states, rewards, joint = (
                len(self.transitions),
                np.moveaxis(self.rewards, 0, -1),
                x[..., None] * y[..., None, :],
            )
            fundamental = xp.linalg.inv(
                xp.eye(states) - xp.einsum("...sab,sabj->...sj", joint, self.transitions) + 1 / states
            )
            visits, mean = fundamental.mean(-2), xp.einsum("...sab,sabk->...sk", joint, rewards)
            bias = fundamental @ mean
            level = bias + visits[..., None, :] @ mean
            excess = rewards + xp.einsum("sabj,...jk->...sabk", self.transitions, bias) - level[..., None, None, :]
            returns = (visits + xp.diagonal(fundamental, 0, -2, -1))[..., None, None] - xp.einsum(
                "sabj,...js->...sab", self.transitions, fundamental
            )
            games = excess * (visits[..., None, None] ** 2 / returns)[..., None]
            f, g = (games[..., 0] * y[..., None, :]).sum(-1), (games[..., 1] * x[..., None]).sum(-2)
        return xp.concatenate([(p * (u - (p * u).sum(-1, keepdims=True))).ravel() for p, u in ((x, f), (y, g))])

    def in_plain_jax(self, ts=TS) -> Callable:
        """`vmap` over diffrax or `scan`. The result is `[run, time, player, state, action]`."""
        starts, keys = jnp.asarray(self.starts), jax.random.split(jax.random.key(1), len(self.starts))

        def solved(start, _key, tolerance):
            controller, term = (
                diffrax.PIDController(tolerance, tolerance / 100),
                diffrax.ODETerm(lambda _t, z, _: self.field(jnp, z)),
            )
            return diffrax.diffeqsolve(
                term,
                diffrax.Tsit5(),
                0,
                ts[-1],
                None,
                start.ravel(),
                saveat=diffrax.SaveAt(ts=ts),
                stepsize_controller=controller,
            ).ys

        one = solved if self.name in ODES else self._automata if self.name == "automata" else self._q_learning
        batched = jax.jit(jax.vmap(one, (0, 0, None)))
        return lambda tolerance: batched(starts, keys, tolerance)

    def _q_learning(self, start, key, _):
        rewards, actions = jnp.asarray(self.rewards[:, 0]), start.shape[-1]

        def step(q, index):
            x = EPSILON / actions + (1 - EPSILON) * jax.nn.one_hot(q.argmax(-1), actions)
            if self.name == "q-model":
                return q + Q_RATE * x * (jnp.stack([rewards[0] @ x[1], x[0] @ rewards[1]]) - q), None
            a, b = joint = _drawn(x, jax.random.uniform(jax.random.fold_in(key, index), (2,)))
            return q + Q_RATE * jax.nn.one_hot(joint, actions) * (rewards[:, a, b, None] - q), None

        return jax.lax.scan(step, start[:, 0], jnp.arange(STEPS))[0][None, :, None]

    def _automata(self, start, key, _):
        rewards, transitions, (_, states, actions) = (
            jnp.asarray(self.rewards),
            jnp.asarray(self.transitions),
            start.shape,
        )

        def step(carry, index):
            x, taken, since, visited, s = carry
            uniforms = jax.random.uniform(jax.random.fold_in(key, index), (3,))
            size = AUTOMATA_RATE * (visited[s] >= 0) * since[:, s, None] / (index - visited[s])
            row = x[:, s] + size * (jax.nn.one_hot(taken[:, s], actions) - x[:, s])
            a, b = joint = _drawn(row, uniforms[:2])
            since = since.at[:, s].set(0) + rewards[:, s, a, b, None]
            return (
                x.at[:, s].set(row),
                taken.at[:, s].set(joint),
                since,
                visited.at[s].set(index),
                _drawn(transitions[s, a, b], uniforms[2]),
            ), None

        first = jax.random.randint(jax.random.fold_in(key, STEPS), (), 0, states)
        return jax.lax.scan(
            step,
            (start, jnp.zeros((2, states), int), jnp.zeros((2, states)), jnp.full(states, -1), first),
            jnp.arange(STEPS),
        )[0][0][None]

    def as_array(self, result):
        """Any contender's result as `[run, time, player, state, action]`."""
        result = np.stack(result, 2) if isinstance(result, tuple) else np.asarray(result)
        return result.reshape(len(result), -1, *self.starts.shape[1:])


def _drawn(chances, uniforms):
    return (chances.cumsum(-1)[..., :-1] < uniforms[..., None]).sum(-1)
