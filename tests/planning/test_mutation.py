"""Ops that write in place, and the built-in writes around them."""

import pytest
import thunder
import torch

import thunder_ext
from tests.support import assert_like_eager, compiled, define, jit, launches, randn, regions, top_level
from thunder_ext.testing import assert_fused, assert_not_fused


def normed(x, weight):
    return x * (x.square().mean(-1, True) + 1e-5).rsqrt() * weight


def write_norm(out, x, weight):
    out.copy_(normed(x, weight))


def add_and_norm(x, residual, weight):
    residual.add_(x)
    x.copy_(normed(residual, weight))


def double_and_add(x, y):
    x.mul_(2)
    x.add_(y)


norm_into = define("(Tensor(a!) out, Tensor x, Tensor weight) -> ()", write_norm)
add_norm_ = define("(Tensor(a!) x, Tensor(b!) residual, Tensor weight) -> ()", add_and_norm)
double_add_ = define("(Tensor(a!) x, Tensor y) -> ()", double_and_add)
square = define("(Tensor x) -> Tensor", torch.square)
REFERENCES = {
    norm_into: lambda out, x, weight: normed(x, weight),
    add_norm_: lambda x, residual, weight: (normed(x + residual, weight), x + residual),
    double_add_: lambda x, y: 2 * x + y,
    square: lambda x: x * x,
}


@pytest.fixture
def fusing():
    for op, reference in REFERENCES.items():
        thunder_ext.register(op, reference=reference)


def arguments(grad=False):
    return randn(4, 8), randn(4, 8), randn(8, grad=grad)


def into_empty(x, r, w):
    out = torch.empty_like(x)
    norm_into(out, x.sin(), w)
    return out.relu()


def into_a_view_of_empty(x, r, w):
    out = torch.empty_like(x)
    norm_into(out.view(2, 2, 8), x.view(2, 2, 8), w)
    return out.relu()


def on_intermediates(x, r, w):
    h, s = x.sin(), r.cos()
    earlier = s.exp()
    add_norm_(h, s, w)
    return h.relu() * earlier, s


def on_inputs(x, r, w):
    earlier = r.sin()
    add_norm_(x, r, w)
    return x.relu() * earlier + r


def on_inputs_twice_with_no_result(x, r, w):
    double_add_(x, r)
    double_add_(x, r.sin())


def on_one_part_of_a_split(x, r, w):
    first, second = x.sin().chunk(2, -1)
    double_add_(first, second)
    return first * second


ONE_REGION = [
    into_empty,
    into_a_view_of_empty,
    on_intermediates,
    on_inputs,
    on_inputs_twice_with_no_result,
    on_one_part_of_a_split,
]


def on_a_row(x, r, w):
    column = x[:, 0]
    double_add_(x[1], w)
    return x.sum(0), column + 1


def seen_through_an_earlier_view(x, r, w):
    h, twin = x.exp(), x.exp()
    flat = h.view(-1)
    double_add_(h, r)
    return flat * 3, h - twin


def seen_through_the_base(x, r, w):
    h, twin = x.exp(), x.exp()
    double_add_(h[:2], r[2:])
    return h - twin, h.t()


def on_a_clone(x, r, w):
    copy = x.clone()
    double_add_(copy[1:], r[1:])
    return copy, x + 0


def after_a_clone(x, r, w):
    copy, transposed = x.clone(), x.t().contiguous()
    double_add_(x, r)
    return copy, transposed


def read_through_a_view_first(x, r, w):
    earlier = r.t().sin().t()
    add_norm_(x, r, w)
    return earlier * r


def equal_reads_on_both_sides(x, r, w):
    before = x.flip(0)
    double_add_(x, r)
    return before + 2 * x.flip(0)


def through_a_no_op_cast(x, r, w):
    h = x.sin()
    double_add_(h.float().contiguous(), r)
    return h


def built_in_write_after_a_read(x, r, w):
    earlier = square(r)
    r.add_(x)
    return earlier * r


def built_in_write_to_columns(x, r, w):
    x[:, 2:4].copy_(square(r[:, :2]))
    x[:, 5] = 7.0
    x[[0, 2]] = square(w)
    return x.sum(0)


def built_in_copy_then_write_to_the_source(x, r, w):
    h = torch.zeros_like(x)
    h.copy_(r)
    r.mul_(square(x))
    return h


PROGRAMS = [
    *ONE_REGION,
    on_a_row,
    seen_through_an_earlier_view,
    seen_through_the_base,
    on_a_clone,
    after_a_clone,
    read_through_a_view_first,
    equal_reads_on_both_sides,
    through_a_no_op_cast,
    built_in_write_after_a_read,
    built_in_write_to_columns,
    built_in_copy_then_write_to_the_source,
]


