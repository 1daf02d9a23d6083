"""Gradients as in eager, with no second forward and only what the op saved."""

import weakref

import pytest
import thunder
import torch
from torch.utils.checkpoint import checkpoint

import thunder_ext
from tests import support
from tests.support import DEVICE, assert_like_eager, define, jit, launches, randn, regions, save_inputs, top_level

BINARY = "(Tensor x, Tensor y) -> Tensor"


def scaled_exp(x, y):
    return x.exp() * y


def save_output(ctx, inputs, output):
    ctx.save_for_backward(output, inputs[1])


def save_as_attributes(ctx, inputs, output):
    ctx.pair = (output.detach(), inputs[1])


def save_computed(ctx, inputs, output):
    ctx.save_for_backward(output * 1, inputs[1] + 0)


def save_in_an_object(ctx, inputs, output):
    ctx.held = {"output": output.detach(), "y": inputs[1]}


def save_after_reading_data(ctx, inputs, output):
    ctx.finite = bool(output.isfinite().all())
    ctx.save_for_backward(output, inputs[1])


SETUPS = {
    save_output: lambda ctx: ctx.saved_tensors,
    save_as_attributes: lambda ctx: ctx.pair,
    save_computed: lambda ctx: ctx.saved_tensors,
    save_in_an_object: lambda ctx: ctx.held.values(),
    save_after_reading_data: lambda ctx: ctx.saved_tensors if ctx.finite else None,
}


def scaled_exp_op(setup_context=save_output):
    def backward(ctx, grad):
        output, y = SETUPS[setup_context](ctx)
        # Not the true gradient, so that only the op's own backward can pass.
        return 3 * grad * output, grad * output + y

    return define(BINARY, scaled_exp, backward=backward, setup_context=setup_context)


@pytest.mark.parametrize("setup_context", SETUPS)
@pytest.mark.mostly_slow
def test_any_setup_context_with_no_second_forward(way, setup_context):
    op = scaled_exp_op(setup_context)
    way.register(op, scaled_exp)
    fn = lambda x, y: op(x.sin(), y).cos()
    jitted = jit(fn)
    for _ in range(2):
        assert_like_eager(jitted, fn, randn(3, 4, grad=True), randn(3, 4, grad=True))
        assert launches(op) == (0 if way.fused else 1)
    way.verify(jitted)
    if way.fused:
        assert len(regions(jitted)) == 1


@pytest.mark.parametrize("setup_context", [save_output, save_computed])
@pytest.mark.mostly_slow
def test_what_the_op_did_not_save_is_freed(way, setup_context):
    op = scaled_exp_op(setup_context)
    way.register(op, scaled_exp)
    seen = []
    spy = define("(Tensor x) -> Tensor", torch.neg, backward=lambda ctx, grad: -grad)
    watch = define("(Tensor x) -> ()", lambda x: seen.append(weakref.ref(x.untyped_storage())), fake=False)
    thunder_ext.register(spy), thunder_ext.register(watch)

    def fn(x, y):
        h = spy(x)
        watch(h)
        return op(h, y)

    result = jit(fn)(randn(64, grad=True), randn(64, grad=True))
    assert result.requires_grad
    assert [reference() for reference in seen] == [None]


def test_attributes_hold_the_state_of_their_own_forward(way):
    state = {"scale": 2}

    def setup_context(ctx, inputs, output):
        ctx.scale = state["scale"]

    op = define("(Tensor x) -> Tensor", torch.neg, backward=lambda ctx, g: g * ctx.scale, setup_context=setup_context)
    way.register(op, lambda x: -x)
    jitted, x = jit(lambda x: op(x)), randn(3, grad=True)
    first = jitted(x)
    state["scale"] = 5
    second = jitted(x)
    state["scale"] = 100
    assert [torch.autograd.grad(y.sum(), x)[0].tolist() for y in (first, second)] == [[2] * 3, [5] * 3]
    way.verify(jitted)


