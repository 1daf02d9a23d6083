"""torch's `quantized_decomposed::` ops, which `torch.ao.quantization.fx._decomposed` defines.

The per-tensor ops are also bound in their overloads `.tensor` and `.tensor2`. Quantized results are equal bit for bit,
in int8, uint8, int16, int32 and fp8. The fused `quantize_per_channel_group` does not raise for a NaN. The dequantizers
have no backward of their own; for the gradient of a scale, use `backward="fused"`.

Declined: `dequantize_per_tensor` from int16 or int32 to a 16-bit float; channel scales that are not a vector; token
scales that are not (..., 1).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor

from thunder_ext import Decline

from ..blocks import Blocks, check_axis, check_groups
from ..common import UNQUANTIZED, Sampler, Samples, Value, floats, has_elements, has_rows, need, shaped, typed, wide
from ..quantization import limits
from .stepwise import (
    INTEGERS,
    STORED,
    ZERO_POINTS,
    add,
    bind,
    codes,
    inverse,
    multiply,
    narrowed,
    rounded_to_integer,
    saturated,
    scales,
    subtract,
    with_ties,
    zero_points,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

Check = Callable[..., bool | Decline]


class _Range(TypedDict):
    quant_min: Tensor | int
    quant_max: Tensor | int
    dtype: torch.dtype


class _PerTensor(_Range):
    scale: Tensor | float
    zero_point: Tensor | int


_INT8: _Range = {"quant_min": -128, "quant_max": 127, "dtype": torch.int8}
_NARROW_UINT8: _Range = {"quant_min": 2, "quant_max": 200, "dtype": torch.uint8}


def _check_range(quant_min: Tensor | int, quant_max: Tensor | int, dtype: torch.dtype) -> bool | Decline:
    if not (verdict := typed(STORED, dtype=dtype)) or isinstance(quant_min, Tensor) or isinstance(quant_max, Tensor):
        return verdict
    low, high = limits(dtype)
    return need(low <= quant_min <= quant_max <= high, f"{quant_min} to {quant_max} is not a range within {dtype}")


# Per tensor. The overloads differ in which numbers come as tensors of one element.


def _item(value: Value | float) -> Any:
    return value if isinstance(value, (int, float)) else value.reshape([])


def _float32(value: Value | float) -> Value | float:
    return float(value) if isinstance(value, (int, float)) else value.reshape([]).to(torch.float32)


def _quantize_per_tensor(
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int,
    quant_min: Tensor | int,
    quant_max: Tensor | int,
    dtype: torch.dtype,
) -> Tensor:
    # The op inverts a Python float. For a float32 scale, that rounds to the same number as inverting in float32.
    factor = 1 / scale if isinstance(scale, (int, float)) else wide(_item(scale)).reciprocal()
    steps = (input.to(torch.float32) * _float32(factor)).round() + _float32(zero_point)
    return saturated(steps, _item(quant_min), _item(quant_max), dtype)


def _check_per_tensor(
    input: Tensor, scale: Tensor | float, dtype: torch.dtype, **integers: Tensor | int
) -> bool | Decline:
    held = {name: value for name, value in {"scale": scale, **integers}.items() if isinstance(value, Tensor)}
    return (
        need(all(tensor.numel() == 1 for tensor in held.values()), f"{', '.join(held)} need one element each")
        and (floats(scale=scale) if isinstance(scale, Tensor) else need(scale != 0, "`scale` is 0"))
        and typed(ZERO_POINTS, **held)
        and _check_range(integers["quant_min"], integers["quant_max"], dtype)
    )


def _check_quantize_per_tensor(input: Tensor, **others: Unpack[_PerTensor]) -> bool | Decline:
    return typed(UNQUANTIZED, input=input) and _check_per_tensor(input, **others)


def _dequantize_per_tensor(
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int,
    quant_min: Tensor | int,
    quant_max: Tensor | int,
    dtype: torch.dtype,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    result = out_dtype or torch.float32
    # A Python number stays in float32 beside a narrower tensor.
    steps = (wide(input.to(result)) - _float32(zero_point)).to(result)
    return multiply(wide(steps), _float32(scale)).to(result)


def _check_dequantize_per_tensor(
    input: Tensor, out_dtype: torch.dtype | None, **others: Unpack[_PerTensor]
) -> bool | Decline:
    return (
        typed([others["dtype"]], input=input)
        and typed(UNQUANTIZED, out_dtype=out_dtype)
        and _check_per_tensor(input, **others)
        and need(
            input.element_size() == 1 or out_dtype in (None, torch.float32),
            f"{out_dtype} cannot hold every zero point of {input.dtype}, and torch's devices round one differently",
        )
    )


def _per_tensor_samples(held: tuple[str, ...], quantizes: bool, dtype: torch.dtype, device: torch.device) -> Samples:
    for scale, zero_point, options, shape in ((0.125, -3, _INT8, ()), (0.025, 101, _NARROW_UINT8, (1,))):
        sample: dict[str, Any] = {"scale": scale, "zero_point": zero_point, **options}
        for name in held:
            kind = torch.int64
            if name == "scale":
                kind = torch.float64 if shape else torch.float32
            sample[name] = torch.full(shape, sample[name], dtype=kind, device=device)
        if quantizes:
            yield {"input": with_ties(Sampler(dtype, device), 5, 33), **sample}
        else:
            yield {"input": codes(sample["dtype"], device, 5, 33), **sample, "out_dtype": dtype}


# Per channel, token and group. They differ in their blocks, and in whether the zero point is added before rounding.


def _dequantized(
    input: Tensor, scales: Tensor, zero_points: Tensor | None, blocks: Blocks, result: torch.dtype
) -> Tensor:
    steps = blocks.split(input)
    steps = steps if zero_points is None else subtract(steps, blocks.spread(zero_points))
    return narrowed(multiply(steps, blocks.spread(scales)).reshape(input.shape), result)


def _check_tensors(
    input: Tensor, scales: Tensor, zero_points: Tensor | None, **options: Unpack[_Range]
) -> bool | Decline:
    return (
        has_rows(input=input)
        and has_elements(input=input)
        and floats(scales=scales)
        and typed(ZERO_POINTS, zero_points=zero_points)
        and _check_range(**options)
    )


def _check_channels(
    input: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, **options: Unpack[_Range]
) -> bool | Decline:
    return (
        _check_tensors(input, scales, zero_points, **options)
        and check_axis(input, axis)
        and shaped([input.shape[axis]], scales=scales, zero_points=zero_points)
    )


def _check_tokens(input: Tensor, scales: Tensor, zero_points: Tensor, **options: Unpack[_Range]) -> bool | Decline:
    return _check_tensors(input, scales, zero_points, **options) and shaped(
        [*input.shape[:-1], 1], scales=scales, zero_points=zero_points
    )


def _group_blocks(input: Tensor, group_size: int) -> Blocks:
    return Blocks.groups(input.shape, min(group_size, input.shape[-1]))


def _check_grouped(
    input: Tensor, scales: Tensor, zero_points: Tensor | None, group_size: int, **options: Unpack[_Range]
) -> bool | Decline:
    return (
        _check_tensors(input, scales, zero_points, **options)
        and need(input.ndim == 2 and group_size > 1, "it needs a matrix, and groups of at least 2")
        and check_groups(input, min(group_size, input.shape[-1]))
        and need(
            all(
                given is None or given.numel() == math.prod(_group_blocks(input, group_size).counts)
                for given in (scales, zero_points)
            ),
            "`scales` and `zero_points` need one element per group",
        )
    )


def _quantizing(check: Check) -> Check:
    return lambda input, **others: typed(UNQUANTIZED, input=input) and check(input, **others)


def _dequantizing(check: Check, result: str) -> Check:
    # These ops leave the conversion of `input` to type promotion, which refuses fp8.
    def checker(input: Tensor, **others: Any) -> bool | Decline:
        return (
            typed(INTEGERS, input=input)
            and typed(UNQUANTIZED, **{result: others.pop(result)})
            and check(input, **others)
        )

    return checker


def _quantize_per_channel(
    input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, quant_min: int, quant_max: int, dtype: torch.dtype
) -> Tensor:
    blocks = Blocks.along(input.shape, axis)
    steps = rounded_to_integer(multiply(input.to(torch.float32), inverse(blocks.spread(scales))))
    return saturated(add(steps, blocks.spread(zero_points)), quant_min, quant_max, dtype)


def _dequantize_per_channel(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return _dequantized(input, scales, zero_points, Blocks.along(input.shape, axis), out_dtype or torch.float32)


def _quantize_per_token(
    input: Tensor, scales: Tensor, zero_points: Tensor, quant_min: int, quant_max: int, dtype: torch.dtype
) -> Tensor:
    steps = rounded_to_integer(add(multiply(input, inverse(scales)), zero_points))
    return saturated(steps, quant_min, quant_max, dtype)


def _dequantize_per_token(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    output_dtype: torch.dtype,
) -> Tensor:
    return narrowed(multiply(subtract(input, zero_points), scales), output_dtype)


def _quantize_per_channel_group(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    group_size: int,
) -> Tensor:
    blocks = _group_blocks(input, group_size)
    parts = blocks.split(input), blocks.spread(scales), blocks.spread(zero_points)
    return _quantize_per_token(*parts, quant_min, quant_max, dtype).reshape(input.shape)


def _dequantize_per_channel_group(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    group_size: int,
    output_dtype: torch.dtype,
) -> Tensor:
    return _dequantized(input, scales, zero_points, _group_blocks(input, group_size), output_dtype)


def _samples(
    shape: tuple[int, ...], result: str | None, **own: object
) -> Callable[[torch.dtype, torch.device], Samples]:
    """For a (5, 21) input whose scales have this shape. `result` names a dequantizer's output dtype."""

    def samples(dtype: torch.dtype, device: torch.device) -> Samples:
        kinds = (dtype, torch.int32, _INT8), (torch.float64, torch.int64, _NARROW_UINT8)
        for scale_dtype, zero_dtype, options in kinds:
            given = {
                "scales": scales(scale_dtype, device, *shape),
                "zero_points": zero_points(zero_dtype, device, *shape),
            }
            if result is None:
                yield {"input": with_ties(Sampler(dtype, device), 5, 21), **given, **options, **own}
            else:
                yield {"input": codes(options["dtype"], device, 5, 21), **given, **options, **own, result: dtype}

    return samples


