"""Cutting a definition into stages that can each be scheduled as one kernel, whatever its sizes.

A kernel has one kind of reduction, or pads and concatenates, or does neither. It reshapes and slices only its inputs.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ...ops.layout import Layout
from ..graph import REDUCTIONS
from ..terms import Align, Argument, Reduce, Reshape, Result, Slice, Term, after, in_order, rebuilt
from .choosing import with_choices
from .hoisting import hoist
from .ordering import in_one_order


@dataclass(frozen=True)
class _Kind:
    """A reduction of these dimensions of this shape. With none, padding or concatenating."""

    shape: tuple[int, ...] = ()
    dims: tuple[int, ...] = ()

    @classmethod
    def of(cls, reduction: Reduce) -> _Kind:
        return cls(reduction.operands[0].shape, reduction.dims)

    @property
    def is_along_rows(self) -> bool:
        return max((dim for dim, size in enumerate(self.shape) if size > 1), default=None) in self.dims


_RESIZING = _Kind()


def in_kernels(outputs: Sequence[Term], input_count: int) -> tuple[list[list[Term]], list[int], list[Term]]:
    """The outputs of each stage, where each of `outputs` is among them all, and its term, whose shape may be split.

    A stage's outputs are further inputs of the later ones, numbered from `input_count`.
    """
    # A slice of a sum cannot be moved to the inputs, and would keep every reshape near it in place.
    sliced = in_order([term for term in in_order(outputs) if isinstance(term, Slice)])
    sums = [term for term in sliced if isinstance(term, Reduce) and not _Kind.of(term).is_along_rows]
    early, places = _separated(_simplified(sums), input_count)
    read: dict[Term, Term] = {term: Argument.holding(term, input_count + place) for term, place in zip(sums, places)}
    rest = _simplified(rebuilt(outputs, lambda term, operands: read.get(term) or term.but(operands=operands)))
    count = sum(map(len, early))
    late, places = _separated(rest, input_count + count)
    return early + late, [count + place for place in places], rest


def _simplified(outputs: Sequence[Term]) -> list[Term]:
    return after([with_choices, in_one_order, hoist], outputs)


def _separated(outputs: Sequence[Term], input_count: int) -> tuple[list[list[Term]], list[int]]:
    order, stored = in_order(outputs), set[Term]()
    while isinstance(kinds := _kinds(order, stored), list):
        stored.update(kinds)
    groups = _grouped([term for term in order if term in stored or term in outputs], kinds, stored)
    places = {term: place for place, term in enumerate(term for group in groups for term in group)}
    stages = []
    for group in groups:
        new: dict[Term, Term] = {
            term: Argument.holding(term, input_count + places[term]) for term in stored if term not in group
        }
        for term in _trees(group, stored):
            if term not in new:
                new[term] = _of_an_input(term.but(operands=tuple(map(new.__getitem__, term.operands))))
        stages.append([new[term] for term in group])
    return stages, [places[output] for output in outputs]


def _own_kind(term: Term) -> _Kind | None:
    if isinstance(term, Reduce):
        return _Kind.of(term)
    if not isinstance(term, Result):
        return None
    call = term.call
    if call.node.op not in REDUCTIONS:
        return _RESIZING if call.node.op in ("pad", "cat") else None
    shape, given = call.operands[0].shape, (*call.node.args, *call.node.kwargs.values())
    dims = next((leaf for leaf in given if isinstance(leaf, (list, tuple)) and leaf), range(len(shape)))
    return _Kind(shape, tuple(sorted(dim % len(shape) for dim in dims)))


def _operands(term: Term) -> list[Term]:
    """The tensors that it is computed from."""
    return [x for x in (term.operands[0].operands if isinstance(term, Result) else term.operands) if x.dtype]


def _is_a_copy(term: Term) -> bool:
    """A pad or a concatenation of whole rows, as of a key-value cache. It gains nothing from its neighbours."""
    return _own_kind(term) is _RESIZING and all(x.shape[-1:] == term.shape[-1:] for x in _operands(term))


def _kinds(order: Sequence[Term], stored: Collection[Term]) -> dict[Term, _Kind | None] | list[Term]:
    """The kind of kernel that each term needs; or else some more terms that have to be stored."""

    def is_in_memory(term: Term) -> bool:
        is_view = isinstance(term, (Slice, Reshape))
        return isinstance(term, Argument) or term in stored or (is_view and is_in_memory(term.operands[0]))

    kinds: dict[Term, _Kind | None] = {}
    for term in (term for term in order if term.dtype):
        computed = [operand for operand in _operands(term) if not is_in_memory(operand)]
        if computed and (isinstance(term, (Reshape, Slice)) or _is_a_copy(term)):
            return computed
        if _is_a_copy(term) and term not in stored:
            return [term]
        kind = kinds[term] = _own_kind(term) or next(filter(None, map(kinds.get, computed)), None)
        if isinstance(term, Align) and kind is not None and kind.dims and not kind.is_along_rows:
            # Only a row is short enough to be kept until its sum is known.
            kind = None
        for operand in (operand for operand in computed if kinds[operand] not in (None, kind)):
            below = (x for x in _trees([operand], stored) if x not in stored and _own_kind(x) is not None)
            return [operand] if kinds[operand] is _RESIZING else [*below]
    return kinds


def _trees(roots: Sequence[Term], stored: Collection[Term]) -> list[Term]:
    """What a stage with these outputs computes or reads, in order."""
    return in_order(roots, stop=lambda term: term in stored and term not in roots)


def _grouped(roots: Sequence[Term], kinds: dict[Term, _Kind | None], stored: Collection[Term]) -> list[list[Term]]:
    trees = {root: {term for term in _trees([root], stored) if term.dtype} for root in roots}
    levels: dict[Term, int] = {}
    for root in roots:
        levels[root] = max((levels[term] + 1 for term in trees[root] if term in stored and term is not root), default=0)

    def belongs(root: Term, group: Sequence[Term]) -> bool:
        kind, own = kinds[group[0]], kinds[root]
        if levels[root] != levels[group[0]] or _is_a_copy(root) or _is_a_copy(group[0]):
            return False
        if own is None and kind is not None and kind.dims:
            shared = (term for other in group for term in trees[root] & trees[other])
            return root.shape == kind.shape and kind.is_along_rows and any(t.shape == kind.shape for t in shared)
        is_alike = own == kind and (root.shape == group[0].shape or bool(kind and kind.dims))
        return is_alike and any(not trees[root].isdisjoint(trees[other]) for other in group)

    groups: list[list[Term]] = []
    for root in sorted(roots, key=lambda root: (levels[root], kinds[root] is None)):
        if (group := next((group for group in groups if belongs(root, group)), None)) is None:
            groups.append(group := [])
        group.append(root)
    return groups


def _of_an_input(term: Term) -> Term:
    """A slice or a reshape of an input as a view of it. Any other term as it is."""
    if not isinstance(term, (Slice, Reshape)) or not isinstance(whole := term.operands[0], Argument):
        return term
    if isinstance(term, Slice):
        return whole.narrowed(term.dim, term.start, term.shape[term.dim])
    return whole.viewed(term.shape, Layout.contiguous(term.shape).strides) if whole.layout.is_contiguous else term
