"""A call's error, its GPU time from torch's profiler, and its wall time."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "THUNDER_EXT_CACHE")


@dataclass(frozen=True)
class Timing:
    """The sum of one call's kernel times: its median, and the distance between its quartiles."""

    median_us: float
    spread_us: float
    kernels: tuple[str, ...]
    # The most that the call itself holds at once, its results included.
    peak_bytes: int


def cache_variables(folder: Path) -> dict[str, str]:
    """The environment that puts every compiler's cache in the folder."""
    return {name: str(folder / name) for name in _CACHES}


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def kernel_launches(call: Callable[[], Any]) -> list[tuple[str, float]]:
    """The name and the µs of each kernel and copy that the call runs on the GPU."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    # For a whole model, `profile.events()` would take seconds to build its tree.
    return [
        (event.name(), event.duration_ns() / 1e3)
        for event in profile.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation()
    ]


def measure(call: Callable[[], Any], repeats: int = 20) -> Timing:
    for _ in range(3):
        call()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    peak_bytes = torch.cuda.max_memory_allocated() - before
    torch.cuda.synchronize()
    # The profiler now and then loses an event.
    for _ in range(3):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
            for _ in range(repeats):
                call()
            torch.cuda.synchronize()
        events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        count, rest = divmod(len(events), repeats)
        if count and not rest:
            break
    else:
        raise RuntimeError(f"The profiler saw {len(events)} kernels in {repeats} equal calls.")
    events.sort(key=lambda event: event.time_range.start)
    totals = [sum(event.device_time for event in events[i : i + count]) for i in range(0, len(events), count)]
    return Timing(*_median_and_spread(totals), tuple(event.name for event in events[:count]), peak_bytes)


def wall_us(calls: Sequence[Callable[[], Any]], repeats: int = 100, rounds: int = 15) -> list[tuple[float, float]]:
    """Each call's median wall time, and the distance between its quartiles.

    The calls take turns, and each goes first in turn, so that a busy host or a hot GPU costs them alike.
    """
    times: list[list[float]] = [[] for _ in calls]
    for number in range(rounds + 1):
        for index in ((number + place) % len(calls) for place in range(len(calls))):
            synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                calls[index]()
            synchronize()
            times[index].append((time.perf_counter() - start) / repeats * 1e6)
    return [_median_and_spread(found[1:]) for found in times]


def _median_and_spread(times: Sequence[float]) -> tuple[float, float]:
    lower, median, upper = statistics.quantiles(times, n=4)
    return median, upper - lower


def relative_error(got: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """Of the worst result, in the Euclidean norm. NaN if any is."""
    pairs = zip(got, expected, strict=True)
    return float(torch.stack([(a.detach().float() - b.float()).norm() / b.float().norm() for a, b in pairs]).max())
