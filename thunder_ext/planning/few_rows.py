"""A linear on few rows only has to read its weight. As a sum, it shares a kernel with what follows it."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import torch
from torch.nn import functional

from ..ir.graph import ELEMENTWISE
from ..partition import barriers
from ..upstream import nvfuser, steps, traces
from ..upstream.nvfuser_types import FusionDefinition, NvValue, ValueMap
from ..upstream.proxies import TensorProxy, TensorSpec
from ..upstream.steps import BoundSymbol, Opaque, Step
from ..upstream.traces import TraceCtx, ltorch
from .call import call_of
from .draft import fusing_executor
from .memory import Place

_NAME = "linear_as_a_sum"
_MOST_ROWS = 1
# A smaller weight does not pay for compiling a kernel, and on a larger one cuBLAS's is as fast.
_WEIGHTS = range(2**18, 2**26 + 1)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# nvFuser's names, and Thunder's.
_KEEPING_PLACES = ELEMENTWISE | {"set", "define_scalar", "broadcast_in_dim", "convert_element_type", "shallow_copy"}


def with_sums(trace: TraceCtx, inputs: Mapping[str, Place]) -> TraceCtx:
    """While compiling a trace that has no backward. `inputs` has the place of each of its tensors, by name."""
    executor = fusing_executor()
    rest = [_as_a_sum(line, inputs, executor) or line for line in trace.bound_symbols] if executor else []
    if not any(map(is_a_sum, rest)):
        return trace
    lines: list[BoundSymbol] = []
    while rest:
        if is_a_sum(rest[0]):
            kernel = _kernel_from(rest, executor)
            lines += [barriers.boundary(), *kernel, barriers.boundary()]
            rest = [line for line in rest if not any(line is own for own in kernel)]
        else:
            lines.append(rest.pop(0))
    barriers.respect_barriers()
    return traces.with_lines(trace, lines, "Linears on few rows made sums by thunder_ext")


def is_a_sum(line: BoundSymbol) -> bool:
    return line.sym is steps.helper_symbol(_NAME)


def _as_a_sum(line: BoundSymbol, inputs: Mapping[str, Place], executor: nvfuser.FusionExecutor) -> BoundSymbol | None:
    if line.sym is not ltorch.linear or line.kwargs or line.args[1].name not in inputs:
        return None
    x, weight, *bias = map(TensorSpec.of, given := [arg for arg in line.args if arg is not None])
    if len(weight.shape) != 2 or not all(type(size) is int for size in (*x.shape, *weight.shape)):
        return None
    is_plain = x.dtype in _FLOATS and all(spec.shape == weight.shape[:1] for spec in bias)
    is_worth_it = 0 < math.prod(x.shape[:-1]) <= _MOST_ROWS and math.prod(weight.shape) in _WEIGHTS
    if not (is_plain and is_worth_it and inputs[given[1].name].layout.is_contiguous):
        return None
    _claim()
    summing = Opaque(_NAME, functional.linear, line.output).bind(*given, output=line.output)
    return traces.located_at(line, summing) if executor.can_execute(summing) else None


@functools.cache
def _claim() -> None:
    def is_on_a_gpu(x: TensorProxy, *others: TensorProxy, step: Step) -> bool:
        return TensorSpec.of(x).device.type == "cuda"

    nvfuser.claim(steps.helper_symbol(_NAME), _translate, is_on_a_gpu)


def _translate(
    x: TensorProxy, weight: TensorProxy, *bias: TensorProxy, step: Step, fd: FusionDefinition, lc_to_nv_map: ValueMap
) -> NvValue:
    spec, (count, width) = TensorSpec.of(x), TensorSpec.of(weight).shape
    outer, last = [*range(len(spec.shape) - 1)], len(spec.shape)

    def spread(proxy: TensorProxy, shape: Sequence[int], dims: Sequence[int]) -> NvValue:
        wide = fd.ops.cast(nvfuser.getnv(proxy, fd, lc_to_nv_map), nvfuser.lcdtype_to_nvdtype(torch.float32))
        return fd.ops.broadcast_in_dim(wide, [*shape], [*dims])

    whole = [*spec.shape[:-1], count, width]
    # nvFuser schedules two sums together only if they read the very same tensor, over all their dimensions.
    shared = vars(fd).setdefault("inputs_of_sums", {})
    if (x.name, count) not in shared:
        shared[x.name, count] = spread(x, whole, [*outer, last])
    total = fd.ops.sum(fd.ops.mul(shared[x.name, count], spread(weight, whole, [last - 1, last])), [last])
    for vector in bias:
        total = fd.ops.add(total, spread(vector, whole[:-1], [last - 1]))
    return fd.ops.cast(total, nvfuser.lcdtype_to_nvdtype(spec.dtype))


def _kernel_from(lines: Sequence[BoundSymbol], executor: nvfuser.FusionExecutor) -> list[BoundSymbol]:
    """The first line, the sums that share its input, and what acts on their results element by element."""
    kernel, x = [lines[0]], lines[0].args[0]
    made, not_yet = {lines[0].output.name: TensorSpec.of(lines[0].output)}, set[str]()
    for line in lines[1:]:
        if steps.stays_in_order(line):
            break
        read = {proxy.name for proxy in line.flat_proxy_args}
        if is_a_sum(line):
            belongs = line.args[0].name == x.name
        else:
            sources = [made[name] for name in read & made.keys()]
            belongs = bool(sources) and _is_an_epilogue(line, sources[0]) and executor.can_fuse(line)
        if belongs and read.isdisjoint(not_yet):
            kernel.append(line)
            made |= {output.name: TensorSpec.of(output) for output in traces.tensor_outputs(line)}
        else:
            not_yet.update(proxy.name for proxy in line.flat_proxy_outs)
    return kernel


def _is_an_epilogue(line: BoundSymbol, source: TensorSpec) -> bool:
    """What widens a result is left to the next kernel, since a norm begins so."""
    outputs = [*map(TensorSpec.of, traces.tensor_outputs(line))]
    fits = all(spec.shape == source.shape and spec.dtype.itemsize <= source.dtype.itemsize for spec in outputs)
    if (call := call_of(line)) is not None:
        names = ["unfused"] if call.lowered is None else [node.op for node in call.lowered.graph.needed()]
    else:
        names = [inner.sym.name for inner in traces.primitives(line)]
    return bool(outputs) and fits and _KEEPING_PLACES.issuperset(names)
