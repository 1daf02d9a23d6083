"""Hugging Face models as they are written give eager's results and gradients, on padded batches."""

import pytest
import torch

from tests.support import DEVICE, compiled, jit
from tests.tiny_models import SIZE, batch, transformers, with_random_gains
from thunder_ext import Plugin, explain

pytestmark = [pytest.mark.nvfuser, pytest.mark.slow, pytest.mark.filterwarnings("error::thunder_ext.FallbackWarning")]

DECODER = SIZE | {"num_hidden_layers": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
ENCODER |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "rope_theta": 1e4}


def text():
    return batch("padded")


def masked_text():
    return {name: value for name, value in text().items() if name != "use_cache"}


def images():
    return {"pixel_values": torch.randn(2, 3, 16, 16, device=DEVICE), "labels": torch.tensor([0, 1], device=DEVICE)}


def speech():
    labels = text()["labels"][:, 3:].contiguous()
    return {"input_features": torch.randn(2, 8, 24, device=DEVICE), "labels": labels, "use_cache": False}


def decoder(kind, **changes):
    return "CausalLM", kind, DECODER | changes, text


FAMILIES = {
    "llama": decoder("llama"),
    "qwen3": decoder("qwen3"),
    "gemma2": decoder("gemma2", sliding_window=8, attn_implementation="eager"),
    "gemma3": decoder("gemma3_text", sliding_window=8),
    "phi3": decoder("phi3"),
    "phi3 with a long rope": decoder("phi3", original_max_position_embeddings=8, rope_parameters=LONG_ROPE),
    "mixtral": decoder("mixtral", num_local_experts=4),
    "qwen3_moe": decoder("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32),
    "gpt2": (
        "CausalLM",
        "gpt2",
        {"vocab_size": 128, "n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}
        | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
        text,
    ),
    "mamba": (
        "CausalLM",
        "mamba",
        {"vocab_size": 128, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
        text,
    ),
    "bert": ("MaskedLM", "bert", ENCODER | {"vocab_size": 128}, masked_text),
    "vit": ("ImageClassification", "vit", ENCODER | {"image_size": 16, "patch_size": 4}, images),
    "resnet": (
        "ImageClassification",
        "resnet",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1]},
        images,
    ),
    "t5": (
        "Seq2SeqLM",
        "t5",
        {"vocab_size": 128, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
        | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
        text,
    ),
    "whisper": (
        "SpeechSeq2Seq",
        "whisper",
        {"vocab_size": 128, "num_mel_bins": 8, "d_model": 32, "max_source_positions": 12, "max_target_positions": 16}
        | {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("ffn_dim", 64))}
        | {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "decoder_start_token_id": 1}
        | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
        speech,
    ),
}
FRONTS = {"backend": compiled, "jit": lambda model: jit(model, executors=Plugin().executors())}


def outcome(runner, model, inputs):
    result = runner(**inputs)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(result.loss, [*trained.values()], allow_unused=True)
    logits = result.logits[inputs["attention_mask"] != 0] if "attention_mask" in inputs else result.logits
    return {"loss": result.loss, "logits": logits, **dict(model.named_buffers())}, dict(zip(trained, gradients))


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_forward_and_backward(family, front):
    task, kind, settings, make_inputs = FAMILIES[family]

    def build():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **settings)
        return with_random_gains(getattr(transformers, f"AutoModelFor{task}").from_config(config)).train()

    model, eager, inputs = build(), build(), make_inputs()
    results, gradients = outcome(runner := FRONTS[front](model), model, inputs)
    expected_results, expected_gradients = outcome(eager, eager, inputs)
    torch.testing.assert_close(results, expected_results, rtol=1e-4, atol=1e-5)
    # Some are zero but for rounding, such as that of a key's bias.
    floor = 1e-6 * max(grad.norm() for grad in expected_gradients.values() if grad is not None)
    for name, expected in expected_gradients.items():
        assert (gradients[name] is None) == (expected is None), name
        assert expected is None or (gradients[name] - expected).norm() < 1e-4 * expected.norm() + floor, name
    report = explain(runner)
    # Between a ResNet's convolutions and batch norms no two ops are left to fuse.
    assert [bool(report.regions), bool(report.backward_regions)] == [family != "resnet"] * 2
