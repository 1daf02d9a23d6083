"""A recorded definition that can be told from others, and defined again."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..upstream import nvfuser
from ..upstream.nvfuser_types import FusionDefinition, NvValue
from ..upstream.proxies import TensorSpec
from .apart import steps_apart
from .graph import REDUCTIONS, Graph, Recorder, Value
from .lanes import Lanes, lanes_of
from .redefining import add_as_it_is, add_for_the_segmenter, add_on_copies
from .repeated_rows import RepeatedRows


@dataclass(frozen=True)
class TensorInput:
    spec: TensorSpec
    strides: tuple[int, ...]
    # A 0-d CPU tensor among CUDA ones.
    on_host: bool
    # For a slice that is written: the dimension, of size one, in which it was cut from a contiguous tensor.
    cut: int | None = None
    # The dimensions whose sizes are left open.
    varying: tuple[int, ...] = ()


# Below this many elements no schedule was found to beat nvFuser's own, which also takes one compilation less.
LARGE = 2**20

# A tensor, or the Python type of a number.
Input = TensorInput | type


def define_inputs(fd: FusionDefinition, recorder: Recorder, inputs: Sequence[Input]) -> list[NvValue]:
    def define(given: Input) -> NvValue:
        if not isinstance(given, TensorInput):
            return recorder.add_number_input(given)
        if given.cut is not None:
            return recorder.add_input(nvfuser.define_written_slice(fd, given.spec, given.strides, given.cut))
        return recorder.add_input(nvfuser.define_tensor(fd, given.spec, given.strides, given.on_host, given.varying))

    return [*map(define, inputs)]


@dataclass(frozen=True, eq=False)
class Program:
    fd: FusionDefinition
    graph: Graph
    inputs: Sequence[Input]
    is_for_lanes: bool = False
    # Its graph's shapes are then only those of one example.
    has_open_sizes: bool = False

    @functools.cached_property
    def fingerprint(self) -> str | None:
        """Equal for equal programs. None if the record is not whole."""
        spelling = self.graph.spelling()
        return spelling and hashlib.sha256(f"{self.inputs!r}\n{spelling}".encode()).hexdigest()

    @functools.cached_property
    def can_be_whole(self) -> bool:
        """Whether it is safe to schedule as it stands, without the passes that nvFuser's automatic path runs first."""
        graph = self.graph
        return (
            self.fingerprint is not None
            and all(0 < value.numel < math.inf for value in graph.values())
            and self._has_own_outputs
            and not steps_apart(graph)
            and not RepeatedRows(graph).tied
            # Beside a reduction, each thread of a row may compute all of a slice.
            and not (graph.uses(["slice", "pad", "cat"]) and graph.uses(REDUCTIONS))
        )

    @functools.cached_property
    def lanes(self) -> Lanes | None:
        """How it runs without nvFuser's schedulers, if it is meant to and fits."""
        graph = self.graph
        tensors = {value: x for value, x in zip(graph.inputs, self.inputs) if isinstance(x, TensorInput)}
        if not self.is_for_lanes or self.fingerprint is None or not self._has_own_outputs:
            return None
        if any(x.cut is not None or x.on_host for x in tensors.values()):
            return None
        return lanes_of(graph, [(value, dim) for value, x in tensors.items() for dim in x.varying])

    @property
    def _has_own_outputs(self) -> bool:
        """One that is an input, or another output, would be allocated and never written."""
        return len({*self.graph.inputs, *self.graph.outputs}) == len(self.graph.inputs) + len(self.graph.outputs)

    @contextlib.contextmanager
    def defined_on_copies(self) -> Iterator[tuple[FusionDefinition, dict[Value, NvValue]]]:
        """A new definition for the lanes, still open, and its value for each of the graph's."""
        with nvfuser.defining() as fd:
            inputs = dict(zip(self.graph.inputs, define_inputs(fd, Recorder(fd), self.inputs)))
            yield fd, add_on_copies(self.graph, fd, inputs)

    @contextlib.contextmanager
    def defined_again(self, *, automatic: bool = False) -> Iterator[FusionDefinition]:
        """A new definition, still open. Scheduling rewrites a definition, and executing takes it away."""
        with nvfuser.defining() as fd:
            inputs = dict(zip(self.graph.inputs, define_inputs(fd, Recorder(fd), self.inputs)))
            if automatic:
                add_for_the_segmenter(self.graph, fd, inputs, has_open_sizes=self.has_open_sizes)
            else:
                add_as_it_is(self.graph, fd, inputs)
            yield fd

    @functools.cached_property
    def size(self) -> float:
        """The elements of its largest input or output."""
        return max((value.numel for value in (*self.graph.inputs, *self.graph.outputs)), default=0)

    @property
    def written(self) -> list[int]:
        """The positions of the inputs that it writes."""
        return [self.graph.inputs.index(target) for _, target in self.graph.writes]

    @property
    def is_large(self) -> bool:
        return self.size >= LARGE

    def in_full(self) -> list[Value]:
        """The inputs and outputs that are not broadcast or reduced."""
        return [value for value in (*self.graph.inputs, *self.graph.outputs) if value.numel == self.size]

    def reductions(self) -> list[tuple[int, int]]:
        """For each reduction, how many results it has and how many elements go into each."""
        pairs = [(n.operands[0], n.result) for n in self.graph.needed() if n.op in REDUCTIONS]
        return [(int(result.numel), int(operand.numel // result.numel)) for operand, result in pairs]
