"""A `for` loop. Its counter becomes an axis if what it carries has a closed form; a short one can be unrolled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from .accesses import Access, Pointer, Value, selected
from .algebra import REDUCIBLE, Substitution, apply, both, identity, reduced, renaming, test
from .integers import affine, bound_counter, bounds, counter, counters, is_data, minus
from .ir import Type
from .refusal import Refused
from .terms import (
    TRUE,
    Affine,
    Apply,
    Reduce,
    Role,
    Term,
    Unknown,
    arguments_of,
    flattened,
    fresh_number,
    number_of,
    walk,
)

_MOST_UNROLLED = 16
_FINITE_START = "the first block of an online softmax is not all minus infinity"

# From the loop's variable, whether the trip takes place, its number and what is carried in, to what is carried out.
Body = Callable[[Term, Term, Affine, Sequence[Value]], list[Value]]


class Loop:
    """The body appends to `accesses`. Those of an attempt that fails are taken out again."""

    def __init__(
        self,
        start: Term,
        stop: Term,
        step: Term,
        body: Body,
        types: Sequence[Type],
        accesses: list[Access],
        assumptions: set[str],
    ) -> None:
        self._stops = flattened(stop, "minimum")
        if not all(isinstance(x, Affine) and not any(map(is_data, x.operands)) for x in (start, *self._stops)):
            raise Refused("has a loop whose bounds depend on the data, or are not affine")
        self._start, self._step = start, int(number_of(step) or 0)
        if self._step <= 0:
            raise Refused("has a loop whose step is no positive constant")
        longest = min(bounds(minus(each, start))[1] for each in self._stops)
        self._trips = max(0, -(-longest // self._step))
        self._body, self._types, self._assumptions = body, types, assumptions
        self._accesses, self._first_access = accesses, len(accesses)
        self._trip = counter((Role.LOOP, fresh_number()), self._trips)
        self._unknowns: list[Unknown] = []

    def results(self, initial: Sequence[Value]) -> list[Value]:
        if self._trips > 1 and (closed := self._rolled(initial)) is not None:
            return closed
        del self._accesses[self._first_access :]
        if self._trips > _MOST_UNROLLED:
            raise Refused(f"carries a value that is no plain accumulator through {self._trips} iterations")
        values = [*initial]
        for trip in map(affine, range(self._trips)):
            updated, live = self._run(trip, values), self._is_live(trip)
            values = [selected(live, kind.dtype, new, old) for kind, new, old in zip(self._types, updated, values)]
        return values

    def _variable(self, trip: Affine) -> Affine:
        return affine(0, (self._start, 1), (trip, self._step))

    def _is_live(self, trip: Affine) -> Term:
        return both(*(test("lt", self._variable(trip), stop) for stop in self._stops))

    def _run(self, trip: Affine, carried: Sequence[Value]) -> list[Value]:
        return self._body(self._variable(trip), self._is_live(trip), trip, carried)

    def _depends(self, *terms: Term) -> bool:
        numbers = {unknown.number for unknown in self._unknowns}
        return any(isinstance(x, Unknown) and x.number in numbers for x in walk(terms))

    def _rolled(self, initial: Sequence[Value]) -> list[Value] | None:
        self._unknowns = [
            Unknown(kind.dtype, "a value that a loop carries", fresh_number(), (*counters(Role.LANE, kind.shape),))
            for kind, _ in zip(self._types, initial)
        ]
        strides = self._strides(initial)
        if any(isinstance(value, Pointer) and n not in strides for n, value in enumerate(initial)):
            return None
        carried = [
            _advanced(value, affine(0, (self._trip, strides[n]))) if n in strides else self._unknowns[n]
            for n, value in enumerate(initial)
        ]
        updated = self._run(self._trip, carried)
        if any(updated[n] != _advanced(carried[n], affine(stride)) for n, stride in strides.items()):
            return None  # It wraps around.
        touched = self._accesses[self._first_access :]
        if self._depends(*(x for each in touched for x in (each.offset, each.mask, each.value or TRUE))):
            return None
        results = {n: _advanced(initial[n], self._distance(stride)) for n, stride in strides.items()}
        others = [(n, a, b) for n, (a, b) in enumerate(zip(initial, updated)) if n not in strides]
        rest = [(n, a, b) for n, a, b in others if isinstance(a, Term) and isinstance(b, Term)]
        maxima: list[tuple[Term, Term, Term, Term]] = []
        for n, first, new in rest:
            if (total := self._accumulated(self._unknowns[n], first, new)) is not None:
                results[n] = total
                maxima += [(self._unknowns[n], new, first, total)] if arguments_of(new, "fmax", "maximum") else []
        for n, first, new in rest:
            for maximum in maxima if n not in results else ():
                if (total := self._rescaled(self._unknowns[n], first, new, *maximum)) is not None:
                    results[n] = total
        return [results[n] for n in range(len(initial))] if len(results) == len(initial) else None

    def _strides(self, initial: Sequence[Value]) -> dict[int, int]:
        """By how much each pointer or integer advances in a trip, for those that do so evenly."""
        trial: list[Value] = [
            _advanced(value, affine(0, (unknown, 1))) if isinstance(value, (Pointer, Affine)) else unknown
            for value, unknown in zip(initial, self._unknowns)
        ]
        if not any(isinstance(value, (Pointer, Affine)) for value in trial):
            return {}
        strides = {}
        for n, (old, new) in enumerate(zip(trial, self._run(self._trip, trial))):
            if isinstance(old, (Pointer, Affine)) and isinstance(new, (Pointer, Affine)):
                stride = minus(_position(new), _position(old))
                if not stride.parts and new == _advanced(old, stride):
                    strides[n] = stride.constant
        del self._accesses[self._first_access :]
        return strides

    def _distance(self, stride: int) -> Affine:
        if self._is_live(self._trip) is TRUE or not stride:
            return affine(self._trips * stride)
        what = "what has advanced through a loop of uneven length"
        return affine(0, (Unknown(self._trip.dtype, what, fresh_number(), ()), 1))

    def _over_trips(self, op: str, first: Term, part: Term, like: Term) -> Term:
        dtype, variable = like.dtype, bound_counter(self._trips)
        counted = apply("select", dtype, self._is_live(self._trip), part, identity(op, dtype))
        return apply(op, dtype, reduced(op, dtype, variable.axes, renaming([self._trip], [variable])(counted)), first)

    def _accumulated(self, old: Term, first: Term, new: Term) -> Term | None:
        """The last value of a running sum or extreme."""
        if new is old:
            return first
        for op in REDUCIBLE if old.dtype.is_floating_point else ("add", "maximum", "minimum"):
            if (part := _increment(op, old, new)) is not None and not self._depends(part):
                return self._over_trips(op, first, part, old)
        return None

    def _rescaled(
        self, old: Term, first: Term, new: Term, old_top: Term, new_top: Term, first_top: Term, top: Term
    ) -> Term | None:
        """The last value of an online softmax's `total * exp(old_top - new_top) + sum(exp(x - new_top))`."""
        summands = flattened(new, "add")
        kept = [each for each in summands if old in arguments_of(each, "mul")]
        if len(kept) != 1 or len(summands) < 2:
            return None
        factor = arguments_of(kept[0], "mul")[arguments_of(kept[0], "mul")[0] is old]
        part = _chain("add", [each for each in summands if each is not kept[0]])
        decay = _decay(factor, new_top)
        if decay is None or decay[1] is not old_top or not self._scales(part, decay[0], new_top):
            return None
        initial = apply("mul", old.dtype, first, Substitution({new_top: top, old_top: first_top})(factor))
        self._assumptions.add(_FINITE_START)
        start = first if number_of(first) == 0 else initial
        return self._over_trips("add", start, Substitution({new_top: top})(part), old)

    def _scales(self, term: Term, rate: tuple[str, float], top: Term) -> bool:
        """Whether the term is `exp(-top)` times something that the loop does not carry."""
        if number_of(term) == 0:
            return True
        if (decay := _decay(term, top)) is not None:
            return decay[0] == rate and not self._depends(decay[1])
        if isinstance(term, Reduce):
            return term.op == "add" and self._scales(term.body, rate, top)
        if factors := arguments_of(term, "mul"):
            return any(self._scales(a, rate, top) and not self._depends(b) for a, b in (factors, factors[::-1]))
        if choice := arguments_of(term, "select"):
            return not self._depends(choice[0]) and all(self._scales(each, rate, top) for each in choice[1:])
        linear = arguments_of(term, "add", "sub", "cast") if term.dtype.is_floating_point else ()
        return bool(linear) and all(self._scales(each, rate, top) for each in linear)


