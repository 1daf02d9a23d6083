"""The report accounts for every op, input and region."""

import collections
import gc
import weakref

import pytest
import thunder
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunder_ext
from tests import report_models
from tests.report_models import DOUBLE, NEGATE, Net, arguments, double, expected_ops, negate, source
from tests.support import DEVICE, define, randn
from thunder_ext import explain
from thunder_ext.kernels.making import Maker
from thunder_ext.runtime.region import Region
from thunder_ext.testing import assert_fused

pytestmark = pytest.mark.nvfuser
GLOBAL = torch.ones(8)
accumulate = define("(Tensor(a!) total, Tensor x) -> ()", lambda total, x: (total.add_(x), None)[1])


@pytest.fixture(autouse=True)
def _registered(_isolated):
    report_models.register()
    thunder_ext.register(accumulate, reference=lambda total, x: total + x)


def fates(report):
    return [(op.name, op.removed or op.forward) for op in report.ops]


def inputs(report):
    return {given.name: given for given in report.inputs}


def test_each_op_comes_once_with_its_line_module_and_places():
    report = explain(Net(), *arguments())
    assert [(op.name, op.module, op.source) for op in report.ops] == expected_ops()
    assert [op.id for op in report.ops] == list(range(15))
    assert report.ops[1].code == "update = self.proj(h)"
    assert report.notes == []
    first, between, second, last = (region.name for region in report.regions)
    assert [op.removed or op.forward for op in report.ops] == [
        "dead",
        *[("torch",), (first,), (first,), (first,), ("torch",), (between,)],
        *[("torch",), (second,), (second,), (second,), ("torch",), (last,)],
        *[(last,), (last,)],
    ]
    assert [(call.op_id, call.module) for call in report.calls] == [
        (3, "layers.0"),
        (5, "layers.0"),
        (9, "layers.1"),
        (11, "layers.1"),
    ]
    assert [op.reads for op in report.ops[6:8]] == [(5,), (6,)]
    assert report.ops[12].reads == (6, 11)
    assert [op.id for op in report.ops if op.is_output] == [14]


def test_operators_have_their_own_lines():
    def fn(x):
        y = double(x)
        less = y < x
        other = y != 1
        minus = -y
        flipped = ~less
        turned = minus.T
        return flipped & other, turned[0]

    report = explain(fn, torch.randn(4, 4))
    assert " ".join(op.code.split()[0] for op in report.ops) == "y less other minus flipped turned return return"


def test_the_backward_is_accounted_to_the_forwards_ops(jit):
    def fn(x, w):
        h = double(x.sin())
        return negate(h @ w).exp(), x.argmax()

    jitted = jit(fn)
    jitted(randn(4, 8, grad=True), randn(8, 8))[0].sum().backward()
    report = explain(jitted)
    after, before = report.backward_regions
    assert [(op.name, op.backward) for op in report.ops] == [
        ("sin", (before.name,)),
        (DOUBLE, ("torch",)),
        ("matmul", ("torch",)),
        (NEGATE, ("torch",)),
        ("exp", (after.name,)),
        ("argmax", ()),
    ]
    assert {value.name for value in after.inputs} == {"grad of exp#4", "exp#4"}
    assert [value.name for value in before.outputs] == ["grad of x"]
    assert {value.name for value in before.inputs} == {"x", f"grad via {DOUBLE}#1"}
    assert after.ended_by == f"the backward of {NEGATE}#3, which runs on torch"
    assert inputs(report)["x"].backward == (before.name,)


def test_a_fused_backward_is_in_its_region(jit):
    thunder_ext.unregister(double)
    thunder_ext.register(double, reference=lambda x: x * 2, backward="fused")
    jitted = jit(lambda x: double(x.sin()).exp())
    jitted(randn(8, grad=True))
    report = explain(jitted)
    assert [op.backward for op in report.ops] == [(report.backward_regions[0].name,)] * 3


def test_lines_that_thunder_adds_are_listed():
    jitted = thunder.jit(lambda x: negate(x) * x)
    jitted(torch.randn(4, requires_grad=True))
    report = explain(jitted)
    assert [(line.name, line.direction, line.place) for line in report.added] == [("add", "backward", "torch")]
    assert "Thunder added add on torch in the backward" in str(report)


def test_each_way_of_being_removed():
    def fn(x):
        double(x.cos())
        out = torch.empty_like(x)
        out.copy_(x.exp() + x.exp())
        return double(out)

    region = ("nvFusion0",)
    assert fates(report := explain(fn, torch.randn(4))) == [
        ("cos", "dead"),
        (DOUBLE, "dead"),
        ("empty_like", "simplified"),
        ("exp", region),
        ("exp", "duplicate"),
        ("add", region),
        ("copy_", region),
        (DOUBLE, region),
    ]
    assert report.calls[0].remedy.startswith("Nothing is lost")


