"""The callable behind an `nvFusion` line."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from .. import progress
from ..config import Settings
from ..errors import CompilationError, FallbackWarning
from ..ir.definition import Body
from ..ir.graph import TensorOrNumber
from ..kernels import attempts, joining
from ..kernels.confirming import outcome
from ..kernels.finding import CAPTURED, Finder, Found, NoWay
from ..kernels.making import PLAIN, Maker
from ..kernels.ways import Way
from ..ops.layout import ALIGNMENT
from ..partition.splitting import parts_of
from ..reasons import Reason
from ..upstream import compilation, fakes, nvfuser, proxies, scheduling, simulating, sizes, traces
from ..upstream.nvfuser_types import FusionDefinition
from ..upstream.proxies import Proxy, TensorSpec
from ..upstream.steps import BoundSymbol

_NOT_RUN = Way(list)
_MOST_WAYS = 1024
# Another thread may be tuning, for minutes.
_PATIENCE_SECONDS = 20
_BUSY = Reason("another thread was compiling", "Nothing is lost. The next call compiles it.")
# A size gets kernels of its own once it has had so many calls, and such a share of them all.
_CALLS_TO_SPECIALIZE, _SHARE_TO_SPECIALIZE = 4096, 0.25


class Region:
    """Runs `body`, returns its first `returned` results, and writes each (result, input) of `stores`."""

    def __init__(self, body: Body, returned: int, stores: Sequence[tuple[int, int]], settings: Settings) -> None:
        self.body, self._stores, self.settings = body, stores, settings
        self._maker = Maker(body, returned, stores, settings)
        # In a function that is Thunder's own, its copies are inside the region.
        has_copies = any(traces.is_copy(leaf) for line in body.lines for leaf in traces.primitives(line))
        self.written = self._maker.tensors if has_copies else [target for _, target in stores]
        self._finder = Finder(self._maker, self.written, settings)
        self._ways: dict[Hashable, Way] = {}
        self._last = _NOT_RUN
        self._sizes_vary = compilation.using_symbolic_values()
        # The calls so far, and those of each layout that general kernels serve.
        self._calls = 0
        self._general_calls: dict[Hashable, int] = {}
        self._has_warned = False

    def __getattr__(self, name: str) -> object:
        """Thunder's tools read more of its own wrapper's attributes."""
        return getattr(object.__getattribute__(self, "body").stock, name)

    @property
    def failure(self) -> Reason | None:
        """Why the last call ran unfused."""
        return self._last.failure

    @property
    def doubt(self) -> str | None:
        """Why the last call's kernels have not been compared with the unfused ops."""
        return self._last.doubt

    @property
    def choice(self) -> str | None:
        """What tuning chose for the last call, or why a schedule was given up."""
        return self._last.choice

    @property
    def last_used(self) -> FusionDefinition | None:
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
        key: tuple[object, ...] = tuple(
            [(t.stride(), t.data_ptr() % ALIGNMENT if type(t) in PLAIN else type(t)) for t in tensors]
        )
        if self._sizes_vary:
            key = (key, *(tensor.shape for tensor in tensors))
        if self._maker.varies and (binding := sizes.current_binding()) is not None:
            key = (key, binding.values)
        if self._stores:
            key = (key, self._maker.can_write_in_place(args))
        way = self._ways.get(key)
        if self._maker.varies and self._has_earned_its_own(key, 1):
            way = None
        if way is None:
            joining.refuse("a region has its first call")
            with progress.compiling(f"nvFuser compiles {self._subject}"):
                found = self._first_call(key, args)
            self._last = way = found.way
            results = way.run(args) if found.results is None else found.results
            for kernel in way.kernels or ():
                kernel.save()
            return results
        self._last = way
        if (joiner := joining.current.joiner) is not None:
            joiner.bypassed.append(_Bypassed(self, key, way))
        return way.run(args)

    def _has_earned_its_own(self, key: Hashable, calls: int) -> bool:
        self._calls += calls
        if (count := self._general_calls.get(key)) is None:
            return False
        self._general_calls[key] = count + calls
        is_frequent = count >= max(_CALLS_TO_SPECIALIZE, _SHARE_TO_SPECIALIZE * self._calls)
        return is_frequent and (self.body.simulated or not torch.cuda.is_current_stream_capturing())

    def _first_call(self, key: tuple[object, ...], args: Sequence[TensorOrNumber]) -> Found:
        if not scheduling.options_lock.acquire(timeout=_PATIENCE_SECONDS):
            return Found(Way(self._maker.unfused, failure=_BUSY))
        try:
            self._make_room()
            # Whoever asks for tuning wants the best for the first size at least.
            wants_its_own = self._general_calls.pop(key, None) is not None or (self.settings.tune and not self._ways)
            in_place = bool(self._stores and key[-1])
            found = self._finder.find(args, self._maker.candidates(args, in_place=in_place, general=not wants_its_own))
        except attempts.Distrusted as distrusted:
            attempts.go_on_unfused(distrusted)
            found = Found(Way(self._maker.unfused, failure=distrusted.reason))
        except NoWay as failure:
            if self._fails_unfused(args):
                # The arguments are at fault, and get eager's error.
                return Found(Way(self._maker.unfused))
            found = Found(self._give_up(failure))
        finally:
            scheduling.options_lock.release()
        if found.way.doubt != CAPTURED:
            self._ways[key] = found.way
            if found.way.is_general:
                self._general_calls[key] = 0
        return found

    def _make_room(self) -> None:
        if len(self._ways) >= _MOST_WAYS:
            # Those with kernels of their own took longer to make.
            for oldest in [*(self._general_calls or self._ways)][: _MOST_WAYS // 2]:
                self._ways.pop(oldest, None)
                self._general_calls.pop(oldest, None)

    def _fails_unfused(self, args: Sequence[TensorOrNumber]) -> bool:
        if self.body.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        try:
            with fakes.keeping_random_state(self.body.device):
                outcome(self._maker.unfused, args, self.written)
        except Exception:
            return True
        return False

    @property
    def _subject(self) -> str:
        return f"the region that holds {', '.join(self.body.ops)}" if self.body.ops else "a region of built-in ops"

    def _give_up(self, failure: NoWay) -> Way:
        what = "gave other results than torch for" if failure.is_wrong else "failed to compile"
        where = next(filter(None, map(traces.location, self.body.lines)), None)
        subject = f"{self._subject} at {where}" if where else self._subject
        if self.settings.strict:
            raise CompilationError(
                f"nvFuser {what} {subject}: {failure}. Have a checker decline the call, or turn the strict setting "
                "off to run the region unfused."
            ) from None
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"nvFuser {what} {subject}, so it runs unfused: {failure}", FallbackWarning, 3)
        remedy = "Have a checker decline such calls. Compile with the strict setting to get the error itself."
        return Way(self._maker.unfused, failure=Reason(f"nvFuser {what} its region: {failure}", remedy))


