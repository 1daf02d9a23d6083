"""Keeping a call's grad mode and autocast from other threads. Thunder holds them once for each jitted function."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch
from thunder.common import AutocastStack, CompileData
from thunder.core.compile_data import get_compile_data


class _Modes(threading.local):
    def __init__(self) -> None:
        self.is_grad_enabled, self.autocast_stack = torch.is_grad_enabled(), AutocastStack()


def _per_thread(name: str) -> property:
    return property(lambda data: getattr(data._modes, name), lambda data, value: setattr(data._modes, name, value))


class _CompileData(CompileData):
    is_grad_enabled, autocast_stack = _per_thread("is_grad_enabled"), _per_thread("autocast_stack")


def keep_modes_apart(data: CompileData) -> None:
    if type(data) is CompileData:
        data._modes = modes = _Modes()
        modes.is_grad_enabled, modes.autocast_stack = data.is_grad_enabled, data.autocast_stack
        data.__class__ = _CompileData


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """While compiling. Thunder's own switch is a global, which two threads can leave off for good."""
    if (data := get_compile_data()) is None:
        yield
        return
    stack, data.autocast_stack = data.autocast_stack, AutocastStack()
    try:
        yield
    finally:
        data.autocast_stack = stack
