"""Who makes, reads and writes what in a list of ops, for the passes that rewrite one."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from ...reasons import Reason
from ...upstream import graphs
from .ops import Listing, Op, examples_in, storages_in
from .schedule import values_in
from .traceable import NOT_FUSIBLE


class Wiring:
    def __init__(self, ops: Sequence[Op], listing: Listing) -> None:
        self._ops, self._listing = ops, listing
        self._places = {op.node: place for place, op in enumerate(ops)}
        self._readers = collections.Counter(value for op in ops for value in op.reads)
        self._readers.update(values_in(listing.outputs))
        self._last_writes = {storage: place for place, op in enumerate(ops) for storage in op.may_write}

    @functools.cached_property
    def _given(self) -> frozenset[int]:
        return storages_in(self._listing.inputs)

    def builtin(self, value: object) -> Op | None:
        """The built-in op that makes it."""
        op = self._ops[self._places[value]] if isinstance(value, Node) and value in self._places else None
        return op if op is not None and op.custom is None and not op.destinations else None

    def has_one_reader(self, node: Node) -> bool:
        return self._readers[node] == 1

    def is_written(self, tree: object, after: Op, before: Op | None = None) -> bool:
        """Whether the memory of these nodes may be."""
        storages, start = storages_in(tree), self._places[after.node]
        if before is None:
            return any(self._last_writes.get(storage, -1) > start for storage in storages)
        return any(op.may_write & storages for op in self._ops[start : self._places[before.node]])

    def is_the_callers(self, node: Node) -> bool:
        """Whether its memory is that of one of the graph's inputs."""
        return not storages_in(node).isdisjoint(self._given)


def is_plain_call(op: Op, func: Callable[..., object]) -> bool:
    """Whether it calls this built-in, which is never traced, on ordinary tensors and under no transform."""
    examples = examples_in([op.node, *op.reads]) if op.func is func and op.reason == NOT_FUSIBLE else ()
    return bool(examples) and all(graphs.is_plain(x) and not graphs.data_symbols(x) for x in examples)


def arguments_of(op: Op, names: Sequence[str]) -> dict[str, Any]:
    return {**dict(zip(names, op.args)), **op.kwargs}


def left_out(op: Op, reason: Reason) -> Op:
    """It stays in the report, and does nothing."""
    return dataclasses.replace(op, call=_nothing, args=(), kwargs={}, reason=reason)


def _nothing() -> None:
    pass


def replaced(ops: Sequence[Op], replacements: dict[Op, list[Op]]) -> list[Op]:
    return [new for op in ops for new in replacements.get(op, [op])]
