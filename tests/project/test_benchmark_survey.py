"""The survey of public kernels, and the comparison of derived kernels with bound ones."""

import sys
from unittest import mock

import pytest
import torch

pytest.importorskip("liger_kernel")

from benchmarks.survey import __main__ as command
from benchmarks.survey import counting, running, trials
from benchmarks.survey.cases import Inputs
from benchmarks.survey.census import kernels_of
from tests.deriving.oracle import real_kernels
from tests.support import ON_GPU
from thunder_ext import bindings

LIGER = running.PROJECTS["liger"]
SOURCE = """
@triton.jit
def product(a): return tl.dot(a, a)
@triton.jit
def helper(a): return a
@triton.jit
def with_dot(a): product(a)
@triton.autotune()
@triton.jit
def plain(a): helper(a)
@triton.jit
def wrapped(a): pass
def launch(): with_dot[1](), plain[1](), wrap_triton(wrapped)[1]()
"""


def test_the_census_has_the_launched_kernels_with_no_dot(tmp_path, monkeypatch):
    (tmp_path / "surveyed").mkdir()
    (tmp_path / "surveyed/__init__.py").touch()
    (tmp_path / "surveyed/kernels.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    assert kernels_of("surveyed", ["*.py"]) == ["surveyed.kernels::plain", "surveyed.kernels::wrapped"]


@pytest.mark.nvfuser
@pytest.mark.parametrize(("case", "count"), [("relu_squared", 2), ("score_centering", 0)])
def test_a_case_is_tried_alone_and_through_its_caller(case, count):
    new, kernels = Inputs(3, 20, torch.float32), kernels_of(LIGER.package, LIGER.files)
    with real_kernels():
        found = trials.trials(LIGER.package, LIGER.cases[case], new, kernels)
        rows = [about | trial() | {"dtype": "float32"} for about, trial in found]
    assert [len(counting.fused(rows, [way])) for way in ("alone", "caller")] == [count, count]
    assert all(row["error"] < 1e-5 and bool(row["reason"]) != bool(count) for row in rows), rows
    assert bindings.known()


def test_one_wrong_element_is_an_error():
    expected = torch.ones(10**5)
    errors = [trials.error_of([expected.index_fill(0, torch.tensor([7]), x)], [expected]) for x in (1, 2, torch.nan)]
    assert errors == [0, 0.5, torch.inf]


def test_a_kernel_counts_only_if_it_agrees_wherever_it_serves():
    def row(kernel, phase, fused=True, **figures):
        pairs = [[kernel, phase]]
        about = {"case": kernel, "way": "alone", "dtype": "bfloat16", "reason": None if fused else "declined"}
        return about | {"launched": pairs, "fused": pairs * fused} | figures

    rows = [row("good", "forward"), row("half", "forward"), row("half", "backward", fused=False)]
    rows += [row("bad", "forward", error=0.1, real_error=0.001, own_error=0.1)]
    rows += [row("nearer", "forward", error=0.1, real_error=0.1, own_error=0.001)]
    assert counting.fused(rows, ["alone"]) == {"good"}
    assert [row["case"] for row in rows if counting.is_wrong(row)] == ["bad"]
    text = "\n".join(counting.report(rows, ["good", "half", "bad", "nearer", "unseen"]))
    assert all(x in text for x in ("of 5 kernels, 1 fuse", "half: declined", "unseen: it was not launched", "WRONG"))


def test_an_unknown_case_is_refused(capsys):
    with pytest.raises(SystemExit):
        command.parse(["--cases", "rms"])
    assert "no case rms" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.nvfuser
@pytest.mark.skipif(ON_GPU, reason="there the model has its full size")
def test_derived_and_bound_take_turns(monkeypatch):
    from transformers.models.qwen3 import modeling_qwen3

    from benchmarks.models import derived

    # The interpreter has no bfloat16 to check a binding with.
    monkeypatch.setattr(bindings, "_verdict", lambda *args: None)
    monkeypatch.setattr(modeling_qwen3.Qwen3ForCausalLM, "forward", modeling_qwen3.Qwen3ForCausalLM.forward)
    with real_kernels(), mock.patch.dict(vars(sys.modules[modeling_qwen3.__name__])):
        rows = derived.compared("qwen3-0.6b", "prefill", turns=2)
    assert [(way, row["fused"], row["ms"] > 0) for way, row in rows.items()] == [
        ("derived", 7, True),
        ("bound", 7, True),
    ]
