"""`check`: one call that proves a translator against its op."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import thunder
import torch

from .. import registry
from ..errors import ThunderExtError, TranslationError, brief
from ..ops.invocation import replace_tensors, show
from ..ops.operator import resolve
from ..planning.call import Treatment
from ..report import explain
from ..upstream import interpreter, nvfuser, traces
from ..upstream.proxies import describe, leaves, map_leaves, tensors
from .comparison import difference, is_plausible
from .simulation import simulate
from .variants import FLOATS, map_tensors, variants, with_dtype


def check(op: Any, /, *args: Any, **kwargs: Any) -> None:
    """Fail unless `op` fuses, and gives the original's values, dtypes, shapes, mutations and gradients.

    The op has to be registered, or to have a known binding. Without arguments, its translation's samples are used.
    Strided, empty, small-valued and other-dtype variants are tried too, where the checker and the op accept them.
    With a GPU this runs real nvFuser, and otherwise simulates. The arguments and the random state are left as they are.
    """
    __tracebackhide__ = True
    target = resolve(op).target
    treatment = registry.registered(target) or registry.default_treatment(target)
    schema, samples = treatment.op.schema, treatment.lowering.translation.samples
    device = torch.device("cuda" if torch.cuda.is_available() and nvfuser.why_missing() is None else "cpu")
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.inference_mode(False):
        if args or kwargs or samples is None:
            cases = [schema.bind(args, kwargs)]
        else:
            found = next(filter(None, (list(samples(dtype, device)) for dtype in FLOATS[:3])), [])
            cases = [schema.bind(*schema.split(sample)) for sample in found]
        if not cases:
            raise AssertionError(f"None of the samples fits {treatment.op.full_name}. Pass check some arguments.")
        for values in cases:
            values = map_leaves(lambda leaf: _moved(leaf, device), values)
            _Trial(treatment, device, "given", values).run()
            for name, variant in variants(values):
                _Trial(treatment, device, name, variant).run()


def _moved(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().to(device)
    return device if isinstance(leaf, torch.device) and leaf.type != device.type else leaf


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, unless they repeat elements."""
    if 0 in tensor.stride():
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


@dataclasses.dataclass
class _Outcome:
    """The tensors to compare, by name, and the results that are not tensors."""

    tensors: dict[str, torch.Tensor]
    others: list[Any]


