"""Calls under CUDA graphs. Without a GPU a stand-in replays torch's ops on the memory that it was shown."""

import copy
import types

import pytest
import thunder
import torch
from thunder.transforms.cudagraph import CUDAGraphTransform
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import thunder_ext
from tests.deriving.oracle import real_kernels
from tests.deriving.test_state import Config, gradient, reading_in_backward
from tests.support import (
    DEVICE,
    ON_GPU,
    assert_like_eager,
    compiled,
    define,
    jit,
    launches,
    randn,
    save_inputs,
    tensors_in,
)
from thunder_ext import FallbackWarning
from thunder_ext.testing import assert_backward, assert_fused
from thunder_ext.upstream import capturing

pytestmark = [pytest.mark.nvfuser, pytest.mark.filterwarnings("error::thunder_ext.FallbackWarning")]


class Recording(TorchDispatchMode):
    """Like a capture, it leaves no tensor changed that was there before."""

    def __init__(self):
        super().__init__()
        self.calls, self.undo = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        given = {**dict(zip((a.name for a in func._schema.arguments), args)), **kwargs}
        written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        self.undo += [(x.data, x.clone()) for x in tensors_in(written)]
        result = func(*args, **kwargs)
        if not func.is_view and not func.name().startswith("aten::empty"):
            self.calls.append((func, *tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs, result))))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            for place, value in zip(tensors_in(result), tensors_in(func(*args, **kwargs))):
                place.copy_(value)


class RecorderWithoutAGpu:
    def __init__(self, device):
        pass

    def run(self, fn):
        return fn()

    def record(self, fn):
        with Recording() as recording:
            result = fn()
        with torch.no_grad():
            for place, before in reversed(recording.undo):
                place.copy_(before)
        return recording.replay, result


@pytest.fixture(autouse=True)
def captures(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(capturing, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(capturing, "Recorder", RecorderWithoutAGpu)
        monkeypatch.setattr(capturing, "current_stream", lambda device: 0)
    made, record = [], capturing.Recorder.record
    monkeypatch.setattr(capturing.Recorder, "record", lambda *args: made.append(None) or record(*args))
    return made


def graphed(fn):
    return jit(fn, transforms=[CUDAGraphTransform()])


def product_backward(ctx, grad):
    a, b = ctx.saved_tensors
    return grad * b, grad * a


product = define("(Tensor a, Tensor b) -> Tensor", torch.mul, backward=product_backward, setup_context=save_inputs)
add_ = define("(Tensor(a!) total, Tensor x) -> ()", lambda total, x: (total.add_(x), None)[1])


@pytest.fixture(autouse=True)
def _product_fuses():
    thunder_ext.register(product, reference=lambda a, b: a * b)


class Scale(torch.nn.Module):
    def __init__(self, trains=False):
        super().__init__()
        self.gain = torch.nn.Parameter(randn(4, 4), requires_grad=trains)

    def forward(self, x):
        return product(x, self.gain) @ x


def test_each_layout_is_captured_once_and_gets_new_values(captures):
    jitted = graphed(fn := lambda a, b, c: product(a, b) @ c.to(a.dtype))
    for _ in range(3):
        assert_like_eager(jitted, fn, randn(4, 4), randn(4, 4), randn(4, 4, dtype=torch.float64))
        assert_like_eager(jitted, fn, randn(4, 4).t(), randn(4, 4), randn(4, 4, dtype=torch.float64))
    assert_fused(jitted, product)
    assert len(captures) == 2


def test_arguments_of_many_dtypes_and_layouts_all_arrive(captures):
    dtypes = [torch.float32, torch.bfloat16, torch.int64, torch.int32, torch.bool, torch.float64, torch.uint8]

    def fn(x, others):
        return product(x, x) @ x, [other.flip(0) for other in others]

    jitted = graphed(fn)
    for _ in range(3):
        others = [(randn(size, 3).relu() * 9).to(dtype) for dtype in dtypes for size in (1, 5)]
        others += [randn(1, 3).half().expand(5, 3), randn(5, 6).half()[:, ::2], randn(2**19, 3)]
        assert_like_eager(jitted, fn, randn(4, 4), others)
    assert len(captures) == 1
    assert_fused(jitted, product)


@pytest.mark.parametrize("backward", ["original", "fused"])
def test_forward_and_backward_are_each_captured_once(backward, captures):
    op = define("(Tensor a, Tensor b) -> Tensor", torch.mul, backward=product_backward, setup_context=save_inputs)
    thunder_ext.register(op, reference=lambda a, b: a * b, backward=backward)
    jitted = graphed(fn := lambda a, b: op(a, b).tanh() @ a)
    for _ in range(6):
        assert_like_eager(jitted, fn, randn(4, 4, grad=True), randn(4, 4, grad=True))
    assert_backward(jitted, op, backward)
    assert len(captures) == 2
    assert_fused(jitted, op)


CHANGES = {
    "replaced": lambda model: setattr(model, "gain", torch.nn.Parameter(randn(4, 4), model.gain.requires_grad)),
    "given other memory": lambda model: setattr(model.gain, "data", randn(4, 4)),
    "transposed": lambda model: setattr(model.gain, "data", model.gain.data.t()),
    "written": lambda model: model.gain.data.mul_(1.5),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_parameter_is_followed_and_the_old_one_left_alone(change, trains, captures):
    jitted, olds = graphed(model := Scale(trains)), []
    for _ in range(8):
        x = randn(4, 4, grad=trains)
        got, expected = jitted(x), model(x)
        torch.testing.assert_close(got, expected)
        if trains:
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, model.gain)) for y in (got, expected)))
        olds.append((model.gain.data, model.gain.data.clone()))
        CHANGES[change](model)
    if change != "written":
        assert all(torch.equal(*pair) for pair in olds)
    assert_fused(jitted, product)
    assert len(captures) <= 5 * (1 + trains)


