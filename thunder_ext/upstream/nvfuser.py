"""nvFuser and Thunder's executor for it, loaded on first use and with or without a GPU."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import importlib
import os
import platform
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import thunder
import torch
from looseversion import LooseVersion
from thunder.core import prims, utils
from thunder.core.symbol import BoundSymbol, Symbol, has_tags
from thunder.executors import nvfuserex, passes
from thunder.extend import FusionExecutor

from ..errors import ThunderExtError, brief
from . import proxies, replacing
from .nvfuser_types import FusionDefinition, NvDataType, NvValue, Ops, ValueMap
from .proxies import NumberProxy, Proxy, TensorProxy

__all__ = ["FusionExecutor"]

MAX_RANK = 8
_IMPL = "thunder.executors.nvfuserex_impl"
_lock = threading.RLock()

# nvFuser's kernels hold these types, but its Python enum has no names for them.
_UNNAMED_TYPES = {torch.int8: 9, torch.int16: 10, torch.uint8: 13}
_NAMED_TYPES = {
    torch.float64: "Double",
    torch.float32: "Float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float8_e4m3fn: "Float8_e4m3fn",
    torch.float8_e5m2: "Float8_e5m2",
    torch.int64: "Int",
    torch.int32: "Int32",
    torch.bool: "Bool",
    torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble",
}


@functools.cache
def why_missing() -> str | None:
    """Why nvFuser cannot be imported and what to do about it, or None."""
    try:
        importlib.import_module("nvfuser_direct")
    except (ImportError, OSError) as error:
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            return "nvFuser is built for Linux on x86-64 only; fuse on such a machine"
        if python not in ("3.10", "3.12"):
            return f"nvFuser has no wheel for Python {python}; install thunder_ext under Python 3.12 or 3.10"
        return f"nvFuser cannot be imported ({brief(error)}); run `pip install .` in thunder_ext's checkout"
    atexit.register(_hide_other_processes)
    return None


def _hide_other_processes() -> None:
    """Under torchrun nvFuser would connect to them at exit, just to disconnect, and abort if there is no GPU."""
    for name in ("OMPI_COMM_WORLD_LOCAL_SIZE", "LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE"):
        os.environ.pop(name, None)


def api() -> ModuleType:
    if (reason := why_missing()) is not None:
        raise ThunderExtError(f"This needs nvFuser, but {reason}.")
    return sys.modules["nvfuser_direct"]


def impl() -> ModuleType:
    """Thunder's nvFuser executor module, which refuses a plain import where there is no GPU."""
    with _lock:
        if _IMPL not in sys.modules:
            version = LooseVersion(api().version())
            # The module binds the name on import, so it alone keeps the replacement.
            with replacing.attribute(nvfuserex, "nvfuser_version", lambda: version):
                module: Any = importlib.import_module(_IMPL)
            if not torch.cuda.is_available():
                thunder.extend.deregister_executor(module.ex)
                module.device_supports_fp8 = lambda: True
        return sys.modules[_IMPL]


def is_nvfuser(executor: object) -> bool:
    return isinstance(executor, FusionExecutor) and executor.name == "nvfuser"


@functools.cache
def _types() -> dict[torch.dtype, NvDataType]:
    named = {dtype: getattr(api().DataType, name) for dtype, name in _NAMED_TYPES.items()}
    return named | {dtype: api().DataType(number) for dtype, number in _UNNAMED_TYPES.items()}


def holds(dtype: torch.dtype) -> bool:
    if dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        return bool(impl().device_supports_fp8())
    return dtype in _types()


def lcdtype_to_nvdtype(lcdtype: object) -> NvDataType:
    """nvFuser's `DataType` for a Thunder dtype, a torch dtype or a Python number type."""
    known = _types().get(proxies.to_torch(lcdtype))
    return impl().lcdtype_to_nvdtype(proxies.to_thunder(lcdtype)) if known is None else known


@functools.cache
def _torch_types() -> dict[int, torch.dtype]:
    return {int(number): dtype for dtype, number in _types().items()} | {int(api().DataType.Index): torch.int64}


def torch_dtype(nvdtype: NvDataType) -> torch.dtype:
    return _torch_types()[int(nvdtype)]


def getnv(x: object, fd: FusionDefinition, lc_to_nv_map: object, inline_number: bool = False) -> Any:
    """The nvFuser value for a translator's argument: a tensor, a number, a dtype, or a list of these."""
    if isinstance(proxies.to_torch(x), torch.dtype):
        return lcdtype_to_nvdtype(x)
    return impl().getnv(x, fd, lc_to_nv_map, inline_number)


