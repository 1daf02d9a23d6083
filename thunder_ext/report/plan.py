"""Compiling a function for CUDA without a GPU, and without running it."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Sequence

import thunder
import torch
from torch.fx import Node

from ..errors import ThunderExtError
from ..frontends.dynamo import log
from ..frontends.dynamo.backend import Backend
from ..frontends.dynamo.compiler import Compiler
from ..frontends.dynamo.graph import Checkpoint, Graph, Site, in_modes
from ..frontends.dynamo.ops import Op
from ..frontends.dynamo.schedule import Schedule
from ..frontends.jit import handover
from ..planning.required import Requirement
from ..reasons import Reason
from ..runtime.simulation import simulated_executors, with_executor
from ..treatments import Finder
from ..upstream import dynamo, graphs, nvfuser
from ..upstream.frames import Frame, headline

_ONLY_A_CALL_SHOWS = Reason(
    "its sizes depend on the data, so only a call can show what fuses",
    "Compile the function, call it, and explain that.",
)


class _Captured(BaseException):
    """Dynamo has read the function, which is not to run."""


class _Planner(Backend):
    graph: Graph | None = None

    def __call__(self, graph: torch.fx.GraphModule, example_inputs: Sequence[object]) -> Callable[..., object]:
        executors = self.compiler.executors
        if nvfuser.why_missing() is None:
            on_gpu = any(isinstance(given, torch.Tensor) and given.is_cuda for given in example_inputs)
            executors = (
                with_executor(executors, nvfuser.impl().ex)
                if on_gpu
                else simulated_executors(executors, only_plans=True)
            )
        compiler = dataclasses.replace(self.compiler, executors=executors)
        self.graph, self.arguments = Graph(graph, compiler, dynamo.frame_of_graph()), [*example_inputs]
        return self.graph

    def on_frame(self, frame: Frame, variables: Callable[[], dict[str, object]], convert: Callable[[], None]) -> bool:
        super().on_frame(frame, variables, convert)
        raise _Captured


def plan(
    fn: Callable[..., object], compiler: Compiler | None, args: tuple[object, ...], kwargs: dict[str, object]
) -> log.Call:
    """The log that a call would leave. With no compiler it is that of a plain `thunder.jit`."""
    compiler = compiler or Compiler(Finder(binds=False), Requirement(False), thunder.get_default_executors())
    planner = _Planner(dataclasses.replace(compiler, pieces=weakref.WeakValueDictionary()))

    def read() -> None:
        with contextlib.suppress(_Captured):
            handover.compiled(fn, planner, fullgraph=True, dynamic=False)(*args, **kwargs)

    # Without a GPU some of torch's ops cannot tell their result on one, and then the function is read as on the CPU.
    with contextlib.suppress(Exception), dynamo.reading_as_on(torch.device("cuda", 0)):
        read()
    try:
        if planner.graph is None:
            read()
    except dynamo.NOT_ONE_GRAPH as error:
        raise ThunderExtError(
            f"This function cannot be planned, since Dynamo would have to run a part of it: {headline(str(error))}. "
            "Compile it, call it, and then pass the compiled function to explain."
        ) from None
    return log.Call([] if planner.graph is None else [_visit(planner.graph, planner.arguments)])


def _visit(graph: Graph, arguments: list[object]) -> log.Visit:
    visit = graph.visit(arguments)
    _compile_all(visit.schedule, visit)
    return visit


def _compile_all(schedule: Schedule, visit: log.Visit) -> None:
    """With the tensors without data that Dynamo has left on its graph."""
    for stage in schedule.stages:
        runner = getattr(stage.run, "inner", stage.run)
        examples = [graphs.value_of(value) if isinstance(value, Node) else value for value in stage.args]
        if isinstance(runner, Checkpoint):
            assert isinstance(stage.part, Op)
            visit.outcomes[runner] = in_modes(stage.part.modes, _visit)(runner.body, examples)
        elif isinstance(runner, Site):
            is_known = not graphs.data_symbols(examples)
            outcome = runner.outcome_for(examples)[0] if is_known else runner.eagerly(_ONLY_A_CALL_SHOWS)
            visit.outcomes[runner] = outcome
            if isinstance(outcome, Schedule):
                _compile_all(outcome, visit)
