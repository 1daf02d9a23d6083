"""Dynamo as thunder_ext's reader of Python: what a backend is told beyond its graphs, and how it is configured.

Dynamo tells a backend nothing of its calls, recompilations and graph breaks. So each compiled function of ours gets a
callback of its own around Dynamo's.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, get_eval_frame_callback, set_eval_frame
from torch._dynamo import config, eval_frame, trace_rules, utils
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import BackendCompilerFailed as BackendFailed
from torch._dynamo.exc import Unsupported, UserError
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables import VariableTracker, builder
from torch._subclasses import FakeTensor

from .proxies import TensorSpec

__all__ = ["BackendFailed", "compile_lock"]

NAME = "thunder_ext"
# How the name begins of the frame that calls a function of `thunder.jit`.
ENTRY = "jitted_function_"
# What `fullgraph=True` raises at a graph break.
NOT_ONE_GRAPH = (Unsupported, UserError)

_STOCK_RECOMPILE_LIMIT = 8
_NO_LIMIT = 2**30


@dataclass(eq=False)
class Frame:
    """One compilation of a Python function."""

    code: CodeType
    # What tells apart the functions that share this code, as those do that one decorator has wrapped.
    variety: Hashable = None
    # Why no earlier compilation served, if there was one.
    failed_guard: str | None = None
    # Dynamo's words for each graph break.
    breaks: list[str] = field(default_factory=list)
    # The custom ops at which it broke its graph, and the Functions of ours that it traced into after all; and why.
    left_out: dict[Any, str] = field(default_factory=dict)
    is_compiled: bool = False
    has_graph: bool = False
    # By Dynamo's spelling: each tensor and plain constant among its arguments, and what it hands back untouched.
    arguments: dict[str, TensorSpec | str] = field(default_factory=dict)
    returned: list[str] = field(default_factory=list)
    # For an argument that is the same tensor as an earlier one, that one's spelling.
    repeated: dict[str, str] = field(default_factory=dict)

    @property
    def function(self) -> Hashable:
        return self.code, self.variety

    @property
    def is_an_entry(self) -> bool:
        """Whether it only calls `fn(*args, **kwargs)`, and is Dynamo's or ours."""
        return self.code.co_name.startswith(ENTRY) or self.code.co_filename.endswith("external_utils.py")

    def __str__(self) -> str:
        if self.code.co_name.startswith(ENTRY):
            return "the jitted function"
        name = self.code.co_name.removeprefix("torch_dynamo_resume_in_")
        return f"`{name}` ({self.code.co_filename}:{self.code.co_firstlineno})"


class Backend:
    """One compiled function's. Backends that are equal share Dynamo's compilations."""

    compiler_name = NAME
    # Whether what has been compiled stays as it is when a registration is removed.
    keeps_traces = False

    def __call__(self, graph: torch.fx.GraphModule, example_inputs: Any) -> Callable[..., Any]:
        raise NotImplementedError

    def calling(self) -> contextlib.AbstractContextManager[Any]:
        """Entered for each call of the function."""
        raise NotImplementedError

    def on_frame(self, frame: Frame, variables: Callable[[], dict[str, Any]], convert: Callable[[], None]) -> bool:
        """A frame fits no compilation. `convert()` makes one. Returns whether to be asked again if it runs eagerly."""
        raise NotImplementedError

    def predictor(self, function: type) -> Callable[..., Any] | None:
        """For an autograd.Function that is ours to fuse: what tells its result from its arguments, without data."""
        raise NotImplementedError

    def on_unpredictable(self, function: type, error: Exception) -> None:
        raise NotImplementedError

    def on_reset(self, code: CodeType) -> None:
        """Dynamo holds no compilation of this code."""


class _Converting(threading.local):
    backend: Backend | None = None
    frame: Frame | None = None
    callback: Any = None


converting = _Converting()


