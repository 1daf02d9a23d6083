"""The only layer that uses private names of torch, Thunder and nvFuser."""

from . import versions

try:
    from . import (
        compilation,
        cuda_graphs,
        fakes,
        interpreter,
        library,
        lookup,
        modules,
        nvfuser,
        overhead,
        proxies,
        steps,
        traces,
    )
except (ImportError, AttributeError) as error:
    if (problem := versions.problem()) is None:
        raise
    raise ImportError(problem) from error

__all__ = [
    "compilation",
    "cuda_graphs",
    "fakes",
    "interpreter",
    "library",
    "lookup",
    "modules",
    "nvfuser",
    "overhead",
    "proxies",
    "steps",
    "traces",
    "versions",
]
