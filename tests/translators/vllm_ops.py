"""vLLM's `_C::` ops: the real ones where they can be had, and otherwise stand-ins that follow its 0.19.1 kernels."""

import contextlib
import functools
import importlib
import os

import torch
from torch.nn import functional

FP8_MAX = torch.tensor(448.0)


def _norm(x, weight, epsilon, rounds):
    h = x.float()
    h = h / torch.sqrt((h * h).sum(-1, keepdim=True) / x.shape[-1] + epsilon)
    return h if weight is None else (h.to(x.dtype) if rounds else h) * weight


def rms_norm(result, input, weight, epsilon, rounds=True):
    result.copy_(_norm(input, weight, epsilon, rounds))


def fused_add_rms_norm(input, residual, weight, epsilon, rounds=True):
    residual += input
    input.copy_(_norm(residual, weight, epsilon, rounds))


def _act_and_mul(activation):
    def kernel(out, input):
        d = input.shape[-1] // 2
        out.copy_(activation(input[..., :d].float()).to(input.dtype) * input[..., d:])

    return kernel


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox, offset=0, inverse=False):
    half = cos_sin_cache.shape[1] // 2
    for tensor in (query,) if key is None else (query, key):
        heads = tensor.reshape(positions.numel(), -1, head_size).clone()
        for token, position in enumerate(positions.flatten().tolist()):
            for pair in range(half):
                i, j = (pair, half + pair) if is_neox else (2 * pair, 2 * pair + 1)
                cos, sin = cos_sin_cache[position, pair], cos_sin_cache[position, half + pair]
                i, j, sin = i + offset, j + offset, -sin if inverse else sin
                x, y = heads[token, :, i], heads[token, :, j]
                heads[token, :, i], heads[token, :, j] = x * cos - y * sin, y * cos + x * sin
        tensor.copy_(heads.view(tensor.shape))


def _store(result, values):
    limit = FP8_MAX.to(values.device)
    result.copy_(torch.fmax(-limit, torch.fmin(values, limit)).view(result.shape))


def _absmax(rows):
    return rows.abs().nan_to_num(nan=0.0, posinf=torch.inf).amax(-1, keepdim=True)


def _rows(input, width=None):
    return input.float().reshape(-1, width or input.shape[-1])


