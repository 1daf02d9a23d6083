"""A program as Python, for a person to read and paste. thunder_ext itself never runs this text."""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Callable, Sequence

import torch

from .program import DEVICE, Program, Step, Tensor, leaves_of, tensors_in
from .shortcuts import Shortcut

_INFIX = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.and_: "&",
    operator.or_: "|",
    operator.xor: "^",
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}
_PREFIX = {operator.neg: "-", operator.invert: "~"}
# A result that is used once is written where it is used, up to this length.
_LONGEST_INLINE = 50


def _function_of(step: Step) -> Callable[..., object]:
    return step.function.plain if isinstance(step.function, Shortcut) else step.function


class Printer:
    """`spellings` has the expression for each input, and `device` that for the device."""

    def __init__(self, program: Program, spellings: Sequence[str], device: str) -> None:
        self._texts = dict(zip(program.inputs, spellings))
        self._device = device
        self._compound: set[Tensor] = set()
        self._taken = {spelling.partition("[")[0] for spelling in spellings}
        self._count = 0
        reads = [tensor for step in program.steps for tensor in step.reads]
        self._uses = collections.Counter([*reads, *tensors_in(program.result)])
        self.lines: list[str] = []
        for step in program.steps:
            self._add(step)

    def _add(self, step: Step) -> None:
        text = self._expression(step)
        if isinstance(step.result, Tensor) and self._uses[step.result] == 1 and len(text) <= _LONGEST_INLINE:
            self._texts[step.result] = text
            self._compound |= {step.result} if _function_of(step) in {*_INFIX, *_PREFIX} else set()
            return
        self._texts |= {tensor: self._new_name() for tensor in tensors_in(step.result)}
        names = [self._texts[leaf] if isinstance(leaf, Tensor) else "_" for leaf in leaves_of(step.result)]
        target = names[0] if isinstance(step.result, Tensor) else f"[{', '.join(names)}]"
        self.lines.append(f"{target} = {text}")

    def _new_name(self) -> str:
        self._count += 1
        return self._new_name() if f"t{self._count}" in self._taken else f"t{self._count}"

    def _expression(self, step: Step) -> str:
        function, args = _function_of(step), step.args
        if function in _INFIX:
            return f" {_INFIX[function]} ".join(map(self.operand, args))
        if function in _PREFIX:
            return _PREFIX[function] + self.operand(args[0])
        name = torch.overrides.resolve_name(function) or f"torch.{function.__name__}"
        if function is operator.getitem or name.endswith(".__getitem__"):
            key = args[1] if isinstance(args[1], tuple) else (args[1],)
            return f"{self.operand(args[0])}[{', '.join(map(self.text, key)) or '()'}]"
        given = [*map(self.text, args), *(f"{key}={self.text(value)}" for key, value in step.kwargs.items())]
        if not name.startswith("torch.Tensor."):
            return f"{name}({', '.join(given)})"
        return f"{self.operand(args[0])}.{name.removeprefix('torch.Tensor.')}({', '.join(given[1:])})"

    def operand(self, value: object) -> str:
        return f"({self.text(value)})" if isinstance(value, Tensor) and value in self._compound else self.text(value)

    def text(self, value: object) -> str:
        if isinstance(value, Tensor):
            return self._texts[value]
        if isinstance(value, dict):
            return f"{{{', '.join(f'{key!r}: {self.text(item)}' for key, item in value.items())}}}"
        if isinstance(value, (list, tuple)):
            items = ", ".join(map(self.text, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' if len(value) == 1 else ''})"
        if isinstance(value, slice):
            parts = (value.start, value.stop) if value.step is None else (value.start, value.stop, value.step)
            return ":".join("" if part is None else str(part) for part in parts)
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if isinstance(value, torch.device):
            return repr(str(value))
        return self._device if value is DEVICE else repr(value)
