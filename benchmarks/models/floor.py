"""The least time that a step could take: its arithmetic, or reading its weights, at this device's own rates."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..measuring import wall_us


class Demand(TorchFunctionMode):
    """Counts the FLOPs of the forward's linears, convolutions and attention, and the bytes of their weights."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self._weights: dict[int, int] = {}

    @property
    def weight_bytes(self) -> int:
        return sum(self._weights.values())

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (functional.linear, functional.conv2d):
            weight = args[1]
            self.flops += 2 * result.numel() * weight.shape[1:].numel()
            self._weights[weight.data_ptr()] = weight.nbytes
        elif func is functional.scaled_dot_product_attention:
            query, key = args[:2]
            self.flops += (1 if kwargs.get("is_causal") else 2) * (query.numel() + result.numel()) * key.shape[-2]
        return result


@dataclass(frozen=True)
class Rates:
    flops_per_s: float
    bytes_per_s: float

    def floor(self, flops: float, weight_bytes: float) -> dict[str, Any]:
        seconds = {"arithmetic": flops / self.flops_per_s, "weights": weight_bytes / self.bytes_per_s}
        limit = max(seconds, key=seconds.__getitem__)
        return {"floor_ms": seconds[limit] * 1e3, "floor_by": limit}

    def __str__(self) -> str:
        return (
            f"The floor is the longer of two times: the step's products and attention at {self.flops_per_s / 1e12:.3g} "
            f"TFLOP/s, as measured on a large product, and reading the weights once at {self.bytes_per_s / 1e12:.3g} "
            "TB/s, as measured on a large copy."
        )


def measure_rates() -> Rates:
    on_gpu = torch.cuda.is_available()
    device, dtype, side, size = ("cuda", torch.bfloat16, 8192, 2**30) if on_gpu else ("cpu", torch.float32, 128, 2**20)
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    source, copy = torch.ones(2, size, device=device, dtype=torch.uint8)
    calls: list[Callable[[], Any]] = [lambda: functional.linear(left, right), lambda: copy.copy_(source)]
    (product_us, _), (copy_us, _) = wall_us(calls, repeats=10, rounds=5)
    return Rates(2 * side**3 / product_us * 1e6, 2 * size / copy_us * 1e6)
