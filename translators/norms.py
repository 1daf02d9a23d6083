"""RMSNorm and LayerNorm, over the last dimension."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from thunder_ext import Decline

from .family import Family
from .formula import Expr, formula


def _rms_norm(x: Expr, weight: Expr | None, eps: float) -> Expr:
    normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return normed if weight is None else normed * weight


def _reference(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    h = x.to(torch.promote_types(x.dtype, torch.float32))
    h = h * (h.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (h if weight is None else h * weight).to(x.dtype)


def _check(x: Tensor, weight: Tensor | None, eps: float) -> bool | Decline:
    return True if x.ndim else Decline("rms_norm needs a last dimension")


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[dict[str, Any]]:
    yield {"x": torch.randn(5, 33).to(device, dtype), "weight": torch.randn(33).to(device, dtype)}


rms_norm = Family("rms_norm", formula(_rms_norm), _reference, _check, None, _samples)
