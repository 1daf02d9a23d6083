"""One process under `torchrun`, with torch's own parallelisms. Arguments: a folder, and the device type."""

import copy
import datetime
import json
import pathlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from examples import model_ops
from thunder_ext import explain


class Block(nn.Module):
    def __init__(self, is_split):
        super().__init__()
        self.gain, self.is_split = nn.Parameter(1 + 0.3 * torch.randn(16)), is_split
        self.gate, self.up, self.down = nn.Linear(16, 6), nn.Linear(16, 6), nn.Linear(6, 16)

    def forward(self, x):
        h = model_ops.rms_norm(x.sin(), self.gain, 1e-6, 0.0)
        gate, up = self.gate(h), self.up(h)
        # A custom op has no rule for a DTensor.
        return x + self.down(gate.sigmoid() * up if self.is_split else model_ops.swiglu(gate, up))


def train(way, mesh):
    """The worst relative error of a gradient, against one process that has all the rows; and what fused."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(way == "dtensor") for _ in range(2))).to(mesh.device_type)
    whole, options = copy.deepcopy(model), {"simulate": mesh.device_type == "cpu", "require": True}
    watched = runner = model
    if way == "ddp outside":
        runner = nn.parallel.DistributedDataParallel(model)
    elif way == "ddp inside":
        watched = runner = nn.parallel.DistributedDataParallel(model)
    elif way == "dtensor":
        split = {name: ColwiseParallel(use_local_output=False) for name in ("gate", "up")} | {"down": RowwiseParallel()}
        for block in model:
            parallelize_module(block, mesh, split)
    else:
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    for module in [*model] if way == "fsdp by layer" else [watched]:
        (watched := module).compile(backend="thunder_ext", options=options)
    errors = []
    for rows in (4, 6, 3):
        batch = torch.randn(mesh.size(), rows, 16).to(mesh.device_type)
        whole(batch).square().mean().backward()
        runner(batch if way == "dtensor" else batch[mesh.get_rank()].clone()).square().mean().backward()
        with torch.no_grad():
            for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
                grad = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
                errors.append((grad - theirs.grad).norm() / theirs.grad.norm())
                for parameter in (ours, theirs):
                    parameter -= 0.1 * parameter.grad
                    parameter.grad = None
    return {"error": float(torch.stack(errors).max()), "fused": [call.fused for call in explain(watched).calls]}


def main(folder, device):
    torch.set_num_threads(1)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=datetime.timedelta(seconds=200))
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    model_ops.register("fused")
    results = {way: train(way, mesh) for way in ("ddp outside", "ddp inside", "fsdp", "fsdp by layer", "dtensor")}
    pathlib.Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
