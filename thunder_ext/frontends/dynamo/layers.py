"""Finding where to cut a stretch of ops so that its equal layers become equal pieces. Names play no part."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Container, Hashable, Sequence

import torch
from torch.fx import Node

from ...upstream import graphs
from .ops import Amount, Op, Value, examples_in, map_arguments
from .traceable import PRODUCTS, VIEWS, is_view, unpacks

# A shorter stretch compiles quickly as it is.
_WORTH_CUTTING = 100
# In ops that need not be traced: what one more piece costs each call, and what each value that enters a piece does.
_PIECE_COST, _INPUT_COST = 1.0, 0.1
# In ops, and in layers.
_LONG_TAIL, _WORTH_SHARING = 32, 3


def in_layers(run: Sequence[Op]) -> list[Sequence[Op]]:
    """Cut before each copy of the one op that leaves the least to trace. If it can, that is a matrix product."""
    if len(run) < _WORTH_CUTTING:
        return [run]
    numbers: dict[Hashable, int] = {}
    tokens = [numbers.setdefault(_token(op), len(numbers)) for op in run]
    # A fusion ends before a product anyway, so the residual add stays with the next norm.
    products = [index for index, op in enumerate(run) if op.custom is None and op.name in PRODUCTS]
    places = products or [index for index, op in enumerate(run) if op.name not in VIEWS and not unpacks(op)]
    # What follows a place tells a query's projection from a key's.
    copies = collections.defaultdict(list)
    for start, end in itertools.pairwise([*places, len(run)]):
        copies[tuple(tokens[start:end])].append(start)
    # Where the same few ops repeat inside a layer, or make a piece that is too short, only every nth copy is cut at.
    candidates = [cuts[::step] for cuts in copies.values() for step in (1, 2, 3, 4, 8) if len(cuts) > 2 * step]

    def bounds(cuts: list[int]) -> list[tuple[int, int]]:
        return [*itertools.pairwise(sorted({0, *cuts, len(run)}))]

    def cost(cuts: list[int]) -> float:
        distinct = {tuple(tokens[start:end]) for start, end in bounds(cuts)}
        entering = sum(_entering(run[start:end]) for start, end in bounds(cuts)[1:2]) * len(cuts)
        return sum(map(len, distinct)) + _PIECE_COST * len(cuts) + _INPUT_COST * entering

    best = min(candidates, key=cost, default=[])
    return [run[start:end] for start, end in bounds(best if cost(best) < len(run) / 1.5 else [])]


def with_shared_ends(runs: Sequence[Sequence[Op]]) -> list[Sequence[Op]]:
    """Attention makes a model's first run the tail of the later ones, and its last run their head. Cut there, each
    half is traced once."""
    spellings = [_spelling(run) if _is_trained(run) else () for run in runs]
    counts = collections.Counter(filter(None, spellings))
    common, count = (counts.most_common(1) or [((), 0)])[0]
    tail: tuple[Hashable, ...] = ()
    for run, spelling in zip(runs, spellings) if count >= _WORTH_SHARING else ():
        start = next((index for index, op in enumerate(run) if op.custom is None and op.name in PRODUCTS), len(run))
        if spelling != common and len(own := spelling[start:]) >= _LONG_TAIL and common[-len(own) :] == own:
            tail = max(tail, own, key=len)
    if not tail:
        return [*runs]
    head = common[: -len(tail)]
    parts: list[Sequence[Op]] = []
    for run, spelling in zip(runs, spellings):
        if spelling[-len(tail) :] == tail:
            place = len(run) - len(tail)
        elif _spelling(run[: len(head)]) == head and _begins_anew(run[len(head) :]):
            place = len(head)
        else:
            place = 0
        parts += filter(None, (run[:place], run[place:]))
    return parts


def wanted_of_their_equals(runs: Sequence[Sequence[Op]], wanted: Container[Value]) -> list[Node]:
    """The last layer hands on less than the others. If it returns these too, one trace serves them all."""
    equals = collections.defaultdict(list)
    for run in runs:
        if run[0].reason is None:
            equals[_spelling(run)].append(run)
    more: list[Node] = []
    for group in (group for group in equals.values() if len(group) > _WORTH_SHARING):
        results = [frozenset(place for place, op in enumerate(run) if op.node in wanted) for run in group]
        ((usual, _),) = collections.Counter(results).most_common(1)
        for run, own in zip(group, results):
            unwanted = [run[place] for place in usual - own]
            if own and own < usual and all(map(_makes_a_tensor, unwanted)):
                more += [op.node for op in unwanted]
    return more


def _spelling(run: Sequence[Op]) -> tuple[Hashable, ...]:
    return tuple((op.func, op.source) for op in run)


def _begins_anew(ops: Sequence[Op]) -> bool:
    """Whether no fusion would reach into them from before."""
    first = next((op for op in ops if op.custom is not None or op.name not in VIEWS), None)
    return first is None or (first.custom is None and first.name in PRODUCTS)


def _makes_a_tensor(op: Op) -> bool:
    return isinstance(op.example, torch.Tensor) and not is_view(op)


def _is_trained(run: Sequence[Op]) -> bool:
    """Without a gradient, tracing twice costs less than one more piece in each call."""
    return len(run) >= _LONG_TAIL and any(x.requires_grad for x in examples_in(run[-1].node))


def _token(op: Op) -> Hashable:
    constants = map_arguments(lambda leaf: None if isinstance(leaf, (Node, Amount)) else leaf, (op.args, op.kwargs))
    shapes = [[size if isinstance(size, int) else None for size in x.shape] for x in examples_in(op.node)]
    return op.custom or op.func, op.modes, repr((constants, shapes))


def _entering(ops: Sequence[Op]) -> int:
    made = {op.node for op in ops}
    read = {value for op in ops for value in op.reads if isinstance(value, Node) and value not in made}
    return sum(not graphs.stays_in_place(node) for node in read)
