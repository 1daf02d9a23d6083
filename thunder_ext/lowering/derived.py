"""An op with no translation, whose reference is derived from its Triton kernels for each call."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import reasons
from ..config import Settings
from ..deriving.derivation import Derivation, Given, Run, derivation_of, predicted
from ..deriving.editions import Edition, editions_of
from ..deriving.program import Program
from ..deriving.reference import spell
from ..deriving.refusal import Refused, StateChanged
from ..deriving.scanning import Scan, scan, watching
from ..deriving.shortcuts import with_shortcuts
from ..errors import brief
from ..ir.graph import MOST_CHAINS
from ..ops.context import Context
from ..ops.invocation import Invocation, replace_tensors
from ..ops.layout import Layout
from ..ops.operator import FunctionOperator, Operator
from ..reasons import Reason
from ..upstream import library
from ..upstream.proxies import TensorSpec, tensors, with_torch_sizes
from .lowering import Lowered, Lowering
from .translation import Decline, Translation

BY_HAND = "Register the op with a reference that is written by hand."
_TOO_SLOW_TO_COMPILE = Reason(
    "its derived form would take nvFuser too long to compile: so many steps build on its reductions", BY_HAND
)
_SCAN_APART = Reason("its derived form would be slower than its kernel: its scan needs a kernel of its own", BY_HAND)
_FEW_ROWS = Reason(
    "its derived form would be slower than its kernel: it has too few rows to give each a thread of its own",
    "Nothing is lost.",
)
_REMEMBERED = 256


def forward_of(op: Operator) -> Callable[..., object] | None:
    return op.target.forward if isinstance(op, FunctionOperator) else library.cuda_kernel_of(op.target)


def backward_of(op: Operator) -> Callable[..., object] | None:
    if not isinstance(op, FunctionOperator):
        return library.backward_of(op.target)
    return op.target.vjp if op.target.vjp is not torch.autograd.Function.vjp else op.target.backward


def launches_triton(op: Operator) -> bool:
    return scan(forward_of(op)).launches


def fills_its_context(op: Operator) -> bool:
    """Whether its backward needs what only its own forward makes."""
    return isinstance(op, FunctionOperator) and not op.has_setup_context


def givens(specs: Sequence[TensorSpec], layouts: Sequence[Layout | None], wanted: Sequence[int] = ()) -> list[Given]:
    """For the sizes that are bound."""
    found = []
    for number, (spec, layout) in enumerate(zip(specs, layouts)):
        shape = with_torch_sizes(spec.shape)
        strides = Layout.contiguous(shape).strides if layout is None else with_torch_sizes(layout.strides)
        found.append(Given(shape, strides, spec.dtype, number in wanted))
    return found


def device_of(invocation: Invocation) -> torch.device:
    devices = [spec.device for spec in tensors([invocation.inputs, invocation.outputs])]
    return next((device for device in devices if device.type == "cuda"), devices[0])


def lowered_program(
    invocation: Invocation, program: Program[object], pick: Callable[[Sequence[torch.Tensor], Any], object]
) -> Lowered | Reason:
    """`pick(inputs, result)` makes what the op returns of what the program does."""
    if program.drawbacks:
        return Reason(f"its derived form would be slower than its kernel: it {program.drawbacks[0]}", BY_HAND)
    program = with_shortcuts(program)

    def derived(*values: object) -> object:
        given = tensors(values)
        return pick(given, program.run(given, given[0].device if given else torch.device("cuda:0")))

    try:
        lowering = Lowering(invocation.op.schema, Translation(reference=derived), rounds_each_step=True)
        verdict = lowering.lower(invocation, cpu_as_cuda=True)
    except Exception as error:
        return Reason(f"its derived form does not fit the op ({brief(error)})", BY_HAND)
    if isinstance(verdict, Reason):
        return Reason(verdict.text.replace("its reference", "its derived form"), BY_HAND)
    return _why_it_loses(verdict, invocation) or verdict


def _why_it_loses(lowered: Lowered, invocation: Invocation) -> Reason | None:
    if lowered.lanes is not None:
        # In a simulation the derived form is all that can run.
        has_a_choice = device_of(invocation).type == "cuda" and not Settings.current().must_fuse
        return _FEW_ROWS if lowered.lanes.is_sparse and has_a_choice else None
    if lowered.graph.uses(["cumsum"]):
        return _SCAN_APART
    return _TOO_SLOW_TO_COMPILE if lowered.graph.chains > MOST_CHAINS else None


class DerivedLowering(Lowering):
    def __init__(self, op: Operator, checker: Callable[..., bool | Decline] | None = None) -> None:
        super().__init__(op.schema, Translation(), checker)
        self._op, self._forward = op, forward_of(op)
        self.editions = editions_of(self._forward, backward_of(op))
        self._edition = self.editions.now()
        self.fuses_backward = self.backward_scan.launches or fills_its_context(op)
        self.runs_on_cpu = not isinstance(op, FunctionOperator) and library.has_own_cpu_kernel(op.target)
        self._known: dict[str, Derivation | Refused] = {}

    @property
    def predictor(self) -> Callable[[Sequence[object]], object]:
        return self._predict

    @property
    def forward_scan(self) -> Scan:
        return self._edition.forward

    @property
    def backward_scan(self) -> Scan:
        return self._edition.backward

    def state(self) -> int:
        """Stands for all that the op's code reads from outside its arguments."""
        return self.editions.now().number

    def current(self) -> DerivedLowering:
        """Another object once that state has changed, so that no trace of the old one is used."""
        return self if (edition := self.editions.now()) is self._edition else self._with(edition)

    def scanned_again(self) -> DerivedLowering:
        """For the state as it is, even if the op has been given up."""
        return self._with(self.editions.scanned())

    def _with(self, edition: Edition) -> DerivedLowering:
        twin = copy.copy(self)
        twin._edition = edition
        return twin

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        if not (edition := self._edition).holds():
            raise Refused("reads Python state that changed while it was compiled")
        try:
            with watching(edition.forward, edition.backward):
                yield
        except StateChanged as refused:
            self.editions.give_up(refused.what)
            raise

    def launch(self, op: Operator, values: Sequence[object], context: Context | None = None) -> object:
        """Run the op's Python on one value per parameter."""
        assert self._forward is not None
        args, kwargs = op.schema.split(values)
        if fills_its_context(op):
            return self._forward(context or Context((False,) * len(args)), *args[: op.passed], **kwargs)
        return self._forward(*args, **kwargs)

    def _predict(self, values: Sequence[object]) -> object:
        if self.forward_scan.objection is not None:
            raise Refused(self.forward_scan.objection)
        if self._op.marks_dirty:
            raise Refused("marks an input as dirty")
        result = predicted(self._watched()(functools.partial(self.launch, self._op)), values)
        if not all(x is None or isinstance(x, torch.Tensor) for x in (result if type(result) is tuple else [result])):
            raise Refused("returns something other than tensors")
        return result

    def derivation(self, run: Run, arguments: object, invocation: Invocation, subject: object = None) -> Derivation:
        """Raises Refused. Calls with equal arguments and `subject` share their work."""
        state = self._edition.number, torch.get_default_dtype()
        key = repr((arguments, subject, invocation.op.passed, invocation.autocast, state))
        if (found := self._known.get(key)) is None:
            try:
                found = derivation_of(self._watched()(run), arguments, device_of(invocation), invocation.autocast)
            except Refused as refused:
                found = Refused(refused.what, refused.line, refused.kernel)  # Without its frames.
            if len(self._known) == _REMEMBERED:
                self._known.clear()
            self._known[key] = found
        if isinstance(found, Refused):
            raise Refused(found.what, found.line, found.kernel)
        return found

    def lower(
        self, invocation: Invocation, *, cpu_as_cuda: bool, layouts: Sequence[Layout | None] = ()
    ) -> Lowered | Reason:
        if (reason := self.why_not(invocation, cpu_as_cuda=cpu_as_cuda)) is not None:
            return reason
        if self.forward_scan.objection is not None:
            return Reason(f"its launcher {self.forward_scan.objection}", BY_HAND)
        if len(layouts) < len(invocation.inputs) or None in layouts[: len(invocation.inputs)]:
            return Reason("the strides that its kernel would get are not known", "Pass it contiguous tensors.")
        inputs = givens(invocation.inputs, layouts)
        arguments = replace_tensors(invocation.arguments, inputs)
        try:
            derivation = self.derivation(lambda values, _: self.launch(invocation.op, values), arguments, invocation)
        except Refused as refused:
            return Reason(f"its {refused}", BY_HAND)
        if (reason := _misfit(invocation, derivation)) is not None:
            return reason

        def pick(given: Sequence[torch.Tensor], outcome: tuple[Sequence[torch.Tensor], object]) -> list[torch.Tensor]:
            updates = dict(zip(derivation.written, outcome[0]))
            return [*(updates.get(number, given[number]) for number in invocation.mutated), *tensors(outcome[1])]

        verdict = lowered_program(invocation, derivation.program, pick)
        if isinstance(verdict, Lowered):
            verdict.derivation = derivation
        return verdict


def _misfit(invocation: Invocation, derivation: Derivation) -> Reason | None:
    if not derivation.launches:
        return Reason("it launches no Triton kernel for these arguments, and has no reference", BY_HAND)
    if not derivation.viewed <= set(derivation.written):
        return reasons.RETURNS_A_VIEW
    undeclared = [number for number in derivation.written if number not in invocation.mutated]
    if undeclared and not isinstance(invocation.op, FunctionOperator):
        name = invocation.input_names[undeclared[0]]
        return Reason(f"it writes `{name}`, and does not declare that", "Add that argument to its `mutates_args`.")
    return None


def source_of(invocation: Invocation, derivation: Derivation) -> str:
    names, spellings = [parameter.name for parameter in invocation.op.schema.parameters], []
    for name, value in zip(names, invocation.arguments):
        spell(name, value, lambda leaf, spelling: spellings.append(spelling) if tensors(leaf) else None)
    return derivation.source(invocation.op.name.rpartition("::")[2], names, spellings)
