"""A definition as terms that say how dimensions correspond, so that it can be rearranged and defined anew."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..lowering.graph import ELEMENTWISE, Graph, Node, Value
from ..ops.layout import Layout
from ..upstream.proxies import leaves


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor, or with no dtype a scalar. What `detail` holds depends on `kind`:

    input        its position among the region's arguments, and its layout from that argument's start
    elementwise  the recorded node; all tensor operands have the result's rank
    align        for each dimension, the operand's dimension or None: broadcasts, squeezes, permutations
    reduce       the op's name, and the operand's dimensions that go
    reshape      nothing
    slice        the dimension, and the start
    lookup       the dimension in which the first operand is indexed by the second
    call         the recorded node, of any other op
    result       its position among the results of the call that is its operand
    """

    kind: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    operands: tuple[Term, ...] = ()
    detail: Any = None

    def but(self, **changes: Any) -> Term:
        return dataclasses.replace(self, **changes)

    @property
    def is_thin_slice(self) -> bool:
        """nvFuser fails on a slice of length one that is broadcast in the same kernel."""
        return self.kind == "slice" and self.shape[self.detail[0]] == 1

    def sources(self, dim: int) -> list[int | None] | None:
        """For each operand, the dimension that runs along `dim`. None if the op does not act alike at each index."""
        if self.kind == "elementwise":
            found: list[int | None] = [dim if operand.dtype else None for operand in self.operands]
        elif self.kind == "align":
            found = [self.detail[dim]]
        elif self.kind == "reduce":
            found = [[d for d in range(len(self.operands[0].shape)) if d not in self.detail[1]][dim]]
        elif self.kind == "slice" and dim != self.detail[0]:
            found = [dim]
        elif self.kind == "lookup" and dim != self.detail:
            found = [dim, None]
        else:
            return [] if self.kind == "input" else None
        return [d if d is not None and op.shape[d] == self.shape[dim] else None for d, op in zip(found, self.operands)]


def align(operand: Term, dims: Sequence[int | None], shape: Sequence[int] | None = None) -> Term:
    sizes = tuple(1 if d is None else operand.shape[d] for d in dims) if shape is None else tuple(shape)
    if list(dims) == list(range(len(operand.shape))) and sizes == operand.shape:
        return operand
    return Term("align", sizes, operand.dtype, (operand,), tuple(dims))


def reshape(operand: Term, shape: tuple[int, ...]) -> Term:
    if operand.kind == "reshape":
        operand = operand.operands[0]
    if [size for size in operand.shape if size != 1] != [size for size in shape if size != 1]:
        return Term("reshape", shape, operand.dtype, (operand,))
    kept = (dim for dim, size in enumerate(operand.shape) if size != 1)
    return operand if shape == operand.shape else align(operand, [None if size == 1 else next(kept) for size in shape])


def in_order(outputs: Sequence[Term], stop: Callable[[Term], bool] = lambda term: False) -> list[Term]:
    """Every term that the outputs need, each after its operands. Those of a term to `stop` at are left out."""
    done: dict[Term, None] = {}
    stack = [(term, False) for term in reversed(outputs)]
    while stack:
        term, expanded = stack.pop()
        if expanded or stop(term):
            done[term] = None
        elif term not in done:
            stack += [(term, True), *((operand, False) for operand in reversed(term.operands))]
    return list(done)


def rebuilt(outputs: Sequence[Term], rule: Callable[[Term, tuple[Term, ...]], Term]) -> list[Term]:
    """The outputs after each term, from the inputs on, is replaced by `rule(term, its new operands)`."""
    new: dict[Term, Term] = {}
    for term in in_order(outputs):
        new[term] = rule(term, tuple(new[operand] for operand in term.operands))
    return [new[output] for output in outputs]


def from_graph(graph: Graph, args: Sequence[Any]) -> list[Term]:
    terms: dict[Value, Term] = {}
    for position, (value, arg) in enumerate(zip(graph.inputs, args)):
        layout = Layout(value.shape, arg.stride()) if value.dtype else None
        terms[value] = Term("input", value.shape, value.dtype, (), (position, layout))
    for node in graph.needed():
        operands = tuple(terms[value] for value in node.operands)
        results = list(leaves(node.results))
        if len(results) == 1 and results[0].dtype and (term := _known(node, results[0], operands)) is not None:
            terms[results[0]] = term
            continue
        call = Term("call", (), None, operands, node)
        terms.update((value, Term("result", value.shape, value.dtype, (call,), i)) for i, value in enumerate(results))
    return [terms[value] for value in graph.outputs]


