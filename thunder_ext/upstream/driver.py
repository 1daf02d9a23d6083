"""Asking the CUDA driver what a function would launch, and launching that again."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_LEGACY_STREAM = 1
_recording = threading.Lock()


class NotRepeatable(Exception):
    """The launch is of a kind that is left to whoever made it."""


@functools.cache
def api() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(result: Sequence[Any]) -> Any:
    error, *values = result
    if error != api().CUresult.CUDA_SUCCESS:
        raise NotRepeatable(f"the driver answered {error!r}")
    return values[0] if values else None


@functools.cache
def _own_stream(device: int) -> torch.cuda.Stream:
    """Torch hands out each of its streams many times over, and another thread's work must not be recorded."""
    handle = _checked(api().cuStreamCreate(api().CUstream_flags.CU_STREAM_NON_BLOCKING))
    return torch.cuda.ExternalStream(int(handle), device)


class Launch:
    """One kernel's launch. Each of its `parameters` starts with an address, and only those can be changed."""

    def __init__(self, node: Any, device: int) -> None:
        cuda, attributes = api(), api().CUkernelNodeAttrID
        p = _checked(cuda.cuGraphKernelNodeGetParams(node))
        cluster = _checked(cuda.cuGraphKernelNodeGetAttribute(node, attributes.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION))
        if cluster.clusterDim.x > 1 or not p.kernelParams:
            raise NotRepeatable("it has clusters, or its parameters are packed")
        self.parameters = _parameters(p.func, p.kernelParams)
        lengths = [math.ceil(len(parameter) / 8) for parameter in self.parameters]
        self._starts = [0, *itertools.accumulate(lengths)][:-1]
        padded = b"".join(parameter.ljust(8 * length, b"\0") for parameter, length in zip(self.parameters, lengths))
        self._words = (ctypes.c_uint64 * sum(lengths)).from_buffer_copy(padded)
        self._table = (ctypes.c_void_p * len(lengths))(*(ctypes.addressof(self._words) + 8 * i for i in self._starts))
        self.addresses = [self._words[start] for start in self._starts]
        sizes = p.gridDimX, p.gridDimY, p.gridDimZ, p.blockDimX, p.blockDimY, p.blockDimZ, p.sharedMemBytes
        together = _checked(cuda.cuGraphKernelNodeGetAttribute(node, attributes.CU_LAUNCH_ATTRIBUTE_COOPERATIVE))
        launch = cuda.cuLaunchCooperativeKernel if together.cooperative else cuda.cuLaunchKernel
        self._launch = functools.partial(launch, cuda.CUfunction(int(p.func)), *sizes)
        self._rest = ctypes.addressof(self._table), *[0] * (not together.cooperative)
        self._device, self._lock = device, threading.Lock()

    def __call__(self, addresses: Sequence[int]) -> bool:
        """On the current stream. False if the driver refuses, as it does on a thread that has no context yet."""
        stream = torch._C._cuda_getCurrentRawStream(self._device) or _LEGACY_STREAM
        with self._lock:
            words = self._words
            for start, address in zip(self._starts, addresses):
                words[start] = address
            return not self._launch(stream, *self._rest)[0].value


def _parameters(function: Any, table: int) -> list[bytes]:
    found: list[bytes] = []
    # The driver tells their number only by refusing the one after the last.
    while (info := api().cuFuncGetParamInfo(function, len(found)))[0] == api().CUresult.CUDA_SUCCESS:
        place = ctypes.c_void_p.from_address(table + len(found) * ctypes.sizeof(ctypes.c_void_p))
        found.append(ctypes.string_at(place, info[2]))
    return found


def record(fn: Callable[[], T], device: int) -> tuple[T, Launch, int]:
    """Call `fn`, but run none of its launches. Returns its result, its last launch, and how many came before."""
    cuda = api()
    with _recording, torch.cuda.stream(stream := _own_stream(device)):
        _checked(cuda.cuStreamBeginCapture(stream.cuda_stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            result = fn()
        finally:
            ended = cuda.cuStreamEndCapture(stream.cuda_stream)
    graph = _checked(ended)
    try:
        count = cuda.cuGraphGetNodes(graph)[2]
        nodes = _checked(cuda.cuGraphGetNodes(graph, count)) if count else []
        if not nodes or _checked(cuda.cuGraphNodeGetType(nodes[-1])) != cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
            raise NotRepeatable("it does not end in a kernel")
        return result, Launch(nodes[-1], device), count - 1
    finally:
        cuda.cuGraphDestroy(graph)
