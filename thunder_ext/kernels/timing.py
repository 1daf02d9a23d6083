"""Timing one candidate on the GPU."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable

import filelock
import torch

from . import choices

_REPEATS = 9
# No GPU fills the scratch tensor sooner.
_FILL_BYTES, _FILL_SECONDS = 2**28, 5e-5


class Stopwatch:
    def __init__(self) -> None:
        gpu = torch.cuda.get_device_properties()
        self._scratch = torch.empty(_FILL_BYTES, dtype=torch.uint8, device="cuda")
        self._lock = filelock.FileLock(choices.directory() / f"{gpu.uuid}.lock")

    def microseconds(self, call: Callable[[], object]) -> float:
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
