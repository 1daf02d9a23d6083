"""Thunder's own `thunderfx` as a way into the pipeline."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ... import treatments
from ...upstream import graphs, jitted
from ...upstream.dynamo import TorchsBackend
from ..dynamo.backend import Backend
from ..dynamo.compiler import Compiler
from . import interpreted


class ForThunderFX(Backend):
    """A graph with no custom op or Function stays ThunderFX's, unless there is a `Plugin`."""

    def __init__(self, compiler: Compiler, stock: Callable[..., Callable[..., object]]) -> None:
        super().__init__(compiler)
        self._stock = stock

    def __call__(self, graph: torch.fx.GraphModule, example_inputs: Sequence[object]) -> Callable[..., object]:
        # On torch 2.11 ThunderFX would return the first row of a Function's result.
        has_function = any(node.target is graphs.TRACED_FUNCTION for node in graphs.nodes_in(graph))
        is_ours = self.compiler.find.binds or has_function or graphs.custom_ops_in(graph)
        return (super().__call__ if is_ours else self._stock)(graph, example_inputs)


def backend_for(compiler_for: Callable[[jitted.Request], Compiler], given: TorchsBackend) -> Backend | None:
    """What takes the place of a backend that `torch.compile` was given, if that is ThunderFX's and has work for us."""
    if (request := jitted.request_of_thunderfx(given.compiler_fn)) is None or request.needs_interpreter:
        return None
    is_wanted = treatments.targets() or interpreted.plugin_among(request.executors) is not None
    return ForThunderFX(compiler_for(request), given) if is_wanted else None
