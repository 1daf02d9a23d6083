"""Noticing the changes to Python objects that Thunder makes while it traces, and then on no later call."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

from thunder.core import jit_ext
from thunder.core.interpreter import ProvenanceRecord, PseudoInst

from . import interpreter
from .proxies import tensors

_STORES = (
    list.append,
    list.extend,
    list.insert,
    list.__iadd__,
    list.__setitem__,
    dict.__setitem__,
    collections.OrderedDict.__setitem__,
)


def watch() -> Callable[[], list[str]]:
    """At the start of a trace. Returns what describes the lost changes, once the function has returned."""
    lost: list[str] = []
    context = jit_ext.get_jit_ctx()

    def store(method: Any, container: Any, *values: Any) -> Any:
        source = interpreter.wrapped_arguments()[0][0].provenance
        is_replayed = source.ext_flag & jit_ext.EXT_FLAG_IS_MODULE_MEMBER_DICT
        if tensors(values) and not is_replayed and jit_ext.should_register_for_prologue(source):
            lost.append(f"puts a tensor into the {type(container).__name__} `{_spelling(source)}`")
        return interpreter.without_lookaside(method)

    interpreter.add_lookasides({method: functools.partial(store, method) for method in _STORES})
    return lambda: list(dict.fromkeys([*lost, *_rebound(context)]))


def _rebound(context: Any) -> Iterator[str]:
    for table, changes in dict.items(context._additional_outputs):
        if table.provenance.inst is not PseudoInst.LOAD_ATTR:
            continue
        owner = table.provenance.inputs[0]
        for _, _, name, value in changes:
            # The epilogue skips the jitted module's own attributes, and the prologue does not guard a None.
            was_none = table.original_value.get(name.value, ...) is None and tensors(value.value)
            if owner.inst is PseudoInst.INPUT_FN or (was_none and jit_ext.should_register_for_prologue(owner)):
                yield f"rebinds `{_spelling(owner)}.{name.value}`"


def _spelling(source: ProvenanceRecord) -> str:
    roots = {PseudoInst.INPUT_FN: "self", PseudoInst.INPUT_ARGS: "args", PseudoInst.INPUT_KWARGS: "kwargs"}
    if source.inst not in (PseudoInst.LOAD_ATTR, PseudoInst.BINARY_SUBSCR):
        return roots.get(source.inst, "...")
    owner, key = _spelling(source.inputs[0]), source.inputs[1].value
    if source.inst is PseudoInst.LOAD_ATTR:
        return f"{owner}.{key}"
    if owner.endswith(".__globals__"):
        return str(key)
    return f"{owner.removesuffix('._modules')}.{key}" if owner.endswith("._modules") else f"{owner}[{key!r}]"
