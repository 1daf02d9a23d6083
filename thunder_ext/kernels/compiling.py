"""Compiled programs, shared by all regions whose programs are equal."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..config import cache_limit
from ..ir.definition import Runner
from ..ir.graph import MATRIX_PRODUCTS, RANDOM, TensorOrNumber
from ..ir.lanes import VECTOR
from ..ir.program import Program, TensorInput
from ..ops.layout import ALIGNMENT, Layout
from ..upstream import cubins, nvfuser, scheduling, spreading
from ..upstream.cubins import Cubin
from ..upstream.driver import Launch
from ..upstream.fakes import is_plain_tensor
from ..upstream.nvfuser_types import FusionDefinition
from . import repeating
from .repeating import Repeater
from .schedules import FEW_ELEMENTS, KINDS, Schedule, schedule_of

_IN_LANES = (("lanes", 1),)


@dataclass(frozen=True)
class Plan:
    """How to compile a program. With `knobs` it is one kernel; without, nvFuser splits and schedules it."""

    enable: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    knobs: tuple[tuple[str, int], ...] | None = None

    def in_lanes(self) -> Plan:
        return Plan(self.enable, (*self.disable, spreading.SLOW_OPTION), _IN_LANES)

    @property
    def is_in_lanes(self) -> bool:
        return self.knobs == _IN_LANES


class Kernel:
    """`run` launches it, and `sources` gives the CUDA text once it has run."""

    run: Runner
    sources: Callable[[], list[str]]
    program: Program
    fd: FusionDefinition
    is_whole = False
    # Whether the driver launches it, or is to.
    is_repeated = False
    # Once its results have been found right.
    is_confirmed = False
    # What compiling it has left in nvFuser's kernel database, if it was compiled with that.
    new_cubins: Sequence[Cubin] = ()

    def save(self) -> None:
        """Once it has run, and is what a region goes on with: keep it for later processes, if it can be."""


def _collecting(plan: Plan) -> contextlib.AbstractContextManager[list[Cubin]]:
    return cubins.collecting() if cubins.OPTION in plan.enable else contextlib.nullcontext([])


class Automatic(Kernel):
    def __init__(self, program: Program, plan: Plan, device: torch.device, keeps_inputs: bool) -> None:
        self.program, self.fd = program, program.fd
        if program.fingerprint is not None:
            with program.defined_again(automatic=True) as self.fd:
                pass
        self._device, self._plan, self._keeps_inputs = device, plan, keeps_inputs
        self._execute: Runner | None = None
        self._sources: list[str] = []

    def run(self, args: Sequence[TensorOrNumber]) -> list[torch.Tensor]:
        if self._execute is not None:
            return self._execute(args)
        launcher = functools.partial(nvfuser.launcher, self.fd, self._device.index, keeps_inputs=self._keeps_inputs)
        with _collecting(self._plan) as self.new_cubins:
            results = launcher(self._plan.enable, self._plan.disable)(args)
        self._sources = self.sources_for(args)
        self._execute = launcher([name for name in self._plan.enable if name != cubins.OPTION], self._plan.disable)
        return results

    def sources(self) -> list[str]:
        return self._sources

    def sources_for(self, args: Sequence[TensorOrNumber]) -> list[str]:
        return scheduling.executed_sources(self.fd, args, self._device.index)


class Whole(Kernel):
    """It is scheduled for `typical` arguments, by default `args`."""

    is_whole = True

    def __init__(
        self,
        program: Program,
        plan: Plan,
        args: Sequence[TensorOrNumber],
        typical: Sequence[TensorOrNumber] | None = None,
        kinds: Sequence[str] = KINDS,
    ) -> None:
        if not program.can_be_whole:
            raise ValueError("the definition needs nvFuser's automatic path")

        def build() -> None:
            with program.defined_again() as fd:
                if (schedule := _schedule(program, fd, typical or args, kinds)) is None:
                    raise RuntimeError("no scheduler takes the whole definition")
                if plan.knobs:
                    schedule.turn(dict(plan.knobs))
                self.run = scheduling.compile_scheduled(fd, args, schedule.parameters)
            self.sources = functools.cache(lambda: [scheduling.scheduled_source(fd, schedule.parameters)])

        self.program, self.fd = program, program.fd
        with _collecting(plan) as self.new_cubins:
            scheduling.with_options(plan.enable, plan.disable, build)
        if self.new_cubins:
            self.sources = functools.partial(list, [repeating.source_of(self.new_cubins[-1])])


class InLanes(Kernel):
    """It moves vectors where `args` are aligned for that."""

    is_whole = True

    def __init__(self, program: Program, plan: Plan, args: Sequence[TensorOrNumber]) -> None:
        if (lanes := program.lanes) is None:
            raise ValueError("the definition does not run in lanes")
        graph = program.graph
        aligned = [x for x, arg in zip(graph.inputs, args) if graph.reads(x) and _has_whole_vectors(arg)]
        tensors = [given for given in program.inputs if isinstance(given, TensorInput)]
        sizes = [*(Layout(x.spec.shape, x.strides).span for x in tensors), *(x.numel for x in graph.values())]
        has_few = max(sizes) < FEW_ELEMENTS and not program.has_open_sizes

        def build() -> Callable[[], str]:
            with program.defined_on_copies() as (fd, values):
                shared, *blocks = ([(values[x], dim) for x, dim in dims] for dims in (lanes.shared, *lanes.blocks))
                spreading.spread(
                    fd,
                    blocks,
                    shared,
                    threads=lanes.threads,
                    run=lanes.run,
                    vectors={values[x]: VECTOR for x in (*aligned, *graph.results) if x in lanes.vectors},
                )
                self.run, source = spreading.compile_spread(fd, args, has_few_elements=has_few)
            return source

        self.program, self.fd = program, program.fd
        with _collecting(plan) as self.new_cubins:
            source = scheduling.with_options(plan.enable, plan.disable, build)
        self.sources = functools.cache(lambda: [scheduling.with_options((), plan.disable, source)])
        if self.new_cubins:
            self.sources = functools.partial(list, [repeating.source_of(self.new_cubins[-1])])


def _has_whole_vectors(arg: TensorOrNumber) -> bool:
    if not is_plain_tensor(arg) or not arg.ndim or arg.stride(-1) != 1:
        return False
    outer = (stride for size, stride in zip(arg.shape[:-1], arg.stride()) if size > 1)
    return arg.data_ptr() % (VECTOR * arg.itemsize) == 0 and all(stride % VECTOR == 0 for stride in outer)


class _Repeated(Kernel):
    is_repeated = True

    def __init__(self, inner: Kernel, plan: Plan, key: dict[str, object] | None) -> None:
        def cubin_of(launch: Launch) -> Cubin | None:
            has_fast_math = "fast_math" in plan.enable
            return repeating.cubin_among(inner.new_cubins, inner.sources(), has_fast_math, launch) if key else None

        self.program, self.fd, self.sources, self._key = inner.program, inner.fd, inner.sources, key
        self.run = self._repeater = Repeater(inner.run, inner.sources, inner.program.written, cubin_of=cubin_of)

    def save(self) -> None:
        if self._key is not None and self.is_confirmed:
            self._repeater.save(self._key)


class _Stored(Kernel):
    is_confirmed = is_repeated = True

    def __init__(self, program: Program, run: Runner, sources: list[str]) -> None:
        self.program, self.fd, self.run, self.sources = program, program.fd, run, sources.copy


def can_be_repeated(program: Program, args: Sequence[TensorOrNumber]) -> bool:
    is_plain = bool(args) and all(is_plain_tensor(arg) and arg.is_cuda and arg.numel() for arg in args)
    return is_plain and not program.graph.uses(RANDOM | MATRIX_PRODUCTS)


def _can_be_saved(program: Program, args: Sequence[Any]) -> bool:
    sizes = (*(Layout.of(arg).span for arg in args), *(value.numel for value in program.graph.values()))
    # nvFuser leaves the sizes of some slices open. They are no larger than what they are cut from.
    is_small = all(size < cubins.MOST_ELEMENTS or size == float("inf") for size in sizes)
    return program.fingerprint is not None and is_small and cache_limit() > 0


def _schedule(
    program: Program, fd: FusionDefinition, args: Sequence[TensorOrNumber], kinds: Sequence[str] = KINDS
) -> Schedule | None:
    found = scheduling.heuristics(fd, args, kinds)
    return None if found is None else schedule_of(program, *found)


def whole_schedule(program: Program, args: Sequence[TensorOrNumber]) -> Schedule | None:
    """nvFuser's schedule for the program as one kernel, if it has one."""
    if not program.can_be_whole:
        return None
    try:
        with program.defined_again() as fd:
            return _schedule(program, fd, args)
    except RuntimeError:
        # The automatic path rewrites a definition before scheduling it, and so takes more.
        return None


