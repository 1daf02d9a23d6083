"""A call's error, and its GPU time from torch's profiler."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Timing:
    """The sum of one call's kernel times: its median, and the distance between its quartiles."""

    median_us: float
    spread_us: float
    kernels: tuple[str, ...]


def measure(call: Callable[[], Any], repeats: int = 20) -> Timing:
    for _ in range(3):
        call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    count, rest = divmod(len(events), repeats)
    if rest or not count:
        raise RuntimeError(f"The profiler saw {len(events)} kernels in {repeats} equal calls.")
    totals = [sum(event.device_time for event in events[i : i + count]) for i in range(0, len(events), count)]
    lower, median, upper = statistics.quantiles(totals, n=4)
    return Timing(median, upper - lower, tuple(event.name for event in events[:count]))


def relative_error(got: Any, expected: Any) -> float:
    """Of the worst output, in the Euclidean norm."""
    got, expected = (result if isinstance(result, tuple) else (result,) for result in (got, expected))
    return max(float((a.float() - b.float()).norm() / b.float().norm()) for a, b in zip(got, expected, strict=True))
