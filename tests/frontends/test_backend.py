"""`torch.compile(..., backend="thunder_ext")`."""

import copy
import os
import pickle
import pty
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import thunder_ext
from tests.support import DEVICE, assert_like_eager, compiled, define, launches, randn, top_level
from thunder_ext import CompilationError, FallbackWarning, OptionError, explain, progress, register
from thunder_ext.frontends.dynamo import piece
from thunder_ext.testing import assert_fused, assert_fused_with, assert_not_fused

pytestmark = pytest.mark.nvfuser


@pytest.fixture
def double():
    op = define("(Tensor x) -> Tensor", lambda x: x * 2, backward=lambda ctx, grad: grad * 2)
    register(op, reference=lambda x: x * 2)
    return op


@pytest.fixture
def traced(monkeypatch):
    """How many ops each new trace has."""
    sizes, stock = [], piece.compile_variant
    monkeypatch.setattr(piece, "compile_variant", lambda *args: sizes.append(len(args[0].ops)) or stock(*args))
    return sizes


@pytest.mark.slow
def test_it_needs_no_import_and_shows_progress_only_on_a_terminal():
    program = """if 1:
        import sys, time, torch
        fn = torch.compile(lambda x: x.sin() + 1, backend="thunder_ext")
        assert fn(torch.zeros(1)).item() == 1
        with sys.modules["thunder_ext.progress"].compiling("something long"):
            time.sleep(2)
    """
    quiet = subprocess.run([sys.executable, "-W", "ignore", "-c", program], capture_output=True, text=True)
    assert (quiet.returncode, quiet.stdout, "thunder_ext" in quiet.stderr) == (0, "", False), quiet.stderr
    screen, terminal = pty.openpty()
    environment = {"TERM": "xterm"} | {k: v for k, v in os.environ.items() if k not in ("TERM", "COLUMNS")}
    with (
        subprocess.Popen([sys.executable, "-c", program], stderr=terminal, env=environment),
        open(screen, "rb") as shown,
    ):
        os.close(terminal)
        seen = b""
        while b"s: something long" not in seen:
            seen += shown.read1()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"options": {"stritc": True}}, "'stritc' is an unknown option. Did you mean 'strict'"),
        ({"options": {"simulate": "yes"}}, "simulate='yes' is of type str"),
        ({"options": {"tune": 1}}, "tune=1 is of type int"),
        ({"options": {"backward": "fast"}}, "backward='fast' is unknown"),
        ({"options": {"require": 3}}, "require="),
        ({"mode": "fastest"}, "mode='fastest' is unknown"),
    ],
)
def test_a_bad_option_is_named(settings, words):
    with pytest.raises(OptionError, match=words):
        torch.compile(torch.sin, backend="thunder_ext", **settings)


def test_the_tools_work_across_a_graph_break(double):
    class Model(nn.Module):
        def forward(self, tokens):
            hidden = double(tokens.sin())
            print(end="")
            return double(hidden.cos())

    model = Model()
    model.compile(backend="thunder_ext", options={"simulate": DEVICE.type == "cpu"})
    assert_like_eager(model, Model(), randn(4, grad=True))
    assert_fused(model, double)
    assert [given.name for given in explain(model).inputs] == ["tokens", "hidden"]
    assert [name for name in top_level(thunder_ext.last_traces(model)[-1]) if "nvF" in name] == [
        "nvFusion0",
        "nvFusion1",
    ]
    assert "nvFusion" in str(thunder_ext.last_backward_traces(model)[-1])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 7


class Tripled(Doubled):
    @staticmethod
    def forward(ctx, x):
        return x * 3


