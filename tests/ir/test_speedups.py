"""Each rearrangement that is made for speed takes place, and keeps the values."""

import argparse
import dataclasses
from types import SimpleNamespace

import pytest
import thunder
import torch

import thunder_ext
from benchmarks.chains import CHAINS
from benchmarks.run import Workload
from benchmarks.ways import WAYS
from tests.support import DEVICE, assert_like_eager, compiled, define, jit, randn, regions
from thunder_ext import translators
from thunder_ext.ir import program, staging
from thunder_ext.ir.definition import as_written
from thunder_ext.ir.passes import column_sums
from thunder_ext.kernels import making
from thunder_ext.kernels.keeping import kept_bytes
from thunder_ext.kernels.schedules import ColumnSums, Rows
from thunder_ext.ops import layout
from thunder_ext.testing import assert_backward, assert_fused

pytestmark = pytest.mark.nvfuser

SMALL = argparse.Namespace(tokens=32, hidden=256, dtype="float32")
TRAINED = [name for name, chain in CHAINS.items() if chain.trained]


def trained(name):
    workload = Workload(name, True, SMALL, str(DEVICE))
    _, error = workload.checked(jitted := WAYS["fused"](workload.chain, "train"))
    assert error < 1e-5
    assert {(call.fused, call.backward) for call in thunder_ext.explain(jitted).calls} == {(True, "fused")}
    return jitted


def saved_by(jitted):
    trace = thunder.last_traces(jitted)[-1]
    return {proxy.name for proxy in trace.output[1][0]}, trace