def value_map() -> ValueMap:
    return utils.ProxyDict()


def claim(symbol: Symbol, translator: Callable[..., object], checker: Callable[..., bool]) -> None:
    impl().register_supported(symbol, translator, checker)


def _has_unnamed_type(bsym: BoundSymbol) -> bool:
    involved = proxies.tensors([*bsym.flat_proxy_args, *bsym.flat_proxy_outs])
    return any(proxies.to_torch(tensor.dtype) in _UNNAMED_TYPES for tensor in involved)


def can_translate(bsym: BoundSymbol) -> bool:
    if _has_unnamed_type(bsym):
        moves = (prims.convert_element_type, prims.reshape, prims.broadcast_in_dim, prims.squeeze, prims.transpose)
        return bsym.sym in (*moves, prims.shallow_copy, prims.clone)
    return bool(impl().ex.can_execute(bsym))


def _divides_float_tensors(bsym: BoundSymbol) -> bool:
    is_of_tensors = bsym.sym is prims.div and all(isinstance(arg, TensorProxy) for arg in bsym.args)
    return is_of_tensors and bool(proxies.to_torch(bsym.output.dtype).is_floating_point)


def magnitude(ops: Ops, arg: NvValue) -> NvValue:
    """`ops.abs(arg)`, which on its own turns 0.0 into -0.0."""
    result = ops.abs(arg)
    if not (result.is_tensor() and torch_dtype(result.dtype()).is_floating_point):
        return result
    unsigned = ops.add(result, 0.0)
    return unsigned if unsigned.dtype() == result.dtype() else ops.cast(unsigned, result.dtype())


def translate(bsym: BoundSymbol, fd: FusionDefinition, values: ValueMap) -> None:
    """Add one line to the definition with the translator that Thunder has for it."""
    if bsym.sym is prims.convert_element_type and _has_unnamed_type(bsym):
        results = fd.ops.cast(values[bsym.args[0]], lcdtype_to_nvdtype(bsym.output.dtype))
    elif _divides_float_tensors(bsym):
        # Thunder multiplies by the reciprocal, so 41 / 41 is below one. Torch on a GPU does that only with a number.
        results = fd.ops.div(*(values[arg] for arg in bsym.args))
    else:
        args, keywords = proxies.with_torch_sizes((bsym.args, [*bsym.kwargs.values()]))
        results = impl().get_translator(bsym)(*args, **dict(zip(bsym.kwargs, keywords)), fd=fd, lc_to_nv_map=values)
    for proxy, value in zip(utils.sequencify(bsym.output), utils.sequencify(results)):
        if isinstance(proxy, Proxy):
            values[proxy] = value


@contextlib.contextmanager
def defining() -> Iterator[FusionDefinition]:
    fd = api().FusionDefinition().__enter__()
    # Thunder's translators of factory functions read this.
    fd._selected_device = None
    try:
        yield fd
    finally:
        # Given an exception, `__exit__` would print it with all its C++ frames.
        fd.__exit__(None, None, None)


def descriptor(shape: Sequence[int], strides: Sequence[int]) -> tuple[Sequence[bool | None], Sequence[int]]:
    """All that a definition knows of a tensor's strides: which dimensions are contiguous, and their order."""
    return tuple(api().compute_tensor_descriptor(shape, strides))


def define_tensor(
    fd: FusionDefinition,
    spec: proxies.TensorSpec,
    strides: Sequence[int],
    is_cpu: bool = False,
    varying: Sequence[int] = (),
) -> NvValue:
    contiguity, order = descriptor(spec.shape, strides)
    shape, dtype = [-1 if dim in varying else n for dim, n in enumerate(spec.shape)], lcdtype_to_nvdtype(spec.dtype)
    return fd.define_tensor(shape=shape, contiguity=contiguity, dtype=dtype, stride_order=order, is_cpu=is_cpu)


def define_written_slice(fd: FusionDefinition, spec: proxies.TensorSpec, strides: Sequence[int], dim: int) -> NvValue:
    """A destination with descending strides and size one in `dim`.

    nvFuser writes a destination as if it were contiguous, unless its dimensions are stored in another order than they
    are listed. So `dim`, whose place does not matter, is declared the outermost. If it is the first, no gap is left.
    """
    others = [d for d in range(len(strides)) if d != dim]
    contiguity, _ = api().compute_tensor_descriptor([spec.shape[d] for d in others], [strides[d] for d in others])
    order = [len(others) - [dim, *others].index(d) for d in range(len(strides))]
    dtype = lcdtype_to_nvdtype(spec.dtype)
    return fd.define_tensor(shape=spec.shape, contiguity=[None, *contiguity], dtype=dtype, stride_order=order)


