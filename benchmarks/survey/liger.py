"""Calls that reach every kernel of Liger-Kernel 0.8.7 that has no `dot`."""

from __future__ import annotations

import torch

from .cases import Case, Inputs, Project

_HEAD, _STREAMS, _EXPERTS = 96, 4, 6
# Sinkhorn's rounds, by Liger's default.
_ROUNDS = 20
_F32 = torch.float32


def _heads(new: Inputs) -> list[object]:
    return [new.trained(new.batch, new.tokens, count, _HEAD) for count in (6, 3)]


def _rope(new: Inputs, *table: int) -> list[object]:
    """As a model has them: heads before tokens in the shape, and after them in memory."""
    heads = (new.fixed(new.batch, new.tokens, count, _HEAD).transpose(1, 2).requires_grad_() for count in (6, 3))
    return [*heads, *(new.fixed(*table, new.tokens, _HEAD) for _ in range(2))]


def _linear(new: Inputs, hidden: int | None = None) -> list[torch.Tensor]:
    hidden = hidden or new.width
    return [new.trained(new.rows, hidden), (new.fixed(new.width, hidden) * hidden**-0.5).requires_grad_()]


def _grpo(new: Inputs, level: str) -> list[object]:
    shape = new.batch, new.tokens
    logps = (new.fixed(*shape, dtype=_F32) - 6 for _ in range(2))
    given = new.indices(new.width, *shape), new.fixed(new.batch, dtype=_F32), new.indices(5, *shape).clamp(max=1)
    logits = new.trained(new.batch, new.tokens + 1, new.width)
    return [logits, *logps, *given, 0.9, 0.04, 0.2, 0.4, False, "grpo", None, True, level]


def _score_centering(new: Inputs) -> list[object]:
    x, weight = _linear(new)
    shape = new.batch, new.tokens
    top = new.fixed(*shape, new.width, dtype=_F32).log_softmax(-1).topk(5)
    given = new.indices(new.width, *shape), new.indices(5, *shape).clamp(max=1), new.fixed(new.batch, dtype=_F32)
    return [x.view(*shape, -1), weight, *given, new.fixed(*shape, dtype=_F32) - 6, top.indices, top.values]


def _mix(new: Inputs) -> list[object]:
    size = _STREAMS * (_STREAMS + 2)
    return [new.fixed(new.rows, size, dtype=_F32), new.fixed(size, dtype=_F32)]


def _coefficients(new: Inputs) -> list[object]:
    size = _STREAMS * (_STREAMS + 2)
    alphas = (new.trained(dtype=_F32) for _ in range(3))
    tensors = new.trained(new.rows, _STREAMS, 24), new.trained(_STREAMS * 24, size), new.trained(size, dtype=_F32)
    return [*tensors, *alphas, True, _ROUNDS, 1e-6, 0.0, 1e-6, 2.0]


def _streams(new: Inputs) -> torch.Tensor:
    return new.trained(new.rows, _STREAMS, new.width)


def _routes(new: Inputs) -> torch.Tensor:
    return new.fixed(new.rows, _EXPERTS, dtype=_F32).topk(3).indices.int()


def _aggregation(new: Inputs) -> list[object]:
    count = 3 * new.rows
    places = torch.randperm(count).to(new.device, torch.int32)
    return [new.fixed(count, new.width), new.fixed(count), places, new.rows, 3, new.width]


def _cross_entropy(new: Inputs, reduction: str) -> list[object]:
    return [new.matrix(), new.labels(), None, -100, 0.0, 0.0, reduction, None, False, False, False, None, True]


def _kl_div(new: Inputs, reduction: str) -> list[object]:
    return [new.probabilities().log().requires_grad_(), new.probabilities(), reduction]


