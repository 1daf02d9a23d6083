"""Python drops a Ctrl-C that arrives in a finalizer, and Dynamo one that arrives while it tries its new guards."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def never_dropped() -> Iterator[None]:
    """What the handler of Ctrl-C raises inside is raised at the end, whatever has become of it."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    raised: list[BaseException] = []

    def noting(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as interrupt:
            raised.append(interrupt)
            raise

    try:
        signal.signal(signal.SIGINT, noting)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is noting:
            signal.signal(signal.SIGINT, handler)
        if raised:
            raise raised.pop()