class Holder(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.act = function.apply

    def forward(self, x):
        return self.act(x + 1).tanh()


def test_a_function_that_a_module_holds_fuses_with_its_neighbours():
    register(Doubled, reference=lambda x: x * 2)
    runner = compiled(model := Holder(Doubled))
    assert_like_eager(runner, model, randn(9, grad=True))
    assert_fused_with(runner, Doubled, "add", "tanh")
    model.act = Tripled.apply
    assert_like_eager(runner, model, randn(9, grad=True))


def test_an_argument_with_fields_need_not_be_a_tuple(double):
    class Settings:
        _fields, scale = ("scale",), 3

    runner = compiled(lambda x, settings: double(x) * settings.scale)
    torch.testing.assert_close(runner(x := randn(9), Settings()), x * 6)
    assert_fused(runner, double)


@pytest.mark.parametrize(
    ("step", "name", "reason"),
    [
        (lambda x: x.cumsum(0), "cumsum", "not among the built-in ops that fuse"),
        (lambda x: Doubled.apply(x), "Doubled", "not registered"),
        (lambda x: x[x > 0], "getitem", "indexes with tensors"),
    ],
    ids=["built-in", "Function", "data"],
)
def test_what_cannot_be_traced_runs_as_it_is(double, step, name, reason):
    runner = compiled(fn := lambda x: double(step(double(x.sin())).cos()))
    for _ in range(2):
        assert_like_eager(runner, fn, randn(9, grad=True))
    assert_fused(runner, double)
    report = explain(runner)
    assert any(reason in op.reason for op in report.ops if op.name == name) or "Dynamic shape" in str(report)


@pytest.mark.gpu
def test_a_triton_launch_runs_as_it_is(double):
    import triton
    import triton.language as tl

    @triton.jit
    def negate(x, out):
        places = tl.arange(0, 8)
        tl.store(out + places, -tl.load(x + places))

    def fn(x):
        negate[(1,)](double(x.sin()), out := torch.empty_like(x))
        return double(out.cos())

    assert_like_eager(runner := compiled(fn, derive=False), fn, randn(8))
    assert_fused(runner, double)
    assert "Triton kernel" in str(explain(runner))


def test_equal_layers_are_traced_once_whatever_they_are_called(double, traced):
    def stack(depth):
        weights = [randn(8, 8, grad=True) / 3 for _ in range(2 * depth)]

        def fn(x, weights):
            for first, second in zip(weights[::2], weights[1::2]):
                h = x * (x.square().mean(-1, keepdim=True) + 1).rsqrt()
                x = x + double((h @ first).tanh()) @ second
            return x

        traced.clear()
        assert_like_eager(runner := compiled(fn), fn, randn(3, 8), [w.detach().requires_grad_() for w in weights])
        assert [call.fused for call in explain(runner).calls] == [True] * depth
        return sum(traced)

    assert 0 < stack(12) <= 30
    assert stack(24) == 0


def test_a_float_that_has_changed_parts_no_op_from_its_neighbours(double):
    def fn(x, settings):
        return (double(x.sin()) + settings["eps"]).cos()

    runner = compiled(fn)
    for eps in (1e-2, 0.5, 3.0):
        assert_like_eager(runner, fn, randn(8), {"eps": eps})
        assert len(explain(runner).regions) == 1


def test_the_empty_start_of_a_cache_parts_no_op_from_its_neighbours(double):
    def fn(x):
        keys = double(x.sin()).transpose(0, 1)
        start = torch.tensor([], dtype=x.dtype, device=x.device)
        return torch.cat([start, keys], dim=-2), start

    assert_like_eager(runner := compiled(fn), fn, x := randn(3, 4, 8))
    assert [result.stride() for result in runner(x)] == [result.stride() for result in fn(x)]
    assert_fused_with(runner, double, "cat")


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize(
    "step", [lambda x, y: x % y, lambda x, y: x % -3, lambda x, y: 7 % x], ids=["x%y", "x%n", "n%x"]
)
def test_the_remainder_operator_fuses(double, step, dtype):
    x, y = (torch.tensor(values, device=DEVICE).to(dtype) for values in ([-7.25, 5.5, 3, -1, 2], [3, -4, 2, 2, -1.5]))
    fn = lambda x, y: step(double(x), y) + 1
    assert_like_eager(runner := compiled(fn), fn, x, y)
    assert_fused_with(runner, double, "remainder")


def test_a_remainder_keeps_torchs_gradient(double):
    fn = lambda x, y: double(x) % y
    assert_like_eager(runner := compiled(fn), fn, randn(8, grad=True), randn(8, grad=True))
    assert "gradient of it is missing" in str(explain(runner))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "fn",
    [lambda x, w: x.view(1, 1, 8).sum((0, 1)), lambda x, w: nn.functional.linear(x * 2 + 1, w, w[0]).view(-1, 8)],
    ids=["sum", "linear"],
)
def test_a_region_may_give_nothing_but_views(fn, grad):
    runner = compiled(fn, strict=True)
    for _ in range(4):
        assert_like_eager(runner, fn, randn(1, 1, 8, grad=grad), randn(8, 8, grad=grad))
    assert explain(runner).regions


def test_a_registration_reaches_the_next_call():
    op = define("(Tensor x) -> Tensor", torch.neg)
    runner, x = compiled(lambda x: op(x.sin())), randn(4)
    for reference, count in ((None, 1), (lambda x: -x, 0), (None, 1), (lambda x: 0 - x, 0)):
        thunder_ext.unregister(op) if reference is None else register(op, reference=reference)
        runner(x), launches(op)
        torch.testing.assert_close(runner(x), -x.sin())
        assert launches(op) == count
    assert [op.name() in reason for reason in explain(runner).recompilations] == [True] * 3


