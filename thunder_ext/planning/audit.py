"""Comparing a fused call with its original, the first time that the op fuses with such arguments."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch

from ..comparing.jitter import jittered
from ..comparing.judging import Outcome, difference, tolerance_of
from ..comparing.perturbing import perturbed
from ..errors import CompilationError, UnsupportedCallError, brief
from ..ir.evaluate import NotEvaluable
from ..kernels.attempts import Distrusted
from ..lowering.derived import BY_HAND
from ..reasons import Reason
from ..upstream import checkpoints, fakes, triton
from ..upstream.proxies import tensors, with_torch_sizes
from .call import Call, pack
from .sides import ON_LARGE_VALUES, Sides

_NO_BACKWARD = "its results agree, but it has no backward of its own to compare the fused one with"
_NOT_YET = "it has not been compared: it has yet to run, memory was short, or its region does not run in torch"


class CallAudit:
    def __init__(self, call: Call, *, is_strict: bool) -> None:
        self._call, self._is_strict = call, is_strict
        self._ledger = call.treatment.ledger
        self._is_pending = True
        self._doubt: str | None = None

    @property
    def is_due(self) -> bool:
        """For the sizes that are bound."""
        self._is_pending = self._known_mismatch() is not None or self._ledger.is_new(*self._entry())
        if not self._is_pending:
            self._doubt = self._ledger.doubt_about(self._entry()[0])
        return self._is_pending

    @property
    def doubt(self) -> str | None:
        return _NOT_YET if self._is_pending else self._doubt

    @property
    def _covers_backward(self) -> bool:
        return self._call.gradient is not None and self._call.gradient.kind == "fused"

    @property
    def _is_built_on(self) -> bool:
        """A destination that the definition does not read is not passed at all."""
        call = self._call
        return self._covers_backward or not all(map(call.lowered_now.reads, call.invocation.mutated))

    def _wanted(self) -> tuple[int, ...]:
        gradient = self._call.gradient
        return gradient.problem.wanted if gradient and self._covers_backward and gradient.has_original else ()

    def _entry(self) -> tuple[Hashable, tuple[int, ...]]:
        """What is compared, and its sizes. A reference may read a global, and a translator branch on a size."""
        call, graph = self._call, self._call.lowered_now.graph
        formula = tuple(node.op for node in graph.needed()) if call.varies else graph.spelling()
        shapes = with_torch_sizes([spec.shape for spec in call.invocation.inputs])
        return (call.signature, formula, self._wanted(), call.gradient is None), sum(map(tuple, shapes), ())

    def _known_mismatch(self) -> Reason | None:
        mismatches, signature = self._ledger.mismatches, self._call.signature
        return mismatches.get((signature, ())) or mismatches.get((signature, self._wanted()))

    def rehearse(self, *args: object) -> object:
        call = self._call
        specs = with_torch_sizes(call.invocation.inputs)
        # A destination that is only written has no value, and an original that reads it should show that.
        inputs = [
            torch.ones(spec.shape, dtype=spec.dtype, device=spec.device) if given is None else given
            for spec, given in zip(specs, call.tensor_arguments(args))
        ]
        if (mismatch := self._known_mismatch()) is not None:
            raise self._distrusted(mismatch)
        with _apart(tensors([specs, call.invocation.outputs])[0].device):
            is_due = self.is_due
            sides = Sides(call, self._wanted() if is_due else ())
            results = self._compare(sides, inputs) if is_due else _by_either(sides, inputs)
        return pack([results[name] for name in sides.results])

    def _compare(self, sides: Sides, inputs: Sequence[torch.Tensor]) -> Outcome:
        doubt = None
        try:
            expected = sides.by_original(inputs)
        except torch.OutOfMemoryError:
            raise
        except UnsupportedCallError as error:
            raise self._mismatch(f"its result is not of the promised kind ({error})", ()) from None
        except Exception as error:
            if not isinstance(error, NotImplementedError) and _runs_on_other_values(sides, inputs):
                raise self._refused(error) from None
            expected, doubt = sides.by_definition(inputs), f"its original cannot run here ({_why_not(error)})"
        else:
            self._learn_habits(sides)
            # Only the kernel can compute a definition that torch cannot, and the region compares that.
            with contextlib.suppress(NotEvaluable):
                self._judge(sides, inputs, expected, "")
                doubt = self._judge_on_other_values(sides, inputs)
            doubt = doubt or (_NO_BACKWARD if self._covers_backward and not self._wanted() else sides.backward_doubt)
        self._ledger.note(*self._entry(), doubt)
        self._is_pending, self._doubt = False, doubt
        return expected

    def _judge_on_other_values(self, sides: Sides, inputs: Sequence[torch.Tensor]) -> str | None:
        """Returns why that has proved nothing."""
        was_refused = False
        for others, subject in sides.other_inputs(inputs):
            try:
                expected = _tried(sides.by_original, others)
            except _Refused:
                was_refused = True
                continue
            # A kernel that overflows where its reference does not is no reason to keep it.
            if subject != ON_LARGE_VALUES or all(map(_is_finite, expected.values())):
                self._judge(sides, others, expected, subject)
        if not was_refused:
            return None
        # These keep their signs, and so are more likely in its domain.
        gentle = perturbed(inputs)
        try:
            self._judge(sides, gentle, _tried(sides.by_original, gentle), "on other values, ")
        except _Refused:
            return "its original raises on all other values that were tried"
        return None

    def _refused(self, error: Exception) -> Exception:
        reason = Reason(
            f"its original raises on these values ({brief(error)}), which a fused kernel would not",
            "Pass values that the op takes, or check them outside it.",
        )
        self._ledger.mismatches[self._call.signature, ()] = reason
        return self._distrusted(reason)

    def _judge(self, sides: Sides, inputs: Sequence[torch.Tensor], expected: Outcome, subject: str) -> None:
        got = sides.by_definition(inputs)
        for names, wanted in ((sides.results, ()), (sides.gradients, sides.wanted)):
            if spurious := [name for name in names if name in got and name not in expected]:
                raise self._mismatch(f"{spurious[0]} is a tensor, where the original gives None", wanted)
            theirs = {name: expected[name] for name in names if name in expected}
            ours = {name: got[name] if name in got else torch.zeros_like(theirs[name]) for name in theirs}
            roundings = functools.partial(jittered, lambda: sides.by_definition(inputs), sides.precision)
            if (problem := difference(ours, theirs, tolerance_of(sides.precision), roundings)) is not None:
                raise self._mismatch(subject + problem, wanted)

    def _learn_habits(self, sides: Sides) -> None:
        """The planner has to know these, and no schema tells them."""
        ledger = self._ledger
        # What a binding's original leaves in its inputs is scratch.
        overwritten = sides.overwritten - ledger.overwrites if self._call.treatment.gate is None else set()
        if overwritten or (sides.has_constant_results and not ledger.has_constant_results):
            ledger.overwrites |= overwritten
            ledger.has_constant_results |= sides.has_constant_results
            what = "overwrites an input" if overwritten else "marks a result as not differentiable"
            reason = Reason(f"{self._call.description} {what}", "Have it return new, differentiable tensors.")
            raise self.distrusted_for(reason)

    def _mismatch(self, problem: str, wanted: tuple[int, ...]) -> Exception:
        call = self._call
        author = "fused backward" if wanted else call.lowered_now.author.role
        remedy = (
            'Give its translation a backward that is the op\'s own, or register it with backward="original".'
            if wanted
            else f"Correct the {call.lowered_now.author}, or have a checker decline such calls."
        )
        if call.is_derived:
            author, remedy = f"derived {'backward' if wanted else 'reference'}", BY_HAND
        reason = Reason(f"its {author} disagrees with the original: {problem}", remedy)
        self._ledger.mismatches[call.signature, wanted] = reason
        return self._distrusted(reason, is_backward=bool(wanted))

    def _distrusted(self, reason: Reason, *, is_backward: bool = False) -> Exception:
        call = self._call
        if self._is_strict:
            return CompilationError(f"{call.subject} cannot fuse, because {reason}. {reason.remedy}")
        self._ledger.warn_once(call.subject, reason, is_backward=is_backward)
        return self.distrusted_for(reason)

    def distrusted_for(self, reason: Reason) -> Distrusted:
        return Distrusted(self, reason, is_built_on=self._is_built_on)


class _Refused(Exception):
    """The original has raised."""


def _runs_on_other_values(sides: Sides, inputs: Sequence[torch.Tensor]) -> bool:
    """If so the values are at fault, and not this machine."""
    for fill in (1, 0):
        with contextlib.suppress(_Refused):
            _tried(sides.by_original, [torch.full_like(x, fill if x.is_floating_point() else 0) for x in inputs])
            return True
    return False


def _why_not(error: Exception) -> str:
    return "Triton needs a GPU" if triton.lacks_a_gpu(error) else brief(error)


def _is_finite(tensor: torch.Tensor) -> bool:
    return bool((tensor.float() if tensor.element_size() == 1 else tensor).isfinite().all())


def _by_either(sides: Sides, inputs: Sequence[torch.Tensor]) -> Outcome:
    with contextlib.suppress(_Refused):
        return _tried(sides.by_original, inputs)
    return sides.by_definition(inputs)


def _tried(original: Callable[[Sequence[torch.Tensor]], Outcome], inputs: Sequence[torch.Tensor]) -> Outcome:
    try:
        return original(inputs)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        raise _Refused from None


@contextlib.contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """Neither the caller's autograd, nor its checkpoint, nor its random state notices what runs inside."""
    with (
        fakes.keeping_random_state(device),
        checkpoints.unseen(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
