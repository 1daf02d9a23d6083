"""The benchmark of whole models. Without a GPU they are tiny."""

import json
import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("transformers")

from benchmarks.models import __main__ as command
from benchmarks.models import cases, definitions, floor, profiles, running, tables, worker
from benchmarks.models.cases import Case
from benchmarks.models.jobs import JOBS
from benchmarks.models.ways import Way
from tests.support import ON_GPU

QWEN, LLAMA, VIT = "qwen3-0.6b", "llama-3.2-1b", "vit-l-16"
tiny = pytest.mark.skipif(ON_GPU, reason="there the models have their full size")

# Stands in for a case's process, and does what the case's way says.
PRETENDER = """
import os, sys
from multiprocessing.connection import Connection
scheduler = Connection(int(sys.argv[1]))
way = scheduler.recv()[0].way
print("FallbackWarning: in", way)
if way == "crashes":
    os._exit(3)
scheduler.send(("ready", {}))
if way == "crashes waiting":
    os._exit(4)
scheduler.recv()
scheduler.send(("timing", {"ms": 1}))
if way == "crashes in the profiler":
    os._exit(5)
scheduler.send(("ended", {}))
"""


@pytest.mark.slow
@pytest.mark.nvfuser
def test_the_command_checks_and_times_each_case(tmp_path, capsys):
    chosen = ["--model", QWEN, "--jobs", "train", "--forms", "written", "--ways", "compile", "ours", "--at-once", "1"]
    files = ["--json", f"{tmp_path}/run.json", "--profile", f"{tmp_path}/profiles", "--caches", f"{tmp_path}/caches"]
    assert command.main([*chosen, *files]) == 0
    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert [(row["way"], row["graphs"], row["warm_caches"]) for row in rows] == [
        ("compile", 1, True),
        ("ours", 1, True),
    ]
    for row in rows:
        assert min(row["ms"], row["floor_ms"], row["first_call_s"]) > 0
        assert ("launches" in row, bool(row["peak_bytes"])) == (ON_GPU, ON_GPU)
        assert "cumulative time" in (tmp_path / "profiles" / f"{tables.name(row)}.txt").read_text()
    assert "× as fast as compile (written)" in capsys.readouterr().out


@tiny
@pytest.mark.slow
@pytest.mark.nvfuser
@pytest.mark.parametrize(
    "case",
    [
        Case(LLAMA, "train_varying", "written", "ours"),
        Case(LLAMA, "prefill", "written", "jit"),
        Case(QWEN, "decode_16", "written", "ours-reduce-overhead"),
        Case(VIT, "train", "written", "ours"),
        Case(VIT, "inference", "written", "compile"),
    ],
    ids=str,
)
def test_a_job_is_one_graph_that_agrees_with_eager(case):
    worker.counters.clear()
    *_, figures = worker.prepare(case)
    assert figures["graphs"] == 1
    assert figures["error"] < 1e-4


@tiny
@pytest.mark.slow
@pytest.mark.nvfuser
@pytest.mark.parametrize(("model", "functions"), [(QWEN, "RMSNorm Rope SiLUMul"), (VIT, "LayerNorm")])
def test_the_custom_form_has_ligers_kernels_and_they_fuse(model, functions):
    pytest.importorskip("liger_kernel")
    program = f"""
import tests.translators.triton_interpreter, thunder_ext
from benchmarks.models import worker
_, runner, _ = worker.prepare(worker.Case({model!r}, "train", "custom", "ours"))
print(*(call.op for call in thunder_ext.explain(runner).calls if call.fused))
"""
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    assert all(f"Liger{function}Function" in done.stdout for function in functions.split())


@tiny
@pytest.mark.slow
def test_a_wrong_result_is_not_timed(monkeypatch):
    def with_another_head(way, model):
        model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 1.1)
        return model

    monkeypatch.setattr(Way, "runner", with_another_head)
    with pytest.raises(RuntimeError, match="the relative error is"):
        worker.prepare(Case(QWEN, "train", "written", "eager"))


@tiny
def test_decoding_never_runs_off_its_cache():
    model = definitions.build(QWEN, tiny=True)
    work = JOBS["decode_1"].prepare(model)
    expected = work.expected()
    for _ in range(3 * work.cache_tokens):
        work.run(model)
        assert work.prompt_tokens < work.cache.get_seq_length() <= work.cache_tokens
    torch.testing.assert_close(work.results(model), expected)


@tiny
@pytest.mark.slow
def test_a_compiler_is_given_causal_attention_with_no_mask_and_no_repeated_keys():
    model, calls = definitions.build(LLAMA, tiny=True), []

    def backend(graph, inputs):
        calls.extend(node.kwargs for node in graph.graph.nodes if "scaled_dot_product" in str(node.target))
        return graph

    definitions.drop_masks(model)
    JOBS["train"].prepare(model).run_forward(torch.compile(model, backend=backend))
    assert [(call["attn_mask"], call["is_causal"], call["enable_gqa"]) for call in calls] == [(None, True, True)]


