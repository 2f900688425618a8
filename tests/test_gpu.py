"""A GPU gives what the CPU gives. Run them with `pytest -m gpu -n 0`."""

import jax
import numpy as np
import pytest
import truth
from truth import KEY, close

import jaxmal as jm
from jaxmal.backend import machine

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")]

REWARDS, TRANSITIONS, _ = truth.random_arrays(0, (2, 6), 3)
STARTS = tuple(np.random.default_rng(0).dirichlet(np.ones(count), (200, 3)) for count in (2, 6))
LEARNER = jm.learners.Automata(0.01)
JOBS = {
    "smooth": lambda game, start: jm.solve(jm.dynamics.StateCoupledReplicator(), game, start, [0, 10]),
    "piecewise": lambda game, start: jm.solve(jm.dynamics.PiecewiseReplicator(), game, start, [0, 10]),
    "iterate": lambda game, start: jm.iterate(jm.dynamics.MeanField(LEARNER), game, start, 100, save_every=100),
    "simulate": lambda game, start: jm.simulate(LEARNER, game, start, 100, key=KEY, save_every=100),
}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-7), (False, 1e-3)])
def test_gpu_matches_cpu(name, x64, tolerance):
    def run(start):
        return np.asarray(JOBS[name](jm.MarkovGame(REWARDS, TRANSITIONS), start).policy[1])

    with jax.enable_x64(x64):
        batched, alone = run(STARTS), run([x[0] for x in STARTS])
        with jax.default_device(jax.devices("cpu")[0]):
            assert machine.on_cpu()
            expected = run(STARTS)
    # Rounding can flip a sampled choice, so a few runs may part.
    assert np.quantile(abs(batched - expected).max((1, 2, 3)), 0.98) < tolerance
    close(alone, expected[0], tolerance)
