"""Comparing a region's kernels, before they are trusted, with its ops run one by one. nvFuser has silent faults."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..comparing.jitter import jittered
from ..comparing.judging import Outcome, coarsest, difference, is_small, numbered, tolerance_of
from ..comparing.perturbing import perturbed
from ..errors import ThunderExtError, brief
from ..ir.definition import Body, Runner, as_written
from ..ir.evaluate import NotEvaluable, evaluate
from ..ir.graph import MATRIX_PRODUCTS, RANDOM, Graph, TensorOrNumber
from ..ops.layout import copied
from ..upstream import fakes, nvfuser, steps, traces
from ..upstream.steps import BoundSymbol, Opaque
from .attempts import Audit, Distrusted

_log = logging.getLogger("thunder_ext.launch")
# Follows what returns all of a region's results with the region's writes.
Finishing = Callable[[Runner], Runner]


def audit_of(line: BoundSymbol) -> Audit | None:
    return getattr(steps.step_of(line), "audit", None)


def outcome(run: Runner, args: Sequence[Any], written: Sequence[int]) -> Outcome:
    """What `run` returns, then what it would have written into the arguments at those positions."""
    copies = [copied(arg) if position in written else arg for position, arg in enumerate(args)]
    return numbered([*run(copies), *(copies[position] for position in written)])


def precision_of(
    graphs: Sequence[Graph], *, fast_math: bool = False, dtypes: Sequence[torch.dtype | None] = ()
) -> torch.dtype:
    """By the `dtypes`, if any are given, and otherwise by those of all the values."""
    dtypes = [*dtypes] or [value.dtype for graph in graphs for value in graph.values()]
    # TF32 has float16's digits, and approximate math about as many.
    if fast_math or any(graph.uses(MATRIX_PRODUCTS) for graph in graphs):
        dtypes.append(torch.float16)
    return coarsest(dtypes)


class Examination:
    """For one call's arguments, which stay as they are."""

    def __init__(
        self,
        body: Body,
        args: Sequence[TensorOrNumber],
        written: Sequence[int],
        finishing: Finishing,
        *,
        fast_math: bool,
    ) -> None:
        self._body, self._written, self._finishing, self._fast_math = body, written, finishing, fast_math
        self._args = [*map(nvfuser.waited_for, args)]
        self._by_originals: Outcome | None = None

    def rehearse(self) -> None:
        """Run the region's ops one by one, with each custom op audited on its way. Raises Distrusted."""

        def audited(line: BoundSymbol) -> BoundSymbol:
            if (audit := audit_of(line)) is None:
                return line
            return Opaque("rehearsal", audit.rehearse, line.output).bind(*line.args, output=line.output)

        try:
            run = traces.unfused([*map(audited, self._body.lines)], self._body.inputs, self._body.results)
            with fakes.keeping_random_state(self._body.device):
                self._by_originals = outcome(self._finishing(lambda args: [*run(*args)]), self._args, self._written)
        except (Distrusted, ThunderExtError, torch.OutOfMemoryError, Warning):
            raise
        except Exception as error:
            # If the arguments are at fault, the call itself raises that, after the writes that come first.
            _log.debug("A region's ops cannot be run one by one: %s", brief(error))

    @functools.cached_property
    def _graph(self) -> Graph:
        return as_written(self._body, self._args).stages[0].program.graph

    @property
    def obstacle(self) -> str | None:
        """Why nothing can be compared."""
        return "it draws random numbers" if self._graph.uses(RANDOM) else None

    def problem_with(self, run: Runner) -> str | None:
        if (problem := self._difference(run, self._args, self._by_originals)) is not None or self._body.simulated:
            return problem
        others = perturbed(self._args, spread=0.0 if self._graph.makes_indices else 2.0)
        if all(new is old for new, old in zip(others, self._args)):
            return None
        laid_out = [old if new is old else copied(old, new) for new, old in zip(others, self._args)]
        del others
        return (problem := self._difference(run, laid_out, None)) and f"on other values, {problem}"

    def _difference(self, run: Runner, args: Sequence[TensorOrNumber], by_originals: Outcome | None) -> str | None:
        # In this order, memory that the kernel leaves unwritten cannot hold the right values by chance.
        got = outcome(run, args, self._written)
        precision = precision_of([self._graph], fast_math=self._fast_math)
        if by_originals is None and self._agrees_on_host(got, args, precision):
            return None
        by_torch = functools.partial(self._by_torch, args, self._body.device)
        # The kernel rounds where the definition says so, and an original wherever it likes.
        is_exact = by_originals is None and not self._fast_math and not self._graph.uses(MATRIX_PRODUCTS)
        roundings = functools.partial(jittered, by_torch, torch.float64 if is_exact else precision)
        return difference(got, by_originals or by_torch(), tolerance_of(precision), roundings)

    def _agrees_on_host(self, got: Outcome, args: Sequence[TensorOrNumber], precision: torch.dtype) -> bool:
        """Loading each of torch's kernels into the GPU takes longer than a small region does on the CPU."""
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if self._body.device.type == "cpu" or not all(map(is_small, [*tensors, *got.values()])):
            return False
        by_torch = functools.partial(
            self._by_torch, [arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args], torch.device("cpu")
        )
        with contextlib.suppress(RuntimeError, IndexError):
            return difference(got, by_torch(), tolerance_of(precision), lambda: jittered(by_torch)) is None
        return False

    def _by_torch(self, args: Sequence[TensorOrNumber], device: torch.device) -> Outcome:
        def run(values: Sequence[TensorOrNumber]) -> list[torch.Tensor]:
            try:
                return evaluate(self._graph, values, device)
            except NotEvaluable:
                # A translator has used a part of nvFuser that torch cannot stand in for.
                return [*traces.unfused(self._body.lines, self._body.inputs, self._body.results)(*values)]

        return outcome(self._finishing(run), args, self._written)
