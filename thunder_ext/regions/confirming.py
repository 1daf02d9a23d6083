"""Comparing a large kernel that was scheduled whole, once, with what nvFuser makes when left alone.

Scheduling whole skips the passes that nvFuser runs first, and a definition that needs one of them is silently wrong.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import brief
from .timing import agree, outcome
from .ways import Way


def confirmed(way: Way, automatic: Callable[[], Way], args: Sequence[Any], written: Sequence[int]) -> Way:
    """`way` if it returns and writes what the automatic one does, and otherwise that one. `args` stay as they are."""
    kernels = way.kernels or ()
    if not any(kernel.needs_confirming for kernel in kernels):
        return way
    trusted = automatic()
    precision = max(kernel.program.precision for kernel in kernels)
    try:
        if torch.cuda.is_current_stream_capturing():
            doubt = "cannot be checked inside a CUDA graph capture"
        # In this order, memory that the kernel leaves unwritten cannot hold the right values by chance.
        elif agree(outcome(way.run, args, written), outcome(trusted.run, args, written), precision):
            for kernel in kernels:
                kernel.needs_confirming = False
            return way
        else:
            doubt = "gave other results"
    except RuntimeError as error:
        doubt = f"could not be checked ({brief(error)})"
    return dataclasses.replace(trusted, choice=f"nvFuser's own schedule, since a faster one {doubt}")
