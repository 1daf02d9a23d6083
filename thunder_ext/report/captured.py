"""The program of a function that Dynamo read, from the log of one call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ..frontends.dynamo import history, log
from ..frontends.dynamo.backend import Unseen, at_breaks
from ..frontends.dynamo.history import Checkpointed, Leg, Traced
from ..frontends.dynamo.ops import Op, arguments_in, examples_in, map_arguments
from ..frontends.dynamo.traceable import unpacks
from ..ops.operator import OpLike, is_function_class, look_up
from ..reasons import Reason, called_inside
from ..treatments import operator_of
from ..upstream import graphs, library, origins, sizes
from ..upstream.frames import Frame, headline
from ..upstream.proxies import TensorSpec, tensors
from ..upstream.steps import BoundSymbol
from .naming import Names, root_of, signature_of, state_of
from .program import Given, Node, Program, TracedLeg, UnfusedCall, calls_in

_BROKEN = "Dynamo made {} graphs, and what ran between them is not listed."
_NO_GRAPH = "The call ran eagerly, since Dynamo is turned off, as it is under a dispatch mode."
_ON_THE_CPU = 'Nothing fuses on the CPU. Move the tensors to a GPU, or use options={"simulate": True}.'
# The planner adds these lines for its own sake, under the origin of the op that follows.
_COPIES = ("eager_layout", "eager_copy", "separate_copy")


def program_of_call(fn: Callable[..., object], call: log.Call, frames: Sequence[Frame]) -> Program:
    """`frames` are those that were compiled for this function, with or without a graph."""
    program = Program()
    frames = [*dict.fromkeys([*(visit.graph.frame for visit in call.visits), *(f for f in frames if not f.has_graph)])]
    breaks = [*dict.fromkeys(headline(text) for frame in frames for text in frame.breaks)]
    is_whole = len(call.visits) == 1 and not breaks
    for index, (visit, legs) in enumerate(history.legs_of(call)):
        names = Names(fn, visit, is_first=index == 0)
        if index == 0:
            _add_arguments(program, fn, visit.graph.frame, names, is_whole)
        _Reader(program, names, visit).read_whole(legs)
    _add_state(program, fn, is_whole)
    for unseen in [*(found for frame in frames for found in at_breaks(frame)), *dict.fromkeys(call.eager)]:
        program.legs += _unseen_calls(unseen)
    program.notes += [_ON_THE_CPU] if program.nodes and all(map(_is_left_on_the_cpu, call.visits)) else []
    program.notes += [_NO_GRAPH] if call.is_unread else []
    program.notes += [_BROKEN.format(len(call.visits))] if len(call.visits) > 1 else []
    program.notes += [f"Dynamo broke its graph: {text}." for text in breaks]
    program.notes += [*dict.fromkeys(f"{unseen.reason}." for unseen in call.eager if not unseen.ops)]
    return program


def _is_left_on_the_cpu(visit: log.Visit) -> bool:
    values = examples_in((visit.schedule.inputs, visit.schedule.outputs))
    is_simulated = visit.graph.compiler.fuses_on(torch.device("cpu"))
    return not is_simulated and all(value.device.type == "cpu" for value in values)


def _unseen_calls(unseen: Unseen) -> list[UnfusedCall]:
    return [_unfused_call(op, unseen.reason, None, None) for op in unseen.ops]


def _unfused_call(target: OpLike, reason: Reason, source: str | None, node: Node | None) -> UnfusedCall:
    if isinstance(target := look_up(target), library.OpOverloadPacket):
        return UnfusedCall(library.name_of(target), "default", reason, source, node)
    op = operator_of(target)
    return UnfusedCall(op.name, op.overload, reason, source, node)


def _add_arguments(program: Program, fn: Callable[..., object], frame: Frame, names: Names, is_whole: bool) -> None:
    """Dynamo leaves out of its graph what no op reads."""
    for spelling, value in frame.arguments.items():
        if not names.is_of_the_module(spelling) and (name := names.written(spelling)):
            is_returned = spelling.startswith(tuple(frame.returned)) if is_whole else None
            kind = "argument" if isinstance(value, TensorSpec) else "constant"
            same_as = names.written(frame.repeated[spelling]) if spelling in frame.repeated else None
            program.inputs[name] = Given(name, kind, str(value), is_returned, same_as)
    passed = {root_of(name) for name in program.inputs}
    for name, parameter in signature_of(fn).parameters.items():
        if name not in passed and isinstance(parameter.default, (bool, int, float, str)):
            program.inputs[name] = Given(name, "constant", repr(parameter.default))


def _add_state(program: Program, fn: Callable[..., object], is_whole: bool) -> None:
    first: dict[int, str] = {}
    for name, kind, tensor in state_of(fn):
        same_as = first.setdefault(id(tensor), name)
        is_returned = False if is_whole else None
        # In the module's own order.
        program.inputs.pop(name, None)
        program.inputs[name] = Given(
            name, kind, str(TensorSpec.of(tensor)), is_returned, None if same_as == name else same_as
        )


class _Reader:
    def __init__(self, program: Program, names: Names, visit: log.Visit) -> None:
        self._program, self._names, self._visit = program, names, visit
        # What each of the graph's nodes stands for, and for a checkpoint what each of its results does.
        self._meanings: dict[object, Any] = {}

    def read_whole(self, legs: Sequence[Leg]) -> None:
        inputs = self._program.inputs
        for value in self._visit.schedule.inputs:
            assert isinstance(value, torch.fx.Node), "a whole graph takes only its placeholders"
            if isinstance(example := graphs.value_of(value), torch.Tensor) and not graphs.is_wrapped_float(value):
                name, kind = self._names.input(value)
                # Of two arguments that are one tensor, Dynamo takes whichever it meets first.
                name = (inputs[name].same_as if name in inputs else None) or name
                given = inputs.get(name) or Given(name, kind, "")
                inputs[name] = dataclasses.replace(given, type=self._type(example))
                self._meanings[value] = name
        self._read(legs)
        for meaning in self._meanings_of(self._visit.schedule.outputs):
            if isinstance(meaning, Node):
                meaning.is_output = True
            else:
                inputs[meaning] = dataclasses.replace(inputs[meaning], is_returned=True)

    def _meanings_of(self, tree: object) -> list[Any]:
        found = (self._meanings.get(leaf) for leaf in arguments_in(tree) if isinstance(leaf, fx.Node))
        return [meaning for meaning in arguments_in([*found]) if meaning is not None]

    def _type(self, example: torch.Tensor) -> str:
        values = self._visit.sizes

        def size(given: int | torch.SymInt) -> str:
            if isinstance(expression := graphs.expression_of(given), int):
                return str(expression)
            known = expression.free_symbols <= values.keys()
            return str(sizes.function_of(expression, [*values])([*values.values()])) if known else "?"

        return f"{str(example.dtype).removeprefix('torch.')}[{', '.join(map(size, example.shape))}]"

    def _read(self, legs: Sequence[Leg]) -> None:
        for leg in legs:
            if isinstance(leg, Traced):
                self._read_traced(leg)
            elif isinstance(leg, Checkpointed):
                body = leg.visit.schedule
                given = leg.op.args[1:]
                self._meanings |= {
                    value: self._meanings.get(x) for value, x in zip(body.inputs, given) if isinstance(x, fx.Node)
                }
                self._read(leg.legs)
                self._meanings[leg.op.node] = map_arguments(self._meanings.get, body.outputs)
            elif (node := self._node(leg)) is not None:
                self._program.legs += [node, *self._calls_of(leg, node)]

    def _calls_of(self, op: Op, node: Node) -> list[UnfusedCall]:
        find = self._visit.graph.compiler.find
        if op.reason and op.custom is not None and (not is_function_class(op.custom) or find.knows(op.custom)):
            return [_unfused_call(op.custom, op.reason, op.source, node)]
        inside = self._visit.graph.custom_ops_inside(op) if graphs.is_higher_order(op.func) else ()
        return [_unfused_call(target, called_inside(op.name), op.source, node) for target, _ in inside]

    def _read_traced(self, leg: Traced) -> None:
        compiled = leg.compiled
        first, given = compiled.forward_traces[0], (self._meanings.get(value) for value in leg.stretch.inputs)
        arguments = {proxy.name: meaning for proxy, meaning in zip(tensors(first.args), given) if meaning is not None}
        nodes = [*map(self._node, leg.stretch.ops)]

        def node_of(line: BoundSymbol) -> Node | None:
            origin = origins.origin_of(line)
            return None if origin is None or line.sym.name in _COPIES else nodes[origin.number]

        calls = [(call, node_of(line)) for line in first.bound_symbols for call in calls_in(line)]
        for call, node in calls:
            assert node is not None
            node.name = call.description
            node.is_differentiable &= call.gradient is not None
        backward = compiled.backward_traces[-1] if compiled.backward_traces else None
        self._program.legs.append(
            TracedLeg(compiled.forward_traces[-1], backward, node_of, arguments, calls, leg.names, compiled.binding)
        )

    def _node(self, op: Op) -> Node | None:
        """None for what is no op of the user's, such as taking one of several results."""
        if unpacks(op):
            whole = self._meanings.get(op.args[0])
            self._meanings[op.node] = op.call(whole, *op.args[1:]) if isinstance(whole, (tuple, list)) else whole
            return None
        results = examples_in(op.node)
        if not (results or op.destinations or op.custom or graphs.is_higher_order(op.func)):
            return None
        operands = self._meanings_of((op.args, op.kwargs))
        constants = map_arguments(lambda x: None if isinstance(x, fx.Node) else x, (op.args, op.kwargs))
        node = Node(
            op.name,
            op.source,
            self._names.module(op.node),
            tuple(map(self._type, results)),
            reads=[*dict.fromkeys(x for x in operands if isinstance(x, Node))],
            inputs=[*dict.fromkeys(x for x in operands if isinstance(x, str))],
            is_differentiable=op.modes.grad and any(x.requires_grad for x in results or examples_in(op.destinations)),
            formula=(op.custom or op.func, repr(constants)),
            operands=operands,
            reason=None if op.reason is None else op.reason.text,
        )
        self._program.nodes.append(node)
        self._meanings |= dict.fromkeys([op.node, *op.destinations], node)
        return node
