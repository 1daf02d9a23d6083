"""What memory would look like in eager: each tensor's layout, and which tensors share a storage.

Thunder's proxies know neither, so each line is run on fake tensors.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..ops.layout import Layout
from ..upstream import fakes, traces
from ..upstream.proxies import (
    NumberProxy,
    Proxy,
    TensorProxy,
    TensorSpec,
    is_detached,
    tensors,
    varies,
    with_torch_sizes,
)
from ..upstream.steps import BoundSymbol
from ..upstream.traces import ltorch
from .call import call_of


@dataclass(frozen=True)
class Place:
    storage: int
    layout: Layout
    # False if the layout is a guess.
    known: bool
    # For a view: the tensor that it is a view of, and the line that made it.
    parent: TensorProxy | None = None
    line: BoundSymbol | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Place:
        return cls(fakes.storage_id(tensor), Layout.of(tensor), True)

    def may_overlap(self, other: Place) -> bool:
        if self.storage != other.storage:
            return False
        return not (self.known and other.known) or self.layout.may_overlap(other.layout)


# Of contiguous tensors these make a new contiguous one, so they need not be run. They are most of a model's lines.
_KEEPING_ORDER = frozenset(
    {"add", "sub", "mul", "neg", "pow", "rsqrt", "sin", "cos", "silu", "gelu", "sigmoid", "mean", "sum", "linear"}
)
# Torch's own function answers for these on meta tensors, far sooner than a trace of the line is compiled.
_IN_TORCH: dict[object, Callable[..., torch.Tensor]] = {
    ltorch.view: torch.Tensor.view,
    ltorch.reshape: torch.Tensor.reshape,
    ltorch.transpose: torch.Tensor.transpose,
    ltorch.permute: torch.Tensor.permute,
    ltorch.unsqueeze: torch.Tensor.unsqueeze,
    ltorch.getitem: torch.Tensor.__getitem__,
    ltorch.contiguous: torch.Tensor.contiguous,
    ltorch.neg: torch.neg,
    ltorch.cat: torch.cat,
}
_META = torch.device("meta")

# For each tensor output of a line: its layout, and the position of the input whose storage it has.
_Outcome = list[tuple[Layout, int | None]]


class Memory:
    def __init__(self, lines: Sequence[BoundSymbol], inputs: Mapping[str, Place]) -> None:
        self._places: dict[str, Place] = {}
        self._new_storage = itertools.count(-1, -1)
        self._outcomes: dict[Hashable, _Outcome | None] = {}
        for line in lines:
            if traces.is_input(line) and isinstance(line.output, TensorProxy):
                self._places[line.output.name] = inputs.get(line.output.name) or self._guess(line.output)
            elif traces.tensor_outputs(line) and not traces.is_copy(line):
                self._add(line)

    def __getitem__(self, tensor: Proxy) -> Place:
        return self._places[tensor.name]

    def ancestors(self, tensor: TensorProxy) -> Iterator[TensorProxy]:
        """The tensor, the one it is a view of, and so on."""
        current: TensorProxy | None = tensor
        while current is not None:
            yield current
            current = self[current].parent

    def _guess(self, tensor: TensorProxy, known: bool = False) -> Place:
        spec = TensorSpec.of(tensor)
        return Place(next(self._new_storage), Layout.contiguous(spec.shape, spec.dtype.itemsize), known)

    def _add(self, line: BoundSymbol) -> None:
        inputs, outputs, call = traces.unique(traces.tensor_inputs(line)), traces.tensor_outputs(line), call_of(line)
        if line.sym.name == "rounded":
            # It stands for the op before it, whose result is no view.
            self._places[outputs[0].name] = dataclasses.replace(self[inputs[0]], storage=next(self._new_storage))
            return
        keeps_order = call is None and (line.sym.name in _KEEPING_ORDER or _only_casts(line))
        if keeps_order and all(self[tensor].layout.is_contiguous for tensor in inputs):
            self._places.update((output.name, self._guess(output, known=True)) for output in outputs)
            return
        if call is not None and call.fuses and not call.is_derived:
            # Kernels return contiguous results, whatever a hasty `empty_like` in the fake kernel says.
            self._places.update((output.name, self._guess(output, known=True)) for output in outputs)
            return
        key = (call.invocation if call else line.sym.id, *map(self._describe, line.flat_args), _repeats(line))
        if key not in self._outcomes:
            self._outcomes[key] = self._outcome(line, inputs) if call or traces.is_pure_torch(line) else None
        outcome = self._outcomes[key]
        for position, output in enumerate(outputs):
            if outcome is None:
                place = self._guess(output)
                if inputs and (call.invocation.op.returns_view if call else traces.may_be_view(line)):
                    place = Place(self[inputs[0]].storage, place.layout, False, inputs[0], line)
            elif (source := outcome[position][1]) is not None:
                base = self[inputs[source]]
                place = Place(base.storage, outcome[position][0], base.known, inputs[source], line)
            else:
                layout = outcome[position][0]
                trusted = layout.is_contiguous or (call is None and all(self[tensor].known for tensor in inputs))
                place = Place(next(self._new_storage), layout, trusted)
            self._places.setdefault(output.name, place)

    def _describe(self, value: object) -> Hashable:
        if isinstance(value, TensorProxy):
            return TensorSpec.of(value), self[value].layout
        return repr(value.value if isinstance(value, NumberProxy) else value)

    def _outcome(self, line: BoundSymbol, inputs: Sequence[TensorProxy]) -> _Outcome | None:
        # Thunder's symbols take some arguments that torch's functions do not.
        return (self._is_plain(line) and self._run(line, inputs, directly=True)) or self._run(line, inputs)

    def _is_plain(self, line: BoundSymbol) -> bool:
        """Whether it is one of `_IN_TORCH`, with fixed sizes and no index or number that is computed."""
        if line.sym not in _IN_TORCH or len(line.flat_proxy_args) != len(tensors(line.args[0])):
            return False
        layouts = [self[tensor].layout for tensor in traces.tensor_inputs(line)]
        return not varies((line.flat_args, [(own.shape, own.strides, own.offset) for own in layouts]))

    def _run(self, line: BoundSymbol, inputs: Sequence[TensorProxy], *, directly: bool = False) -> _Outcome | None:
        try:
            with fakes.unobserved() if directly else fakes.faking():
                values = {tensor.name: self._blank(tensor, on_meta=directly) for tensor in inputs}
                if directly:
                    results = [_IN_TORCH[line.sym](*traces.with_values(line.args, values), **line.kwargs)]
                else:
                    results = tensors(self._compute(line, values))
                storages = [fakes.storage_id(value) for value in values.values()]
                sources = [storages.index(s) if (s := fakes.storage_id(r)) in storages else None for r in results]
                outcome = [(Layout.of(result), source) for result, source in zip(results, sources)]
        except Exception:
            return None
        shapes = [TensorSpec.of(output).shape for output in traces.tensor_outputs(line)]
        return outcome if [layout.shape for layout, _ in outcome] == shapes else None

    def _blank(self, tensor: TensorProxy, *, on_meta: bool) -> torch.Tensor:
        spec, layout = TensorSpec.of(tensor), self[tensor].layout
        storage = TensorSpec((layout.offset + layout.span,), spec.dtype, _META if on_meta else spec.device).empty()
        return storage.as_strided(*with_torch_sizes((layout.shape, layout.strides, layout.offset)))

    @staticmethod
    def _compute(line: BoundSymbol, values: dict[str, torch.Tensor]) -> Sequence[torch.Tensor]:
        if (call := call_of(line)) is not None:
            args = call.with_tensors(line.args, [values[tensor.name] for tensor in call.tensor_arguments(line.args)])
            with fakes.autocast(call.invocation.autocast):
                result = call.invocation.predict(fakes.empty_like_specs(args))
            written = [call.tensor_arguments(args)[number] for number in call.invocation.mutated]
            return [tensor for tensor in tensors(result) if not any(tensor is w for w in written)]
        given = traces.unique(line.flat_proxy_args)
        run = traces.unfused([line], given, traces.tensor_outputs(line))
        return run(*(values[p.name] if isinstance(p, TensorProxy) else _known_number(p) for p in given))


def without_idle_copies(
    lines: list[BoundSymbol], inputs: Mapping[str, Place], *, only_detached: bool
) -> list[BoundSymbol]:
    """Drop each `contiguous()` that returns its tensor in eager, history and all. Under no_grad Thunder detaches it."""

    def is_suspect(line: BoundSymbol) -> bool:
        return line.sym.name == "contiguous" and (is_detached(line.output) or not only_detached)

    if not any(map(is_suspect, lines)):
        return lines
    memory, result = Memory(lines, inputs), []
    same: dict[str, Proxy] = {}
    for line in lines:
        if is_suspect(line) and memory[line.output].known and memory[line.output].parent is not None:
            same[line.output.name] = same.get(line.args[0].name, line.args[0])
        else:
            result.append(traces.returning(line, same) if traces.is_return(line) else traces.swap_inputs(line, same))
    return result


def _only_casts(line: BoundSymbol) -> bool:
    """To another dtype, and with no other memory format or device."""
    if line.sym is not ltorch.to or line.kwargs.get("memory_format") is not None:
        return False
    before, after = TensorSpec.of(line.args[0]), TensorSpec.of(line.output)
    return before.dtype is not after.dtype and before.device == after.device


def _known_number(proxy: NumberProxy) -> complex:
    return proxy.python_type(1) if proxy.value is None else proxy.value


def _repeats(line: BoundSymbol) -> tuple[Hashable, ...]:
    """The structure of the arguments, and which of them are the same tensor."""
    names = [tensor.name for tensor in traces.tensor_inputs(line)]
    return line.flat_args_and_spec[1], *map(names.index, names)
