"""Comparing the fused op with the original on one set of arguments."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence

import thunder
import torch

from ..comparing.jitter import jittered
from ..comparing.judging import Outcome, difference, tolerance_of
from ..comparing.perturbing import cotangent_for
from ..config import UNAUDITED
from ..errors import ThunderExtError, TranslationError, UnsupportedCallError, brief
from ..ir.evaluate import NotEvaluable
from ..ops.invocation import replace_tensors, show
from ..ops.operator import Operator
from ..planning import pipeline
from ..planning.building import build
from ..planning.call import Call, Treatment, call_of
from ..planning.memory import Place
from ..planning.sides import Sides
from ..planning.tracing import trace_call
from ..runtime.simulation import simulated_executors
from ..upstream import nvfuser, passes, simulating, traces, triton
from ..upstream.proxies import TensorSpec, describe, leaves, tensors
from .variants import map_tensors, with_dtype


@dataclasses.dataclass
class _Outcome:
    """The tensors to compare, by name, and the results that are not tensors."""

    tensors: dict[str, torch.Tensor]
    others: list[object]


class _Compiled:
    """The op compiled alone. It mutates clones of the `cloned` inputs, as it would a model's intermediates."""

    def __init__(
        self, treatment: Treatment, op: Operator, values: Sequence[object], cloned: Sequence[int], on_gpu: bool
    ) -> None:
        self._cloned, inputs = cloned, tensors(values)

        def compile_it() -> None:
            with passes.new_trace() as trace, simulating.no_host_scalars():
                proxies = [TensorSpec.of(tensor).proxy(requires_grad=tensor.requires_grad) for tensor in inputs]
                passes.take_arguments(trace, proxies)
                given = [traces.ltorch.clone(t) if number in cloned else t for number, t in enumerate(proxies)]
                args, kwargs = op.schema.split(replace_tensors(describe(values), given))
                result = trace_call(treatment, tuple(args[: op.passed]), kwargs, {}, {})
                self.call: Call = next(filter(None, map(call_of, trace.bound_symbols)))
                # Each of the result's tensors is a mutated input, or else the next output.
                self._result = describe(result)
                self._sources = [next((n for n, x in enumerate(given) if x is t), None) for t in tensors(result)]
                outputs = [t for t, source in zip(tensors(result), self._sources) if source is None]
                passes.give_results(trace, [*outputs, *(given[number] for number in cloned)])
            with simulating.no_host_scalars():
                places = {proxy.name: Place.of(tensor) for proxy, tensor in zip(proxies, inputs)}
                self._run = build(trace, pipeline.plan(trace, places))

        executors = thunder.get_default_executors()
        executors = executors if on_gpu or nvfuser.why_missing() else simulated_executors(executors)
        passes.compiling(executors, {"thunder_ext_strict": True, UNAUDITED: True}, compile_it)

    @property
    def backward(self) -> str | None:
        return None if self.call.gradient is None else self.call.gradient.kind

    def __call__(self, values: Sequence[object]) -> object:
        inputs = tensors(values)
        outputs = iter(self._run(*inputs))
        made = [next(outputs) if source is None else inputs[source] for source in self._sources]
        for number, value in zip(self._cloned, outputs):
            inputs[number].copy_(value)
        return replace_tensors(self._result, made)


