"""Which way of differentiating suits a call."""

from __future__ import annotations

import copy
import dataclasses
import dis
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..lowering.derived import BY_HAND, DerivedLowering, fills_its_context
from ..lowering.lowering import Lowering
from ..lowering.mirror import Blocked
from ..ops.operator import FunctionOperator
from ..ops.schema import code_of
from ..partition.rematerializing import recompute_cheaply
from ..reasons import Reason
from ..upstream.proxies import tensors
from .base import Gradient, Problem, Refused
from .formula import Direct
from .fused import Derived, Traced
from .launched import Launched
from .probe import Probe, floating_outputs, probe
from .rerun import Rerun
from .tape import Recomputed, Recorded, Replayed


@dataclass(frozen=True)
class Choice:
    gradient: Gradient | None
    # Why a fused backward was asked for and not given.
    backward_reason: str | None = None
    # Why the forward cannot fuse after all.
    forward_reason: Reason | None = None

    def for_one_call(self) -> Choice:
        """Equal calls share a choice, but a gradient keeps the proxies of its own call."""
        return Choice(copy.copy(self.gradient), self.backward_reason, self.forward_reason)


def choose(problem: Problem, lowering: Lowering, *, fuses: bool, fuse_backward: bool, is_bound: bool) -> Choice:
    """A bound op's backward is known to keep no state but for its own scratch memory."""
    op = problem.invocation.op
    if isinstance(op, FunctionOperator):
        # Its forward may launch kernels, so it cannot be tried on fake tensors.
        found = Probe(floating_outputs(problem), (), False, op.formula)
    else:
        found = probe(problem)
    found = dataclasses.replace(found, differentiable=tuple(n for n in found.differentiable if n not in problem.unused))
    if not found.differentiable:
        return Choice(None)
    backward = op.target.backward if isinstance(op, FunctionOperator) else found.formula and found.formula.backward
    keeps_state, fused = not is_bound and _keeps_state(backward), None
    # A backward that is derived shows whether it stores anything for these arguments.
    if fuse_backward and (not keeps_state or isinstance(lowering, DerivedLowering)):
        fused = _fused(problem, lowering, found) if fuses else "the forward is not fused"
    if keeps_state and not isinstance(fused, Launched):
        state = Reason(
            "a gradient is needed, and its backward stores on its context", "Have the backward keep no state."
        )
        if fuses and found.calls_kernel:
            return Choice(Replayed(problem, found.differentiable, found.used), state.text if fuse_backward else None)
        return Choice(Recorded(problem, found.differentiable), None, state if fuses else None)
    reason = None
    if fused is not None:
        if isinstance(fused, Traced) and fused.lines is not None and not tensors(fused.lines[2]):
            # With no line in the backward, its results would not require a gradient.
            fused = "it gives None for each input that needs a gradient"
        if isinstance(fused, Gradient):
            recompute_cheaply()
            fused.has_original = found.formula is None or found.formula.backward is not None
            return Choice(fused)
        reason = fused
    if found.formula is not None and found.formula.backward is None:
        remedy = (
            'register it with a reference and backward="fused"' if reason is None else "let its fused backward apply"
        )
        message = (
            f"A gradient reached {op.full_name}, which has no backward. Give it one with "
            f"torch.library.register_autograd, {remedy}, or detach its inputs."
        ) + ("" if reason is None else f' Here backward="fused" does not apply: {reason}.')
        return Choice(Refused(problem, found.differentiable, message), reason)
    if found.formula is not None and (direct := Direct.attempt(problem, found.formula, found.differentiable)):
        return Choice(direct, reason)
    if not fuses:
        return Choice(Recorded(problem, found.differentiable), reason)
    if found.calls_kernel:
        return Choice(Replayed(problem, found.differentiable, found.used), reason)
    if isinstance(lowering, DerivedLowering) and isinstance(op, FunctionOperator):
        # Its forward would run a second time.
        why = f"a gradient is needed, and {reason or 'its backward does not fuse'}"
        return Choice(Recorded(problem, found.differentiable), reason, Reason(why, BY_HAND))
    if op.is_composite or isinstance(op, FunctionOperator):
        rerun = Rerun.attempt(problem, found.differentiable) if is_bound else None
        return Choice(rerun or Recomputed(problem, found.differentiable), reason)
    why = (
        'a gradient is needed, and its autograd kernel computes the result itself; backward="fused" avoids that kernel'
    )
    remedy = 'Register it with backward="fused", or run it under torch.no_grad().'
    return Choice(Recorded(problem, found.differentiable), reason, Reason(why, remedy))


def _keeps_state(backward: Any) -> bool:
    """Whether it sets an attribute of its context, which only autograd's own would still have in a second pass."""
    if backward is None or (code := code_of(backward)) is None or not code.co_argcount:
        return False
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(store.opname == "STORE_ATTR" and load.argval == code.co_varnames[0] for load, store in pairs)


def _fused(problem: Problem, lowering: Lowering, found: Probe) -> Gradient | str:
    outputs, formula = found.differentiable, found.formula
    backward, reference = lowering.translation.backward, lowering.reference
    attempts: list[tuple[str, Callable[[], Gradient]]] = []
    if backward is not None:
        attempts.append(("its translation's backward", lambda: Traced.from_backward(problem, outputs, backward)))
    if isinstance(lowering, DerivedLowering):
        if fills_its_context(problem.invocation.op) or (formula is not None and formula.backward is not None):
            attempts.append(("its own backward", lambda: Launched(problem, outputs, lowering, formula)))
    elif formula is not None and formula.backward is not None:
        attempts.append(("its own backward", lambda: Traced.from_formula(problem, outputs, formula)))
    # Last, because its gradient need not be the op's: at a kink, or by design.
    if reference is not None:
        attempts.append(("its reference", lambda: Derived(problem, outputs, reference)))
    reasons = []
    for source, attempt in attempts:
        try:
            return attempt()
        except Blocked as blocked:
            reasons.append(f"{source} {blocked}")
    return "; ".join(reasons) or "it has no reference, and no backward written in Python"
