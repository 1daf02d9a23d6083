"""`explain`: from a function to its report."""

from __future__ import annotations

from typing import Any

from ..errors import ThunderExtError
from ..upstream import compilation, graphs, nvfuser
from .plan import plan
from .reading import Reading
from .report import Report
from .split import read_graphs

_NOT_CALLED = "This function has not been called yet. Call it first, or pass its arguments to explain."


def explain(fn: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Say where each op and input of a function went, which custom-op calls fuse, and why the others do not.

    `explain(fn, *args, **kwargs)` plans for CUDA; it needs no GPU and runs nothing. If `fn` is jitted, its executors
    and options are used. `explain(jitted)` describes that function's last call, as does `explain(thunderfx(fn))`.
    """
    if graphs.is_thunderfx(fn):
        return _of_thunderfx(fn, bool(args or kwargs))
    if not callable(fn):
        raise TypeError(f"explain takes a function or a module, and got {type(fn).__name__}. Call explain(fn, *args).")
    if args or kwargs or not compilation.is_jitted(fn):
        jitted, mode = plan(fn, args, kwargs), "planned"
    elif compilation.last_traces(fn) is None:
        raise ThunderExtError(_NOT_CALLED)
    else:
        jitted, mode = fn, _mode([fn])
    report = Report([], [], [], mode, _name(compilation.jit_settings(jitted)[0]))
    report.inputs.extend(Reading(report, jitted).inputs)
    return report


def _of_thunderfx(compiled: Any, has_arguments: bool) -> Report:
    if has_arguments:
        raise TypeError(
            "A thunderfx function cannot be planned, since Dynamo has to run it. Call it and then explain(compiled), "
            "or plan the function itself with explain(fn, *args)."
        )
    if not (found := graphs.last_graphs(compiled)):
        raise ThunderExtError("This thunderfx function has not been called yet, or made no graph. Call it first.")
    fn = graphs.function_of(compiled)
    mode = _mode([piece.jitted for graph in found for piece in graph.pieces if piece.jitted is not None])
    report = Report([], [], [], mode, _name(fn))
    read_graphs(report, fn, found)
    return report


def _mode(functions: list[Any]) -> str:
    executors = [executor for fn in functions for executor in compilation.jit_settings(fn)[1]["executors"]]
    return "simulated" if any(map(nvfuser.is_simulated, executors)) else "ran"


def _name(fn: Any) -> str:
    return str(getattr(fn, "__name__", type(fn).__name__))
