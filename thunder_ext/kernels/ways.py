"""From a definition to something that runs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import cache
from ..ir.definition import Body, Definition, Runner
from ..ir.evaluate import evaluate
from ..ir.graph import MATRIX_PRODUCTS, MOST_CHAINS, RANDOM, TensorOrNumber
from ..ir.program import Program
from ..reasons import Reason
from ..upstream import capturing
from ..upstream.nvfuser_types import FusionDefinition
from .compiling import Kernel, Plan, alignment_of, kernel_for, whole_schedule
from .repeating import Repeater, machine


@dataclass(frozen=True)
class Way:
    """How a region runs for one layout of its inputs."""

    run: Runner
    fd: FusionDefinition | None = None
    # None unless nvFuser runs it on a GPU.
    kernels: Sequence[Kernel] | None = None
    # Why it runs unfused.
    failure: Reason | None = None
    # What tuning chose, or why a schedule was given up.
    choice: str | None = None
    # Why it has not been compared with the unfused ops.
    doubt: str | None = None
    # Whether its kernels are for any size.
    is_general: bool = False


def by_torch(definition: Definition, body: Body) -> Runner:
    runs = [functools.partial(evaluate, stage.program.graph, device=body.device) for stage in definition.stages]
    return definition.runner(runs, len(body.inputs))


def without_kernels(definition: Definition, body: Body) -> Way:
    """For a region whose results are all views of its arguments."""
    return Way(by_torch(definition, body), None, None if body.simulated else [])


def simulated(definition: Definition, body: Body) -> Way | None:
    """None where a GPU would be refused too."""
    if any(x.graph.writes and not (x.can_be_whole or x.lanes) for x in (stage.program for stage in definition.stages)):
        return None
    return Way(by_torch(definition, body), definition.fd)


class Builder:
    """Compiles one definition, for arguments like `args`, by any plans."""

    def __init__(
        self, definition: Definition, body: Body, args: Sequence[TensorOrNumber], *, fast_math: bool, aligned: bool
    ) -> None:
        self.definition, self.body, self.fast_math = definition, body, fast_math
        self.programs = [stage.program for stage in definition.stages]
        if any(program.graph.chains > MOST_CHAINS and not program.lanes for program in self.programs):
            raise RuntimeError("it would take too long, since so many steps build on its reductions")
        self.examples = definition.examples(args, body.device)
        self.written = definition.written
        self._aligned = aligned
        if not aligned:
            # A stage may hand on a view of an argument, which is then aligned as no example is.
            self.examples[1:] = [[] for _ in self.examples[1:]]

    def may_schedule(self, program: Program) -> bool:
        """Whether to turn the knobs of one of nvFuser's schedulers. Another schedule draws other random numbers."""
        return self._aligned and not program.graph.uses(RANDOM | MATRIX_PRODUCTS) and not program.lanes

    def stock_plan(self, program: Program, *, own_products: bool = True) -> Plan:
        """nvFuser's own choices unless it runs in lanes, with the options given to `thunder.jit`."""
        enable, disable = [*self.body.stock.enable_options], [*self.body.stock.disable_options]
        # A translator that writes out a matrix product wants its epilogue in the same kernel.
        if own_products and self.body.ops and program.graph.uses(["linear"]):
            enable.append("fuse_matmul")
            disable.append("matmul_expr_eval")
        if self.fast_math:
            enable.append("fast_math")
        plan = Plan(tuple(enable), tuple(disable), () if program.graph.writes else None)
        return plan.in_lanes() if program.lanes else plan

    def untried_plan(self, index: int) -> Plan:
        program = self.programs[index]
        plan = self.stock_plan(program)
        if not program.is_large or not self.may_schedule(program) or not program.can_be_whole:
            return plan
        # Asking nvFuser for its schedule takes longer than loading the kernel.
        key = machine(self.body.device) | {
            "knobs": program.fingerprint,
            "alignment": alignment_of(self.examples[index]),
        }
        if (known := cache.load(key)) is None:
            schedule = whole_schedule(program, self.examples[index])
            cache.save(key, known := [*((schedule and schedule.untried()) or {}).items()])
        return dataclasses.replace(plan, knobs=tuple(map(tuple, known))) if known else plan

    def build(self, plans: Sequence[Plan]) -> Way:
        return _built(self.definition, self.body, plans, self.examples, self.written)

    def untuned(self) -> Way | None:
        """None if a program that writes cannot be one kernel."""
        stock = [*map(self.stock_plan, self.programs)]
        untried = [*map(self.untried_plan, range(len(stock)))]
        writes = any(program.graph.writes for program in self.programs)
        # Only whole kernels are compiled here. The others are at their first run.
        if untried != stock:
            with contextlib.suppress(RuntimeError, ValueError):
                return self.build(untried)
        if not writes:
            return self.build(stock)
        with contextlib.suppress(RuntimeError, ValueError):
            return self.build(stock)
        return None

    def second_try(self) -> Way | None:
        """For a definition that writes nothing, and on which nvFuser has failed."""
        if self.programs[0].graph.uses(["linear"]):
            # nvFuser's own product fails on a single row, or on an operand with steps. cuBLAS takes those.
            return _built(self.definition, self.body, [self.stock_plan(self.programs[0], own_products=False)], [()], ())
        if (apart := self.definition.apart()) is None:
            return None
        plans = [self.stock_plan(stage.program) for stage in apart.stages]
        return _built(apart, self.body, plans, [()] * len(plans), ())


def as_one_list(run: Runner, kernels: Sequence[Kernel], patience: int = 1) -> Runner:
    """`run` writes no argument, and does nothing but launch these kernels and take views."""
    return Repeater(run, lambda: [source for kernel in kernels for source in kernel.sources()], (), patience=patience)


def _can_overlap(definition: Definition, argument_count: int) -> bool:
    """Whether it has several stages that are too small to fill the GPU, and none reads another's results."""
    stages = definition.stages
    reads_arguments = all(position < argument_count for stage in stages for position, _ in stage.picks)
    return len(stages) > 1 and reads_arguments and not any(stage.program.is_large for stage in stages)


def _overlapping(in_turn: Runner, definition: Definition, kernels: Sequence[Kernel]) -> Runner:
    def run(args: Sequence[Any]) -> list[torch.Tensor]:
        if not capturing.can_branch():
            return in_turn(args)
        jobs = [functools.partial(stage.run, kernel.run, args) for stage, kernel in zip(definition.stages, kernels)]
        return definition.results_among([*args, *itertools.chain(*capturing.in_branches(jobs))])

    return run


def _built(
    definition: Definition,
    body: Body,
    plans: Sequence[Plan],
    examples: Sequence[Sequence[TensorOrNumber]],
    written: Sequence[int],
) -> Way:
    kernels = [
        kernel_for(stage.program, plan, args, body.device, body.stock.save_fake_inputs)
        for stage, plan, args in zip(definition.stages, plans, examples)
    ]
    run = definition.runner([kernel.run for kernel in kernels], len(body.inputs))

    if not written and definition.has_work_between_launches and all(kernel.is_repeated for kernel in kernels):
        run = as_one_list(run, kernels)
        if _can_overlap(definition, len(body.inputs)):
            run = _overlapping(run, definition, kernels)

    def run_and_count(args: Sequence[Any]) -> list[torch.Tensor]:
        results = run(args)
        # So that autograd notices if a tensor that it saved was written.
        torch.autograd.graph.increment_version([args[position] for position in written])
        return results

    return Way(run_and_count if written else run, kernels[0].fd, kernels)
