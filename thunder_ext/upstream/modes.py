"""Seeing the ops that reach torch's kernels, on this thread alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

if TYPE_CHECKING:
    from typing_extensions import Self


class DispatchMode(TorchDispatchMode):
    """Torch's own saves and restores global flags. Interleaved threads leave them set, and Dynamo compiles nothing."""

    def __enter__(self) -> Self:
        _push_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _pop_mode()
