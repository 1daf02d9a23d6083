"""The `_C::` norms, activations, rotary embedding and fp8 quantizers of vLLM 0.19.1 to 0.36. All write in place.

Some kernels changed their arithmetic and kept their schema, so the release chooses. For the quantizers a sample tells
the variants apart, and the check before first use declines a wrong choice.
The samples reach the real kernels, which check little: they are contiguous, of one dtype, and of rank 2 or 3.

The quantizers write float8_e4m3fn with float32 scales. On Blackwell, 0.36's static, dynamic and per-token quantizers
are declined. So are mixed dtypes; odd widths; a weight that is not a vector; a destination of another shape than the
result; and a rotated query or key, or column-major scales, that are inputs of the compiled function.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from thunder_ext import Binding, Decline, Schema, Translation

from ..activations import packed_formula
from ..blocks import Blocks, check_groups
from ..common import UNQUANTIZED, Sampler, Samples, Value, has_elements, has_rows, need, shaped, typed, wide
from ..formula import Expr, cat, where
from ..norms import add_rms_norm_formula, rms_norm_formula
from ..rope import cached_rope, look_up, rotated
from .stepwise import bind, scales

_FP8, _FP8_MAX = torch.float8_e4m3fn, 448.0


def installed_release() -> tuple[int, ...]:
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version("vllm"))[:2]))
    except metadata.PackageNotFoundError:
        # Its library was loaded by hand.
        norm = getattr(torch.ops._C, "rms_norm", None)
        return (0, 36) if norm is not None and "Tensor? weight" in str(norm.default._schema) else (0, 19)


@dataclass(frozen=True)
class _ByRelease:
    family_for: Callable[[tuple[int, ...]], Any]

    @property
    def samples(self) -> object:
        return self.family_for(installed_release()).samples

    def fit(self, schema: Schema) -> Translation:
        translation: Translation = self.family_for(installed_release()).fit(schema)
        return translation


def _by_release(
    schema: str,
    reference_for: Callable[[tuple[int, ...]], Callable[..., object]],
    checker: Callable[..., bool | Decline],
    samples: Callable[[torch.dtype, torch.device], Samples],
    *written: str,
) -> Binding:
    """`bind`, with a reference that depends on the release."""
    return Binding(
        schema, _ByRelease(lambda release: bind(schema, reference_for(release), checker, samples, *written).translation)
    )


def _check_input(input: Tensor) -> bool | Decline:
    return (
        typed(UNQUANTIZED, input=input)
        and need(input.ndim >= 2, f"`input` has shape {list(input.shape)}, with no dimension for tokens")
        and has_elements(input=input)
    )


def _rounds_before_weight(release: tuple[int, ...]) -> bool:
    return release < (0, 20) or release == (0, 23)


def _rms_norm(release: tuple[int, ...]) -> Callable[..., object]:
    def reference(result: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        return rms_norm_formula(input, weight, epsilon, 0.0, _rounds_before_weight(release)).to(input.dtype)

    return reference


def _check_norm(input: Tensor, weight: Tensor | None, epsilon: float, **like_input: Tensor) -> bool | Decline:
    return (
        _check_input(input)
        and typed([input.dtype], weight=weight, **like_input)
        and shaped(input.shape[-1:], weight=weight)
        and shaped(input.shape, **like_input)
    )


def _norm_samples(second: str, weight_is_optional: bool, dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    # A multiple of 8 takes the vectorized kernel, and an odd width the other.
    for input, epsilon in ((new(2, 3, 64), 1e-2), (new.extreme(5, 33), 1e-6)):
        yield {"input": input, second: new(*input.shape), "weight": new(input.shape[-1]), "epsilon": epsilon}
    if weight_is_optional:
        yield {"input": new(5, 64), second: new(5, 64), "weight": None, "epsilon": 1e-2}


def _fused_add_rms_norm(release: tuple[int, ...]) -> Callable[..., object]:
    def reference(input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float) -> tuple[Tensor, Tensor]:
        normed, total = add_rms_norm_formula(input, residual, weight, epsilon, 0.0, _rounds_before_weight(release))
        return normed.to(input.dtype), total

    return reference


def _norms(weight: str) -> tuple[Binding, Binding]:
    return (
        _by_release(
            f"_C::rms_norm(Tensor! result, Tensor input, {weight} weight, float epsilon) -> ()",
            _rms_norm,
            _check_norm,
            functools.partial(_norm_samples, "result", weight == "Tensor?"),
            "result",
        ),
        _by_release(
            f"_C::fused_add_rms_norm(Tensor! input, Tensor! residual, {weight} weight, float epsilon) -> ()",
            _fused_add_rms_norm,
            _check_norm,
            functools.partial(_norm_samples, "residual", weight == "Tensor?"),
            "input",
            "residual",
        ),
    )


def _gated(name: str, destination: str, kind: str) -> Binding:
    def reference(out: Tensor, input: Tensor) -> Tensor:
        return packed_formula(input, None, round_activation=True, approximate=kind).to(input.dtype)

    def check(out: Tensor, input: Tensor) -> bool | Decline:
        return (
            typed(UNQUANTIZED, input=input)
            and has_rows(input=input)
            and need(input.shape[-1] % 2 == 0, f"`input` has the odd width {input.shape[-1]}")
            and typed([input.dtype], **{destination: out})
            and shaped([*input.shape[:-1], input.shape[-1] // 2], **{destination: out})
        )

    def samples(dtype: torch.dtype, device: torch.device) -> Samples:
        new = Sampler(dtype, device)
        yield {"out": new(2, 3, 32), "input": new(2, 3, 64, scale=2)}
        yield {"out": new(5, 33), "input": new.extreme(5, 66)}

    return bind(f"_C::{name}(Tensor! {destination}, Tensor input) -> ()", reference, check, samples, destination)


def _heads(x: Value, positions: Value, head_size: int) -> Value:
    return x.reshape([*positions.shape, math.prod(x.shape[positions.ndim :]) // head_size, head_size])


def _rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> tuple[Tensor | None, ...]:
    cos, sin = look_up(positions, cos_sin_cache)
    sin = -sin if inverse else sin

    def turned(x: Tensor) -> Tensor:
        heads = _heads(x, positions, head_size)
        rest = heads.narrow(-1, rope_dim_offset, head_size - rope_dim_offset) if rope_dim_offset else heads
        rest = rotated(rest, cos, sin, not is_neox, cos_sin_cache.shape[-1])
        if rope_dim_offset:
            join: Callable[..., Tensor] = cat if isinstance(x, Expr) else torch.cat
            rest = join([heads.narrow(-1, 0, rope_dim_offset).to(rest.dtype), rest], -1)
        return rest.reshape(x.shape)

    return tuple(None if x is None else turned(x) for x in (query, key))


def _check_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int,
    inverse: bool,
) -> bool | Decline:
    assert cached_rope.checker is not None
    verdict = (
        typed([torch.int64], positions=positions)
        and need(positions.ndim in (1, 2), f"`positions` has {positions.ndim} dimensions, not 1 or 2")
        and has_elements(positions=positions, query=query)
        and need(head_size > 0, f"`head_size` is {head_size}")
        and typed(UNQUANTIZED, query=query)
        and typed([query.dtype], key=key, cos_sin_cache=cos_sin_cache)
    )
    for name, x in (("query", query), ("key", key)):
        if verdict and x is not None:
            per_token = list(x.shape[positions.ndim :])
            is_heads = per_token[1:] == [head_size] or (len(per_token) == 1 and per_token[0] % head_size == 0)
            verdict = need(
                x.shape[: positions.ndim] == positions.shape and is_heads,
                f"`{name}` has shape {list(x.shape)}, not heads of size {head_size} for each position",
            ) and cached_rope.checker(_heads(x, positions, head_size), positions, cos_sin_cache, not is_neox)
    return verdict and need(
        0 <= rope_dim_offset <= head_size - cos_sin_cache.shape[-1],
        f"`rope_dim_offset` is {rope_dim_offset}, which puts the rotated part outside the head",
    )


def _rotary_embedding_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)

    def cache(width: int) -> Tensor:
        angles = wide(new(9, width // 2, scale=3))
        return torch.cat((angles.cos(), angles.sin()), -1).to(dtype)

    whole = {"head_size": 16, "cos_sin_cache": cache(16), "is_neox": True}
    yield {"positions": new.integers([8, 0, 3, 3, 1]), "query": new(5, 64), "key": new(5, 32), **whole}
    partial = {"head_size": 11, "cos_sin_cache": cache(6), "is_neox": False}
    yield {"positions": new.integers([[0, 1, 2], [6, 2, 4]]), "query": new(2, 3, 3, 11), "key": None, **partial}
    shifted = {"head_size": 16, "cos_sin_cache": cache(8), "is_neox": False, "rope_dim_offset": 6, "inverse": True}
    yield {"positions": new.integers([8, 0, 3]), "query": new(3, 4, 16), "key": new(3, 2, 16), **shifted}


def _choose(condition: Value, if_true: float, if_false: Value | float) -> Value:
    return (where if isinstance(condition, Expr) else torch.where)(condition, if_true, if_false)


def _to_fp8(values: Tensor, low: float = -_FP8_MAX, high: float = _FP8_MAX, *, nan: float = _FP8_MAX) -> Tensor:
    # The kernels clamp with fminf and fmaxf, so a NaN becomes the bound that they apply first.
    return _choose(values.isnan(), nan, values.clamp(low, high)).to(_FP8)


def _magnitudes(input: Tensor) -> Tensor:
    """With a NaN as 0, since the kernels' maximum passes over it."""
    return _choose(input.isnan(), 0.0, wide(input).abs())


