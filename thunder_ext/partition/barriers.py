"""Keeping fusion from moving a read across a write.

Thunder's fusion passes take a trace for a pure dataflow graph: they repeat a computation in a later region, and merge
equal ones. So each stretch between two barriers is fused as a trace of its own.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import torch

from ..upstream import compilation, nvfuser, steps, traces
from ..upstream.proxies import Proxy, opaque_value
from ..upstream.steps import BoundSymbol, Opaque

_BOUNDARY = "boundary"


def respect_barriers() -> None:
    """While compiling: make the fusion executors of this one function stop at barriers."""
    compilation.set_executors(
        [
            Segmented(executor)
            if isinstance(executor, nvfuser.FusionExecutor) and not isinstance(executor, Segmented)
            else executor
            for executor in compilation.executors()
        ]
    )


def boundary() -> BoundSymbol:
    """A line that only ends a region. It is to be removed once the trace is fused."""
    token = opaque_value()
    return steps.mark_effect(Opaque(_BOUNDARY, tuple, token, barrier=True).bind(output=token))


def is_a_boundary(line: BoundSymbol) -> bool:
    return line.sym is steps.helper_symbol(_BOUNDARY)


def _is_barrier(line: BoundSymbol) -> bool:
    step = steps.step_of(line)
    return step is not None and step.barrier


class Segmented(nvfuser.FusionExecutor):
    def __init__(self, inner: nvfuser.FusionExecutor) -> None:
        super().__init__(inner.name, version=inner.version)
        self.inner = inner

    @property
    def implmap(self) -> Mapping[Hashable, object]:
        return self.inner.implmap

    def can_execute(self, bsym: BoundSymbol) -> bool:
        return bool(self.inner.can_execute(bsym))

    def fusion_pass(self, trace: traces.TraceCtx) -> traces.TraceCtx:
        lines = trace.bound_symbols
        if not any(map(_is_barrier, lines)):
            return self.inner.fusion_pass(trace)
        last_use = {proxy.name: index for index, line in enumerate(lines) for proxy in line.flat_proxy_args}
        result: list[BoundSymbol] = []
        segment: list[BoundSymbol] = []
        for index, line in enumerate(lines):
            if traces.is_input(line):
                result.append(line)
            elif _is_barrier(line):
                made = traces.unique([proxy for earlier in segment for proxy in earlier.flat_proxy_outs])
                result += [*self._fuse(trace, segment, [p for p in made if last_use.get(p.name, -1) >= index]), line]
                segment = []
            else:
                segment.append(line)
        result += self._fuse(trace, segment, None)
        ours = [index for index, line in enumerate(result) if line.sym.is_fusion and line.sym.executor == self.inner]
        for number, index in enumerate(ours):
            result[index] = nvfuser.renamed(result[index], f"{result[index].sym.name.rstrip('0123456789')}{number}")
        return traces.with_lines(trace, result, f"Fusion by {self.name}, between barriers")

    def _fuse(
        self, trace: traces.TraceCtx, segment: Sequence[BoundSymbol], outputs: Sequence[Proxy] | None
    ) -> list[BoundSymbol]:
        if not segment:
            return []
        made = {proxy.name for line in segment for proxy in line.flat_proxy_outs}
        inputs = traces.unique([p for line in segment for p in line.flat_proxy_args if p.name not in made])
        fused = self.inner.fusion_pass(traces.piece(segment, inputs, outputs, of=trace)).bound_symbols
        fused = [line for line in fused if not traces.is_input(line)]
        if outputs is None:
            return fused
        # A value that was merged with an equal one gets its own memory back, since either may be written later.
        return fused[:-1] + [
            Opaque("separate_copy", _copy, wanted).bind(got, output=wanted)
            for wanted, got in zip(outputs, fused[-1].args[0])
            if wanted.name != got.name
        ]


def _copy(value: object) -> object:
    return value.clone() if isinstance(value, torch.Tensor) else value
