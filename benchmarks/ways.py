"""The ways to run a chain."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import thunder
import torch

import thunder_ext

from .chains import Chain
from .ops import Op


@functools.cache
def _custom_op(op: Op) -> Any:
    """The op as a user has it: one compiled kernel behind the dispatcher."""
    kernel = torch.compile(op.formula, dynamic=False) if torch.cuda.is_available() else op.formula
    schema = torch.library.infer_schema(op.formula, mutates_args=())
    defined = torch.library.custom_op(
        f"benchmark::{op.formula.__name__}", lambda *args: kernel(*args), mutates_args=(), schema=schema
    )
    defined.register_fake(op.formula)
    return defined


def _registered(op: Op) -> Any:
    thunder_ext.unregister(_custom_op(op))
    thunder_ext.register(_custom_op(op), op.family)
    return _custom_op(op)


def eager(chain: Chain) -> Callable[..., Any]:
    """Every op written out."""
    return chain.build(lambda op: op.formula)


def opaque(chain: Chain) -> Callable[..., Any]:
    """Each op is a kernel of its own, and its neighbours run eagerly."""
    return chain.build(_custom_op)


def inductor(chain: Chain) -> Callable[..., Any]:
    """`torch.compile` with every op written out, which is its best case."""
    return torch.compile(eager(chain), dynamic=False, fullgraph=True)


def fused(chain: Chain) -> Callable[..., Any]:
    jit = thunder.jit if torch.cuda.is_available() else thunder_ext.testing.simulate
    return jit(chain.build(_registered), thunder_ext_strict=True)


WAYS = {way.__name__: way for way in (eager, opaque, inductor, fused)}
