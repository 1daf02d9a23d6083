"""What authors hand to `register`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from ..errors import OptionError
from ..ops.schema import Schema


@dataclass(frozen=True)
class Decline:
    """A checker's answer for a call that must not fuse. `explain` shows the reason and the remedy."""

    reason: str
    remedy: str = "Change the call to one that its translation takes, or register a reference that covers this one."

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, str):
                raise OptionError(f"Decline: {name}={value!r} is of type {type(value).__name__}. Pass a string.")

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True)
class Translation:
    """All that is known of one op, as functions of the op's own arguments. Each part is optional.

    `backward(grads, outputs, *op_args)` is plain PyTorch. It takes a tuple with the gradient of each tensor that the
    op returns, and a tuple of those tensors; it returns one gradient or None per argument.
    `samples(dtype, device)` yields tuples of arguments.
    """

    translator: Callable[..., object] | None = None
    checker: Callable[..., bool | Decline] | None = None
    reference: Callable[..., object] | None = None
    backward: Callable[..., object] | None = None
    samples: Callable[[torch.dtype, torch.device], Iterable[tuple[object, ...]]] | None = None

    def fit(self, schema: Schema) -> Translation:
        return self


@runtime_checkable
class Fittable(Protocol):
    """Anything that can become the translation of an op, as the families in `thunder_ext.translators` can."""

    def fit(self, schema: Schema) -> Translation: ...
