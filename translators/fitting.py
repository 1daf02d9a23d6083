"""A family's functions as functions of one op's own arguments."""

from __future__ import annotations

import functools
import inspect
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import thunder
import torch

from thunder_ext import Decline, OptionError, RegistrationError, Schema, Translation, torch_dtype

from .annotated import admits, of_schema_type

_REQUIRED = inspect.Parameter.empty
_SCALARS = {"bool", "int", "float", "str"}
R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class Parts:
    """What a family consists of, whatever the op."""

    name: str
    translator: Callable[..., object]
    reference: Callable[..., Any]
    checker: Callable[..., bool | Decline] | None = None
    backward: Callable[..., Mapping[str, torch.Tensor | None]] | None = None
    samples: Callable[[torch.dtype, torch.device], Iterable[Mapping[str, object]]] | None = None

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.reference).parameters

    def __str__(self) -> str:
        return f"{self.name}({', '.join(self.parameters)})"


@dataclass(frozen=True)
class ArgumentMapping:
    """What the user has said of how an op's arguments and results meet a family's."""

    names: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[str, object] = field(default_factory=dict)
    required: Mapping[str, object] = field(default_factory=dict)
    ignored: Mapping[str, object] = field(default_factory=dict)
    # The op's mutated arguments in the order of the family's results, and whether each is also read.
    destinations: tuple[tuple[str, bool], ...] = ()
    returns: tuple[int | None, ...] | None = None


