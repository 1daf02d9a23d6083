"""One region's `FusionDefinition` for one layout of its inputs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..lowering.graph import MATRIX_PRODUCTS, RANDOM, REDUCTIONS, Graph, Recorder, in_own_memory, view_source
from ..ops.layout import Layout
from ..upstream import nvfuser, steps
from ..upstream.proxies import Proxy, TensorSpec
from ..upstream.steps import BoundSymbol
from . import terms
from .choosing import with_choices
from .columns import in_stages
from .components import components_of
from .hoisting import hoist
from .ordering import in_one_order
from .program import LARGE, Input, Program, TensorInput, define_inputs
from .results import Results
from .separating import in_kernels
from .squeezing import squeezed
from .unrolling import Unrolled, unrolled
from .viewing import Viewing, viewed

Runner = Callable[[Sequence[Any]], list[torch.Tensor]]


@dataclass(frozen=True)
class Body:
    """What a region computes."""

    inputs: Sequence[Proxy]
    lines: Sequence[BoundSymbol]
    results: Sequence[Proxy]
    device: torch.device
    simulated: bool
    # Thunder's own wrapper of the region, which holds the user's nvFuser options.
    stock: Any

    @property
    def ops(self) -> list[str]:
        found = (step.description for line in self.lines if (step := steps.step_of(line)) is not None)
        return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Stage:
    """A program, and its arguments: each a position among the values so far, and the view to take of it."""

    program: Program
    picks: Sequence[tuple[int, Layout | None]]
    # By position, the outputs that the program does not return. It writes their slices, its last arguments.
    assembled: Mapping[int, tuple[TensorSpec, Sequence[Layout]]] = field(default_factory=dict)

    def arguments(self, values: Sequence[Any]) -> tuple[list[Any], dict[int, torch.Tensor]]:
        """The arguments, and the outputs that they write."""
        args, blanks = [values[i] if view is None else _view(values[i], view) for i, view in self.picks], {}
        for position, (spec, slices) in self.assembled.items():
            blanks[position] = torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)
            args += [_view(blanks[position], layout) for layout in slices]
        return args, blanks

    def run(self, kernel: Runner, values: Sequence[Any]) -> list[torch.Tensor]:
        args, blanks = self.arguments(values)
        outputs = kernel(args)[: len(self.program.graph.outputs)]
        for position, blank in blanks.items():
            outputs.insert(position, blank)
        return outputs


@dataclass(frozen=True)
class Definition:
    """The values are the region's arguments, then each stage's outputs. A result is a view of one of them."""

    stages: Sequence[Stage]
    results: Sequence[tuple[int, Sequence[Viewing]]]

    @classmethod
    def of(cls, program: Program) -> Definition:
        count = len(program.inputs)
        results = [(count + i, ()) for i in range(len(program.graph.outputs))]
        return cls([Stage(program, [(i, None) for i in range(count)])], results)

    @property
    def fd(self) -> Any:
        return self.stages[0].program.fd

    def apart(self) -> Definition | None:
        """With a stage for each output of the last one. nvFuser fails on some outputs only in each other's company."""
        *earlier, last = self.stages
        program, graph = last.program, last.program.graph
        if len(graph.outputs) < 2 or graph.writes or graph.uses(RANDOM) or program.fingerprint is None:
            return None
        each = [dataclasses.replace(program, graph=dataclasses.replace(graph, outputs=[o])) for o in graph.outputs]
        return Definition([*earlier, *(Stage(one, last.picks) for one in each)], self.results)

    def examples(self, args: Sequence[Any], device: torch.device) -> list[list[Any]]:
        """Arguments to compile each stage with."""
        values, found = [*args], []
        for stage in self.stages:
            found.append(stage.arguments(values)[0])
            if stage is not self.stages[-1]:
                blanks = [torch.empty(v.shape, dtype=v.dtype, device=device) for v in stage.program.graph.outputs]
                values += stage.run(lambda _, blanks=blanks: blanks, values)  # type: ignore[misc]
        return found

    @property
    def written(self) -> list[int]:
        """The positions of the region's arguments that it writes in place."""
        return [] if self.stages[0].assembled else self.stages[0].program.written

    @property
    def has_work_between_launches(self) -> bool:
        has_views = any(view for stage in self.stages for _, view in stage.picks) or any(own for _, own in self.results)
        return len(self.stages) > 1 or has_views

    def runner(self, runs: Sequence[Runner], argument_count: int) -> Runner:
        """The whole, given what runs each stage."""
        if not self.stages:
            return lambda args: [viewed(args[i], steps) for i, steps in self.results]
        first = self.stages[0].program
        if len(first.inputs) == argument_count and self == Definition.of(first) and not first.graph.writes:
            return runs[0]
        # A stage is compiled for contiguous results of the earlier ones.
        handed_on = sorted(
            {position for stage in self.stages for position, _ in stage.picks if position >= argument_count}
        )

        def run(args: Sequence[Any]) -> list[torch.Tensor]:
            values = [*args]
            for stage, run_stage in zip(self.stages, runs):
                count = len(values)
                values += stage.run(run_stage, values)
                for position in handed_on:
                    if count <= position < len(values):
                        values[position] = values[position].contiguous()
            return [viewed(values[i], steps) if steps else values[i] for i, steps in self.results]

        return run