def test_keyword_only_inputs_and_a_conditional_save(way):
    def kernel(x, weight=None, *, gain=1.0):
        return gain * (x if weight is None else x * weight)

    def setup_context(ctx, inputs, keyword_only_inputs, output):
        ctx.gain = keyword_only_inputs["gain"]
        ctx.save_for_backward(*(inputs if inputs[1] is not None else ()))

    def backward(ctx, grad):
        if not ctx.saved_tensors:
            return grad * ctx.gain, None
        return grad * ctx.gain * ctx.saved_tensors[1], grad * ctx.gain * ctx.saved_tensors[0]

    schema = "(Tensor x, Tensor? weight=None, *, float gain=1.0) -> Tensor"
    op = define(schema, kernel, backward=backward, setup_context=setup_context)
    way.register(op, kernel)
    fn = lambda x, weight, gain: op(x, weight, gain=gain) + op(x)
    jitted = jit(fn)
    for weight, gain in ((randn(4, grad=True), 2.0), (None, 2.0), (None, 3.0)):
        assert_like_eager(jitted, fn, randn(2, 4, grad=True), weight, gain)
        way.verify(jitted)


def test_tensor_lists(way):
    kernel = lambda xs, w: [x * w for x in xs]

    def backward(ctx, grads):
        w, *xs = ctx.saved_tensors
        assert ctx.needs_input_grad == ([True, False, True], True)
        return [g * w for g in grads], sum(g * x for g, x in zip(grads, xs))

    setup_context = lambda ctx, inputs, output: ctx.save_for_backward(inputs[1], *inputs[0])
    op = define("(Tensor[] xs, Tensor w) -> Tensor[]", kernel, backward=backward, setup_context=setup_context)
    way.register(op, kernel)
    fn = lambda xs, w: op([x.cos() for x in xs], w)[:2]
    jitted = jit(fn)
    assert_like_eager(jitted, fn, [randn(3, grad=True), randn(3), randn(3, grad=True)], randn(3, grad=True))
    way.verify(jitted)


@pytest.mark.parametrize("needs", [(True, False), (False, True), (True, True)])
@pytest.mark.mostly_slow
def test_needs_input_grad_is_exact_for_intermediates(way, needs):
    seen = []

    def backward(ctx, grad):
        seen.append(ctx.needs_input_grad)
        return tuple(grad if need else None for need in ctx.needs_input_grad)

    op = define(BINARY, torch.add, backward=backward)
    way.register(op, lambda x, y: x + y)
    fn = lambda x, y: op(x.sin() + torch.ones_like(y), y.cos() + x.detach())
    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(3, grad=needs[0]), randn(3, grad=needs[1]))
    assert seen == [needs, needs]
    way.verify(jitted)


def save_what_is_needed(ctx, inputs, output):
    x, y = inputs
    ctx.save_for_backward(x if y.requires_grad else None, y if x.requires_grad else None)


def use_what_was_saved(ctx, grad):
    return tuple(None if other is None else grad * other for other in reversed(ctx.saved_tensors))


def ask_what_was_saved(ctx, grad):
    x, y = ctx.saved_tensors
    return grad * y if x.requires_grad else None, grad * x if y.requires_grad else None


@pytest.mark.parametrize("backward", ["original", "fused"])
@pytest.mark.parametrize(
    ("setup_context", "formula"), [(save_inputs, ask_what_was_saved), (save_what_is_needed, use_what_was_saved)]
)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.mostly_slow
def test_a_formula_may_ask_its_tensors_whether_they_require_a_gradient(
    way, backward, setup_context, formula, transposed
):
    op = define(BINARY, torch.mul, backward=formula, setup_context=setup_context)
    way.register(op, lambda x, y: x * y, backward=backward if way.fused else "original")
    fn = lambda x, y: op((x.t() if transposed else x) * 2, y) + x + y
    jitted = jit(fn)
    for needs in [(True, True), (True, False), (False, True)]:
        assert_like_eager(jitted, fn, randn(3, 3, grad=needs[0]), randn(3, 3, grad=needs[1]))
        way.verify(jitted)
        thunder_ext.testing.assert_backward(jitted, op, backward if way.fused else "original")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: 0.0, "for `x`, returned a float"),
        (lambda: randn(2, 2), r"for `x`, returned a gradient of shape \[2, 2\]"),
    ],
)
@pytest.mark.mostly_slow
def test_a_gradient_that_does_not_fit_names_its_op(way, result, message):
    op = define(BINARY, torch.add, backward=lambda ctx, grad: (result(), None))
    way.register(op, lambda x, y: x + y)
    jitted = jit(lambda x: op(x, x.detach()).sum())
    loss = jitted(randn(3, grad=True))
    way.verify(jitted)
    with pytest.raises(thunder_ext.ThunderExtError, match=f"{op.name()}, {message}"):
        loss.backward()


