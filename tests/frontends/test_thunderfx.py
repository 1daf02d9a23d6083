"""Custom ops and autograd.Functions under `Plugin().thunderfx`, and under Thunder's own."""

import pytest
import thunder
import torch
from thunder.dynamo import thunderfx
from torch.utils.checkpoint import checkpoint

from tests.support import ON_GPU, assert_like_eager, define, launches, randn, save_inputs
from thunder_ext import Binding, CompilationError, FallbackWarning, Plugin, Translation, bindings, explain, register
from thunder_ext.runtime.simulation import simulated_executors

pytestmark = pytest.mark.nvfuser


class Fx:
    """`fn` under `plugin.thunderfx`, or with no plugin under Thunder's own, given the `leading` executors."""

    def __init__(self, fn, plugin=None, leading=(), **options):
        torch.compiler.reset()
        executors = [*leading, *thunder.get_default_executors()]
        executors = executors if ON_GPU else simulated_executors(executors)
        self.compiled = (plugin.thunderfx if plugin else thunderfx)(fn, executors=executors, **options)

    def __call__(self, *args):
        return self.compiled(*args)

    @property
    def calls(self):
        return explain(self.compiled).calls

    @property
    def is_one_graph(self):
        return explain(self.compiled).notes == []


def product():
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b, grad * a

    return define("(Tensor a, Tensor b) -> Tensor", torch.mul, backward=backward, setup_context=save_inputs)


class Traceable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        # Not the true gradient, so that a compiler which derives its own is found out.
        a, b = ctx.saved_tensors
        return 3 * grad * b, grad * a


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        return a * 2, a * 5

    @staticmethod
    def backward(ctx, first, second):
        return first - second


class Opaque(torch.autograd.Function):
    """Like a kernel's launcher, it needs real memory."""

    @staticmethod
    def forward(ctx, a, b, scale):
        ctx.save_for_backward(a, b)
        ctx.scale = scale
        return torch.tensor(a.tolist(), device=a.device) * b * scale, None

    @staticmethod
    def backward(ctx, grad, _):
        a, b = ctx.saved_tensors
        return grad * b * ctx.scale, grad * a * ctx.scale, None


def opaque_reference(a, b, scale):
    return a * b * scale, None


def with_opaque(a, b):
    result, nothing = Opaque.apply(a.sin(), b, 2.0)
    return result.relu() if nothing is None else result


@pytest.fixture
def bound(monkeypatch):
    def samples(dtype, device):
        yield torch.ones(3, device=device), torch.full((3,), 2.0, device=device), 2.0

    binding = Binding(f"{__name__}::Opaque(a, b, scale)", Translation(reference=opaque_reference, samples=samples))
    monkeypatch.setattr(bindings, "known", lambda: {binding.op: [binding]})


def pair(grad=True, rows=4):
    return randn(rows, 8, grad=grad), randn(rows, 8, grad=grad)


@pytest.mark.parametrize("way", ["Plugin.thunderfx", "among the executors", "an op is registered"])
def test_a_plain_function_gives_eagers_result(way):
    def fn(a, b):
        first, second = Pair.apply(Traceable.apply(a.sin(), b))
        return first * second

    if way == "an op is registered":
        register(product())
    leading = Plugin().executors()[:1] if way == "among the executors" else ()
    compiled = Fx(fn, Plugin() if way == "Plugin.thunderfx" else None, leading)
    assert_like_eager(compiled, fn, *pair())
    assert compiled.is_one_graph


def test_an_op_that_is_not_registered_stays_in_the_graph():
    op = product()

    def fn(a, b):
        return op(a.sin(), b).relu()

    compiled = Fx(fn, Plugin())
    assert_like_eager(compiled, fn, *pair())
    assert (compiled.is_one_graph, launches(op)) == (True, 1)
    assert [call.fused for call in compiled.calls] == [False]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("way", ["registered", "bound"])
