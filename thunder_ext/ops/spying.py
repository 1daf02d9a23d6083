"""A view of the ops that run below autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ..upstream.library import OpOverload
from ..upstream.modes import DispatchMode
from ..upstream.proxies import leaves


class KernelSpy(DispatchMode):
    """Sees what reaches the kernels. With `answer`, that stands in for the first call of `op`."""

    def __init__(self, op: object = None, answer: Callable[[], object] | None = None) -> None:
        super().__init__()
        self._op, self._answer = op, answer
        self.op_arguments: tuple[object, ...] | None = None
        self.read_by_others: list[torch.Tensor] = []
        self.others_ran = False

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is self._op and self.op_arguments is None:
            self.op_arguments = (*args, *kwargs.values())
            if self._answer is not None:
                return self._answer()
        elif func.namespace != "prim" and func is not torch.ops.aten.detach.default:
            self.others_ran = True
            self.read_by_others += [x for x in leaves((args, [*kwargs.values()])) if isinstance(x, torch.Tensor)]
        return func(*args, **kwargs)
