"""What eager's autograd does beyond computing values: None, constant results, dirty inputs and hooks."""

import random

import pytest
import torch

import thunder_ext
from tests.support import DEVICE, assert_like_eager, compiled, define, randn, save_inputs
from thunder_ext import explain

pytestmark = pytest.mark.nvfuser
BACKWARDS = pytest.mark.parametrize("backward", ["original", "fused"])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("used", [0, 1, 2])
@pytest.mark.mostly_slow
def test_an_unused_result_gives_no_gradient_and_no_nan(used, dynamic):
    def fn(x, w, zeros):
        h = x.sin() @ w
        return h * 2, (h.exp() * zeros).log().clamp(min=-1), torch.cat([x.cos(), w * 3]).tanh()

    runner = compiled(fn, dynamic=dynamic)
    for rows in (4, 6):
        args = randn(rows, 3, grad=True), randn(3, 3, grad=True), torch.zeros(3, device=DEVICE, requires_grad=True)
        assert_like_eager(lambda *args: runner(*args)[used], lambda *args: fn(*args)[used], *args)


def test_a_fused_backward_that_is_not_linear_sees_zeros_for_an_unused_result():
    op = define(
        "(Tensor x) -> (Tensor, Tensor)", lambda x: (x * 2, x * 3), backward=lambda ctx, a, b: a * (b + 2).cos()
    )
    thunder_ext.register(op, reference=lambda x: (x * 2, x * 3), backward="fused")
    runner = compiled(fn := lambda x: op(x.sin()))
    assert_like_eager(lambda x: runner(x)[0], lambda x: fn(x)[0], randn(5, grad=True))
    assert explain(runner).calls[0].backward == "fused"


@BACKWARDS
def test_a_none_from_an_ops_backward_stays_none(backward):
    formula = lambda ctx, grad: (grad * ctx.saved_tensors[1], None)
    op = define("(Tensor x, Tensor w) -> Tensor", torch.mul, backward=formula, setup_context=save_inputs)
    thunder_ext.register(op, reference=lambda x, w: x * w, backward=backward)
    for fn in (lambda x, w: op(x.sin(), w.cos()).exp(), lambda x, w: op(x.sin(), w.cos()) + w):
        assert_like_eager(compiled(fn), fn, randn(3, grad=True), randn(3, grad=True))


@pytest.mark.parametrize("name", ["ceil", "floor", "round", "sign", "trunc"])
def test_a_gradient_of_zeros_is_not_none(name):
    fn = lambda x, w: x.sin() * getattr(w, name)()
    assert_like_eager(compiled(fn), fn, randn(3, grad=True), randn(3, grad=True))


def test_a_cast_that_changes_nothing_keeps_the_history_under_no_grad():
    def fn(x):
        h = x.sin()
        with torch.no_grad():
            same = h.float()
        return (same * 2).cos()

    assert_like_eager(compiled(fn), fn, randn(3, grad=True))


def mark(ctx, how, tensor):
    getattr(ctx, f"mark_{how}")(tensor)


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.mark_dirty(h)
        return h.mul_(0.5)

    backward = staticmethod(lambda ctx, grad: grad * 0.5)


class DirtyByAHelper(Dirty):
    forward = staticmethod(lambda ctx, h: (mark(ctx, "dirty", h), h.mul_(0.5))[1])


@BACKWARDS
@pytest.mark.parametrize("function", [Dirty, DirtyByAHelper])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.mostly_slow
def test_a_dirty_input_is_seen_and_fuses_if_only_the_result_is_used(function, grad, backward):
    thunder_ext.register(function, reference=lambda h: h * 0.5, backward=backward)

    def goes_on_with_the_input(x):
        function.apply(h := x.sin())
        return h + x

    for fn, fuses in ((goes_on_with_the_input, False), (lambda x: function.apply(x.sin()) + x, True)):
        if function is DirtyByAHelper and not fuses:
            # Nothing shows that it writes before it has run, and a call whose result is unused never does.
            compiled(lambda x: function.apply(x + 1))(randn(4, 6))
        assert_like_eager(runner := compiled(fn), fn, randn(4, 6, grad=grad))
        assert [call.fused for call in explain(runner).calls] == [fuses]