@pytest.mark.parametrize("fn", PROGRAMS)
@pytest.mark.mostly_slow
def test_programs_give_eagers_results_and_memory(way, fn):
    for op, reference in REFERENCES.items():
        way.register(op, reference)
    jitted = jit(fn)
    for _ in range(2):
        assert_like_eager(jitted, fn, *arguments())
    way.verify(jitted)


@pytest.mark.nvfuser
@pytest.mark.usefixtures("fusing")
class TestFusion:
    @pytest.mark.parametrize("fn", ONE_REGION)
    def test_one_region_and_nothing_else(self, fn):
        jitted = jit(fn)
        assert_like_eager(jitted, fn, *arguments())
        assert top_level(thunder.last_traces(jitted)[-1]) == ["nvFusion0"]
        assert sum(map(launches, REFERENCES)) == 0

    def test_a_parameter_that_needs_a_gradient_does_not_stop_it(self):
        jitted = jit(into_empty)
        assert_like_eager(jitted, into_empty, *arguments(grad=True))
        assert len(regions(jitted)) == 1
        assert_fused(jitted, norm_into)

    def test_each_call_gets_the_trace_for_its_own_strides(self):
        fn = lambda x, y: double_add_(x, y)
        jitted = jit(fn)
        for x in (randn(4, 2), randn(4, 8)[:, 2:4], randn(4, 2), randn(2, 4).t(), randn(9)[1:].view(4, 2)):
            assert_like_eager(jitted, fn, x, randn(4, 2))
            assert launches(double_add_) == (0 if x.is_contiguous() else 1)
        assert_fused(jitted, double_add_)

    def test_a_strided_destination_runs_the_original_with_no_copy(self):
        def fn(x, y):
            double_add_(x[:, 2:4], y)

        jitted = jit(fn)
        assert_like_eager(jitted, fn, randn(4, 8), randn(4, 2))
        assert_not_fused(jitted, double_add_, "strided")
        assert_not_fused(thunder_ext.explain(fn, torch.randn(4, 8), torch.randn(4, 2)), double_add_, "strided")
        assert [name.split("_")[0] for name in top_level(thunder.last_traces(jitted)[-1])] == ["eager", "scratch"]

    def test_aliased_arguments_run_the_original(self):
        def fn(x, y):
            double_add_(x, y)
            return x + y

        jitted, base = jit(fn), randn(12)
        for x, y, fused in (
            (randn(4), randn(4), True),
            (base[:4], base[:4], False),
            (base[:4], base[4:8], True),
            (*[randn(4)] * 2, False),
            (base[8:], base[:4], True),
        ):
            assert_like_eager(jitted, fn, x, y)
            assert_fused(jitted, double_add_) if fused else assert_not_fused(jitted, double_add_, "aliased")

    def test_an_op_that_reads_other_positions_fuses_only_out_of_place(self):
        swapped = lambda x: torch.cat([x[:, 4:], x[:, :4]], 1)
        op = define("(Tensor(a!) x) -> ()", lambda x: (x.copy_(swapped(x)), None)[1])
        thunder_ext.register(op, reference=swapped)

        def fn(x, y):
            h = y.sin()
            op(x), op(h)
            return h

        jitted = jit(fn)
        assert_like_eager(jitted, fn, randn(3, 8), randn(3, 8))
        on_input, on_intermediate = thunder_ext.explain(jitted).calls
        assert "race" in on_input.reason
        assert on_intermediate.fused

    def test_a_neighbour_that_broadcasts_the_destination_reads_its_old_value(self):
        def fn(x, y, big):
            spread = big * x
            double_add_(x, y)
            return spread

        assert_like_eager(jit(fn), fn, randn(256), randn(256), randn(2048, 256))

    def test_autograd_notices_the_write(self):
        x, w = randn(4), randn(4, grad=True)
        product = x * w
        jit(lambda x, y: double_add_(x, y))(x, randn(4))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


def test_mutated_arguments_come_first_then_outputs(way):
    def kernel(x, residual, total):
        total.add_(x.sum())
        return (x if residual is None else residual.add_(x)).tanh(), total

    def reference(x, residual, total):
        h = x if residual is None else residual + x
        return None if residual is None else h, total + x.sum(), h.tanh()

    op = define("(Tensor x, Tensor(a!)? residual, Tensor(b!) total) -> (Tensor, Tensor(b!))", kernel)
    way.register(op, reference)

    def fn(x, residual, total):
        y, same = op(x * 2, residual, total)
        same.mul_(2)
        return y + total

    jitted = jit(fn)
    for residual in (randn(2, 3), None):
        assert_like_eager(jitted, fn, randn(2, 3), residual, randn())
        way.verify(jitted)


