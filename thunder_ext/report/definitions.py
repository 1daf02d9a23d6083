"""A region's `FusionDefinition`, as text."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ..errors import brief
from ..ir.definition import Body
from ..ir.graph import TensorOrNumber
from ..ir.staging import define
from ..runtime.region import region_of
from ..upstream import nvfuser
from ..upstream.proxies import Proxy, TensorProxy, TensorSpec, to_torch, with_torch_sizes
from ..upstream.sizes import Binding
from ..upstream.steps import BoundSymbol


def definition_of(line: BoundSymbol, binding: Binding | None) -> Callable[[], str]:
    """What prints the definition of the last call. Before one, or for several stages, it is for contiguous inputs."""
    region, last = region_of(line), nvfuser.runner_of(line).last_used
    body = Body(line.args, line.subsymbols, line.output, torch.device("cpu"), True, None)
    body = body if region is None else region.body

    def text() -> str:
        try:
            stages = [stage.program.fd for stage in define(body, [*map(_stand_in, body.inputs)]).stages]
            if not stages:
                return "# No kernel: its results are views of its inputs."
            if len(stages) == 1:
                return str(stages[0] if last is None else last).strip()
            return "\n\n".join(f"# Stage {n} of {len(stages)}\n{str(fd).strip()}" for n, fd in enumerate(stages, 1))
        except Exception as error:
            # The region's own failure is on record elsewhere, and must not take the report with it.
            return f"# nvFuser cannot print this definition: {brief(error)}"

    return text if binding is None else functools.partial(binding.run, text)


def _stand_in(proxy: Proxy) -> TensorOrNumber:
    if not isinstance(proxy, TensorProxy):
        return to_torch(proxy)
    spec = TensorSpec.of(proxy)
    is_host_scalar = spec.device.type == "cpu" and not spec.shape
    return torch.empty(with_torch_sizes(spec.shape), dtype=spec.dtype, device="cpu" if is_host_scalar else "meta")
