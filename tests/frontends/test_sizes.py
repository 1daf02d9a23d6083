"""Sizes that change from call to call: one trace and one general kernel serve them all."""

import pytest
import torch
from torch.nn import functional

from examples import model_ops
from tests.support import ON_GPU, assert_like_eager, compiled, define, randn
from thunder_ext import Decline, explain, getnv, register
from thunder_ext.kernels import general
from thunder_ext.runtime import attention, region
from thunder_ext.testing import assert_fused, assert_not_fused

pytestmark = pytest.mark.nvfuser
ANY_SIZE = "a kernel for any size"
# Among them is each size of another dimension, with which one that varies must not be confused.
LENGTHS = (12, 7, 8, 16, 2, 3, 4, 33, 64, *((1500, 4096) if ON_GPU else ()))


def rotated(x, cos):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1)


def heads(x, w):
    h = x.view(2, -1, 2, 8)
    h = rotated((h * (h.square().mean(-1, keepdim=True) + 0.1).rsqrt() * w[:8]).transpose(1, 2), w[8:].cos())
    return h[:, :, None].expand(2, 2, 3, -1, 8).reshape(2, 6, -1, 8)


PROGRAMS = {
    "layer norm": lambda x, w: functional.layer_norm(x + 1, [16], w, w.sin()) / 8,
    "custom norm": lambda x, w: model_ops.swiglu(model_ops.rms_norm(x, w, 0.1, 0.0), x) / 8,
    "heads": lambda x, w: heads(x, w) / 8,
    "a mean over it": lambda x, w: (x * w).mean(1).tanh(),
    "centred along it": lambda x, w: (x - x.mean(1, keepdim=True)).sin() + w.detach(),
    "a softmax over it": lambda x, w: (x * w).transpose(1, 2).softmax(-1).square(),
    "it is a number": lambda x, w: (x * w).sin() / x.shape[1],
    "positions": lambda x, w: x.sin() * torch.arange(x.shape[1], device=x.device)[:, None].remainder(3) + w.detach(),
    "shifted": lambda x, w: functional.pad(x.sin() * w.detach(), (0, 0, 0, 1))[:, 1:] * 2,
    "a cache": lambda x, w: torch.cat([x.sin(), w.expand(2, 1, 16).cos()], 1) * 2,
    "the first": lambda x, w: (x * w).sin()[:, 0] * 2,
    "the last": lambda x, w: (x * w).sin()[:, -1] * 2,
    "a loss": lambda x, w: model_ops.swiglu(x, x * w).square().mean(),
    "flattened": lambda x, w: (x.sin() * w.detach()).view(-1, 16).t().exp(),
}


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.mostly_slow
def test_each_size_gives_eagers_results_with_no_new_trace_or_template(program, monkeypatch):
    made, template = [], general.Template
    monkeypatch.setattr(general, "Template", lambda *pair: made.append(None) or template(*pair))
    model_ops.register("fused")
    runner, counts = compiled(fn := PROGRAMS[program]), []
    for length in LENGTHS:
        assert_like_eager(runner, fn, randn(2, length, 16, grad=True), randn(16, grad=length < 100 or not ON_GPU))
        report = explain(runner)
        counts.append((len(report.recompilations), len(made)))
        if length == 64:
            assert counts[1][0] == 1
            assert {op.reason for op in report.ops} == {None}
            assert counts[1] == counts[-1]
            assert {part.choice for part in report.regions + report.backward_regions} - {None} == {ANY_SIZE}


def test_a_checker_that_reads_a_size_splits_the_sizes_by_its_answer_alone():
    op = define("(Tensor x) -> Tensor", torch.neg)
    register(op, checker=lambda x: x.shape[0] < 10 or Decline("too long"), reference=lambda x: -x)
    runner = compiled(fn := lambda x: op(x.sin()))
    for length in (4, 5, 9, 10, 6, 50, 11, 3):
        assert_like_eager(runner, fn, randn(length))
        assert_fused(runner, op) if length < 10 else assert_not_fused(runner, op, "too long")
    assert len(explain(runner).recompilations) == 2


@pytest.mark.parametrize(
    "factor", [lambda n: 1 / n, lambda n: float(min(n, 8)), lambda n: float(n % 2), lambda n: 3.0 if n == 33 else 1.0]
)
def test_a_translator_may_build_any_function_of_a_size_into_its_kernel(factor):
    op = define("(Tensor x) -> Tensor", lambda x: x * factor(len(x)), fake=torch.empty_like)
    register(op, lambda x, *, fd, lc_to_nv_map: fd.ops.mul(getnv(x, fd, lc_to_nv_map), factor(x.shape[0])))
    runner = compiled(fn := lambda x: op(x.sin()))
    for length in LENGTHS:
        assert_like_eager(runner, fn, randn(length))
        assert_fused(runner, op)
    assert len(explain(runner).recompilations) == 1


def test_a_size_that_keeps_coming_gets_kernels_of_its_own(monkeypatch):
    monkeypatch.setattr(region, "_CALLS_TO_SPECIALIZE", 4)
    runner, choices = compiled(fn := lambda x: x.sin() * 2, dynamic=True), []
    for length in (5, 6, 6, 6, 6, 6, 6, 6, 5):
        assert_like_eager(runner, fn, randn(length))
        choices.append(explain(runner).regions[0].choice)
    assert choices == [ANY_SIZE] * 6 + [None, None, ANY_SIZE]


def test_a_write_in_place_at_each_size():
    def fn(total, x):
        total.add_(x.sin())
        return total * 2

    runner = compiled(fn)
    for length in LENGTHS:
        assert_like_eager(runner, fn, randn(length, 4), randn(length, 4))
    assert len(explain(runner).recompilations) == 1


@pytest.mark.gpu
def test_attention_takes_cudnn_only_for_a_size_that_keeps_coming(monkeypatch):
    monkeypatch.setattr(attention, "_CALLS_TO_SPECIALIZE", 2)
    fn = lambda q: functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    runner, q = compiled(fn, dynamic=True), randn(2, 4, 96, 64, dtype=torch.bfloat16, grad=True)
    results, expected = [runner(q) for _ in range(3)], fn(q)
    assert ["Cudnn" in y.grad_fn.name() for y in results] == [False, False, "Cudnn" in expected.grad_fn.name()]
    torch.testing.assert_close(results, [expected] * 3, rtol=2e-2, atol=2e-2)
    assert torch.backends.cuda.cudnn_sdp_enabled()
