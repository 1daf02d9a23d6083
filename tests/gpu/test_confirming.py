"""The first call's comparison, with real kernels on both sides."""

import argparse
import threading

import pytest
import torch

import thunder_ext
from benchmarks.chains import CHAINS
from benchmarks.run import Workload
from benchmarks.ways import WAYS
from examples import model_ops
from tests.support import assert_like_eager, compiled, define, randn
from thunder_ext import explain
from thunder_ext.kernels import tuning
from thunder_ext.runtime import region
from thunder_ext.upstream import scheduling

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", CHAINS)
def test_no_chain_raises_a_false_alarm(name, dtype):
    trains = bool(CHAINS[name].trained)
    workload = Workload(name, trains, argparse.Namespace(tokens=2048, hidden=1024, dtype=dtype))
    workload.checked(jitted := WAYS["fused"](workload.chain, "train" if trains else "forward"))
    report = explain(jitted)
    assert {(call.fused, call.unconfirmed) for call in report.calls} == {(True, None)}
    assert {(each.failure, each.unconfirmed) for each in (*report.regions, *report.backward_regions)} == {(None, None)}


def test_a_comparison_is_not_what_runs_out_of_memory():
    op = define("(Tensor x) -> Tensor", torch.sin)
    thunder_ext.register(op, reference=lambda x: x.sin())
    runner, x = compiled(lambda x: op(x + 1) * 2), torch.zeros(2**28, dtype=torch.bfloat16, device="cuda")
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2.5 * x.nbytes
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        y = runner(x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert y.min() == y.max() == (x[0] + 1).sin() * 2
    assert "memory" in explain(runner).calls[0].unconfirmed


def test_an_op_that_cannot_be_compared_inside_a_capture_runs_its_original(monkeypatch):
    monkeypatch.delenv("THUNDER_EXT_STRICT")
    op = define("(Tensor x) -> Tensor", torch.sin)
    thunder_ext.register(op, reference=lambda x: x.cos())
    runner, x = compiled(fn := lambda x: op(x + 1) * 2), randn(64)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        torch.testing.assert_close(runner(x), fn(x))
    with pytest.warns(thunder_ext.FallbackWarning, match="disagrees"):
        assert_like_eager(runner, fn, x)


def test_approximate_math_does_not_reach_another_threads_kernel(monkeypatch):
    monkeypatch.setattr(region, "_PATIENCE_SECONDS", 0.1)
    runner, x, got = compiled(fn := lambda x: (x * 3).sin()), randn(64, 64) * 1e5, []

    def meanwhile():
        (thread := threading.Thread(target=lambda: got.append(runner(x)))).start()
        thread.join()

    scheduling.with_options(["fast_math"], [], meanwhile)
    torch.testing.assert_close([*got, runner(x)], [fn(x)] * 2)
    assert explain(runner).regions[0].kernel_count == 1


def test_require_keeps_tuning_from_choosing_the_unfused_ops(monkeypatch, tmp_path):
    monkeypatch.setenv("THUNDER_EXT_CACHE", str(tmp_path))
    search = tuning.search
    favouring = lambda builder, time_of: search(builder, lambda plans: time_of(plans) / (1 if plans else 1000))
    monkeypatch.setattr(tuning, "search", favouring)
    op = define("(Tensor x) -> Tensor", torch.sin)
    thunder_ext.register(op, reference=lambda x: x.sin())
    for require in (False, True):
        (runner := compiled(lambda x: op(x) + 1, tune=True, require=require))(randn(64))
        assert explain(runner).calls[0].fused == require


def test_simulate_makes_the_gpus_plan():
    def fn(x, weight, target):
        h = model_ops.swiglu(x @ weight, model_ops.rms_norm(x + 1, weight[0], 1e-6, 0.0)).relu().softmax(-1)
        return torch.nn.functional.cross_entropy(h * 3, target, label_smoothing=0.1) * 2 + h.mean()

    def plan(device):
        runner = torch.compile(fn, backend="thunder_ext", options={"simulate": device == "cpu"})
        args = [torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2)]
        runner(*args, torch.arange(8, device=device)).backward()
        report = explain(runner)
        return [(op.name, op.forward, op.backward) for op in report.ops], [each.ops for each in report.regions]

    model_ops.register("fused")
    assert plan("cpu") == plan("cuda")


def test_rows_that_are_each_repeated_keep_their_order():
    """nvFuser moves the repeat past the other steps, and there repeats the whole."""

    def fn(x):
        rows = x[:, None].expand(-1, 2, -1).flatten(0, 1)
        return rows * rows.tanh()

    assert_like_eager(runner := compiled(fn), fn, randn(4, 4))
    assert [region.failure for region in explain(runner).regions] == [None]
