"""The line that a long compilation shows on a terminal."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from . import collector, interrupts

if TYPE_CHECKING:
    from rich.text import Text

# Work is shown once it has gone on for so long, and a pause as long ends it.
_PATIENCE_SECONDS = 1.0

_lock = threading.Lock()
_steps: list[str] = []
_cleanup = contextlib.ExitStack()
_began = _ended = -_PATIENCE_SECONDS


def _line() -> Text:
    from rich.text import Text

    seconds, doing = time.monotonic() - _began, _steps[-1:]
    if seconds < _PATIENCE_SECONDS or not doing:
        return Text()
    # A control character in an op's name would be a command to the terminal.
    words = "".join(filter(str.isprintable, doing[0]))
    return Text(f"thunder_ext, {seconds:.0f} s: {words}", "dim", no_wrap=True, overflow="ellipsis")


def _begin() -> None:
    global _began
    if time.monotonic() - _ended > _PATIENCE_SECONDS:
        _began = time.monotonic()
    _cleanup.enter_context(collector.paused())
    if sys.stderr is not None and sys.stderr.isatty():
        # Only a terminal pays for importing them.
        from rich.console import Console
        from rich.live import Live

        console = Console(stderr=True)
        _cleanup.enter_context(Live(console=console, get_renderable=_line, transient=True, redirect_stdout=False))


@contextlib.contextmanager
def compiling(doing: str) -> Iterator[None]:
    """Around one step of a compilation. Steps may be nested, and the innermost is shown."""
    global _ended
    with interrupts.never_dropped():
        try:
            with _lock:
                _steps.append(doing)
                if len(_steps) == 1:
                    _begin()
            yield
        finally:
            with _lock:
                _steps.remove(doing)
                if not _steps:
                    _cleanup.close()
                    _ended = time.monotonic()
