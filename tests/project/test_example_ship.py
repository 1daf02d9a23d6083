"""Packages, run by the C++ program of examples/ship; and the CuTe DSL example."""

import importlib.util
import pathlib
import subprocess
import sys

import pytest
import torch

import thunder_ext
from examples.lltm import extension
from examples.lltm.model import LLTM
from examples.ship.__main__ import save_case
from tests.support import DEVICE, randn
from thunder_ext import ExportError, translators
from thunder_ext.upstream import aoti

pytestmark = pytest.mark.slow
ON_GPU = torch.cuda.is_available()


def run(*command):
    return subprocess.run(command, cwd=pathlib.Path(__file__).parents[2], capture_output=True, text=True)


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """The folder that the example leaves, and what it printed."""
    folder = tmp_path_factory.mktemp("ship")
    finished = run(sys.executable, "-m", "examples.ship", "--folder", folder)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return folder, finished.stdout


def test_the_program_runs_the_package_without_python_and_refuses_what_is_wrong(shipped, tmp_path):
    folder, printed = shipped
    assert f"The package on {'cuda' if ON_GPU else 'cpu'} matches eager" in printed
    assert ("Replay 2 of the CUDA graph matches eager" in printed) == ON_GPU
    linked = subprocess.check_output(["ldd", folder / "run_package"])
    assert b"libtorch_cpu" in linked
    assert b"libpython" not in linked
    assert b"libtorch_python" not in linked

    inputs, expected = torch.load(folder / "case.pt")
    for case, message in [
        ((inputs, [expected[0] + 0.01, *expected[1:]]), "differs from eager in tensor 0"),
        ((inputs, [expected[0], *inputs]), "differs from eager in tensor 2"),
        (([x[:, :32].clone() for x in inputs], expected), "unmatched dim value"),
    ]:
        torch.save(case, tmp_path / "case.pt")
        finished = run(folder / "run_package", folder / "model.pt2", tmp_path / "case.pt")
        assert finished.returncode == 1
        assert message in finished.stderr


def test_a_kept_cpp_op_runs_once_its_library_is_loaded(shipped, tmp_path):
    library, package, case = extension.load(), tmp_path / "model.pt2", tmp_path / "case.pt"
    model, args = LLTM(torch.ops.lltm.gates, 4, 8).to(DEVICE), (randn(2, 3, 4),)
    with pytest.raises(ExportError, match=r'lltm::gates: it has no reference.* Or pass keep=\["lltm::gates"\]'):
        thunder_ext.export(model, args, package)
    thunder_ext.register("lltm::gates", translators.lltm_gates)
    thunder_ext.export(model, args, package, keep=["lltm::gates"], dynamic_shapes=({1: torch.export.Dim("batch")},))
    assert aoti.dispatched_ops(package) == {"lltm::gates"}

    save_case(model, [randn(2, 5, 4)], case)
    finished = run(shipped[0] / "run_package", package, case, library)
    assert finished.returncode == 0, finished.stderr
    assert "matches eager" in finished.stdout
    assert "Could not find schema for lltm::gates" in run(shipped[0] / "run_package", package, case).stderr


def test_a_cpp_op_is_kept_only_where_its_kernel_is_cpp():
    extension.load()
    op = torch.ops.lltm.gates.default
    assert aoti.why_not_in_cpp(op, DEVICE) is None
    assert aoti.why_not_in_cpp(op, torch.device("xpu")) == "it has no XPU kernel"
    with torch.library._scoped_library("lltm", "IMPL") as library:
        library.impl(op, lambda gates, cell: (cell, cell), "XPU")
        assert aoti.why_not_in_cpp(op, torch.device("xpu")) == "its XPU kernel is written in Python"


@pytest.mark.nvfuser
def test_the_cute_example():
    if ON_GPU and importlib.util.find_spec("cutlass") is None:
        pytest.skip("needs nvidia-cutlass-dsl")
    finished = run(sys.executable, "-m", "examples.cute")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "The fused function matches eager" in finished.stdout
    assert "The exported package, which needs no CuTe DSL, matches eager" in finished.stdout