@pytest.fixture
def definitions(monkeypatch):
    made, real = [], making.define
    monkeypatch.setattr(making, "define", lambda *args: made.append(real(*args)) or made[-1])
    return made


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.mostly_slow
def test_a_chain_saves_only_its_inputs_and_outputs(name):
    saved, trace = saved_by(trained(name))
    others = saved - {proxy.name for proxy in (*trace.args, *trace.output[0]["flat_output"])}
    # And a cross-entropy a few numbers for each row.
    rows = [(SMALL.tokens // 4,)] * 3 if name == "softcap_xent" else []
    assert [tuple(proxy.shape) for proxy in trace.output[1][0] if proxy.name in others] == rows


def test_a_sum_of_two_whole_tensors_is_saved_and_not_its_terms():
    op = define("(Tensor x) -> Tensor", translators.gelu.reference)
    thunder_ext.register(op, translators.gelu, backward="fused")
    jitted = jit(lambda a, b: op(a + b))
    assert_like_eager(jitted, lambda a, b: translators.gelu.reference(a + b), randn(32, 8, grad=True), randn(32, 8))
    assert len(saved_by(jitted)[0]) == 1


def test_nothing_is_recomputed_from_a_tensor_that_is_written_afterwards():
    op = define("(Tensor x) -> Tensor", translators.gelu.reference)
    thunder_ext.register(op, translators.gelu, backward="fused")

    def model(activate):
        def fn(x, bias):
            y = activate(x + bias)
            x.zero_()
            return y

        return fn

    assert_like_eager(jitted := jit(model(op)), model(translators.gelu.reference), randn(32, 8), randn(8, grad=True))
    assert_backward(jitted, op, "fused")


@pytest.mark.parametrize(("name", "stages"), [("qknorm_rope", 2), ("adaln", 2), ("bias_gelu", 1)])
@pytest.mark.mostly_slow
def test_column_sums_leave_a_kernel_that_they_would_slow(name, stages, definitions):
    trained(name)
    assert [len(definition.stages) for definition in definitions] == [1, stages]


@pytest.mark.parametrize(("limit", "stages"), [(2**20, 2), (0, 1)])
def test_the_backward_of_a_norm_with_long_rows_is_one_stage_only_if_it_is_big(limit, stages, definitions, monkeypatch):
    monkeypatch.setattr(column_sums, "_READ_TWICE", limit)
    monkeypatch.setattr(SMALL, "hidden", 1024)
    trained("add_rms")
    assert [len(definition.stages) for definition in definitions] == [1, stages]


@pytest.mark.parametrize(
    ("name", "short", "expected"),
    [
        ("qknorm_rope", 0, [[(16 * 128, 4)], [(128, 16)]]),
        ("adaln", 8, [[(4 * 192, 8)] * 4, [(192, 4)] * 2]),
        ("adaln", 0, [[(4 * 2 * 192, 4)] * 4, [(4 * 192, 2)] * 2, [(192, 4 * 2)] * 2]),
    ],
)
def test_large_column_sums_are_joined_in_later_stages(name, short, expected, definitions, monkeypatch):
    for constant, value in {"_CHUNKED": 0, "_SHORT_COLUMN": short, "_SHORTEST_CHUNK": 4}.items():
        monkeypatch.setattr(column_sums, constant, value)
    trained(name)
    assert [stage.program.reductions() for stage in definitions[1].stages[1:]] == expected


@pytest.mark.parametrize("shape", [(1, 12, 8), (7, 3, 8), (2, 13, 8), (4, 16, 1, 8)])
def test_column_sums_in_chunks_keep_their_values(shape, monkeypatch):
    for constant, value in {"_CHUNKED": 0, "_SHORT_COLUMN": 0, "_SHORTEST_CHUNK": 2}.items():
        monkeypatch.setattr(column_sums, constant, value)

    def fn(x, y):
        h = x * x.square().sum(-1, keepdim=True).rsqrt()
        each, total = (h * y).sum(1), h.sin().sum((0, 1))
        return h, each, total, each + total, h.amax((0, 1)), h - total

    assert_like_eager(compiled(fn), fn, randn(*shape), randn(*shape))


def test_a_layer_norms_backward_finds_the_variance_once(definitions):
    trained("adaln")
    assert len(definitions[1].stages[0].program.reductions()) == 4


def program_of(name, definitions, mode="forward", hidden=256):
    # With 512 tokens or fewer, the mask is as large as what it masks.
    options = argparse.Namespace(tokens=516 if name == "mask_softmax" else 8, hidden=hidden, dtype="bfloat16")
    workload = Workload(name, mode != "forward", options, str(DEVICE))
    workload.checked(jitted := WAYS["fused"](workload.chain, mode))
    calls = thunder_ext.explain(jitted).calls
    assert {call.fused for call in calls} == {True}
    assert mode == "forward" or {call.backward for call in calls} == {"fused"}
    return definitions[-1].stages[0].program


def untried_for(program, batches):
    """The batches and registers that it gets where nvFuser would give each thread `batches` vectors of 8."""
    parameters = SimpleNamespace(
        batches_per_block_inner_reduction=batches,
        unroll_factor_inner_reduction=8,
        vectorize_inner_reduction=True,
        schedule_3d=False,
        cross_grid_inner_reduction=False,
        project_persistent_buffers=False,
    )
    knobs = Rows(program, parameters).untried()
    return knobs and (knobs["batches"], knobs["registers"])


@pytest.mark.parametrize(
    ("name", "mode", "kept"),
    [
        ("bias_gelu", "forward", 0),
        ("softcap_xent", "forward", 0),
        ("add_rms", "forward", 2),
        ("add_rms_quant", "forward", 2),
        ("silu_mul_quant", "forward", 2),
        ("mask_softmax", "forward", 4),
        ("adaln", "forward", 4),
        ("mask_softmax", "train", 4),
    ],
)
@pytest.mark.mostly_slow
def test_the_bytes_that_a_row_keeps_over_a_reduction(name, mode, kept, definitions):
    assert kept_bytes(program_of(name, definitions, mode).graph) == kept


@pytest.mark.parametrize(
    ("name", "hidden", "given", "expected"),
    [
        ("silu_mul_quant", 1024, 4, (2, 32)),
        ("silu_mul_quant", 7168, 7, (4, 32)),
        ("silu_mul_quant", 16384, 8, None),
        ("add_rms", 7168, 7, (2, 32)),
        ("add_rms_quant", 5120, 4, (2, 32)),
        ("add_rms", 4096, 2, None),
        ("adaln", 8192, 3, None),
        ("adaln", 4096, 1, (2, 255)),
        ("adaln", 1024, 1, (3, 255)),
        ("mask_softmax", 1024, 1, (2, 255)),
        ("mask_softmax", 768, 1, (3, 255)),
        ("mask_softmax", 896, 1, None),
        ("mask_softmax", 2048, 1, None),
    ],
)
@pytest.mark.mostly_slow
def test_the_batches_and_registers_that_replace_nvfusers(name, hidden, given, expected, definitions):
    assert untried_for(program_of(name, definitions, hidden=hidden), given) == expected


@pytest.mark.parametrize(
    ("name", "hidden", "given", "size", "expected"),
    [
        ("mask_softmax", 1280, 1, 2**23, (5, 255)),
        ("add_rms_quant", 640, 1, 2**23, None),
        ("add_rms", 4096, 2, 2**21, (1, 32)),
        ("add_rms", 4096, 2, 2**22, None),
        ("add_rms_quant", 4096, 2, 2**21, None),
        ("add_rms", 1024, 1, 2**22, (2, 255)),
        ("add_rms", 512, 1, 2**22, None),
        ("add_rms", 1024, 1, 2**25, None),
        ("add_rms_quant", 1024, 1, 2**22, (2, 255)),
    ],
)
@pytest.mark.mostly_slow
def test_the_knobs_for_short_rows_and_for_few(name, hidden, given, size, expected, definitions):
    found = program_of(name, definitions, hidden=hidden)
    as_large = SimpleNamespace(graph=found.graph, reductions=found.reductions, in_full=found.in_full, size=size)
    assert untried_for(as_large, given) == expected


def test_a_heads_norm_that_writes_slices_is_indexed_in_32_bits(definitions, monkeypatch):
    monkeypatch.setattr(program, "LARGE", 0)
    found = program_of("qknorm_rope", definitions)
    assert untried_for(found, 1) == (1, 255)
    far_apart = dataclasses.replace(found.inputs[0], strides=(2**30, *found.inputs[0].strides[1:]))
    for inputs, is_narrowed in [(found.inputs, True), ([far_apart, *found.inputs[1:]], False)]:
        p = SimpleNamespace(unroll_factor_inner_reduction=8, lparams=SimpleNamespace(), cparams=SimpleNamespace())
        knobs = {"batches": 1, "hoist": 1, "recompute": 0, "registers": 255, "block": 128}
        Rows(dataclasses.replace(found, inputs=inputs), p).turn(knobs)
        assert hasattr(p.cparams, "index_type") == is_narrowed


@pytest.mark.parametrize(
    ("columns", "length", "also_a_gradient", "blocks_per_sm"),
    [(2**13, 128, False, 0), (2**15, 4096, False, 0), (2**13, 4096, False, 4), (2**15, 4096, True, 4)],
)
def test_blocks_join_their_sums_unless_many_columns_are_only_summed(columns, length, also_a_gradient, blocks_per_sm):
    sums, full = SimpleNamespace(numel=columns), SimpleNamespace(numel=columns * length)
    graph = SimpleNamespace(outputs=[sums, full][: 1 + also_a_gradient], writes=[])
    found = SimpleNamespace(graph=graph, reductions=lambda: [(columns, length)], in_full=lambda: [full, full])
    p = SimpleNamespace(
        multiple_reds_per_blk=True,
        split_grid_dim_iter_dom_outer=False,
        vectorize_iter_dom=True,
        cross_grid_inner_reduction=True,
    )
    assert ColumnSums(found, p).untried()["blocks_per_sm"] == blocks_per_sm


@pytest.mark.parametrize(("vectors", "expected"), [(2, (2, 32)), (3, None)])
def test_registers_are_not_cut_for_a_norm_with_many_operands(vectors, expected, definitions):
    op = define("(Tensor x, Tensor weight) -> Tensor", translators.rms_norm.reference)
    thunder_ext.register(op, translators.rms_norm)

    def fn(x, weight, shifts):
        x = op(x, weight)
        for shift in shifts:
            x = x + shift
        return x

    x, weight, *shifts = (randn(*shape, dtype=torch.bfloat16) for shape in [(4, 8192), *[(8192,)] * (1 + vectors)])
    (jitted := jit(fn))(x, weight, shifts)
    assert_fused(jitted, op)
    assert untried_for(definitions[-1].stages[0].program, 4) == expected


@pytest.mark.parametrize(("cap", "passes"), [(30.0, 1), (-30.0, 1), (50.0, 2), (None, 2)])
def test_cross_entropy_skips_the_maximum_only_if_the_logits_cannot_overflow(cap, passes, definitions):
    op = define(
        "(Tensor logits, Tensor target) -> Tensor", lambda *a: translators.cross_entropy.reference(*a, -100, "none")
    )
    thunder_ext.register(op, translators.cross_entropy.fix(reduction="none"))
    fn = lambda x, target: op(x if cap is None else (x / cap).tanh() * cap, target)
    # Each row is as far from its target, or as near, as the cap allows.
    x = torch.cat([randn(3, 999), randn(4, 999).sign() * 1e4])
    target = torch.cat([x[:2].argmax(-1), torch.tensor([-100], device=DEVICE), x[3:5].argmin(-1), x[5:].argmax(-1)])
    assert_like_eager(jitted := jit(fn), fn, x, target)
    assert_fused(jitted, op)
    assert 1 + definitions[-1].stages[0].program.graph.uses(["max"]) == passes


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.slow
def test_a_long_region_is_cut_into_equal_parts(grad, definitions):
    norm = define("(Tensor x, Tensor weight) -> Tensor", translators.rms_norm.reference)
    activate = define("(Tensor x) -> Tensor", translators.gelu.reference)
    thunder_ext.register(norm, translators.rms_norm, backward="fused")
    thunder_ext.register(activate, translators.gelu, backward="fused")

    def model(norm, activate):
        def fn(x, weight):
            for _ in range(12):
                x = x + activate(norm(x, weight)) * 0.1
            return x

        return fn

    plain = model(translators.rms_norm.reference, translators.gelu.reference)
    assert_like_eager(jitted := jit(model(norm, activate)), plain, randn(4, 16, grad=grad), randn(16))
    assert_fused(jitted, norm)
    assert len(regions(jitted)) == 6
    assert "its length" in thunder_ext.explain(jitted).regions[0].ended_by
    assert len({definition.stages[0].program.fingerprint for definition in definitions[:6]}) <= 3
    assert (len(thunder_ext.explain(jitted).backward_regions) > 1) == grad


def test_a_long_backward_whose_values_thunder_renames_after_fusion():
    def model(gate):
        def fn(x, g):
            kept = x
            for layer in range(12):
                x = gate(x, g) + kept
                kept = x.detach() if layer == 9 else kept
                g = g - g.mean(-1, keepdim=True) + x * 0.01
            return x, g

        return fn

    plain = lambda x, g: x * g.sigmoid()
    thunder_ext.register(op := define("(Tensor x, Tensor g) -> Tensor", plain), reference=plain, backward="fused")
    assert_like_eager(jitted := jit(model(op)), model(plain), randn(4, 8, grad=True), randn(4, 8, grad=True))
    assert any("_" in region.name for region in thunder_ext.explain(jitted).backward_regions)


@pytest.mark.parametrize(("name", "slices"), [("qknorm_rope", [[2], [2, 2]]), ("lltm_cell", [[0], [6]])])
def test_a_dimension_that_chooses_between_formulas_is_written_out(name, slices, definitions, monkeypatch):
    monkeypatch.setattr(program, "LARGE", 0)
    trained(name)
    assert [[len(stage.program.graph.writes) for stage in made.stages] for made in definitions] == slices
    assert not any(stage.program.graph.uses(["iota"]) for made in definitions for stage in made.stages)


@pytest.mark.parametrize(
    ("shape", "options", "slices"),
    [
        ((5, 3, 16), {}, 2),
        ((1, 1, 16), {}, 2),
        ((2, 1, 5, 3, 8), {}, 2),
        # These halves are not aligned, these pairs are neighbours, and this rope ends in a `cat`.
        ((5, 3, 12), {}, 0),
        ((5, 3, 16), {"interleaved": True}, 0),
        ((5, 3, 24), {"rotary_dim": 16}, 0),
    ],
)
def test_rope_in_slices(shape, options, slices, definitions, monkeypatch):
    monkeypatch.setattr(program, "LARGE", 0)
    op = define("(Tensor x, Tensor cos, Tensor sin) -> Tensor", lambda *a: translators.rope.reference(*a, **options))
    thunder_ext.register(op, translators.rope.fix(**options))
    fn = lambda x, cos, sin: (op(x * 2, cos, sin), x.sum(-1))
    angles = randn(2, *shape[:-2], 1, options.get("rotary_dim", shape[-1]))
    assert_like_eager(jitted := jit(fn), fn, randn(*shape), *angles)
    assert_fused(jitted, op)
    assert len(definitions[0].stages[0].program.graph.writes) == slices


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("halves", "slices"),
    [
        (lambda a, b, c, s: [a * c - b * s, b * c + a * s], 2),
        (lambda a, b, c, s: [a * c + b * s, b * c - a * s], 2),
        (lambda a, b, c, s: [a * c - b * s, b * s + a * c], 2),
        (lambda a, b, c, s: [a * c + b * -s, b * s.sin() + a * c], 2),
        (lambda a, b, c, s: [a * 2 - b * s, b * 3 + a * s], 0),
        (lambda a, b, c, s: [a * c - b * s, a * c + b * s], 0),
    ],
)
def test_a_rope_that_is_written_half_by_half(halves, slices, dtype, definitions, monkeypatch):
    monkeypatch.setattr(program, "LARGE", 0)
    monkeypatch.setattr(staging, "LARGE", 0)
    rotate = lambda x, cos, sin: torch.cat(halves(*x.chunk(2, -1), cos, sin), -1)
    op = define("(Tensor x, Tensor cos, Tensor sin) -> Tensor", rotate)
    thunder_ext.register(op, reference=rotate)
    fn = lambda x, cos, sin: op(x / x.abs().sum(-1, keepdim=True), cos, sin)
    assert_like_eager(jitted := jit(fn), fn, randn(5, 3, 32, dtype=dtype), *randn(2, 5, 1, 16, dtype=dtype))
    assert_fused(jitted, op)
    assert len(definitions[0].stages[0].program.graph.writes) == slices


@pytest.mark.parametrize(("tokens", "has_tables"), [(1500, True), (15, False)])
def test_angles_that_are_mixed_from_three_tables_are_computed_once(tokens, has_tables, definitions):
    def fn(x, angles):
        cos, sin = (angles[0, :, n] + angles[1, :, n] + angles[2, :, n] for n in (slice(48), slice(48, 96)))
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos[:, None] - b * sin[:, None], b * cos[:, None] + a * sin[:, None]], -1)

    assert_like_eager(compiled(fn), fn, randn(tokens, 6, 96), randn(3, tokens, 96))
    first = definitions[0].stages[0].program.graph
    assert ([value.shape for value in first.outputs] == [(tokens, 48)] * 2) == has_tables


