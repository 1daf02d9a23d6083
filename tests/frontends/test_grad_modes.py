"""Checkpoints and `inference_mode`, where plain Thunder gives wrong gradients without a word."""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import thunder_ext
from tests.support import assert_like_eager, define, jit, randn


def under_plugin(fn):
    return jit(fn, executors=thunder_ext.Plugin().executors())


def masks_agree(jitted):
    """Of a function that drops elements of a positive multiple of its input."""
    x = (randn(64, 16).abs() + 1).requires_grad_()
    y = jitted(x)
    assert 0.3 < (y == 0).float().mean() < 0.7
    return torch.equal(torch.autograd.grad(y.sum(), x)[0] == 0, y == 0)


def dropping(double):
    block = lambda x: double(functional.dropout(double(x), 0.5))
    return lambda x: checkpoint(block, x, use_reentrant=False) * 3


def test_fault_a_checkpoint_draws_its_dropout_again():
    """`_keep_random_numbers` in planning/planner.py"""
    assert not masks_agree(jit(dropping(lambda x: x * 2), disable_replace_uniform=True))


def test_dropout_in_a_checkpoint_under_plugin():
    assert masks_agree(under_plugin(dropping(lambda x: x * 2)))


def test_dropout_in_a_checkpoint_beside_an_op(way):
    op = define("(Tensor x) -> Tensor", lambda x: x * 2, backward=lambda ctx, grad: grad * 2)
    way.register(op, lambda x: x * 2)
    jitted = jit(dropping(op))
    assert masks_agree(jitted)
    way.verify(jitted)


def in_a_block(x):
    with torch.inference_mode():
        constant = x.sin()
    return x.cos() + constant


def in_a_decorated_function(x, constant=torch.inference_mode()(lambda x: x.sin())):  # noqa: B008
    return constant(x) + x.cos()


def test_fault_inference_mode_is_ignored():
    """`_inference_mode` in upstream/repairs.py"""
    x = randn(4, grad=True)
    torch.testing.assert_close(torch.autograd.grad(jit(in_a_block)(x).sum(), x)[0], x.cos() - x.sin())


@pytest.mark.parametrize("fn", [in_a_block, in_a_decorated_function])
def test_no_gradient_passes_inference_mode_under_plugin(fn):
    assert_like_eager(under_plugin(fn), fn, randn(4, grad=True))
    assert torch.is_grad_enabled()


def test_plugins_given_to_jit_are_not_lost_in_silence(way):
    way.register(op := define("(Tensor x) -> Tensor", torch.neg), lambda x: -x)
    with pytest.warns(UserWarning, match="ignores `plugins`"):
        jit(lambda x: op(x), plugins=[thunder_ext.Plugin()])(randn(4))
