"""Giving each call its gradient."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from ..gradients.base import Problem, Refused
from ..gradients.choose import choose
from ..upstream import proxies, steps, traces
from ..upstream.passes import Executor
from ..upstream.steps import BoundSymbol
from .call import Call, call_of, pack
from .flow import Flow
from .verdicts import known_mismatch


def attach_gradients(
    lines: Sequence[BoundSymbol], result: list[BoundSymbol], flow: Flow, nvfuser: Executor, memo: dict[Hashable, object]
) -> None:
    """Append the lines, and those that their gradients add, to `result`, which is being recorded."""
    first = next(index for index, line in enumerate(lines) if not traces.is_input(line))
    waiting: list[BoundSymbol] = []
    reached = _reached_by_gradients(lines)
    for line in lines:
        traces.locate(line)
        needing = flow.follow(line)
        added = None
        if (call := call_of(line)) is not None and needing:
            line, added = _attach(line, call, flow, reached, result, memo)
        if waiting and not nvfuser.can_fuse(line):
            result += waiting
            waiting = []
        result.append(line)
        if added is not None:
            # It goes where it does not split a region.
            if added.args:
                waiting.append(steps.mark_effect(added))
            else:
                result.insert(first, steps.mark_effect(added))


def _reached_by_gradients(lines: Sequence[BoundSymbol]) -> set[str]:
    """The names of the values that a result is computed from, with no `detach` in between."""
    reached: set[str] = set()
    for line in reversed(lines):
        is_needed = any(proxy.name in reached for proxy in line.flat_proxy_outs) and not traces.stops_gradient(line)
        if is_needed or traces.is_return(line):
            reached.update(proxy.name for proxy in line.flat_proxy_args)
    return reached


def _attach(
    line: BoundSymbol, call: Call, flow: Flow, reached: set[str], result: list[BoundSymbol], memo: dict[Hashable, Any]
) -> tuple[BoundSymbol, BoundSymbol | None]:
    inputs, outputs = call.tensor_arguments(line.args), traces.tensor_outputs(line)
    wanted = tuple(number for number, tensor in enumerate(inputs) if flow.needs(tensor))
    unused = frozenset(number for number, tensor in enumerate(outputs, len(inputs)) if tensor.name not in reached)
    problem = Problem(call.invocation, call.symbol.name, wanted, tuple(call.layouts), unused)
    if call.invocation.mutated:
        message = (
            f"A gradient reached {call.description}, which writes in place and so has no backward. "
            "Run it under torch.no_grad(), or use a form of the op that returns its results."
        )
        needing = [len(inputs) + position for position, tensor in enumerate(outputs) if flow.needs(tensor)]
        call.gradient = Refused(problem, needing, message)
        return line, None
    treatment = call.treatment
    mismatch = known_mismatch(call, wanted) if treatment.fuse_backward else None
    if (key := (problem, call.fuses)) not in memo:
        fuse_backward = treatment.fuse_backward and mismatch is None
        memo[key] = choose(
            problem,
            treatment.lowering,
            fuses=call.fuses,
            fuse_backward=fuse_backward,
            is_bound=treatment.gate is not None,
        )
    choice = memo[key].for_one_call()
    gradient = call.gradient = choice.gradient
    call.backward_reason = choice.backward_reason if mismatch is None else mismatch.text
    if choice.forward_reason is not None:
        call.decline(choice.forward_reason)
    differentiable = () if gradient is None else gradient.differentiable
    flow.discard([tensor for number, tensor in enumerate(outputs, len(inputs)) if number not in differentiable])
    if gradient is None:
        return line, None
    if gradient.records:
        line = line.from_bsym(output=pack([*proxies.leaves(line.output), proxies.opaque_value()]))
    elif extras := gradient.trace_beside(inputs, result):
        line = line.from_bsym(args=(*line.args, *extras))
    return line, gradient.forward_line([*inputs, *outputs])
