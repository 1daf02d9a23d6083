"""ThunderFX with real nvFuser on a GPU, and with the simulated one elsewhere."""

import contextlib
from unittest import mock

import thunder
import torch
from thunder.dynamo import thunderfx

from tests.support import ON_GPU
from thunder_ext import explain
from thunder_ext.regions.region import take_over
from thunder_ext.regions.simulation import with_executor
from thunder_ext.upstream import nvfuser

# On a CPU, Inductor takes a minute to build the few lines that Thunder leaves to it, so they run eagerly.
WITHOUT_INDUCTOR = mock.patch(
    "thunder.dynamo.utils.LazyInductorModule.forward", lambda self, *args: self.graph_module(*args)
)


class Fx:
    """`fn` under `plugin.thunderfx`, or with no plugin under Thunder's own, given the `leading` executors."""

    def __init__(self, fn, plugin=None, leading=(), **options):
        torch.compiler.reset()
        executors = [*leading, *thunder.get_default_executors()]
        if not ON_GPU:
            executors = with_executor(executors, nvfuser.simulated_executor(take_over))
        self.compiled = (plugin.thunderfx if plugin else thunderfx)(fn, executors=executors, **options)
        self.graphs = self.compiled._backend.subgraph_infos

    def __call__(self, *args, **kwargs):
        with nvfuser.no_host_scalars(), contextlib.nullcontext() if ON_GPU else WITHOUT_INDUCTOR:
            return self.compiled(*args, **kwargs)

    @property
    def parts(self):
        return [part for graph in self.graphs for part in graph.thunder_compiled_fns]

    @property
    def calls(self):
        return [call for part in self.parts for call in explain(part).calls]

    @property
    def splits(self):
        return [reason.info for graph in self.graphs for reason in graph.split_reasons]
