"""Dynamo as thunder_ext's reader of Python: what a backend is told beyond its graphs, and how it is configured.

Dynamo tells a backend nothing of its calls, recompilations and graph breaks. So each compiled function of ours gets a
callback of its own around Dynamo's.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, get_eval_frame_callback, set_eval_frame
from torch._dynamo import config, eval_frame, trace_rules, utils
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import BackendCompilerFailed as BackendFailed
from torch._dynamo.exc import Unsupported, UserError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables import VariableTracker, builder
from torch._subclasses import FakeTensor

from . import replacing
from .frames import Frame, note_arguments, variety_of
from .library import Target

if TYPE_CHECKING:
    from torch._dynamo.types import CacheEntry, DynamoFrameType


__all__ = ["BackendFailed", "compile_lock"]

T = TypeVar("T")
# What `torch.compile` makes of its `backend`, `mode` and `options`.
TorchsBackend: TypeAlias = torch._TorchCompileWrapper

NAME = "thunder_ext"
# What `fullgraph=True` raises at a graph break.
NOT_ONE_GRAPH = (Unsupported, UserError)

_STOCK_RECOMPILE_LIMIT = 8
_NO_LIMIT = 2**30


class Backend:
    """One compiled function's. Backends that are equal share Dynamo's compilations."""

    compiler_name = NAME

    def __call__(self, graph: torch.fx.GraphModule, example_inputs: Sequence[object]) -> Callable[..., object]:
        raise NotImplementedError

    def calling(self) -> contextlib.AbstractContextManager[None]:
        """Entered for each call of the function."""
        raise NotImplementedError

    def on_frame(self, frame: Frame, variables: Callable[[], dict[str, object]], convert: Callable[[], None]) -> bool:
        """A frame fits no compilation. `convert()` makes one. Returns whether to be asked again if it runs eagerly."""
        raise NotImplementedError

    def predictor(self, function: type) -> Callable[..., object] | None:
        """For an autograd.Function that is ours to fuse: what tells its result from its arguments, without data."""
        raise NotImplementedError

    def derived_state(self, target: Target) -> Callable[[], int] | None:
        """For an op that is derived from its Triton kernels: what tells the Python state that its code reads."""
        raise NotImplementedError

    def keeps(self, target: Target) -> bool:
        """Whether what is compiled now stays as it is when the op's registration changes."""
        raise NotImplementedError

    def on_unpredictable(self, function: type, error: Exception) -> None:
        raise NotImplementedError

    def on_reset(self, code: CodeType) -> None:
        """Dynamo holds no compilation of this code."""


class _Converting(threading.local):
    backend: Backend | None = None
    frame: Frame | None = None
    callback: Callback | None = None


converting = _Converting()


class Callback:
    def __init__(self, stock: Any, backend: Backend) -> None:
        # By this name Dynamo finds the backend that a compilation is for.
        self._torchdynamo_orig_backend, self._backend = stock, backend

    def __call__(
        self, running: DynamoFrameType, cache_entry: CacheEntry | None, frame_state: object
    ) -> ConvertFrameReturn:
        stock, backend, code = self._torchdynamo_orig_backend, self._backend, running.f_code
        if trace_rules.check(code):
            return stock(running, cache_entry, frame_state)
        if cache_entry is None:
            backend.on_reset(code)
        frame, result = Frame(code, variety_of(running)), None

        def convert() -> None:
            nonlocal result
            note_arguments(running, frame)
            with compile_lock, _configured(), _told(backend, frame, self):
                result = stock(running, cache_entry, frame_state)
            frame.is_compiled = result.guarded_code is not None

        asks_again = backend.on_frame(frame, lambda: {**running.f_globals, **running.f_locals}, convert)
        if result is not None and (frame.is_compiled or not asks_again):
            return result
        return ConvertFrameReturn(_FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT), apply_to_code=False)


