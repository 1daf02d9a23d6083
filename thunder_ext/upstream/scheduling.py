"""Compiling a definition as one kernel, with a say in how nvFuser schedules it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from . import nvfuser
from .modes import DispatchMode
from .nvfuser_types import FusionDefinition, Heuristics
from .proxies import TensorSpec

if TYPE_CHECKING:
    from torch._ops import OpOverload


T = TypeVar("T")
# nvFuser's options are the process's. Whoever compiles holds this, so as not to get those of another thread.
options_lock = threading.RLock()


def heuristics(fd: FusionDefinition, args: Sequence[object], kinds: Sequence[str]) -> tuple[str, Heuristics] | None:
    """Inside `defining`: the first of `kinds` whose scheduler takes the whole definition, and its parameters."""
    nv = nvfuser.api()
    for kind in kinds:
        scheduler = getattr(nv.SchedulerType, kind)
        if nv.schedule.can_schedule(fd.fusion, scheduler, args)[0]:
            return kind, nv.schedule.compute_heuristics(fd.fusion, scheduler, args)
    return None


def parallel_type(name: str) -> object:
    return getattr(nvfuser.api().ParallelType, name)


def compile_scheduled(
    fd: FusionDefinition, args: Sequence[object], parameters: Heuristics
) -> Callable[[Sequence[object]], list[torch.Tensor]]:
    """Inside `defining`, which it rewrites. The kernel is for arguments laid out and aligned as these are."""
    nv, launch, compiler = nvfuser.api(), parameters.lparams, parameters.cparams
    nv.schedule.schedule(fd.fusion, parameters.scheduler_type, parameters)
    kernel = nv.KernelExecutor()
    kernel.compile(fd.fusion, args, launch, compiler, parameters.scheduler_type)
    return lambda values: kernel.run(values, launch, compiler)


def scheduled_source(fd: FusionDefinition, parameters: Heuristics) -> str:
    return str(fd.fusion.print_kernel(parameters.cparams))


def executed_sources(fd: FusionDefinition, args: Sequence[object], device: int | None) -> list[str]:
    """The CUDA source of each kernel that `fd.execute(args)` has compiled."""
    _, *kernels = fd.fec.get_cuda_kernel(args, device=device).split("__global__ ")
    return [f"__global__ {kernel.strip()}" for kernel in kernels]


def with_options(enable: Sequence[str], disable: Sequence[str], fn: Callable[[], T]) -> T:
    """`fn()` with nvFuser's options set.

    Only `execute` takes options, and they hold while it runs. So `fn` is called from inside the execution of a
    transpose, which nvFuser hands to torch's dispatcher.
    """
    if not enable and not disable:
        return fn()
    outcome: list[Any] = []

    class Caller(DispatchMode):
        def __torch_dispatch__(
            self, func: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, object] | None = None
        ) -> object:
            if not outcome and func is torch.ops.aten.permute.default and not args[0].is_meta:
                try:
                    outcome.append((fn(), None))
                except BaseException as error:
                    outcome.append((None, error))
            return func(*args, **kwargs or {})

    square = torch.empty(2, 2, dtype=torch.float32, device="cuda")
    with nvfuser.defining() as fd:
        fd.add_output(fd.ops.permute(nvfuser.define_tensor(fd, TensorSpec.of(square), square.stride()), [1, 0]))
    with options_lock, Caller():
        fd.execute([square], _enable_options=[*enable], _disable_options=[*disable])
    if not outcome:
        raise RuntimeError("nvFuser no longer transposes through torch, so its options cannot be set")
    result, error = outcome.pop()
    if error is not None:
        raise error
    return result
