"""Learning what autograd does with a call, from one forward on fake tensors."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..ops.invocation import replace_tensors
from ..ops.spying import KernelSpy
from ..upstream import fakes, library
from ..upstream.library import Formula
from ..upstream.proxies import TensorSpec, tensors, with_torch_sizes
from .base import Problem


@dataclass(frozen=True)
class Probe:
    differentiable: tuple[int, ...]
    # The tensors whose data the op's autograd kernel saves or reads.
    used: tuple[int, ...]
    # Whether that kernel leaves the computation to the op's device kernel.
    calls_kernel: bool
    formula: Formula | None


def blank(problem: Problem, number: int) -> torch.Tensor:
    """An unfilled tensor with the layout that the numbered one has in eager."""
    spec, layout = problem.specs[number], problem.layouts[number]
    if layout is None:
        return spec.empty()
    return torch.empty_strided(*with_torch_sizes((spec.shape, layout.strides)), dtype=spec.dtype, device=spec.device)


def floating_outputs(problem: Problem) -> tuple[int, ...]:
    specs: list[TensorSpec] = problem.specs
    return tuple(number for number in problem.output_numbers if specs[number].can_have_gradient)


def probe(problem: Problem) -> Probe:
    invocation = problem.invocation
    saved: list[torch.Tensor] = []
    spy = KernelSpy(invocation.op.target)

    def save(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor)
        return tensor.detach()

    try:
        with fakes.faking(unknown_sizes=True, grad=True):
            inputs = [blank(problem, n).requires_grad_(n in problem.wanted) for n in range(len(invocation.inputs))]
            values = fakes.empty_like_specs(replace_tensors(invocation.arguments, inputs))
            with torch.autograd.graph.saved_tensors_hooks(save, lambda t: t), fakes.autocast(invocation.autocast), spy:
                outputs = tensors(invocation.op(values))
    except Exception:
        # It needs real data, so it may need any of it.
        return Probe(floating_outputs(problem), tuple(range(len(problem.specs))), spy.op_arguments is not None, None)
    node = next((output.grad_fn for output in outputs if output.grad_fn is not None), None)
    attributes = getattr(node, "__dict__", {})
    storages = {fakes.storage_id(t) for t in (*saved, *spy.read_by_others, *tensors([*attributes.values()]))}
    opaque = not all(is_plain(value) for name, value in attributes.items() if name != "_pt_metadata")
    return Probe(
        tuple(number for number, output in zip(problem.output_numbers, outputs) if output.requires_grad),
        tuple(n for n, tensor in enumerate([*inputs, *outputs]) if opaque or fakes.storage_id(tensor) in storages),
        spy.op_arguments is not None,
        None if node is None else library.formula_of(node),
    )


def is_plain(value: object) -> bool:
    """Whether `value` can hide no tensor from `tensors`."""
    if isinstance(value, (list, tuple)) and type(value) in (list, tuple, torch.Size):
        return all(map(is_plain, value))
    return value is None or isinstance(value, (bool, int, float, str, torch.dtype, torch.device, torch.Tensor))