def _view(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    return tensor.as_strided(layout.shape, layout.strides, tensor.storage_offset() + layout.offset)


def _input(body: Body, proxy: Proxy, arg: Any) -> Input:
    if not isinstance(arg, torch.Tensor):
        return proxy.python_type
    return TensorInput(TensorSpec.of(arg), arg.stride(), arg.is_cpu and not body.simulated)


def _translate(body: Body, args: Sequence[Any], fd: Any) -> tuple[Program, list[Any], list[Any]]:
    """The program that is being recorded, and nvFuser's values for the inputs and the results."""
    recorder, values = Recorder(fd), nvfuser.value_map()
    inputs = [_input(body, proxy, arg) for proxy, arg in zip(body.inputs, args)]
    defined = define_inputs(fd, recorder, inputs)
    for proxy, value in zip(body.inputs, defined):
        nvfuser.bind_input(proxy, value, values)
    for line in body.lines:
        nvfuser.translate(nvfuser.line_on_cuda(line) if body.simulated else line, fd, values)
    return Program(fd, recorder.graph, inputs), defined, [values[proxy] for proxy in body.results]


def define(body: Body, args: Sequence[Any], may_unroll: bool = False) -> Definition:
    """A definition that returns the results in new memory. nvFuser may split it into several kernels.

    With `may_unroll` a stage may write slices of its outputs, and then has to be scheduled whole.
    """
    plain = as_written(body, args)
    program = plain.stages[0].program
    unrolls = may_unroll and program.is_large
    return _in_components(body, args, program, unrolls) or _rearranged(body, args, program, unrolls) or plain


def as_written(body: Body, args: Sequence[Any]) -> Definition:
    """Just what the translators add."""
    with nvfuser.defining() as fd:
        program, _, results = _translate(body, args, fd)
        for result in results:
            fd.add_output(result)
    return Definition.of(program)


def _can_rearrange(graph: Graph) -> bool:
    is_plain = all(0 < value.numel < math.inf and (value.node or value in graph.inputs) for value in graph.values())
    return is_plain and not graph.uses(RANDOM | MATRIX_PRODUCTS)


def _in_components(body: Body, args: Sequence[Any], program: Program, unrolls: bool) -> Definition | None:
    """None for a region that is of one piece, and has no rope that is written out or comes after a transpose."""
    graph = program.graph
    may_be_a_rope = graph.uses(["slice"]) and graph.uses(["cat", "pad", "permute"])
    if not (len(graph.outputs) > 1 or may_be_a_rope) or not _can_rearrange(graph):
        return None
    results = Results(terms.from_graph(graph, args))
    components = components_of(results.computed)
    plans: list[tuple[list[terms.Term], list[terms.Term]]] = []
    is_changed = len(components) > 1
    for component in components:
        chosen = with_choices(component, only_of_slices=True)
        outputs = results.in_eagers_order(component, hoist(chosen))
        simple = hoist(in_one_order(outputs))
        simple = squeezed(simple) if may_be_a_rope else simple
        results.made_as(component, outputs, simple)
        is_changed |= chosen != component or results.is_turned
        # With terms of its own, no kernel has to hand anything to another.
        plans.append((component, terms.rebuilt(simple, lambda term, operands: term.but(operands=operands))))
    if not is_changed:
        return None
    parts: list[list[terms.Term]] = []
    # nvFuser compiles the kernels of one stage side by side.
    together = [plan for plan in plans if not _needs_stages(plan[1])]
    for group in filter(None, [*([plan] for plan in plans if plan not in together), together]):
        computed, outputs = ([term for plan in group for term in plan[side]] for side in (0, 1))
        count = len(args) + sum(map(len, parts))
        own, places = ([outputs], range(len(outputs))) if group is together else in_stages(outputs, count)
        parts += own
        results.place(computed, [count + place for place in places])
    pieces = [(unrolls and _is_large(part) and _in_slices(part)) or part for part in parts]
    return Definition(_stages(body, program, parts, pieces), results.sources())


def _needs_stages(outputs: Sequence[terms.Term]) -> bool:
    """Whether it gains from being cut, or from a schedule of thunder_ext's choosing."""
    return any(math.prod(output.shape) >= LARGE for output in outputs) or len(in_stages(outputs, 0)[0]) > 1


def _is_large(outputs: Sequence[terms.Term]) -> bool:
    ends = [*outputs, *(term for term in terms.in_order(outputs) if term.kind == "input")]
    return any(math.prod(term.shape) >= LARGE for term in ends)


def _rearranged(body: Body, args: Sequence[Any], program: Program, unrolls: bool) -> Definition | None:
    graph = program.graph
    # A fused backward has slices and no op. Thunder's own reshapes alone are left as nvFuser knows them.
    hoists = graph.uses(["slice", "reshape"] if body.ops else ["slice"])
    if not (hoists or graph.uses(["sum"])) or not _can_rearrange(graph):
        return None
    original = terms.from_graph(graph, args)
    outputs = in_one_order(original) if graph.uses(["permute"]) and graph.uses(REDUCTIONS) else original
    outputs = hoist(outputs) if hoists else outputs
    parts, places = in_stages(outputs, len(args))
    pieces = [(unrolls and _in_slices(part)) or part for part in parts]
    if pieces == [original] and not any(term.is_thin_slice for term in terms.in_order(outputs)):
        return None
    steps = [Viewing.between(new, old) for new, old in zip(outputs, original)]
    return Definition(_stages(body, program, parts, pieces), [(len(args) + n, own) for n, own in zip(places, steps)])


def define_for_any_size(body: Body, args: Sequence[Any]) -> Definition:
    """With stages that do not depend on how large the tensors are, and that are one kernel each where possible."""
    plain = as_written(body, args)
    program = plain.stages[0].program
    if not _can_rearrange(program.graph):
        return plain
    results = Results(terms.from_graph(program.graph, args))
    computed = given = results.computed
    if program.graph.uses(["permute"]):
        given = results.in_eagers_order(computed, hoist(with_choices(computed)))
    parts, places, outputs = in_kernels(given, len(args))
    results.made_as(computed, given, outputs)
    results.place(computed, [len(args) + place for place in places])
    return Definition(_stages(body, program, parts, parts) if computed else [], results.sources())


def _stages(
    body: Body, program: Program, parts: Sequence[Sequence[terms.Term]], pieces: Sequence[Sequence[Unrolled]]
) -> list[Stage]:
    known, stages = [*program.inputs], []
    for part, own in zip(parts, pieces):
        specs = [TensorSpec(term.shape, term.dtype, body.device) for term in part if term.dtype]
        stages.append(_stage(own, specs, known))
        known += [TensorInput(spec, Layout.contiguous(spec.shape).strides, False) for spec in specs]
    return stages


def _in_slices(outputs: Sequence[terms.Term]) -> list[Unrolled] | None:
    """nvFuser takes every destination to be aligned for the widest stores."""
    found = unrolled(outputs)
    cuts = [(whole, own[0]) for whole, own in zip(outputs, found or ()) if isinstance(own, tuple)]
    steps_in_bytes = (math.prod(whole.shape[dim + 1 :]) * whole.dtype.itemsize for whole, dim in cuts if whole.dtype)
    return found if all(step % 16 == 0 for step in steps_in_bytes) else None


def _stage(outputs: Sequence[Unrolled], specs: Sequence[TensorSpec], known: Sequence[Input]) -> Stage:
    returned = [output for output in outputs if not isinstance(output, tuple)]
    written = [piece for output in outputs if isinstance(output, tuple) for piece in output[1]]
    leaves = [term for term in terms.in_order([*returned, *written]) if term.kind == "input"]
    inputs: list[Input] = []
    picks: list[tuple[int, Layout | None]] = []
    for position, layout in (term.detail for term in leaves):
        whole = given = known[position]
        if isinstance(whole, TensorInput):
            given = TensorInput(dataclasses.replace(whole.spec, shape=layout.shape), layout.strides, whole.on_host)
            layout = None if given == whole else layout
        inputs.append(given)
        picks.append((position, layout))
    assembled = {}
    for position, (output, spec) in enumerate(zip(outputs, specs)):
        if isinstance(output, tuple):
            (dim, pieces), strides = output, Layout.contiguous(spec.shape).strides
            assembled[position] = spec, [Layout(p.shape, strides, i * strides[dim]) for i, p in enumerate(pieces)]
            inputs += [TensorInput(dataclasses.replace(spec, shape=p.shape), strides, False, dim) for p in pieces]
    with nvfuser.defining() as fd:
        recorder = Recorder(fd)
        defined = define_inputs(fd, recorder, inputs)
        results = terms.emit([*returned, *written], fd, dict(zip(leaves, defined)))
        for result in results[: len(returned)]:
            fd.add_output(fd.ops.set(result) if result in defined else result)
        for result, destination in zip(results[len(returned) :], defined[len(leaves) :]):
            fd.add_output(fd.ops.set(result), alias_input=destination)
    return Stage(Program(fd, recorder.graph, inputs), picks, assembled)


def define_in_place(
    body: Body, args: Sequence[Any], returned: int, stores: Sequence[tuple[int, int]]
) -> Definition | None:
    """A definition that returns the first `returned` results, and writes each (result, input) of `stores`.

    It has to be scheduled whole, because `execute` moves any write near a broadcast into a copy kernel of its own, and
    does not order a write after the reads of other kernels. None if one kernel could not do the writes safely.
    """
    with nvfuser.defining() as fd:
        program, inputs, results = _translate(body, args, fd)
        for result in results[:returned]:
            # nvFuser would return a copy of an input as a view of it, and the input may be the one that is written.
            is_view = view_source(fd.ops.value_of(result)) in program.graph.inputs
            fd.add_output(in_own_memory(fd, result) if is_view else fd.ops.set(result))
        for source, target in stores:
            fd.add_output(fd.ops.set(results[source]), alias_input=inputs[target])
    graph = program.graph
    return Definition.of(program) if all(graph.can_overwrite(target) for _, target in graph.writes) else None
