"""Effects happen as in eager, and no trace is reused for a call that it does not fit."""

import dataclasses
import itertools
import types

import pytest
import thunder
import torch
from torch.utils.checkpoint import checkpoint

import thunder_ext
from tests.support import DEVICE, assert_like_eager, define, jit, launches, randn
from thunder_ext.frontends.jit.guards import structure

pytestmark = pytest.mark.filterwarnings("ignore:The 'symbolic values' cache option")


@pytest.mark.parametrize("options", [{}, {"fusion_type": "dataflow"}], ids=str)
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.mostly_slow
def test_side_effects_happen_once_each_in_order_in_the_forward(grad, options):
    log = []
    note = define("(Tensor x, str tag) -> ()", lambda x, tag: log.append(tag), fake=False)
    # Nothing declares that this one has an effect.
    counting = define("(Tensor x, str tag) -> Tensor", lambda x, tag: (log.append(tag), -x)[1], fake=lambda x, tag: -x)
    thunder_ext.register(note), thunder_ext.register(counting)

    def fn(x):
        note(x.exp().sin(), "first")
        note(x, "twice"), note(x, "twice")
        counting(x.detach(), "unused"), counting(x.detach(), "unused")
        return checkpoint(lambda x: x.sin() * counting(x.detach(), "last"), x, use_reentrant=False)

    result = jit(fn, **options)(randn(3, grad=grad))
    assert log == ["first", "twice", "twice", "unused", "unused", "last"]
    if grad:
        result.sum().backward()
        # As in eager, a checkpoint runs its function again.
        assert log[6:] == ["last"]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("tagged", [False, True])
def test_random_ops_draw_as_in_eager_even_with_a_reference(grad, tagged):
    jitter = lambda x: x * torch.rand_like(x)
    op = define(
        "(Tensor x) -> Tensor",
        jitter,
        backward=lambda ctx, grad: grad * ctx.saved_tensors[0],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output / inputs[0]),
        tags=(torch.Tag.nondeterministic_seeded,) * tagged,
    )
    thunder_ext.register(op, reference=jitter)

    def fn(x):
        op(x)
        return op(x) - op(x)

    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(8, grad=grad))
    assert launches(op) == 3
    thunder_ext.testing.assert_not_fused(jitted, op)


@pytest.mark.nvfuser
def test_a_translated_call_whose_result_is_unused_is_removed():
    op = define("(Tensor x) -> Tensor", torch.neg)
    thunder_ext.register(op, reference=lambda x: -x)
    jitted = jit(lambda x: (op(x), x + 1)[1])
    jitted(randn(3))
    thunder_ext.testing.assert_not_fused(jitted, op, "never used")
    assert launches(op) == 0


def everything(x, weight, extras, dims, scale, dtype):
    h = (x if weight is None else x * weight) * scale + sum(extras)
    return h.sum(dims).to(dtype)


SCHEMA = "(Tensor x, Tensor? weight, Tensor[] extras, int[] dims, Scalar scale, ScalarType dtype) -> Tensor"


def changes():
    """Each differs from the one before in one thing."""
    call = {"x": randn(4, 4), "weight": None, "extras": [randn(4)], "dims": [0], "scale": 2, "dtype": torch.float32}
    yield call
    for change in (
        {"weight": randn(4)},
        {"extras": [randn(4), randn(4)]},
        {"dims": [1]},
        {"dims": [0, 1]},
        {"scale": 3},
        {"scale": 3.5},
        {"dtype": torch.float64},
        {"x": randn(4, 4).t()},
        {"x": randn(6, 4)},
        {"x": randn(1, 4)},
        {"weight": None},
    ):
        call = call | change
        yield call


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
@pytest.mark.mostly_slow
def test_a_changed_argument_gets_its_own_trace(way, cache):
    op = define(SCHEMA, everything)
    way.register(op, everything)

    def fn(x, weight, extras, dims, scale, dtype):
        y = op(x * 2, weight if weight is None else -weight, [-extra for extra in extras], dims, scale, dtype)
        return y / x.shape[0]

    jitted = jit(fn, cache=cache)
    calls = list(changes())
    # The second time, a call may fit a graph that was made later, for sizes that vary.
    for call in calls * 2:
        assert_like_eager(jitted, fn, **call)
        way.verify(jitted)
    misses = thunder.cache_misses(jitted)
    for call in calls:
        assert_like_eager(jitted, fn, **call)
    assert thunder.cache_misses(jitted) == misses


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
@pytest.mark.mostly_slow
def test_a_changed_attribute_of_a_module_gets_its_own_trace(way, cache):
    op = define(SCHEMA, everything)
    way.register(op, everything)

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_parameter("weight", None)

        def forward(self, x):
            return op(x, self.weight, self.extras, self.dims, self.scale, self.dtype)

    module = Module()
    jitted = jit(module, cache=cache)
    for call in changes():
        for name, value in call.items():
            as_parameter = name == "weight" and value is not None
            setattr(module, name, torch.nn.Parameter(value, requires_grad=False) if as_parameter else value)
        assert_like_eager(jitted, module, call["x"])
        way.verify(jitted)


