"""Running a list of passes. At debug level the logger `thunder_ext.passes` shows what each has made."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

_log = logging.getLogger("thunder_ext.passes")
T = TypeVar("T")


def run_passes(passes: Iterable[Callable[[T], T]], subject: T, show: Callable[[T], str]) -> T:
    for run in passes:
        subject = run(subject)
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("After %s:\n%s", run.__name__, show(subject))
    return subject
