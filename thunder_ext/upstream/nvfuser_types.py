"""What thunder_ext uses of nvFuser's objects. Their own classes have no stubs, and are loaded only on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol


class NvDataType(Protocol):
    """A member of nvFuser's `DataType`."""

    def __int__(self) -> int: ...


class NvValue(Protocol):
    """A tensor or a scalar inside a definition."""

    def is_tensor(self) -> bool: ...

    def dtype(self) -> NvDataType: ...


class Ops(Protocol):
    """`fd.ops`. A few of them, such as `var_mean`, give a tuple of values, which `leaves` takes apart."""

    def __getattr__(self, op: str) -> Callable[..., NvValue]: ...


class FusionDefinition(Protocol):
    """These are attributes, and no methods, since a recorder replaces them."""

    ops: Ops
    define_scalar: Callable[..., NvValue]
    add_output: Callable[..., None]
