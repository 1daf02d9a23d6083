"""Changing variables until masks are decided, so that `pid * BLOCK + lane < n` becomes one axis of length n."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .algebra import Substitution, apply, reduced
from .integers import affine, axes_of, bounds, counter, digits, minus
from .terms import FALSE, TRUE, Affine, Axis, Load, Negative, Quotient, Reduce, Term, arguments_of, find, walk

# A ragged end takes two cuts for each of its digits.
_MOST_CUTS = 8


@dataclass(frozen=True)
class Piece:
    """Terms over all the values of some axes. Other axes may occur in them too."""

    axes: frozenset[Axis]
    terms: tuple[Term, ...]
    # The lanes that count.
    mask: Term = TRUE
    # Terms that follow each change of variables, and cause none.
    passengers: tuple[Term, ...] = ()

    @property
    def deciding(self) -> tuple[Term, ...]:
        return self.mask, *self.terms

    def with_counter(self, old: Sequence[Axis], value: Affine) -> Piece:
        """The old axes, outermost first, as the digits of `value`."""
        change = Substitution(dict(zip(old, digits(value, [axis.extent for axis in old]))))
        return self.changed(change, self.axes - {*old} | value.axes)

    def changed(self, change: Substitution, axes: frozenset[Axis]) -> Piece:
        return Piece(axes, tuple(map(change, self.terms)), change(self.mask), tuple(map(change, self.passengers)))


def pieces(whole: Piece, *, cuts_terms: bool = True) -> Iterator[Piece]:
    """A partition, without the parts that are masked. Each step maps the old values to the new ones one to one.

    Without `cuts_terms`, only the mask's conditions are decided.
    """
    if whole.mask is FALSE:
        return
    if (parts := _cut(whole, whole.deciding if cuts_terms else [whole.mask]) or _split(whole)) is None:
        yield _merged(whole)
    else:
        for part in parts:
            yield from pieces(part, cuts_terms=cuts_terms)


def peeled(whole: Piece) -> list[Piece] | None:
    """A finer partition, in which no reduction's length depends on other axes. None if a few cuts do not give one.

    In `sum(x[pid * ROWS + i] if pid * ROWS + i < n)`, the programs before the last have all their rows.
    """
    done, waiting, cuts = [], [whole], 0
    while waiting and cuts <= _MOST_CUTS:
        if (parts := _peel(piece := waiting.pop(0))) is None:
            done.append(piece)
        else:
            waiting[:0] = [each for part in parts for each in pieces(part)]
            cuts += 1
    return done if cuts and not waiting else None


@dataclass(frozen=True)
class _Count:
    """An integer that is `start + step * c`, where c runs through the values of some axes, as their digits."""

    axes: list[Axis]
    start: int
    step: int

    @classmethod
    def of(cls, value: Affine, own: frozenset[Axis]) -> _Count | None:
        parts = sorted(value.parts, key=lambda part: -abs(part[1]))
        axes = [atom for atom, _ in parts if isinstance(atom, Axis) and atom in own]
        if not axes or len(axes) < len(parts):
            return None
        steps = [coefficient for _, coefficient in parts]
        is_dense = all(outer == inner * axis.extent for outer, inner, axis in zip(steps, steps[1:], axes[1:]))
        return cls(axes, value.constant, steps[-1]) if is_dense else None

    @property
    def size(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    def part(self, number: int, extent: int) -> Affine:
        return counter((*self.axes[-1].name, number), extent)

    def halves(self, piece: Piece, first: int) -> list[Piece]:
        """Where c is below `first`, and the rest."""
        values = self.part(0, first), affine(first, (self.part(1, self.size - first), 1))
        return [piece.with_counter(self.axes, value) for value in values]


def _conditions(terms: Sequence[Term]) -> Iterator[Affine]:
    for term in walk(terms):
        if isinstance(term, Negative):
            yield term.value
        elif (pair := arguments_of(term, "minimum", "maximum")) and all(isinstance(x, Affine) for x in pair):
            yield minus(*pair)


def _cut(piece: Piece, deciding: Sequence[Term]) -> list[Piece] | None:
    """In two, where a condition changes."""
    for value in _conditions(deciding):
        if (count := _Count.of(value, piece.axes)) is not None:
            first = -(count.start // count.step) if count.step > 0 else count.start // -count.step + 1
            if 0 < first < count.size:
                return count.halves(piece, first)
    return None


def _peel(piece: Piece) -> list[Piece] | None:
    """Cut the leading axis of a condition that `_cut` cannot decide, be it the piece's own or a reduction's."""
    reductions = find(piece.deciding, Reduce)
    for value in _conditions(piece.deciding):
        if (edge := _edge(value)) is None or any(_Count.of(value, each.over) for each in reductions):
            continue
        axis, first = edge
        count = _Count([axis], 0, 1)
        if axis in piece.axes:
            return count.halves(piece, first)
        in_two: dict[Term, Term] = {}
        for old in (each for each in reductions if axis in each.over):
            parts = count.halves(Piece(old.over, (old.body,)), first)
            in_two[old] = apply(old.op, old.dtype, *(reduced(old.op, old.dtype, x.axes, x.terms[0]) for x in parts))
        if in_two:
            return [piece.changed(Substitution(in_two), piece.axes)]
    return None


def _edge(value: Affine) -> tuple[Axis, int] | None:
    """An axis that decides the sign at all of its values but one, and a place beside that one."""
    for axis, step in value.parts:
        if isinstance(axis, Axis):
            low, high = bounds(affine(0, (value, 1), (axis, -step)))
            places = sorted(-(end // step) if step > 0 else end // -step + 1 for end in (low, high))
            if high - low < abs(step) and (inside := [place for place in places if 0 < place < axis.extent]):
                return axis, inside[0]
    return None


def _split(piece: Piece) -> list[Piece] | None:
    """A counter that is divided becomes its quotient and its remainder. What is left over is a piece of its own."""
    quotients = find(piece.deciding, Quotient)
    for quotient in quotients:
        count = _Count.of(quotient.dividend, piece.axes)
        if count is None or quotient.divisor % count.step or count.step < 0:
            continue
        period = quotient.divisor // count.step
        groups, rest = divmod(count.size, period)
        values = [affine(0, (count.part(2, groups), period), (count.part(3, period), 1))] if groups else []
        values += [affine(groups * period, (count.part(4, rest), 1))] if rest else []
        parts = [piece.with_counter(count.axes, value) for value in values]
        if all(len(find(part.deciding, Quotient)) < len(quotients) for part in parts):
            return parts
    return None


def _merged(piece: Piece) -> Piece:
    """Two axes that only ever occur as one counter become it. So a size that needs no mask gives the same form."""
    addresses = [term for term in piece.terms if isinstance(term, Affine)]
    addresses += [load.offset for load in find(piece.terms, Load)]
    pairs = {
        (outer, inner): None
        for address in addresses
        for (outer, stride), (inner, step) in itertools.permutations(address.parts, 2)
        if isinstance(outer, Axis) and isinstance(inner, Axis) and stride == step * inner.extent
    }
    for outer, inner in pairs:
        if {outer, inner} <= piece.axes and _occur_together(piece, outer, inner):
            return _merged(piece.with_counter([outer, inner], counter((*inner.name, 5), outer.extent * inner.extent)))
    return piece


def _occur_together(piece: Piece, outer: Axis, inner: Axis) -> bool:
    sums = (dict(term.parts) for term in find(piece.deciding, Affine) if not axes_of([term]).isdisjoint({outer, inner}))
    return all(parts.get(outer, 0) == parts.get(inner, 0) * inner.extent for parts in sums)
