"""Reading a `thunderfx` function, which is graphs in pieces, into one account."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ..upstream import graphs, names
from ..upstream.graphs import Graph, Piece
from ..upstream.origins import Origin
from ..upstream.proxies import TensorSpec, tensors
from .model import Account, CallReport, InputReport, OpReport
from .reading import Reading, distinct, source_of
from .remedies import remedy_for

_INDUCTOR = "inductor"
_BROKEN = (
    "Dynamo made {} graphs. Each is listed once, under the names of the function in which it begins, and what ran "
    "between them is not listed."
)


def read_graphs(account: Account, fn: Any, found: Sequence[Graph]) -> None:
    inputs: dict[str, InputReport] = {}
    jitted = [piece for graph in found for piece in graph.pieces if piece.jitted is not None]
    for graph in found:
        # What each of the graph's nodes stands for: an input's name, or an op's id.
        meanings: dict[str, str | int] = {}
        for node, name, kind in graph.inputs():
            meanings[node.name] = name
            inputs.setdefault(name, InputReport(name, kind, _type(graphs.value_of(node)), False, (), (), ()))
        start = len(account.ops)
        for piece in graph.pieces:
            if piece.jitted is None:
                uses = _read_inductors(account, graph, piece, meanings)
            else:
                uses = _read_thunders(
                    account, graph, piece, f"part{jitted.index(piece)}." * (len(jitted) > 1), meanings
                )
            for use in uses:
                if use.name in inputs:
                    inputs[use.name] = _joined(inputs[use.name], use)
        outputs = {meanings.get(x.name) for x in graph.whole.graph.find_nodes(op="output")[0].all_input_nodes}
        account.ops[start:] = [dataclasses.replace(op, is_output=op.id in outputs) for op in account.ops[start:]]
    account.inputs.extend([*inputs.values(), *_left_out(fn, inputs, len(found) == 1)])
    if len(found) > 1:
        account.notes.append(_BROKEN.format(len(found)))


def _read_thunders(
    account: Account, graph: Graph, piece: Piece, prefix: str, meanings: dict[str, str | int]
) -> list[InputReport]:
    nodes, by_line = list(piece.module.graph.nodes), graphs.nodes_by_line(piece.module)
    parameters = names.signature_of(piece.module).parameters
    outer = {name: meanings[node.name] for name, node in zip(parameters, nodes) if node.name in meanings}

    def node_at(origin: Origin) -> Node | None:
        return by_line.get((origin.file or "", origin.line or 0))

    def relocate(origin: Origin) -> Origin:
        return Origin(None, None, None) if (node := node_at(origin)) is None else graph.origin_of(node)

    reading = Reading(account, piece.jitted, prefix, outer, relocate)
    made = {node: index for index, origin in reading.origins.items() if (node := node_at(origin)) is not None}
    for node in nodes:
        if node in made:
            meanings[node.name] = made[node]
        else:
            _pass_on(node, meanings)
    renamed = [(outer.get(use.name), use) for use in reading.inputs]
    return [dataclasses.replace(use, name=name) for name, use in renamed if isinstance(name, str)]


def _pass_on(node: Node, meanings: dict[str, str | int]) -> None:
    """A node that is no op of its own, as an index into a tuple, stands for what it reads."""
    if known := [meanings[x.name] for x in node.all_input_nodes if x.name in meanings]:
        meanings[node.name] = known[0]


def _read_inductors(account: Account, graph: Graph, piece: Piece, meanings: dict[str, str | int]) -> list[InputReport]:
    # Inductor rewrites the graph that it is given, so the nodes are taken from the whole one.
    own = {node.name for node in piece.module.graph.nodes if node.op.startswith("call")}
    uses = []
    for node in (node for node in graph.whole.graph.nodes if node.name in own):
        given, results = node.all_input_nodes, tensors(graphs.value_of(node))
        unpacks = node.target is operator.getitem and not isinstance(graphs.value_of(given[0]), torch.Tensor)
        if unpacks or not (results or graphs.custom_op_of(node) or node.target is operator.setitem):
            _pass_on(node, meanings)
            continue
        origin, read = graph.origin_of(node), [meanings[x.name] for x in given if x.name in meanings]
        custom, places, trains = graphs.custom_op_of(node), (_INDUCTOR,), any(x.requires_grad for x in results)
        name = getattr(node.target, "__name__", str(node.target)) if custom is None else custom[0]
        op = OpReport(
            len(account.ops),
            name if custom is None or custom[1] == "default" else ".".join(custom),
            *source_of(origin),
            origin.module,
            inputs=distinct(x for x in read if isinstance(x, str)),
            reads=distinct(x for x in read if isinstance(x, int)),
            results=tuple(map(_type, results)),
            is_output=False,
            forward=places,
            backward=places if trains else (),
            has_gradient=trains,
            removed=None,
        )
        account.ops.append(op)
        meanings[node.name] = op.id
        uses += [InputReport(name, "", "", True, (op.id,), places, ()) for name in op.inputs]
        if custom is not None:
            account.calls.append(_left_to_inductor(op, *custom, graph.why_split(node)))
    return uses


def _left_to_inductor(op: OpReport, name: str, overload: str, why: str | None) -> CallReport:
    reason = "ThunderFX left it to Inductor" + (f": {' '.join(why.split())[:300]}" if why else "")
    backward = "original" if op.backward else None
    return CallReport(
        name, overload, False, reason, None, op.source, backward, None, remedy_for(reason), op.module, op.id
    )


def _type(tensor: torch.Tensor) -> str:
    return str(TensorSpec.of(tensor))


def _joined(one: InputReport, other: InputReport) -> InputReport:
    return dataclasses.replace(
        one,
        used=one.used or other.used,
        readers=distinct(one.readers + other.readers),
        forward=distinct(one.forward + other.forward),
        backward=distinct(one.backward + other.backward),
    )


def _left_out(fn: Any, inputs: dict[str, InputReport], is_whole: bool) -> list[InputReport]:
    """Dynamo drops what no op reads, and keeps no trace of it."""
    found = []
    taken = {name.split("[")[0].split(".")[0] for name, given in inputs.items() if given.kind == "argument"}
    for name, parameter in names.signature_of(fn).parameters.items():
        if name not in taken and parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL:
            found.append(InputReport(name, "argument", "unknown", None, (), (), ()))
    if isinstance(module := getattr(fn, "__self__", fn), torch.nn.Module):
        state = names.state_of(module, "")
        # A weight that Dynamo reached by another path may be any of those that seem to be left out.
        known = {name for name, _, _ in state}
        is_whole &= all(name in known for name, given in inputs.items() if given.kind in ("parameter", "buffer"))
        tied = {id(tensor): inputs[name] for name, _, tensor in state if name in inputs}
        for name, kind, tensor in state:
            unused = InputReport(name, kind, _type(tensor), False if is_whole else None, (), (), ())
            found += [dataclasses.replace(tied.get(id(tensor), unused), name=name)] * (name not in inputs)
    return found
