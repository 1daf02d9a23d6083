"""All the stretches of one structure, which share their traces."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from ... import progress
from ...lowering.builtins import ARITHMETIC
from ...ops.layout import Layout
from ...reasons import IS_A_SUBCLASS, WRITE_TO_A_CLONE, Reason
from ...runtime.compiled import Compiled
from ...treatments import Finder
from ...upstream import checkpoints, dynamo, fakes, graphs
from . import log
from .compiler import Compiler
from .cutting import Stretch
from .ops import Amount, Value, examples_in, map_arguments
from .replay import Untraceable
from .variant import ANY_FLOAT, Variant, compile_variant, device_for_numbers

_REMEMBERED_SIGNATURES = 4096
_LEAST_LIMIT = 32
_FACTS = ("shape", "strides", "dtype", "device", "requires_grad")


class TooManyTraces(Exception):
    """The message says what keeps changing."""


def structure_of(stretch: Stretch, find: Finder) -> Hashable:
    """Equal for stretches that one trace can serve."""
    numbers = {value: number for number, value in enumerate([*stretch.inputs, *(op.node for op in stretch.ops)])}
    symbols: dict[sympy.Expr, int] = {}

    def size(expression: int | sympy.Expr) -> int | str:
        return expression if isinstance(expression, int) else f"s{symbols.setdefault(expression, len(symbols))}"

    def kind(value: Value) -> object:
        if isinstance(value, Amount):
            return size(value.expression)
        return [
            (x.dtype, graphs.device_of(x), [size(graphs.expression_of(n)) for n in x.shape]) for x in examples_in(value)
        ]

    def spelled(leaf: object) -> object:
        return f"%{numbers[leaf]}" if isinstance(leaf, (Node, Amount)) else (type(leaf), leaf)

    inputs = repr([*map(kind, stretch.inputs)])
    ops = tuple(
        (
            op.func if op.custom is None else (find(op.custom), find(op.custom).lowering),
            op.modes,
            repr([map_arguments(spelled, (op.args, op.kwargs)), [x.dtype for x in examples_in(op.node)]]),
        )
        for op in stretch.ops
    )
    outputs = tuple(zip(map(numbers.get, stretch.outputs), stretch.orders))
    return inputs, ops, outputs, frozenset(map(numbers.get, stretch.overwritten)), torch.get_default_dtype()


class Piece:
    def __init__(self, stretch: Stretch, compiler: Compiler) -> None:
        self._stretch, self._compiler = stretch, compiler
        self._tensor_count = sum(bool(examples_in(value)) for value in stretch.inputs)
        self._has_numbers = self._tensor_count < len(stretch.inputs)
        self._writes = any(op.destinations for op in stretch.ops)
        self._trains = any(op.modes.grad for op in stretch.ops)
        self._variants: list[Variant] = []
        self._untraceable: Untraceable | None = None
        self._by_outlines: dict[Hashable, dict[Hashable, Compiled | Reason]] = {}
        self._known_for = fakes.remembering(self._table_for)
        # The first value of each float, and the positions of those that are passed as tensors since they change.
        self._floats: dict[int, float] = {}
        self._lifted: list[int] = []

    def compiled_for(self, args: Sequence[Any]) -> tuple[Compiled | Reason, Sequence[torch.Tensor]]:
        """What runs these arguments, and the tensors that it takes; or else why they have to be run as they are."""
        tensors = args[: self._tensor_count] if self._has_numbers else args
        known = self._known_for(*tensors)
        key: tuple[Hashable, ...] = ()
        if self._has_numbers or self._writes:
            key = self._rest_of_signature(args)
        if (found := known.get(key)) is None:
            found = self._find(args)
            known[self._rest_of_signature(args)] = found
        if self._lifted:
            device = device_for_numbers(self._stretch)
            tensors = [*tensors, *(torch.full((), args[n], dtype=torch.float64, device=device) for n in self._lifted)]
        return found, tensors

    def _table_for(self, *tensors: torch.Tensor) -> dict[Hashable, Compiled | Reason]:
        if not all(map(_is_ordinary, tensors)):
            return {}
        if len(self._by_outlines) > _REMEMBERED_SIGNATURES:
            self._by_outlines.clear()
        return self._by_outlines.setdefault(tuple(map(self._outline, tensors)), {})

    def _outline(self, tensor: torch.Tensor) -> tuple[Hashable, ...]:
        return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad and self._trains

    def _rest_of_signature(self, args: Sequence[Any]) -> tuple[Hashable, ...]:
        numbers = []
        for position, arg in enumerate(args[self._tensor_count :], self._tensor_count):
            if isinstance(arg, float):
                arg = ANY_FLOAT if position in self._lifted else arg.hex()
            numbers.append(arg)
        return (*numbers, _sharing(args[: self._tensor_count])) if self._writes else tuple(numbers)

    def _find(self, args: Sequence[Any]) -> Compiled | Reason:
        tensors = args[: self._tensor_count]
        if not all(map(_is_ordinary, tensors)):
            return IS_A_SUBCLASS
        if self._writes and _sharing(tensors) is None:
            why = "it is near a write, and tensors share memory that torch does not know to be shared"
            return Reason(why, WRITE_TO_A_CLONE)
        # Tracing switches torch's modes and Thunder's, some of which all threads share.
        with dynamo.compile_lock:
            if self._untraceable is not None:
                raise self._untraceable
            self._lift_floats_that_change(args)
            signature = [*map(self._outline, tensors), *self._rest_of_signature(args)]
            for variant in reversed(self._variants):
                if (compiled := variant.serving(signature)) is not None:
                    return compiled
            return self._compile(args, signature)

    def _compile(self, args: Sequence[object], signature: Sequence[object]) -> Compiled:
        reason = self._difference(signature) if self._variants else None
        if len(self._variants) >= max(_LEAST_LIMIT, dynamo.recompile_limit(self._compiler.default_limit)):
            raise TooManyTraces(reason)
        log.note_compilation(reason)
        ops = self._stretch.ops
        try:
            with progress.compiling(f"tracing {len(ops)} ops at {ops[0].source}"), checkpoints.unseen():
                variant = compile_variant(self._stretch, args, signature, self._compiler)
        except Untraceable as error:
            # Without its traceback, which holds the arguments.
            self._untraceable = Untraceable(error.reasons)
            raise
        self._variants.append(variant)
        return variant.compiled if variant.symbols is None else variant.compiled.at(variant.symbols.hints)

    def _lift_floats_that_change(self, args: Sequence[object]) -> None:
        for position, arg in enumerate(args):
            has_changed = isinstance(arg, float) and self._floats.setdefault(position, arg) != arg
            if has_changed and position not in self._lifted:
                readers = [op for op in self._stretch.ops if self._stretch.inputs[position] in op.reads]
                if all(op.custom is None and op.name.removesuffix("_") in ARITHMETIC for op in readers):
                    self._lifted = sorted([*self._lifted, position])
                    self.forget()

    def forget(self) -> None:
        """Have the next call traced anew."""
        self._variants.clear()
        self._by_outlines.clear()
        self._known_for = fakes.remembering(self._table_for)

    def _difference(self, signature: Sequence[object]) -> str:
        """Why the newest trace does not serve."""
        where = f"the ops from {self._stretch.ops[0].source} on"
        for value, old, new in zip(self._stretch.inputs, self._variants[-1].pattern, signature):
            name = "a size" if isinstance(value, Amount) else f"`{graphs.name_of(value)}`"
            facts = zip(_FACTS, old, new) if isinstance(new, tuple) else [("value", old, new)]
            for fact, before, now in facts:
                if "sizes[" not in repr(before) and before != now:
                    shown: Callable[[Any], object] = float.fromhex if isinstance(now, str) else lambda x: x
                    return f"{where} got {name} with {fact} {shown(now)}, and were traced for {shown(before)}"
        if self._variants[-1].symbols is not None:
            return f"{where} got other sizes: {self._variants[-1].why_not(signature)}"
        return f"{where} got tensors that share memory in another way"


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return fakes.has_plain_storage(tensor) and not (tensor.is_conj() or tensor.is_neg())


def _sharing(tensors: Sequence[torch.Tensor]) -> str | None:
    """Which tensors share a storage with an earlier one, and how far from it they start.

    None if two storages hold the same memory, as after `from_numpy` or `from_dlpack`.
    """
    first: dict[int, int] = {}
    shared, spans = [], []
    for position, tensor in enumerate(tensors):
        if (owner := first.setdefault(fakes.storage_id(tensor), position)) != position:
            starts = [layout.offset * layout.itemsize for layout in map(Layout.of, (tensor, tensors[owner]))]
            shared.append((position, owner, starts[0] - starts[1]))
        elif fakes.is_plain_tensor(tensor) and (storage := tensor.untyped_storage()).nbytes():
            spans.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
    overlaps = any(later[0] < earlier[1] for earlier, later in itertools.pairwise(sorted(spans)))
    return None if overlaps else repr(shared)
