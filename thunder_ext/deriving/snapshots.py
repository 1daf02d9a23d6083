"""The Python state that a launcher can read from outside its arguments, and whether that is still the same."""

from __future__ import annotations

import collections
import enum
import functools
import inspect
import itertools
import numbers
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from ..upstream import triton
from . import caches
from .refusal import Refused

Read = Callable[[], object]

MISSING = object()
_MOST_PLACES = 1000
_FOREIGN = frozenset({*sys.stdlib_module_names, "torch", "triton", "numpy", "packaging", "thunder", "thunder_ext"})
# The abstract class comes last: it is slow to check, and guards check at each call.
_PLAIN = (str, int, float, type(None), bytes, range, torch.dtype, torch.device, torch.Size, numbers.Number)
_PLAIN_CONTAINERS = (dict, list, tuple, set, frozenset)
_CHANGEABLE = (dict, list, set, collections.deque)
_CONTAINERS = (*_CHANGEABLE, tuple, frozenset, types.MappingProxyType)
# Libraries whose objects hold nothing that a launcher's result could follow.
_INERT = frozenset("abc contextlib enum logging packaging re torch triton types typing".split())  # noqa: SIM905
_TRANSPARENT = (object, types.SimpleNamespace, collections.OrderedDict, collections.defaultdict, *_CONTAINERS)


class Unguardable(Exception):
    """The message is a noun phrase."""


def is_foreign(module: object) -> bool:
    """For a module's name: whether no launcher is written there."""
    return str(module).partition(".")[0] in _FOREIGN


def is_plain(value: Any) -> bool:
    """Whether its `repr` says all about it."""
    if type(value) in _PLAIN_CONTAINERS:
        return all(map(is_plain, _members(value)))
    return issubclass(type(value), _PLAIN)


def is_changeable(value: object) -> bool:
    return issubclass(type(value), _CHANGEABLE)


def _summary(value: Any) -> str | None:
    """None for what is known by its identity. A launcher that uses an outside tensor's data is refused elsewhere."""
    if issubclass(type(value), torch.Tensor):
        return repr((value.shape, value.layout is torch.strided and value.stride(), value.dtype, value.device))
    return repr(value) if is_plain(value) else None


def _members(container: Any) -> list[object]:
    return [*container, *container.values()] if type(container) is dict else [*container]


def _views_of(plain: Any) -> Iterator[Collection[object]]:
    """What follows each container in it that can be changed."""
    if type(plain) in _PLAIN_CONTAINERS:
        if is_changeable(plain):
            yield from (plain, plain.values()) if type(plain) is dict else (plain,)
        for member in _members(plain):
            yield from _views_of(member)


def _watch_over(plain: object) -> Callable[[], bool] | None:
    """Tells that it holds the very same objects, much sooner than a summary would. None if it always does."""
    views = [*_views_of(plain)]
    lengths, members = [*map(len, views)], [*itertools.chain(*views)]

    def is_untouched() -> bool:
        return [*map(len, views)] == lengths and caches.are_the_same([*itertools.chain(*views)], members)

    return is_untouched if views else None


