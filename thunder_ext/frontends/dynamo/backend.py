"""One compiled function: its graphs, its calls, and what Dynamo could not compile."""

from __future__ import annotations

import collections
import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from types import CodeType

import torch

from ... import collector, interrupts, progress, treatments
from ...deriving.refusal import Refused
from ...errors import FallbackWarning, brief
from ...lowering.derived import BY_HAND, DerivedLowering
from ...ops.operator import Target, is_function_class, look_up
from ...planning.required import lost
from ...reasons import REMOVE_THE_BREAK, Reason
from ...upstream import checkpoints, dynamo, functions, graphs, kernel_nodes, library, op_calls, stack
from ...upstream.frames import Frame, headline
from ...upstream.library import OpOverloadPacket
from ...upstream.traces import TraceCtx
from . import history, log
from .compiler import Compiler
from .cuda_graphs import ReplayedGraph
from .graph import Graph
from .log import Unseen


class Backend(dynamo.Backend):
    def __init__(self, compiler: Compiler) -> None:
        functions.record_as_nodes()
        op_calls.watch()
        kernel_nodes.record_without_a_gpu()
        checkpoints.compile_inside()
        self.compiler = compiler
        self.last_call: log.Call | None = None
        self.recompilations: list[str] = []
        self.frames: list[Frame] = []
        # How many calls there were, and how many of them compiled something.
        self.calls = self.misses = 0
        self._counts: collections.Counter[tuple[CodeType, Hashable]] = collections.Counter()
        self._eager: dict[Hashable, Unseen] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backend) and other.compiler is self.compiler

    def __hash__(self) -> int:
        return id(self.compiler)

    def __deepcopy__(self, memo: object) -> Backend:
        return self

    def __call__(self, graph: torch.fx.GraphModule, example_inputs: Sequence[object]) -> Callable[..., object]:
        kind = ReplayedGraph if self.compiler.cuda_graphs else Graph
        return kind(graph, self.compiler, dynamo.frame_of_graph())

    def last_traces(self) -> tuple[list[TraceCtx], list[TraceCtx]] | tuple[None, None]:
        """The forward's and the backward's, or two Nones before the first call."""
        return (None, None) if self.last_call is None else history.traces_of(self.last_call)

    def calling(self) -> _Calling:
        return _Calling(self)

    def on_reset(self, code: CodeType) -> None:
        for function in [function for function in self._counts if function[0] is code]:
            del self._counts[function]
            self._eager.pop(function, None)

    def on_frame(self, frame: Frame, variables: Callable[[], dict[str, object]], convert: Callable[[], None]) -> bool:
        function, limit = frame.function, dynamo.recompile_limit(self.compiler.default_limit)
        if function not in self._eager and self._counts[function] >= limit:
            self._give_up(frame, limit)
        if function not in self._eager:
            with interrupts.never_dropped(), collector.collecting_once(), progress.compiling(f"Dynamo reads {frame}"):
                stack.with_room(convert)()
            self._after_conversion(frame, variables)
        if function in self._eager and (call := log.current.call) is not None:
            call.eager.append(self._eager[function])
        return function in self._eager

    def _after_conversion(self, frame: Frame, variables: Callable[[], dict[str, object]]) -> None:
        for unseen in at_breaks(frame):
            self._refuse(unseen)
        if frame.is_compiled:
            is_again = self._counts[frame.function] > 0
            log.note_compilation(f"{frame}: {_why_again(frame)}" if is_again else None)
            self._counts[frame.function] += 1
        elif frame.breaks and (ops := _named_in(frame.code, variables())):
            why = f"Dynamo runs {frame} eagerly: {headline(frame.breaks[0])}"
            unseen = Unseen(frame, Reason(why, REMOVE_THE_BREAK), ops)
            self._refuse(unseen)
            self._eager[frame.function] = unseen
        self.frames.append(frame)

    def _refuse(self, unseen: Unseen) -> None:
        for op in unseen.ops:
            self.compiler.requirement.refuse(op, None, unseen.reason)

    def _give_up(self, frame: Frame, limit: int) -> None:
        last = next(earlier for earlier in reversed(self.frames) if earlier.function == frame.function)
        reason = (
            f"{frame} has been compiled {limit} times, which is Dynamo's recompile limit, and runs eagerly where none "
            f"of those fits. The last time, {_why_again(last)}"
        )
        remedy = "Keep that from changing, or raise torch._dynamo.config.recompile_limit."
        if self.compiler.requirement:
            raise lost([reason], remedy)
        warnings.warn(f"{reason}. {remedy}", FallbackWarning, 2)
        self._eager[frame.function] = Unseen(frame, Reason(reason, remedy), ())

    def predictor(self, function: type) -> Callable[[Sequence[object]], object] | None:
        if not self.compiler.find.knows(function):
            return None
        treatment = self.compiler.find(function)
        predict = treatment.lowering.predictor or treatment.op
        return lambda args: predict(treatment.op.schema.bind(tuple(args), {}))

    def derived_state(self, target: Target) -> Callable[[], int] | None:
        find = self.compiler.find
        if not (find.knows(target) if is_function_class(target) else library.definition_of(target)):
            return None
        if not isinstance(lowering := find(target).lowering, DerivedLowering):
            return None
        if (frame := dynamo.converting.frame) is not None and not self._counts[frame.function]:
            lowering.editions.begin_again()
        return lowering.state

    def keeps(self, target: Target) -> bool:
        return self.compiler.keeps(target)

    def on_unpredictable(self, function: type, error: Exception) -> None:
        reason = f"its result cannot be told from tensors without data: {brief(error)}"
        remedy = "Have its reference use only shapes and dtypes."
        if isinstance(error, Refused):
            reason, remedy = f"its {error}", BY_HAND
        assert dynamo.converting.frame is not None
        dynamo.converting.frame.left_out[function] = Reason(reason, remedy)
        if self.compiler.find(function).lowering.has_author:
            warnings.warn(f"{function.__name__} does not fuse, because {reason}.", FallbackWarning, 2)


