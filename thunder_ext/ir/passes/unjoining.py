"""Seeing through a `cat`, as of the few numbers that a forward stores for each row and its backward loads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ..terms import Align, Elementwise, Reshape, Result, Slice, Term, in_order, rebuilt, reshape


def unjoined(outputs: Sequence[Term]) -> list[Term]:
    """A slice that is one of the parts becomes that part, and a reshape that undoes theirs moves onto them."""
    # These would come to share memory with a part.
    handed_out = {*in_order(outputs, stop=lambda term: not _may_be_a_view(term))}

    def rule(term: Term, operands: tuple[Term, ...]) -> Term:
        new = term.on(operands)
        if not isinstance(new, (Slice, Reshape)):
            return new
        (whole,) = operands
        if not isinstance(whole, Result) or (dim := joined_along(whole)) is None:
            is_undone = isinstance(new, Reshape) and isinstance(whole, Reshape) and whole is not term.operands[0]
            return reshape(whole, new.shape) if is_undone and term not in handed_out else new
        if isinstance(new, Reshape):
            return _of_reshaped_parts(whole, dim, new.shape) or new
        starts = itertools.accumulate((part.shape[dim] for part in whole.call.operands), initial=0)
        same = (x for x, start in zip(whole.call.operands, starts) if (x.shape, start) == (new.shape, new.start))
        return next(same, new) if new.dim == dim and term not in handed_out else new

    return rebuilt(outputs, rule)


def _may_be_a_view(term: Term) -> bool:
    return isinstance(term, (Align, Reshape, Slice)) or (
        isinstance(term, Elementwise) and term.node.op in ("set", "cast")
    )


def joined_along(term: Result) -> int | None:
    """None unless it is a `cat` of several tensors of its own dtype."""
    parts = term.call.operands
    if term.call.node.op != "cat" or any(part.dtype is not term.dtype for part in parts):
        return None
    return next((dim for dim, size in enumerate(term.shape) if parts[0].shape[dim] != size), None)


def _of_reshaped_parts(whole: Result, dim: int, shape: tuple[int, ...]) -> Term | None:
    node, parts = whole.call.node, whole.call.operands
    is_counted_from_the_front = dim in (*node.args[1:], *node.kwargs.values())
    if shape[: dim + 1] != whole.shape[: dim + 1] or not is_counted_from_the_front:
        return None
    new = tuple(reshape(part, (*part.shape[: dim + 1], *shape[dim + 1 :])) for part in parts)
    if any(isinstance(part, Reshape) for part in new):
        return None
    return whole.but(shape=shape, operands=(whole.call.on(new),))
