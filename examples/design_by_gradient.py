"""The smallest change of rewards that makes automata cooperate in the two-state prisoner's dilemma."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import options, panels, save

import jaxmal as jm

quick = options(__doc__).quick
ORIGINAL, HORIZON, GOAL = jm.games.two_state_prisoners_dilemma(), 100, 0.95
STARTS = tuple(np.array([[[p, 1 - p]] * 2 for p in side]) for side in ([0.45, 0.5], [0.55, 0.7]))


def game_of(rewards):
    return jm.MarkovGame((rewards, jnp.swapaxes(rewards, 1, 2)), ORIGINAL.transitions)


def loss(rewards):
    """Log-odds keep a useful gradient even where the learners defect for sure."""
    model = jm.dynamics.MeanField(jm.learners.Automata(1.0))
    ends = jnp.array(jm.solve(model, game_of(rewards), STARTS, [0, HORIZON], rtol=1e-5, atol=1e-5).final.policy)
    shortfall = jax.nn.relu(np.log(GOAL / (1 - GOAL)) - jnp.log(ends[..., 0] / ends[..., 1]))
    return ((rewards - ORIGINAL.rewards[0]) ** 2).sum() + (shortfall**2).mean()


steps = 40 if quick else 600
optimiser = optax.adam(optax.cosine_decay_schedule(0.05, steps), b2=0.9)


@jax.jit
def improve(rewards, state):
    updates, state = optimiser.update(jax.grad(loss)(rewards), state)
    return jnp.clip(rewards + updates, 0, 1), state


rewards, state = ORIGINAL.rewards[0], optimiser.init(ORIGINAL.rewards[0])
for _ in range(steps):
    rewards, state = improve(rewards, state)

change = np.asarray(rewards - ORIGINAL.rewards[0])
print(f"The change has length {np.linalg.norm(change):.3f}. For the row player, by state:\n{change.round(3)}")
(ax,) = panels(1, width=5.6)
for name, game in (("Before", game_of(ORIGINAL.rewards[0])), ("After", game_of(rewards))):
    runs = jm.simulate(
        jm.learners.Automata(1e-3), game, STARTS, 1000 * HORIZON, key=jax.random.key(0), runs=50, save_every=1000
    )
    print(f"{name}: real automata cooperate with probability {np.mean([x[..., 0] for x in runs.final.policy]):.3f}")
    ax.plot(runs.ts, np.mean([x[..., 0] for x in runs.policy], (0, 1, 2, 4)), label=f"{name.lower()} the change")
ax.set(xlabel="step", ylabel="mean probability of cooperating", ylim=(0, 1))
ax.legend(frameon=False)
save("design_by_gradient")