class _Callback:
    def __init__(self, stock: Any, backend: Backend) -> None:
        # By this name Dynamo finds the backend that a compilation is for.
        self._torchdynamo_orig_backend, self._backend = stock, backend

    def __call__(self, running: Any, cache_entry: Any, frame_state: Any) -> Any:
        stock, backend, code = self._torchdynamo_orig_backend, self._backend, running.f_code
        if trace_rules.check(code):
            return stock(running, cache_entry, frame_state)
        if cache_entry is None:
            backend.on_reset(code)
        frame, result = Frame(code, _variety_of(running)), None

        def convert() -> None:
            nonlocal result
            _note_arguments(running, frame)
            with compile_lock, _configured(), _told(backend, frame, self):
                result = stock(running, cache_entry, frame_state)
            frame.is_compiled = result.guarded_code is not None

        asks_again = backend.on_frame(frame, lambda: {**running.f_globals, **running.f_locals}, convert)
        if result is not None and (frame.is_compiled or not asks_again):
            return result
        return ConvertFrameReturn(_FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT), apply_to_code=False)


def _variety_of(running: Any) -> Hashable:
    values, (named, rest, _) = running.f_locals, inspect.getargs(running.f_code)
    enclosed = (values.get(name) for name in running.f_code.co_freevars)
    first = [values.get(named[0])] if named else values.get(rest, ())[:1] if rest else ()
    owners = (type(value) for value in first if isinstance(value, torch.nn.Module))
    return *(
        inspect.unwrap(fn).__code__
        for fn in enclosed
        if inspect.isfunction(fn) and inspect.isfunction(inspect.unwrap(fn))
    ), *owners


def frame_of_graph() -> Frame | None:
    """Inside a backend: the compilation that its graph comes from."""
    if (frame := converting.frame) is not None:

        def note(variable: Any) -> None:
            # What the frame has made itself has no name.
            with contextlib.suppress(NotImplementedError, AttributeError):
                name = variable.source.name
                frame.returned.append(name() if callable(name) else name)

        frame.has_graph = True
        VariableTracker.visit(note, InstructionTranslator.current_tx().stack)
    return frame


def _note_arguments(running: Any, frame: Frame) -> None:
    found, first = frame.arguments, dict[int, str]()

    def add(spelling: str, value: Any, depth: int) -> None:
        if isinstance(value, torch.Tensor) and not value.is_nested:
            found[spelling] = TensorSpec.of(value)
            if first.setdefault(id(value), spelling) != spelling:
                frame.repeated[spelling] = first[id(value)]
        elif isinstance(value, (bool, int, float, str)):
            found[spelling] = repr(value)
        elif depth and hasattr(type(value), "_fields"):
            for name, item in zip(value._fields, value):
                add(f"{spelling}.{name}", item, depth - 1)
        elif depth and type(value) in (list, tuple, dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                add(f"{spelling}[{key!r}]", item, depth - 1)

    named, rest, keywords = inspect.getargs(running.f_code)
    for name in filter(None, (*named, rest, keywords)):
        add(f"L[{name!r}]", running.f_locals.get(name), depth=4)


def _configured() -> Any:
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
        # Under `dynamic=True` every `eps` would be an input.
        specialize_float=config.specialize_float or not config.assume_static_by_default,
    )


@contextlib.contextmanager
def _told(backend: Backend, frame: Frame, callback: _Callback) -> Any:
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


def _context(optimize: Callable[..., Any], backend: Backend, **options: Any) -> Any:
    # Dynamo copies the backend's own attributes to its wrapper, and looks for this one there.
    vars(backend)["backend_ctx_ctor"] = backend.calling
    context = optimize(backend=backend, **options)
    if isinstance(context, eval_frame.OptimizeContext):
        context.callback = _Callback(context.callback, backend)
        # Whatever it compiles then has `get_compiler_config()`, by which `backend_of` finds this.
        context.compiler_config = backend
    # Only so that `reset` can tell it, Dynamo would keep the backend and all that it has compiled for ever.
    eval_frame.cached_backends.pop(id(backend), None)
    return context


def compile_with(backend: Backend, fn: Any, *, fullgraph: bool = False, **options: Any) -> Any:
    """`torch.compile(fn, backend=backend)`."""
    return _context(eval_frame.optimize, backend, nopython=fullgraph, **options)(fn)


# Each is shown what `torch.compile` has made of its `backend`, `mode` and `options`, and may answer with one of ours.
_servers: list[Callable[[Any], Backend | None]] = []


