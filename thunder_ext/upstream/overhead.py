"""Cutting what Thunder spends in Python on every input of every call. In a decode step that outlasts the kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from thunder.core import prims
from thunder.core.compile_data import get_compile_data, using_symbolic_values
from thunder.core.transform_common import Transform
from thunder.executors.pythonex import _check_number_type_and_value_impl, _check_tensor_shape_and_metadata_impl
from thunder.transforms.cudagraph import CUDAGraphTransform
from torch._C._dynamo.guards import TensorGuards

from .steps import BoundSymbol, Opaque, mark_effect


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided and not value.is_nested


def _remembering(fn: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of its tensors' metadata alone: it is not called again while Dynamo's guard finds no change."""
    last: Any = None

    def call(*values: Any) -> Any:
        nonlocal last
        if (known := last) is not None and known[0].check(*values):
            return known[1]
        result = fn(*values)
        if all(map(_is_plain, values)):
            last = TensorGuards(*values, dynamic_dims_sizes=None, dynamic_dims_strides=None), result
        return result

    return call


def _tensor_check(expected: Sequence[Sequence[Any]]) -> Opaque:
    def check(*tensors: Any) -> None:
        for tensor, metadata in zip(tensors, expected):
            _check_tensor_shape_and_metadata_impl(tensor, *metadata)

    return Opaque("check_tensors", _remembering(check))


def _number_check(expected: Sequence[Sequence[Any]]) -> Opaque:
    values = tuple(value for (value,) in expected)
    types = [*map(type, values)]

    def check(*numbers: Any) -> None:
        if [*map(type, numbers)] != types or numbers != values:
            # Thunder lets a NaN pass for a NaN.
            for number, value in zip(numbers, values):
                _check_number_type_and_value_impl(number, value)

    return Opaque("check_numbers", check)


def with_checks_merged(lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Inside the first transform: a prologue's lines, with one check of all its tensors and one of all its numbers."""
    edits_prologue = (
        type(later).transform_traces_pre_prologue is not Transform.transform_traces_pre_prologue
        for later in get_compile_data().transforms[1:]
    )
    # FSDP, quantization and others look for Thunder's own lines, and change them.
    if using_symbolic_values() or any(edits_prologue):
        return [*lines]
    merges = {prims.check_tensor_shape_and_metadata: _tensor_check, prims.check_number_type_and_value: _number_check}
    *body, last = (line for line in lines if line.sym not in merges)
    for symbol, merge in merges.items():
        if own := [line for line in lines if line.sym == symbol]:
            step = merge([line.args[1:] for line in own])
            body.append(mark_effect(step.bind(*(line.args[0] for line in own), output=None)))
    return [*body, last]


def quicken_cuda_graphs() -> None:
    """While compiling: have this function's CUDA graph transform describe a graph's inputs only when they change."""
    for transform in get_compile_data().transforms:
        # A subclass may look at more than metadata.
        if type(transform) is CUDAGraphTransform and "make_cache_key" not in vars(transform.cuda_graph_runner):
            transform.cuda_graph_runner.make_cache_key = _keys_of(transform.cuda_graph_runner.make_cache_key)


def _keys_of(make_key: Callable[..., Any]) -> Callable[..., Any]:
    by_graph: dict[str, Callable[..., Any]] = {}

    def key(name: str, *args: Any) -> Any:
        if name not in by_graph:
            by_graph[name] = _remembering(lambda *values: make_key(name, *values))
        return by_graph[name](*args)

    return key
