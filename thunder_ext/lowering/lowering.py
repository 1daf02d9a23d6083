"""Deciding whether one call can fuse, and adding it to a definition with its results checked."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from .. import reasons
from ..deriving.derivation import Derivation
from ..errors import TranslationError, brief
from ..ir import graph, in_lanes
from ..ir.lanes import Lanes
from ..ops.invocation import Invocation, MutatedArgument, replace_tensors, show
from ..ops.layout import Layout
from ..ops.schema import Fitted, Schema, code_of
from ..reasons import Reason
from ..upstream import nvfuser, traces
from ..upstream.nvfuser_types import FusionDefinition, NvValue
from ..upstream.proxies import TensorProxy, TensorSpec, leaves, map_leaves, tensors, to_thunder
from .mirror import Adder, Blocked, Mirror, as_translator
from .translation import Decline, Translation

_ONE_GPU = "Put all of the call's tensors on one GPU."
_USE_AMAX = "Use `amax` or `amin` with keepdim=True, and `argmax` or `argmin` for the index."
Tree = TypeVar("Tree")


class Lowering:
    """A translation, fitted to its op's schema. A call has to pass `checker` as well as the translation's own."""

    def __init__(
        self,
        schema: Schema,
        translation: Translation,
        checker: Callable[..., bool | Decline] | None = None,
        *,
        rounds_each_step: bool = False,
    ) -> None:
        def fit(fn: Callable[..., object] | None, role: str, *extras: str) -> Fitted | None:
            return None if fn is None else schema.fit(fn, role, extras)

        self.translation = translation
        # Whether its reference stands for arithmetic that is known to be in 16 bits.
        self._rounds_each_step = rounds_each_step
        self.translator = fit(translation.translator, "translator", "fd", "lc_to_nv_map")
        self.checkers = [schema.fit(fn, "checker") for fn in (translation.checker, checker) if fn is not None]
        self.reference = fit(translation.reference, "reference")
        self.has_author = self.translator is not None or self.reference is not None

    @property
    def predictor(self) -> Callable[[Sequence[object]], object] | None:
        """What can stand in for a fake kernel."""
        return self.reference

    def why_not(self, invocation: Invocation, *, cpu_as_cuda: bool) -> Reason | None:
        """What rules a call out before any definition is built."""
        arguments, outputs = invocation.arguments, invocation.outputs
        if cpu_as_cuda:
            arguments, outputs = on_cuda(arguments), on_cuda(outputs)
        if (reason := _why_not(invocation, tensors(arguments), tensors(outputs))) is not None:
            return reason
        author = self.translator or self.reference
        if author is not None and (name := author.unseen(arguments)) is not None:
            remedy = "Give the function that parameter, or leave the argument at its default."
            return Reason(f"`{name}` is given, and its {author.role} has no parameter for it", remedy)
        for checker in self.checkers:
            if (decline := _ask(checker, _as_proxies(arguments)[0])) is not None:
                return Reason(decline.reason, decline.remedy)
        return None

    def lower(
        self, invocation: Invocation, *, cpu_as_cuda: bool, layouts: Sequence[Layout | None] = ()
    ) -> Lowered | Reason:
        """Raises TranslationError for a mistake in the author's functions. These see no layouts."""
        author = self.translator or self.reference
        if author is None:
            remedy = "Say what it computes: register it with reference=..., or with a family of translators."
            return Reason("it has no translator or reference", remedy)
        if (reason := self.why_not(invocation, cpu_as_cuda=cpu_as_cuda)) is not None:
            return reason
        arguments = on_cuda(invocation.arguments) if cpu_as_cuda else invocation.arguments
        try:
            if self.translator is None:
                with blaming(author):
                    mirror = Mirror(author, arguments)
                add = as_translator(mirror, rounds_each_step=self._rounds_each_step)
            else:
                add = _calling(self.translator, *_as_proxies(arguments))
            lowered = Lowered(invocation, author, add)
        except Blocked as blocked:
            return Reason(f"its reference {blocked}", blocked.remedy)
        if any(node.op in graph.REDUCTIONS and not node.operands[0].shape for node in lowered.graph.needed()):
            return Reason(f"its {author.role} reduces a tensor with no dimensions", "Give that tensor a dimension.")
        if any(map(_takes_the_top_one, lowered.graph.needed())):
            return Reason(f"its {author.role} takes `topk` of one, on which nvFuser crashes", _USE_AMAX)
        if lowered.graph.uses(graph.RANDOM):
            return Reason("its translator draws random numbers", reasons.DRAW_OUTSIDE)
        return lowered


def _takes_the_top_one(node: graph.Node) -> bool:
    return node.op == "topk" and node.result.shape.count(1) > node.operands[0].shape.count(1)


