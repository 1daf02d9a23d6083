"""Triton's front end and its launches. Triton is imported only once the program itself has done so."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._library.triton import set_wrap_triton_enabled

from ..errors import brief

# The IR's text and the private names below are those of this release.
SUPPORTED = "3.6."
# How many Python calls the front end may make for one kernel. Liger's cross-entropy takes about 35,000.
_MOST_CALLS = 700_000

# That of the custom ops which stand for bare launches.
NAMESPACE = "triton_kernel"

# What `triton.jit` returns, perhaps under `autotune` and `heuristics`. Triton has no types to check it by.
Kernel = Any
Grid = Sequence[int] | Callable[[Mapping[str, object]], Sequence[int]]
Handler = Callable[["Launch"], None]


class Unreadable(Exception):
    """Triton gives no IR for a launch. The message continues "the kernel ..."."""


def _core(kernel: Kernel) -> Kernel:
    from triton.runtime.autotuner import Autotuner, Heuristics

    while isinstance(kernel, (Autotuner, Heuristics)):
        kernel = kernel.fn
    return kernel


def is_imported() -> bool:
    return "triton.runtime.autotuner" in sys.modules


def lacks_a_gpu(error: Exception) -> bool:
    """Whether a launch has raised this because there is none."""
    return "0 active drivers" in str(error)


def is_kernel(value: object) -> bool:
    """Whether it is what `triton.jit` returns, perhaps under `autotune` and `heuristics`."""
    if not is_imported():
        return False
    from triton.runtime.jit import JITFunction, KernelInterface

    return issubclass(type(value), KernelInterface) and type(_core(value)) is JITFunction


def heuristics_of(kernel: Kernel) -> list[object]:
    """The user's functions that compute arguments at each launch."""
    from triton.runtime.autotuner import Heuristics

    found: list[object] = []
    while kernel is not _core(kernel):
        found += kernel.values.values() if isinstance(kernel, Heuristics) else ()
        kernel = kernel.fn
    return found


def name_of(kernel: Kernel) -> str:
    return str(_core(kernel).fn.__name__)


def is_tritons_own(file: str) -> bool:
    return file.startswith(os.path.dirname(sys.modules["triton"].__file__ or "") + os.sep)


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, ...]
    # Every parameter's value, in order.
    arguments: Mapping[str, object]

    @property
    def name(self) -> str:
        return name_of(self.kernel)

    @property
    def line(self) -> str:
        code = self.kernel.fn.__code__
        return f"{code.co_filename}:{code.co_firstlineno}"

    def intermediate_form(self) -> tuple[str, list[str]]:
        """The Triton IR, and the parameters that are not compiled into it."""
        import triton

        if not triton.__version__.startswith(SUPPORTED):
            raise Unreadable(f"is compiled by Triton {triton.__version__}, and only {SUPPORTED}x can be read")
        if self.kernel.pre_run_hooks:
            raise Unreadable("has a hook that runs before it")
        try:
            blanks = {name: _Blank(x.dtype) if isinstance(x, torch.Tensor) else x for name, x in self.arguments.items()}
            _, signature, constants, _ = self.kernel._pack_args(_backend(), {}, *_binder(self.kernel)(**blanks))
            # True and 1 are equal, and not the same to Triton.
            typed: Any = tuple((path, type(value), value) for path, value in constants.items())
            text = _compiled(self.kernel, tuple(signature.items()), typed)
        except _TooLong:
            raise Unreadable("is too large to be read") from None
        except Exception as error:
            raise Unreadable(f"does not compile ({brief(error)})") from None
        return text, [name for name, kind in signature.items() if kind != "constexpr"]


@dataclass(frozen=True)
class _Blank:
    """All that Triton's binder asks of a tensor."""

    dtype: torch.dtype

    def data_ptr(self) -> int:
        return 0


@functools.cache
def _backend() -> Any:
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    # This early form of the IR is the same for all of NVIDIA's GPUs, and none has to be present.
    return make_backend(GPUTarget("cuda", 90, 32))


