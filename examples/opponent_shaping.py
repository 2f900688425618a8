"""Learning with opponent-learning awareness (Foerster et al., 2018), through the gradient of `values`."""

import jax
import jax.numpy as jnp
from common import options, panels, save

import jaxmal as jm

pairs = 16 if options(__doc__).quick else 200
game = jm.with_memory(jm.NormalFormGame.symmetric([[-1, -3], [0, -2]]), 1, discount=0.96)


def returns(logits):
    """Of both players, from a random state. The logits are those of cooperating, by player and state."""
    return jm.values(game, [jnp.stack([p, 1 - p], -1) for p in jax.nn.sigmoid(logits)]).mean(0)


def step(logits, foresight):
    def shaped(logits, player):
        # A player climbs what it would earn after its opponent's own step of learning.
        theirs = jax.grad(lambda logits: returns(logits)[1 - player])(logits).at[player].set(0)
        return returns(logits + foresight * theirs)[player]

    return logits + 0.3 * jnp.stack([jax.grad(shaped)(logits, player)[player] for player in (0, 1)])


@jax.jit
def learn(logits, foresight):
    return 0.04 * returns(jax.lax.fori_loop(0, 500, lambda _, logits: step(logits, foresight), logits)).mean()


starts = jax.random.normal(jax.random.key(0), (pairs, 2, 4))
(ax,) = panels(1, width=5.6)
for name, foresight in ("Naive", 0.0), ("Aware", 3.0):
    rewards = jax.vmap(learn, (0, None))(starts, foresight)
    print(f"{name} learners earn {rewards.mean():.2f} a step, where cooperation pays -1 and defection -2.")
    ax.hist(rewards, jnp.linspace(-2.025, -0.975, 22), label=f"{name.lower()} learners", alpha=0.8)
ax.set(xlabel="reward per step (−2: defection, −1: cooperation)", ylabel="pairs of learners")
ax.legend(frameon=False)
save("opponent_shaping")
