"""Translations for other projects' ops, found through an entry point and checked against the op that is installed."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata

import torch

from .comparing.jitter import jittered
from .comparing.judging import Outcome, coarsest, difference, numbered, tolerance_of
from .errors import FallbackWarning, RegistrationError, brief
from .lowering.derived import DerivedLowering, launches_triton
from .lowering.lowering import Lowering
from .lowering.translation import Decline, Fittable, Translation
from .ops.operator import FunctionOperator, Operator, Target
from .planning.call import Treatment
from .planning.tracing import make_treatment
from .upstream import fakes, library, liger
from .upstream.proxies import map_leaves, tensors

GROUP = "thunder_ext.bindings"


@dataclass(frozen=True)
class Binding:
    """The translation of the op that has this schema.

    A Function class is written as "package.module::Class(first, second)", with its `forward`'s parameter names.
    The translation needs a reference and samples. With `replaces_fake_kernel`, for an op whose own is wrong, the
    reference also gives the shapes and dtypes of every call.
    """

    schema: str
    translation: Fittable
    replaces_fake_kernel: bool = False

    @property
    def op(self) -> str:
        return self.schema.partition("(")[0].strip()


@functools.cache
def known() -> dict[str, list[Binding]]:
    """The bindings of every installed package, by op. An op may have one for each of its schemas."""
    found: dict[str, list[Binding]] = {}
    for entry in metadata.entry_points(group=GROUP):
        try:
            for binding in list(entry.load()):
                found.setdefault(binding.op, []).append(binding)
        except Exception as error:
            warnings.warn(f"The bindings in {entry.value} cannot be loaded: {brief(error)}", FallbackWarning, 2)
    return found


def knows(name: str) -> bool:
    return name in known() or name in liger.FAKE_KERNELS


def treatment_for(op: Operator, *, fuse_backward: bool) -> Treatment:
    """The op with its known binding, or else with what its Triton kernels say, or else with no translation."""
    candidates = known().get(op.full_name, [])
    unbound = Lowering(op.schema, Translation())
    if not candidates and op.full_name in liger.FAKE_KERNELS:
        fake_kernel, why = liger.FAKE_KERNELS[op.full_name]
        decline = Decline(why, "Nothing is lost.")
        return make_treatment(op, Lowering(op.schema, Translation(reference=fake_kernel)), gate=lambda _: decline)
    if not candidates and launches_triton(op):
        derived = DerivedLowering(op)
        return make_treatment(op, derived, fuse_backward=fuse_backward or derived.fuses_backward)
    if not candidates:
        return make_treatment(op, unbound, fuse_backward=fuse_backward)
    binding = next((candidate for candidate in candidates if _has_schema(op, candidate.schema)), None)
    reason = f"its schema is {op.schema_text}, and its binding was written for {candidates[0].schema}"
    if binding is not None:
        try:
            lowering = Lowering(op.schema, binding.translation.fit(op.schema))
            gate = functools.partial(_verdict, binding, op, lowering)
            predicts = binding.replaces_fake_kernel
            return make_treatment(op, lowering, fuse_backward=fuse_backward, gate=gate, reference_predicts=predicts)
        except RegistrationError as error:
            reason = f"its binding does not fit its schema: {error}"
    return make_treatment(op, unbound, fuse_backward=fuse_backward, gate=lambda device: _declined(reason))


def _declined(reason: str) -> Decline:
    return Decline(reason, "Register the op with a reference that matches the installed version.")


def _has_schema(op: Operator, text: str) -> bool:
    if isinstance(op, FunctionOperator):
        return "".join(text.split()) == "".join(op.schema_text.split())
    return library.has_schema(op.target, text)


_lock = threading.RLock()
_verdicts: dict[tuple[int, Target, str], tuple[Binding, Decline | None]] = {}


def _verdict(binding: Binding, op: Operator, lowering: Lowering, device: torch.device) -> Decline | None:
    if device.type == "cuda" and not torch.cuda.is_available():
        return None  # A plan for a GPU that is not here; the machine that runs it makes the check.
    with _lock:
        if (key := (id(binding), op.target, device.type)) not in _verdicts:
            gpus = [device] if device.type == "cuda" else []
            with torch.random.fork_rng(gpus), torch.no_grad(), fakes.autocast({}):
                _verdicts[key] = binding, _compare(op, lowering, device)
        return _verdicts[key][1]


def _compare(op: Operator, lowering: Lowering, device: torch.device) -> Decline | None:
    """Run the installed op and the binding's reference on the binding's samples."""
    samples, reference = lowering.translation.samples, lowering.reference
    if samples is None or reference is None:
        return _declined("its binding has no samples and reference to check the installed op against")
    failure = "it has no samples"
    compared = False
    # The first shows a changed formula, and the second a changed order of rounding.
    for dtype in (torch.float32, torch.bfloat16):
        for sample in samples(dtype, device):
            values = op.schema.bind(*op.schema.split(sample))
            given = map_leaves(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, values)
            try:
                result = op(given)
            except Exception as error:
                failure = brief(error)
                continue
            mutated = tensors([value for value, parameter in zip(given, op.schema.parameters) if parameter.mutated])
            got = mutated + [t for t in tensors(result) if not any(t is m for m in mutated)]
            if (problem := _difference(got, functools.partial(reference, values), values)) is not None:
                return _declined(f"the installed op's result differs from its binding's on a {dtype} sample: {problem}")
            compared = True
    return None if compared else _declined(f"its binding could not be checked against the installed op ({failure})")


def _difference(got: Sequence[torch.Tensor], reference: Callable[[], object], values: object) -> str | None:
    def expected() -> Outcome:
        return numbered(tensors(reference()))

    if len(theirs := expected()) != len(got):
        return f"it has {len(got)} tensors, and not {len(theirs)}"
    precision = coarsest(tensor.dtype for tensor in tensors([values, got]))
    return difference(numbered(got), theirs, tolerance_of(precision), lambda: jittered(expected))
