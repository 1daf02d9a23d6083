"""Reading where each op of a program went into an account."""

from __future__ import annotations

import contextlib
import linecache
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..lowering.derived import source_of
from ..partition.costs import byte_count
from ..planning.call import Call, call_of
from ..planning.few_rows import is_a_sum
from ..planning.products import ACTIVATED_LINEAR
from ..reasons import Reason
from ..runtime.region import region_of
from ..upstream import lines, steps, traces
from ..upstream.proxies import Proxy, TensorProxy, TensorSpec
from .definitions import definition_of
from .model import Account, AddedReport, CallReport, InputReport, OpReport, RegionReport, ValueReport
from .places import Place, places_of
from .program import Given, Node, Program, TracedLeg, UnfusedCall, calls_in, why_removed, with_gradients
from .traffic import bytes_saved

T = TypeVar("T")

_STORE, _TORCH = "write_in_place", "torch"
_UNUSED = Reason("its result is never used, so it was removed", "Nothing is lost. Use the result, or delete the call.")
_LEFT_ALONE = Reason(
    "nvFuser's pass left it alone",
    "Unset NVFUSER_OPTIMIZATION_FUEL, and list no executor that takes the op before nvFuser.",
)


def distinct(items: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))


@dataclass(frozen=True, eq=False)
class _Stop:
    """A place of a leg, or an op that ran as it is."""

    name: str
    nodes: Sequence[Node | None]
    # The inputs that it takes, by name.
    takes: Sequence[str]
    leg: TracedLeg | None = None
    place: Place | None = None

    @property
    def is_region(self) -> bool:
        return self.place is not None and self.place.is_region


def _stops(leg: TracedLeg | Node | UnfusedCall, *, is_backward: bool) -> list[_Stop]:
    if isinstance(leg, UnfusedCall):
        return []
    if isinstance(leg, Node):
        return [_Stop(_TORCH, [leg], () if is_backward else leg.inputs)]
    trace, found = leg.backward if is_backward else leg.forward, []
    for place in places_of(trace.bound_symbols, leg.names) if trace is not None else ():
        taken = (leg.arguments.get(proxy.name) for proxy in place.line.flat_proxy_args)
        takes = [name for name in taken if isinstance(name, str)]
        found.append(_Stop(place.name, [*map(leg.node_of, place.members)], takes, leg, place))
    return found


