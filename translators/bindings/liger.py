"""Liger-Kernel 0.8.7's autograd Functions.

A Function has no fake kernel, so each reference also tells the shapes and dtypes of the calls that are declined.
Liger saves memory by overwriting some inputs (RoPE's `q` and `k`, cross-entropy's logits); a fused call leaves them.

Only the Triton implementations fuse, so they become the default. A choice by `impl=`, `set_impl` or
`LIGER_KERNEL_IMPL[_<OP>]` is followed, and changing it recompiles. The casting mode "none" computes in float32, and
cross-entropy does not check its targets' range. `cos` and `sin` have to be ([batch,] tokens, width).

Declined: mixed dtypes in a residual or gate; multipliers other than 1; class weights, label smoothing, z-loss and
token statistics.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thunder_ext import Binding, Decline

from ..activations import geglu, swiglu
from ..common import UNQUANTIZED, Gradients, Sampler, Samples, Tensors, Value, has_elements, need, shaped, typed, wide
from ..family import Family
from ..formula import Expr, formula
from ..norms import add_rms_norm, layer_norm, rms_norm
from ..rope import rope, rotate_gradients, rotated
from ..softmax import cross_entropy, cross_entropy_formula, logit_gradients, softmax

Arguments = dict[str, Any]


def _predicting(family: Family, blank: Callable[..., object]) -> Family:
    """The family, with `blank` in the place of its reference for the calls that it declines."""

    @functools.wraps(family.reference)
    def reference(**given: object) -> object:
        return (family.reference if family.checker is None or family.checker(**given) else blank)(**given)

    return dataclasses.replace(family, reference=reference)


def _through(
    family: Family,
    arguments: Callable[..., Arguments],
    condition: Callable[..., bool | Decline],
    samples: Callable[[torch.dtype, torch.device], Samples],
    outputs: int = 1,
) -> Family:
    """A ready family behind the Function's parameters. Each output is like the first of them.

    `arguments` has those parameters, with the family's names for the tensors, and returns the family's arguments.
    """
    defaults = {name: parameter.default for name, parameter in family.parameters.items()}
    first = next(iter(inspect.signature(arguments).parameters))

    def forwarded(function: Any) -> Callable[..., Any]:
        def call(*leading: object, **given: object) -> object:
            context = {name: given.pop(name) for name in ("fd", "lc_to_nv_map") if name in given}
            return function(*leading, **{**defaults, **arguments(**given)}, **context)

        return call

    def check(**given: Any) -> bool | Decline:
        x = given[first]
        return typed(UNQUANTIZED, **{first: x}) and condition(**given) and forwarded(family.checker)(**given)

    def blank(**given: Tensor) -> Tensor | tuple[Tensor, ...]:
        made = tuple(given[first].new_empty(given[first].shape) for _ in range(outputs))
        return made if outputs > 1 else made[0]

    reference = functools.wraps(arguments)(forwarded(family.reference))
    adapted = Family(family.name, forwarded(family.translator), reference, check, forwarded(family.backward), samples)
    return _predicting(adapted, blank)


# "llama" rounds before the weight, and "gemma" after it. "none" rounds at every step, which fusing skips.
_ROUNDS_BEFORE_WEIGHT = {"llama": True, 0: True, "gemma": False, 1: False, "none": False, -1: False}


def _rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting_mode: str | int = "llama",
    in_place: bool = True,
    row_mode: bool | None = None,
) -> Arguments:
    rounds = _ROUNDS_BEFORE_WEIGHT[casting_mode]
    return {"x": x, "weight": weight, "eps": eps, "offset": offset, "round_before_weight": rounds}


def _add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    offset: float = 0.0,
    casting_mode: str | int = "llama",
    in_place: bool = False,
) -> Arguments:
    return {**_rms_norm(x, weight, eps, offset, casting_mode), "residual": residual}


def _knows_casting_mode(casting_mode: str | int, **others: object) -> bool | Decline:
    return need(casting_mode in _ROUNDS_BEFORE_WEIGHT, f"`casting_mode` is {casting_mode!r}")


def _rms_norm_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    yield {"x": new(2, 3, 33, scale=300), "weight": new(33), "eps": 1e-6}
    yield {"x": new(5, 64), "weight": new(64), "eps": 1e-2, "offset": 1.0, "casting_mode": "gemma"}


def _add_rms_norm_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    for sample in _rms_norm_samples(dtype, device):
        yield {**sample, "residual": new(*sample["x"].shape).flip(-1)}


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Arguments:
    return {"x": x, "weight": weight, "bias": bias, "eps": eps}


def _layer_norm_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    yield {"x": new(2, 3, 33) + 2, "weight": new(33), "bias": new(33), "eps": 1e-2}


def _silu_mul(gate: Tensor, up: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Arguments:
    return {"gate": gate, "up": up, "round_activation": True}


def _gelu_mul(gate: Tensor, up: Tensor) -> Arguments:
    return {"gate": gate, "up": up, "round_activation": True, "approximate": "tanh"}


def _check_gated(gate: Tensor, up: Tensor, **multipliers: object) -> bool | Decline:
    are_one = all(isinstance(value, (int, float)) and value == 1 for value in multipliers.values())
    return typed([gate.dtype], up=up) and need(are_one, "`gate_multiplier` or `down_multiplier` is not 1")


def _gated_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    gate = new(2, 3, 33, scale=2)
    gate[0, 0] *= 50
    yield {"gate": gate, "up": new(2, 3, 33)}


def _softmax(x: Tensor) -> Arguments:
    return {"x": x}


def _softmax_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    x = Sampler(dtype, device)(2, 3, 33, scale=2)
    x[0, 0] *= 300
    x[0, 1, ::2] = -torch.inf
    yield {"x": x}


def _angles(table: Value, q: Value, rotary_dim: int | None) -> Value:
    """What the kernel reads of `cos` or `sin`, one entry per pair, shaped to broadcast over (batch, heads, tokens)."""
    pairs = _rotary_width(table, q, rotary_dim) // 2
    # Thunder can fuse a slice in the backward, but not `narrow`.
    table = table.narrow(-1, 0, pairs) if isinstance(table, Expr) else table[..., :pairs]
    return table.unsqueeze(1) if table.ndim == 3 else table


def _rotary_width(table: Value, q: Value, rotary_dim: int | None) -> int:
    return min(table.shape[-1], q.shape[-1]) if rotary_dim is None else rotary_dim


def _rotation(q: Value, cos: Value, sin: Value, rotary_dim: int | None) -> Arguments:
    angles = {"cos": _angles(cos, q, rotary_dim), "sin": _angles(sin, q, rotary_dim)}
    return {**angles, "interleaved": False, "rotary_dim": _rotary_width(cos, q, rotary_dim)}


def _rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    rotation = _rotation(q, cos, sin, rotary_dim)
    return rotated(q, **rotation), rotated(k, **rotation)


def _check_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int | None, **unused: object
) -> bool | Decline:
    assert rope.checker is not None
    return (
        typed(UNQUANTIZED, q=q, k=k, cos=cos, sin=sin)
        and need(q.ndim == k.ndim == 4, "`q` and `k` are not (batch, heads, tokens, head_size)")
        and has_elements(q=q, k=k, cos=cos)
        and shaped([q.shape[0], k.shape[1], *q.shape[2:]], k=k)
        and need(
            cos.ndim in (2, 3) and cos.shape[-2] == q.shape[2],
            f"`cos` has shape {list(cos.shape)}, not ([batch,] tokens, width)",
        )
        and shaped(cos.shape, sin=sin)
        and need(0 < _rotary_width(cos, q, rotary_dim) // 2 <= cos.shape[-1], "`cos` does not suit the rotary width")
        and rope.checker(q, **_rotation(q, cos, sin, rotary_dim))
    )


def _rope_backward(
    grads: Tensors,
    outputs: Tensors,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotary_dim: int | None,
    **unused: object,
) -> Gradients:
    rotation = _rotation(q, cos, sin, rotary_dim)
    # Liger passes no gradient to the angles.
    return {name: rotate_gradients(g, x, **rotation)[0] for name, g, x in zip("qk", grads, (q, k))}


def _rope_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    for batch, width in ((1, 16), (2, 8)):
        angles = wide(new(batch, 5, width, scale=3))
        yield {
            "q": new(2, 3, 5, 16),
            "k": new(2, 1, 5, 16),
            "cos": angles.cos().to(dtype),
            "sin": angles.sin().to(dtype),
        }


def _rope_blank(q: Tensor, k: Tensor, **others: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


def _counted(target: Value, ignore_index: int, dtype: torch.dtype) -> Value:
    # With every target ignored, Liger's mean is 0 where torch's is NaN.
    return (target != ignore_index).to(dtype).sum().clamp(min=1.0)


def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> tuple[Tensor, None, None, None]:
    loss = cross_entropy_formula(wide(logits), target, ignore_index, "none" if reduction == "none" else "sum", softcap)
    loss = loss / _counted(target, ignore_index, loss.dtype) if reduction == "mean" else loss
    return loss.to(loss_dtype or logits.dtype), None, None, None


_UNTRANSLATED = (
    "lse_square_scale",
    "label_smoothing",
    "return_z_loss",
    "return_token_accuracy",
    "return_predicted_tokens",
)


def _check_cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, softcap: float | None, **others: Any
) -> bool | Decline:
    assert cross_entropy.checker is not None
    used = next((name for name in _UNTRANSLATED if others[name]), None)
    return (
        need(others["weight"] is None, "it has class weights")
        and need(used is None, f"it uses `{used}`")
        and typed(UNQUANTIZED, logits=logits)
        and typed([torch.float32], loss_dtype=others["loss_dtype"])
        and need(logits.ndim == 2, f"the logits have shape {list(logits.shape)}, not (tokens, classes)")
        and has_elements(logits=logits)
        and cross_entropy.checker(logits, target, ignore_index, reduction, softcap)
    )


def _cross_entropy_backward(
    grads: Tensors,
    outputs: Tensors,
    logits: Tensor,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    softcap: float | None,
    **others: object,
) -> Gradients:
    grad = wide(grads[0])
    grad = grad / _counted(target, ignore_index, grad.dtype) if reduction == "mean" else grad
    # Liger never reads an ignored row, so unlike torch it gives zeros whatever that holds.
    ignored = (target == ignore_index).unsqueeze(-1)
    return {"logits": torch.where(ignored, 0.0, logit_gradients(logits, target, softcap, grad))}


def _cross_entropy_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    target = new.integers([0, 32, -100, 7, 7])
    yield {"logits": new(5, 33, scale=3), "target": target}
    yield {"logits": new(5, 33, scale=4), "target": target, "reduction": "none", "softcap": 5.0}


def _cross_entropy_blank(
    logits: Tensor, reduction: str, loss_dtype: torch.dtype | None, **others: object
) -> tuple[Tensor | None, ...]:
    shape, dtype = logits.shape[:1] if reduction == "none" else (), loss_dtype or logits.dtype
    return (
        logits.new_empty(shape, dtype=dtype),
        logits.new_empty(shape, dtype=dtype) if others["return_z_loss"] else None,
        logits.new_empty(shape, dtype=torch.float32) if others["return_token_accuracy"] else None,
        logits.new_empty(logits.shape[:1], dtype=torch.int64) if others["return_predicted_tokens"] else None,
    )


def _always(**given: object) -> bool:
    return True


BINDINGS = (
    Binding(
        "liger_kernel.ops.rms_norm::LigerRMSNormFunction(X, W, eps, offset, casting_mode, in_place, row_mode)",
        _through(rms_norm, _rms_norm, _knows_casting_mode, _rms_norm_samples),
    ),
    Binding(
        "liger_kernel.ops.fused_add_rms_norm::LigerFusedAddRMSNormFunction(X, R, W, eps, offset, casting_mode, "
        "in_place)",
        _through(add_rms_norm, _add_rms_norm, _knows_casting_mode, _add_rms_norm_samples, outputs=2),
    ),
    Binding(
        "liger_kernel.ops.layer_norm::LigerLayerNormFunction(X, W, B, eps)",
        _through(layer_norm, _layer_norm, _always, _layer_norm_samples),
    ),
    Binding(
        "liger_kernel.ops.swiglu::LigerSiLUMulFunction(a, b, gate_multiplier, down_multiplier)",
        _through(swiglu, _silu_mul, _check_gated, _gated_samples),
    ),
    Binding(
        "liger_kernel.ops.geglu::LigerGELUMulFunction(a, b)", _through(geglu, _gelu_mul, _check_gated, _gated_samples)
    ),
    Binding(
        "liger_kernel.ops.softmax::LigerSoftmaxFunction(input_)", _through(softmax, _softmax, _always, _softmax_samples)
    ),
    Binding(
        "liger_kernel.ops.rope::LigerRopeFunction(q, k, cos, sin, position_ids, unsqueeze_dim, rotary_dim)",
        _predicting(Family("rope", formula(_rope), _rope, _check_rope, _rope_backward, _rope_samples), _rope_blank),
    ),
    Binding(
        "liger_kernel.ops.cross_entropy::LigerCrossEntropyFunction(_input, target, weight, ignore_index, "
        "lse_square_scale, label_smoothing, reduction, softcap, return_z_loss, return_token_accuracy, "
        "return_predicted_tokens, loss_dtype, in_place)",
        _predicting(
            Family(
                "cross_entropy",
                formula(_cross_entropy),
                _cross_entropy,
                _check_cross_entropy,
                _cross_entropy_backward,
                _cross_entropy_samples,
            ),
            _cross_entropy_blank,
        ),
    ),
)
