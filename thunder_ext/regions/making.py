"""Making the ways in which one region runs."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..config import Settings
from ..errors import brief
from ..ops.layout import Layout
from ..upstream import fakes, nvfuser, proxies, sizes, traces
from ..upstream.proxies import TensorProxy
from . import ways
from .confirming import confirmed
from .definition import Body, Definition, Runner, as_written, define, define_for_any_size, define_in_place
from .general import General
from .tuning import tuned
from .ways import Way

_log = logging.getLogger("thunder_ext.launch")

SEPARATED = "nvFuser's own schedule in stages, since it fails on the whole"
PLAIN = (torch.Tensor, torch.nn.Parameter)


class Maker:
    """Each way runs `body`, returns its first `returned` results, and writes each (result, input) of `stores`."""

    def __init__(self, body: Body, returned: int, stores: Sequence[tuple[int, int]], settings: Settings) -> None:
        self.body, self._returned, self._stores, self._settings = body, returned, stores, settings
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

    def general_way(self, args: Sequence[Any], *, may_be_whole: bool) -> Way | None:
        if self._general is None or sizes.current_binding() is None:
            return None
        plain = [*map(nvfuser.waited_for, args)]
        try:
            way = self._general.way(plain, self._is_aligned(args), may_be_whole=may_be_whole)
        except (RuntimeError, TypeError) as error:
            _log.debug("A region has no general kernel: %s", brief(error))
            return None
        return way and self._confirmed(way, args, writes=False)

    def own_way(self, args: Sequence[Any], in_place: bool) -> Way:
        plain, aligned = [*map(nvfuser.waited_for, args)], self._is_aligned(args)
        definition = define_in_place(self.body, plain, self._returned, self._stores) if in_place else None
        if definition is not None and (way := self._way(definition, plain, aligned, lambda: self.unfused)):
            return self._confirmed(way, args, writes=True)
        way = self._way(define(self.body, plain, aligned), plain, aligned, self._lines)
        way = way or self._way(define(self.body, plain), plain, aligned, self._lines)
        assert way is not None
        return self._confirmed(way, args, writes=False)

    def separated_way(self, args: Sequence[Any]) -> Way | None:
        """The last resort. nvFuser fails on some mixtures of joins, slices and reductions, and takes each alone."""
        plain = [*map(nvfuser.waited_for, args)]
        if len((definition := define_for_any_size(self.body, plain)).stages) < 2:
            return None
        builder = ways.Builder(definition, self.body, plain, fast_math=self._settings.fast_math, aligned=False)
        way = builder.build([*map(builder.stock_plan, builder.programs)])
        return self._confirmed(dataclasses.replace(way, choice=SEPARATED), args, writes=False)

    def _is_aligned(self, args: Sequence[Any]) -> bool:
        return all(type(args[i]) in PLAIN and args[i].data_ptr() % 16 == 0 for i in self.tensors)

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
    def unfused(self) -> Runner:
        return self._finishing(self._lines())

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
