"""The benchmark's chains, given only their Triton kernels."""

import argparse

import pytest

from benchmarks.chains import CHAINS
from benchmarks.run import Workload
from benchmarks.ways import WAYS
from tests.support import DEVICE
from thunder_ext import explain
from thunder_ext.ir import program, staging
from thunder_ext.kernels import making

pytestmark = pytest.mark.nvfuser


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.mostly_slow
def test_a_chain_is_one_region_each_way(name):
    trains = bool(CHAINS[name].trained)
    workload = Workload(name, trains, argparse.Namespace(tokens=12, hidden=600, dtype="bfloat16"), str(DEVICE))
    workload.checked(fn := WAYS["derived"](workload.chain, "train" if trains else "forward"))
    report = explain(fn)
    assert report.calls and all(call.fused and call.derived for call in report.calls), report
    assert all(call.backward == ("fused" if trains else None) for call in report.calls), report
    assert (len(report.regions), len(report.backward_regions)) == (1, int(trains)), report


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.mostly_slow
def test_a_chain_has_the_stages_of_its_families(name, monkeypatch):
    """With the rearrangements that large tensors get."""
    monkeypatch.setattr(program, "LARGE", 0)
    monkeypatch.setattr(staging, "LARGE", 0)
    trains, define = bool(CHAINS[name].trained), making.define
    workload = Workload(name, trains, argparse.Namespace(tokens=12, hidden=512, dtype="bfloat16"), str(DEVICE))

    def stages(way):
        made = []
        monkeypatch.setattr(making, "define", lambda *args: made.append(define(*args)) or made[-1])
        workload.checked(WAYS[way](workload.chain, "train" if trains else "forward"))
        return [stage.program.graph for definition in made for stage in definition.stages]

    derived, fused = stages("derived"), stages("fused")
    assert len(derived) == len(fused)
    assert [len(graph.writes) for graph in derived] == [len(graph.writes) for graph in fused]
    assert not any(graph.uses(["cat", "slice"]) for graph in derived)


def test_a_launchers_contiguous_leaves_no_reshape_in_the_kernel():
    workload = Workload(
        "silu_mul_gquant", False, argparse.Namespace(tokens=12, hidden=512, dtype="bfloat16"), str(DEVICE)
    )
    workload.checked(fn := WAYS["derived"](workload.chain, "forward"))
    assert "ops.reshape" not in explain(fn).regions[0].definition