class Fit:
    def __init__(self, family: Parts, mapping: ArgumentMapping, schema: Schema) -> None:
        self._family, self._mapping, self._schema = family, mapping, schema
        self._op = {parameter.name: parameter for parameter in schema.parameters}
        self._destinations = [name for name, _ in self._mapping.destinations]
        self._check_options()
        self._mutated = [name for name, parameter in self._op.items() if parameter.mutated]
        if sorted(self._mutated) != sorted(self._destinations):
            raise self._misfit(
                f"the op mutates {self._mutated}, and results go into {self._destinations}. Name each mutated argument "
                "in .writes(...) if the op only writes it, or in .updates(...) if it also reads it"
            )
        self._sources = self._match()

    def _check_options(self) -> None:
        family = self._family
        for name in (
            *self._mapping.names.values(),
            *self._mapping.required,
            *self._mapping.ignored,
            *self._destinations,
        ):
            if name not in self._op:
                raise self._misfit(f"the op has no argument {name!r}. Use one of its own names", OptionError)
        for method, values in (("only_if", self._mapping.required), ("ignore", self._mapping.ignored)):
            for name, value in values.items():
                theirs = self._op[name]
                # A sample may leave the value out, or give one number for an `int[2]`.
                is_shorthand = method == "ignore" and (value is None or (theirs.length and isinstance(value, int)))
                is_usual = value is theirs.default or is_shorthand
                if not is_usual and not admits(of_schema_type(theirs.type), value):
                    subject = f"{family.name}.{method} for {self._schema.name}"
                    raise wrong_type(subject, name, value, f"a value of the op's type for it, {theirs.type}")

    def _match(self) -> dict[str, str]:
        """For each of the family's parameters that the op supplies, the op's name for it."""
        family = self._family
        sources = dict(self._mapping.names)
        unread = {name for name, is_read in self._mapping.destinations if not is_read}
        taken = {*sources.values(), *self._mapping.required, *self._mapping.ignored, *unread}
        free = [name for name in self._op if name not in taken]
        unfilled = [name for name in family.parameters if name not in sources and name not in self._mapping.fixed]
        sources |= {name: name for name in unfilled if name in free}
        free = [name for name in free if name not in sources.values()]
        unfilled = [name for name in unfilled if name not in sources]
        if clashing := [name for name in free if name in self._mapping.fixed]:
            raise self._misfit(
                f"{clashing[0]!r} is fixed, and the op has an argument of that name. "
                "Use .map(...), .only_if(...) or .ignore(...)"
            )
        if len(free) > len(unfilled):
            raise self._misfit(
                f"nothing takes the op's argument {free[len(unfilled)]!r}. Use .map(...), .only_if(...) or .ignore(...)"
            )
        sources |= dict(zip(unfilled, free))
        for name, parameter in family.parameters.items():
            if name not in sources:
                if name not in self._mapping.fixed and parameter.default is _REQUIRED:
                    hint = ""
                    if unread:
                        hint = ", or .updates(...) in place of .writes(...) for an argument that is also read"
                    raise self._misfit(f"nothing supplies {name!r}. Use .map(...) or .fix(...){hint}")
                continue
            theirs = self._op[sources[name]].type
            if _differ(parameter.annotation, theirs, strictly=name in unfilled):
                raise self._misfit(
                    f"its {name!r} is a {parameter.annotation}, and would get the op's {theirs} {sources[name]!r}. "
                    "Use .map(...) or .fix(...)"
                )
        return sources

    def _misfit(self, why: str, kind: type[RegistrationError] = RegistrationError) -> RegistrationError:
        return kind(f"The family {self._family} does not fit the schema of {self._schema}: {why}.")

    def _arguments(self, given: Mapping[str, object]) -> dict[str, object]:
        defaults = {name: p.default for name, p in self._family.parameters.items() if p.default is not _REQUIRED}
        return {**defaults, **self._mapping.fixed, **{name: given[source] for name, source in self._sources.items()}}

    def _positions(self, count: int) -> Sequence[int | None]:
        chosen = self._mapping.returns
        check_positions(self._family.name, chosen or (), count)
        return range(len(self._destinations), count) if chosen is None else chosen

    def _results(self, computed: object) -> object:
        """The family's results as the op's: the mutated arguments in schema order, then the outputs."""
        results = _as_tuple(computed)
        written = [results[self._destinations.index(name)] for name in self._mutated]
        arranged = (*written, *(None if i is None else results[i] for i in self._positions(len(results))))
        return arranged[0] if len(arranged) == 1 else arranged

    def _of_op_arguments(
        self, like: Callable[..., object], body: Callable[..., R], leading: int = 0
    ) -> Callable[..., R]:
        """`body(*leading, given, **others)` as a function of the op's arguments. Errors point at `like`."""

        @functools.wraps(like)
        def adapted(*args: object, **kwargs: object) -> R:
            given = dict(zip(self._op, args[leading:]))
            given |= {name: kwargs.pop(name) for name in self._op if name not in given}
            return body(*args[:leading], given, **kwargs)

        adapted.__signature__ = inspect.signature(lambda *args, **kwargs: None)  # type: ignore[attr-defined]
        return adapted

    def translation(self) -> Translation:
        family = self._family

        def translate(given: Mapping[str, object], **context: object) -> object:
            return self._results(family.translator(**self._arguments(given), **context))

        def reference(given: Mapping[str, object]) -> object:
            return self._results(family.reference(**self._arguments(given)))

        # Zeros for the gradient of the main result would meet its infinities. The reference has no such path.
        backward = family.backward if self._mapping.returns is None or 0 in self._mapping.returns else None
        return Translation(
            self._of_op_arguments(family.translator, translate),
            self._of_op_arguments(family.checker or family.reference, self._check),
            self._of_op_arguments(family.reference, reference),
            None if backward is None else self._of_op_arguments(backward, self._backward, leading=2),
            None if family.samples is None else self._samples,
        )

    def _check(self, given: Mapping[str, object]) -> bool | Decline:
        given = {name: _as_meta(value) for name, value in given.items()}
        for name, value in self._mapping.required.items():
            if isinstance(given[name], torch.Tensor) or given[name] != _as_meta(value):
                return Decline(f"{self._family.name} needs `{name}` to be {value!r}")
        arguments = self._arguments(given)
        for name, parameter in self._family.parameters.items():
            if arguments[name] is None and parameter.annotation in ("Tensor", "torch.Tensor", torch.Tensor):
                return Decline(f"{self._family.name} needs a tensor for `{self._sources.get(name, name)}`")
        return (self._family.checker is None or self._family.checker(**arguments)) and self._fills(given, arguments)

    def _fills(self, given: Mapping[str, Any], arguments: Mapping[str, object]) -> bool | Decline:
        """The family's checker never sees an argument that is only written, and a kernel may take one of any shape."""
        if not any(given.get(name) is not None for name, is_read in self._mapping.destinations if not is_read):
            return True
        try:
            results = _as_tuple(self._family.reference(**arguments))
        except RuntimeError:
            return True  # The reference needs real tensors. A wrong shape is then found when the call is translated.
        for name, result in zip(self._destinations, results):
            if all(isinstance(t, torch.Tensor) for t in (given[name], result)) and given[name].shape != result.shape:
                return Decline(f"`{name}` has shape {list(given[name].shape)}, not {list(result.shape)}")
        return True

    def _backward(
        self, grads: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], given: Mapping[str, object]
    ) -> list[torch.Tensor | None]:
        assert self._family.backward is not None
        arguments = self._arguments(given)
        if self._mapping.returns is not None:
            # What the op does not return is computed again, if the backward reads it.
            results = list(_as_tuple(self._family.reference(**arguments)))
            all_grads = [torch.zeros_like(result) for result in results]
            for position, grad, output in zip((i for i in self._mapping.returns if i is not None), grads, outputs):
                all_grads[position], results[position] = grad, output
            grads, outputs = tuple(all_grads), tuple(results)
        found = self._family.backward(grads, outputs, **arguments)
        shares: list[Any] = [[found.get(name) for name, s in self._sources.items() if s == own] for own in self._op]
        return [None if not s or any(g is None for g in s) else sum(s[1:], s[0]) for s in shares]

    def _samples(self, dtype: torch.dtype, device: torch.device) -> Iterator[tuple[object, ...]]:
        assert self._family.samples is not None
        defaults = {name: parameter.default for name, parameter in self._family.parameters.items()}
        for sample in self._family.samples(dtype, device):
            arguments = {**defaults, **sample}
            given = {source: arguments[name] for name, source in self._sources.items()}
            given |= {**self._mapping.ignored, **self._mapping.required}
            if any(
                value is None and not self._op[name].type.startswith(("Optional", "Any"))
                for name, value in given.items()
            ):
                continue
            if not self._check(given):
                continue
            results = _as_tuple(self._family.reference(**self._arguments(given)))
            for name, result in zip(self._destinations, results):
                if name not in given:
                    given[name] = None if result is None else result.new_zeros(result.shape)
            yield tuple(given[name] for name in self._op)


