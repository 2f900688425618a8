"""How far each of the four models lies from the mean of real automata."""

import jax
import numpy as np
from common import options, panels, save

import jaxmal as jm
from jaxmal import dynamics

quick = options(__doc__).quick
game, rate = jm.games.two_state_prisoners_dilemma(), 1e-2 if quick else 1e-4
start, ts = jm.random_policy(game, jax.random.key(0), 2 if quick else 8), np.linspace(0, 100, 101)
runs = jm.simulate(
    jm.learners.Automata(rate),
    game,
    start,
    round(100 / rate),
    key=jax.random.key(1),
    runs=32,
    save_every=round(1 / rate),
)
real = np.mean(runs.policy, 1)

# Models that ignore how often a state is visited get a clock slowed by the number of states.
models = {
    "MeanField(Automata)": (dynamics.MeanField(jm.learners.Automata(1.0)), ts),
    "StateCoupledReplicator": (dynamics.StateCoupledReplicator(), ts),
    "StateGameReplicator": (dynamics.StateGameReplicator(), ts / game.num_states),
    "PiecewiseReplicator": (dynamics.PiecewiseReplicator(), ts / game.num_states),
}
gaps = {
    name: abs(np.array(jm.solve(model, game, start, times).policy) - real).max((0, 2, 3, 4))
    for name, (model, times) in models.items()
}
print(f"{'Largest gap along a path':28}median   worst")
for name in sorted(gaps, key=lambda name: np.median(gaps[name])):
    print(f"{name:28}{np.median(gaps[name]):6.3f}  {gaps[name].max():6.3f}")

(ax,) = panels(1, width=6.4, height=2.8)
for name, own in gaps.items():
    ax.semilogx(own, [name] * len(own), "o", color=jm.plot.COLOURS[0], alpha=0.6)
ax.set(xlabel="largest gap from the mean of real automata, for each start", ylim=(3.5, -0.5))
save("rank_models")
