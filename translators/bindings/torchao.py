"""torchao 0.18's affine quantizers, which `torchao.quantization.quant_primitives` defines.

Quantized results are equal bit for bit, in int8, uint8, int16, int32 and fp8. Only `dequantize_affine` has a backward
of its own; for the gradient of the fp8 dequantizer's scale, use `backward="fused"`.

Declined: blocks that need over 8 dimensions; an fp8 scale that is float64, or has neither one element nor the input's
rank.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypedDict

import torch
from torch import Tensor

from thunder_ext import Decline

from ..blocks import Blocks
from ..common import UNQUANTIZED, Sampler, Samples, broadcast_to, floats, has_elements, need, typed
from ..quantization import FP8, limits
from .stepwise import (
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


class _Blockwise(TypedDict):
    block_size: Sequence[int]
    scale: Tensor
    zero_point: Tensor | None


def _blocks(input: Tensor, block_size: Sequence[int]) -> Blocks:
    return Blocks(input.shape, [size // block for size, block in zip(input.shape, block_size)])


def _check_blocks(input: Tensor, block_size: Sequence[int], scale: Tensor, zero_point: Tensor | None) -> bool | Decline:
    tiles = len(block_size) == input.ndim and all(b > 0 and size % b == 0 for size, b in zip(input.shape, block_size))
    return (
        has_elements(input=input)
        and need(tiles, f"blocks of {list(block_size)} do not tile the shape {list(input.shape)}")
        and _blocks(input, block_size).check()
        and floats(scale=scale)
        and typed(ZERO_POINTS, zero_point=zero_point)
        and need(zero_point is None or zero_point.numel() == scale.numel(), "`zero_point` and `scale` differ in size")
    )


def _quantize_affine(
    input: Tensor,
    block_size: list[int],
    scale: Tensor,
    zero_point: Tensor,
    output_dtype: torch.dtype,
    quant_min: float | None = None,
    quant_max: float | None = None,
) -> Tensor:
    blocks, (low, high) = _blocks(input, block_size), limits(output_dtype)
    steps = rounded_to_integer(multiply(blocks.split(input), inverse(blocks.spread(scale))))
    steps = add(steps, blocks.spread(zero_point)).reshape(input.shape)
    low, high = low if quant_min is None else quant_min, high if quant_max is None else quant_max
    return saturated(steps, low, high, output_dtype)


def _check_quantize_affine(
    input: Tensor,
    output_dtype: torch.dtype,
    quant_min: float | None,
    quant_max: float | None,
    **others: Unpack[_Blockwise],
) -> bool | Decline:
    return (
        typed(UNQUANTIZED, input=input)
        and typed(STORED, output_dtype=output_dtype)
        and need(others["zero_point"] is not None, "`zero_point` is None")
        and _check_blocks(input, **others)
    )


def _quantize_affine_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    given = {"scale": scales(dtype, device, 5, 3), "zero_point": zero_points(torch.int32, device, 5, 3)}
    yield {"input": with_ties(new, 5, 21), "block_size": [1, 7], **given, "output_dtype": torch.int8}
    given = {"scale": scales(torch.float32, device, 2), "zero_point": zero_points(torch.int8, device, 2)}
    narrow = {"output_dtype": torch.uint8, "quant_min": 0, "quant_max": 15}
    yield {"input": with_ties(new, 6, 11), "block_size": [3, 11], **given, **narrow}


def _dequantize_affine(
    input: Tensor,
    block_size: list[int],
    scale: Tensor,
    zero_point: Tensor | None,
    input_dtype: torch.dtype,
    quant_min: float | None = None,
    quant_max: float | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    blocks = _blocks(input, block_size)
    steps = blocks.split(input).to(output_dtype)
    steps = steps if zero_point is None else subtract(steps, blocks.spread(zero_point).to(output_dtype))
    return narrowed(multiply(steps, blocks.spread(scale)).reshape(input.shape), output_dtype)


def _check_dequantize_affine(
    input: Tensor,
    input_dtype: torch.dtype,
    quant_min: float | None,
    quant_max: float | None,
    output_dtype: torch.dtype,
    **others: Unpack[_Blockwise],
) -> bool | Decline:
    return (
        typed(STORED, input=input) and typed(UNQUANTIZED, output_dtype=output_dtype) and _check_blocks(input, **others)
    )


def _dequantize_affine_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    given = {"scale": scales(dtype, device, 5, 3), "zero_point": zero_points(torch.int32, device, 5, 3)}
    types = {"input_dtype": torch.int8, "output_dtype": dtype}
    yield {"input": codes(torch.int8, device, 5, 21), "block_size": [1, 7], **given, **types}
    plain = {"scale": scales(torch.float32, device, 2), "zero_point": None, **types, "input_dtype": torch.uint8}
    yield {"input": codes(torch.uint8, device, 6, 11), "block_size": [3, 11], **plain}


def _float8_operands(tensor: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Both in float32, and shaped so that they broadcast. A scale of the tensor's rank has one element per block."""
    tensor, scale = tensor.to(torch.float32), scale.to(torch.float32)
    if scale.ndim != tensor.ndim:
        return tensor, scale
    blocks = Blocks(tensor.shape, scale.shape)
    return blocks.split(tensor), blocks.spread(scale)


