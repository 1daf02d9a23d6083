"""How Python becomes a trace. Dynamo reads it, and `jit` hands the functions of `thunder.jit` over to that."""
