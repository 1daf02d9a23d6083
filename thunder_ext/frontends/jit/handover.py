"""Deciding, before Thunder's interpreter reads a function, whether Dynamo is to read it instead."""

from __future__ import annotations

import contextlib
import functools
import itertools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from ... import treatments
from ...config import check_jit_options
from ...errors import FallbackWarning
from ...planning.required import Requirement
from ...treatments import Finder
from ...upstream import dynamo, graphs, jitted
from ...upstream.frames import ENTRY, Frame
from ...upstream.jitted import Request, Takeover
from ..dynamo.backend import Backend
from ..dynamo.compiler import Compiler
from . import interpreted, thunderfx

# `thunder.jit` has no limit of its own, and its users change layouts and dtypes freely.
_RECOMPILE_LIMIT = 64

_numbers = itertools.count()


class _NotOurs(BaseException):
    """No registered op has shown, and nothing has run. Its argument: whether Dynamo stopped short."""


def install() -> None:
    jitted.ask_before_interpreting(_decide)
    dynamo.serve_torch_compile(_serve_thunderfx)


def _serve_thunderfx(given: dynamo.TorchsBackend) -> Backend | None:
    return thunderfx.backend_for(compiler_for, given)


def compiler_for(request: Request) -> Compiler:
    check_jit_options(request.options)
    if request.options.get("plugins"):
        warnings.warn(
            "thunder.jit ignores `plugins`. Pass executors=Plugin().executors(), or use thunder.compile.", stacklevel=1
        )
    graphed = [*map(jitted.is_stock_graph_transform, request.graph_transforms)]
    if not all(graphed):
        warnings.warn(
            "There are no CUDA graphs, since a subclass of CUDAGraphTransform cannot be followed.", FallbackWarning, 1
        )
    plugin = interpreted.plugin_among(request.executors)
    return Compiler(
        Finder(binds=False) if plugin is None else plugin.find,
        Requirement(False) if plugin is None else plugin.requirement,
        request.executors,
        request.trace_transforms,
        request.options,
        cuda_graphs=bool(graphed) and all(graphed),
        default_limit=_RECOMPILE_LIMIT,
        keeps_traces=True,
    )


def _decide(
    request: Request, args: tuple[object, ...], kwargs: dict[str, object], interpret: Callable[[], object]
) -> object:
    has_plugin = interpreted.plugin_among(request.executors) is not None
    if not has_plugin and not treatments.targets():
        return interpret()
    if request.needs_interpreter:
        return interpreted.interpret(request, interpret)
    # Dynamo reads the model, and not the jitted module around it.
    jitted.hand_assigned_tensors_to_the_model(request.fn)
    if not has_plugin:
        # Dynamo looks first, since the interpreter carries out some of the Python that it reads.
        try:
            return _takeover(request, args, kwargs, is_known=False)
        except _NotOurs as verdict:
            has_more = verdict.args == (True,)
        # After a graph break Dynamo cannot look on without running the function. If Thunder fails too, Dynamo runs it.
        with contextlib.suppress(Exception) if has_more else contextlib.nullcontext():
            if (result := interpreted.unless_it_calls_an_op(interpret)) is not None:
                return result
    return _takeover(request, args, kwargs, is_known=True)


def _takeover(request: Request, args: tuple[object, ...], kwargs: dict[str, object], *, is_known: bool) -> Takeover:
    backend = _Looking(request) if not is_known else Backend(compiler_for(request))
    run = compiled(request.fn, backend, dynamic=True if request.is_symbolic else None)
    run = run if request.has_autograd else torch.no_grad()(run)
    if is_known:
        result: Callable[[], object] = functools.partial(run, *args, **kwargs)
    else:
        result = _outcome_of(run, args, kwargs)
    return Takeover(run, backend, result)


def _outcome_of(
    run: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> Callable[[], object]:
    """The function is ours also if its first call fails."""
    try:
        result = run(*args, **kwargs)
    except Exception as error:
        failure = error

        def fail() -> NoReturn:
            raise failure

        return fail
    return lambda: result


def _entry(fn: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        # Dynamo guards the order of keywords only if it sees them gone through.
        return fn(*args, **{name: value for name, value in kwargs.items()})  # noqa: C416

    return call


def compiled(fn: Callable[..., object], backend: Backend, **options: Any) -> Callable[..., object]:
    """Dynamo keeps compilations, and which sizes vary, with a function's code. Each jitted function gets its own."""
    entry = _entry(fn)
    code = entry.__code__.replace(co_name=f"{ENTRY}{next(_numbers)}")
    return dynamo.compile_with(backend, types.FunctionType(code, globals(), closure=entry.__closure__), **options)


class _Looking(Backend):
    """Stops the first call before anything has run, unless the first frame calls a registered op."""

    def __init__(self, request: Request) -> None:
        super().__init__(Compiler(Finder(binds=False), Requirement(False), (), keeps_traces=True))
        self._request: Request | None = request

    def __call__(self, graph: torch.fx.GraphModule, example_inputs: Sequence[object]) -> Callable[..., object]:
        if self._request is not None:
            if not any(map(_is_registered, graphs.custom_ops_in(graph))):
                raise _NotOurs(graphs.ends_at_a_break(graph))
            self.compiler, self._request = compiler_for(self._request), None
        return super().__call__(graph, example_inputs)

    def on_frame(self, frame: Frame, variables: Callable[[], dict[str, object]], convert: Callable[[], None]) -> bool:
        if self._request is None:
            return super().on_frame(frame, variables, convert)
        try:
            asks_again = super().on_frame(frame, variables, convert)
        except dynamo.BackendFailed as error:
            raise error.inner_exception from None
        except Exception:
            if self._request is None:
                raise
        if self._request is not None:
            raise _NotOurs(bool(frame.breaks))
        return asks_again


def _is_registered(target: object) -> bool:
    return any(target is known or target is getattr(known, "overloadpacket", None) for known in treatments.targets())