def test_symbolic_values_with_a_write_and_a_gradient(way):
    op = define("(Tensor(a!) x, Tensor y) -> ()", lambda x, y: (x.add_(y), None)[1])
    way.register(op, lambda x, y: x + y)

    def fn(total, x, w):
        op(total, x.mean(0))
        return x * w + total

    jitted = jit(fn, cache="symbolic values")
    for rows in (5, 7):
        assert_like_eager(jitted, fn, randn(4), randn(rows, 4), randn(4, grad=True))
        way.verify(jitted)


def test_a_shape_that_depends_on_the_data_runs_as_it_is():
    fake = lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size())
    op = define("(Tensor x) -> Tensor", lambda x: x[x > 0], fake=fake)
    thunder_ext.register(op)
    jitted = jit(fn := lambda x: op(x) * 2)
    for _ in range(2):
        assert_like_eager(jitted, fn, randn(8))
    thunder_ext.testing.assert_not_fused(jitted, op, "depends on the data")


@pytest.mark.parametrize(
    ("schema", "kernel", "fake"),
    [
        ("(Tensor x) -> Tensor", lambda x: x[x > 0], torch.empty_like),
        ("(Tensor x) -> Tensor", lambda x: x.double(), torch.empty_like),
        ("(Tensor x) -> (Tensor, int)", lambda x: (-x, int((x > 0).sum())), lambda x: (-x, 0)),
    ],
    ids=["shape", "dtype", "number"],
)
def test_a_fake_kernel_that_is_wrong_is_caught(schema, kernel, fake):
    op = define(schema, kernel, fake=fake)
    thunder_ext.register(op)
    with pytest.raises(thunder_ext.UnsupportedCallError, match=rf"{op.name()} returned .* its fake kernel promised"):
        jit(lambda x: op(x))(torch.tensor([1.0, -1.0], device=DEVICE))


@dataclasses.dataclass(slots=True)
class Batch:
    mask: object
    parts: object
    dtype: object
    name: str
    parent: object = None


@pytest.mark.parametrize("record", [Batch, types.SimpleNamespace])
@pytest.mark.mostly_slow
def test_a_changed_field_of_an_argument_gets_its_own_trace_if_it_may_matter(way, record):
    way.register(op := define("(Tensor x) -> Tensor", torch.neg), lambda x: -x)

    def fn(x, batch):
        return (op(x if batch.mask is None else x * batch.mask) + torch.stack([*batch.parts]).sum(0)).to(batch.dtype)

    jitted, x = jit(fn), randn(4)
    fields = {"mask": None, "parts": (randn(4),), "dtype": torch.float32, "name": "first"}
    for change in ({}, {"mask": randn(4)}, {"parts": (randn(4), randn(4))}, {"dtype": torch.float64}, {"name": "last"}):
        batch = record(**(fields := fields | change))
        torch.testing.assert_close(jitted(x, batch), fn(x, batch))
    way.verify(jitted)
    assert thunder.cache_misses(jitted) == 4


def test_a_record_may_hold_itself():
    batch = Batch(None, (), None, "only")
    batch.parent = batch
    assert structure(batch)[1][-1] == ("parent", Batch)


def test_the_order_of_a_dict_and_of_keywords_is_followed(way):
    way.register(op := define("(Tensor x) -> Tensor", torch.neg), lambda x: -x)
    jitted, a, b = jit(fn := lambda parts, **more: op(torch.cat([*parts.values(), *more.values()]))), randn(2), randn(2)
    for parts, more in itertools.product([{"a": a, "b": b}, {"b": b, "a": a}], repeat=2):
        assert_like_eager(jitted, fn, parts, **more)
    way.verify(jitted)
