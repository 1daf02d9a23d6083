"""Telling apart the outputs that have little in common, as a query's norm and a key's. Each gets its own kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..graph import REDUCTIONS
from ..program import LARGE
from ..terms import Call, Reduce, Slice, Term, in_order


@dataclass(frozen=True)
class _Component:
    outputs: tuple[Term, ...]
    terms: frozenset[Term]

    @property
    def size(self) -> int:
        return max(math.prod(term.shape) for term in self.terms)

    @property
    def is_light(self) -> bool:
        return self.size < LARGE and not any(_reduces(term) or isinstance(term, Slice) for term in self.terms)

    def shares_work_with(self, other: _Component) -> bool:
        half, shared = max(self.size, other.size) / 2, self.terms & other.terms
        is_alike = bool(shared and self.reduced) and self.reduced == other.reduced
        return is_alike or any(_reduces(term) or math.prod(term.shape) >= half for term in shared)

    @property
    def reduced(self) -> set[tuple[tuple[int, ...], tuple[int, ...]]]:
        return {(term.operands[0].shape, term.dims) for term in self.terms if isinstance(term, Reduce)}


def _reduces(term: Term) -> bool:
    return isinstance(term, Reduce) or (isinstance(term, Call) and term.node.op in REDUCTIONS)


def _joined(components: Sequence[_Component]) -> _Component:
    outputs = tuple(output for component in components for output in component.outputs)
    return _Component(outputs, frozenset().union(*(component.terms for component in components)))


def components_of(outputs: Sequence[Term]) -> list[list[Term]]:
    found: list[_Component] = []
    for output in outputs:
        own = _Component((output,), frozenset(term for term in in_order([output]) if term.dtype or _reduces(term)))
        related = [other for other in found if own.shares_work_with(other)]
        found = [*(other for other in found if other not in related), _joined([*related, own])]
    # nvFuser may find one kernel for all the small ones.
    light = [component for component in found if component.is_light]
    found = [*(component for component in found if component not in light), *([_joined(light)] if light else [])]
    return [sorted(component.outputs, key=outputs.index) for component in found]
