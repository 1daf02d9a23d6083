"""One region's `FusionDefinition` for one layout of its inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..ops.layout import Layout
from ..upstream import nvfuser, simulating, steps
from ..upstream.nvfuser_types import FusionDefinition, NvValue
from ..upstream.proxies import Proxy, TensorSpec
from ..upstream.steps import BoundSymbol
from .graph import RANDOM, NotWritable, Recorder, TensorOrNumber, add_write, in_own_memory, view_source
from .program import Input, Program, TensorInput, define_inputs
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
    # Off where everything is to be left to nvFuser's schedulers.
    may_use_lanes: bool = True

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

    def arguments(self, values: Sequence[Any]) -> tuple[list[TensorOrNumber], dict[int, torch.Tensor]]:
        """The arguments, and the outputs that they write."""
        args, blanks = [values[i] if view is None else _view(values[i], view) for i, view in self.picks], {}
        for position, (spec, slices) in self.assembled.items():
            blanks[position] = torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)
            args += [_view(blanks[position], layout) for layout in slices]
        return args, blanks

    def run(self, kernel: Runner, values: Sequence[TensorOrNumber]) -> list[torch.Tensor]:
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
    def fd(self) -> FusionDefinition:
        return self.stages[0].program.fd

    def apart(self) -> Definition | None:
        """With a stage for each output of the last one. nvFuser fails on some outputs only in each other's company."""
        *earlier, last = self.stages
        program, graph = last.program, last.program.graph
        if len(graph.outputs) < 2 or graph.writes or graph.uses(RANDOM) or program.fingerprint is None:
            return None
        each = [dataclasses.replace(program, graph=dataclasses.replace(graph, outputs=[o])) for o in graph.outputs]
        return Definition([*earlier, *(Stage(one, last.picks) for one in each)], self.results)

    def examples(self, args: Sequence[TensorOrNumber], device: torch.device) -> list[list[TensorOrNumber]]:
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
        first = self.stages[0]
        return [] if first.assembled else [first.picks[position][0] for position in first.program.written]

    @property
    def uses_lanes(self) -> bool:
        return any(stage.program.is_for_lanes for stage in self.stages)

    @property
    def has_work_between_launches(self) -> bool:
        has_views = any(view for stage in self.stages for _, view in stage.picks) or any(own for _, own in self.results)
        return len(self.stages) > 1 or has_views

    def results_among(self, values: Sequence[Any]) -> list[torch.Tensor]:
        return [viewed(values[i], steps) if steps else values[i] for i, steps in self.results]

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
            return self.results_among(values)

        return run


def _view(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    return tensor.as_strided(layout.shape, layout.strides, tensor.storage_offset() + layout.offset)


def _input(body: Body, proxy: Proxy, arg: TensorOrNumber) -> Input:
    if not isinstance(arg, torch.Tensor):
        return proxy.python_type
    return TensorInput(TensorSpec.of(arg), arg.stride(), arg.is_cpu and not body.simulated)


def _translate(
    body: Body, args: Sequence[TensorOrNumber], fd: FusionDefinition
) -> tuple[Program, list[NvValue], list[NvValue]]:
    """The program that is being recorded, and nvFuser's values for the inputs and the results."""
    recorder, values = Recorder(fd), nvfuser.value_map()
    inputs = [_input(body, proxy, arg) for proxy, arg in zip(body.inputs, args)]
    defined = define_inputs(fd, recorder, inputs)
    for proxy, value in zip(body.inputs, defined):
        nvfuser.bind_input(proxy, value, values)
    for line in body.lines:
        nvfuser.translate(simulating.line_on_cuda(line) if body.simulated else line, fd, values)
    return Program(fd, recorder.graph, inputs), defined, [values[proxy] for proxy in body.results]


def as_written(body: Body, args: Sequence[TensorOrNumber]) -> Definition:
    """Just what the translators add."""
    with nvfuser.defining() as fd:
        program, _, results = _translate(body, args, fd)
        for result in results:
            fd.add_output(result)
    return Definition.of(program)


def define_in_place(
    body: Body, args: Sequence[TensorOrNumber], returned: int, stores: Sequence[tuple[int, int]]
) -> Definition | None:
    """A definition that returns the first `returned` results, and writes each (result, input) of `stores`.

    It has to be scheduled whole, because `execute` moves any write near a broadcast into a copy kernel of its own, and
    does not order a write after the reads of other kernels. None if one kernel could not do the writes safely.
    """
    with nvfuser.defining() as fd:
        program, inputs, results = _translate(body, args, fd)
        assert isinstance(fd.ops, Recorder)
        for result in results[:returned]:
            # nvFuser would return a copy of an input as a view of it, and the input may be the one that is written.
            is_view = view_source(fd.ops.value_of(result)) in program.graph.inputs
            fd.add_output(in_own_memory(fd, result) if is_view else fd.ops.set(result))
        try:
            for source, target in stores:
                add_write(fd, results[source], inputs[target])
        except NotWritable:
            return None
    graph = program.graph
    is_safe = all(graph.can_overwrite(target) and not graph.may_read_late(target) for _, target in graph.writes)
    return Definition.of(program) if is_safe else None
