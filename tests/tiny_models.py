"""Hugging Face models of one layer with random weights, and holding a compiled one against eager."""

import pytest
import torch

from tests.support import DEVICE

transformers = pytest.importorskip("transformers")

SIZE = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
}
CONFIGS = {
    "llama": transformers.LlamaConfig,
    "qwen3": transformers.Qwen3Config,
    "gemma": transformers.GemmaConfig,
    "gemma3_text": lambda **size: transformers.Gemma3TextConfig(**size, sliding_window=8),
}
NORMS = {"llama": 3, "qwen3": 5, "gemma": 3, "gemma3_text": 7}


def build(name, layers=1):
    config = CONFIGS[name](**SIZE | {"num_hidden_layers": layers})
    return with_random_gains(transformers.AutoModelForCausalLM.from_config(config))


def with_random_gains(model):
    with torch.no_grad():
        # They start as all ones or all zeros, which would hide a wrong one.
        for weight in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            weight += 0.3 * torch.randn_like(weight)
    return model.to(DEVICE)


def batch(kind="plain", length=16):
    """Two rows of tokens: "plain", "padded" on the left of one and the right of the other, or "packed"."""
    ids = torch.randint(1, SIZE["vocab_size"], (2, length), device=DEVICE)
    inputs = {"input_ids": ids, "labels": ids.clone(), "use_cache": False}
    if kind == "padded":
        mask = inputs["attention_mask"] = torch.ones_like(ids)
        mask[0, :3] = mask[1, -2:] = 0
        inputs["labels"][(mask * mask.roll(1, -1)) == 0] = -100
    if kind == "packed":
        inputs["position_ids"] = (torch.arange(length, device=DEVICE) % 6).repeat(2, 1)
    return inputs


def outcome(runner, model, inputs):
    """The loss, the logits of all but the padding, and the gradient of each of the model's parameters."""
    result = runner(**inputs)
    names, parameters = zip(*model.named_parameters())
    found = {"loss": result.loss, **dict(zip(names, torch.autograd.grad(result.loss, parameters)))}
    if result.logits is not None:
        found["logits"] = result.logits[inputs.get("attention_mask", inputs["input_ids"]) != 0]
    return found


def assert_same(got, expected):
    """Within float32's rounding, measured against each tensor's own size: some gradients here are tiny."""
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert got[name].shape == tensor.shape, name
        assert (got[name] - tensor).norm() < 2e-5 * tensor.norm(), name