def frame_of_graph() -> Frame | None:
    """Inside a backend: the compilation that its graph comes from."""
    if (frame := converting.frame) is not None:

        def note(variable: Any) -> None:
            # What the frame has made itself has no name.
            with contextlib.suppress(NotImplementedError, AttributeError):
                name = variable.source.name
                frame.returned.append(name() if callable(name) else name)

        frame.has_graph = True
        _guard_global_hooks()
        VariableTracker.visit(note, InstructionTranslator.current_tx().stack)
    return frame


def _guard_global_hooks() -> None:
    """Dynamo would not notice the first hook that is added for all modules."""
    module = InstructionTranslator.current_tx().import_source("torch.nn.modules.module")
    for kind in ("forward", "forward_pre", "backward", "backward_pre"):
        install_guard(AttrSource(module, f"_global_{kind}_hooks").make_guard(GuardBuilder.SEQUENCE_LENGTH))


def _configured() -> contextlib.AbstractContextManager[object]:
    return config.patch(
        # Dynamo counts for all compiled functions together, and then runs the code eagerly for all, in silence.
        recompile_limit=_NO_LIMIT,
        accumulated_recompile_limit=_NO_LIMIT,
        # Each layer's gradients come out on their own anyway, and DDP's buckets would cut through equal layers.
        optimize_ddp=False,
        # With these Dynamo would miss a new hook, a thawed or tied weight, or a module's new class.
        skip_nnmodule_hook_guards=False,
        skip_no_tensor_aliasing_guards_on_parameters=False,
        skip_tensor_guards_with_matching_dict_tags=False,
        skip_guards_on_constant_func_defaults=False,
        use_recursive_dict_tags_for_guards=False,
        # The collector walks the same objects again once it is turned back on.
        run_gc_after_compile=False,
        # Under `dynamic=True` every `eps` would be an input.
        specialize_float=config.specialize_float or not config.assume_static_by_default,
    )


@contextlib.contextmanager
def _told(backend: Backend, frame: Frame, callback: Callback) -> Iterator[None]:
    kinds = ("graph_break", "unimplemented")
    counts, failed = {kind: utils.counters[kind].copy() for kind in kinds}, len(utils.guard_failures[frame.code])
    before = dict(vars(converting))
    converting.backend, converting.frame, converting.callback = backend, frame, callback
    try:
        yield
    finally:
        vars(converting).clear()
        vars(converting).update(before)
        frame.breaks += [text for kind in kinds for text in utils.counters[kind] - counts[kind]]
        reasons = (text for text in map(str, utils.guard_failures[frame.code][failed:]) if "BACKEND_MATCH" not in text)
        frame.failed_guard = next(reasons, None)


