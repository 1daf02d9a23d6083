"""Finding the trace for a plain call, without the general case that Thunder pays for on every call."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

import torch
from thunder import _cache_info_ctx
from thunder.core.compile_data import _compile_data, get_compile_data
from thunder.core.options import CACHE_OPTIONS
from thunder.distributed import get_skip_data_parallel_grad_sync

from .compilation import cell_of

# What Thunder neither looks into nor compares with other arguments.
_LEAVES = frozenset({torch.nn.Parameter, type(None), bool, int, float, str, torch.dtype, torch.device})


def quicken() -> None:
    """While compiling: put the quick lookup ahead of this one function's own."""
    data = get_compile_data()
    cell = cell_of(data.get_computation_and_inputs, "get_computation_and_inputs_fn")
    if data.cache_option is CACHE_OPTIONS.CONSTANT_VALUES and not hasattr(cell.cell_contents, "is_quickened"):
        # Weak, as Thunder's own are: the function must not keep itself alive.
        cell.cell_contents = _ahead_of(cell.cell_contents, *map(weakref.ref, _compile_data.get()))


def _ahead_of(stock: Callable[..., Any], weak_data: Callable[[], Any], weak_stats: Callable[[], Any]) -> Any:
    @functools.wraps(stock)
    def lookup(*args: Any, **kwargs: Any) -> Any:
        state = plain_state((*args, *kwargs.values()))
        return (state and _first_fit(weak_data(), weak_stats(), state, args, kwargs)) or stock(*args, **kwargs)

    lookup.is_quickened = True  # type: ignore[attr-defined]
    return lookup


def plain_state(values: Sequence[Any]) -> dict[str, Any] | None:
    """What Thunder's `populate_cache_info` finds. None under autocast or `no_sync`, or if arguments may alias."""
    if torch._C._is_any_autocast_enabled() or get_skip_data_parallel_grad_sync():
        return None
    addresses: list[int] = []
    if not _gather(values, addresses) or len(set(addresses)) < len(addresses):
        return None
    return {
        "default_dtype": torch.get_default_dtype(),
        "default_device": torch.get_default_device(),
        "is_autocast_enabled": False,
        "alias_tensor_indices": "",
        "is_grad_enabled": torch.is_grad_enabled(),
        "no_grad_sync": False,
    }


def _gather(values: Any, addresses: list[int]) -> bool:
    """Note where each tensor's storage starts. False if a value is of a kind that only Thunder can take apart."""
    for value in values:
        if (kind := type(value)) is torch.Tensor and value.layout is torch.strided:
            addresses.append(value.untyped_storage().data_ptr())
        elif kind in (tuple, list, dict):
            if not _gather(value.values() if kind is dict else value, addresses):
                return False
        elif kind not in _LEAVES:
            return False
    return True


def _first_fit(data: Any, stats: Any, state: dict[str, Any], args: Any, kwargs: Any) -> Any:
    """As in Thunder, the newest trace whose prologue does not raise."""
    data.is_grad_enabled = state["is_grad_enabled"]
    stats.last_trace_cache_start = perf_counter_ns()
    state_token, data_token = _cache_info_ctx.set(state), _compile_data.set((data, stats))
    try:
        for entry in reversed(stats.interpreter_cache):
            try:
                inputs, to_epilogue = entry.prologue_fn(*args, **kwargs)
            except Exception:
                continue
            stats.cache_hits += 1
            stats.last_trace_cache_stop = perf_counter_ns()
            stats.last_traces, stats.last_prologue_traces = entry.computation_traces, entry.prologue_traces
            stats.last_prologue = entry.prologue_fn
            stats.last_interpreted_instructions = stats.last_interpreter_log = None
            stats.last_prologue_transformation_start = stats.last_prologue_transformation_stop = 0
            stats.last_computation_transformation_start = stats.last_computation_transformation_stop = 0
            return entry, inputs, to_epilogue
        return None
    finally:
        _compile_data.reset(data_token)
        _cache_info_ctx.reset(state_token)
