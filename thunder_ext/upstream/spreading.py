"""Scheduling a definition by hand, with each step a loop of its own over what one thread holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import nvfuser
from .nvfuser_types import FusionDefinition, NvValue
from .scheduling import parallel_type

# Lowering with it walks every path through the definition.
SLOW_OPTION = "index_hoist"
# The elements that one thread brings to a scan. nvFuser's Python enum has no name for it.
_GROUP = 14
Dim = tuple[NvValue, int]


def spread(
    fd: FusionDefinition,
    blocks: Sequence[Sequence[Dim]],
    shared: Sequence[Dim],
    *,
    threads: int,
    run: int,
    vectors: dict[NvValue, int],
) -> None:
    """Inside `defining`. Nothing is inlined, since that is where nvFuser lists the chains.

    `vectors` has how many elements move at once, for a copy from or to memory.
    """
    nv, fusion = nvfuser.api(), fd.fusion
    scans = [x for x in fusion.vals() if x.is_tensor() and "= scan(" in str(x.definition())]
    # A scan fills its operand's unused places, so that has to be its own.
    scanned = [x.definition().input(0).cache_after(cached_uses=[x.definition()]) for x in scans]
    model = nv.idm.IdModel(fusion)
    exact = model.maybe_build_graph(nv.IdMappingMode.exact).disjoint_val_sets()
    roles = {"shared": shared, **dict(zip(("grid_x", "grid_y", "grid_z"), blocks))}
    seeds = [(_domains(tensor)[dim], role) for role, dims in roles.items() for tensor, dim in dims]

    def role_of(domain: Any) -> str | None:
        return next((role for seed, role in seeds if exact.strict_are_mapped(domain, seed)), None)

    tensors = [x for x in fusion.vals() if x.is_tensor() and x.definition() is not None]
    for tensor, found in [(x, [*map(role_of, x.get_loop_domain())]) for x in tensors]:
        width = vectors.get(tensor)
        for place, role in reversed([*enumerate(found)]):
            if role == "shared":
                tensor.split(place, run)
                # A scan needs all of a thread's elements side by side.
                tensor.split(place, threads, inner_split=not scans)
                tensor.axis(place + (not scans)).parallelize(parallel_type("block_x"))
            elif role is not None:
                if role == "grid_x" and not shared:
                    tensor.split(place, threads)
                    tensor.axis(place + 1).parallelize(parallel_type("block_x"))
                tensor.axis(place).parallelize(parallel_type(role))
        if tensor in (*scans, *scanned):
            tensor.merge(-2, -1)
        if tensor in scans:
            tensor.axis(-1).parallelize(nv.ParallelType(_GROUP))
        if width is not None:
            tensor.split(-1, width)
            tensor.axis(-1).parallelize(parallel_type("vectorize"))
        if "shared" in found:
            _reduce_in_each_thread_first(tensor)
        elif shared:
            _hand_to_all_threads(tensor)


def _domains(tensor: Any) -> list[Any]:
    return [domain for domain in tensor.get_logical_domain() if not domain.is_reduction()]


def _kinds(tensor: Any) -> list[str]:
    """Only the printed form tells, as in `rthreadIdx.x7{128}` or `bS4{1}`."""
    return [str(domain).partition("{")[0].rstrip("0123456789") for domain in tensor.get_loop_domain()]


def _reduce_in_each_thread_first(tensor: Any) -> None:
    if "rthreadIdx.x" in (kinds := _kinds(tensor)):
        tensor.rfactor([place for place, kind in enumerate(kinds) if kind == "rS"])


def _hand_to_all_threads(tensor: Any) -> None:
    """A block's reduction ends in its first thread."""
    if places := [place for place, kind in enumerate(_kinds(tensor)) if kind == "bS"]:
        tensor.axis(places[-1]).parallelize(parallel_type("block_x"))


def compile_spread(
    fd: FusionDefinition, args: Sequence[object], *, has_few_elements: bool
) -> tuple[Callable[[Sequence[object]], list[torch.Tensor]], Callable[[], str]]:
    """Inside `defining`, with `SLOW_OPTION` off. What runs it, and what gives its source."""
    nv = nvfuser.api()
    launch, compiler, kernel = nv.LaunchParams(), nv.CompileParams(), nv.KernelExecutor()
    compiler.enable_magic_zero = False
    compiler.index_type = nvfuser.lcdtype_to_nvdtype(torch.int32 if has_few_elements else torch.int64)
    kernel.compile(fd.fusion, args, launch, compiler)
    return lambda values: kernel.run(values, launch, compiler), lambda: str(fd.fusion.print_kernel(compiler))
