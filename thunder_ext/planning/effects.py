"""Having every original op run once, in order and in the forward, whatever Thunder's passes would do."""

from __future__ import annotations

from collections.abc import Sequence

from ..ops.operator import FunctionOperator
from ..partition import barriers
from ..upstream import compilation, proxies, steps, traces
from ..upstream.steps import BoundSymbol
from .call import call_of
from .draft import Draft


def pin_effects(draft: Draft) -> Draft:
    lines = [*draft.lines]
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
    if draft.trains and effects:
        tokens = [line.flat_proxy_outs[-1] for line in effects]
        lines.insert(-1, steps.keep_in_forward(tokens, proxies.tensors(draft.trace.args)[0]))
    if any(step.barrier for step in filter(None, map(steps.step_of, lines))):
        barriers.respect_barriers()
    return draft.with_lines(lines)


def _keep_random_numbers(lines: Sequence[BoundSymbol]) -> None:
    """Under a checkpoint Thunder would draw them again for the backward, and get others."""
    for line in filter(traces.draws_random_numbers, lines):
        for output in line.flat_proxy_outs:
            proxies.set_recomputed(output, False)
        _keep_random_numbers(line.subsymbols)
