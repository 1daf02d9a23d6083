"""Linears that share their input, and the norms and ropes between them and attention."""

import pytest
import torch
from torch.nn import functional

import thunder_ext
from tests.support import assert_like_eager, compiled, kernel_names, randn, top_level
from thunder_ext import explain
from thunder_ext.ir import program, staging
from thunder_ext.ir.passes import components
from thunder_ext.planning import products

pytestmark = pytest.mark.nvfuser


def gated(x, gate, up, bias):
    h = x.tanh()
    return functional.silu(functional.linear(h, gate, bias)) * functional.linear(h, up), functional.linear(
        h, up * 2
    ) + 1


@pytest.mark.parametrize("shape", [(5, 8), (2, 3, 8)])
def test_each_product_adds_to_the_gradient_of_the_input_that_it_shares(shape):
    runner = compiled(gated)
    assert_like_eager(runner, gated, *(randn(*own, grad=True) for own in (shape, (6, 8), (6, 8), (6,))))
    assert top_level(thunder_ext.last_backward_traces(runner)[-1]).count("linear_input_gradient") == 3
    assert not any("add" in (op.name or "") for op in explain(runner).added)


@pytest.mark.parametrize("used", [0, 1])
def test_a_product_whose_result_is_unused_adds_nothing(used):
    runner, args = compiled(gated), [randn(*shape, grad=True) for shape in ((5, 8), (6, 8), (6, 8), (6,))]
    assert_like_eager(lambda *given: runner(*given)[used], lambda *given: gated(*given)[used], *args)


def test_what_follows_them_is_one_region():
    def fn(x, gate, up):
        return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)

    assert_like_eager(runner := compiled(fn), fn, *(randn(*shape, grad=True) for shape in ((2, 3, 8), (6, 8), (6, 8))))
    thunder_ext.testing.assert_region_count(runner, 1, backward=1)
    assert len(explain(runner).backward_regions[0].outputs) == 2


def test_a_product_is_not_moved_before_a_write():
    def fn(x, weight):
        first = functional.linear(x, weight).sin()
        x.mul_(2)
        return first * functional.linear(x, weight)

    assert_like_eager(compiled(fn), fn, randn(3, 8), randn(6, 8))


def rotary(has_norm):
    def turned(x, gain, cos, sin):
        h = x.unflatten(-1, (-1, cos.shape[-1]))
        if has_norm:
            h = gain * (h.float() * (h.float().square().mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)
        first, second = (h := h.transpose(1, 2)).chunk(2, -1)
        return h * cos + torch.cat((-second, first), -1) * sin

    return lambda q, k, gain, cos, sin: (turned(q, gain, cos, sin), turned(k, gain * 2, cos, sin))


def rotary_arguments(batch, length, dtype=torch.float32, grad=False, width=32):
    q, k = (randn(batch, length, heads * width, dtype=dtype, grad=grad) for heads in (4, 2))
    cos, sin = (randn(length, width, dtype=dtype).tanh() / 2 for _ in range(2))
    return q, k, (randn(width, dtype=dtype).tanh() / 2).requires_grad_(grad), cos, sin


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("sizes", [(2, 5), (1, 5), (3, 1), (1, 1)], ids=str)
@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.mostly_slow
def test_a_rope_that_is_written_out(has_norm, sizes, is_large, monkeypatch):
    for module in (components, program, staging) if is_large else ():
        monkeypatch.setattr(module, "LARGE", 1)
    runner, args = compiled(fn := rotary(has_norm)), rotary_arguments(*sizes, grad=True)
    assert_like_eager(runner, fn, *args)
    for ours, theirs in zip(runner(*args), fn(*args)):
        assert ours.transpose(1, 2).is_contiguous() == theirs.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.mostly_slow
def test_a_rope_at_lengths_that_vary(has_norm):
    runner = compiled(fn := rotary(has_norm))
    for length in (5, 7, 12):
        assert_like_eager(runner, fn, *rotary_arguments(2, length, grad=True))


@pytest.mark.gpu
@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("sizes", [(4, 1024), (1, 4096), (16, 1), (1, 1)], ids=str)
def test_the_queries_are_one_kernel_and_the_keys_another(has_norm, sizes):
    runner, args = compiled(fn := rotary(has_norm)), rotary_arguments(*sizes, torch.bfloat16, width=128)
    assert_like_eager(runner, fn, *args)
    assert len(kernel_names(lambda: runner(*args))) == 2


def test_a_large_norm_shares_the_forward_with_its_rope_and_not_the_backward(monkeypatch):
    def fn(x, first, second, third, gain, cos, sin):
        def normed(h):
            h = h.unflatten(-1, (-1, 32))
            return (gain * h * (h.square().mean(-1, True) + 1e-6).rsqrt()).flatten(-2)

        q = normed(functional.linear(x, first))
        k, v = normed(functional.linear(x, second)), functional.linear(x, third)
        return *rotary(False)(q, k, gain, cos, sin), v

    monkeypatch.setattr(products, "LARGE", 1)
    weights = [(randn(rows, 8) / 3).requires_grad_() for rows in (128, 64, 64)]
    assert_like_eager(runner := compiled(fn), fn, randn(2, 5, 8), *weights, *rotary_arguments(2, 5, grad=True)[2:])
    thunder_ext.testing.assert_region_count(runner, 1, backward=3)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("sizes", [(2, 5), (1, 1)], ids=str)
@pytest.mark.mostly_slow
def test_a_caches_first_keys_are_written_by_the_ropes_kernel(sizes, is_large, monkeypatch):
    def fn(*args):
        q, k = rotary(True)(*args)
        return q, torch.cat([k.new_empty(0), k], -2)

    for module in (program, staging, components) if is_large else ():
        monkeypatch.setattr(module, "LARGE", 1)
    stages, stage = [], staging.stage_of
    monkeypatch.setattr(staging, "stage_of", lambda *given: stages.append(made := stage(*given)) or made)
    assert_like_eager(runner := compiled(fn), fn, *(args := rotary_arguments(*sizes)))
    assert runner(*args)[1].is_contiguous()
    assert stages and not any(made.program.graph.uses(["cat"]) for made in stages)


@pytest.mark.filterwarnings("error::thunder_ext.FallbackWarning")
@pytest.mark.parametrize("repeats", ["the result", "the input"])
@pytest.mark.mostly_slow
def test_a_large_rope_whose_result_repeats_along_a_dimension(repeats, monkeypatch):
    def fn(k, cos, sin):
        first, second = k.chunk(2, -1)
        turned = k * cos + torch.cat((-second, first), -1) * sin
        return turned[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) * 2 if repeats == "the result" else turned

    for module in (program, staging, components):
        monkeypatch.setattr(module, "LARGE", 1)
    k = randn(2, 2, 5, 32) if repeats == "the result" else randn(2, 1, 5, 32).expand(-1, 3, -1, -1)
    assert_like_eager(runner := compiled(fn), fn, k, randn(5, 32), randn(5, 32))
    thunder_ext.testing.assert_region_count(runner, 1)
