"""One of two processes that train the same model on different rows. Arguments: rank, folder, device, ways."""

import copy
import datetime
import json
import pathlib
import sys

import thunder
import thunder.distributed
import torch
import torch.distributed as dist
from torch import nn

from examples import model_ops
from thunder_ext import Plugin, explain
from thunder_ext.testing import simulate


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(1 + 0.3 * torch.randn(16))
        # FSDP has to pad the 7 rows.
        self.gate, self.up, self.down = nn.Linear(16, 7), nn.Linear(16, 7), nn.Linear(7, 16)

    def forward(self, x):
        h = model_ops.rms_norm(x.sin(), self.gain, 1e-6, 0.0)
        return x + self.down(model_ops.swiglu(self.gate(h), self.up(h)))


def train(way, rank, device):
    """The worst relative error of a gradient, against one process that has all the rows; and what fused."""
    parallelism, backward = way.split("-")
    torch.manual_seed(0)
    model, batches = Block().to(device), torch.randn(2, 2, 4, 16).to(device)
    whole = copy.deepcopy(model)
    jit = thunder.jit if device.type == "cuda" else simulate
    runner = jitted = jit(model, executors=Plugin(require=True).executors())
    if parallelism == "torch_ddp":
        runner = nn.parallel.DistributedDataParallel(jitted)
    elif parallelism == "ddp":
        # Thunder broadcasts the parameters in place, which gloo lets autograd see for CUDA tensors.
        with torch.no_grad():
            runner = jitted = thunder.distributed.ddp(jitted)
    else:
        strategy = getattr(thunder.distributed.FSDPType, parallelism.upper())
        runner = jitted = thunder.distributed.fsdp(jitted, device=device, sharding_strategy=strategy)
    errors = []
    optimizers = [torch.optim.SGD(owner.parameters(), lr=0.1) for owner in (whole, jitted)]
    for batch in batches:
        whole(batch).square().mean().backward()
        with model_ops.registered(backward):
            runner(batch[rank].clone()).square().mean().backward()
        for name, parameter in whole.named_parameters():
            got, expected = jitted.get_parameter(name).grad, parameter.grad
            if parallelism.startswith("zero"):
                expected = expected.chunk(2)[rank]
                assert len(got) == (len(parameter) + 1) // 2
                got = got[: len(expected)]
            errors.append((got - expected).norm() / expected.norm())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    calls = [[call.op, call.fused, call.backward] for call in explain(jitted).calls]
    return {"error": float(torch.stack(errors).max()), "calls": calls, "traces": thunder.cache_misses(jitted)}


def main(rank, folder, device, *ways):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=100)
    dist.init_process_group("gloo", f"file://{folder}/meeting", timeout, world_size=2, rank=int(rank))
    results = {way: train(way, int(rank), torch.device(device)) for way in ways}
    pathlib.Path(folder, f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
