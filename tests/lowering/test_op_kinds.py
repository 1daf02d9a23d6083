"""Each way to define and call an op, and each kind of argument and result, fused and unfused."""

import pytest
import thunder.dynamo
import torch
from torch import Tensor

import thunder_ext
from tests.support import DEVICE, assert_like_eager, define, jit, launches, randn, save_inputs, unique_name


def check(way, fn, *calls):
    jitted = jit(fn)
    for args in calls:
        assert_like_eager(jitted, fn, *args)
        way.verify(jitted)
    return jitted


def gate(x: Tensor, g: Tensor) -> Tensor:
    return x * g.sigmoid()


@pytest.mark.parametrize("given_as", ["decorated", "overload", "packet", "name"])
def test_every_spelling_of_a_call_for_every_spelling_of_the_op(way, given_as):
    name = unique_name()
    decorated = torch.library.custom_op(name, gate, mutates_args=())
    decorated.register_fake(gate)
    packet = getattr(torch.ops.scratch, name.split("::")[1])
    way.register({"decorated": decorated, "overload": packet.default, "packet": packet, "name": name}[given_as], gate)
    jitted = check(
        way, lambda x, g: decorated(x, g) + 2 * packet(g, g=x) - packet.default(g=g * 3, x=x), (randn(3), randn(3))
    )
    assert [call.op for call in thunder_ext.explain(jitted).calls] == [name] * 3


def test_the_symbol_can_be_called_directly(way):
    op = define("(Tensor x, Tensor g) -> Tensor", gate)
    symbol = way.register(op, gate).symbol
    jitted = jit(lambda x, g: symbol(x, g=g) + 1)
    assert_like_eager(jitted, lambda x, g: op(x, g) + 1, randn(3), randn(3))
    way.verify(jitted)
    assert launches(op) == (0 if way.fused else 1)


def test_named_overloads(way):
    name = unique_name()
    by_tensor = define("(Tensor x, Tensor by) -> Tensor", torch.add, name=f"{name}.Tensor")
    by_number = define("(Tensor x, Scalar by) -> Tensor", lambda x, by: x - 10 * by, name=f"{name}.Scalar")
    way.register(by_tensor, lambda x, by: x + by)
    way.register(f"{name}.Scalar", lambda x, by: x - 10 * by)
    packet = by_number.overloadpacket
    jitted = check(way, lambda x, by: packet(x, by) * 2, *((randn(4), by) for by in (randn(4), 0.5, randn(4), 3)))
    assert [(call.op, call.overload) for call in thunder_ext.explain(jitted).calls] == [(name, "Scalar")]


def test_an_overload_that_is_not_registered_runs_its_original():
    name = unique_name()
    thunder_ext.register(define("(Tensor x, Tensor by) -> Tensor", torch.add, name=f"{name}.Tensor"))
    packet = define("(Tensor x, Scalar by) -> Tensor", lambda x, by: x - by, name=f"{name}.Scalar").overloadpacket
    fn = lambda x: packet(x, 2)
    assert_like_eager(jit(fn), fn, randn(3))


def test_composite_op(way):
    def unit_rows(x, eps=1e-6):
        return x * (x.square().sum(-1, True) + eps).rsqrt()

    name = unique_name()
    torch.library.define(name, "(Tensor x, float eps=1e-6) -> Tensor")
    torch.library.impl(name, "CompositeImplicitAutograd", unit_rows)
    op = getattr(torch.ops.scratch, name.split("::")[1])
    way.register(op, unit_rows)
    check(way, lambda x, w: op(x + 1) * w + op(x, 0.5), (randn(2, 5, grad=True), randn(5, grad=True)))


def test_names_that_print_alike(way):
    def offset_op(name, offset):
        op = torch.library.custom_op(name, lambda x: x + offset, mutates_args=(), schema="(Tensor x) -> Tensor")
        op.register_fake(torch.empty_like)
        way.register(op, lambda x: x + offset)
        return op

    first, second = offset_op("scratch_row::norm", 3), offset_op("scratch::row_norm", 4)

    def fn(x):
        scratch_row_norm = x * 2
        return first(scratch_row_norm), second(scratch_row_norm)

    check(way, fn, (randn(3),))


def test_keywords_defaults_and_a_parameter_named_like_a_python_keyword(way):
    def weighted(a, b, bias=0.25, *, gain=2.0, step=1):
        return gain * a * b.exp() + bias * step

    op = define("(Tensor a, Tensor b, float lambda=0.25, *, float gain=2.0, int step=1) -> Tensor", weighted)
    way.register(op, weighted)

    def fn(a, b, gain):
        return op(a, b), op(a, b, 1, gain=gain), op(b=a, a=b, step=3, **{"lambda": -1.0})

    check(way, fn, *((randn(4), randn(4), gain) for gain in (0.5, 3.0)))


