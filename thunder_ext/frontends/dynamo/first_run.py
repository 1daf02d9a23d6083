"""The first run of a trace at some sizes, in which its ops are compared with their originals."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from ...planning.call import call_of
from ...regions.attempts import Distrusted, attempting
from ...runtime.compiled import Compiled
from ...upstream import traces
from .cutting import Stretch
from .ops import storages_in
from .piece import Piece


def first_run(piece: Piece, stretch: Stretch, compiled: Compiled, args: Sequence[Any]) -> Sequence[Any] | None:
    """The results; or None, with everything as it was, if the call has to start again with a new plan."""
    lines = compiled.forward_traces[1].bound_symbols
    calls = [call for line in lines for inner in traces.primitives(line) if (call := call_of(inner))]
    audits = [call.audit for call in calls if call.audit is not None]
    gpus = [*{arg.device for arg in args if arg.is_cuda}]
    if not audits or (gpus and torch.cuda.is_current_stream_capturing()):
        results = compiled(*args)
        compiled.has_run = not audits
        return results
    storages = frozenset().union(*(op.may_write for op in stretch.ops))
    written = [arg for value, arg in zip(stretch.inputs, args) if storages_in(value) & storages]
    # A forward can be finished with the originals. A backward has been built on what the forward saves.
    must_restart = any(call.gradient is not None and call.gradient.kind == "fused" for call in calls)
    restarts = must_restart or not (written or len(audits) < len(calls))
    before = [(tensor, tensor.detach().clone()) for tensor in written if restarts]
    states = torch.get_rng_state(), [*map(torch.cuda.get_rng_state, gpus)]
    with contextlib.suppress(Distrusted), attempting(audits if restarts else ()) as attempt:
        results = compiled(*args)
        compiled.has_run = True
        if attempt.is_stale:
            piece.forget()
        return results
    for tensor, values in before:
        tensor.data.copy_(values)
    torch.set_rng_state(states[0])
    for state, gpu in zip(states[1], gpus):
        torch.cuda.set_rng_state(state, gpu)
    piece.forget()
    return None
