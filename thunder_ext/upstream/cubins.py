"""Getting at the machine code that nvFuser compiles. It hands that only to its kernel database, a folder of files."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import replacing

OPTION = "kernel_db"
# The database knows a kernel by its text, which does not say whether its indices have 32 bits or 64. These have 32.
MOST_ELEMENTS = 2**30

_lock = threading.RLock()


@dataclass(frozen=True)
class Cubin:
    name: str
    options: str
    source: str
    code: bytes


@functools.cache
def _home() -> tempfile.TemporaryDirectory[str]:
    """This process's alone. In the shared folder that nvFuser would take, any user could leave code."""
    return tempfile.TemporaryDirectory(prefix="thunder_ext-")


def _folder() -> Path:
    return Path(_home().name, "nvfuser_kernel_db")


def _rows() -> list[list[str]]:
    index = _folder() / "db.csv"
    return [line.split(",") for line in index.read_text().splitlines()[1:]] if index.exists() else []


def _cubin(row: Sequence[str]) -> Cubin:
    return Cubin(row[0], ",".join(row[1:-2]), (_folder() / row[-2]).read_text(), (_folder() / row[-1]).read_bytes())


@contextlib.contextmanager
def collecting() -> Iterator[list[Cubin]]:
    """Around a compilation with `OPTION`. Afterwards the list has the kernels whose text was new to this process."""
    found: list[Cubin] = []
    with _lock:
        known = len(_rows())
        # nvFuser reads this once, when it first opens the database.
        is_open = _folder().exists()
        with contextlib.nullcontext() if is_open else replacing.environment_variable("TMPDIR", _home().name):
            yield found
        found += map(_cubin, _rows()[known:])


def compiled_before(name: str) -> list[Cubin]:
    with _lock:
        return [_cubin(row) for row in _rows() if row[0] == name]
