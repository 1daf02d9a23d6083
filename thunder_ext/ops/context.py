"""What an op's own Python is given in the place of autograd's context."""

from __future__ import annotations

import torch


class Context:
    """Stands in for autograd's `ctx`."""

    __slots__ = ("__dict__", "_materialize", "_non_differentiable", "needs_input_grad", "saved_tensors")

    def __init__(self, needs_input_grad: tuple[object, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[torch.Tensor | None, ...] = ()
        self._non_differentiable: tuple[torch.Tensor, ...] = ()
        self._materialize = True

    def save_for_backward(self, *saved: torch.Tensor | None) -> None:
        self.saved_tensors = saved

    def save_for_forward(self, *saved: torch.Tensor | None) -> None:
        """Only forward-mode differentiation reads these."""

    def mark_non_differentiable(self, *outputs: torch.Tensor) -> None:
        self._non_differentiable = outputs

    @property
    def materializes_grads(self) -> bool:
        return self._materialize

    def set_materialize_grads(self, value: bool) -> None:
        self._materialize = value
