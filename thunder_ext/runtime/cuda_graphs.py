"""Replaying a function's launches as a CUDA graph, and its backward as another.

The first call with a signature runs as ever, which compiles its kernels. The second is recorded.
"""

from __future__ import annotations

import collections
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from ..errors import FallbackWarning, ThunderExtError, brief
from ..ops.layout import Layout, twin
from ..upstream import capturing, dynamo, fakes, library
from .compiled import refuse_second_derivative

T = TypeVar("T")

# A graph is recorded anew for inputs that have moved, as long as that is rare.
_FREE_RECORDINGS, _REPLAYS_PER_RECORDING = 3, 100
# Each has memory of its own for all that the function computes.
_MOST_GRAPHS = 8
_REMEMBERED_SIGNATURES = 1024


class Obstacle(Exception):
    """Why the function cannot be replayed."""


@dataclass(frozen=True)
class Inputs:
    """What is known of a function's tensors, by position."""

    names: Sequence[str]
    # They are expected at one address, and are read where they lie.
    staying: Collection[int]
    written: Collection[int]
    # An op might write these without saying so.
    perhaps_written: Collection[int]


class Replayed:
    """`fn(*tensors, *numbers)` returns a list of new tensors."""

    def __init__(self, fn: Callable[..., Sequence[torch.Tensor]], inputs: Inputs, device: torch.device) -> None:
        self._fn, self._inputs, self._device = fn, inputs, device
        self._in_place = sorted({*inputs.staying, *inputs.written})
        self._signature = fakes.remembering(self._signature_of)
        self._signatures: dict[Hashable, object] = {}
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: dict[Hashable, None] = {}
        self._recordings: collections.Counter[Hashable] = collections.Counter()
        self._replays = 0
        self._lock = threading.Lock()
        self.obstacle: str | None = None

    def __call__(
        self, args: Sequence[Any], state: Hashable, before_backward: Callable[[], None]
    ) -> Sequence[torch.Tensor]:
        """`state` is whatever else the launches depend on. `before_backward` is Python that a replay would skip."""
        if self.obstacle is None and self._lock.acquire(blocking=False):
            try:
                if (graph := self._graph_for(args, state)) is not None:
                    self._replays += 1
                    return graph(args[: len(self._inputs.names)], before_backward)
            except Obstacle as obstacle:
                self.give_up(str(obstacle))
            finally:
                self._lock.release()
        return self._fn(*args)

    def give_up(self, reason: str) -> None:
        self.obstacle = reason
        self._graphs.clear()
        warnings.warn(f"A part of the function runs without a CUDA graph: {reason}", FallbackWarning, 2)

    def _signature_of(self, *tensors: torch.Tensor) -> object | None:
        if not all(map(fakes.is_plain_tensor, tensors)):
            return None
        if len(self._signatures) > _REMEMBERED_SIGNATURES:
            self._signatures = {facts: token for facts, token in self._signatures.items() if self._is_recorded(token)}
            self._seen.clear()
        facts = tuple((t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors)
        return self._signatures.setdefault(facts, object())

    def _is_recorded(self, signature: object) -> bool:
        return any(key[0] is signature for key in self._graphs)  # type: ignore[index]

    def _graph_for(self, args: Sequence[Any], state: Hashable) -> _Graph | None:
        tensors, numbers = args[: len(self._inputs.names)], args[len(self._inputs.names) :]
        signature, stream = self._signature(*tensors), capturing.current_stream(self._device)
        if signature is None or stream is None or capturing.hooks_saved_tensors() or fakes.has_tangents():
            return None
        key = signature, numbers, state, stream, torch.is_grad_enabled()
        if (graph := self._graphs.get(key)) is None:
            if key not in self._seen or len(self._graphs) >= _MOST_GRAPHS:
                if len(self._seen) > _REMEMBERED_SIGNATURES:
                    self._seen.clear()
                self._seen[key] = None
                return None
        elif graph.awaits_backward:
            return None
        elif moved := graph.moved(tensors):
            self._make_room(key, moved)
        else:
            return None if graph.would_miss_a_write(tensors) else graph
        self._graphs.pop(key, None)
        graph = self._graphs[key] = _Graph(self._fn, args, self._inputs, self._in_place, self._device)
        self._recordings[key] += 1
        return None if graph.would_miss_a_write(tensors) else graph

    def _make_room(self, key: Hashable, moved: Sequence[int]) -> None:
        """Have the inputs that keep moving copied from now on."""
        if self._recordings[key] < _FREE_RECORDINGS + self._replays // _REPLAYS_PER_RECORDING:
            return
        if names := [f"`{self._inputs.names[position]}`" for position in moved if position in self._inputs.written]:
            raise Obstacle(
                f"the memory of {', '.join(names)} is written in place, and changes from call to call. Pass the same "
                "tensor each time, or write to a clone that the function makes."
            )
        self._in_place = [position for position in self._in_place if position not in moved]


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """All that lies between its first element and its last, with no history and no count of writes."""
    return tensor.data.as_strided((Layout.of(tensor).span,), (1,))


class _Copier:
    """Fills some places from the tensors at their positions."""

    def __init__(self, places: dict[int, torch.Tensor]) -> None:
        dense = {position: place.data for position, place in places.items() if Layout.of(place).is_dense}
        self._others = [(position, _memory(place)) for position, place in places.items() if position not in dense]
        # One launch takes all of one dtype, and for a small tensor the launch is the whole cost.
        self._batches: dict[torch.dtype, tuple[list[int], list[torch.Tensor]]] = {}
        for position, place in dense.items():
            positions, batch = self._batches.setdefault(place.dtype, ([], []))
            positions.append(position)
            batch.append(place)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        for positions, batch in self._batches.values():
            library.copy_each(batch, [tensors[position] for position in positions])
        for position, memory in self._others:
            memory.copy_(_memory(tensors[position]))


class _Graph:
    def __init__(
        self,
        fn: Callable[..., Sequence[torch.Tensor]],
        args: Sequence[Any],
        inputs: Inputs,
        in_place: Sequence[int],
        device: torch.device,
    ) -> None:
        tensors, trains = args[: len(inputs.names)], torch.is_grad_enabled()
        if trains and any(tensors[position].requires_grad for position in inputs.written):
            raise Obstacle("it writes in place to an input that requires a gradient.")
        self._inputs, self._in_place, self._recorder = inputs, in_place, capturing.Recorder(device)
        self._addresses = [tensors[position].data_ptr() for position in in_place]
        # Ordinary tensors, since a later call may come outside `inference_mode`.
        with torch.inference_mode(False), torch.no_grad():
            copied = {position: twin(t) for position, t in enumerate(tensors) if position not in in_place}
            self._copied, self._copy_in = copied, _Copier(copied)
            self._copy_in(tensors)
            places = [copied.get(n, t.data) for n, t in enumerate(tensors)]
        self.wanted = [position for position, tensor in enumerate(tensors) if trains and tensor.requires_grad]
        self._leaves = [places[position].requires_grad_() for position in self.wanted]
        self._replay, self._results = self._record(lambda: fn(*places, *args[len(tensors) :]))
        storages = [*map(fakes.storage_id, self._results)]
        if len({*storages} - {*map(fakes.storage_id, places)}) < len(storages):
            raise Obstacle("one of its results shares memory with another, or with an input.")
        self.constant = [position for position, result in enumerate(self._results) if not result.requires_grad]
        self._written_storages = {tensors[position].untyped_storage().data_ptr() for position in inputs.written}
        self._backwards: dict[Hashable, _Backward | None] = {}
        self._pending: Callable[[], _Reservation | None] = lambda: None

    def _record(self, fn: Callable[[], T]) -> tuple[Callable[[], None], T]:
        try:
            return self._recorder.record(fn)
        except ThunderExtError:
            raise
        except RuntimeError as error:
            raise Obstacle(f"it cannot be recorded ({brief(error)})") from None

    @property
    def awaits_backward(self) -> bool:
        """Whether a replay would overwrite what an earlier call has saved."""
        return self._pending() is not None

    def moved(self, tensors: Sequence[torch.Tensor]) -> Sequence[int]:
        addresses = [*map(torch.Tensor.data_ptr, map(tensors.__getitem__, self._in_place))]
        if addresses == self._addresses:
            return ()
        return [position for position, old, new in zip(self._in_place, self._addresses, addresses) if old != new]

    def would_miss_a_write(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether an input that is copied shares memory with one that is written."""
        storages = self._written_storages
        return bool(storages) and any(tensors[n].untyped_storage().data_ptr() in storages for n in self._copied)

    def __call__(self, tensors: Sequence[torch.Tensor], before_backward: Callable[[], None]) -> Sequence[torch.Tensor]:
        if len(self.constant) < len(self._results):
            return _Differentiable.apply(
                self, tensors, before_backward, *(tensors[position] for position in self.wanted)
            )
        with torch.no_grad():
            return self.forward(tensors)

    def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        self._copy_in(tensors)
        self._replay()
        for position in self._inputs.perhaps_written:
            if position in self._copied:
                _memory(tensors[position]).copy_(_memory(self._copied[position]))
        # So that autograd notices if a tensor that it saved was written.
        torch.autograd.graph.increment_version([tensors[position] for position in self._inputs.written])
        # The next replay overwrites its own.
        return tuple([result.clone() for result in self._results])

    def reserve(self) -> _Reservation:
        """There is no replay while what this returns is alive."""
        self._pending = weakref.ref(reservation := _Reservation())
        return reservation

    def backward(self, given: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
        present = tuple(grad is not None for grad in given)
        results, grads = [y for y, has in zip(self._results, present) if has], [g for g in given if g is not None]

        def differentiate(cotangents: Sequence[torch.Tensor]) -> Sequence[torch.Tensor | None]:
            return torch.autograd.grad(results, self._leaves, cotangents, retain_graph=True, allow_unused=True)

        key = (*present, *(grad.stride() for grad in grads))
        if key not in self._backwards:
            # The first time, its kernels may have to be compiled.
            self._backwards[key] = None
        elif self._backwards[key] is None:
            places = [*map(twin, grads)]
            try:
                replay, found = self._record(lambda: differentiate(places))
                self._backwards[key] = _Backward(_Copier(dict(enumerate(places))), replay, _copying(found))
            except Obstacle as obstacle:
                warnings.warn(f"A backward runs without a CUDA graph: {obstacle}", FallbackWarning, 2)
                self._backwards[key] = _NOT_RECORDED
        if (recorded := self._backwards[key]) is None or recorded is _NOT_RECORDED:
            return _copying(self._recorder.run(lambda: differentiate(grads)))()
        recorded.copy_in(grads)
        recorded.replay()
        return recorded.copy_out()


def _copying(grads: Sequence[torch.Tensor | None]) -> Callable[[], list[torch.Tensor | None]]:
    """What makes new copies. A model has hundreds of gradients, and most are too small for a launch of their own."""
    batches: dict[Hashable, dict[int, torch.Tensor]] = collections.defaultdict(dict)
    singles: dict[int, torch.Tensor] = {}
    for position, grad in enumerate(grads):
        if grad is not None:
            (batches[grad.dtype] if fakes.is_ordinary(grad) and grad.is_contiguous() else singles)[position] = grad

    def copies() -> list[torch.Tensor | None]:
        made = {position: grad.clone() for position, grad in singles.items()}
        for batch in batches.values():
            library.copy_each(places := [*map(torch.empty_like, batch.values())], [*batch.values()])
            made.update(zip(batch, places))
        return [*map(made.get, range(len(grads)))]

    return copies


class _Reservation:
    pass


@dataclass(frozen=True)
class _Backward:
    copy_in: Callable[[Sequence[torch.Tensor]], None]
    replay: Callable[[], None]
    copy_out: Callable[[], Sequence[torch.Tensor | None]]


_NOT_RECORDED = _Backward(_Copier({}), lambda: None, tuple)


class _Context(library.FunctionContext, Protocol):
    saved_tensors: tuple[torch.Tensor, ...]
    graph: _Graph
    before_backward: Callable[[], None]
    reservation: _Reservation | None


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context,
        graph: _Graph,
        tensors: Sequence[torch.Tensor],
        before_backward: Callable[[], None],
        *wanted: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        results = graph.forward(tensors)
        ctx.graph, ctx.reservation, ctx.before_backward = graph, graph.reserve(), before_backward
        # The backward reads a weight where it lies, so autograd has to notice if that is written before.
        ctx.save_for_backward(*(tensor for tensor in wanted if isinstance(tensor, torch.nn.Parameter)))
        ctx.mark_non_differentiable(*(results[position] for position in graph.constant))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @dynamo.uncompiled
    def backward(ctx: _Context, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        if ctx.saved_tensors is None or ctx.reservation is None:
            raise RuntimeError("Trying to backward through the graph a second time. Pass retain_graph=True at first.")
        ctx.before_backward()
        grads = ctx.graph.backward(given)
        if not library.graph_is_retained():
            ctx.reservation = None
        return None, None, None, *grads
