"""Showing equal layers once."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .model import Account, CallReport, InputReport, OpReport, RegionReport

T = TypeVar("T")
# One op, and then its equals in the other layers.
Twins = list[OpReport]

_INDEX = re.compile(r"(?<=[.\[])\d+\b|^\d+\b")
# Folding fewer ops than this away costs the reader more than it saves.
_WORTHWHILE = 4


@dataclass(frozen=True)
class Fold:
    """Ops that come `count` times in a row."""

    count: int
    label: str
    items: list[Twins | Fold]


class Folded:
    """An account in groups of equals. The first of a group stands for the rest."""

    def __init__(self, account: Account, *, fold: bool = True) -> None:
        self._account = account
        verdicts = defaultdict(list)
        for call in account.calls:
            verdicts[call.op_id].append((call.reason, call.backward, call.backward_reason))
        numbers: dict[Hashable, int] = {}
        keys = [(op.name, op.source, pattern(op.module), op.results, tuple(verdicts[op.id])) for op in account.ops]
        self._kinds = [numbers.setdefault(key, len(numbers)) for key in keys]
        single: list[Twins] = [[op] for op in account.ops]
        self.items: Sequence[Twins | Fold] = self._fold(single) if fold else single
        # For each op's id, that of the op which stands for it.
        self.first = {op.id: twins[0].id for twins in rows(self.items) for op in twins}
        self.calls = _grouped(account.calls, self._call_key if fold else id)
        self.inputs = _grouped(account.inputs, self._input_key if fold else id)
        self.regions = self._regions(account.regions, fold)
        self.backward_regions = self._regions(account.backward_regions, fold)

    def _fold(self, columns: list[Twins]) -> list[Twins | Fold]:
        kinds = [self._kinds[twins[0].id] for twins in columns]
        items: list[Twins | Fold] = []
        start = 0
        while start < len(columns):
            period, count = _longest_repeat(kinds, start)
            end = start + period * count
            if period * (count - 1) < _WORTHWHILE:
                items.append(columns[start])
                start += 1
                continue
            merged = [[op for twins in columns[start + i : end : period] for op in twins] for i in range(period)]
            items.append(Fold(count, common_module(merged), self._fold(merged)))
            start = end
        return items

    def _call_key(self, call: CallReport) -> Hashable:
        return call.full_name, call.source, pattern(call.module), call.reason, call.backward, call.backward_reason

    def _input_key(self, given: InputReport) -> Hashable:
        readers = frozenset(self.first[index] for index in given.readers)
        return pattern(given.name), given.kind, given.type, given.used, readers

    def _regions(self, regions: Sequence[RegionReport], fold: bool) -> list[list[RegionReport]]:
        def key(region: RegionReport) -> Hashable:
            held = frozenset(self.first[index] for index in region.op_ids)
            types = [sorted(value.type for value in values) for values in (region.inputs, region.outputs)]
            facts = region.bytes_saved, region.kernel_count, region.choice, region.failure
            return held, repr(types), facts, re.sub(r"(#|nvFusion)\d+", "", region.ended_by)

        # The table of ops names the first layer's regions, and in the backward those come last.
        return [sorted(group, key=lambda region: region.op_ids) for group in _grouped(regions, key if fold else id)]


def rows(items: Sequence[Twins | Fold]) -> Iterator[Twins]:
    for item in items:
        yield from rows(item.items) if isinstance(item, Fold) else [item]


def pattern(name: str | None) -> str:
    """`layers.3.mlp` as `layers.*.mlp`."""
    return _INDEX.sub("*", name or "")


def joined(names: Iterable[str | None]) -> str:
    """Names of one pattern as one: `layers.{0..31}.mlp`."""
    given = [name or "" for name in names]
    columns = iter(zip(*(map(int, _INDEX.findall(name)) for name in given if pattern(name) == pattern(given[0]))))
    return _INDEX.sub(lambda _: _ranges(sorted(set(next(columns)))), given[0])


def _ranges(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    strides = {after - before for before, after in itertools.pairwise(numbers)}
    if len(numbers) > 3 and len(strides) == 1 and strides != {1}:
        return f"{{{numbers[0]},{numbers[1]}..{numbers[-1]}}}"
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return "{" + ",".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) + "}"


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _longest_repeat(kinds: list[int], start: int) -> tuple[int, int]:
    """The length and count of the stretch at `start` whose repeats cover the most."""
    best, position = (1, 1), start
    while True:
        try:
            position = kinds.index(kinds[start], position + 1, start + (len(kinds) - start) // 2 + 1)
        except ValueError:
            return best
        period, count = position - start, 1
        # Comparing the last op first rules out most candidates at no cost.
        if kinds[position - 1] == kinds[position + period - 1]:
            stretch = kinds[start:position]
            while kinds[start + count * period : start + (count + 1) * period] == stretch:
                count += 1
        if count > 1 and period * count > best[0] * best[1]:
            best = period, count


def common_module(columns: list[Twins]) -> str:
    """The innermost module that holds all of the ops that are in one."""
    modules = [op.module.split(".") for twins in columns for op in twins if op.module]
    shared = itertools.takewhile(lambda parts: len({*map(pattern, parts)}) == 1, zip(*modules))
    depth = len(list(shared))
    return joined(".".join(parts[:depth]) for parts in modules) if depth else ""
