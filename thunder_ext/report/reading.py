"""Reading one jitted function's last traces into an account."""

from __future__ import annotations

import linecache
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ..planning.call import Call, call_of
from ..regions.region import region_of
from ..upstream import compilation, lines, nvfuser, origins, steps, traces
from ..upstream.origins import Input, Origin
from ..upstream.proxies import Proxy, TensorProxy, TensorSpec, tensors
from ..upstream.steps import BoundSymbol
from .definitions import definition_of
from .model import Account, AddedReport, CallReport, InputReport, OpReport, RegionReport, ValueReport
from .places import Place, places_of
from .program import Node, calls_in, nodes_of, why_removed, with_gradients
from .remedies import remedy_for
from .traffic import bytes_saved

T = TypeVar("T")

_STORE, _COPIES = "write_in_place", ("eager_layout", "eager_copy", "separate_copy")
_UNSEEN = (
    "thunder_ext took no part in compiling some of this, so those ops are the lines that Thunder ended with, and dead "
    "ops and unused inputs are missing. Pass the arguments to explain to see them."
)
_LATE = "The ops before the first custom op have no module path. Pass the arguments to explain to see it."


def distinct(items: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))


def source_of(origin: Origin) -> tuple[str | None, str | None]:
    """Its "file:line", and the text there."""
    if not origin.file or not origin.line:
        return None, None
    return f"{origin.file}:{origin.line}", linecache.getline(origin.file, origin.line).strip() or None


