"""Asking each call's checkers and translator whether it fuses. They see plain ints, and are asked for each new size."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from ..config import Settings
from ..lowering.lowering import Lowered
from ..ops.invocation import Invocation
from ..ops.layout import Layout
from ..reasons import Reason
from ..upstream import nvfuser, proxies, simulating, sizes, traces
from ..upstream.passes import Executor
from ..upstream.steps import BoundSymbol
from .call import Call, call_of, nvfuser_checker, nvfuser_translator


def judge(line: BoundSymbol, executor: Executor | None, memo: dict[Hashable, Any]) -> None:
    call = call_of(line)
    assert call is not None
    call.source = traces.location(line)
    # Only a derivation depends on the layouts.
    key = call.verdict_key = "verdict", call.invocation, repr(call.layouts) if call.is_derived else None
    if key not in memo:
        memo[key] = (
            _for_every_size(call, executor) if call.varies else _verdict(call, call.invocation, call.layouts, executor)
        )
    if isinstance(verdict := memo[key], Reason):
        call.decline(verdict)
    elif (mismatch := known_mismatch(call)) is not None:
        call.decline(mismatch)
    else:
        call.accept(verdict)
        nvfuser.claim(call.symbol, nvfuser_translator, nvfuser_checker)


def known_mismatch(call: Call, wanted: tuple[int, ...] = ()) -> Reason | None:
    """In its results, or in the gradients of those inputs. Under the strict setting its audit raises instead."""
    ledger, settings = call.treatment.ledger, Settings.current()
    if (mismatch := ledger.mismatches.get((call.signature, wanted))) is None or settings.strict:
        return None
    ledger.warn_once(call.subject, mismatch)
    return mismatch


def _for_every_size(call: Call, executor: Executor | None) -> Lowered | Reason:
    """The verdict for the traced sizes. The trace serves others as long as theirs leads to the same plan."""
    symbols, invocation, layouts, key = sizes.being_traced(), call.invocation, call.layouts, call.verdict_key
    assert symbols is not None

    def ask() -> Lowered | Reason:
        binding = sizes.current_binding()
        assert binding is not None
        verdict = binding.memo[key] = _verdict(call, invocation.with_sizes_bound(), layouts, executor)
        return verdict

    def plan_for(verdict: Lowered | Reason) -> object:
        if isinstance(verdict, Reason):
            return None
        written = verdict.derivation and verdict.derivation.written
        return written, [(verdict.reads(number), verdict.can_overwrite(number)) for number in invocation.mutated]

    first = symbols.hints.run(ask)
    symbols.also_check(lambda: plan_for(ask()) == plan_for(first))
    return first


def _verdict(
    call: Call, invocation: Invocation, layouts: Sequence[Layout | None], executor: Executor | None
) -> Lowered | Reason:
    treatment = call.treatment
    devices = [spec.device for spec in proxies.tensors([invocation.inputs, invocation.outputs])]
    if executor is None and (treatment.lowering.has_author or call.is_derived):
        if (missing := nvfuser.why_missing()) is not None:
            return Reason(missing, "`python -m thunder_ext` says what this machine lacks.")
        if all(device.type != "cuda" for device in devices):
            remedy = 'Move the tensors to a GPU. With none, use options={"simulate": True} or testing.simulate(fn).'
            return Reason("it runs on the CPU, and nvFuser runs on CUDA", remedy)
        remedy = "Add nvFuser to the executors, or pass Plugin().executors(), which holds the defaults."
        return Reason("nvFuser is not among the executors given to thunder.jit", remedy)
    if treatment.gate is not None and devices:
        device = simulating.device_planned_for(executor) or devices[0]
        if (decline := treatment.gate(device)) is not None:
            return Reason(decline.reason, decline.remedy)
    return treatment.lowering.lower(invocation, cpu_as_cuda=simulating.is_simulated(executor), layouts=layouts)
