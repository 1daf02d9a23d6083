"""Thunder's passes, driven without its interpreter, and the functions that come of them."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import thunder
import torch
from thunder.common import CompileData, CompileStats
from thunder.core import prims
from thunder.core.codeutils import SigInfo
from thunder.core.compile_data import compile_data_and_stats, get_compile_data
from thunder.core.langctxs import Languages, langctx
from thunder.core.trace import TraceCtx, tracectx
from thunder.core.transform_common import dce, unwrap_return_value
from thunder.executors import passes
from thunder.transforms.autodiff import grad_transform_on_trace, split_into_forward_and_backward

from . import origins
from .proxies import Proxy
from .traces import callable_of, piece, tensor_outputs, unique

T = TypeVar("T")


def compiling(executors: Sequence[Any], options: dict[str, Any], fn: Callable[[], T]) -> T:
    """`fn()` in a compilation of its own, as Thunder's symbols and passes expect one."""

    @thunder._with_cache_info_ctx
    def run() -> T:
        thunder._get_cache_info().update(
            default_dtype=torch.get_default_dtype(), default_device=torch.get_default_device()
        )
        listed = (origins.CARRIER, *executors)
        data = CompileData(fn=fn, executors_list=listed, compile_options=options, disable_preprocessing=True)
        with compile_data_and_stats(data, CompileStats()), langctx(Languages.TORCH):
            return fn()

    return contextvars.Context().run(run)


def set_grad_enabled(enabled: bool) -> None:
    """For the lines that are traced from now on."""
    get_compile_data().is_grad_enabled = enabled


@contextlib.contextmanager
def new_trace(name: str = "computation") -> Iterator[TraceCtx]:
    with tracectx(trace := TraceCtx()):
        trace._siginfo, trace.args, trace.kwargs = SigInfo(name), (), {}
        yield trace


def take_arguments(trace: TraceCtx, arguments: Sequence[Proxy]) -> None:
    trace.args, trace._siginfo.args = tuple(arguments), [(proxy.name, None) for proxy in arguments]
    for proxy in arguments:
        prims.unpack_trivial(proxy, name=proxy.name)


def give_results(trace: TraceCtx, results: Sequence[Proxy]) -> None:
    prims.python_return({"output": tuple(results), "flat_args": list(trace.args)})


def before_autodiff(trace: TraceCtx, transform: Any) -> TraceCtx:
    """The trace after one of the user's transforms. Dynamo does what a prologue and an epilogue would."""
    around = []
    for name in ("prologue", "epilogue"):
        with new_trace(name) as empty:
            prims.python_return(())
        around.append(empty)
    executors = get_compile_data().executors_list
    return transform.transform_traces_pre_prologue(around[0], trace, around[1], executors_list=executors)[1]


def differentiated(trace: TraceCtx) -> TraceCtx:
    """The forward and the backward as one trace."""
    return grad_transform_on_trace(dce(trace))


def fused(trace: TraceCtx) -> TraceCtx:
    """With each line given to an executor."""
    return passes.transform_for_execution(trace, get_compile_data().executors_list)


def split(joint: TraceCtx) -> tuple[TraceCtx, TraceCtx | None]:
    forward, backward = split_into_forward_and_backward(joint)
    return forward, None if backward is None else passes.del_last_used(backward, clear_mutable_collections=True)


def after_fusion(trace: TraceCtx, transform: Any) -> TraceCtx:
    return transform.transform_trace_post_optimization(trace, executors_list=get_compile_data().executors_list)


def origins_that_fail(trace: TraceCtx) -> set[int]:
    """The numbers of the ops with a line that cannot be differentiated, or run, in a trace of its own."""
    failing = set()
    for line in trace.bound_symbols:
        if (origin := origins.origin_of(line)) is not None and "step" not in line.kwargs:
            inputs = unique(line.flat_proxy_args)
            returned = {"output": tuple(tensor_outputs(line)), "flat_args": inputs}
            alone = piece([line, prims.python_return.bind(returned, output=None)], inputs, None)
            try:
                fused(differentiated(alone))
            except Exception:
                failing.add(origin.number)
    return failing


def gradient_sources(joint: TraceCtx) -> list[frozenset[int]]:
    """For each argument, the positions of the results whose gradients go into its own."""
    returned = joint.bound_symbols[-1].args[0]
    sources: dict[str, frozenset[int]] = {}
    for line in joint.bound_symbols[:-1]:
        if line.sym is prims.get_grad:
            found = frozenset(n for n, y in enumerate(returned["fw_flat_out"]) if y.name == line.args[0].name)
        else:
            found = frozenset().union(*(sources.get(proxy.name, ()) for proxy in line.flat_proxy_args))
        sources.update((proxy.name, found) for proxy in line.flat_proxy_outs)
    return [frozenset() if grad is None else sources.get(grad.name, frozenset()) for grad in returned["output"]]


@dataclass(frozen=True, eq=False)
class Functions:
    """Both have to run with autograd and autocast off."""

    # From the arguments to the results; with a backward, to (results, saved tensors, other saved values).
    forward: Callable[..., Any]
    # From ([saved tensors, other saved values], the results' gradients) to the arguments'. It empties the lists.
    backward: Callable[..., Any] | None
    # The positions of the results whose gradients it reads.
    taken: frozenset[int] = frozenset()


def functions_of(forward: TraceCtx, backward: TraceCtx | None) -> Functions:
    if backward is None:
        return Functions(callable_of(unwrap_return_value(forward)), None)
    stock = callable_of(forward)

    def run(*args: Any) -> Any:
        returned, saved = stock(*args)
        return returned["output"], *saved

    taken = frozenset(n for n, grad in enumerate(backward.args[1]) if grad is not None)
    return Functions(run, callable_of(backward), taken)
