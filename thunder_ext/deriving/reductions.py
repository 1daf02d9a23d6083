"""Recognizing a reduction or a scan by what its combining function does."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from .algebra import REDUCIBLE, apply, both, identity, reduced, renaming, test
from .integers import affine, bound_counter, counters
from .ir import Instruction
from .refusal import Refused
from .terms import Affine, Apply, Named, Negative, Reduce, Role, RunningSum, Term, Unknown, fresh_number, walk

_NO_NAN = "the operand of an argmax or argmin has no NaN"
# A norm's backward sums down columns what a few sums along rows have made.
_MOST_CROSSED = 6


def named_if_deep(instruction: Instruction, operand: Term) -> Term:
    """Reducing rows and columns in turn, as Sinkhorn's rounds do, would double the operand each time."""
    lane = counters(Role.LANE, instruction.types[0].shape)[instruction.number("axis")]
    inside = [*walk([operand])]
    crossed = sum(isinstance(term, Reduce) and not term.axes.isdisjoint(lane.axes) for term in inside)
    is_deep = crossed > _MOST_CROSSED or any(isinstance(term, Named) for term in inside)
    # A name would hide masks from the cuts that decide them, and what a loop carries from the loop.
    if not is_deep or isinstance(operand, Named) or any(isinstance(term, (Negative, Unknown)) for term in inside):
        return operand
    own = tuple(sorted(operand.axes, key=lambda axis: axis.name))
    return Named(operand.dtype, operand, own, tuple(affine(0, (axis, 1)) for axis in own))


def results_of(
    instruction: Instruction,
    operands: Sequence[Term],
    variable: Affine,
    combine: Callable[..., list[Term]],
    assumptions: set[str],
) -> list[Term]:
    """`variable` is to run along the dimension that is reduced."""
    shape, dim = instruction.types[0].shape, instruction.number("axis")
    dtypes = [kind.dtype for kind in instruction.types[: len(operands)]]
    unknowns = [Unknown(dtype, "an operand of a reduction", fresh_number(), ()) for dtype in (*dtypes, *dtypes)]
    combined = combine(*unknowns)
    lanes = counters(Role.LANE, shape)
    pairs = zip(combined, unknowns, unknowns[len(operands) :])
    ops = [each.op if isinstance(each, Apply) and {*each.arguments} == {a, b} else "" for each, a, b in pairs]
    if instruction.name == "scan":
        if ops != ["add"] or instruction.attribute("reverse") == "true":
            raise Refused("has a scan that is no running sum from the front")
        body = renaming([lanes[dim]], [variable])(operands[0])
        return [RunningSum(dtypes[0], axis, body, lanes[dim]) for axis in variable.axes] or [body]
    kept = counters(Role.LANE, shape[:dim] + shape[dim + 1 :])
    bodies = [*map(renaming(lanes, [*kept[:dim], variable, *kept[dim:]]), operands)]
    if REDUCIBLE.issuperset(ops):
        return [reduced(op, dtype, variable.axes, body) for op, dtype, body in zip(ops, dtypes, bodies)]
    if len(operands) == 2 and dtypes[1] is torch.int32 and (op := _extreme_with_index(combined, *unknowns)):
        # With a NaN, the kernel's answer depends on the order of its threads.
        assumptions.add(_NO_NAN)
        return _with_index(op, dtypes[0], variable, shape[dim], *bodies)
    raise Refused("reduces with a function of its own")


def _extreme_with_index(combined: Sequence[Term], a: Term, i: Term, b: Term, j: Term) -> str | None:
    tie = both(test("eq", a, b), test("lt", i, j))
    for beats, op in (("gt", "maximum"), ("lt", "minimum")):
        wins = apply("or", torch.bool, test(beats, a, b), tie)
        if [*combined] == [apply("select", a.dtype, wins, a, b), apply("select", i.dtype, wins, i, j)]:
            return op
    return None


def _with_index(op: str, dtype: torch.dtype, variable: Affine, size: int, value: Term, index: Term) -> list[Term]:
    best, second = reduced(op, dtype, variable.axes, value), bound_counter(size)
    again = renaming([variable], [second])
    # A NaN counts as a hit, so that the result is an index of the row in any case.
    is_hit = apply("or", torch.bool, test("eq", again(value), best), test("ne", again(value), again(value)))
    hits = apply("select", torch.int32, is_hit, again(index), identity("minimum", torch.int32))
    return [best, reduced("minimum", torch.int32, second.axes, hits)]
