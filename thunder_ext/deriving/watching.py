"""Stopping a launcher before a line that it must not run. Many have one on a path that a call does not take."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from .refusal import Refused

# A function's code, and the number of a line in it.
Line = tuple[types.CodeType, int]


class _Reached(BaseException):
    """It has to pass the launcher's own `except Exception`."""


@contextlib.contextmanager
def stopping_at(forbidden: Mapping[Line, str]) -> Iterator[None]:
    """Raises Refused, with the line's objection, before this thread runs one of them."""
    if not forbidden:
        yield
        return
    codes = {id(code) for code, _ in forbidden}
    refusals: list[Refused] = []

    def watch(frame: types.FrameType, event: str, argument: object) -> Any:
        if id(code := frame.f_code) not in codes:
            return None
        if event == "line" and (objection := forbidden.get((code, frame.f_lineno))) is not None:
            refusals.append(Refused(objection, f"{code.co_filename}:{frame.f_lineno}"))
            raise _Reached
        return watch

    before = sys.gettrace()
    sys.settrace(watch)
    try:
        with contextlib.suppress(_Reached):
            yield
        if not refusals and sys.gettrace() is not watch:
            refusals.append(Refused(next(iter(forbidden.values()))))  # It may have come to any of them unseen.
    finally:
        sys.settrace(before)
    if refusals:
        raise refusals[0]