def test_a_list_of_destinations(way):
    def kernel(xs, by):
        for x in xs:
            x.mul_(by)

    op = define("(Tensor(a!)[] xs, float by) -> ()", kernel)
    way.register(op, lambda xs, by: [x * by for x in xs])

    def fn(x, y):
        h = y.sin()
        op([x, h], 3.0)
        return h + x

    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(4), randn(4))
    way.verify(jitted)


def test_a_buffer_is_written_in_the_forward_of_a_training_step(way):
    way.register(double_add_, REFERENCES[double_add_])

    def fn(total, x, w):
        before = total * w
        double_add_(total, x.mean(0))
        return before + x * w

    def by_hand(total, x, w):
        # Eager would refuse the backward, having saved `total` before the write.
        before = total.clone() * w
        double_add_(total, x.mean(0))
        return before + x * w

    jitted = jit(fn)
    assert_like_eager(jitted, by_hand, randn(4), randn(5, 4), randn(4, grad=True))
    way.verify(jitted)


def test_gradients_follow_built_in_writes_through_views(way):
    op = define("(Tensor x) -> Tensor", torch.neg, backward=lambda ctx, grad: -grad)
    way.register(op, lambda x: -x)

    def fn(x, y):
        h = op(x)
        column = h[:, 0]
        h[1].mul_(3)
        h.t()[2:].add_(y)
        with torch.no_grad():
            h.add_(1)
        return h.sin(), column * 2

    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(3, 4, grad=True), randn(3, grad=True))
    way.verify(jitted)


def test_a_gradient_through_a_mutating_op_is_an_error(way):
    way.register(double_add_, REFERENCES[double_add_])

    def fn(x, y):
        h = x * 2
        double_add_(h, y)
        return h + 1

    x, y = randn(4, grad=True), randn(4)
    result = jit(fn)(x, y)
    torch.testing.assert_close(result, 4 * x + y + 1)
    with pytest.raises(RuntimeError, match=r"scratch::op\d+, which writes in place.*no_grad"):
        result.sum().backward()


def test_batch_norm_updates_its_statistics_beside_a_registered_op(way):
    way.register(square, REFERENCES[square])
    fn = lambda x, mean, var, w: torch.nn.functional.batch_norm(square(x), mean, var, w, None, True)
    assert_like_eager(jit(fn), fn, randn(6, 3), randn(3), randn(3).abs(), randn(3, grad=True))


def test_a_returned_destination_keeps_the_layout_that_it_was_given(way):
    way.register(norm_into, REFERENCES[norm_into])

    def fn(x, w):
        out = torch.empty(8, 4, device=x.device).t()
        norm_into(out, x, w)
        return out

    jitted = jit(fn)
    assert assert_like_eager(jitted, fn, randn(4, 8), randn(8)).stride() == (1, 4)
    way.verify(jitted)


@pytest.mark.parametrize(
    "step",
    [
        lambda p, x: double_add_(p, x),
        lambda p, x: double_add_(p[1], x[0]),
        lambda p, x: double_add_(p.detach(), x),
        lambda p, x: p.add_(x),
        lambda p, x: p.copy_(square(x)),
    ],
    ids=["op", "op on a view", "op on a detached alias", "add_", "copy_"],
)
def test_a_parameter_that_was_stepped_under_no_grad_still_gets_its_gradient(way, step):
    way.register(double_add_, REFERENCES[double_add_])
    way.register(square, REFERENCES[square])

    def fn(p, x):
        with torch.no_grad():
            step(p, x)
        return p.sin() * square(x)

    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(2, 3, grad=True), randn(2, 3))
    way.verify(jitted)


@pytest.mark.parametrize(
    "track",
    [
        lambda buffer, w: buffer.copy_(w),
        lambda buffer, w: buffer[1].copy_(w[0]),
        lambda buffer, w: buffer.__setitem__(1, w[0]),
        lambda buffer, w: buffer.add_(w),
        lambda buffer, w: double_add_(buffer, w),
    ],
    ids=["copy_", "copy_ to a view", "setitem", "add_", "op"],
)
@pytest.mark.parametrize("made", ["outside", "inside", "from w"])
@pytest.mark.mostly_slow
def test_no_gradient_flows_through_a_write_under_no_grad(way, track, made):
    way.register(double_add_, REFERENCES[double_add_])
    way.register(square, REFERENCES[square])

    def fn(buffer, w, x):
        buffer = buffer if made == "outside" else buffer + (1 if made == "inside" else w)
        with torch.no_grad():
            track(buffer, w)
        return (buffer + square(x)).sin() + w

    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(2, 3), randn(2, 3, grad=True), randn(2, 3))
    way.verify(jitted)


