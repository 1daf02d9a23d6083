"""What only a weight's gradient reads is made again by the backward region that has its sources."""

import pytest
import torch
from torch.nn import functional

import thunder_ext
from tests.support import assert_like_eager, compiled, define, randn, regions
from thunder_ext import translators
from thunder_ext.partition import rematerializing

pytestmark = pytest.mark.nvfuser
WIDE = 48


def mlp(gate):
    def fn(x, first, second, third):
        return functional.linear(gate(functional.linear(x, first), functional.linear(x, second)), third)

    return fn


def arguments(rows=6):
    return [(randn(*shape) / 2).requires_grad_() for shape in ((rows, 8), (WIDE, 8), (WIDE, 8), (8, WIDE))]


def wide_tensors_saved(runner, args):
    shapes = []
    runner(*args)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
        runner(*args)
    return shapes.count((len(args[0]), WIDE))


@pytest.fixture
def _all_is_large(monkeypatch):
    monkeypatch.setattr(rematerializing, "LARGE", 1)


def swiglu(a, b):
    return functional.silu(a) * b


@pytest.mark.usefixtures("_all_is_large")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("is_custom", [False, True])
@pytest.mark.mostly_slow
def test_a_gated_activation_is_not_saved(is_custom, dynamic):
    op = define("(Tensor a, Tensor b) -> Tensor", swiglu)
    thunder_ext.register(op, translators.swiglu, backward="fused")
    runner = compiled(mlp(op if is_custom else swiglu), dynamic=dynamic)
    for rows in (6, 7):
        assert_like_eager(runner, mlp(swiglu), *arguments(rows))
    assert wide_tensors_saved(runner, arguments()) == 2


def test_a_small_one_is_saved():
    assert wide_tensors_saved(compiled(mlp(swiglu)), arguments()) == 3


@pytest.mark.usefixtures("_all_is_large")
def test_random_numbers_are_not_drawn_again():
    runner = compiled(mlp(lambda a, b: functional.dropout(swiglu(a, b), 0.5)))
    *others, last = arguments()
    (result := runner(*others, last)).sum().backward()
    # The result is linear in the last weight.
    torch.testing.assert_close((last.grad * last).sum(), result.sum())
    assert regions(runner)