def test_a_parameter_that_moves_rarely_is_never_copied(captures):
    jitted, x = graphed(model := Scale()), randn(4, 4)
    for _ in range(6):
        for _ in range(100):
            jitted(x)
        CHANGES["replaced"](model)
    jitted(x)
    assert len(captures) == 7
    assert_fused(jitted, product)


def accumulate(total, x):
    add_(total, x @ x)
    return total @ x


def test_a_write_to_an_argument_is_made_once_a_call(way, captures):
    way.register(add_, lambda total, x: total + x)
    jitted, total = graphed(accumulate), randn(4, 4)
    expected = total.clone()
    for _ in range(3):
        torch.testing.assert_close(jitted(total, x := randn(4, 4)), accumulate(expected, x))
        torch.testing.assert_close(total, expected)
    way.verify(jitted)
    assert len(captures) == 1


def test_a_write_to_a_buffer_is_made_once_a_call(captures):
    class Counter(Scale):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", randn(4, 4))

        def forward(self, x):
            self.count[1:].add_(1)
            return super().forward(x + self.count)

    jitted, eager = graphed(model := Counter()), copy.deepcopy(model)
    for _ in range(3):
        torch.testing.assert_close(jitted(x := randn(4, 4)), eager(x))
        torch.testing.assert_close(model.count, eager.count)
    assert len(captures) == 1
    assert_fused(jitted, product)


def test_a_write_is_seen_through_another_argument(captures):
    def fn(whole, part):
        part.mul_(2)
        return product(whole, whole) @ whole

    jitted, x = graphed(fn), randn(4, 4)
    expected = x.clone()
    for _ in range(3):
        torch.testing.assert_close(jitted(x, x[1]), fn(expected, expected[1]))
        torch.testing.assert_close(x, expected)
    assert len(captures) == 1
    assert_fused(jitted, product)


def test_a_write_to_an_argument_that_a_gradient_depends_on(captures):
    def fn(x, weight):
        y = product(x, weight) @ weight
        x.add_(1)
        return y

    jitted, x, weight = graphed(fn), randn(4, 4), randn(4, 4, grad=True)
    for _ in range(3):
        before = x.clone()
        got, expected = jitted(x, weight), product(before, weight) @ weight
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weight) for y in (got, expected)))
        torch.testing.assert_close(x, before + 1)
    assert len(captures) == 2
    assert_fused(jitted, product)