class WithAConstant(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_non_differentiable(size := x.abs())
        return x * 2, size

    backward = staticmethod(lambda ctx, grad, _: grad * 2)


class WithAConstantByAHelper(WithAConstant):
    forward = staticmethod(lambda ctx, x: (mark(ctx, "non_differentiable", size := x.abs()), (x * 2, size))[1])


@BACKWARDS
@pytest.mark.parametrize("function", [WithAConstant, WithAConstantByAHelper])
def test_a_result_that_is_marked_needs_no_gradient(function, backward):
    thunder_ext.register(function, reference=lambda x: (x * 2, x.abs()), backward=backward)

    def fn(x):
        y, size = function.apply(x.sin())
        return y * size, size + 1

    assert_like_eager(compiled(fn), fn, randn(4, grad=True))


class Counting(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)

    @staticmethod
    def backward(ctx, grad):
        ctx.passes = getattr(ctx, "passes", 0) + 1
        return grad * ctx.passes


@BACKWARDS
@pytest.mark.parametrize("kind", ["function", "op"])
def test_what_a_backward_stores_is_there_at_the_second_pass(kind, backward):
    op = Counting if kind == "function" else define("(Tensor x) -> Tensor", lambda x: x * 2, backward=Counting.backward)
    thunder_ext.register(op, reference=lambda x: x * 2, backward=backward)
    x, call = randn(3, grad=True), Counting.apply if kind == "function" else op
    y = compiled(lambda x: call(x + 1) + 1)(x).sum()
    assert [torch.autograd.grad(y, x, retain_graph=True)[0][0].item() for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("watch", [torch.Tensor.retain_grad, lambda h: h.register_hook(lambda grad: None)])
def test_a_gradient_between_two_results_cannot_be_watched_from_outside(watch):
    runner, x = compiled(lambda x: (h := x.sin() * 2, h.exp() + 1)), randn(3, grad=True)
    h, y = runner(x)
    watch(y), watch(h)
    h.sum().backward(retain_graph=True)
    with pytest.raises(thunder_ext.UnsupportedCallError, match="inside the function"):
        y.sum().backward()


def test_a_gradient_can_be_watched_inside_the_function():
    def fn(x):
        (h := x.sin() * 2).retain_grad()
        return h, h.exp() + 1

    h, y = compiled(fn)(randn(3, grad=True))
    y.sum().backward()
    torch.testing.assert_close(h.grad, h.exp())


def test_a_hook_for_all_modules_is_noticed():
    model, x = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()).to(DEVICE), randn(2)
    runner = compiled(fn := lambda x: model(x) * 2)
    runner(x)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, args, result: result + 1):
        torch.testing.assert_close(runner(x), fn(x))
    torch.testing.assert_close(runner(x), fn(x))


@pytest.mark.parametrize("overwrite", [torch.Tensor.copy_, lambda h, y: h.zero_(), lambda h, y: h.fill_(2.0)])
@pytest.mark.parametrize("is_trained", [False, True])
def test_what_is_overwritten_gets_a_gradient_of_zeros(overwrite, is_trained):
    def fn(x, y):
        overwrite(h := (x * 2).sin(), y)
        return h * 3

    assert_like_eager(compiled(fn), fn, randn(4, grad=True), randn(4, grad=is_trained))


def written_after_no_grad(x, y):
    with torch.no_grad():
        h = x * 2
    h.copy_(x.sin())
    z = h + y
    with torch.no_grad():
        z.mul_(0.5)
    return z


def written_after_detach(x, y):
    h = x.sin() * y
    (own := h.detach())[0] = h[1]
    return h, own


@pytest.mark.parametrize("fn", [written_after_no_grad, written_after_detach])
def test_a_write_gives_a_history_to_what_had_none(fn):
    assert_like_eager(compiled(fn), fn, randn(4, 3, grad=True), randn(4, 3))


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.set_materialize_grads(False)
        return x * 2, w * 3

    @staticmethod
    def backward(ctx, first, second):
        return None if first is None else first * 2, None if second is None else second * 3


class PairWithSetup(Pair):
    forward = staticmethod(lambda x, w: (x * 2, w * 3))
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.set_materialize_grads(False))


@BACKWARDS
@pytest.mark.parametrize("function", [Pair, PairWithSetup])
@pytest.mark.parametrize("second", [lambda b: b * 2, lambda b: b.detach() * 2, lambda b: None])
@pytest.mark.mostly_slow
def test_a_backward_that_asks_for_none_gets_none(function, second, backward):
    def fn(x, w):
        a, b = function.apply(x.sin(), w.sin())
        return a.tanh(), second(b)

    thunder_ext.register(function, reference=lambda x, w: (x * 2, w * 3), backward=backward)
    x, w = randn(3, grad=True), randn(3, grad=True)
    got, expected = (torch.autograd.grad(f(x, w)[0].sum(), [x, w], allow_unused=True) for f in (compiled(fn), fn))
    torch.testing.assert_close(got, expected)
    assert got[1] is None


@BACKWARDS
def test_a_result_requires_a_gradient_though_its_backward_gives_none(backward):
    op = define("(Tensor x, Tensor w) -> Tensor", torch.mul, backward=lambda ctx, grad: (grad, None))
    thunder_ext.register(op, reference=torch.mul, backward=backward)
    fn = lambda x, w: op(x, w) + 1
    assert assert_like_eager(compiled(fn), fn, randn(3), randn(3, grad=True)).requires_grad


def test_a_function_draws_each_of_pythons_random_numbers_once():
    class Jittered(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + random.randint(0, 1000)

        @staticmethod
        def backward(ctx, grad):
            return grad

    def fn(x):
        return Jittered.apply(x.sin() * random.uniform(1, 2)).cos() + 1

    def three_calls(run):
        random.seed(0)
        return [run(x) for _ in range(3)], random.random()

    x, runner = randn(5, grad=True), compiled(fn, fullgraph=True)
    torch.testing.assert_close(three_calls(runner), three_calls(fn), rtol=0, atol=1e-3)
    assert explain(runner).regions


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("draw", [lambda own: own.random(), lambda own: own.randint(1, 1000)], ids=["float", "int"])
def test_a_generator_of_ones_own_moves_on(draw, inside):
    own = random.Random()

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.scale = draw(own)
            return x * ctx.scale

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.scale

    def fn(x):
        x = x.sin() + 1
        return Scaled.apply(x) if inside else x * draw(own)

    def gradients(run):
        own.seed(0)
        return [torch.autograd.grad(run(x).sum(), x) for _ in range(4)], own.random()

    x, runner = randn(5, grad=True), compiled(fn)
    torch.testing.assert_close(gradients(runner), gradients(fn))
    assert explain(runner).regions
