"""`export`. Compiling is slow, so most tests stop at the program that would be compiled, and run that."""

import pkgutil
import subprocess
import sys
import threading
import zipfile

import pytest
import thunder
import torch
import triton
from torch import nn
from torch.export import Dim

import thunder_ext
from examples.triton_ops import rms_norm, swiglu, swiglu_kernel
from tests.support import DEVICE, define, kernel_names, launches, randn, unique_name
from thunder_ext import Decline, ExportError, TranslationError, export, register, translators
from thunder_ext.exporting.graph import nodes
from thunder_ext.exporting.parity import difference
from thunder_ext.upstream import aoti

ROWS = Dim("rows", max=1024)


class Compiling(BaseException):
    """Stops `export` where it would compile, and carries the program."""


@pytest.fixture
def inlined(monkeypatch, tmp_path):
    """`export` as far as the compiler. Returns the program as a module, having checked which ops are left in it."""

    def stop(program, path):
        raise Compiling(program)

    def run(model, *args, left=(), **options):
        with pytest.raises(Compiling) as stopped:
            export(model, args, tmp_path / "model.pt2", **options)
        module = stopped.value.args[0].module()
        ops = [node.target for node in nodes(module) if isinstance(node.target, torch._ops.OpOverload)]
        assert {op.name() for op in ops if op.namespace != "aten"} == set(left)
        return module

    monkeypatch.setattr(aoti, "compile_package", stop)
    yield run
    assert not list(tmp_path.iterdir())


def assert_same(exported, model, *args):
    ours, theirs = ([a.clone() if torch.is_tensor(a) else a for a in args] for _ in range(2))
    with torch.no_grad():
        torch.testing.assert_close((exported(*ours), ours), (model(*theirs), theirs))


def doubling(**options):
    return define("(Tensor x) -> Tensor", lambda x: x * 2, **options)


def add_tanh():
    def kernel(out, total, x):
        torch.tanh(total.add_(x), out=out)

    op = define("(Tensor(a!) out, Tensor(b!) total, Tensor x) -> ()", kernel, fake=lambda *args: None)
    register(op, reference=lambda out, total, x: ((total + x).tanh(), total + x))
    return op


class Block(nn.Module):
    """Two families, and an op that writes an intermediate, an input and a buffer."""

    def __init__(self):
        super().__init__()
        register(rms_norm, translators.rms_norm)
        register(swiglu, translators.swiglu)
        self.add_tanh = add_tanh()
        self.weight, self.linear = nn.Parameter(torch.randn(8)), nn.Linear(8, 16)
        self.register_buffer("seen", torch.zeros(8))

    def forward(self, x, total):
        hidden = swiglu(*self.linear(rms_norm(x, self.weight, 1e-6)).chunk(2, -1))
        out, summary = torch.empty_like(x), torch.empty_like(self.seen)
        self.add_tanh(out, total, hidden)
        self.add_tanh(summary, self.seen, out.mean(0))
        return {"out": out, "summary": summary}