def bind_input(proxy: Proxy, value: NvValue, values: ValueMap) -> None:
    """Make `value` known to Thunder's translators as the proxy, and its sizes as the proxy's symbolic sizes."""
    values[proxy] = value
    if isinstance(proxy, TensorProxy):
        for dim, size in enumerate(proxy._shape):
            if isinstance(size, NumberProxy):
                values[size] = value.size(dim)


def static_shape(value: NvValue) -> tuple[int | None, ...]:
    """A tensor's sizes, with None for one that nvFuser has not reduced to a number."""
    return tuple(int(text) if text.isdigit() else None for text in map(str, value.shape()))


def broadcast_dims(value: NvValue) -> tuple[int, ...]:
    """Those that have size one, or are expanded from it. Only the printed form tells: `[iS3{4}, bS4{1 ex 2}]`."""
    kinds = [kind for kind in re.findall(r"(\S)S\d+\{", str(value)) if kind != "r"]
    return tuple(dim for dim, kind in enumerate(kinds) if kind == "b")


def lay_out_in_order(output: Any) -> None:
    """Not for a reduction's result."""
    output.set_allocation_domain(output.get_logical_domain(), True)


def launcher(
    fd: FusionDefinition, device: int | None, enable: Sequence[str], disable: Sequence[str], keeps_inputs: bool
) -> Callable[..., list[torch.Tensor]]:
    """What runs a definition, more quickly if it has run before. `keeps_inputs` is for Thunder's repro scripts."""
    options = {name: [*given] for name, given in (("_enable_options", enable), ("_disable_options", disable)) if given}
    if hasattr(fd, "fec") and not keeps_inputs:
        return functools.partial(fd.fec.execute, device=device, **options)
    return functools.partial(fd.execute, device=device, save_repro_inputs=keeps_inputs, **options)


def waited_for(tensor: Any) -> Any:
    """The result of a collective that may still be under way; anything else as it is."""
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def runner_of(bsym: BoundSymbol) -> Any:
    """The callable behind a fusion's line."""
    return bsym._call_ctx[bsym.sym.name]


def is_stock_region(bsym: BoundSymbol) -> bool:
    """Whether Thunder's own wrapper runs this line, on plain tensors and numbers."""
    return (
        bsym.sym.is_fusion
        and is_nvfuser(bsym.sym.executor)
        and isinstance(runner_of(bsym), impl().FusionDefinitionWrapper)
        and all(type(p) is TensorProxy or isinstance(p, NumberProxy) for p in bsym.args)
    )


def region_line(
    old: BoundSymbol,
    runner: Callable[..., object],
    inputs: Sequence[Proxy],
    outputs: Sequence[Proxy],
    lines: Sequence[BoundSymbol],
    suffix: str = "",
) -> BoundSymbol:
    return old.sym.executor.register_temporary_operation(
        old.sym.name + suffix, runner, inputs=list(inputs), outputs=list(outputs), bsyms=list(lines)
    )


def fused_again(
    old: BoundSymbol, inputs: Sequence[Proxy], lines: Sequence[BoundSymbol], outputs: Sequence[Proxy]
) -> BoundSymbol:
    """During fusion: a region of the same name with other contents."""
    return passes._update_fusion_call_ctx(old.from_bsym(args=tuple(inputs), subsymbols=lines, output=list(outputs)))


def is_cheap(bsym: BoundSymbol) -> bool:
    """Whether a built-in line of a region is elementwise or a view, and gives the same result each time."""
    costly = {prims.OpTags.REDUCTION_OP, prims.OpTags.RANDOM_OP, prims.OpTags.MATMUL_OP, prims.OpTags.IN_PLACE}
    return not has_tags(bsym, costly) and all(map(is_cheap, bsym.subsymbols))


def renamed(bsym: BoundSymbol, name: str) -> BoundSymbol:
    """A fusion's line under another name. Thunder finds a region's callable by that."""
    runner = runner_of(bsym)

    def attach(line: BoundSymbol) -> None:
        line._call_ctx = {name: runner}

    return bsym.from_bsym(sym=dataclasses.replace(bsym.sym, name=name, _hash=None, _bind_postprocess=attach))