def _choose_qparams_per_token(input: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    result = torch.float32 if input.dtype == torch.float16 else input.dtype
    amax = input.abs().amax(-1, keepdim=True).clamp(min=1e-5).to(result)
    # On CUDA torch divides by a number in this way.
    return multiply(amax, 1 / 127), (amax < 0).to(result)


def _check_choose_qparams(input: Tensor, dtype: torch.dtype) -> bool | Decline:
    return typed(UNQUANTIZED, input=input) and has_rows(input=input) and typed([torch.int8], dtype=dtype)


def _choose_qparams_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    input = Sampler(dtype, device).extreme(2, 3, 33)
    input[-1, -1] = 0
    yield {"input": input, "dtype": torch.int8}


_RANGE = "int quant_min, int quant_max, ScalarType dtype"
_OUT_DTYPE = "*, ScalarType? out_dtype=None"
_OVERLOADS = {
    "": (f"float scale, int zero_point, {_RANGE}", ()),
    ".tensor": (f"Tensor scale, Tensor zero_point, {_RANGE}", ("scale", "zero_point")),
    ".tensor2": (
        "Tensor scale, Tensor zero_point, Tensor quant_min, Tensor quant_max, ScalarType dtype",
        ("scale", "zero_point", "quant_min", "quant_max"),
    ),
}

BINDINGS = (
    *(
        bind(
            f"quantized_decomposed::quantize_per_tensor{overload}(Tensor input, {parameters}) -> Tensor",
            _quantize_per_tensor,
            _check_quantize_per_tensor,
            functools.partial(_per_tensor_samples, held, True),
        )
        for overload, (parameters, held) in _OVERLOADS.items()
    ),
    *(
        bind(
            f"quantized_decomposed::dequantize_per_tensor{overload}(Tensor input, {parameters}, {_OUT_DTYPE}) "
            "-> Tensor",
            _dequantize_per_tensor,
            _check_dequantize_per_tensor,
            functools.partial(_per_tensor_samples, held, False),
        )
        for overload, (parameters, held) in _OVERLOADS.items()
    ),
    bind(
        "quantized_decomposed::quantize_per_channel(Tensor input, Tensor scales, Tensor zero_points, int axis, "
        f"{_RANGE}) -> Tensor",
        _quantize_per_channel,
        _quantizing(_check_channels),
        _samples((21,), None, axis=1),
    ),
    bind(
        "quantized_decomposed::dequantize_per_channel(Tensor input, Tensor scales, Tensor? zero_points, int axis, "
        f"{_RANGE}, {_OUT_DTYPE}) -> Tensor",
        _dequantize_per_channel,
        _dequantizing(_check_channels, "out_dtype"),
        _samples((5,), "out_dtype", axis=0),
    ),
    bind(
        f"quantized_decomposed::quantize_per_token(Tensor input, Tensor scales, Tensor zero_points, {_RANGE}) "
        "-> Tensor",
        _quantize_per_token,
        _quantizing(_check_tokens),
        _samples((5, 1), None),
    ),
    bind(
        f"quantized_decomposed::dequantize_per_token(Tensor input, Tensor scales, Tensor zero_points, {_RANGE}, "
        "ScalarType output_dtype) -> Tensor",
        _dequantize_per_token,
        _dequantizing(_check_tokens, "output_dtype"),
        _samples((5, 1), "output_dtype"),
    ),
    bind(
        f"quantized_decomposed::quantize_per_channel_group(Tensor input, Tensor scales, Tensor zero_points, {_RANGE}, "
        "int group_size) -> Tensor",
        _quantize_per_channel_group,
        _quantizing(_check_grouped),
        _samples((5, 3), None, group_size=7),
    ),
    bind(
        "quantized_decomposed::dequantize_per_channel_group(Tensor input, Tensor scales, Tensor? zero_points, "
        f"{_RANGE}, int group_size, ScalarType output_dtype) -> Tensor",
        _dequantize_per_channel_group,
        _dequantizing(_check_grouped, "output_dtype"),
        _samples((5, 3), "output_dtype", group_size=7),
    ),
    bind(
        "quantized_decomposed::choose_qparams_per_token(Tensor input, ScalarType dtype) -> (Tensor, Tensor)",
        _choose_qparams_per_token,
        _check_choose_qparams,
        _choose_qparams_samples,
        # torch's says float64 and int64.
        replaces_fake_kernel=True,
    ),
)