class Trial:
    def __init__(
        self, treatment: Treatment, op: Operator, device: torch.device, name: str, values: Sequence[object]
    ) -> None:
        self._treatment, self._op, self._name, self._values = treatment, op, name, values
        self._on_gpu, self._is_variant = device.type == "cuda", name != "given"
        # A kernel that is given a raw pointer assumes contiguous memory.
        self._plain = map_tensors(torch.Tensor.contiguous, values) if name == "strided" else values
        owners = [p for p, value in zip(self._op.schema.parameters, values) for _ in tensors(value)]
        self._labels = [f"`{parameter.name}` (input {number})" for number, parameter in enumerate(owners)]
        self._mutated = [number for number, parameter in enumerate(owners) if parameter.mutated]
        self._floats = [n for n, t in enumerate(tensors(values)) if t.is_floating_point() and t.element_size() > 1]

    def run(self) -> None:
        __tracebackhide__ = True
        if not self._compare((), self._mutated, must_fuse=not self._is_variant):
            return
        if self._mutated:
            self._compare((), ())
        elif self._name != "empty" and (wanted := self._differentiable_inputs()):
            self._compare(wanted, ())

    def _compare(self, wanted: Sequence[int], cloned: Sequence[int], *, must_fuse: bool = False) -> bool:
        """Returns whether the call fused. The original never meets a variant that does not: it may not bear it."""
        __tracebackhide__ = True
        try:
            compiled = _Compiled(self._treatment, self._op, _copies(self._values, wanted), cloned, self._on_gpu)
        except (TranslationError, UnsupportedCallError) as error:
            if self._is_variant and (isinstance(error, UnsupportedCallError) or self._original(()) is None):
                return False
            raise self._failure(str(error)) from None
        call, backward = compiled.call, compiled.backward
        if must_fuse and call.reason is not None:
            raise self._failure(f"it did not fuse: {call.reason}. {call.reason.remedy}")
        # The op's own backward may assume contiguous memory too.
        if not call.fuses or backward == "none" or (self._name == "strided" and backward not in (None, "fused")):
            return False
        try:
            fused = self._observe(compiled, self._values, wanted)
        except Exception as error:
            raise self._failure(str(error) if isinstance(error, ThunderExtError) else brief(error)) from error
        # Many kernels cannot be launched on nothing.
        has_values = self._name != "empty" or any(tensor.numel() for tensor in fused.tensors.values())
        if not has_values or (original := self._original(wanted)) is None:
            return False
        if fused.others != original.others:
            raise self._failure(f"it returns {fused.others}, and the original returns {original.others}")
        sides = Sides(call, tuple(wanted) if backward == "fused" else ())

        def roundings() -> Iterator[tuple[Outcome, Outcome]]:
            yield original.tensors, self._exact(original, wanted, tolerance)
            with contextlib.suppress(NotEvaluable):
                yield from jittered(lambda: sides.by_definition(tensors(self._values)), sides.precision)

        tolerance = tolerance_of(sides.precision)
        got = {name: fused.tensors.get(name, torch.zeros_like(theirs)) for name, theirs in original.tensors.items()}
        if (problem := difference(got, original.tensors, tolerance, roundings)) is not None:
            raise self._failure(problem)
        return True

    def _original(self, wanted: Sequence[int]) -> _Outcome | None:
        try:
            return self._observe(self._op, self._plain, wanted)
        except Exception as error:
            if self._is_variant:
                return None
            if triton.lacks_a_gpu(error):
                remedy = (
                    "Run this test on a GPU. For a custom_op with a written reference, "
                    "it is enough to set TRITON_INTERPRET=1 before Triton is imported."
                )
                raise self._failure(f"the original is a Triton kernel, and there is no GPU. {remedy}") from None
            raise

    def _differentiable_inputs(self) -> list[int]:
        try:
            outcome = self._observe(self._op, self._plain, self._floats)
        except Exception as error:
            if not self._is_variant and self._has_backward():
                problem = f"its gradients were not compared, because the original raised {brief(error)}"
                warnings.warn(str(self._failure(problem)), stacklevel=4)
            return []
        return [number for number in self._floats if f"the gradient of {self._labels[number]}" in outcome.tensors]

    def _has_backward(self) -> bool:
        try:
            compiled = _Compiled(self._treatment, self._op, _copies(self._values, self._floats), (), self._on_gpu)
            return compiled.backward not in (None, "none")
        except ThunderExtError:
            return False

    def _observe(
        self, run: Callable[[Sequence[object]], object], values: Sequence[object], wanted: Sequence[int]
    ) -> _Outcome:
        values = _copies(values, wanted)
        inputs = tensors(values)
        with torch.set_grad_enabled(bool(wanted)):
            # A Function may overwrite its inputs, which autograd forbids for a leaf.
            result = run(map_tensors(torch.clone, values) if wanted and run is self._op else values)
        outputs = [tensor for tensor in tensors(result) if not any(tensor is inputs[n] for n in self._mutated)]
        found = {f"the new {self._labels[number]}": inputs[number] for number in self._mutated}
        found |= {f"output {position}": tensor.detach().clone() for position, tensor in enumerate(outputs)}
        if pairs := [(y, cotangent_for(y, position)) for position, y in enumerate(outputs) if y.requires_grad]:
            ys, cotangents = zip(*pairs)
            grads = torch.autograd.grad(ys, [inputs[n] for n in wanted], cotangents, allow_unused=True)
            found |= {f"the gradient of {self._labels[n]}": g for n, g in zip(wanted, grads) if g is not None}
        return _Outcome(found, [leaf for leaf in leaves(result) if not isinstance(leaf, torch.Tensor)])

    def _exact(self, original: _Outcome, wanted: Sequence[int], tolerance: float) -> Outcome:
        """A float64 run of the op, or else of a reference that agrees with it."""
        for run in (self._op, self._by_reference):
            try:
                exact = self._observe(run, with_dtype(self._plain, torch.float64), wanted).tensors
                own = original.tensors if run is self._op else self._observe(run, self._plain, wanted).tensors
                usable = {
                    name: exact[name]
                    for name, tensor in original.tensors.items()
                    if _is_plausible(exact[name], tensor) and not difference(own, {name: tensor}, tolerance)
                }
            except Exception:
                continue
            if usable:
                return usable
        return {}

    def _by_reference(self, values: Sequence[object]) -> object:
        if (reference := self._treatment.lowering.reference) is None:
            raise LookupError
        results = tensors(reference(values))
        for number, value in zip(self._mutated, results):
            tensors(values)[number].copy_(value)
        return results[len(self._mutated) :]

    def _failure(self, problem: str) -> AssertionError:
        shown = ", ".join(map(show, describe(self._values)))
        return AssertionError(f"{self._op.full_name} on the {self._name} arguments ({shown}): {problem}")


def _copies(values: Sequence[object], wanted: Sequence[int]) -> Sequence[object]:
    """With the same strides, unless they repeat elements. The `wanted` tensors require a gradient."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        repeats = 0 in tensor.stride()
        return tensor.clone() if repeats else tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)

    copied = map_tensors(copy, values)
    for number in wanted:
        tensors(copied)[number].requires_grad_()
    return copied


def _is_plausible(exact: torch.Tensor, original: torch.Tensor) -> bool:
    """Whether a float64 run computed the same thing. A kernel may misread that dtype without complaint."""
    return not difference({"": exact.to(original.dtype)}, {"": original}, 0.1, for_all=True)
