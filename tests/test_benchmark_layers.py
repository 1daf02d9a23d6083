"""The benchmark of whole layers, at a small size."""

import json

import pytest

from benchmarks import layers, ops
from tests.support import ON_GPU

pytestmark = [pytest.mark.nvfuser, pytest.mark.slow]
KEYS = ["chain", "mode", "way", "us", "spread_us", "kernels", "peak_bytes", "error"]


@pytest.mark.parametrize("chain", layers.LAYERS)
def test_every_row_is_checked_and_timed(chain, tmp_path):
    assert layers.main(["--small", "--chains", chain, "--json", str(tmp_path / "rows.json")]) == 0
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [(row["mode"], row["way"]) for row in rows] == [(mode, way) for mode in layers.MODES for way in layers.WAYS]
    for row in rows:
        assert list(row) == KEYS
        assert row["us"] > 0
        assert (row["kernels"] > 0, row["peak_bytes"] > 0) == (ON_GPU, ON_GPU)


def test_a_row_that_fails_does_not_hold_up_the_others():
    rows, failures = layers.run(["dit_block", "no such layer"], ["forward"], ["eager"], jobs=2, small=True)
    assert [row["chain"] for row in rows] == ["dit_block"]
    assert failures == ["no such layer, forward, eager: KeyError: 'no such layer'"]


@pytest.mark.skipif(ON_GPU, reason="there each row has a process of its own")
def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(ops, "custom_op", lambda op: lambda *args: op.formula(*args) * 1.1)
    rows, (failure,) = layers.run(["dit_block"], ["train"], ["eager"], jobs=1)
    assert rows == []
    assert "the relative error is" in failure