class Snapshot:
    def __init__(self) -> None:
        # By place: how to read it, an object that needs no summary while it is there and untouched, and that.
        self._places: dict[object, tuple[Read, object, Callable[[], bool] | None, str | None]] = {}
        self._entered: dict[int, object] = {}
        # Of the attributes that hold a container which can be changed.
        self.container_names: set[str] = set()
        self.has_instances = False
        # Functions under `functools.lru_cache`.
        self.caches: list[Any] = []
        # What is read only inside those whose cache is unbounded. It does not matter while each call finds its result.
        self.of_cached_code: Snapshot | None = None
        self.cached_code_may_run = False
        self._has_used_its_caches = False

    def holds(self) -> bool:
        for read, value, is_untouched, summary in [*self._places.values()]:
            if (now := read()) is value and (is_untouched is None or is_untouched()):
                continue
            if summary is None or _summary(now) != summary:
                return False
        if self.of_cached_code is None or (self._has_used_its_caches and not self.cached_code_may_run):
            return True
        return self.of_cached_code.holds()

    def all_caches(self) -> list[Any]:
        return self.caches + ([] if self.of_cached_code is None else self.of_cached_code.all_caches())

    def note(self, key: object, read: Read) -> Any:
        """Returns what it reads."""
        summary = _summary(value := read())
        kept = object() if issubclass(type(value), torch.Tensor) else value
        self._places[key] = read, kept, None if summary is None else _watch_over(kept), summary
        return value

    def note_all_in(self, root: object) -> list[object]:
        """Everything that can be got from it. Returns the objects, or notes nothing and raises Unguardable."""
        before, met, waiting = (dict(self._places), dict(self._entered)), [], [root]
        try:
            while waiting:
                if id(value := waiting.pop()) not in self._entered and _summary(value) is None:
                    self._entered[id(value)] = value
                    met.append(value)
                    waiting += self._parts_of(value)
                if len(self._places) > _MOST_PLACES:
                    raise Unguardable(f"more than {_MOST_PLACES} values")
        except Unguardable:
            self._places, self._entered = before
            raise
        return met

    def note_cached_results(self) -> None:
        """After a run, which may have made them. Raises Refused."""
        for cached in self.caches:
            results = caches.results_of(cached)
            self.note((id(cached), "results"), caches.watch_over(cached))
            if (table := caches.table_of(cached)) is not None:
                # An object may be a new key at each call, and as a result it may bring code along.
                self.cached_code_may_run |= not (is_plain(table) and caches.has_kept_every_call(cached))
            try:
                for number in results:
                    self.note_all_in(self.note((number, "result"), functools.partial(results.get, number)))
            except Unguardable as error:
                raise Refused(f"keeps {error} in the cache of `{cached.__name__}`, which cannot be guarded") from None
        self._has_used_its_caches = all(caches.table_of(cached) != {} for cached in self.caches)
        if self.of_cached_code is not None:
            self.of_cached_code.note_cached_results()

    def _parts_of(self, value: Any) -> Iterator[object]:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            if not is_foreign(value.__name__):
                raise Unguardable(f"the module `{value.__name__}` as a whole")
        elif issubclass(kind, type):
            for base in _own_classes(value):
                yield from self._attributes(base, [name for name in vars(base) if _may_matter(base, name)])
        elif triton.is_kernel(value):
            yield from triton.heuristics_of(value)
        elif kind is types.FunctionType:
            yield from self._attributes(value, [name for name in vars(value) if not name.startswith("__")])
        elif kind is functools.partial:
            yield from (value.func, self.note((id(value), "given"), lambda: value.keywords), value.args)
        elif kind in (types.MethodType, types.BuiltinFunctionType):
            yield from (value.__self__, getattr(value, "__func__", None))
        elif kind in (staticmethod, classmethod, property, functools.cached_property):
            yield from (getattr(value, name, None) for name in ("__func__", "fget", "func"))
        elif not _is_inert(value):
            yield from self._parts_of_instance(value)

    def _parts_of_instance(self, value: Any) -> Iterator[object]:
        kind = type(value)
        if opaque := [base for base in kind.__mro__ if is_foreign(base.__module__) and not _hides_nothing(base)]:
            raise Unguardable(f"an object of type `{opaque[0].__name__}`")
        if issubclass(kind, _CONTAINERS):
            for position in range(self.note((id(value), "count"), value.__len__)):
                yield self.note((id(value), position), functools.partial(_item, value, position))
                if issubclass(kind, (dict, types.MappingProxyType)):
                    key = _item(value, position)
                    yield self.note((id(value), position, "value"), functools.partial(value.get, key, MISSING))
        names = [name for base in _own_classes(kind) for name, x in vars(base).items() if inspect.ismemberdescriptor(x)]
        if hasattr(value, "__dict__"):
            names += self.note((id(value), "names"), lambda: tuple(vars(value)))
        self.has_instances |= bool(names or _own_classes(kind))
        yield from self._attributes(value, names)
        yield kind

    def _attributes(self, owner: object, names: list[str]) -> Iterator[object]:
        stored = getattr(owner, "__dict__", {})
        for name in names:
            get = stored.get if name in stored else functools.partial(getattr, owner)
            value = self.note((id(owner), "attribute", name), functools.partial(get, name, MISSING))
            if is_changeable(value):
                self.container_names.add(name)
            yield value


def _item(container: Any, position: int) -> object:
    """Of a mapping, the key."""
    items = container if isinstance(container, (list, tuple)) else list(container)
    return items[position] if position < len(items) else MISSING


def _own_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not is_foreign(base.__module__)]


def _may_matter(kind: type, name: str) -> bool:
    """Not what Python, `enum`, `abc` or `dataclasses` have put into a class."""
    if not (name.startswith("_") and name.endswith("_")):
        return not name.startswith("_abc_")
    code = getattr(vars(kind)[name], "__code__", None)
    return code is not None and not code.co_filename.startswith("<string")


def _hides_nothing(base: type) -> bool:
    is_a_mixin = base.__module__ in ("abc", "collections.abc", "typing") or base.__name__ == "_AttributeHolder"
    return base in _TRANSPARENT or is_a_mixin or (base.__module__, base.__name__) == ("argparse", "Namespace")


def _is_inert(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, enum.Enum) or kind is object:
        return True
    if not is_foreign(kind.__module__) or issubclass(kind, (*_TRANSPARENT[1:], torch.nn.Module, torch.Generator)):
        return False
    return kind.__module__.partition(".")[0] in _INERT or hasattr(kind, "__get__") or hasattr(kind, "acquire")