def test_writes_are_ops_and_later_readers_depend_on_them(jit):
    def fn(total, x):
        accumulate(total, x.sin())
        y = total * 2
        x[0] = 1
        return y

    jitted = jit(fn)
    jitted(randn(4, 8), randn(4, 8))
    assert_fused(report := explain(jitted), accumulate)
    region = report.regions[0]
    assert fates(report)[:3] == [(name, (region.name,)) for name in ("sin", accumulate.name(), "mul")]
    assert (report.ops[3].name, report.ops[3].forward) == ("setitem", ("torch",))
    assert report.ops[2].reads == (1,)
    assert "total" in [value.name for value in region.outputs]
    assert region.ended_by == "its write in place"
    assert "fd.ops.sin" in region.definition
    assert report.added == []


def test_a_late_write_belongs_to_the_op_that_asked_for_it():
    def fn(a, b, x):
        a.copy_(double(x))
        b.mul_(3)
        return x @ x

    report = explain(fn, *(torch.randn(4, 4) for _ in range(3)))
    assert [op.forward for op in report.ops] == [("nvFusion0",)] * 3 + [("torch",)]


def test_a_gradient_that_passes_unchanged_is_told_from_none():
    fn = lambda x, y: double(x.sin() + y.cos()) + y.exp()
    report = explain(fn, torch.randn(4, requires_grad=True), torch.randn(4))
    assert [op.name for op in report.ops if op.has_gradient] == ["sin", "add", DOUBLE, "add"]
    assert [op.name for op in report.ops if op.backward] == ["sin", DOUBLE]
    assert "no work" in str(report)


def test_a_function_and_a_checkpoint_keep_their_ops(jit):
    class Wrapped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return double(x.sin())

        @staticmethod
        def backward(ctx, grad):
            return grad * 3

    jitted = jit(lambda x: checkpoint(lambda y: double(y.cos()).tanh(), Wrapped.apply(x), use_reentrant=False))
    jitted(randn(8, grad=True))
    report = explain(jitted)
    assert [op.name for op in report.ops] == ["Wrapped", "cos", DOUBLE, "tanh", "sin", DOUBLE]
    assert all(op.backward for op in report.ops[:4])
    assert [(call.op_id, call.fused) for call in report.calls] == [(2, True), (5, True)]


def test_inputs_have_the_users_names_and_unused_ones_are_there():
    report = explain(Net(), *arguments())
    assert [(given.name, given.kind, given.type, given.used) for given in report.inputs] == [
        ("tokens", "argument", "float32[4, 8]", True),
        ("extras['gate']", "argument", "float32[8]", True),
        ("spare", "argument", "float32[3]", False),
        ("scale", "constant", "0.5", None),
        ("idle", "parameter", "float32[8]", False),
        ("layers.0.proj.weight", "parameter", "float32[8, 8]", True),
        ("layers.1.proj.weight", "parameter", "float32[8, 8]", True),
        ("offset", "buffer", "float32[8]", True),
    ]
    gate = inputs(report)["extras['gate']"]
    assert (gate.readers, gate.forward) == ((2, 8), ("nvFusion0", "nvFusion2"))
    assert report.ops[1].inputs == ("tokens", "layers.0.proj.weight")


def test_every_way_of_passing_or_reaching_a_tensor_is_named():
    pair = collections.namedtuple("pair", "left right")
    enclosed, model = torch.ones(8), nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    model[1].weight = model[0].weight
    model.plain = torch.ones(8)

    def fn(both, *rest, only, **more):
        return double(model(both.left + rest[1] + only + more["late"][0] + GLOBAL + enclosed + model.plain)), rest[0]

    t = lambda: torch.randn(8)
    report = explain(fn, pair(t(), t()), t(), t(), late=[t()], only=t())
    assert {given.name: given.used for given in report.inputs} == {
        **dict.fromkeys(["both.left", "rest[0]", "rest[1]", "only", "late[0]", "GLOBAL", "enclosed"], True),
        **dict.fromkeys(["model.plain", "model.0.weight"], True),
        "both.right": False,
    }
    assert [op.module for op in report.ops if op.name == "linear"] == ["model.0", "model.1"]
    assert "returned as it is" in str(report)


def test_an_input_that_only_dead_ops_read_is_unused():
    report = explain(lambda x, y: (y.sin(), double(x))[1], torch.randn(4), torch.randn(4))
    assert (inputs(report)["y"].used, inputs(report)["y"].readers) == (False, (0,))
    assert "unused: only dead sin#0 reads it" in str(report)