def test_unused_and_non_differentiable_outputs(way):
    kernel = lambda x: (x.sum(-1), x.square().sum(-1), x.abs().amax(-1), (x > 0).sum(-1))

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.mark_non_differentiable(output[2])

    def backward(ctx, of_sum, of_squares, of_peak, of_count):
        return (of_sum + of_peak)[:, None] + 2 * of_squares[:, None] * ctx.saved_tensors[0]

    op = define(
        "(Tensor x) -> (Tensor, Tensor, Tensor, Tensor)", kernel, backward=backward, setup_context=setup_context
    )
    way.register(op, kernel)

    def fn(x):
        _, squares, peak, count = op(x)
        return squares / peak + count, peak

    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(3, 4, grad=True))
    way.verify(jitted)


@pytest.mark.parametrize("setup_context", [save_output, save_computed])
def test_retain_graph(way, setup_context):
    op = scaled_exp_op(setup_context)
    way.register(op, scaled_exp)
    x, y = randn(5, grad=True), randn(5)
    loss = jit(lambda x, y: op(x, y) * x)(x, y).sum()
    (first,) = torch.autograd.grad(loss, x, retain_graph=True)
    (second,) = torch.autograd.grad(loss, x)
    torch.testing.assert_close([first, second], [*torch.autograd.grad((op(x, y) * x).sum(), x)] * 2)
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(loss, x)


@pytest.mark.parametrize("setup_context", [save_output, save_computed])
def test_checkpointing(way, setup_context):
    op = scaled_exp_op(setup_context)
    way.register(op, scaled_exp)
    fn = lambda x, y: checkpoint(lambda x, y: op(x.sin(), y).cos(), x, y, use_reentrant=False) * x
    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(2, 3, grad=True), randn(2, 3, grad=True))
    way.verify(jitted)


def test_no_grad_blocks_and_modes(way):
    op = scaled_exp_op()
    way.register(op, scaled_exp)

    def fn(x, y):
        with torch.no_grad():
            frozen = op(y, x)
        return op(x, y) * frozen

    jitted, x, y = jit(fn), randn(4, grad=True), randn(4, grad=True)
    assert_like_eager(jitted, fn, x, y)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(jitted(x, y), fn(x, y))
        way.verify(jitted)


def test_register_autocast(way):
    backward = lambda ctx, grad: (grad * ctx.saved_tensors[1], grad * ctx.saved_tensors[0])
    op = define(BINARY, torch.mul, backward=backward, setup_context=save_inputs)
    torch.library.register_autocast(op, DEVICE.type, torch.bfloat16)
    way.register(op, lambda x, y: x * y)

    def fn(x, y):
        with torch.autocast(DEVICE.type, enabled=False):
            plain = op(x, y)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            cast = op(x, y)
        return -op(x, y), plain, cast

    jitted = jit(fn)
    for enabled in (True, False, True):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=enabled):
            ambient, *_ = assert_like_eager(jitted, fn, randn(3, 4), randn(3, 4, grad=True))
        assert ambient.dtype == (torch.bfloat16 if enabled else torch.float32)
        way.verify(jitted)


@pytest.mark.parametrize("defined_by", ["custom_op", "Library.define"])
def test_an_op_with_no_backward_raises_only_when_a_gradient_reaches_it(way, defined_by):
    if defined_by == "custom_op":
        op = torch.library.custom_op(support.unique_name(), torch.floor, mutates_args=(), schema="(Tensor x) -> Tensor")
        op.register_fake(torch.empty_like)
    else:
        op = define("(Tensor x) -> Tensor", torch.floor)
    way.register(op, lambda x: x.floor())
    fn = lambda x, w: (op(x) * w, x * 2)
    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(4), randn(4, grad=True))
    x = randn(4, grad=True)
    through, beside = jitted(x, randn(4))
    way.verify(jitted)
    assert torch.autograd.grad(beside.sum(), x, retain_graph=True)[0].tolist() == [2] * 4
    with pytest.raises(RuntimeError, match=r"scratch::op\d+, which has no backward.*register_autograd"):
        through.sum().backward()


def with_autograd_kernel(forward):
    """An op whose gradient comes from a kernel under the Autograd key, as a C++ op's does."""
    op = define("(Tensor x) -> Tensor", torch.sign)

    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.abs() < 1)
            with torch._C._AutoDispatchBelowAutograd():
                return forward(op, x)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    support._library.impl(op, StraightThrough.apply, "Autograd")
    return op


