"""Cross-entropy over many classes with no copy of the logits, and the backward of their linear in a few chunks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..upstream import dynamo, fakes, library
from .compiled import refuse_second_derivative

# From a formula, and the number of columns and the dtype of each of its matrices, to its kernels.
Compile = Callable[[Callable[..., Any], Sequence[tuple[int, torch.dtype]]], Callable[..., Sequence[Tensor]]]

# More chunks would save little more memory, and slow the matrix products.
_CHUNKS, _LEAST_CHUNK_BYTES = 4, 2**24
# In classes. It keeps each chunk aligned for the widest loads.
_CHUNK_STEP = 16


def _row_statistics(logits: Tensor) -> tuple[Tensor, Tensor]:
    wide = logits.float()
    top = wide.amax(-1, keepdim=True)
    return top, (wide - top).exp().sum(-1, keepdim=True).log()


def _logit_gradient(
    dtype: torch.dtype,
    device: torch.device,
    logits: Tensor,
    top: Tensor,
    log_total: Tensor,
    target: Tensor,
    scale: Tensor,
) -> tuple[Tensor]:
    classes = torch.arange(logits.size(-1), dtype=torch.int32, device=device)
    shares = (logits.float() - top - log_total).exp()
    return ((torch.where(classes == target, shares - 1, shares) * scale).to(dtype),)


@dataclass(eq=False)
class CrossEntropy:
    """One call in a graph. `linear` is the input, weight and bias that the logits come from, if it is known."""

    compile: Compile
    ignore_index: int
    reduction: str
    dtype: torch.dtype
    # Whether anything else gets the logits, and so might ask for their gradient.
    are_logits_seen: bool

    def __post_init__(self) -> None:
        self._kernels = functools.cache(self._kernels_for)

    def __call__(self, logits: Tensor, target: Tensor, *linear: Tensor | None) -> Tensor:
        if fakes.has_tangents() or not (fakes.is_plain_tensor(logits) and logits.numel()):
            rows = logits.flatten(0, -2).to(self.dtype)
            return functional.cross_entropy(rows, target, ignore_index=self.ignore_index, reduction=self.reduction)
        return _Differentiable.apply(self, logits, target, *linear)

    def _kernels_for(
        self, is_gradient: bool, width: int, dtype: torch.dtype, device: torch.device
    ) -> Callable[..., Any]:
        if not is_gradient:
            return self.compile(_row_statistics, [(width, dtype)])
        columns = [(1, each) for each in (torch.float32, torch.float32, torch.int32, torch.float32)]
        return self.compile(functools.partial(_logit_gradient, dtype, device), [(width, dtype), *columns])

    def run(self, is_gradient: bool, logits: Tensor, *columns: Tensor) -> Sequence[Tensor]:
        return self._kernels(is_gradient, logits.shape[1], logits.dtype, logits.device)(logits, *columns)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: CrossEntropy, logits: Tensor, target: Tensor, *linear: Tensor | None) -> Tensor:
        rows, counts = logits.detach().flatten(0, -2), (target != loss.ignore_index).unsqueeze(1)
        top, log_total = loss.run(False, rows)
        # Like eager, `gather` raises for a target that is no class.
        classes = target.unsqueeze(1) * counts
        losses = torch.where(counts, log_total - (rows.gather(1, classes) - top), 0.0)
        ctx.loss, weights = loss, counts
        if loss.reduction == "none":
            result = losses.flatten().clone()
        elif loss.reduction == "sum":
            result = losses.sum()
        else:
            result = losses.sum() / (count := counts.sum())
            weights = counts / count
        ctx.save_for_backward(logits, top, log_total, classes, counts, weights, *linear)
        return result.to(loss.dtype)

    @staticmethod
    @dynamo.uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        logits, top, log_total, classes, counts, weights, *linear = ctx.saved_tensors
        loss: CrossEntropy = ctx.loss
        rows, classes = logits.detach().flatten(0, -2), classes.int()
        scale = torch.where(counts, grad.float().reshape(-1, 1) * weights, 0.0).float()

        def gradient(start: int, end: int) -> Tensor:
            return loss.run(True, rows[:, start:end], top, log_total, classes - start, scale)[0]

        is_asked_for = loss.are_logits_seen and (
            library.watches_gradient(logits) or not library.computes_all_gradients()
        )
        with fakes.autocast({}):
            if is_asked_for or not linear:
                return None, gradient(0, rows.shape[1]).view(logits.shape), None, *[None] * len(linear)
            return None, None, None, *_through_linear(gradient, rows, linear[0], linear[1], ctx.needs_input_grad[3:])


def _through_linear(
    gradient: Callable[[int, int], Tensor], logits: Tensor, x: Tensor, weight: Tensor, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """The gradients of the input, weight and bias. Each chunk has some classes, so only the first is a sum of parts."""
    classes, count = logits.shape[1], max(1, min(_CHUNKS, logits.nbytes // _LEAST_CHUNK_BYTES))
    width = -(-classes // (count * _CHUNK_STEP)) * _CHUNK_STEP
    # Under autocast the product was made in the logits' dtype.
    rows = x.flatten(0, -2).to(logits.dtype)
    for_x = rows.new_zeros(rows.shape, dtype=torch.float32) if needed[0] else None
    for_weight = rows.new_empty(weight.shape) if needed[1] else None
    for_bias = rows.new_empty(classes) if needed[2] else None
    for start in range(0, classes, width):
        grad, own = gradient(start, start + width), slice(start, start + width)
        if for_x is not None:
            for_x += grad @ weight[own].to(logits.dtype)
        if for_weight is not None:
            torch.mm(grad.t(), rows, out=for_weight[own])
        if for_bias is not None:
            torch.sum(grad, 0, out=for_bias[own])
        del grad
    return None if for_x is None else for_x.view(x.shape), for_weight, for_bias