_CASES = {
    "attn_res": Case(
        "ops.attn_res::LigerAttnResFunction",
        lambda new: [new.trained(3, new.batch, new.tokens, new.width), new.weight() / new.width, new.weight(), 1e-6],
    ),
    "cross_entropy": Case("ops.cross_entropy::LigerCrossEntropyFunction", lambda new: _cross_entropy(new, "mean")),
    "cross_entropy_rows": Case("ops.cross_entropy::LigerCrossEntropyFunction", lambda new: _cross_entropy(new, "none")),
    "dyt": Case("ops.dyt::LigerDyTFunction", lambda new: [new.matrix(), new.trained(1), new.weight(), new.weight()]),
    "embedding": Case(
        "ops.experimental.embedding::LigerEmbeddingFunction",
        lambda new: [new.matrix(), new.indices(new.rows, new.rows)],
    ),
    "add_rms_norm": Case(
        "ops.fused_add_rms_norm::LigerFusedAddRMSNormFunction",
        lambda new: [new.matrix(), new.matrix(), new.weight(), 1e-6],
    ),
    "ce_tvd": Case(
        "ops.fused_ce_tvd::LigerFusedCETVDFunction", lambda new: [new.matrix(), new.matrix().detach(), new.labels()]
    ),
    "linear_jsd": Case(
        "ops.fused_linear_jsd::LigerFusedLinearJSDFunction",
        lambda new: [*_linear(new), *(x.detach() for x in _linear(new))],
    ),
    "linear_kl_div": Case(
        "ops.fused_linear_kl_div::LigerFusedLinearKLDivFunction", lambda new: [*_linear(new), new.probabilities()]
    ),
    "score_centering": Case(
        "ops.fused_linear_score_centering::LigerFusedLinearScoreCenteringFunction", _score_centering
    ),
    "moe_routing": Case("ops.fused_moe::compute_routing_metadata", lambda new: [_routes(new), _EXPERTS]),
    "moe_aggregation": Case("ops.fused_moe::_token_aggregation", _aggregation),
    "neighborhood": Case(
        "ops.fused_neighborhood_attention::LigerFusedNeighborhoodAttentionFunction",
        lambda new: [new.fixed(1, 3, 3 * new.tokens, 24) for _ in range(3)],
    ),
    "geglu": Case("ops.geglu::LigerGELUMulFunction", lambda new: [new.matrix(), new.matrix()]),
    "group_norm": Case(
        "ops.group_norm::LigerGroupNormFunction",
        lambda new: [new.trained(new.tokens, 6, new.width), new.trained(6), new.trained(6), 6, 2, 1e-5],
    ),
    "grpo": Case("ops.grpo_loss::GrpoLossFunction", lambda new: _grpo(new, "token")),
    "grpo_sequence": Case("ops.grpo_loss::GrpoLossFunction", lambda new: _grpo(new, "sequence")),
    "jsd": Case(
        "ops.jsd::LigerJSDFunction", lambda new: [new.probabilities().log().requires_grad_(), new.probabilities().log()]
    ),
    "kl_div": Case("ops.kl_div::LigerKLDivLossFunction", lambda new: _kl_div(new, "batchmean")),
    "kl_div_elements": Case("ops.kl_div::LigerKLDivLossFunction", lambda new: _kl_div(new, "none")),
    "layer_norm": Case(
        "ops.layer_norm::LigerLayerNormFunction", lambda new: [new.matrix(), new.weight(), new.weight(), 1e-5]
    ),
    "llama4_rope": Case(
        "ops.llama4_rope::LigerLlama4RopeFunction",
        lambda new: [*_heads(new), new.fixed(new.tokens, _HEAD // 2, dtype=_F32).mul(1j).exp()],
    ),
    "mhc_coefficients": Case("ops.mhc::LigerMHCCoeffsFunction", _coefficients),
    "mhc_sinkhorn": Case(
        "ops.mhc::mhc_sinkhorn_bwd",
        lambda new: [*_mix(new), new.fixed(dtype=_F32), new.fixed(new.rows, _STREAMS, _STREAMS, dtype=_F32)],
        {"tmax": _ROUNDS, "sinkhorn_eps": 1e-6},
    ),
    "mhc_pre": Case("ops.mhc::LigerMHCPreFunction", lambda new: [_streams(new), new.trained(new.rows, _STREAMS)]),
    "mhc_post": Case(
        "ops.mhc::LigerMHCPostResFunction",
        lambda new: [_streams(new), new.matrix(), *(new.trained(new.rows, *[_STREAMS] * rank) for rank in (1, 2))],
    ),
    "modulated_rms_norm": Case(
        "ops.modulated_rms_norm::LigerModulatedRMSNormFunction",
        lambda new: [new.matrix(), new.weight(), *(new.trained(new.batch, new.width) for _ in range(2)), 1e-6],
    ),
    "multi_token_attention": Case(
        "ops.multi_token_attention::LigerMultiTokenAttentionFunction",
        lambda new: [new.trained(new.batch, 3, new.tokens, new.tokens), new.trained(3, 3, 3, 3), None, 1, 1],
    ),
    "poly_norm": Case(
        "ops.poly_norm::LigerPolyNormFunction", lambda new: [new.matrix(), new.trained(3), new.trained()]
    ),
    "mrope": Case(
        "ops.qwen2vl_mrope::LigerQwen2VLMRopeFunction", lambda new: [*_rope(new, 3, new.batch), [12, 18, 18]]
    ),
    "relu_squared": Case("ops.relu_squared::LigerReLUSquaredFunction", lambda new: [new.matrix()]),
    "rms_norm": Case("ops.rms_norm::LigerRMSNormFunction", lambda new: [new.matrix(), new.weight(), 1e-6]),
    # Liger takes these kernels for many short rows.
    "rms_norm_blocks": Case(
        "ops.rms_norm::LigerRMSNormFunction", lambda new: [new.trained(33000, _HEAD), new.trained(_HEAD), 1e-6]
    ),
    "rope": Case("ops.rope::LigerRopeFunction", lambda new: _rope(new, 1)),
    "rope_strided": Case(
        "ops.rope::LigerStridedRopeFunction",
        lambda new: [*_heads(new), *(new.fixed(new.tokens, _HEAD // 2) for _ in range(2)), None, 1],
    ),
    "softmax": Case("ops.softmax::LigerSoftmaxFunction", lambda new: [new.matrix()]),
    "softmax_long": Case("ops.softmax::LigerSoftmaxFunction", lambda new: [new.trained(21, 70000)]),
    "sparsemax": Case("ops.sparsemax::LigerSparsemaxFunction", lambda new: [new.matrix(), -1]),
    "swiglu": Case("ops.swiglu::LigerSiLUMulFunction", lambda new: [new.matrix(), new.matrix()]),
    "swiglu_tiled": Case(
        "ops.swiglu::LigerSiLUMulFunction",
        lambda new: [new.trained(new.tokens, 3 * new.width) for _ in range(2)],
        settings={"_should_tile": lambda columns: True},
    ),
    "swiglu_gate_up": Case(
        "ops.swiglu::LigerFusedGateUpSiLUMulFunction", lambda new: [new.trained(new.rows, 2 * new.width)]
    ),
    "tvd": Case(
        "ops.tvd::LigerTVDLossFunction", lambda new: [new.probabilities().requires_grad_(), new.probabilities()]
    ),
    "vocab_parallel": Case(
        "ops.vocab_parallel_cross_entropy::LigerVocabParallelCEFunction",
        lambda new: [
            new.trained(new.tokens, new.batch, new.width),
            new.labels().view(new.tokens, new.batch),
            *(None, -100, 0.0, "pytorch", "global"),
        ],
    ),
}
PROJECT = Project("liger_kernel", ("ops/*.py", "ops/experimental/*.py"), _CASES)
