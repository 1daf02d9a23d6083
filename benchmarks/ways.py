"""The ways to run a chain."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import thunder
import torch

import thunder_ext

from .chains import Chain
from .ops import Op, custom_op


def _registered(op: Op) -> Any:
    thunder_ext.unregister(custom_op(op))
    thunder_ext.register(custom_op(op), op.family)
    return custom_op(op)


def eager(chain: Chain) -> Callable[..., Any]:
    """Every op written out."""
    return chain.build(lambda op: op.formula)


def opaque(chain: Chain) -> Callable[..., Any]:
    """Each op is a kernel of its own, and its neighbours run eagerly."""
    return chain.build(custom_op)


def inductor(chain: Chain) -> Callable[..., Any]:
    """`torch.compile` with every op written out, which is its best case."""
    return torch.compile(eager(chain), dynamic=False, fullgraph=True)


def fused(chain: Chain) -> Callable[..., Any]:
    jit = thunder.jit if torch.cuda.is_available() else thunder_ext.testing.simulate
    return jit(chain.build(_registered), thunder_ext_strict=True)


WAYS = {way.__name__: way for way in (eager, opaque, inductor, fused)}
