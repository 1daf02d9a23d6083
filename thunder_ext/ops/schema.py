"""An op's arguments, and fitting users' functions to them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType

import torch

from ..errors import RegistrationError, UnsupportedCallError
from ..upstream.library import REQUIRED, Parameter
from ..upstream.proxies import map_leaves, to_torch

__all__ = ["Fitted", "Parameter", "Schema", "source_of"]


@dataclass(frozen=True)
class Schema:
    """An op's name, its parameters in order, and the number of values it returns (None if that is not declared)."""

    name: str
    parameters: tuple[Parameter, ...]
    returns: int | None

    def __str__(self) -> str:
        return f"{self.name}({', '.join(parameter.name for parameter in self.parameters)})"

    def bind(self, args: Sequence[object], kwargs: dict[str, object]) -> tuple[object, ...]:
        """One value per parameter, converted as the dispatcher converts it for the kernel."""
        positional = [parameter.name for parameter in self.parameters if not parameter.keyword_only]
        if len(args) > len(positional):
            raise self._misuse(f"{len(args)} positional arguments, but takes at most {len(positional)}")
        given = dict(zip(positional, args))
        for name, value in kwargs.items():
            if name in given or all(parameter.name != name for parameter in self.parameters):
                raise self._misuse(f"{'a second value for' if name in given else 'the unknown argument'} {name!r}")
            given[name] = value
        for parameter in self.parameters:
            if given.setdefault(parameter.name, parameter.default) is REQUIRED:
                raise self._misuse(f"no value for {parameter.name!r}")
            if parameter.length and isinstance(given[parameter.name], (int, float)):
                given[parameter.name] = [given[parameter.name]] * parameter.length
        return tuple(_convert(given[parameter.name], parameter.type) for parameter in self.parameters)

    def _misuse(self, what: str) -> UnsupportedCallError:
        return UnsupportedCallError(f"{self.name} was called with {what}. Call it as {self}.")

    @functools.cached_property
    def keywords(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.parameters if parameter.keyword_only)

    def split(self, values: Sequence[object]) -> tuple[Sequence[object], dict[str, object]]:
        """Bound values as the arguments and keywords of a call."""
        count = len(values) - len(self.keywords)
        return values[:count], dict(zip(self.keywords, values[count:]))

    def fit(self, fn: object, role: str, extras: tuple[str, ...] = ()) -> Fitted:
        """Work out how to pass the op's arguments and the keywords `extras` to `fn`."""
        if not callable(fn):
            hint = " A family goes in the translator's place: register(op, family)." if hasattr(fn, "fit") else ""
            raise RegistrationError(f"The {role} for {self.name} must be a function, not {type(fn).__name__}.{hint}")
        try:
            signature = inspect.signature(fn)
        except ValueError:
            signature = inspect.signature(lambda *args, **kwargs: None)  # Built-in functions hide theirs.
            if extras:
                raise self._misfit(fn, role, signature, extras, "a built-in function takes no `fd`") from None
        theirs = [p for p in signature.parameters.values() if p.name not in extras]
        slots = [p.name for p in theirs if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        named = {p.name for p in theirs if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        kinds = {p.kind for p in theirs}
        by_position: list[int] = []
        by_name: list[int] = []
        for index, parameter in enumerate(self.parameters):
            in_line = len(by_position) == index
            has_slot, has_rest = in_line and index < len(slots), in_line and inspect.Parameter.VAR_POSITIONAL in kinds
            has_name = parameter.name in named and parameter.name not in slots[: len(by_position)]
            any_name = inspect.Parameter.VAR_KEYWORD in kinds
            if has_name and (parameter.keyword_only or not has_slot):
                by_name.append(index)
            elif has_slot or (has_rest and not (parameter.keyword_only and any_name)):
                by_position.append(index)
            elif any_name and (parameter.keyword_only or parameter.default is not REQUIRED):
                by_name.append(index)
            elif parameter.default is REQUIRED:
                raise self._misfit(fn, role, signature, extras, f"it has no place for {parameter.name!r}")
        try:
            signature.bind(*by_position, **dict.fromkeys([*(self.parameters[i].name for i in by_name), *extras]))
        except TypeError as error:
            raise self._misfit(fn, role, signature, extras, str(error)) from None
        return Fitted(fn, role, self, tuple(by_position), tuple(by_name))

    def _misfit(
        self, fn: Callable[..., object], role: str, signature: inspect.Signature, extras: tuple[str, ...], why: str
    ) -> RegistrationError:
        names = [p.name for p in self.parameters if not p.keyword_only]
        names += ["*", *self.keywords, *extras] if self.keywords or extras else []
        bare = signature.replace(
            parameters=[p.replace(annotation=p.empty) for p in signature.parameters.values()],
            return_annotation=signature.empty,
        )
        if not extras and {"fd", "lc_to_nv_map"} <= set(signature.parameters):
            return RegistrationError(
                f"The {role} {source_of(fn)} of {self.name} is a translator. Pass it as register's second argument."
            )
        return RegistrationError(
            f"The {role} {source_of(fn)} has the signature {bare}, which does not fit the schema of {self.name}: "
            f"{why}. Give it the parameters ({', '.join(names)})"
            + ("; or, if it is plain PyTorch, pass it as reference=." if extras else ".")
        )


@dataclass(frozen=True)
class Fitted:
    """A user's function, callable with an op's bound arguments."""

    fn: Callable[..., object]
    role: str
    schema: Schema
    by_position: tuple[int, ...]
    by_name: tuple[int, ...]

    def __call__(self, values: Sequence[object], **extras: object) -> object:
        keywords = {self.schema.parameters[index].name: values[index] for index in self.by_name}
        return self.fn(*(values[index] for index in self.by_position), **keywords, **extras)

    def unseen(self, values: Sequence[object]) -> str | None:
        """The name of an argument that differs from its default, and that the function has no parameter for."""
        for index, (parameter, value) in enumerate(zip(self.schema.parameters, values)):
            if index not in self.by_position + self.by_name and value != parameter.default:
                return parameter.name
        return None

    def __str__(self) -> str:
        return f"{self.role} {source_of(self.fn)}"


def code_of(fn: Callable[..., object]) -> CodeType | None:
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        fn = fn.func
    return getattr(fn, "__code__", None) or getattr(type(fn).__call__, "__code__", None)


def source_of(fn: Callable[..., object]) -> str:
    code = code_of(fn)
    name = getattr(fn, "__name__", type(fn).__name__)
    return f"{name} ({code.co_filename}:{code.co_firstlineno})" if code else name


def _convert(value: object, kind: str) -> object:
    value = map_leaves(to_torch, value)
    kind = kind.removeprefix("Optional[")
    if kind.startswith("List[") and isinstance(value, (list, tuple)):
        return [_convert(item, kind.removeprefix("List[")) for item in value]
    if kind.startswith("float") and isinstance(value, int):
        return float(value)
    if kind.startswith("Device") and isinstance(value, str):
        return torch.device(value)
    return value
