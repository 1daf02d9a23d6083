"""The program of a function that Thunder's own interpreter read. Its ops are the lines that Thunder ended with."""

from __future__ import annotations

from collections.abc import Sequence

from ..planning.call import call_of
from ..upstream import lines, traces
from ..upstream.proxies import TensorSpec, tensors
from ..upstream.traces import TraceCtx
from .places import places_of
from .program import Given, Node, Program, TracedLeg, calls_in

_NOTE = (
    "Thunder's own interpreter read this function, so its ops are the lines that Thunder ended with, and dead ops and "
    "unused inputs are missing. Pass the arguments to explain to see them."
)


def program_of_traces(forwards: Sequence[TraceCtx], backwards: Sequence[TraceCtx]) -> Program:
    program = Program(notes=[_NOTE])
    forward, backward = forwards[-1], backwards[-1] if backwards else None
    returned = {proxy.name for proxy in lines.outputs(forward)}
    for proxy in tensors(forwards[0].args):
        program.inputs[proxy.name] = Given(proxy.name, "argument", str(TensorSpec.of(proxy)), proxy.name in returned)
    makers: dict[str, Node] = {}
    nodes: dict[int, Node] = {}
    for trace in filter(None, (forward, backward)):
        for line in (line for place in places_of(trace.bound_symbols, {}) for line in place.members):
            names, call = [proxy.name for proxy in traces.unique(line.flat_proxy_args)], call_of(line)
            node = nodes[id(line)] = Node(
                lines.op_name(line) if call is None else call.description,
                traces.location(line),
                None,
                tuple(str(TensorSpec.of(tensor)) for tensor in traces.tensor_outputs(line)),
                reads=[*dict.fromkeys(makers[name] for name in names if name in makers)],
                inputs=[name for name in names if name in program.inputs],
                is_output=any(proxy.name in returned for proxy in line.flat_proxy_outs),
                formula=id(line),
            )
            program.nodes.append(node)
            makers.update((proxy.name, node) for proxy in line.flat_proxy_outs)
    final = {
        call: nodes.get(id(line))
        for place in places_of(forward.bound_symbols, {})
        for line in place.members
        for call in calls_in(line)
    }
    calls = [(call, final.get(call)) for line in forwards[0].bound_symbols for call in calls_in(line)]
    arguments = {name: name for name in program.inputs}
    program.legs.append(TracedLeg(forward, backward, lambda line: nodes.get(id(line)), arguments, calls))
    return program
