"""Two processes, with fused custom ops, give the gradients of one. They talk through gloo on the loopback device."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.nvfuser, pytest.mark.slow]


@pytest.mark.parametrize(
    ("device", "parallelisms"),
    [
        ("cpu", ["ddp", "torch_ddp"]),
        ("cpu", ["zero2", "zero3"]),
        pytest.param("cuda:0", ["ddp", "torch_ddp"], marks=pytest.mark.gpu),
    ],
    ids=["ddp", "fsdp", "ddp on one GPU"],
)
def test_two_processes_give_the_gradients_of_one(device, parallelisms, tmp_path):
    ways = [f"{parallelism}-{backward}" for parallelism in parallelisms for backward in ("original", "fused")]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }
    with open(tmp_path / "log", "w") as log:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.distributed_rank", str(rank), str(tmp_path), device, *ways],
                cwd=pathlib.Path(__file__).parents[2],
                env=environment,
                stdout=log,
                stderr=log,
            )
            for rank in range(2)
        ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0], (tmp_path / "log").read_text()[-6000:]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in range(2):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert list(results) == ways
        for way, result in results.items():
            backward = way.split("-")[1]
            assert result["calls"] == [["model_ops::rms_norm", True, backward], ["model_ops::swiglu", True, backward]]
            assert result["error"] < 2e-5, way
            assert result["traces"] == 1


@pytest.mark.parametrize(("device", "count"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_torchs_own_parallelisms_under_torchrun(device, count, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    launch = ["--nnodes=1", f"--nproc-per-node={count}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, "-m", "tests.torchrun_rank", str(tmp_path), device],
        cwd=pathlib.Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **hidden},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stderr[-8000:]
    for rank in range(count):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert all(result["error"] < 2e-5 for result in results.values()), results
        calls = {"ddp outside": 4, "ddp inside": 4, "fsdp": 4, "fsdp by layer": 2, "dtensor": 2}
        assert {way: result["fused"] for way, result in results.items()} == {w: [True] * n for w, n in calls.items()}
