"""One launch of a kernel, as the new contents of the buffers that it writes."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from ..upstream.triton import Launch, Unreadable
from . import ir
from .accesses import Access, Pointer, Value
from .algebra import apply, constant, opposite, reduced
from .arithmetic import unsupported
from .boxes import axes_in, dims_of, overlap, place, size_of
from .emitting import Emitter
from .execution import Execution
from .integers import affine, bounds, digits, flat_index
from .memory import Contents, Patch, patched
from .pieces import Piece, peeled, pieces
from .program import Builder, Tensor
from .proofs import prove
from .refusal import Refused, at_line, spend
from .terms import TRUE, Load, Reduce, Term, arguments_of, find, number_of
from .tiles import pieces_of, rolled_up

_WRITING = ("store", "atomic_rmw", "atomic_cas")
_PASSING_ON = "addptr bitcast broadcast expand_dims for if join reshape select splat split trans".split()  # noqa: SIM905


def contents_after(
    launch: Launch,
    pointers: Mapping[str, Pointer],
    buffers: Mapping[str, Contents],
    builder: Builder,
    assumptions: set[str],
) -> dict[str, Contents]:
    """`pointers` has one for each parameter that is a tensor."""
    try:
        with at_line(launch.line):
            execution = Execution(launch.grid, {name: found.dtype.itemsize for name, found in buffers.items()})
            function, parameters = _read(launch)
            arguments = [_argument(launch, name, kind, pointers) for name, kind in zip(parameters, function.types)]
            if math.prod(launch.grid):
                execution.run(function, arguments)
            assumptions |= execution.assumptions
            return _Writer(execution.accesses, buffers, builder, assumptions).results()
    except Refused as refused:
        refused.kernel = launch.name
        raise


def written_parameters(launch: Launch) -> set[str]:
    """Those from which a pointer may reach a store or an atomic operation, whatever the sizes are."""
    function, parameters = _read(launch)
    # For each register that holds pointers, the registers that they may come from.
    sources: dict[str, set[str]] = collections.defaultdict(set)
    waiting = []
    for instruction in ir.instructions_in(function):
        if not any(kind.is_pointer for kind in instruction.types) or instruction.name in ("load", "yield"):
            continue
        if instruction.name in _WRITING:
            waiting.append(instruction.operands[0])
        elif instruction.name in _PASSING_ON:
            for name, source in _flows(instruction):
                sources[name].add(source)
        else:
            raise Refused(unsupported(instruction).what, instruction.line, launch.name)
    reached = set()
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached.add(name)
            waiting += sources[name]
    tensors = {name for name, value in launch.arguments.items() if isinstance(value, torch.Tensor)}
    return {name for name, register in zip(parameters, function.operands) if register in reached} & tensors


def _flows(instruction: ir.Instruction) -> Iterator[tuple[str, str]]:
    """Each register that it defines, with each that the value may come from."""
    if not instruction.regions:
        yield from itertools.product(instruction.results, instruction.operands)
        return
    carried, initial = instruction.operands[4::2], instruction.operands[5::2]
    lasts = (block.instructions[-1] for region in instruction.regions for block in region if block.instructions)
    for values in (initial, *(last.operands for last in lasts if last.name == "yield")):
        yield from (*zip(instruction.results, values), *zip(carried, values))


def _read(launch: Launch) -> tuple[ir.Instruction, list[str]]:
    try:
        text, parameters = launch.intermediate_form()
    except Unreadable as error:
        raise Refused(str(error), launch.line, launch.name) from None
    return ir.parse(text), parameters


def _argument(launch: Launch, name: str, kind: ir.Type, pointers: Mapping[str, Pointer]) -> Value:
    if name in pointers:
        return pointers[name]
    if not isinstance(value := launch.arguments[name], (int, float)) or kind.is_pointer:
        raise Refused(f"takes a {type(value).__name__} for `{name}`")
    return constant(value, kind.dtype)


class _Writer:
    def __init__(
        self, accesses: Sequence[Access], buffers: Mapping[str, Contents], builder: Builder, assumptions: set[str]
    ) -> None:
        dims = {name: contents.dims for name, contents in buffers.items()}
        self._buffers, self._builder, self._proof = buffers, builder, prove(accesses, dims)
        assumptions |= self._proof.assumptions
        swept = {each.buffer for each in accesses if each.kind == "load" and not find([each.offset], Load)}
        self._emit = Emitter(builder, dims, self._seen_by, swept, assumptions)
        self._after = functools.cache(self._contents_after)
        self._pieces = functools.cache(functools.partial(pieces_of, buffers=dims))
        self._ragged: set[str] = set()

    def results(self) -> dict[str, Contents]:
        results = {}
        for name, writes in self._proof.writes.items():
            results[name] = self._after(name, len(writes))
            if self._has_partial_sums(name):
                total = functools.partial(self._total, name)
                results[name] = dataclasses.replace(results[name], total=total, is_ragged=name in self._ragged)
        return results

    def _seen_by(self, load: Load) -> Contents:
        return self._after(load.buffer, self._proof.visible.get((load.buffer, load.epoch), 0))

    def _contents_after(self, name: str, count: int) -> Contents:
        writes = self._proof.writes[name][:count] if count else []
        found = rolled_up([(access, piece) for access in writes for piece in self._pieces(access)])
        for access in (each for each in writes if each.kind == "store"):
            self._refuse_if_its_pieces_meet(access)
        patches = []
        for index, (access, piece) in enumerate(found):
            # Of the two sides of an `if`, the first need not keep what the second overwrites.
            others = (later for each, later in found[index + 1 :] if each.kind == "store")
            if any(later.terms[0] is piece.terms[0] and later.mask is opposite(piece.mask) for later in others):
                piece = dataclasses.replace(piece, mask=TRUE) if self._is_unread(access) else piece
            with at_line(access.line):
                patches += self._patches(name, self._buffers[name], piece, is_added=access.kind == "add")
        with at_line(writes[-1].line if writes else None):
            return patched(self._builder, self._buffers[name], patches)

    def _refuse_if_its_pieces_meet(self, store: Access) -> None:
        """A store is cut where its value changes form too, and the proof has only seen where its mask does."""
        offsets = [affine(0, (piece.terms[0], 1)) for piece in self._pieces(store)]
        for pair in itertools.combinations(offsets, 2):
            spend()
            (low, high), (other_low, other_high) = map(bounds, pair)
            if high < other_low or other_high < low:
                continue
            if (placement := place(self._buffers[store.buffer].dims, pair)) is None or overlap(*placement.boxes):
                raise Refused(f"may store different values to one element of `{store.buffer}`", store.line)

    def _is_unread(self, access: Access) -> bool:
        """Whether nothing builds on what the write leaves in the buffer."""
        is_seen = any(name == access.buffer for name, _ in self._proof.visible)
        return not is_seen and all(each.kind == "store" for each in self._proof.writes[access.buffer])

    def _patches(self, name: str, contents: Contents, piece: Piece, *, is_added: bool) -> list[Patch]:
        """One, unless that needs a pad and a few need none. It is made in any case, since that finds some races."""
        patch = functools.partial(self._patch, name, contents, is_added=is_added)
        whole = patch(piece)
        if not self._builder.has_drawback(whole.value):
            return [whole]
        self._ragged.add(name)
        with contextlib.suppress(Refused):
            parts = [*map(patch, peeled(piece) or [piece])]
            is_placed = place(contents.dims, [part.offset for part in parts]) is not None
            if is_placed and not any(self._builder.has_drawback(part.value) for part in parts):
                return parts
        return [whole]

    def _patch(self, name: str, contents: Contents, piece: Piece, *, is_added: bool) -> Patch:
        (address, value), mask = piece.terms, piece.mask
        offset, dtype = affine(0, (address, 1)), contents.dtype
        if is_added:
            kind = value.dtype if dtype.is_floating_point else torch.int64
            masked = apply("select", kind, mask, value, constant(0, kind))
            value, mask = reduced("add", kind, piece.axes - offset.axes, masked), TRUE
        self._emit.prepare([value, mask])
        self._emit.arrangement.follow(offset, contents.dims)

        def laid_out(term: Term, dtype: torch.dtype) -> Tensor:
            spread = self._emit.typed(term, dtype)
            if not offset.axes.issuperset(spread.axes):
                raise Refused(f"may store different values to one element of `{name}`")
            return self._emit.arrangement.expanded(spread, axes_in(offset))

        kept = None if mask is TRUE else laid_out(mask, torch.bool)
        return Patch(offset, laid_out(value, dtype), kept, is_added)

    def _stores(self, name: str) -> list[Piece]:
        return [piece for access in self._proof.writes[name] for piece in self._pieces(access)]

    def _has_partial_sums(self, name: str) -> bool:
        """Whether the kernel stores sums in the buffer, each element once, and any other element is zero."""
        before, stores = self._buffers[name], self._stores(name)
        values = [next(iter(arguments_of(piece.terms[1], "cast")), piece.terms[1]) for piece in stores]
        # With fewer rows than programs, each has one row or none.
        are_sums = any((isinstance(x, Reduce) and x.op == "add") or number_of(x) == 0 for x in values)
        if not before.dtype.is_floating_point or not are_sums:
            return False
        if any(access.kind != "store" for access in self._proof.writes[name]) or any(
            x.mask is not TRUE for x in stores
        ):
            return False
        placement = place(before.dims, [affine(0, (piece.terms[0], 1)) for piece in stores])
        if placement is None or any(overlap(a, b) for a, b in itertools.combinations(placement.boxes, 2)):
            return False
        covered = sum(math.prod(map(len, box)) for box in placement.boxes)
        return covered == size_of(before.dims) or self._builder.is_zeros(before.whole(self._builder))

    def _total(self, name: str, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
        """A sum of the programs' partial sums is one sum, in which their blocks no longer show."""
        kept = [dim for dim in range(len(shape)) if dim not in dims]
        sizes = [shape[dim] for dim in kept]
        strides = [math.prod(sizes[place + 1 :]) for place in range(len(sizes))]
        total, patches = Contents(dims_of(sizes, strides), self._buffers[name].dtype, None), []
        for store in self._stores(name):
            address, value = store.terms
            coordinates = digits(affine(0, (address, 1)), shape)
            target = flat_index([coordinates[dim] for dim in kept], sizes)
            for part in pieces(Piece(address.axes, (target, value))):
                patches += self._patches(name, total, part, is_added=True)
        return patched(self._builder, total, patches).whole(self._builder)
