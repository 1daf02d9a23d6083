"""Catching a call inside Thunder's bytecode interpreter."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from thunder.core import jit_ext
from thunder.core.interpreter import (
    INTERPRETER_SIGNALS,
    ProvenanceRecord,
    PseudoInst,
    WrappedValue,
    _interpret_call,
    get_interpreterruntimectx,
    unwrap,
)
from thunder.core.symbol import Symbol
from thunder.extend import OperatorExecutor
from thunder.torch import _torch_to_thunder_function_map

from .proxies import AnyProxy

FUNCTION_APPLY = torch.autograd.Function.apply.__func__  # type: ignore[attr-defined]
PACKET_CALL = torch._ops.OpOverloadPacket.__call__
_UNWRAPPER = jit_ext.interpreter_needs_wrap(print).__code__
_ABSENT = object()


def locals_of_caller(code: CodeType) -> dict[str, Any]:
    """The local variables of the innermost running call of `code`; empty if there is none."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return {} if frame is None else frame.f_locals


def wrapped_arguments() -> tuple[tuple[WrappedValue, ...], dict[str, WrappedValue]]:
    # An executor's lookaside is handed bare values. Where they came from is known only to its caller.
    held = locals_of_caller(_UNWRAPPER)
    return held["args"], held["kwargs"]


