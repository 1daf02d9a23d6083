"""Storing in few pieces. nvFuser computes every piece of a `cat` for each element of the whole."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from .accesses import Access
from .algebra import Substitution
from .boxes import Dims, place
from .integers import affine, counter
from .pieces import Piece, pieces
from .terms import TRUE, Affine, Axis, Load, Reduce, Role, Term, find, fresh_number

Write = tuple[Access, Piece]


def pieces_of(write: Access, buffers: Mapping[str, Dims]) -> list[Piece]:
    """Cut where its value changes form, unless that gives uneven pieces and every load is a slice without it."""
    assert write.value is not None
    whole = Piece(write.axes, (write.offset, write.value), write.mask)
    fine = [*pieces(whole)]
    if len({math.prod(axis.extent for axis in piece.axes) for piece in fine}) < 2:
        return fine
    coarse = [*pieces(whole, cuts_terms=False)]
    loads = find([piece.terms[1] for piece in coarse], Load)
    is_plain = all(piece.axes == piece.terms[0].axes for piece in coarse) and all(
        place(buffers[load.buffer], [load.offset]) is not None for load in loads
    )
    return coarse if is_plain and len(coarse) < len(fine) else fine


def rolled_up(writes: Sequence[Write]) -> list[Write]:
    """With one piece for the tiles that an unrolled loop stores side by side."""
    rolled = [*writes[:1]]
    for access, piece in writes[1:]:
        before, earlier = rolled[-1]
        is_again = before is not access and before.line == access.line and before.kind == access.kind == "store"
        if is_again and (both := _joined(earlier, piece)) is not None:
            rolled[-1] = access, both
        else:
            rolled.append((access, piece))
    return rolled


def _joined(first: Piece, second: Piece) -> Piece | None:
    """The first along a longer axis, if that gives back both."""
    if first.mask is not TRUE or second.mask is not TRUE:
        return None
    for own, other in itertools.product(first.axes, second.axes):
        if first.axes - {own} != second.axes - {other}:
            continue
        longer = counter((*own.name[:2], fresh_number()), own.extent + other.extent)
        whole = first.with_counter([own], longer)
        parts = (affine(0, (own, 1)), first), (affine(own.extent, (other, 1)), second)
        if all(_is_part(whole, longer, value, part) for value, part in parts):
            return whole
    return None


def _is_part(whole: Piece, longer: Affine, value: Affine, part: Piece) -> bool:
    there = Substitution(dict.fromkeys(longer.axes, value))
    return all(_Canonical()(there(own)) is _Canonical()(other) for own, other in zip(whole.terms, part.terms))


class _Canonical(Substitution):
    """Names each reduction's variables by what it holds, so that terms which differ only in those become one."""

    def __init__(self) -> None:
        super().__init__({})
        self._only_axes = False

    def _rebuilt(self, term: Term) -> Term:
        if not isinstance(term, Reduce):
            return super()._rebuilt(term)
        body = self(term.body)
        # An outer reduction has more inside it, so none takes an inner one's names.
        rank, ordered = len(find([body], Reduce)), sorted(term.over, key=lambda axis: axis.name)
        new = {axis: Axis((Role.BOUND, -1, rank, n), axis.extent) for n, axis in enumerate(ordered)}
        renaming = Substitution({old: affine(0, (axis, 1)) for old, axis in new.items()})
        return Reduce(term.dtype, term.op, frozenset(new.values()), renaming(body))
