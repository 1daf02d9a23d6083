"""Checking and timing one chain."""

from __future__ import annotations

import argparse
from typing import Any

import torch

from .chains import CHAINS
from .measuring import measure, relative_error
from .ways import WAYS, eager


def run_chain(name: str, options: argparse.Namespace, gpu: Any, compiled: Any) -> list[dict[str, Any]]:
    """Chains compile side by side. Once all have, they take turns on the GPU."""
    chain = CHAINS[name]
    try:
        torch.manual_seed(0)
        inputs = chain.inputs(options.tokens, options.hidden, getattr(torch, options.dtype), "cuda")
        fns = {way: WAYS[way](chain) for way in options.ways}
        with gpu:
            expected = eager(chain)(*inputs)
            torch.cuda.empty_cache()
        outputs = expected if isinstance(expected, tuple) else (expected,)
        # Against eager, which rounds after every op, a fused result differs by about one rounding.
        limit = 4e-2 if any(output.element_size() == 1 for output in outputs) else 1e-2
        errors = {}
        for way, fn in fns.items():
            errors[way] = relative_error(expected if way == "eager" else fn(*inputs), expected)
            torch.cuda.empty_cache()
            if not errors[way] <= limit:
                raise RuntimeError(f"{name}, {way}: the relative error is {errors[way]:.2g}, above {limit}")
    finally:
        compiled.wait()
    with gpu:
        source = torch.randn(2**28, dtype=torch.bfloat16, device="cuda")
        target = torch.empty_like(source)
        bytes_per_us = 2 * source.nbytes / measure(lambda: target.copy_(source)).median_us
        floor = sum(tensor.nbytes for tensor in (*inputs, *outputs)) / bytes_per_us
        rows = [{"way": "floor", "us": floor, "spread_us": 0.0, "kernels": 0, "error": 0.0}]
        for way, fn in fns.items():
            timing = measure(lambda fn=fn: fn(*inputs))
            figures = {"us": timing.median_us, "spread_us": timing.spread_us, "kernels": len(timing.kernels)}
            rows.append({"way": way, **figures, "error": errors[way]})
        source = target = None
        torch.cuda.empty_cache()
    return [{"chain": name, "mode": "forward", **row} for row in rows]
