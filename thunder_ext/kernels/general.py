"""Kernels that serve a region at any size, so that a new size compiles nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ..errors import ThunderExtError, brief
from ..ir.definition import Body, Definition, Runner, Stage
from ..ir.evaluate import evaluate
from ..ir.graph import TensorOrNumber
from ..ir.program import Program
from ..ir.staging import define_for_any_size
from ..ir.templates import Outline, Template
from ..ops.layout import Layout
from ..upstream import sizes
from ..upstream.proxies import Proxy, TensorProxy, TensorSpec, with_torch_sizes
from .compiling import Automatic, InLanes, Kernel, Plan, Whole, can_be_repeated
from .repeating import Repeater
from .ways import Builder, Way, as_one_list, without_kernels

_log = logging.getLogger("thunder_ext.launch")

ANY_SIZE = "a kernel for any size"
# A kernel is scheduled as for at least so many elements. Smaller tensors then cost a launch, and no more.
_TYPICAL_SIZE = 2**22
# Learning one size's launches takes as long as nvFuser does for this many calls.
_PATIENCE = 32
# These keep a whole row in a block, so its length is part of the kernel.
_KEEPING_ROWS = ("inner_persistent", "inner_outer_persistent")
_OTHER_KINDS = ("reduction", "pointwise")

_NEIGHBOUR = "neighbour"

_compiled: weakref.WeakValueDictionary[Hashable, Kernel] = weakref.WeakValueDictionary()


class General:
    """One region's. It is used under the binding of the call's sizes."""

    def __init__(self, body: Body, fast_math: bool) -> None:
        self._body, self._fast_math = body, fast_math
        self._templates: list[Template] = []
        # By template, and by whether it is scheduled whole. None if it cannot be.
        self._kernels: dict[tuple[Template, bool], Kernel | None] = {}

    def way(self, args: Sequence[TensorOrNumber], aligned: bool, *, may_be_whole: bool = True) -> Way | None:
        """None if the region's programs differ between sizes in more than their numbers."""
        definition = define_for_any_size(self._body, args)
        if definition.uses_lanes and may_be_whole and _all_fit(matches := self._matches(definition, args)):
            return self._way_of(definition, matches, args, aligned, may_be_whole=True)
        if self._body.may_use_lanes:
            # They are not tried again. They do not fit where a row's length varies.
            self._body, self._templates = dataclasses.replace(self._body, may_use_lanes=False), []
            definition = define_for_any_size(self._body, args) if definition.uses_lanes else definition
        return self._way_of(definition, self._matches(definition, args), args, aligned, may_be_whole=may_be_whole)

    def _way_of(
        self,
        definition: Definition,
        matches: Sequence[tuple[Template, list[int | float]]] | None,
        args: Sequence[TensorOrNumber],
        aligned: bool,
        *,
        may_be_whole: bool,
    ) -> Way | None:
        if matches is None:
            return None
        if not matches:
            return dataclasses.replace(without_kernels(definition, self._body), is_general=True)
        builder = Builder(definition, self._body, args, fast_math=self._fast_math, aligned=aligned)
        kernels, runs = [], []
        for (template, numbers), program, examples in zip(matches, builder.programs, builder.examples):
            plan, given = builder.stock_plan(program), [*examples, *numbers]
            if plan.is_in_lanes:
                kernels.append(self._in_lanes(template, plan))
            else:
                whole = self._whole(template, plan, given) if may_be_whole and builder.may_schedule(program) else None
                kernels.append(whole or self._automatic(template, plan))
            runs.append(_at_one_size(kernels[-1], examples, numbers))
        # The programs of this size need not live on.
        stages = [dataclasses.replace(stage, program=k.program) for stage, k in zip(definition.stages, kernels)]
        run = Definition(stages, definition.results).runner(runs, len(args))
        is_repeated = all(isinstance(each, Repeater) for each in runs) and can_be_repeated(kernels[0].program, args)
        if is_repeated and definition.has_work_between_launches:
            run = as_one_list(run, kernels, patience=_PATIENCE + 1)
        return Way(run, kernels[0].fd, None if self._body.simulated else kernels, choice=ANY_SIZE, is_general=True)

    def _matches(
        self, definition: Definition, args: Sequence[TensorOrNumber]
    ) -> list[tuple[Template, list[int | float]]] | None:
        """For each stage, its template and the numbers to pass."""
        nearby, matches = functools.cache(lambda: self._at_another_size(args)), []
        for index, program in enumerate(stage.program for stage in definition.stages):
            if program.fingerprint is None:
                return None
            outline = Outline.of(program)
            template = next((known for known in self._templates if known.numbers_for(outline) is not None), None)
            if template is None:
                others = [stage.program for stage in nearby()[index : index + 1]]
                if not others or others[0].fingerprint is None or Outline.of(others[0]).skeleton != outline.skeleton:
                    return None
                self._templates.append(template := Template(program, others[0]))
            matches.append((template, template.numbers_for(outline) or []))
        return matches

    def _at_another_size(self, args: Sequence[TensorOrNumber]) -> Sequence[Stage]:
        """The stages there, or none."""
        binding = sizes.current_binding()
        assert binding is not None
        # All the regions of a trace share the search.
        if _NEIGHBOUR not in binding.memo:
            binding.memo[_NEIGHBOUR] = _neighbour_of(binding)
        if (other := binding.memo[_NEIGHBOUR]) is None:
            return ()

        def resized(proxy: Proxy, arg: Any) -> TensorOrNumber:
            is_tensor = isinstance(proxy, TensorProxy)
            return _resized(arg, with_torch_sizes(TensorSpec.of(proxy).shape)) if is_tensor else arg

        with other.entered():
            return define_for_any_size(self._body, [*map(resized, self._body.inputs, args)]).stages

    def _automatic(self, template: Template, plan: Plan) -> Kernel:
        kind = _ByTorch if self._body.simulated or _is_a_copy(template) else Automatic
        kernel = self._kernel(template, plan, False, lambda: kind(template.program, plan, self._body.device, False))
        assert kernel is not None
        return kernel

    def _in_lanes(self, template: Template, plan: Plan) -> Kernel:
        def build() -> Kernel:
            with torch.cuda.device(self._body.device):
                # Other sizes may be aligned otherwise.
                return InLanes(template.program, plan, ())

        kernel = self._automatic(template, plan) if self._body.simulated else self._kernel(template, plan, True, build)
        assert kernel is not None
        return kernel

    def _whole(self, template: Template, plan: Plan, args: Sequence[TensorOrNumber]) -> Kernel | None:
        """Left alone, nvFuser chooses its schedule anew for each size, and compiles again whenever that differs."""
        if template.resizes or self._body.simulated:
            return None
        kinds = _OTHER_KINDS if template.has_varying_rows else _OTHER_KINDS + _KEEPING_ROWS

        def build() -> Kernel | None:
            try:
                with torch.cuda.device(self._body.device):
                    return Whole(template.program, plan, args, _typical(template, args), kinds)
            except (RuntimeError, ValueError) as error:
                _log.debug("nvFuser schedules a kernel anew for each size: %s", brief(error))
                return None

        return self._kernel(template, plan, True, build)

    def _kernel(
        self, template: Template, plan: Plan, is_whole: bool, build: Callable[[], Kernel | None]
    ) -> Kernel | None:
        if (template, is_whole) not in self._kernels:
            key = template.program.fingerprint, plan, self._body.device, is_whole
            if (kernel := _compiled.get(key)) is None and (kernel := build()) is not None:
                _compiled[key] = kernel
            self._kernels[template, is_whole] = kernel
        return self._kernels[template, is_whole]


