"""Finding a trace's in-place writes, and deciding for each written storage how to honour them.

A storage is either *renamed*: each write makes a new value, so that everything fuses and can be differentiated; or
*real*: it is written in memory, in program order, and its views are true views.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import UnsupportedCallError
from ..reasons import Reason
from ..upstream import proxies, steps, traces
from ..upstream.proxies import Proxy, TensorProxy
from ..upstream.steps import BoundSymbol
from .call import call_of
from .flow import Flow
from .memory import Memory

_RESHAPES = frozenset({"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"})


def separate_writes(lines: Sequence[BoundSymbol], trains: bool) -> list[BoundSymbol]:
    """Open each line that hides a call or a write. The result of a `copy_` becomes its destination again."""
    result: list[BoundSymbol] = []
    same: dict[str, Proxy] = {}

    def add(line: BoundSymbol) -> None:
        if traces.is_return(line):
            result.append(traces.returning(line, same))
        elif traces.is_copy(line):
            result.append(line := traces.swap_inputs(line, same))
            same[line.output.name] = line.args[1]
        elif trains and traces.has_own_backward(line) and not any(map(proxies.is_detached, line.flat_proxy_outs)):
            inputs = {proxy.name for proxy in line.flat_proxy_args}
            if any(traces.is_copy(leaf) and leaf.args[1].name in inputs for leaf in traces.primitives(line)):
                raise _unsupported(line, f"in {line.sym.name} writes to that Function's input", "Write to a clone")
            result.append(traces.swap_inputs(line, same))
        elif line.subsymbols and _hides_something(line):
            for sub in line.subsymbols:
                add(sub)
        else:
            result.append(traces.swap_inputs(line, same))

    for line in lines:
        add(line)
    return result


def _hides_something(line: BoundSymbol) -> bool:
    return any(traces.is_copy(leaf) or call_of(leaf) for leaf in traces.primitives(line))


def destinations(line: BoundSymbol) -> list[TensorProxy]:
    if (call := call_of(line)) is not None:
        given = call.tensor_arguments(line.args)
        return [given[number] for number in call.invocation.mutated]
    return [line.args[1]] if traces.is_copy(line) else []


def _read_by(line: BoundSymbol) -> list[TensorProxy]:
    return proxies.tensors(traces.returned(line)) if traces.is_return(line) else traces.tensor_inputs(line)


def is_tracked(line: BoundSymbol, destination: TensorProxy, memory: Memory) -> bool:
    """Whether autograd sees this write."""
    call = call_of(line)
    return (call.grad_enabled if call else line.kwargs["grad_enabled"]) and _detach_of(destination, memory) is None


def _detach_of(tensor: TensorProxy, memory: Memory) -> str | None:
    """The name of the nearest `detach()` result that the tensor is, or is a view of."""
    makers = ((ancestor.name, memory[ancestor].line) for ancestor in memory.ancestors(tensor))
    return next((name for name, maker in makers if maker is not None and traces.stops_gradient(maker)), None)


def is_same_elements(view: TensorProxy, memory: Memory) -> bool:
    """Whether a view is all of its parent, in the same order."""
    place = memory[view]
    if place.parent is None or place.line is None or place.parent.dtype != view.dtype:
        return False
    return place.line.sym.name in _RESHAPES or (place.known and place.layout == memory[place.parent].layout)


def widest_equal(tensor: TensorProxy, memory: Memory) -> TensorProxy:
    return next(t for t in memory.ancestors(tensor) if not is_same_elements(t, memory))


@dataclass
class Storage:
    members: list[TensorProxy] = field(default_factory=list)
    inputs: list[TensorProxy] = field(default_factory=list)
    # Positions of the lines that write it, with their destinations.
    writes: list[tuple[int, TensorProxy]] = field(default_factory=list)
    # Autograd needs a value of it that a write would destroy, or has to follow a write.
    differentiated: bool = False
    # Some write is seen through another part of the storage, so a new value has to be made of the whole.
    observed: bool = False
    real: bool = False


def plan_storages(lines: Sequence[BoundSymbol], memory: Memory, builds_backward: bool) -> dict[int, Storage]:
    """The written storages. Declines each mutating call that cannot fuse safely."""
    storages: dict[int, Storage] = defaultdict(Storage)
    born: dict[str, int] = {}
    last_use: dict[str, int] = {}
    for index, line in enumerate(lines):
        for tensor in _read_by(line):
            last_use[tensor.name] = index
        for tensor in [] if traces.is_copy(line) else traces.tensor_outputs(line):
            born[tensor.name] = index
            storage = storages[memory[tensor].storage]
            storage.members.append(tensor)
            if traces.is_input(line):
                storage.inputs.append(tensor)
        for destination in destinations(line):
            storages[memory[destination].storage].writes.append((index, destination))
    _mark_differentiated(lines, memory, storages, builds_backward)
    written = {key: storage for key, storage in storages.items() if storage.writes}
    for storage in written.values():
        for index, destination in storage.writes:
            top = widest_equal(destination, memory)
            storage.observed |= any(
                born[member.name] < index < last_use.get(member.name, -1)
                and memory[member].may_overlap(memory[destination])
                and all(ancestor.name != top.name for ancestor in memory.ancestors(member))
                for member in storage.members
            )
    for line in lines:
        _decline_if_aliased(line, memory, written)
    # A declined call makes its storages real, which can make another call unsafe.
    changed = True
    while changed:
        for storage in written.values():
            storage.real = _must_be_real(storage, lines, memory)
        changed = any([_decline_if_unsafe(line, memory, written) for line in lines])  # noqa: C419
    return written


def _mark_differentiated(
    lines: Sequence[BoundSymbol], memory: Memory, storages: dict[int, Storage], builds_backward: bool
) -> None:
    flow = Flow(builds_backward)
    maybe_saved: set[int] = set()
    for index, line in enumerate(lines):
        if traces.is_copy(line) and line.kwargs["grad_enabled"] and flow.needs(line.args[0]):
            _refuse_if_detached_and_read(line, lines[index + 1 :], memory)
        for destination in destinations(line):
            storage = storages[memory[destination].storage]
            storage.differentiated |= memory[destination].storage in maybe_saved
            value = line.args[0] if traces.is_copy(line) else None
            if is_tracked(line, destination, memory) and (flow.needs(destination) or flow.needs(value)):
                if (
                    traces.is_copy(line)
                    and any(map(flow.needs, storage.inputs[:1]))
                    and storage.inputs[0].requires_grad
                ):
                    raise _unsupported(line, "writes in place to an input that requires a gradient", "Write to a clone")
                storage.differentiated = True
                flow.add_written([member for member in storage.members if _detach_of(member, memory) is None])
        if not traces.is_copy(line) and (needing := flow.follow(line)) and not traces.is_input(line):
            maybe_saved.update(memory[tensor].storage for tensor in traces.tensor_inputs(line))
            for tensor in needing:
                storages[memory[tensor].storage].differentiated = True


def _refuse_if_detached_and_read(write: BoundSymbol, later: Sequence[BoundSymbol], memory: Memory) -> None:
    """In eager the detached tensor gets a history of its own, and a storage here has only one."""
    if (detached := _detach_of(write.args[1], memory)) is None:
        return
    for line in later:
        if any(_detach_of(tensor, memory) == detached for tensor in _read_by(line)):
            raise _unsupported(
                write,
                "puts a value that requires a gradient into a detached tensor, which is then used",
                "Write to a clone, or detach the value too",
            )


def _must_be_real(storage: Storage, lines: Sequence[BoundSymbol], memory: Memory) -> bool:
    makers = [maker for member in storage.members if (maker := memory[member].line) is not None]
    replayable = (
        len(storage.inputs) <= 1
        and not any(map(steps.step_of, makers))
        and len({str(member.dtype) for member in storage.members}) == 1
        and not any(memory[destination].layout.may_repeat_elements for _, destination in storage.writes)
    )
    if storage.differentiated:
        if not replayable:
            raise _unsupported(
                lines[storage.writes[0][0]],
                "writes memory that a gradient depends on, and that is shared by several inputs or an unusual view",
                "Write to a clone, or run under torch.no_grad()",
            )
        return False
    calls = [call_of(lines[index]) for index, _ in storage.writes]
    return bool(storage.inputs) or storage.observed or not replayable or any(c and not c.fuses for c in calls)


def _decline_if_aliased(line: BoundSymbol, memory: Memory, storages: dict[int, Storage]) -> None:
    if (call := call_of(line)) is None:
        return
    given, names = call.tensor_arguments(line.args), call.invocation.input_names
    for number in call.invocation.mutated:
        for other, tensor in enumerate(given):
            if other != number and memory[tensor].may_overlap(memory[given[number]]):
                if storages[memory[tensor].storage].differentiated and tensor.name != given[number].name:
                    raise _unsupported(
                        line,
                        f"writes `{names[number]}`, which overlaps `{names[other]}`, and a gradient depends on them",
                        "Pass a clone, or run under torch.no_grad()",
                    )
                if call.fuses:
                    remedy = "Pass tensors that share no memory, such as a clone."
                    call.decline(Reason(f"it writes `{names[number]}`, which is aliased with `{names[other]}`", remedy))


def _decline_if_unsafe(line: BoundSymbol, memory: Memory, storages: dict[int, Storage]) -> bool:
    if (call := call_of(line)) is None or call.lowered is None:
        return False
    for number, destination in zip(call.invocation.mutated, destinations(line)):
        place, name = memory[destination], call.invocation.input_names[number]
        if not storages[place.storage].real:
            continue
        if not place.layout.is_contiguous:
            why = f"it writes `{name}`, a strided destination, and nvFuser can only write contiguous memory"
            call.decline(Reason(why, "Pass a contiguous destination, or use a form of the op that returns it."))
        elif not (call.lowered.can_overwrite(number) or call.lowered.lanes):
            why = f"it writes `{name}` in place and reads it at other positions, which would race in one kernel"
            call.decline(Reason(why, "Use a form of the op that returns its result, or write into a new tensor."))
        if not call.fuses:
            return True
    return False


def _unsupported(line: BoundSymbol, problem: str, remedy: str) -> UnsupportedCallError:
    call, where = call_of(line), traces.location(line)
    subject = call.description if call else "An in-place op"
    return UnsupportedCallError(f"{subject}{f' at {where}' if where else ''} {problem}. {remedy}.")
