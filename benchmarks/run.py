"""Checking and timing one chain, in a process of its own."""

from __future__ import annotations

import argparse
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch._inductor.config

import thunder_ext

from .chains import CHAINS
from .measuring import measure, relative_error
from .ways import WAYS, written_out


@dataclass(frozen=True)
class Shared:
    """Between the processes. They compile side by side, and once all have, they take turns on the GPU."""

    gpu: Any
    compiled: Any
    # Takes a line for each way that is ready or has failed.
    news: Any


def _as_tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def step(fn: Callable[..., Any], inputs: Sequence[torch.Tensor], cotangents: Sequence[torch.Tensor]) -> list[Any]:
    """The outputs, then the gradients if there are cotangents."""
    outputs = _as_tuple(fn(*inputs))
    if not cotangents:
        return [*outputs]
    trained = [tensor for tensor in inputs if tensor.requires_grad]
    return [*outputs, *torch.autograd.grad(outputs, trained, [c.to(o.dtype) for c, o in zip(cotangents, outputs)])]


class Workload:
    def __init__(self, name: str, trains: bool, options: argparse.Namespace, device: str = "cuda") -> None:
        self.chain = chain = CHAINS[name]
        torch.manual_seed(0)
        self.inputs = chain.inputs(options.tokens, options.hidden, getattr(torch, options.dtype), device)
        outputs = _as_tuple(written_out(chain)(*self.inputs))
        self.cotangents = [torch.randn_like(output) for output in outputs] if trains else []
        for position in chain.trained if trains else ():
            self.inputs[position].requires_grad_()
        wide = [x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in self.inputs]
        self.expected = [result.detach() for result in step(written_out(chain), wide, self.cotangents)]
        self.limit = 4e-2 if any(output.element_size() == 1 for output in outputs) else 1e-2
        gradients = [tensor for tensor in self.inputs if tensor.requires_grad]
        self.bytes = sum(tensor.nbytes for tensor in (*self.inputs, *outputs, *self.cotangents, *gradients))

    def checked(self, fn: Callable[..., Any], *, overwrites: bool = False) -> tuple[Callable[[], Any], float]:
        """The call to time, and its error."""
        inputs, cotangents = self.inputs, self.cotangents
        if overwrites:
            inputs = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
            cotangents = [tensor.clone() for tensor in cotangents]
        call = functools.partial(step, fn, inputs, cotangents)
        if not (error := relative_error(call(), self.expected)) <= self.limit:
            raise ValueError(f"the relative error is {error:.2g}, above {self.limit}")
        return call, error


def _choices(jitted: Any) -> list[str]:
    report = thunder_ext.explain(jitted)
    return [region.choice for region in (*report.regions, *report.backward_regions)]


def run_chain(name: str, modes: Sequence[str], options: argparse.Namespace, shared: Shared) -> list[dict[str, Any]]:
    # The processes are the parallelism. Inductor would start a pool of its own in each.
    torch._inductor.config.compile_threads = 1
    ready = []
    try:
        with shared.gpu:
            workload = Workload(name, modes[0] != "forward", options)
            torch.cuda.empty_cache()
        for mode, way in ((mode, way) for mode in modes for way in options.ways):
            failure = None
            try:
                if (fn := WAYS[way](workload.chain, mode)) is not None:
                    # Eager's temporaries are too large for all the processes to have them at once.
                    with shared.gpu if way == "eager" else contextlib.nullcontext():
                        call, error = workload.checked(fn, overwrites=way == "liger")
                        torch.cuda.empty_cache()
                    extras = {"choices": _choices(fn)} if way == "fused_tuned" else {}
                    ready.append((call, {"mode": mode, "way": way, "error": error, **extras}))
            except Exception as error:
                failure = f"{type(error).__name__}: {error}"[:600]
            shared.news.put((f"{name}, {mode}, {way}", failure))
        workload.expected = []
        torch.cuda.empty_cache()
    finally:
        shared.compiled.wait()
    with shared.gpu:
        floor = {"us": workload.bytes / _bytes_per_us(), "spread_us": 0.0, "kernels": 0, "peak_bytes": 0, "error": 0.0}
        rows = [{"mode": modes[0], "way": "floor", **floor}]
        for call, row in ready:
            timing = measure(call)
            figures = {"us": timing.median_us, "spread_us": timing.spread_us, "kernels": len(timing.kernels)}
            rows.append({**row, **figures, "peak_bytes": timing.peak_bytes})
        torch.cuda.empty_cache()
    return [{"chain": name, **row} for row in rows]


def _bytes_per_us() -> float:
    source = torch.randn(2**28, dtype=torch.bfloat16, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / measure(lambda: target.copy_(source)).median_us