def _neighbour_of(binding: sizes.Binding) -> sizes.Binding | None:
    """Other values for which the trace holds, near these, and each different from its own if possible."""
    # Those that are equal stay so, since a custom op may need that without saying it.
    distinct = sorted(set(binding.values))
    ranks = [*map(distinct.index, binding.values)]
    changes = [[(1, step * (rank + 1)) for rank in ranks] for step in (1, -1, 8, -8, 64)]
    changes += [[(1, step)] * len(ranks) for step in (1, -1, 8, -8, 64)] + [[(2, 0)] * len(ranks)]
    changes += [[(1, step if rank == one else 0) for rank in ranks] for step in (1, 8) for one in range(len(distinct))]
    for change in changes:
        values = tuple(value * times + plus for value, (times, plus) in zip(binding.values, change))
        with contextlib.suppress(ThunderExtError):
            if (found := binding.symbols.bind(values)) is not None:
                return found
    return None


def _all_fit(matches: Sequence[tuple[Template, object]] | None) -> bool:
    return matches is not None and all(x.program.lanes or not x.program.is_for_lanes for x, _ in matches)


def _is_a_copy(template: Template) -> bool:
    """Whether all that it does is to pad or concatenate, which torch does as well with nothing to compile."""
    return {node.op for node in template.program.graph.needed()} <= {"pad", "cat", "set", "size", "define_scalar"}


class _ByTorch(Kernel):
    def __init__(self, program: Program, plan: Plan, device: torch.device, keeps_inputs: bool) -> None:
        self.program, self.run = program, functools.partial(evaluate, program.graph, device=device)
        self.sources = list
        with program.defined_again() as self.fd:
            pass


def _at_one_size(kernel: Kernel, examples: Sequence[TensorOrNumber], numbers: Sequence[int | float]) -> Runner:
    def run(args: Sequence[TensorOrNumber]) -> list[torch.Tensor]:
        return kernel.run([*args, *numbers])

    if kernel.is_whole and can_be_repeated(kernel.program, examples):
        return Repeater(run, kernel.sources, (), patience=_PATIENCE)
    return run


def _resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """With no data, unless it has that shape already. A gap between its rows keeps what they are aligned to."""
    if tuple(shape) == tensor.shape:
        return tensor
    layout = Layout.of(tensor).resized(tuple(shape), lambda stride, least: least + math.gcd(stride, 16))
    return torch.empty_strided(layout.shape, layout.strides, dtype=tensor.dtype, device="meta")


def _typical(template: Template, args: Sequence[Any]) -> list[TensorOrNumber]:
    """Large arguments with odd sizes, so that the schedule relies on no size being a multiple of anything."""
    most = max([1, *map(len, template.varying_sizes)])
    factor = max(1.0, _TYPICAL_SIZE / max(template.program.size, 1)) ** (1 / most)
    typical = [*args]
    for position, (arg, varying) in enumerate(zip(args, template.varying_sizes)):
        if varying:
            typical[position] = _resized(
                arg, [int(n * factor) | 1 if d in varying else n for d, n in enumerate(arg.shape)]
            )
    return typical