def test_each_recompilation_has_its_reason(double):
    runner = compiled(lambda x, mode: double(x) + len(mode))
    for x, mode in ((randn(4), "a"), (randn(4), "a"), (randn(4), "bb"), (randn(4).double(), "bb")):
        runner(x, mode)
    first, second = explain(runner).recompilations
    assert "mode == 'a'" in first
    assert "dtype" in second
    assert "Compiled again 2 times" in str(explain(runner))


@pytest.mark.parametrize("require", [False, True])
@torch._dynamo.config.patch(recompile_limit=3)
def test_the_recompile_limit_is_not_passed_in_silence(double, require):
    runner, x = compiled(lambda x, mode: double(x) + len(mode), require=require), randn(4)
    for count in range(3):
        runner(x, "a" * count)
    with (
        pytest.raises(CompilationError, match="recompile limit")
        if require
        else pytest.warns(FallbackWarning, match="recompile limit")
    ):
        torch.testing.assert_close(runner(x, "b" * 9), x * 2 + 9)
    runner(x, "a")
    assert_fused(runner, double)


@pytest.mark.parametrize("where", ["checker", "reference", "fake kernel"])
def test_an_interrupt_comes_through_and_the_next_call_compiles(where):
    waiting = []

    def at(place, value):
        if place == where and waiting:
            raise waiting.pop()
        return value

    op = define("(Tensor x) -> Tensor", torch.neg, fake=lambda x: at("fake kernel", -x))
    register(op, checker=lambda x: at("checker", True), reference=lambda x: at("reference", -x))
    runner, x = compiled(fn := lambda x: op(x.sin())), randn(4)
    waiting.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        runner(x)
    assert not progress._steps
    assert_like_eager(runner, fn, x)
    assert_fused_with(runner, op, "sin")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_with_a_graph_break_still_fuses(double, reentrant):
    def block(x):
        y = double(x.sin())
        print(end="")
        return double(y.cos())

    fn = lambda x: checkpoint(block, x * 3, use_reentrant=reentrant).sum()
    runner, x = compiled(fn, require=True), randn(4, grad=True)
    runner(x).backward()
    got, x.grad = x.grad, None
    fn(x).backward()
    torch.testing.assert_close(got, x.grad)
    assert [call.fused for call in explain(runner).calls] == [True, True]


def test_require_sees_an_op_that_dynamo_stops_at():
    register(op := define("(Tensor x) -> (Tensor, float)", lambda x: (-x, 5.0), fake=lambda x: (-x, 0.0)))
    fn = lambda x: op(x.sin())[0].cos()
    assert_like_eager(runner := compiled(fn), fn, randn(4))
    assert_not_fused(runner, op, "number that depends on the data")
    with pytest.raises(CompilationError, match=op.name()):
        compiled(fn, require=op)(randn(4))


def test_one_tensor_for_two_arguments_is_used_under_both_names(double):
    runner, x = compiled(lambda inputs, labels: double(inputs) - labels), randn(4)
    runner(x, x)
    assert [(given.name, given.used) for given in explain(runner).inputs] == [("inputs", True), ("labels", True)]


def test_a_compiled_module_is_copied_and_pickled():
    runner, x = compiled(nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(DEVICE)), randn(2, 4)
    expected = runner(x)
    for twin in (copy.deepcopy(runner), pickle.loads(pickle.dumps(runner))):
        torch.testing.assert_close(twin(x), expected)
        assert len(explain(twin).regions) == 1


def test_forward_mode_differentiation_gets_its_tangent():
    runner, x, tangent = compiled(fn := lambda x: x.sin() * 2), randn(4), randn(4)
    runner(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        torch.testing.assert_close(*(forward_ad.unpack_dual(run(dual)) for run in (runner, fn)))


@pytest.mark.nvfuser
@pytest.mark.parametrize("layers", [2, 200])
def test_a_small_table_is_not_compiled_for_a_long_graph(layers):
    def fn(x, positions):
        table = (positions * 0.1).cos().flip(0)
        for _ in range(layers):
            x = (x * table).sin().flip(0)
        return x

    assert_like_eager(runner := compiled(fn), fn, randn(8), randn(8))
    ops = thunder_ext.explain(runner).ops
    assert ("runs once" in (ops[1].reason or "")) == (layers == 200)
    assert ops[-2].forward[0].startswith("nvFusion")