def _divided(values: Tensor, number: float) -> Tensor:
    """A true division. Given a Python number, torch on CUDA would multiply by its reciprocal."""
    return values / (number if isinstance(values, Expr) else torch.full_like(values, number))


def _check_fp8(result: Tensor, input: Tensor, **float32: Tensor | None) -> bool | Decline:
    return (
        _check_input(input)
        and typed([_FP8], result=result)
        and shaped(input.shape, result=result)
        and typed([torch.float32], **float32)
    )


def _fp8_sample(input: Tensor, *scale_shape: int, names: tuple[str, str] = ("result", "scale")) -> dict[str, Tensor]:
    result = torch.zeros_like(input, dtype=_FP8)
    return {"input": input, names[0]: result, names[1]: scales(torch.float32, input.device, *scale_shape)}


def _with_zeros(input: Tensor) -> Tensor:
    input[-1] = 0
    return input


def _with_nans(input: Tensor) -> Tensor:
    """From Blackwell on, the newer kernels keep a NaN in rows of this width. The check before first use sees that."""
    input[0, ..., ::2] = math.nan
    return input


def _reciprocal(scale: Tensor, zero_stays: bool) -> Tensor:
    return _choose(scale == 0.0, 0.0, scale.reciprocal()) if zero_stays else scale.reciprocal()


