"""Running a list of passes. At debug level the logger `thunder_ext.passes` shows what each has made."""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Callable, Iterable
from typing import TypeVar

_log = logging.getLogger("thunder_ext.passes")
T = TypeVar("T")
Pass = TypeVar("Pass", bound=Callable[..., object])


def listed(package: str, *passes: Pass | str) -> tuple[Pass, ...]:
    """A pass may be given as "module:function" in `package`, and then needs no import beside its place in the list."""
    return tuple(pkgutil.resolve_name(f"{package}.{run}") if isinstance(run, str) else run for run in passes)


def run_passes(passes: Iterable[Callable[[T], T]], subject: T, show: Callable[[T], str]) -> T:
    for run in passes:
        subject = run(subject)
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("After %s:\n%s", run.__name__, show(subject))
    return subject
