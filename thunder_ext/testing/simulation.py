"""Fusion without a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import thunder

from ..runtime.simulation import simulating_jit
from ..upstream import nvfuser

T = TypeVar("T")


def simulate(fn: Callable[..., T], /, **jit_options: Any) -> Callable[..., T]:
    """`thunder.jit` for machines with no GPU.

    Thunder's real fusion pass runs and the translators build a real `FusionDefinition`, which torch then evaluates.
    That proves what fuses and what it computes, but not that nvFuser can schedule it.
    Without the nvFuser package this is plain `thunder.jit`, and the report says why nothing fuses.
    """
    return thunder.jit(fn, **jit_options) if nvfuser.why_missing() else simulating_jit(fn, **jit_options)
