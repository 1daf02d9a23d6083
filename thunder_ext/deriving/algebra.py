"""Building terms. They are simplified only in ways that hold for NaN and infinity too; a zero may change its sign."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import torch

from .integers import affine, compared, computed, divided, fits, negative
from .pointwise import COMMUTATIVE, POINTWISE
from .terms import (
    FALSE,
    TRUE,
    Affine,
    Apply,
    Axis,
    Constant,
    Load,
    Named,
    Negative,
    Quotient,
    Reduce,
    RunningSum,
    Term,
    Unknown,
    arguments_of,
    find,
    number_of,
)

REDUCIBLE = frozenset({"add", "maximum", "minimum", "fmax", "fmin"})
# For an extreme that skips NaN: the one that does not, and what makes its operands fit for that.
PROPAGATING = {"fmax": ("maximum", "nan_lowest"), "fmin": ("minimum", "nan_highest")}


def constant(value: float, dtype: torch.dtype) -> Term:
    if dtype is torch.bool:
        return TRUE if value else FALSE
    if not dtype.is_floating_point:
        half = 2 ** (8 * dtype.itemsize - 1)
        return affine((int(value) + half) % (2 * half) - half)
    return Constant(dtype, _rounded(repr(float(value)), dtype))


@functools.lru_cache(maxsize=1024)
def _rounded(text: str, dtype: torch.dtype) -> str:
    return repr(torch.tensor(float(text), dtype=torch.float64, device="cpu").to(dtype).item())


def identity(op: str, dtype: torch.dtype) -> Term:
    if op == "add" or op in PROPAGATING:
        return constant(0 if op == "add" else math.nan, dtype)
    if dtype.is_floating_point:
        return constant(-math.inf if op == "maximum" else math.inf, dtype)
    return constant(torch.iinfo(dtype).min if op == "maximum" else torch.iinfo(dtype).max, dtype)


def both(*conditions: Term) -> Term:
    return functools.reduce(lambda a, b: apply("and", torch.bool, a, b), conditions, TRUE)


def opposite(condition: Term) -> Term:
    return apply("not", torch.bool, condition)


def test(op: str, a: Term, b: Term) -> Term:
    return apply(op, torch.bool, a, b)


def apply(op: str, dtype: torch.dtype, *arguments: Term) -> Term:
    if op in COMMUTATIVE and number_of(arguments[0]) is not None:
        arguments = arguments[::-1]
    if op == "div" and number_of(arguments[0]) == 1:
        op, arguments = "reciprocal", arguments[1:]
    for rule in (_of_integers, _of_conditions, _with_constant, _folded):
        if (simpler := rule(op, dtype, arguments)) is not None:
            return simpler
    return Apply(dtype, op, arguments)


def _of_integers(op: str, dtype: torch.dtype, arguments: Sequence[Term]) -> Term | None:
    a, b = arguments[0], arguments[-1]
    if op == "lt" and isinstance(a, Affine) and (limits := arguments_of(b, "minimum")):
        return both(*(test("lt", a, limit) for limit in limits))
    if not (isinstance(a, Affine) and isinstance(b, Affine)):
        return None
    if op in ("lt", "le", "gt", "ge"):
        return compared(op, a, b)
    if op in ("eq", "ne"):
        same = both(compared("le", a, b), compared("ge", a, b))
        return same if op == "eq" else opposite(same)
    if dtype is torch.bool or dtype.is_floating_point:
        return None
    result = a if op == "cast" else computed(op, a, b)
    if result is not None and not result.parts:
        return constant(result.constant, dtype)
    # One that may wrap around stays an operation of its width. What a loop carries is looked at again when it is known.
    if result is None or fits(result, dtype) or any(isinstance(atom, Unknown) for atom in result.operands):
        return result
    return None


def _of_conditions(op: str, dtype: torch.dtype, arguments: Sequence[Term]) -> Term | None:
    first, last = arguments[0], arguments[-1]
    if op == "select":
        if first is TRUE or first is FALSE or arguments[1] is last:
            return last if first is FALSE else arguments[1]
    elif op == "not":
        if isinstance(first, Negative):
            return negative(affine(-1, (first.value, -1)))
        return next(iter(arguments_of(first, "not")), None)
    elif op in ("and", "or") and (last is TRUE or last is FALSE or first is last):
        return first if (last is TRUE) == (op == "and") else last
    elif op == "xor" and last is TRUE:
        return opposite(first)
    elif op == "cast" and first.dtype is dtype and not isinstance(first, Affine):
        return first
    return None


def _with_constant(op: str, dtype: torch.dtype, arguments: Sequence[Term]) -> Term | None:
    first, number = arguments[0], number_of(arguments[-1])
    if len(arguments) != 2 or number is None or dtype is torch.bool or number_of(first) is not None:
        return None
    if (op, number) in (("mul", 1), ("div", 1), ("sub", 0)):
        return first
    if op in REDUCIBLE and arguments[1] is identity(op, dtype):
        return first
    if op in ("maximum", "minimum") and math.isnan(number):
        return arguments[1]
    if op in PROPAGATING and isinstance(first, Reduce) and first.op == op:
        # Beside a number, a row of nothing but NaN loses as an infinite one does.
        return apply(PROPAGATING[op][0], dtype, skipping_nan(first, floor=number), arguments[1])
    return None


def _folded(op: str, dtype: torch.dtype, arguments: Sequence[Term]) -> Term | None:
    return None if any(number_of(each) is None for each in arguments) else _value(op, dtype, tuple(arguments))


@functools.lru_cache(maxsize=1024)
def _value(op: str, dtype: torch.dtype, arguments: tuple[Term, ...]) -> Term:
    given = [torch.tensor(number_of(each), dtype=each.dtype, device="cpu") for each in arguments]
    result = POINTWISE[op].compute(lambda function, *args, **options: function(*args, **options), *given)
    return constant(result.to(dtype).item(), dtype)


def is_magnitude(term: Term) -> bool:
    """An integer's may have wrapped around."""
    if not isinstance(term, Apply) or not term.dtype.is_floating_point:
        return False
    return term.op == "abs" or (term.op == "cast" and is_magnitude(term.arguments[0]))


