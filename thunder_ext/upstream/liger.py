"""What a model that Liger has patched needs to be traced. This imports nothing of `liger_kernel`."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor

DISPATCH = "liger_kernel.backends.dispatch"
CHOICES = ("impl", "backend")
TRITON = "nvidia-triton"
LINEAR_CROSS_ENTROPY = "liger_kernel.ops.fused_linear_cross_entropy::LigerFusedLinearCrossEntropyFunction"
_PLAIN_LOSS = ("_input", "weight", "target", "bias", "ignore_index", "reduction")


def dispatcher() -> object:
    """Liger's `dispatch(name, *args)`, if it is imported. Dynamo breaks its graph there."""
    return getattr(sys.modules.get(DISPATCH), "dispatch", None)


def _setting(variables: tuple[str, ...]) -> str:
    module = sys.modules[DISPATCH]
    from_environment = next(filter(None, map(os.environ.get, variables)), None)
    return from_environment or module.get_impl() or getattr(module, "_GLOBAL_BACKEND", None) or ""


# By op: what tells the implementation that the user has set for it, or "". Dynamo's guards call these.
settings: dict[str, Callable[[], str]] = {}


def setting(name: str) -> str:
    if name not in settings:
        variables = [f"LIGER_KERNEL_{key.upper()}{suffix}" for suffix in (f"_{name.upper()}", "") for key in CHOICES]
        settings[name] = functools.partial(_setting, tuple(variables))
    return settings[name]()


def implementation(name: str, impl: str | None = None, backend: str | None = None) -> Callable[..., object] | None:
    """What the dispatcher calls. Unless the user has chosen, that is the Triton one, whose Function has a binding.

    None if there is no such implementation, which the dispatcher is left to say.
    """
    module = sys.modules[DISPATCH]
    requested = impl or backend or setting(name)
    try:
        chosen = (None if requested else module.get_registered(name, TRITON)) or module.resolve_impl(name, requested)
    except RuntimeError:
        return None
    return chosen.forward if chosen.autograd_function is None else chosen.call


def dispatched_by(code: CodeType) -> dict[str, Callable[..., object]]:
    """By op, the Triton implementations that code which calls the dispatcher may be naming."""
    names = [constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()]
    found = {name: sys.modules[DISPATCH].get_registered(name, TRITON) for name in names}
    return {name: each.forward for name, each in found.items() if each is not None}


def plain_loss(function: type[torch.autograd.Function], args: Sequence[object]) -> list[Any] | None:
    """The input, weight, target, bias, `ignore_index` and reduction of its fused linear cross-entropy.

    None unless it is a mean or a sum, and every other argument has its default.
    """
    parameters = [*inspect.signature(function.forward).parameters.values()][1:]
    defaults = {parameter.name: parameter.default for parameter in parameters}
    given = defaults | {name: arg for name, arg in zip(defaults, args) if (name, arg) != ("ce_impl", TRITON)}
    is_plain = all(name in _PLAIN_LOSS or given[name] == default for name, default in defaults.items())
    fits = is_plain and given.keys() >= {*_PLAIN_LOSS} and type(given["ignore_index"]) is int
    return [given[name] for name in _PLAIN_LOSS] if fits and given["reduction"] in ("mean", "sum") else None


def _linear_cross_entropy(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ce_weight: Tensor | None,
    ignore_index: int,
    lse_square_scale: float,
    label_smoothing: float,
    reduction: str,
    softcap: float | None,
    return_z_loss: bool,
    accum_dtype: torch.dtype | None,
    use_token_scaling: bool,
    return_token_accuracy: bool,
    return_predicted_tokens: bool,
    *tuning: object,
) -> tuple[Tensor | None, ...]:
    shape = _input.shape[:1] if reduction == "none" else ()
    return (
        _input.new_empty(shape, dtype=torch.float32),
        _input.new_empty(shape) if return_z_loss else None,
        _input.new_empty(shape, dtype=torch.float32) if return_token_accuracy else None,
        _input.new_empty(_input.shape[:1], dtype=torch.int64) if return_predicted_tokens else None,
    )


# For a Function that never fuses: what it returns, as blank tensors, and the reason. This one is a model's loss.
FAKE_KERNELS = {
    LINEAR_CROSS_ENTROPY: (
        _linear_cross_entropy,
        "it multiplies matrices chunk by chunk to save memory, which a fused kernel would not",
    )
}