def _check_float8_scale(tensor: Tensor, scale: Tensor) -> bool | Decline:
    if not (verdict := has_elements(tensor=tensor) and typed(UNQUANTIZED, scale=scale)):
        return verdict
    if scale.ndim == tensor.ndim:
        return Blocks(tensor.shape, scale.shape).check()
    return need(scale.numel() == 1, "`scale` needs one element, or the rank of `tensor`") and broadcast_to(
        tensor.shape, scale=scale
    )


def _quantize_float8(tensor: Tensor, scale: Tensor, float8_dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    values, scale = _float8_operands(tensor, scale)
    return (values / scale).clamp(*limits(float8_dtype)).reshape(tensor.shape).to(float8_dtype)


def _check_quantize_float8(tensor: Tensor, scale: Tensor, float8_dtype: torch.dtype) -> bool | Decline:
    return (
        typed(UNQUANTIZED, tensor=tensor)
        and typed(FP8, float8_dtype=float8_dtype)
        and _check_float8_scale(tensor, scale)
    )


def _quantize_float8_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    yield {"tensor": with_ties(new, 5, 33), "scale": scales(torch.float32, device)}
    yield {"tensor": with_ties(new, 6, 21), "scale": scales(dtype, device, 2, 3), "float8_dtype": torch.float8_e5m2}


def _dequantize_float8(tensor: Tensor, scale: Tensor, output_dtype: torch.dtype = torch.float32) -> Tensor:
    return multiply(*_float8_operands(tensor, scale)).reshape(tensor.shape).to(output_dtype)


def _check_dequantize_float8(tensor: Tensor, scale: Tensor, output_dtype: torch.dtype) -> bool | Decline:
    return (
        typed(FP8, tensor=tensor)
        and typed(UNQUANTIZED, output_dtype=output_dtype)
        and _check_float8_scale(tensor, scale)
    )


def _dequantize_float8_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    for sample in _quantize_float8_samples(dtype, device):
        yield {"tensor": _quantize_float8(**sample), "scale": sample["scale"], "output_dtype": dtype}


# A schema writes a dtype as its number: 6 is float32, and 24 is float8_e4m3fn.
BINDINGS = (
    bind(
        "torchao::quantize_affine(Tensor input, SymInt[] block_size, Tensor scale, Tensor? zero_point, "
        "ScalarType output_dtype, Scalar? quant_min=None, Scalar? quant_max=None) -> Tensor",
        _quantize_affine,
        _check_quantize_affine,
        _quantize_affine_samples,
    ),
    bind(
        "torchao::dequantize_affine(Tensor input, SymInt[] block_size, Tensor scale, Tensor? zero_point, "
        "ScalarType input_dtype, Scalar? quant_min=None, Scalar? quant_max=None, ScalarType output_dtype=6) -> Tensor",
        _dequantize_affine,
        _check_dequantize_affine,
        _dequantize_affine_samples,
    ),
    bind(
        "torchao::quantize_affine_float8_non_decomposed(Tensor tensor, Tensor scale, ScalarType float8_dtype=24) "
        "-> Tensor",
        _quantize_float8,
        _check_quantize_float8,
        _quantize_float8_samples,
    ),
    bind(
        "torchao::dequantize_affine_float8_non_decomposed(Tensor tensor, Tensor scale, ScalarType output_dtype=6) "
        "-> Tensor",
        _dequantize_float8,
        _check_dequantize_float8,
        _dequantize_float8_samples,
    ),
)