@pytest.mark.parametrize("use", [lambda d: d, lambda d: d[1].sin()], ids=["returned", "read through a view"])
def test_a_gradient_written_into_a_detached_tensor_is_eagers(way, use):
    way.register(square, REFERENCES[square])

    def fn(x, w, clone):
        d = (square(x) * w).detach()
        d = d.clone() if clone else d
        d += w
        return use(d)

    x, w = randn(2, 3), randn(3, grad=True)
    assert_like_eager(jit(fn), fn, x, w, False)
    jitted = jit(fn)
    assert_like_eager(jitted, fn, x, w, True)
    way.verify(jitted)


def test_a_detached_alias_that_is_only_written_takes_any_value(way):
    way.register(square, REFERENCES[square])

    def fn(buffer, x, w):
        buffer.detach().copy_(square(x) * w)
        return buffer * w

    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(3), randn(3), randn(3, grad=True))
    way.verify(jitted)


def test_one_tensor_as_two_mutated_arguments_in_training(way):
    way.register(add_norm_, REFERENCES[add_norm_])

    def fn(x, weight):
        h = x * 2
        with torch.no_grad():
            add_norm_(h, h, weight)
        return h + 0

    assert_like_eager(jitted := jit(fn), fn, randn(3, 4, grad=True), randn(4))
    assert not thunder_ext.explain(jitted).calls[0].fused


def test_contiguous_under_no_grad_keeps_the_history_only_of_a_tensor_that_it_returns(way):
    op = define("(Tensor x) -> Tensor", torch.neg, backward=lambda ctx, grad: -grad)
    way.register(op, lambda x: -x)

    def fn(x):
        with torch.no_grad():
            same_or_copy = x.contiguous()
        return op(x) + same_or_copy * 3

    jitted = jit(fn)
    for x in (randn(4, 4), randn(4, 4).t()):
        assert_like_eager(jitted, fn, x.requires_grad_())
        way.verify(jitted)


def test_a_copy_taken_before_a_write_in_the_same_kernel_keeps_the_old_values(way):
    way.register(double_add_, REFERENCES[double_add_])

    def fn(x, y):
        before = x.clone()
        double_add_(x, y)
        return before

    assert_like_eager(jitted := jit(fn), fn, randn(4, 4), randn(4, 4))
    way.verify(jitted)


def test_a_backward_that_has_nothing_to_do(way):
    op = define("(Tensor x) -> Tensor", torch.neg, backward=lambda ctx, grad: -grad)
    way.register(op, lambda x: -x)

    def fn(x, y, weight):
        unused = op(weight)
        x.zero_()
        with torch.no_grad():
            value = y * x.tanh()
        value.add_(y)
        with torch.no_grad():
            unused.copy_(value)
        return x + 0, torch.zeros_like(x.reshape(2, -1)) + 0

    assert_like_eager(jit(fn), fn, randn(4), randn(4), randn(4, grad=True))


@pytest.mark.nvfuser
def test_a_write_reaches_an_input_that_was_cast_there_and_back():
    op = define("(Tensor(a!) x, Tensor(b!) y) -> ()", lambda x, y: (y.add_(x), x.mul_(2), None)[2])
    thunder_ext.register(op)

    def fn(x, w):
        for _ in range(2):
            w = w.sin()
            op(copy := x.double().float(), x)
            w = (w + copy.mean()) @ w
        return w

    assert_like_eager(jit(fn), fn, randn(4, 4), randn(4, 4, grad=True))


@pytest.mark.nvfuser
def test_a_copy_keeps_its_value_when_its_source_is_written():
    def fn(x, y):
        x.copy_(h := square(y))
        return h.mul_(0.5) - x

    thunder_ext.register(square, reference=REFERENCES[square])
    assert_like_eager(jit(fn), fn, randn(4), randn(4))


@pytest.mark.nvfuser
def test_a_cast_made_without_a_gradient_gets_one_by_a_write():
    def fn(x, w):
        with torch.no_grad():
            h = x.double().float()
        h[0] = square(w.detach())[1] * w[1]
        return h

    thunder_ext.register(square, reference=REFERENCES[square])
    assert_like_eager(jit(fn), fn, randn(4, 4), randn(4, 4, grad=True))