def test_such_a_rope_at_sizes_that_vary():
    def fn(x, cos, sin):
        a, b = (x / x.abs().sum(-1, keepdim=True)).chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    ours = compiled(fn)
    for rows in (5, 6, 11):
        assert_like_eager(ours, fn, randn(rows, 3, 32, grad=True), randn(rows, 1, 16), randn(rows, 1, 16))


def test_a_region_that_returns_an_input_or_a_value_twice_is_left_to_nvfusers_own_schedule(definitions):
    op = define("(Tensor x) -> Tensor", torch.neg, backward=lambda ctx, grad: -grad)
    thunder_ext.register(op, reference=lambda x: -x)
    fn = lambda x, bias: op(x + bias)
    args = randn(8, 4, dtype=torch.bfloat16, grad=True), randn(4, dtype=torch.bfloat16, grad=True)
    assert_like_eager(jitted := jit(fn), fn, *args)
    assert_fused(jitted, op)
    forward, backward = (made.stages[0].program for made in definitions)
    # The gradient of `x` is the region's input, which needs no kernel.
    assert backward.graph.inputs[0] not in backward.graph.outputs
    backward = dataclasses.replace(backward, graph=dataclasses.replace(backward.graph, outputs=backward.graph.inputs))
    twice = dataclasses.replace(forward, graph=dataclasses.replace(forward.graph, outputs=forward.graph.outputs * 2))
    assert [each.can_be_whole for each in (forward, backward, twice)] == [True, False, False]