def alignment_of(args: Sequence[TensorOrNumber]) -> tuple[int | None, ...]:
    return tuple(arg.data_ptr() % ALIGNMENT if is_plain_tensor(arg) else None for arg in args)


_compiled: weakref.WeakValueDictionary[Hashable, Kernel] = weakref.WeakValueDictionary()


def kernel_for(
    program: Program, plan: Plan, args: Sequence[TensorOrNumber], device: torch.device, keeps_inputs: bool
) -> Kernel:
    """It is only for arguments that are aligned as `args` are. With none, it is nvFuser's to launch."""
    key = (program.fingerprint or program, plan, device, keeps_inputs, alignment_of(args))
    if (kernel := _compiled.get(key)) is None:
        with torch.cuda.device(device):
            kernel = _compiled[key] = _new_kernel(program, plan, args, device, keeps_inputs)
        kernel.is_whole = plan.knobs is not None
    return kernel


def _new_kernel(
    program: Program, plan: Plan, args: Sequence[TensorOrNumber], device: torch.device, keeps_inputs: bool
) -> Kernel:
    repeats, key = can_be_repeated(program, args) and not keeps_inputs, None
    if repeats and _can_be_saved(program, args):
        facts = {"kernel": program.fingerprint, "plan": repr(plan), "alignment": alignment_of(args)}
        key = repeating.machine(device) | facts
        if (found := repeating.stored(key, len(args), device)) is not None:
            return _Stored(program, *found)
        plan = dataclasses.replace(plan, enable=(*plan.enable, cubins.OPTION))
    whole = InLanes if plan.is_in_lanes else Whole
    inner = Automatic(program, plan, device, keeps_inputs) if plan.knobs is None else whole(program, plan, args)
    return _Repeated(inner, plan, key) if repeats else inner
