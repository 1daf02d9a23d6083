"""`testing.check` passes right translators and catches wrong ones."""

import pytest
import torch

import thunder_ext
from tests.support import define, save_inputs
from thunder_ext.testing import check
from thunder_ext.translators import formula

pytestmark = pytest.mark.nvfuser
NORM = "(Tensor x, Tensor weight, float eps) -> Tensor"


def norm(x, weight, eps):
    return x * (x.square().mean(-1, True) + eps).rsqrt() * weight


def norm_backward(ctx, grad):
    inputs = [saved.detach().requires_grad_() for saved in ctx.saved_tensors]
    with torch.enable_grad():
        return *torch.autograd.grad(norm(*inputs, 1e-6), inputs, grad), None


def norm_op():
    return define(NORM, norm, backward=norm_backward, setup_context=save_inputs)


def sample(dtype=torch.float32):
    return torch.randn(5, 33).to(dtype), torch.randn(33).to(dtype), 1e-6


@pytest.mark.parametrize("backward", ["original", "fused"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.mostly_slow
def test_a_right_translator_passes_and_nothing_is_disturbed(dtype, backward):
    op, args = norm_op(), sample(dtype)
    thunder_ext.register(op, formula(norm), reference=norm, backward=backward)
    before, state = args[0].clone(), torch.get_rng_state()
    check(op, *args[:2], eps=1e-6)
    assert torch.equal(args[0], before)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("given_as", ["translator", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_eps_is_caught(dtype, given_as):
    op, wrong = norm_op(), lambda x, weight, eps: norm(x, weight, 1e-5)
    thunder_ext.register(op, **{given_as: formula(wrong) if given_as == "translator" else wrong})
    with pytest.raises(AssertionError, match=rf"{op.name()} on the .* arguments .*: output 0 differs"):
        check(op, *sample(dtype))


def test_a_wrong_reference_is_not_its_own_judge_when_the_op_has_no_float64():
    def kernel(x, weight, eps):
        assert x.dtype != torch.float64
        return norm(x, weight, eps)

    op = define(NORM, kernel)
    thunder_ext.register(op, reference=lambda x, weight, eps: norm(x, weight, eps) * 1.001)
    with pytest.raises(AssertionError, match="output 0 differs"):
        check(op, *sample())


def test_swapped_arguments_are_caught():
    op = define("(Tensor gate, Tensor up) -> Tensor", lambda gate, up: gate.sigmoid() * up)
    thunder_ext.register(op, formula(lambda up, gate: gate.sigmoid() * up))
    with pytest.raises(AssertionError, match="output 0 differs"):
        check(op, torch.randn(4, 4), torch.randn(4, 4))


@pytest.mark.parametrize(
    ("translator", "message"),
    [
        (lambda x, residual: (x + residual, (x + residual).tanh()), None),
        (lambda x, residual: (residual, (x + residual).tanh()), "the new `residual`.* differs"),
        (
            lambda x, residual: (x + residual).tanh(),
            "returned 1 value, expected 2: the new `residual`, then the output",
        ),
    ],
)
def test_a_forgotten_mutation_is_caught(translator, message):
    op = define("(Tensor x, Tensor(a!) residual) -> Tensor", lambda x, residual: residual.add_(x).tanh())
    thunder_ext.register(op, formula(translator))
    args = torch.randn(4, 4), torch.randn(4, 4)
    if message is None:
        check(op, *args)
    else:
        with pytest.raises(AssertionError, match=message):
            check(op, *args)


def test_a_wrong_gradient_is_caught():
    op, backward = norm_op(), lambda grads, outputs, x, weight, eps: (grads[0] * weight, (grads[0] * x).sum(0), None)
    thunder_ext.register(op, thunder_ext.Translation(formula(norm), backward=backward), backward="fused")
    with pytest.raises(AssertionError, match="the gradient of `x`.* differs"):
        check(op, *sample())


def test_a_mistake_in_another_dtype_is_caught_unless_the_checker_declines_it():
    translator = formula(lambda x: x * 2 if x.dtype == torch.float32 else x * 3)
    op = define("(Tensor x) -> Tensor", lambda x: x * 2)
    with thunder_ext.register(op, translator), pytest.raises(AssertionError, match="on the float16 arguments"):
        check(op, torch.randn(4))
    with thunder_ext.register(op, translator, lambda x: thunder_ext.torch_dtype(x) == torch.float32):
        check(op, torch.randn(4))


def test_a_mistake_on_an_empty_tensor_is_caught():
    op = define("(Tensor x) -> Tensor", lambda x: x * 2)
    thunder_ext.register(op, formula(lambda x: x * (2 * x.shape[0] / x.shape[0])))
    with pytest.raises(AssertionError, match="on the empty arguments.*ZeroDivisionError"):
        check(op, torch.randn(4, 3))


def test_an_integer_that_is_off_by_one_is_caught():
    op = define("(Tensor x) -> Tensor", lambda x: (x * 20).round().to(torch.int8))
    thunder_ext.register(op, formula(lambda x: (x * 20).floor()))
    with pytest.raises(AssertionError, match="output 0 differs"):
        check(op, torch.randn(16))


def test_an_op_that_does_not_fuse_fails():
    op = norm_op()
    thunder_ext.register(op, formula(norm), lambda x, weight, eps: thunder_ext.Decline("never"))
    with pytest.raises(AssertionError, match="did not fuse: never"):
        check(op, *sample())


def test_having_no_sample_to_try_fails():
    op = norm_op()
    thunder_ext.register(op, thunder_ext.Translation(formula(norm), samples=lambda dtype, device: []))
    with pytest.raises(AssertionError, match="None of the samples fits"):
        check(op)


def test_the_gradients_of_a_function_that_is_called_without_its_defaults_are_compared():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, by=2.0):
            return x * by

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    with thunder_ext.register(Scaled, reference=lambda x, by: x * by, backward="fused"):
        check(Scaled, torch.randn(5, 33))
    thunder_ext.register(Scaled, reference=lambda x, by: x + x.detach(), backward="fused")
    with pytest.raises(AssertionError, match="the gradient of `x`"):
        check(Scaled, torch.randn(5, 33))


def test_a_backward_that_raises_is_not_passed_over_in_silence(recwarn):
    def backward(ctx, grad):
        raise NotImplementedError("no kernel")

    without, broken = (define("(Tensor x) -> Tensor", torch.sin, backward=given) for given in (None, backward))
    for op in (without, broken):
        thunder_ext.register(op, reference=lambda x: x.sin())
        check(op, torch.randn(5, 33))
    (message,) = (str(w.message) for w in recwarn if "gradients were not compared" in str(w.message))
    assert broken.name() in message
    assert "no kernel" in message


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_quantizers_ties_pass(dtype):
    def stored(x):
        return (x.round() if dtype is torch.int8 else x).clamp(-100, 100).to(dtype)

    op = define("(Tensor x, Tensor scale) -> Tensor", lambda x, scale: stored(x.float() / scale.float()))
    thunder_ext.register(op, reference=lambda x, scale: stored(x.float() * scale.float().reciprocal()))
    scale = torch.rand(64, 1) + 0.5
    x = torch.arange(8, 16, 0.5) * scale
    assert not torch.equal(op(x, scale).float(), stored(x * scale.reciprocal()).float())
    check(op, x, scale)
