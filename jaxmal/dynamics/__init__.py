"""Deterministic models, for `solve`, `iterate` and `vector_field`."""

from jaxmal.dynamics.base import Dynamics, Selection
from jaxmal.dynamics.mean_field import MeanField
from jaxmal.dynamics.piecewise import PiecewiseReplicator
from jaxmal.dynamics.reinforcement import ActorCritic, BoltzmannQ, LenientBoltzmannQ, PolicyGradient, Sarsa
from jaxmal.dynamics.replicator import DiscreteReplicator, Replicator, StateCoupledReplicator, StateGameReplicator
from jaxmal.dynamics.revision import BestResponse, BrownVonNeumannNash, Logit, Projection, ReplicatorMutator, Smith

__all__ = [
    "BestResponse",
    "DiscreteReplicator",
    "ActorCritic",
    "BoltzmannQ",
    "BrownVonNeumannNash",
    "Dynamics",
    "LenientBoltzmannQ",
    "Logit",
    "MeanField",
    "PiecewiseReplicator",
    "PolicyGradient",
    "Projection",
    "Replicator",
    "ReplicatorMutator",
    "Sarsa",
    "Selection",
    "Smith",
    "StateCoupledReplicator",
    "StateGameReplicator",
]
