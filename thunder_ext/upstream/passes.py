"""Thunder's passes, driven without its interpreter, and the functions that come of them."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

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
from thunder.extend import OperatorExecutor
from thunder.transforms.autodiff import grad_transform_on_trace, split_into_forward_and_backward

from . import merging, origins, shortcuts, stack
from .proxies import Proxy
from .traces import callable_of, piece, tensor_outputs, unique

if TYPE_CHECKING:
    from thunder.core.symbol import BoundSymbol, Symbol
    from thunder.core.transform_common import Transform


T = TypeVar("T")
Executor: TypeAlias = thunder.extend.Executor


@stack.with_room
def compiling(executors: Sequence[Executor], options: dict[str, object], fn: Callable[[], T]) -> T:
    """`fn()` in a compilation of its own, as Thunder's symbols and passes expect one."""
    shortcuts.install()

    @thunder._with_cache_info_ctx
    def run() -> T:
        thunder._get_cache_info().update(
            default_dtype=torch.get_default_dtype(), default_device=torch.get_default_device()
        )
        listed = (origins.CARRIER, *map(merging.with_checked_merging, executors))
        data = CompileData(fn=fn, executors_list=listed, compile_options=options, disable_preprocessing=True)
        with compile_data_and_stats(data, CompileStats()), langctx(Languages.TORCH):
            return fn()

    return contextvars.Context().run(run)


class GradientRule(OperatorExecutor):
    """In the list of executors, it differentiates one symbol, and leaves running it to the others."""

    def __init__(self, name: str, symbol: Symbol, checker: Callable[..., bool], rule: Callable[..., object]) -> None:
        super().__init__(name)
        self.register_implementation(symbol, symbol, checker=checker, grad_transform=rule)

    def can_execute(self, line: BoundSymbol) -> bool:
        return False

    def can_execute_or_fuse(self, line: BoundSymbol) -> bool:
        return bool(super().can_execute(line))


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


def before_autodiff(trace: TraceCtx, transform: Transform) -> TraceCtx:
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


def after_fusion(trace: TraceCtx, transform: Transform) -> TraceCtx:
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


def forward_function(forward: TraceCtx, *, has_backward: bool) -> Callable[..., object]:
    """From the arguments to the results; with a backward, to (results, saved tensors, other saved values)."""
    if not has_backward:
        return callable_of(unwrap_return_value(forward))
    stock = callable_of(forward)

    def run(*args: torch.Tensor) -> tuple[object, ...]:
        returned, saved = stock(*args)
        return returned["output"], *saved

    return run
