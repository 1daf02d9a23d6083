"""Recognizing a reduction or a scan by what its combining function does."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from .algebra import REDUCIBLE, apply, both, identity, reduced, renaming, test
from .integers import bound_counter, counters
from .ir import Instruction
from .refusal import Refused
from .terms import Affine, Apply, Role, RunningSum, Term, Unknown, fresh_number

_NO_NAN = "the operand of an argmax or argmin has no NaN"


def results_of(
    instruction: Instruction, operands: Sequence[Term], combine: Callable[..., list[Term]], assumptions: set[str]
) -> list[Term]:
    shape, dim = instruction.types[0].shape, instruction.number("axis")
    dtypes = [kind.dtype for kind in instruction.types[: len(operands)]]
    unknowns = [Unknown(dtype, "an operand of a reduction", fresh_number(), ()) for dtype in (*dtypes, *dtypes)]
    combined = combine(*unknowns)
    lanes, variable = counters(Role.LANE, shape), bound_counter(shape[dim])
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
