"""Catching a call inside Thunder's bytecode interpreter."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from thunder.core import jit_ext
from thunder.core.compile_data import get_compile_data
from thunder.core.interpreter import ProvenanceRecord, PseudoInst, WrappedValue, _interpret_call, unwrap

from .library import CustomOpDef, OpOverload, OpOverloadPacket
from .proxies import AnyProxy

FUNCTION_APPLY = torch.autograd.Function.apply.__func__  # type: ignore[attr-defined]
_UNWRAPPER = jit_ext.interpreter_needs_wrap(print).__code__

_Claimable = OpOverload | OpOverloadPacket | CustomOpDef | type[torch.autograd.Function]


def locals_of_caller(code: CodeType) -> dict[str, Any]:
    """The local variables of the innermost running call of `code`; empty if there is none."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return {} if frame is None else frame.f_locals


def wrapped_arguments() -> tuple[tuple[WrappedValue, ...], dict[str, WrappedValue]]:
    # An executor's lookaside is handed bare values. Where they came from is known only to its caller.
    held = locals_of_caller(_UNWRAPPER)
    return held["args"], held["kwargs"]


def lookaside(fn: Callable[..., object]) -> Callable[..., object]:
    """`fn` as a lookaside: its lines get the user's source location, and tensors inside lists are proxies too."""
    located = jit_ext.record_source_loc_in_symbol_header(fn)

    def call(*_: object, **__: object) -> object:
        args, kwargs = wrapped_arguments()
        jit_ext.recursively_proxy(*args, **kwargs)
        return located(*map(unwrap, args), **{name: unwrap(value) for name, value in kwargs.items()})

    return call


@contextlib.contextmanager
def catching_ops(
    claims: Callable[[_Claimable], bool], trace: Callable[..., object], at_start: Callable[[], None] | None = None
) -> Iterator[None]:
    """Around one interpretation: `trace(op, *args, **kwargs)` stands in for each claimed op and autograd.Function.

    `at_start` is called before the first line of the user's function.
    """
    ours = lookaside(trace)

    def shared_by(method: Callable[..., object]) -> Callable[..., object]:
        def call(op: _Claimable, /, *_: object, **__: object) -> object:
            if claims(op):
                return ours()
            args, kwargs = wrapped_arguments()
            stock = jit_ext._general_jit_lookaside_map.get(method)
            return without_lookaside(method) if stock is None else stock(*args, **kwargs)

        return call

    def start(*_: object, **__: object) -> object:
        args, kwargs = wrapped_arguments()
        del jit_ext.get_jit_ctx()._executor_lookasides[dict.update]
        assert at_start is not None
        at_start()
        return _interpret_call(dict.update, *args, **kwargs)

    data = get_compile_data()
    methods = (FUNCTION_APPLY, OpOverload.__call__, OpOverloadPacket.__call__, CustomOpDef.__call__)
    added = {method: shared_by(method) for method in methods}
    # The interpreter's own `fn(*args, **kwargs)` copies the keywords with `dict.update`.
    if at_start is not None:
        added[dict.update] = start
    before, data.executor_lookasides = data.executor_lookasides, {**added, **data.executor_lookasides}
    try:
        yield
    finally:
        data.executor_lookasides = before


def add_lookasides(lookasides: dict[Hashable, Callable[..., object]]) -> None:
    """While interpreting: catch these calls for the rest of this one trace, unless an executor does already."""
    table = jit_ext.get_jit_ctx()._executor_lookasides
    for key, fn in lookasides.items():
        table.setdefault(key, jit_ext.interpreter_needs_wrap(fn))


def without_lookaside(key: Callable[..., object]) -> WrappedValue:
    """Inside an added lookaside for `key`: make the call as Thunder would, and return its wrapped result."""
    args, kwargs = wrapped_arguments()
    table = jit_ext.get_jit_ctx()._executor_lookasides
    ours = table.pop(key)
    try:
        return _interpret_call(key, *args, **kwargs)
    finally:
        table[key] = ours


def unguarded_arguments() -> Iterator[tuple[AnyProxy, object]]:
    """Inside a lookaside: each None, dtype or list argument that the prologue can fetch, with a proxy for it.

    Thunder checks none of these before it reuses a trace.
    """

    def search(values: Sequence[WrappedValue | None]) -> Iterator[tuple[AnyProxy, object]]:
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