@pytest.mark.slow
def test_a_case_that_crashes_does_not_hold_up_the_others(monkeypatch):
    monkeypatch.setattr(running, "_WORKER", ("-c", PRETENDER))
    ways, events = ["crashes", "crashes waiting", "crashes in the profiler", "works"], []
    for row in running.run_batch(
        [Case(QWEN, "train", "written", way) for way in ways], running.Settings(), events.append
    ):
        assert row["fallbacks"] == [f"FallbackWarning: in {row['way']}"]
        events.append((row["way"], row.get("ms"), row.get("failure")))
    assert events[-2:] == [(ways[2], 1, "its process died with status 5"), ("works", 1, None)]
    assert (ways[0], None, "its process died with status 3") in events
    assert (ways[1], None, "its process died with status 4") in events


def test_a_case_that_compiles_too_long_is_given_up(monkeypatch):
    monkeypatch.setattr(running, "_WORKER", ("-c", "import time; time.sleep(600)"))
    (row,) = running.run_batch(
        [Case(QWEN, "train", "written", "ours")], running.Settings(limit_s=0.1), lambda case: None
    )
    assert row["failure"] == "it had not compiled after 0.1 s"


def test_the_quick_ways_have_each_jobs_usual_mode():
    def ways(model, job, form):
        return [case.way for case in cases.select([model], [job], [form], ["quick"])]

    assert ways(QWEN, "train", "custom") == ["liger", "compile", "ours", "ours-original-backward"]
    assert ways(QWEN, "decode_1", "written") == ["eager", "compile-reduce-overhead", "ours-reduce-overhead"]
    assert ways(VIT, "inference", "custom") == ["liger", "compile", "ours"]
    assert ways(VIT, "prefill", "written") == []


def test_a_batch_is_limited_by_cores_and_by_memory():
    chosen = cases.select([QWEN], ["train", "decode_1"], ["written"], ["quick"])
    assert [len(batch) for batch in cases.in_batches(chosen, 4, 1000)] == [4, 2]
    by_memory = cases.in_batches(chosen, 16, 2 * chosen[0].gpu_gb + chosen[-1].gpu_gb)
    assert [[case.job for case in batch] for batch in by_memory] == [
        ["train", "train", "decode_1"],
        ["train", "decode_1", "decode_1"],
    ]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--at-once", "0"], "at least 1"),
        (["--limit", "nan"], "above 0"),
        (["--skip", "*"], "no case is left"),
        (["--caches", __file__], "cannot be a folder"),
    ],
)
def test_bad_options_are_refused(arguments, said, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert said in capsys.readouterr().err


def test_the_floor_is_the_longer_of_arithmetic_and_reading_the_weights():
    linear, x = torch.nn.Linear(8, 4), torch.ones(1, 2, 6, 8)
    with floor.Demand() as demand:
        linear(x), linear(x)
        torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    assert (demand.flops, demand.weight_bytes) == (2 * (2 * 12 * 8 * 4) + 2 * (2 * 12 * 6 * 8) // 2, 8 * 4 * 4)
    assert floor.Rates(10, 1).floor(20, 1) == {"floor_ms": 2000, "floor_by": "arithmetic"}
    assert floor.Rates(10, 1).floor(20, 3) == {"floor_ms": 3000, "floor_by": "weights"}


def test_ratios_are_given_where_both_sides_were_timed():
    common = {"model": QWEN, "job": "train", "form": "written", "warm_caches": False, "fallbacks": []}
    times = {"compile": 6, "compile-max-autotune": 3, "ours": 2}
    rows = [{**common, "way": way, "ms": ms, "peak_bytes": ms} for way, ms in times.items()]
    rows.append({**common, "way": "ours-max-autotune", "failure": "no luck"})
    assert tables.ratios(rows) == [
        "ours (written) is 3.00× as fast as compile (written), with 0.33× its memory",
        "the best of each: ours (written) is 1.50× as fast as compile-max-autotune (written), with 0.67× its memory",
    ]
    assert "FAILED: no luck" in tables.table(rows)


def test_custom_kernels_are_held_against_liger_in_eager():
    common = {"model": QWEN, "job": "prefill", "form": "custom"}
    rows = [{**common, "way": way, "ms": ms} for way, ms in {"liger": 4, "ours": 5}.items()]
    assert tables.ratios(rows) == ["ours (custom) is 0.80× as fast as liger (custom)"]


def test_the_kernels_of_a_profile_are_grouped_by_name():
    lines = profiles.kernel_table([("small", 1), ("large", 8), ("small", 3), ("large", 8)], steps=2).splitlines()
    assert [line.split() for line in lines[1:]] == [
        ["10.0", "2.0", "5.0", "all"],
        ["8.0", "1.0", "8.0", "large"],
        ["2.0", "1.0", "2.0", "small"],
    ]
