"""The transform that runs, before all others, on each trace that calls a registered op or is under `Plugin`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import UnsupportedCallError
from ..lowering.lowering import Lowered
from ..lowering.translation import Decline
from ..ops.operator import FunctionOperator
from ..regions import segments, stores
from ..regions.region import in_parts, region_of, take_over
from ..upstream import compilation, cuda_graphs, lookup, nvfuser, proxies, steps, traces
from ..upstream.steps import BoundSymbol
from ..upstream.traces import TraceCtx
from . import guards, writes
from .backward import attach_gradients
from .call import Call, call_of, nvfuser_checker, nvfuser_translator
from .flow import Flow
from .memory import Memory, without_idle_copies
from .required import Requirement
from .rewrite import Rewriter


class Planner(compilation.Transform):
    def transform_traces_pre_prologue(
        self, prologue: TraceCtx, computation: TraceCtx, epilogue: TraceCtx, **kwargs: Any
    ) -> tuple[TraceCtx, TraceCtx, TraceCtx]:
        if (tracing := compilation.take_tracing()) is None:
            return prologue, computation, epilogue
        if compilation.option("plugins", "Only thunder.compile takes plugins."):
            warnings.warn(
                "thunder.jit ignores `plugins`. Pass executors=Plugin().executors(), or use thunder.compile.",
                stacklevel=1,
            )
        trace = compilation.trace_before_alias_updates()
        executor = next(filter(nvfuser.is_nvfuser, compilation.executors()), None)
        trains = compilation.builds_backward() and any(t.requires_grad for t in proxies.tensors(trace.args))
        lines = writes.separate_writes(trace.bound_symbols, trains)
        lines, asked_layouts = without_idle_copies(lines, tracing.real_inputs(trace)) if trains else (lines, False)
        calls = [(line, call) for line in lines if (call := call_of(line)) is not None]
        for line in tracing.call_lines:
            _judge(line, executor, tracing.memo)
        if trains and any(map(traces.has_own_backward, lines)):
            _refuse_hidden_effects({*map(steps.step_of, tracing.call_lines)} - {call for _, call in calls})
        has_writes = any(map(writes.destinations, lines))
        runs_originals = (trains and compilation.is_grad_enabled()) or not all(call.fuses for _, call in calls)
        needs_layouts = executor is not None and bool(calls) and runs_originals
        if needs_layouts or has_writes:
            memory = Memory(lines, tracing.real_inputs(trace))
            for line, call in calls:
                _note_layouts(line, call, memory)
        if has_writes:
            rewriter = Rewriter(memory, writes.plan_storages(lines, memory, trains), Flow(trains), executor)
            with traces.recording(trace, rewriter.lines):
                for line in lines:
                    rewriter.add(line)
            lines = rewriter.lines
        planned: list[BoundSymbol] = []
        with traces.recording(trace, planned):
            # A fused result need not have the layout that a later `view` relied on in eager.
            attach_gradients([*map(traces.as_reshape, lines)], planned, Flow(trains), executor, tracing.memo)
        _protect(planned, trace, trains)
        lookup.quicken()
        cuda_graphs.take_over_transforms()
        prologue = guards.guarded(prologue, trace, tracing, layouts=needs_layouts or asked_layouts, writes=has_writes)
        return prologue, traces.with_lines(trace, planned, "Planned by thunder_ext"), epilogue

    def transform_trace_post_optimization(self, trace: TraceCtx, **kwargs: Any) -> TraceCtx:
        lines = [take_over(line) if nvfuser.is_stock_region(line) else line for line in trace.bound_symbols]
        lines = [part for line in lines for part in in_parts(line)]
        if traces.is_backward_trace(trace):
            was_cut = len(lines) != len(trace.bound_symbols)
            if (unread := traces.backward_arguments(trace)) is not None:
                lines.insert(0, steps.Opaque("release", _release).bind(*unread, output=None))
            backward = traces.with_lines(trace, lines, "Regions run by thunder_ext")
            return traces.with_deletes(backward) if was_cut else backward
        for executor in compilation.executors():
            if isinstance(requirement := getattr(executor, "requirement", None), Requirement):
                requirement.check(lines)
        lines = [line for line in lines if not traces.is_delete(line) and not steps.is_keep_in_forward(line)]
        lines = stores.merge_stores(lines) if any(map(region_of, lines)) else lines
        return traces.with_deletes(traces.with_lines(trace, lines, "Regions run by thunder_ext"))


PLANNER = Planner()


def _release(saved: Sequence[list[Any]], cotangents: list[Any]) -> None:
    saved[0].clear()
    cotangents.clear()


def _refuse_hidden_effects(calls: Iterable[Any]) -> None:
    """For calls inside a Function that Thunder differentiates, where this pass cannot keep them in order."""
    for call in calls:
        if call.invocation.mutated or call.invocation.op.has_effect:
            raise UnsupportedCallError(
                f"{call.description} writes in place or has a side effect, and is called inside an autograd.Function "
                "that needs a gradient. Register that Function class itself, or run under torch.no_grad()."
            )


def _judge(line: BoundSymbol, executor: Any, memo: dict[Any, Any]) -> None:
    call = call_of(line)
    assert call is not None
    call.source = traces.location(line)
    if (key := ("verdict", call.invocation)) not in memo:
        memo[key] = _verdict(call, executor)
    if isinstance(verdict := memo[key], Decline):
        call.decline(verdict.reason)
    else:
        call.accept(verdict)
        nvfuser.claim(call.symbol, nvfuser_translator, nvfuser_checker)


def _verdict(call: Call, executor: Any) -> Lowered | Decline:
    treatment, invocation = call.treatment, call.invocation
    devices = [spec.device for spec in proxies.tensors([invocation.inputs, invocation.outputs])]
    if executor is None and treatment.lowering.has_author:
        if (missing := nvfuser.why_missing()) is not None:
            return Decline(missing)
        if all(device.type != "cuda" for device in devices):
            return Decline("it runs on the CPU, and nvFuser runs on CUDA")
        return Decline("nvFuser is not among the executors given to thunder.jit")
    cpu_as_cuda = executor is not None and nvfuser.takes_cpu_tensors(executor)
    if treatment.gate is not None and devices and (decline := treatment.gate(devices[0])) is not None:
        return decline
    return treatment.lowering.lower(invocation, cpu_as_cuda=cpu_as_cuda)


def _note_layouts(line: BoundSymbol, call: Call, memory: Memory) -> None:
    places = [memory[tensor] for tensor in (*call.tensor_arguments(line.args), *traces.tensor_outputs(line))]
    call.layouts = [place.layout if place.known else None for place in places]


def _keep_random_numbers(lines: Sequence[BoundSymbol]) -> None:
    """Under a checkpoint Thunder would draw them again for the backward, and get others."""
    for line in filter(traces.draws_random_numbers, lines):
        for output in line.flat_proxy_outs:
            proxies.set_recomputed(output, False)
        _keep_random_numbers(line.subsymbols)


def _protect(lines: list[BoundSymbol], trace: TraceCtx, trains: bool) -> None:
    """Make every original op run once, in order and in the forward."""
    reorders = compilation.option("fusion_type", "Choose the type of fusion to use") not in (None, "consecutive")
    for index, line in enumerate(lines):
        if (call := call_of(line)) is None:
            continue
        # Binding it anew gives it the tags of its verdict.
        lines[index] = line = line.from_bsym()
        if call.lowered is not None:
            if call.lowered.is_costly:
                steps.mark_costly(line)
            continue
        # A Function may overwrite an input without saying so.
        call.barrier |= reorders or isinstance(call.invocation.op, FunctionOperator)
    effects: Sequence[BoundSymbol] = [line for line in lines if steps.is_effect(line)]
    for line in lines:
        if (step := steps.step_of(line)) is not None and (step.barrier or steps.is_effect(line)):
            for output in line.flat_proxy_outs:
                proxies.set_recomputed(output, False)
    _keep_random_numbers(lines)
    if trains and effects:
        tokens = [line.flat_proxy_outs[-1] for line in effects]
        lines.insert(-1, steps.keep_in_forward(tokens, proxies.tensors(trace.args)[0]))
    if any(step.barrier for step in filter(None, map(steps.step_of, lines))):
        segments.respect_barriers()