def check_positions(family: str, positions: Iterable[int | None], count: int) -> None:
    for position in positions:
        if position is not None and not -count <= position < count:
            raise OptionError(f"{family}.returns: there is no result {position}. Pass 0 to {count - 1}.")


def wrong_type(subject: str, name: str, value: object, wanted: str) -> OptionError:
    return OptionError(f"{subject}: {name}={reprlib.repr(value)} is of type {type(value).__name__}. Pass {wanted}.")


def _differ(annotation: object, schema_type: str, *, strictly: bool) -> bool:
    """Whether one is a tensor and the other not. Where order alone paired them, a bool is no float either."""
    kinds = {word.strip() for word in str(annotation).replace("torch.", "").split("|")} - {"None"}
    if schema_type == "Any" or annotation is _REQUIRED or len(kinds) != 1:
        return False
    ours, theirs = kinds.pop(), schema_type.removeprefix("Optional[").removesuffix("]").removeprefix("Sym").lower()
    if strictly and {ours, theirs} <= _SCALARS:
        return ours != theirs
    return ("Tensor" in ours) != ("Tensor" in schema_type)


def _as_tuple(results: object) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, (list, tuple)) else (results,)


def _as_meta(value: object) -> object:
    if isinstance(value, (thunder.TensorProxy, torch.Tensor)):
        return torch.empty(tuple(value.shape), dtype=torch_dtype(value), device="meta")
    return [*map(_as_meta, value)] if isinstance(value, (list, tuple)) else torch_dtype(value)
