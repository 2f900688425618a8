"""Cells, boundaries and switches in a game of three players and five states."""

import jax
import numpy as np
from common import options, panels, save

import jaxmal as jm

quick = options(__doc__).quick
states, rng = 2 if quick else 5, np.random.default_rng(1)
game = jm.MarkovGame(
    rng.random((3, states, 2, 2, 2)), rng.dirichlet(np.full(states, 0.2), (states, 2, 2, 2)), action_names=["L", "R"]
)

print(cells := jm.cells(game, 0))
print(jm.cell_boundaries(game, 0, points=64))
start = jm.random_policy(game, jax.random.key(0))
if not quick:
    print(f"The start is {jm.nearest_boundary(game, 0, start).distance:.4f} from a boundary of state 0.")

path = jm.solve(jm.dynamics.PiecewiseReplicator(), game, start, np.linspace(0, 300, 301))
print(
    f"Its path switches {path.switches.count} times; its last regret is {jm.regret(game, path.final.policy).max():.2g}."
)
# The slices go through a policy that lies in one of the small cells.
base = [x[min(3, len(cells) - 1)] for x in cells.witness]
for state, ax in enumerate(panels(min(states - 1, 2), width=6.2), 1):
    jm.plot.square(game, (0, "L"), (1, "L"), state=state, ax=ax)
    jm.plot.cell_map(game, 0, base=base, ax=ax).set_title(f"The cells of state 0, over state {state}")
save("many_states")
