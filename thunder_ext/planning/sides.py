"""One fused call computed in two ways, on copies: by its original, and by what is fused in its place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from ..comparing.judging import Outcome, has_same_bits
from ..comparing.perturbing import cotangent_for, perturbed, with_mixed_flags
from ..errors import brief
from ..ir.evaluate import evaluate
from ..ir.graph import LOOKUPS
from ..kernels.confirming import precision_of
from ..ops.invocation import replace_tensors
from ..ops.operator import FunctionOperator
from ..upstream import traces
from ..upstream.proxies import tensors, with_torch_sizes
from .call import Call

# Spreads of noise. An eps hides in the rounding until the values are small beside it; in float16 squares would vanish.
_USUAL, _LARGE, _SMALL, _SMALL_IN_FLOAT16 = 2.0, 24.0, 2**-8, 2**-5
ON_LARGE_VALUES = "on large values, "
_DIVISIONS = ("div", "mod", "fmod", "remainder")


class Sides:
    """For the sizes that are bound. Each outcome has the `results`, and the `gradients` of the `wanted` inputs."""

    def __init__(self, call: Call, wanted: tuple[int, ...]) -> None:
        self._call, self._graph, self.wanted = call, call.lowered_now.graph, wanted
        self._invocation = invocation = call.invocation.with_sizes_bound()
        labels = [f"`{name}` (input {number})" for number, name in enumerate(invocation.input_names)]
        self.results = [f"the new {labels[number]}" for number in invocation.mutated]
        self.results += [f"output {position}" for position in range(len(invocation.outputs))]
        self.gradients = [f"the gradient of {labels[number]}" for number in wanted]
        specs = tensors([invocation.inputs, invocation.outputs])
        # A narrower cast that only the definition makes is an error of its own, and excuses none.
        self.precision = precision_of([self._graph], dtypes=[spec.dtype for spec in specs])
        self._device = specs[0].device
        self._differentiable = [n - len(labels) for n in call.gradient.differentiable] if call.gradient else []
        # What the original has shown of itself.
        self.overwritten: set[int] = set()
        self.has_constant_results = False
        self.backward_doubt: str | None = None

    def by_original(self, inputs: Sequence[torch.Tensor]) -> Outcome:
        invocation, gradient = self._invocation, self._call.gradient
        is_function = isinstance(invocation.op, FunctionOperator)
        tracked = gradient.problem.wanted if gradient and is_function else self.wanted
        copies = [*map(self._as_in_eager, range(len(inputs)), inputs)]
        with torch.set_grad_enabled(bool(tracked)):
            leaves = [copies[number].requires_grad_() for number in tracked]
            # A Function may overwrite an input, which autograd forbids for a leaf.
            given = [x.clone() if is_function and x.requires_grad else x for x in copies]
            outputs = invocation.run(replace_tensors(invocation.arguments, given))
        others = (n for n in range(len(inputs)) if n not in invocation.mutated)
        self.overwritten |= {n for n in others if not has_same_bits(given[n], inputs[n])}
        if is_function:
            self.has_constant_results |= not all(outputs[n].requires_grad for n in self._differentiable)
        values = [*(given[number] for number in invocation.mutated), *outputs]
        # A backward may overwrite what it has saved.
        found = {name: y.detach().clone() if self.wanted else y.detach() for name, y in zip(self.results, values)}
        return found | self._own_gradients(outputs, leaves) if self.wanted else found

    def _as_in_eager(self, number: int, tensor: torch.Tensor) -> torch.Tensor:
        """A copy. A kernel that is given a raw pointer may assume the layout."""
        layout = self._call.layouts[number]
        if layout is None or not layout.is_dense:
            return tensor.detach().clone(memory_format=torch.contiguous_format)
        blank = torch.empty_strided(
            tensor.shape, with_torch_sizes(layout.strides), dtype=tensor.dtype, device=tensor.device
        )
        return blank.copy_(tensor)

    def _own_gradients(
        self, outputs: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        pairs = [(outputs[n], cotangent_for(outputs[n], n)) for n in self._differentiable if outputs[n].requires_grad]
        try:
            grads = torch.autograd.grad([y for y, _ in pairs], leaves, [g for _, g in pairs], allow_unused=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.backward_doubt = f"its own backward cannot run here ({brief(error)})"
            self.wanted, self.gradients = (), []
            return {}
        return {name: grad for name, grad in zip(self.gradients, grads) if grad is not None}

    def by_definition(self, inputs: Sequence[torch.Tensor]) -> Outcome:
        """Raises NotEvaluable."""
        results = evaluate(self._graph, inputs, self._device)
        found = dict(zip(self.results, results))
        if self.wanted:
            cotangents = [cotangent_for(results[n], n) for n in self._differentiable]
            grads = self._backward(*inputs, *results, *cotangents)
            found |= {name: grad for name, grad in zip(self.gradients, grads) if grad is not None}
        return found

    @functools.cached_property
    def _backward(self) -> Callable[..., Sequence[torch.Tensor]]:
        assert self._call.gradient is not None and self._call.gradient.lines is not None
        return traces.unfused(*self._call.gradient.lines)

    def other_inputs(self, inputs: Sequence[torch.Tensor]) -> Iterator[tuple[list[torch.Tensor], str]]:
        """Each with the words that start a message about it."""
        wide = perturbed(inputs, spread=_USUAL)
        # Outside its domain a kernel may read out of bounds, or stop the GPU with an assertion.
        is_free = not self._graph.makes_indices and self._undefined(wide) <= self._undefined(inputs)
        if _differ(others := wide if is_free else perturbed(inputs), inputs):
            yield others, "on other values, "
        if is_free and _differ(wide, inputs):
            is_half = precision_of([self._graph]) is torch.float16
            small = perturbed(inputs, spread=_SMALL_IN_FLOAT16 if is_half else _SMALL, only_noise=True)
            yield small, "on small values, "
            if not is_half:
                yield perturbed(inputs, spread=_LARGE, only_noise=True), ON_LARGE_VALUES
        if (
            not self._graph.uses(LOOKUPS)
            and not self._divides_integers()
            and _differ(mixed := with_mixed_flags(others), others)
        ):
            yield mixed, "on other integers, "

    def _divides_integers(self) -> bool:
        divisors = (node.operands[-1] for node in self._graph.needed() if node.op in _DIVISIONS and node.operands)
        return any(divisor.dtype is not None and not divisor.dtype.is_floating_point for divisor in divisors)

    def _undefined(self, inputs: Sequence[torch.Tensor]) -> int:
        results = tensors(evaluate(self._graph, inputs, self._device))
        return sum(int(result.isnan().sum()) for result in results if result.element_size() > 1)


def _differ(new: Sequence[torch.Tensor], old: Sequence[torch.Tensor]) -> bool:
    return any(a is not b for a, b in zip(new, old))
