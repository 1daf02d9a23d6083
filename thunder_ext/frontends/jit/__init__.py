"""`thunder.jit` as a way into the pipeline."""
