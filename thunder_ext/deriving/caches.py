"""What a function under `functools.lru_cache` has kept. Only the collector is shown that."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import operator
from collections.abc import Callable
from typing import Any

_WRAPPER = type(functools.cache(int))


def table_of(cached: Any) -> dict[object, object] | None:
    """The cache's own dict, from arguments to results. None if the cache is bounded."""
    if type(cached) is not _WRAPPER or cached.cache_info().maxsize is not None:
        return None
    return next(part for part in _parts_of(cached) if type(part) is dict)


def has_kept_every_call(cached: Any) -> bool:
    """A call that raises is not kept, and runs the function again."""
    counts = cached.cache_info()
    return bool(counts.misses == counts.currsize)


def results_of(cached: Any) -> dict[int, object]:
    """By id. In a bounded cache they lie beside a dict of links."""
    if (table := table_of(cached)) is not None:
        return {id(result): result for result in [*table.values()]}
    parts = _parts_of(cached)
    links = [x for x in parts if type(x) is dict and type(next(iter(x.values()), None)).__name__ == "_lru_list_elem"]
    left = collections.Counter(map(id, parts)) - collections.Counter(id(x) for each in links for x in (each, *each))
    return {id(part): part for part in parts if id(part) in left} if links else {}


def watch_over(cached: Any) -> Callable[[], bool]:
    """Tells that it still has the results that it has now."""
    if (table := table_of(cached)) is not None:
        kept, absent = table.copy(), itertools.repeat(object())
        return lambda: all(map(operator.is_, map(table.get, kept, absent), kept.values()))
    results, contents = results_of(cached), _contents(cached)
    return lambda: (
        not results or are_the_same(_contents(cached), contents) or results.keys() <= results_of(cached).keys()
    )


def are_the_same(now: list[object], before: list[object]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _parts_of(cached: Any) -> list[object]:
    return [x for x in gc.get_referents(cached) if x is not vars(cached) and x is not cached.__wrapped__]


def _contents(cached: Any) -> list[object]:
    """Its results, among other things."""
    parts = gc.get_referents(cached)
    return [*parts, *(value for part in parts if type(part) is dict for value in part.values())]
