"""Rearranging a region's definition into stages, so that each can be one fast kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..pass_log import listed
from ..upstream import nvfuser
from . import converting, in_lanes, terms
from .definition import Body, Definition, Stage, as_written
from .graph import (
    REDUCTIONS,
    Graph,
    NotWritable,
    Recorder,
    TensorOrNumber,
    view_source,
)
from .passes.choosing import with_choices, with_choices_of_slices
from .passes.column_sums import in_stages
from .passes.components import components_of
from .passes.hoisting import hoist
from .passes.maxima import in_one_pass, without_idle_nan_checks
from .passes.ordering import in_one_order
from .passes.separating import in_kernels
from .passes.simplifying import simplified
from .passes.squeezing import squeezed
from .passes.tables import tables_apart
from .passes.tying import tied
from .passes.unrolling import Unrolled, unrolled
from .program import LARGE, Program, define_inputs
from .results import Results
from .stages import can_rearrange, known_after, specs_of, stage_of
from .terms import Argument, Pass, Reduce, Slice, Term, after
from .viewing import Viewing

# For each component of a region. A rope's dimensions of size one would have it split into several kernels.
COMPONENT_PASSES: tuple[Pass, ...] = listed(
    "thunder_ext.ir.passes",
    in_one_order,
    hoist,
    squeezed,
    "simplifying:simplified",
)
_ONLY_FOR_ROPES = (squeezed,)


def define(body: Body, args: Sequence[TensorOrNumber], may_unroll: bool = False) -> Definition:
    """A definition that returns the results in new memory. nvFuser may split it into several kernels.

    With `may_unroll` a stage may write slices of its outputs, and then has to be scheduled whole.
    """
    plain = _with_cheaper_reductions(as_written(body, args), args)
    program = plain.stages[0].program
    unrolls = may_unroll and program.is_large
    try:
        found = _in_components(body, args, program, unrolls)
        return in_lanes.improved(found or _rearranged(body, args, program, unrolls) or plain, body, args, program)
    except NotWritable:
        return define(body, args)


def _with_cheaper_reductions(plain: Definition, args: Sequence[TensorOrNumber]) -> Definition:
    """With the same arguments and results. It stays as it is unless a reduction is saved or gets cheaper."""
    program = plain.stages[0].program
    if sum(node.op in REDUCTIONS for node in program.graph.needed()) < 2 or not can_rearrange(program.graph):
        return plain
    original = converting.from_graph(program.graph, args)
    simple = after([simplified], original)
    outputs = after([without_idle_nan_checks, in_one_pass], simple)
    if outputs == simple and _count_reductions(simple) == _count_reductions(original):
        return plain
    outputs = after([simplified], outputs)
    with nvfuser.defining() as fd:
        recorder = Recorder(fd)
        defined = define_inputs(fd, recorder, program.inputs)
        leaves = [term for term in terms.in_order(outputs) if isinstance(term, Argument)]
        for result in converting.emit(outputs, fd, {leaf: defined[leaf.position] for leaf in leaves}):
            fd.add_output(result)
    # A result must not become a view of an equal one.
    new, old = ({*map(view_source, graph.outputs)} - {*graph.inputs} for graph in (recorder.graph, program.graph))
    return Definition.of(Program(fd, recorder.graph, program.inputs)) if len(new) >= len(old) else plain


def _count_reductions(outputs: Sequence[Term]) -> int:
    return sum(isinstance(term, Reduce) for term in terms.in_order(outputs))


def _in_components(body: Body, args: Sequence[TensorOrNumber], program: Program, unrolls: bool) -> Definition | None:
    """For a region of several parts, or with a rope that is written out, a transpose or a linear. Otherwise None."""
    graph = program.graph
    if not (len(graph.outputs) > 1 or graph.uses(["slice", "sum"])) or not can_rearrange(graph):
        return None
    may_be_a_rope = graph.uses(["slice"]) and graph.uses(["cat", "pad", "permute"])
    given = converting.from_graph(graph, args)
    tables, given = tables_apart(given, len(args)) if may_be_a_rope else ([], given)
    results = Results(given)
    components = components_of(results.computed)
    reduces_views = graph.uses(["sum"]) and (
        graph.uses(["permute"]) or (graph.uses(["reshape"]) and not _hoists(body, graph))
    )
    is_changed = len(components) > 1 or reduces_views or bool(tables)
    parts = [after([hoist, simplified], tables)] if tables else []
    passes = [run for run in COMPONENT_PASSES if may_be_a_rope or run not in _ONLY_FOR_ROPES]
    for component in components:
        chosen = after([with_choices_of_slices], component)
        outputs = results.in_eagers_order(component, after([hoist], chosen))
        simple = after(passes, outputs)
        joined = after([tied], simple)
        is_changed |= chosen != component or (results.is_turned and graph.uses(["slice"])) or joined != simple
        results.made_as(component, outputs, joined)
        count = len(args) + sum(map(len, parts))
        own, places = in_stages(joined, count)
        parts += own
        results.place(component, [count + place for place in places])
    if not is_changed:
        return None
    pieces = [(unrolls and _is_large(part) and _in_slices(part)) or part for part in parts]
    return Definition(_stages(body, program, parts, pieces), results.sources())


def _is_large(outputs: Sequence[Term]) -> bool:
    ends = [*outputs, *(term for term in terms.in_order(outputs) if isinstance(term, Argument))]
    return any(math.prod(term.shape) >= LARGE for term in ends)


def _hoists(body: Body, graph: Graph) -> bool:
    """A fused backward has slices and no op. Thunder's own reshapes alone do not count."""
    return graph.uses(["slice", "reshape"] if body.ops else ["slice"])


