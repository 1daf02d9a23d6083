"""Timing one candidate on the GPU, and judging its results."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import filelock
import torch

from . import choices
from .definition import Runner

_REPEATS = 9
# No GPU fills the scratch tensor sooner.
_FILL_BYTES, _FILL_SECONDS = 2**28, 5e-5


class Stopwatch:
    def __init__(self) -> None:
        gpu = torch.cuda.get_device_properties()
        self._scratch = torch.empty(_FILL_BYTES, dtype=torch.uint8, device="cuda")
        self._lock = filelock.FileLock(choices.directory() / f"{gpu.uuid}.lock")

    def microseconds(self, call: Callable[[], Any]) -> float:
        """The GPU's time for the best of a few runs. Other work on it can only make a run slower."""
        event = functools.partial(torch.cuda.Event, enable_timing=True)
        spans = [(event(), event()) for _ in range(_REPEATS)]
        with contextlib.ExitStack() as stack:
            # Processes that tune on one GPU take turns, if they can.
            with contextlib.suppress(OSError):
                stack.enter_context(self._lock)
            began = time.perf_counter()
            call()
            # Filling empties the cache, and has to keep the GPU busy until the host has made the launches.
            fills = min(2 + int(2 * (time.perf_counter() - began) / _FILL_SECONDS), 200)
            for start, end in spans:
                for _ in range(fills):
                    self._scratch.zero_()
                start.record()
                call()
                end.record()
            spans[-1][1].synchronize()
        return min(1000 * start.elapsed_time(end) for start, end in spans)


def with_copies(args: Sequence[Any], written: Sequence[int]) -> list[Any]:
    return [arg.clone() if position in written else arg for position, arg in enumerate(args)]


def outcome(run: Runner, args: Sequence[Any], written: Sequence[int]) -> list[torch.Tensor]:
    """What `run` returns, then what it would have written into the arguments at those positions."""
    copies = with_copies(args, written)
    return [*run(copies), *(copies[position] for position in written)]


def agree(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], precision: float) -> bool:
    """Whether they differ by no more than the order of a sum, or one rounding, explains.

    `precision` is that of the narrowest float on the way to them.
    """
    return len(results) == len(expected) and all(_agrees(a, b, precision) for a, b in zip(results, expected))


def _agrees(got: torch.Tensor, expected: torch.Tensor, precision: float) -> bool:
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if not got.is_floating_point():
        return torch.equal(got, expected)
    # As a part of the whole tensor's norm.
    limit = max(precision, {1: 2e-2, 2: torch.finfo(got.dtype).eps, 4: 1e-5, 8: 1e-13}[got.element_size()])
    wide = torch.float64 if got.dtype is torch.float64 else torch.float32
    totals = torch.zeros(3, dtype=torch.float64, device=got.device)
    for parts in zip(got.flatten().split(2**26), expected.flatten().split(2**26)):
        a, b = (part.to(wide) for part in parts)
        finite = b.isfinite()
        others_differ = ~(finite | (a == b) | (a.isnan() & b.isnan()))
        sizes = [torch.linalg.vector_norm(torch.where(finite, x, 0), dtype=torch.float64) for x in (a - b, b)]
        totals += torch.stack([*sizes, others_differ.any().double()]).square()
    error, size, unlike = totals.sqrt().tolist()
    return not unlike and error <= limit * size
