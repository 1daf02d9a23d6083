"""Exact arithmetic on affine integers, and the ranges of their values."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import torch

from .terms import FALSE, TRUE, Affine, Apply, Axis, Negative, Quotient, Role, Term, fresh_number, number_of


def affine(constant: int, *scaled: tuple[Term, int]) -> Affine:
    """The constant, plus each term times its factor."""
    totals: dict[Term, int] = {}
    for term, factor in scaled:
        if isinstance(term, Affine):
            constant += factor * term.constant
        for atom, coefficient in term.parts if isinstance(term, Affine) else [(term, 1)]:
            totals[atom] = totals.get(atom, 0) + factor * coefficient
    parts = sorted((part for part in totals.items() if part[1]), key=lambda part: part[0].serial)
    return Affine(constant, tuple(parts))


def minus(a: Term, b: Term) -> Affine:
    return affine(0, (a, 1), (b, -1))


def counter(name: tuple[int, ...], extent: int) -> Affine:
    """A variable in `range(extent)`. With one value it is no axis."""
    return affine(0, (Axis(name, extent), 1)) if extent > 1 else affine(0)


def bound_counter(extent: int) -> Affine:
    """One that no other term uses."""
    return counter((Role.BOUND, fresh_number()), extent)


def counters(role: Role, shape: Sequence[int]) -> list[Affine]:
    return [counter((role, dim), size) for dim, size in enumerate(shape)]


def axes_of(terms: Iterable[Term]) -> frozenset[Axis]:
    return frozenset[Axis]().union(*(term.axes for term in terms))


def is_data(atom: Term) -> bool:
    return not isinstance(atom, (Axis, Quotient))


@functools.lru_cache(maxsize=4096)
def bounds(term: Term) -> tuple[int, int]:
    """No value of the integer lies outside these."""
    if isinstance(term, Axis):
        return 0, term.extent - 1
    if isinstance(term, Quotient):
        low, high = bounds(term.dividend)
        return low // term.divisor, high // term.divisor
    if isinstance(term, Affine):
        return _affine_bounds(term)
    if isinstance(term, Apply) and term.op in ("minimum", "maximum"):
        lows, highs = zip(*map(bounds, term.arguments))
        return (min(lows), min(highs)) if term.op == "minimum" else (max(lows), max(highs))
    return torch.iinfo(term.dtype).min, torch.iinfo(term.dtype).max


def _affine_bounds(term: Affine) -> tuple[int, int]:
    ends = [sorted(coefficient * end for end in bounds(atom)) for atom, coefficient in term.parts]
    low, high = (term.constant + sum(each[side] for each in ends) for side in (0, 1))
    for atom, coefficient in term.parts:
        # In `x - d * (x // d)` the two parts nearly cancel, which their own ranges do not show.
        if isinstance(atom, Quotient) and coefficient % atom.divisor == 0:
            remainders = -coefficient // atom.divisor
            rest = bounds(affine(0, (term, 1), (atom.dividend, -remainders), (atom, -coefficient)))
            reach = remainders * (atom.divisor - 1)
            low, high = max(low, rest[0] + min(0, reach)), min(high, rest[1] + max(0, reach))
    return low, high


def fits(term: Term, dtype: torch.dtype) -> bool:
    low, high = bounds(term)
    return torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max


def divided(term: Affine, divisor: int) -> tuple[Affine, Affine]:
    """As `divmod`, by a positive number."""
    rest = affine(term.constant % divisor, *(part for part in term.parts if part[1] % divisor))
    low, high = (end // divisor for end in bounds(rest))
    carry: Term = Quotient(rest, divisor)
    if low == high:
        carry = affine(low)
    elif len(rest.parts) == 1 and isinstance(axis := rest.parts[0][0], Axis) and axis.extent == 2:
        # A line goes through any two points.
        first, second = rest.constant // divisor, (rest.constant + rest.parts[0][1]) // divisor
        carry = affine(first, (axis, second - first))
    whole = ((atom, coefficient // divisor) for atom, coefficient in term.parts if coefficient % divisor == 0)
    quotient = affine(term.constant // divisor, (carry, 1), *whole)
    return quotient, affine(0, (term, 1), (quotient, -divisor))


def digits(term: Affine, sizes: Sequence[int]) -> list[Affine]:
    """The coordinates of a flat index into this shape. The index has to be within it."""
    found = []
    for size in reversed(sizes[1:]):
        term, digit = divided(term, size)
        found.append(digit)
    return [term, *reversed(found)] if sizes else []


def flat_index(coordinates: Sequence[Term], sizes: Sequence[int]) -> Affine:
    index = affine(0)
    for coordinate, size in zip(coordinates, sizes):
        index = affine(0, (index, size), (coordinate, 1))
    return index


def negative(term: Affine) -> Term:
    low, high = bounds(term)
    if high < 0:
        return TRUE
    return FALSE if low >= 0 else Negative(term)


def compared(op: str, a: Affine, b: Affine) -> Term:
    """For "lt", "le", "gt" and "ge"."""
    gap = minus(a, b) if op in ("lt", "le") else minus(b, a)
    return negative(affine(-1 if op in ("le", "ge") else 0, (gap, 1)))


def computed(op: str, a: Affine, b: Affine) -> Affine | None:
    """The operation on integers of unlimited width, if its result is affine."""
    by = b.constant if number_of(b) is not None else None
    if op in ("add", "sub"):
        return affine(0, (a, 1), (b, 1 if op == "add" else -1))
    if op in ("minimum", "maximum"):
        low, high = bounds(minus(a, b))
        smaller, larger = (a, b) if high <= 0 else (b, a)
        return None if low < 0 < high else smaller if op == "minimum" else larger
    if by is None:
        return None
    if op == "mul":
        return affine(0, (a, by))
    if op in ("shl", "shr") and 0 <= by < 63:
        return affine(0, (a, 2**by)) if op == "shl" else divided(a, 2**by)[0]
    if op == "and" and by >= 0 and by & (by + 1) == 0:
        return divided(a, by + 1)[1]
    if op == "xor" and by == 1:
        return affine(1, (a, 1), (divided(a, 2)[1], -2))
    # Triton rounds toward zero, which is down only for these.
    if op in ("quotient", "remainder") and by > 0 and bounds(a)[0] >= 0:
        return divided(a, by)[op == "remainder"]
    return None
