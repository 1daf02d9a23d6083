"""One call of an op, answered by its reference."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import ExportError, TranslationError
from ..lowering.lowering import blaming, on_cuda
from ..lowering.translation import Decline
from ..ops.invocation import Invocation, replace_tensors, show
from ..ops.layout import Layout
from ..ops.operator import FunctionOperator
from ..planning.call import Treatment
from ..upstream import aoti, fakes
from ..upstream.proxies import TensorSpec, describe, leaves, map_leaves, tensors, to_thunder
from . import parity

# For a call whose result no fake kernel describes.
UNDECLARED = object()


class Declined(ExportError):
    """The reference does not stand for this call."""


class Replacement:
    """Takes the place of an op that has a reference."""

    def __init__(self, treatment: Treatment, tolerance: float | None) -> None:
        assert treatment.lowering.reference is not None
        self.op, self._treatment, self._reference = treatment.op, treatment, treatment.lowering.reference
        self._tolerance = tolerance
        self._devices: set[torch.device] = set()

    def __call__(self, values: Sequence[object], declared: object = UNDECLARED) -> object:
        """Do what the op does, given what its fake kernel returned. Raises Declined before anything is changed."""
        given = tensors(values)
        self._devices.update(tensor.device for tensor in given[:1])
        with aoti.unrecorded():
            dtypes = self._dtypes_under_autocast(values)
        values = _with_tensors(values, [t if t.dtype is dtype else t.to(dtype) for t, dtype in zip(given, dtypes)])
        with aoti.unrecorded():
            reason = self._why_not(values)
        if reason is not None:
            raise Declined(
                f"{self._shown(values)} cannot be replaced by its reference, because {reason}. Change the call, or "
                "register the op with a reference and a checker that cover it."
            )
        versions = [*map(fakes.version, tensors(values))]
        with _without_autocast(given), blaming(self._reference):
            returned = self._reference(values)
        if versions != [*map(fakes.version, tensors(values))]:
            raise TranslationError(
                f"{self.op.full_name}: the {self._reference} writes an argument in place. Have it return the new "
                "values of the mutated arguments, then the op's outputs."
            )
        if self._treatment.reference_predicts or declared is UNDECLARED:
            declared = _outputs_of(returned, len(self._mutated(values)), self.op.schema.returns)
        return self._deliver(values, returned, declared)

    def compare(
        self, values: Sequence[object], declared: object, original: Callable[[Sequence[object]], object]
    ) -> object:
        """On real tensors, fail unless the reference agrees with `original(values)`. Returns what that returns."""
        copied = parity.copies(values)
        got = self._visible(self(copied, declared), copied)
        result = original(values)
        expected = self._visible(result, values)
        default = parity.default_tolerance([values, result])
        if (problem := parity.difference(got, expected, self._tolerance, default)) is not None:
            raise ExportError(
                f"{self._shown(values)} and its {self._reference} disagree on the example inputs: the reference's "
                f"{problem}. Correct the reference; if this is only rounding, pass a larger tolerance=."
            )
        return result

    def check_binding(self) -> None:
        """Fail if the op is another project's, and the installed version is not what its binding describes."""
        gate = self._treatment.gate
        for device in self._devices:
            if gate is not None and (decline := gate(device)) is not None:
                raise ExportError(
                    f"{self.op.full_name} cannot be replaced, because {decline.reason}. Register it with a reference "
                    "of your own."
                )

    def _shown(self, values: Sequence[object]) -> str:
        return f"{self.op.full_name}({', '.join(map(show, _examples(values)))})"

    def _mutated(self, values: Sequence[object]) -> dict[str, torch.Tensor]:
        written = [(p.name, tensors(value)) for p, value in zip(self.op.schema.parameters, values) if p.mutated]
        return {f"{name}[{i}]" if len(ts) > 1 else name: t for name, ts in written for i, t in enumerate(ts)}

    def _visible(self, result: object, values: Sequence[object]) -> dict[str, object]:
        outputs = [leaf for leaf in leaves(result) if leaf is not None]
        return {f"`{name}`": tensor for name, tensor in self._mutated(values).items()} | {
            f"result[{i}]" if len(outputs) > 1 else "result": output for i, output in enumerate(outputs)
        }

    def _dtypes_under_autocast(self, values: Sequence[object]) -> list[torch.dtype]:
        """The op's own autocast rule goes with the op, so its casts have to enter the graph."""
        active = fakes.active_autocast()
        if not active or isinstance(self.op, FunctionOperator):
            return [tensor.dtype for tensor in tensors(values)]
        return [spec.dtype for spec in Invocation(self.op, _examples(values), active).inputs]

    def _why_not(self, values: Sequence[object]) -> str | None:
        if (name := self._reference.unseen(describe(values))) is not None:
            return f"`{name}` is given, and the reference has no parameter for it"
        for name, written in self._mutated(values).items():
            if sum(_may_overlap(written, tensor) for tensor in tensors(values)) > 1:
                return f"`{name}` is written, and shares memory with another argument"
        # A checker sees what it sees under Thunder. What it asks of a dynamic size becomes a condition of the export.
        specs = on_cuda(describe(values))
        visible = map_leaves(lambda x: aoti.proxy_with_sizes(x) if isinstance(x, TensorSpec) else to_thunder(x), specs)
        for checker in self._treatment.lowering.checkers:
            with blaming(checker):
                answer = checker(visible)
                if isinstance(answer, Decline):
                    return answer.reason
                if not isinstance(answer, (bool, torch.SymBool)):
                    raise TypeError(f"it returned {answer!r}, not True, False or Decline(reason)")
                if not answer:
                    return f"its {checker} returned False"
        return None

    def _deliver(self, values: Sequence[object], returned: object, declared: Any) -> object:
        """Store the new values of the mutated arguments, and shape the rest as the op's result."""
        mutated = [*self._mutated(values).values()]
        aliases = self.op.aliases
        parts = list(declared) if len(aliases) > 1 else [declared]
        own = [part for part, alias in zip(parts, aliases or [None]) if alias is None]
        expected = [*mutated, *tensors(own)]
        got = tensors(returned)
        if len(got) == len(mutated) + len(tensors(parts)):
            # The reference also returned the mutated arguments that the op hands back.
            is_own = [alias is None for part, alias in zip(parts, aliases or [None]) for _ in tensors(part)]
            got = [tensor for tensor, keep in zip(got, [True] * len(mutated) + is_own) if keep]
        if len(got) != len(expected) or not all(map(_has_shape, got, expected)):
            raise TranslationError(
                f"{self._shown(values)}: the {self._reference} returned {show(_examples(got))}, expected "
                f"{show(_examples(expected))}. Make it return the new values of the mutated arguments, then what the "
                "op's fake kernel declares."
            )
        # All are copied before any is stored, since one may be a view of an argument that is about to change.
        fresh = [_laid_out_like(tensor, like) for tensor, like in zip(got, expected)]
        for destination, value in zip(mutated, fresh):
            destination.copy_(value)
        outputs = iter(fresh[len(mutated) :])
        numbers = iter(leaf for leaf in leaves(returned) if leaf is not None and not torch.is_tensor(leaf))

        def fill(leaf: object) -> object:
            if leaf is None or torch.is_tensor(leaf):
                return None if leaf is None else next(outputs)
            if (number := next(numbers, leaf if isinstance(leaf, (int, str)) else None)) is None:
                raise TranslationError(
                    f"{self._shown(values)} returns a number that is not a constant, and its {self._reference} "
                    "returns none. Have the reference return it too."
                )
            return number

        result = [map_leaves(fill, p) if alias is None else values[alias] for p, alias in zip(parts, aliases or [None])]
        return tuple(result) if len(result) > 1 else result[0]


