"""Which op of the user's each line of a trace comes from, and what the user calls each input.

Thunder notes only the innermost frame, and drops that when it differentiates. The hooks here sit on objects that
belong to one jitted function, and change nothing that it computes or prints.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from thunder.core import interpreter as bytecode
from thunder.core import jit_ext
from thunder.core.interpreter import unwrap
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.extend import OperatorExecutor

from . import names
from .interpreter import locals_of_caller
from .proxies import Proxy, TensorProxy, TensorSpec

# Every module call begins by calling this.
MODULE_ENTRY = torch._C._get_tracing_state
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
_MACHINERY = frozenset({"torch", "thunder", "thunder_ext", "functools", "contextlib"})


@dataclass(frozen=True, eq=False)
class Origin:
    """One op of the user's program. Its lines carry this very object."""

    file: str | None
    line: int | None
    module: str | None


@dataclass(frozen=True)
class _Position:
    """In the place of a line's `source_positions`, of which Thunder reads only `lineno`."""

    lineno: int | None
    origin: Origin


@dataclass(frozen=True)
class Input:
    name: str
    # "argument", "parameter", "buffer" or "captured".
    kind: str
    # A tensor's spec, or the text of a constant.
    value: TensorSpec | str
    # The `history` of its proxies, which outlasts their names.
    histories: tuple[Any, ...] = ()

    def among(self, proxies: dict[int, Proxy]) -> list[Proxy]:
        """Its proxies, given the trace's inputs from `by_history`."""
        return [proxies[id(history)] for history in self.histories if id(history) in proxies]


@dataclass(frozen=True, eq=False)
class Record:
    inputs: Sequence[Input]
    # Whether modules had already run when following began, so that their ops have no module path.
    is_late: bool


def follow(*, is_late: bool = False) -> None:
    """While interpreting: note the origins of this trace's lines. `is_late` if a module may have run unseen."""
    context = jit_ext._jit_ctx.get(None)
    if context is not None and "push_scope" not in vars(trace := context.computation_trace):
        follower = _Follower(trace, is_late)
        trace.push_scope, trace.set_current_source_location = follower.push_scope, follower.set_location
        _carry_through_passes(context.ad_hoc_executor)


def at_module_entry() -> Any:
    """A lookaside for `MODULE_ENTRY`."""
    follow()
    return MODULE_ENTRY()


def origin_of(line: BoundSymbol) -> Origin | None:
    for tag in line.tags:
        if isinstance(tag, Origin):
            return tag
    return line.source_positions.origin if isinstance(line.source_positions, _Position) else None


def record_of(first_trace: TraceCtx) -> Record | None:
    """None if the trace was not followed."""
    return next((tag for tag in first_trace.tags if isinstance(tag, Record)), None)


def by_history(trace: TraceCtx) -> dict[int, Proxy]:
    return {id(proxy.history): proxy for proxy in trace.args if isinstance(proxy, Proxy)}


def stock_origin(line: BoundSymbol) -> Origin:
    return Origin(line.source_filename, getattr(line.source_positions, "lineno", None), None)


def _carry_through_passes(executor: Any) -> None:
    """Autodiff and the executors' pass show each line to the function's own executor before they replace it.

    What replaces it inherits its tags, and what it is broken into is marked here.
    """
    if "can_execute" in vars(executor):
        return
    owner = weakref.proxy(executor)

    def can_execute(line: BoundSymbol) -> bool:
        if (origin := origin_of(line)) is not None and not all(origin in x.tags for x in (line, *line.subsymbols)):
            for inner in _nested(line):
                inner.tags = {tag for tag in inner.tags if not isinstance(tag, Origin)} | {origin}
        return bool(OperatorExecutor.can_execute(owner, line))

    executor.can_execute = can_execute


def _nested(line: BoundSymbol) -> Iterator[BoundSymbol]:
    yield line
    # A region's lines come from many ops.
    for sub in () if line.sym.is_fusion else line.subsymbols:
        yield from _nested(sub)


