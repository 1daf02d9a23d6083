"""The first run of a trace at some sizes. If an op turns out to differ from its original, it is undone."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch

from ...kernels.attempts import Distrusted, restarting_for
from ...planning.call import Call, call_of
from ...runtime.compiled import Compiled
from ...upstream import origins, traces
from ...upstream.proxies import map_leaves
from .cutting import Stretch
from .ops import storages_in


class _State:
    """The values in some tensors, and the random state."""

    def __init__(self, gpus: Sequence[torch.device], tensors: Sequence[torch.Tensor]) -> None:
        self._values = [tensor.detach().clone() for tensor in tensors]
        self._on_cpu, self._on_gpus = torch.get_rng_state(), {gpu: torch.cuda.get_rng_state(gpu) for gpu in gpus}

    def restore(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor, values in zip(tensors, self._values):
            if 0 not in tensor.stride():
                tensor.data.copy_(values)
        torch.set_rng_state(self._on_cpu)
        for gpu, state in self._on_gpus.items():
            torch.cuda.set_rng_state(state, gpu)


class FirstRun:
    """One call's tries."""

    def __init__(self, stretch: Stretch) -> None:
        self._stretch = stretch
        # An unfused op runs once, however often the rest does. These are its results and what it left behind.
        self._done: dict[Hashable, tuple[object, _State]] = {}

    def attempt(self, compiled: Compiled, args: Sequence[torch.Tensor]) -> Sequence[torch.Tensor] | None:
        """The results; or None, with everything as it was, if the ops have to be planned anew."""
        lines = [inner for line in compiled.forward_traces[1].bound_symbols for inner in traces.primitives(line)]
        calls = {call: origins.origin_of(line) for line in lines if (call := call_of(line)) is not None}
        audits = [call.audit for call in calls if call.audit is not None]
        gpus = [*{arg.device for arg in args if arg.is_cuda}]
        if audits and gpus and torch.cuda.is_current_stream_capturing():
            return compiled(*args)
        storages = frozenset().union(*(op.may_write for op in self._stretch.ops))
        written = [arg for value, arg in zip(self._stretch.inputs, args) if storages_in(value) & storages]
        before = None
        if bool(self._done) or compiled.run(lambda: any(audit.is_due for audit in audits)):
            with contextlib.suppress(torch.OutOfMemoryError):
                before = _State(gpus, written)
        unfused = {call: origin.number for call, origin in calls.items() if before and origin and not call.fuses}
        with contextlib.suppress(Distrusted), restarting_for(audits if before else ()), self._once(unfused, gpus):
            results = compiled(*args)
            compiled.has_run = True
            return results
        assert before is not None
        before.restore(written)
        return None

    @contextlib.contextmanager
    def _once(self, calls: dict[Call, int], gpus: Sequence[torch.device]) -> Iterator[None]:
        thread = threading.current_thread()

        def run(call: Call, number: int, *args: object) -> object:
            if threading.current_thread() is not thread:
                return Call.run(call, *args)
            given = call.tensor_arguments(args)
            written = [given[n] for n in call.invocation.mutated if n not in call.renewed]
            if (key := (number, *call.renewed, call.gradient is not None and call.gradient.records)) in self._done:
                results, after = self._done[key]
                after.restore(written)
                return _copied(results)
            results = Call.run(call, *args)
            with contextlib.suppress(torch.OutOfMemoryError):
                self._done[key] = _copied(results), _State(gpus, written)
            return results

        for call, number in calls.items():
            vars(call)["run"] = functools.partial(run, call, number)
        try:
            yield
        finally:
            for call in calls:
                vars(call).pop("run", None)


_copied: Callable[[object], object] = functools.partial(map_leaves, lambda x: x.clone() if torch.is_tensor(x) else x)
