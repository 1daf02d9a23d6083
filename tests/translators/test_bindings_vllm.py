"""vLLM's ops in the ways that its layers call them."""

import dataclasses
import functools

import pytest
import torch

from tests.support import DEVICE, define, kernel_names, randn, regions
from tests.translators import vllm_ops
from tests.translators.bound_ops import BY_NAME, call_of, installed, same_bits, under_plugin
from thunder_ext import bindings, explain, testing
from thunder_ext.translators.bindings import vllm

pytestmark = pytest.mark.nvfuser
FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def norm_then_quantize():
    norm, quantize = installed("_C::fused_add_rms_norm"), installed("_C::dynamic_per_token_scaled_fp8_quant")

    def chain(x, residual, weight):
        x, residual = x * 2, residual * 2
        norm(x, residual, weight, 1e-6)
        q, scale = torch.empty_like(x, dtype=FP8), torch.empty((x.shape[0], 1), dtype=torch.float32, device=x.device)
        quantize(q, x, scale, None)
        return q, scale, residual

    return chain, (randn(64, 512, dtype=BF16), randn(64, 512, dtype=BF16), randn(512, dtype=BF16))


def activation_then_quantize():
    activate, quantize = installed("_C::silu_and_mul"), installed("_C::per_token_group_fp8_quant")

    def chain(x):
        h = torch.empty((64, 512), dtype=x.dtype, device=x.device)
        activate(h, x)
        q, scale = torch.empty_like(h, dtype=FP8), torch.empty((64, 4), dtype=torch.float32, device=x.device)
        quantize(h, q, scale, 128, 1e-10, -448.0, 448.0, False, False, False)
        return q, scale

    return chain, (randn(64, 1024, dtype=BF16),)


CHAINS = pytest.mark.parametrize("make", [norm_then_quantize, activation_then_quantize])


@CHAINS
def test_chain_is_one_region_and_rounds_as_the_kernels_do(make):
    chain, args = make()
    jitted = under_plugin(chain)
    fused, real = jitted(*args), chain(*args)
    assert [call.fused for call in explain(jitted).calls] == [True, True]
    assert len(regions(jitted)) == 1
    # A sum in another order moves a rare value across a rounding. A skipped rounding would move 3% of them.
    assert (fused[0].float() != real[0].float()).float().mean() < 0.002
    torch.testing.assert_close(fused[1], real[1], rtol=2**-7, atol=0)
    torch.testing.assert_close(fused[2:], real[2:], rtol=0, atol=0)


@pytest.mark.gpu
@CHAINS
def test_chain_is_one_kernel(make):
    chain, args = make()
    jitted = under_plugin(chain)
    assert len(kernel_names(lambda: jitted(*args))) == 1


QUANTIZERS = {
    "static": ("static_scaled_fp8_quant", lambda q, x: (q, x, torch.full_like(empty(), 0.013))),
    "static-token": ("static_scaled_fp8_quant", lambda q, x: (q, x, x.float().abs()[:, 5] / 99, (1, -1))),
    "dynamic": ("dynamic_scaled_fp8_quant", lambda q, x: (q, x, torch.full_like(empty(1), 1e6))),
    "token": ("dynamic_per_token_scaled_fp8_quant", lambda q, x: (q, x, empty(64, 1), None)),
    "group": ("per_token_group_fp8_quant", lambda q, x: (x, q, empty(64, 4), 128, 1e-10, -448.0, 448.0, *[False] * 3)),
    "group-power-of-two": (
        "per_token_group_fp8_quant",
        lambda q, x: (x, q, empty(64, 4), 128, 1e-10, -448.0, 448.0, True, False, False),
    ),
}


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_quantizer_is_exact(kind):
    name, arguments = QUANTIZERS[kind]
    op, x = installed(f"_C::{name}"), randn(64, 512, dtype=BF16)
    x[3], x[4, 7] = 0, torch.nan
    fused, real = (arguments(torch.empty_like(x, dtype=FP8), x) for _ in range(2))
    jitted = under_plugin(lambda *args: op(*args))
    jitted(*fused)
    op(*real)
    testing.assert_fused(jitted, op)
    for got, expected in zip(fused, real):
        assert not isinstance(got, torch.Tensor) or same_bits(got.reshape(-1), expected.reshape(-1))


def test_rotary_embedding_writes_into_slices_of_qkv():
    op = installed("_C::rotary_embedding")

    def attend(qkv, positions, cache):
        q, k, v = (qkv * 2).split([64, 32, 32], -1)
        op(positions, q, k, 16, cache, True)
        return q, k, v

    args = randn(5, 128), torch.tensor([3, 0, 8, 8, 1], device=DEVICE), randn(9, 16)
    jitted = under_plugin(attend)
    torch.testing.assert_close(jitted(*args), attend(*args))
    testing.assert_fused(jitted, op)