def _as_proxies(arguments: object) -> tuple[Sequence[object], list[TensorProxy]]:
    """Authors' functions see Thunder's types, as they do under Thunder's own hook. Also returns the tensors."""
    proxies, _ = traces.scratch(lambda: [spec.proxy() for spec in tensors(arguments)])
    return map_leaves(to_thunder, replace_tensors(arguments, proxies)), proxies


def on_cuda(tree: Tree) -> Tree:
    def moved(device: torch.device) -> torch.device:
        return torch.device("cuda:0") if device.type == "cpu" else device

    def move(leaf: object) -> object:
        if isinstance(leaf, TensorSpec):
            return dataclasses.replace(leaf, device=moved(leaf.device))
        return moved(leaf) if isinstance(leaf, torch.device) else leaf

    return map_leaves(move, tree)


def _why_not(invocation: Invocation, inputs: list[TensorSpec], outputs: list[TensorSpec]) -> Reason | None:
    """What rules a call out whatever its checker says."""
    op = invocation.op
    if op.is_random:
        return Reason("it is a random op, and a fused kernel would not draw the same numbers", reasons.DRAW_OUTSIDE)
    if op.has_effect:
        return reasons.HAS_AN_EFFECT
    if op.returns_view:
        return reasons.RETURNS_A_VIEW
    if invocation.has_unknown_number:
        return reasons.HAS_AN_UNKNOWN_NUMBER
    if not outputs and not invocation.mutated:
        return Reason("it computes no tensor", reasons.HAS_AN_EFFECT.remedy)
    named = [*zip((f"`{name}`" for name in invocation.input_names), inputs), *(("its result", s) for s in outputs)]
    for name, spec in named:
        if spec.device.type != "cuda":
            return Reason(f"{name} is on the {spec.device.type.upper()}, and nvFuser runs on CUDA", _ONE_GPU)
        if spec.device != named[0][1].device:
            return Reason(f"{name} and {named[0][0]} are on different GPUs", _ONE_GPU)
        if len(spec.shape) > nvfuser.MAX_RANK:
            remedy = "Merge some dimensions with reshape before the call."
            return Reason(
                f"{name} has rank {len(spec.shape)}, and nvFuser's limit is {nvfuser.MAX_RANK} dimensions", remedy
            )
        if not nvfuser.holds(spec.dtype):
            remedy = "Use a dtype that nvFuser has for that tensor, or leave the call unfused."
            return Reason(f"{name} has dtype {spec.dtype}, which nvFuser cannot hold", remedy)
    return None


def _ask(checker: Fitted, visible: Sequence[object]) -> Decline | None:
    with blaming(checker):
        answer = checker(visible)
    if isinstance(answer, Decline):
        return answer
    if not isinstance(answer, bool):
        raise TranslationError(
            f"{checker.schema.name}: the {checker} returned {answer!r}. Return True, False or Decline(reason)."
        )
    return None if answer else Decline(f"its {checker} returned False")


@contextlib.contextmanager
def blaming(author: Fitted) -> Iterator[None]:
    """Turn an exception in the author's function into a short error that points at their line."""
    failure = None
    try:
        yield
    except (Blocked, TranslationError):
        raise
    except Exception as error:
        file = getattr(code_of(author.fn), "co_filename", None)
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((f for f in reversed(frames) if f.filename == file), frames[-1])
        is_proxy = "outside of a tracing context" in str(error) or "TensorProxy" in str(error)
        hint = ""
        if is_proxy and author.role == "translator":
            hint = "getnv(x, fd, lc_to_nv_map) gives the value of a tensor argument. "
        elif "different devices" in str(error):
            hint = "It sees CUDA tensors, so make new ones with `device=x.device`. "
        failure = TranslationError(
            f"{author.schema.name}: the {author} raised {brief(error)}\n"
            f"  at {frame.filename}:{frame.lineno}: {frame.line}\n"
            f"{hint}Correct the {author.role}, or have a checker decline such calls."
        )
    # Raised out here, so that Python does not print the cause with its page of C++ frames.
    if failure is not None:
        raise failure from None


def _calling(translator: Fitted, visible: Sequence[object], proxies: Sequence[TensorProxy]) -> Adder:
    def add(fd: FusionDefinition, operands: Sequence[NvValue]) -> object:
        values = nvfuser.value_map()
        for proxy, operand in zip(proxies, operands):
            values[proxy] = operand
        with blaming(translator):
            return translator(visible, fd=fd, lc_to_nv_map=values)

    return add


