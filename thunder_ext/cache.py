"""What compiling has made, kept on disk. An entry is one file, replaced whole, so processes cannot mix writes."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import stat
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .config import cache_directory, cache_limit

FORMAT = 1

# By folder, how many bytes may be written before its size is looked at again.
_room: dict[Path, int] = {}


def directory() -> Path:
    return cache_directory() / "kernels"


@functools.cache
def own_source() -> str:
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _name(key: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps([FORMAT, own_source(), key], sort_keys=True).encode()).hexdigest()


def _header(name: str, body: bytes) -> bytes:
    return f"thunder_ext kernel cache {FORMAT} {name} {hashlib.sha256(body).hexdigest()}".encode()


def load(key: Mapping[str, object]) -> Any:
    """None if there is no entry, or it is damaged, or another user could have written it. Kernels are code."""
    name = _name(key)
    try:
        # Opening a pipe would wait for ever.
        with open(os.open(directory() / name, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & 0o022 or not stat.S_ISREG(status.st_mode):
                return None
            header, _, body = file.read().partition(b"\n")
    except OSError:
        return None
    if header != _header(name, body):
        return None
    with contextlib.suppress(OSError):
        os.utime(directory() / name)
    return json.loads(body)


def save(key: Mapping[str, object], value: object) -> None:
    name, body, folder = _name(key), json.dumps(value).encode(), directory()
    content = _header(name, body) + b"\n" + body
    if len(content) > cache_limit():
        return
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        replace_file(folder / name, content)
        _room[folder] = _room.get(folder, 0) - len(content)
        if _room[folder] < 0:
            _room[folder] = _trim(folder)
    except OSError as error:
        warnings.warn(
            f"Kernels cannot be kept in {folder} ({error.strerror}), so each process compiles them again. "
            "Set THUNDER_EXT_CACHE to a folder that can be written.",
            stacklevel=1,
        )


def replace_file(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one. Only its owner can read or write it."""
    handle, draft = tempfile.mkstemp(".draft", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _trim(folder: Path) -> int:
    """Remove the entries that were used least lately, down to the limit. Returns the room until the next look."""
    found = []
    for path in (*folder.glob("[0-9a-f]" * 64), *folder.glob("tmp*.draft")):
        with contextlib.suppress(FileNotFoundError):
            found.append((path.stat(), path))
    left = cache_limit()
    for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime_ns):
        left -= status.st_size
        if left < 0:
            path.unlink(missing_ok=True)
    # Other processes write too.
    return max(left, 0) // 16
