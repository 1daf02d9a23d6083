"""The passes that plan a trace, before Thunder differentiates and fuses it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from ..config import Settings
from ..errors import UnsupportedCallError
from ..pass_log import listed, run_passes
from ..upstream import traces
from ..upstream.proxies import Proxy
from ..upstream.steps import BoundSymbol
from ..upstream.traces import TraceCtx
from . import habits, launches, writes
from .audit import CallAudit
from .backward import attach_gradients
from .call import Call, call_of, calls_in
from .draft import Draft, Pass
from .flow import Flow
from .functionalizing import Rewriter
from .memory import Memory, Place, without_idle_copies
from .products import side_by_side
from .verdicts import judge


@dataclass(frozen=True)
class Planned:
    trace: TraceCtx
    # Which of its tensors need a gradient.
    flow: Flow
    # Whether it holds only for inputs that share memory as the given ones do.
    has_writes: bool


def plan(trace: TraceCtx, inputs: Mapping[str, Place]) -> Planned:
    """While compiling. `inputs` has the place in memory of each of the trace's tensors, by name."""
    draft = run_passes(PASSES, Draft.of(trace, inputs), str)
    return Planned(traces.with_lines(trace, draft.lines, "Planned by thunder_ext"), draft.flow, draft.has_writes)


def open_writes(draft: Draft) -> Draft:
    return draft.with_lines(writes.separate_writes(draft.lines, draft.trains))


def drop_idle_copies(draft: Draft) -> Draft:
    """Most launchers begin with one, which would keep a reshape after it inside the kernel."""
    has_launches = any(call.is_derived for _, call in draft.calls)
    if not (draft.trains or has_launches):
        return draft
    return draft.with_lines(without_idle_copies([*draft.lines], draft.inputs, only_detached=not has_launches))


def judge_calls(draft: Draft) -> Draft:
    for line in draft.lines:
        for inner in traces.primitives(line):
            if (call := call_of(inner)) is None or (inner is line and call.is_derived):
                continue
            judge(inner, draft.executor, draft.memo)
            if inner is not line:
                _refuse_hidden_effect(inner)
    return draft


def judge_launches(draft: Draft) -> Draft:
    """What a kernel computes depends on its tensors' strides, and whether it gains on the verdicts beside it."""
    if derived := [(line, call) for line, call in draft.calls if call.is_derived]:
        for line, call in derived:
            _note_layouts(line, call, draft.memory)
            judge(line, draft.executor, draft.memo)
        launches.review(draft.lines, draft.memory, draft.executor)
    return draft


def refuse_visible_overwrites(draft: Draft) -> Draft:
    habits.refuse_visible_overwrites(draft.lines, lambda: draft.memory)
    return draft


def infer_layouts(draft: Draft) -> Draft:
    """An original that runs beside fused neighbours has to get eager's strides."""
    runs_originals = draft.trains or not all(call.fuses for _, call in draft.calls)
    if any(map(writes.destinations, draft.lines)) or (draft.executor is not None and runs_originals):
        for line, call in draft.calls:
            _note_layouts(line, call, draft.memory)
    return draft


def functionalize(draft: Draft) -> Draft:
    if not any(map(writes.destinations, draft.lines)):
        return draft
    storages = writes.plan_storages(draft.lines, draft.memory, draft.trains)
    rewriter = Rewriter(draft.memory, storages, Flow(draft.trains), draft.executor)
    with traces.recording(draft.trace, rewriter.lines):
        for line in draft.lines:
            rewriter.add(line)
    return dataclasses.replace(draft, lines=rewriter.lines, has_writes=True)


def separate_results(draft: Draft) -> Draft:
    """Of a tensor that is returned twice, Thunder's backward would take only one of the two gradients."""
    *lines, end = draft.lines
    names = [proxy.name for proxy in traces.returned(end)]
    if not draft.trains or len({*names}) == len(names):
        return draft
    flow = Flow(draft.trains)
    for line in lines:
        flow.follow(line)
    latest: dict[str, Proxy] = {}

    def own(proxy: Proxy) -> Proxy:
        is_repeated = proxy.name in latest and flow.needs(proxy)
        latest[proxy.name] = traces.prims.shallow_copy(latest[proxy.name]) if is_repeated else proxy
        return latest[proxy.name]

    with traces.recording(draft.trace, lines):
        end = traces.returning_each(end, own)
    return draft.with_lines([*lines, end])


def choose_gradients(draft: Draft) -> Draft:
    lines: list[BoundSymbol] = []
    with traces.recording(draft.trace, lines):
        # A fused result need not have the layout that a later `view` relied on in eager.
        attach_gradients([*map(traces.as_reshape, draft.lines)], lines, draft.flow, draft.executor, draft.memo)
    habits.refuse_constant_results(lines)
    launches.leave_out_the_unfused(lines)
    return draft.with_lines(lines)


def attach_audits(draft: Draft) -> Draft:
    if (settings := Settings.current()).audits:
        for call in calls_in(draft.lines):
            call.audit = CallAudit(call, is_strict=settings.strict) if call.fuses else None
    return draft


def group_products(draft: Draft) -> Draft:
    return draft.with_lines(side_by_side(draft.lines, is_patient=Settings.current().tune))


PASSES: tuple[Pass, ...] = listed(
    "thunder_ext.planning",
    open_writes,
    drop_idle_copies,
    judge_calls,
    judge_launches,
    refuse_visible_overwrites,
    infer_layouts,
    functionalize,
    separate_results,
    choose_gradients,
    attach_audits,
    "effects:pin_effects",
    group_products,
)


def _refuse_hidden_effect(line: BoundSymbol) -> None:
    """For a call inside a Function that Thunder differentiates, where this pass cannot keep it in order."""
    if (call := call_of(line)) is not None and (call.invocation.mutated or call.invocation.op.has_effect):
        raise UnsupportedCallError(
            f"{call.description} writes in place or has a side effect, and is called inside an autograd.Function "
            "that needs a gradient. Register that Function class itself, or run under torch.no_grad()."
        )


def _note_layouts(line: BoundSymbol, call: Call, memory: Memory) -> None:
    places = [memory[tensor] for tensor in (*call.tensor_arguments(line.args), *traces.tensor_outputs(line))]
    call.layouts = [place.layout if place.known else None for place in places]