def test_autograd_notices_a_write_by_a_replay():
    thunder_ext.register(add_, reference=lambda total, x: total + x)
    jitted, total, x = graphed(accumulate), randn(4, 4), randn(4, 4)
    jitted(total, x)
    loss = (total * randn(4, 4, grad=True)).sum()
    jitted(total, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert_fused(jitted, add_)


def test_two_forwards_come_before_their_backwards_and_a_result_stays(captures):
    jitted = graphed(fn := lambda x: (product(x, x) @ x).sin() @ x)
    for _ in range(4):
        inputs = [randn(4, 4, grad=True) for _ in range(2)]
        got, expected = ([run(x) for x in inputs] for run in (jitted, fn))
        torch.testing.assert_close(*(torch.autograd.grad(sum(ys).sum(), inputs) for ys in (got, expected)))
        torch.testing.assert_close(got, expected)
    assert len(captures) == 2
    assert_fused(jitted, product)


def test_each_replay_draws_other_random_numbers(captures):
    jitted, x = graphed(lambda x: torch.nn.functional.dropout(product(x, x), 0.5)), randn(32, 32)
    assert len({tuple((jitted(x) == 0).flatten().tolist()) for _ in range(5)}) == 5
    assert len(captures) == 1
    assert_fused(jitted, product)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_the_modes_of_torch_compile(mode, captures):
    compiled = torch.compile(model := Scale(), backend="thunder_ext", mode=mode)
    for _ in range(3):
        assert_like_eager(compiled, model, randn(4, 4))
    assert len(captures) == 1
    tuned = [region.choice is not None for region in thunder_ext.explain(compiled).regions]
    assert tuned == [mode == "max-autotune"] * ON_GPU


def test_a_result_that_is_a_view_of_a_parameter_does_not_count_as_written():
    class WithView(Scale):
        def forward(self, x):
            return super().forward(x), self.gain.view(16)

    jitted, x = graphed(model := WithView()), randn(4, 4, grad=True)
    loss = (x * model.gain).sum()
    assert jitted(x.detach())[1].data_ptr() == model.gain.data_ptr()
    torch.testing.assert_close(*torch.autograd.grad(loss, x), model.gain)
    assert_fused(jitted, product)


def test_a_write_under_inference_mode():
    thunder_ext.register(add_, reference=lambda total, x: total + x)
    with torch.inference_mode():
        jitted, total, x = graphed(accumulate), randn(4, 4), randn(4, 4)
        expected = total + 2 * x @ x
        jitted(total, x), jitted(total, x)
    torch.testing.assert_close(total, expected)
    assert_fused(jitted, add_)


def test_a_written_argument_that_keeps_moving_ends_the_graph_with_one_warning(captures):
    thunder_ext.register(add_, reference=lambda total, x: total + x)
    jitted = graphed(accumulate)

    def calls():
        for total in [randn(4, 4) for _ in range(8)]:
            expected, x = total.clone(), randn(4, 4)
            torch.testing.assert_close((jitted(total, x), total), (accumulate(expected, x), expected))

    with pytest.warns(FallbackWarning, match="the memory of `total` is written in place") as caught:
        calls()
    assert (len(captures), sum(w.category is FallbackWarning for w in caught)) == (3, 1)
    assert_fused(jitted, add_)


@pytest.mark.gpu
def test_a_scalar_on_the_cpu_is_not_frozen_into_a_graph(captures):
    jitted, x = graphed(fn := lambda x, by: (product(x, x) * by) @ x), randn(4, 4)
    with pytest.warns(FallbackWarning, match="its tensors are on cpu and cuda:0"):
        jitted(x, torch.tensor(2.0))
    assert_like_eager(jitted, fn, x, torch.tensor(3.0))
    assert not captures
    assert_fused(jitted, product)


@pytest.mark.gpu
def test_a_function_with_no_registered_op_keeps_thunders_runner():
    transform = CUDAGraphTransform()
    thunder.jit(lambda x: x.sin() @ x, transforms=[transform])(randn(4, 4))
    assert transform.cuda_graph_runner.cuda_graph_cache


def computing_setup(ctx, inputs, output):
    ctx.save_for_backward(*(x * 1 for x in inputs))


def test_autograds_own_graph_of_a_call_is_replayed_too(way, captures):
    op = define("(Tensor a, Tensor b) -> Tensor", torch.mul, backward=product_backward, setup_context=computing_setup)
    way.register(op, lambda a, b: a * b)
    jitted = graphed(fn := lambda a, b: (op(a.sin() @ b, b) @ a).tanh() @ b)
    for _ in range(6):
        assert_like_eager(jitted, fn, randn(4, 4, grad=True), randn(4, 4, grad=True))
    way.verify(jitted)
    assert len(captures) == 2


def test_a_gradient_that_an_op_cannot_give_is_an_error_only_when_asked_for(way):
    way.register(op := define("(Tensor x) -> Tensor", torch.sin), lambda x: x.sin())
    jitted, x = graphed(lambda x: (x.cos() @ x, op(x) @ x)), randn(4, 4, grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (jitted(x)[0], x.cos() @ x)))
    with pytest.raises(RuntimeError, match="which has no backward"):
        jitted(x)[1].sum().backward()
    way.verify(jitted)