def test_optional_tensor_and_tensor_lists(way):
    def combine(xs, extras, weight=None):
        total = sum(extra for extra in extras if extra is not None)
        return [(x if weight is None else x * weight) + total for x in xs]

    op = define("(Tensor[] xs, Tensor?[] extras, Tensor? weight=None) -> Tensor[]", combine)
    way.register(op, combine)
    check(
        way,
        lambda xs, extras, weight: op([x.cos() for x in xs], extras, weight),
        ([randn(3), randn(3)], [None, randn(3)], None),
        ([randn(3), randn(3), randn(3)], [randn(3), None], randn(3)),
        ([randn(3)], [None, None], randn(3)),
    )


def test_list_string_bool_and_scalar_arguments(way):
    def pool(x, dims, how, keepdim, start):
        return {"sum": x.sum, "max": x.amax}[how](dims, keepdim) + start

    op = define("(Tensor x, int[] dims, str how, bool keepdim, Scalar start) -> Tensor", pool)
    way.register(op, pool)
    x = torch.randint(-9, 9, (3, 3, 2), device=DEVICE)
    options = [([0], "sum", False, 1), ([1], "sum", False, 1), ((1,), "max", False, 1), ([1, 2], "max", True, 1.5)]
    check(way, lambda x, *rest: op(x + 1, *rest) * 2, *((x, *rest) for rest in options))


def test_text_arguments_stay_text(way):
    texts = ['"); raise SystemExit; ("', "back\\slash\nnew line", "'_@_ ünï"]

    def kernel(x, one, many):
        assert [one, *many] == texts
        return x + len(one)

    op = define("(Tensor x, str one, str[] many) -> Tensor", kernel)
    way.register(op, kernel)
    check(way, lambda x: op(x, texts[0], texts[1:]) * 2, (randn(2),))


def test_no_tensor_inputs_with_dtype_and_device_arguments(way):
    def ramp(n, device, dtype=torch.float32):
        return torch.arange(n, device=device).to(dtype)

    op = define("(int n, Device device, ScalarType dtype=float) -> Tensor", ramp)
    way.register(op, ramp)
    fn = lambda x: x * op(x.shape[-1], x.device, x.dtype) + op(x.shape[-1], x.device)
    check(way, fn, (randn(2, 4, grad=True),), (randn(2, 6, dtype=torch.float64),))


def test_several_outputs_of_which_one_is_a_number(way):
    def pad_rows(x, multiple):
        extra = -x.shape[0] % multiple
        return torch.cat([x, x.new_zeros(extra, x.shape[1])]), extra, x.sum(0)

    op = define("(Tensor x, int multiple) -> (Tensor, int, Tensor)", pad_rows)
    way.register(op, pad_rows)

    def fn(x):
        padded, extra, _ = op(x, 4)
        return {"padded": padded + extra, "extra": extra}

    check(way, fn, (randn(3, 2),), (randn(6, 2),))


@pytest.mark.parametrize(
    ("kind", "fake"), [("float", lambda: 0.0), ("SymInt", lambda: torch.library.get_ctx().new_dynamic_size())]
)
def test_a_returned_number_may_depend_on_the_data(kind, fake):
    convert = float if kind == "float" else int
    op = define(f"(Tensor x) -> (Tensor, {kind})", lambda x: (-x, convert((x > 0).sum())), fake=lambda x: (-x, fake()))
    thunder_ext.register(op)

    def fn(x):
        negated, count = op(x)
        return (negated > 0).long() * count, count

    jitted = jit(fn)
    for shift in (0, 100):
        assert_like_eager(jitted, fn, randn(9) + shift)


def test_a_number_taken_from_a_tensor_is_passed_anew_each_call():
    op = define("(Tensor x, float by) -> Tensor", lambda x, by: x * by)
    thunder_ext.register(op, reference=lambda x, by: x * by)
    fn = lambda x, by: op(x, by.item())
    jitted = jit(fn)
    for _ in range(2):
        assert_like_eager(jitted, fn, randn(3), randn())


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: (randn(grad=True), randn(grad=True)), id="0-d"),
        pytest.param(lambda: (randn(0, 3, grad=True), randn(0, 3, grad=True)), id="empty"),
        pytest.param(lambda: (randn(4, 1, grad=True), randn(3, grad=True)), id="broadcast"),
        pytest.param(lambda: (randn(4, 3, dtype=torch.bfloat16, grad=True), randn(4, 3, grad=True)), id="mixed"),
        pytest.param(lambda: (randn(3, 4).t().requires_grad_(), randn(4, 6)[:, ::2]), id="strided"),
        pytest.param(lambda: (randn(4, 3, grad=True), randn(1, 3).expand(4, 3)), id="expanded"),
        pytest.param(lambda: (randn(4, 3, grad=True), torch.arange(3, device=DEVICE)), id="integer"),
    ],
)
def test_shapes_layouts_and_dtypes(way, make):
    backward = lambda ctx, grad: (grad * ctx.saved_tensors[1], grad * ctx.saved_tensors[0])
    op = define("(Tensor a, Tensor b) -> Tensor", torch.mul, backward=backward, setup_context=save_inputs)
    way.register(op, lambda a, b: a * b)
    check(way, lambda a, b: op(-a, b) + 1, make())


