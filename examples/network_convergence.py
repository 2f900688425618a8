"""Where Boltzmann Q-learning stops converging, over exploration and the number of players, on two kinds of network."""

import jax
import numpy as np
import xarray
from common import options, panels, save

import jaxmal as jm

quick = options(__doc__).quick
SIZES = [3, 8, 20] if quick else range(3, 31, 3)
TEMPERATURES = [0.1, 0.7, 5.0] if quick else np.linspace(0.1, 5, 50)
# Rock, paper, scissors, in which a loss costs more than a win earns.
WIN, LOSS = 1.0, -2.0
PAYOFFS = jm.games.rock_paper_scissors(WIN, LOSS).payoffs[0]
NETWORKS = {
    "ring": lambda n: np.column_stack([np.arange(n), np.roll(np.arange(n), 1)]),
    "complete graph": lambda n: np.column_stack(np.triu_indices(n, 1)),
}


def unrest(game):
    """The largest change of a probability, late in a run."""

    def of(temperature, key):
        ts = np.append(0, np.linspace(400, 420, 21))
        path = jm.solve(jm.dynamics.BoltzmannQ(temperature), game, jm.random_policy(game, key), ts, rtol=1e-7)
        return path.policy[0][1:].ptp(0).max()

    return jm.sweep(of, {"temperature": TEMPERATURES}, key=jax.random.key(0)).value


for ax, (name, edges) in zip(panels(2), NETWORKS.items(), strict=True):
    games = [jm.NetworkGame(edges(n), PAYOFFS) for n in SIZES]
    found = xarray.concat(map(unrest, games), xarray.DataArray(list(SIZES), dims="players"))
    # The uniform policy is stable above this temperature, which is proportional to each player's neighbours.
    critical = xarray.DataArray([game.max_degree * -(WIN + LOSS) / 6 for game in games], [found.players])
    agree = (found < 0.01) == (found.temperature > critical)
    print(f"On a {name}: {int(agree.sum())} of {agree.size} runs converge or not as the linear theory says.")
    jm.plot.heat_map(found.rename("late change of a probability"), ax=ax, vmin=0, vmax=1)
    ax.plot(SIZES, critical, color="white", linestyle="--", scaley=False)
    ax.set(title=name, ylabel="temperature (exploration)")
save("network_convergence")
