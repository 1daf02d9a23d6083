"""What the planner's passes hand on."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from ..upstream import compilation, nvfuser, proxies
from ..upstream.passes import Executor
from ..upstream.steps import BoundSymbol
from ..upstream.traces import TraceCtx
from .call import Call, call_of
from .flow import Flow
from .memory import Memory, Place


def fusing_executor() -> nvfuser.FusionExecutor | None:
    """While compiling: nvFuser's, if anything can fuse."""
    return next(filter(nvfuser.is_nvfuser, compilation.executors()), None)


@dataclass(frozen=True, eq=False)
class Draft:
    # It names new values. Its own lines are those that planning began with.
    trace: TraceCtx
    lines: Sequence[BoundSymbol]
    # The place in memory of each of the trace's tensors, by name.
    inputs: Mapping[str, Place]
    # nvFuser's, if anything can fuse.
    executor: Executor | None
    trains: bool
    # Which tensors need a gradient. It is filled when the calls get their gradients.
    flow: Flow
    has_writes: bool = False
    # What equal calls share.
    memo: dict[Hashable, object] = field(default_factory=dict)

    @classmethod
    def of(cls, trace: TraceCtx, inputs: Mapping[str, Place]) -> Draft:
        """While compiling."""
        executor = fusing_executor()
        trains = compilation.builds_backward() and any(t.requires_grad for t in proxies.tensors(trace.args))
        return cls(trace, trace.bound_symbols, inputs, executor, trains, Flow(trains))

    def with_lines(self, lines: Sequence[BoundSymbol]) -> Draft:
        return dataclasses.replace(self, lines=lines)

    @property
    def calls(self) -> list[tuple[BoundSymbol, Call]]:
        return [(line, call) for line in self.lines if (call := call_of(line)) is not None]

    @functools.cached_property
    def memory(self) -> Memory:
        """This runs every line on fake tensors, so a pass asks only if it has to."""
        return Memory(self.lines, self.inputs)

    def __str__(self) -> str:
        return "\n".join(text for line in self.lines for text in line.python(indent=0, print_depth=1))


Pass = Callable[[Draft], Draft]
