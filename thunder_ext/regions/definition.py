"""One region's `FusionDefinition` for one layout of its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..lowering.evaluate import evaluate
from ..lowering.graph import MATRIX_PRODUCTS, RANDOM, Graph, Recorder
from ..ops.layout import Layout
from ..upstream import nvfuser, steps
from ..upstream.proxies import Proxy, TensorSpec, leaves
from ..upstream.steps import BoundSymbol
from . import terms
from .hoisting import hoist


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


def _define_input(body: Body, fd: Any, recorder: Recorder, proxy: Proxy, arg: Any) -> Any:
    if not isinstance(arg, torch.Tensor):
        return recorder.add_number_input(proxy.python_type)
    is_cpu = arg.is_cpu and not body.simulated
    return recorder.add_input(nvfuser.define_tensor(fd, TensorSpec.of(arg), arg.stride(), is_cpu=is_cpu))


def _translate(body: Body, args: Sequence[Any], fd: Any) -> tuple[Graph, list[Any], list[Any]]:
    """The graph that is being recorded, and nvFuser's values for the inputs and the results."""
    recorder, values = Recorder(fd), nvfuser.value_map()
    for proxy, arg in zip(body.inputs, args):
        nvfuser.bind_input(proxy, _define_input(body, fd, recorder, proxy, arg), values)
    for line in body.lines:
        nvfuser.translate(nvfuser.line_on_cuda(line) if body.simulated else line, fd, values)
    return recorder.graph, [values[proxy] for proxy in body.inputs], [values[proxy] for proxy in body.results]


def define(body: Body, args: Sequence[Any]) -> Definition:
    """A definition that returns the results in new memory. nvFuser may split it into several kernels."""
    with nvfuser.defining() as fd:
        graph, _, results = _translate(body, args, fd)
        for result in results:
            fd.add_output(result)
    has_op = any(map(steps.step_of, body.lines))
    # A fused backward has slices and no op. Thunder's own reshapes alone are left as nvFuser knows them.
    hoists = graph.uses(["slice", "reshape"] if has_op else ["slice"])
    return (hoists and _with_views_hoisted(body, args, graph)) or _runnable(body, fd, graph, has_op)


def _runnable(body: Body, fd: Any, graph: Graph, has_op: bool) -> Definition:
    if body.simulated:
        return Definition(fd, graph, lambda values: evaluate(graph, values, body.device))
    # A translator that writes out a matrix product wants its epilogue in the same kernel.
    generates_products = has_op and graph.uses(["linear"])
    return Definition(fd, graph, nvfuser.launcher(fd, body.device.index, body.stock, generates_products))


def _with_views_hoisted(body: Body, args: Sequence[Any], graph: Graph) -> Definition | None:
    values = [*graph.inputs, *(value for node in graph.needed() for value in (*node.operands, *leaves(node.results)))]
    is_plain = all(0 < value.numel < math.inf and (value.node or value in graph.inputs) for value in values)
    if not is_plain or graph.writes or graph.uses(RANDOM | MATRIX_PRODUCTS):
        return None
    original = terms.from_graph(graph, args)
    outputs = hoist(original)
    needed = terms.in_order(outputs)
    if outputs == original and not any(term.is_thin_slice for term in needed):
        return None
    inputs = [term for term in needed if term.kind == "input"]
    with nvfuser.defining() as fd:
        recorder, defined = Recorder(fd), {}
        for term in inputs:
            position, layout = term.detail
            view = args[position] if layout is None else _view(args[position], layout)
            defined[term] = _define_input(body, fd, recorder, body.inputs[position], view)
        for result in terms.emit(outputs, fd, defined):
            fd.add_output(fd.ops.set(result) if result in defined.values() else result)
    run = _runnable(body, fd, recorder.graph, True).run
    views = [
        (position, layout if layout is not None and layout.shape != tuple(args[position].shape) else None)
        for position, layout in (term.detail for term in inputs)
    ]
    shapes = [None if new.shape == old.shape else old.shape for new, old in zip(outputs, original)]

    def run_on_views(given: Sequence[Any]) -> list[torch.Tensor]:
        results = run([given[i] if layout is None else _view(given[i], layout) for i, layout in views])
        return [result if shape is None else result.reshape(shape) for result, shape in zip(results, shapes)]

    return Definition(fd, recorder.graph, run_on_views)


def _view(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    return tensor.as_strided(layout.shape, layout.strides, tensor.storage_offset() + layout.offset)


def define_in_place(
    body: Body, args: Sequence[Any], returned: int, stores: Sequence[tuple[int, int]]
) -> Definition | None:
    """One kernel that returns the first `returned` results, and writes each (result, input) of `stores`.

    It is scheduled whole, because `execute` moves any write near a broadcast into a copy kernel of its own, and
    does not order a write after the reads of other kernels. None if it cannot be one safe kernel.
    """
    with nvfuser.defining() as fd:
        graph, inputs, results = _translate(body, args, fd)
        for result in results[:returned]:
            fd.add_output(fd.ops.set(result))
        for source, target in stores:
            fd.add_output(fd.ops.set(results[source]), alias_input=inputs[target])
        if not all(graph.can_overwrite(target) for _, target in graph.writes):
            return None
        if body.simulated:
            return _runnable(body, fd, graph, True)
        try:
            kernel = nvfuser.compile_whole(fd, args)
        except RuntimeError:
            # The automatic path rewrites a definition before scheduling it, and so takes more.
            kernel = None
    if kernel is None:
        return None

    def launch(values: Sequence[Any]) -> list[torch.Tensor]:
        outputs = kernel(values)[:returned]
        # So that autograd notices if a tensor that it saved was written.
        torch.autograd.graph.increment_version([values[target] for _, target in stores])
        return outputs

    return Definition(fd, graph, launch)
