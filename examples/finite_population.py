"""Cooperation in a finite population that repeats the prisoner's dilemma: defectors, cooperators and tit for tat."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from common import options, save

import jaxmal as jm
from jaxmal.populations import Fermi

size, steps = (20, 10**5) if options(__doc__).quick else (100, 10**7)
# Payoffs per round. Tit for tat loses the first round to a defector, and pays a little for its memory.
game = jm.PopulationGame([[3, 0, 3], [5, 1, 1.4], [2.9, 0.8, 2.9]], action_names=["All C", "All D", "TFT"])
process = Fermi(size, selection=0.5, mutation=0.01)

exact = jm.long_run(process, game)
print(exact)
runs = jm.simulate(process, game, ([1, 0, 0],), steps, key=jax.random.key(0), runs=32, save_every=steps, record=True)
print(f"Sampled runs differ from that by at most {abs(runs.frequencies.mean((0, 1)) - exact.shares).max():.3f}.")

figure = plt.figure(figsize=(15, 4.2), layout="constrained")
jm.plot.invasions(process, game, ax=figure.add_subplot(131, title="Rare mutations"))
middle = jm.plot.long_run(exact, ax=figure.add_subplot(132, projection="ternary"))
jm.plot.streamlines(jm.dynamics.MeanField(process), game, ax=middle, density=0.7)
ranks = jm.alpha_rank(game, np.geomspace(1e-3, 10, 60), size)
jm.plot.alpha_rank(ranks, ax=figure.add_subplot(133, title="α-rank"))
save("finite_population")
