"""One call of a registered op, as a line of the trace."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from ..gradients.base import Gradient
from ..kernels.attempts import Audit
from ..lowering.derived import DerivedLowering
from ..lowering.lowering import Lowered, Lowering
from ..lowering.translation import Decline
from ..ops.invocation import Invocation, UnknownNumber
from ..ops.layout import Layout, impose
from ..ops.operator import Operator
from ..reasons import Reason
from ..upstream import proxies, sizes, steps, traces
from ..upstream.nvfuser_types import FusionDefinition, NvValue
from ..upstream.proxies import Proxy, TensorProxy, TensorSpec, leaves, map_leaves
from ..upstream.steps import BoundSymbol, Step, Symbol
from .ledger import Ledger

T = TypeVar("T")


@dataclass(eq=False)
class Treatment:
    """What was registered for an op."""

    op: Operator
    symbol: Symbol
    lowering: Lowering
    fuse_backward: bool = False
    # Asked before the first call on a device fuses.
    gate: Callable[[torch.device], Decline | None] | None = None
    # Whether the reference takes the place of the op's fake kernel.
    reference_predicts: bool = False
    ledger: Ledger = field(default_factory=Ledger)


class Call(Step):
    """The line's arguments are the op's, in schema order.

    Its outputs are the new values of the `renewed` inputs, then the op's outputs, then the gradient's tape if it
    records one. With none of these it has a token, so that it can be held in the forward.
    """

    def __init__(self, treatment: Treatment, invocation: Invocation, grad_enabled: bool) -> None:
        super().__init__(treatment.symbol)
        self.treatment, self.invocation, self.grad_enabled = treatment, invocation, grad_enabled
        self.description = invocation.op.full_name
        self.lowered: Lowered | None = None
        # Only a translation says that an op is pure.
        self.effect = True
        self.needs_python = invocation.op.needs_python or invocation.has_unknown_number
        self.reason: Reason | None = Reason("it has not been planned")
        self.source: str | None = None
        # The mutated tensor inputs that the line returns new values for, and leaves as they are.
        self.renewed: Sequence[int] = ()
        # For each tensor input, the first one that is the same tensor in eager.
        self.first_same: Sequence[int] = ()
        # Eager's layout of each tensor input and output, where it is known and matters.
        self.layouts: Sequence[Layout | None] = [None] * len(proxies.tensors([invocation.inputs, invocation.outputs]))
        # Equal for the calls that share a verdict.
        self.verdict_key: Hashable = None
        self.gradient: Gradient | None = None
        self.backward_reason: str | None = None
        self.audit: Audit | None = None
        # A later translator does not answer for an earlier one.
        self.signature: Hashable = treatment.lowering, repr([invocation.arguments, invocation.autocast])

    @property
    def subject(self) -> str:
        return f"{self.description} at {self.source}" if self.source else self.description

    @property
    def lowered_now(self) -> Lowered:
        """For the sizes that are bound."""
        assert self.lowered is not None
        binding = sizes.current_binding()
        return self.lowered if binding is None else binding.memo.get(self.verdict_key, self.lowered)

    @property
    def fuses(self) -> bool:
        return self.lowered is not None

    @property
    def is_derived(self) -> bool:
        """Whether its reference would come from its Triton kernels."""
        return isinstance(self.treatment.lowering, DerivedLowering)

    @property
    def varies(self) -> bool:
        """Whether a size in it changes from call to call."""
        return proxies.varies([self.invocation.arguments, self.invocation.outputs])

    def decline(self, reason: Reason) -> None:
        self.lowered, self.reason, self.effect = None, reason, True

    def accept(self, lowered: Lowered) -> None:
        self.lowered, self.reason, self.effect = lowered, None, False

    def tensor_arguments(self, args: Sequence[object]) -> list[Any]:
        """The values in the places of the tensor inputs. One that is only written may be None."""
        pairs = zip(leaves(self.invocation.arguments), leaves(args))
        return [value for spec, value in pairs if isinstance(spec, TensorSpec)]

    def with_tensors(self, args: Sequence[object], replacements: Sequence[object]) -> tuple[object, ...]:
        specs, remaining = leaves(self.invocation.arguments), iter(replacements)
        return map_leaves(lambda value: next(remaining) if isinstance(next(specs), TensorSpec) else value, tuple(args))

    def output_proxies(self, line_output: object) -> list[Proxy]:
        """The proxies of the op's own outputs."""
        return list(leaves(line_output))[len(self.renewed) :][: len(self.invocation.outputs)]

    def new_outputs(self) -> Proxy | tuple[Proxy, ...] | None:
        specs = [*(self.invocation.inputs[number] for number in self.renewed), *self.invocation.outputs]
        made = [proxies.unknown_number(s.kind) if isinstance(s, UnknownNumber) else s.proxy() for s in specs]
        if not made or (self.gradient is not None and self.gradient.records):
            made.append(proxies.opaque_value())
        return pack(made)

    def run(self, *args: object) -> object:
        new_values: list[torch.Tensor] = []
        if self.renewed or any(self.layouts):
            given = self.tensor_arguments(args)
            same = self.first_same or range(len(given))
            # An argument that is the mutated tensor itself has to see the write.
            copies = {same[number]: self._writable_copy(number, given[number]) for number in self.renewed}
            new_values = [copies[same[number]] for number in self.renewed]
            ready: list[torch.Tensor | None] = []
            for first, tensor, layout in zip(same, given, self.layouts):
                if first in copies:
                    ready.append(copies[first])
                else:
                    ready.append(None if tensor is None else impose(layout, tensor))
            args = self.with_tensors(args, ready)
        run = self.gradient.record if self.gradient is not None and self.gradient.records else self.invocation.run
        return pack(new_values + run(args))

    def _writable_copy(self, number: int, tensor: torch.Tensor | None) -> torch.Tensor:
        spec, layout = self.invocation.inputs[number], self.layouts[number]
        strides = (layout if layout is not None and layout.is_dense else Layout.contiguous(spec.shape)).strides
        blank = torch.empty_strided(
            *proxies.with_torch_sizes((spec.shape, strides)), dtype=spec.dtype, device=spec.device
        )
        return blank if tensor is None else blank.copy_(tensor)

    def differentiate(self, *args: object) -> object:
        count = len(self.invocation.arguments)
        output = self.emit(*args[:count])
        if self.gradient is not None:
            made = list(leaves(output))
            extras = made[-1:] if self.gradient.records else args[count:]
            self.gradient.emit([*self.tensor_arguments(args), *proxies.tensors(made)], extras)
        return output


def pack(outputs: Sequence[T]) -> T | tuple[T, ...] | None:
    if len(outputs) > 1:
        return tuple(outputs)
    return outputs[0] if outputs else None


def call_of(line: BoundSymbol) -> Call | None:
    step = steps.step_of(line)
    return step if isinstance(step, Call) else None


def calls_in(lines: Sequence[BoundSymbol]) -> list[Call]:
    """Also those inside another line."""
    return [call for line in lines for inner in traces.primitives(line) if (call := call_of(inner)) is not None]


def nvfuser_checker(*args: object, step: Call) -> bool:
    return step.fuses


def nvfuser_translator(
    *args: object, step: Call, fd: FusionDefinition, lc_to_nv_map: Mapping[TensorProxy, NvValue]
) -> list[NvValue]:
    return step.lowered_now.add_to(fd, [None if t is None else lc_to_nv_map[t] for t in step.tensor_arguments(args)])
