"""Triton kernels under the backend, with nothing written down about them."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton
from torch.nn.functional import linear

import thunder_ext
from tests.deriving import launchers
from tests.deriving.launchers import Norm, gate, gate_backward, turn_
from tests.deriving.oracle import real_kernels
from tests.support import DEVICE, ON_GPU, assert_like_eager, compiled, jit, randn
from thunder_ext import CompilationError, FallbackWarning, OptionError, explain
from thunder_ext.planning import launches

pytestmark = pytest.mark.nvfuser
DTYPES = [torch.float32, torch.bfloat16 if ON_GPU else torch.float16]
SCALE = 1.0
_numbers = itertools.count()


@pytest.fixture
def kernels():
    """Eager, and the comparison at the first call, run the kernels themselves."""
    with real_kernels():
        yield


def as_op(launcher, *, cpu=None, mutates=(), schema="(Tensor x) -> Tensor"):
    op = torch.library.custom_op(f"deriving::op{next(_numbers)}", launcher, mutates_args=mutates, schema=schema)
    op.register_fake(lambda x, *rest: None if schema.endswith("()") else x.new_empty(x.shape))
    if cpu is not None:
        op.register_kernel("cpu")(cpu)
    return op


@triton_op("deriving::gate", mutates_args=())
def gate_op(x: Tensor, g: Tensor, scale: float) -> Tensor:
    x, g, y = x.contiguous(), g.contiguous(), x.new_empty(x.shape)
    wrap_triton(launchers.gate_kernel)[(triton.cdiv(x.numel(), 64),)](x, g, y, x.numel(), scale, 64)
    return y


@torch.library.custom_op("deriving::gate_backward", mutates_args=())
def gate_backward_op(dy: Tensor, x: Tensor, g: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return gate_backward(dy, x, g, scale)


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2])
    ctx.scale = inputs[2]


gate_backward_op.register_fake(lambda dy, x, g, scale: (x.new_empty(x.shape), g.new_empty(g.shape)))
gate_op.register_autograd(
    lambda ctx, dy: (*gate_backward_op(dy, *ctx.saved_tensors, ctx.scale), None), setup_context=_save
)


class Gate(torch.autograd.Function):
    """Its backward is deliberately not the gradient of its forward."""

    forward = staticmethod(lambda x, g, scale: gate(x, g, scale))
    setup_context = staticmethod(_save)
    backward = staticmethod(lambda ctx, dy: (*gate_backward(dy, *ctx.saved_tensors, -3 * ctx.scale), None))


class Turn(torch.autograd.Function):
    """It overwrites its input and its gradient without saying so, and returns a transposed view."""

    @staticmethod
    def forward(ctx, x, angles):
        ctx.save_for_backward(angles)
        return turn_(x.t().contiguous(), angles).t()

    @staticmethod
    def backward(ctx, dy):
        return turn_(dy.t().contiguous(), *ctx.saved_tensors, -1.0).t(), None


def only_call(fn):
    (call,) = explain(fn).calls
    return call


def assert_all_in_one_region(fn, *, trains=False):
    report = explain(fn)
    assert report.calls and all(call.fused and call.derived and not call.unconfirmed for call in report.calls), report
    assert len(report.regions) == 1, report
    if trains:
        assert all(call.backward == "fused" for call in report.calls) and len(report.backward_regions) == 1, report


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("apply", [gate_op, Gate.apply], ids=["triton_op", "Function"])
@pytest.mark.mostly_slow
def test_forward_and_backward_fuse(kernels, apply, dtype):
    def model(x, g, bias):
        return apply(x + bias, g, 0.5).tanh()

    fn = compiled(model)
    assert_like_eager(fn, model, *(randn(*shape, dtype=dtype, grad=True) for shape in ((3, 5, 7), (3, 5, 7), (7,))))
    assert_all_in_one_region(fn, trains=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_function_that_saves_what_its_kernel_makes(kernels, dtype):
    def model(x, residual, w):
        return Norm.apply(x + residual, w).sin()

    fn = compiled(model)
    assert_like_eager(fn, model, *(randn(*shape, dtype=dtype, grad=True) for shape in ((2, 5, 21), (2, 5, 21), (21,))))
    assert_all_in_one_region(fn, trains=True)


@pytest.mark.parametrize("launcher", [lambda x: gate(x, x.cos()), launchers.tripled, launchers.centred])
def test_a_bare_launcher(kernels, launcher):
    def model(x):
        return launcher(x + 1).relu()

    fn = compiled(model, fullgraph=True)
    assert_like_eager(fn, model, randn(5, 21))
    assert_all_in_one_region(fn)


@pytest.mark.parametrize("view", [torch.t, lambda x: x[:, 1:5], lambda x: x[0].expand(3, 7)])
def test_a_bare_launch_that_is_given_strides(kernels, view):
    def model(x):
        return launchers.doubled(view(x + 1)).sin()

    assert_like_eager(fn := compiled(model), model, randn(5, 7))
    assert_all_in_one_region(fn)


def test_a_function_that_wraps_its_kernel(kernels):
    def launch(x):
        y = torch.empty_like(x)
        wrap_triton(launchers.gate_kernel)[(1,)](x, x, y, x.numel(), 1.0, 64)
        return y

    class Wrapping(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: launch(x))
        backward = staticmethod(lambda ctx, dy: launch(dy.contiguous()))

    def model(x):
        return Wrapping.apply(x + 1).sin()

    assert_like_eager(fn := compiled(model), model, randn(5, 7, grad=True))
    assert_all_in_one_region(fn, trains=True)


def test_only_the_pointer_that_a_loop_stores_through_is_written(kernels):
    def model(x, bias):
        y = torch.empty_like(x)
        launchers.shift_kernel[(1,)](x, bias * 2, y, 5, 7, 1, 8)
        return y.sin()

    assert_like_eager(fn := compiled(model), model, randn(5, 7, grad=True), randn(7))
    assert_all_in_one_region(fn)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_arithmetic_on_narrow_integers(kernels, dtype):
    def model(packed):
        return launchers.unpacked(packed) * 2

    assert_like_eager(fn := compiled(model), model, torch.arange(-150, 150, device=DEVICE).to(dtype))
    assert_all_in_one_region(fn)


def test_a_function_fuses_unless_it_keeps_state_for_these_arguments(kernels):
    kept = []

    class Keeping(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, keeps):
            ctx.keeps = keeps
            return gate(x, x)

        @staticmethod
        def backward(ctx, dy):
            if ctx.keeps:
                kept.append(1)
            return gate(dy, dy), None

    def model(x, keeps):
        return Keeping.apply(x + 1, keeps).sin()

    assert_like_eager(fn := compiled(model), model, randn(5, 7, grad=True), False)
    assert_all_in_one_region(fn, trains=True)
    assert_like_eager(fn, model, randn(5, 7, grad=True), True)
    assert "keeps something in `kept`" in only_call(fn).reason and kept == [1, 1]


def test_a_bare_launch_gives_no_gradient(kernels):
    def model(x):
        return gate(x + 1, x) * x

    fn = compiled(model)
    assert_like_eager(fn, model, randn(5, 21, grad=True))
    assert only_call(fn).fused


def test_a_bare_launch_in_place(kernels):
    def model(x, angles):
        return turn_(x, angles * 2).sin()

    fn = compiled(model)
    assert_like_eager(fn, model, randn(5, 6), randn(3))
    assert_like_eager(fn, model, randn(5, 12)[:, 2:8], randn(3))

    def inside(x, angles):
        return turn_(x + 1, angles).sin()

    fn = compiled(inside)
    assert_like_eager(fn, inside, randn(5, 6), randn(3))
    assert_all_in_one_region(fn)


def test_a_function_that_overwrites_its_input(kernels):
    def hidden(x, angles):
        return Turn.apply((x + 1).t(), angles).t().view(-1).sin()

    def seen(x, angles):
        h = x + 1
        return Turn.apply(h.t(), angles).t() * h

    fn = compiled(hidden)
    assert_like_eager(fn, hidden, randn(5, 6, grad=True), randn(3))
    assert_all_in_one_region(fn, trains=True)
    fn = compiled(seen)
    assert_like_eager(fn, seen, randn(5, 6), randn(3))
    assert "overwrites an input that is read again" in only_call(fn).reason


def test_a_custom_op_that_writes(kernels):
    schema = "(Tensor(a!) x, Tensor angles) -> ()"
    op = as_op(lambda x, angles: turn_(x, angles) is None or None, mutates=["x"], schema=schema)

    def model(x, angles):
        h = x * 2
        op(h, angles)
        return h.relu()

    fn = compiled(model)
    assert_like_eager(fn, model, randn(5, 6), randn(3))
    assert_all_in_one_region(fn)


def test_each_layout_has_its_own_derivation(kernels):
    # Given a transposed tensor, this kernel works along its memory, which no reference would.
    op = as_op(lambda x: launchers.centred(x).contiguous())

    def model(x):
        return op(x).sin()

    fn = compiled(model, dynamic=False)
    for x in (randn(4, 6), randn(6, 4).t()):
        assert_like_eager(fn, model, x)
        assert only_call(fn).fused


@pytest.mark.parametrize("kind", ["Function", "bare"])
@pytest.mark.mostly_slow
def test_sizes_that_vary_compile_once(kernels, kind):
    def model(x, w):
        return (Norm.apply(x * 2, w) if kind == "Function" else gate(x * 2, x + w)).sin()

    fn, trains = compiled(model), kind == "Function"
    for rows in (10, 11, 64, 23, 7):
        assert_like_eager(fn, model, randn(rows, 12, grad=trains), randn(12, grad=trains))
        assert_all_in_one_region(fn, trains=trains)
    assert len(explain(fn).recompilations) == 1


@pytest.mark.slow
def test_a_length_that_python_would_fix_is_left_to_vary(kernels):
    def model(x, angles):
        return Turn.apply((x + 1).t(), angles).sin()

    fn = compiled(model)
    for rows in (10, 11, 12):
        assert_like_eager(fn, model, randn(rows, 6), randn(3))
    assert len(explain(fn).recompilations) == 1
    assert any("takes `len` of a tensor" in (call.reason or "") for call in explain(fn).calls)


def test_a_global_is_guarded(kernels, monkeypatch):
    op = as_op(lambda x: gate(x, x, SCALE))

    def model(x):
        return op(x + 1).sin()

    fn = compiled(model)
    for scale in (1.0, 3.0, 1.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert_like_eager(fn, model, randn(5, 7))
        assert only_call(fn).fused


class Halve(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: launchers.halved(x))
    backward = staticmethod(lambda ctx, dy: dy)


class HalvedGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: gate(x, x))
    backward = staticmethod(lambda ctx, dy: launchers.halved(dy.contiguous()))


@pytest.mark.parametrize("apply", [launchers.halved, as_op(launchers.halved), Halve.apply, HalvedGradient.apply])
def test_what_cannot_be_proven_runs_as_it_is(kernels, apply):
    def model(x):
        return apply(x * 3).sin()

    fn = compiled(model)
    assert_like_eager(fn, model, randn(5, 7, grad=getattr(apply, "__name__", "") == "apply"))
    call = only_call(fn)
    assert not call.fused and "Triton kernel `halving_kernel` uses `while`, at " in call.reason
    file, line = call.reason.rpartition(" at ")[2].split(":")
    with open(file) as source:
        assert source.readlines()[int(line) - 1].strip().startswith("while")


def test_a_launcher_that_reads_values_runs_as_it_is(kernels):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: gate(x, x, x.abs().max().item()))

    op = as_op(lambda x: gate(x, x, x.abs().max().item()))

    def model(x):
        return op(Scaled.apply(x + 1).sin()).sin()

    fn = compiled(model)
    assert_like_eager(fn, model, randn(5, 7))
    assert any("reads the values in a tensor" in (call.reason or "") for call in explain(fn).calls)


class Choosy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return gate(x, x), gate(x, x, 2.0)

    backward = staticmethod(lambda ctx, first, second: first * 5 if second is None else first + second)


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return turn_(x, x[0, :3] * 1), None

    backward = staticmethod(lambda ctx, dy, _: dy * 2)


class Counted(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (gate(x, x), 3))
    backward = staticmethod(lambda ctx, dy, _: dy * 2)


class Viewing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (gate(x, x), x.view(-1)))
    backward = staticmethod(lambda ctx, dy, flat: dy + flat.view_as(dy))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (Choosy, "tells a missing gradient from zeros"),
        (Dirty, "marks an input as dirty"),
        (Counted, "returns something other than tensors"),
        (Viewing, "returns a view of an argument"),
    ],
)
def test_a_function_with_habits_of_its_own(kernels, function, reason):
    def model(x):
        first, second = function.apply(x + 1)
        return first.sin(), second

    assert_like_eager(fn := compiled(model), model, randn(5, 6, grad=True))
    (call,) = (call for call in explain(fn).calls if call.op.endswith(function.__name__))
    assert not call.fused and reason in call.reason


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, counts):
        ctx.counts, ctx.passes = counts, 0
        return gate(x, x)

    @staticmethod
    def backward(ctx, dy):
        if ctx.counts:
            ctx.passes += 1
        return gate(dy, dy, 1.0 + ctx.passes), None


@pytest.mark.parametrize("counts", [False, True])
def test_a_backward_fuses_unless_it_stores_on_its_context_for_these_arguments(kernels, counts):
    def model(x):
        return Once.apply(x + 1, counts).sin()

    def twice(fn, x):
        loss = fn(x).sum()
        return [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]

    torch.testing.assert_close(twice(fn := compiled(model), x := randn(5, 6, grad=True)), twice(model, x))
    assert "stores on its context" in only_call(fn).reason if counts else only_call(fn).backward == "fused"


def test_a_result_that_is_never_used_has_none_for_its_gradient(kernels):
    def model(x):
        return Choosy.apply(x + 1)[0].sin()

    assert_like_eager(compiled(model), model, randn(5, 6, grad=True))


def test_a_function_under_autocast(kernels):
    class InFloat32(torch.autograd.Function):
        forward = staticmethod(
            torch.amp.custom_fwd(lambda ctx, x: gate(x, x), device_type=DEVICE.type, cast_inputs=torch.float32)
        )
        backward = staticmethod(torch.amp.custom_bwd(lambda ctx, dy: gate(dy, dy), device_type=DEVICE.type))

    def model(x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return InFloat32.apply(x * 2).sin()

    result = assert_like_eager(fn := compiled(model), model, randn(5, 7, dtype=torch.bfloat16, grad=True))
    assert result.dtype is torch.float32
    assert_all_in_one_region(fn, trains=True)


@triton.jit
def noise_kernel(Y):
    tl.store(Y + tl.arange(0, 8), tl.rand(1, tl.arange(0, 8)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs it")
def test_without_a_gpu_a_kernel_that_cannot_be_derived_says_why():
    def model(x):
        noise_kernel[(1,)](y := torch.empty_like(x))
        return x * y

    with pytest.raises(thunder_ext.UnsupportedCallError, match=r"needs a GPU.*`noise_kernel`.*random numbers"):
        compiled(model)(randn(8))


def test_an_undeclared_write_is_not_fused(kernels):
    op = as_op(lambda x, angles: turn_(x, angles) * 1, schema="(Tensor x, Tensor angles) -> Tensor")
    fn = compiled(lambda x, angles: op(x + 1, angles).sin())
    fn(randn(5, 6), randn(3))
    assert "it writes `x`, and does not declare that" in only_call(fn).reason


def test_the_original_runs_where_nothing_is_gained(kernels):
    op = as_op(lambda x: gate(x, x), cpu=lambda x: x * x.sigmoid())

    def model(x, w):
        return op((x @ w).view(5, 7)) @ w

    fn = compiled(model)
    assert_like_eager(fn, model, randn(5, 7), randn(7, 7))
    assert "no neighbour" in only_call(fn).reason
    fn = compiled(model, require=op)
    assert_like_eager(fn, model, randn(5, 7), randn(7, 7))
    assert only_call(fn).fused


def test_a_neighbour_beyond_a_linear_that_will_move(kernels, monkeypatch):
    monkeypatch.setattr(launches, "device_of", lambda invocation: torch.device("cuda"))

    def model(x, w, v, gain):
        return Norm.apply(linear(x, w), gain) * linear(x, v)

    assert_like_eager(fn := compiled(model), model, randn(5, 7, grad=True), randn(9, 7), randn(9, 7), randn(9))
    assert only_call(fn).fused


@pytest.mark.parametrize(("apply", "fuses"), [(lambda x, g: Gate.apply(x, x, 1.0), True), (Norm.apply, False)])
def test_only_a_pointwise_function_fuses_to_keep_two_linears_in_one_trace(kernels, monkeypatch, apply, fuses):
    monkeypatch.setattr(launches, "device_of", lambda invocation: torch.device("cuda"))

    def model(x, w, gain):
        return linear(apply(linear(x, w), gain), w)

    assert_like_eager(fn := compiled(model), model, randn(5, 7, grad=True), randn(7, 7), randn(7))
    assert only_call(fn).fused == fuses


def test_the_original_runs_where_the_derived_form_would_lose(kernels):
    def model(x):
        return launchers.reversed_rows(x + 1).sin()

    fn = compiled(model)
    assert_like_eager(fn, model, randn(5, 7))
    assert "would be slower than its kernel: it gathers from `X`" in only_call(fn).reason


def test_it_is_compared_with_the_original(kernels):
    op = as_op(lambda x: gate(x, x, 2.0 if type(x) is Tensor else 1.0))

    def model(x):
        return op(x + 1).sin()

    with pytest.raises(CompilationError, match="its derived reference disagrees with the original"):
        compiled(model)(randn(5, 7))
    with pytest.MonkeyPatch.context() as patch, pytest.warns(FallbackWarning, match="disagrees"):
        patch.setenv("THUNDER_EXT_STRICT", "0")
        assert_like_eager(compiled(model, tune=False, fast_math=True), model, randn(5, 7))


def test_register_with_no_reference_and_a_reference_comes_first(kernels):
    def model(x):
        return Norm.apply(gate_op(x + 1, x, 2.0), x[0])

    with thunder_ext.register(gate_op), thunder_ext.register(Norm):
        fn = jit(model)
        assert_like_eager(fn, model, randn(5, 7, grad=True))
        assert_all_in_one_region(fn, trains=True)
    with thunder_ext.register(gate_op, reference=lambda x, g, scale: x * g.sigmoid() * scale):
        fn = compiled(model)
        fn(randn(5, 7))
        assert [(call.fused, call.derived is None) for call in explain(fn).calls] == [(True, True), (True, False)]


def test_a_derived_function_is_a_reference(kernels):
    op = as_op(lambda x: x * x.sigmoid())
    with thunder_ext.register(op, reference=thunder_ext.derive(lambda x: gate(x, x))):
        assert_like_eager(fn := jit(lambda x: op(x + 1)), lambda x: op(x + 1), randn(5, 7))
        assert only_call(fn).fused


def test_a_kernel_that_hides_its_pointers_stays_a_launch(kernels):
    def model(x):
        h = x + 1
        launchers.disguising_kernel[(1,)](h, 8)
        return h.sin()

    assert_like_eager(fn := compiled(model), model, randn(8))
    assert any("`disguising_kernel` uses `ptr_to_int`" in (op.reason or "") for op in explain(fn).ops)


def test_derive_can_be_turned_off(kernels):
    def model(x):
        return Norm.apply(gate(gate_op(x + 1, x, 2.0), x), x[0]).sin()

    fn = compiled(model, derive=False)
    assert_like_eager(fn, model, randn(5, 7))
    assert not any(call.fused for call in explain(fn).calls)
    assert "`derive` is off" in explain(fn).calls[0].reason
    with pytest.raises(OptionError, match="derive='no' is of type str"):
        thunder_ext.Plugin(derive="no")


def test_require_true_asks_nothing_of_launches_and_functions(kernels):
    def model(x):
        return Halve.apply(launchers.halved(x * 3)).sin()

    assert_like_eager(compiled(model, require=True), model, randn(5, 7, grad=False))


def test_a_model_of_kernels_runs_with_no_interpreter():
    def model(x, w):
        return Norm.apply(gate_op(x, x, 1.0), w) + gate(x, x).sum()

    def written_out(x, w):
        h = x * x.sigmoid()
        return torch.nn.functional.rms_norm(h, w.shape, w, 1e-6) + h.sum().detach()

    fn = compiled(model)
    assert_like_eager(fn, written_out, randn(5, 7, grad=True), randn(7, grad=True))
    calls = explain(fn).calls
    assert [(call.fused, call.unconfirmed is None) for call in calls] == [(True, ON_GPU)] * 3
    assert calls[1].derived.startswith("def Norm(x, w):") and calls[1].derived.splitlines()[1].strip() in str(
        explain(fn)
    )


@pytest.mark.skipif(ON_GPU, reason="the kernel runs")
def test_check_says_that_a_kernel_needs_a_gpu():
    thunder_ext.register(op := as_op(launchers.tripled), reference=lambda x: x * 3)
    with pytest.raises(AssertionError, match="is a Triton kernel, and there is no GPU"):
        thunder_ext.testing.check(op, randn(5, 7))