class Reading:
    """Fills `account`."""

    def __init__(self, account: Account, program: Program) -> None:
        self._account, self._program = account, program
        self._ids = {node: index for index, node in enumerate(program.nodes)}
        self._differentiated = with_gradients(program.nodes)
        self._forward = [stop for leg in program.legs for stop in _stops(leg, is_backward=False)]
        trained = [leg for leg in program.legs if not isinstance(leg, Node) or leg in self._differentiated]
        self._backward = [stop for leg in reversed(trained) for stop in _stops(leg, is_backward=True)]
        self._labels: dict[TracedLeg, dict[str, str]] = {}
        self._calls: dict[tuple[TracedLeg, Call], CallReport] = {}
        self._read_ops()
        self._read_calls()
        self._read_regions(self._forward, account.regions, "forward")
        self._read_regions(self._backward, account.backward_regions, "backward")
        self._read_inputs()
        account.notes.extend([*self._notes_on_epilogues(), *program.notes])

    def _op_of(self, node: Node | None) -> OpReport | None:
        return None if node is None else self._account.ops[self._ids[node]]

    def _notes_on_epilogues(self) -> list[str]:
        stops = (stop for stop in self._forward if stop.place and stop.place.line.sym.name == ACTIVATED_LINEAR)
        names = distinct(node.name for stop in stops if (node := stop.nodes[1]) is not None)
        return [f"Left to the linear before it, as cuBLASLt's epilogue: {', '.join(names)}."] if names else []

    def _read_ops(self) -> None:
        forward, backward = _by_node(self._forward), _by_node(self._backward)
        removed = why_removed(self._program.nodes, {*forward, *backward})
        for node, index in self._ids.items():
            file, _, line = (node.source or ":0").rpartition(":")
            self._account.ops.append(
                OpReport(
                    index,
                    node.name,
                    node.source,
                    linecache.getline(file, int(line)).strip() or None,
                    node.module,
                    inputs=tuple(node.inputs),
                    reads=tuple(self._ids[other] for other in node.reads),
                    results=node.results,
                    is_output=node.is_output,
                    forward=distinct(forward.get(node, ())),
                    backward=distinct(backward.get(node, ())),
                    has_gradient=node in self._differentiated or (node in backward and node not in forward),
                    removed=removed.get(node),
                    reason=node.reason,
                )
            )

    def _read_calls(self) -> None:
        # A cheap call can be repeated in a later region; its first place counts.
        places = {
            (stop.leg, call): stop.place
            for stop in reversed(self._forward)
            if stop.place is not None
            for line in stop.place.members
            for call in calls_in(line)
        }
        for leg in self._program.legs:
            if isinstance(leg, UnfusedCall):
                self._account.calls.append(self._unfused_call(leg))
            for call, node in leg.calls if isinstance(leg, TracedLeg) else ():
                assert isinstance(leg, TracedLeg)
                with contextlib.nullcontext() if leg.binding is None else leg.binding.entered():
                    report = self._calls[leg, call] = self._call(call, places.get((leg, call)), self._op_of(node))
                self._account.calls.append(report)

    def _unfused_call(self, call: UnfusedCall) -> CallReport:
        op, backward = self._op_of(call.node), "original" if call.node in self._differentiated else None
        module, op_id = (None, None) if op is None else (op.module, op.id)
        text, remedy = call.reason.text, call.reason.remedy
        return CallReport(call.op, call.overload, False, text, None, call.source, backward, None, remedy, module, op_id)

    def _call(self, call: Call, place: Place | None, op: OpReport | None) -> CallReport:
        reason, in_region = call.reason, place is not None and place.is_region
        if reason is None and not in_region:
            reason = _LEFT_ALONE if place else _UNUSED
        if place is not None and (region := region_of(place.line)) is not None:
            reason = region.failure
        derivation = None if call.lowered is None else call.lowered_now.derivation
        return CallReport(
            op=call.invocation.op.name,
            overload=call.invocation.op.overload,
            fused=reason is None,
            reason=None if reason is None else reason.text,
            region=place.name if place is not None and reason is None else None,
            source=(op and op.source) or call.source,
            backward=None if call.gradient is None else call.gradient.kind,
            backward_reason=call.backward_reason,
            remedy=None if reason is None else reason.remedy,
            module=None if op is None else op.module,
            op_id=None if op is None else op.id,
            unconfirmed=None if reason or call.audit is None else call.audit.doubt,
            derived=None if derivation is None else source_of(call.invocation, derivation),
        )

    def _read_inputs(self) -> None:
        readers: dict[str, list[OpReport]] = defaultdict(list)
        for op in self._account.ops:
            for name in op.inputs:
                readers[name].append(op)
        forward, backward = _by_input(self._forward), _by_input(self._backward)

        def report(given: Given) -> InputReport:
            if given.kind == "constant":
                return InputReport(given.name, given.kind, given.type, None, (), (), ())
            name = given.same_as or given.name
            used = any(op.removed != "dead" for op in readers[name]) or given.is_returned
            ids = tuple(op.id for op in readers[name])
            return InputReport(
                given.name, given.kind, given.type, used, ids, distinct(forward[name]), distinct(backward[name])
            )

        self._account.inputs.extend(map(report, self._program.inputs.values()))

    def _read_regions(self, stops: Sequence[_Stop], regions: list[RegionReport], direction: str) -> None:
        for index, stop in enumerate(stops):
            if stop.leg is None or stop.place is None:
                continue
            if stop.is_region:
                with contextlib.nullcontext() if stop.leg.binding is None else stop.leg.binding.entered():
                    regions.append(self._region(stop.leg, stop.place, stops[index + 1 :], direction))
            elif stop.nodes[0] is None:
                self._account.added.append(AddedReport(stop.place.line.sym.name, direction, stop.name))

    def _name_values(self, leg: TracedLeg) -> dict[str, str]:
        """The user's name for each value of the final traces."""
        labels = {
            name: x if isinstance(x, str) else self._account.ops[self._ids[x]].label
            for name, x in leg.arguments.items()
        }
        for trace, prefix in ((leg.forward, ""), (leg.backward, "grad via ")):
            for line in (
                line for place in places_of(trace.bound_symbols if trace else (), {}) for line in place.members
            ):
                if (op := self._op_of(leg.node_of(line))) is not None:
                    label = prefix + op.label
                else:
                    # In the forward, such a line is a copy or a view.
                    read = (labels.get(tensor.name) for tensor in traces.tensor_inputs(line))
                    label = "sum of grads" if prefix else next(filter(None, read), line.sym.name)
                for proxy in line.flat_proxy_outs:
                    labels.setdefault(proxy.name, label)
        if leg.backward is not None:
            taken, given = lines.gradients(leg.forward, leg.backward)
            for value, grad in (*given, *taken):
                labels[grad.name] = f"grad of {labels.get(value.name, value.name)}"
        return labels

    def _value(self, leg: TracedLeg, proxy: Proxy) -> ValueReport:
        if leg not in self._labels:
            self._labels[leg] = self._name_values(leg)
        name = self._labels[leg].get(proxy.name, proxy.name)
        if isinstance(proxy, TensorProxy):
            return ValueReport(name, str(TensorSpec.of(proxy)), byte_count([proxy]))
        return ValueReport(name, getattr(proxy, "python_type", object).__name__, 0)

    def _region(self, leg: TracedLeg, place: Place, later: Sequence[_Stop], direction: str) -> RegionReport:
        line, region = place.line, region_of(place.line)
        kernels = None if region is None else region.kernels()
        # A write that was merged into the region is a result too.
        written = [sub.args[1] for sub in line.subsymbols if sub.sym.name == _STORE]
        failure = None if region is None else region.failure
        return RegionReport(
            name=place.name,
            ops=tuple(sub.sym.name for sub in line.subsymbols),
            op_ids=tuple(sorted({self._ids[node] for node in map(leg.node_of, line.subsymbols) if node is not None})),
            inputs=tuple(self._value(leg, proxy) for proxy in line.flat_proxy_args),
            outputs=tuple(self._value(leg, proxy) for proxy in (*line.flat_proxy_outs, *written)),
            bytes_saved=0 if failure else int(bytes_saved(line, leg.node_of)),
            ended_by="its write in place" if written else self._ender(leg, place, later, direction),
            kernels=None if kernels is None else tuple(kernels),
            choice=None if region is None else region.choice,
            failure=None if failure is None else failure.text,
            unconfirmed=None if region is None else region.doubt,
            _define=definition_of(line, leg.binding),
        )

    def _ender(self, leg: TracedLeg, region: Place, later: Sequence[_Stop], direction: str) -> str:
        made = {proxy.name for proxy in region.line.flat_proxy_outs}
        # Fusion by dataflow goes past the lines that need nothing of the region.
        needing = (s for s in later if s.leg is not leg or any(p.name in made for p in s.place.line.flat_proxy_args))  # type: ignore[union-attr]
        if (ender := next(iter(later) if self._program.keeps_order else needing, None)) is None:
            return f"the end of the {direction}"
        if ender.is_region and ender.leg is not leg:
            return "the end of its piece: a layer, a checkpoint or a graph"
        if ender.is_region and "_" in ender.name and ender.name.split("_")[0] == region.name.split("_")[0]:
            return "its length: a long region is cut into parts, which compile sooner"
        if ender.is_region:
            if any(map(is_a_sum, (*region.line.subsymbols, *ender.place.line.subsymbols))):  # type: ignore[union-attr]
                return "a linear on one row, which shares its kernel only with pointwise ops after it"
            return f"a line before {ender.name} that computes no tensor, or that Thunder then moved or removed"
        return self._obstacle(ender, direction)

    def _obstacle(self, ender: _Stop, direction: str) -> str:
        op, line = self._op_of(ender.nodes[0]), None if ender.place is None else ender.place.line
        label: str | None = op.label if op is not None else line and line.sym.name
        if line is not None and (key := (ender.leg, call_of(line))) in self._calls:
            return f"{label}, which is not fused: {self._calls[key].reason}"
        if line is not None and (step := steps.step_of(line)) is not None and step.barrier:
            return f"{label}, which has to keep its order with a write in place"
        if op is not None and direction == "backward":
            label = f"the backward of {label}"
        elif op is not None and len(op.forward) > 1:
            label = f"a part of {label}"
        return f"{label}, which runs on {ender.name}"


def _by_node(stops: Sequence[_Stop]) -> dict[Node, list[str]]:
    found = defaultdict(list)
    for stop in stops:
        for node in filter(None, stop.nodes):
            found[node].append(stop.name)
    return found


def _by_input(stops: Sequence[_Stop]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for stop in stops:
        for name in stop.takes:
            found[name].append(stop.name)
    return found
