"""Runs any JAX function over a batch, as one native function or else under `jax.vmap`. It knows nothing of games."""

from jaxmal.backend.batching import as_arrays, run_batch
from jaxmal.backend.failures import with_failure
from jaxmal.backend.paths import needs_static_loops
from jaxmal.backend.programs import Job, Mode, before

__all__ = ["Job", "Mode", "as_arrays", "before", "needs_static_loops", "run_batch", "with_failure"]
