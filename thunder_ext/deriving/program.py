"""A sequence of torch calls, with no write in place, that can be run and printed."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from .refusal import spend

Shape = tuple[int, ...]
_Result = TypeVar("_Result", covariant=True)
_Other = TypeVar("_Other")


@dataclass(frozen=True, eq=False)
class Tensor:
    """Stands for an input, or for what a step returns."""

    shape: Shape


class Device:
    """Stands for the device that the program runs on."""


DEVICE = Device()


@dataclass(frozen=True, eq=False)
class Step:
    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, Any]
    # One tensor, or a tuple of them.
    result: object

    @property
    def reads(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))


def mapped(fn: Callable[[object], object], tree: object) -> Any:
    if isinstance(tree, dict):
        return {key: mapped(fn, item) for key, item in tree.items()}
    if not isinstance(tree, (list, tuple)) or isinstance(tree, torch.Size):
        return fn(tree)
    items = [mapped(fn, item) for item in tree]
    if hasattr(tree, "_fields"):
        return type(tree)(*items)
    return items if isinstance(tree, list) else tuple(items)


def leaves_of(tree: object) -> list[object]:
    found: list[object] = []
    mapped(found.append, tree)
    return found


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)]


@dataclass(frozen=True)
class Program(Generic[_Result]):
    inputs: tuple[Tensor, ...]
    steps: tuple[Step, ...]
    # Tensors and plain values, in lists, tuples and dicts.
    result: _Result
    # The tensors that make it slower than the kernels that it stands for. Each text continues "it ...".
    costly: Mapping[Tensor, str]

    @property
    def drawbacks(self) -> list[str]:
        return [*dict.fromkeys(self.costly.values())]

    def pruned(self, result: _Other) -> Program[_Other]:
        """With another result, and only the steps that this needs."""
        needed, steps = {*tensors_in(result)}, []
        for step in reversed(self.steps):
            if not needed.isdisjoint(tensors_in(step.result)):
                needed.update(step.reads)
                steps.append(step)
        costly = {tensor: text for tensor, text in self.costly.items() if tensor in needed}
        return Program(self.inputs, tuple(reversed(steps)), result, costly)

    def run(self, inputs: Sequence[torch.Tensor | None], device: torch.device) -> Any:
        values: dict[Tensor | Device, object] = {DEVICE: device, **dict(zip(self.inputs, inputs))}
        last_readers = {tensor: step for step in self.steps for tensor in step.reads}
        kept = {*tensors_in(self.result)}

        def read(leaf: object) -> object:
            return values[leaf] if isinstance(leaf, (Tensor, Device)) else leaf

        for step in self.steps:
            made = step.function(*mapped(read, step.args), **mapped(read, step.kwargs))
            values.update(zip(tensors_in(step.result), (x for x in leaves_of(made) if isinstance(x, torch.Tensor))))
            for tensor in {*step.reads} - kept:
                if last_readers[tensor] is step:
                    del values[tensor]
        return mapped(read, self.result)

    def reads(self, number: int) -> bool:
        wanted = self.inputs[number]
        return wanted in tensors_in(self.result) or any(wanted in step.reads for step in self.steps)


@dataclass
class Builder:
    """Equal steps are made once, and rearrangements that undo each other are not made."""

    _steps: list[Step] = field(default_factory=list)
    _known: dict[object, Tensor] = field(default_factory=dict)
    _keyed: dict[Hashable, Step] = field(default_factory=dict)
    _makers: dict[Tensor, Step] = field(default_factory=dict)
    _drawbacks: dict[Tensor, str] = field(default_factory=dict)

    def add(self, step: Step) -> None:
        spend()
        self._steps.append(step)

    def once(self, key: Hashable, step: Step) -> Step:
        """The first step that was given with this key."""
        if self._keyed.setdefault(key, step) is step:
            self.add(step)
        return self._keyed[key]

    def call(self, shape: Iterable[int], function: Callable[..., object], *args: object, **kwargs: object) -> Tensor:
        spelled = [leaf if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves_of((args, kwargs))]
        if (key := (function, *spelled, *kwargs)) not in self._known:
            result = self._known[key] = Tensor(tuple(shape))
            self._makers[result] = Step(function, args, kwargs, result)
            self.add(self._makers[result])
        return self._known[key]

    def pointwise(self, function: Callable[..., object], *args: object, **kwargs: object) -> Tensor:
        backwards = itertools.zip_longest(*(reversed(tensor.shape) for tensor in tensors_in(args)), fillvalue=1)
        return self.call([*map(max, backwards)][::-1], function, *args, **kwargs)

    def note_drawback(self, tensor: Tensor, drawback: str) -> None:
        self._drawbacks[tensor] = drawback

    def has_drawback(self, tensor: Tensor) -> bool:
        return bool(self._drawbacks and self.finish([], tensor).costly)

    def _arguments(self, tensor: Tensor, function: Callable[..., object]) -> tuple[Any, ...]:
        step = self._makers.get(tensor)
        return step.args if step is not None and step.function is function else ()

    def full(self, shape: Sequence[int], value: float, dtype: torch.dtype) -> Tensor:
        return self.call(shape, torch.full, tuple(shape), value, dtype=dtype, device=DEVICE)

    def is_zeros(self, tensor: Tensor) -> bool:
        return self._arguments(tensor, torch.full)[1:] == (0,)

    def cast(self, tensor: Tensor, old: torch.dtype, new: torch.dtype) -> Tensor:
        return tensor if old is new else self.call(tensor.shape, torch.Tensor.to, tensor, new)

    def _refilled(self, tensor: Tensor, shape: Sequence[int]) -> Tensor | None:
        """A tensor of one value needs no rearranging."""
        filled = self._arguments(tensor, torch.full)
        return self.full(shape, filled[1], self._makers[tensor].kwargs["dtype"]) if filled else None

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        if earlier := self._arguments(tensor, torch.Tensor.reshape):
            tensor = earlier[0]
        if tensor.shape == (shape := tuple(shape)):
            return tensor
        return self._refilled(tensor, shape) or self.call(shape, torch.Tensor.reshape, tensor, shape)

    def permute(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        if earlier := self._arguments(tensor, torch.Tensor.permute):
            tensor, order = earlier[0], [earlier[1][dim] for dim in order]
        if [*order] == sorted(order):
            return tensor
        return self.call((tensor.shape[dim] for dim in order), torch.Tensor.permute, tensor, tuple(order))

    def expand(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return tensor if tensor.shape == tuple(shape) else self.call(shape, torch.Tensor.expand, tensor, tuple(shape))

    def slice(self, tensor: Tensor, box: Sequence[range]) -> Tensor:
        if (shape := tuple(map(len, box))) == tensor.shape:
            return tensor
        key = [
            slice(None) if len(kept) == size else slice(kept.start, kept.stop) for kept, size in zip(box, tensor.shape)
        ]
        return self._refilled(tensor, shape) or self.call(shape, operator.getitem, tensor, tuple(key))

    def unsqueeze(self, tensor: Tensor, is_kept: Sequence[bool]) -> Tensor:
        """With a dimension of size one at each False. The first ones are left to broadcasting."""
        is_kept = [*itertools.dropwhile(operator.not_, is_kept)]
        if all(is_kept):
            return tensor
        sizes = iter(tensor.shape)
        key = tuple(slice(None) if kept else None for kept in is_kept)
        return self.call([next(sizes) if kept else 1 for kept in is_kept], operator.getitem, tensor, key)

    def cat(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        shape = [*tensors[0].shape]
        shape[dim] = sum(tensor.shape[dim] for tensor in tensors)
        return self.call(shape, torch.cat, [*tensors], dim)

    def finish(self, inputs: Sequence[Tensor], result: _Other) -> Program[_Other]:
        return Program(tuple(inputs), tuple(self._steps), result, self._drawbacks).pruned(result)
