"""From a function to its report, or to its traces."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence

import thunder

from ..errors import ThunderExtError
from ..frontends.dynamo.backend import Backend
from ..frontends.jit import handover
from ..upstream import compilation, dynamo, jitted, simulating
from ..upstream.traces import TraceCtx
from .captured import program_of_call
from .interpreted import program_of_traces
from .naming import signature_of
from .plan import plan
from .program import Program
from .reading import Reading
from .report import Report

_NOT_CALLED = "This function has not been called yet. Call it first, or pass its arguments to explain."


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Say where each op and input of a function went, which custom-op calls fuse, and why the others do not.

    `explain(compiled)` describes the last call of a compiled function or module. `explain(fn, *args, **kwargs)` plans
    for CUDA; it needs no GPU, and runs no op but a bound one on its samples.
    If that `fn` is compiled, its options are used. It must have no graph break. Where torch cannot predict an op's
    CUDA result without a GPU, the plan follows the function's CPU branches.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function or a module, and got {type(fn).__name__}. Call explain(fn, *args).")
    backend, original = _backend_of(fn), _original_of(fn)
    request = jitted.request_of(thunder.compile_data(fn)) if compilation.is_jitted(fn) else None
    compiler = None
    if backend is not None:
        compiler = backend.compiler
    elif request is not None:
        compiler = handover.compiler_for(request)
    if compiler is None and not (args or kwargs) and any(map(_is_required, signature_of(fn).parameters.values())):
        raise TypeError(f"This {type(fn).__name__} is not compiled. Pass its arguments too, or compile it and call it.")
    if args or kwargs or compiler is None:
        program, mode = program_of_call(original, plan(original, compiler, args, kwargs), ()), "planned"
    else:
        program = _program_of_last_call(fn, original, backend)
        mode = "simulated" if any(map(simulating.is_simulated, compiler.executors)) else "ran"
    program.keeps_order = compiler is None or compiler.options.get("fusion_type") in (None, "consecutive")
    report = Report([], [], [], mode, str(getattr(original, "__name__", type(original).__name__)))
    Reading(report, program)
    report.recompilations.extend(backend.recompilations if backend is not None and mode != "planned" else ())
    return report


def last_traces(compiled: Callable[..., object]) -> list[TraceCtx]:
    """The forward traces of the last call, from the first to the one that ran, as `thunder.last_traces` gives them."""
    return _last_traces(compiled)[0]


def last_backward_traces(compiled: Callable[..., object]) -> list[TraceCtx]:
    """The backward traces of the last call. The list is empty if it needed no gradient."""
    return _last_traces(compiled)[1]


def is_compiled(fn: object) -> bool:
    return compilation.is_jitted(fn) or _backend_of(fn) is not None


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in (
        parameter.VAR_POSITIONAL,
        parameter.VAR_KEYWORD,
    )


def _backend_of(fn: object) -> Backend | None:
    found = jitted.backend_of(fn) if compilation.is_jitted(fn) else dynamo.backend_of(fn)
    return found if isinstance(found, Backend) else None


def _original_of(fn: Callable[..., object]) -> Callable[..., object]:
    if compilation.is_jitted(fn):
        return thunder.compile_data(fn).fn
    return fn if _backend_of(fn) is None else dynamo.original_of(fn)


def _program_of_last_call(
    fn: Callable[..., object], original: Callable[..., object], backend: Backend | None
) -> Program:
    if backend is None:
        return program_of_traces(*_last_traces(fn))
    if backend.last_call is None:
        raise ThunderExtError(_NOT_CALLED)
    return program_of_call(original, backend.last_call, backend.frames)


def _last_traces(fn: Callable[..., object]) -> Sequence[list[TraceCtx]]:
    if not is_compiled(fn):
        raise TypeError(
            f'{fn!r} is not compiled. Pass what torch.compile(fn, backend="thunder_ext") or thunder.jit returned.'
        )
    backend = _backend_of(fn)
    found = compilation.last_traces(fn) if backend is None else backend.last_traces()
    if found is None or found[0] is None:
        raise ThunderExtError(_NOT_CALLED)
    return found
