"""Faults of Thunder and nvFuser that thunder_ext works around, shown with no registered op.

A failure here is good news: the fault is gone, and the code named in the test's docstring may go too.
"""

import pytest
import thunder
import torch
from thunder.torch import custom_op
from thunder.transforms.cudagraph import CUDAGraphTransform
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support import define, jit, randn, unique_name
from thunder_ext.upstream import liger, nvfuser, scheduling


@pytest.mark.nvfuser
def test_a_read_is_moved_after_a_write():
    """partition/barriers.py"""

    def fn(r, x):
        earlier = r.sin()
        r.add_(x)
        return earlier * r

    r, x = randn(8, 8), randn(8, 8)
    torch.testing.assert_close(jit(fn)(r.clone(), x), (r + x).sin() * (r + x))


@pytest.mark.nvfuser
def test_merging_equal_lines_loses_a_value():
    """upstream/merging.py"""

    def fn(w):
        first = w.neg()
        x = (w.sin() + first) @ w
        second = w.neg()
        x = (x.sin() * first + second) @ w
        third = w.neg()
        return x.sin() + second + third, third

    with pytest.raises((KeyError, UnboundLocalError)):
        jit(fn)(randn(4, 4))


@pytest.mark.gpu
def test_nvfuser_writes_a_strided_destination_as_if_it_were_contiguous():
    """The contiguity checks in planning/writes.py and runtime/region.py"""

    def fn(view):
        view.copy_(view * (view * view).mean(-1, keepdim=True).rsqrt())
        return view.sum()

    expected = randn(64, 96)
    got = expected.clone()
    fn(expected[:, 32:64]), thunder.jit(fn)(got[:, 32:64])
    assert not torch.allclose(got, expected, atol=1e-3)


def test_arguments_in_one_storage_are_taken_for_one_tensor():
    """planning/memory.py, and starting from the trace before Thunder's alias updates"""

    def fn(x, y):
        x.add_(y)

    base = torch.tensor([1.0, 10.0])
    thunder.jit(fn)(base[:1], base[1:])
    assert base.tolist() == [2.0, 10.0]


@pytest.mark.parametrize(
    ("fn", "first", "second"),
    [
        (lambda x, w: x + 1 if w is None else x + 2, None, torch.ones(1)),
        (lambda x, ws: x + len(ws), [], [None]),
        (lambda x, dtype: x.to(dtype) + 1, torch.float16, torch.float64),
    ],
    ids=["None", "length", "dtype"],
)
def test_a_trace_is_reused_for_another_argument(fn, first, second):
    """frontends/jit/guards.py"""
    jitted, x = thunder.jit(fn), torch.zeros(1)
    jitted(x, first)
    torch.testing.assert_close(jitted(x, second), fn(x, first))


def test_a_dtype_never_equals_torchs():
    """lowering/mirror.py, and the lookaside for `dtype` in upstream/repairs.py"""
    assert thunder.jit(lambda x: x.dtype == torch.float32)(torch.ones(1)) is False


