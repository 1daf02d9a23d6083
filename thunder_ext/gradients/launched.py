"""The backward of a derived op, derived from the op's own backward. The forward is never differentiated."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..deriving.derivation import Derivation
from ..deriving.program import Program, Tensor, leaves_of, tensors_in
from ..deriving.refusal import Refused
from ..deriving.snapshots import Snapshot
from ..errors import UnsupportedCallError
from ..lowering.derived import DerivedLowering, backward_of, device_of, fills_its_context, givens, lowered_program
from ..lowering.lowering import Lowered
from ..lowering.mirror import Blocked
from ..ops.context import Context
from ..ops.invocation import Invocation, replace_tensors
from ..ops.operator import Operator
from ..ops.schema import Parameter, Schema
from ..reasons import Reason
from ..upstream import nvfuser, sizes, steps, traces
from ..upstream.library import Formula
from ..upstream.nvfuser_types import FusionDefinition, NvValue
from ..upstream.proxies import Proxy, TensorProxy, TensorSpec, tensors, varies, with_torch_sizes
from .base import Gradient, Problem, fit_to
from .formula import PythonBackward
from .statistics import halves_of

_REMEMBERED = 256


@dataclass(frozen=True)
class _Plan:
    """What a trace relies on."""

    # Which of the numbered tensors, and then of the cotangents, are read.
    reads: tuple[int, ...]
    # For each wanted input, the position of its gradient among the results. None if it gets none.
    gradients: tuple[int | None, ...]


@dataclass(frozen=True)
class _Sized:
    plan: _Plan
    program: Program[list[Tensor]]
    lowered: Lowered
    derivation: Derivation


class _BackwardOperator(Operator):
    """Only for `Lowering`, which builds and checks a definition for an op."""

    def __init__(self, name: str, count: int) -> None:
        self.target, self.name, self.overload, self.aliases = None, name, "default", ()
        self.schema = Schema(name, tuple(Parameter(f"tensor{number}") for number in range(count)), None)
        self.is_random = self.is_composite = self.mutates = self.has_effect = self.returns_view = False

    def why_untraceable(self) -> str | None:
        return None


class Launched(Gradient):
    """One line of the backward. A proof holds for one size, so its definition is made for each, as a call's is."""

    kind = "fused"

    def __init__(
        self, problem: Problem, differentiable: Sequence[int], lowering: DerivedLowering, formula: Formula | None
    ) -> None:
        super().__init__(problem, differentiable)
        if (objection := lowering.backward_scan.objection) is not None:
            raise Blocked(objection)
        self._lowering = lowering
        self._python = PythonBackward(problem, formula or Formula(None, backward_of(problem.invocation.op)))
        self._specs = [*problem.specs, *(problem.specs[number] for number in self.differentiable)]
        self._at = functools.lru_cache(_REMEMBERED)(lambda key: self._derive())
        symbols = sizes.being_traced()
        if symbols is not None and problem.varies:
            self._plan = symbols.hints.run(self.now).plan
            symbols.also_check(self._still_holds)
        else:
            self._plan = self.now().plan

        def trace() -> tuple[list[TensorProxy], Sequence[TensorProxy | None]]:
            inputs = [spec.proxy() for spec in self._specs]
            return inputs, self.backward(inputs, (), [])

        (inputs, grads), lines = traces.scratch(trace)
        self.lines = lines, inputs, grads
        if not problem.varies and self.now().lowered.is_costly:
            self.halves = halves_of(problem.name, self._add_to, self._specs, len(problem.invocation.inputs))

    def _add_to(self, fd: FusionDefinition, operands: Sequence[NvValue]) -> list[NvValue | None]:
        results = self.now().lowered.add_to(fd, [operands[number] for number in self._plan.reads])
        return [None if place is None else results[place] for place in self._plan.gradients]

    def now(self) -> _Sized:
        """For the sizes that are bound. Raises Blocked."""
        binding = sizes.current_binding()
        return self._at(
            None if binding is None or not varies([self.problem.invocation.arguments, self._specs]) else binding.values
        )

    def _still_holds(self) -> bool:
        try:
            return self.now().plan == self._plan
        except Blocked:
            return False

    def _compute(
        self, values: Sequence[Sequence[torch.Tensor]], rebind: Callable[[torch.Tensor, torch.Tensor], None]
    ) -> list[torch.Tensor | None]:
        problem, invocation = self.problem, self.problem.invocation
        count = len(problem.specs)
        numbered, given = values[0][:count], dict(zip(self.differentiable, values[0][count:]))
        if fills_its_context(invocation.op):
            # What it saves is computed again, unless that is a result, which the trace has.
            context = Context(self._python.needs_input_grad[: invocation.op.passed])
            arguments = with_torch_sizes(replace_tensors(invocation.arguments, numbered))
            results = tensors(self._lowering.launch(invocation.op, arguments, context))
            for result, number in zip(results, problem.output_numbers):
                rebind(result, numbered[number])
        else:
            context = self._python.set_up(numbered)
        if not context.materializes_grads and len(self.differentiable) > 1:
            raise Refused("tells a missing gradient from zeros, which a fused one could not")
        grads = [given[n] if n in given else torch.zeros_like(numbered[n]) for n in problem.output_numbers]
        state = dict(vars(context))
        found = self._python(context, self._python.as_given(context, grads, self.differentiable))
        if state.keys() != vars(context).keys() or any(vars(context)[name] is not state[name] for name in state):
            raise Refused("stores on its context")
        return [
            None if grad is None else fit_to(TensorSpec.of(numbered[number]), grad, problem.label(number))
            for number, grad in zip(problem.wanted, found)
        ]

    @staticmethod
    def premises_of(gradients: Sequence[Launched]) -> list[Callable[[], None]]:
        """For `check_state` of each. The calls of one op read the same state, which is looked at once."""

        def check(snapshot: Snapshot, reader: Launched) -> None:
            if stale := reader._lowering.editions.stale_caches():
                names = " and ".join(f"`{name}`" for name in dict.fromkeys(stale))
                clears = " and ".join(f"`{name}.cache_clear()`" for name in dict.fromkeys(stale))
                raise UnsupportedCallError(
                    f"Deriving the backward of {reader.problem.name} has filled the cache of {names} ahead of time, "
                    f"and Python state that it reads has changed since. Call {clears} if it is to see that change, "
                    "and run the forward again."
                )
            if not snapshot.holds():
                for gradient in gradients:
                    gradient.check_state()

        readers = {gradient._lowering.backward_scan.snapshot: gradient for gradient in gradients}
        return [functools.partial(check, snapshot, reader) for snapshot, reader in readers.items()]

    def check_state(self) -> None:
        """Before a backward. The guards have seen the state only as it was at the forward."""
        lowering = self._lowering
        if lowering.backward_scan.snapshot.holds():
            return
        lowering.editions.give_up("reads Python state that changes between a forward and its backward")
        # Deriving runs such a forward again, which would hide what it has put on its context.
        can_compare = not fills_its_context(self.problem.invocation.op) or lowering.forward_scan.snapshot.holds()
        with contextlib.suppress(Blocked):
            if can_compare and _text(self.now().derivation) == _text(self._derivation(lowering.scanned_again())):
                return
        raise UnsupportedCallError(
            f"The backward of {self.problem.name} was derived from its Triton kernels, and Python state that it reads "
            "has changed since the forward. Run the forward again, and the op runs as it is. To keep it fused, pass "
            "that state as an argument."
        )

    def _derivation(self, lowering: DerivedLowering) -> Derivation:
        problem, invocation = self.problem, self.problem.invocation
        layouts = [*problem.layouts, *[None] * len(self.differentiable)]
        given = givens(self._specs, layouts, (*problem.wanted, *self.differentiable))
        # The op's plain arguments are in the key too.
        subject = with_torch_sizes(invocation.arguments), problem.wanted
        try:
            return lowering.derivation(self._compute, [given], invocation, subject)
        except Refused as refused:
            raise Blocked(refused.what if refused.kernel is None else f"has a {refused}") from None

    def _derive(self) -> _Sized:
        with self._lowering.editions.ahead_of_time(self._lowering.backward_scan):
            invocation, derivation = self.problem.invocation, self._derivation(self._lowering)
        whole = derivation.program
        gradients = [leaf if isinstance(leaf, Tensor) else None for leaf in leaves_of(whole.result[1])]
        if not (results := [*dict.fromkeys(tensors_in(gradients))]):
            raise Blocked("returns no gradient")
        program = whole.pruned(results)
        reads = tuple(number for number in range(len(self._specs)) if program.reads(number))
        program = dataclasses.replace(program, inputs=tuple(whole.inputs[number] for number in reads))
        plan = _Plan(reads, tuple(None if grad is None else results.index(grad) for grad in gradients))
        made, taken = with_torch_sizes((self._result_specs(plan), tuple(self._specs[number] for number in reads)))
        op = _BackwardOperator(f"{invocation.op.name}_backward", len(reads))
        call = Invocation(op, taken, {}, lambda values: [spec.empty() for spec in made])
        if isinstance(lowered := lowered_program(call, program, lambda _, result: result), Reason):
            raise Blocked(f"does not fuse, because {lowered}")
        return _Sized(plan, program, lowered, derivation)

    def _result_specs(self, plan: _Plan) -> list[TensorSpec]:
        specs = {place: self._specs[number] for number, place in zip(self.problem.wanted, plan.gradients)}
        return [specs[place] for place in sorted(place for place in specs if place is not None)]

    def backward(
        self, numbered: Sequence[TensorProxy], extras: Sequence[Proxy], grads: list[TensorProxy]
    ) -> Sequence[TensorProxy | None]:
        line, everything = _Line(self, self._result_specs(self._plan)), [*numbered, *grads]
        nvfuser.claim(line.symbol, _translate, _is_ours)
        results = line.emit(*(everything[number] for number in self._plan.reads))
        return [None if place is None else results[place] for place in self._plan.gradients]


def _text(derivation: Derivation) -> str:
    return derivation.source("backward", [], [f"input{number}" for number in range(len(derivation.program.inputs))])


class _Line(steps.Step):
    def __init__(self, gradient: Launched, specs: Sequence[TensorSpec]) -> None:
        super().__init__(steps.helper_symbol(f"{gradient.problem.name}_backward"))
        self.gradient, self._specs = gradient, specs

    def new_outputs(self) -> tuple[TensorProxy, ...]:
        return tuple(spec.proxy() for spec in self._specs)

    def run(self, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = self.gradient.now().program.run(args, device_of(self.gradient.problem.invocation))
        return tuple(result.clone(memory_format=torch.contiguous_format) for result in results)


def _is_ours(*args: object, step: steps.Step) -> bool:
    """An original backward has a line of the same name."""
    return isinstance(step, _Line)


def _translate(
    *args: TensorProxy, step: _Line, fd: FusionDefinition, lc_to_nv_map: Mapping[TensorProxy, NvValue]
) -> list[NvValue]:
    return step.gradient.now().lowered.add_to(fd, [lc_to_nv_map[tensor] for tensor in args])
