"""The user's program as a graph of ops, and the legs in which it ran."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from ..planning.call import Call, call_of
from ..reasons import Reason
from ..upstream.sizes import Binding
from ..upstream.steps import BoundSymbol
from ..upstream.traces import TraceCtx


@dataclass(eq=False)
class Node:
    name: str
    source: str | None
    module: str | None
    results: tuple[str, ...]
    # The nodes that made or last wrote what it reads, and the names of the inputs among that.
    reads: list[Node] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    is_output: bool = False
    # Whether a result of it needs a gradient.
    is_differentiable: bool = False
    # Its function and constants, and all its operands in order. Two ops that agree in these compute the same.
    formula: Hashable = None
    operands: Sequence[Node | str] = ()
    # Why it runs as it is, outside any trace.
    reason: str | None = None


@dataclass(frozen=True)
class Given:
    """An input. `is_returned` is None if that is not known."""

    name: str
    kind: str
    type: str
    is_returned: bool | None = False
    # The name of the input that is the same tensor, if one is listed before.
    same_as: str | None = None


@dataclass(frozen=True, eq=False)
class TracedLeg:
    forward: TraceCtx
    backward: TraceCtx | None
    node_of: Callable[[BoundSymbol], Node | None]
    # By proxy name, what each of its arguments stands for.
    arguments: Mapping[str, Node | str]
    calls: Sequence[tuple[Call, Node | None]]
    # The report's name for a region, where that is not the trace's.
    names: Mapping[str, str] = field(default_factory=dict)
    binding: Binding | None = None


@dataclass(frozen=True)
class UnfusedCall:
    """A call of a custom op outside any trace."""

    op: str
    overload: str
    reason: Reason
    source: str | None
    node: Node | None


@dataclass
class Program:
    nodes: list[Node] = field(default_factory=list)
    inputs: dict[str, Given] = field(default_factory=dict)
    # A node stands for itself, run as it is.
    legs: list[TracedLeg | Node | UnfusedCall] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Whether regions end at the next line, and not at the next that needs them.
    keeps_order: bool = True


def calls_in(line: BoundSymbol) -> list[Call]:
    call = call_of(line)
    return [call] if call is not None else [inner for sub in line.subsymbols for inner in calls_in(sub)]


def with_gradients(nodes: Sequence[Node]) -> set[Node]:
    """The nodes on a path from an input that needs a gradient to an output."""
    reached = {node for node in nodes if node.is_output}
    for node in reversed(nodes):
        if node in reached and node.is_differentiable:
            reached.update(node.reads)
    return {node for node in reached if node.is_differentiable}


def why_removed(nodes: Sequence[Node], running: set[Node]) -> dict[Node, str]:
    """For each node that runs nowhere: "dead" if nothing needs it, and else "duplicate" or "simplified"."""
    needed = running | {node for node in nodes if node.is_output}
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.reads)
    reasons: dict[Node, str] = {}
    # For each node, the first that computes the same.
    same: dict[Node | str, Node] = {}
    first: dict[Hashable, Node] = {}
    for node in nodes:
        if node not in needed:
            reasons[node] = "dead"
            continue
        earlier = first.setdefault((node.formula, *(same.get(x, x) for x in node.operands)), node)
        if node not in running:
            reasons[node] = "simplified" if earlier is node else "duplicate"
            same[node] = earlier
    return reasons
