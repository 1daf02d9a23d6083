"""Compiling a program, once for all the regions that are equal."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..lowering.graph import MATRIX_PRODUCTS, RANDOM
from ..upstream import nvfuser, scheduling
from ..upstream.fakes import is_plain_tensor
from ..upstream.relaunching import Relauncher
from .definition import Runner
from .program import Program
from .schedules import KINDS, Schedule, schedule_of

# Learning a launch takes memory for one more set of outputs. Beyond this the kernel outlasts nvFuser's own launch.
_RELAUNCHED_BYTES = 2**28


@dataclass(frozen=True)
class Plan:
    """How to compile a program. With `knobs` it is one kernel; without, nvFuser splits and schedules it."""

    enable: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    knobs: tuple[tuple[str, int], ...] | None = None


class Kernel:
    """`run` launches it, and `sources` gives the CUDA text once it has run."""

    run: Runner
    sources: Callable[[], list[str]]
    program: Program
    fd: Any
    # Until its results have once agreed with those of nvFuser's automatic path.
    needs_confirming = False


class _Automatic(Kernel):
    def __init__(self, program: Program, plan: Plan, device: torch.device, keeps_inputs: bool) -> None:
        self.program, self.fd = program, program.fd
        if program.fingerprint is not None:
            with program.defined_again() as self.fd:
                pass
        self._device, self._options = device, (plan.enable, plan.disable, keeps_inputs)
        self._execute = nvfuser.launcher(self.fd, device.index, *self._options)
        self._sources: list[str] | None = None

    def run(self, args: Sequence[Any]) -> list[torch.Tensor]:
        results = self._execute(args)
        if self._sources is None:
            self._sources = scheduling.executed_sources(self.fd, args, self._device.index)
            self._execute = nvfuser.launcher(self.fd, self._device.index, *self._options)
        return results

    def sources(self) -> list[str]:
        return self._sources or []


class _Whole(Kernel):
    def __init__(self, program: Program, plan: Plan, args: Sequence[Any], device: torch.device) -> None:
        if not program.can_be_whole:
            raise ValueError("the definition needs nvFuser's automatic path")

        def build() -> None:
            with program.defined_again() as fd:
                if (schedule := _schedule(program, fd, args)) is None:
                    raise RuntimeError("no scheduler takes the whole definition")
                if plan.knobs:
                    schedule.turn(dict(plan.knobs))
                self.run = scheduling.compile_scheduled(fd, args, schedule.parameters)
            self.sources = sources = functools.cache(lambda: [scheduling.scheduled_source(fd, schedule.parameters)])
            if _is_worth_relaunching(program, args):
                self.run = Relauncher(self.run, lambda: sources()[0], program.written, device.index)

        self.program, self.fd = program, program.fd
        self.needs_confirming = program.is_large and not program.graph.uses(RANDOM)
        scheduling.with_options(plan.enable, plan.disable, build)


def _is_worth_relaunching(program: Program, args: Sequence[Any]) -> bool:
    if program.graph.uses(RANDOM | MATRIX_PRODUCTS) or not all(is_plain_tensor(arg) and arg.is_cuda for arg in args):
        return False
    return sum(v.numel * v.dtype.itemsize for v in program.graph.outputs if v.dtype) <= _RELAUNCHED_BYTES


def _schedule(program: Program, fd: Any, args: Sequence[Any]) -> Schedule | None:
    found = scheduling.heuristics(fd, args, KINDS)
    return None if found is None else schedule_of(program, *found)


def whole_schedule(program: Program, args: Sequence[Any]) -> Schedule | None:
    """nvFuser's schedule for the program as one kernel, if it has one."""
    if not program.can_be_whole:
        return None
    try:
        with program.defined_again() as fd:
            return _schedule(program, fd, args)
    except RuntimeError:
        # The automatic path rewrites a definition before scheduling it, and so takes more.
        return None


_compiled: weakref.WeakValueDictionary[Any, Kernel] = weakref.WeakValueDictionary()


def kernel_for(program: Program, plan: Plan, args: Sequence[Any], device: torch.device, keeps_inputs: bool) -> Kernel:
    """A whole kernel is only for arguments that are aligned as `args` are."""
    alignment = None if plan.knobs is None else [a.data_ptr() % 16 for a in args if isinstance(a, torch.Tensor)]
    key = (program.fingerprint or program, plan, device, keeps_inputs, repr(alignment))
    if (kernel := _compiled.get(key)) is None:
        with torch.cuda.device(device):
            kernel = (
                _Automatic(program, plan, device, keeps_inputs)
                if plan.knobs is None
                else _Whole(program, plan, args, device)
            )
        _compiled[key] = kernel
    return kernel
