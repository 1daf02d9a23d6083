"""The sum of all elements in the CuTe DSL. Only this file needs `pip install nvidia-cutlass-dsl==4.3.5`."""

import functools

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute
from cutlass.cute.runtime import make_ptr

WARP, MAX_BLOCKS = 32, 4096


@cute.kernel
def sum_kernel(values: cute.Tensor, sums: cute.Tensor, count: Int32):
    """Each block is one warp, and writes the sum of its share of the values."""
    lane, block, blocks = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    total = Float32(0.0)
    for index in range(block * WARP + lane, count, blocks * WARP):
        total += values[index]
    for step in cutlass.range_constexpr(5):
        total += cute.arch.shuffle_sync_bfly(total, 1 << step)
    if lane == 0:
        sums[block] = total


@cute.jit
def launch(source: cute.Pointer, destination: cute.Pointer, count: Int32, blocks: Int32, stream: CUstream):
    values = cute.make_tensor(source, cute.make_layout(count))
    sums = cute.make_tensor(destination, cute.make_layout(blocks))
    sum_kernel(values, sums, count).launch(grid=(blocks, 1, 1), block=(WARP, 1, 1), stream=stream)


def _arguments(source, destination, count, blocks, stream):
    pointers = [make_ptr(Float32, at, cute.AddressSpace.gmem, assumed_align=4) for at in (source, destination)]
    return *pointers, Int32(count), Int32(blocks), CUstream(stream)


@functools.cache
def compiled(device):
    """Addresses and sizes are arguments, so one compilation serves every call on a device."""
    return cute.compile(launch, *_arguments(0, 0, 1, 1, 0))


def _partial_sums(values, blocks):
    sums, stream = values.new_empty(blocks), torch.cuda.current_stream().cuda_stream
    compiled(values.device)(*_arguments(values.data_ptr(), sums.data_ptr(), values.numel(), blocks, stream))
    return sums


def total(x):
    """Two passes, where atomic adds would give another rounding on each run."""
    if x.dtype is not torch.float32 or x.numel() > 2**30:
        raise ValueError(f"cute_example::total takes up to 2**30 float32 values, not {x.numel()} of {x.dtype}.")
    with torch.cuda.device(x.device):
        blocks = min(x.numel() // WARP + 1, MAX_BLOCKS)
        return _partial_sums(_partial_sums(x.contiguous(), blocks), 1).reshape(())
