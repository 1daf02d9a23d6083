"""The models, with random weights, and their two forms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

# `custom` has Liger's kernels in the place of the model's norms, rope, activation and loss.
FORMS = ("written", "custom")
_UNMASKED = "sdpa_unmasked"


@dataclass(frozen=True)
class Model:
    model_type: str
    # A decoder, or else an image classifier.
    is_decoder: bool
    config: Mapping[str, Any]
    # The GPU memory to set aside for a process.
    training_gb: float
    inference_gb: float


MODELS = {
    "qwen3-0.6b": Model(
        "qwen3",
        is_decoder=True,
        config={
            "vocab_size": 151936,
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        },
        training_gb=16,
        inference_gb=3.5,
    ),
    "llama-3.2-1b": Model(
        "llama",
        is_decoder=True,
        config={
            "vocab_size": 128256,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 16,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "tie_word_embeddings": True,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131072,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5e5,
                "factor": 32.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
        },
        training_gb=19,
        inference_gb=5,
    ),
    "vit-l-16": Model(
        "vit",
        is_decoder=False,
        config={
            "image_size": 224,
            "patch_size": 16,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_hidden_layers": 24,
            "num_attention_heads": 16,
            "num_labels": 1000,
        },
        training_gb=14,
        inference_gb=3,
    ),
}
_TINY = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "image_size": 32,
    "num_labels": 10,
}


def build(name: str, *, tiny: bool, **changes: Any) -> Any:
    """In bfloat16 on a GPU, or else in float32. Every process gets the same weights."""
    # It takes seconds to import, and the process that only schedules the cases has no use for it.
    import transformers

    model, on_gpu = MODELS[name], torch.cuda.is_available()
    sizes = {key: _TINY.get(key, value) if tiny else value for key, value in model.config.items()}
    config = transformers.AutoConfig.for_model(model.model_type, **sizes | changes)
    kind: Any = transformers.AutoModelForCausalLM if model.is_decoder else transformers.AutoModelForImageClassification
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        return kind.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32)


def drop_masks(model: Any) -> None:
    """For whole sequences with no padding. Eager builds no mask for those, but under Dynamo transformers does.

    It builds none for an attention function that has no mask function, and then passes `is_causal` as eager does.
    """
    import transformers

    transformers.AttentionInterface.register(_UNMASKED, transformers.AttentionInterface()["sdpa"])
    model.config._attn_implementation = _UNMASKED


def use_custom_kernels(model: Any) -> None:
    """Liger's patch, which lasts for the process. A model that it does not know gets its layer norm."""
    from liger_kernel import transformers as liger  # type: ignore[import-untyped]

    if patch := getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}", None):
        patch(model=model)
        return
    norms = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.LayerNorm)}
    if not norms:
        raise ValueError(f"Liger has no kernels for a {model.config.model_type} model")
    for name, norm in norms.items():
        custom = liger.LigerLayerNorm(norm.normalized_shape, norm.eps, bias=True)
        custom.weight, custom.bias = norm.weight, norm.bias
        model.set_submodule(name, custom)