class Lowered:
    """A call that can fuse. Building it alone, once, shows the author's mistakes before anything runs."""

    # If its reference was derived from Triton kernels.
    derivation: Derivation | None = None

    def __init__(self, invocation: Invocation, author: Fitted, add: Adder) -> None:
        self._invocation, self.author, self._add = invocation, author, add
        self._expected = [*(invocation.inputs[index] for index in invocation.mutated), *tensors(invocation.outputs)]
        self._shared: set[int] = set()
        with nvfuser.defining() as fd:
            recorder = graph.Recorder(fd)
            operands = [
                recorder.add_input(nvfuser.define_tensor(fd, spec, Layout.contiguous(spec.shape).strides))
                for spec in invocation.inputs
            ]
            try:
                results = self.add_to(fd, operands)
            except TranslationError:
                raise
            except Exception as error:
                if author.role != "reference":
                    raise
                raise Blocked(f"is rejected by nvFuser ({brief(error)})") from None
        self.graph = recorder.graph
        if self.graph.outputs or self.graph.writes:
            raise self._mismatch("after calling fd.add_output", "it to return its results and add none itself")
        self.graph.outputs = [recorder.value_of(result) for result in results]
        taken = set(self.graph.inputs)
        for index, source in enumerate(map(graph.view_source, self.graph.outputs)):
            if source in taken:
                self._shared.add(index)
            taken.add(source)

    def reads(self, input_index: int) -> bool:
        return self.graph.reads(self.graph.inputs[input_index])

    def can_overwrite(self, input_index: int) -> bool:
        return self.graph.can_overwrite(self.graph.inputs[input_index])

    @property
    def is_costly(self) -> bool:
        return self.graph.uses(graph.REDUCTIONS | graph.MATRIX_PRODUCTS)

    @functools.cached_property
    def lanes(self) -> Lanes | None:
        return in_lanes.by_itself(self.graph, self._invocation.inputs)

    def add_to(self, fd: FusionDefinition, operands: Sequence[NvValue | None]) -> list[NvValue]:
        """The new values of the mutated arguments, then the outputs. An operand that is not read may be None."""
        filled = [
            fd.ops.full(spec.shape, 0, nvfuser.lcdtype_to_nvdtype(spec.dtype)) if operand is None else operand
            for operand, spec in zip(operands, self._invocation.inputs)
        ]
        finished = []
        for index, (value, spec) in enumerate(zip(self._checked(self._add(fd, filled)), self._expected)):
            dtype = nvfuser.lcdtype_to_nvdtype(spec.dtype)
            # An op's result has memory of its own, where nvFuser would return a view.
            value = graph.in_own_memory(fd, value) if index in self._shared else value
            finished.append(value if value.dtype() == dtype else fd.ops.cast(value, dtype))
        return finished

    def _checked(self, returned: object) -> list[NvValue]:
        declared = [leaf for leaf in leaves(self._invocation.result) if leaf is not None]
        full = [*self._expected[: len(self._invocation.mutated)], *declared]
        got = [leaf for leaf in leaves(returned) if leaf is not None]
        if len(got) == len(full):
            # The author also returned the op's numbers, and the mutated arguments that it hands back.
            for value, expected in zip(got, full):
                if isinstance(expected, int) and isinstance(value, (int, float)) and value != expected:
                    raise self._mismatch(f"the number {value}", f"{expected}")
            got = [value for value, expected in zip(got, full) if not isinstance(expected, (int, str, MutatedArgument))]
        if len(got) != len(self._expected):
            names = [f"the new `{self._invocation.input_names[index]}`" for index in self._invocation.mutated]
            names += [f"the output {spec}" for spec in self._invocation.outputs]
            came = "1 value" if len(got) == 1 else f"{len(got)} values"
            raise self._mismatch(came, f"{len(names)}: {', then '.join(names)}")
        for position, (value, spec) in enumerate(zip(got, self._expected)):
            place = f" as result {position}" if len(got) > 1 else ""
            if not isinstance(value, nvfuser.api().TensorView):
                kind = "a scalar" if isinstance(value, nvfuser.api().Val) else f"a {type(value).__name__}"
                raise self._mismatch(kind + place, f"an nvFuser tensor of shape {list(spec.shape)}")
            shape = nvfuser.static_shape(value)
            if len(shape) != len(spec.shape) or any(size not in (None, want) for size, want in zip(shape, spec.shape)):
                raise self._mismatch(
                    f"rank {len(shape)} and shape {list(shape)}{place}",
                    f"rank {len(spec.shape)} and shape {list(spec.shape)}",
                )
        return got

    def _mismatch(self, came: str, expected: str) -> TranslationError:
        return TranslationError(
            f"{self._invocation.op.full_name}: the {self.author} returned {came}, expected {expected}, for the "
            f"arguments ({', '.join(map(show, self._invocation.arguments))}). Make it return what the op's schema "
            "and fake kernel declare, or have a checker decline such calls."
        )
