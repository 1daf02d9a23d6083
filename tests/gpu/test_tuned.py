"""Schedules and tuning on real nvFuser. No test here depends on which candidate is the fastest."""

import argparse
import math

import pytest
import thunder
import torch

import thunder_ext
from benchmarks.run import Workload
from benchmarks.ways import WAYS
from tests.planning import test_mutation
from tests.support import assert_like_eager, define, launches, randn
from thunder_ext.ir.program import LARGE
from thunder_ext.kernels import choices, confirming, timing, tuning
from thunder_ext.kernels.schedules import Rows
from thunder_ext.runtime.region import region_of
from thunder_ext.testing import assert_not_fused
from thunder_ext.upstream import scheduling

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("THUNDER_EXT_CACHE", str(tmp_path))


def under(fn, **settings):
    return thunder.jit(fn, executors=thunder_ext.Plugin(**settings).executors())


def choices_of(jitted):
    return [region.choice for region in thunder_ext.explain(jitted).regions]


def sine():
    op = define("(Tensor x) -> Tensor", torch.sin)
    thunder_ext.register(op, reference=lambda x: x.sin())
    return op, lambda x: op(x + 1).relu()


def test_a_choice_is_shown_kept_and_made_anew_when_its_file_is_spoilt(monkeypatch, capfd):
    timed = []
    real = timing.Stopwatch.microseconds
    monkeypatch.setattr(timing.Stopwatch, "microseconds", lambda *args: timed.append(1) or real(*args))
    (op, fn), x = sine(), randn(256, 512)
    assert_like_eager(first := under(fn, tune=True), fn, x)
    (choice,) = choices_of(first)
    assert len(timed) > 3
    assert "µs" in choice
    assert f"Tuned {op.name()}" in capfd.readouterr().err
    timed.clear()
    assert_like_eager(second := under(fn, tune=True), fn, x)
    assert (choices_of(second), timed) == ([choice], [])
    (path,) = choices.directory().glob("*.json")
    path.write_text("{")
    assert_like_eager(under(fn, tune=True), fn, x)
    assert timed


def test_tuning_writes_in_place_once_and_leaves_the_random_state():
    op, fn = test_mutation.add_norm_, test_mutation.on_inputs
    thunder_ext.register(op, reference=test_mutation.REFERENCES[op])
    jitted, args = under(fn, tune=True), (randn(200, 512), randn(200, 512), randn(512))
    assert_like_eager(jitted, fn, *args)
    # The comparison seeds both runs with 1.
    assert torch.equal(torch.cuda.get_rng_state(), torch.Generator("cuda").manual_seed(1).get_state())
    assert all("µs" in choice for choice in choices_of(jitted))


def test_the_original_wins_if_it_is_faster(monkeypatch):
    op = define("(Tensor x) -> Tensor", torch.sin)
    thunder_ext.register(op, reference=lambda x: x.sin())

    def favour_the_original(self, call):
        launches(op)
        call()
        return 1.0 if launches(op) else 100.0

    monkeypatch.setattr(timing.Stopwatch, "microseconds", favour_the_original)
    monkeypatch.setattr(tuning, "whole_schedule", lambda *args: None)
    jitted, x = under(lambda x: op(x + 1), tune=True), randn(64)
    torch.testing.assert_close(jitted(x), (x + 1).sin())
    assert_not_fused(jitted, op, "tuning found it faster unfused")


def test_a_region_that_draws_random_numbers_is_not_tuned():
    op, _ = sine()
    fn = lambda x: torch.nn.functional.dropout(op(x), 0.5)
    results = []
    for tune in (False, True):
        torch.manual_seed(3)
        results.append((jitted := under(fn, tune=tune))(torch.ones(999, device="cuda")))
    assert torch.equal(*results)
    assert "not tuned" in choices_of(jitted)[-1]


@pytest.mark.parametrize("in_place", [False, True])
def test_math_is_approximate_only_when_asked(in_place):
    """A write in place is scheduled whole, where the option reaches nvFuser by another road."""
    op = define("(Tensor(a!) x) -> ()", lambda x: (x.sin_(), None)[1])
    thunder_ext.register(op, reference=lambda x: x.sin())
    fn = lambda x: (op(x := x if in_place else x.clone()), x + 0)[1]
    x = randn(4096) * 1000
    errors = [(under(fn, fast_math=fast)(x.clone()) - x.double().sin()).abs().max() for fast in (False, True, False)]
    assert max(errors[0], errors[2]) < 1e-6 < errors[1] < 1e-2