def test_an_op_with_a_side_effect_runs_once_a_call():
    seen = []
    thunder_ext.register(note := define("(Tensor x) -> ()", lambda x: seen.append(x.sum().item()), fake=lambda x: None))

    def fn(x):
        note(y := product(x, x) @ x)
        return y.sin() @ x

    jitted, inputs = graphed(fn), [randn(4, 4) for _ in range(3)]
    for x in inputs:
        jitted(x)
    assert seen == pytest.approx([((x * x) @ x).sum().item() for x in inputs], abs=1e-4)
    assert_fused(jitted, product)


def test_an_op_that_is_tagged_as_unsafe_reads_its_state_on_every_call():
    state = {}
    op = define("(Tensor x) -> Tensor", lambda x: x * state["by"], tags=[torch.Tag.cudagraph_unsafe])
    jitted = graphed(fn := lambda x: product(op(product(x, x) @ x), x) @ x)
    for state["by"] in range(4):
        assert_like_eager(jitted, fn, randn(4, 4))


def test_a_number_that_an_op_returns_is_not_frozen():
    op = define("(Tensor x) -> float", lambda x: x.sum().item(), fake=lambda x: 0.0)
    thunder_ext.register(op)
    jitted = graphed(fn := lambda x: (x * op(product(x, x) @ x)) @ x)
    for _ in range(3):
        assert_like_eager(jitted, fn, randn(4, 4))
        assert launches(op) == 1
    assert_fused(jitted, product)


def test_a_backward_sees_the_state_of_its_own_forward(captures):
    state = types.SimpleNamespace(scale=1)
    op = define(
        "(Tensor x) -> Tensor",
        torch.neg,
        backward=lambda ctx, grad: grad * ctx.scale,
        setup_context=lambda ctx, inputs, output: setattr(ctx, "scale", state.scale),
    )
    thunder_ext.register(op, reference=lambda x: -x)
    jitted = graphed(fn := lambda x: op(x @ x) @ x)
    for state.scale in (1, 1, 1, 1, 2, 2, 2, 2, 1):
        assert_like_eager(jitted, fn, randn(4, 4, grad=True))
    assert_fused(jitted, op)
    assert len(captures) == 4


def test_a_function_class_that_is_run_again_in_the_backward(captures):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x * 2)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    thunder_ext.register(Square, reference=lambda x: x * x)
    jitted = graphed(fn := lambda x: Square.apply(x @ x).tanh() @ x)
    for _ in range(3):
        assert_like_eager(jitted, fn, randn(4, 4, grad=True))
    assert_backward(jitted, Square, "recomputed")
    assert len(captures) == 2


def long_chain(x, y):
    for _ in range(20):
        x = product(x, y).softmax(-1)
    return x


