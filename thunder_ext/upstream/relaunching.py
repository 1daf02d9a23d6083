"""Launching a kernel that was scheduled whole without nvFuser, which works its launch out anew on every call.

A kernel takes its inputs, its outputs and then its scratch buffers, each as an address, sizes and strides. From one
call to the next only the addresses change.
"""

from __future__ import annotations

import logging
import math
import os
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import brief
from . import driver
from .driver import NotRepeatable
from .fakes import storage_id

_log = logging.getLogger("thunder_ext.launch")

Run = Callable[[Sequence[Any]], list[torch.Tensor]]

# nvFuser's semaphores are of this type, and start from zero.
_SEMAPHORE = "int64_t"
_ITEM_BYTES = {_SEMAPHORE: 8, "double": 8, "float": 4}
_ALIGNMENT = 512


class Relauncher:
    """Stands in for `run`, which only ever gets tensors of one layout. It writes the arguments at `written`."""

    def __init__(self, run: Run, source: Callable[[], str], written: Sequence[int], device: int) -> None:
        self._run, self._source, self._written, self._device = run, source, written, device
        self._has_tried = False
        self.launch: driver.Launch | None = None

    def __call__(self, args: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if torch._C._cuda_getDevice() != self._device:
            return self._run(args)
        if not self._has_tried and not torch.cuda.is_current_stream_capturing():
            self._has_tried = True
            try:
                self.launch = self._learn(args)
            except (NotRepeatable, ImportError, RuntimeError) as error:
                _log.debug("nvFuser goes on launching a kernel itself: %s", brief(error))
        if self.launch is None:
            return self._run(args)
        outputs = [torch.empty_strided(shape, strides, dtype=t, device=d) for shape, strides, t, d in self._outputs]
        outputs += map(args.__getitem__, self._written)
        addresses = [*map(torch.Tensor.data_ptr, args), *map(torch.Tensor.data_ptr, outputs)]
        if self._scratch:
            blocks = [make(size, dtype=torch.uint8, device=self._device) for make, size in self._blocks]
            addresses += [blocks[block].data_ptr() + offset for block, offset in self._scratch]
        return outputs if self.launch(addresses) else self._run(args)

    def _learn(self, args: Sequence[torch.Tensor]) -> driver.Launch:
        # nvFuser would keep zeros that the recording never writes.
        if "reuse_zeroed_memory" in os.environ.get("NVFUSER_ENABLE", ""):
            raise NotRepeatable("nvFuser reuses zeroed memory")
        declared = tensor_parameters(self._source())
        outputs, launch, fills = driver.record(lambda: self._run(args), self._device)
        given, new = [*args, *outputs], outputs[: len(outputs) - len(self._written)]
        if len(declared) != len(launch.parameters) or launch.addresses[: len(given)] != [t.data_ptr() for t in given]:
            raise NotRepeatable("its parameters are not its inputs and outputs")
        if [t.data_ptr() for t in outputs[len(new) :]] != [args[position].data_ptr() for position in self._written]:
            raise NotRepeatable("its last outputs are not the arguments that it writes")
        lent, own = ({*map(storage_id, tensors)} for tensors in (args, new))
        if len(own - lent) < len(new) or any(t.storage_offset() for t in new):
            raise NotRepeatable("an output is a view")
        if fills != sum(item == _SEMAPHORE for item, _ in declared[len(given) :]):
            raise NotRepeatable("what it fills with zeros is not just its semaphores")
        self._outputs = [(t.shape, t.stride(), t.dtype, t.device) for t in new]
        self._lay_out_scratch(declared[len(given) :], launch.parameters[len(given) :])
        return launch

    def _lay_out_scratch(self, declared: Sequence[tuple[str, int]], parameters: Sequence[bytes]) -> None:
        """In two blocks, so that one fill serves all the semaphores."""
        sizes = [0, 0]
        self._scratch: list[tuple[int, int]] = []
        for (item, rank), parameter in zip(declared, parameters):
            block = int(item == _SEMAPHORE)
            self._scratch.append((block, sizes[block]))
            sizes[block] += math.ceil(scratch_bytes(item, rank, parameter) / _ALIGNMENT) * _ALIGNMENT
        self._blocks: list[tuple[Any, int]] = [*zip((torch.empty, torch.zeros), sizes)]


def tensor_parameters(source: str) -> list[tuple[str, int]]:
    """The item type and the rank of each of a kernel's parameters, which all have to be tensors."""
    signature = re.search(r"__global__ void [^{]*?\(((?:Tensor<[^()]*?> \w+(?:, )?)+)\) \{", source)
    if signature is None or not re.fullmatch(r"(Tensor<\w+, \d+, \d+> \w+(, )?)+", signature[1]):
        raise NotRepeatable("it takes more than tensors")
    return [(item, int(rank)) for item, rank in re.findall(r"Tensor<(\w+), (\d+),", signature[1])]


def scratch_bytes(item: str, rank: int, parameter: bytes) -> int:
    """A scratch buffer is contiguous. Its indices have 32 or 64 bits."""
    index = {8 + 8 * rank: "i", 8 + 16 * rank: "q"}.get(len(parameter))
    if index is None or item not in _ITEM_BYTES:
        raise NotRepeatable(f"it has a scratch buffer of an unknown kind, {item}")
    return int(math.prod(struct.unpack_from(f"{rank}{index}", parameter, 8)) * _ITEM_BYTES[item])
