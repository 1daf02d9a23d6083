"""An activation between two products would be a kernel of its own. cuBLASLt applies it as the first product ends."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from ..lowering.builtins import RELU
from ..runtime.products import ActivatedLinear
from ..upstream import compilation, cublas, nvfuser, traces
from ..upstream.proxies import TensorSpec
from ..upstream.steps import BoundSymbol, Opaque
from ..upstream.traces import TraceCtx, ltorch
from .products import ACTIVATED_LINEAR, is_of_matrices


def with_epilogues(trace: TraceCtx) -> TraceCtx:
    """While compiling a trace that has no backward."""
    executor = next(filter(nvfuser.is_nvfuser, compilation.executors()), None)
    readers: dict[str, list[BoundSymbol]] = collections.defaultdict(list)
    for line in trace.bound_symbols:
        for proxy in traces.unique(line.flat_proxy_args):
            readers[proxy.name].append(line)
    lines: list[BoundSymbol] = []
    taken: set[int] = set()
    for line in trace.bound_symbols:
        if executor is not None and _is_a_direct_linear(line, executor) and len(readers[line.output.name]) == 1:
            (after,) = readers[line.output.name]
            activation = _activation_of(after)
            if activation and executor.can_fuse(after) and _fuse_with_nothing(readers[after.output.name]):
                lines.append(_as_one_line(line, after, activation))
                taken.add(id(after))
                continue
        if id(line) not in taken:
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


def _fuse_with_nothing(readers: Sequence[BoundSymbol]) -> bool:
    return all(line.sym is ltorch.linear or traces.is_return(line) for line in readers)


def _as_one_line(linear: BoundSymbol, after: BoundSymbol, activation: cublas.Activation) -> BoundSymbol:
    step = Opaque(ACTIVATED_LINEAR, ActivatedLinear(activation).run, after.output)
    step.stands_for = linear, after
    return traces.located_at(linear, step.bind(*(arg for arg in linear.args if arg is not None), output=after.output))
