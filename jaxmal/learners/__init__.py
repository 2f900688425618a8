"""Sampled learning rules, for `simulate` and `dynamics.MeanField`."""

from jaxmal.learners.automata import Automata
from jaxmal.learners.base import Fixed, Learner, Transition
from jaxmal.learners.batched import Batched
from jaxmal.learners.exploration import Boltzmann, EpsilonGreedy, Exploration
from jaxmal.learners.full_information import FictitiousPlay, Hedge, OptimisticHedge, RegretMatching
from jaxmal.learners.policy_search import SoftmaxPolicyGradient, WoLFPHC
from jaxmal.learners.propensities import ExperienceWeightedAttraction, RothErev
from jaxmal.learners.q_learning import ExpectedSarsa, FrequencyAdjustedQ, LenientQ, QLearning
from jaxmal.learners.rule import Assign
from jaxmal.learners.schedules import ExponentialDecay, LinearDecay, PowerDecay

__all__ = [
    "Assign",
    "Automata",
    "Batched",
    "ExperienceWeightedAttraction",
    "OptimisticHedge",
    "RothErev",
    "Boltzmann",
    "EpsilonGreedy",
    "ExpectedSarsa",
    "Exploration",
    "ExponentialDecay",
    "FictitiousPlay",
    "Fixed",
    "FrequencyAdjustedQ",
    "Hedge",
    "Learner",
    "LenientQ",
    "LinearDecay",
    "PowerDecay",
    "QLearning",
    "RegretMatching",
    "SoftmaxPolicyGradient",
    "Transition",
    "WoLFPHC",
]
