"""What `export` needs of torch.export and AOTInductor. Inductor takes seconds to import, so that waits for a call."""

from __future__ import annotations

import contextlib
import json
import math
import pathlib
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._library.triton import triton_ops_to_kernels
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.library import _defs, _impls
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

from . import library, traces
from .proxies import TensorProxy, TensorSpec

__all__ = ["tree_map_only"]


def named_leaves(name: str, tree: object) -> dict[str, object]:
    """The leaves of anything that torch.export takes or returns, under names like `name[0]['key']`."""
    return {name + keystr(path): leaf for path, leaf in tree_leaves_with_path(tree)}


def is_triton_op(op: library.OpOverload) -> bool:
    return library.name_of(op) in triton_ops_to_kernels


def why_not_in_cpp(op: library.OpOverload, device: torch.device) -> str | None:
    """Why a process without Python could not run the op on this device, even with the op's library loaded."""
    namespace, _, name = library.name_of(op).partition("::")
    name += "" if library.overload_name(op) == "default" else f".{library.overload_name(op)}"
    if f"{namespace}::{name}" in _defs:
        return "it is defined in Python"
    for key in (device.type.upper(), "CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd"):
        if op.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key)):
            in_python = f"{namespace}/{name}/{key}" in _impls
            return f"its {device.type.upper()} kernel is written in Python" if in_python else None
    return f"it has no {device.type.upper()} kernel"


def decompose(op: library.OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Call the ops that a composite op stands for."""
    # The tracer's function mode would take this for one more call of the op. Its dispatch mode still sees the parts.
    with torch._C.DisableTorchFunction():
        return op.decompose(*args, **kwargs)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Inside torch.export, run torch calls that do not enter the graph. Conditions on sizes are still noted."""
    with disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
        yield


def example_value(number: object) -> Any:
    """What a symbolic number is for the example inputs, without fixing it to that. None if it depends on the data."""
    return number.node.hint if isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool)) else number


class _Count(torch.SymInt):
    """A proxy's `numel` is both a number and a method."""

    def __call__(self) -> torch.SymInt:
        return self


def proxy_with_sizes(spec: TensorSpec) -> TensorProxy:
    """What a checker is given for a tensor, but with sizes that may be symbolic."""
    proxy, _ = traces.scratch(TensorSpec((1,) * len(spec.shape), spec.dtype, spec.device).proxy)
    proxy._shape, proxy._numel = spec.shape, math.prod(spec.shape)
    if isinstance(proxy._numel, torch.SymInt):
        proxy.numel = _Count(proxy._numel.node)
    return proxy


def compile_package(program: torch.export.ExportedProgram, path: pathlib.Path) -> None:
    from torch._inductor import aoti_compile_and_package

    # The package then draws the numbers that eager draws, and can be compared with it.
    aoti_compile_and_package(program, package_path=str(path), inductor_configs={"fallback_random": True})


def load_package(path: pathlib.Path) -> Callable[..., object]:
    from torch._inductor import aoti_load_package

    return aoti_load_package(str(path))


def dispatched_ops(path: pathlib.Path) -> set[str]:
    """The ops, as "ns::name" or "ns::name.overload", that the package looks up by name when it is loaded."""
    with zipfile.ZipFile(path) as archive:
        tables = [json.loads(archive.read(name)) for name in archive.namelist() if name.endswith(".wrapper.json")]
    return {entry["node"]["target"] for table in tables for entry in table["nodes"]}
