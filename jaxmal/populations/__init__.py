"""Finite populations, whose members each keep to one action."""

from jaxmal.populations.processes import Fermi, Moran, WrightFisher

__all__ = ["Fermi", "Moran", "WrightFisher"]