def test_nvfusers_options_can_be_set_around_a_function():
    assert scheduling.with_options(["fast_math"], [], lambda: 7) == 7
    with pytest.raises(ZeroDivisionError):
        scheduling.with_options(["fast_math"], [], lambda: 1 / 0)


def test_equal_layers_compile_once():
    op, _ = sine()

    def fn(x, weight):
        for _ in range(4):
            x = op(x @ weight).relu()
        return x

    assert_like_eager(jitted := thunder.jit(fn), fn, randn(8, 8), randn(8, 8) / 4)
    regions = [*filter(None, map(region_of, thunder.last_traces(jitted)[-1].bound_symbols))]
    assert (len(regions), len({id(region.last_used) for region in regions})) == (4, 1)


@pytest.mark.parametrize("name", ["adaln", "qknorm_rope", "lltm_cell"])
def test_the_untried_schedules_are_right_at_uneven_sizes(name):
    workload = Workload(name, True, argparse.Namespace(tokens=4 * 1031, hidden=2880 + 32, dtype="float16"))
    assert max(math.prod(tensor.shape) for tensor in workload.inputs) >= LARGE
    _, error = workload.checked(jitted := WAYS["fused"](workload.chain, "train"))
    assert error < 2e-3
    lines = [*thunder.last_traces(jitted)[-1].bound_symbols, *thunder.last_backward_traces(jitted)[-1].bound_symbols]
    kernels = [kernel for region in filter(None, map(region_of, lines)) for kernel in region._last.kernels]
    assert any(kernel.is_whole for kernel in kernels)


@pytest.mark.parametrize(
    ("name", "hidden", "dtype"),
    [
        ("silu_mul_quant", 2880, "bfloat16"),
        ("silu_mul_quant", 7168, "float16"),
        ("add_rms", 7168 + 8, "float16"),
        ("add_rms", 7168, "float32"),
        ("mask_softmax", 1536, "float16"),
    ],
)
def test_rows_that_are_shared_out_anew_are_right(name, hidden, dtype):
    workload = Workload(name, False, argparse.Namespace(tokens=1031, hidden=hidden, dtype=dtype))
    _, error = workload.checked(jitted := WAYS["fused"](workload.chain, "forward"))
    assert error < (4e-2 if "quant" in name else 2e-3)
    assert {call.fused for call in thunder_ext.explain(jitted).calls} == {True}
    (region,) = filter(None, map(region_of, thunder.last_traces(jitted)[-1].bound_symbols))
    assert [kernel.is_whole for kernel in region._last.kernels] == [True]


@pytest.mark.parametrize("name", ["bias_gelu", "lltm_cell"])
def test_a_large_backward_region_that_hands_on_its_input(name):
    workload = Workload(name, True, argparse.Namespace(tokens=2048, hidden=4096, dtype="float16"))
    _, error = workload.checked(jitted := WAYS["fused"](workload.chain, "train_original_backward"))
    assert error < 2e-3
    assert {(call.fused, call.backward) for call in thunder_ext.explain(jitted).calls} == {(True, "original")}


def test_a_large_kernel_that_is_wrong_when_scheduled_whole_gives_way(monkeypatch):
    compile_scheduled = scheduling.compile_scheduled

    def with_a_bad_row(*args):
        run = compile_scheduled(*args)
        return lambda values: [result.index_fill_(0, torch.tensor([7], device="cuda"), 0) for result in run(values)]

    monkeypatch.setattr(scheduling, "compile_scheduled", with_a_bad_row)
    workload = Workload("add_rms", False, argparse.Namespace(tokens=1033, hidden=7168, dtype="float16"))
    monkeypatch.setattr(Rows, "untried", Rows.start)
    _, error = workload.checked(jitted := WAYS["fused"](workload.chain, "forward"))
    assert error < 2e-3
    assert "gave other results" in thunder_ext.explain(jitted).regions[0].choice


def test_a_large_kernel_is_confirmed_once_a_region_and_on_copies_of_what_it_writes(monkeypatch):
    verdicts = []
    judge = confirming.Examination.problem_with
    monkeypatch.setattr(confirming.Examination, "problem_with", lambda *a: verdicts.append(judge(*a)) or verdicts[-1])
    op, fn = test_mutation.add_norm_, test_mutation.on_inputs
    thunder_ext.register(op, reference=test_mutation.REFERENCES[op])
    functions, args = [thunder.jit(fn), thunder.jit(fn)], (randn(2048, 4096), randn(2048, 4096), randn(4096))
    for jitted in functions * 2:
        assert_like_eager(jitted, fn, *args)
        assert choices_of(jitted) == [None]
    assert verdicts == [None, None]
