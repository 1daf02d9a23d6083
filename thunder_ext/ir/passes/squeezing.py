"""Leaving out the dimensions of size one. With those in front, nvFuser makes several kernels of a norm and a rope."""

from __future__ import annotations

from collections.abc import Sequence

from ..terms import Align, Argument, Call, Elementwise, Reduce, Result, Term, align, in_order, rebuilt


def squeezed(outputs: Sequence[Term]) -> list[Term]:
    """Terms with the same elements in the same order. The given ones, unless one has such a dimension in front."""
    is_led_by_one = any(1 in output.shape[:-1] and output.shape[-1] > 1 for output in outputs)
    if not is_led_by_one or not all(map(_can_be_squeezed, in_order(outputs))):
        return [*outputs]
    return rebuilt(outputs, _squeezed)


def _can_be_squeezed(term: Term) -> bool:
    if isinstance(term, (Call, Result)):
        return 1 not in term.shape and not any(operand.dtype for operand in term.operands)
    if isinstance(term, Reduce):
        return any(term.operands[0].shape[dim] > 1 for dim in term.dims)
    return isinstance(term, (Argument, Elementwise, Align))


def _kept(term: Term) -> list[int]:
    return [dim for dim, size in enumerate(term.shape) if size != 1]


def _squeezed(term: Term, operands: tuple[Term, ...]) -> Term:
    if not term.dtype or isinstance(term, Result):
        return term
    kept = _kept(term)
    shape = tuple(term.shape[dim] for dim in kept)

    def places(old: Term, dims: Sequence[int | None]) -> list[int | None]:
        own = _kept(old)
        return [own.index(dim) if dim in own else None for dim in dims]

    if isinstance(term, Argument):
        return term.viewed(shape, [term.layout.strides[dim] for dim in kept])
    if isinstance(term, Align):
        return align(operands[0], places(term.operands[0], [term.dims[dim] for dim in kept]), shape)
    if isinstance(term, Reduce):
        gone = tuple(dim for dim in places(term.operands[0], term.dims) if dim is not None)
        return term.but(shape=shape, operands=operands, dims=gone)
    lifted = (align(new, places(old, kept)) if old.dtype else new for old, new in zip(term.operands, operands))
    return term.but(shape=shape, operands=tuple(lifted))
