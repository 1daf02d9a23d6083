"""A norm, two gated activations and a rope as custom ops, and how they get into a Hugging Face model.

Their bodies are plain PyTorch, so that they run anywhere. To a compiler they are as opaque as a CUDA kernel.
"""

import contextlib
import sys
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

import thunder_ext
from thunder_ext import translators


def custom_op(formula):
    """The formula as an op, with a backward that is an op too."""

    def backward_kernel(grad: Tensor, tensors: list[Tensor], numbers: list[float]) -> list[Tensor]:
        _, pull_back = torch.func.vjp(lambda *given: formula(*given, *numbers), *tensors)
        return [gradient.clone(memory_format=torch.contiguous_format) for gradient in pull_back(grad)]

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*(x for x in inputs if isinstance(x, Tensor)))
        ctx.numbers = [x for x in inputs if not isinstance(x, Tensor)]

    def backward(ctx, grad):
        return *gradients(grad, list(ctx.saved_tensors), ctx.numbers), *[None] * len(ctx.numbers)

    name = f"model_ops::{formula.__name__}"
    gradients = torch.library.custom_op(f"{name}_backward", backward_kernel, mutates_args=())
    gradients.register_fake(lambda grad, tensors, numbers: [x.new_empty(x.shape) for x in tensors])
    op = torch.library.custom_op(name, formula, mutates_args=())
    op.register_fake(lambda x, *others: x.new_empty(x.shape))
    op.register_autograd(backward, setup_context=setup_context)
    return op


@custom_op
def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    h = x.float()
    normed = h * (h.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (normed * (weight.float() + offset)).to(x.dtype).contiguous()


@custom_op
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (functional.silu(gate.float()) * up.float()).to(gate.dtype).contiguous()


@custom_op
def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return (functional.gelu(gate.float(), approximate="tanh") * up.float()).to(gate.dtype).contiguous()


@custom_op
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    return (x.float() * cos.float() + torch.cat([-second, first], -1) * sin.float()).to(x.dtype).contiguous()


FAMILIES = {
    rms_norm: translators.rms_norm,
    swiglu: translators.swiglu,
    geglu: translators.geglu.fix(approximate="tanh"),
    rope: translators.rope,
}


def register(backward="original"):
    return [thunder_ext.register(op, family, backward=backward) for op, family in FAMILIES.items()]


@contextlib.contextmanager
def registered(backward="original"):
    with contextlib.ExitStack() as stack:
        for registration in register(backward):
            stack.enter_context(registration)
        yield


def llama_norm(self, x):
    return rms_norm(x, self.weight, self.variance_epsilon, 0.0)


def gemma_norm(self, x):
    return rms_norm(x, self.weight, self.eps, 1.0)


def llama_mlp(self, x):
    return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


def gemma_mlp(self, x):
    return self.down_proj(geglu(self.gate_proj(x), self.up_proj(x)))


def rotary(q, k, cos, sin, unsqueeze_dim=1):
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return rope(q, cos, sin), rope(k, cos, sin)


LLAMA_LIKE = (llama_norm, llama_mlp, "silu")
GEMMA_LIKE = (gemma_norm, gemma_mlp, "gelu_pytorch_tanh")
MODEL_TYPES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), LLAMA_LIKE),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), GEMMA_LIKE),
}


@contextlib.contextmanager
def patched(model):
    """Inside, the model's norms, gated activations and ropes are the ops above."""
    config = model.config
    if config.model_type not in MODEL_TYPES:
        raise ValueError(f"These ops do not fit a {config.model_type} model. They fit {', '.join(MODEL_TYPES)}.")
    norm, mlp, activation = MODEL_TYPES[config.model_type]
    if (found := getattr(config, "hidden_activation", None) or config.hidden_act) != activation:
        raise ValueError(f"This model's activation is {found}, and the op for a {config.model_type} is {activation}.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys.modules[type(model).__module__], "apply_rotary_pos_emb", rotary))
        for kind in {type(module) for module in model.modules()}:
            if kind.__name__.endswith(("RMSNorm", "MLP")):
                stack.enter_context(mock.patch.object(kind, "forward", mlp if kind.__name__.endswith("MLP") else norm))
        yield