def test_an_autograd_kernel(way):
    op = with_autograd_kernel(lambda op, x: op(x))
    way.register(op, lambda x: x.sign())
    fn = lambda x: op(x * 2) * x
    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(16, grad=True))
    way.verify(jitted)
    assert launches(op) == (0 if way.fused else 1)


@pytest.mark.nvfuser
def test_an_autograd_kernel_that_computes_by_itself_is_not_run_twice():
    op = with_autograd_kernel(lambda op, x: x.sign())
    thunder_ext.register(op, reference=lambda x: x.sign())
    fn = lambda x: op(x * 2) * x
    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(16, grad=True))
    thunder_ext.testing.assert_not_fused(jitted, op, "autograd kernel computes")


def function_class(with_setup_context):
    class Old(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale=2.0):
            ctx.save_for_backward(x.cos())
            return torch.from_numpy(x.detach().cpu().numpy() * scale).to(x.device)

        @staticmethod
        def backward(ctx, grad):
            return grad.mul_(ctx.saved_tensors[0]), None

    class New(torch.autograd.Function):
        @staticmethod
        def forward(x, scale=2.0):
            return Old.apply(x, scale)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0])

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos(), None

    return New if with_setup_context else Old


@pytest.mark.parametrize(("with_setup_context", "kind"), [(False, "recomputed"), (True, "original")])
def test_a_function_class_keeps_its_own_backward(way, with_setup_context, kind):
    function = function_class(with_setup_context)
    thunder_ext.register(function, checker=lambda x, scale: way.fused, reference=lambda x, scale: x * scale)
    apply = function.apply
    fn = lambda x: function.apply(x.sin()) * apply(x, 3.0)
    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(5, grad=True))
    way.verify(jitted)
    assert thunder_ext.explain(jitted).calls[0].backward == (kind if way.fused else "original")


def test_a_function_class_may_call_its_backward_vjp(way):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x * 2

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def vjp(ctx, grad):
            return grad * 5

    thunder_ext.register(Double, checker=lambda x: way.fused, reference=lambda x: x * 2)
    fn = lambda x: Double.apply(x.sin())
    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(5, grad=True))
    way.verify(jitted)


def test_a_function_class_owes_no_gradient_for_an_argument_that_was_left_out(way):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, by=2.0):
            return x * by

        @staticmethod
        def backward(ctx, grad):
            return grad * len(ctx.needs_input_grad), *[None] * (len(ctx.needs_input_grad) - 1)

    thunder_ext.register(Scale, checker=lambda x, by: way.fused, reference=lambda x, by: x * by)
    fn = lambda x: Scale.apply(x.sin()) * Scale.apply(x, 2.0)
    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(5, grad=True))
    way.verify(jitted)


def test_other_function_classes_are_left_to_thunder():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 5

    thunder_ext.register(function_class(False), reference=lambda x, scale: x * scale)
    fn = lambda x: Double.apply(x)
    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(3, grad=True))
    assert thunder_ext.explain(jitted).calls == []


def scaled_by_a_constant(x):
    with torch.no_grad():
        scale = x.square().sum(-1, keepdim=True)
    return x * scale


def scaled_behind_autograd(x):
    h = x * 2
    with torch.no_grad():
        h.mul_(3)
    return h


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


@pytest.mark.nvfuser
@pytest.mark.parametrize(
    ("reference", "eager", "kind"),
    [
        (scaled_by_a_constant, scaled_by_a_constant, "fused"),
        (scaled_behind_autograd, scaled_behind_autograd, "original"),
        (torch.no_grad()(lambda x: x.sin() * x), lambda x: x.sin() * x, "fused"),
        (lambda x: Squared.apply(x) * x, lambda x: x**3, "fused"),
    ],
)
def test_the_gradient_of_a_reference_stops_at_no_grad(reference, eager, kind):
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(eager(x), x, grad)

    op = define("(Tensor x) -> Tensor", eager, backward=backward, setup_context=save_inputs)
    thunder_ext.register(op, reference=reference, backward="fused")
    fn = lambda x: op(x.sin())
    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(4, 8, grad=True))
    assert thunder_ext.explain(jitted).calls[0].backward == kind


