"""Asking each call's checkers and translator whether it fuses. They see plain ints, and are asked for each new size."""

from __future__ import annotations

from typing import Any

from ..lowering.lowering import Lowered
from ..lowering.translation import Decline
from ..ops.invocation import Invocation
from ..upstream import nvfuser, proxies, sizes, traces
from ..upstream.steps import BoundSymbol
from .call import Call, Treatment, call_of, nvfuser_checker, nvfuser_translator


def judge(line: BoundSymbol, executor: Any, memo: dict[Any, Any]) -> None:
    call = call_of(line)
    assert call is not None
    call.source = traces.location(line)
    if (key := ("verdict", call.invocation)) not in memo:
        memo[key] = (
            _for_every_size(call, executor) if call.varies else _verdict(call.treatment, call.invocation, executor)
        )
    if isinstance(verdict := memo[key], Decline):
        call.decline(verdict.reason)
    else:
        call.accept(verdict)
        nvfuser.claim(call.symbol, nvfuser_translator, nvfuser_checker)


def _for_every_size(call: Call, executor: Any) -> Lowered | Decline:
    """The verdict for the traced sizes. The trace serves others as long as theirs leads to the same plan."""
    symbols, treatment, invocation = sizes.being_traced(), call.treatment, call.invocation
    assert symbols is not None

    def ask() -> Lowered | Decline:
        binding = sizes.current_binding()
        assert binding is not None
        verdict = binding.memo[invocation] = _verdict(treatment, invocation.with_sizes_bound(), executor)
        return verdict

    def plan_for(verdict: Lowered | Decline) -> Any:
        if isinstance(verdict, Decline):
            return None
        return [(verdict.reads(number), verdict.can_overwrite(number)) for number in invocation.mutated]

    first = symbols.hints.run(ask)
    symbols.also_check(lambda: plan_for(ask()) == plan_for(first))
    return first


def _verdict(treatment: Treatment, invocation: Invocation, executor: Any) -> Lowered | Decline:
    devices = [spec.device for spec in proxies.tensors([invocation.inputs, invocation.outputs])]
    if executor is None and treatment.lowering.has_author:
        if (missing := nvfuser.why_missing()) is not None:
            return Decline(missing)
        if all(device.type != "cuda" for device in devices):
            return Decline("it runs on the CPU, and nvFuser runs on CUDA")
        return Decline("nvFuser is not among the executors given to thunder.jit")
    if treatment.gate is not None and devices:
        device = nvfuser.device_planned_for(executor) or devices[0]
        if (decline := treatment.gate(device)) is not None:
            return decline
    return treatment.lowering.lower(invocation, cpu_as_cuda=nvfuser.is_simulated(executor))
