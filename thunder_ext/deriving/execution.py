"""Running a kernel once, for all of its programs and lanes together, to list its memory accesses in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from . import arithmetic, loops, reductions
from .accesses import Access, Pointer, Value, changed, selected, term_of
from .algebra import apply, as_offset, both, constant, opposite, renaming, test
from .integers import affine, axes_of, bound_counter, counters, digits, flat_index
from .ir import Block, Instruction, Region
from .refusal import Refused, at_line, spend
from .terms import FALSE, TRUE, Affine, Load, Role, Term, Unknown, fresh_number

_ENDS = ("yield", "return", "reduce.return", "scan.return")
_IDLE = ("barrier", "intr.assume")


@dataclass(frozen=True)
class _Path:
    """How control has come to an instruction."""

    registers: dict[str, Value]
    guard: Term = TRUE
    loops: tuple[Affine, ...] = ()

    def branch(self, condition: Term, names: Sequence[str] = (), values: Sequence[Value] = ()) -> _Path:
        return _Path({**self.registers, **dict(zip(names, values))}, both(self.guard, condition), self.loops)


def _lanes(shape: Sequence[int]) -> list[Affine]:
    return counters(Role.LANE, shape)


class Execution:
    def __init__(self, grid: Sequence[int], itemsizes: Mapping[str, int]) -> None:
        self._grid, self._programs, self._itemsizes = grid, counters(Role.PROGRAM, grid), itemsizes
        self.accesses: list[Access] = []
        # What is taken for granted, for the reader of the result.
        self.assumptions: set[str] = set()
        # So that a reduction which the kernel repeats is one term.
        self._variables: dict[tuple[object, ...], Affine] = {}

    def run(self, function: Instruction, arguments: Sequence[Value]) -> None:
        self._region(function.regions[0], _Path(dict(zip(function.operands, arguments))))

    def _region(self, region: Region, path: _Path, block: Block | None = None) -> list[Value]:
        for instruction in (block or region[0]).instructions if region else ():
            spend()
            if instruction.name in _ENDS:
                return [path.registers[name] for name in instruction.operands]
            with at_line(instruction.line):
                if instruction.name in ("br", "cond_br"):
                    self._jump(instruction, region, path)
                else:
                    path.registers.update(zip(instruction.results, self._results(instruction, path)))
        return []

    def _jump(self, instruction: Instruction, region: Region, path: _Path) -> None:
        """Only an early return makes these. Each way is followed to its end."""
        taken = term_of(path.registers[instruction.operands[0]]) if instruction.name == "cond_br" else TRUE
        for jump, condition in zip(instruction.jumps, (taken, opposite(taken))):
            if condition is not FALSE:
                target = next(block for block in region if block.label == jump.label)
                given = [path.registers[name] for name in jump.operands]
                self._region(region, path.branch(condition, target.parameters, given), target)

    def _results(self, instruction: Instruction, path: _Path) -> Sequence[Value]:
        name = instruction.name
        if name == "for":
            return self._loop(instruction, path)
        if instruction.regions and name not in ("if", "reduce", "scan"):
            raise arithmetic.unsupported(instruction)
        operands = [path.registers[register] for register in instruction.operands]
        if name == "if":
            return self._choice(instruction, term_of(operands[0]), path)
        if name in ("reduce", "scan"):
            named = [reductions.named_if_deep(instruction, term_of(operand)) for operand in operands]
            path.registers.update(zip(instruction.operands, named))
            return self._reduction(instruction, named, path)
        if name in ("load", "store") or (name == "atomic_rmw" and instruction.keyword in ("add", "fadd")):
            return [self._access(instruction, operands, path)]
        if name in ("get_program_id", "get_num_programs"):
            dim = "xyz".index(instruction.keyword)
            return [self._programs[dim] if name == "get_program_id" else affine(self._grid[dim])]
        if name == "select":
            return [selected(term_of(operands[0]), instruction.types[-1].dtype, *operands[1:])]
        if name in _IDLE:
            return []
        if (moved := _rearranged(instruction, operands)) is not None:
            return moved
        if operands and isinstance(pointer := operands[0], Pointer):
            return [self._from_pointer(instruction, pointer, operands[1:])]
        return [arithmetic.result_of(instruction, [*map(term_of, operands)])]

    def _from_pointer(self, instruction: Instruction, pointer: Pointer, others: Sequence[Value]) -> Pointer:
        if instruction.name == "addptr":
            step = term_of(others[0])
            if step.dtype is torch.bool:
                raise Refused("adds a condition to a pointer")
            return Pointer(pointer.buffer, affine(0, (pointer.offset, 1), (as_offset(step), 1)))
        # Triton reads a tensor of bools through a pointer to bytes.
        if instruction.name == "bitcast" and {kind.dtype for kind in instruction.types} == {torch.bool, torch.int8}:
            return pointer
        raise arithmetic.unsupported(instruction)

    def _access(self, instruction: Instruction, operands: list[Value], path: _Path) -> Term:
        pointer, (kind, *_) = operands[0], instruction.types
        assert isinstance(pointer, Pointer)
        if kind.dtype.itemsize != self._itemsizes.get(pointer.buffer, kind.dtype.itemsize):
            raise Refused(f"reads `{pointer.buffer}` as another type")
        rest = [*map(term_of, operands[1:])]
        value = None if instruction.name == "load" else rest.pop(0)
        # Without `other`, the compiled kernel has zero in a masked lane.
        mask, other = (*rest, *(TRUE, constant(0, kind.dtype))[len(rest) :])
        epoch = sum(earlier.buffer == pointer.buffer and earlier.kind != "load" for earlier in self.accesses)
        owner = (*self._programs, *path.loops)
        axes = axes_of([*owner, *_lanes(kind.shape)])
        how: Literal["load", "store", "add"] = (
            "load" if value is None else "store" if instruction.name == "store" else "add"
        )
        spend(len(self.accesses))
        if (live := both(path.guard, mask)) is not FALSE:
            if pointer.buffer not in self._itemsizes:
                raise Refused(f"touches `{pointer.buffer}`, which has no elements")
            access = Access(how, pointer.buffer, pointer.offset, live, value, axes, owner, epoch, instruction.line)
            self.accesses.append(access)
        if value is not None:
            return Unknown(kind.dtype, "what an atomic operation returns", fresh_number(), ())
        return apply("select", kind.dtype, mask, Load(kind.dtype, pointer.buffer, pointer.offset, epoch), other)

    def _choice(self, instruction: Instruction, condition: Term, path: _Path) -> list[Value]:
        sides = zip(instruction.regions, (condition, opposite(condition)))
        found = [self._region(region, path.branch(side)) for region, side in sides if side is not FALSE]
        if not found:
            return []
        return [selected(condition, kind.dtype, a, b) for kind, a, b in zip(instruction.types, found[0], found[-1])]

    def _reduction(self, instruction: Instruction, operands: Sequence[Term], path: _Path) -> list[Term]:
        region = instruction.regions[0]

        def combine(*terms: Term) -> list[Term]:
            return [*map(term_of, self._region(region, path.branch(TRUE, region[0].parameters, terms)))]

        shape, dim = instruction.types[0].shape, instruction.number("axis")
        variable = self._variables.setdefault((shape, dim, *operands), bound_counter(shape[dim]))
        return reductions.results_of(instruction, operands, variable, combine, self.assumptions)

    def _loop(self, instruction: Instruction, path: _Path) -> list[Value]:
        if "unsigned" in instruction.text:
            raise Refused("has a loop with an unsigned counter")
        index, pairs = instruction.operands[0], instruction.operands[4:]
        start, stop, step = (term_of(path.registers[name]) for name in instruction.operands[1:4])

        def body(value: Term, live: Term, trip: Affine, carried: Sequence[Value]) -> list[Value]:
            inside = path.branch(live, [index, *pairs[::2]], [value, *carried])
            around = (*path.loops, trip) if trip.parts else path.loops
            return self._region(instruction.regions[0], dataclasses.replace(inside, loops=around))

        initial = [path.registers[name] for name in pairs[1::2]]
        loop = loops.Loop(start, stop, step, body, instruction.types, self.accesses, self.assumptions)
        return loop.results(initial)


def _rearranged(instruction: Instruction, operands: Sequence[Value]) -> list[Value] | None:
    """The results of an instruction that only numbers or moves lanes."""
    name = instruction.name
    if name in ("splat", "broadcast", "unsplat"):
        return [operands[0]]
    if name not in ("make_range", "expand_dims", "trans", "reshape", "split", "join"):
        return None
    source, result = instruction.types[0], instruction.types[-1]
    old, new = _lanes(source.shape), _lanes(result.shape)
    if name == "make_range":
        return [affine(instruction.number("start"), (new[0], 1))]
    if name == "join":
        return [selected(test("lt", new[-1], affine(1)), result.dtype, *operands)]
    if name == "split":
        return [changed(operands[0], renaming(old[-1:], [affine(half)])) for half in (0, 1)]
    if name == "expand_dims":
        del new[instruction.number("axis")]
    elif name == "trans":
        old = [old[int(dim)] for dim in (instruction.attribute("order") or "").partition(":")[2].split(",")]
    else:
        new = digits(flat_index(new, result.shape), source.shape)
    return [changed(operands[0], renaming(old, new))]