def _rearranged(body: Body, args: Sequence[TensorOrNumber], program: Program, unrolls: bool) -> Definition | None:
    graph = program.graph
    hoists = _hoists(body, graph)
    if not (hoists or graph.uses(["sum"])) or not can_rearrange(graph):
        return None
    original = converting.from_graph(graph, args)
    passes: list[Pass] = [in_one_order] if graph.uses(["permute"]) and graph.uses(REDUCTIONS) else []
    outputs = after([*passes, hoist] if hoists else passes, original)
    parts, places = in_stages(outputs, len(args))
    pieces = [(unrolls and _in_slices(part)) or part for part in parts]
    if pieces == [original] and not any(isinstance(term, Slice) and term.is_thin for term in terms.in_order(outputs)):
        return None
    steps = [Viewing.between(new, old) for new, old in zip(outputs, original)]
    return Definition(_stages(body, program, parts, pieces), [(len(args) + n, own) for n, own in zip(places, steps)])


def define_for_any_size(body: Body, args: Sequence[TensorOrNumber]) -> Definition:
    """With stages that do not depend on how large the tensors are, and that are one kernel each where possible."""
    plain = _with_cheaper_reductions(as_written(body, args), args)
    program = plain.stages[0].program
    if not can_rearrange(program.graph):
        return plain
    if body.may_use_lanes and in_lanes.is_tangled(program.graph) and (static := define(body, args)).uses_lanes:
        return static
    results = Results(converting.from_graph(program.graph, args))
    computed = given = results.computed
    if program.graph.uses(["permute", "slice"]):
        given = results.in_eagers_order(computed, after([with_choices, hoist], computed))
    parts, places, outputs = in_kernels(given, len(args))
    results.made_as(computed, given, outputs)
    results.place(computed, [len(args) + place for place in places])
    found = Definition(_stages(body, program, parts, parts) if computed else [], results.sources())
    return in_lanes.improved(found, body, args, program)


def _stages(
    body: Body, program: Program, parts: Sequence[Sequence[Term]], pieces: Sequence[Sequence[Unrolled]]
) -> list[Stage]:
    known = known_after(body, program, parts)
    return [stage_of(own, specs_of(body, part), known) for part, own in zip(parts, pieces)]


def _in_slices(outputs: Sequence[Term]) -> list[Unrolled] | None:
    """nvFuser takes every destination to be aligned for the widest stores."""
    # A stage that writes slices has to be one kernel, and a sum of sums is two.
    if any(isinstance(term, Reduce) and isinstance(term.operands[0], Reduce) for term in terms.in_order(outputs)):
        return None
    found = unrolled(outputs)
    cuts = [(whole, own[0]) for whole, own in zip(outputs, found or ()) if isinstance(own, tuple)]
    steps_in_bytes = (math.prod(whole.shape[dim + 1 :]) * whole.dtype.itemsize for whole, dim in cuts if whole.dtype)
    return found if all(step % 16 == 0 for step in steps_in_bytes) else None
