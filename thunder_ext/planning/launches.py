"""What the planner does for calls whose reference is derived from their Triton kernels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from ..config import Settings
from ..ir.graph import Graph
from ..ir.program import LARGE
from ..lowering.derived import DerivedLowering, device_of
from ..ops.operator import FunctionOperator
from ..reasons import WRITE_TO_A_CLONE, Reason
from ..upstream import origins, sizes, traces, triton
from ..upstream.passes import Executor
from ..upstream.proxies import TensorProxy, TensorSpec
from ..upstream.steps import BoundSymbol
from ..upstream.traces import ltorch
from .call import Call, call_of
from .habits import RunsAsItIs
from .memory import Memory
from .products import side_by_side

_ALONE = Reason("it has no neighbour to fuse with, and its own kernel is as fast", "Nothing is lost.")
_MANY_KERNELS = Reason(
    "its derived form would be slower than its kernel: it reduces in so many ways that it would be several kernels",
    "Nothing is lost.",
)
_MANY_PIECES = Reason(
    "its derived form would be slower than its kernel: it joins a large tensor from many uneven pieces",
    "Nothing is lost.",
)
# So many sweeps may stand for one kernel. Each neighbour that shares a large part of its data pays for one more.
_SWEEPS_PER_KERNEL, _LARGE_PART = 2, 8
# nvFuser computes every piece for each element of the whole. A rope over a part of each head has three.
_MOST_UNEVEN_PIECES = 3
_ALIASED = Reason("it overwrites an argument that shares memory with another", WRITE_TO_A_CLONE)


def review(lines: Sequence[BoundSymbol], memory: Memory, nvfuser: Executor | None) -> None:
    """Once all calls are judged. Nobody has asked for these fusions, so each has to be safe and to pay."""
    derived = [(index, call) for index, line in enumerate(lines) if (call := call_of(line)) and call.is_derived]
    for index, call in derived:
        if call.lowered is not None and call.lowered.derivation is not None:
            places = [memory[tensor] for tensor in call.tensor_arguments(lines[index].args)]
            undeclared = {*call.lowered.derivation.written} - {*call.invocation.mutated}
            call.treatment.ledger.overwrites |= undeclared
            if any(places[n].may_overlap(other) for n in undeclared for other in (*places[:n], *places[n + 1 :])):
                call.decline(_ALIASED)
    # Linears will be moved out from between a call and its neighbour.
    lines = side_by_side(lines, is_patient=True)
    for index, line in enumerate(lines):
        if (call := call_of(line)) is None or call.lowered is None or not (kernels := _kernels_to_beat(call)):
            continue
        shares = _shared_with_neighbours(lines, index, memory, nvfuser)
        largest = max(map(_size, (*traces.tensor_inputs(line), *traces.tensor_outputs(line))))
        sweeps = 1 if call.lowered.lanes else call.lowered.graph.sweeps
        if sweeps > _SWEEPS_PER_KERNEL * kernels + sum(size * _LARGE_PART >= largest for size in shares):
            call.decline(_MANY_KERNELS)
        elif _joins_many_pieces(call.lowered.graph):
            call.decline(_MANY_PIECES)
        elif kernels == 1 and not (shares or _keeps_its_trace_whole(lines, index, call)):
            call.decline(_ALONE)


def _size(tensor: TensorProxy) -> int:
    return math.prod(map(sizes.estimate, TensorSpec.of(tensor).shape))


def _joins_many_pieces(graph: Graph) -> bool:
    joins = (node for node in graph.needed() if node.op == "cat" and node.result.numel >= LARGE)
    return any(len(node.operands) > _MOST_UNEVEN_PIECES and len({x.shape for x in node.operands}) > 1 for node in joins)


def _kernels_to_beat(call: Call) -> int:
    """How many its original has. Zero if that is not to run in any case."""
    lowering = call.treatment.lowering
    if call.lowered is None or (derivation := call.lowered.derivation) is None or Settings.current().must_fuse:
        return 0
    assert isinstance(lowering, DerivedLowering)
    # In a simulation the derived form is all that can run.
    has_a_choice = device_of(call.invocation).type == "cuda" or lowering.runs_on_cpu
    return len(derivation.launches) + derivation.computations if has_a_choice else 0


def _keeps_its_trace_whole(lines: Sequence[BoundSymbol], index: int, call: Call) -> bool:
    """A pointwise kernel is as fast in either form, and a cut between two linears costs the host more than it does."""
    assert call.lowered is not None
    is_between = all(any(line.sym is ltorch.linear for line in side) for side in (lines[:index], lines[index + 1 :]))
    return is_between and _runs_outside_traces(call) and not call.lowered.is_costly


def _runs_outside_traces(call: Call) -> bool:
    """Unless it fuses. A Function or a bare launch declares little of what it does, and there runs as in eager."""
    op = call.invocation.op
    return isinstance(op, FunctionOperator) or op.name.startswith(f"{triton.NAMESPACE}::")


def _shared_with_neighbours(
    lines: Sequence[BoundSymbol], index: int, memory: Memory, nvfuser: Executor | None
) -> list[int]:
    """For each line of its region that makes what it reads, or reads what it makes, the elements of that."""

    def storages(tensors: Iterable[TensorProxy]) -> set[int]:
        return {memory[tensor].storage for tensor in tensors}

    def reads(line: BoundSymbol) -> set[int]:
        return storages(traces.tensor_inputs(line))

    def makes(line: BoundSymbol) -> set[int]:
        if traces.is_copy(line):
            return storages(line.args[1:2])
        call = call_of(line)
        written = [call.tensor_arguments(line.args)[number] for number in call.invocation.mutated] if call else []
        return storages(written) | (storages(traces.tensor_outputs(line)) - reads(line))

    def computing(outwards: Iterable[BoundSymbol]) -> Iterator[BoundSymbol]:
        for line in outwards:
            if (
                traces.is_input(line)
                or traces.is_return(line)
                or not makes(line)
                or "empty" in line.sym.name.split("_")
            ):
                continue
            call = call_of(line)
            if not (call.fuses if call else traces.is_copy(line) or (nvfuser and nvfuser.can_fuse(line))):
                return
            yield line

    own = lines[index]
    before = [makes(line) & reads(own) for line in computing(reversed(lines[:index]))]
    after = [reads(line) & makes(own) for line in computing(lines[index + 1 :])]
    tensors = *traces.tensor_inputs(own), *traces.tensor_outputs(own)
    return [max(_size(x) for x in tensors if memory[x].storage in shared) for shared in (*before, *after) if shared]


def leave_out_the_unfused(lines: Sequence[BoundSymbol]) -> None:
    for line in lines:
        call = call_of(line)
        if call and call.is_derived and call.reason and _runs_outside_traces(call) and origins.origin_of(line):
            raise RunsAsItIs(line, call, call.reason)