class _Follower:
    """Lives as long as one interpretation."""

    def __init__(self, trace: TraceCtx, is_late: bool) -> None:
        self._trace, self._runtime = trace, bytecode.get_interpreterruntimectx()
        call = locals_of_caller(jit_ext.thunder_general_jit.__code__)
        self._namer = names.Namer(call["fn"], call["args"], call["kwargs"])
        # The outermost modules, by name, and the path of each module inside them.
        self._roots: dict[str, torch.nn.Module] = {}
        self._paths: dict[int, str] = {}
        if isinstance(owner := getattr(call["fn"], "__self__", call["fn"]), torch.nn.Module):
            self._add_root("", owner)
        # Where the interpreter was at the last line.
        self._frame: Any = None
        self._instruction: Any = None
        self._is_late = is_late and bool(trace.bound_symbols)

    def _add_root(self, name: str, root: torch.nn.Module) -> None:
        self._roots.setdefault(name, root)
        for path, module in root.named_modules(prefix=name):
            self._paths.setdefault(id(module), path)

    def push_scope(self, scope: Any) -> None:
        """Every symbol calls this before it makes its line. Thunder itself locates only some, and no comparison."""
        trace, frame = self._trace, self._runtime.peek_frame_stack()
        positions = trace._current_source_positions
        if frame is not None and not (
            isinstance(positions, _Position) and frame is self._frame and frame.inst is self._instruction
        ):
            self._frame, self._instruction, lineno = frame, frame.inst, getattr(positions, "lineno", None)
            trace._current_source_positions = _Position(lineno, self._here(trace._current_source_filename, lineno))
        TraceCtx.push_scope(trace, scope)

    def set_location(self, filename: str | None, positions: Any) -> None:
        """Thunder calls this one last time when the function has returned."""
        if not self._runtime.frame_stack:
            del self._trace.push_scope, self._trace.set_current_source_location
            self._finish()
        TraceCtx.set_current_source_location(self._trace, filename, positions)

    def _here(self, file: str | None, line: int | None) -> Origin:
        path = None
        for frame in self._runtime.frame_stack:
            if str(unwrap(frame.globals).get("__name__")).partition(".")[0] not in _MACHINERY and frame.positions:
                file, line = frame.code.co_filename, frame.positions.lineno
            if (frame.code is _MODULE_CALL or frame.code.co_name == "forward") and frame.code.co_argcount:
                first = frame.localsplus[0]
                if isinstance(module := getattr(first, "value", None), torch.nn.Module):
                    if id(module) not in self._paths:
                        self._add_root(self._namer.name(first.provenance) or type(module).__name__, module)
                    path = self._paths[id(module)]
        return Origin(file, line, path or None)

    def _finish(self) -> None:
        for line in self._trace.bound_symbols:
            # One call may emit several lines, and each is an op of its own.
            noted = origin_of(line) or stock_origin(line)
            origin = Origin(noted.file, noted.line, noted.module)
            for inner in _nested(line):
                inner.source_positions = _Position(getattr(inner.source_positions, "lineno", None), origin)
        self._trace.tags.add(Record(list(self._inputs()), self._is_late and bool(self._roots)))

    def _inputs(self) -> Iterator[Input]:
        seen: dict[int, list[Any]] = {}
        for wrapped in self._runtime._proxied_values:
            if isinstance(wrapped.value, TensorProxy) and wrapped.value.history is not None:
                seen.setdefault(id(wrapped.original_value), []).append(wrapped.value)
        named = [(name, "argument", value) for name, value in self._namer.arguments()]
        for name, module in self._roots.items():
            named += names.state_of(module, name)
        listed = {name: (kind, value) for name, kind, value in named}
        for name, (kind, value) in listed.items():
            if isinstance(value, torch.Tensor):
                yield Input(name, kind, TensorSpec.of(value), tuple(p.history for p in seen.get(id(value), ())))
            elif isinstance(value, (bool, int, float, str)):
                yield Input(name, kind, repr(value))
        known = {id(value) for _, value in listed.values()}
        captured = [
            Input(self._namer.name(p.history) or p.name, "captured", TensorSpec.of(p), (p.history,))
            for key, proxies in seen.items()
            if key not in known
            for p in proxies
        ]
        yield from sorted(captured, key=lambda found: found.name)