def test_a_destination_of_another_shape_declines():
    op = installed("_C::dynamic_per_token_scaled_fp8_quant")
    jitted = under_plugin(lambda *args: op(*args))
    # vLLM can pad the destination's rows for its matrix products.
    report = explain(jitted, empty(8, 32, dtype=FP8), randn(5, 32), empty(8, 1), None)
    testing.assert_not_fused(report, op, "`result` has shape [8, 32], not [5, 32]")


STAND_INS = {schema.partition("(")[0]: (schema, kernel) for schema, kernel in vllm_ops.STAND_INS.items()}


@pytest.fixture
def released(monkeypatch):
    """An op with the kernel of 0.19 or 0.36, under a name of its own, in a package that says it is `release`."""

    def make(name, kernel_of="0.36", release="0.36.0+cu130"):
        schema, kernel = vllm_ops.as_in_0_36(*STAND_INS[name]) if kernel_of == "0.36" else STAND_INS[name]
        op = define(f"{schema.removeprefix(name)} -> ()", kernel, fake=lambda *args: None)
        renamed = [dataclasses.replace(b, schema=b.schema.replace(b.op, op.name())) for b in BY_NAME[f"_C::{name}"]]
        monkeypatch.setitem(bindings.known(), op.name(), renamed)
        version = functools.partial(lambda stock, of: release if of == "vllm" else stock(of), vllm.metadata.version)
        monkeypatch.setattr(vllm.metadata, "version", version)
        return op

    return make


def assert_fuses_bit_for_bit(op, make_arguments):
    fused, real, jitted = make_arguments(), make_arguments(), under_plugin(call_of(op))
    jitted(*fused)
    op(*real)
    testing.assert_fused(jitted, op)
    for got, expected in zip(fused, real):
        assert not isinstance(got, torch.Tensor) or same_bits(got, expected)


@pytest.mark.parametrize("name", [name for name in STAND_INS if not name.endswith("and_mul")])
@pytest.mark.mostly_slow
def test_the_ops_of_0_36_fuse_and_agree(released, name):
    testing.check(released(name))


@pytest.mark.parametrize(("kernel_of", "release"), [("0.19", "0.32.0"), ("0.36", "0.33.0")])
def test_group_quantizer_divides_or_multiplies_as_its_release_does(released, kernel_of, release):
    # 779 / 41 is 19, halfway between two fp8 numbers.
    x = torch.tensor([448.0, 17.0, 19.0, 21.0, 23.0, 25.0, 27.0, 29.0], device=DEVICE).repeat(2, 16) * 41
    options = 128, 1e-10, -448.0, 448.0, False, False, False
    op = released("per_token_group_fp8_quant", kernel_of, release)
    assert not same_bits((x / x.new_tensor(41.0)).to(FP8), (x * x.new_tensor(41.0).reciprocal()).to(FP8))
    assert_fuses_bit_for_bit(op, lambda: (x, torch.empty_like(x, dtype=FP8), empty(2, 1), *options))


@pytest.mark.parametrize(("kernel_of", "release"), [("0.19", "0.33.0"), ("0.36", "0.34.0")])
def test_zeros_are_quantized_as_the_release_does(released, kernel_of, release):
    op = released("dynamic_scaled_fp8_quant", kernel_of, release)
    assert_fuses_bit_for_bit(op, lambda: (empty(4, 32, dtype=FP8), empty(4, 32).zero_(), empty(1)))


@pytest.mark.parametrize(("kernel_of", "release"), [("0.19", "0.36.0"), ("0.36", "0.19.1")])
@pytest.mark.parametrize("kind", ["static", "dynamic", "group"])
def test_a_kernel_of_another_release_than_its_package_is_declined(released, kind, kernel_of, release):
    name, arguments = QUANTIZERS[kind]
    op, x = released(name, kernel_of, release), randn(64, 512)
    jitted = under_plugin(call_of(op))
    jitted(*arguments(torch.empty_like(x, dtype=FP8), x))
    testing.assert_not_fused(jitted, op, "result differs from its binding's")


@pytest.mark.parametrize(("kernel_of", "release"), [("0.19", "0.19.1"), ("0.19", "0.23.0"), ("0.36", "0.36.0")])
def test_norm_rounds_where_its_release_does(released, kernel_of, release):
    op, x, weight = released("rms_norm", kernel_of, release), randn(16, 64, dtype=BF16), randn(64, dtype=BF16)
    fused, real, jitted = torch.empty_like(x), torch.empty_like(x), under_plugin(call_of(op))
    jitted(fused, x, weight, 1e-6)
    op(real, x, weight, 1e-6)
    testing.assert_fused(jitted, op)
    assert (fused != real).float().mean() < 0.01
