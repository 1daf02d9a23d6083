"""Hugging Face models patched by Liger, with its real kernels: on a GPU, or on a CPU with TRITON_INTERPRET=1."""

import collections
import os
import subprocess
import sys
from unittest import mock

import pytest

from tests.support import ON_GPU, compiled, jit
from tests.tiny_models import NORMS, assert_same, batch, build, outcome
from tests.translators.bound_ops import INTERPRETS_TRITON, RUNS_TRITON, installed
from thunder_ext import Plugin, explain

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "error::thunder_ext.FallbackWarning"),
]
(runs_triton,) = RUNS_TRITON
LOSS = "LigerFusedLinearCrossEntropyFunction"
CASES = {
    "llama-jit": ("llama", "jit", "fused", True),
    "qwen3-jit": ("qwen3", "jit", "original", False),
    "gemma-jit": ("gemma", "jit", "fused", False),
    "llama-backend": ("llama", "backend", "original", False),
    "qwen3-backend": ("qwen3", "backend", "fused", True),
    "gemma-backend": ("gemma", "backend", "fused", True),
}


@pytest.mark.nvfuser
@pytest.mark.skipif(ON_GPU or INTERPRETS_TRITON, reason="this process runs Triton's kernels itself")
@pytest.mark.parametrize("case", CASES)
def test_under_tritons_interpreter(case):
    pytest.importorskip("liger_kernel")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::test_model[{case}]"]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
    assert "1 passed" in done.stdout.splitlines()[-1]


@runs_triton
@pytest.mark.parametrize("case", CASES)
def test_model(case, monkeypatch):
    monkeypatch.setattr("thunder_ext.frontends.dynamo.loss._WORTH_IT", 1)
    name, front, backward, ligers_loss = CASES[case]
    installed("liger_kernel.ops.rms_norm::LigerRMSNormFunction")
    from liger_kernel import transformers as liger

    model, inputs = build(name).train(), batch("padded" if front == "backend" else "plain")
    expected = outcome(model, model, inputs)
    if ligers_loss:
        del expected["logits"]
    plugin = Plugin(backward=backward)
    # Liger's patch replaces names in the model's source module, for the whole process.
    with mock.patch.dict(vars(sys.modules[type(model).__module__])):
        getattr(liger, f"apply_liger_kernel_to_{name}")(model=model, fused_linear_cross_entropy=ligers_loss)
        runner = jit(model, executors=plugin.executors()) if front == "jit" else compiled(model, backward=backward)
        assert_same(outcome(runner, model, inputs), expected)

    calls = (report := explain(runner)).calls
    found = collections.Counter((call.op.partition("::")[2], call.fused, call.backward) for call in calls)
    kind = "fused" if backward == "fused" else "recomputed"
    activation = "LigerGELUMulFunction" if name == "gemma" else "LigerSiLUMulFunction"
    assert found.pop(("LigerRMSNormFunction", True, kind)) == NORMS[name]
    assert (
        found.pop((LOSS, False, "original"), 0) == ligers_loss == any("large chunks" in (c.reason or "") for c in calls)
    )
    assert found == {("LigerRopeFunction", True, kind): 1, (activation, True, kind): 1}
    assert report.notes == []