def test_a_region_has_its_values_its_end_and_its_definition():
    first, _, _, last = explain(Net().requires_grad_(False), *arguments()).regions
    assert first.op_ids == (2, 3, 4)
    assert {(v.name, v.type, v.bytes) for v in first.inputs} == {
        ("linear#1", "float32[4, 8]", 128),
        ("extras['gate']", "float32[8]", 32),
    }
    assert [value.name for value in first.outputs] == ["tanh#4"]
    assert first.ended_by == f"{NEGATE}#5, which is not fused: it has no translator or reference"
    assert last.ended_by == "the end of the forward"
    assert (first.kernels, first.kernel_count, first.choice) == (None, None, None)
    nvfuser = thunder_ext.upstream.nvfuser.api()
    exec(first.definition, scope := vars(nvfuser).copy())
    with nvfuser.FusionDefinition() as fd:
        scope["nvfuser_fusion"](fd)
    assert "fd.ops.tanh" in str(fd)


@pytest.mark.parametrize(
    ("fn", "dtype", "elements"),
    [
        # Two values are neither written nor read back.
        (lambda x: double(x + 1).relu(), torch.float32, 4 * 64),
        (lambda x: double(x + 1).relu(), torch.bfloat16, 4 * 64),
        (lambda x: double(x), torch.float32, 0),
        # A value that is returned is written anyway, and only its read is saved.
        (lambda x: (y := x + 1, double(y)), torch.float16, 64),
        # The second read of x, and one value.
        (lambda x: double(x) * x, torch.float32, 3 * 64),
        # The column is broadcast without being read eight times, and the view costs nothing.
        (lambda x: double(x.sum(1)).view(8, 1).expand(8, 8).exp(), torch.float32, 4 * 8),
    ],
)
def test_the_bytes_that_fusing_saves(fn, dtype, elements):
    (region,) = explain(fn, torch.randn(8, 8, dtype=dtype)).regions
    assert region.bytes_saved == elements * dtype.itemsize


def test_a_region_shows_what_its_last_call_ran(jit, monkeypatch):
    jitted = jit(lambda x: double(x.sin()))
    jitted(randn(8, 4).T)
    assert "stride_order=[0, 1]" in explain(jitted).regions[0].definition
    monkeypatch.setattr(Region, "kernels", lambda self: ["__global__ void one<T>()", "__global__ void two()"])
    monkeypatch.setattr(Region, "choice", "128 threads")
    report = explain(jitted)
    assert (report.regions[0].kernel_count, report.regions[0].choice) == (2, "128 threads")
    assert "2 kernels; tuning: 128 threads" in str(report)
    assert "__global__ void one&lt;T&gt;()" in report.to_html()
    assert report.to_dict()["regions"][0]["kernels"][1] == "__global__ void two()"


def test_a_region_in_stages_shows_each_definition():
    (region,) = explain(lambda x: (double(x).sum(1), x.sum(0)), torch.randn(64, 64)).regions
    assert region.definition.count("def nvfuser_fusion") == region.definition.count("# Stage") == 2


@pytest.mark.gpu
def test_kernels_and_their_source_after_a_gpu_run():
    jitted, x = thunder.jit(lambda x: double(x.sin()).exp()), randn(64, 64, grad=True)
    y = jitted(x)
    assert [region.kernel_count for region in explain(jitted).backward_regions] == [None, None]
    y.sum().backward()
    report = explain(jitted)
    for region in (*report.regions, *report.backward_regions):
        assert region.kernel_count == 1
        assert "__global__" in region.kernels[0]
        assert region.definition.startswith("def nvfuser_fusion")
    assert "CUDA source of kernel 1" in report.to_html()


def test_a_region_that_failed_saves_nothing(jit, monkeypatch):
    monkeypatch.setattr(Maker, "candidates", lambda *args, **kwargs: [lambda: 1 / 0])
    jitted = jit(lambda x: double(x.sin()), thunder_ext_strict=False)
    with pytest.warns(thunder_ext.FallbackWarning):
        jitted(randn(8))
    report = explain(jitted)
    assert (report.regions[0].bytes_saved, report.calls[0].fused) == (0, False)
    assert "ran unfused: nvFuser failed" in str(report)
    assert "strict" in report.calls[0].remedy


