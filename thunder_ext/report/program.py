"""The user's program as a graph of ops, read off the first trace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..planning.call import Call, call_of
from ..planning.flow import Flow
from ..planning.writes import destinations
from ..upstream import lines, traces
from ..upstream.proxies import Proxy
from ..upstream.steps import BoundSymbol


@dataclass(eq=False)
class Node:
    line: BoundSymbol
    # The nodes that made or last wrote what it reads, and the names of the trace's inputs among that.
    reads: list[Node] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    is_output: bool = False
    writes: bool = False

    @property
    def name(self) -> str:
        call = call_of(self.line)
        return lines.op_name(self.line) if call is None else call.description


def nodes_of(program: Sequence[BoundSymbol], inputs: set[str], outputs: Sequence[Proxy]) -> list[Node]:
    nodes: list[Node] = []
    makers: dict[str, Node] = {}
    for line in program:
        if lines.is_plumbing(line):
            continue
        names = [proxy.name for proxy in traces.unique(line.flat_proxy_args)]
        reads = dict.fromkeys(makers[name] for name in names if name in makers)
        nodes.append(node := Node(line, list(reads), [name for name in names if name in inputs]))
        written = [tensor for leaf in traces.primitives(line) for tensor in destinations(leaf)]
        node.writes = bool(written)
        makers.update((proxy.name, node) for proxy in (*line.flat_proxy_outs, *written))
    for proxy in outputs:
        if proxy.name in makers:
            makers[proxy.name].is_output = True
    return nodes


def calls_in(line: BoundSymbol) -> list[Call]:
    call = call_of(line)
    return [call] if call is not None else [inner for sub in line.subsymbols for inner in calls_in(sub)]


def with_gradients(program: Sequence[BoundSymbol], nodes: Sequence[Node]) -> set[Node]:
    """The nodes on a path from an input that needs a gradient to an output."""
    flow, needing = Flow(True), set()
    for line in program:
        outputs = flow.follow(line)
        if (call := call_of(line)) is not None and call.gradient is None:
            flow.discard(outputs)
        elif outputs:
            needing.add(id(line))
    reached = {node for node in nodes if node.is_output}
    for node in reversed(nodes):
        if node in reached and id(node.line) in needing:
            reached.update(node.reads)
    return {node for node in reached if id(node.line) in needing}


def why_removed(nodes: Sequence[Node], running: set[Node]) -> dict[Node, str]:
    """For each node that runs nowhere: "dead" if nothing needs it, and else "duplicate" or "simplified"."""
    needed = running | {node for node in nodes if node.is_output}
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.reads)
    reasons: dict[Node, str] = {}
    # Each value's name, where an equal op has computed it before.
    same: dict[str, str] = {}
    first: dict[str, Node] = {}
    for node in nodes:
        if node not in needed:
            reasons[node] = "dead"
            continue
        line = node.line
        arguments = [same.get(x.name, x.name) if isinstance(x, Proxy) else (x,) for x in line.flat_args]
        earlier = first.setdefault(repr((line.sym.id, arguments)), node)
        if node not in running:
            reasons[node] = "simplified" if earlier is node else "duplicate"
            same.update((new.name, old.name) for new, old in zip(line.flat_proxy_outs, earlier.line.flat_proxy_outs))
    return reasons
