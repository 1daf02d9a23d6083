"""Adding a recorded graph to a new definition, in a form that keeps clear of nvFuser's faults."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..upstream import nvfuser
from ..upstream.nvfuser_types import FusionDefinition, NvValue
from ..upstream.proxies import leaves
from .apart import steps_apart
from .expanding import Unexpanded, mixes_expanded_dimensions
from .graph import ELEMENTWISE, REDUCTIONS, Graph, Node, Value, view_source
from .repeated_rows import RepeatedRows
from .repeats import reordered_repeats
from .widening import needed_for_each_reader

Values = dict[Value, NvValue]


def add_as_it_is(graph: Graph, fd: FusionDefinition, inputs: Values) -> None:
    values = dict(inputs)
    for node in graph.needed():
        values.update(_results(node, node.add_to(fd, [values[x] for x in node.operands])))
    _add_outputs(graph, fd, values, inputs)


def add_on_copies(graph: Graph, fd: FusionDefinition, inputs: Values) -> Values:
    """Only copies touch memory: each input is read once, and no thread reads what another is to write.

    Returns the value for each of the graph's. That of an input or a result is the copy.
    """
    values = {x: fd.ops.set(given) if x.dtype and graph.reads(x) else given for x, given in inputs.items()}
    for node in graph.needed():
        operands = [values[x] for x in node.operands]
        if node.op in REDUCTIONS:
            # It fills its operand's unused places with its own first value, and its result may not meet a broadcast.
            values[node.result] = fd.ops.set(node.add_to(fd, [fd.ops.set(*operands)]))
        else:
            values.update(_results(node, node.add_to(fd, operands)))
    values.update({x: fd.ops.set(values[x]) for x in graph.results})
    _add_outputs(graph, fd, values, inputs)
    return values


def add_for_the_segmenter(graph: Graph, fd: FusionDefinition, inputs: Values, *, has_open_sizes: bool) -> None:
    values = _Segmented(graph, fd, inputs, has_open_sizes=has_open_sizes).values
    for value in _interleaved(graph):
        nvfuser.lay_out_in_order(values[value])
    _add_outputs(graph, fd, values, inputs)


class _Segmented:
    def __init__(self, graph: Graph, fd: FusionDefinition, inputs: Values, *, has_open_sizes: bool) -> None:
        self._graph, self._fd, self.values = graph, fd, dict(inputs)
        repeated = RepeatedRows(graph)
        # nvFuser never moves a repeat past the end of a kernel.
        self._apart = steps_apart(graph) | reordered_repeats(graph) | repeated.drawn
        self._copied = needed_for_each_reader(graph) - self._apart
        self._unexpanded = Unexpanded(fd, has_open_sizes=has_open_sizes) if mixes_expanded_dimensions(graph) else None
        for node in graph.needed():
            steps = repeated.copies.get(node, ())
            # nvFuser joins reductions that start from the same tensor.
            own = self._again(steps, is_cut_off=any(step.op in REDUCTIONS for step in steps))
            self.values.update(self._added(node, own))
        self.values.update({x: self._again(steps, is_cut_off=True)[x] for x, steps in repeated.tied.items()})

    def _again(self, steps: Sequence[Node], *, is_cut_off: bool) -> Values:
        read = dict.fromkeys(x for step in steps for x in step.operands if x.dtype and x.node not in steps)
        own = {x: self._fd.ops.segment_set(self.values[x]) for x in read} if is_cut_off else {}
        for step in steps:
            own.update(self._added(step, own))
        return {x: value for x, value in own.items() if x not in read}

    def _added(self, node: Node, own: Mapping[Value, NvValue]) -> Values:
        """`own` are the values that are for this step's sake alone."""
        ops, given = self._fd.ops, dict(own)
        for x in dict.fromkeys(node.operands):
            if x.node and x.node in self._copied and x not in own:
                given.update(self._added(x.node, own))
        operands = [given[x] if x in given else self.values[x] for x in node.operands]
        stands_apart = node in self._apart
        # A view of an input costs nothing in a segment of its own.
        if stands_apart and node.op == "permute" and view_source(node.operands[0]) not in self._graph.inputs:
            return _results(node, node.add_to(self._fd, [ops.segment_set(operands[0]), *operands[1:]]))
        made = self._unexpanded.add(node, operands) if self._unexpanded else node.add_to(self._fd, operands)
        return _results(node, ops.segment_set(made) if stands_apart else made)


def _interleaved(graph: Graph) -> list[Value]:
    """The outputs whose pairs come from a choice. nvFuser would store a dimension that no input has outermost."""
    if not graph.uses(["iota"]) or any(value.shape[-1:] == (2,) for value in graph.inputs):
        return []
    computed = (value for value in graph.outputs if value.node and value.node.op in ELEMENTWISE)
    return [value for value in computed if value.shape[-1:] == (2,) and not value.broadcast]


def _results(node: Node, made: NvValue | Iterable[NvValue]) -> Values:
    return dict(zip(leaves(node.results), leaves(made)))


def _add_outputs(graph: Graph, fd: FusionDefinition, values: Values, inputs: Values) -> None:
    for value in graph.outputs:
        fd.add_output(values[value])
    for value, target in graph.writes:
        fd.add_output(values[value], alias_input=inputs[target])