def _static_blocks(input: Tensor, scale: Tensor, group_shape: Sequence[int] | None) -> Blocks | None:
    """Over the input as a matrix of tokens. None where the op raises."""
    matrix = [math.prod(input.shape[:-1]), input.shape[-1]]
    if math.prod(scale.shape) == 1:
        return Blocks(matrix, [1, 1])
    if group_shape is None:
        return Blocks(matrix, scale.shape) if scale.ndim == 2 else None
    if len(group_shape) != 2:
        return None
    groups = [size if group == -1 else group for size, group in zip(matrix, group_shape)]
    if any(group <= 0 or size % group for size, group in zip(matrix, groups)):
        return None
    counts = [size // group for size, group in zip(matrix, groups)]
    fits = list(scale.shape) == counts or (1 in counts and list(scale.shape) == [math.prod(counts)])
    return Blocks(matrix, counts) if fits else None


def _static_fp8_quant(release: tuple[int, ...]) -> Callable[..., object]:
    def reference(result: Tensor, input: Tensor, scale: Tensor, group_shape: Sequence[int] | None = None) -> Tensor:
        blocks = _static_blocks(input, scale, group_shape)
        assert blocks is not None
        # Only the vectorized path looks for a zero.
        zero_stays = release >= (0, 34) and input.shape[-1] // blocks.counts[-1] % 16 == 0
        if math.prod(blocks.counts) == 1:
            return _to_fp8(wide(input) * _reciprocal(scale.reshape([]), zero_stays))
        scaled = wide(blocks.split(input)) * _reciprocal(blocks.spread(scale), zero_stays)
        return _to_fp8(scaled.reshape(input.shape))

    return reference


def _check_static(result: Tensor, input: Tensor, scale: Tensor, group_shape: Sequence[int] | None) -> bool | Decline:
    if not (verdict := _check_fp8(result, input, scale=scale)):
        return verdict
    if (blocks := _static_blocks(input, scale, group_shape)) is None:
        return Decline(f"a `scale` of shape {list(scale.shape)} does not match the `group_shape` {group_shape}")
    return blocks.check()


def _static_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    yield _fp8_sample(new.extreme(5, 33), 1)
    yield _fp8_sample(new(2, 3, 32), 3, 2)
    yield {**_fp8_sample(new(5, 21), 21), "group_shape": (-1, 1)}
    yield _fp8_sample(_with_nans(new(3, 32)), 1)
    for width in (32, 21):
        sample = _fp8_sample(new(3, width), 3, 1)
        yield {**sample, "scale": _with_zeros(sample["scale"])}


def _dynamic_fp8_quant(release: tuple[int, ...]) -> Callable[..., object]:
    def reference(result: Tensor, input: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        found = _divided(_magnitudes(input).amax(list(range(input.ndim))), _FP8_MAX)
        return _to_fp8(wide(input) * _reciprocal(found, release >= (0, 34))), found.reshape(scale.shape)

    return reference


def _check_dynamic(result: Tensor, input: Tensor, scale: Tensor) -> bool | Decline:
    return _check_fp8(result, input, scale=scale) and need(scale.numel() == 1, "`scale` needs one element")


def _dynamic_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    yield _fp8_sample(_with_zeros(new(5, 33, scale=300)), 1)
    yield _fp8_sample(new.extreme(2, 3, 32), 1)
    yield _fp8_sample(_with_nans(new(3, 32)), 1)
    yield _fp8_sample(new(3, 32, scale=0), 1)


def _per_token_fp8_quant(
    result: Tensor, input: Tensor, scale: Tensor, scale_ub: Tensor | None
) -> tuple[Tensor, Tensor]:
    amax = _magnitudes(input).amax(-1, keepdim=True)
    amax = amax if scale_ub is None else amax.minimum(scale_ub.reshape([]))
    found = _divided(amax, _FP8_MAX).clamp(min=1 / (_FP8_MAX * 512))
    return _to_fp8(wide(input) / found), found.reshape(scale.shape)


def _check_per_token(result: Tensor, input: Tensor, scale: Tensor, scale_ub: Tensor | None) -> bool | Decline:
    return (
        _check_fp8(result, input, scale=scale, scale_ub=scale_ub)
        and need(scale.numel() == math.prod(input.shape[:-1]), "`scale` needs one element per token")
        and need(scale_ub is None or scale_ub.numel() == 1, "`scale_ub` needs one element")
    )


def _per_token_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    yield {**_fp8_sample(_with_zeros(new.extreme(5, 33)), 5, 1), "scale_ub": None}
    bound = torch.full((1,), 2.0, dtype=torch.float32, device=device)
    yield {**_fp8_sample(new(2, 3, 32), 6, 1), "scale_ub": bound}
    yield {**_fp8_sample(_with_nans(new(3, 32)), 3, 1), "scale_ub": None}


def _per_group_fp8_quant(release: tuple[int, ...]) -> Callable[..., object]:
    def reference(
        input: Tensor,
        output_q: Tensor,
        output_s: Tensor,
        group_size: int,
        eps: float = 1e-10,
        fp8_min: float = -_FP8_MAX,
        fp8_max: float = _FP8_MAX,
        scale_ue8m0: bool = False,
        dummy_is_scale_transposed: bool = False,
        dummy_is_tma_aligned: bool = False,
    ) -> tuple[Tensor, Tensor]:
        groups = input.unflatten(-1, [input.shape[-1] // group_size, group_size])
        found = _divided(_magnitudes(groups).amax(-1, keepdim=True).clamp(min=eps), fp8_max)
        if scale_ue8m0:
            found = _up_to_power_of_two(found.clamp(min=1e-10))
        scaled = wide(groups) * found.reciprocal() if release >= (0, 33) else wide(groups) / found
        q = _to_fp8(scaled.reshape(input.shape), fp8_min, fp8_max, nan=fp8_min)
        return q, found.reshape(output_s.shape)

    return reference


def _up_to_power_of_two(values: Value) -> Value:
    for step in ("log2", "ceil", "exp2"):
        values = values.apply(step, values) if isinstance(values, Expr) else getattr(values, step)()
    return values


def _check_per_group(
    input: Tensor, output_q: Tensor, output_s: Tensor, group_size: int, fp8_min: float, fp8_max: float, **others: object
) -> bool | Decline:
    return (
        _check_fp8(output_q, input, output_s=output_s)
        and check_groups(input, group_size)
        and shaped([math.prod(input.shape[:-1]), input.shape[-1] // group_size], output_s=output_s)
        and need(-_FP8_MAX <= fp8_min < 0 < fp8_max <= _FP8_MAX, f"{fp8_min} to {fp8_max} is not a range within {_FP8}")
    )


def _per_group_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new, names = Sampler(dtype, device), ("output_q", "output_s")
    yield {**_fp8_sample(_with_zeros(new.extreme(5, 384)), 5, 3, names=names), "group_size": 128}
    yield {**_fp8_sample(new(3, 64), 3, 2, names=names), "group_size": 32, "scale_ue8m0": True}
    # A product with the reciprocal differs from a quotient only at ties, unless the reciprocal overflows, as here.
    yield {**_fp8_sample(new(4, 128, scale=1e-37), 4, 1, names=names), "group_size": 128, "eps": 1e-37}


BINDINGS = (
    *_norms("Tensor"),
    *_norms("Tensor?"),
    _gated("silu_and_mul", "result", "silu"),
    _gated("gelu_and_mul", "out", "none"),
    _gated("gelu_tanh_and_mul", "out", "tanh"),
    *(
        bind(
            "_C::rotary_embedding(Tensor positions, Tensor! query, Tensor!? key, int head_size, Tensor cos_sin_cache, "
            f"bool is_neox{more}) -> ()",
            _rotary_embedding,
            _check_rotary_embedding,
            _rotary_embedding_samples,
            "query",
            "key",
        )
        for more in ("", ", int rope_dim_offset=0, bool inverse=False")
    ),
    *(
        _by_release(
            f"_C::static_scaled_fp8_quant(Tensor! result, Tensor input, Tensor scale, {pair}? group_shape=None) -> ()",
            _static_fp8_quant,
            _check_static,
            _static_samples,
            "result",
        )
        for pair in ("(int, int)", "int[]")
    ),
    _by_release(
        "_C::dynamic_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale) -> ()",
        _dynamic_fp8_quant,
        _check_dynamic,
        _dynamic_samples,
        "result",
        "scale",
    ),
    bind(
        "_C::dynamic_per_token_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale, Tensor? scale_ub) -> ()",
        _per_token_fp8_quant,
        _check_per_token,
        _per_token_samples,
        "result",
        "scale",
    ),
    _by_release(
        "_C::per_token_group_fp8_quant(Tensor input, Tensor! output_q, Tensor! output_s, int group_size, float eps, "
        "float fp8_min, float fp8_max, bool scale_ue8m0, bool dummy_is_scale_transposed, bool dummy_is_tma_aligned) "
        "-> ()",
        _per_group_fp8_quant,
        _check_per_group,
        _per_group_samples,
        "output_q",
        "output_s",
    ),
)
