"""What one lane of a kernel holds, as a function of the axes: program ids, loop counters and lanes."""

from __future__ import annotations

import enum
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch

from .refusal import spend

_known: weakref.WeakValueDictionary[tuple[object, ...], Term] = weakref.WeakValueDictionary()
_serials = itertools.count()


class _Interning(type):
    def __call__(cls, *fields: object) -> object:
        spend()
        if (term := _known.get(key := (cls, *fields))) is None:
            term = _known[key] = super().__call__(*fields)
            vars(term).update(serial=next(_serials), axes=term.free_axes())
        return term


class Term(metaclass=_Interning):
    """Equal expressions are one object, so `is` compares them."""

    # The axes that it depends on, and its rank in an arbitrary order.
    axes: frozenset[Axis]
    serial: int

    @property
    def operands(self) -> tuple[Term, ...]:
        return ()

    @property
    def dtype(self) -> torch.dtype:
        return torch.int64

    def free_axes(self) -> frozenset[Axis]:
        return frozenset[Axis]().union(*(operand.axes for operand in self.operands))


class Role(enum.IntEnum):
    PROGRAM = enum.auto()
    LOOP = enum.auto()
    LANE = enum.auto()
    # The variable of a reduction.
    BOUND = enum.auto()
    # A coordinate of a tensor.
    ELEMENT = enum.auto()


@dataclass(frozen=True, eq=False)
class Axis(Term):
    """A variable in `range(extent)`. Its name starts with a role."""

    name: tuple[int, ...]
    extent: int

    def free_axes(self) -> frozenset[Axis]:
        return frozenset([self])


@dataclass(frozen=True, eq=False)
class Affine(Term):
    """An exact integer. Its atoms are axes and quotients; in an address they can also be data."""

    constant: int
    # Each atom, and its coefficient.
    parts: tuple[tuple[Term, int], ...]

    @property
    def operands(self) -> tuple[Term, ...]:
        return tuple(atom for atom, _ in self.parts)


@dataclass(frozen=True, eq=False)
class Quotient(Term):
    """Rounded down, by a positive divisor."""

    dividend: Affine
    divisor: int

    @property
    def operands(self) -> tuple[Term, ...]:
        return (self.dividend,)


@dataclass(frozen=True, eq=False)
class Negative(Term):
    """Every comparison of affine integers has this form."""

    value: Affine
    dtype: ClassVar[torch.dtype] = torch.bool

    @property
    def operands(self) -> tuple[Term, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Typed(Term):
    of: torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        return self.of


@dataclass(frozen=True, eq=False)
class Constant(Typed):
    """A float or a bool. It is kept as text, because NaN equals nothing and -0.0 equals 0.0."""

    text: str

    @functools.cached_property
    def value(self) -> float | bool:
        return self.text == "True" if self.of is torch.bool else float(self.text)


@dataclass(frozen=True, eq=False)
class Apply(Typed):
    """One of the operations in `pointwise.py`."""

    op: str
    arguments: tuple[Term, ...]

    @property
    def operands(self) -> tuple[Term, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Load(Typed):
    """What a buffer holds after the kernel's first `epoch` writes to it."""

    buffer: str
    offset: Affine
    epoch: int

    @property
    def operands(self) -> tuple[Term, ...]:
        return (self.offset,)


@dataclass(frozen=True, eq=False)
class Reduce(Typed):
    op: str
    over: frozenset[Axis]
    body: Term

    @property
    def operands(self) -> tuple[Term, ...]:
        return (self.body,)

    def free_axes(self) -> frozenset[Axis]:
        return self.body.axes - self.over


@dataclass(frozen=True, eq=False)
class RunningSum(Typed):
    """The sum of the body for `over` from zero up to and including `last`."""

    over: Axis
    body: Term
    last: Affine

    @property
    def operands(self) -> tuple[Term, ...]:
        return self.body, self.last

    def free_axes(self) -> frozenset[Axis]:
        return (self.body.axes - {self.over}) | self.last.axes


@dataclass(frozen=True, eq=False)
class Named(Typed):
    """The body with `indices` for its axes. Renaming lanes changes only those, where it would copy the whole body."""

    body: Term
    own: tuple[Axis, ...]
    indices: tuple[Affine, ...]

    @property
    def operands(self) -> tuple[Term, ...]:
        return self.indices


@dataclass(frozen=True, eq=False)
class Unknown(Typed):
    """A value that is not worked out, such as what a loop carries. `what` names it in a refusal."""

    what: str
    number: int
    lanes: tuple[Term, ...]

    @property
    def operands(self) -> tuple[Term, ...]:
        return self.lanes


TRUE: Term = Constant(torch.bool, "True")
FALSE: Term = Constant(torch.bool, "False")

_Kind = TypeVar("_Kind", bound=Term)


def fresh_number() -> int:
    return next(_serials)


def walk(terms: Iterable[Term]) -> Iterator[Term]:
    """Each term and subterm once."""
    seen: set[Term] = set()
    waiting = [*terms][::-1]
    while waiting:
        if (term := waiting.pop()) not in seen:
            spend()
            seen.add(term)
            waiting += term.operands[::-1]
            yield term


def find(terms: Iterable[Term], kind: type[_Kind]) -> list[_Kind]:
    return [term for term in walk(terms) if isinstance(term, kind)]


def number_of(term: Term) -> float | int | bool | None:
    """None unless it is a constant."""
    if isinstance(term, Affine) and not term.parts:
        return term.constant
    return term.value if isinstance(term, Constant) else None


def arguments_of(term: Term, *ops: str) -> tuple[Term, ...]:
    """Empty unless it applies one of these operations."""
    return term.arguments if isinstance(term, Apply) and term.op in ops else ()


def flattened(term: Term, op: str) -> list[Term]:
    """The operands of a chain such as `a + (b + c)`."""
    spend()
    return [leaf for argument in arguments_of(term, op) for leaf in flattened(argument, op)] or [term]
