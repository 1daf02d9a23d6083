"""What comparing an op with its original has shown so far."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field

from ..errors import FallbackWarning
from ..reasons import Reason

Sizes = tuple[int, ...]


@dataclass
class Ledger:
    # By a call's signature and the inputs whose gradients differ; with none, its results do.
    mismatches: dict[tuple[Hashable, tuple[int, ...]], Reason] = field(default_factory=dict)
    # The tensor inputs that it writes without declaring so.
    overwrites: set[int] = field(default_factory=set)
    has_constant_results: bool = False
    _compared: dict[Hashable, list[Sizes]] = field(default_factory=dict)
    _doubts: dict[Hashable, str | None] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    def is_new(self, subject: Hashable, sizes: Sizes) -> bool:
        """Of sizes that vary, the first two are compared, and one between each two powers of two."""
        seen = self._compared.get(subject, [])
        return sizes not in seen and (len(seen) < 2 or _magnitudes(sizes) not in map(_magnitudes, seen))

    def note(self, subject: Hashable, sizes: Sizes, doubt: str | None) -> None:
        self._compared.setdefault(subject, []).append(sizes)
        self._doubts[subject] = doubt

    def doubt_about(self, subject: Hashable) -> str | None:
        return self._doubts[subject]

    def warn_once(self, call: str, reason: Reason, *, is_backward: bool = False) -> None:
        if call not in self._warned:
            self._warned.add(call)
            what = "original backward" if is_backward else "original"
            warnings.warn(f"The {what} of {call} runs, because {reason}. {reason.remedy}", FallbackWarning, 2)


def _magnitudes(sizes: Sizes) -> Sizes:
    return tuple(size.bit_length() for size in sizes)
