"""The callable behind an `nvFusion` line."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from .. import progress
from ..config import Settings
from ..errors import CompilationError, FallbackWarning, ThunderExtError, brief
from ..upstream import compilation, nvfuser, proxies, sizes, traces
from ..upstream.proxies import Proxy, TensorSpec
from ..upstream.relaunching import ALIGNMENT
from ..upstream.steps import BoundSymbol
from .cutting import parts_of
from .definition import Body
from .making import PLAIN, SEPARATED, Maker
from .ways import Way

_NOT_RUN = Way(list)
_MOST_WAYS = 1024
# A size gets kernels of its own once it has had so many calls, and such a share of them all.
_CALLS_TO_SPECIALIZE, _SHARE_TO_SPECIALIZE = 4096, 0.25


class Region:
    """Runs `body`, returns its first `returned` results, and writes each (result, input) of `stores`."""

    def __init__(self, body: Body, returned: int, stores: Sequence[tuple[int, int]], settings: Settings) -> None:
        self.body, self._stores, self._settings = body, stores, settings
        self._maker = Maker(body, returned, stores, settings)
        self._ways: dict[Any, Way] = {}
        self._last = _NOT_RUN
        self._sizes_vary = compilation.using_symbolic_values()
        # The calls so far, and those of each layout that general kernels serve.
        self._calls = 0
        self._general_calls: dict[Any, int] = {}
        self._has_warned = False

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
        tensors = [args[i] for i in self._maker.tensors]
        # A kernel is for one alignment. A tensor subclass may have no memory of its own.
        key: Any = tuple([(t.stride(), t.data_ptr() % ALIGNMENT if type(t) in PLAIN else type(t)) for t in tensors])
        if self._sizes_vary:
            key = (key, *(tensor.shape for tensor in tensors))
        if self._maker.varies and (binding := sizes.current_binding()) is not None:
            key = (key, binding.values)
        if self._stores:
            key = (key, self._maker.can_write_in_place(args))
        way = self._ways.get(key)
        if self._maker.varies and self._has_earned_its_own(key):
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
        way = None if wants_its_own else self._maker.general_way(args, may_be_whole=True)
        if way is not None:
            self._general_calls[key] = 0
        way = self._ways[key] = way or self._maker.own_way(args, in_place=bool(self._stores) and key[-1])
        return way

    def _next_way(self, failed: Way | None, key: Any, args: Sequence[Any]) -> Way | None:
        """After a failure: from a general kernel that is whole to one that is not, and on to this size's own."""
        if failed is None or self.body.simulated:
            return None
        with contextlib.suppress(RuntimeError):
            if key in self._general_calls:
                if any(kernel.is_whole for kernel in failed.kernels or ()):
                    return self._maker.general_way(args, may_be_whole=False)
                del self._general_calls[key]
                return self._maker.own_way(args, in_place=False)
            if failed.otherwise is not None:
                return failed.otherwise()
            # One that writes may have done so.
            return None if failed.choice == SEPARATED or self._stores else self._maker.separated_way(args)
        return None

    @property
    def _subject(self) -> str:
        return f"the region that holds {', '.join(self.body.ops)}" if self.body.ops else "a region of built-in ops"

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
        return Way(self._maker.unfused, failure=f"nvFuser failed to compile its region: {failure}")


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