def _known(node: Node, result: Value, operands: tuple[Term, ...]) -> Term | None:
    shape, rank = result.shape, len(result.shape)
    rest = [*node.args[1:], *node.kwargs.values()]
    if node.op in ELEMENTWISE or node.op == "set":
        lifted = (align(t, [*[None] * (rank - len(t.shape)), *range(len(t.shape))]) if t.dtype else t for t in operands)
        return Term("elementwise", shape, result.dtype, tuple(lifted), node)
    # Keywords come in any order, so beyond the last argument they leave the call as it was made.
    if not node.args or len(node.kwargs) > 1 or node.args[:1] != tuple(node.operands[:1]):
        return None
    if node.op == "index_select":
        return Term("lookup", shape, result.dtype, operands, rest[1] % rank)
    if len(operands) != 1 or not operands[0].dtype:
        return None
    (operand,) = operands
    if node.op in ("reshape", "broadcast", "squeeze") and node.operands[0].numel == result.numel:
        return reshape(operand, shape)
    if node.op in ("broadcast_in_dim", "expand"):
        placed = list(rest[1] if node.op == "broadcast_in_dim" else range(rank))
        return align(operand, [placed.index(dim) if dim in placed else None for dim in range(rank)], shape)
    if node.op == "permute":
        return align(operand, [dim % rank for dim in rest[0]])
    if (
        node.op in ("sum", "max", "min")
        and len(rest) == 1
        and isinstance(rest[0], (list, tuple))
        and rest[0]
        and operand.shape
    ):
        gone = tuple(sorted(dim % len(operand.shape) for dim in rest[0]))
        if operand.dtype == result.dtype and all(operand.shape[dim] == 1 for dim in gone):
            return reshape(operand, shape)
        return Term("reduce", shape, result.dtype, operands, (node.op, gone))
    if node.op == "slice" and not node.kwargs and all(step == 1 for step in (rest[2] if rest[2:] and rest[2] else ())):
        for dim, start in enumerate(rest[0]):
            if shape[dim] != operand.shape[dim]:
                narrowed = (*operand.shape[:dim], shape[dim], *operand.shape[dim + 1 :])
                first = slice(start, None).indices(operand.shape[dim])[0]
                operand = Term("slice", narrowed, operand.dtype, (operand,), (dim, first))
        return operand
    return None


def emit(outputs: Sequence[Term], fd: Any, inputs: dict[Term, Any]) -> list[Any]:
    """Add the terms to a definition, given the nvFuser value of each input."""
    values = dict(inputs)
    for term in in_order(outputs):
        if term not in values:
            values[term] = _emit(term, [values[operand] for operand in term.operands], fd)
    return [values[output] for output in outputs]


def _emit(term: Term, operands: list[Any], fd: Any) -> Any:
    if term.kind in ("elementwise", "call"):
        return term.detail.add_to(fd, operands)
    if term.kind == "result":
        return list(leaves(operands[0]))[term.detail]
    if term.kind == "lookup":
        return fd.ops.index_select(*operands, term.detail)
    (operand,) = operands
    if term.kind == "reduce":
        return getattr(fd.ops, term.detail[0])(operand, list(term.detail[1]))
    if term.kind == "reshape":
        return fd.ops.reshape(operand, list(term.shape))
    if term.kind == "slice":
        starts = [term.detail[1] if dim == term.detail[0] else 0 for dim in range(len(term.shape))]
        sliced = fd.ops.slice(operand, starts, [start + size for start, size in zip(starts, term.shape)])
        return fd.ops.segment_set(sliced) if term.is_thin_slice else sliced
    if dropped := [dim for dim in range(len(term.operands[0].shape)) if dim not in term.detail]:
        operand = fd.ops.squeeze(operand, dropped)
    kept = [source for source in term.detail if source is not None]
    if kept != sorted(kept):
        operand = fd.ops.permute(operand, [sorted(kept).index(source) for source in kept])
    placed = [dim for dim, source in enumerate(term.detail) if source is not None]
    is_complete = len(placed) == len(term.shape) and term.shape == tuple(term.operands[0].shape[d] for d in term.detail)
    return operand if is_complete else fd.ops.broadcast_in_dim(operand, list(term.shape), placed)
