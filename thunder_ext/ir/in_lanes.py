"""The definitions and stages that run in lanes, where nvFuser's schedulers would do badly."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch

from ..ops.layout import Layout
from ..upstream.proxies import TensorSpec
from . import converting
from .definition import Body, Definition, Stage, as_written
from .graph import MOST_CHAINS, REDUCTIONS, Graph, NotWritable, TensorOrNumber
from .lanes import Lanes
from .passes.hoisting import hoist
from .passes.simplifying import simplified
from .passes.untangling import in_turn, row_by_row, with_own_counters, without_cats
from .program import Input, Program, TensorInput
from .results import Results
from .stages import can_rearrange, known_after, stage_of
from .terms import Argument, Term, after, in_order, sums_in
from .viewing import Viewing

# nvFuser's own way is known to be good below these.
_MANY_CHAINS, _MANY_REDUCTIONS, _MANY_SWEEPS = 1000, 6, 3
# It compiles a stage with so many in a few seconds.
_FEW_CHAINS = 200
# Stages that save kernels may hand on this fraction of the largest tensor.
_SMALL_PART = 8


def is_tangled(graph: Graph) -> bool:
    """Whether nvFuser would make several kernels of it, or take long to make one."""
    reductions = sum(node.op in REDUCTIONS for node in graph.needed())
    if not reductions and not graph.uses(["cumsum"]):
        return False
    is_long = reductions >= _MANY_REDUCTIONS or graph.chains > _MANY_CHAINS
    is_mixed = graph.sweeps >= _MANY_SWEEPS or graph.uses(["cumsum", "pad"]) or (reductions > 1 and graph.uses(["cat"]))
    return (is_long or is_mixed) and can_rearrange(graph)


def _prepared(outputs: Sequence[Term]) -> list[Term]:
    return after([simplified, hoist, simplified, without_cats, with_own_counters], outputs)


def _stage(
    outputs: Sequence[Term], known: Sequence[Input], writes: Sequence[tuple[Term, Argument]] = ()
) -> Stage | None:
    stage = stage_of(outputs, (), known, writes)
    program = dataclasses.replace(stage.program, is_for_lanes=True)
    return None if program.lanes is None else dataclasses.replace(stage, program=program)


def by_itself(graph: Graph, specs: Sequence[TensorSpec]) -> Lanes | None:
    """How one call's graph would run with no neighbours, if in lanes."""
    if not is_tangled(graph):
        return None
    inputs = [TensorInput(spec, Layout.contiguous(spec.shape).strides, False) for spec in specs]
    stage = _stage(_prepared(Results(converting.from_graph(graph, _blanks(inputs))).computed), inputs)
    return None if stage is None else stage.program.lanes


def improved(found: Definition, body: Body, args: Sequence[TensorOrNumber], program: Program) -> Definition:
    """That one, unless it leaves nvFuser a tangled stage. `program` is the region as it was before any stages."""
    if not any(is_tangled(stage.program.graph) for stage in found.stages):
        return found
    if body.may_use_lanes:
        if (in_one := _whole(args, program)) is not None:
            return in_one
        found = dataclasses.replace(found, stages=[*map(_instead_of, found.stages)])
    return _untangled(found, body, args, program)


def _instead_of(stage: Stage) -> Stage:
    """That stage itself, unless it is better off in lanes."""
    program = stage.program
    if stage.assembled or not is_tangled(program.graph):
        return stage
    outputs = _prepared(converting.from_graph(program.graph, _blanks(program.inputs)))
    if [x.shape for x in outputs] != [x.shape for x in program.graph.outputs]:
        return stage
    new = _stage(outputs, program.inputs)
    return stage if new is None else Stage(new.program, [_within(stage.picks[n], view) for n, view in new.picks])


def _within(pick: tuple[int, Layout | None], view: Layout | None) -> tuple[int, Layout | None]:
    position, outer = pick
    if view is None or outer is None:
        return position, view or outer
    return position, dataclasses.replace(view, offset=outer.offset + view.offset)


