"""Where a step's time goes, as text."""

from __future__ import annotations

import collections
import cProfile
import io
import pstats
from collections.abc import Callable, Sequence

import torch

_HOST_FUNCTIONS = 40
_NAME_WIDTH = 200


def kernel_table(launches: Sequence[tuple[str, float]], steps: int) -> str:
    by_name = collections.defaultdict(list)
    for name, us in launches:
        by_name[name].append(us)
    groups = [("all", [us for _, us in launches])] if launches else []
    groups += sorted(by_name.items(), key=lambda group: -sum(group[1]))
    lines = [
        f"{sum(times) / steps:10.1f}{len(times) / steps:10.1f}{sum(times) / len(times):10.1f}  {name[:_NAME_WIDTH]}"
        for name, times in groups
    ]
    return "\n".join([f"{'µs a step':>10}{'launches':>10}{'µs each':>10}  kernel", *lines])


def host_table(call: Callable[[], None], steps: int) -> str:
    # The backward would otherwise run on a thread of its own.
    with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profile:
        call()
    text = io.StringIO()
    statistics = pstats.Stats(profile, stream=text).strip_dirs()
    for order in ("tottime", "cumtime"):
        statistics.sort_stats(order).print_stats(_HOST_FUNCTIONS)
    return f"The host, over {steps} steps, slowed by Python's profiler:\n{text.getvalue()}"
