"""Time finite populations and α-rank beside EGTtools, OpenSpiel, Numba and NumPy. Arguments select rows.

The first two have no wheels for Python 3.15. Set PEER_PYTHON to an older Python that has `egttools` and `open_spiel`.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from numba_kernels import fermi
from timing import print_comparisons

import jaxmal as jm
from jaxmal.populations import Fermi, WrightFisher

KEY, SIZE, SELECTION, MUTATION = jax.random.key(0), 120, 1.0, 0.01


def payoffs_of(*shape):
    return np.random.default_rng(0).random(shape)


def sampled(actions, runs, steps):
    game, start = jm.PopulationGame(payoffs_of(actions, actions)), (np.full(actions, 1 / actions),)
    process = Fermi(SIZE, SELECTION, MUTATION)
    return lambda: jm.simulate(process, game, start, steps, key=KEY, runs=runs, save_every=steps).policy[0][:, -1]


def sampled_beside_numba(actions, runs=512, steps=20_000):
    ours, seeds = sampled(actions, runs, steps), np.arange(runs, dtype=np.uint64) << np.uint64(40)
    inputs = payoffs_of(actions, actions), np.full(actions, SIZE / actions), seeds, steps, SELECTION, MUTATION
    theirs = functools.partial(fermi(actions), *inputs)
    assert (abs(np.mean(ours(), 0) - theirs().mean(0)) < 6 * theirs().std(0) / runs**0.5).all()
    return ours, theirs, "a two-thread Numba loop", 1


def generations_beside_numpy(size, runs=512, steps=1000):
    payoffs, rng = payoffs_of(3, 3), np.random.default_rng(0)
    process, game = WrightFisher(size, SELECTION, MUTATION), jm.PopulationGame(payoffs)

    def ours():
        return jm.simulate(process, game, ([1 / 3] * 3,), steps, key=KEY, runs=runs, save_every=steps).policy[0][:, -1]

    def theirs():
        counts = np.full((runs, 3), size // 3)
        for _ in range(steps):
            weights = counts * np.exp(SELECTION * (counts @ payoffs.T - np.diagonal(payoffs)) / (size - 1))
            parents = weights / weights.sum(1, keepdims=True)
            counts = rng.multinomial(size, (1 - MUTATION) * parents + MUTATION / 2 * (1 - parents))
        return counts / size

    assert (abs(np.mean(ours(), 0) - theirs().mean(0)) < 6 * theirs().std(0) / runs**0.5).all()
    return ours, theirs, "NumPy, over all runs at once", 1


def peer(*task):
    """Its seconds, and its result."""
    command = [os.environ.get("PEER_PYTHON", sys.executable), Path(__file__).with_name("population_peers.py")]
    task = json.dumps(task, default=np.ndarray.tolist)
    return json.loads(subprocess.run(command, input=task, stdout=subprocess.PIPE, text=True, check=True).stdout)


def sampled_beside_egttools(runs=512, steps=20_000, looped=10**6):
    """Its time is for fewer steps on one core, scaled up to all of them on two."""
    seconds = peer("sampled", payoffs_of(3, 3), SIZE, SELECTION, MUTATION, looped)[0]
    return sampled(3, runs, steps), seconds, "EGTtools", runs * steps / looped / 2


def agreeing(ours, name, *task):
    seconds, result = peer(*task)
    # EGTtools takes small chances of fixation for 0.
    np.testing.assert_allclose(np.ravel(ours()), result, atol=1e-4 if name == "EGTtools" else 1e-9)
    return ours, seconds, name, 1


def rare_mutations():
    game, selections = jm.PopulationGame(payoffs := payoffs_of(8, 8)), np.geomspace(1e-3, 1, 100)
    task = "rare_mutations", payoffs, 100, selections
    return agreeing(lambda: jm.long_run(Fermi(100, selections), game).shares, "EGTtools", *task)


def alpha_rank(actions):
    game = jm.NormalFormGame(payoffs := payoffs_of(2, actions, actions))
    return agreeing(lambda: jm.alpha_rank(game, 0.1, 50).mass, "OpenSpiel", "alpha_rank", payoffs, 0.1, 50)


jax.config.update("jax_enable_x64", True)
print_comparisons(
    {
        "`Fermi`, 3 actions, 10⁷ steps in all": sampled_beside_egttools,
        "the same": lambda: sampled_beside_numba(3),
        "the same, 8 actions": lambda: sampled_beside_numba(8),
        "`WrightFisher`, 120 members, 512 runs": lambda: generations_beside_numpy(120),
        "`WrightFisher`, 120,000 members, 512 runs": lambda: generations_beside_numpy(120_000),
        "rare mutations, 8 actions, 100 selections": rare_mutations,
        "α-rank, 10×10": lambda: alpha_rank(10),
        "α-rank, 30×30": lambda: alpha_rank(30),
    }
)