@dataclasses.dataclass(frozen=True)
class _Bypassed:
    """A region in a trace's list of launches. That needs the way's kernels to stay loaded."""

    region: Region
    key: Hashable
    way: Way

    def note_call(self) -> None:
        self.region._last = self.way

    def outgrows_it(self, calls: int) -> bool:
        return self.region._has_earned_its_own(self.key, calls) or self.region._ways.get(self.key) is not self.way


def region_of(line: BoundSymbol) -> Region | None:
    runner = nvfuser.runner_of(line) if line.sym.is_fusion else None
    return runner if isinstance(runner, Region) else None


def take_over(line: BoundSymbol) -> BoundSymbol:
    """A line of Thunder's nvFuser executor, run by a Region."""
    devices = [TensorSpec.of(proxy).device for proxy in proxies.tensors([*line.output, *line.args])]
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    simulated = simulating.is_simulated(line.sym.executor)
    body = Body(line.args, line.subsymbols, line.output, device, simulated, nvfuser.runner_of(line))
    region = Region(body, len(line.output), (), Settings.current())
    return nvfuser.region_line(line, region, line.args, line.output, line.subsymbols)


def without_echoes(line: BoundSymbol) -> list[BoundSymbol]:
    """Where Thunder drops a pair of casts, a region returns its input under the same name. A write would miss it."""
    if region_of(line) is None:
        return [line]
    given = {proxy.name for proxy in line.flat_proxy_args}
    outputs = [proxy for proxy in line.output if proxy.name not in given]
    if len(outputs) == len(line.output):
        return [line]
    return [with_stores(line, (), outputs)] if outputs else []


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


def with_lines(line: BoundSymbol, lines: Sequence[BoundSymbol], outputs: Sequence[Proxy]) -> BoundSymbol:
    """A region that writes nothing, with only some of its lines."""
    region = region_of(line)
    assert region is not None
    made = {proxy.name for own in lines for proxy in own.flat_proxy_outs}
    inputs = traces.unique([proxy for own in lines for proxy in own.flat_proxy_args if proxy.name not in made])
    body = dataclasses.replace(region.body, inputs=inputs, lines=lines, results=outputs)
    return nvfuser.region_line(line, Region(body, len(outputs), (), region.settings), inputs, outputs, lines)
