"""A kernel's pointers, and its reads and writes through them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from .algebra import Substitution, apply
from .integers import affine
from .refusal import Refused
from .terms import FALSE, TRUE, Affine, Axis, Term


@dataclass(frozen=True)
class Pointer:
    buffer: str
    # In elements.
    offset: Affine


Value = Term | Pointer


@dataclass(frozen=True, eq=False)
class Access:
    """One load, store or atomic addition, of all programs, iterations and lanes together."""

    kind: Literal["load", "store", "add"]
    buffer: str
    offset: Affine
    mask: Term
    # None for a load.
    value: Term | None
    axes: frozenset[Axis]
    # Who does it: the program ids, then the counters of the loops around it.
    owner: tuple[Affine, ...]
    # How many writes to the buffer come before it in the kernel's text.
    epoch: int
    line: str | None


def term_of(value: Value) -> Term:
    if isinstance(value, Pointer):
        raise Refused("computes with a pointer")
    return value


def changed(value: Value, change: Substitution) -> Value:
    return Pointer(value.buffer, change.integer(value.offset)) if isinstance(value, Pointer) else change(value)


def selected(condition: Term, dtype: torch.dtype, a: Value, b: Value) -> Value:
    if condition is TRUE or condition is FALSE:
        return a if condition is TRUE else b
    if isinstance(a, Term) and isinstance(b, Term):
        return apply("select", dtype, condition, a, b)
    if not (isinstance(a, Pointer) and isinstance(b, Pointer) and a.buffer == b.buffer):
        raise Refused("chooses between pointers into different tensors")
    return Pointer(a.buffer, affine(0, (apply("select", torch.int64, condition, a.offset, b.offset), 1)))
