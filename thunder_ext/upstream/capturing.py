"""Recording what a function launches as a CUDA graph."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from . import driver

T = TypeVar("T")
DEVICE_TYPE = "cuda"

_MOST_BRANCHES = 8

_capturing = threading.RLock()
# While a Recorder records: its stream, and those that have branched off since all were last joined.
_streams: list[torch.cuda.Stream] = []


def current_stream(device: torch.device) -> int | None:
    """What tells the stream that a replay would run on. None inside someone else's capture."""
    return None if torch.cuda.is_current_stream_capturing() else torch._C._cuda_getCurrentRawStream(device.index)


def hooks_saved_tensors() -> bool:
    """Whether a checkpoint or an offload around the call takes over what autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def can_branch() -> bool:
    """Whether what this thread launches goes into a graph of thunder_ext's."""
    return bool(_streams) and torch.cuda.current_stream() in _streams


def in_branches(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """The jobs' results. In the graph they run at the same time, so none may write what another touches.

    Torch reuses a stream's memory without waiting for other streams. So a branch always begins by waiting, and the
    caller keeps all inputs alive.
    """
    here, first = torch.cuda.current_stream(), len(_streams)
    if first + len(jobs) > _MOST_BRANCHES:
        return [job() for job in jobs]
    is_outermost = first == 1
    branches = [driver.own_stream(here.device.index, first + number) for number in range(len(jobs) - 1)]
    _streams.extend(branches)
    for branch in branches:
        branch.wait_stream(here)
    try:
        results = []
        for job, stream in zip(jobs, (here, *branches)):
            with torch.cuda.stream(stream):
                results.append(job())
        return results
    finally:
        for branch in branches:
            here.wait_stream(branch)
        if is_outermost:
            del _streams[1:]


class Recorder:
    """For a forward and its backwards. Autograd runs a backward on the stream that its forward ran on."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def run(self, fn: Callable[[], T]) -> T:
        with torch.cuda.device(self._device):
            outer = torch.cuda.current_stream()
            self._stream.wait_stream(outer)
            try:
                with torch.cuda.stream(self._stream):
                    return fn()
            finally:
                outer.wait_stream(self._stream)

    def record(self, fn: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """What replays `fn`, and the result that each replay fills. Nothing runs on the GPU."""
        graph = torch.cuda.CUDAGraph()

        def captured() -> T:
            with _own_workspaces(), _refusing_to_wait():
                graph.capture_begin(capture_error_mode="thread_local")
                _streams.append(self._stream)
                try:
                    return fn()
                finally:
                    _streams.clear()
                    graph.capture_end()

        with _capturing:
            return graph.replay, self.run(captured)


@contextlib.contextmanager
def _own_workspaces() -> Iterator[None]:
    """cuBLAS's workspace has to come from the graph's own memory, or someone else may free it."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Torch then raises before it waits for the GPU. If the driver refused, it would spoil the random generator."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
