"""The callable behind an `nvFusion` line."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import progress
from ..config import Settings
from ..errors import CompilationError, FallbackWarning, ThunderExtError, brief
from ..ops.layout import Layout
from ..upstream import compilation, fakes, nvfuser, proxies, sizes, traces
from ..upstream.proxies import Proxy, TensorProxy, TensorSpec
from ..upstream.relaunching import ALIGNMENT
from ..upstream.steps import BoundSymbol
from . import ways
from .confirming import confirmed
from .cutting import parts_of
from .definition import Body, Definition, Runner, as_written, define, define_in_place
from .general import General
from .tuning import tuned
from .ways import Way

_log = logging.getLogger("thunder_ext.launch")

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NOT_RUN = Way(list)
_MOST_WAYS = 1024
# A size gets kernels of its own once it has had so many calls, and such a share of them all.
_CALLS_TO_SPECIALIZE, _SHARE_TO_SPECIALIZE = 4096, 0.25


class Region:
    """Runs `body`, returns its first `returned` results, and writes each (result, input) of `stores`."""

    def __init__(self, body: Body, returned: int, stores: Sequence[tuple[int, int]], settings: Settings) -> None:
        self.body, self._returned, self._stores, self._settings = body, returned, stores, settings
        self._ways: dict[Any, Way] = {}
        self._last = _NOT_RUN
        self._tensors = [i for i, proxy in enumerate(body.inputs) if isinstance(proxy, TensorProxy)]
        self._sizes_vary = compilation.using_symbolic_values()
        parts = [(line.flat_args, line.flat_outs) for line in body.lines]
        self._general = General(body, settings.fast_math) if proxies.varies([parts, [*body.inputs]]) else None
        # The calls so far, and those of each layout that general kernels serve.
        self._calls = 0
        self._general_calls: dict[Any, int] = {}
        self._has_warned = False
        everything = [*body.inputs, *body.results]
        written = [proxies.is_written(proxy) for proxy in everything]
        # nvFuser may return a view where eager makes a copy. That shows once either side is written in place.
        self._must_differ = [
            (index, others)
            for index in range(len(body.inputs), len(everything))
            if (
                others := [i for i in (*self._tensors, *range(len(body.inputs), index)) if written[i] or written[index]]
            )
        ]

    def __getattr__(self, name: str) -> Any:
        """Thunder's tools read more of its own wrapper's attributes."""
        return getattr(object.__getattribute__(self, "body").stock, name)

    @property
    def failure(self) -> str | None:
        """Why the last call ran unfused."""
        return self._last.failure

    @property
    def choice(self) -> str | None:
        """What tuning chose for the last call, or why a schedule was given up."""
        return self._last.choice

    @property
    def last_used(self) -> Any:
        """The definition of the last call, under the name that Thunder's tools read."""
        return self._last.fd

    def kernels(self) -> list[str] | None:
        """The CUDA source of each kernel of the last call; None unless nvFuser ran it on a GPU."""
        kernels = self._last.kernels
        return None if kernels is None else [source for kernel in kernels for source in kernel.sources()]

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        if self.body.stock.store_inputs:
            self.body.stock.last_inputs = args
        tensors = [args[i] for i in self._tensors]
        # A kernel is for one alignment. A tensor subclass may have no memory of its own.
        key: Any = tuple([(t.stride(), t.data_ptr() % ALIGNMENT if type(t) in _PLAIN else type(t)) for t in tensors])
        if self._sizes_vary:
            key = (key, *(tensor.shape for tensor in tensors))
        if self._general is not None and (binding := sizes.current_binding()) is not None:
            key = (key, binding.values)
        if self._stores:
            key = (key, self._can_write_in_place(args))
        way = self._ways.get(key)
        if self._general is not None and self._has_earned_its_own(key):
            way = None
        if way is None:
            with progress.compiling(f"nvFuser compiles {self._subject}"):
                results = self._run(None, key, args)
            for kernel in self._last.kernels or ():
                kernel.save()
            return results
        return self._run(way, key, args)

    def _run(self, way: Way | None, key: Any, args: Sequence[Any]) -> list[torch.Tensor]:
        while way is None or way.failure is None:
            try:
                if way is None:
                    way = self._new_way(key, args)
                self._last = way
                return way.run(args)
            except (torch.OutOfMemoryError, ThunderExtError):
                raise
            except Exception as error:
                failure = brief(error)
            way = self._ways[key] = self._next_way(way, key, args) or self._give_up(failure)
        self._last = way
        return way.run(args)

    def _has_earned_its_own(self, key: Any) -> bool:
        self._calls += 1
        if (count := self._general_calls.get(key)) is None:
            return False
        self._general_calls[key] = count + 1
        is_frequent = count >= max(_CALLS_TO_SPECIALIZE, _SHARE_TO_SPECIALIZE * self._calls)
        return is_frequent and (self.body.simulated or not torch.cuda.is_current_stream_capturing())

    def _new_way(self, key: Any, args: Sequence[Any]) -> Way:
        if len(self._ways) >= _MOST_WAYS:
            # Those with kernels of their own took longer to make.
            for oldest in [*(self._general_calls or self._ways)][: _MOST_WAYS // 2]:
                self._ways.pop(oldest, None)
                self._general_calls.pop(oldest, None)
        # Whoever asks for tuning wants the best for the first size at least.
        is_first_tuned = self._settings.tune and not self._ways
        wants_its_own = self._general_calls.pop(key, None) is not None or is_first_tuned
        way = None if wants_its_own else self._general_way(args, may_be_whole=True)
        if way is not None:
            self._general_calls[key] = 0
        way = self._ways[key] = way or self._own_way(args, in_place=bool(self._stores) and key[-1])
        return way

    def _next_way(self, failed: Way | None, key: Any, args: Sequence[Any]) -> Way | None:
        """After a failure: from a general kernel that is whole to one that is not, and on to this size's own."""
        if key not in self._general_calls or failed is None:
            return failed and failed.otherwise and failed.otherwise()
        with contextlib.suppress(RuntimeError):
            if any(kernel.is_whole for kernel in failed.kernels or ()):
                return self._general_way(args, may_be_whole=False)
            del self._general_calls[key]
            return self._own_way(args, in_place=False)
        return None

    def _general_way(self, args: Sequence[Any], *, may_be_whole: bool) -> Way | None:
        if self._general is None or sizes.current_binding() is None:
            return None
        plain = [*map(nvfuser.waited_for, args)]
        try:
            way = self._general.way(plain, self._is_aligned(args), may_be_whole=may_be_whole)
        except (RuntimeError, TypeError) as error:
            _log.debug("%s has no general kernel: %s", self._subject, brief(error))
            return None
        return way and self._confirmed(way, args, writes=False)

    def _own_way(self, args: Sequence[Any], in_place: bool) -> Way:
        plain, aligned = [*map(nvfuser.waited_for, args)], self._is_aligned(args)
        definition = define_in_place(self.body, plain, self._returned, self._stores) if in_place else None
        if definition is not None and (way := self._way(definition, plain, aligned, lambda: self._unfused)):
            return self._confirmed(way, args, writes=True)
        way = self._way(define(self.body, plain, aligned), plain, aligned, self._lines)
        way = way or self._way(define(self.body, plain), plain, aligned, self._lines)
        assert way is not None
        return self._confirmed(way, args, writes=False)

    def _is_aligned(self, args: Sequence[Any]) -> bool:
        return all(type(args[i]) in _PLAIN and args[i].data_ptr() % 16 == 0 for i in self._tensors)

    def _confirmed(self, way: Way, args: Sequence[Any], *, writes: bool) -> Way:
        """What takes the region's own arguments and does its writes, if `way` does not."""
        plain = [*map(nvfuser.waited_for, args)]
        waits = any(a is not b for a, b in zip(plain, args))

        def finished(way: Way | None, writes: bool = False) -> Way:
            assert way is not None
            run, otherwise = way.run if writes else self._finishing(way.run), way.otherwise
            return dataclasses.replace(
                way,
                run=(lambda values: run([*map(nvfuser.waited_for, values)])) if waits else run,
                otherwise=otherwise and (lambda: finished(otherwise(), writes)),
            )

        def automatic() -> Way:
            definition, fast_math = define(self.body, plain), self._settings.fast_math
            return finished(ways.Builder(definition, self.body, plain, fast_math=fast_math, aligned=False).untuned())

        def by_torch() -> Way:
            return finished(ways.simulated(as_written(self.body, plain), self.body))

        return confirmed(finished(way, writes), by_torch, automatic, args, [target for _, target in self._stores])

    def _way(
        self, definition: Definition, args: Sequence[Any], aligned: bool, unfused: Callable[[], Runner]
    ) -> Way | None:
        if self.body.simulated:
            return ways.simulated(definition, self.body)
        builder = ways.Builder(definition, self.body, args, fast_math=self._settings.fast_math, aligned=aligned)
        way = builder.untuned()
        return tuned(builder, args, way, unfused) if way is not None and self._settings.tune else way

    @functools.cached_property
    def _by_torch(self) -> Callable[..., Any]:
        return traces.unfused(self.body.lines, self.body.inputs, self.body.results)

    def _lines(self) -> Runner:
        if self._general is None:
            run = self._by_torch
        else:
            # Thunder's passes read the sizes that are bound.
            run = traces.unfused(self.body.lines, self.body.inputs, self.body.results)
        return lambda args: list(run(*args))

    @property
    def _unfused(self) -> Runner:
        return self._finishing(self._lines())

    @property
    def _subject(self) -> str:
        return f"the region that holds {', '.join(self.body.ops)}" if self.body.ops else "a region of built-in ops"

    def _can_write_in_place(self, args: Sequence[Any]) -> bool:
        """nvFuser writes a destination as if it were contiguous, and knows nothing of inputs that overlap."""
        for _, target in self._stores:
            destination = args[target]
            if not destination.is_contiguous() or destination.numel() == 0:
                return False
            storage = fakes.storage_id(destination)
            for other in (args[i] for i in self._tensors if i != target):
                if fakes.storage_id(other) == storage and Layout.of(other).may_overlap(Layout.of(destination)):
                    return False
        # The kernel is scheduled once, for the widest loads.
        return all(args[i].data_ptr() % 16 == 0 for i in self._tensors)

    def _finishing(self, run: Runner) -> Runner:
        """Follow `run`, which returns every result, with the writes."""
        if not self._stores and not self._must_differ:
            return run

        def finish(args: Sequence[Any]) -> list[torch.Tensor]:
            everything = [*args, *run(args)]
            for index, others in self._must_differ:
                if fakes.storage_id(everything[index]) in [fakes.storage_id(everything[i]) for i in others]:
                    everything[index] = everything[index].clone()
            results = everything[len(args) :]
            for source, target in self._stores:
                args[target].copy_(results[source])
            return results[: self._returned]

        return finish

    def _give_up(self, failure: str) -> Way:
        subject = self._subject
        if self._settings.strict:
            raise CompilationError(
                f"nvFuser failed to compile {subject}: {failure}. Have a checker decline the call, or turn the "
                "strict setting off to run the region unfused."
            )
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"nvFuser failed to compile {subject}, so it runs unfused: {failure}", FallbackWarning, 3)
        return Way(self._unfused, failure=f"nvFuser failed to compile its region: {failure}")


