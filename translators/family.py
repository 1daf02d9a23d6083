"""One kind of op as one inert value."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from thunder_ext import OptionError, Schema, Translation

from .annotated import admits, count_of, evaluated, spelled
from .fitting import ArgumentMapping, Fit, Parts, check_positions, wrong_type

__all__ = ["Family"]

R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class Family(Parts):
    """A translator with its checker, reference, backward and samples. All are called by `reference`'s parameter names.

    The checker gets meta tensors and torch dtypes. `backward(grads, outputs, **arguments)` is plain PyTorch, and
    returns a dict from parameter name to gradient. `samples(dtype, device)` yields dicts of arguments.

    An op's arguments go to the parameters of the same name, and the others in order to those that are left.
    Each method returns a changed copy.
    """

    _mapping: ArgumentMapping = field(default_factory=ArgumentMapping, repr=False)

    def __new__(cls, *args: object, **keywords: object) -> Family:
        own = [part.name for part in dataclasses.fields(cls)]
        if unknown := [name for name in keywords if name not in own]:
            public = ", ".join(name for name in own if not name.startswith("_"))
            raise OptionError(f"Family: {unknown[0]!r} is an unknown option. The options are {public}.")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise wrong_type("Family", "name", self.name, "a str, ahead of the functions")
        for part in ("translator", "reference", "checker", "backward", "samples"):
            value, is_optional = getattr(self, part), part not in ("translator", "reference")
            if not callable(value) and not (is_optional and value is None):
                wanted = "a function, or None" if is_optional else "a function"
                raise wrong_type(f"Family {self.name!r}", part, value, wanted)
        try:
            inspect.signature(self.reference)
        except ValueError:
            raise OptionError(
                f"Family {self.name!r}: the reference {self.reference!r} hides its parameters, which are to be the "
                "family's. Wrap it in a Python function."
            ) from None

    def map(self, /, **names: str) -> Family:
        """`map(x="input")`: take the parameter `x` from the op's argument `input`."""
        for name, source in self._known(names).items():
            if not isinstance(source, str):
                raise wrong_type(f"{self.name}.map", name, source, "the name of an op's argument, or use .fix(...)")
        return self._with(names={**self._mapping.names, **names})

    def fix(self, /, **constants: object) -> Family:
        """`fix(eps=1e-5)`: give a parameter a constant."""
        for name, value in self._known(constants).items():
            if isinstance(value, torch.Tensor):
                raise OptionError(
                    f"{self.name}.fix: {name} is a tensor, which a kernel cannot hold as a constant. "
                    "Make it an argument of the op."
                )
            annotation = self._evaluated(self.parameters[name].annotation)
            if value is not self.parameters[name].default and not admits(annotation, value):
                raise wrong_type(f"{self.name}.fix", name, value, f"a value of type {spelled(annotation)}")
        names = {name: source for name, source in self._mapping.names.items() if name not in constants}
        return self._with(names=names, fixed={**self._mapping.fixed, **constants})

    def only_if(self, /, **values: object) -> Family:
        """`only_if(mode="fast")`: decline the calls in which the op's argument has another value."""
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                raise OptionError(
                    f"{self.name}.only_if: {name} is a tensor, whose values are not known while compiling. "
                    "Pass None or a constant, or write a checker."
                )
        return self._with(required={**self._mapping.required, **values})

    def ignore(self, /, **examples: object) -> Family:
        """`ignore(block_size=128)`: the op's argument does not change the result. Samples pass it this value."""
        return self._with(ignored={**self._mapping.ignored, **examples})

    def writes(self, *names: str) -> Family:
        """`writes("out")`: the next results go into these arguments of the op, which it does not read."""
        return self._with_destinations("writes", names)

    def updates(self, *names: str) -> Family:
        """`updates("input")`: the next results go into these arguments of the op, which are inputs as well."""
        return self._with_destinations("updates", names)

    def _with_destinations(self, method: str, names: Sequence[str]) -> Family:
        subject, destinations = f"{self.name}.{method}", [*self._mapping.destinations]
        for name in names:
            if not isinstance(name, str):
                raise wrong_type(subject, "name", name, "each of the op's mutated arguments as a str of its own")
            if name in dict(destinations):
                raise OptionError(f"{subject}: {name!r} already takes a result. Name each argument once.")
            if len(destinations) == self._result_count():
                raise OptionError(f"{subject}: no result is left for {name!r}. Name at most {len(destinations)}.")
            destinations.append((name, method == "updates"))
        return self._with(destinations=tuple(destinations))

    def returns(self, *positions: int | None) -> Family:
        """`returns(1, 0)`: which of the family's results the op returns. By default, all that it does not write.

        Without result 0, a fused backward comes from the reference.
        """
        for position in positions:
            if not admits(int | None, position):
                raise wrong_type(f"{self.name}.returns", "position", position, "each as an int of its own, or None")
        if (count := self._result_count()) is not None:
            check_positions(self.name, positions, count)
        return self._with(returns=positions)

    def _with(self, **changes: Any) -> Family:
        return dataclasses.replace(self, _mapping=dataclasses.replace(self._mapping, **changes))

    def _evaluated(self, annotation: object) -> object:
        return evaluated(annotation, self.reference)

    def _result_count(self) -> int | None:
        return count_of(self._evaluated(inspect.signature(self.reference).return_annotation))

    def _known(self, given: dict[str, R]) -> dict[str, R]:
        if unknown := [name for name in given if name not in self.parameters]:
            raise OptionError(f"{self} has no parameter {unknown[0]!r}. The keywords are the family's own names.")
        return given

    def fit(self, schema: Schema) -> Translation:
        """This family as functions of that op's arguments. `register` calls it."""
        return Fit(self, self._mapping, schema).translation()
