"""Galla and Farmer's (2013) map of chaos, over the loss of memory and the correlation of payoffs in 50×50 games."""

import jax
import numpy as np
from common import options, panels, save

import jaxmal as jm

quick = options(__doc__).quick
size, games, steps = (3, 2, 10_000) if quick else (16, 8, 20_000)
INTENSITY = 0.07


def leading_exponent(memory_loss, correlation, seed):
    game = jm.games.correlated_gaussian(jax.random.key(seed), 50, correlation)
    # Experience-weighted attraction: x′ ∝ x^(1 − α) exp(β f).
    model = jm.dynamics.Sarsa(memory_loss, temperature=memory_loss / INTENSITY)
    return {"exponent": jm.lyapunov_exponents(model, game, jm.uniform_policy(game), steps, count=1)[0]}


axes = {
    "memory_loss": np.linspace(0.001, 0.016, size),
    "correlation": np.linspace(-1, 0, size),
    "seed": np.arange(games),
}
exponent = jm.sweep(leading_exponent, axes)["exponent"].rename(memory_loss="memory loss α", correlation="correlation Γ")
# A cycle's exponent is 0, to within the error of a finite run.
chaotic = (exponent > 5 / steps).mean("seed")
print(f"Most games are chaotic at {int((chaotic > 0.5).sum())} of {chaotic.size} settings.")

left, right = panels(2)
mean = exponent.mean("seed").rename("leading exponent per step")
jm.plot.heat_map(mean, ax=left, cmap="RdBu_r", vmin=-abs(mean).max(), vmax=abs(mean).max())
jm.plot.heat_map(chaotic.rename("share of games that are chaotic"), ax=right, vmin=0, vmax=1)
save("chaos_map")
