"""Which tensors need a gradient. Thunder's proxies know this only for the trace's inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ..upstream import proxies, steps, traces
from ..upstream.proxies import Proxy, TensorProxy, TensorSpec
from ..upstream.steps import BoundSymbol, Step
from .call import call_of


class Rerouted(Step):
    """(value, source): the value, or with `copy` a copy that this makes. Its gradient goes to the source."""

    def __init__(self, like: Proxy, copy: Callable[[torch.Tensor], torch.Tensor] | None = None) -> None:
        super().__init__(steps.helper_symbol("eager_copy" if copy else "rerouted"))
        self._like, self._copy, self.barrier = like, copy, copy is not None

    def new_outputs(self) -> Proxy:
        return proxies.fresh_like(self._like)

    def run(self, value: torch.Tensor, *source: torch.Tensor) -> torch.Tensor:
        return self._copy(value) if self._copy else value

    def differentiate(self, *args: TensorProxy) -> Proxy:
        value, source = args
        result = self.emit(value) if self._copy else traces.prims.shallow_copy(value)
        steps.put_grad(source, steps.get_grad(result))
        return result


class Flow:
    """Follows a trace line by line."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._names: set[str] = set()

    def needs(self, tensor: TensorProxy | None) -> bool:
        return tensor is not None and tensor.name in self._names

    def add(self, tensors: Sequence[Proxy]) -> None:
        self._names.update(t.name for t in tensors if TensorSpec.of(t).can_have_gradient and not proxies.is_detached(t))

    def add_written(self, tensors: Sequence[Proxy]) -> None:
        """A write gives a history also to what was made under `no_grad`."""
        self._names.update(t.name for t in tensors if TensorSpec.of(t).can_have_gradient)

    def discard(self, tensors: Sequence[Proxy]) -> None:
        self._names.difference_update(tensor.name for tensor in tensors)

    def follow(self, line: BoundSymbol) -> list[Proxy]:
        """Returns the line's outputs that need a gradient."""
        outputs = traces.tensor_outputs(line)
        if traces.is_input(line):
            self.add([tensor for tensor in outputs if self._enabled and tensor.requires_grad])
        elif any(map(self.needs, traces.tensor_inputs(line))) and not traces.stops_gradient(line):
            self._follow_inside(line, outputs)
        return [tensor for tensor in outputs if self.needs(tensor)]

    def _follow_inside(self, line: BoundSymbol, outputs: list[Proxy]) -> None:
        if (call := call_of(line)) is not None:
            # A write leaves a tensor's need as it was.
            given = call.tensor_arguments(line.args)
            self.add([new for number, new in zip(call.renewed, outputs) if self.needs(given[number])])
            self.add(outputs[len(call.renewed) :])
        elif isinstance(steps.step_of(line), Rerouted):
            self.add(outputs if self.needs(line.args[1]) else [])
        elif line.subsymbols and traces.is_pure_torch(line):
            # `zeros_like(x)` takes x, and no primitive inside it does.
            for sub in line.subsymbols:
                self.follow(sub)
            inner = {proxy.name for sub in line.subsymbols for proxy in sub.flat_proxy_outs}
            self.add([tensor for tensor in outputs if tensor.name not in inner])
            self.discard([tensor for tensor in outputs if proxies.is_detached(tensor)])
        else:
            self.add(outputs)
