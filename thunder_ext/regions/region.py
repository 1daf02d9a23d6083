"""The callable behind an `nvFusion` line."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import CompilationError, FallbackWarning, ThunderExtError, brief
from ..ops.layout import Layout
from ..upstream import compilation, fakes, nvfuser, proxies, steps, traces
from ..upstream.proxies import Proxy, TensorProxy, TensorSpec
from ..upstream.steps import BoundSymbol
from .definition import Body, define, define_in_place

Runner = Callable[[Sequence[Any]], list[torch.Tensor]]


def is_strict() -> bool:
    """While compiling: whether a failure of nvFuser is to be an error."""
    option = compilation.option("thunder_ext_strict", "Raise when nvFuser fails on a region; do not run it unfused.")
    if option is not None:
        return bool(option)
    asked = any(getattr(executor, "strict", False) for executor in compilation.executors())
    return asked or os.environ.get("THUNDER_EXT_STRICT", "0") not in ("", "0")


class Region:
    """Runs `body`, returns its first `returned` results, and writes each (result, input) of `stores`."""

    def __init__(self, body: Body, returned: int, stores: Sequence[tuple[int, int]], strict: bool) -> None:
        self.body, self._returned, self._stores, self._strict = body, returned, stores, strict
        # Why the last call ran unfused.
        self.failure: str | None = None
        # The definition of the last call, under the name that Thunder's tools read.
        self.last_used: Any = None
        self._ways: dict[Any, tuple[Runner, Any, str | None]] = {}
        self._tensors = [i for i, proxy in enumerate(body.inputs) if isinstance(proxy, TensorProxy)]
        self._sizes_vary = compilation.using_symbolic_values()
        self._unfused: Runner | None = None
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

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        if self.body.stock.store_inputs:
            self.body.stock.last_inputs = args
        key: Any = tuple([(type(args[i]), args[i].stride()) for i in self._tensors])
        if self._sizes_vary:
            key = (key, *(args[i].shape for i in self._tensors))
        if self._stores:
            key = (key, self._can_write_in_place(args))
        if key not in self._ways or self._ways[key][2] is None:
            try:
                run, self.last_used, self.failure = self._ways.get(key) or self._build(key, args)
                return run(args)
            except (torch.OutOfMemoryError, ThunderExtError):
                raise
            except Exception as error:
                failure = brief(error)
            self._give_up(key, failure)
        run, self.last_used, self.failure = self._ways[key]
        return run(args)

    def _build(self, key: Any, args: Sequence[Any]) -> tuple[Runner, Any, None]:
        plain = [*map(nvfuser.waited_for, args)]
        in_place = self._stores and key[-1] and define_in_place(self.body, plain, self._returned, self._stores)
        definition = in_place or define(self.body, plain)
        run = definition.run if in_place else self._finishing(definition.run)
        waits = any(a is not b for a, b in zip(plain, args))
        way = (lambda values: run([*map(nvfuser.waited_for, values)])) if waits else run
        self._ways[key] = way, definition.fd, None
        return way, definition.fd, None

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

    def _give_up(self, key: Any, failure: str) -> None:
        ops = [step.description for line in self.body.lines if (step := steps.step_of(line)) is not None]
        subject = f"the region that holds {', '.join(dict.fromkeys(ops))}" if ops else "a region of built-in ops"
        if self._strict:
            raise CompilationError(
                f"nvFuser failed to compile {subject}: {failure}. Have a checker decline the call, or turn the "
                "strict setting off to run the region unfused."
            )
        if self._unfused is None:
            lines = traces.unfused(self.body.lines, self.body.inputs, self.body.results)
            self._unfused = self._finishing(lambda args: list(lines(*args)))
            warnings.warn(f"nvFuser failed to compile {subject}, so it runs unfused: {failure}", FallbackWarning, 3)
        self._ways[key] = self._unfused, None, f"nvFuser failed to compile its region: {failure}"


def region_of(line: BoundSymbol) -> Region | None:
    runner = nvfuser.runner_of(line) if line.sym.is_fusion else None
    return runner if isinstance(runner, Region) else None


def take_over(line: BoundSymbol) -> BoundSymbol:
    """A line of Thunder's nvFuser executor, run by a Region."""
    devices = [TensorSpec.of(proxy).device for proxy in proxies.tensors([*line.output, *line.args])]
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    simulated = nvfuser.is_simulated(line.sym.executor)
    body = Body(line.args, line.subsymbols, line.output, device, simulated, nvfuser.runner_of(line))
    region = Region(body, len(line.output), (), is_strict())
    return nvfuser.region_line(line, region, line.args, line.output, line.subsymbols)


def with_stores(line: BoundSymbol, stores: Sequence[BoundSymbol], outputs: Sequence[Proxy]) -> BoundSymbol:
    """The region doing the `stores`, lines of the form (value, destination), and returning only `outputs`."""
    region = region_of(line)
    assert region is not None
    inputs = traces.unique([*line.args, *(store.args[1] for store in stores)])
    results = traces.unique([*outputs, *(store.args[0] for store in stores)])
    input_names, result_names = [p.name for p in inputs], [p.name for p in results]
    pairs = [(result_names.index(store.args[0].name), input_names.index(store.args[1].name)) for store in stores]
    body = dataclasses.replace(region.body, inputs=inputs, lines=line.subsymbols, results=results)
    merged = Region(body, len(outputs), pairs, is_strict())
    return nvfuser.region_line(line, merged, inputs, outputs, [*line.subsymbols, *stores])
