"""Reductions over lanes that differ only by their number, as the masked ones beside an argmax do.

Each has a closed form. A reduction of another length would split the row's kernel into several.
"""

from __future__ import annotations

import torch

from .algebra import apply, both, constant, test
from .integers import affine, axes_of, bounds
from .pieces import Piece
from .terms import Affine, Term, arguments_of


def closed_form(op: str, dtype: torch.dtype, piece: Piece) -> Term | None:
    """The reduction of the piece's term over its axes, or None."""
    if not (choice := arguments_of(piece.terms[0], "select")) or len(piece.axes) != 1:
        return None
    (axis,), (condition, chosen, other) = piece.axes, choice

    def is_the_lane(term: Term) -> bool:
        return isinstance(term, Affine) and dict(term.parts) == {axis: 1}

    if op in ("minimum", "maximum") and is_the_lane(chosen) and axis not in axes_of([condition, other]):
        return apply("select", dtype, condition, affine(bounds(chosen)[op == "maximum"]), other)
    if op != "add" or not (pair := arguments_of(condition, "eq", "ne")):
        return None
    chosen, other = (chosen, other) if arguments_of(condition, "eq") else (other, chosen)
    lane, index = pair if is_the_lane(pair[0]) else pair[::-1]
    if not is_the_lane(lane) or axis in axes_of([index, chosen, other]):
        return None
    first, last = map(affine, bounds(lane))
    is_hit = both(test("ge", index, first), test("le", index, last))
    return apply("add", dtype, apply("select", dtype, is_hit, chosen, other), times(other, axis.extent - 1, dtype))


def times(term: Term, count: int, dtype: torch.dtype) -> Term:
    """In float32 at least, since a narrower type would round the count."""
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    product = apply("mul", wide, apply("cast", wide, term), constant(count, wide))
    return term if count == 1 else apply("cast", dtype, product)