@functools.lru_cache(maxsize=256)
def _binder(kernel: Kernel) -> Callable[..., Any]:
    from triton.runtime.jit import create_function_from_signature

    return create_function_from_signature(kernel.signature, kernel.params, _backend())


@functools.lru_cache(maxsize=256)
def _compiled(
    kernel: Kernel, signature: tuple[tuple[str, str], ...], constants: tuple[tuple[object, type, object], ...]
) -> str:
    from triton._C.libtriton import ir, passes
    from triton.compiler import ASTSource

    backend, context = _backend(), ir.context()
    options = backend.parse_options({"sanitize_overflow": False, "debug": bool(kernel.debug)})
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(kernel, dict(signature), {path: value for path, _, value in constants})
    with _bounded():
        functions = backend.get_codegen_implementation(options)
        module = source.make_ir(backend.target, options, functions, backend.get_module_map(), context)
    manager = ir.pass_manager(context)
    passes.common.add_inliner(manager)
    passes.ttir.add_rewrite_tensor_pointer(manager)
    passes.common.add_canonicalizer(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "thunder_ext")
    return str(module)


class _TooLong(BaseException):
    """It has to pass the front end's own `except Exception`."""


@contextlib.contextmanager
def _bounded() -> Iterator[None]:
    """The front end unrolls a `static_range` of any length, and offers no way to stop it."""
    before, calls = sys.gettrace(), 0

    def count(*event: object) -> None:
        nonlocal calls
        calls += 1
        if calls > _MOST_CALLS:
            raise _TooLong

    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(before)


class _Listening(threading.local):
    handler: Handler | None = None


_listening = _Listening()
_lock = threading.Lock()
_listeners = 0
_stock: dict[type, Callable[..., object]] = {}


@contextlib.contextmanager
def launches_go_to(handler: Handler) -> Iterator[None]:
    """This thread's launches reach `handler`, and not the GPU. Triton is as before once the last thread has left."""
    global _listeners
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    with _lock:
        if not _listeners:
            for kind, ours in ((JITFunction, _launch), (Autotuner, _choose)):
                _stock[kind] = kind.run
                kind.run = _diverted(kind.run, ours)
        _listeners += 1
    before, _listening.handler = _listening.handler, handler
    try:
        # Outside a `triton_op`, `wrap_triton` would send the launch through torch's dispatcher.
        with set_wrap_triton_enabled(False):
            yield
    finally:
        _listening.handler = before
        with _lock:
            _listeners -= 1
            if not _listeners:
                for kind in (JITFunction, Autotuner):
                    kind.run = _stock.pop(kind)


def _diverted(stock: Callable[..., object], ours: Callable[..., None]) -> Callable[..., object]:
    def run(kernel: Kernel, /, *args: object, **kwargs: object) -> object:
        return (stock if _listening.handler is None else ours)(kernel, *args, **kwargs)

    return run


def _launch(kernel: Kernel, /, *args: object, grid: Grid, warmup: bool, **kwargs: object) -> None:
    bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kernel.arg_names if name in kwargs})
    bound.apply_defaults()
    assert _listening.handler is not None
    if not warmup:
        sizes = grid(dict(bound.arguments)) if callable(grid) else grid
        _listening.handler(Launch(kernel, (*sizes, 1, 1)[:3], bound.arguments))


def _choose(tuner: Kernel, /, *args: object, **kwargs: object) -> None:
    """The first configuration that the tuner would try. It is not told, since another thread may be using it."""
    named = dict(zip(tuner.arg_names, args))
    prunes = len(tuner.configs) > 1 and tuner.early_config_prune
    config = (tuner.early_config_prune(tuner.configs, named, **kwargs) if prunes else tuner.configs)[0]
    if config.pre_hook is not None:
        config.pre_hook({**named, **kwargs, **config.all_kwargs()})
    tuner.fn.run(*args, **kwargs, **config.all_kwargs())
