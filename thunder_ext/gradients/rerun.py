"""A bound Function's own forward and backward, one after the other. Autograd around them would cost more than both."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..ops.context import Context
from ..ops.invocation import replace_tensors
from ..ops.operator import FunctionOperator
from ..upstream.library import Formula
from ..upstream.proxies import with_torch_sizes
from .base import Problem, stands_for_none
from .formula import PythonBackward
from .tape import Recomputed


class Rerun(Recomputed):
    def __init__(self, problem: Problem, differentiable: Sequence[int], op: FunctionOperator) -> None:
        super().__init__(problem, differentiable)
        self._op, self._backward = op, PythonBackward(problem, Formula(None, op.target.backward))

    @classmethod
    def attempt(cls, problem: Problem, differentiable: Sequence[int]) -> Rerun | None:
        op = problem.invocation.op
        if not isinstance(op, FunctionOperator) or op.has_setup_context or op.marks_dirty or op.marks_constant:
            return None
        is_plain = op.target.vjp is torch.autograd.Function.vjp and not problem.invocation.autocast
        return cls(problem, differentiable, op) if is_plain and [*differentiable] == [*problem.output_numbers] else None

    def run_again(self, inputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> Sequence[torch.Tensor | None]:
        if all(map(stands_for_none, grads)):
            return [None] * len(self.problem.wanted)
        # A forward may ask this in place of `needs_input_grad`.
        for number in self.problem.wanted:
            inputs[number].requires_grad_()
        values = with_torch_sizes(replace_tensors(self.problem.invocation.arguments, inputs))
        context = Context(self._backward.needs_input_grad[: self._op.passed])
        self._op.target.forward(context, *values[: self._op.passed])
        given = [None if stands_for_none(grad) and not context.materializes_grads else grad.clone() for grad in grads]
        # A gradient may be written over an input.
        return [grad if grad is None else grad.detach() for grad in self._backward(context, given)]
