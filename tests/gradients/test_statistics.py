"""A fused backward whose reductions need no gradient gets them from the forward."""

import argparse
import math

import pytest
import torch
from torch.nn import functional

import thunder_ext
from benchmarks.run import Workload
from benchmarks.ways import WAYS
from tests.support import DEVICE, assert_like_eager, compiled, define, randn
from thunder_ext import translators
from thunder_ext.kernels import making

pytestmark = pytest.mark.nvfuser


@pytest.fixture
def reductions(monkeypatch):
    """How many each region has, in the order of their first calls."""
    counts, real = [], making.define

    def counting(*args):
        definition = real(*args)
        counts.append(sum(len(stage.program.reductions()) for stage in definition.stages))
        return definition

    monkeypatch.setattr(making, "define", counting)
    return counts


def plain(logits, target, reduction="none"):
    return functional.cross_entropy(logits.double(), target, reduction=reduction).float()


def loss_op(reduction="none"):
    op = define(
        "(Tensor logits, Tensor target) -> Tensor",
        lambda logits, target: plain(logits, target, reduction),
        fake=lambda logits, target: logits.new_empty(target.shape if reduction == "none" else (), dtype=torch.float32),
    )
    thunder_ext.register(op, translators.cross_entropy.fix(reduction=reduction), backward="fused")
    return op


def extremes():
    logits = randn(8, 40) * 3
    logits[0] *= 300
    logits[1, 5], logits[2, 7], logits[3, 1], logits[4, 2] = math.inf, -math.inf, math.nan, 50.0
    return logits.requires_grad_(), torch.tensor([3, 0, 7, 4, 2, -100, 39, 0], device=DEVICE)


@pytest.mark.parametrize(("way", "count"), [("fused", 4), ("derived", 3)])
def test_a_capped_cross_entropy_has_a_pointwise_backward(way, count, reductions):
    workload = Workload("softcap_xent", True, argparse.Namespace(tokens=12, hidden=64, dtype="bfloat16"), str(DEVICE))
    workload.checked(WAYS[way](workload.chain, "train"))
    assert reductions == [count, 0]


@pytest.mark.parametrize(("reduction", "count"), [("none", 3), ("sum", 4), ("mean", 5)])
def test_the_forward_finds_them_once_for_both(reduction, count, reductions):
    op = loss_op(reduction)
    assert_like_eager(compiled(lambda x, t: op(x, t), strict=True), lambda x, t: plain(x, t, reduction), *extremes())
    assert reductions == [count, 0]


def test_both_halves_see_the_same_rounded_logits():
    """Near the cap a rounding changes a weight by 6%, and a row's gradient would no longer sum to zero."""
    op, x = loss_op(), randn(8, 40, grad=True)
    fn = compiled(lambda x, target: op((x + 28).bfloat16(), target), strict=True)
    (grad,) = torch.autograd.grad(fn(x, torch.arange(8, device=DEVICE)).sum(), x)
    assert grad.sum(-1).abs().max() < 2**-7


def test_a_confident_rows_small_gradient_is_kept():
    op, x = loss_op(), torch.full((2, 40), -0.2, device=DEVICE)
    x[:, 3], target = 1.0, torch.full((2,), 3, device=DEVICE)
    x.requires_grad_()
    (got,) = torch.autograd.grad(compiled(lambda x: op(x.tanh() * 30, target), strict=True)(x).sum(), x)
    losses = functional.cross_entropy(x.double().tanh() * 30, target, reduction="sum")
    torch.testing.assert_close(got, torch.autograd.grad(losses, x)[0], rtol=1e-4, atol=0)


def test_a_loss_that_gets_no_gradient_spreads_no_nan():
    op, (logits, target) = loss_op(), extremes()
    _, doubled = compiled(lambda x: (op(x, target), x * 2), strict=True)(logits)
    assert torch.autograd.grad(doubled.sum(), logits)[0].eq(2).all()


def test_sizes_that_vary_keep_the_reductions_in_the_backward():
    op = loss_op()
    fn = compiled(lambda x, target: op(x.tanh() * 30, target), dynamic=True, strict=True)
    for rows in (5, 9, 12):
        arguments = randn(rows, 40, grad=True), torch.arange(rows, device=DEVICE)
        assert_like_eager(fn, lambda x, target: plain(x.tanh() * 30, target), *arguments)
