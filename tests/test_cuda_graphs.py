"""Calls under Thunder's CUDA graph transform. Without a GPU a stand-in replays on the memory that it was shown."""

import copy
import types

import pytest
import thunder
import torch
from thunder.transforms.cudagraph import CUDAGraphRunner, CUDAGraphTransform

import thunder_ext
from tests.support import ON_GPU, assert_like_eager, define, jit, randn, save_inputs, tensors_in
from thunder_ext import FallbackWarning
from thunder_ext.testing import assert_backward, assert_fused

pytestmark = [pytest.mark.nvfuser, pytest.mark.filterwarnings("error::thunder_ext.FallbackWarning")]


def build_without_a_gpu(runner, lines, args, mask):
    places = [arg if in_place else runner.get_static_buffer(arg) for arg, in_place in zip(args, mask)]
    for _ in range(3):
        outputs = lines(*places)
    memory = [place.data if isinstance(place, torch.Tensor) else place for place in places]

    def replay():
        for output, value in zip(tensors_in(outputs), tensors_in(lines(*memory))):
            output.data.copy_(value)

    return types.SimpleNamespace(replay=replay), places, outputs


@pytest.fixture(autouse=True)
def captures(monkeypatch):
    made, build = [], CUDAGraphRunner.build_cuda_graph if ON_GPU else build_without_a_gpu
    monkeypatch.setattr(CUDAGraphRunner, "build_cuda_graph", lambda *args: made.append(args[1]) or build(*args))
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


@pytest.mark.parametrize("backward", ["original", "fused"])
def test_forward_and_backward_are_each_captured_once(backward, captures):
    op = define("(Tensor a, Tensor b) -> Tensor", torch.mul, backward=product_backward, setup_context=save_inputs)
    thunder_ext.register(op, reference=lambda a, b: a * b, backward=backward)
    jitted = graphed(fn := lambda a, b: op(a, b).tanh() @ a)
    for _ in range(6):
        assert_like_eager(jitted, fn, randn(4, 4, grad=True), randn(4, 4, grad=True))
    assert_backward(jitted, op, backward)
    assert len(captures) == 2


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
    transform, model, x = CUDAGraphTransform(), Scale(), randn(4, 4)
    jitted = jit(model, transforms=[transform])
    for _ in range(6):
        for _ in range(100):
            jitted(x)
        CHANGES["replaced"](model)
    jitted(x)
    ((_, places, _),) = transform.cuda_graph_runner.cuda_graph_cache.values()
    assert any(place is model.gain for place in places)
    assert len(captures) == 7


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


def test_autograd_notices_a_write_by_a_replay():
    thunder_ext.register(add_, reference=lambda total, x: total + x)
    jitted, total, x = graphed(accumulate), randn(4, 4), randn(4, 4)
    jitted(total, x)
    loss = (total * randn(4, 4, grad=True)).sum()
    jitted(total, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_write_under_inference_mode():
    thunder_ext.register(add_, reference=lambda total, x: total + x)
    with torch.inference_mode():
        jitted, total, x = graphed(accumulate), randn(4, 4), randn(4, 4)
        expected = total + 2 * x @ x
        jitted(total, x), jitted(total, x)
    torch.testing.assert_close(total, expected)


def test_a_written_argument_that_keeps_moving_ends_the_graph_with_one_warning(captures):
    thunder_ext.register(add_, reference=lambda total, x: total + x)
    jitted = graphed(accumulate)

    def calls():
        for _ in range(8):
            assert_like_eager(jitted, accumulate, randn(4, 4), randn(4, 4))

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


def test_a_function_with_no_registered_op_keeps_thunders_runner():
    transform = CUDAGraphTransform()
    thunder.jit(lambda x: x.sin() @ x, transforms=[transform])(randn(4, 4))
    assert "call_cuda_graph" not in vars(transform.cuda_graph_runner)
