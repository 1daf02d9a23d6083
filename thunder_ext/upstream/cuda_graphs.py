"""Fitting one function's CUDA graph transform to the lines that thunder_ext adds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from thunder.core import prims
from thunder.core.compile_data import get_compile_data
from thunder.core.proxies import ProxyTag
from thunder.transforms.cudagraph import CUDAGraphRunner, CUDAGraphTransform

from . import replaying
from .proxies import Proxy
from .steps import step_of
from .traces import TraceCtx, is_backward_trace, is_delete


def take_over_transforms() -> None:
    """While compiling. What a subclass does in a way of its own is left to it."""
    for transform in get_compile_data().transforms:
        if isinstance(transform, CUDAGraphTransform) and not hasattr(transform, "_is_taken_over"):
            transform._is_taken_over = True
            _leave_out_python(transform)
            if (
                type(transform).transform_trace_post_optimization
                is CUDAGraphTransform.transform_trace_post_optimization
            ):
                transform.transform_trace_post_optimization = _for_any_backward(transform)
            if type(runner := transform.cuda_graph_runner) is CUDAGraphRunner:
                runner.call_cuda_graph = replaying.caller(runner)


def _leave_out_python(transform: Any) -> None:
    can_fuse, generate = transform.can_fuse, transform.generate_fused_trace
    outside: set[int] = set()

    def generate_around(trace: TraceCtx, **kwargs: Any) -> TraceCtx:
        outside.clear()
        is_outside = False
        for line in trace.bound_symbols:
            # In the next graph, the `del` after such a line would make inputs of its values.
            if is_outside := getattr(step_of(line), "needs_python", False) or (is_outside and is_delete(line)):
                outside.add(id(line))
        return generate(trace, **kwargs)

    transform.can_fuse = lambda line: can_fuse(line) and id(line) not in outside
    transform.generate_fused_trace = generate_around


def _for_any_backward(transform: Any) -> Callable[..., TraceCtx]:
    """Thunder looks for the saved tensors on the tenth line, where they are only if nothing else is saved."""
    stock = transform.transform_trace_post_optimization

    def with_graphs(trace: TraceCtx, **kwargs: Any) -> TraceCtx:
        if not is_backward_trace(trace):
            return stock(trace, **kwargs)
        stay_in_place, transform.outputs_from_forward = transform.outputs_from_forward, None
        for stays, tensor in zip(stay_in_place, _saved_tensors(trace)):
            if stays:
                tensor.tags.add(ProxyTag.STATIC_MEMORY_LOCATION)
        return transform.generate_fused_trace(trace, **kwargs)

    return with_graphs


def _saved_tensors(backward: TraceCtx) -> Sequence[Proxy]:
    unpacked = {line.args[0].name: line.output for line in backward.bound_symbols if line.sym is prims.unpack_sequence}
    return unpacked.get(unpacked["saved_for_backward"][0].name, ()) if "saved_for_backward" in unpacked else ()
