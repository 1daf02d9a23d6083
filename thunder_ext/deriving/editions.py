"""One scan of an op's code for each state that the code has been found in."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

from .scanning import Scan, scan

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

    def begin_again(self) -> None:
        """For another compiled function, under which the state may be steady."""
        self._made = 0
        self._known = [edition for edition in self._known if edition.forward.objection != _UNSTEADY]


# Shared, since one guard serves all compilations of an op.
editions_of = functools.cache(Editions)