@functools.cache
def serve_torch_compile(server: Callable[[Any], Backend | None]) -> None:
    _servers.append(server)
    if len(_servers) > 1:
        return
    stock = torch._dynamo.optimize

    @functools.wraps(stock)
    def optimize(*args: Any, **options: Any) -> Any:
        given = options.get("backend")
        answers = (each(given) for each in _servers if isinstance(given, torch._TorchCompileWrapper))
        if (backend := next(filter(None, answers), None)) is None:
            return stock(*args, **options)
        return _context(stock, **options | {"backend": backend})

    torch._dynamo.optimize = optimize


def settings_for_us(given: Any) -> dict[str, Any] | None:
    """The `mode` and `options` of a `torch.compile(..., backend="thunder_ext")`. None for another backend."""
    return dict(given.kwargs) if given.compiler_name == NAME else None


def headline(text: str) -> str:
    """The gist of one of Dynamo's messages."""
    first, *rest = text.strip().splitlines() or [""]
    explanations = (line.strip().removeprefix("Explanation: ") for line in rest if "Explanation: " in line)
    return ": ".join([first.strip().rstrip("."), *explanations][:2]).rstrip(".")[:400]


@contextlib.contextmanager
def reading_as_on(device: torch.device) -> Iterator[None]:
    """Inside, Dynamo takes each CPU tensor that it meets to be on that device. Its graph is not to be run."""
    stock = builder.wrap_to_fake_tensor_and_record

    def moved(given: Any, *args: Any, **kwargs: Any) -> Any:
        fake = stock(given, *args, **kwargs)
        if isinstance(fake, FakeTensor) and not isinstance(given, FakeTensor) and fake.fake_device.type == "cpu":
            fake.fake_device = device
        return fake

    with compile_lock, mock.patch.object(builder, "wrap_to_fake_tensor_and_record", moved):
        yield


def recompile_limit(default: int = _STOCK_RECOMPILE_LIMIT) -> int:
    """What the user has set as Dynamo's limit, or else `default`."""
    return default if config.recompile_limit == _STOCK_RECOMPILE_LIMIT else int(config.recompile_limit)


def _unwrapped(compiled: Any) -> Any:
    return compiled._func if type(compiled).__name__ == "ThunderFXCompiledObject" else compiled


def backend_of(compiled: Any) -> Backend | None:
    """Of what `torch.compile` returned, or of a module after its `compile()`."""
    compiled = _unwrapped(compiled)
    compiled = getattr(compiled, "_compiled_call_impl", None) or compiled
    found = getattr(compiled, "get_compiler_config", lambda: None)()
    return found if isinstance(found, Backend) else None


def original_of(compiled: Any) -> Any:
    """What was given to `torch.compile`."""
    if isinstance(compiled := _unwrapped(compiled), torch.nn.Module):
        return compiled._orig_mod if isinstance(compiled, eval_frame.OptimizedModule) else compiled
    inner = getattr(compiled, "_torchdynamo_orig_callable", compiled)
    # Dynamo puts a frame of its own around one of torch's functions.
    is_wrapper = getattr(getattr(inner, "__code__", None), "co_filename", "").endswith("external_utils.py")
    return inner.__wrapped__ if is_wrapper else inner


def our_callback() -> Any:
    """What compiles this thread's frames, if one of our backends does."""
    return callback if isinstance(callback := get_eval_frame_callback(), _Callback) else None


def leave_to_python(fn: Any) -> None:
    """Dynamo compiles no frame of `fn`, but stays on."""
    eval_frame.set_code_exec_strategy(fn.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT))


def with_frames_compiled(callback: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Inside a graph, where Dynamo is off: `fn(*args)`, compiling the functions that it calls."""
    before = set_eval_frame(callback)
    try:
        return fn(*args, **kwargs)
    finally:
        set_eval_frame(before)


leave_to_python(our_callback)


def uncompiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with Dynamo kept out of it and of all that it calls."""

    @functools.wraps(fn)
    def run(*args: Any) -> Any:
        return fn(*args)

    eval_frame.set_code_exec_strategy(run.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return run
