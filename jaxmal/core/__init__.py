"""Checks, axes, arrays and jaxpr helpers. They know none of their callers."""
