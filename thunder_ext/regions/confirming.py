"""Comparing a kernel, once, with what torch computes from the same definition.

Scheduling whole skips the passes that nvFuser runs first, and a definition that needs one of them is silently wrong.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import ThunderExtError, brief
from .timing import agree, outcome
from .ways import Way


def confirmed(
    way: Way, by_torch: Callable[[], Way], automatic: Callable[[], Way], args: Sequence[Any], written: Sequence[int]
) -> Way:
    """`way` if it returns and writes what one of the others does, and otherwise the automatic one.

    That one is compiled only if torch's results differ, as under fast math. `args` stay as they are.
    """
    kernels = way.kernels or ()
    if not any(kernel.needs_confirming for kernel in kernels):
        return way
    precision, trusted = max(kernel.program.precision for kernel in kernels), None
    try:
        if torch.cuda.is_current_stream_capturing():
            doubt = "cannot be checked inside a CUDA graph capture"
        else:
            # In this order, memory that the kernel leaves unwritten cannot hold the right values by chance.
            got, is_right = outcome(way.run, args, written), False
            with contextlib.suppress(ThunderExtError, RuntimeError):
                is_right = agree(got, outcome(by_torch().run, args, written), precision)
            if is_right or agree(got, outcome((trusted := automatic()).run, args, written), precision):
                for kernel in kernels:
                    kernel.needs_confirming = False
                return way
            doubt = "gave other results"
    except RuntimeError as error:
        doubt = f"could not be checked ({brief(error)})"
    return dataclasses.replace(trusted or automatic(), choice=f"nvFuser's own schedule, since a faster one {doubt}")