@pytest.mark.parametrize(
    ("schema", "kernel", "reference", "call", "remedy"),
    [
        ("(Tensor x) -> Tensor", torch.neg, None, None, "Say what it computes"),
        ("(Tensor x) -> Tensor", torch.neg, lambda x: -x.flip(0).flip(0), None, "Write that step of the reference"),
        ("(Tensor x) -> Tensor", torch.neg, lambda x: x * torch.rand_like(x), None, "Draw the random numbers outside"),
        ("(Tensor(a) x) -> Tensor(a)", torch.t, lambda x: x.t(), None, "Take the view outside"),
        ("(Tensor x) -> Tensor", torch.neg, lambda x: -x, lambda op, x: op(x.view(4, 4, *[1] * 7)), "Merge some"),
        ("(Tensor x, int n=1) -> Tensor", lambda x, n=1: -x, lambda x: -x, lambda op, x: op(x, 2), "Give the function"),
        ("(Tensor(a!) x) -> ()", lambda x: None, lambda x: -x, lambda op, x: op(x[:, :2]), "Pass a contiguous"),
        ("(Tensor(a!) x) -> ()", lambda x: None, lambda x: x.t() + 1, None, "Use a form of the op that returns"),
        ("(Tensor(a!) x, Tensor y) -> ()", lambda x, y: None, lambda x, y: x + y, lambda op, x: op(x, x.t()), "clone"),
    ],
)
def test_each_reason_has_its_remedy(schema, kernel, reference, call, remedy):
    op = define(schema, kernel)
    thunder_ext.register(op, reference=reference)
    report = explain(lambda x: call(op, x) if call else op(x), torch.randn(4, 4))
    assert remedy in report.calls[0].remedy, report.calls[0].reason
    assert f"remedy: {report.calls[0].remedy}" in report.to_text(width=300)


def test_the_remedies_for_a_checker_the_cpu_and_no_registration():
    op = define("(Tensor x) -> Tensor", torch.neg)
    assert "thunder_ext.register" in explain(lambda x: op(x), torch.randn(4)).calls[0].remedy
    with thunder_ext.register(op, reference=lambda x: -x, checker=lambda x: thunder_ext.Decline("too narrow")):
        assert explain(lambda x: op(x), torch.randn(4)).calls[0].remedy == thunder_ext.Decline("any").remedy
    # A user's words are not taken for one of thunder_ext's own reasons.
    with thunder_ext.register(op, reference=lambda x: -x, checker=lambda x: thunder_ext.Decline("its binding is old")):
        assert explain(lambda x: op(x), torch.randn(4)).calls[0].remedy == thunder_ext.Decline("any").remedy
    with thunder_ext.register(op, reference=lambda x: -x, checker=lambda x: thunder_ext.Decline("odd", "Pad it.")):
        assert explain(lambda x: op(x), torch.randn(4)).calls[0].remedy == "Pad it."
    jitted = thunder.jit(lambda x: double(x))
    jitted(torch.randn(4))
    assert "GPU" in explain(jitted).calls[0].remedy
    assert explain(lambda x: double(x), torch.randn(4)).calls[0].remedy is None


def test_a_call_is_explained_after_its_registration_has_gone(jit):
    jitted = jit(Net().to(DEVICE))
    jitted(*arguments(DEVICE))
    thunder_ext.unregister(double)
    report = explain(jitted)
    assert [(op.name, op.module, op.source) for op in report.ops] == expected_ops()
    assert report.notes == []
    assert all("def nvfuser_fusion" in region.definition for region in (*report.regions, *report.backward_regions))


def test_a_function_that_thunder_ext_never_saw_says_so():
    jitted = thunder.jit(fn := lambda x, y: x.sin() + 1)
    jitted(torch.randn(4, requires_grad=True), torch.randn(4))
    report = explain(jitted)
    assert [(op.name, op.forward) for op in report.ops[:2]] == [("sin", ("torch",)), ("add", ("torch",))]
    assert "Pass the arguments to explain" in str(report)
    planned = explain(jitted, torch.randn(4), torch.randn(4))
    assert (planned.notes, inputs(planned)["y"].used) == ([], False)
    assert [op.source for op in planned.ops] == [source(fn, "lambda")] * 2


def test_following_keeps_no_argument_alive_and_patches_no_class(jit):
    before = [dict(vars(kind)) for kind in (thunder.core.trace.TraceCtx, thunder.extend.TemporaryExecutor)]
    jitted, x = jit(lambda x, unused: double(x)), randn(4)
    jitted(randn(4), x)
    assert inputs(explain(jitted))["unused"].used is False
    x = weakref.ref(x)
    # Thunder's own record of the interpretation may hold it.
    thunder.compile_stats(jitted).last_interpreter_log = None
    gc.collect()
    assert x() is None
    assert [dict(vars(kind)) for kind in (thunder.core.trace.TraceCtx, thunder.extend.TemporaryExecutor)] == before


def test_explain_refuses_what_is_not_a_function():
    with pytest.raises(TypeError, match="takes a function or a module, and got Tensor"):
        explain(torch.ones(2))


def test_under_plugin_a_function_with_no_custom_op_is_followed(jit):
    jitted = jit(lambda x, y: (x.cos(), x.sin())[1], executors=thunder_ext.Plugin().executors())
    jitted(randn(4), randn(4))
    report = explain(jitted)
    assert (fates(report), report.notes) == ([("cos", "dead"), ("sin", ("nvFusion0",))], [])
    assert inputs(report)["y"].used is False