@pytest.mark.nvfuser
class TestFusedBackward:
    @staticmethod
    def op(backward):
        return define(BINARY, scaled_exp, backward=backward, setup_context=save_inputs)

    @staticmethod
    def true_backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * x.exp() * y, grad * x.exp()

    @staticmethod
    def translator(x, y, *, fd, lc_to_nv_map):
        return fd.ops.mul(fd.ops.exp(lc_to_nv_map[x]), lc_to_nv_map[y])

    def run(self, op, y_shape=(3, 4)):
        fn = lambda x, y: op(x.sin(), y).tanh()
        jitted = jit(fn)
        assert_like_eager(jitted, fn, randn(3, 4, grad=True), randn(*y_shape, grad=True))
        (call,) = thunder_ext.explain(jitted).calls
        return call, top_level(thunder.last_backward_traces(jitted)[-1])

    @pytest.mark.parametrize("source", ["translation", "reference", "formula"])
    def test_the_gradient_fuses_with_its_neighbours(self, source):
        unfusible = lambda ctx, grad: self.true_backward(ctx, grad.flip(0).flip(0))
        op = self.op(self.true_backward if source == "formula" else unfusible)
        translation = thunder_ext.Translation(
            self.translator,
            reference=scaled_exp if source == "reference" else None,
            backward=(lambda grads, outputs, x, y: (grads[0] * outputs[0], grads[0] * x.exp()))
            if source == "translation"
            else None,
        )
        thunder_ext.register(op, translation, backward="fused")
        call, backward = self.run(op, (4,))
        assert (call.fused, call.backward, call.backward_reason) == (True, "fused", None)
        assert backward == ["nvFusion1"]

    def test_a_formula_that_cannot_fuse_runs_as_it_is_and_the_report_says_why(self):
        op = self.op(lambda ctx, grad: self.true_backward(ctx, grad.flip(0).flip(0)))
        thunder_ext.register(op, self.translator, backward="fused")
        call, backward = self.run(op)
        assert (call.fused, call.backward) == (True, "original")
        assert "its own backward uses `flip`" in call.backward_reason
        assert any(name.endswith("_backward") for name in backward)

    def test_the_ops_own_formula_comes_before_its_references_gradient(self):
        op = self.op(lambda ctx, grad: (grad, 2 * grad))
        thunder_ext.register(op, reference=scaled_exp, backward="fused")
        assert self.run(op)[0].backward == "fused"

    def test_a_reference_gives_a_gradient_to_an_op_that_has_none(self):
        op = define(BINARY, scaled_exp)
        thunder_ext.register(op, reference=scaled_exp, backward="fused")
        assert_like_eager(jit(lambda x, y: op(x, y)), scaled_exp, randn(3, grad=True), randn(3, grad=True))


class TestInsideAFunctionThatIsNotRegistered:
    square = define("(Tensor x) -> Tensor", torch.square)
    square_into = define("(Tensor(a!) out, Tensor x) -> ()", lambda out, x: (out.copy_(x * x), None)[1])

    def model(self, way, compute):
        way.register(self.square, lambda x: x * x)
        way.register(self.square_into, lambda out, x: x * x)
        square = self.square

        class Wrapper(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return compute(x)

            @staticmethod
            def backward(ctx, grad):
                return grad * square(ctx.saved_tensors[0])

        return lambda x: Wrapper.apply(x.sin()) + Wrapper.apply(x)

    @pytest.mark.parametrize("grad", [False, True])
    def test_a_call_keeps_the_functions_backward(self, way, grad):
        square = self.square
        fn = self.model(way, lambda x: square(x))
        jitted = jit(fn)
        assert_like_eager(jitted, fn, randn(3, grad=grad))
        way.verify(jitted)

    def test_a_built_in_write_does_not_replace_the_functions_backward(self, way):
        square = self.square
        fn = self.model(way, lambda x: square(x).mul_(3))
        jitted = jit(fn)
        assert_like_eager(jitted, fn, randn(3))
        assert_like_eager(jitted, fn, randn(3, grad=True))

    def test_an_out_argument_is_written(self, way):
        square_into = self.square_into

        def compute(x):
            out = torch.empty_like(x)
            square_into(out, x)
            return out

        fn = self.model(way, compute)
        jitted = jit(fn)
        assert_like_eager(jitted, fn, randn(3))
        way.verify(jitted)
        assert_like_eager(jitted, fn, randn(3, grad=True))
        way.verify(jitted)
