"""Calls of two projects that the deriver was not designed on: attorch, and flash-attention 2.8.4."""

from __future__ import annotations

import torch

from .cases import Case, Inputs, Project

# Attention's kernels take whole blocks of rows, and two of them only such a head.
_BLOCK, _HEAD = 128, 64
_WHOLE_BLOCKS = {"BLOCK_M": _BLOCK, "D_HEAD": _HEAD}
_F32 = torch.float32


def _blocks(new: Inputs, count: int) -> list[torch.Tensor]:
    return [new.fixed(new.tokens * _BLOCK, _HEAD) for _ in range(count)]


def _per_row(new: Inputs) -> torch.Tensor:
    return new.fixed(new.tokens * _BLOCK, dtype=_F32).exp()


def _classified(new: Inputs) -> list[object]:
    return [new.matrix(), new.indices(new.width, new.rows)]


def _batch_norm(new: Inputs) -> list[object]:
    running = new.fixed(new.width, dtype=_F32), new.fixed(new.width, dtype=_F32).exp()
    return [new.trained(6, new.width, new.tokens), True, new.weight(), new.weight(), *running]


def _preprocess(new: Inputs) -> list[object]:
    out, gradient = (new.fixed(new.batch, new.tokens, 12, 96) for _ in range(2))
    rounded = -(-new.tokens // _BLOCK) * _BLOCK
    strides = [out.stride(dim) for dim in (0, 2, 1)]
    return [out, gradient, new.fixed(new.batch, 12, rounded, dtype=_F32), *strides * 2, 12, new.tokens, rounded, 96]


ATTORCH = Project(
    "attorch",
    ("*.py",),
    {
        "activation": Case("act_layers::ActFuncAutoGrad", lambda new: [new.matrix(), "gelu", 0.0, True]),
        "attention": Case(
            "multi_head_attention_kernels::_bwd_preprocess",
            lambda new: [*_blocks(new, 2), _per_row(new)],
            _WHOLE_BLOCKS,
            lambda new: (new.tokens,),
        ),
        "batch_norm": Case("batch_norm_layer::BatchNormAutoGrad", _batch_norm),
        "cross_entropy": Case("cross_entropy_loss_layer::CrossEntropyLossAutoGrad", _classified),
        "dropout": Case("dropout_layer::DropoutAutoGrad", lambda new: [new.matrix(), 0.3, True]),
        "glu": Case("glu_layer::GLUAutoGrad", lambda new: [new.trained(new.rows, 2 * new.width), -1, "silu"]),
        "layer_norm": Case(
            "layer_norm_layer::LayerNormAutoGrad", lambda new: [new.matrix(), new.weight(), new.weight()]
        ),
        "nll_loss": Case("nll_loss_layer::NLLLossAutoGrad", lambda new: [*_classified(new), "mean"]),
        "p_loss": Case("p_loss_layers::PLossAutoGrad", lambda new: [new.matrix(), new.matrix(), 2, "mean"]),
        "rms_norm": Case("rms_norm_layer::RMSNormAutoGrad", lambda new: [new.matrix(), new.weight(), 1e-6]),
        "softmax": Case("softmax_layers::SoftmaxAutoGrad", lambda new: [new.matrix(), False, False]),
    },
)
FLASH_ATTENTION = Project(
    "flash_attn",
    ("flash_attn_triton*.py", "ops/triton/*.py"),
    {
        "attention": Case(
            "flash_attn_triton::_bwd_preprocess_do_o_dot",
            _preprocess,
            {"BLOCK_M": _BLOCK, "BLOCK_HEADDIM": 128},
            lambda new: (-(-new.tokens // _BLOCK), new.batch * 12),
        ),
        "first_attention": Case(
            "flash_attn_triton_og::_bwd_preprocess",
            lambda new: [*_blocks(new, 2), _per_row(new), *_blocks(new, 1), _per_row(new)],
            _WHOLE_BLOCKS,
            lambda new: (new.tokens,),
        ),
        "cross_entropy": Case("ops.triton.cross_entropy::CrossEntropyLoss", lambda new: [new.matrix(), new.labels()]),
        "layer_norm": Case(
            "ops.triton.layer_norm::layer_norm_fn", lambda new: [new.matrix(), new.weight(), new.weight(), new.matrix()]
        ),
        "rotary": Case(
            "layers.rotary::apply_rotary_emb",
            lambda new: [new.trained(new.batch, new.tokens, 12, 96), *(new.fixed(new.tokens, 48) for _ in range(2))],
        ),
    },
)
