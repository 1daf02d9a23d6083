"""Cutting what Thunder spends in Python on every input of every call. In a decode step that outlasts the kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from thunder.core import prims
from thunder.executors.pythonex import _check_number_type_and_value_impl, _check_tensor_shape_and_metadata_impl
from torch._C._dynamo.guards import TensorGuards

from .compilation import jitted_module, transforms_define, using_symbolic_values
from .fakes import is_plain_tensor
from .steps import BoundSymbol, Opaque, mark_effect

# The jitted module's method behind each kind of line, and the table that it looks in first.
_FETCHES = {
    prims.unpack_parameter: ("get_parameter", "_overrides_parameters"),
    prims.unpack_buffer: ("get_buffer", "_overrides_buffers"),
    prims.unpack_submodule: ("get_submodule", "_module_cache"),
}


def remembering(fn: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of its tensors' metadata alone: it is not called again while Dynamo's guard finds no change."""
    last: Any = None

    def call(*values: Any) -> Any:
        nonlocal last
        if (known := last) is not None and known[0].check(*values):
            return known[1]
        result = fn(*values)
        # The guard never passes a tensor that is there twice.
        if all(map(is_plain_tensor, values)) and len({*map(id, values)}) == len(values):
            last = TensorGuards(*values, dynamic_dims_sizes=None, dynamic_dims_strides=None), result
        return result

    return call


def _tensor_check(expected: Sequence[Sequence[Any]]) -> Opaque:
    def check(*tensors: Any) -> None:
        for tensor, metadata in zip(tensors, expected):
            _check_tensor_shape_and_metadata_impl(tensor, *metadata)

    return Opaque("check_tensors", remembering(check))


def _number_check(expected: Sequence[Sequence[Any]]) -> Opaque:
    values = tuple(value for (value,) in expected)
    types = [*map(type, values)]

    def check(*numbers: Any) -> None:
        if [*map(type, numbers)] != types or numbers != values:
            # Thunder lets a NaN pass for a NaN.
            for number, value in zip(numbers, values):
                _check_number_type_and_value_impl(number, value)

    return Opaque("check_numbers", check)


def with_lines_merged(lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Inside the first transform: a prologue's lines, with one in place of each kind that comes once per input."""
    # FSDP, quantization and others look for Thunder's own lines, and change them.
    if using_symbolic_values() or transforms_define("transform_traces_pre_prologue"):
        return [*lines]
    return _with_checks_merged(_with_fetches_merged(lines))


def _with_checks_merged(lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    merges = {prims.check_tensor_shape_and_metadata: _tensor_check, prims.check_number_type_and_value: _number_check}
    *body, last = (line for line in lines if line.sym not in merges)
    for symbol, merge in merges.items():
        if own := [line for line in lines if line.sym == symbol]:
            step = merge([line.args[1:] for line in own])
            body.append(mark_effect(step.bind(*(line.args[0] for line in own), output=None)))
    return [*body, last]


def _with_fetches_merged(lines: Sequence[BoundSymbol]) -> Sequence[BoundSymbol]:
    if (jitted := jitted_module()) is None:
        return lines
    itself = {line.output.name for line in lines if line.sym is prims.unpack_function_obj}
    roots = {
        line.output.name for line in lines if line.sym is prims.unpack_thunder_module and line.args[0].name in itself
    }
    for symbol, (method, table) in _FETCHES.items():
        # The second name of a tied weight is not in the table.
        own = [x for x in lines if x.sym is symbol and x.args[0].name in roots and x.args[1] in getattr(jitted, table)]
        if len(own) > 1:
            outputs, taken = tuple(line.output for line in own), {*map(id, own)}
            step = Opaque(f"{method}s", _fetcher(method, table, [line.args[1] for line in own]), outputs)
            merged = step.bind(own[0].args[0], output=outputs)
            lines = [merged if line is own[0] else line for line in lines if line is own[0] or id(line) not in taken]
    return lines


def _fetcher(method: str, table: str, names: Sequence[str]) -> Callable[[Any], Any]:
    pick = operator.itemgetter(*names)

    def fetch(jitted: Any) -> Any:
        try:
            return pick(getattr(jitted, table))
        except KeyError:
            return [*map(getattr(jitted, method), names)]

    return fetch
