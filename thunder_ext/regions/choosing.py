"""Joining equal parts of a row, as a rope does, by choosing between them. That is elementwise, and any kernel can."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..lowering.graph import Node, Value
from ..upstream import nvfuser
from .terms import Term, align, rebuilt, reshape

# Each element reads all the parts.
_MOST_PARTS = 4


def with_choices(outputs: Sequence[Term]) -> list[Term]:
    def rule(term: Term, operands: tuple[Term, ...]) -> Term:
        term = term if operands == term.operands else term.but(operands=operands)
        parts = _parts(term) if term.kind == "result" else ()
        return _chosen(term, parts) if 1 < len(parts) <= _MOST_PARTS else term

    return rebuilt(outputs, rule)


def _parts(term: Term) -> Sequence[Term | int]:
    """The tensors and constants that its last dimension consists of, if they are equally long."""
    (call,) = term.operands
    node: Node = call.detail
    tensors = [operand for operand in call.operands if operand.dtype]
    if node.op not in ("cat", "pad") or {x.shape[:-1] for x in tensors} != {term.shape[:-1]}:
        return ()
    length = tensors[0].shape[-1]
    if any((x.shape[-1], x.dtype) != (length, term.dtype) for x in tensors) or length < 2 or term.shape[-1] % length:
        return ()
    if node.op == "cat":
        return tensors
    widths: Any = node.args[1] if len(node.args) > 1 else None
    fill = [*node.args[2:], *node.kwargs.values(), None][0]
    if not widths or not all(type(width) is int and width >= 0 for width in widths) or widths[0] % length:
        return ()
    filling: Any = call.operands[-1] if isinstance(fill, Value) else fill or 0
    return [*[filling] * (widths[0] // length), tensors[0], *[filling] * (widths[1] // length)]


def _elementwise(op: str, shape: tuple[int, ...], dtype: torch.dtype | None, *args: Any) -> Term:
    node = Node(op, tuple(Value() if isinstance(arg, Term) else arg for arg in args), {})
    return Term("elementwise", shape, dtype, tuple(arg for arg in args if isinstance(arg, Term)), node)


def _chosen(term: Term, parts: Sequence[Term | int]) -> Term:
    count, outer = len(parts), [*range(len(term.shape) - 1)]
    shape = (*term.shape[:-1], count, term.shape[-1] // count)
    counting = Term("call", (), None, (), Node("iota", (count, 0, 1, nvfuser.lcdtype_to_nvdtype(torch.int64)), {}))
    index = align(Term("result", (count,), torch.int64, (counting,), 0), [*[None] * len(outer), 0, None])
    spread = [align(x, [*outer, None, len(outer)]) if isinstance(x, Term) and x.dtype else x for x in parts]
    result: Any = spread[-1]
    for number in reversed(range(count - 1)):
        is_here = _elementwise("eq", index.shape, torch.bool, index, number)
        own_shape = shape if any(isinstance(x, Term) and x.dtype for x in spread[number:]) else index.shape
        result = _elementwise("where", own_shape, term.dtype, is_here, spread[number], result)
    # nvFuser chooses in a wider type.
    return reshape(_elementwise("cast", shape, term.dtype, result, nvfuser.lcdtype_to_nvdtype(term.dtype)), term.shape)
