"""Shared by the tests. With a GPU they all run real nvFuser, and without one they simulate."""

import itertools

import thunder
import torch

from thunder_ext import explain
from thunder_ext.testing import simulate
from thunder_ext.upstream import nvfuser

ON_GPU = torch.cuda.is_available() and nvfuser.why_missing() is None
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
jit = thunder.jit if ON_GPU else simulate

_numbers = itertools.count()


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_(grad)


def unique_name(stem="op"):
    return f"scratch::{stem}{next(_numbers)}"


def regions(jitted):
    """The names inside each nvFusion of the last call's forward."""
    return [list(region.ops) for region in explain(jitted).regions]


def kernel_names(call):
    """The GPU kernels, copies and fills that `call()` launches once it is warm."""
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
