"""Moving a fused backward's reductions into the forward, if none of them needs a gradient.

The forward mostly has the same ones, as for a cross-entropy's log-sum-exp, and the backward is then pointwise.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..ir.evaluate import evaluate
from ..ir.graph import RANDOM, REDUCTIONS, VIEWS, Graph, Node, Recorder, Value, view_source
from ..lowering.lowering import on_cuda
from ..lowering.mirror import Adder
from ..ops.layout import Layout
from ..upstream import nvfuser, steps
from ..upstream.nvfuser_types import FusionDefinition, NvValue
from ..upstream.proxies import TensorProxy, TensorSpec, leaves

# What is saved has at most this share of the elements that it sums up.
_LARGEST_SHARE = 1 / 8


class _Half(steps.Step):
    """Both halves are whole lines. Thunder would drop a rounding from their own steps, and maybe from only one."""

    def __init__(self, name: str, graph: Graph, device: torch.device) -> None:
        super().__init__(steps.helper_symbol(name))
        self.graph, self._device = graph, device

    def new_outputs(self) -> tuple[TensorProxy, ...]:
        return tuple(TensorSpec(x.shape, x.dtype, self._device).proxy() for x in self.graph.outputs if x.dtype)

    def run(self, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(result.contiguous() for result in evaluate(self.graph, args, self._device))

    def add_to(self, fd: FusionDefinition, operands: Sequence[NvValue]) -> list[NvValue]:
        values = dict(zip(self.graph.inputs, operands))
        for node in self.graph.nodes:
            values.update(zip(leaves(node.results), leaves(node.add_to(fd, [values[x] for x in node.operands]))))
        return [values[output] for output in self.graph.outputs]


@dataclass(frozen=True)
class Halves:
    name: str
    device: torch.device
    # Its inputs are the op's, the op's outputs and the cotangents.
    whole: Graph
    # For each wanted input. None if it gets no gradient.
    gradients: Sequence[Value | None]
    saved: Sequence[Value]

    def forward(self, inputs: Sequence[TensorProxy]) -> list[TensorProxy]:
        """Trace what is saved."""
        results = self._traced("statistics", dict(zip(self.whole.inputs, inputs)), self.saved)
        steps.mark_costly(steps.last_line())
        return [results[value] for value in self.saved]

    def backward(self, given: Sequence[TensorProxy], saved: Sequence[TensorProxy]) -> list[TensorProxy | None]:
        known = dict(zip([*self.whole.inputs, *self.saved], [*given, *saved]))
        results = self._traced("gradients", known, self.whole.outputs)
        return [gradient and results[gradient] for gradient in self.gradients]

    def _traced(
        self, role: str, known: Mapping[Value, TensorProxy], outputs: Sequence[Value]
    ) -> dict[Value, TensorProxy]:
        nodes, reads = _between(self.whole, known, outputs)
        line = _Half(f"{self.name}_{role}", Graph(reads, nodes, [*outputs]), self.device)
        nvfuser.claim(line.symbol, _translate, _is_ours)
        return dict(zip(outputs, line.emit(*(known[value] for value in reads))))


def halves_of(name: str, add: Adder, specs: Sequence[TensorSpec], input_count: int) -> Halves | None:
    """`add` gives the gradients from tensors like `specs`, of which the first are the op's inputs.

    No size may vary, since the shapes of what is saved are known only as numbers.
    """
    if len({spec.device for spec in specs}) != 1:
        return None
    with nvfuser.defining() as fd:
        recorder = Recorder(fd)
        defined = [nvfuser.define_tensor(fd, spec, Layout.contiguous(spec.shape).strides) for spec in on_cuda(specs)]
        try:
            gradients = [*map(recorder.value_of, leaves(add(fd, [*map(recorder.add_input, defined)])))]
        except RuntimeError:
            return None  # Its region will report that.
    whole = recorder.graph
    whole.outputs = [*dict.fromkeys(filter(None, gradients))]
    sources = {*map(view_source, whole.outputs)} - {*whole.inputs}
    is_plain = whole.spelling() is not None and all(value.numel < float("inf") for value in whole.values())
    if not is_plain or whole.uses(RANDOM) or len(sources) < len(whole.outputs):
        return None
    saved = _statistics(whole, input_count)
    return Halves(name, specs[0].device, whole, gradients, saved) if saved else None


def _statistics(whole: Graph, input_count: int) -> list[Value]:
    """The small tensors that would spare the graph all its reductions, if the first inputs alone give them."""
    late, reduced = {*whole.inputs[input_count:]}, set[Value]()
    reductions = [node for node in whole.needed() if node.op in REDUCTIONS]
    for node in whole.needed():
        if not late.isdisjoint(node.operands):
            late.update(leaves(node.results))
        elif node.op in REDUCTIONS or not reduced.isdisjoint(node.operands):
            reduced.update(leaves(node.results))
    if not reductions or any(node.result in late for node in reductions):
        return []
    most = max(node.result.numel for node in reductions)
    small = {x for x in reduced if x.dtype and x.numel <= most and x.node and x.node.op not in VIEWS}
    saved = [value for value in _between(whole, small, whole.outputs)[1] if value in small]
    pays = most <= _LARGEST_SHARE * max(node.operands[0].numel for node in reductions)
    return saved if pays and small.isdisjoint(map(view_source, whole.outputs)) else []


def _between(whole: Graph, known: Collection[Value], outputs: Sequence[Value]) -> tuple[list[Node], list[Value]]:
    """The steps from the known values to the outputs, and the known values that they read."""
    wanted, nodes = dict.fromkeys(outputs), []
    for node in reversed(whole.nodes):
        if any(result in wanted and result not in known for result in leaves(node.results)):
            nodes.append(node)
            wanted.update(dict.fromkeys(node.operands))
    return nodes[::-1], [value for value in reversed(wanted) if value in known]


def _is_ours(*args: object, step: steps.Step) -> bool:
    return isinstance(step, _Half)


def _translate(
    *args: TensorProxy, step: _Half, fd: FusionDefinition, lc_to_nv_map: Mapping[TensorProxy, NvValue]
) -> list[NvValue]:
    return step.add_to(fd, [lc_to_nv_map[tensor] for tensor in args])
