"""Cross-entropy over many classes with no copy of the logits, and the backward of their linear in a few chunks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from ..upstream import dynamo, fakes, library
from .compiled import refuse_second_derivative

# Runs a formula on matrices that have equally many rows, by kernels that it compiles once.
Fusing = Callable[..., Sequence[Tensor]]

# More chunks would save little more memory, and slow the matrix products.
_CHUNKS, _LEAST_CHUNK_BYTES = 4, 2**24
# In classes. It keeps each chunk aligned for the widest loads.
_CHUNK_STEP = 16
_SHORTEST_PART, _LONGEST_PART, _VECTOR = 1024, 16384, 8


def _row_statistics(logits: Tensor) -> tuple[Tensor, Tensor]:
    wide = logits.float()
    # A part of a row may be all minus infinity.
    top = wide.amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
    # The kernel is bound by its instructions, and `exp2` takes fewer than `exp`.
    return top, ((wide - top) * math.log2(math.e)).exp2().sum(-1, keepdim=True).log()


def _parts_of_a_row(logits: Tensor) -> int:
    """A long row needs a cluster of blocks, and such a kernel is slower to launch and is not kept on disk."""
    width = logits.shape[1]
    counts = range(-(-width // _LONGEST_PART), width // _SHORTEST_PART + 1) if logits.is_contiguous() else ()
    return next((count for count in counts if width % (count * _VECTOR) == 0), 1)


@functools.cache
def _logit_gradient(dtype: torch.dtype, device: torch.device) -> Callable[..., tuple[Tensor]]:
    def formula(logits: Tensor, top: Tensor, log_total: Tensor, target: Tensor, scale: Tensor) -> tuple[Tensor]:
        classes = torch.arange(logits.size(-1), dtype=torch.int32, device=device)
        shares = (logits.float() - top - log_total).exp()
        return ((torch.where(classes == target, shares - 1, shares) * scale).to(dtype),)

    return formula


class Rows(NamedTuple):
    """What is known of each row of logits, as columns."""

    top: Tensor
    log_total: Tensor
    classes: Tensor
    counts: Tensor

    @classmethod
    def of(cls, logits: Tensor, target: Tensor, ignore_index: int, fusing: Fusing) -> Rows:
        count = _parts_of_a_row(logits)
        top, log_total = (x.view(-1, count) for x in fusing(_row_statistics, logits.reshape(len(logits) * count, -1)))
        if count > 1:
            tops, top = top, top.amax(-1, keepdim=True)
            log_total = (log_total + (tops - top)).exp().sum(-1, keepdim=True).log()
        counts = (target != ignore_index).unsqueeze(1)
        return cls(top, log_total, target.unsqueeze(1) * counts, counts)

    def losses(self, logits: Tensor) -> Tensor:
        """Like eager, it raises for a target that is no class."""
        return torch.where(self.counts, self.log_total - (logits.gather(1, self.classes) - self.top), 0.0)

    def gradients(self, logits: Tensor, grad: Tensor, fusing: Fusing) -> Callable[[int, int], Tensor]:
        """Given that of each row's loss: from a range of classes to the gradient of their logits."""
        formula, classes = _logit_gradient(logits.dtype, logits.device), self.classes.int()
        scale = torch.where(self.counts, grad.float().reshape(-1, 1), 0.0)
        return lambda start, end: fusing(
            formula, logits[:, start:end], self.top, self.log_total, classes - start, scale
        )[0]


@dataclass(frozen=True)
class CrossEntropy:
    """One call in a graph. `linear` is the input, weight and bias that the logits come from, if it is known."""

    fusing: Fusing
    ignore_index: int
    reduction: str
    dtype: torch.dtype
    # Whether anything else gets the logits, and so might ask for their gradient.
    are_logits_seen: bool

    def __call__(self, logits: Tensor, target: Tensor, *linear: Tensor | None) -> Tensor:
        if fakes.has_tangents() or not (fakes.is_plain_tensor(logits) and logits.numel()):
            rows = logits.flatten(0, -2).to(self.dtype)
            return functional.cross_entropy(rows, target, ignore_index=self.ignore_index, reduction=self.reduction)
        return _Differentiable.apply(self, logits, target, *linear)


class _Context(library.FunctionContext, Protocol):
    # Tensors, apart from a bias that is None.
    saved_tensors: tuple[Any, ...]
    loss: CrossEntropy


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, loss: CrossEntropy, logits: Tensor, target: Tensor, *linear: Tensor | None) -> Tensor:
        matrix = logits.detach().flatten(0, -2)
        rows = Rows.of(matrix, target, loss.ignore_index, loss.fusing)
        ctx.loss, losses = loss, rows.losses(matrix)
        ctx.save_for_backward(logits, *rows, *linear)
        if loss.reduction == "none":
            return losses.flatten().to(loss.dtype, copy=True)
        return (losses.sum() / rows.counts.sum() if loss.reduction == "mean" else losses.sum()).to(loss.dtype)

    @staticmethod
    @dynamo.uncompiled
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        logits, top, log_total, classes, counts, *linear = ctx.saved_tensors
        loss: CrossEntropy = ctx.loss
        matrix, grad = logits.detach().flatten(0, -2), grad.float() / (counts.sum() if loss.reduction == "mean" else 1)
        gradient = Rows(top, log_total, classes, counts).gradients(matrix, grad, loss.fusing)
        is_watched = library.watches_gradient(logits) or not library.computes_all_gradients()
        with fakes.autocast({}):
            if not linear or (loss.are_logits_seen and is_watched):
                return None, gradient(0, matrix.shape[1]).view(logits.shape), None, *[None] * len(linear)
            return None, None, None, *_through_linear(gradient, matrix, linear[0], linear[1], ctx.needs_input_grad[3:])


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
