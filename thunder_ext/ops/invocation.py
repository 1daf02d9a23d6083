"""An op with arguments of known shapes and values: what it will return, and running it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import UnsupportedCallError, brief
from ..upstream import fakes
from ..upstream.proxies import NumberProxy, TensorSpec, describe, leaves, map_leaves, tensors, with_torch_sizes
from ..upstream.sizes import from_torch
from .operator import Operator
from .spying import KernelSpy


@dataclass(frozen=True)
class UnknownNumber:
    """A returned number that depends on the data."""

    kind: type


@dataclass(frozen=True)
class MutatedArgument:
    """A returned tensor that is one of the arguments, written in place."""

    index: int


def replace_tensors(tree: object, replacements: Iterable[object]) -> Any:
    """`tree` with its tensor specs replaced, in order."""
    remaining = iter(replacements)
    return map_leaves(lambda leaf: next(remaining) if isinstance(leaf, TensorSpec) else leaf, tree)


class Invocation:
    """Equal calls in one trace share one of these. `predict` stands in for the op on fake tensors."""

    def __init__(
        self,
        op: Operator,
        arguments: tuple[object, ...],
        autocast: dict[str, torch.dtype],
        predict: Callable[[Sequence[object]], object] | None = None,
    ) -> None:
        self.op, self.autocast, self.predict = op, autocast, predict or op
        self._take(*self._fake_run(arguments))

    def with_sizes_bound(self) -> Invocation:
        """The same call with the plain ints that its sizes are at the moment."""
        twin = copy.copy(self)
        twin._take(*with_torch_sizes((self.arguments, self.result)))
        return twin

    def _take(self, arguments: tuple[object, ...], result: object) -> None:
        self.arguments, self.result = arguments, result
        self.inputs: list[TensorSpec] = tensors(self.arguments)
        self._expected = list(leaves(self.result))
        # The parts of the result that only exist at run time.
        self.outputs = [leaf for leaf in self._expected if isinstance(leaf, (TensorSpec, UnknownNumber))]
        owners = [p for p, value in zip(self.op.schema.parameters, self.arguments) for _ in tensors(value)]
        self.input_names = [parameter.name for parameter in owners]
        self.mutated = [index for index, parameter in enumerate(owners) if parameter.mutated]

    @property
    def has_unknown_number(self) -> bool:
        return any(isinstance(x, (NumberProxy, UnknownNumber)) for x in leaves((self.arguments, self.result)))

    def _fake_run(self, arguments: tuple[object, ...]) -> tuple[tuple[object, ...], object]:
        """The arguments after the op's autocast rule, and the result."""
        if self.op.schema.returns == 0 and not self.autocast:
            return arguments, None
        if (problem := self.op.why_untraceable()) is not None:
            raise UnsupportedCallError(problem)
        spy = KernelSpy(self.op.target, (lambda: None) if self.op.schema.returns == 0 else None)
        try:
            with fakes.faking(unknown_sizes=True):
                values = fakes.empty_like_specs(arguments)
                with fakes.autocast(self.autocast), spy:
                    result = self.predict(values)
        except fakes.NEEDS_DATA:
            raise self._shape_depends_on_data() from None
        except Exception as error:
            shown = ", ".join(map(show, arguments))
            raise UnsupportedCallError(
                f"{self.op.full_name}({shown}) fails on tensors without data: {brief(error)}. Check the call, and "
                "that the op's fake kernel (for an autograd.Function, its reference) uses only shapes and dtypes."
            ) from error
        seen = [TensorSpec.of(tensor) for tensor in tensors(spy.op_arguments)]
        if self.autocast and [s.shape for s in seen] == [s.shape for s in tensors(arguments)]:
            arguments = replace_tensors(arguments, seen)
        return arguments, self._describe(result)

    def _describe(self, result: object) -> object:
        def describe_leaf(leaf: object) -> object:
            if isinstance(leaf, torch.Tensor):
                if not all(isinstance(size, int) for size in TensorSpec.of(leaf).shape):
                    raise self._shape_depends_on_data()
                return TensorSpec.of(leaf)
            leaf = from_torch(leaf) if isinstance(leaf, torch.SymInt) else leaf
            # A fake kernel cannot know a float; whatever it returns is a dummy.
            kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool, float: float}
            return UnknownNumber(kinds[type(leaf)]) if type(leaf) in kinds else leaf

        described = map_leaves(describe_leaf, result)
        if not self.op.mutates or not self.op.aliases:
            return described
        parts = [
            MutatedArgument(alias) if alias is not None and self.op.schema.parameters[alias].mutated else part
            for alias, part in zip(self.op.aliases, described if len(self.op.aliases) > 1 else [described])
        ]
        return tuple(parts) if len(parts) > 1 else parts[0]

    def _shape_depends_on_data(self) -> UnsupportedCallError:
        return UnsupportedCallError(
            f"The shape of {self.op.full_name}'s result depends on the data, and a Thunder trace has fixed shapes. "
            "Call the op outside the jitted function, or have it return a padded tensor and a count."
        )

    def result_from(self, outputs: Iterable[object], values: Sequence[object]) -> object:
        """What the op returns, given stand-ins for `outputs` and its arguments."""
        remaining = iter(outputs)

        def fill(leaf: object) -> object:
            if isinstance(leaf, MutatedArgument):
                return values[leaf.index]
            return next(remaining) if isinstance(leaf, (TensorSpec, UnknownNumber)) else leaf

        return map_leaves(fill, self.result)

    def run(self, values: Sequence[object]) -> list[Any]:
        """Run the op as eager would, and return the values of `outputs`."""
        with fakes.autocast(self.autocast) if self.autocast else contextlib.nullcontext():
            result = self.op(values)
        got = [result] if isinstance(result, torch.Tensor) else list(leaves(result))
        if len(got) != len(self._expected):
            raise self._mispredicted(result)
        outputs = []
        for value, expected in zip(got, self._expected):
            if isinstance(expected, TensorSpec):
                if (
                    not isinstance(value, torch.Tensor)
                    or value.shape != expected.shape
                    or value.dtype != expected.dtype
                ):
                    raise self._mispredicted(result)
                outputs.append(value)
            elif isinstance(expected, UnknownNumber):
                outputs.append(value)
            elif not isinstance(expected, MutatedArgument) and (isinstance(value, torch.Tensor) or value != expected):
                raise self._mispredicted(result)
        return outputs

    def _mispredicted(self, result: object) -> UnsupportedCallError:
        remedy = (
            "Under autocast, declare the casts with torch.library.register_autocast"
            if self.autocast
            else "Correct the fake kernel; for an int that depends on the data, have it return "
            "torch.library.get_ctx().new_dynamic_size(). If a shape does, call the op outside the jitted function"
        )
        return UnsupportedCallError(
            f"{self.op.full_name} returned {show(describe(result))}, but its fake kernel promised "
            f"{show(self.result)}, and the trace relies on that. {remedy}."
        )


def show(value: object) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(show, value))}]"
    return str(value) if isinstance(value, TensorSpec) else repr(value)