def skipping_nan(term: Reduce, *, floor: float = 0) -> Term:
    """The reduction by "fmax" or "fmin", except where all of its elements are NaN.

    There it is infinite. A maximum of magnitudes may be -1, if its reader takes all below `floor` alike.
    """
    op, cleaning = PROPAGATING[term.op]
    if term.op == "fmax" and floor >= -1 and is_magnitude(term.body):
        cleaning = "nan_negative"
    return reduced(op, term.dtype, term.over, apply(cleaning, term.dtype, term.body))


def reduced(op: str, dtype: torch.dtype, over: Iterable[Axis], body: Term) -> Term:
    """A reduction of partial results becomes one reduction, without the rounding of each part."""
    if not (over := frozenset(over)):
        return body
    if (inner := _partial_result(op, dtype, body)) is not None:
        over, body = over | inner.over, inner.body
    return body if body is identity(op, dtype) else Reduce(dtype, op, over, body)


def _partial_result(op: str, dtype: torch.dtype, term: Term) -> Reduce | None:
    """The term as a reduction by `op`, if it is one under casts and masks."""
    if isinstance(term, Reduce):
        return term if term.op == op else None
    if (cast := arguments_of(term, "cast")) and dtype.is_floating_point and cast[0].dtype.is_floating_point:
        inner = _partial_result(op, cast[0].dtype, cast[0])
        return inner and Reduce(dtype, op, inner.over, apply("cast", dtype, inner.body))
    if (choice := arguments_of(term, "select")) and choice[2] is identity(op, dtype) and not find(choice[:1], Reduce):
        inner = _partial_result(op, dtype, choice[1])
        return inner and Reduce(dtype, op, inner.over, apply("select", dtype, choice[0], inner.body, choice[2]))
    return None


def as_offset(term: Term) -> Affine:
    """Part of an address. Arithmetic on a loaded index is taken not to overflow, as the index is taken to be valid."""
    if isinstance(term, Apply) and not term.dtype.is_floating_point and find([term], Load):
        first, last = term.arguments[0], term.arguments[-1]
        if term.op == "cast" and first.dtype in (torch.int32, torch.int64) and term.dtype is torch.int64:
            return as_offset(first)
        if term.op == "mul" and isinstance(last, Affine) and not last.parts:
            return affine(0, (as_offset(first), last.constant))
        if term.op in ("add", "sub") and number_of(first) is None and number_of(last) is None:
            return affine(0, (as_offset(first), 1), (as_offset(last), 1 if term.op == "add" else -1))
    return affine(0, (term, 1))


class Substitution:
    """Replaces axes, or whole terms, and simplifies what that changes."""

    def __init__(self, replacements: Mapping[Term, Term] | Mapping[Axis, Affine]) -> None:
        self._replacements: dict[Term, Term] = dict(replacements.items())
        self._done = dict(self._replacements)
        self._only_axes = all(isinstance(old, Axis) for old in replacements)

    def __call__(self, term: Term) -> Term:
        if term not in self._done:
            is_untouched = not term.operands or (self._only_axes and term.axes.isdisjoint(self._replacements))
            self._done[term] = term if is_untouched else self._rebuilt(term)
        return self._done[term]

    def integer(self, term: Affine) -> Affine:
        return affine(0, (self(term), 1))

    def _rebuilt(self, term: Term) -> Term:
        match term:
            case Affine(number, parts):
                return affine(number, *((self(atom), coefficient) for atom, coefficient in parts))
            case Quotient(dividend, divisor):
                return divided(self.integer(dividend), divisor)[0]
            case Negative(value):
                return negative(self.integer(value))
            case Apply(dtype, op, arguments):
                return apply(op, dtype, *map(self, arguments))
            case Load(dtype, buffer, offset, epoch):
                return Load(dtype, buffer, self.integer(offset), epoch)
            case Reduce(dtype, op, over, body):
                return reduced(op, dtype, over, self._inside(over)(body))
            case RunningSum(dtype, axis, body, last):
                return RunningSum(dtype, axis, self._inside({axis})(body), self.integer(last))
            case Named(dtype, body, own, indices):
                return Named(dtype, body, own, tuple(map(self.integer, indices)))
        assert isinstance(term, Unknown)
        return Unknown(term.dtype, term.what, term.number, tuple(map(self, term.lanes)))

    def _inside(self, bound: Iterable[Axis]) -> Substitution:
        if self._replacements.keys().isdisjoint(bound):
            return self
        return Substitution({old: new for old, new in self._replacements.items() if old not in set(bound)})


def renaming(old: Sequence[Affine], new: Sequence[Affine]) -> Substitution:
    """`old` are counters."""
    return Substitution({axis: value for each, value in zip(old, new) for axis in each.axes})
