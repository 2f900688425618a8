"""Turns the jaxpr of one run into LLVM IR for a batch, with a run in each SIMD lane."""