class Reading:
    """Appends the function's ops, calls and regions to `account`, and holds its `inputs`.

    For a piece of a larger program, `prefix` starts its regions' names, `outer` has the input or the op that each of
    its arguments stands for, and `relocate` leads from its generated code to the user's.
    """

    def __init__(
        self,
        account: Account,
        jitted: Any,
        prefix: str = "",
        outer: Mapping[str, str | int] | None = None,
        relocate: Callable[[Origin], Origin] | None = None,
    ) -> None:
        found = compilation.last_traces(jitted)
        assert found is not None
        self._account, self._outer, self._relocate = account, outer, relocate
        self._first, self._last, self._last_backward = found[0][0], found[0][-1], (found[1] or [None])[-1]
        self._forward = list(places_of(self._last.bound_symbols, prefix))
        self._backward = list(places_of(self._last_backward.bound_symbols, prefix)) if found[1] else []
        self._keeps_order = compilation.jit_settings(jitted)[1].get("fusion_type") in (None, "consecutive")
        self._record = origins.record_of(self._first)
        self._given = self._record.inputs if self._record is not None else [*map(_unseen, tensors(self._first.args))]
        proxies = origins.by_history(self._first)
        self._proxies = {given.name: [proxy.name for proxy in given.among(proxies)] for given in self._given}
        # A tensor that has two names goes by the first.
        self._names = {proxy: name for name, held in reversed(self._proxies.items()) for proxy in held}
        self._read_ops()
        self._read_calls()
        self._labels = self._name_values()
        for places, regions, direction in (
            (self._forward, account.regions, "forward"),
            (self._backward, account.backward_regions, "backward"),
        ):
            regions += [self._region(places, index, direction) for index, place in enumerate(places) if place.is_region]
            added = [place for place in places if not place.is_region and self._node_of(place.members[0]) is None]
            account.added.extend(AddedReport(place.line.sym.name, direction, place.name) for place in added)
        self.inputs = self._read_inputs()
        note = _UNSEEN if self._record is None else _LATE if self._record.is_late and relocate is None else None
        if note is not None and note not in account.notes:
            account.notes.append(note)

    def _key(self, line: BoundSymbol) -> Any:
        return id(line) if self._record is None else origins.origin_of(line)

    def _node_of(self, line: BoundSymbol) -> Node | None:
        return self._helpers[id(line)] if id(line) in self._helpers else self._nodes.get(self._key(line))

    def _owners_of_helpers(self, nodes: Sequence[Node]) -> dict[int, Node | None]:
        """The planner emits these lines as late as it can, so the origin that they carry is some later op's."""
        owners: dict[int, Node | None] = {}
        makers: dict[str, Node | None] = {}
        for line in (line for place in self._forward for line in place.members):
            node = self._nodes.get(self._key(line))
            if line.sym.name in _COPIES:
                node = owners[id(line)] = None
            elif line.sym.name == _STORE:
                value, end = line.args[0].name, len(nodes) if node is None else nodes.index(node) + 1
                maker = makers.get(value)
                # The write that computed the value, or else the last one that copied it.
                copies = (n for n in reversed(nodes[:end]) if n.writes and (maker in n.reads or value in n.inputs))
                owners[id(line)] = maker if maker is not None and maker.writes else next(copies, None)
            makers.update((proxy.name, node) for proxy in line.flat_proxy_outs)
        return owners

    def _op_of(self, line: BoundSymbol) -> OpReport | None:
        node = self._node_of(line)
        return None if node is None else self._account.ops[self._ids[node]]

    def _outer_of(self, proxy: str) -> str | int:
        name = self._names[proxy]
        return name if self._outer is None else self._outer.get(name, name)

    def _read_ops(self) -> None:
        program, returned = self._first.bound_symbols, self._first.bound_symbols[-1].flat_proxy_args
        if self._record is None:
            program = [line for place in (*self._forward, *self._backward) for line in place.members]
            returned = lines.outputs(self._last)
        nodes = nodes_of(program, set(self._names), returned)
        self._nodes = {self._key(node.line): node for node in nodes}
        self._ids = {node: index for index, node in enumerate(nodes, len(self._account.ops))}
        self._helpers = self._owners_of_helpers(nodes)
        differentiated = with_gradients(program, nodes) if self._backward else set()
        # Otherwise an op that is in the backward with no gradient is only computed again there.
        is_hidden = self._record is None or any(node.writes for node in nodes)
        forward, backward = self._places_by_node(self._forward), self._places_by_node(self._backward)
        removed = why_removed(nodes, {*forward, *backward})
        # Before `relocate`, by op id.
        self.origins = {self._ids[n]: origins.origin_of(n.line) or origins.stock_origin(n.line) for n in nodes}
        for node, index in self._ids.items():
            origin = self.origins[index] if self._relocate is None else self._relocate(self.origins[index])
            outer = [*map(self._outer_of, node.inputs)]
            self._account.ops.append(
                OpReport(
                    index,
                    node.name,
                    *source_of(origin),
                    origin.module,
                    inputs=distinct(x for x in outer if isinstance(x, str)),
                    reads=distinct([*(x for x in outer if isinstance(x, int)), *(self._ids[x] for x in node.reads)]),
                    results=tuple(str(TensorSpec.of(tensor)) for tensor in traces.tensor_outputs(node.line)),
                    is_output=node.is_output,
                    forward=distinct(forward.get(node, ())),
                    backward=distinct(backward.get(node, ())),
                    has_gradient=node in differentiated or (node in backward and is_hidden),
                    removed=removed.get(node),
                )
            )

    def _places_by_node(self, places: Sequence[Place]) -> dict[Node, list[str]]:
        found = defaultdict(list)
        for place in places:
            for node in filter(None, map(self._node_of, place.members)):
                found[node].append(place.name)
        return found

    def _read_calls(self) -> None:
        # A cheap call can be repeated in a later region; its first place counts.
        places = {call: p for p in reversed(self._forward) for line in p.members for call in calls_in(line)}
        self._calls = {
            call: self._call(call, places.get(call), self._op_of(line))
            for line in self._first.bound_symbols
            for call in calls_in(line)
        }
        self._account.calls.extend(self._calls.values())

    def _call(self, call: Call, place: Place | None, op: OpReport | None) -> CallReport:
        reason, in_region = call.reason, place is not None and place.is_region
        if reason is None and not in_region:
            reason = "nvFuser's pass left it alone" if place else "its result is never used, so it was removed"
        if place is not None and (region := region_of(place.line)) is not None:
            reason = region.failure
        return CallReport(
            op=call.invocation.op.name,
            overload=call.invocation.op.overload,
            fused=reason is None,
            reason=reason,
            region=place.name if place is not None and reason is None else None,
            source=op.source if op is not None and self._relocate is not None else call.source,
            backward=None if call.gradient is None else call.gradient.kind,
            backward_reason=call.backward_reason,
            remedy=remedy_for(reason),
            module=None if op is None else op.module,
            op_id=None if op is None else op.id,
        )

    def _read_inputs(self) -> list[InputReport]:
        readers: dict[str, list[int]] = defaultdict(list)
        forward: dict[str, list[str]] = defaultdict(list)
        backward: dict[str, list[str]] = defaultdict(list)
        for node, index in self._ids.items():
            for name in node.inputs:
                readers[name].append(index)
        for places, takers in ((self._forward, forward), (self._backward, backward)):
            for place in places:
                for proxy in place.line.flat_proxy_args:
                    takers[proxy.name].append(place.name)
        returned = {proxy.name for proxy in self._first.bound_symbols[-1].flat_proxy_args}

        def report(given: Input) -> InputReport:
            if isinstance(given.value, str):
                return InputReport(given.name, "constant", given.value, None, (), (), ())
            held = self._proxies[given.name]
            ids = distinct(index for name in held for index in readers[name])
            places = [distinct(place for name in held for place in takers[name]) for takers in (forward, backward)]
            used = any(self._account.ops[index].removed != "dead" for index in ids) or not returned.isdisjoint(held)
            return InputReport(given.name, given.kind, str(given.value), used, ids, *places)

        return [*map(report, self._given)]

    def _name_values(self) -> dict[str, str]:
        """The user's name for each value of the final traces."""
        outer = {proxy: self._outer_of(proxy) for proxy in self._names}
        labels = {proxy: x if isinstance(x, str) else self._account.ops[x].label for proxy, x in outer.items()}
        for places, prefix in ((self._forward, ""), (self._backward, "grad via ")):
            for line in (line for place in places for line in place.members):
                if (op := self._op_of(line)) is not None:
                    label = prefix + op.label
                else:
                    # In the forward, such a line is a copy or a view.
                    read = (labels.get(tensor.name) for tensor in traces.tensor_inputs(line))
                    label = "sum of grads" if prefix else next(filter(None, read), line.sym.name)
                for proxy in line.flat_proxy_outs:
                    labels.setdefault(proxy.name, label)
        if self._last_backward is not None:
            taken, given = lines.gradients(self._last, self._last_backward)
            for value, grad in (*given, *taken):
                labels[grad.name] = f"grad of {labels.get(value.name, value.name)}"
        return labels

    def _value(self, proxy: Proxy) -> ValueReport:
        name = self._labels.get(proxy.name, proxy.name)
        if isinstance(proxy, TensorProxy):
            return ValueReport(name, str(TensorSpec.of(proxy)), nvfuser.byte_count([proxy]))
        return ValueReport(name, getattr(proxy, "python_type", object).__name__, 0)

    def _region(self, places: Sequence[Place], index: int, direction: str) -> RegionReport:
        line, region = places[index].line, region_of(places[index].line)
        kernels = None if region is None else region.kernels()
        # A write that was merged into the region is a result too.
        written = [sub.args[1] for sub in line.subsymbols if sub.sym.name == _STORE]
        failure = None if region is None else region.failure
        return RegionReport(
            name=places[index].name,
            ops=tuple(sub.sym.name for sub in line.subsymbols),
            op_ids=tuple(sorted({op.id for op in map(self._op_of, line.subsymbols) if op is not None})),
            inputs=tuple(map(self._value, line.flat_proxy_args)),
            outputs=tuple(map(self._value, (*line.flat_proxy_outs, *written))),
            bytes_saved=0 if failure else bytes_saved(line, self._node_of),
            ended_by="its write in place" if written else self._ender(line, places[index + 1 :], direction),
            kernels=None if kernels is None else tuple(kernels),
            choice=None if region is None else region.choice,
            failure=failure,
            _define=definition_of(line),
        )

    def _ender(self, region: BoundSymbol, later: Sequence[Place], direction: str) -> str:
        made = {proxy.name for proxy in region.flat_proxy_outs}
        # Fusion by dataflow goes past the lines that need nothing of the region.
        needing = (place for place in later if any(proxy.name in made for proxy in place.line.flat_proxy_args))
        ender = next(iter(later) if self._keeps_order else needing, None)
        if ender is None:
            return f"the end of the {direction}" if self._outer is None else "the end of its piece of the graph"
        if ender.is_region and "_" in ender.name and ender.name.split("_")[0] == region.sym.name.split("_")[0]:
            return "its length: a long region is cut into parts, which compile sooner"
        if ender.is_region:
            return f"a line before {ender.name} that computes no tensor, or that Thunder then moved or removed"
        line, op = ender.line, self._op_of(ender.members[0])
        label = line.sym.name if op is None else op.label
        if (call := call_of(line)) is not None and call in self._calls:
            return f"{label}, which is not fused: {self._calls[call].reason}"
        if (step := steps.step_of(line)) is not None and step.barrier:
            return f"{label}, which has to keep its order with a write in place"
        if op is not None and direction == "backward":
            label = f"the backward of {label}"
        elif op is not None and len(op.forward) > 1:
            label = f"a part of {label}"
        return f"{label}, which runs on {ender.name}"


def _unseen(proxy: Any) -> Input:
    return Input(proxy.name, "argument", TensorSpec.of(proxy), (proxy.history,))
