"""The benchmark's chains, given only their Triton kernels."""

import argparse

import pytest

from benchmarks.chains import CHAINS
from benchmarks.run import Workload
from benchmarks.ways import WAYS
from tests.support import DEVICE
from thunder_ext import explain

pytestmark = pytest.mark.nvfuser


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_region_each_way(name):
    trains = bool(CHAINS[name].trained)
    workload = Workload(name, trains, argparse.Namespace(tokens=12, hidden=600, dtype="bfloat16"), str(DEVICE))
    workload.checked(fn := WAYS["derived"](workload.chain, "train" if trains else "forward"))
    report = explain(fn)
    assert report.calls and all(call.fused and call.derived for call in report.calls), report
    assert all(call.backward == ("fused" if trains else None) for call in report.calls), report
    assert (len(report.regions), len(report.backward_regions)) == (1, int(trains)), report
