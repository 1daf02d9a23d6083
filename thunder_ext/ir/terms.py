"""A definition as terms that say how dimensions correspond, so that it can be rearranged and defined anew."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from ..ops.layout import Layout
from ..pass_log import run_passes
from ..upstream import nvfuser
from ..upstream.proxies import map_leaves
from .graph import Node, Value

# For each operand, one of its dimensions or none.
Sources = list[int | None]


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor, or with no dtype a scalar."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None
    operands: tuple[Term, ...]

    def but(self: Own, **changes: object) -> Own:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def on(self: Own, operands: tuple[Term, ...]) -> Own:
        """The same step on these operands."""
        return self if operands == self.operands else self.but(operands=operands)

    @property
    def structure(self) -> tuple[object, ...]:
        """Equal for terms that do the same to the same operands."""
        return type(self), *(getattr(self, field.name) for field in dataclasses.fields(self))

    def sources(self, dim: int) -> Sources | None:
        """For each operand, the dimension that runs along `dim`. None if the op does not act alike at each index."""
        if (found := self._along(dim)) is None:
            return None
        return [d if d is not None and op.shape[d] == self.shape[dim] else None for d, op in zip(found, self.operands)]

    def _along(self, dim: int) -> Sources | None:
        return None


Own = TypeVar("Own", bound=Term)
# From the outputs to new ones that have the same elements in the same order.
Pass = Callable[[Sequence[Term]], list[Term]]


@dataclass(frozen=True, eq=False)
class Argument(Term):
    """One of the region's arguments, or a view of it. The layout counts from that argument's start."""

    position: int
    layout: Layout

    @classmethod
    def holding(cls, term: Term, position: int) -> Argument:
        """The term, once an earlier stage has written it."""
        return cls(term.shape, term.dtype, (), position, Layout.contiguous(term.shape))

    def viewed(self, shape: tuple[int, ...], strides: Sequence[int], offset: int = 0) -> Argument:
        return self.but(shape=shape, layout=Layout(shape, tuple(strides), self.layout.offset + offset))

    def narrowed(self, dim: int, start: int, length: int) -> Argument:
        strides = self.layout.strides
        return self.viewed((*self.shape[:dim], length, *self.shape[dim + 1 :]), strides, start * strides[dim])

    def _along(self, dim: int) -> Sources:
        return []


@dataclass(frozen=True, eq=False)
class Elementwise(Term):
    """All its tensor operands have its own rank."""

    node: Node

    def _along(self, dim: int) -> Sources:
        return [dim if operand.dtype else None for operand in self.operands]


@dataclass(frozen=True, eq=False)
class Align(Term):
    """A broadcast, a squeeze, a permutation, or all at once."""

    # For each dimension, the operand's.
    dims: tuple[int | None, ...]

    def _along(self, dim: int) -> Sources:
        return [self.dims[dim]]


@dataclass(frozen=True, eq=False)
class Reduce(Term):
    op: str
    # The operand's dimensions that go.
    dims: tuple[int, ...]

    @property
    def kept(self) -> list[int]:
        return [dim for dim in range(len(self.operands[0].shape)) if dim not in self.dims]

    def _along(self, dim: int) -> Sources:
        return [self.kept[dim]]


@dataclass(frozen=True, eq=False)
class Reshape(Term):
    pass


@dataclass(frozen=True, eq=False)
class Slice(Term):
    dim: int
    start: int

    @property
    def is_thin(self) -> bool:
        """nvFuser fails on a slice of length one that is broadcast in the same kernel."""
        return self.shape[self.dim] == 1

    def _along(self, dim: int) -> Sources | None:
        return None if dim == self.dim else [dim]


@dataclass(frozen=True, eq=False)
class Lookup(Term):
    """The first operand, indexed in `dim` by the second."""

    dim: int

    def _along(self, dim: int) -> Sources | None:
        return None if dim == self.dim else [dim, None]


@dataclass(frozen=True, eq=False)
class Call(Term):
    """Any other op. Its values are its `Result`s."""

    node: Node


@dataclass(frozen=True, eq=False)
class Result(Term):
    position: int

    @classmethod
    def made_by(cls, node: Node, shape: tuple[int, ...], dtype: torch.dtype | None) -> Result:
        """For an op with no operands and one result."""
        return cls(shape, dtype, (Call((), None, (), node),), 0)

    @property
    def call(self) -> Call:
        (call,) = self.operands
        assert isinstance(call, Call)
        return call


def spelling_of(node: Node) -> str:
    """Its op and constants, without its operands."""
    return repr(map_leaves(lambda x: None if isinstance(x, Value) else x, (node.op, node.args, [*node.kwargs.items()])))


def constant_in(term: Term) -> Term | float:
    """The number, if the term is one in the type that Python gives it."""
    if not isinstance(term, Result) or (node := term.call.node).op != "define_scalar" or not node.args:
        return term
    number, *types = *node.args, *node.kwargs.values()
    if not isinstance(number, (int, float)):
        return term
    return number if types in ([], [nvfuser.lcdtype_to_nvdtype(type(number))]) else term


def align(operand: Term, dims: Sequence[int | None], shape: Sequence[int] | None = None) -> Term:
    if shape is None:
        shape = [1 if d is None else operand.shape[d] for d in dims]
    sizes = tuple(shape)
    if list(dims) == list(range(len(operand.shape))) and sizes == operand.shape:
        return operand
    return Align(sizes, operand.dtype, (operand,), tuple(dims))


def reshape(operand: Term, shape: tuple[int, ...]) -> Term:
    if isinstance(operand, Reshape):
        operand = operand.operands[0]
    if [size for size in operand.shape if size != 1] != [size for size in shape if size != 1]:
        return Reshape(shape, operand.dtype, (operand,))
    if shape == operand.shape:
        return operand
    kept = (dim for dim, size in enumerate(operand.shape) if size != 1)
    return align(operand, [None if size == 1 else next(kept) for size in shape])


def in_order(outputs: Sequence[Term], stop: Callable[[Term], bool] = lambda term: False) -> list[Term]:
    """Every term that the outputs need, each after its operands. Those of a term to `stop` at are left out."""
    done: dict[Term, None] = {}
    stack = [(term, False) for term in reversed(outputs)]
    while stack:
        term, expanded = stack.pop()
        if expanded or not term.operands or stop(term):
            done[term] = None
        elif term not in done:
            stack.append((term, True))
            stack += [(operand, False) for operand in term.operands[::-1] if operand not in done]
    return list(done)


def sums_in(outputs: Sequence[Term]) -> list[Reduce]:
    return [term for term in in_order(outputs) if isinstance(term, Reduce)]


def rebuilt(outputs: Sequence[Term], rule: Callable[[Term, tuple[Term, ...]], Term]) -> list[Term]:
    """The outputs after each term, from the inputs on, is replaced by `rule(term, its new operands)`."""
    new: dict[Term, Term] = {}
    for term in in_order(outputs):
        new[term] = rule(term, tuple([new[operand] for operand in term.operands]))
    return [new[output] for output in outputs]


def after(passes: Iterable[Pass], outputs: Sequence[Term]) -> list[Term]:
    return run_passes(passes, [*outputs], listing)


def listing(outputs: Sequence[Term]) -> str:
    """A line for each term, for people to read."""
    names = {term: f"t{number}" for number, term in enumerate(in_order(outputs))}
    lines = []
    for term, name in names.items():
        own = dataclasses.fields(term)[len(dataclasses.fields(Term)) :]
        values = {field.name: getattr(term, field.name) for field in own}
        details = [spelling_of(value) if isinstance(value, Node) else f"{key}={value}" for key, value in values.items()]
        arguments = ", ".join([*(names[operand] for operand in term.operands), *details])
        lines.append(f"{name}: {term.dtype}{list(term.shape)} = {type(term).__name__}({arguments})")
    return "\n".join([*lines, f"return {', '.join(names[output] for output in outputs)}"])