@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(lambda x, y: product(x.detach(), y) @ y, id="has no gradient to give"),
        pytest.param(lambda x, y: product(x.detach(), y).argmax(0), id="has nothing to do"),
        pytest.param(lambda x, y: (product(y, y) @ y + x).t() * 2, id="needs nothing saved"),
        pytest.param(long_chain, id="is cut into parts"),
    ],
)
@pytest.mark.mostly_slow
def test_a_backward_that(fn):
    thunder_ext.unregister(product)
    thunder_ext.register(product, reference=lambda a, b: a * b, backward="fused")
    jitted = graphed(fn)
    for _ in range(2):
        assert_like_eager(jitted, fn, randn(4, 4, grad=True), randn(4, 4))
    assert_fused(jitted, product)


def test_a_replayed_backward_notices_that_its_state_has_changed(captures):
    config, x = Config(), randn(5, 7, grad=True)
    fn = jit(reading_in_backward(config), executors=thunder_ext.Plugin().executors(), transforms=[CUDAGraphTransform()])
    with real_kernels():
        for _ in range(6):
            gradient(fn, x, config)
        assert len(captures) == 2
        with pytest.raises(thunder_ext.UnsupportedCallError, match="changed since the forward"):
            gradient(fn, x, config, scale=3.0)


@pytest.fixture
def branchings(monkeypatch):
    """How many jobs ran side by side each time. Without a GPU they run in reverse."""
    counts, in_branches = [], capturing.in_branches
    if not ON_GPU:
        monkeypatch.setattr(capturing, "can_branch", lambda: True)
        in_branches = lambda jobs: [job() for job in reversed(jobs)][::-1]
    monkeypatch.setattr(capturing, "in_branches", lambda jobs: counts.append(len(jobs)) or in_branches(jobs))
    return counts


def test_projections_of_one_input_overlap(branchings, captures):
    def fn(x, weights):
        for _ in range(3):
            a, b, c = (torch.nn.functional.linear(x, weight) for weight in weights)
            x = product(a, b).tanh() + c
        return x

    jitted, weights = graphed(fn), [randn(64, 64, dtype=torch.bfloat16) / 16 for _ in range(3)]
    for _ in range(5):
        assert_like_eager(jitted, fn, randn(4, 64, dtype=torch.bfloat16), weights)
    assert {*branchings} == {3}
    assert len(captures) == 1


@pytest.mark.parametrize("distance", [8, 0], ids=["apart", "the same memory"])
def test_writes_to_a_cache_overlap_unless_they_could_race(distance, branchings):
    def fn(keys, values, where, x):
        key, value = product(x, x) + 1, x * 3
        keys.index_copy_(0, where, key)
        values.index_copy_(0, where, value)
        return keys.sum(0) @ values.T

    def caches():
        whole = torch.zeros(8, 4, device=DEVICE)
        return whole[:], whole.clone() if distance else whole[:]

    jitted, ours, theirs = graphed(fn), caches(), caches()
    for step in range(5):
        given = torch.tensor([step], device=DEVICE), randn(1, 4)
        torch.testing.assert_close((jitted(*ours, *given), ours), (fn(*theirs, *given), theirs))
    assert {*branchings} == ({2} if distance else set())


@pytest.mark.gpu
def test_the_independent_stages_of_a_small_region_overlap(branchings):
    def fn(q, k):
        return [product(x, x).softmax(-1) for x in (q, k)]

    jitted = graphed(fn)
    for _ in range(5):
        assert_like_eager(jitted, fn, randn(16, 128), randn(8, 64))
    assert branchings == [2]


@pytest.mark.gpu
@pytest.mark.parametrize("front", [thunder.jit, compiled])
def test_torch_can_record_a_module_that_has_been_called(front):
    op = define("(Tensor x) -> Tensor", torch.neg, backward=lambda ctx, grad: -grad)
    thunder_ext.register(op, reference=lambda x: -x, backward="fused")

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return op(super().forward(x).sin())

    runner = front(model := Layer(8, 8, device=DEVICE))
    runner(randn(4, 8)).sum().backward()
    assert_fused(runner, op)
    graphed = torch.cuda.make_graphed_callables(runner, (randn(4, 8),))
    for x in (randn(4, 8), randn(4, 8)):
        got, expected = (torch.autograd.grad(each(x).square().sum(), model.weight) for each in (graphed, model))
        torch.testing.assert_close(got, expected)