def _position(value: Pointer | Affine) -> Affine:
    return value.offset if isinstance(value, Pointer) else value


def _advanced(value: Value, distance: Affine) -> Value:
    if isinstance(value, Pointer):
        return Pointer(value.buffer, affine(0, (value.offset, 1), (distance, 1)))
    return affine(0, (value, 1), (distance, 1))


def _chain(op: str, terms: Sequence[Term]) -> Term:
    return functools.reduce(lambda a, b: apply(op, a.dtype, a, b), terms)


def _increment(op: str, old: Term, new: Term) -> Term | None:
    """What makes `new` of `old` under `op`."""
    if new is old:
        return identity(op, old.dtype)
    if choice := arguments_of(new, "select"):
        a, b = (_increment(op, old, each) for each in choice[1:])
        return a and b and apply("select", old.dtype, choice[0], a, b)
    if op == "add" and (difference := arguments_of(new, "sub")) and (part := _increment(op, old, difference[0])):
        return apply("sub", old.dtype, part, difference[1])
    operands = arguments_of(new, op)
    for carrying, other in (operands, operands[::-1]) if operands else ():
        if (part := _increment(op, old, carrying)) is not None:
            return apply(op, old.dtype, other, part)
    return None


def _decay(term: Term, top: Term) -> tuple[tuple[str, float], Term] | None:
    """For `exp((x - top) * scale)`: the function with its scale, and x."""
    if not isinstance(term, Apply) or term.op not in ("exp", "quick_exp", "exp2"):
        return None
    exponent, scale = term.arguments[0], 1.0
    if (factors := arguments_of(exponent, "mul")) and (number := number_of(factors[1])) is not None:
        exponent, scale = factors[0], number
    difference = arguments_of(exponent, "sub")
    return (
        ((term.op.removeprefix("quick_"), scale), difference[0])
        if difference and difference[1] is top and scale > 0
        else None
    )
