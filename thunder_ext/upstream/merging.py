"""Thunder's merging of equal lines, used only where it leaves a trace that can run.

Having repeated a line in several regions, Thunder merges it with an equal one in the first, and renames its later
readers too. They may then read a value that no region returns.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from . import nvfuser

if TYPE_CHECKING:
    from thunder.core.symbol import BoundSymbol
    from thunder.core.trace import TraceCtx
    from thunder.extend import Executor


def with_checked_merging(executor: Executor) -> Executor:
    """A copy of nvFuser's executor, for one compilation. Any other executor as it is."""
    if not (nvfuser.is_nvfuser(executor) and hasattr(executor, "cse")):
        return executor
    own = copy.copy(executor)
    own.cse = functools.partial(_merged, executor.cse)
    return own


def _merged(merge: Callable[[TraceCtx], TraceCtx], trace: TraceCtx) -> TraceCtx:
    merged = merge(trace)
    return merged if _unknown_names(merged.bound_symbols) <= _unknown_names(trace.bound_symbols) else trace


def _unknown_names(lines: Sequence[BoundSymbol]) -> set[str]:
    """Those that are read before any line has made them."""
    made: set[str] = set()
    unknown: set[str] = set()
    for line in lines:
        given, results = ({proxy.name for proxy in side} for side in (line.flat_proxy_args, line.flat_proxy_outs))
        unknown |= given - made
        if line.sym.is_fusion:
            inside = {proxy.name for inner in line.subsymbols for proxy in inner.flat_proxy_outs}
            unknown |= (_unknown_names(line.subsymbols) | (results - inside)) - given
        made |= results
    return unknown
