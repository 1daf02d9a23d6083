"""The only layer that uses private names of torch, Thunder and nvFuser."""

from . import versions

try:
    from . import compilation, fakes, interpreter, library, nvfuser, passes, proxies, steps, traces
except (ImportError, AttributeError) as error:
    if (problem := versions.problem()) is None:
        raise
    raise ImportError(problem) from error

__all__ = [
    "compilation",
    "fakes",
    "interpreter",
    "library",
    "nvfuser",
    "passes",
    "proxies",
    "steps",
    "traces",
    "versions",
]
