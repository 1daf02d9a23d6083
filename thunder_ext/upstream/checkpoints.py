"""Compiling the function of a checkpoint that Dynamo could not take into its graph. Torch would run it eagerly."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch
import torch.utils.checkpoint

from . import capturing, dynamo


@functools.cache
def compile_inside() -> None:
    """From now on, inside the functions that thunder_ext compiles."""
    bare = vars(torch.utils.checkpoint.checkpoint)["__wrapped__"]
    stock = torch._dynamo.disable(bare, wrapping=False)

    def checkpoint(function: Callable[..., object], *args: object, **kwargs: object) -> object:
        if (callback := dynamo.our_callback()) is not None:
            function = functools.partial(dynamo.with_frames_compiled, callback, function)
        return stock(function, *args, **kwargs)

    dynamo.leave_to_python(checkpoint)
    # What `torch._disable_dynamo` calls, under whichever name the user has imported it.
    setattr(bare, "__dynamo_disable", checkpoint)


def unseen() -> contextlib.AbstractContextManager[object]:
    """A checkpoint around the call would count what tracing saves, and miss that when it runs the call again."""
    if not capturing.hooks_saved_tensors():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
