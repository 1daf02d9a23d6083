"""Attention at sizes that vary. cuDNN's kernel is the fastest, but is slow to set itself up for each size."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable
from typing import Any

import torch

from ...upstream import capturing, library
from .ops import Op, examples_in

# A size gets cuDNN once it has come so often.
_CALLS_TO_SPECIALIZE = 128
_REMEMBERED_SIZES = 4096

# The switch is the process's.
_switching = threading.Lock()


def has_varying_sizes(op: Op) -> bool:
    given = examples_in(op.reads) if op.func is torch.nn.functional.scaled_dot_product_attention else ()
    return any(example.is_cuda and not isinstance(size, int) for example in given for size in example.shape)


def without_setup(attend: Callable[..., Any]) -> Callable[..., Any]:
    counts: collections.Counter[Any] = collections.Counter()

    def run(*args: Any, **kwargs: Any) -> Any:
        if len(counts) > _REMEMBERED_SIZES:
            counts.clear()
        sizes = tuple([given.shape for given in (*args, *kwargs.values()) if isinstance(given, torch.Tensor)])
        counts[sizes] += 1
        # A checkpoint has to meet the same kernel when it runs the call again.
        if counts[sizes] <= _CALLS_TO_SPECIALIZE or capturing.hooks_saved_tensors():
            with _switching:
                was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
                try:
                    if library.has_attention_kernel(*args, **kwargs):
                        return attend(*args, **kwargs)
                finally:
                    torch.backends.cuda.enable_cudnn_sdp(was_enabled)
        return attend(*args, **kwargs)

    return run