class _Calling:
    __slots__ = ("_backend", "_call", "_outer")

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __enter__(self) -> None:
        self._outer = log.current.call
        self._call = log.current.call = log.Call()

    def __exit__(self, *exception: object) -> None:
        backend, call = self._backend, self._call
        log.current.call, backend.last_call = self._outer, call
        backend.calls += 1
        call.is_unread = not (call.visits or backend.frames)
        if call.has_compiled:
            backend.misses += 1
            backend.recompilations += call.recompilations


def _why_again(frame: Frame) -> str:
    """The guard that failed, without Dynamo's numbers and comments, and with the user's names."""
    guard = (frame.failed_guard or "something that it reads had changed").strip().splitlines()[0]
    text = graphs.as_written(re.sub(r"^\d+/\d+: |\s+#.*", "", guard))
    for root, name in frame.roots:
        if root.startswith("L['args']"):
            text = text.replace(graphs.as_written(root), name)
    return re.sub(r"\bkwargs\['(\w+)'\]", r"\1", text)[:300]


def at_breaks(frame: Frame) -> list[Unseen]:
    """The custom ops at which Dynamo broke its graph, and which therefore run between two graphs."""
    return [Unseen(frame, reason, [op]) for op, reason in frame.left_out.items()]


def _named_in(code: CodeType, variables: dict[str, object]) -> list[Target | OpOverloadPacket]:
    """The custom ops that a function's own code mentions, by a variable, an attribute of `self` or their name."""
    names = {*code.co_names, *code.co_freevars, *code.co_varnames}
    values = {**getattr(variables.get("self"), "__dict__", {}), **variables}
    found: list[Target | OpOverloadPacket] = [
        op for op in treatments.targets() if treatments.operator_of(op).name.partition("::")[2] in names
    ]
    for value in (values[name] for name in names & values.keys()):
        if isinstance(value, (library.CustomOpDef, library.OpOverload, library.OpOverloadPacket)):
            found.append(look_up(value))
    return [*dict.fromkeys(found)]