def lookaside(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` as a lookaside: its lines get the user's source location, and tensors inside lists are proxies too."""
    located = jit_ext.record_source_loc_in_symbol_header(fn)

    def call(*_: Any, **__: Any) -> Any:
        args, kwargs = wrapped_arguments()
        jit_ext.recursively_proxy(*args, **kwargs)
        return located(*map(unwrap, args), **{name: unwrap(value) for name, value in kwargs.items()})

    return call


class _Key:
    """A key that can always be found again. A packet's own hash changes when it gains an overload."""

    def __init__(self, target: Any) -> None:
        self._target, self._hash = target, hash(target)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return other is self._target or other is self


def _put(table: dict[Any, Any], key: Any, entry: Any) -> Callable[[], None]:
    before, stable = table.get(key, _ABSENT), _Key(key)
    table[stable] = entry

    def undo() -> None:
        if before is _ABSENT:
            table.pop(stable, None)
        else:
            table[stable] = before

    return undo


def route(key: Any, fn: Callable[..., Any]) -> Callable[[], None]:
    """Send every traced call of `key` in this process to the lookaside `fn`. Returns the undo."""
    return _put(jit_ext._general_jit_lookaside_map, key, jit_ext.interpreter_needs_wrap(fn))


def keep_in_fx_graphs(key: Any, dry_run: Callable[..., Any]) -> Callable[[], None]:
    """ThunderFX splits a graph at each call of `key` unless it can trace `dry_run` in its place. Returns the undo."""
    return _put(_torch_to_thunder_function_map, key, dry_run)


def stock_lookaside(key: Any) -> Callable[[], Any]:
    """For use inside a lookaside for `key`: a function that treats the call as Thunder treats it at this moment."""
    stock = jit_ext._general_jit_lookaside_map[key]

    def call() -> Any:
        args, kwargs = wrapped_arguments()
        return stock(*args, **kwargs)

    return call


def raised_by(result: Any) -> BaseException | None:
    """The exception behind what a stock lookaside has returned, if it has failed."""
    return get_interpreterruntimectx().curexc if result is INTERPRETER_SIGNALS.EXCEPTION_RAISED else None


def lookaside_executor(name: str, lookasides: dict[Any, Callable[..., Any]]) -> OperatorExecutor:
    """An executor that does nothing but send these calls to their lookasides, in the functions that list it."""
    executor = OperatorExecutor(name)
    executor._lookasides.update(lookasides)
    return executor


def at_start(hook: Callable[[], None]) -> dict[Any, Callable[..., Any]]:
    """Lookasides that call `hook` once in each trace, before the first line of the user's function."""

    def start(*_: Any, **__: Any) -> Any:
        args, kwargs = wrapped_arguments()
        # This table is made anew for each trace.
        del jit_ext.get_jit_ctx()._executor_lookasides[dict.update]
        hook()
        return _interpret_call(dict.update, *args, **kwargs)

    # The interpreter's own `fn(*args, **kwargs)` copies the keywords with it.
    return {dict.update: start}


def at_end(hook: Callable[[WrappedValue], None]) -> None:
    """While interpreting: call `hook` with the function's result, before Thunder builds the epilogue from it."""

    class Changes(defaultdict[Any, Any]):
        def items(self) -> Any:
            hook(locals_of_caller(jit_ext.thunder_general_jit.__code__)["result"])
            return super().items()

    context = jit_ext.get_jit_ctx()
    # Reading this table is the first thing that Thunder does once the function has returned.
    context._additional_outputs = Changes(list, context._additional_outputs)


def add_lookasides(lookasides: dict[Any, Callable[..., Any]]) -> None:
    """While interpreting: catch these calls for the rest of this one trace, unless an executor does already."""
    table = jit_ext.get_jit_ctx()._executor_lookasides
    for key, fn in lookasides.items():
        table.setdefault(key, jit_ext.interpreter_needs_wrap(fn))


def without_lookaside(key: Any) -> Any:
    """Inside an added lookaside for `key`: make the call as Thunder would, and return its wrapped result."""
    args, kwargs = wrapped_arguments()
    table = jit_ext.get_jit_ctx()._executor_lookasides
    ours = table.pop(key)
    try:
        return _interpret_call(key, *args, **kwargs)
    finally:
        table[key] = ours


def unguarded_arguments() -> Iterator[tuple[AnyProxy, Any]]:
    """Inside a lookaside: each None, dtype or list argument that the prologue can fetch, with a proxy for it.

    Thunder checks none of these before it reuses a trace.
    """

    def search(values: Sequence[WrappedValue | None]) -> Iterator[tuple[AnyProxy, Any]]:
        for wrapped in filter(None, values):
            value = wrapped.value if wrapped.original_value is wrapped.nothing else wrapped.original_value
            if value is None or isinstance(value, (torch.dtype, list, tuple)):
                if jit_ext.should_register_for_prologue(wrapped.provenance):
                    yield AnyProxy(value, history=_fetchable(wrapped.provenance)), value
                elif isinstance(value, (list, tuple)):
                    yield from search(wrapped.item_wrappers)

    args, kwargs = wrapped_arguments()
    return search([*args, *kwargs.values()])


def _fetchable(source: ProvenanceRecord) -> ProvenanceRecord:
    # `get_parameter` raises for a parameter that is None, so such a one is read as an attribute.
    if source.inst is PseudoInst.BINARY_SUBSCR and source.inputs[0].inst is PseudoInst.LOAD_ATTR:
        module, table = source.inputs[0].inputs
        if table.value in ("_parameters", "_buffers"):
            return ProvenanceRecord(PseudoInst.LOAD_ATTR, inputs=[module, source.inputs[1]])
    return ProvenanceRecord(source.inst, inputs=source.inputs)


def add_prologue_check(check: Callable[[AnyProxy], None], proxy: AnyProxy) -> None:
    """Have the prologue fetch the proxy's value, and trace `check` on it."""
    jit_ext.get_jit_ctx().add_constraint((check, proxy))


def reserve_name(name: str) -> None:
    """Keep a variable of the user's from shadowing the function `name` in the trace's source."""
    context = jit_ext.get_jit_ctx()
    if context.computation_trace.has_name(name):
        for variable, renamed in list(context._proxy_swapmap.items()):
            if renamed.name == name:
                del context._proxy_swapmap[variable]
    context.computation_trace.names.add(name)


class _Uninterpreted(Symbol):
    def __call__(self, *args: Any) -> Any:
        return self.meta(*args)


def uninterpreted(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` as something that a jitted function calls directly on its proxies, as it does any symbol."""
    return _Uninterpreted(fn.__name__, fn)
