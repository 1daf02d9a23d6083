"""What an annotation, or a type in an op's schema, says of a value. One that is not understood admits any."""

from __future__ import annotations

import inspect
import numbers
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch

_SCHEMA_TYPES: dict[str, type | types.UnionType] = {
    "bool": bool,
    "int": int,
    "float": float,
    "str": str,
    "number": bool | complex,
    "Tensor": torch.Tensor,
    "ScalarType": torch.dtype,
}
_NUMBERS: dict[object, type] = {int: numbers.Integral, float: numbers.Real, complex: numbers.Complex}


def evaluated(annotation: object, owner: Callable[..., object]) -> object:
    """An annotation of `owner`, which may be a string."""
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, getattr(inspect.unwrap(owner), "__globals__", {}))["it"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return object


def of_schema_type(text: str) -> type | types.UnionType | types.GenericAlias:
    outer, _, inner = text.removesuffix("]").partition("[")
    if outer == "Optional":
        return of_schema_type(inner) | None
    if outer == "List":
        return types.GenericAlias(Sequence, of_schema_type(inner))
    return _SCHEMA_TYPES.get(text.replace("SymInt", "int").replace("SymBool", "bool"), object)


def admits(annotation: Any, value: object) -> bool:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(admits(part, value) for part in parts)
    if origin is typing.Literal:
        return value in parts
    if origin in (list, tuple, Sequence):
        each = parts[0] if len({*parts} - {...}) == 1 else object
        return isinstance(value, (list, tuple)) and all(admits(each, item) for item in value)
    if annotation in _NUMBERS:
        return isinstance(value, _NUMBERS[annotation]) and not isinstance(value, bool)
    return annotation not in (bool, str, type(None), torch.Tensor, torch.dtype) or isinstance(value, annotation)


def count_of(annotation: object) -> int | None:
    """How many results a function with this return annotation has, if it tells."""
    if annotation is torch.Tensor:
        return 1
    parts = typing.get_args(annotation)
    return len(parts) if typing.get_origin(annotation) is tuple and parts and ... not in parts else None


def spelled(annotation: object) -> str:
    return inspect.formatannotation(annotation)
