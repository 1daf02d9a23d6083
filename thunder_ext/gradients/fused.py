"""`backward="fused"`: the gradient as ordinary lines of the trace, which nvFuser fuses with their neighbours."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import TranslationError, brief
from ..lowering.lowering import on_cuda
from ..lowering.mirror import Blocked, Mirror, as_translator
from ..ops.invocation import replace_tensors
from ..ops.schema import Fitted, source_of
from ..upstream import nvfuser, traces
from ..upstream.library import Formula
from ..upstream.proxies import Proxy, TensorProxy, TensorSpec, leaves, set_recomputed, tensors, with_torch_sizes
from ..upstream.steps import BoundSymbol, get_grad, put_grad
from .base import Gradient, Problem, fit_to
from .formula import PythonBackward
from .statistics import halves_of


def _fusible(fn: Callable[[Any], object], arguments: object, *, differentiated: bool = False) -> tuple[Mirror, Mirror]:
    """The function mirrored for the tensors' own device, and for CUDA. Raises Blocked unless nvFuser takes it all."""
    mirror = functools.partial(Mirror, fn, differentiated=differentiated)
    as_cuda = mirror(on_cuda(arguments))
    as_cuda.fusible_lines()
    return (as_cuda if on_cuda(arguments) == arguments else mirror(arguments)), as_cuda


class Traced(Gradient):
    """`compute(numbered, grads)` is plain PyTorch, with a gradient for every tensor output."""

    kind = "fused"

    def __init__(
        self, problem: Problem, differentiable: Sequence[int], compute: Callable[..., Sequence[torch.Tensor | None]]
    ) -> None:
        super().__init__(problem, differentiable)
        specs = problem.specs

        def gradients(values: Sequence[Sequence[torch.Tensor]]) -> list[torch.Tensor | None]:
            numbered, given = values[0], dict(zip(self.differentiable, values[1]))
            # A formula may ask this in place of `needs_input_grad`.
            for number in (*problem.wanted, *self.differentiable):
                numbered[number].requires_grad_()
            grads = [given[n] if n in given else torch.zeros_like(numbered[n]) for n in problem.output_numbers]
            found = zip(problem.wanted, compute(numbered, grads))
            return [
                None if grad is None else fit_to(TensorSpec.of(numbered[n]), grad, problem.label(n))
                for n, grad in found
            ]

        arguments = [specs, [specs[number] for number in self.differentiable]]
        self._mirror, as_cuda = _fusible(gradients, arguments)

        def trace() -> tuple[list[TensorProxy], list[TensorProxy]]:
            inputs = [spec.proxy() for spec in tensors(arguments)]
            return inputs, self._mirror.replay(inputs)

        (inputs, grads), lines = traces.scratch(trace)
        self.lines = lines, inputs, grads
        if not problem.varies and not all(map(nvfuser.is_cheap, lines)):
            self.halves = halves_of(
                problem.name, as_translator(as_cuda), tensors(arguments), len(problem.invocation.inputs)
            )

    @classmethod
    def from_backward(cls, problem: Problem, differentiable: Sequence[int], backward: Callable[..., object]) -> Traced:
        invocation = problem.invocation
        count = len(invocation.inputs)

        def compute(numbered: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
            values = with_torch_sizes(replace_tensors(invocation.arguments, numbered[:count]))
            args, kwargs = invocation.op.schema.split(values)
            result = backward(tuple(grads), tuple(numbered[count:]), *args, **kwargs)
            if not isinstance(result, (tuple, list)) or len(result) != len(values):
                raise TypeError(f"expected {len(values)} gradients, one or None per argument")
            per_tensor = [
                part[i] if isinstance(value, list) and part is not None else part
                for value, part in zip(values, result)
                for i, item in enumerate(value if isinstance(value, list) else [value])
                if isinstance(item, torch.Tensor)
            ]
            if missing := [invocation.input_names[n] for n in problem.wanted if per_tensor[n] is None]:
                raise Blocked(f"has no gradient for `{missing[0]}`")
            return [per_tensor[number] for number in problem.wanted]

        try:
            return cls(problem, differentiable, compute)
        except Blocked:
            raise
        except Exception as error:
            raise TranslationError(
                f"{invocation.op.full_name}: the backward {source_of(backward)} raised {brief(error)}. "
                'Correct it, or register the op with backward="original".'
            ) from error

    @classmethod
    def from_formula(cls, problem: Problem, differentiable: Sequence[int], formula: Formula) -> Traced:
        backward = PythonBackward(problem, formula)

        def compute(numbered: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
            context = backward.set_up(numbered)
            return backward(context, backward.as_given(context, grads, differentiable))

        try:
            return cls(problem, differentiable, compute)
        except Blocked:
            raise
        except Exception as error:
            raise Blocked(f"is not plain PyTorch ({brief(error)})") from None

    def backward(
        self, numbered: Sequence[TensorProxy], extras: Sequence[Proxy], grads: list[TensorProxy]
    ) -> Sequence[TensorProxy | None]:
        return self._mirror.replay([*numbered, *grads])


class Derived(Gradient):
    """Thunder differentiates the reference, which is traced beside the call and only ever run in the backward."""

    kind = "fused"

    def __init__(self, problem: Problem, differentiable: Sequence[int], reference: Fitted) -> None:
        super().__init__(problem, differentiable)
        expected = tensors(problem.invocation.outputs)

        def outputs(values: Sequence[object]) -> list[torch.Tensor]:
            results = [leaf for leaf in leaves(reference(values)) if isinstance(leaf, torch.Tensor)]
            if [TensorSpec.of(result).shape for result in results] != [spec.shape for spec in expected]:
                raise Blocked("does not return the op's outputs")
            return [result.to(spec.dtype) for result, spec in zip(results, expected)]

        if (name := reference.unseen(problem.invocation.arguments)) is not None:
            raise Blocked(f"has no parameter for `{name}`")
        try:
            self._mirror, as_cuda = _fusible(outputs, problem.invocation.arguments, differentiated=True)
            as_cuda.check_backward_fuses(problem.wanted)
            positions = [number - len(problem.invocation.inputs) for number in self.differentiable]
            self.lines = traces.with_gradient(self._mirror.replay, problem.invocation.inputs, problem.wanted, positions)
        except Blocked:
            raise
        except Exception as error:
            raise Blocked(f"cannot be differentiated ({brief(error)})") from None

    def trace_beside(self, inputs: Sequence[TensorProxy], lines: list[BoundSymbol]) -> list[TensorProxy]:
        """Trace the reference, and return the proxies that take the gradients."""
        start = len(lines)
        results = [traces.prims.shallow_copy(result) for result in self._mirror.replay(inputs)]
        for line in lines[start:]:
            for output in line.flat_proxy_outs:
                set_recomputed(output, True)
        return [results[number - len(inputs)] for number in self.differentiable]

    def emit(self, numbered: Sequence[TensorProxy], extras: Sequence[Proxy]) -> None:
        for number, twin in zip(self.differentiable, extras):
            put_grad(twin, get_grad(numbered[number]))