class _Trial:
    def __init__(self, treatment: Treatment, device: torch.device, name: str, values: tuple[Any, ...]) -> None:
        self._treatment, self._op, self._device, self._name, self._values = (
            treatment,
            treatment.op,
            device,
            name,
            values,
        )
        owners = [p for p, value in zip(self._op.schema.parameters, values) for _ in tensors(value)]
        self._input_names = [parameter.name for parameter in owners]
        self._mutated = [number for number, parameter in enumerate(owners) if parameter.mutated]
        floats = [t.dtype for t in tensors(values) if t.is_floating_point() and t.element_size() > 1]
        self._precision = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)

    def run(self) -> None:
        __tracebackhide__ = True
        # A kernel that is given a raw pointer assumes contiguous memory.
        plain = map_tensors(torch.Tensor.contiguous, self._values) if self._name == "strided" else self._values
        try:
            original = self._observe(self._op, plain, ())
        except Exception:
            if self._name == "given":
                raise
            return
        self._compare(plain, original, (), in_place=False)
        if self._mutated:
            self._compare(plain, original, (), in_place=True)
        elif self._name != "empty" and (wanted := self._differentiable_inputs(plain)):
            self._compare(plain, self._observe(self._op, plain, wanted), wanted, in_place=False)

    def _differentiable_inputs(self, values: Any) -> tuple[int, ...]:
        floats = tuple(n for n, t in enumerate(tensors(values)) if t.is_floating_point() and t.element_size() > 1)
        try:
            outcome = self._observe(self._op, values, floats)
        except Exception:
            return ()  # It has no backward.
        return tuple(n for n in floats if f"the gradient of `{self._input_names[n]}` (input {n})" in outcome.tensors)

    def _observe(self, run: Callable[[Any], Any], values: Any, wanted: Sequence[int]) -> _Outcome:
        values = map_tensors(_copy, values)
        inputs = tensors(values)
        for number in wanted:
            inputs[number].requires_grad_()
        with torch.set_grad_enabled(bool(wanted)):
            # A Function may overwrite its inputs, which autograd forbids for a leaf.
            result = run(map_tensors(torch.clone, values) if wanted and run is self._op else values)
        written = [inputs[number] for number in self._mutated]
        outputs = [tensor for tensor in tensors(result) if not any(tensor is w for w in written)]
        found = {f"the new `{self._input_names[n]}` (input {n})": inputs[n] for n in self._mutated}
        found |= {f"output {position}": tensor.detach().clone() for position, tensor in enumerate(outputs)}
        pairs = [(y, _cotangent(y, position)) for position, y in enumerate(outputs) if y.requires_grad]
        if pairs:
            ys, cotangents = zip(*pairs)
            grads = torch.autograd.grad(ys, [inputs[n] for n in wanted], cotangents, allow_unused=True)
            names = [f"the gradient of `{self._input_names[n]}` (input {n})" for n in wanted]
            found |= {name: grad for name, grad in zip(names, grads) if grad is not None}
        return _Outcome(found, [leaf for leaf in leaves(result) if not isinstance(leaf, torch.Tensor)])

    def _exact(self, values: Any, original: _Outcome, wanted: Sequence[int]) -> dict[str, torch.Tensor]:
        """A float64 run of the op, or else of a reference that agrees with it."""
        for run in (self._op, self._by_reference):
            try:
                exact = self._observe(run, with_dtype(values, torch.float64), wanted).tensors
                own = original.tensors if run is self._op else self._observe(run, values, wanted).tensors
                usable = [
                    name
                    for name, tensor in original.tensors.items()
                    if is_plausible(exact[name], tensor)
                    and difference(own[name], tensor, None, self._precision) is None
                ]
            except Exception:
                continue
            if usable:
                return {name: exact[name] for name in usable}
        return {}

    def _by_reference(self, values: Any) -> Any:
        reference = self._treatment.lowering.reference
        if reference is None:
            raise LookupError
        results = tensors(reference(values))
        for number, value in zip(self._mutated, results):
            tensors(values)[number].copy_(value)
        return results[len(self._mutated) :]

    def _compare(self, plain: Any, original: _Outcome, wanted: Sequence[int], *, in_place: bool) -> None:
        __tracebackhide__ = True
        jitted, run = self._fused(in_place)
        try:
            fused = self._observe(run, self._values, wanted)
        except ThunderExtError as error:
            if self._name != "given" and not isinstance(error, TranslationError) and "nvFuser" not in str(error):
                return  # The op's fake kernel refuses the variant.
            raise self._failure(str(error)) from None
        except Exception as error:
            raise self._failure(f"it raised {brief(error)}") from error
        report = explain(jitted)
        if not report.calls[0].fused:
            if self._name == "given" and not in_place and not wanted:
                raise self._failure(f"it did not fuse: {report.calls[0].reason}\n\n{report}")
            return
        if fused.others != original.others:
            raise self._failure(f"it returns {fused.others}, and the original returns {original.others}")
        exact = self._exact(plain, original, wanted)
        for name, expected in original.tensors.items():
            got = fused.tensors.get(name, torch.zeros_like(expected))
            if (problem := difference(got, expected, exact.get(name), self._precision)) is not None:
                raise self._failure(f"{name} {problem}")

    def _fused(self, in_place: bool) -> tuple[Any, Callable[[Any], Any]]:
        """The op compiled alone. Unless `in_place`, it mutates clones, as it would a model's intermediates."""
        symbol, template, schema = self._treatment.symbol, self._values, self._op.schema
        cloned = [] if in_place else self._mutated

        @interpreter.uninterpreted
        def trace(*inputs: Any) -> Any:
            given = [traces.ltorch.clone(t) if number in cloned else t for number, t in enumerate(inputs)]
            args, kwargs = schema.split(replace_tensors(describe(template), given))
            return symbol(*args, **kwargs), [given[number] for number in cloned]

        def call(*inputs: Any) -> Any:
            return trace(*inputs)

        jitted = (thunder.jit if self._device.type == "cuda" else simulate)(call, thunder_ext_strict=True)

        def run(values: Any) -> Any:
            inputs = tensors(values)
            result, new_values = jitted(*inputs)
            for number, value in zip(cloned, new_values):
                inputs[number].copy_(value)
            same = {id(value): inputs[number] for number, value in zip(cloned, new_values)}
            return map_leaves(lambda leaf: same.get(id(leaf), leaf), result)

        return jitted, run

    def _failure(self, problem: str) -> AssertionError:
        shown = ", ".join(map(show, describe(self._values)))
        return AssertionError(f"{self._op.full_name} on the {self._name} arguments ({shown}): {problem}")


def _cotangent(output: torch.Tensor, position: int) -> torch.Tensor:
    """Random values that every dtype holds exactly, so that all runs get the same ones."""
    steps = torch.randint(-32, 33, output.shape, generator=torch.Generator().manual_seed(position))
    return (steps / 16).to(output.device, output.dtype)
