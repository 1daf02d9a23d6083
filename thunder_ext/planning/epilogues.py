"""An activation between two products would be a kernel of its own. cuBLASLt applies it as the first product ends."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from ..lowering.builtins import RELU
from ..runtime.products import ActivatedLinear
from ..upstream import cublas, nvfuser, traces
from ..upstream.proxies import TensorSpec
from ..upstream.steps import BoundSymbol, Opaque
from ..upstream.traces import TraceCtx, ltorch
from .draft import fusing_executor
from .products import ACTIVATED_LINEAR, is_of_matrices


def with_epilogues(trace: TraceCtx) -> TraceCtx:
    """While compiling a trace that has no backward."""
    if (executor := fusing_executor()) is None:
        return trace
    readers: dict[str, list[BoundSymbol]] = collections.defaultdict(list)
    for line in trace.bound_symbols:
        for proxy in traces.unique(line.flat_proxy_args):
            readers[proxy.name].append(line)
    lines: list[BoundSymbol] = []
    taken: set[int] = set()
    for line in trace.bound_symbols:
        rest = _epilogue_of(line, readers) if _is_a_direct_linear(line, executor) else []
        if rest and executor.can_fuse(rest[0]):
            lines.append(_as_one_line(line, rest))
            taken.update(map(id, rest))
        elif id(line) not in taken:
            lines.append(line)
    return traces.with_lines(trace, lines, "Activations made epilogues by thunder_ext") if taken else trace


def _is_a_direct_linear(line: BoundSymbol, executor: nvfuser.FusionExecutor) -> bool:
    if line.sym is not ltorch.linear or line.kwargs or not is_of_matrices(*line.args):
        return False
    return TensorSpec.of(line.output).dtype in cublas.DTYPES and not executor.can_fuse(line)


def _activation_of(line: BoundSymbol) -> cublas.Activation | None:
    """cuBLASLt has only the GELU with a tanh."""
    if line.sym is ltorch.gelu and line.kwargs.get("approximate") == "tanh":
        return cublas.Activation.GELU
    return cublas.Activation.RELU if line.sym is RELU else None


def _epilogue_of(linear: BoundSymbol, readers: Mapping[str, Sequence[BoundSymbol]]) -> list[BoundSymbol]:
    """Its only reader and the copies of that one's result, if these have nothing after them to fuse with."""
    rest = [*readers[linear.output.name]]
    if len(rest) != 1 or _activation_of(rest[0]) is None:
        return []
    while len(later := readers[rest[-1].output.name]) == 1 and _only_copies(later[0]):
        rest += later
    return rest if all(line.sym is ltorch.linear or traces.is_return(line) for line in later) else []


def _only_copies(line: BoundSymbol) -> bool:
    """As a dropout that is off does, and what is left of a write in place."""
    names = [inner.sym.name for inner in traces.primitives(line)]
    return line.sym in (ltorch.clone, ltorch.dropout) and names in (["clone"], ["shallow_copy"])


def _as_one_line(linear: BoundSymbol, rest: Sequence[BoundSymbol]) -> BoundSymbol:
    activation = _activation_of(rest[0])
    assert activation is not None
    step = Opaque(ACTIVATED_LINEAR, ActivatedLinear(activation).run, result := rest[-1].output)
    step.stands_for = linear, *rest
    return traces.located_at(linear, step.bind(*(arg for arg in linear.args if arg is not None), output=result))