def _outputs_of(returned: Any, mutated: int, returns: int | None) -> object:
    if returns == 0:
        return None
    if not mutated:
        return returned
    return tuple(returned[mutated:]) if returns != 1 else returned[mutated]


def _with_tensors(values: Sequence[object], replacements: Sequence[torch.Tensor]) -> Sequence[object]:
    return replace_tensors(describe(values), replacements)


def _without_autocast(given: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[object]:
    active = [tensor.device.type for tensor in given if torch.is_autocast_enabled(tensor.device.type)]
    return torch.autocast(active[0], enabled=False) if active else contextlib.nullcontext()


def _examples(tree: object) -> Any:
    """`tree` with a spec for each tensor, and every size and number as it is for the example inputs."""

    def example(leaf: object) -> object:
        if isinstance(leaf, TensorSpec):
            return dataclasses.replace(leaf, shape=tuple(map(aoti.example_value, leaf.shape)))
        return aoti.example_value(leaf)

    return map_leaves(example, describe(tree))


def _has_shape(tensor: torch.Tensor, like: torch.Tensor) -> bool:
    sizes = zip(_examples(tensor).shape, _examples(like).shape)
    return tensor.ndim == like.ndim and all(None in pair or pair[0] == pair[1] for pair in sizes)


def _may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if fakes.storage_id(a) != fakes.storage_id(b):
        return False
    first, second = (_examples((tuple(t.shape), t.stride(), t.storage_offset(), t.element_size())) for t in (a, b))
    return None in leaves((first, second)) or Layout(*first).may_overlap(Layout(*second))


def _laid_out_like(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A copy with the dtype and the order of dimensions on which the rest of the graph was traced."""
    strides = _examples(like.stride())
    order = [*range(like.ndim)] if None in strides else sorted(range(like.ndim), key=lambda dim: -strides[dim])
    copied = tensor.permute(order).to(like.dtype).clone(memory_format=torch.contiguous_format)
    return copied.permute([order.index(dim) for dim in range(like.ndim)])
