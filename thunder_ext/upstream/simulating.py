"""Having Thunder plan for nvFuser on CPU tensors."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from thunder.core import utils
from thunder.core.compile_data import get_compile_data
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol
from thunder.extend import FusionExecutor

from . import nvfuser, proxies, replacing
from .proxies import TensorProxy

if TYPE_CHECKING:
    from thunder.executors.utils import Region
    from thunder.extend import Executor


def line_on_cuda(bsym: BoundSymbol) -> BoundSymbol:
    args, kwargs, output = tree_map(proxies.on_cuda, (bsym.args, bsym.kwargs, bsym.output))
    return bsym.from_bsym(args=args, kwargs=kwargs, output=output)


def is_simulated(executor: Executor) -> bool:
    return bool(getattr(getattr(executor, "inner", executor), "simulated", False))


def device_planned_for(executor: Executor) -> torch.device | None:
    """The GPU that a plan takes its CPU tensors to be on. None for an executor whose regions run."""
    return getattr(executor, "planned_device", None)


def simulated_executor(finish: Callable[[BoundSymbol], BoundSymbol], *, only_plans: bool = False) -> FusionExecutor:
    """Thunder's nvFuser executor, taking CPU tensors for CUDA ones. Each region's line goes through `finish`."""

    class Simulated(nvfuser.impl().nvFuserExecutor):  # type: ignore[misc]
        simulated = True
        planned_device = torch.device("cuda") if only_plans else None

        def can_execute(self, bsym: BoundSymbol) -> bool:
            return bsym.sym.id in self.implmap and super().can_execute(line_on_cuda(bsym))

        def has_cuda_input_or_output(self, bsym: BoundSymbol) -> bool:
            return any(isinstance(p, TensorProxy) for p in (*bsym.flat_proxy_args, *bsym.flat_proxy_outs))

        def fuse(self, region: Region, fusion_counter: int) -> BoundSymbol:
            return finish(super().fuse(region, fusion_counter))

    executor = Simulated()
    executor._implmap = nvfuser.impl().ex.implmap
    return executor


_lock = threading.Lock()
_scalar_patch = contextlib.ExitStack()
_scalar_patch_users = 0


@contextlib.contextmanager
def no_host_scalars() -> Iterator[None]:
    """Inside, simulated functions broadcast a 0-d CPU tensor as they would a CUDA one. Others are unaffected."""
    global _scalar_patch_users

    def is_cpu_scalar_tensor(tensor: object, stock: Callable[[object], bool] = utils.is_cpu_scalar_tensor) -> bool:
        data = get_compile_data()
        return stock(tensor) and not (data is not None and any(map(is_simulated, data.executors_list)))

    with _lock:
        if _scalar_patch_users == 0:
            _scalar_patch.enter_context(replacing.attribute(utils, "is_cpu_scalar_tensor", is_cpu_scalar_tensor))
        _scalar_patch_users += 1
    try:
        yield
    finally:
        with _lock:
            _scalar_patch_users -= 1
            if _scalar_patch_users == 0:
                _scalar_patch.close()
