"""Fitting terms to run in lanes, and parting those that do from those that do not."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence

import torch

from ..graph import Node, Value
from ..terms import Align, Argument, Call, Result, Term, align, in_order, rebuilt
from .choosing import cast, counter, elementwise
from .unjoining import joined_along

_HALVES = (torch.float16, torch.bfloat16)


def in_turn(
    outputs: Sequence[Term], input_count: int, can_be_a_stage: Callable[[list[Term], list[list[Term]]], bool]
) -> tuple[list[list[Term]], list[int]]:
    """The outputs of each stage, and where each of `outputs` is among them all. Each stage is as long as it can be.

    A stage's outputs are further inputs of the later ones, numbered from `input_count`. No output is an input.
    """
    stages: list[list[Term]] = []
    rest = [*outputs]
    while order := [term for term in in_order(rest) if term.dtype and not isinstance(term, Argument)]:

        def is_too_long(length: int, order: Sequence[Term] = order, rest: Sequence[Term] = rest) -> bool:
            return not can_be_a_stage(_handed_on(order[:length], rest), stages)

        length = bisect.bisect_left(range(1, len(order) + 1), True, key=is_too_long)
        first = input_count + sum(map(len, stages))
        stages.append(_handed_on(order[: max(length, 1)], rest) or order[:1])
        held = {term: Argument.holding(term, first + place) for place, term in enumerate(stages[-1])}
        rest = rebuilt(rest, lambda term, operands, held=held: held.get(term) or term.on(operands))  # type: ignore[misc]
    return stages, [term.position - input_count for term in rest if isinstance(term, Argument)]


def without_cats(outputs: Sequence[Term]) -> list[Term]:
    """Each as a choice by the position, which is free once a thread's loops are unrolled."""

    def rule(term: Term, operands: tuple[Term, ...]) -> Term:
        term = term.on(operands)
        if not isinstance(term, Result) or term.dtype is None or (dim := joined_along(term)) is None:
            return term
        if term.dtype.itemsize < 4 and term.dtype not in (*_HALVES, torch.bool):
            return term
        index = align(counter(term.shape[dim]), [0 if own == dim else None for own in range(len(term.shape))])
        # nvFuser chooses in a wider type.
        wide = torch.promote_types(term.dtype, torch.float32) if term.dtype in _HALVES else term.dtype
        chosen, start = None, 0
        for part in term.call.operands:
            placed = _placed(part if part.dtype is wide else cast(part, wide), dim, start, term.shape)
            is_here = elementwise("ge", index.shape, torch.bool, index, start)
            chosen = elementwise("where", term.shape, wide, is_here, placed, chosen) if chosen else placed
            start += part.shape[dim]
        assert chosen is not None
        return chosen if wide is term.dtype else cast(chosen, term.dtype)

    return rebuilt(outputs, rule)


def _placed(part: Term, dim: int, start: int, shape: tuple[int, ...]) -> Term:
    if part.shape[dim] == 1:
        return part
    widths = [0, 0] * (len(shape) - 1 - dim) + [start, shape[dim] - start - part.shape[dim]]
    return Result(shape, part.dtype, (Call((), None, (part,), Node("pad", (Value(), widths), {})),), 0)


def with_own_counters(outputs: Sequence[Term]) -> list[Term]:
    """An `iota` that counts along two dimensions would tie them together."""

    def own(term: Term) -> Term:
        is_counter = isinstance(term, Result) and term.call.node.op == "iota"
        return term.but(operands=(term.operands[0].but(),)) if is_counter else term

    return rebuilt(outputs, lambda term, operands: term.on(tuple(map(own, operands))))


def _handed_on(early: Sequence[Term], outputs: Sequence[Term]) -> list[Term]:
    """Those that the later steps read. They broadcast for themselves."""
    kept = {term for term in early if not isinstance(term, Align) or term in outputs}
    return [term for term in in_order(outputs, stop=kept.__contains__) if term in kept]
