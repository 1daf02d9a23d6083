"""The callable behind an `nvFusion` line."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..config import Settings
from ..errors import CompilationError, FallbackWarning, ThunderExtError, brief
from ..ops.layout import Layout
from ..upstream import compilation, fakes, nvfuser, proxies, traces
from ..upstream.proxies import Proxy, TensorProxy, TensorSpec
from ..upstream.steps import BoundSymbol
from . import ways
from .confirming import confirmed
from .cutting import parts_of
from .definition import Body, Definition, Runner, define, define_in_place
from .tuning import tuned
from .ways import Way

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NOT_RUN = Way(list)


class Region:
    """Runs `body`, returns its first `returned` results, and writes each (result, input) of `stores`."""

    def __init__(self, body: Body, returned: int, stores: Sequence[tuple[int, int]], settings: Settings) -> None:
        self.body, self._returned, self._stores, self._settings = body, returned, stores, settings
        self._ways: dict[Any, Way] = {}
        self._last = _NOT_RUN
        self._tensors = [i for i, proxy in enumerate(body.inputs) if isinstance(proxy, TensorProxy)]
        self._sizes_vary = compilation.using_symbolic_values()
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
        # A kernel that is scheduled whole is for one alignment. A tensor subclass may have no memory of its own.
        key: Any = tuple([(t.stride(), t.data_ptr() % 16 if type(t) in _PLAIN else type(t)) for t in tensors])
        if self._sizes_vary:
            key = (key, *(tensor.shape for tensor in tensors))
        if self._stores:
            key = (key, self._can_write_in_place(args))
        way = self._ways.get(key)
        while way is None or way.failure is None:
            try:
                if way is None:
                    way = self._ways[key] = self._build(args, in_place=bool(self._stores) and key[-1])
                self._last = way
                return way.run(args)
            except (torch.OutOfMemoryError, ThunderExtError):
                raise
            except Exception as error:
                failure = brief(error)
            way = self._ways[key] = (way and way.otherwise and way.otherwise()) or self._give_up(failure)
        self._last = way
        return way.run(args)

    def _build(self, args: Sequence[Any], in_place: bool) -> Way:
        plain = [*map(nvfuser.waited_for, args)]
        waits = any(a is not b for a, b in zip(plain, args))

        def finished(way: Way, writes: bool) -> Way:
            run, otherwise = way.run if writes else self._finishing(way.run), way.otherwise
            return dataclasses.replace(
                way,
                run=(lambda values: run([*map(nvfuser.waited_for, values)])) if waits else run,
                otherwise=otherwise and (lambda: finished(otherwise(), writes)),
            )

        def automatic() -> Way:
            fast_math = self._settings.fast_math
            way = ways.Builder(define(self.body, plain), self.body, plain, fast_math=fast_math, aligned=False).untuned()
            assert way is not None
            return finished(way, writes=False)

        written = [target for _, target in self._stores]
        aligned = all(type(args[i]) in _PLAIN and args[i].data_ptr() % 16 == 0 for i in self._tensors)
        definition = define_in_place(self.body, plain, self._returned, self._stores) if in_place else None
        if definition is not None and (way := self._way(definition, plain, aligned, lambda: self._unfused)):
            return confirmed(finished(way, writes=True), automatic, args, written)
        way = self._way(define(self.body, plain, aligned), plain, aligned, lambda: self._lines)
        way = way or self._way(define(self.body, plain), plain, aligned, lambda: self._lines)
        assert way is not None
        return confirmed(finished(way, writes=False), automatic, args, written)

    def _way(
        self, definition: Definition, args: Sequence[Any], aligned: bool, unfused: Callable[[], Runner]
    ) -> Way | None:
        if self.body.simulated:
            return ways.simulated(definition, self.body)
        builder = ways.Builder(definition, self.body, args, fast_math=self._settings.fast_math, aligned=aligned)
        way = builder.untuned()
        return tuned(builder, args, way, unfused) if way is not None and self._settings.tune else way

    @functools.cached_property
    def _lines(self) -> Runner:
        run = traces.unfused(self.body.lines, self.body.inputs, self.body.results)
        return lambda args: list(run(*args))

    @property
    def _unfused(self) -> Runner:
        return self._finishing(self._lines)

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
        subject = f"the region that holds {', '.join(self.body.ops)}" if self.body.ops else "a region of built-in ops"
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
