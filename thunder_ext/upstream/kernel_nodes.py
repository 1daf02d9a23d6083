"""How Dynamo records the launch of a Triton kernel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import TritonKernelVariable
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation
from torch.utils._triton import has_triton

from . import functions, triton
from .dynamo import Backend
from .triton import Kernel

LAUNCH = triton_kernel_wrapper_mutation


def parts_of(kwargs: Mapping[str, Any]) -> tuple[Kernel, dict[str, object], dict[str, Any], Sequence[Sequence[object]]]:
    """From a node's keywords: the kernel, its constant arguments, its other ones, and a grid for each configuration."""
    if kwargs["tma_descriptor_metadata"]:
        raise NotImplementedError("it takes a tensor descriptor")
    constants = kernel_side_table.get_constant_args(kwargs["constant_args_idx"])
    return kernel_side_table.get_kernel(kwargs["kernel_idx"]), dict(constants), dict(kwargs["kwargs"]), kwargs["grid"]


def identity_of(kernel: Kernel) -> Hashable:
    """Dynamo wraps a kernel in a new autotuner at each launch that has an option such as `num_warps`."""
    configs = getattr(kernel, "configs", None)
    if configs is None or len(configs) > 1 or configs[0].pre_hook is not None:
        return id(kernel)
    return identity_of(kernel.fn), repr(configs[0].all_kwargs())


def launch(kernel: Kernel, grids: Sequence[tuple[int, ...]], arguments: Mapping[str, object]) -> None:
    """By position as far as possible, since a parameter may be called `self`."""
    rest = dict(arguments)
    first = [rest.pop(name) for name in itertools.takewhile(arguments.__contains__, kernel.arg_names)]
    kernel[_grid_of(kernel, grids)](*first, **rest)


def _grid_of(kernel: Kernel, grids: Sequence[tuple[int, ...]]) -> triton.Grid:
    if len(grids) == 1:
        return grids[0]

    def chosen(arguments: Mapping[str, object]) -> tuple[int, ...]:
        for config, grid in zip(kernel.configs, grids):
            if all(arguments.get(name, value) == value for name, value in config.kwargs.items()):
                return grid
        raise LookupError(f"No configuration of {triton.name_of(kernel)} fits its arguments.")

    return chosen


@functools.cache
def record_without_a_gpu() -> None:
    """From now on, under thunder_ext's backends. Left alone, Dynamo knows a kernel only where it can run."""
    if not has_triton():
        functions.wrap(VariableBuilder, "_wrap", _wrap)


def _wrap(
    backend: Backend, as_ever: Callable[[], VariableTracker], self: VariableBuilder, value: Kernel
) -> VariableTracker:
    if not triton.is_kernel(value) or hasattr(value, "values"):
        return as_ever()
    self.install_guards(GuardBuilder.ID_MATCH)
    return TritonKernelVariable(value, None, None, source=self.source)