def _blanks(inputs: Sequence[Input]) -> list[TensorOrNumber]:
    return [
        torch.empty_strided(x.spec.shape, x.strides, device="meta") if isinstance(x, TensorInput) else 0 for x in inputs
    ]


def _whole(args: Sequence[TensorOrNumber], program: Program) -> Definition | None:
    if not can_rearrange(program.graph):
        return None
    results = Results(converting.from_graph(program.graph, args))
    computed, outputs = results.computed, _prepared(results.computed)
    if (stage := _stage(outputs, program.inputs)) is None:
        return None
    results.made_as(computed, computed, outputs)
    results.place(computed, range(len(args), len(args) + len(outputs)))
    return Definition([stage], results.sources())


def in_place(
    body: Body, args: Sequence[TensorOrNumber], returned: int, stores: Sequence[tuple[int, int]]
) -> Definition | None:
    """As `define_in_place`. A thread may read its row in any order here."""
    if not is_tangled((program := as_written(body, args).stages[0].program).graph):
        return None
    original = converting.from_graph(program.graph, args)
    distinct = [*dict.fromkeys(original)]
    new = [*map(dict(zip(distinct, _prepared(distinct))).__getitem__, original)]
    leaves = [term for term in in_order(new) if isinstance(term, Argument)]
    writes = []
    for source, target in stores:
        destination = Argument.holding(new[source], target)
        read = [leaf for leaf in leaves if leaf.position == target]
        if original[source].shape != program.graph.inputs[target].shape:
            return None
        if len(read) > 1 or any(leaf.structure != destination.structure for leaf in read):
            return None
        writes.append((new[source], next(iter(read), destination)))
    results = [(len(args) + n, Viewing.between(new[n], original[n])) for n in range(returned)]
    try:
        stage = _stage(new[:returned], program.inputs, writes)
    except NotWritable:
        return None
    return None if stage is None else Definition([stage], results)


def _untangled(found: Definition, body: Body, args: Sequence[TensorOrNumber], program: Program) -> Definition:
    """That one, or else what runs in lanes parted from the rest: to save kernels, or hours of compiling."""
    left = [stage.program.graph for stage in found.stages if not stage.program.is_for_lanes]
    is_hopeless = any(graph.chains > MOST_CHAINS for graph in left)
    may_gain = body.may_use_lanes and any(graph.sweeps >= _MANY_SWEEPS for graph in left)
    if not (is_hopeless or may_gain) or not can_rearrange(program.graph):
        return found

    def stage_after(part: list[Term], earlier: Sequence[list[Term]]) -> Stage:
        plain = stage_of(part, (), known := known_after(body, program, earlier))
        # nvFuser would part alike reductions too, if they have nothing in common.
        is_simple = _is_plain(plain.program.graph) and len(sums_in(part)) < 2
        return (body.may_use_lanes and not is_simple and _stage(part, known)) or plain

    def is_one_kernel(part: list[Term], earlier: Sequence[list[Term]]) -> bool:
        made = stage_after(part, earlier).program
        return made.is_for_lanes or _is_plain(made.graph)

    results = Results(converting.from_graph(program.graph, args))
    computed, outputs = results.computed, after([row_by_row], _prepared(results.computed))
    if any(isinstance(term, Argument) for term in outputs):
        return found
    kernels = len(found.stages) + sum(max(graph.sweeps - 1, 0) for graph in left)
    if (cut := in_turn(outputs, len(args), is_one_kernel, math.inf if is_hopeless else kernels - 1)) is None:
        return found
    parts, places = cut
    sizes = [math.prod(term.shape) for part in parts for term in part]
    handed_on = sum(size for place, size in enumerate(sizes) if place not in places)
    if not is_hopeless and handed_on * _SMALL_PART > program.size:
        return found
    results.made_as(computed, computed, outputs)
    results.place(computed, [len(args) + place for place in places])
    return Definition([stage_after(part, parts[:n]) for n, part in enumerate(parts)], results.sources())


def _is_plain(graph: Graph) -> bool:
    return graph.sweeps <= 1 and graph.chains <= _FEW_CHAINS and not graph.uses(["cumsum", "pad"])