def _context(
    optimize: Callable[..., Any], backend: Backend, **options: object
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    # Dynamo copies the backend's own attributes to its wrapper, and looks for this one there.
    vars(backend)["backend_ctx_ctor"] = backend.calling
    context = optimize(backend=backend, **options)
    if isinstance(context, eval_frame.OptimizeContext):
        context.callback = Callback(context.callback, backend)  # type: ignore[assignment]
        # Whatever it compiles then has `get_compiler_config()`, by which `backend_of` finds this.
        context.compiler_config = backend
    # Only so that `reset` can tell it, Dynamo would keep the backend and all that it has compiled for ever.
    eval_frame.cached_backends.pop(id(backend), None)
    return context


def compile_with(
    backend: Backend, fn: Callable[..., T], *, fullgraph: bool = False, **options: object
) -> Callable[..., T]:
    """`torch.compile(fn, backend=backend)`."""
    return _context(eval_frame.optimize, backend, nopython=fullgraph, **options)(fn)


class _MadeAgain(eval_frame.OptimizeContext):
    """A copy of a compiled module, or a pickle, is compiled as if by a `torch.compile` of its own."""

    def __reduce__(self) -> Any:
        return _optimized, (vars(self)["given"],)


def _optimized(options: dict[str, object]) -> object:
    return torch._dynamo.optimize(**options)


# Each is shown the backend of every `torch.compile`, and may answer with one of ours.
_servers: list[Callable[[TorchsBackend], Backend | None]] = []


@functools.cache
def serve_torch_compile(server: Callable[[TorchsBackend], Backend | None]) -> None:
    _servers.append(server)
    if len(_servers) > 1:
        return
    stock = torch._dynamo.optimize

    @functools.wraps(stock)
    def optimize(*args: object, **options: Any) -> Any:
        given = options.get("backend")
        answers = (each(given) for each in _servers if isinstance(given, torch._TorchCompileWrapper))
        if (backend := next(filter(None, answers), None)) is None:
            return stock(*args, **options)
        context = _context(stock, **options | {"backend": backend})
        if isinstance(context, eval_frame.OptimizeContext):
            context.__class__, vars(context)["given"] = _MadeAgain, options
        return context

    torch._dynamo.optimize = optimize


def settings_for_us(given: TorchsBackend) -> dict[str, Any] | None:
    """The `mode` and `options` of a `torch.compile(..., backend="thunder_ext")`. None for another backend."""
    return dict(given.kwargs) if given.compiler_name == NAME else None


@contextlib.contextmanager
def reading_as_on(device: torch.device) -> Iterator[None]:
    """Inside, Dynamo takes each CPU tensor that it meets to be on that device. Its graph is not to be run."""
    stock = builder.wrap_to_fake_tensor_and_record

    def moved(given: object, *args: object, **kwargs: Any) -> object:
        fake = stock(given, *args, **kwargs)
        if isinstance(fake, FakeTensor) and not isinstance(given, FakeTensor) and fake.fake_device.type == "cpu":
            fake.fake_device = device
        return fake

    with compile_lock, replacing.attribute(builder, "wrap_to_fake_tensor_and_record", moved):
        yield


def recompile_limit(default: int = _STOCK_RECOMPILE_LIMIT) -> int:
    """What the user has set as Dynamo's limit, or else `default`."""
    return default if config.recompile_limit == _STOCK_RECOMPILE_LIMIT else int(config.recompile_limit)


def _unwrapped(compiled: Any) -> Any:
    return compiled._func if type(compiled).__name__ == "ThunderFXCompiledObject" else compiled


def backend_of(compiled: object) -> Backend | None:
    """Of what `torch.compile` returned, or of a module after its `compile()`."""
    compiled = _unwrapped(compiled)
    compiled = getattr(compiled, "_compiled_call_impl", None) or compiled
    if isinstance(compiled, eval_frame.OptimizedModule):
        found = getattr(compiled.dynamo_ctx, "compiler_config", None)
    else:
        found = getattr(compiled, "get_compiler_config", lambda: None)()
    return found if isinstance(found, Backend) else None


def original_of(compiled: Any) -> Callable[..., object]:
    """What was given to `torch.compile`."""
    if isinstance(compiled := _unwrapped(compiled), torch.nn.Module):
        return compiled._orig_mod if isinstance(compiled, eval_frame.OptimizedModule) else compiled
    inner = getattr(compiled, "_torchdynamo_orig_callable", compiled)
    # Dynamo puts a frame of its own around one of torch's functions.
    is_wrapper = getattr(getattr(inner, "__code__", None), "co_filename", "").endswith("external_utils.py")
    return inner.__wrapped__ if is_wrapper else inner


def our_callback() -> Callback | None:
    """What compiles this thread's frames, if one of our backends does."""
    return callback if isinstance(callback := get_eval_frame_callback(), Callback) else None


def leave_to_python(fn: Callable[..., object]) -> None:
    """Dynamo compiles no frame of `fn`, but stays on."""
    eval_frame.set_code_exec_strategy(fn.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT))


def with_frames_compiled(callback: Any, fn: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    """Inside a graph, where Dynamo is off: `fn(*args)`, compiling the functions that it calls."""
    before = set_eval_frame(callback)
    try:
        return fn(*args, **kwargs)
    finally:
        set_eval_frame(before)


leave_to_python(our_callback)


def uncompiled(fn: Callable[..., T]) -> Callable[..., T]:
    """`fn`, with Dynamo kept out of it and of all that it calls."""

    @functools.wraps(fn)
    def run(*args: object) -> T:
        return fn(*args)

    code = run.__code__  # type: ignore[attr-defined]
    eval_frame.set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return run
