"""Checks that stop a trace from being reused for a call that it was not made for."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...upstream import compilation, fakes, interpreter, proxies, steps, traces
from ...upstream.compilation import Tracing
from ...upstream.proxies import Proxy, TensorProxy, TensorSpec
from ...upstream.steps import BoundSymbol, Opaque

_EXACT = frozenset({type(None), bool, int, str, torch.dtype, torch.device, torch.memory_format, torch.layout})
# From the values that a check is given, what has to stay the same.
Describe = Callable[[Sequence[Any]], object]


class StaleTrace(Exception):
    """Thunder tries its next trace when a prologue raises."""


def structure(value: Any, within: tuple[int, ...] = ()) -> object:
    """What a trace assumes of a value, apart from its tensors. Thunder checks no None, dtype, length or order.

    `within` has the ids of the records that hold the value. Of their numbers and strings Thunder checks those it reads.
    """
    kind = type(value)
    if kind is torch.Tensor or (within and kind in (bool, int, float, str)):
        return kind
    if kind in _EXACT:
        return kind, value
    if kind is float:
        return value.hex()
    if isinstance(value, (list, tuple)):
        return [structure(item, within) for item in value]
    if isinstance(value, dict):
        return dict, [(key, structure(item, within)) for key, item in value.items()]
    if id(value) not in within and (kind is types.SimpleNamespace or dataclasses.is_dataclass(kind)):
        names = vars(value) if kind is types.SimpleNamespace else [field.name for field in dataclasses.fields(kind)]
        return kind, [(name, structure(getattr(value, name, None), (*within, id(value)))) for name in names]
    return torch.Tensor if isinstance(value, torch.Tensor) else kind


def _check(name: str, describe: Describe, expected: object) -> Opaque:
    def run(*values: object) -> None:
        if describe(values) != expected:
            raise StaleTrace

    return Opaque(name, run)


def guard_op_arguments() -> None:
    """Inside a lookaside: guard the arguments that come from a module's attributes or from globals too."""
    for proxy, value in interpreter.unguarded_arguments():
        step = _check("check_argument", structure, structure([value]))

        def check(fetched: Proxy, step: Opaque = step) -> None:
            step.emit(fetched)
            steps.mark_effect(steps.last_line())

        interpreter.add_prologue_check(check, proxy)


def guarded(
    prologue: traces.TraceCtx, trace: traces.TraceCtx, tracing: Tracing, real: dict[str, torch.Tensor], *, writes: bool
) -> traces.TraceCtx:
    """The prologue, also checking the call's structure and whatever else the plan relied on."""
    checks: list[BoundSymbol] = []

    def add(name: str, describe: Describe, expected: object, over: Sequence[Proxy]) -> None:
        checks.append(steps.mark_effect(_check(name, describe, expected).bind(*over, output=None)))

    add("check_structure", structure, structure([tracing.args, tracing.kwargs]), compilation.call_proxies(prologue))
    if compilation.using_symbolic_values():
        # Fake kernels, checkers and translators were shown these very sizes and numbers.
        fetched = compilation.fetched_values(prologue)
        known = [TensorSpec.of(p).shape if isinstance(p, TensorProxy) else proxies.to_torch(p) for p in fetched]
        add("check_sizes", _sizes, structure(known), fetched)
    inputs = [proxy for proxy in trace.args if proxy.name in real]
    # The transforms that follow shard or replace parameters.
    varying = [proxy for proxy in inputs if not isinstance(real[proxy.name], torch.nn.Parameter)]
    add("check_strides", _strides, _strides([real[proxy.name] for proxy in varying]), varying)
    if writes:
        add("check_aliasing", _aliasing, _aliasing([real[proxy.name] for proxy in inputs]), inputs)
    *body, last = prologue.bound_symbols
    return traces.with_lines(prologue, [*body, *(c for c in checks if c.args), last], "Guards of thunder_ext")


def _sizes(values: Sequence[object]) -> object:
    return structure([value.shape if isinstance(value, torch.Tensor) else value for value in values])


def _strides(values: Sequence[torch.Tensor]) -> list[tuple[int, ...]]:
    return [value.stride() for value in values]


def _aliasing(values: Sequence[torch.Tensor]) -> list[tuple[int, int, int]]:
    """Which tensors share a storage with an earlier one, and how far from it they start."""
    first: dict[int, int] = {}
    shared = []
    for index, value in enumerate(values):
        if (owner := first.setdefault(fakes.storage_id(value), index)) != index:
            starts = [int(t.storage_offset()) * t.element_size() for t in (value, values[owner])]
            shared.append((index, owner, starts[0] - starts[1]))
    return shared
