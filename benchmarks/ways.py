"""The ways to run a chain. Each takes the chain and the mode, and returns None where it does not apply."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import thunder
import torch

import thunder_ext

from .chains import Chain
from .launchers import LAUNCHERS
from .ops import custom_op, registered

MODES = ("forward", "train", "train_original_backward")

Run = Callable[..., Any] | None


def _peer(way: Callable[[Chain], Run]) -> Callable[[Chain, str], Run]:
    """A peer has only one way to train."""
    return lambda chain, mode: None if mode == "train_original_backward" else way(chain)


def written_out(chain: Chain) -> Callable[..., Any]:
    return chain.build(lambda op: op.formula)


def with_kernels(chain: Chain) -> Callable[..., Any]:
    return chain.build(lambda op: LAUNCHERS[op.formula.__name__])


def _liger(chain: Chain) -> Run:
    if importlib.util.find_spec("liger_kernel") is None or not torch.cuda.is_available():
        return None
    from liger_kernel.transformers import functional as liger

    def adaln(x: Any, weight: Any, bias: Any, scale: Any, shift: Any) -> Any:
        return liger.liger_layer_norm(x, weight, bias, 1e-5) * (1 + scale) + shift

    return {
        "add_rms": lambda *inputs: liger.liger_fused_add_rms_norm(*inputs, 1e-6, in_place=False),
        "bias_swiglu": lambda gate, up, gate_bias, up_bias: liger.liger_swiglu(gate + gate_bias, up + up_bias),
        "adaln": adaln,
        "mask_softmax": lambda x, mask: liger.liger_softmax(x * 0.125 + mask),
        "softcap_xent": lambda *inputs: liger.liger_cross_entropy(*inputs, reduction="none", softcap=30.0),
    }.get(chain.build.__name__)


def _inductor(chain: Chain, **options: bool) -> Run:
    return torch.compile(written_out(chain), dynamic=False, fullgraph=True, options=options)


def _ours(chain: Chain, mode: str, **settings: bool) -> Run:
    backward = "fused" if mode == "train" else "original"
    jit = thunder.jit if torch.cuda.is_available() else thunder_ext.testing.simulate
    executors = thunder_ext.Plugin(strict=True, **settings).executors()
    return jit(chain.build(lambda op: registered(op, backward)), executors=executors)


def _tuned(chain: Chain, mode: str) -> Run:
    return None if mode == "train_original_backward" else _ours(chain, mode, tune=True, fast_math=True)


def _derived(chain: Chain) -> Run:
    """Nothing is registered. The chain calls Triton kernels, forward and backward."""
    options = {"strict": True, "simulate": not torch.cuda.is_available()}
    return torch.compile(with_kernels(chain), backend="thunder_ext", dynamic=False, options=options)


WAYS: dict[str, Callable[[Chain, str], Run]] = {
    "eager": _peer(written_out),
    "opaque": _peer(lambda chain: chain.build(custom_op)),
    "liger": _peer(_liger),
    "inductor": _peer(_inductor),
    "inductor_tuned": _peer(lambda chain: _inductor(chain, max_autotune=True, coordinate_descent_tuning=True)),
    "triton": _peer(with_kernels),
    "fused": _ours,
    "derived": _peer(_derived),
    "fused_tuned": _tuned,
}
