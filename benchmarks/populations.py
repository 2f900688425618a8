"""Time finite populations and α-rank beside EGTtools, OpenSpiel and Numba. Arguments select rows by substring."""

import functools

import egttools
import jax
import numpy as np
from numba_kernels import fermi
from open_spiel.python.egt import alpharank
from timing import print_comparisons

import jaxmal as jm
from jaxmal.populations import Fermi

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


def sampled_beside_egttools(runs=512, steps=20_000, looped=16):
    """Its time is for some of the runs on one core, scaled up to all of them on two."""
    game = egttools.games.Matrix2PlayerGameHolder(3, payoffs_of(3, 3))
    evolver, start = egttools.numerical.PairwiseComparisonNumerical(SIZE, game, 10**5), np.full(3, 40, np.uint64)

    def theirs(_alive=game):
        return [evolver.evolve(steps, SELECTION, MUTATION, start) for _ in range(looped)]

    return sampled(3, runs, steps), theirs, "EGTtools", runs / looped / 2


def rare_mutations():
    payoffs, selections = payoffs_of(8, 8), np.geomspace(1e-3, 1, 100)
    held, game = egttools.games.Matrix2PlayerGameHolder(8, payoffs), jm.PopulationGame(payoffs)
    evolver = egttools.analytical.PairwiseComparison(100, held)

    def ours():
        return jm.long_run(Fermi(100, selections), game).shares

    def theirs(_alive=held):
        chains = [evolver.calculate_transition_and_fixation_matrix_sml(each)[0] for each in selections]
        return [egttools.utils.calculate_stationary_distribution(chain.T) for chain in chains]

    np.testing.assert_allclose(ours(), theirs(), atol=1e-6)
    return ours, theirs, "EGTtools", 1


def alpha_rank(actions, selection=0.1):
    payoffs = payoffs_of(2, actions, actions)
    game = jm.NormalFormGame(payoffs)

    def ours():
        return jm.alpha_rank(game, selection, 50).mass

    def theirs():
        return alpharank.compute(list(payoffs), m=50, alpha=selection)[2]

    np.testing.assert_allclose(np.ravel(ours()), theirs(), atol=1e-9)
    return ours, theirs, "OpenSpiel", 1


jax.config.update("jax_enable_x64", True)
print_comparisons(
    {
        "`Fermi`, 3 actions, 10⁷ steps in all": sampled_beside_egttools,
        "the same": lambda: sampled_beside_numba(3),
        "the same, 8 actions": lambda: sampled_beside_numba(8),
        "rare mutations, 8 actions, 100 selections": rare_mutations,
        "α-rank, 10×10": lambda: alpha_rank(10),
        "α-rank, 30×30": lambda: alpha_rank(30),
    }
)
