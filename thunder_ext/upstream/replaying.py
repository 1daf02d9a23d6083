"""Replaying the graphs of Thunder's CUDA graph transform.

Thunder's own runner copies a parameter that was replaced over the old one, misses one whose memory has moved, loses a
write to an argument, makes a write to a buffer four times, and lets a backward read what a later forward has saved.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..errors import FallbackWarning
from .fakes import is_plain_tensor, storage_id
from .overhead import remembering
from .proxies import is_written

# A graph is captured anew for inputs that have moved, as long as that is rare.
_FREE_CAPTURES, _REPLAYS_PER_CAPTURE = 3, 100
_BATCHED_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool)
_BATCHED_ELEMENTS = 2**20


def caller(runner: Any) -> Callable[..., Any]:
    """In place of the runner's `call_cuda_graph`."""

    @functools.cache
    def finder(name: str) -> Callable[..., _Graph]:
        graph_for = functools.cache(lambda key: _Graph(runner, name, key))
        return remembering(lambda *args: graph_for(runner.make_cache_key(name, *args)))

    return lambda name, *args: finder(name)(*args).run(args)


class _Graph:
    """One `CUDAGraph` line, for one layout of its inputs.

    It reads parameters, buffers and whatever is written where they lie. Other tensors are copied to places of its own.
    """

    def __init__(self, runner: Any, name: str, key: Any) -> None:
        self._runner, self._name, self._key = runner, name, key
        self._lines, static = runner.python_callables[name]
        self._proxies = runner.trace_symbols[name][1]
        self._written = [i for i, proxy in enumerate(self._proxies) if is_written(proxy)]
        self._in_place = [i for i, is_static in enumerate(static) if is_static or i in self._written]
        self._address: Callable[[Any], int] = id
        self._addresses: list[int] | None = None
        self._captures = self._replays = 0

    def run(self, args: Sequence[Any]) -> Any:
        if self._addresses_of(args) != self._addresses:
            if (obstacle := self._make_room(args)) is not None:
                warnings.warn(f"{self._name} runs without a CUDA graph: {obstacle}", FallbackWarning, stacklevel=1)
                self.run = lambda args: self._lines(*args)  # type: ignore[method-assign]
                return self.run(args)
            self._capture(args)
        for places, positions in self._copied:
            if len(places) == 1:
                places[0].copy_(args[positions[0]])
            else:
                torch._foreach_copy_(places, [args[position] for position in positions])
        self._graph.replay()
        self._replays += 1
        # So that autograd notices if a tensor that it saved was written.
        torch.autograd.graph.increment_version([*self._overwritten, *map(args.__getitem__, self._changed)])
        return self._outputs

    def _addresses_of(self, args: Sequence[Any]) -> list[int]:
        return [*map(self._address, map(args.__getitem__, self._in_place))]

    def _make_room(self, args: Sequence[Any]) -> str | None:
        """Have the inputs that keep moving copied from now on. Returns what stands in the way of a capture."""
        if len(devices := {str(arg.device) for arg in args if isinstance(arg, torch.Tensor)}) > 1:
            return f"its tensors are on {' and '.join(sorted(devices))}. Move them to one GPU."
        if self._addresses is None or self._captures < _FREE_CAPTURES + self._replays // _REPLAYS_PER_CAPTURE:
            return None
        moved = {i for i, old, new in zip(self._in_place, self._addresses, self._addresses_of(args)) if old != new}
        if names := [f"`{self._proxies[i].name}`" for i in self._written if i in moved]:
            return (
                f"the memory of {', '.join(names)} is written in place, and changes from call to call. Pass the same "
                "tensor each time, or write to a clone that the function makes."
            )
        self._in_place, self._addresses = [i for i in self._in_place if i not in moved], None
        return None

    def _capture(self, args: Sequence[Any]) -> None:
        self._addresses = None
        versions = {i: args[i]._version for i in self._written if not args[i].is_inference()}
        mask = tuple(i in self._in_place for i in range(len(args)))
        with _restoring([args[i] for i in self._written]):
            made = self._runner.cuda_graph_cache[self._key] = self._runner.build_cuda_graph(self._lines, args, mask)
        self._graph, places, self._outputs = made
        self._copied = _in_batches({i: p for i, p in enumerate(places) if isinstance(p, torch.Tensor) and not mask[i]})
        self._changed = [i for i, version in versions.items() if args[i]._version != version]
        lent = {storage_id(args[i]) for i in self._in_place if is_plain_tensor(args[i])}
        self._overwritten = [
            output for output in self._outputs if is_plain_tensor(output) and storage_id(output) not in lent
        ]
        self._address = torch.Tensor.data_ptr if all(is_plain_tensor(args[i]) for i in self._in_place) else id
        self._addresses = self._addresses_of(args)
        self._captures += 1


def _in_batches(places: dict[int, torch.Tensor]) -> list[tuple[list[torch.Tensor], list[int]]]:
    """The places that one launch can fill, with their positions. For a small tensor the launch is the whole cost."""
    batches: dict[Any, list[int]] = {}
    for position, place in places.items():
        joins = is_plain_tensor(place) and place.dtype in _BATCHED_DTYPES and place.numel() <= _BATCHED_ELEMENTS
        batches.setdefault(place.dtype if joins else position, []).append(position)
    return [([places[position] for position in batch], batch) for batch in batches.values()]


@contextlib.contextmanager
def _restoring(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Thunder warms a graph's lines up by running them."""
    kept = [(storage, storage.clone()) for storage in {tensor.untyped_storage() for tensor in tensors}]
    try:
        yield
    finally:
        for storage, copy in kept:
            storage.copy_(copy)