@pytest.mark.nvfuser
@pytest.mark.parametrize("is_contiguous", [False, True])
def test_a_write_shows_whether_contiguous_has_copied_an_ops_result(is_contiguous):
    kernel = lambda x: x.sin().contiguous() if is_contiguous else x.sin()
    op = define("(Tensor x) -> Tensor", kernel, fake=torch.empty_like)
    thunder_ext.register(op, reference=lambda x: x.sin())

    def fn(x):
        h = op(x.t())
        h.contiguous().mul_(2)
        return h + 1

    assert_like_eager(jit(fn), fn, randn(4, 4))


@pytest.mark.nvfuser
@pytest.mark.parametrize("like", [torch.zeros_like, torch.ones_like, lambda x: torch.empty_like(x).copy_(x)])
@pytest.mark.parametrize("copy", [torch.Tensor.contiguous, torch.flatten])
def test_what_is_made_like_a_transpose_is_copied_to_be_contiguous(like, copy):
    def fn(x):
        made = like(x)
        (copied := copy(made)).add_(2)
        return made.sin() + 1, copied.sin() + 1

    assert_like_eager(compiled(fn), fn, randn(3, 4).t())


@pytest.mark.nvfuser
@pytest.mark.filterwarnings("error::thunder_ext.FallbackWarning")
def test_a_value_that_repeats_along_a_dimension_is_written_after_its_kernel():
    def fn(out, x):
        out.copy_(x.expand(4, 8).sin() * 2)
        return x.cos()

    assert_like_eager(runner := compiled(fn), fn, randn(4, 8), randn(1, 8))
    thunder_ext.testing.assert_region_count(runner, 1)


@pytest.mark.nvfuser
@pytest.mark.parametrize("fill", [torch.Tensor.zero_, lambda x: x.fill_(2)])
def test_an_expanded_tensor_is_filled(fill):
    def fn(x):
        y = x.sin() * 2
        fill(y[:, :1].expand(4, 8))
        return y.cos() + 1

    assert_like_eager(compiled(fn), fn, randn(4, 8))


@pytest.mark.parametrize("view", ["expand_as", "view_as", "reshape_as"])
@pytest.mark.parametrize("trained", [False, True])
def test_a_view_of_a_written_tensor_gets_no_gradient_from_the_tensor_that_gives_its_shape(view, trained):
    def fn(x, y, weight):
        shaped = weight * y.sigmoid()
        with torch.no_grad():
            x.add_(y)
        return getattr(x, view)(shaped).cos(), shaped

    runner, weight = compiled(fn), randn(4, 4).requires_grad_()
    x, y = randn(4, 4).requires_grad_(trained), randn(4, 4)
    viewed, shaped = runner(x, y, weight)
    assert (viewed.requires_grad, shaped.requires_grad) == (trained, True)
    torch.testing.assert_close(viewed, x.cos())
    assert "reciprocal" in regions(runner)[0]
    if trained:
        viewed.sum().backward()
        assert weight.grad is None
        torch.testing.assert_close(x.grad, -x.detach().sin())


@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=str)
def test_two_results_that_are_one_tensor_each_pass_on_their_gradient(used):
    def fn(x, y):
        result = x.sin() * 2
        shaped = y[:, :1].expand_as(result)
        with torch.no_grad():
            same = result.contiguous()
        return shaped, *((same, result)[n] for n in used)

    assert_like_eager(runner := compiled(fn), fn, randn(4, 4, grad=True), randn(4, 4))
    assert regions(runner)


@pytest.mark.filterwarnings("error::thunder_ext.FallbackWarning")
def test_a_write_gets_its_value_where_every_layer_computes_an_equal_one():
    def fn(x, w):
        first = w.neg()
        y = (w.sin() + first) @ w
        second = w.neg()
        y = (y.sin() * first + second) @ w
        third = w.neg()
        y = y.sin() + second + third
        x.copy_(third)
        return y

    assert_like_eager(runner := compiled(fn), fn, randn(4, 4), randn(4, 4))
    assert len(regions(runner)) == 3


def test_a_view_can_be_written_after_its_base_has_gained_a_history():
    def fn(x, w):
        rows = x[:2]
        x[0] = w.sin()
        copy = rows.clone()
        with torch.no_grad():
            seen = copy.cos() + 1
        rows.mul_(2)
        return seen, x

    assert_like_eager(runner := compiled(fn), fn, randn(4, 4), randn(4, grad=True))
    assert regions(runner)
