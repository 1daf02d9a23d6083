"""Terms as torch calls."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch

from .algebra import (
    PROPAGATING,
    Substitution,
    apply,
    both,
    constant,
    identity,
    is_magnitude,
    reduced,
    skipping_nan,
    test,
)
from .alike_lanes import closed_form, times
from .arranging import Arrangement, Spread
from .boxes import Dim, Dims, axes_in, dims_of, indexed, is_dense, size_of
from .facts import has_finite_reciprocal, is_among, is_never_nan, is_position
from .integers import affine, bound_counter, bounds, digits, is_data
from .memory import Contents
from .pieces import Piece, pieces
from .pointwise import COMPARISONS, POINTWISE
from .program import DEVICE, Builder
from .proofs import MOST_PAIRS, within_its_row
from .refusal import Refused
from .terms import (
    Affine,
    Apply,
    Axis,
    Load,
    Named,
    Negative,
    Quotient,
    Reduce,
    RunningSum,
    Term,
    Typed,
    Unknown,
    arguments_of,
    find,
    number_of,
)

_REDUCERS: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.Tensor.sum,
    "maximum": torch.Tensor.amax,
    "minimum": torch.Tensor.amin,
}
# nvFuser only moves and converts these.
_NARROW = (torch.int8, torch.int16)
# As many as a small matrix has, or a token has experts.
_MOST_ROWS = 8
# A scan of so many elements is a masked sum. They would not keep a warp busy.
_SHORT_SCAN = 32


@dataclass(frozen=True, eq=False)
class _Emitted(Typed):
    spread: Spread

    def free_axes(self) -> frozenset[Axis]:
        return frozenset(self.spread.axes)


class Emitter:
    """`contents` says what a load sees. `swept` are the buffers that the kernel also reads without an index."""

    def __init__(
        self,
        builder: Builder,
        buffers: Mapping[str, Dims],
        contents: Callable[[Load], Contents],
        swept: set[str],
        assumptions: set[str],
    ) -> None:
        self._builder, self._buffers, self._contents = builder, buffers, contents
        self._swept, self._assumptions = swept, assumptions
        self.arrangement = Arrangement(builder)
        self._done: dict[Term, Spread] = {}

    def prepare(self, terms: Iterable[Term]) -> None:
        """Before their new axes are first used."""
        for load in sorted(find(terms, Load), key=lambda load: -size_of(self._buffers[load.buffer])):
            self.arrangement.follow(load.offset, self._buffers[load.buffer])

    def __call__(self, term: Term) -> Spread:
        """It has the term's dtype. It may lack axes that turn out not to matter."""
        if term not in self._done:
            self._done[term] = self._emit(term)
        return self._done[term]

    def _emit(self, term: Term) -> Spread:
        if (number := number_of(term)) is not None:
            return Spread(self._builder.full((), number, term.dtype), ())
        match term:
            case Axis(_, extent):
                return self.arrangement.spread(
                    self._builder.call([extent], torch.arange, extent, device=DEVICE), [term]
                )
            case Affine():
                return self._affine(term)
            case Quotient(dividend, divisor):
                return self._with_number(operator.floordiv, self(dividend), divisor)
            case Negative(value):
                return self._with_number(operator.lt, self(affine(-value.constant, (value, 1))), -value.constant)
            case Apply():
                return self._applied(term)
            case Load():
                return self._loaded(term)
            case Reduce():
                return self(self._with_nan(term)) if term.op in PROPAGATING else self._reduced(term)
            case RunningSum():
                return self._running_sum(term)
            case Named():
                return self._named(term)
            case _Emitted():
                return term.spread
        assert isinstance(term, Unknown)
        raise Refused(f"uses {term.what}")

    def _named(self, term: Named) -> Spread:
        new = {
            own: axis
            for own, index in zip(term.own, term.indices)
            for axis in index.axes
            if index is affine(0, (axis, 1)) and axis.extent == own.extent
        }
        if len({*new.values()}) < len(term.own):
            return self(Substitution(dict(zip(term.own, term.indices)))(term.body))
        self.prepare([term.body])
        return self.arrangement.renamed(self(term.body), new)

    def _with_number(self, function: Callable[..., object], spread: Spread, number: int) -> Spread:
        return Spread(self._builder.pointwise(function, spread.tensor, number), spread.axes)

    def typed(self, term: Term, dtype: torch.dtype) -> Spread:
        if isinstance(term, Affine) and not term.parts:
            return Spread(self._builder.full((), term.constant, dtype), ())
        spread = self(term)
        return Spread(self._builder.cast(spread.tensor, term.dtype, dtype), spread.axes)

    def _affine(self, term: Affine) -> Spread:
        summands = [
            self._with_number(operator.mul, spread, coefficient) if coefficient != 1 else spread
            for atom, coefficient in sorted(term.parts, key=lambda part: -abs(part[1]))
            for spread in [self.typed(atom, torch.int64)]
        ]
        axes = self.arrangement.ordered({axis for each in summands for axis in each.axes})
        add = functools.partial(self._builder.pointwise, operator.add)
        total = Spread(functools.reduce(add, (self.arrangement.broadcast(each, axes) for each in summands)), axes)
        return self._with_number(operator.add, total, term.constant) if term.constant else total

    def _applied(self, term: Apply) -> Spread:
        op, arguments, dtype = term.op, [*term.arguments], term.dtype
        if op == "cast":
            return self.typed(arguments[0], dtype)
        if op == "sub" and isinstance(top := arguments[1], Reduce) and is_among(arguments[0], top):
            arguments[1] = skipping_nan(top)  # Where that differs, the difference is NaN anyway.
        if op in COMPARISONS:
            dtype = functools.reduce(torch.promote_types, (x.dtype for x in arguments if number_of(x) is None))
        op, arguments = self._cheapest(op, arguments)
        dtype = torch.int32 if (is_narrow := dtype in _NARROW) else dtype
        places = POINTWISE[op].numbers if dtype is not torch.bool else ()
        plain = next((place for place in reversed(places) if number_of(arguments[place]) is not None), None)
        spreads = {
            place: self(argument) if op == "select" and place == 0 else self.typed(argument, dtype)
            for place, argument in enumerate(arguments)
            if place != plain
        }
        axes = self.arrangement.ordered({axis for each in spreads.values() for axis in each.axes})
        operands = [
            number_of(argument) if place == plain else self.arrangement.broadcast(spreads[place], axes)
            for place, argument in enumerate(arguments)
        ]
        result = POINTWISE[op].compute(self._builder.pointwise, *operands)
        if is_narrow and op not in COMPARISONS:
            result = self._builder.cast(result, dtype, term.dtype)
        return Spread(result, axes)

    def _cheapest(self, op: str, arguments: list[Term]) -> tuple[str, list[Term]]:
        if op == "quick_exp" and (pair := arguments_of(arguments[0], "sub")) and number_of(pair[0]) == 0:
            # Triton's `-x`. Unlike `0 - x`, it costs no instruction.
            return op, [apply("neg", pair[1].dtype, pair[1])]
        if op in PROPAGATING and number_of(arguments[1]) is None and is_never_nan(arguments[0]):
            # A running extreme. This form reads it once, where each reading multiplies nvFuser's time to compile.
            extreme, cleaning = PROPAGATING[op]
            return extreme, [arguments[0], apply(cleaning, arguments[1].dtype, arguments[1])]
        if op == "quick_div" and not self._is_by_rows(*arguments):
            return "div", arguments
        if op == "quick_div" and has_finite_reciprocal(arguments[1]):
            return "by_reciprocal", arguments
        for position, index in (arguments, arguments[::-1]) if op == "eq" else ():
            if is_position(position) and index.dtype is torch.int64 and self._is_by_rows(position, index):
                return "is_at", [position, index]
        return op, arguments

    def _is_by_rows(self, elements: Term, shared: Term) -> bool:
        """Whether neighbouring elements have one value of `shared`, so that it pays to prepare that."""
        if number_of(elements) is not None or number_of(shared) is not None:
            return False
        axes = self.arrangement.ordered({*self(elements).axes, *self(shared).axes})
        lacking = [axis for axis in axes if axis not in self(shared).axes]
        # A thread that has a small matrix to itself has its columns too.
        return any(axis is axes[-1] or (axis is not axes[0] and axis.extent <= _MOST_ROWS) for axis in lacking)

    def _loaded(self, load: Load) -> Spread:
        """The lanes that count are proven to be inside the tensor, so the others may hold anything."""
        contents, offset = self._contents(load), load.offset
        self.arrangement.follow(offset, contents.dims)
        if (found := contents.read(self._builder, offset)) is not None:
            return self.arrangement.spread(self._builder.cast(found, contents.dtype, load.dtype), axes_in(offset))
        for axis, stride in offset.parts:
            if isinstance(axis, Axis) and axis.extent == 2 and stride < 0:  # The two of a pair change places.
                halves = (Substitution({axis: affine(half)})(load) for half in (0, 1))
                return self(apply("select", load.dtype, test("lt", affine(0, (axis, 1)), affine(1)), *halves))
        if (row := indexed(contents.dims, offset)) is not None:
            others = row.offset.axes - row.position.axes
            whole = Load(load.dtype, load.buffer, row.offset, load.epoch)
            if load.buffer in self._swept and row.index.axes <= others:
                self._assumptions.add(within_its_row(load.buffer))
                return self(_picked(whole, row.position, row.index))
            if row.is_whole and row.position.parts and row.index.axes.isdisjoint(others):
                return self._selected(whole, row.position, row.index)
        if not is_dense(contents.dims):
            raise Refused(f"gathers from `{load.buffer}`, which is not dense")
        if (padded := self._padded(load, contents)) is not None:
            return padded
        position = bound_counter(size_of(contents.dims))
        gathered = self._selected(Load(load.dtype, load.buffer, position, load.epoch), position, offset)
        if not find([offset], Load):
            self._builder.note_drawback(
                gathered.tensor, f"gathers from `{load.buffer}`, at addresses that are no slice"
            )
        return gathered

    def _padded(self, load: Load, contents: Contents) -> Spread | None:
        """For a last block that sticks out."""
        offset, size = load.offset, size_of(contents.dims)
        if not offset.parts or any(map(is_data, offset.operands)) or bounds(offset)[0] < 0:
            return None
        period = max(abs(stride) for _, stride in offset.parts)
        longer = -(-max(size, bounds(offset)[1] + 1) // period) * period
        flat = self._builder.reshape(contents.whole(self._builder), [size])
        tensor = self._builder.call([longer], torch.nn.functional.pad, flat, (0, longer - size))
        if (found := Contents((Dim(1, longer),), contents.dtype, tensor).read(self._builder, offset)) is None:
            return None
        self._builder.note_drawback(tensor, f"has to pad `{load.buffer}` to whole blocks")
        return self.arrangement.spread(self._builder.cast(found, contents.dtype, load.dtype), axes_in(offset))

    def _selected(self, whole: Load, position: Affine, index: Term) -> Spread:
        if not position.parts:
            return self(whole)
        (axis,), builder, arrangement = position.axes, self._builder, self.arrangement
        table, chosen = self(whole), self.typed(index, torch.int64)
        at = table.axes.index(axis)
        shape = [each.extent for each in table.axes]
        flat = builder.reshape(chosen.tensor, [math.prod(chosen.tensor.shape)])
        inside = builder.pointwise(torch.Tensor.clamp, flat, 0, axis.extent - 1)
        rows = builder.reshape(table.tensor, shape)
        shape[at] = flat.shape[0]
        found = builder.call(shape, torch.Tensor.index_select, rows, at, inside)
        return arrangement.spread(found, [*table.axes[:at], *chosen.axes, *table.axes[at + 1 :]])

    def _reduced(self, term: Reduce) -> Spread:
        """Masked lanes are not taken to be neutral. They are a piece of their own, which is mostly a constant."""
        op, dtype, result = term.op, term.dtype, identity(term.op, term.dtype)
        for piece in pieces(Piece(term.over, (term.body,))):
            self.prepare(piece.terms)
            if op == "add" and (total := self._total(piece)) is not None:
                result = apply(op, dtype, result, _Emitted(dtype, total))
                continue
            if (known := closed_form(op, dtype, piece) or _row_by_row(op, dtype, piece)) is not None:
                result = apply(op, dtype, result, _Emitted(dtype, self.typed(known, dtype)))
                continue
            part = piece.terms[0]
            spread = self.typed(part, dtype)
            if dims := self.arrangement.dims(spread, [axis for axis in spread.axes if axis in piece.axes]):
                kept = tuple(axis for axis in spread.axes if axis not in piece.axes)
                tensor = self._builder.call(self.arrangement.shape(kept), _REDUCERS[op], spread.tensor, tuple(dims))
                widened = torch.int64 if op == "add" and not dtype.is_floating_point else dtype
                part = _Emitted(dtype, Spread(self._builder.cast(tensor, widened, dtype), kept))
            elif number_of(part) is None:
                part = _Emitted(dtype, spread)
            if op == "add":
                part = times(part, math.prod(axis.extent for axis in piece.axes.difference(spread.axes)), dtype)
            result = apply(op, dtype, result, part)
        return self.typed(result, dtype)

    def _total(self, piece: Piece) -> Spread | None:
        """A sum of an earlier launch's partial sums, where those would need a pad and their total does not."""
        load, builder = piece.terms[0], self._builder
        if not isinstance(load, Load) or len(piece.axes) != 1 or any(map(is_data, load.offset.operands)):
            return None
        (axis,), contents = piece.axes, self._contents(load)
        stride, size = dict(load.offset.parts).get(axis, 0), size_of(contents.dims)
        if contents.total is None or stride <= 0 or size % (stride * axis.extent) or not is_dense(contents.dims):
            return None
        shape, first = (
            (size // (stride * axis.extent), axis.extent, stride),
            affine(0, (load.offset, 1), (axis, -stride)),
        )
        outer, start, inner = digits(first, shape)
        if axis in first.axes or number_of(start) != 0 or not contents.is_ragged:
            return None
        # The stores need not follow this shape, and the plain sum is right in any case.
        with contextlib.suppress(Refused):
            totals = Contents(dims_of([size // axis.extent], [1]), contents.dtype, contents.total(shape, [1]))
            if (found := totals.read(builder, offset := affine(0, (outer, stride), (inner, 1)))) is not None:
                return self.arrangement.spread(found, axes_in(offset))
        return None

    def _with_nan(self, term: Reduce) -> Term:
        """`tl.max` and `tl.min` give NaN where all that they reduce is NaN."""
        dtype, best = term.dtype, skipping_nan(term)
        numbers = [number_of(piece.terms[0]) for piece in pieces(Piece(term.over, (term.body,)))]
        if any(number is not None and not math.isnan(number) for number in numbers):
            return best
        if term.op == "fmax" and is_magnitude(term.body):
            has_number = test("ge", best, constant(0, dtype))
        else:
            is_number = apply("cast", dtype, test("eq", term.body, term.body))
            has_number = test("gt", reduced("maximum", dtype, term.over, is_number), constant(0, dtype))
        return apply("select", dtype, has_number, best, constant(math.nan, dtype))

    def _running_sum(self, term: RunningSum) -> Spread:
        last, builder = term.last, self._builder
        needed = bound_counter(min(bounds(last)[1] + 1, term.over.extent))
        body = Substitution({term.over: needed})(term.body)
        if not needed.parts or not last.parts:
            return self(reduced("add", term.dtype, needed.axes, body))
        (axis, step), *more = last.parts
        is_plain = not more and step == 1 and axis not in body.axes
        is_few = math.prod(axis.extent for axis in term.axes | needed.axes) <= MOST_PAIRS
        if is_few and not is_plain:
            return self(_summed_up_to(last, needed, body))
        if not is_plain or not isinstance(axis, Axis):
            raise Refused("rearranges the result of a scan")
        self.prepare([body])
        spread = self.typed(body, term.dtype)
        others = [each for each in spread.axes if each not in needed.axes]
        extents = [each.extent for each in (*others, *needed.axes)]
        rows = builder.reshape(self.arrangement.expanded(spread, [*others, *needed.axes]), extents)
        if extents[-1] <= _SHORT_SCAN:
            # One element more makes it another dimension to nvFuser, which lets no tensor have one twice.
            longer = bound_counter(extents[-1] + 1)
            padded = builder.call([*extents[:-1], extents[-1] + 1], torch.nn.functional.pad, rows, (0, 1))
            spread = self.arrangement.spread(padded, [*others, *longer.axes])
            return self(_summed_up_to(last, longer, _Emitted(term.dtype, spread)))
        sums = builder.call(extents, torch.Tensor.cumsum, rows, len(others), dtype=term.dtype)
        wanted = range(last.constant, last.constant + axis.extent)
        return self.arrangement.spread(builder.slice(sums, [*map(range, extents[:-1]), wanted]), [*others, axis])


def _summed_up_to(last: Affine, variable: Affine, body: Term) -> Term:
    earlier = apply("select", body.dtype, test("le", variable, last), body, constant(0, body.dtype))
    return reduced("add", body.dtype, variable.axes, earlier)


def _row_by_row(op: str, dtype: torch.dtype, piece: Piece) -> Term | None:
    """A reduction of a few rows that are looked up, written out. Elementwise, it shares its lookups' kernel."""
    (body,), axis = piece.terms, next(iter(piece.axes), None)
    if axis is None or len(piece.axes) > 1 or axis.extent > _MOST_ROWS or dtype.itemsize < 4 or find([body], Reduce):
        return None
    indices = [(load, atom) for load in find([body], Load) for atom in load.offset.operands if is_data(atom)]
    if not any(axis in index.axes and load.axes > index.axes for load, index in indices):
        return None
    rows = (apply("cast", dtype, Substitution({axis: affine(row)})(body)) for row in range(axis.extent))
    return functools.reduce(functools.partial(apply, op, dtype), rows)


def _picked(row: Load, position: Affine, index: Term) -> Term:
    """As a sum over the row, which shares a kernel with other reductions of it. A gather would not."""
    # nvFuser would convert a narrow float back and forth.
    dtype = torch.float32 if row.dtype in (torch.float16, torch.bfloat16) else row.dtype
    chosen = apply("select", dtype, test("eq", position, index), apply("cast", dtype, row), constant(0, dtype))
    total = reduced("add", dtype, position.axes, chosen)
    if not dtype.is_floating_point:
        return total
    is_inside = both(test("ge", index, affine(0)), test("le", index, affine(bounds(position)[1])))
    return apply("cast", row.dtype, apply("select", dtype, is_inside, total, constant(math.nan, dtype)))
