"""What really runs on the GPU."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..errors import ThunderExtError
from ..upstream import nvfuser


def why_no_gpu() -> str | None:
    """Why real nvFuser cannot run here, or None if it can."""
    return nvfuser.why_missing() or (None if torch.cuda.is_available() else "there is no CUDA device")


def kernel_names(call: Callable[[], object]) -> list[str]:
    """The GPU kernels, copies and fills that `call()` launches once it is warm. It is called twice."""
    if not callable(call):
        raise TypeError(f"Expected something to call, not a {type(call).__name__}. Pass lambda: jitted(*args).")
    if not torch.cuda.is_available():
        raise ThunderExtError(
            "Kernels can only be counted on a GPU, and there is none. Mark the test with @pytest.mark.thunder_gpu, "
            "or count regions with assert_region_count."
        )
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
