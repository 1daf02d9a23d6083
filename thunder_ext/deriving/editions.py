"""One scan of an op's code for each state that the code has been found in."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from . import caches
from .scanning import Scan, scan
from .snapshots import Snapshot

# Each costs a compilation. This leaves room under Dynamo's recompile limit.
_MOST_STATES = 4
_UNSTEADY = "reads Python state that keeps changing"
_numbers = itertools.count()


@dataclass(frozen=True)
class Edition:
    number: int
    forward: Scan
    backward: Scan

    def holds(self) -> bool:
        return self.forward.snapshot.holds() and self.backward.snapshot.holds()


class Editions:
    def __init__(self, forward: object, backward: object) -> None:
        self._functions = forward, backward
        self._known: list[Edition] = []
        self._made = 0
        # A cached function's name, whether it still has what a backward made it cache too early, and what it has read.
        self._filled_early: list[tuple[str, Callable[[], bool], Snapshot]] = []

    def now(self) -> Edition:
        """Dynamo's guards call this."""
        for edition in self._known:
            if edition.holds():
                return edition
        self._made += 1
        if self._made > _MOST_STATES or not (edition := self.scanned()).holds():
            return self.give_up(_UNSTEADY)
        self._known = [edition, *self._known[: _MOST_STATES - 1]]
        return edition

    def scanned(self) -> Edition:
        return Edition(next(_numbers), *map(scan, self._functions))

    def give_up(self, objection: str) -> Edition:
        """The op runs as it is from now on, so it has nothing to guard."""
        refused = Scan(launches=True, objection=objection)
        self._known = [edition := Edition(next(_numbers), refused, refused)]
        return edition

    @contextlib.contextmanager
    def ahead_of_time(self, backward: Scan) -> Iterator[None]:
        """Around a run of the backward before it is due."""
        before = [(cached, cached.cache_info().misses) for cached in backward.snapshot.all_caches()]
        yield
        for cached, misses in before:
            if cached.cache_info().misses > misses:
                self._filled_early.append(
                    (cached.__name__, caches.watch_over(cached), scan(cached.__wrapped__).snapshot)
                )

    def stale_caches(self) -> list[str]:
        """Once a backward is due: the functions that have cached what they would not compute now."""
        filled, self._filled_early = self._filled_early, []
        return [name for name, still_has, state in filled if still_has() and not state.holds()]

    def begin_again(self) -> None:
        """For another compiled function, under which the state may be steady."""
        self._made = 0
        self._known = [edition for edition in self._known if edition.forward.objection != _UNSTEADY]


# Shared, since one guard serves all compilations of an op.
editions_of = functools.cache(Editions)
