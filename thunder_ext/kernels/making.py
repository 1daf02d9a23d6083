"""Making the ways in which one region runs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..config import Settings
from ..ir import in_lanes
from ..ir.definition import Body, Definition, Runner, as_written, define_in_place
from ..ir.graph import TensorOrNumber
from ..ir.staging import define, define_for_any_size
from ..ops.layout import Layout
from ..upstream import fakes, nvfuser, proxies, sizes, traces
from ..upstream.proxies import TensorProxy
from . import ways
from .general import General
from .tuning import tuned
from .ways import Way

SEPARATED = "nvFuser's own schedule in stages, since it fails on the whole"
AUTOMATIC = "nvFuser's own schedule, since a faster one failed or gave other results"
PLAIN = (torch.Tensor, torch.nn.Parameter)


def _in_lanes_and_in_place(
    body: Body, args: Sequence[TensorOrNumber], returned: int, stores: Sequence[tuple[int, int]]
) -> Definition | None:
    """Only for a region that would run in lanes without its writes too."""
    found = in_lanes.in_place(body, args, returned, stores)
    return found if found and define(body, args).uses_lanes else None


class Maker:
    """Each way runs `body`, returns its first `returned` results, and writes each (result, input) of `stores`."""

    def __init__(self, body: Body, returned: int, stores: Sequence[tuple[int, int]], settings: Settings) -> None:
        self.body, self._returned, self._stores, self._settings = body, returned, stores, settings
        self._without_lanes = dataclasses.replace(body, may_use_lanes=False)
        # Their positions among the arguments.
        self.tensors = [i for i, proxy in enumerate(body.inputs) if isinstance(proxy, TensorProxy)]
        self.varies = proxies.varies([[(line.flat_args, line.flat_outs) for line in body.lines], [*body.inputs]])
        self._general = General(body, settings.fast_math) if self.varies else None
        everything = [*body.inputs, *body.results]
        written = [proxies.is_written(proxy) for proxy in everything]
        # nvFuser may return a view where eager makes a copy. That shows once either side is written in place.
        self._must_differ = [
            (index, others)
            for index in range(len(body.inputs), len(everything))
            if (others := [i for i in (*self.tensors, *range(len(body.inputs), index)) if written[i] or written[index]])
        ]

    def candidates(
        self, args: Sequence[TensorOrNumber], *, in_place: bool, general: bool
    ) -> list[Callable[[], Way | None]]:
        """What to try, from the best on. Each gives None if it does not apply."""
        plain = [*map(nvfuser.waited_for, args)]
        makers: list[Callable[[Sequence[TensorOrNumber]], Way | None]] = []
        if general:
            makers += [self.general_way, functools.partial(self.general_way, may_be_whole=False)]
        makers.append(functools.partial(self.own_way, in_place=in_place))
        if not self.body.simulated:
            makers += [self._automatic_way, self._second_way, self._separated_way, self._plain_way]
        return [functools.partial(self._waiting, make, plain, args) for make in makers]

    @staticmethod
    def _waiting(
        make: Callable[[Sequence[TensorOrNumber]], Way | None],
        plain: Sequence[TensorOrNumber],
        args: Sequence[TensorOrNumber],
    ) -> Way | None:
        """A collective's result has to be waited for."""
        if (way := make(plain)) is None or all(a is b for a, b in zip(plain, args)):
            return way
        run = way.run
        return dataclasses.replace(way, run=lambda values: run([*map(nvfuser.waited_for, values)]))

    def general_way(self, args: Sequence[TensorOrNumber], *, may_be_whole: bool = True) -> Way | None:
        if self._general is None or sizes.current_binding() is None:
            return None
        return self._finished(self._general.way(args, self._is_aligned(args), may_be_whole=may_be_whole))

    def own_way(self, args: Sequence[TensorOrNumber], in_place: bool) -> Way | None:
        aligned = self._is_aligned(args)
        for writing in (_in_lanes_and_in_place, define_in_place) if in_place else ():
            definition = writing(self.body, args, self._returned, self._stores)
            if definition is not None and (way := self._way(definition, args, aligned, lambda: self.unfused)):
                return way
        way = self._way(define(self.body, args, aligned), args, aligned, self._lines)
        return self._finished(way or self._way(define(self.body, args), args, aligned, self._lines))

    def _automatic_way(self, args: Sequence[TensorOrNumber]) -> Way | None:
        return self._finished(self._cautious(define(self._without_lanes, args), args).untuned(), AUTOMATIC)

    def _second_way(self, args: Sequence[TensorOrNumber]) -> Way | None:
        return self._finished(self._cautious(define(self._without_lanes, args), args).second_try())

    def _separated_way(self, args: Sequence[TensorOrNumber]) -> Way | None:
        """nvFuser fails on some mixtures of joins, slices and reductions, and takes each alone."""
        if len((definition := define_for_any_size(self._without_lanes, args)).stages) < 2:
            return None
        return self._finished(self._cautious(definition, args).untuned(), SEPARATED)

    def _plain_way(self, args: Sequence[TensorOrNumber]) -> Way | None:
        return self._finished(self._cautious(as_written(self.body, args), args).untuned(), AUTOMATIC)

    def _cautious(self, definition: Definition, args: Sequence[TensorOrNumber]) -> ways.Builder:
        """It leaves every choice to nvFuser."""
        return ways.Builder(definition, self.body, args, fast_math=self._settings.fast_math, aligned=False)

    def _finished(self, way: Way | None, choice: str | None = None) -> Way | None:
        return way and dataclasses.replace(way, run=self.finishing(way.run), choice=choice or way.choice)

    def _is_aligned(self, args: Sequence[Any]) -> bool:
        return all(type(args[i]) in PLAIN and args[i].data_ptr() % 16 == 0 for i in self.tensors)

    def _way(
        self, definition: Definition, args: Sequence[TensorOrNumber], aligned: bool, unfused: Callable[[], Runner]
    ) -> Way | None:
        if not definition.stages:
            return ways.without_kernels(definition, self.body)
        if self.body.simulated:
            return ways.simulated(definition, self.body)
        builder = ways.Builder(definition, self.body, args, fast_math=self._settings.fast_math, aligned=aligned)
        way = builder.untuned()
        if way is None or not self._settings.tune:
            return way
        return tuned(builder, args, way, None if self._settings.must_fuse else unfused)

    @functools.cached_property
    def _by_torch(self) -> Callable[..., Sequence[torch.Tensor]]:
        return traces.unfused(self.body.lines, self.body.inputs, self.body.results)

    def _lines(self) -> Runner:
        if self._general is None:
            run = self._by_torch
        else:
            # Thunder's passes read the sizes that are bound.
            run = traces.unfused(self.body.lines, self.body.inputs, self.body.results)
        return lambda args: list(run(*args))

    @property
    def unfused(self) -> Runner:
        return self.finishing(self._lines())

    def can_write_in_place(self, args: Sequence[Any]) -> bool:
        """nvFuser writes a destination as if it were contiguous, and knows nothing of inputs that overlap."""
        for _, target in self._stores:
            destination = args[target]
            if not destination.is_contiguous() or destination.numel() == 0:
                return False
            storage = fakes.storage_id(destination)
            for other in (args[i] for i in self.tensors if i != target):
                if fakes.storage_id(other) == storage and Layout.of(other).may_overlap(Layout.of(destination)):
                    return False
        # The kernel is scheduled once, for the widest loads.
        return all(args[i].data_ptr() % 16 == 0 for i in self.tensors)

    def finishing(self, run: Runner) -> Runner:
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
