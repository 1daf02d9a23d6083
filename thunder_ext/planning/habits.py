"""What some ops do beyond their schema, and a trace cannot follow: overwriting an input, and constant results."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..errors import UnsupportedCallError
from ..reasons import WRITE_TO_A_CLONE, Reason
from ..upstream import proxies, traces
from ..upstream.steps import BoundSymbol
from .call import Call, call_of
from .memory import Memory


class RunsAsItIs(UnsupportedCallError):
    def __init__(self, line: BoundSymbol, call: Call, reason: Reason) -> None:
        super().__init__(f"{call.subject} cannot be traced, because {reason}. {reason.remedy}")
        self.line, self.reason = line, reason


def refuse_visible_overwrites(lines: Sequence[BoundSymbol], memory_of: Callable[[], Memory]) -> None:
    """An overwritten tensor is no matter if nothing looks at it again."""
    for index, line in enumerate(lines):
        if (call := call_of(line)) is None:
            continue
        given = call.tensor_arguments(line.args)
        numbers = range(len(given)) if call.invocation.op.marks_dirty else call.treatment.ledger.overwrites
        if numbers:
            memory = memory_of()
            seen = [traces.tensor_outputs(other) for other in lines if traces.is_input(other)]
            seen += [*map(traces.tensor_inputs, lines[index + 1 : -1]), proxies.tensors(traces.returned(lines[-1]))]
            visible = {memory[tensor].storage for tensor in proxies.tensors(seen)}
            if any(memory[given[number]].storage in visible for number in numbers):
                raise RunsAsItIs(line, call, Reason("it overwrites an input that is read again", WRITE_TO_A_CLONE))


def refuse_constant_results(lines: Sequence[BoundSymbol]) -> None:
    """Once the calls have their gradients."""
    for line in lines:
        call = call_of(line)
        if call and call.gradient and (call.invocation.op.marks_constant or call.treatment.ledger.has_constant_results):
            reason = Reason("it marks a result as not differentiable", "Detach that result outside the Function.")
            raise RunsAsItIs(line, call, reason)
