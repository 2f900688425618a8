"""Time one task of EGTtools or OpenSpiel, and print its seconds and its result as JSON. It does not need jaxmal."""

import json
import sys
import timeit

import egttools
import numpy as np
from open_spiel.python.egt import alpharank


def sampled(payoffs, size, selection, mutation, steps):
    game = egttools.games.Matrix2PlayerGameHolder(len(payoffs), np.array(payoffs))
    evolver = egttools.numerical.PairwiseComparisonNumerical(size, game, 10**5)
    return evolver.evolve(steps, selection, mutation, np.full(len(payoffs), size // len(payoffs), np.uint64))


def rare_mutations(payoffs, size, selections):
    game = egttools.games.Matrix2PlayerGameHolder(len(payoffs), np.array(payoffs))
    evolver = egttools.analytical.PairwiseComparison(size, game)
    chains = [evolver.calculate_transition_and_fixation_matrix_sml(each)[0] for each in selections]
    return [egttools.utils.calculate_stationary_distribution(chain.T) for chain in chains]


def alpha_rank(payoffs, selection, size):
    return alpharank.compute(list(np.array(payoffs)), m=size, alpha=selection)[2]


name, *arguments = json.load(sys.stdin)
result = np.ravel(globals()[name](*arguments)).tolist()
print(json.dumps([min(timeit.repeat(lambda: globals()[name](*arguments), number=1, repeat=2)), result]))
