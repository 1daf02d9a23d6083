"""The C++ and CUDA op of examples/lltm, its build, and the example itself."""

import pathlib
import re
import subprocess
import sys

import pytest
import torch

import thunder_ext
from examples.lltm import extension
from examples.lltm.model import plain_gates
from tests.support import DEVICE, kernel_names, randn
from thunder_ext import translators

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def gates():
    extension.load()
    return torch.ops.lltm.gates.default


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(7, 111), (2, 3, 5), (4,), (0, 4), (4, 0)], ids=str)
def test_values_and_gradients_on_strided_tensors(gates, device, dtype, shape):
    def strided(width):
        return (3 * torch.randn(*shape[:-1], 2 * width)).to(device, dtype)[..., ::2]

    args, grads = [strided(3 * shape[-1]), strided(shape[-1])], [strided(shape[-1]), strided(shape[-1])]
    seen = []
    for fn, wide in ((gates, dtype), (plain_gates, torch.float64)):
        inputs = [x.to(wide).detach().requires_grad_() for x in args]
        outputs = fn(*inputs)
        seen.append([*outputs, *torch.autograd.grad(outputs, inputs, [grad.to(wide) for grad in grads])])
    torch.testing.assert_close(seen[0], [x.to(dtype) for x in seen[1]])


@pytest.mark.slow
def test_torch_finds_the_op_well_registered(gates):
    results = torch.library.opcheck(gates, (randn(4, 15, grad=True), randn(4, 5, grad=True)))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize("device", [*DEVICES, "meta"])
def test_bad_arguments_are_refused_on_every_device(gates, device):
    g, cell = torch.ones(2, 9, device=device), torch.ones(2, 3, device=device)
    for call, message in [
        (lambda: gates(g[:, :8], cell), r"`gates` has shape \[2, 8\].* \[2, 9\]"),
        (lambda: gates(g.double(), cell), "`gates` is Double"),
        (lambda: gates(g.long(), cell.long()), "floating-point"),
        (lambda: gates(g, cell[0, 0]), "at least one dimension"),
        (lambda: gates(torch.ones(2, 9, device="meta" if device == "cpu" else "cpu"), cell), r"Convert one with \.to"),
        (lambda: torch.ops.lltm.gates_backward(cell[:1], cell, g, cell), "`grad_hidden` has shape"),
    ]:
        with pytest.raises(RuntimeError, match=f"lltm::gates: .*{message}"):
            call()


@pytest.mark.slow
@pytest.mark.nvfuser
@pytest.mark.parametrize("backward", ["original", "fused"])
def test_the_family_is_what_the_kernels_compute(gates, backward):
    thunder_ext.register(gates, translators.lltm_gates, backward=backward)
    thunder_ext.testing.check(gates, randn(7, 33), randn(7, 11))


@pytest.mark.slow
@pytest.mark.gpu
def test_the_cuda_kernel_runs_on_the_current_stream(gates):
    args = randn(64, 384), randn(64, 128)
    assert ["lltm_kernel" in name for name in kernel_names(lambda: gates(*args))] == [True]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = gates(*args)
    args[1].normal_()
    graph.replay()
    torch.testing.assert_close(outputs, plain_gates(*args))


@pytest.mark.slow
@pytest.mark.nvfuser
def test_the_example_trains_in_every_way():
    command, root = [sys.executable, "-m", "examples.lltm", "--length", "2"], pathlib.Path(__file__).parents[2]
    finished = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    rows = re.findall(r"^(.*?) +([\d.]+) -> ([\d.]+)", finished.stdout, re.MULTILINE)
    assert len(rows) == (7 if DEVICE.type == "cuda" else 5)
    assert all(float(last) < float(first) for _, first, last in rows)


def test_a_missing_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(extension.BuildError, match="`no-such-compiler` was not found. Install one"):
        extension.build(cuda=False)


def test_a_missing_ninja(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", sys.executable)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(extension.BuildError, match="pip install ninja"):
        extension.build(cuda=False)


@pytest.mark.parametrize(
    ("torch_cuda", "release", "message"),
    [
        ("12.8", None, "no CUDA compiler at .*nvcc. Install the CUDA 12 toolkit and set CUDA_HOME"),
        ("12.8", "13.0", "nvcc is release 13.0, and torch .* was built with CUDA 12.8. Install the CUDA 12 toolkit"),
        (None, "13.0", "built without CUDA"),
        ("12.8", "12.6", None),
    ],
)
def test_nvcc_has_to_match_torchs_major_version(monkeypatch, tmp_path, torch_cuda, release, message):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    if release is not None:
        (nvcc := tmp_path / "bin" / "nvcc").parent.mkdir()
        nvcc.write_text(
            f"#!/bin/sh\necho 'Cuda compilation tools, release {release}'\necho '#$ _HERE_=/real/bin' >&2\n"
        )
        nvcc.chmod(0o755)
    if message is None:
        assert extension.cuda_toolkit() == "/real"
        return
    with pytest.raises(extension.BuildError, match=f"{message}.*CPU alone"):
        extension.cuda_toolkit()
