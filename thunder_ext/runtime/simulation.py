"""`thunder.jit` with nvFuser's executor taking CPU tensors, and torch evaluating its definitions."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import thunder

from ..upstream import compilation, nvfuser, simulating
from ..upstream.passes import Executor
from .region import take_over

T = TypeVar("T")


def with_executor(executors: Sequence[Executor] | None, replacement: Executor) -> list[Executor]:
    """The executors, by default Thunder's, with `replacement` as their nvFuser."""
    listed = thunder.get_default_executors() if executors is None else executors
    return [*(ex for ex in listed if ex != "nvfuser" and not nvfuser.is_nvfuser(ex)), replacement]


def simulated_executors(executors: Sequence[Executor] | None, *, only_plans: bool = False) -> list[Executor]:
    return with_executor(executors, simulating.simulated_executor(take_over, only_plans=only_plans))


def simulating_jit(
    fn: Callable[..., T], *, executors: Sequence[Executor] | None = None, **options: object
) -> Callable[..., T]:
    # Thunder would otherwise ask the GPU for its generator's state.
    jitted = thunder.jit(fn, executors=simulated_executors(executors), **{"disable_replace_uniform": True, **options})
    compilation.around_compilation(jitted, _compiling)
    return jitted


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    try:
        with simulating.no_host_scalars():
            yield
    except NotImplementedError as error:
        # Thunder names no more of a custom op than its namespace.
        if (found := re.search(r"Trying to call function torch\._ops\.(\w+)", str(error))) is None:
            raise
        raise NotImplementedError(
            f"An op of the namespace {found[1]}:: is called, and is not registered. Call thunder_ext.register on it, "
            "or pass executors=thunder_ext.Plugin().executors(). `plugins=` is for thunder.compile only."
        ) from error
