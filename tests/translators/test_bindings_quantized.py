"""`quantized_decomposed::` and `torchao::` bit for bit, and the quantization families against their definitions."""

import pytest
import torch

import thunder_ext
from tests.support import DEVICE, jit, kernel_names, randn, regions, unique_name
from tests.translators.bound_ops import call_of, installed, same_bits, under_plugin
from thunder_ext import explain, testing
from thunder_ext.ops.operator import resolve
from thunder_ext.translators import quantization

F32, F16, BF16, F64 = torch.float32, torch.float16, torch.bfloat16, torch.float64
E4M3, E5M2, I8, U8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8
ROWS, WIDTH = 96, 768
INT8 = (-128, 127, I8)


def scales(*shape, dtype=F32):
    return (torch.rand(shape, dtype=F64) * 0.1 + 0.01).to(DEVICE, dtype)


def zeros(*shape, dtype=torch.int64):
    return torch.randint(-40, 40, shape).to(DEVICE, dtype)


def codes(dtype=I8):
    return torch.randint(0, 256, (ROWS, WIDTH)).sub(0 if dtype is U8 else 128).to(DEVICE, dtype)


def ties(scale, dtype):
    """Values within a rounding of halfway between two steps, where any change of arithmetic shows."""
    scale = torch.as_tensor(scale, dtype=F64, device=DEVICE)
    if scale.ndim == 2:
        scale = scale.repeat_interleave(ROWS // scale.shape[0], 0).repeat_interleave(WIDTH // scale.shape[1], 1)
    return (torch.randint(-300, 300, (ROWS, WIDTH)).to(DEVICE) / 2 * scale).to(dtype)


def tensor(value, dtype):
    return torch.tensor([value], dtype=dtype, device=DEVICE)


def quantizer_calls(dtype, scale_dtype):
    one, channel, token, group, block = (
        scales(*shape, dtype=scale_dtype) for shape in ((), (WIDTH,), (ROWS, 1), (ROWS, 12), (3, 6))
    )
    bounds = tensor(0, torch.int32), tensor(255, torch.int32)
    calls = {
        "quantize_per_tensor": (ties(one, dtype), one.item(), 3, *INT8),
        "quantize_per_tensor.tensor": (ties(one, dtype), one, zeros(), *INT8),
        "quantize_per_tensor.tensor2": (ties(one, dtype), one, tensor(129, torch.int64), *bounds, U8),
        "quantize_per_channel": (ties(channel, dtype), channel, zeros(WIDTH), 1, *INT8),
        "quantize_per_token": (ties(token, dtype), token, zeros(ROWS, 1), *INT8),
        "quantize_per_channel_group": (ties(group, dtype), group, zeros(ROWS, 12, dtype=scale_dtype), -8, 7, I8, 64),
    }
    return {f"quantized_decomposed::{name}": args for name, args in calls.items()} | {
        "torchao::quantize_affine": (ties(block, dtype), [32, 128], block, zeros(3, 6, dtype=torch.int32), I8),
        "torchao::quantize_affine_float8_non_decomposed": (ties(block, dtype), block.to(dtype), E4M3),
    }


def dequantizer_calls(dtype, scale_dtype):
    one, channel, token, group, block = (
        scales(*shape, dtype=scale_dtype) for shape in ((), (WIDTH,), (ROWS, 1), (ROWS, 12), (3, 6))
    )
    bounds = tensor(0, torch.int32), tensor(255, torch.int32)
    calls = {
        "dequantize_per_tensor": (codes(), one.item(), -127, *INT8),
        "dequantize_per_tensor.tensor": (codes(), one, zeros(), *INT8),
        "dequantize_per_tensor.tensor2": (codes(U8), one, tensor(129, torch.int64), *bounds, U8),
        "dequantize_per_channel": (codes(), channel, None, -1, *INT8),
        # int8 less int8 wraps around in the real op.
        "dequantize_per_token": (codes(), token, zeros(ROWS, 1, dtype=I8), *INT8, dtype),
        "dequantize_per_channel_group": (codes(), group, zeros(ROWS, 12), *INT8, 64, dtype),
    }
    return {f"quantized_decomposed::{name}": args for name, args in calls.items()} | {
        "torchao::dequantize_affine": (codes(), [32, 128], block, zeros(3, 6), I8, None, None, dtype),
        "torchao::dequantize_affine_float8_non_decomposed": (codes(E5M2), block.to(dtype), dtype),
    }


def fused_and_real(name, *args, **kwargs):
    op = installed(name)
    jitted = under_plugin(call_of(op))
    result = jitted(*args, **kwargs)
    testing.assert_fused(jitted, op)
    return result, op(*args, **kwargs)


PRECISIONS = pytest.mark.parametrize(
    ("dtype", "scale_dtype"),
    [
        (F32, F32),
        (BF16, BF16),
        *(pytest.param(*pair, marks=pytest.mark.slow) for pair in ((F16, F16), (F16, F64), (BF16, F32))),
    ],
    ids=lambda dtype: str(dtype)[6:],
)


@pytest.mark.nvfuser
@PRECISIONS
@pytest.mark.parametrize("name", quantizer_calls(F32, F32))
def test_quantizer_is_exact(name, dtype, scale_dtype):
    assert same_bits(*fused_and_real(name, *quantizer_calls(dtype, scale_dtype)[name]))


@pytest.mark.nvfuser
@PRECISIONS
@pytest.mark.parametrize("name", dequantizer_calls(F32, F32))
def test_dequantizer_is_exact(name, dtype, scale_dtype):
    keywords = dict.fromkeys(resolve(installed(name)).schema.keywords, dtype)
    fused, real = fused_and_real(name, *dequantizer_calls(dtype, scale_dtype)[name], **keywords)
    torch.testing.assert_close(fused, real, rtol=0, atol=0)


def test_ties_tell_a_division_from_a_product():
    scale = scales(ROWS, 1)
    x = ties(scale, F32)
    assert ((x / scale).round() != (x * scale.reciprocal()).round()).sum() > 100


@pytest.mark.nvfuser
@pytest.mark.parametrize(
    ("dtype", "options"), [(E4M3, (-448, 448)), (torch.int16, (-300, 32767)), (torch.int32, (-(2**20), 2**20))], ids=str
)
def test_other_quantized_dtypes_are_exact(dtype, options):
    x = ties(0.37, F32) * 9
    assert same_bits(*fused_and_real("quantized_decomposed::quantize_per_tensor", x, 0.37, 5, *options, dtype))


def add_relu_chain():
    quantize, dequantize = (
        installed(f"quantized_decomposed::{name}_per_tensor") for name in ("quantize", "dequantize")
    )

    def chain(a, b):
        total = dequantize(a, 0.03, 3, *INT8) + dequantize(b, 0.07, -5, *INT8)
        return quantize(torch.relu(total), 0.02, -128, *INT8)

    return chain, (codes(), codes())


@pytest.mark.nvfuser
def test_dequantize_add_relu_quantize_is_one_exact_region():
    chain, args = add_relu_chain()
    jitted = under_plugin(chain)
    assert same_bits(jitted(*args), chain(*args))
    assert [call.fused for call in explain(jitted).calls] == [True] * 3
    assert len(regions(jitted)) == 1


@pytest.mark.gpu
def test_dequantize_add_relu_quantize_is_one_kernel():
    chain, args = add_relu_chain()
    jitted = under_plugin(chain)
    assert len(kernel_names(lambda: jitted(*args))) == 1


@pytest.mark.nvfuser
@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        (
            "quantized_decomposed::quantize_per_token",
            lambda: (randn(4, 8, dtype=F64), scales(4, 1), zeros(4, 1), *INT8),
            "`input` is torch.float64",
        ),
        (
            "quantized_decomposed::quantize_per_token",
            lambda: (randn(8, 8), scales(8), zeros(8), *INT8),
            "`scales` has shape [8], not [8, 1]",
        ),
        (
            "quantized_decomposed::quantize_per_tensor",
            lambda: (randn(4, 8), 0.1, 0, 5, -5, I8),
            "5 to -5 is not a range",
        ),
        (
            "torchao::quantize_affine",
            lambda: (randn(4, 8), [1, 8], scales(4), zeros(4), torch.uint4),
            "`output_dtype` is torch.uint4",
        ),
        (
            "torchao::quantize_affine_float8_non_decomposed",
            lambda: (randn(8, 8), scales(8), E4M3),
            "`scale` needs one element, or the rank",
        ),
    ],
)
def test_declined_call_runs_the_real_op(name, arguments, reason):
    op, args = installed(name), arguments()
    jitted = under_plugin(call_of(op))
    assert same_bits(jitted(*args), op(*args))
    testing.assert_not_fused(jitted, op, reason)


