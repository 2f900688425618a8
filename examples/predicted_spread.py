"""How far Q-learners stray from their mean field, and how noise keeps them circling around a stable point."""

import jax
import numpy as np
from common import options, panels, save
from scipy.signal import welch

import jaxmal as jm

runs, steps = (200, 2**13) if options(__doc__).quick else (2000, 2**15)
game, learner = jm.games.matching_pennies(), jm.learners.QLearning(0.002, jm.learners.Boltzmann(0.25))
start = jm.QValues([0.3, 0.0]), jm.QValues([0.0, 0.0])

real = jm.simulate(learner, game, start, steps, key=jax.random.key(0), runs=runs, save_every=32)
predicted = jm.fluctuations(learner, game, start, real.ts)
q = np.asarray(real.q[0][..., 0])
print(f"At the end a Q-value has the spread {q[:, -1].std():.3f}; the prediction is {predicted.std[0][-1, 0]:.3f}.")

left, right = panels(2, width=6)
jm.plot.q_values(predicted, real, ax=left).set_xlim(0, 6000)
cycles, power = welch(q[:, q.shape[1] // 4 :], 1 / 32, nperseg=q.shape[1] // 2, detrend=False)
frequencies = 2 * np.pi * cycles[1:-1]
# Welch's estimate adds the negative frequencies to the positive ones.
right.loglog(frequencies, power.mean(0)[1:-1] / 2, ".", color=jm.plot.COLOURS[0], label="learners")
spectrum = jm.stationary_fluctuations(learner, game, start).spectrum(frequencies)[0][:, 0]
right.loglog(frequencies, spectrum, color="black", label="predicted")
right.set(xlabel="angular frequency, per step", ylabel="power of Q(heads)", xlim=(None, 0.03))
right.legend(frameon=False)
save("predicted_spread")
