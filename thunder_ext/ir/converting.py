"""A recorded definition as terms, and terms as a new definition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..ops.layout import Layout
from ..upstream.nvfuser_types import FusionDefinition, NvValue
from ..upstream.proxies import leaves
from .graph import ELEMENTWISE, Graph, Node, TensorOrNumber, Value
from .terms import (
    Align,
    Argument,
    Call,
    Elementwise,
    Lookup,
    Reduce,
    Reshape,
    Result,
    Slice,
    Term,
    align,
    in_order,
    reshape,
)


def from_graph(graph: Graph, args: Sequence[TensorOrNumber]) -> list[Term]:
    terms: dict[Value, Term] = {}
    for position, (value, arg) in enumerate(zip(graph.inputs, args)):
        layout = Layout(value.shape, arg.stride() if isinstance(arg, torch.Tensor) else ())
        terms[value] = Argument(value.shape, value.dtype, (), position, layout)
    for node in graph.needed():
        operands = tuple(terms[value] for value in node.operands)
        results = list(leaves(node.results))
        if len(results) == 1 and results[0].dtype and (term := _known(node, results[0], operands)) is not None:
            terms[results[0]] = term
            continue
        call = Call((), None, operands, node)
        terms.update((value, Result(value.shape, value.dtype, (call,), i)) for i, value in enumerate(results))
    return [terms[value] for value in graph.outputs]


def _known(node: Node, result: Value, operands: tuple[Term, ...]) -> Term | None:
    shape, rank = result.shape, len(result.shape)
    rest: list[Any] = [*node.args[1:], *node.kwargs.values()]
    if node.op in ELEMENTWISE or node.op == "set":
        lifted = (align(t, [*[None] * (rank - len(t.shape)), *range(len(t.shape))]) if t.dtype else t for t in operands)
        return Elementwise(shape, result.dtype, tuple(lifted), node)
    if node.op == "cat" and len(operands) == 1 and _is_a_sum(operands[0]):
        # As of a cache's first keys. The kernel that computes them writes them in their logical order.
        return Reshape(shape, result.dtype, operands)
    # Keywords come in any order, so beyond the last argument they leave the call as it was made.
    if not node.args or len(node.kwargs) > 1 or node.args[:1] != tuple(node.operands[:1]):
        return None
    if node.op == "index_select":
        return Lookup(shape, result.dtype, operands, rest[1] % rank)
    if len(operands) != 1 or not operands[0].dtype:
        return None
    (operand,) = operands
    if node.op in ("reshape", "broadcast", "squeeze") and node.operands[0].numel == result.numel:
        return reshape(operand, shape)
    if node.op in ("broadcast_in_dim", "expand"):
        placed = list(rest[1] if node.op == "broadcast_in_dim" else range(rank))
        return align(operand, [placed.index(dim) if dim in placed else None for dim in range(rank)], shape)
    if node.op == "permute":
        return align(operand, [dim % rank for dim in rest[0]])
    if (
        node.op in ("sum", "max", "min")
        and len(rest) == 1
        and isinstance(rest[0], (list, tuple))
        and rest[0]
        and operand.shape
    ):
        gone = tuple(sorted(dim % len(operand.shape) for dim in rest[0]))
        if operand.dtype == result.dtype and all(operand.shape[dim] == 1 for dim in gone):
            return reshape(operand, shape)
        return Reduce(shape, result.dtype, operands, node.op, gone)
    if node.op == "slice" and not node.kwargs and all(step == 1 for step in (rest[2] if rest[2:] and rest[2] else ())):
        for dim, start in enumerate(rest[0]):
            if shape[dim] != operand.shape[dim]:
                narrowed = (*operand.shape[:dim], shape[dim], *operand.shape[dim + 1 :])
                first = slice(start, None).indices(operand.shape[dim])[0]
                operand = Slice(narrowed, operand.dtype, (operand,), dim, first)
        return operand
    return None


def _is_a_sum(term: Term) -> bool:
    """As a rope's result is. That never turns out to be a view of an argument."""
    while isinstance(term, Elementwise) and term.node.op in ("set", "cast"):
        term = term.operands[0]
    return isinstance(term, Elementwise) and term.node.op in ("add", "sub")


def emit(outputs: Sequence[Term], fd: FusionDefinition, inputs: dict[Term, NvValue]) -> list[NvValue]:
    """Add the terms to a definition, given the nvFuser value of each input."""
    values = dict(inputs)
    for term in in_order(outputs):
        if term not in values:
            values[term] = _emit(term, [values[operand] for operand in term.operands], fd)
    return [values[output] for output in outputs]


def _emit(term: Term, operands: list[NvValue], fd: FusionDefinition) -> NvValue:
    match term:
        case Elementwise() | Call():
            return term.node.add_to(fd, operands)
        case Result():
            return list(leaves(operands[0]))[term.position]
        case Lookup():
            return fd.ops.index_select(*operands, term.dim)
        case Reduce():
            return getattr(fd.ops, term.op)(operands[0], list(term.dims))
        case Reshape():
            return fd.ops.reshape(operands[0], list(term.shape))
        case Slice():
            starts = [term.start if dim == term.dim else 0 for dim in range(len(term.shape))]
            sliced = fd.ops.slice(operands[0], starts, [start + size for start, size in zip(starts, term.shape)])
            return fd.ops.segment_set(sliced) if term.is_thin else sliced
    assert isinstance(term, Align)
    return _emit_aligned(term, operands[0], fd)


def _emit_aligned(term: Align, operand: NvValue, fd: FusionDefinition) -> NvValue:
    before = term.operands[0].shape
    if dropped := [dim for dim in range(len(before)) if dim not in term.dims]:
        operand = fd.ops.squeeze(operand, dropped)
    kept = [source for source in term.dims if source is not None]
    if kept != sorted(kept):
        operand = fd.ops.permute(operand, [sorted(kept).index(source) for source in kept])
    if term.shape == tuple(before[dim] for dim in kept):
        return operand
    placed = [dim for dim, source in enumerate(term.dims) if source is not None]
    return fd.ops.broadcast_in_dim(operand, list(term.shape), placed)