def region_of(line: BoundSymbol) -> Region | None:
    runner = nvfuser.runner_of(line) if line.sym.is_fusion else None
    return runner if isinstance(runner, Region) else None


def take_over(line: BoundSymbol) -> BoundSymbol:
    """A line of Thunder's nvFuser executor, run by a Region."""
    devices = [TensorSpec.of(proxy).device for proxy in proxies.tensors([*line.output, *line.args])]
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    simulated = nvfuser.is_simulated(line.sym.executor)
    body = Body(line.args, line.subsymbols, line.output, device, simulated, nvfuser.runner_of(line))
    region = Region(body, len(line.output), (), Settings.current())
    return nvfuser.region_line(line, region, line.args, line.output, line.subsymbols)


def in_parts(line: BoundSymbol) -> list[BoundSymbol]:
    """A long region as several, `nvFusion0_0` and so on. Any other line as it is."""
    # Under symbolic values a line may read the size of a tensor that only another part has.
    if (region := region_of(line)) is None or compilation.using_symbolic_values():
        return [line]
    # Thunder may have renamed values since a simulated region was made.
    body = dataclasses.replace(region.body, inputs=line.args, lines=line.subsymbols, results=line.output)
    parts = [Region(part, len(part.results), (), Settings.current()) for part in parts_of(body)]
    return [
        nvfuser.region_line(line, part, part.body.inputs, part.body.results, part.body.lines, suffix=f"_{number}")
        for number, part in enumerate(parts)
    ] or [line]


def with_stores(line: BoundSymbol, stores: Sequence[BoundSymbol], outputs: Sequence[Proxy]) -> BoundSymbol:
    """The region doing the `stores`, lines of the form (value, destination), and returning only `outputs`."""
    region = region_of(line)
    assert region is not None
    inputs = traces.unique([*line.args, *(store.args[1] for store in stores)])
    results = traces.unique([*outputs, *(store.args[0] for store in stores)])
    input_names, result_names = [p.name for p in inputs], [p.name for p in results]
    pairs = [(result_names.index(store.args[0].name), input_names.index(store.args[1].name)) for store in stores]
    body = dataclasses.replace(region.body, inputs=inputs, lines=line.subsymbols, results=results)
    merged = Region(body, len(outputs), pairs, Settings.current())
    return nvfuser.region_line(line, merged, inputs, outputs, [*line.subsymbols, *stores])