@pytest.mark.parametrize("kind", ["in place", "random"])
def test_a_reduction_of_a_slice_shares_no_kernel_with_a_longer_one(kind, definitions):
    op = define("(Tensor x) -> Tensor", translators.rms_norm.reference)
    thunder_ext.register(op, translators.rms_norm)

    def fn(x, y):
        whole, half = op(x), op(x[:, :2])
        return half, y.add_(whole) if kind == "in place" else whole + (torch.nn.functional.dropout(y, 0.5) > 200)

    assert_like_eager(jitted := jit(fn), fn, randn(4, 4), randn(4, 4))
    assert_fused(jitted, op)
    # A write in place goes through `define` only if it cannot be scheduled whole.
    (made,) = definitions
    with made.stages[0].program.defined_again(automatic=True) as fd:
        graph = fd.ops.graph
    assert graph.uses(["slice"]) == graph.uses(["segment_set"]) == (kind == "random")


@pytest.mark.parametrize("movable", [True, False])
def test_a_transpose_after_a_norm_moves_to_the_inputs_or_ends_the_kernel(movable, definitions):
    norm = define("(Tensor x) -> Tensor", translators.rms_norm.reference)
    rotate = define("(Tensor x, Tensor cos, Tensor sin) -> Tensor", translators.rope.reference)
    thunder_ext.register(norm, translators.rms_norm)
    thunder_ext.register(rotate, translators.rope)

    def fn(q, k, angles):
        cos, sin = angles.cos(), angles.sin()
        return [rotate(norm(x if movable else torch.cat([x, x.sin()])).transpose(1, 2), cos, sin) for x in (q, k)]

    assert_like_eager(jitted := jit(fn), fn, randn(2, 16, 16, 16), randn(2, 16, 2, 16), randn(1, 1, 16, 16))
    assert_fused(jitted, norm)
    assert_fused(jitted, rotate)
    with definitions[0].stages[0].program.defined_again(automatic=True) as fd:
        permutes = [node for node in fd.ops.graph.needed() if node.op == "permute"]
    assert bool(permutes) != movable
    assert all(node.operands[0].node.op == "segment_set" for node in permutes)


