"""What a project's list of calls is made of."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Inputs:
    """Random tensors. Those of a floating type are trained, unless they are `fixed`."""

    tokens: int
    width: int
    dtype: torch.dtype
    batch: int = 3

    @property
    def rows(self) -> int:
        return self.batch * self.tokens

    @property
    def device(self) -> str:
        return "cuda" if torch.cuda.is_available() else "cpu"

    def fixed(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape).to(self.device, dtype or self.dtype)

    def trained(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.fixed(*shape, dtype=dtype).requires_grad_()

    def matrix(self) -> Tensor:
        return self.trained(self.rows, self.width)

    def weight(self) -> Tensor:
        return self.trained(self.width)

    def probabilities(self) -> Tensor:
        return self.fixed(self.rows, self.width).softmax(-1)

    def indices(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape).to(self.device)

    def labels(self) -> Tensor:
        """Every fifth is ignored."""
        labels = self.indices(self.width, self.rows)
        labels[::5] = -100
        return labels


@dataclass(frozen=True)
class Case:
    """One call of the project's own code."""

    # "module::name" within the package, of a Function or a launcher. For a kernel, `grid` is given too.
    target: str
    arguments: Callable[[Inputs], Sequence[object]]
    keywords: Mapping[str, object] = field(default_factory=dict)
    grid: Callable[[Inputs], tuple[int, ...]] | None = None
    # Other values for the module's globals, to reach a kernel that it keeps for other GPUs.
    settings: Mapping[str, object] = field(default_factory=dict)

    def function(self, package: str, new: Inputs) -> Callable[..., Any]:
        path, _, name = self.target.partition("::")
        module = importlib.import_module(f"{package}.{path}")
        vars(module).update(self.settings)
        found, keywords, grid = getattr(module, name), {**self.keywords}, self.grid and self.grid(new)
        if grid is not None:
            return lambda *args: (found[grid](*args, **keywords), args)[1]
        if isinstance(found, type) and issubclass(found, torch.autograd.Function):
            return lambda *args: found.apply(*args)
        return lambda *args: found(*args, **keywords)


@dataclass(frozen=True)
class Project:
    package: str
    # Where in the package its kernels for NVIDIA's GPUs are.
    files: Sequence[str]
    cases: Mapping[str, Case]
