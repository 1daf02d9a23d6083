"""An activation between two linears is the first one's epilogue."""

import functools
import math

import pytest
import torch
from torch.nn import functional

import thunder_ext
from tests.support import DEVICE, assert_like_eager, compiled, kernel_names, randn, top_level
from thunder_ext import explain
from thunder_ext.planning.products import ACTIVATED_LINEAR

pytestmark = pytest.mark.nvfuser
ACTIVATIONS = {"relu": torch.relu, "gelu": functools.partial(functional.gelu, approximate="tanh")}


def mlp(activation):
    return lambda x, up, bias, down: functional.linear(activation(functional.linear(x.sin(), up, bias)), down) + x


def arguments(rows=(3, 8), width=48, dtype=torch.bfloat16, grad=False):
    up, down = ((randn(*shape) / 8).to(dtype).requires_grad_(grad) for shape in ((width, 32), (32, width)))
    return [randn(*rows, 32, dtype=dtype), up, randn(width, dtype=dtype), down]


def epilogues(runner):
    return top_level(thunder_ext.last_traces(runner)[-1]).count(ACTIVATED_LINEAR)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(("width", "has_bias"), [(48, True), (48, False), (45, True)])
def test_both_ops_are_one_line_and_the_report_has_both(name, width, has_bias):
    fn, args = mlp(ACTIVATIONS[name]), arguments(width=width)
    args[2] = args[2] if has_bias else None
    assert_like_eager(runner := compiled(fn), fn, *args)
    assert epilogues(runner) == 1
    assert [(op.name, op.forward) for op in explain(runner).ops[1:3]] == [("linear", ("torch",)), (name, ("torch",))]
    assert f"as cuBLASLt's epilogue: {name}." in str(explain(runner))


@pytest.mark.parametrize(
    "activation",
    [torch.relu_, torch.nn.ReLU(inplace=True), lambda y: functional.dropout(y.relu(), 0.5, training=False)],
    ids=["relu_", "inplace", "dropout"],
)
def test_a_copy_of_the_activation_goes_along(activation):
    assert_like_eager(runner := compiled(fn := mlp(activation)), fn, *arguments())
    assert epilogues(runner) == 1 and len(explain(runner).regions) == 2


def test_a_dropout_that_is_on_keeps_the_activation():
    runner = compiled(mlp(lambda y: functional.dropout(y.relu(), 0.5)))
    args = arguments()
    assert not torch.equal(runner(*args), runner(*args)) and epilogues(runner) == 0


def test_any_number_of_rows():
    runner = compiled(fn := mlp(torch.relu), dynamic=True)
    for length in (8, 5, 130):
        assert_like_eager(runner, fn, *arguments((3, length)))
        assert epilogues(runner) == 1


def test_the_linear_reads_its_input_before_a_later_write():
    def fn(x, up, bias, down):
        y = functional.linear(x, up, bias)
        x.mul_(2)
        return functional.linear(y.relu(), down)

    assert_like_eager(runner := compiled(fn), fn, *arguments())
    assert epilogues(runner) == 1


@pytest.mark.parametrize(
    ("activation", "given"),
    [
        pytest.param(functional.gelu, {}, id="erf"),
        pytest.param(lambda y: y.relu().square(), {}, id="a neighbour"),
        pytest.param(lambda y: y.relu() + y, {}, id="a second reader"),
        pytest.param(torch.relu, {"grad": True}, id="training"),
        pytest.param(torch.relu, {"dtype": torch.float32}, id="float32"),
    ],
)
def test_what_stays_a_region(activation, given):
    assert_like_eager(runner := compiled(fn := mlp(activation)), fn, *arguments(**given))
    assert epilogues(runner) == 0 and explain(runner).ops[2].forward[0].startswith("nvFusion")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rows", [2, 16, 300, 4096])
@pytest.mark.parametrize("has_bias", [True, False])
def test_it_saves_a_kernel_keeps_nan_and_is_as_close_as_eager(name, dtype, rows, has_bias):
    def fn(x, weight, bias):
        return ACTIVATIONS[name](functional.linear(x, weight, bias))

    runner, x, weight = compiled(fn), randn(rows, 256, dtype=dtype), (randn(512, 256) / 8).to(dtype)
    bias = randn(512, dtype=dtype) if has_bias else None
    exact = fn(x.double(), weight.double(), bias.double() if has_bias else None)
    ours, eager = ((each(x, weight, bias) - exact).abs() for each in (runner, fn))
    for part in (exact.abs() >= 0, exact.abs() < 0.01):
        assert ours[part].norm() <= 1.1 * eager[part].norm() + 1e-5
    assert not any(
        "elementwise" in kernel or "nvf" in kernel for kernel in kernel_names(lambda: runner(x, weight, bias))
    )
    weight[:3, 0] = torch.tensor([math.nan, math.inf, -math.inf], device=DEVICE)
    torch.testing.assert_close(runner(x, weight, bias)[:, :3], fn(x, weight, bias)[:, :3], equal_nan=True)
