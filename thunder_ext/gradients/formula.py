"""Calling a Python backward directly, when its `setup_context` only picks inputs and outputs to save."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import ThunderExtError, UnsupportedCallError
from ..ops.context import Context
from ..ops.invocation import replace_tensors
from ..ops.layout import Layout, impose
from ..ops.operator import FunctionOperator
from ..ops.spying import KernelSpy
from ..upstream import fakes
from ..upstream.library import Formula
from ..upstream.proxies import Proxy, TensorProxy, TensorSpec, leaves, opaque_value, tensors, with_torch_sizes
from ..upstream.steps import BoundSymbol, Opaque
from .base import Gradient, Problem, stands_for_none, zeros
from .probe import blank, is_plain


class PythonBackward:
    """A formula, called with the structures that autograd gives it."""

    def __init__(self, problem: Problem, formula: Formula) -> None:
        self.problem, self.formula = problem, formula
        invocation = problem.invocation
        numbers = replace_tensors(invocation.arguments, map(_Slot, range(len(invocation.inputs))))
        places = {
            slot.number: (position, item if isinstance(argument, list) else None)
            for position, argument in enumerate(numbers)
            for item, slot in enumerate(argument if isinstance(argument, list) else [argument])
            if isinstance(slot, _Slot)
        }
        self._wanted = [places[number] for number in problem.wanted]

        def needs(argument: object) -> bool | list[object]:
            if isinstance(argument, list) and any(isinstance(item, _Slot) for item in argument):
                return [*map(needs, argument)]
            return isinstance(argument, _Slot) and argument.number in problem.wanted

        self.needs_input_grad = tuple(map(needs, invocation.op.schema.split(numbers)[0]))

    def set_up(self, numbered: Sequence[torch.Tensor]) -> Context:
        invocation, context = self.problem.invocation, Context(self.needs_input_grad)
        count = len(invocation.inputs)
        values = with_torch_sizes(replace_tensors(invocation.arguments, numbered[:count]))
        inputs, keywords = invocation.op.schema.split(values)
        output = invocation.result_from(numbered[count:], values)
        if (setup_context := self.formula.setup_context) is None:
            pass
        elif isinstance(invocation.op, FunctionOperator):
            setup_context(context, inputs, output)
        elif keywords:
            setup_context(ctx=context, inputs=inputs, keyword_only_inputs=keywords, output=output)
        else:
            setup_context(ctx=context, inputs=inputs, output=output)
        return context

    def __call__(self, context: Context, grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """From a gradient or None per tensor output, the gradients of the wanted inputs."""
        assert self.formula.backward is not None
        structure = self.problem.invocation.result
        if isinstance(structure, TensorSpec):
            result = self.formula.backward(context, *grads)
        else:
            parts = replace_tensors(structure if isinstance(structure, tuple) else (structure,), grads)
            result = self.formula.backward(context, *(p if isinstance(p, list) or tensors(p) else None for p in parts))
        return self.wanted_among(result)

    def as_given(
        self, context: Context, grads: Sequence[torch.Tensor], differentiable: Sequence[int]
    ) -> list[torch.Tensor | None]:
        """From a gradient per tensor output, with zeros for those that take no part, to what the formula gets."""
        pairs = zip(self.problem.output_numbers, grads)
        return [grad if context.materializes_grads or number in differentiable else None for number, grad in pairs]

    def wanted_among(self, result: object) -> list[torch.Tensor | None]:
        result = result if isinstance(result, tuple) else (result,)
        found = []
        for position, item in self._wanted:
            if position >= len(result):
                raise ThunderExtError(
                    f"The backward of {self.problem.invocation.op.full_name} returned {len(result)} gradients, "
                    f"too few for its {len(self.needs_input_grad)} arguments."
                )
            found.append(result[position] if item is None or result[position] is None else result[position][item])
        return found


@dataclass(frozen=True)
class _Slot:
    """The place of a numbered tensor in a context."""

    number: int


def _map(fn: Callable[[object], object], tree: Any) -> Any:
    # Unlike `map_leaves` this leaves a torch.Size whole.
    return type(tree)(_map(fn, item) for item in tree) if type(tree) in (list, tuple) else fn(tree)


def _requiring_grad(saved: tuple[torch.Tensor, ...], positions: Sequence[int]) -> tuple[torch.Tensor, ...]:
    """A formula may ask this in place of `needs_input_grad`, and no intermediate of a trace requires a gradient."""
    for position in positions:
        if not saved[position].requires_grad:
            saved = (*saved[:position], saved[position].detach().requires_grad_(), *saved[position + 1 :])
    return saved


class _Selection:
    """A context with slots in place of its tensors. Raises LookupError if it holds anything else."""

    def __init__(self, context: Context, numbered: Sequence[torch.Tensor]) -> None:
        def slot(value: object) -> object:
            if not is_plain(value):
                raise LookupError
            if not isinstance(value, torch.Tensor):
                return value
            places = [(fakes.storage_id(t), Layout.of(t)) for t in numbered]
            return _Slot({place: n for n, place in enumerate(places)}[fakes.storage_id(value), Layout.of(value)])

        self.saved = _map(slot, context.saved_tensors)
        self.attributes = {name: _map(slot, value) for name, value in vars(context).items()}
        self.materialize = context._materialize
        self.non_differentiable = {s.number for s in _map(slot, context._non_differentiable)}
        found = [leaf.number for leaf in leaves([self.saved, *self.attributes.values()]) if isinstance(leaf, _Slot)]
        self.numbers = list(dict.fromkeys(found))


class Direct(Gradient):
    """Saves exactly what `setup_context` picks, and calls the formula without autograd's engine."""

    @classmethod
    def attempt(cls, problem: Problem, formula: Formula, differentiable: Sequence[int]) -> Direct | None:
        if problem.invocation.has_unknown_number:
            return None
        backward = PythonBackward(problem, formula)
        try:
            with fakes.faking():
                blanks = [blank(problem, n).requires_grad_(n in problem.wanted) for n in range(len(problem.specs))]
                with KernelSpy() as spy:
                    context = backward.set_up(blanks)
            selection = _Selection(context, blanks)
        except Exception:
            return None
        return None if spy.others_ran else cls(backward, blanks, selection, differentiable)

    def __init__(
        self, backward: PythonBackward, blanks: list[torch.Tensor], selection: _Selection, differentiable: Sequence[int]
    ) -> None:
        super().__init__(backward.problem, [n for n in differentiable if n not in selection.non_differentiable])
        self._backward, self._blanks, self._selection = backward, blanks, selection
        self._last_selected = selection
        self._latest: Proxy | None = None
        self._specs = self.problem.specs
        self._outputs = self.problem.output_numbers
        tracked = {*self.problem.wanted, *self.differentiable}
        self._tracked = [position for position, number in enumerate(selection.numbers) if number in tracked]

    def forward_line(self, numbered: Sequence[TensorProxy]) -> BoundSymbol | None:
        """An attribute may come from mutable state, unless it is one of the arguments or describes a tensor."""
        constants = [x for x in leaves(self.problem.invocation.arguments) if isinstance(x, (float, str))]

        def is_fixed(value: object) -> bool:
            if isinstance(value, (list, tuple)) and type(value) in (list, tuple):
                return all(map(is_fixed, value))
            return isinstance(value, (_Slot, torch.Size, torch.dtype, torch.device)) or id(value) in map(id, constants)

        if all(map(is_fixed, self._selection.attributes.values())):
            return None
        self._latest = opaque_value()
        return Opaque("setup_context", self._select_again, self._latest, reads_state=True).bind(output=self._latest)

    def _select_again(self) -> _Selection:
        selection = _Selection(self._backward.set_up(self._blanks), self._blanks)
        if not set(selection.numbers) <= set(self._selection.numbers):
            raise UnsupportedCallError(
                f"The setup_context of {self.problem.invocation.op.full_name} now saves other tensors than it did "
                "for the same arguments. Pass the state that it reads as an argument, or call thunder.jit again."
            )
        # The same object each time lets a CUDA graph of the backward be reused.
        if vars(selection) != vars(self._last_selected):
            self._last_selected = selection
        return self._last_selected

    def backward(
        self, numbered: Sequence[TensorProxy], extras: Sequence[Proxy], grads: list[TensorProxy]
    ) -> Sequence[TensorProxy | None]:
        saved = [numbered[number] for number in self._selection.numbers]
        run = self._shortcut() or self._run
        return self.opaque_backward(run, *saved, *grads, *([] if self._latest is None else [self._latest]))

    def _shortcut(self) -> Callable[..., list[torch.Tensor | None]] | None:
        """`_run`, where the line's arguments are already what the formula takes: the saved tensors, then gradients."""
        selection, backward, result = self._selection, self._backward, self.problem.invocation.result
        attributes, count = selection.attributes, len(selection.numbers)
        if (
            self._latest is not None
            or not selection.materialize
            or selection.saved != tuple(map(_Slot, selection.numbers))
            or any(isinstance(value, _Slot) or type(value) in (list, tuple) for value in attributes.values())
            or not all(isinstance(part, TensorSpec) for part in (result if isinstance(result, tuple) else (result,)))
            or self.differentiable != tuple(self._outputs)
        ):
            return None
        layouts = enumerate(self.problem.layouts[number] for number in selection.numbers)
        known_strides = [(position, layout.strides) for position, layout in layouts if layout is not None]
        formula, needs_input_grad, tracked = backward.formula.backward, backward.needs_input_grad, self._tracked
        assert formula is not None

        def run(*args: torch.Tensor) -> list[torch.Tensor | None]:
            for position, strides in known_strides:
                if args[position].stride() != strides:
                    return self._run(*args)
            context = Context(needs_input_grad)
            context.saved_tensors = _requiring_grad(args[:count], tracked)
            if attributes:
                vars(context).update(attributes)
            return backward.wanted_among(formula(context, *args[count:]))

        return run

    def _run(self, *args: Any) -> list[torch.Tensor | None]:
        selection = self._selection if self._latest is None else args[-1]
        numbers, layouts = self._selection.numbers, self.problem.layouts
        laid_out = tuple(impose(layouts[number], tensor) for number, tensor in zip(numbers, args))
        saved = dict(zip(numbers, _requiring_grad(laid_out, self._tracked)))

        def fill(value: object) -> Any:
            return saved[value.number] if type(value) is _Slot else value

        context = Context(self._backward.needs_input_grad)
        context.saved_tensors = tuple(map(fill, selection.saved))
        for name, value in selection.attributes.items():
            setattr(context, name, _map(fill, value))
        given = {n: grad for n, grad in zip(self.differentiable, args[len(numbers) :]) if not stands_for_none(grad)}
        if selection.materialize:
            return self._backward(context, [given[n] if n in given else zeros(self._specs[n]) for n in self._outputs])
        return self._backward(context, [given.get(n) for n in self._outputs])
