"""The benchmark of compile times, on a small model."""

import pytest

pytest.importorskip("transformers")

from benchmarks import compiling

pytestmark = [pytest.mark.nvfuser, pytest.mark.slow]


def test_a_row_has_a_cold_process_a_second_one_and_new_lengths():
    (case,) = compiling.cases_of(["train"], ["ours"], [1], small=True)
    (row,), failures = compiling.run([case], at_once=1)
    assert (failures, len(row["lengths_s"]), row["recompilations"]) == ([], 3, 1)
    assert f"{row['second_process_s']:.1f}" in compiling.table([row])