def test_a_function_class_fuses(way, grad, request):
    if way == "registered":
        register(Opaque, reference=opaque_reference)
    else:
        request.getfixturevalue("bound")
    compiled = Fx(with_opaque, Plugin() if way == "bound" else None, fullgraph=True)
    assert_like_eager(compiled, with_opaque, *pair(grad))
    assert compiled.is_one_graph
    assert [call.fused for call in compiled.calls] == [True]


def test_a_function_class_fuses_at_every_size(bound):
    compiled = Fx(with_opaque, Plugin(require=True), fullgraph=True)
    for rows in (4, 5, 6):
        assert_like_eager(compiled, with_opaque, *pair(rows=rows))
        assert compiled.calls[-1].fused
    # The second graph has a symbolic size.
    assert len(explain(compiled.compiled).recompilations) == 1


@pytest.mark.parametrize("way", ["registered op", "unregistered op", "Function"])
def test_a_call_inside_a_checkpoint_is_made(way):
    op = product()
    if way == "registered op":
        register(op, reference=torch.mul)
    register(Opaque, reference=opaque_reference)
    block = with_opaque if way == "Function" else lambda a, b: op(a.sin(), b).tanh()

    def fn(a, b):
        return checkpoint(block, a, b, use_reentrant=False) * 2

    compiled = Fx(fn, Plugin() if way == "unregistered op" else None)
    assert_like_eager(compiled, fn, *pair())
    assert compiled.is_one_graph
    assert [call.fused for call in compiled.calls] == [way != "unregistered op"]


def test_a_read_stays_before_a_built_in_write():
    def fn(r, x):
        earlier = r.sin()
        r.add_(x)
        return earlier * r

    compiled = Fx(fn, Plugin())
    assert_like_eager(compiled, fn, *pair(grad=False))
    assert compiled.is_one_graph


def test_a_function_that_cannot_be_predicted_is_left_to_dynamo():
    class Sized(Traceable):
        @staticmethod
        def forward(ctx, a, b, settings):
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return grad * b, grad * a, None

    class Settings:
        pass

    settings = Settings()
    register(Sized, reference=lambda a, b, settings: a * b)
    fn = lambda a, b: Sized.apply(a.sin(), b, settings)
    with pytest.warns(FallbackWarning, match="Sized does not fuse"):
        assert_like_eager(Fx(fn), fn, *pair())
    with pytest.raises(Exception, match="require.*is lost:\n.*Sized does not fuse"):
        Fx(fn, Plugin(require=Sized))(*pair())


def test_a_required_op_under_a_transform_is_an_error():
    op = product()
    register(op, reference=torch.mul)
    fn = lambda a, b: torch.vmap(lambda row: row * op(a, b).sum())(b)
    with pytest.raises(CompilationError, match="require.*is lost:\n.*torch.func"):
        Fx(fn, Plugin(require=op), fullgraph=True)(*pair(grad=False))


def test_a_function_with_no_custom_op_stays_thunderfxs():
    register(product())
    compiled = Fx(fn := lambda x: x.sin() + 1)
    assert_like_eager(compiled, fn, randn(4))
    assert len(compiled.compiled.last_traces) == 1


def test_thunders_tables_stay_as_they_are(bound):
    def tables():
        functions, lookasides = thunder.torch._torch_to_thunder_function_map, thunder.core.jit_ext
        return dict(functions), dict(lookasides._general_jit_lookaside_map)

    op, before = product(), tables()
    compiled = Fx(lambda a, b: op(with_opaque(a, b), b), Plugin())
    compiled(*pair())
    assert [call.fused for call in compiled.calls] == [True, False]
    assert tables() == before


def test_other_backends_still_trace_into_a_registered_function():
    register(Traceable, reference=torch.mul)
    graphs = []
    torch.compiler.reset()
    torch.compile(lambda a, b: Traceable.apply(a, b), backend=lambda graph, _: graphs.append(graph) or graph)(*pair())
    assert "autograd_function_apply" in graphs[0].code