@pytest.mark.parametrize("heads", [2, 4, 16])
def test_a_broadcast_tensor_beside_a_transposed_norm_is_written_whole(heads):
    def fn(q, k, angles):
        cos = angles.cos()
        return *((x * (x.square().mean(-1, True) + 1e-6).rsqrt()).transpose(1, 2) * cos for x in (q, k)), cos

    jitted = jit(fn, executors=thunder_ext.Plugin().executors())
    assert_like_eager(jitted, fn, randn(2, 16, heads, 16), randn(2, 16, 2, 16), randn(1, 1, 16, 16))
    assert len(regions(jitted)) == 1


@pytest.mark.parametrize(
    ("view", "shape", "is_wide"),
    [
        (lambda x: x.unsqueeze(1).expand(-1, 3, -1, -1), (12, 6, 32), True),
        (lambda x: x.transpose(0, 1), (6, 128), True),
        (lambda x: x[..., 16:], (4, 96), True),
        (lambda x: x[..., 1:17], (4, 96), False),
        (lambda x: x[..., :3], (4, 18), False),
        (lambda x: x[..., ::2], (384,), False),
        (lambda x: x.transpose(0, 1), (6, 4, 2, 16), False),
    ],
)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_a_reshape_that_copies_keeps_every_bit(view, shape, is_wide, dtype, monkeypatch):
    monkeypatch.setattr(layout, "_WORTH_WIDENING", 0)
    bits = torch.randint(256, (4, 6, 32 * dtype.itemsize), dtype=torch.uint8, device=DEVICE)
    # As wider floats, these are NaNs of many kinds.
    bits[..., 6::8], bits[..., 7::8] = 0xF1, 0x7F
    x = view(bits.view(dtype))
    got, expected = layout.reshaped(x, shape), x.reshape(shape)
    assert layout._is_copied_wide(layout.Layout.of(x), shape) == is_wide
    assert (got.shape, got.stride(), got.dtype) == (expected.shape, expected.stride(), dtype)
    assert torch.equal(got.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    ("count", "width", "dtype"), [(2, 16, torch.bfloat16), (3, 5, torch.float32), (4, 8, torch.float32)]
)
def test_a_cat_of_computed_parts_shares_a_kernel_with_its_column_sums(
    count, width, dtype, is_large, definitions, monkeypatch
):
    if is_large:
        monkeypatch.setattr(program, "LARGE", 0)
        monkeypatch.setattr(staging, "LARGE", 0)

    def fn(x, y):
        joined = torch.cat([x.sin(), -(x * y), y.cos(), x - y][:count], -1)
        return joined, joined.float().sum((0, 1))

    assert_like_eager(compiled(fn), fn, randn(2, 3, width, dtype=dtype), randn(2, 3, width, dtype=dtype))
    ((stage,),) = [definition.stages for definition in definitions]
    assert not stage.program.graph.uses(["cat"])


def test_outputs_taken_apart_are_the_same(monkeypatch):
    monkeypatch.setattr(making, "define", lambda body, args, *rest: as_written(body, args).apart())
    op = define("(Tensor x) -> Tensor", torch.sin)
    thunder_ext.register(op, reference=lambda x: x.sin())
    fn = lambda x, y: (op(x[:, :2]) + 1, y * 2, op(x).sum(0))
    assert_like_eager(jitted := jit(fn), fn, randn(3, 4), randn(5))
    assert_fused(jitted, op)


def test_the_benchmark_refuses_a_wrong_result():
    workload = Workload("bias_gelu", True, SMALL, str(DEVICE))
    with pytest.raises(ValueError, match="relative error"):
        workload.checked(lambda x, bias: torch.nn.functional.gelu(x + bias.detach() + 0 * bias))