# For a (2, 3, 256) input: the family's arguments, its scale's shape, and a tensor as a matrix with one row per scale.
DYNAMIC = {
    "quantize_per_tensor": ({}, (), lambda t: t.reshape(1, -1)),
    "quantize_per_channel": ({"axis": 1}, (3,), lambda t: t.transpose(0, 1).reshape(3, -1)),
    "quantize_per_token": ({}, (2, 3, 1), lambda t: t.reshape(6, -1)),
    "quantize_per_group": ({}, (2, 3, 2), lambda t: t.reshape(12, 128)),
}


@pytest.mark.parametrize(
    ("dtype", "largest", "error"), [(E4M3, 448, 2**-4), (E5M2, 57344, 2**-3), (I8, 127, 0.5 / 127)]
)
@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_family_scales_each_block_to_the_dtypes_range(name, dtype, largest, error):
    x = randn(2, 3, 256, dtype=BF16) * randn(2, 3, 1, dtype=BF16).mul(2).exp()
    x[:, 1] = 0
    options, shape, as_rows = DYNAMIC[name]
    q, scale = getattr(quantization, name).reference(x, dtype=dtype, **options)
    assert (q.dtype, q.shape, scale.dtype, scale.shape) == (dtype, x.shape, F32, shape)
    amax = as_rows(x.float()).abs().amax(-1, keepdim=True)
    torch.testing.assert_close(scale.reshape(-1, 1), amax.clamp(min=1e-12) / largest, rtol=1e-6, atol=0)
    assert ((as_rows(q.float()) * scale.reshape(-1, 1) - as_rows(x.float())).abs() <= amax * error * 1.001).all()


