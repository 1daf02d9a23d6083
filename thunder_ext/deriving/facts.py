"""What holds for a term whatever the data, and allows a cheaper form of the step that reads it."""

from __future__ import annotations

import math

import torch

from .algebra import PROPAGATING, renaming
from .integers import affine, axes_of, bounds, is_data
from .pieces import Piece, pieces
from .shortcuts import POSITIONS
from .terms import Affine, Apply, Axis, Reduce, Term, arguments_of, number_of

_FLOAT32 = torch.finfo(torch.float32)
_SMALLEST = _FLOAT32.smallest_normal * _FLOAT32.eps


def is_position(term: Term) -> bool:
    if not isinstance(term, Affine) or any(map(is_data, term.operands)):
        return False
    return bounds(term)[0] >= 0 and bounds(term)[1] < POSITIONS


def is_among(element: Term, extreme: Reduce) -> bool:
    """Whether the element is one of those that `tl.max` or `tl.min` reduces."""
    return extreme.op in PROPAGATING and any(
        axis.extent <= own.extent and _renamed(piece.terms[0], own, axis) is element
        for piece in _pieces_of(extreme)
        if len(piece.axes) == 1
        for own in piece.axes
        for axis in axes_of([element]) - extreme.axes
    )


def is_never_nan(term: Term) -> bool:
    if (number := number_of(term)) is not None:
        return not math.isnan(number)
    pair = arguments_of(term, *PROPAGATING)
    return bool(pair) and is_never_nan(pair[0] if number_of(pair[1]) is None else pair[1])


def has_finite_reciprocal(term: Term) -> bool:
    """For a term in float32, wherever it is not zero or NaN."""
    return _least(term) >= _FLOAT32.smallest_normal


def _least(term: Term) -> float:
    """A magnitude that it does not go below, but to zero."""
    if isinstance(term, Reduce) and _sums_the_weight_of_the_top(term):
        return 1.0
    if not isinstance(term, Apply):
        return _SMALLEST
    if term.op == "sqrt":
        return math.sqrt(_SMALLEST)
    if (number := number_of(term.arguments[-1])) is None or not 0 < number < math.inf:
        return _SMALLEST
    if term.op in ("mul", "div"):
        return _least(term.arguments[0]) * (number if term.op == "mul" else 1 / number)
    # A sum cancels no further than to the constant's last bit.
    return {"fmax": number, "maximum": number, "add": number * _FLOAT32.eps / 4}.get(term.op, _SMALLEST)


def _sums_the_weight_of_the_top(total: Reduce) -> bool:
    """Whether it adds `exp(x - top)` for each `x` that may be the maximum `top`, and nothing negative."""
    summed = _pieces_of(total) if total.op == "add" else []
    is_unsigned = all(number_of(piece.terms[0]) == 0 or _exponent_of(piece.terms[0]) is not None for piece in summed)
    return is_unsigned and any(map(_has_the_top, summed))


def _has_the_top(weights: Piece) -> bool:
    exponent = _exponent_of(weights.terms[0])
    if exponent is None or not (difference := arguments_of(exponent, "sub")) or len(weights.axes) != 1:
        return False
    (x, top), (axis,) = difference, weights.axes
    if not isinstance(top, Reduce) or top.op not in ("fmax", "maximum") or axis in top.axes:
        return False
    candidates = [piece for piece in _pieces_of(top) if number_of(piece.terms[0]) != -math.inf]
    return all(
        len(piece.axes) == 1
        and all(own.extent <= axis.extent and _renamed(piece.terms[0], own, axis) is x for own in piece.axes)
        for piece in candidates
    )


def _exponent_of(term: Term) -> Term | None:
    return term.arguments[0] if isinstance(term, Apply) and term.op in ("exp", "quick_exp", "exp2") else None


def _pieces_of(reduction: Reduce) -> list[Piece]:
    return [*pieces(Piece(reduction.over, (reduction.body,)))]


def _renamed(term: Term, old: Axis, new: Axis) -> Term:
    return renaming([affine(0, (old, 1))], [affine(0, (new, 1))])(term)
