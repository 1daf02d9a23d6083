"""Keeping matrix products from cutting regions that could be one."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from ..ir.program import LARGE
from ..runtime.products import InputGradient, Linear, WeightGradient
from ..upstream import nvfuser, passes, sizes, steps, traces
from ..upstream.proxies import TensorProxy, TensorSpec
from ..upstream.steps import BoundSymbol, Opaque
from ..upstream.traces import TraceCtx, ltorch
from .call import call_of

_INPUT_GRADIENT, _WEIGHT_GRADIENT = "linear_input_gradient", "linear_weight_gradient"
DIRECT_LINEAR, ACTIVATED_LINEAR = "direct_linear", "linear_with_activation"


def side_by_side(lines: Sequence[BoundSymbol], *, is_patient: bool) -> list[BoundSymbol]:
    """Linears that share their input come in a row, so that what follows them can fuse. So do their gradients.

    The gradients of a large norm and its rope take nvFuser seconds as one. A linear parts them, unless `is_patient`.
    """
    result: list[BoundSymbol] = []
    for line in lines:
        if line.sym is ltorch.linear:
            result.insert(_place_of(line, result, is_patient or is_small(line)), line)
        else:
            result.append(line)
    return result


def forwards_side_by_side(trace: TraceCtx) -> TraceCtx:
    """Once any gradients have their order. Kernels for any size would keep a norm and its rope apart anyway."""
    if sizes.being_traced() is not None:
        return trace
    lines = side_by_side(trace.bound_symbols, is_patient=True)
    is_changed = any(new is not old for new, old in zip(lines, trace.bound_symbols))
    return traces.with_lines(trace, lines, "Linears of one input put side by side") if is_changed else trace


def is_small(line: BoundSymbol) -> bool:
    shapes = [TensorSpec.of(proxy).shape for proxy in traces.tensor_outputs(line)]
    return all(all(type(size) is int for size in shape) and math.prod(shape) < LARGE for shape in shapes)


def _reduces(line: BoundSymbol) -> bool:
    call = call_of(line)
    return not nvfuser.is_cheap(line) if call is None else call.lowered is not None and call.lowered.is_costly


def _place_of(linear: BoundSymbol, earlier: Sequence[BoundSymbol], may_pass_norms: bool) -> int:
    operands = {proxy.name for proxy in linear.flat_proxy_args}
    for place in reversed(range(len(earlier))):
        line = earlier[place]
        if steps.stays_in_order(line) or any(proxy.name in operands for proxy in line.flat_proxy_outs):
            break
        if line.sym is ltorch.linear and line.flat_proxy_args[0].name == linear.flat_proxy_args[0].name:
            return place + 1
        if not may_pass_norms and _reduces(line):
            break
    return len(earlier)


def summed_by_products(joint: TraceCtx) -> TraceCtx:
    """Where linears share their input, each adds its part of that one's gradient to the parts before it."""
    readers = collections.Counter(proxy.name for line in joint.bound_symbols for proxy in line.flat_proxy_args)
    parts: dict[str, BoundSymbol] = {}
    lines: list[BoundSymbol] = []
    for line in joint.bound_symbols:
        if line.sym is ltorch.add and all(getattr(arg, "name", None) in parts for arg in line.args):
            total, last = line.args[0], parts[line.args[1].name]
            if len(last.args) == 2 and line.kwargs.get("alpha") in (None, 1):
                lines = [other for other in lines if other is not last]
                step = Opaque(_INPUT_GRADIENT, InputGradient().run, line.output)
                line = last.from_bsym(args=(*last.args, total), kwargs={"step": step}, output=line.output)
        if line.sym.name == _INPUT_GRADIENT and readers[line.output.name] == 1:
            parts[line.output.name] = line
        lines.append(line)
    is_changed = len(lines) < len(joint.bound_symbols)
    return traces.with_lines(joint, lines, "Gradients summed by their products") if is_changed else joint


def is_weight_gradient(line: BoundSymbol) -> bool:
    return bool(line.sym.name == _WEIGHT_GRADIENT)


def is_direct(line: BoundSymbol) -> bool:
    return line.sym in map(steps.helper_symbol, (DIRECT_LINEAR, ACTIVATED_LINEAR, _INPUT_GRADIENT, _WEIGHT_GRADIENT))


def with_direct_linears(trace: TraceCtx) -> TraceCtx:
    """A finished trace as it is to run. Its readers are shown torch's own linear."""

    def direct(line: BoundSymbol) -> BoundSymbol:
        if not traces.is_torchs_linear(line) or line.kwargs or not is_of_matrices(*line.args):
            return line
        step = Opaque(DIRECT_LINEAR, Linear().run, line.output)
        return step.bind(*(arg for arg in line.args if arg is not None), output=line.output)

    return traces.with_lines(trace, [*map(direct, trace.bound_symbols)], "Linears made by cuBLASLt")


def _differentiate(x: TensorProxy, weight: TensorProxy, bias: TensorProxy | None = None) -> TensorProxy:
    """Thunder's own rule flattens the gradient once for each product, and a region then writes both copies."""
    result = ltorch.linear(x, weight, bias)
    grad = steps.get_grad(result)
    if bias is not None:
        steps.put_grad(bias, ltorch.sum(grad, tuple(range(grad.ndim - 1))))
    steps.put_grad(x, Opaque(_INPUT_GRADIENT, InputGradient().run, x).emit(grad, weight))
    steps.put_grad(weight, Opaque(_WEIGHT_GRADIENT, WeightGradient().run, weight).emit(grad, x))
    return result


def is_of_matrices(x: TensorProxy, weight: TensorProxy, bias: TensorProxy | None = None) -> bool:
    return x.ndim >= 2 and weight.ndim == 2 and (bias is None or tuple(bias.shape) == tuple(weight.shape[:1]))


LINEAR_GRADIENTS = passes.GradientRule("thunder_ext.linear", ltorch.linear, is_of_matrices, _differentiate)