def static_scaled_fp8_quant(result, input, scale, group_shape=None, minds_zero=False):
    x = _rows(input)
    m, n = x.shape
    if scale.numel() == 1:
        group_m, group_n = m, n
    elif group_shape is None:
        group_m, group_n = m // scale.shape[0], n // scale.shape[1]
    else:
        group_m, group_n = m if group_shape[0] == -1 else group_shape[0], n if group_shape[1] == -1 else group_shape[1]
    each = scale.reshape(m // group_m, n // group_n).repeat_interleave(group_m, 0).repeat_interleave(group_n, 1)
    _store(result, x * (1.0 / each).masked_fill((each == 0) & (minds_zero and group_n % 16 == 0), 0))


def dynamic_scaled_fp8_quant(result, input, scale, minds_zero=False):
    x = _rows(input)
    scale.copy_((_absmax(x) / FP8_MAX.to(x.device)).max())
    _store(result, x * (0.0 if minds_zero and scale == 0 else 1.0 / scale))


def dynamic_per_token_scaled_fp8_quant(result, input, scale, scale_ub):
    x, limit = _rows(input), FP8_MAX.to(input.device)
    found = _absmax(x) if scale_ub is None else torch.fmin(_absmax(x), scale_ub)
    found = torch.fmax(found / limit, 1.0 / (limit * 512.0))
    scale.copy_(found.view(scale.shape))
    _store(result, x / found)


def per_token_group_fp8_quant(
    input, output_q, output_s, group_size, eps, fp8_min, fp8_max, scale_ue8m0, *dummies, divides=True
):
    x = _rows(input, group_size)
    found = torch.fmax(_absmax(x), x.new_tensor(eps)) / x.new_tensor(fp8_max)
    if scale_ue8m0:
        found = 2 ** torch.ceil(torch.log2(torch.fmax(found, x.new_tensor(1e-10))))
    output_s.copy_(found.view(output_s.shape))
    x = x / found if divides else x * (1.0 / found)
    output_q.copy_(torch.fmin(torch.fmax(x, x.new_tensor(fp8_min)), x.new_tensor(fp8_max)).view(input.shape))


STAND_INS = {
    "rms_norm(Tensor! result, Tensor input, Tensor weight, float epsilon)": rms_norm,
    "fused_add_rms_norm(Tensor! input, Tensor! residual, Tensor weight, float epsilon)": fused_add_rms_norm,
    "silu_and_mul(Tensor! result, Tensor input)": _act_and_mul(lambda x: x / (1 + torch.exp(-x))),
    "gelu_and_mul(Tensor! out, Tensor input)": _act_and_mul(lambda x: x * 0.5 * (1 + torch.erf(x / 2**0.5))),
    "gelu_tanh_and_mul(Tensor! out, Tensor input)": _act_and_mul(lambda x: functional.gelu(x, approximate="tanh")),
    "rotary_embedding(Tensor positions, Tensor! query, Tensor!? key, int head_size, Tensor cos_sin_cache, "
    "bool is_neox)": rotary_embedding,
    "static_scaled_fp8_quant(Tensor! result, Tensor input, Tensor scale, (int, int)? group_shape=None)": (
        static_scaled_fp8_quant
    ),
    "dynamic_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale)": dynamic_scaled_fp8_quant,
    "dynamic_per_token_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale, Tensor? scale_ub)": (
        dynamic_per_token_scaled_fp8_quant
    ),
    "per_token_group_fp8_quant(Tensor input, Tensor! output_q, Tensor! output_s, int group_size, float eps, "
    "float fp8_min, float fp8_max, bool scale_ue8m0, bool dummy_is_scale_transposed, bool dummy_is_tma_aligned)": (
        per_token_group_fp8_quant
    ),
}


def as_in_0_36(schema, stand_in):
    """One of `STAND_INS`, as vLLM 0.36's source has it."""
    for old, new in (
        ("Tensor weight", "Tensor? weight"),
        ("bool is_neox", "bool is_neox, int rope_dim_offset=0, bool inverse=False"),
        ("(int, int)?", "int[]?"),
    ):
        schema = schema.replace(old, new)
    changes = {
        rms_norm: {"rounds": False},
        fused_add_rms_norm: {"rounds": False},
        static_scaled_fp8_quant: {"minds_zero": True},
        dynamic_scaled_fp8_quant: {"minds_zero": True},
        per_token_group_fp8_quant: {"divides": False},
    }
    return schema, functools.partial(stand_in, **changes.get(stand_in, {}))


def _with_the_kernels_limits(kernel):
    def checked(*args):
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if any(tensor.dtype == torch.float64 for tensor in tensors):
            raise NotImplementedError("vLLM has no float64 kernels")
        if any(tensor.ndim > 1 and tensor.shape[-1] > 1 and tensor.stride(-1) != 1 for tensor in tensors[:2]):
            raise RuntimeError("the last dimension must be contiguous")
        kernel(*args)

    return checked


if path := os.environ.get("THUNDER_EXT_VLLM_LIBRARY"):
    torch.ops.load_library(path)
elif torch.cuda.is_available():
    for module in ("vllm._C", "vllm._C_stable_libtorch"):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)

ARE_REAL = hasattr(torch.ops._C, "rms_norm")
if not ARE_REAL:
    _library = torch.library.Library("_C", "FRAGMENT")
    for schema, stand_in in STAND_INS.items():
        name = _library.define(f"{schema} -> ()")
        for key in ("CPU", "CUDA"):
            _library.impl(name, _with_the_kernels_limits(stand_in), key)
