"""Proving that a kernel stays inside its tensors, and that nothing it computes depends on a race.

An element that is written and also touched elsewhere has to belong to one program, and to one trip of the loops around
both places. The accesses then have the effect of whole-tensor operations, in the order of the kernel's text.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .accesses import Access
from .algebra import Substitution, both, opposite, test
from .boxes import Dims, indexed, is_dense, overlap, place, size_of
from .integers import affine, axes_of, bounds
from .pieces import Piece, pieces
from .refusal import Refused, spend
from .terms import Affine, Load, Role, Term, find, flattened

# A scan, or a sum into bins, is a masked sum over all pairs of a source and a target.
# This many should take about as long as a launch.
MOST_PAIRS = 2**22


@dataclass(frozen=True)
class Proof:
    # By buffer, in order. A write at a loaded index has become a masked write of its row.
    writes: dict[str, list[Access]]
    # By buffer and epoch: how many of the writes a load has to see.
    visible: dict[tuple[str, int], int]
    assumptions: set[str]


@dataclass(frozen=True)
class _Footprint:
    """Part of an access, in which its mask is decided as far as it can be."""

    access: Access
    offset: Affine
    owner: tuple[Term, ...]


def within_its_row(buffer: str) -> str:
    return f"an index into a row of `{buffer}` is within that row"


def prove(accesses: Sequence[Access], buffers: Mapping[str, Dims]) -> Proof:
    proof = Proof({access.buffer: [] for access in accesses if access.kind != "load"}, {}, set())
    footprints: dict[str, list[_Footprint]] = {name: [] for name in proof.writes}
    for access in accesses:
        dims = buffers[access.buffer]
        if access.buffer not in proof.writes:
            _check_read(access, dims, proof)
            continue
        access = _as_rows(access, dims, proof)
        footprints[access.buffer] += _slices(access, dims)
        if access.kind != "load":
            proof.writes[access.buffer].append(access)
    for name, found in footprints.items():
        for earlier, later in itertools.combinations(found, 2):
            spend()
            if _conflict(earlier, later, buffers[name]) and later.access.kind == "load":
                key = name, later.access.epoch
                proof.visible[key] = max(proof.visible.get(key, 0), earlier.access.epoch + 1)
    return proof


def _footprints(access: Access) -> list[_Footprint]:
    parts = pieces(Piece(access.axes, (access.offset,), access.mask, access.owner))
    return [_Footprint(access, affine(0, (part.terms[0], 1)), part.passengers) for part in parts]


def _check_read(access: Access, dims: Dims, proof: Proof) -> None:
    if find([access.offset], Load):
        proof.assumptions.add(f"an index into `{access.buffer}` is within it")
        return
    for part in _footprints(access):
        low, high = bounds(part.offset)
        if not (is_dense(dims) and low >= 0 and high < size_of(dims)) and place(dims, [part.offset]) is None:
            raise Refused(f"reads `{access.buffer}` at addresses that are not proven to be inside it", access.line)


def _as_rows(access: Access, dims: Dims, proof: Proof) -> Access:
    if not find([access.offset], Load):
        return access
    row = indexed(dims, access.offset)
    # Two lanes may then choose one element, which is a race unless they add to it.
    may_collide = row is not None and not row.index.axes <= row.offset.axes
    if row is None or (may_collide and access.kind == "store"):
        verb = "reads and writes" if access.kind == "load" else "writes"
        raise Refused(f"{verb} `{access.buffer}` at addresses that depend on the data", access.line)
    proof.assumptions.add(within_its_row(access.buffer))
    mask = both(access.mask, test("eq", row.position, row.index))
    access = dataclasses.replace(access, offset=row.offset, mask=mask, axes=access.axes | row.position.axes)
    if may_collide and access.kind == "add" and _lane_count(access) > MOST_PAIRS:
        raise Refused(f"adds to `{access.buffer}` at too many addresses that depend on the data", access.line)
    return access


def _lane_count(access: Access) -> int:
    return sum(math.prod(axis.extent for axis in part.axes) for part in pieces(Piece(access.axes, (), access.mask)))


def _slices(access: Access, dims: Dims) -> list[_Footprint]:
    found = _footprints(access)
    if any(place(dims, [part.offset]) is None for part in found):
        verb = "reads and writes" if access.kind == "load" else "writes"
        how = "overlap, or are no slice of it, as when they descend or their stride does not divide a row"
        raise Refused(f"{verb} `{access.buffer}` at addresses that {how}", access.line)
    return found


def _conflict(earlier: _Footprint, later: _Footprint, dims: Dims) -> bool:
    """Whether their order matters. Raises Refused if it does, and the kernel does not fix it."""
    first, second = earlier.access, later.access
    if first.kind == second.kind != "store":
        return False
    (low, high), (other_low, other_high) = bounds(earlier.offset), bounds(later.offset)
    if high < other_low or other_high < low:
        return False
    placement = place(dims, [earlier.offset, later.offset])
    if placement is not None and not overlap(*placement.boxes):
        return False
    if placement is not None and first is not second:
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] is pair[1], zip(first.owner, second.owner)))
        where_both_are = placement.on_the_overlap()
        owners = [
            [*map(where_both_are, map(Substitution(placement.axes_by_element(part.offset, box)), part.owner[:shared]))]
            for part, box in zip((earlier, later), placement.boxes)
        ]
        if owners[0] == owners[1] and all(axis.name[0] == Role.ELEMENT for axis in axes_of(owners[0])):
            return first.kind != "load" and not _are_alternatives(first, second)
    raise Refused(f"may touch one element of `{first.buffer}` from two programs, iterations or lanes", second.line)


def _are_alternatives(first: Access, second: Access) -> bool:
    """Whether no program does both."""
    whole = (each for each in flattened(first.mask, "and") if all(axis.name[0] == Role.PROGRAM for axis in each.axes))
    return not {*map(opposite, whole)}.isdisjoint(flattened(second.mask, "and"))
