"""The user's own spelling of a value that a function reaches: `extras['gate']`, `blocks.0.proj.weight`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from thunder.core.interpreter import ProvenanceRecord, PseudoInst

# An attribute (True) or an item (False), and its name or key.
Step = tuple[bool, Any]
_TABLES = ("_modules", "_parameters", "_buffers", "__dict__")


def spell(name: str, steps: Sequence[Step]) -> str:
    """The name of what `steps` lead to from `name`. A module's tables are left out, as in a state dict."""
    in_table = False
    for is_attribute, key in steps:
        if is_attribute and key in _TABLES:
            in_table = True
        elif is_attribute or in_table:
            name, in_table = f"{name}.{key}" if name else str(key), False
        else:
            name = f"{name}[{key!r}]"
    return name


def state_of(module: torch.nn.Module, prefix: str) -> list[tuple[str, str, torch.Tensor]]:
    """The name, kind and value of each parameter and buffer. A tied one comes under each of its names."""
    kinds = {"parameter": module.named_parameters, "buffer": module.named_buffers}
    return [(name, kind, x) for kind, find in kinds.items() for name, x in find(prefix, remove_duplicate=False)]


def signature_of(fn: Any) -> inspect.Signature:
    try:
        return inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


class Namer:
    """Names for one call of `fn`."""

    def __init__(self, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._fn = fn
        try:
            bound = signature_of(fn).bind(*args, **kwargs)
        except TypeError:
            # A decorator or a hook changes the arguments.
            bound = signature_of(None).bind(*args, **kwargs)
        bound.apply_defaults()
        self._values: list[tuple[str, Any]] = []
        for name, value in bound.arguments.items():
            kind = bound.signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                self._values += [(f"{name}[{index}]", item) for index, item in enumerate(value)]
            else:
                self._values += value.items() if kind is inspect.Parameter.VAR_KEYWORD else [(name, value)]

    def arguments(self) -> Iterator[tuple[str, Any]]:
        """Each argument, defaults included, taken out of its lists and dicts."""
        for name, value in self._values:
            yield from _leaves(name, value, frozenset())

    def name(self, source: ProvenanceRecord) -> str | None:
        """None for a value that the function made itself."""
        steps: list[Step] = []
        while source.inst in (PseudoInst.LOAD_ATTR, PseudoInst.BINARY_SUBSCR):
            steps.insert(0, (source.inst is PseudoInst.LOAD_ATTR, source.inputs[1].value))
            source = source.inputs[0]
        if source.inst is PseudoInst.INPUT_FN:
            return self._from_function(steps)
        if source.inst in (PseudoInst.INPUT_ARGS, PseudoInst.INPUT_KWARGS) and steps and not steps[0][0]:
            key = steps[0][1]
            return spell(self._values[key][0] if source.inst is PseudoInst.INPUT_ARGS else key, steps[1:])
        return None

    def _from_function(self, steps: list[Step]) -> str:
        """A global, or a variable of an enclosing function, starts a new name."""
        keys = [key for _, key in steps]
        for index in reversed(range(len(steps) - 1)):
            if keys[index] == "__globals__":
                return spell(keys[index + 1], steps[index + 2 :])
            if keys[index] == "__closure__":
                with contextlib.suppress(AttributeError, LookupError, TypeError):
                    owner = self._fn
                    for is_attribute, key in steps[:index]:
                        owner = getattr(owner, key) if is_attribute else owner[key]
                    return spell(owner.__code__.co_freevars[keys[index + 1]], steps[index + 3 :])
        return spell("", [step for step in steps if step != (True, "__self__")])


def _leaves(name: str, value: Any, around: frozenset[int]) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, (list, tuple, dict)):
        yield name, value
    elif id(value) not in around:
        fields = getattr(value, "_fields", None)
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            step = (True, fields[key]) if fields else (False, key)
            yield from _leaves(spell(name, [step]), item, around | {id(value)})
