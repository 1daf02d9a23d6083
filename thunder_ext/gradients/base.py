"""What every way of differentiating a call shares."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ..errors import ThunderExtError
from ..ops.invocation import Invocation
from ..ops.layout import Layout
from ..upstream.proxies import Proxy, TensorProxy, TensorSpec, tensors, varies, with_torch_sizes
from ..upstream.steps import BoundSymbol, Step, get_grad, helper_symbol, put_grad
from .statistics import Halves


@dataclass(frozen=True)
class Problem:
    """A call to differentiate. Tensors are numbered through its tensor inputs and on through its tensor outputs."""

    invocation: Invocation
    name: str
    # The inputs that need a gradient.
    wanted: tuple[int, ...]
    # Each tensor's layout in eager, where known.
    layouts: tuple[Layout | None, ...]
    # The outputs that no gradient can reach.
    unused: frozenset[int] = frozenset()

    @property
    def specs(self) -> list[TensorSpec]:
        return [*self.invocation.inputs, *tensors(self.invocation.outputs)]

    @property
    def varies(self) -> bool:
        return varies([self.invocation.arguments, self.invocation.outputs])

    def label(self, number: int) -> str:
        return f"The backward of {self.invocation.op.full_name}, for `{self.invocation.input_names[number]}`,"

    @property
    def output_numbers(self) -> range:
        return range(len(self.invocation.inputs), len(self.specs))


class Gradient:
    """A way to differentiate one call. `differentiable` numbers the outputs that take part."""

    kind = "original"
    # Whether the original op has to be run by `record`, which returns one more value.
    records = False
    # False for a fused one of an op that has no backward to compare it with.
    has_original = True
    # If it is fused: its lines, their inputs (the numbered tensors, then the cotangents) and the wanted gradients.
    lines: tuple[Sequence[BoundSymbol], Sequence[TensorProxy], Sequence[TensorProxy]] | None = None
    # If it is fused, and the forward does its reductions.
    halves: Halves | None = None

    def __init__(self, problem: Problem, differentiable: Sequence[int]) -> None:
        self.problem, self.differentiable = problem, tuple(differentiable)

    def trace_beside(self, inputs: Sequence[TensorProxy], lines: list[BoundSymbol]) -> list[TensorProxy]:
        """While `lines` are being recorded: trace what goes ahead of the call, and return the `extras` for `emit`."""
        return [] if self.halves is None else self.halves.forward(inputs)

    def forward_line(self, numbered: Sequence[TensorProxy]) -> BoundSymbol | None:
        """A line that has to run in the forward, at some point after the numbered proxies exist."""
        return None

    def record(self, values: Sequence[object]) -> list[object]:
        raise NotImplementedError

    def emit(self, numbered: Sequence[TensorProxy], extras: Sequence[Proxy]) -> None:
        """Trace the backward. `extras` are the proxies that this gradient added to the call's line."""
        grads = [get_grad(numbered[number]) for number in self.differentiable]
        if self.halves is None:
            found = self.backward(numbered, extras, grads)
        else:
            found = self.halves.backward([*numbered, *grads], extras)
        for number, grad in zip(self.problem.wanted, found):
            if grad is not None:
                put_grad(numbered[number], grad)

    def backward(
        self, numbered: Sequence[TensorProxy], extras: Sequence[Proxy], grads: list[TensorProxy]
    ) -> Sequence[TensorProxy | None]:
        """Trace the gradients of the wanted inputs."""
        raise NotImplementedError

    def opaque_backward(self, run: Callable[..., Sequence[torch.Tensor | None]], *args: Proxy) -> Sequence[TensorProxy]:
        """Trace `run(*args)` as the line `<op>_backward`. It returns a gradient or None per wanted input."""
        return _Backward(self.problem, run).emit(*args)


class _Absences(threading.local):
    # While a backward listens: each line of it that has had None for a gradient, and the position of that.
    found: list[tuple[Step, int]] | None = None


absences = _Absences()


class _Backward(Step):
    def __init__(self, problem: Problem, compute: Callable[..., Sequence[torch.Tensor | None]]) -> None:
        super().__init__(helper_symbol(f"{problem.name}_backward"))
        self._compute = compute
        self._specs = [problem.invocation.inputs[number] for number in problem.wanted]
        self._labels = [*map(problem.label, problem.wanted)]

    def new_outputs(self) -> list[TensorProxy]:
        return [spec.proxy() for spec in self._specs]

    def run(self, *args: object) -> Sequence[torch.Tensor | None]:
        grads = self._compute(*args)
        for grad, spec in zip(grads, self._specs):
            fits = type(grad) is torch.Tensor and grad.dtype is spec.dtype and grad.shape == spec.shape
            # A scalar's gradient may also be on another device.
            if not fits or not spec.shape:
                if absences.found is not None:
                    absences.found += [(self, position) for position, own in enumerate(grads) if own is None]
                found = zip(grads, self._specs, self._labels)
                return [zeros(own) if grad is None else fit_to(own, grad, label) for grad, own, label in found]
        return grads


def stand_in_for_none(spec: TensorSpec) -> torch.Tensor:
    """Zeros that an op's own backward gets as None, if it has asked for that."""
    vars(tensor := zeros(spec))["stands_for_none"] = True
    return tensor


def stands_for_none(grad: torch.Tensor) -> bool:
    return "stands_for_none" in vars(grad)


def zeros(spec: TensorSpec) -> torch.Tensor:
    return torch.zeros(with_torch_sizes(spec.shape), dtype=spec.dtype, device=spec.device)


def fit_to(spec: TensorSpec, grad: object, label: str) -> torch.Tensor:
    """What autograd does to a gradient before it passes it on. `label` starts an error's message."""
    if not isinstance(grad, torch.Tensor):
        raise ThunderExtError(f"{label} returned a {type(grad).__name__}. Return a tensor or None.")
    spec = with_torch_sizes(spec)
    if grad.shape != spec.shape:
        extra = grad.ndim - len(spec.shape)
        summed = [d for d in range(grad.ndim) if d < extra or (spec.shape[d - extra] == 1 and grad.shape[d] != 1)]
        reduced = grad.sum(summed, keepdim=True) if summed and extra >= 0 else grad
        if extra < 0 or reduced.shape[extra:] != spec.shape:
            raise ThunderExtError(f"{label} returned a gradient of shape {list(grad.shape)}. Return one like {spec}.")
        grad = reduced.reshape(spec.shape)
    if grad.dtype != spec.dtype:
        grad = (grad.real if grad.is_complex() and not spec.dtype.is_complex else grad).to(spec.dtype)
    return grad if spec.shape or grad.device == spec.device else grad.to(spec.device)


class Refused(Gradient):
    """There is no gradient. As in eager, that is an error only when one is asked for."""

    kind = "none"

    def __init__(self, problem: Problem, differentiable: Sequence[int], message: str) -> None:
        super().__init__(problem, differentiable)
        self._message = message

    def backward(
        self, numbered: Sequence[TensorProxy], extras: Sequence[Proxy], grads: list[TensorProxy]
    ) -> Sequence[TensorProxy | None]:
        def run(*values: torch.Tensor) -> list[None]:
            # Thunder runs its whole backward, with zeros for the outputs that the loss does not use.
            if any((value.float() if value.element_size() == 1 else value).any() for value in values):
                raise RuntimeError(self._message)
            return [None] * len(self.problem.wanted)

        return self.opaque_backward(run, *grads)
