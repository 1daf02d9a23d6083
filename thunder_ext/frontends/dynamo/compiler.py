"""What a function is compiled with."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import thunder
import torch

from ...ops.operator import Target
from ...planning.required import Requirement
from ...treatments import Finder, registered
from ...upstream import nvfuser, simulating
from ...upstream.compilation import Transform
from ...upstream.passes import Executor


@dataclass(eq=False)
class Compiler:
    find: Finder
    requirement: Requirement
    # Thunder's own: as `thunder.jit` takes them.
    executors: Sequence[Executor]
    transforms: Sequence[Transform] = ()
    options: dict[str, object] = field(default_factory=dict)
    cuda_graphs: bool = False
    # How often one function, or one piece of a graph, is compiled before it runs as it is.
    default_limit: int = 8
    # Under Thunder's own interfaces a trace outlives the registrations that it was made with.
    keeps_traces: bool = False
    # The pieces that some graph still uses, by their structure and their source lines.
    pieces: weakref.WeakValueDictionary[Hashable, Any] = field(default_factory=weakref.WeakValueDictionary)

    def __post_init__(self) -> None:
        # Thunder would ask the GPU for its generator's state, and a CUDA graph would keep the answer.
        self.options = {**self.options, "disable_replace_uniform": True}
        # Nothing goes to Inductor unless the user lists it.
        self.executors = [executor for executor in self.executors if executor.name != "torchcompile_xentropy"]

    @property
    def own_executors(self) -> list[Executor]:
        """Those that the user has added to Thunder's."""
        stock = {executor.name for executor in thunder.get_default_executors()} | {"nvfuser", "torch", "python"}
        return [executor for executor in self.executors if executor.name not in stock]

    @property
    def has_own_rules(self) -> bool:
        """Whether an executor or a transform of the user's may be looking for the lines that Thunder would make."""
        return bool(self.transforms) or any(executor.implmap for executor in self.own_executors)

    def fuses_on(self, device: torch.device) -> bool:
        fusing = filter(nvfuser.is_nvfuser, self.executors)
        return any(device.type == "cuda" or simulating.is_simulated(executor) for executor in fusing)

    def keeps(self, target: Target) -> bool:
        return self.keeps_traces and registered(target) is not None

    def __deepcopy__(self, memo: object) -> Compiler:
        return self
