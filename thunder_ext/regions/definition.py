"""One region's `FusionDefinition` for one layout of its inputs, and the three ways to run it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..lowering.evaluate import evaluate
from ..lowering.graph import Graph, Recorder
from ..upstream import nvfuser
from ..upstream.proxies import Proxy, TensorSpec
from ..upstream.steps import BoundSymbol


@dataclass(frozen=True)
class Body:
    """What a region computes."""

    inputs: Sequence[Proxy]
    lines: Sequence[BoundSymbol]
    results: Sequence[Proxy]
    device: torch.device
    simulated: bool
    # Thunder's own wrapper of the region, which holds the user's nvFuser options.
    stock: Any


@dataclass(frozen=True)
class Definition:
    fd: Any
    graph: Graph
    run: Callable[[Sequence[Any]], list[torch.Tensor]]


def _translate(body: Body, args: Sequence[Any], fd: Any) -> tuple[Graph, list[Any], list[Any]]:
    """The recorded graph, and nvFuser's values for the inputs and the results."""
    define_scalar, recorder, values = fd.define_scalar, Recorder(fd), nvfuser.value_map()
    for proxy, arg in zip(body.inputs, args):
        if isinstance(arg, torch.Tensor):
            value = nvfuser.define_tensor(
                fd, TensorSpec.of(arg), arg.stride(), is_cpu=arg.is_cpu and not body.simulated
            )
        else:
            value = define_scalar(nvfuser.lcdtype_to_nvdtype(proxy.python_type))
        nvfuser.bind_input(proxy, recorder.add_input(value), values)
    for line in body.lines:
        nvfuser.translate(nvfuser.line_on_cuda(line) if body.simulated else line, fd, values)
    results = [values[proxy] for proxy in body.results]
    recorder.graph.outputs = [recorder.value_of(result) for result in results]
    return recorder.graph, [values[proxy] for proxy in body.inputs], results


def define(body: Body, args: Sequence[Any]) -> Definition:
    """A definition that returns the results in new memory. nvFuser may split it into several kernels."""
    with nvfuser.defining() as fd:
        graph, _, results = _translate(body, args, fd)
        for result in results:
            fd.add_output(result)
    if body.simulated:
        return Definition(fd, graph, lambda values: evaluate(graph, values, body.device))
    device, stock = body.device.index, body.stock
    return Definition(fd, graph, lambda values: nvfuser.execute(fd, values, device, stock))


def define_in_place(
    body: Body, args: Sequence[Any], returned: int, stores: Sequence[tuple[int, int]]
) -> Definition | None:
    """One kernel that returns the first `returned` results, and writes each (result, input) of `stores`.

    It is scheduled whole, because `execute` moves any write near a broadcast into a copy kernel of its own, and
    does not order a write after the reads of other kernels. None if it cannot be one safe kernel.
    """
    with nvfuser.defining() as fd:
        graph, inputs, results = _translate(body, args, fd)
        if not all(graph.can_overwrite(graph.inputs[target]) for _, target in stores):
            return None
        for result in results[:returned]:
            fd.add_output(fd.ops.set(result))
        for source, target in stores:
            fd.add_output(fd.ops.set(results[source]), alias_input=inputs[target])
        if not body.simulated and (schedule := nvfuser.schedule_whole(fd, args)) is None:
            return None

    def simulate(values: Sequence[Any]) -> list[torch.Tensor]:
        computed = [result.clone() for result in evaluate(graph, values, body.device)]
        for source, target in stores:
            values[target].copy_(computed[source])
        return computed[:returned]

    def launch(values: Sequence[Any]) -> list[torch.Tensor]:
        outputs = fd.manual_execute(values, schedule)[:returned]
        # So that autograd notices if a tensor that it saved was written.
        torch.autograd.graph.increment_version([values[target] for _, target in stores])
        return outputs

    return Definition(fd, graph, simulate if body.simulated else launch)