@pytest.fixture
def hooked():
    """Registers ops through Thunder's own private hook."""
    made = []

    def make(kernel, name=None):
        op = torch.library.custom_op(name or unique_name(), kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
        op.register_fake(lambda x: torch.empty_like(x))
        made.append(op)
        return op, op._opoverload.overloadpacket

    yield make
    for op in made:
        custom_op._deregister_custom_op(op)


def test_a_missing_backward_drops_the_gradient(hooked):
    """Refused in gradients/base.py"""
    op, packet = hooked(lambda x: x * 5)
    custom_op._register_custom_op(op)
    x = torch.ones(1, requires_grad=True)
    thunder.jit(lambda x: packet(x) + x)(x).backward()
    assert x.grad.item() == 1


def test_autocast_rules_are_ignored(hooked):
    """The casts in planning/tracing.py"""
    op, packet = hooked(lambda x: x * 5)
    op.register_autocast("cpu", torch.bfloat16)
    custom_op._register_custom_op(op)
    with torch.autocast("cpu"):
        assert thunder.jit(lambda x: packet(x))(torch.ones(1)).dtype == torch.float32


def test_names_that_print_alike_share_a_kernel(hooked):
    """The one function behind every name in upstream/steps.py"""
    (one, first), (two, second) = hooked(lambda x: x + 1, "alike_a::b"), hooked(lambda x: x + 2, "alike::a_b")
    custom_op._register_custom_op(one), custom_op._register_custom_op(two)
    assert torch.equal(*thunder.jit(lambda x: (first(x), second(x)))(torch.zeros(1)))


def test_a_line_that_feeds_no_output_moves_into_the_backward():
    """keep_in_forward in upstream/steps.py"""
    log, executor = [], thunder.extend.OperatorExecutor("effects")
    tags = thunder.core.prims.OpTags
    note = executor.register_operator(
        "note", meta=lambda x: None, fn=log.append, tags=(tags.DONT_DCE, tags.TORCH_COMPILE_COMPLIANT_CUSTOM_OP)
    )
    result = thunder.jit(lambda x: (note(x), x * 2)[1], executors=[executor])(torch.ones(1, requires_grad=True))
    assert log == []
    result.backward()
    assert len(log) == 1


def test_a_backward_with_nothing_to_do_fails_an_assertion():
    """`_release` in planning/pipeline.py"""

    def fn(x, weight):
        unused = weight * 2
        with torch.no_grad():
            unused.copy_(x)
        return x + 0

    result = thunder.jit(fn)(torch.ones(2), torch.ones(2, requires_grad=True))
    with pytest.raises(AssertionError):
        result.sum().backward()


@pytest.mark.nvfuser
def test_nvfuser_fails_on_slices_of_length_one_that_are_broadcast():
    """`Slice.is_thin` in ir/terms.py"""
    with nvfuser.defining() as fd:
        h = fd.ops.tanh(fd.define_tensor([4, 48], contiguity=True))
        for _ in range(2):
            h = fd.ops.add(fd.ops.expand(fd.ops.slice(h, [0, 0], [4, 1]), [4, 48]), h)
        fd.add_output(h)
        with pytest.raises(RuntimeError, match="No potential concrete_id"):
            scheduling.heuristics(fd, [torch.empty(4, 48, device="meta")], ["pointwise"])


def test_a_string_in_a_list_loses_its_escapes():
    """The printer in upstream/steps.py"""
    assert eval(thunder.core.codeutils.prettyprint(["a\nb"])) != ["a\nb"]


def test_autocast_outlives_its_call():
    """autocast_dtypes in upstream/compilation.py, and `apply` in upstream/repairs.py"""
    jitted = thunder.jit(lambda x: x + 1)
    with torch.autocast("cpu"):
        jitted(torch.ones(1))
    assert not thunder.compile_data(jitted).autocast_stack.is_empty()


@pytest.mark.gpu
def test_nvfuser_returns_a_clone_as_a_view():
    """_must_differ in runtime/region.py, and _shared in lowering/lowering.py"""
    x = randn(8, 8)
    assert thunder.jit(lambda x: (x.clone(), x + 1))(x)[0].data_ptr() == x.data_ptr()


@pytest.mark.nvfuser
@pytest.mark.parametrize(
    ("dtype", "printed"), [(torch.int8, "int8_t"), (torch.uint8, "uint8_t"), (torch.int16, "int16_t")]
)
def test_nvfusers_narrow_integers_have_no_python_names(dtype, printed):
    """_UNNAMED_TYPES in upstream/nvfuser.py"""
    number = nvfuser.lcdtype_to_nvdtype(dtype)
    assert number not in nvfuser.api().DataType.__members__.values()
    with nvfuser.defining() as fd:
        assert f"_{printed}[" in str(fd.define_tensor([2], dtype=number))


@pytest.mark.gpu
def test_the_magnitude_of_zero_is_negative():
    """magnitude in upstream/nvfuser.py"""
    assert thunder.jit(lambda x: x.abs() * 2)(torch.zeros_like(randn(8))).signbit().all()


@pytest.mark.gpu
def test_a_division_is_a_product_with_the_reciprocal():
    """_divides_float_tensors in upstream/nvfuser.py"""
    x = torch.full_like(randn(8), 41.0)
    assert thunder.jit(lambda x, y: (x / y).floor())(x, x.clone()).tolist() == [0.0] * 8


@pytest.mark.nvfuser
def test_nvfuser_cannot_write_a_value_that_repeats():
    """`NotWritable` in ir/graph.py"""
    with nvfuser.defining() as fd:
        row, destination = fd.define_tensor([1, 8], [None, True]), fd.define_tensor([4, 8], [True, True])
        with pytest.raises(RuntimeError, match="self replay"):
            fd.add_output(fd.ops.sin(fd.ops.broadcast_in_dim(row, [4, 8], [0, 1])), alias_input=destination)


def test_an_empty_vector_cannot_be_concatenated():
    """_cat in lowering/builtins.py"""
    with pytest.raises(Exception, match="dim"):
        thunder.jit(lambda empty, x: torch.cat([empty, x], -2))(torch.ones(0), torch.ones(2, 3))


def test_attention_does_not_know_enable_gqa():
    """_attention in upstream/repairs.py"""
    with pytest.raises(TypeError, match="enable_gqa"):
        thunder.jit(lambda q: functional.scaled_dot_product_attention(q, q, q, enable_gqa=True))(torch.ones(1, 2, 2, 2))


def test_a_query_that_sees_no_key_gets_nan_on_a_cpu():
    """_attention in upstream/repairs.py"""
    attend = lambda q, mask: functional.scaled_dot_product_attention(q, q, q, attn_mask=mask)
    q, mask = torch.ones(1, 1, 2, 2, requires_grad=True), torch.tensor([[False, False], [True, True]])
    assert thunder.jit(attend)(q, mask).isnan().any()
    assert not attend(q, mask).isnan().any()


def test_an_attribute_that_is_set_through_super_keeps_its_old_value():
    """_set_attribute in upstream/repairs.py"""

    class Box:
        def put(self, value):
            super().__setattr__("value", value)

    def fn(x):
        box = Box()
        box.value = x
        box.put(x * 2)
        return box.value

    assert thunder.jit(fn)(torch.ones(1)).item() == 1


def test_only_the_first_attribute_that_is_set_is_kept():
    """_set_attribute in upstream/repairs.py"""

    class Box:
        def __init__(self):
            self.first = self.second = torch.zeros(1)

    def fn(box, x):
        box.first, box.second = x + 1, x + 2

    thunder.jit(fn)(box := Box(), torch.zeros(1))
    assert (box.first.item(), box.second.item()) == (1, 0)


def test_a_jitted_module_keeps_the_parameters_that_it_had():
    """_Module in upstream/jitted.py"""
    jitted = thunder.jit(model := torch.nn.Linear(1, 1))
    before = jitted(torch.ones(1))
    model.bias = torch.nn.Parameter(model.bias + 1)
    assert torch.equal(jitted(torch.ones(1)), before)


def test_dynamo_is_told_to_skip_ligers_dispatcher():
    """_call_skipped in upstream/functions.py"""
    pytest.importorskip(liger.DISPATCH)
    assert liger.dispatcher()._torchdynamo_disable


@pytest.mark.gpu
def test_nvfuser_miscounts_the_sum_of_a_slice_beside_a_longer_sum():
    """`_apart` and `can_be_whole` in ir/program.py"""
    x = randn(4, 4).abs() + 1
    with nvfuser.defining() as fd:
        whole = fd.from_pytorch(x, static_sizes=True)
        for part in (whole, fd.ops.slice(whole, [0, 0], [4, 2])):
            fd.add_output(fd.ops.mul(part, fd.ops.broadcast(fd.ops.sum(fd.ops.mul(part, part), [1]), [False, True])))
    assert not torch.allclose(fd.execute([x])[1], x[:, :2] * x[:, :2].square().sum(1, keepdim=True))


@pytest.mark.gpu
def test_a_kernel_scheduled_whole_leaves_unwritten_an_output_that_is_an_input():
    """`can_be_whole` in ir/program.py"""
    x = randn(64, 64)
    with nvfuser.defining() as fd:
        given = fd.from_pytorch(x, static_sizes=True)
        fd.add_output(fd.ops.sum(given, [0]))
        fd.add_output(given)
        run = scheduling.compile_scheduled(fd, [x], scheduling.heuristics(fd, [x], ["reduction"])[1])
    total, same = run([x.add_(7)])
    torch.testing.assert_close(total, x.sum(0))
    assert not torch.equal(same, x)


@pytest.mark.gpu
def test_nvfuser_leaves_part_of_a_broadcast_tensor_unwritten_after_a_transpose():
    """ir/passes/ordering.py, and `_apart` in ir/program.py"""

    def fn(x, angles):
        cos = angles.cos()
        return (x * (x.square().mean(-1, True) + 1e-6).rsqrt()).transpose(1, 2) * cos, cos

    x, angles = randn(2, 16, 2, 16), randn(1, 1, 16, 16) + 0.123
    assert not torch.allclose(thunder.jit(fn)(x, angles)[1], angles.cos(), atol=1e-4)


@pytest.mark.gpu
def test_nvfuser_repeats_the_whole_in_the_place_of_each_row():
    """ir/repeats.py"""
    x = randn(4, 4)
    with nvfuser.defining() as fd:
        twice = fd.ops.broadcast_in_dim(fd.from_pytorch(x, static_sizes=True), [4, 2, 4], [0, 2])
        fd.add_output(fd.ops.sin(fd.ops.reshape(twice, [8, 4])))
    torch.testing.assert_close(fd.execute([x])[0], x.repeat(2, 1).sin())


@pytest.mark.gpu
def test_a_cuda_graph_loses_a_write_to_an_argument():
    """runtime/cuda_graphs.py, in the place of Thunder's transform"""
    x = randn(4, 4)
    before = x.clone()
    thunder.jit(lambda x: x.add_(1) @ x, transforms=[CUDAGraphTransform()])(x)
    assert torch.equal(x, before)


def test_a_relu_turns_nan_into_zero():
    """_relu in lowering/builtins.py"""
    assert thunder.jit(torch.relu)(torch.tensor([torch.nan], requires_grad=True)).item() == 0


def test_dynamo_takes_a_fake_kernels_float_for_the_real_one():
    """upstream/op_calls.py"""
    op = define("(Tensor x) -> (Tensor, float)", lambda x: (-x, 5.0), fake=lambda x: (-x, 0.0))
    assert torch.compile(lambda x: op(x)[1], backend="eager")(torch.ones(1)) == 0


def test_a_checkpoint_that_dynamo_cannot_trace_runs_eagerly():
    """upstream/checkpoints.py"""
    graphs = []

    def inner(x):
        torch._dynamo.graph_break()
        return x.sin()

    fn = lambda x: checkpoint(inner, x, use_reentrant=False)
    torch.compile(fn, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1, requires_grad=True))
    assert graphs == []


@pytest.mark.nvfuser
def test_a_maximum_is_rounded_and_its_operand_is_not():
    """`EXTREMES` in lowering/rounding.py"""

    def fn(x):
        scaled = x * 0.37
        return scaled - scaled.amax(-1, True)

    x = randn(64, 8, dtype=torch.bfloat16)
    assert fn(x).amax(-1).eq(0).all() and not jit(fn)(x).amax(-1).eq(0).all()
