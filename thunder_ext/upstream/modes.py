"""Seeing the ops that reach torch's kernels, on this thread alone."""

from __future__ import annotations

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode


class DispatchMode(TorchDispatchMode):
    """Torch's own saves and restores global flags. Interleaved threads leave them set, and Dynamo compiles nothing."""

    def __enter__(self) -> Any:
        _push_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _pop_mode()