@pytest.mark.nvfuser
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.float8_e4m3fn])
def test_narrow_dtypes_fuse(dtype):
    narrow = lambda x: (x * 20).abs().round().to(dtype)
    widen = lambda q: q.to(torch.float32) * 2
    to_narrow, to_wide = define("(Tensor x) -> Tensor", narrow), define("(Tensor q) -> Tensor", widen)
    thunder_ext.register(to_narrow, reference=narrow)
    thunder_ext.register(to_wide, reference=widen)
    x = randn(5, 16)
    first, second = jit(lambda x: to_narrow(x)), jit(lambda q: to_wide(q))
    assert first(x).dtype == dtype
    assert torch.equal(second(first(x)), widen(narrow(x)))
    thunder_ext.testing.assert_fused(first, to_narrow)
    thunder_ext.testing.assert_fused(second, to_wide)


@pytest.mark.nvfuser
def test_a_raw_kernel_gets_the_layout_that_eager_gives_it():
    contiguous = lambda x: (x * 2).contiguous()
    producer = define("(Tensor x) -> Tensor", contiguous, fake=lambda x: x.new_empty(x.shape))
    in_memory_order = lambda x: x.as_strided((x.numel(),), (1,)).cumsum(0)
    raw = define("(Tensor x) -> Tensor", in_memory_order)
    thunder_ext.register(producer, reference=lambda x: x * 2)
    thunder_ext.register(raw)
    fn = lambda x: (raw(producer(x)), producer(x).view(-1), raw(x.sin()))
    jitted = jit(fn)
    for x in (randn(4, 4).t(), randn(4, 4), randn(4, 4).t()):
        assert_like_eager(jitted, fn, x)
        thunder_ext.testing.assert_fused(jitted, producer)


def test_a_result_never_shares_memory_with_an_input(way):
    op = define("(Tensor x) -> (Tensor, Tensor)", lambda x: (x.clone(), x.clone()))
    way.register(op, lambda x: (x, x))
    x, jitted = randn(4), jit(lambda x: op(x))
    assert len({tensor.data_ptr() for tensor in (x, *jitted(x))}) == 3
    way.verify(jitted)


def test_an_op_that_returns_a_view_keeps_it_one():
    op = define("(Tensor(a) x) -> Tensor(a)", lambda x: x[1])
    thunder_ext.register(op, reference=lambda x: x[1])

    def fn(x):
        h = x.sin()
        op(h).mul_(3)
        return h + 1

    assert_like_eager(jit(fn), fn, randn(3, 2))


def test_thunderfx_keeps_a_registered_op_in_one_graph(way):
    backward = lambda ctx, grad: (grad * ctx.saved_tensors[1], grad * ctx.saved_tensors[0])
    op = define("(Tensor a, Tensor b) -> Tensor", torch.mul, backward=backward, setup_context=save_inputs)
    way.register(op, lambda a, b: a * b)
    fn = lambda a, b: op(a.sin(), b).relu()
    torch._dynamo.reset()
    compiled = thunder.dynamo.thunderfx(fn)
    assert_like_eager(compiled, fn, randn(4, 3, grad=True), randn(4, 3, grad=True))
    assert [op.name for op in thunder_ext.explain(compiled).ops] == ["sin", op.name(), "relu"]
    assert launches(op) == (0 if way.fused and DEVICE.type == "cuda" else 1)


def test_one_number_for_a_list_and_a_complex_scalar(way):
    kernel = lambda x, sizes, by: x * sizes[1] * by
    op = define("(Tensor x, int[2] sizes, Scalar by) -> Tensor", kernel)
    way.register(op, kernel)
    check(way, lambda x, by: op(x, 3, by).abs(), (randn(3), 1j), (randn(3), True))


def test_a_tensor_passed_for_a_number():
    op = define("(Tensor x, float by) -> Tensor", lambda x, by: x * by)
    thunder_ext.register(op)
    fn = lambda x, by: op(x, by)
    jitted = jit(fn)
    for _ in range(2):
        assert_like_eager(jitted, fn, randn(3), randn())
