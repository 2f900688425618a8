"""A user's copy of each kind of built-in rule, in the user's own words, gets the same answers from every analysis."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from truth import KEY, close

import jaxmal as jm
from jaxmal import dynamics, learners
from jaxmal.dynamics import MeanField


class Replicator(dynamics.Dynamics):
    def init(self, start):
        return 1.0 * start

    def velocity(self, x, f, legal):
        return x * (f - x @ f)


class Entropic(dynamics.Selection):
    heat: float

    def fitness(self, x, f, log_x):
        return f / self.heat - log_x


class Logit(dynamics.Dynamics):
    heat: float

    def velocity(self, x, f, legal):
        return jax.nn.softmax(f / self.heat) - x


class Projection(dynamics.Dynamics):
    continuous = True
    velocity, policy, settle = dynamics.Projection.velocity, dynamics.Projection.policy, dynamics.Projection.settle


class Cross(learners.Learner):
    alpha: float

    def update(self, x, transition):
        return self.alpha * transition.reward * (transition.chosen - x)


class Attractions(learners.Learner):
    """Experience-weighted attraction, which is Hedge if nothing is forgotten, and Sarsa otherwise."""

    forgetting: float
    intensity: float

    def init(self, start):
        return jnp.log(start) / self.intensity

    def policy(self, attractions, legal):
        return jax.nn.softmax(self.intensity * attractions)

    def update(self, attractions, transition):
        return transition.payoffs - self.forgetting * attractions


class Reinforce(learners.Learner):
    alpha: float

    def init(self, start):
        return {"logits": jnp.log(start), "value": jnp.zeros(())}

    def policy(self, memory, legal):
        return jax.nn.softmax(memory["logits"])

    def update(self, memory, transition):
        step = self.alpha * (transition.reward - memory["value"])
        return {"logits": step * (transition.chosen - jax.nn.softmax(memory["logits"])), "value": step}


class SoftQ(learners.Learner):
    alpha: float
    gamma: float
    spread: float
    keeps_q = True

    def policy(self, q, legal):
        return jax.nn.softmax(q / self.spread)

    def update(self, q, transition):
        return self.alpha * transition.chosen * (transition.reward + self.gamma * transition.next_memory.max() - q)


class GreedyQ(SoftQ):
    switches = True

    def policy(self, q, legal):
        return self.spread / len(q) + (1 - self.spread) * (q == q.max()) / (q == q.max()).sum()


class Stubborn(learners.Learner):
    learns = False

    def update(self, x, transition):
        return 0 * x


# Each takes a parameter from 0.1 to 0.4.
PAIRS = {
    "replicator": lambda _: (dynamics.Replicator(), Replicator()),
    "selection": lambda p: (dynamics.BoltzmannQ(p / 3), Entropic(p / 3)),
    "revision": lambda p: (dynamics.Logit(p / 3), Logit(p / 3)),
    "automata": lambda p: (MeanField(learners.Automata(p)), MeanField(Cross(p))),
    "logits": lambda p: (MeanField(learners.Hedge(p)), MeanField(Attractions(0.0, p))),
    "forgetful logits": lambda p: (dynamics.Sarsa(p, p / 3), MeanField(Attractions(p, 3.0))),
    "soft Q": lambda p: (
        MeanField(learners.QLearning(0.1, learners.Boltzmann(p / 3), discount=0.5)),
        MeanField(SoftQ(0.1, 0.5, p / 3)),
    ),
    "greedy Q": lambda p: (
        MeanField(learners.QLearning(0.1, learners.EpsilonGreedy(p), discount=0.5), resolution=1e-2),
        MeanField(GreedyQ(0.1, 0.5, p), resolution=1e-2),
    ),
}
GAME = jm.NormalFormGame(([[1.0, 0.0], [0.6, 0.5]], [[0.9, 0.5], [0.1, 0.6]]))


def as_start(model, policy):
    return tuple(jm.QValues(1 + x / 2) for x in policy) if model.keeps_q else policy


def in_order(points, *columns):
    order = np.lexsort(np.hstack(points).round(4).T)
    return [np.hstack(points)[order], *(column[order] for column in columns)]


@pytest.mark.parametrize("kind", PAIRS)
def test_rest_points_and_their_branches(kind):
    def answers(which):
        found = jm.rest_points(model := PAIRS[kind](0.2)[which], GAME, discrete=False)
        finite = np.isfinite(found.eigenvalues).all(-1)
        policy, values = in_order([x[finite] for x in found.policy], np.sort(found.eigenvalues.real[finite]))
        branches = jm.continuation(lambda p: (PAIRS[kind](p)[which], GAME), (0.1, 0.4), discrete=False)
        root = jm.find_rest_point(model, GAME, as_start(model, (np.array([0.6, 0.4]),) * 2))
        counts = [len(found), len(branches.branches), *np.unique(found.stability, return_counts=True)[1]]
        return counts, policy, values, branches.parameter, jax.tree.leaves(root)

    for own, copy in zip(answers(0), answers(1), strict=True):
        close(copy, own, 1e-6)


@pytest.mark.parametrize("kind", PAIRS)
def test_basins_and_exponents(kind):
    def answers(model):
        starts = as_start(model, jm.random_policy(GAME, KEY, 16))
        found, boundary = (
            jm.basins(model, GAME, starts, discrete=False),
            jm.basin_boundary(model, GAME, starts, points=2, tolerance=1e-4, discrete=False),
        )
        assert len(found.share) == 2 and len(boundary.between)
        exponents = 0 if model.switches else jm.lyapunov_exponents(model, GAME, starts, 3000, discrete=False)
        return found.label, found.attractors, boundary.policy, exponents

    for own, copy in zip(*map(answers, PAIRS[kind](0.2)), strict=True):
        close(copy, own, 1e-3)


def test_a_root_on_a_face_is_a_valid_start():
    root = jm.find_rest_point(Replicator(), GAME, ([0.99, 0.01],) * 2)
    close(jm.vector_field(Replicator(), GAME, root), 0, 1e-15)


def test_logits_among_other_memory_and_in_a_map():
    start = [0.3, 0.7], [0.6, 0.4]
    own, copy = MeanField(learners.SoftmaxPolicyGradient(0.1)), MeanField(Reinforce(0.1))
    close(*(jm.lyapunov_exponents(model, GAME, start, 100) for model in (copy, own)), 1e-3)
    own, copy = PAIRS["forgetful logits"](np.array([0.1, 0.4]))
    found = jax.jit(lambda model: jm.lyapunov_exponents(model, GAME, start, 2000, discrete=True))(copy)
    close(found, jm.lyapunov_exponents(own, GAME, start, 2000), 1e-8)


def test_a_constant_that_moves_the_logits_is_a_mode():
    class Bandit(Attractions):
        def update(self, attractions, transition):
            return self.forgetting * transition.chosen * (transition.reward - attractions)

    start = np.array([0.3, 0.7]), np.array([0.6, 0.4])
    own = MeanField(learners.QLearning(0.1, learners.Boltzmann(1.0)))
    expected = jm.lyapunov_exponents(own, GAME, [jm.QValues(np.log(x)) for x in start], 5000)
    close(jm.lyapunov_exponents(MeanField(Bandit(0.1, 1.0)), GAME, start, 5000), expected, 1e-5)


@pytest.mark.parametrize("model", [dynamics.Projection(), Projection(), PAIRS["greedy Q"](0.1)[1]])
def test_a_field_that_jumps_has_no_exponents(model):
    with pytest.raises(ValueError, match="jumps"):
        jm.lyapunov_exponents(model, GAME, as_start(model, jm.uniform_policy(GAME)))


def test_a_projection_and_a_player_who_does_not_learn():
    own, copy = (jm.rest_points(model, GAME) for model in (dynamics.Projection(), Projection()))
    close(copy.policy, own.policy, 1e-12)
    base = [0.5, 0.5], [0.9, 0.1]
    own, copy = (jm.rest_points((Logit(0.1), rule), GAME, base=base) for rule in (learners.Fixed(), Stubborn()))
    close(copy.policy, own.policy, 1e-12)
    assert len(own) == 1


def test_sampled_learners_get_the_same_horizon():
    own, copy = (model.learner for model in PAIRS["greedy Q"](0.2))
    starts = as_start(own, jm.random_policy(GAME, KEY, 64))
    np.testing.assert_array_equal(jm.basins(copy, GAME, starts).label, jm.basins(own, GAME, starts).label)


def test_a_projection_in_the_other_analyses():
    starts = jm.random_policy(GAME, KEY, 16)

    def answers(model):
        def problem(shift):
            return model, jm.NormalFormGame((GAME.payoffs[0] + shift * np.eye(2), GAME.payoffs[1]))

        found, branches = jm.basins(model, GAME, starts), jm.continuation(problem, (0, 0.2), interior=True).branches
        boundary = jm.basin_boundary(model, GAME, starts, points=2, tolerance=1e-4)
        assert len(found.share) == 2 and len(branches) == 1 and len(boundary.between)
        return found.label, boundary.policy, branches[0].policy, jm.find_rest_point(model, GAME, ([0.6, 0.4],) * 2)

    for own, copy in zip(answers(dynamics.Projection()), answers(Projection()), strict=True):
        close(copy, own, 1e-6)
