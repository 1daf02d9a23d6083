"""Changing variables until masks are decided, so that `pid * BLOCK + lane < n` becomes one axis of length n."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .algebra import Substitution
from .integers import affine, axes_of, counter, digits, minus
from .terms import FALSE, TRUE, Affine, Axis, Load, Negative, Quotient, Term, arguments_of, find, walk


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
        terms, passengers = tuple(map(change, self.terms)), tuple(map(change, self.passengers))
        return Piece(self.axes - {*old} | value.axes, terms, change(self.mask), passengers)


def pieces(whole: Piece) -> Iterator[Piece]:
    """A partition, without the parts that are masked. Each step maps the old values to the new ones one to one."""
    if whole.mask is FALSE:
        return
    if (parts := _cut(whole) or _split(whole)) is None:
        yield _merged(whole)
    else:
        for part in parts:
            yield from pieces(part)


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


def _conditions(piece: Piece) -> Iterator[Affine]:
    for term in walk(piece.deciding):
        if isinstance(term, Negative):
            yield term.value
        elif (pair := arguments_of(term, "minimum", "maximum")) and all(isinstance(x, Affine) for x in pair):
            yield minus(*pair)


def _cut(piece: Piece) -> list[Piece] | None:
    """In two, where a condition changes."""
    for value in _conditions(piece):
        if (count := _Count.of(value, piece.axes)) is not None:
            first = -(count.start // count.step) if count.step > 0 else count.start // -count.step + 1
            if 0 < first < count.size:
                values = count.part(0, first), affine(first, (count.part(1, count.size - first), 1))
                return [piece.with_counter(count.axes, value) for value in values]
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
