"""Thunder's interpreter as the front end, for the transforms that rewrite its prologue: DDP, FSDP and quantizers."""

from __future__ import annotations

import contextvars
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from ... import treatments
from ...config import check_jit_options
from ...errors import FallbackWarning
from ...ops.invocation import Invocation
from ...ops.operator import OpLike, Target, look_up, overload_for
from ...planning import finishing, pipeline
from ...planning.memory import Place
from ...planning.tracing import trace_call
from ...treatments import Finder
from ...upstream import compilation, fakes, interpreter, jitted, library, repairs
from ...upstream.jitted import Request
from ...upstream.library import OpOverloadPacket
from ...upstream.passes import Executor
from ...upstream.proxies import describe, map_leaves, to_torch
from ...upstream.traces import TraceCtx
from . import guards

T = TypeVar("T")


class _CallsAnOp(BaseException):
    """The interpreter has met a registered op."""


def plugin_among(executors: Sequence[Executor]) -> Executor | None:
    """The executor that a `Plugin` has added, if any."""
    return next((executor for executor in executors if hasattr(executor, "requirement")), None)


def _is_registered(op: Target | OpOverloadPacket) -> bool:
    overloads = [getattr(op, name) for name in op.overloads()] if isinstance(op, library.OpOverloadPacket) else [op]
    return any(treatments.registered(overload) is not None for overload in overloads)


def unless_it_calls_an_op(interpret: Callable[[], T]) -> T | None:
    """What the interpreter returns, or None as soon as it meets a registered op."""
    met = []

    def stop(op: OpLike, /, *args: object, **kwargs: object) -> None:
        met.append(op)
        raise _CallsAnOp

    try:
        with interpreter.catching_ops(lambda op: _is_registered(look_up(op)), stop):
            result = interpret()
    except BaseException:
        # The interpreter wraps what a lookaside raises.
        if not met:
            raise
    return None if met else result


def interpret(request: Request, run_interpreter: Callable[[], T]) -> T:
    plugin = plugin_among(request.executors)
    find = Finder(binds=False) if plugin is None else plugin.find
    memo: dict[Hashable, Invocation] = {}

    def is_ours(op: OpLike) -> bool:
        op = look_up(op)
        if isinstance(op, type):
            return find.knows(op)
        return _is_registered(op) or (plugin is not None and library.is_custom(library.name_of(op)))

    def join() -> None:
        check_jit_options(request.options)
        _tracing.set(compilation.join(PLANNER))

    def trace(op: OpLike, /, *args: object, **kwargs: object) -> object:
        join()
        guards.guard_op_arguments()
        treatment = find(_target_of(op, args, kwargs))
        interpreter.reserve_name(treatment.symbol.name)
        return trace_call(treatment, args, kwargs, compilation.autocast_dtypes(), memo)

    def start() -> None:
        # Also with no custom op, since built-in writes and nvFuser's failures need the planner too.
        join()
        repairs.apply()

    _tracing.set(None)
    with interpreter.catching_ops(is_ours, trace, at_start=None if plugin is None else start):
        result = run_interpreter()
    if _tracing.get() is not None and request.graph_transforms:
        warnings.warn("There are no CUDA graphs beside a transform that changes the module.", FallbackWarning, 1)
        jitted.drop_transforms(request.graph_transforms)
    return result


def _target_of(op: OpLike, args: tuple[object, ...], kwargs: dict[str, object]) -> Target:
    if not isinstance(found := look_up(op), library.OpOverloadPacket):
        return found

    def example(tree: T) -> T:
        return fakes.empty_like_specs(describe(map_leaves(to_torch, tree)))

    with fakes.faking():
        return overload_for(found, example(args), {name: example(value) for name, value in kwargs.items()})


# From the interpreter to the first transform.
_tracing: contextvars.ContextVar[compilation.Tracing | None] = contextvars.ContextVar("tracing", default=None)


class Planner(compilation.Transform):
    def transform_traces_pre_prologue(
        self, prologue: TraceCtx, computation: TraceCtx, epilogue: TraceCtx, **kwargs: object
    ) -> tuple[TraceCtx, TraceCtx, TraceCtx]:
        if (tracing := _tracing.get()) is None:
            return prologue, computation, epilogue
        _tracing.set(None)
        trace = compilation.trace_before_alias_updates()
        real = {name: x for name, x in tracing.real_inputs(trace).items() if fakes.has_plain_storage(x)}
        planned = pipeline.plan(trace, {name: Place.of(tensor) for name, tensor in real.items()})
        return guards.guarded(prologue, trace, tracing, real, writes=planned.has_writes), planned.trace, epilogue

    def transform_trace_post_optimization(self, trace: TraceCtx, **kwargs: object) -> TraceCtx:
        return finishing.finish(trace)


PLANNER = Planner()