@pytest.mark.slow
def test_a_package_runs_in_a_process_that_has_none_of_the_ops(tmp_path):
    model, args = Block().to(DEVICE), (randn(4, 8), randn(4, 8))
    before, random_state = [a.clone() for a in args], torch.get_rng_state()
    (path := tmp_path / "model.pt2").write_text("an older package")
    assert export(model, args, str(path), dynamic_shapes={"x": {0: ROWS}, "total": {0: ROWS}}) == path
    assert list(tmp_path.iterdir()) == [path]
    assert all(map(torch.equal, args, before))
    assert not model.seen.any()
    assert torch.equal(torch.get_rng_state(), random_state)

    x, total = randn(7, 8), randn(7, 8)
    inputs = x, total.clone()
    with torch.no_grad():
        torch.save((inputs, ([model(x, total), model(x, total)], total)), tmp_path / "case.pt")
    script = """
import torch, torch._inductor.codecache
package, (inputs, expected) = torch._inductor.aoti_load_package("model.pt2"), torch.load("case.pt")
torch.testing.assert_close(([package(*inputs), package(*inputs)], inputs[1]), expected)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_a_package_with_random_numbers_and_plain_numbers(tmp_path):
    register(op := doubling(), reference=lambda x: x * 2)
    model, x = lambda x, scale: (op(x) * scale + torch.rand_like(x), x.shape[0]), randn(4, 8)
    package = aoti.load_package(export(model, (x, 2.0), tmp_path / "model.pt2"))
    results = []
    for fn in (package, model):
        torch.manual_seed(1)
        results.append(fn(x, 2.0)[0])
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_a_package_that_inductor_changed_is_refused(tmp_path):
    # Inductor drops a cast to bfloat16 and back.
    with pytest.raises(ExportError, match="The package differs from eager"):
        export(lambda x: x.bfloat16().float() - x, (randn(4, 8),), tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_op_that_comes_in_while_compiling_is_found_in_the_package(monkeypatch, tmp_path):
    op = doubling()
    monkeypatch.setattr("thunder_ext.exporting.graph._is_foreign", lambda target: False)
    with pytest.raises(ExportError, match=f"{op.name()} came into the package"):
        export(lambda x: op(x), (randn(3),), tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


@torch.library.triton_op("scratch_export::swiglu", mutates_args=())
def triton_swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    out = gate.new_empty(gate.shape)
    grid = (triton.cdiv(out.numel(), 1024),)
    torch.library.wrap_triton(swiglu_kernel)[grid](gate.contiguous(), up.contiguous(), out, out.numel(), 1024)
    return out


triton_swiglu.register_kernel("cpu")(lambda gate, up: gate * gate.sigmoid() * up)


def with_triton(gate, up):
    return triton_swiglu(gate.sin(), up).relu()


@pytest.mark.gpu
@pytest.mark.slow
def test_a_kept_triton_ops_kernel_is_in_the_package(tmp_path):
    register(triton_swiglu, translators.swiglu)
    args = randn(64, 64), randn(64, 64)
    package = aoti.load_package(export(with_triton, args, tmp_path / "model.pt2", keep=[triton_swiglu]))
    assert_same(package, with_triton, *args)
    assert any("swiglu_kernel" in name for name in kernel_names(lambda: package(*args)))


def test_a_triton_op_is_replaced_if_registered_and_is_kept_only_on_a_gpu(inlined):
    args = torch.randn(4, 8), torch.randn(4, 8)
    with pytest.raises(ExportError, match="scratch_export::swiglu: it has no reference"):
        inlined(with_triton, *args)
    register(triton_swiglu, translators.swiglu)
    assert_same(inlined(with_triton, *args), with_triton, *args)
    with pytest.raises(ExportError, match="scratch_export::swiglu: .* kept only on a GPU"):
        inlined(with_triton, *args, keep=[triton_swiglu])


@pytest.mark.gpu
def test_a_triton_op_with_no_reference_is_kept_unasked(inlined):
    inlined(with_triton, randn(4, 8), randn(4, 8), left=["scratch_export::swiglu"])


def test_families_and_writes_with_a_dynamic_size(inlined):
    model = Block().to(DEVICE)
    exported = inlined(model, randn(4, 8), randn(4, 8), dynamic_shapes=({0: ROWS}, {0: ROWS}))
    assert not model.seen.any()
    x, totals = randn(9, 8), [randn(9, 8)] * 2
    totals[1] = totals[1].clone()
    expected, seen = model(x, totals[0]), model.seen.clone()
    model.seen.zero_()
    launches(model.add_tanh)
    torch.testing.assert_close((exported(x, totals[1]), totals[1], exported.seen), (expected, totals[0], seen))
    assert launches(model.add_tanh) == 0


@pytest.mark.parametrize(
    ("schema", "kernel", "reference", "call"),
    [
        pytest.param(
            "(Tensor x, float by=2.0, *, bool negate=False) -> Tensor",
            lambda x, by=2.0, negate=False: x * (-by if negate else by),
            lambda x, by, *, negate: x * (-by if negate else by),
            lambda op, x, y: op(x) + op(y, 3, negate=True),
            id="defaults and keywords",
        ),
        pytest.param(
            "(Tensor[] xs, Tensor? bias) -> (Tensor[], Tensor?, int)",
            lambda xs, bias: ([x + 1 for x in xs], bias, 7),
            lambda xs, bias: [x + 1 for x in xs],
            lambda op, x, y: op([x, y], None)[0],
            id="lists, None and a constant",
        ),
        pytest.param(
            "(Tensor(a!) x, Tensor y) -> Tensor",
            lambda x, y: x.add_(y).sin(),
            lambda x, y: (x + y, (x + y).sin()),
            lambda op, x, y: op(x[:, :4], y[:, 4:]),
            id="a write to a view, and an output",
        ),
        pytest.param(
            "(Tensor(a!) x, Tensor y) -> Tensor(a!)",
            lambda x, y: x.add_(y),
            lambda x, y: x + y,
            lambda op, x, y: op(x, y).mul_(2) + 1,
            id="returns what it wrote",
        ),
        pytest.param(
            "(Tensor(a!) x, Tensor(b!) y) -> ()",
            lambda x, y: (lambda old: (x.copy_(y), y.copy_(old)))(x.clone()) and None,
            lambda x, y: (y, x),
            lambda op, x, y: op(*x.chunk(2, -1)) or x + y,
            id="a swap of two halves",
        ),
        pytest.param(
            "(Tensor x) -> Tensor",
            torch.clone,
            lambda x: x,
            lambda op, x, y: op(x).add_(y),
            id="a reference that returns its argument",
        ),
        pytest.param(
            "(Tensor x) -> Tensor",
            lambda x: x.t().contiguous().half(),
            lambda x: x.t(),
            lambda op, x, y: op(x).view(-1),
            id="the op's dtype and strides",
        ),
        pytest.param(
            "(Tensor x, SymInt rows) -> Tensor",
            lambda x, rows: x / rows,
            lambda x, rows: x / rows,
            lambda op, x, y: op(x, x.shape[0]),
            id="a size as an argument",
        ),
        pytest.param(
            "(Tensor x) -> Tensor",
            lambda x: x * 2,
            lambda x: x * 2,
            lambda op, x, y: torch.cond(x.sum() > 0, lambda x: op(x), lambda x: op(x) + 1, (y,)),
            id="in a branch",
        ),
    ],
)
@pytest.mark.mostly_slow
def test_kinds_of_call(inlined, schema, kernel, reference, call):
    register(op := define(schema, kernel), reference=reference)
    model = lambda x, y: call(op, x, y)
    exported = inlined(model, randn(4, 8), randn(4, 8), dynamic_shapes=({0: ROWS}, {0: ROWS}))
    assert_same(exported, model, randn(6, 8), randn(6, 8))


@pytest.mark.parametrize("spelling", ["tuple", "dict", "collection"])
def test_dynamic_shapes_of_nested_and_variadic_arguments(inlined, spelling):
    register(op := doubling(), reference=lambda x: x * 2)
    model = lambda batch, scale, *rest: op(batch["x"]) * scale + rest[0] + rest[1]
    args = {"x": randn(4, 8)}, 3.0, randn(4, 8), randn(8)
    shapes = {"rest": ({0: ROWS}, None), "batch": {"x": {0: ROWS}}, "scale": None}
    collection = torch.export.ShapesCollection()
    collection[args[0]["x"]] = collection[args[2]] = {0: ROWS}
    given = {"tuple": (shapes["batch"], None, shapes["rest"]), "dict": shapes, "collection": collection}[spelling]
    assert_same(inlined(model, *args, dynamic_shapes=given), model, {"x": randn(6, 8)}, 3.0, randn(6, 8), randn(8))


def test_an_output_whose_shape_depends_on_the_data(inlined):
    fake = lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size())
    register(op := define("(Tensor x) -> Tensor", lambda x: x[x > 0], fake=fake), reference=lambda x: x[x > 0])
    model = lambda x: op(x) * 2
    assert_same(inlined(model, randn(16)), model, randn(16))


def test_an_ops_autocast_rule_outlives_it(inlined):
    register(op := define("(Tensor a, Tensor b) -> Tensor", lambda a, b: a @ b), reference=lambda a, b: a @ b)
    torch.library.register_autocast(op, DEVICE.type, torch.float32)

    def model(x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return op(x @ x, x)

    assert_same(inlined(model, randn(8, 8)), model, randn(8, 8))


def test_ops_inside_references_and_composite_ops(inlined):
    inner, outer, composite = doubling(), define("(Tensor x) -> Tensor", lambda x: x * 4), unique_name()
    torch.library.define(composite, "(Tensor x) -> Tensor")
    torch.library.impl(composite, "CompositeImplicitAutograd", lambda x: outer(x) + 1)
    register(outer, reference=lambda x: inner(inner(x)))
    model = lambda x: getattr(torch.ops.scratch, composite.partition("::")[2])(x)
    with pytest.raises(ExportError, match=f"{inner.name()}: it has no reference"):
        inlined(model, randn(3))
    register(inner, reference=lambda x: x + x)
    assert_same(inlined(model, randn(3)), model, randn(3))


def test_a_binding_needs_no_registration(inlined):
    import torch.ao.quantization.fx._decomposed

    ops, limits = torch.ops.quantized_decomposed, (0.1, 3, -128, 127, torch.int8)
    model = lambda x: ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *limits), *limits)
    assert_same(inlined(model, randn(4, 8), dynamic_shapes=({0: ROWS},)), model, randn(6, 8))


def test_a_binding_that_the_installed_op_contradicts(inlined, monkeypatch):
    op = define("(Tensor x) -> Tensor", lambda x: x.abs())
    translation = thunder_ext.Translation(
        reference=lambda x: x + 0, samples=lambda dtype, device: [(-torch.ones(3, dtype=dtype, device=device),)]
    )
    binding = thunder_ext.Binding(str(op._schema), translation)
    monkeypatch.setitem(thunder_ext.bindings.known(), op.name(), [binding])
    with pytest.raises(ExportError, match=f"{op.name()} cannot be replaced, because the installed op's result differs"):
        inlined(lambda x: op(x), randn(3).abs())


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale=1.0):
        return torch.tensor(x.cpu().numpy() ** 3 * scale, device=x.device)


class NewStyleCube(torch.autograd.Function):
    @staticmethod
    def forward(x, scale=1.0):
        return torch.tensor(x.cpu().numpy() ** 3 * scale, device=x.device)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


@pytest.mark.parametrize("function", [Cube, NewStyleCube])
def test_an_autograd_function(inlined, function):
    apply, forward = function.apply, vars(function)["forward"]
    model = lambda x: apply(x) + apply(x.sin(), 2.0)
    with pytest.raises(ExportError, match="torch.export cannot trace the model: .*wrapped in an op"):
        inlined(model, randn(3))
    wrong = register(function, reference=lambda x, scale: x**2 * scale)
    with wrong, pytest.raises(ExportError, match=f"{function.__name__}.* disagree"):
        inlined(model, randn(3))
    register(function, reference=lambda x, scale: x**3 * scale)
    assert_same(inlined(model, randn(3)), model, randn(3))
    assert vars(function)["forward"] is forward


def test_other_threads_keep_a_functions_own_forward(inlined):
    threads, results, x = set(), [], randn(3)
    register(Cube, reference=lambda x, scale: threads.add(threading.get_ident()) or x**3)

    def model(y):
        if not torch.compiler.is_exporting():
            (other := threading.Thread(target=lambda: results.append(Cube.apply(x)))).start()
            other.join()
        return Cube.apply(y)

    inlined(model, x)
    torch.testing.assert_close(results[0], x**3)
    assert threads == {threading.get_ident()}


def test_one_tensor_given_twice_makes_two_inputs(inlined):
    model, x = lambda a, b: a - 2 * b, randn(3)
    assert_same(inlined(model, x, x), model, x, randn(3))


def test_a_tensor_that_a_function_writes_through_a_closure_is_put_back(inlined):
    op, total = add_tanh(), torch.zeros(3, device=DEVICE)

    def model(x):
        op(out := torch.empty_like(x), total, x)
        return out

    inlined(model, randn(3))
    assert launches(op) > 0
    assert not total.any()


def test_every_op_that_would_be_left_is_listed_with_its_remedy(inlined):
    plain, translated = doubling(), doubling()
    random = define("(Tensor x) -> Tensor", torch.rand_like, tags=[torch.Tag.nondeterministic_seeded])
    effect, view = define("(Tensor x) -> ()", lambda x: None), define("(Tensor(a) x) -> Tensor(a)", lambda x: x[1:])
    writes = define("(Tensor(a!) x) -> ()", lambda x: x.zero_() and None, fake=lambda x: None)
    register(translated, lambda x, *, fd, lc_to_nv_map: fd.ops.mul(lc_to_nv_map[x], 2))
    register(random, reference=torch.rand_like)
    register(view, reference=lambda x: x[1:])

    def model(x):
        effect(x)
        writes(x)
        return view(random(translated(plain(x))))

    with pytest.raises(ExportError) as raised:
        inlined(model, randn(3))
    for op, text in [
        (plain, f'it has no reference. Say what it computes with thunder_ext.register("{plain.name()}", reference='),
        (writes, "it has no reference"),
        (translated, "it has an nvFuser translator but no reference"),
        (random, "it is a random op"),
        (effect, "it is there for its side effect"),
        (view, "it returns a view"),
    ]:
        assert f"{op.name()}: {text}" in str(raised.value)
        assert launches(op) == 0


def test_an_op_hidden_by_a_decomposition(inlined):
    op, args = add_tanh(), (randn(3), randn(3), randn(3))

    class Model(nn.Module):
        def forward(self, out, total, x):
            op(out, total, x)
            return out + 1

    with pytest.raises(ExportError, match=f"{op.name()}: it is wrapped in auto_functionalized"):
        inlined(torch.export.export(Model(), args).run_decompositions().module(), *args)


def test_an_op_written_in_python_cannot_be_kept(inlined):
    register(op := doubling(), reference=lambda x: x * 2)
    with pytest.raises(ExportError, match=f"{op.name()}: it cannot be kept, because it is defined in Python"):
        inlined(lambda x: op(x), randn(3), keep=[op])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reference": lambda x, by: x * by * 1.001}, ExportError, r"disagree.*result differs at 12 of 12"),
        ({"reference": lambda x: x * 2}, ExportError, "`by` is given"),
        ({"reference": lambda x, by: x[0] * by}, TranslationError, r"returned \[float32\[3\]\], expected"),
        ({"reference": lambda x, by: x.mul_(by)}, TranslationError, "writes an argument in place"),
        ({"reference": lambda x, by: x.nothing}, TranslationError, "raised AttributeError"),
        ({"reference": torch.mul, "checker": lambda x, by: Decline("it is Monday")}, ExportError, "it is Monday"),
        ({"reference": torch.mul, "checker": lambda x, by: x.dtype != thunder.float32}, ExportError, "returned False"),
        ({"reference": torch.mul, "checker": lambda x, by: None}, TranslationError, "returned None"),
    ],
)
def test_a_reference_that_does_not_stand_for_the_call(inlined, options, error, message):
    register(op := define("(Tensor x, float by=2.0) -> Tensor", lambda x, by=2.0: x * by), **options)
    # The model's result would not show a wrong value.
    with pytest.raises(error, match=f"(?s){op.name()}.*{message}"):
        inlined(lambda x: op(x, 3.0) * 0, randn(4, 3))


def test_a_tolerance_admits_a_rougher_reference(inlined):
    register(op := doubling(), reference=lambda x: x * 2.002)
    x = randn(4, 3)
    torch.testing.assert_close(inlined(lambda x: op(x), x, tolerance=1e-2)(x), x * 2.002)


def test_a_reference_that_calls_its_own_op(inlined):
    register(op := doubling(), reference=lambda x: op(x))
    with pytest.raises(ExportError, match=f"{op.name()} is still there"):
        inlined(lambda x: op(x), randn(3))


def test_a_written_argument_that_another_overlaps(inlined):
    op = add_tanh()
    with pytest.raises(ExportError, match=f"{op.name()}.*`total` is written, and shares memory"):
        inlined(lambda out, x: op(out, x[1:], x[:-1]), randn(3), randn(4))


@pytest.mark.parametrize("checker", [lambda x: x.shape[0] <= 16, lambda x: x.numel() <= 16], ids=["shape", "numel"])
def test_a_checker_bounds_a_dynamic_size(inlined, checker):
    register(op := doubling(), checker=checker, reference=lambda x: x * 2)
    model = lambda x: op(x)
    with pytest.raises(ExportError, match=f"(?s){op.name()}.*narrow dynamic_shapes"):
        inlined(model, randn(4), dynamic_shapes=({0: ROWS},))
    assert_same(inlined(model, randn(4), dynamic_shapes=({0: Dim("few", max=16)},)), model, randn(16))


@pytest.mark.parametrize(
    ("package", "message"),
    [
        (None, "AOTInductor cannot compile the model: OSError: no compiler"),
        (lambda x: 1 / 0, "The package fails on the example inputs: ZeroDivisionError"),
        (lambda x: x.add_(1) * 2.01, "The package differs from eager .* result differs at 3 of 3"),
        (lambda x: (x + 1) * 2, r"The package differs from eager .* args\[0\] differs"),
        (lambda x: (x.add_(1) * 2).double(), r"result is float64\[3\], where float32\[3\] is expected"),
    ],
)
def test_a_failure_leaves_an_existing_file_as_it_was(monkeypatch, tmp_path, package, message):
    def compile_package(program, path):
        zipfile.ZipFile(path, "w").close()
        if package is None:
            raise OSError("no compiler")

    monkeypatch.setattr(aoti, "compile_package", compile_package)
    monkeypatch.setattr(aoti, "load_package", lambda path: package)
    (path := tmp_path / "model.pt2").write_text("an older package")
    with pytest.raises(ExportError, match=message):
        export(lambda x: x.add_(1) * 2, (randn(3),), path)
    assert path.read_text() == "an older package"
    assert list(tmp_path.iterdir()) == [path]


def test_a_package_that_forgets_a_buffer_is_caught_by_the_second_call(monkeypatch, tmp_path):
    monkeypatch.setattr(aoti, "compile_package", lambda program, path: zipfile.ZipFile(path, "w").close())
    monkeypatch.setattr(aoti, "load_package", lambda path: torch.clone)
    total = torch.zeros(3, device=DEVICE)
    with pytest.raises(ExportError, match="on the second call, result differs"):
        export(lambda x: total.add_(x) * 1, (randn(3),), tmp_path / "model.pt2")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"path": "model.so"}, "ends in .pt2"),
        ({"path": None}, "ends in .pt2"),
        ({"path": "missing/model.pt2"}, "no folder missing"),
        ({"path": "folder.pt2"}, "is a folder"),
        ({"args": torch.ones(3)}, r"Write \(x,\)"),
        ({"args": ()}, "torch.export cannot trace"),
        ({"model": thunder.jit(nn.ReLU())}, "not jitted"),
        ({"model": "relu"}, "A str cannot be exported"),
        ({"keep": "demo::swiglu"}, r"Write keep=\[op\]"),
        ({"keep": ["demo::swigloo"]}, "Did you mean demo::swiglu"),
        ({"keep": [Cube]}, "Cube cannot be kept"),
        ({"tolerance": -1}, "tolerance=-1"),
        ({"tolerance": True}, "tolerance=True"),
        ({"tolerence": 0.1}, "Did you mean 'tolerance'"),
        ({"dynamic_shapes": True}, "dynamic_shapes=True is of type bool"),
        ({"tolerance": float("nan")}, "tolerance=nan"),
        ({"dynamic_shapes": {"wrong": {0: ROWS}}}, "dynamic_shapes"),
    ],
)
def test_bad_arguments(monkeypatch, tmp_path, change, message):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "folder.pt2").mkdir()
    with pytest.raises(ExportError, match=message):
        export(**{"model": nn.ReLU(), "args": (torch.ones(3),), "path": "model.pt2", **change})
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("got", "expected", "tolerance", "agree"),
    [
        ([2.0, 1.0, 0.00005], [2.0, 1.0, 0.0], None, True),
        (1.00001, 1.0, None, True),
        ([1.0, 2.1, -1e9], [1.0, 2.0, -1e9], None, False),
        ([1.1, -1e9, -1e9], [1.0, -1e9, -1e9], None, False),
        ([torch.nan, torch.inf], [torch.nan, torch.inf], None, True),
        ([1.0, torch.nan], [1.0, 2.0], None, False),
        ([1.0, 1e30], [1.0, torch.inf], None, False),
        ([1e-9], [0.0], None, False),
        ([1.0003] + [1.0] * 99, [1.0] * 100, None, True),
        ([1.0003] * 100, [1.0] * 100, None, False),
        ([1.001] + [1.0] * 9999, [1.0] * 10000, None, False),
        ([-torch.inf], [torch.inf], None, False),
        ([1.0], [torch.nan], None, False),
        ([2**60 + 1], [2**60], None, False),
        ([101, 3], [100, 3], 0.01, True),
        ([1 + 1j], [1 - 1j], None, False),
    ],
)
def test_what_counts_as_agreeing(got, expected, tolerance, agree):
    problem = difference({"y": torch.tensor(got)}, {"y": torch.tensor(expected)}, tolerance, 1e-4)
    assert (problem is None) == agree


@pytest.mark.parametrize(
    "name",
    [
        "torch._C.DisableTorchFunction",
        "torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional",
        "torch._ops.OpOverload.decompose",
        "torch.fx.experimental.sym_node.SymNode.hint",
        "torch._inductor.config.fallback_random",
    ],
)
def test_private_name_exists(name):
    pkgutil.resolve_name(name)


@pytest.mark.parametrize("name", ["_shape", "_numel"])
def test_private_name_exists_on_a_proxy(name):
    assert name in thunder.TensorProxy.__init__.__code__.co_names


def test_private_names_are_spelled_as_expected():
    namespace, name = doubling().name().split("::")
    assert f"{namespace}::{name}" in torch.library._defs
    assert f"{namespace}/{name}/CPU" in torch.library._impls
    assert "scratch_export::swiglu" in torch._library.triton.triton_ops_to_kernels
