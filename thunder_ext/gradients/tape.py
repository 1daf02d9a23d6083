"""Leaving a call to autograd itself: for C++ kernels, composite ops, and a `setup_context` that computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch.autograd.graph import get_gradient_edge

from ..ops.invocation import replace_tensors
from ..ops.layout import impose
from ..ops.operator import FunctionOperator
from ..ops.spying import KernelSpy
from ..upstream import library
from ..upstream.proxies import Proxy, TensorProxy, map_leaves, opaque_value, tensors, with_torch_sizes
from ..upstream.steps import BoundSymbol, Opaque
from .base import Gradient, Problem, stands_for_none
from .probe import blank


class _Entry(torch.autograd.Function):
    """Gives tensors a place in the graph. A leaf would do, but the graph would keep its data alive."""

    @staticmethod
    def forward(ctx: object, anchor: torch.Tensor, held: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(tensor.detach() for tensor in held)

    @staticmethod
    def backward(ctx: object, *grads: torch.Tensor) -> tuple[None, None]:
        return None, None


class Tape:
    """Autograd's graph of one call. It holds what the op saved, and nothing else."""

    def __init__(
        self, gradient: Gradient, values: Sequence[object], run: Callable[[Sequence[object]], list[object]]
    ) -> None:
        problem = gradient.problem
        values = with_torch_sizes(values)
        inputs = [tensor.detach() for tensor in tensors(values)]
        with torch.enable_grad():
            entered = _Entry.apply(torch.empty(0, requires_grad=True), [inputs[n] for n in problem.wanted])
            self._inputs = [get_gradient_edge(tensor) for tensor in entered]
            for number, tensor in zip(problem.wanted, entered):
                inputs[number] = tensor
            remaining = iter(inputs)
            outputs = run(map_leaves(lambda x: next(remaining) if isinstance(x, torch.Tensor) else x, values))
            numbered = dict(zip(problem.output_numbers, tensors(outputs)))
            tracked = [numbered[number] for number in gradient.differentiable]
            self._outputs = [get_gradient_edge(tensor) if tensor.requires_grad else None for tensor in tracked]
        self.outputs = [x.detach() if isinstance(x, torch.Tensor) else x for x in outputs]
        # Such Functions overwrite the gradient they are given, which the trace may still need.
        self._copies_grads = isinstance(problem.invocation.op, FunctionOperator)

    def take_outputs(self) -> list[object]:
        outputs, self.outputs = self.outputs, []
        return outputs

    def backward(self, *grads: torch.Tensor) -> Sequence[torch.Tensor | None]:
        given = [(edge, grad) for edge, grad in zip(self._outputs, grads) if edge and not stands_for_none(grad)]
        pairs = [(edge, grad.clone() if self._copies_grads else grad) for edge, grad in given]
        if not pairs:
            return [None] * len(self._inputs)
        edges, cotangents = zip(*pairs)
        retain = library.graph_is_retained()
        return torch.autograd.grad(edges, self._inputs, cotangents, retain_graph=retain, allow_unused=True)


class Recorded(Gradient):
    """The original op runs under autograd."""

    records = True

    def record(self, values: Sequence[object]) -> list[object]:
        tape = Tape(self, values, self.problem.invocation.run)
        return [*tape.take_outputs(), tape]

    def backward(
        self, numbered: Sequence[TensorProxy], extras: Sequence[Proxy], grads: list[TensorProxy]
    ) -> Sequence[TensorProxy | None]:
        return self.opaque_backward(Tape.backward, *extras, *grads)


class Replayed(Gradient):
    """After the fused kernel, the op's autograd kernel runs, and is handed the fused result in place of its own."""

    def __init__(self, problem: Problem, differentiable: Sequence[int], used: Sequence[int]) -> None:
        super().__init__(problem, differentiable)
        self._used = used

    def forward_line(self, numbered: Sequence[TensorProxy]) -> BoundSymbol:
        self._tape = opaque_value()
        step = Opaque("save_for_backward", self._replay, self._tape)
        return step.bind(*(numbered[number] for number in self._used), output=self._tape)

    def _replay(self, *used: torch.Tensor) -> Tape:
        problem, invocation = self.problem, self.problem.invocation
        given = {number: impose(problem.layouts[number], tensor) for number, tensor in zip(self._used, used)}
        numbered = [given[n] if n in given else blank(problem, n) for n in range(len(problem.specs))]
        count = len(invocation.inputs)

        def run(values: Sequence[object]) -> list[object]:
            answer = invocation.result_from([tensor.detach() for tensor in numbered[count:]], values)
            with KernelSpy(invocation.op.target, lambda: answer):
                return invocation.run(values)

        tape = Tape(self, replace_tensors(invocation.arguments, numbered[:count]), run)
        tape.take_outputs()
        return tape

    def backward(
        self, numbered: Sequence[TensorProxy], extras: Sequence[Proxy], grads: list[TensorProxy]
    ) -> Sequence[TensorProxy | None]:
        return self.opaque_backward(Tape.backward, self._tape, *grads)


class Recomputed(Gradient):
    """For an op whose backward needs what only its own forward makes: that forward runs in the backward."""

    kind = "recomputed"

    def backward(
        self, numbered: Sequence[TensorProxy], extras: Sequence[Proxy], grads: list[TensorProxy]
    ) -> Sequence[TensorProxy | None]:
        return self.opaque_backward(self._run, *numbered[: len(self.problem.invocation.inputs)], *grads)

    def _run(self, *args: torch.Tensor) -> Sequence[torch.Tensor | None]:
        invocation = self.problem.invocation
        inputs = [impose(layout, tensor) for layout, tensor, _ in zip(self.problem.layouts, args, invocation.inputs)]
        if isinstance(invocation.op, FunctionOperator):
            # A Function does not declare which of its inputs it overwrites.
            inputs = [tensor.clone() for tensor in inputs]
        return self.run_again(inputs, args[len(inputs) :])

    def run_again(self, inputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> Sequence[torch.Tensor | None]:
        invocation = self.problem.invocation
        return Tape(self, replace_tensors(invocation.arguments, inputs), invocation.run).backward(*grads)