def test_static_families_are_torchs_fake_quantization():
    x, scale, zero = randn(4, 5, 6) * 4, scales(5), zeros(5, dtype=torch.int32)
    q = quantization.quantize.reference(x, scale, zero, I8, axis=1)
    expected = torch.fake_quantize_per_channel_affine(x, scale, zero, 1, -128, 127)
    torch.testing.assert_close(quantization.dequantize.reference(q, scale, zero, axis=1), expected)


@pytest.mark.nvfuser
def test_static_families_take_numbers():
    @torch.library.custom_op(unique_name("quantize"), mutates_args=())
    def quantize(x: torch.Tensor, scale: float, zero_point: int) -> torch.Tensor:
        return ((x.float() / scale).round() + zero_point).clamp(0, 255).to(U8)

    @torch.library.custom_op(unique_name("dequantize"), mutates_args=())
    def dequantize(q: torch.Tensor, scale: float, zero_point: int) -> torch.Tensor:
        return (q.float() - zero_point) * scale

    quantize.register_fake(lambda x, *_: torch.empty_like(x, dtype=U8))
    dequantize.register_fake(lambda q, *_: torch.empty_like(q, dtype=F32))
    thunder_ext.register(quantize, quantization.quantize.fix(dtype=U8))
    thunder_ext.register(dequantize, quantization.dequantize)
    round_trip = lambda x: dequantize(quantize(x, 0.125, 100), 0.125, 100)
    jitted, x = jit(round_trip), ties(0.125, F32)
    assert torch.equal(jitted(x), round_trip(x))
    assert [call.fused for call in explain(jitted).calls] == [True, True]


def meta(*shape, dtype=F32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("quantize", {"dtype": torch.int64}, "`dtype` is torch.int64"),
        ("quantize", {"scale": 0.0}, "`scale` is 0"),
        ("quantize", {"scale": meta(5)}, "does not broadcast"),
        ("quantize", {"axis": 2}, "`axis` is 2"),
        ("quantize", {"axis": 0, "group_size": 3}, "both an `axis` and a `group_size`"),
        ("dequantize", {"group_size": 11, "scale": meta(5, 11)}, "`scale` has shape [5, 11], not [5, 3]"),
        ("dequantize", {"q": meta(5, 33)}, "`q` is torch.float32"),
        ("quantize_per_tensor", {"x": meta(0, 3)}, "`x` is empty"),
        ("quantize_per_token", {"dtype": U8}, "`dtype` is torch.uint8"),
        ("quantize_per_channel", {"axis": -3}, "`axis` is -3"),
        ("quantize_per_group", {"group_size": 100}, "does not divide into groups of 100"),
    ],
)
def test_family_declines_with_the_reason(name, changes, reason):
    family = getattr(quantization, name)
    arguments = {name: p.default for name, p in family.parameters.items()} | next(family.samples(F32, DEVICE))
    assert family.checker(**arguments) is True
    assert reason in family.checker(**arguments | changes).reason
